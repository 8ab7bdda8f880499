"""Positive variables as spreads, and correlations, against grids and importance sampling."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

import vmp

Y = 2 * np.random.default_rng(0).normal(size=6)
LOGS = np.linspace(-12, 12, 6001)
GRID = np.exp(LOGS)
PRIORS = {
    "Exponential": (lambda unit: vmp.Exponential(0.7 / unit), stats.expon(scale=1 / 0.7)),
    "Gamma": (lambda unit: vmp.Gamma(1e-3, rate=0.3 / unit), stats.gamma(1e-3, scale=1 / 0.3)),
    "HalfNormal": (lambda unit: vmp.HalfNormal(3 * unit), stats.halfnorm(0, 3)),
    "LogNormal": (lambda unit: vmp.LogNormal(0.3 + np.log(unit), sd=0.8), stats.lognorm(0.8, 0, np.exp(0.3))),
}


def on_grid(logs):
    """The log evidence, and the weights of GRID, from the log joint density there."""
    logs = logs + LOGS + np.log(LOGS[1] - LOGS[0])
    return logsumexp(logs), np.exp(logs - logsumexp(logs))


def moments(weights, values=GRID):
    return weights @ values, np.sqrt(weights @ (values - weights @ values) ** 2)


def alone(prior, likelihood, y=Y):
    g = vmp.FactorGraph()
    g.add("y", likelihood(g.add("s", prior)), g.plate("row", len(y)), observed=y)
    return g


@pytest.mark.parametrize("name, unit", [*((name, 1.0) for name in PRIORS), ("HalfNormal", 1e8), ("LogNormal", 1e-8)])
def test_one_sd_is_exact(name, unit):
    build, prior = PRIORS[name]
    evidence, weights = on_grid(prior.logpdf(GRID) + stats.norm.logpdf(Y[:, None], 0, GRID).sum(0))
    fit = vmp.infer(alone(build(unit), lambda s: vmp.Normal(0, sd=s), unit * Y), q="mean-field")
    assert fit.elbo == pytest.approx(evidence - len(Y) * np.log(unit), abs=1e-7)
    assert (fit["s"].mean / unit, fit["s"].sd / unit) == pytest.approx(moments(weights), rel=1e-6)
    ends = np.interp([0.025, 0.975], weights.cumsum() - weights / 2, GRID)
    assert np.array(fit["s"].interval()) / unit == pytest.approx(ends, rel=2e-3)
    density = fit.predict("y", {"row": vmp.Plate(1)}).log_density([3 * unit])
    assert density == pytest.approx(np.log(weights @ stats.norm.pdf(3, 0, GRID) / unit), abs=2e-3)


def test_the_density_of_a_vector_of_sds_leaves_out_only_its_gaps():
    g, y = vmp.FactorGraph(), np.column_stack([Y, 0.5 * Y[::-1]])
    g.add("y", vmp.Normal(0, sd=g.add("s", vmp.HalfNormal([3.0, 3.0]))), g.plate("row", len(y)), observed=y)
    joint = PRIORS["HalfNormal"][1].logpdf(GRID) + stats.norm.logpdf(Y[:, None], 0, GRID).sum(0)
    expected = np.interp(2.0, GRID, joint) - on_grid(joint)[0]
    found = vmp.infer(g, q="mean-field")["s"].log_density([[2.0, np.nan], [0.0, np.nan], [np.nan, np.nan]])
    assert found == pytest.approx([expected, -np.inf, 0.0], abs=1e-4)


def censored(s):
    return np.where(Y[:, None] > 1, stats.norm.logsf(1, 0, s), stats.norm.logpdf(Y[:, None], 0, s))


LIKELIHOODS = {
    "variance": (
        lambda s: vmp.Normal(0, variance=3 * s),
        lambda s: stats.norm.logpdf(Y[:, None], 0, (3 * s) ** 0.5),
        Y,
    ),
    "Laplace": (lambda s: vmp.Laplace(0.2, scale=s), lambda s: stats.laplace.logpdf(Y[:, None], 0.2, s), Y),
    "StudentT": (lambda s: vmp.StudentT(9, 0, scale=s), lambda s: stats.t.logpdf(Y[:, None], 9, 0, s), Y),
    "df": (lambda s: vmp.StudentT(s, 0, scale=1), lambda s: stats.t.logpdf(Y[:, None], s), Y),
    "HalfCauchy": (vmp.HalfCauchy, lambda s: stats.halfcauchy.logpdf(abs(Y[:, None]), 0, s), abs(Y)),
    "Censored": (lambda s: vmp.Censored(vmp.Normal(0, sd=s), upper=1.0), censored, Y),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_the_elbo_is_a_close_bound_under_a_half_cauchy(name):
    likelihood, reference, y = LIKELIHOODS[name]
    evidence, weights = on_grid(stats.halfcauchy.logpdf(GRID, 0, 2.5) + reference(GRID).sum(0))
    fit = vmp.infer(alone(vmp.HalfCauchy(2.5), likelihood, y), q="mean-field")
    mean, sd = moments(weights, LOGS)
    assert evidence - 0.4 < fit.elbo < evidence
    assert np.log(fit["s"].sample(4000, seed=0)).mean() == pytest.approx(mean, abs=0.25 * sd)


def test_a_laplace_prior_and_likelihood_far_from_zero():
    y, grid = 1e9 + np.random.default_rng(1).laplace(size=60), np.linspace(-3, 3, 4001)
    logs = stats.laplace.logpdf(grid, 2, 0.7) + stats.laplace.logpdf(y[:, None] - 1e9, grid).sum(0)
    mean, sd = moments(np.exp(logs - logsumexp(logs)), grid)
    fit = vmp.infer(alone(vmp.Laplace(1e9 + 2, scale=0.7), lambda m: vmp.Laplace(m, scale=1), y), q="mean-field")
    assert fit["s"].mean - 1e9 == pytest.approx(mean, abs=0.1 * sd) and fit["s"].sd == pytest.approx(sd, rel=0.1)


@pytest.mark.parametrize("order", [2, 3])
def test_correlations_against_importance_sampling(order):
    rng = np.random.default_rng(2)
    y = rng.multivariate_normal(np.zeros(order), 0.5 + 0.5 * np.eye(order), 15)
    draws = stats.wishart(2 * 1.5 + order - 1, np.eye(order)).rvs(40_000, random_state=rng)
    sds = np.sqrt(np.einsum("ndd->nd", draws))
    draws = draws / sds[:, None] / sds[..., None]
    logs = -0.5 * (np.einsum("nij,ij->n", np.linalg.inv(draws), y.T @ y) + 15 * np.linalg.slogdet(2 * np.pi * draws)[1])
    weights, evidence = np.exp(logs - logsumexp(logs)), logsumexp(logs) - np.log(len(logs))
    fit = vmp.infer(
        alone(vmp.LKJ(order, 1.5), lambda R: vmp.MultivariateNormal(0, sd=1, correlation=R), y), q="mean-field"
    )
    assert evidence - (0.03 if order == 2 else 0.3) < fit.elbo < evidence + 0.03
    assert fit["s"].mean == pytest.approx(np.tensordot(weights, draws, 1), abs=0.01 if order == 2 else 0.04)


def crossed():
    """Spreads that are looked up, gated, multiplied, in a chain's step and beside an LKJ, with gaps."""
    rng = np.random.default_rng(3)
    g = vmp.FactorGraph()
    row, kind = g.plate("row", 40), g.plate("kind", 2)
    overall, own = g.add("overall", vmp.HalfCauchy(1.0)), g.add("own", vmp.LogNormal(0, sd=0.5), kind)
    z, labels = g.add("z", vmp.Categorical([0.4, 0.6]), row), g.data("labels", np.arange(40) % 2, row)
    level = g.chain("level", vmp.Normal(0, sd=1), lambda x: vmp.Normal(x, sd=0.3 * own[labels]), along=row)
    y = np.where(rng.random(40) < 0.1, np.nan, rng.normal(size=40).cumsum())
    g.add("y", vmp.Normal(level, sd=overall * own[z]), row, observed=y)
    sds, R = g.add("sds", vmp.Exponential([1.0, 0.5])), g.add("R", vmp.LKJ(2))
    pairs = np.where(rng.random((40, 2)) < 0.1, np.nan, rng.normal(size=(40, 2)) @ [[1, 1], [0, 1]])
    g.add("pairs", vmp.MultivariateNormal(0, sd=sds, correlation=R), row, observed=pairs)
    return g


def test_they_compose_with_gates_gaps_schedules_and_files(tmp_path):
    fit = vmp.infer(crossed(), q="mean-field", restarts=1, seed=0)
    assert fit.converged and (np.diff(fit.trace) > -1e-9).all()
    other = vmp.infer(crossed(), q="mean-field", schedule="residual", init=fit, restarts=1)
    assert other.elbo == pytest.approx(fit.elbo, abs=1e-3)
    for data in (True, False):
        fit.save(tmp_path / "fit.vmp", data=data)
        for name in ("own", "sds", "R"):
            assert vmp.load(tmp_path / "fit.vmp")[name].sd == pytest.approx(fit[name].sd)
    assert np.isfinite(fit.predict("pairs").sd).all() and np.isfinite(fit.forecast("y", 2, {"labels": [0, 1]}).sd).all()
    assert "sds" in fit.graph.to_dot()


def test_minibatches_and_streams_reach_the_same_sd():
    y = 3 * np.random.default_rng(4).normal(size=2000)
    g = alone(vmp.HalfNormal(5.0), lambda s: vmp.Normal(0, sd=s), y)
    whole, stream = (
        vmp.infer(g)["s"],
        vmp.Stream(alone(vmp.HalfNormal(5.0), lambda s: vmp.Normal(0, sd=s), y[:500]), "row"),
    )
    for part in np.split(y, 4)[1:]:
        stream.update({"y": part})
    for fit in (stream.posterior(), vmp.infer_stochastic(g, "row", batch_size=500, seed=0)):
        assert fit["s"].mean == pytest.approx(whole.mean, abs=0.5 * whole.sd)
        assert fit["s"].sd == pytest.approx(whole.sd, rel=0.05)


def test_a_precision_that_is_joint_with_its_mean_needs_a_gamma():
    g = vmp.FactorGraph()
    precision = g.add("precision", vmp.HalfNormal(2.0))
    g.add("y", vmp.Normal(g.add("mean", vmp.Normal(0, precision=precision)), precision=precision), observed=1.0)
    g.joint("mean", "precision")
    with pytest.raises(vmp.ModelError, match="'precision'.*needs a Gamma prior"):
        vmp.infer(g)


def test_a_positive_variable_may_scale_a_gaussian_in_a_mean():
    """The eight schools, not centred. The interval is posteriordb's."""
    g = vmp.FactorGraph()
    school = g.plate("school", 8)
    mu, tau = g.add("mu", vmp.Normal(0, sd=5)), g.add("tau", vmp.HalfCauchy(5.0))
    effect, errors = mu + tau * g.add("z", vmp.Normal(0, sd=1), school), [15, 10, 16, 11, 9, 11, 10, 18]
    g.add("y", vmp.Normal(effect, sd=g.data("se", errors, school)), school, observed=[28, 8, -3, 7, -1, 1, 18, 12])
    assert vmp.infer(g)["tau"].interval() == pytest.approx((0.12, 12.0), rel=0.05)
    taus = g.add("taus", vmp.HalfCauchy(5), school)
    for mean in (taus, mu + 2 * taus, effect + taus, vmp.log(tau) * mu, vmp.log(tau)):
        with pytest.raises(vmp.ModelError, match="mean cannot be the Gamma variable 'tau"):
            g.add("new", vmp.Normal(mean, sd=1), school)
