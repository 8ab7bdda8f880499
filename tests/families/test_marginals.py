"""What a user reads from a fit, for every family: alone, on a plate, and after pickling."""

import pickle

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import vmp

MEAN, COV, PROBS = np.array([0.7, -1.6]), np.array([[1.8, 0.6], [0.6, 0.9]]), np.array([0.2, 0.5, 0.3])
ALPHA = np.array([2.5, 0.8, 4.0])

# A prior with no data is its own posterior: the distribution, SciPy's, and each coordinate's marginal if it differs.
CASES = {
    "Normal": (vmp.Normal(0.7, sd=1.8), stats.norm(0.7, 1.8), None),
    "Normal vector": (vmp.Normal(MEAN, sd=[1.8, 0.4]), stats.norm(MEAN, [1.8, 0.4]), None),
    "MultivariateNormal": (
        vmp.MultivariateNormal(MEAN, cov=COV),
        stats.multivariate_normal(MEAN, COV),
        stats.norm(MEAN, np.sqrt(np.diag(COV))),
    ),
    "Gamma": (vmp.Gamma(3.2, rate=1.7), stats.gamma(3.2, scale=1 / 1.7), None),
    "Beta": (vmp.Beta(2.4, ALPHA), stats.beta(2.4, ALPHA), None),
    "Dirichlet": (vmp.Dirichlet(ALPHA), stats.dirichlet(ALPHA), stats.beta(ALPHA, ALPHA.sum() - ALPHA)),
    "Bernoulli": (vmp.Bernoulli(PROBS), stats.bernoulli(PROBS), None),
    "Categorical": (vmp.Categorical(PROBS), stats.rv_discrete(values=(range(3), PROBS)), None),
    "Poisson": (vmp.Poisson(3.4), stats.poisson(3.4), None),
    "Binomial": (vmp.Binomial(7, 0.3), stats.binom(7, 0.3), None),
    "Multinomial": (vmp.Multinomial(6, PROBS), stats.multinomial(6, PROBS), stats.binom(6, PROBS)),
}


def marginal_of(distribution, plated=False):
    g = vmp.FactorGraph()
    g.add("x", distribution, (g.plate("a", 2), g.plate("b", ["p", "q", "r"])) if plated else ())
    fit = pickle.loads(pickle.dumps(vmp.infer(g)))
    assert fit.elbo == approx(0, abs=1e-12) and "x" in repr(fit) and "x" in repr(fit.graph) and "q(x)" in repr(fit["x"])
    return fit["x"]


def log_density(frozen, value):
    return frozen.logpmf(value) if hasattr(frozen, "logpmf") else frozen.logpdf(value)


def check_samples(marginal):
    draws = marginal.sample(4000, seed=1)
    assert draws.shape == (4000, *np.shape(marginal.mean)) and (draws == marginal.sample(4000, seed=1)).all()
    assert (np.abs(draws.mean(0) - marginal.mean) <= 5 * marginal.sd / 4000**0.5).all()
    assert draws.std(0) == approx(marginal.sd, rel=0.1)
    return draws


@pytest.mark.parametrize("plated", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_marginal_agrees_with_scipy(name, plated):
    distribution, whole, coordinates = CASES[name]
    marginal, coordinates, at = marginal_of(distribution, plated), coordinates or whole, (1, 2) if plated else ()
    assert marginal.mean[at] == approx(coordinates.mean()) and marginal.sd[at] == approx(coordinates.std())
    assert np.array([end[at] for end in marginal.interval(0.9)]) == approx(np.array(coordinates.interval(0.9)))
    value, frozen = check_samples(marginal)[0], marginal.to_scipy()
    found = log_density(frozen[at], value[at]) if isinstance(frozen, np.ndarray) else log_density(frozen, value)[at]
    assert found == approx(log_density(whole, value[at]))
    if hasattr(whole, "cov"):
        assert marginal.cov[at] == approx(whole.cov() if callable(whole.cov) else whole.cov)


@pytest.mark.parametrize("distribution", [*(case[0] for case in CASES.values()), vmp.Wishart(5.4, COV)], ids=repr)
def test_params_unpack_into_the_distribution(distribution):
    marginal = marginal_of(distribution)
    again = marginal_of(type(distribution)(**marginal.params))
    assert again.mean == approx(marginal.mean) and again.var == approx(marginal.var)


def test_wishart():
    marginal, reference = marginal_of(vmp.Wishart(5.4, COV), plated=True), stats.wishart(5.4, COV)
    assert marginal.mean[1, 2] == approx(reference.mean()) and marginal.var[1, 2] == approx(reference.var())
    assert marginal.to_scipy()[1, 2].logpdf(COV) == approx(reference.logpdf(COV))
    assert [end[1, 2, 0, 0] for end in marginal.interval(0.9)] == approx(
        stats.chi2(5.4, scale=1.8).interval(0.9), rel=0.05
    )
    check_samples(marginal)


def test_stick_breaking():
    marginal, first = marginal_of(vmp.StickBreaking(1.7, 3), plated=True), stats.beta(1, 1.7)
    assert marginal.mean[1, 2] == approx(np.array([2.7, 1.7, 1.7**2]) / 2.7**2)
    assert marginal.var[1, 2, 0] == approx(first.var())
    assert [end[1, 2, 0] for end in marginal.interval(0.9)] == approx(first.interval(0.9), abs=0.015)
    check_samples(marginal)


@pytest.mark.parametrize("matrix", [False, True])
def test_a_gaussian_joint_with_its_precision_is_a_student(matrix):
    g = vmp.FactorGraph()
    k = g.plate("k", 3)
    precision = g.add("precision", vmp.Wishart(13, COV) if matrix else vmp.Gamma(6, rate=1.7), k)
    x = g.add("x", (vmp.MultivariateNormal if matrix else vmp.Normal)(MEAN, precision=0.4 * precision), k)
    g.joint(x, precision)
    marginal, scale = vmp.infer(g)["x"], np.linalg.inv(COV) / 4.8 if matrix else np.eye(2) * 1.7 / 2.4
    assert marginal.cov[1] == approx(scale * 1.2)
    assert np.array(marginal.interval(0.9))[:, 1] == approx(
        np.array(stats.t.interval(0.9, 12, MEAN, np.diag(scale) ** 0.5))
    )
    assert np.cov(marginal.sample(40_000, seed=1)[:, 1].T) == approx(scale * 1.2, abs=0.03 * scale.max())


def test_an_engine_prints_and_resumes_from_a_pickle():
    g = vmp.FactorGraph()
    mean, precision = g.add("mean", vmp.Normal(0.3, sd=2)), g.add("precision", vmp.Gamma(2.5, rate=1.5))
    g.add("y", vmp.Normal(mean, precision=precision), g.plate("row", 3), [1.0, 2.5, 4.0])
    engine = vmp.Engine(pickle.loads(pickle.dumps(g)))
    copy = pickle.loads(pickle.dumps(engine))
    for one in (engine, copy):
        one.update("mean")
    assert copy.elbo() == engine.elbo() and "'precision'" in repr(copy)
