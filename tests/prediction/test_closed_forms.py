"""Predictions against conjugate predictive distributions worked out by hand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from scipy import integrate, stats
from scipy.special import expit, logsumexp

import vmp


def on_rows(distribution, observed, **priors):
    """A fit of `y` ~ distribution(*parameters), each parameter with its prior."""
    g = vmp.FactorGraph()
    parameters = [g.add(name, prior) for name, prior in priors.items()]
    g.add("y", distribution(*parameters), plates=g.plate("row", len(observed)), observed=observed)
    return vmp.infer(g, q="mean-field")


def assert_same(prediction, frozen, values):
    """The prediction is for as many rows as there are values."""
    density = frozen.logpmf if hasattr(frozen.dist, "pmf") else frozen.logpdf
    assert_allclose(prediction.mean, frozen.mean(), rtol=1e-8)
    assert_allclose(prediction.sd, frozen.std(), rtol=1e-8)
    assert_allclose(
        prediction.interval(0.9), np.broadcast_to(np.reshape(frozen.interval(0.9), (2, -1)), (2, len(values)))
    )
    assert_allclose(prediction.log_density(values), density(values), rtol=1e-8)


@pytest.mark.parametrize(
    ("distribution", "prior", "observed", "exact"),
    [
        (lambda r: vmp.Poisson(2.5 * r), vmp.Gamma(2, rate=3), [4, 0, 7], stats.nbinom(13, 10.5 / 13)),
        (lambda p: vmp.Binomial(9, p), vmp.Beta(2, 3), [4, 0, 7], stats.betabinom(9, 13, 19)),
        (vmp.Bernoulli, vmp.Beta(2, 3), [1, 0, 1], stats.bernoulli(0.5)),
        (vmp.Exponential, vmp.Gamma(2, rate=3), [4, 0.5, 7], stats.lomax(5, scale=14.5)),
        (lambda r: vmp.Gamma(3, rate=2 * r), vmp.Gamma(2, rate=3), [4, 0.5, 7], stats.betaprime(3, 11, scale=13)),
        (lambda m: vmp.Normal(m, sd=2), vmp.Normal(1, sd=2), [4, 0, 7], stats.norm(3, 5**0.5)),
        (lambda t: vmp.Normal(1, precision=t), vmp.Gamma(2, rate=3), [4, 0, 7], stats.t(7, 1, (26 / 3.5) ** 0.5)),
    ],
)
def test_conjugate_pairs(distribution, prior, observed, exact):
    fit = on_rows(distribution, observed, parameter=prior)
    assert_same(fit.predict("y", {"row": vmp.Plate(3)}), exact, observed)
    assert_allclose(fit.score({"y": observed}), fit.predict("y").log_density(observed))


def test_dirichlet_multinomial_with_trials_that_vary():
    g = vmp.FactorGraph()
    row, counts = g.plate("row", 2), np.array([[3, 1, 0], [2, 2, 5]])
    p = g.add("p", vmp.Dirichlet([0.5, 1.5, 2.5]))
    g.add("y", vmp.Multinomial(g.data("n", [4, 9], row), p), plates=row, observed=counts)
    fit, new = vmp.infer(g), np.array([[1, 1, 1], [0, 6, 1], [0, 0, 2]])
    exact = stats.dirichlet_multinomial([5.5, 4.5, 7.5], new.sum(1))
    assert_allclose(fit.score({"n": new.sum(1), "y": new}), exact.logpmf(new))
    prediction = fit.predict("y", {"n": new.sum(1)})
    assert_allclose([prediction.mean, prediction.var], [exact.mean(), exact.var()])
    assert (prediction.sample(5, seed=0).sum(-1) == new.sum(1)).all()


@pytest.mark.parametrize("offset", [0, 1e9])
def test_conjugate_regression_gives_students_t(offset):
    rng = np.random.default_rng(0)
    X, new = rng.normal(size=(12, 3)), 3 * rng.normal(size=(5, 3))
    y = X @ [1, -2, 0.5] + rng.normal(size=12)
    g = vmp.FactorGraph()
    row, noise = g.plate("row", 12), g.add("noise", vmp.Gamma(2, rate=3))
    w = g.add("w", vmp.Normal(np.zeros(3), precision=0.3 * noise))
    g.add("y", vmp.Normal(g.data("X", X, row) @ w + offset, precision=1.7 * noise), plates=row, observed=y + offset)
    g.joint(w, noise)
    V = np.linalg.inv(0.3 * np.eye(3) + 1.7 * X.T @ X)
    m = 1.7 * V @ X.T @ y
    rate = 3 + 0.5 * (1.7 * y @ y - m @ np.linalg.solve(V, m))
    scale = np.sqrt(rate / 8 * (1 / 1.7 + np.einsum("ni,ij,nj->n", new, V, new)))
    prediction = vmp.infer(g).predict("y", {"X": new})
    assert_allclose(prediction.mean - offset, new @ m, atol=1e-6)
    assert_allclose(prediction.params["scale"], scale, rtol=1e-6)
    assert_allclose(prediction.params["df"], 16)
    draws = prediction.sample(40_000, seed=0) - offset
    exact = rate / 7 * (np.eye(5) / 1.7 + new @ V @ new.T)
    assert_allclose(np.cov(draws.T), exact, atol=0.04 * exact.max())  # the rows share one draw of the parameters


def test_mean_field_gaussian_against_quadrature():
    y = np.array([1.2, 3.4, 0.3, 2.2, 5.0])
    fit = on_rows(lambda m, t: vmp.Normal(m, precision=t), y, m=vmp.Normal(0, sd=10), t=vmp.Gamma(2, rate=2))
    m, t, prediction = fit["m"], fit["t"].to_scipy(), fit.predict("y", {"row": vmp.Plate(1)})

    def averaged(function, x):
        return integrate.quad(lambda u: t.pdf(u) * function(x, m.mean, np.sqrt(m.var + 1 / u)), 0, np.inf)[0]

    for x in (-9.0, 2.0, 6.0):
        assert_allclose(np.exp(prediction.log_density([x])), averaged(stats.norm.pdf, x), rtol=1e-5)
    assert_allclose([averaged(stats.norm.cdf, x[0]) for x in prediction.interval(0.95)], [0.025, 0.975], rtol=1e-6)
    assert_allclose(prediction.var, m.var + t.expect(lambda u: 1 / u), rtol=1e-6)


@pytest.fixture(scope="module")
def mixture():
    rng = np.random.default_rng(1)
    X = np.concatenate([rng.normal(size=(25, 2)) @ [[1, 0.8], [0, 0.6]], rng.normal(size=(15, 2)) + [4, -1]])
    fit = vmp.infer(vmp.models.gaussian_mixture(X, 2, concentration=1.0, spread=1.0))
    df, scale = (fit["precision"].params[name] for name in ("df", "scale"))
    strength = 1 + fit["z"].probs.sum(0)
    matrices = np.linalg.inv(scale) * ((1 + 1 / strength) / (df - 1))[:, None, None]
    return fit, fit["weights"].mean, fit["mean"].mean, matrices, df - 1


def test_mixture_is_a_mixture_of_students_t(mixture):
    fit, weights, means, matrices, df = mixture
    new = 3 * np.random.default_rng(2).normal(size=(700, 2))
    logs = np.log(weights) + np.transpose([stats.multivariate_t(*x).logpdf(new) for x in zip(means, matrices, df)])
    before = fit["z"].probs, fit["mean"].mean
    assert_allclose(fit.score({"x": new}), logsumexp(logs, 1), atol=1e-3)
    assert_allclose(fit.predict("z", {"x": new}).probs, np.exp(logs - logsumexp(logs, 1, keepdims=True)), atol=1e-3)
    assert_allclose(fit.score({"x": new[:1]}), fit.score({"x": new})[:1], rtol=1e-12)
    assert_allclose(fit.predict("x", {"point": vmp.Plate(700)}).log_density(new), fit.score({"x": new}), rtol=1e-10)
    assert_equal((fit["z"].probs, fit["mean"].mean), before)
    assert fit.resume().elbo() == fit.elbo


def test_imputation_is_the_conditional_of_the_density(mixture):
    fit, grid = mixture[0], np.linspace(-40, 40, 8001)
    joint = np.exp(fit.score({"x": np.c_[np.full(len(grid), 2.0), grid]}))
    assert_allclose(np.exp(fit.score({"x": [[2.0, np.nan]]})), np.trapezoid(joint, grid), rtol=1e-6)
    joint /= joint.sum()
    prediction, mean = fit.predict("x", {"x": [[2.0, np.nan], [np.nan, np.nan]]}), joint @ grid
    assert_allclose([prediction.mean[0, 1], prediction.var[0, 1]], [mean, joint @ (grid - mean) ** 2], rtol=1e-5)
    assert_allclose(prediction.interval(0.9)[1][0, 1], np.interp(0.95, joint.cumsum(), grid), atol=0.01)
    assert_allclose(prediction.mean[1], mixture[1] @ mixture[2])
    assert_allclose(prediction.sample(20_000, seed=0)[:, 0, 1].mean(), mean, atol=0.05)


def test_emptied_components_leave_the_sd_finite():
    X = np.random.default_rng(3).normal(size=(200, 2)) * [1, 3]
    fit = vmp.infer(vmp.models.gaussian_mixture(X, 4))
    assert_allclose(fit.predict("x", {"point": vmp.Plate(1)}).sd[0], X.std(0), rtol=0.03)


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
@pytest.mark.parametrize("joint", [True, False])
def test_mixture_density_integrates_to_one(covariance, joint):
    X = np.random.default_rng(3).normal(size=(40, 2)) + np.repeat([[0, 0], [5, 2]], 20, 0)
    g = vmp.models.gaussian_mixture(X, 2, covariance=covariance, concentration=1.0)
    if not joint:
        g.groups = type(g.groups)()
    axis = np.arange(-25, 30, 0.5)
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    assert_allclose(np.exp(vmp.infer(g, restarts=1).score({"x": grid})).sum() * 0.25, 1, atol=1e-4)


@pytest.mark.parametrize(("link", "inverse"), [("logits", expit), ("probits", stats.norm.cdf)])
def test_binary_regression_averages_over_the_weights(link, inverse):
    rng = np.random.default_rng(4)
    X, new = rng.normal(size=(15, 2)), np.array([[0.3, 0.1], [6.0, -9.0]])
    g = vmp.FactorGraph()
    row, w = g.plate("row", 15), g.add("w", vmp.Normal(np.zeros(2), sd=3))
    g.add("y", vmp.Bernoulli(**{link: g.data("X", X, row) @ w}), plates=row, observed=X[:, 0] + rng.normal(size=15) > 0)
    fit = vmp.infer(g)
    exact = [stats.norm(x @ fit["w"].mean, np.sqrt(x @ fit["w"].cov @ x)).expect(inverse) for x in new]
    assert_allclose(fit.predict("y", {"X": new}).probs[:, 1], exact, atol=1e-6)
    assert_allclose(np.exp(fit.score({"X": new, "y": [1, 0]})), [exact[0], 1 - exact[1]], atol=1e-6)


def test_log_link_has_the_lognormal_moments():
    fit = on_rows(lambda a: vmp.Poisson(20 * vmp.exp(a)), [15, 31], a=vmp.Normal(0, sd=1))
    rate = stats.lognorm(fit["a"].sd, scale=20 * np.exp(fit["a"].mean))
    prediction = fit.predict("y", {"row": vmp.Plate(1)})
    assert_allclose([prediction.mean[0], prediction.var[0]], [rate.mean(), rate.mean() + rate.var()], rtol=1e-6)
    mass = np.exp(prediction.log_density(np.arange(200)[:, None]))[:, 0]
    assert_allclose(mass.sum(), 1)
    assert np.ravel(prediction.interval(0.9)).tolist() == np.searchsorted(mass.cumsum(), [0.05, 0.95]).tolist()


def test_student_noise_and_overdispersed_counts():
    rng = np.random.default_rng(5)
    priors = {"m": vmp.Normal(0, sd=10), "t": vmp.Gamma(1, rate=1)}
    fit = on_rows(lambda m, t: vmp.StudentT(4, m, precision=t), 3 + rng.standard_t(4, 40), **priors)
    prediction, grid = fit.predict("y", {"row": vmp.Plate(1)}, draws=2000), np.arange(-60, 66, 0.25)
    assert_allclose(np.exp(prediction.log_density(grid[:, None])).sum() * 0.25, 1, atol=1e-4)
    t = fit["t"].params
    assert_allclose(prediction.var, fit["m"].var + 2 * t["rate"] / (t["shape"] - 1), rtol=0.03)

    counts = rng.negative_binomial(3, 0.3, 50)
    fit = on_rows(lambda a: vmp.NegativeBinomial(vmp.exp(a), dispersion=3), counts, a=vmp.Normal(0, sd=3))
    mean = stats.lognorm(fit["a"].sd, scale=np.exp(fit["a"].mean))
    assert_allclose(fit.predict("y").var, mean.mean() + mean.moment(2) / 3 + mean.var(), rtol=1e-6)
    assert_allclose(np.exp(fit.score({"y": np.arange(300)})).sum(), 1)


def test_softmax_regression():
    rng = np.random.default_rng(6)
    X = rng.normal(size=(60, 2))
    g = vmp.FactorGraph()
    row, W = g.plate("row", 60), g.add("W", vmp.Normal(np.zeros((2, 3)), sd=2))
    labels = (X @ [[2, 0, -2], [0, 2, 0]] + rng.gumbel(size=(60, 3))).argmax(1)
    g.add("y", vmp.Categorical(logits=g.data("X", X, row) @ W), plates=row, observed=labels)
    fit = vmp.infer(g)
    logits = X[:4] @ fit["W"].sample(50_000, seed=1)
    exact = np.exp(logits - logsumexp(logits, -1, keepdims=True)).mean(0)
    assert_allclose(fit.predict("y", {"X": X[:4]}).probs, exact, atol=0.005)
    assert_allclose(np.exp(fit.score({"X": X[:4], "y": [0, 1, 2, 0]})), exact[range(4), [0, 1, 2, 0]], atol=0.005)


def test_a_fitted_gap_between_two_clusters_is_filled_as_a_new_one_is():
    X = np.random.default_rng(0).normal(size=(200, 2)) + np.repeat([[0.0, 0.0], [1.0, 8.0]], 100, axis=0)
    X[0] = 0.5, np.nan
    fit = vmp.infer(vmp.models.gaussian_mixture(X, 2))
    fitted, new = fit.predict("x").mean[0, 1], fit.predict("x", {"x": X[:1]}).mean[0, 1]
    assert 2 < fitted < 6 and fitted == pytest.approx(new, rel=1e-6)


def test_a_latent_variable_with_no_children_is_predicted_from_its_parents():
    g = vmp.FactorGraph()
    mean = g.add("mean", vmp.Normal(0, sd=3))
    g.add("seen", vmp.Normal(mean, sd=2), observed=1.5)
    g.add("next", vmp.Normal(mean, sd=2))
    fit = vmp.infer(g, q="mean-field")
    predicted = fit.predict("next")
    assert fit["next"].var == pytest.approx(4) and predicted.var == pytest.approx(4 + fit["mean"].var)
    assert predicted.sample(20_000, seed=0).var() == pytest.approx(predicted.var, rel=0.03)
