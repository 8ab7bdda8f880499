"""Posteriors that are far from any Gaussian, against grids, closed forms and weighted draws of the prior."""

import numpy as np
import pytest
from pytest import approx
from scipy import signal, special, stats

import vmp
from vmp.fitting.conditioning.exact import Exact
from vmp.fitting.conditioning.importance import Proposal
from vmp.fitting.conditioning.moving import moved

pytestmark = pytest.mark.filterwarnings("error")


def assert_near(found, values, logs):
    """`values` (n, ...) have the log weights `logs`."""
    weights = special.softmax(logs)
    mean = np.tensordot(weights, values, 1)
    sd = np.sqrt(np.tensordot(weights, (values - mean) ** 2, 1))
    ends = np.quantile(values, [0.025, 0.975], 0, weights=weights, method="inverted_cdf")
    assert (abs(found.mean - mean) < 0.2 * sd).all() and (abs(found.sd / sd - 1) < 0.15).all()
    assert (abs(np.array(found.interval()) - ends) < 0.4 * sd).all()


def linear(X, sd, likelihood, y):
    g = vmp.FactorGraph()
    row = g.plate("row", len(X))
    g.add("y", likelihood(g.data("X", X, row) @ g.add("w", vmp.Normal(np.zeros(X.shape[1]), sd=sd))), row, observed=y)
    return g


def counts(eta):
    return vmp.Poisson(vmp.exp(eta))


ONE_SIDED = {  # the likelihood, every row's value, and the log of its probability
    "counts": (counts, 0, lambda eta: -np.exp(np.minimum(eta, 99))),
    "logits": (lambda eta: vmp.Bernoulli(logits=eta), 1, special.log_expit),
    "censored": (lambda eta: vmp.Censored(vmp.Normal(eta, sd=1), upper=2), 2, lambda eta: special.log_ndtr(eta - 2)),
}


@pytest.mark.parametrize("name, size, copies", [("counts", 1, 1), ("counts", 3, 500), *((x, 3, 1) for x in ONE_SIDED)])
def test_walls_cut_off_a_vague_prior(name, size, copies):
    (likelihood, y, log), rng = ONE_SIDED[name], np.random.default_rng(0)
    X, draws = np.c_[np.ones(12), rng.normal(size=(12, size - 1))], 1000 * rng.normal(size=(40_000, size))
    fit = vmp.infer(linear(np.tile(X, (copies, 1)), 1000, likelihood, np.full(12 * copies, y)))
    logs = copies * log(draws @ X.T).sum(1)
    assert_near(fit["w"], draws, logs)
    assert fit.converged and -40 < fit.elbo < fit.log_evidence == approx(special.logsumexp(logs) - np.log(4e4), abs=0.1)


def test_every_read_of_a_sampled_fit_keeps_within_the_walls(tmp_path):
    X, rng = np.c_[np.ones(20), np.linspace(-1, 1, 20)], np.random.default_rng(0)
    g, draws = linear(X, 30, counts, np.r_[np.zeros(19), np.nan]), 30 * rng.normal(size=(100_000, 2))
    g.define("eta", g["X"] @ g["w"])
    logs, new = -np.exp(draws @ X[:19].T).sum(1), np.array([[1, 0.5], [1, 3.0]])
    weights = special.softmax(logs)
    vmp.infer(g).save(tmp_path / "fit.vmp")
    for fit in (vmp.infer(g), vmp.load(tmp_path / "fit.vmp")):
        assert fit["w"].cov == approx(np.cov(draws.T, aweights=weights), abs=25)
        assert_near(fit.predict("eta", {"X": new}), draws @ new.T, logs)
        assert fit.predict("y", {"X": new[:1]}).mean < 0.01 and fit["w"].sample(2000, seed=0)[:, 0].max() < 0
        zeros = weights @ np.exp(-np.exp(np.minimum(draws @ new.T, 99)))
        assert np.exp(fit.score({"X": new, "y": [0, 0]})) == approx(zeros, abs=0.03)
        assert fit.psis().verdict == "good" and abs(fit.loo(draws=200).elpd) < 1
        assert fit.check()["w"].verdict == "good" and "w[1]" in str(fit.summary()) and fit.predict("y").mean[0] < 1


def test_repeated_rows_are_counted_by_their_labels_too():
    g, level, grid = vmp.FactorGraph(), np.resize(["a", "b", "b"], 900), np.linspace(-5000, 5, 50_000)
    row, rate = g.plate("row", 900), g.add("rate", vmp.Normal(0, sd=1000), g.plate("level", ["a", "b"]))
    g.add("y", counts(rate[g.data("which", level, row)]), row, observed=3 * (level == "b"))
    fit = vmp.infer(g)
    assert Exact.of(fit).rows == 4
    assert_near(fit[rate["a"]], grid, -300 * np.exp(grid) - grid**2 / 2e6)


def test_many_levels_with_no_count():
    """Too many unknowns to sample. Each level's posterior is its own."""
    level, grid = np.arange(1000) % 50, np.linspace(-5000, 5, 50_000)
    g = vmp.FactorGraph()
    row, rate = (
        g.plate("row", 1000),
        g.add("rate", vmp.Normal(0, sd=1000), g.plate("level", [f"L{k}" for k in range(50)])),
    )
    g.add("y", counts(rate[g.data("which", [f"L{k}" for k in level], row)]), row, observed=3 * (level >= 10))
    fit = vmp.infer(g)
    assert_near(fit[rate["L4"]], grid, -20 * np.exp(grid) - grid**2 / 2e6)
    assert fit["rate"].sd[10:] == approx(60**-0.5, rel=0.02)


def test_a_weibull_regression_with_no_event():
    rng = np.random.default_rng(0)
    time, x = rng.exponential(size=30), stats.zscore(rng.normal(size=30))
    fit = vmp.infer(vmp.models.regression("Surv(time, died) ~ x", {"time": time, "x": x, "died": 0 * x}, "weibull"))
    level, slope = 2.5 * rng.normal(size=(2, 60_000, 1)) + [[[np.log(time.mean())]], [[0]]]
    shape = rng.gamma(0.5, 1000, (60_000, 1))
    logs = -np.exp(np.minimum(shape * (np.log(time) - level - slope * x), 99)).sum(1)
    for name, values in {"intercept": level, "x": slope, "shape": shape}.items():
        assert_near(fit[name], values[:, 0], logs)


def test_a_population_moves_into_a_narrow_cone():
    def log_density(x):
        return np.where((x > 0).all(1), stats.norm.logpdf(x).sum(1), -np.inf)

    start = Proposal.at(np.ones(1), np.ones((1, 12)), 0.2 * np.eye(12)[None])
    found = moved(log_density, start, 1e6, np.random.default_rng(0))
    assert found.settled and found.log_totals[-1] == approx(-12 * np.log(2), abs=0.3)
    assert found.points.mean(0) == approx(stats.halfnorm.mean(), abs=0.06)
    assert found.points.std(0) == approx(stats.halfnorm.std(), rel=0.1)


@pytest.mark.parametrize("tilt", [0.0, 0.3])
def test_a_black_box_keeps_both_its_modes(tilt):
    def log_density(x):
        return tilt * x - (x**2 - 9) ** 2 / 2

    g, grid = vmp.FactorGraph(), np.linspace(-5, 5, 4001)
    g.factor("box", vmp.BlackBox(log_density, g.add("x", vmp.Normal(0, sd=5))))
    fit, logs = vmp.infer(g), log_density(grid) + stats.norm.logpdf(grid, 0, 5)
    assert_near(fit["x"], grid, logs)
    assert fit[g["x"] > 0].mean == approx(special.softmax(logs) @ (grid > 0), abs=0.03)
    assert fit.log_evidence == approx(special.logsumexp(logs) + np.log(grid[1] - grid[0]), abs=0.05)


def test_a_few_outliers_leave_their_share_and_spread_vague():
    rng = np.random.default_rng(0)
    y = rng.normal(size=20) * np.r_[6, 6, np.ones(18)]
    g = vmp.FactorGraph()
    row, kind = g.plate("row", 20), g.plate("kind", 2)
    sd = g.add("sd", vmp.HalfNormal(g.data("scale", [1.0, 8.0], kind)), kind)
    wild = g.add("wild", vmp.Bernoulli(g.add("share", vmp.Beta(1, 6))), row)
    g.add("y", vmp.Normal(0, sd=sd[wild]), row, observed=y)
    fit, shares, sds = vmp.infer(g), rng.beta(1, 6, (60_000, 1)), abs(rng.normal(size=(60_000, 2))) * [1, 8]
    usual, rare = (1 - shares) * stats.norm.pdf(y, 0, sds[:, :1]), shares * stats.norm.pdf(y, 0, sds[:, 1:])
    logs = np.log(usual + rare + 1e-300).sum(1)
    assert_near(fit["sd"], sds, logs)
    assert_near(fit["share"], shares[:, 0], logs)
    assert fit["wild"].mean == approx(special.softmax(logs) @ (rare / (usual + rare + 1e-300)), abs=0.05)


def test_two_groups_of_rows_under_heavy_tails_are_two_modes():
    g, y, grid = vmp.FactorGraph(), np.array([-5, -4.5, 5, 5.5]), np.linspace(-30, 30, 3001)
    g.add("y", vmp.StudentT(2, g.add("centre", vmp.Normal(0, sd=20)), precision=1), g.plate("row", 4), observed=y)
    assert_near(vmp.infer(g)["centre"], grid, stats.t.logpdf(y, 2, grid[:, None]).sum(1) - grid**2 / 800)


def test_walls_of_rows_that_were_added_in_a_loop():
    g, x, draws = vmp.FactorGraph(), np.linspace(-1, 2, 10), np.random.default_rng(0).normal(0, 100, (40_000, 2))
    a, b = (g.add(name, vmp.Normal(0, sd=100)) for name in "ab")
    for k in range(10):
        g.add(f"y{k}", counts(a + b * x[k]), observed=0)
    assert_near(vmp.infer(g)["a"], draws[:, 0], ONE_SIDED["counts"][2](draws[:, :1] + draws[:, 1:] * x).sum(1))


def test_walls_of_a_softmax():
    X, draws = np.c_[np.ones(9), np.repeat([-1, 0, 1], 3)], np.random.default_rng(0).normal(0, 100, (80_000, 2, 3))
    g, y = vmp.FactorGraph(), np.arange(9) // 3
    logits = g.data("X", X, row := g.plate("row", 9)) @ g.add("w", vmp.Normal(np.zeros((2, 3)), sd=100))
    g.add("y", vmp.Categorical(logits=logits), row, observed=y)
    assert_near(vmp.infer(g)["w"], draws, special.log_softmax(X @ draws, -1)[:, np.arange(9), y].sum(1))


def test_a_sampled_effect_is_recalled_among_new_groups():
    table = {"g": np.repeat(list("abcd"), 4), "y": np.repeat([0.0, 1, 9, 10], 4) + np.tile([-0.3, -0.1, 0.1, 0.3], 4)}
    fit = vmp.infer(vmp.models.regression("y ~ (1 | g)", table, "student", df=4))
    found = fit.predict("y", new := {"g": ["d", "new"]})
    assert fit.mixture.is_sampled and found.mean == approx([10, 5], abs=0.4) and found.sd[0] < 1 < 4 < found.sd[1]
    scores = fit.score(new | {"y": [10, 10]})
    assert scores == approx(found.log_density([10, 10]), abs=0.3) and scores[0] > -0.5


@pytest.mark.parametrize("noise, centre, prior", [(0.5, 0, 1), (0.5, 0.3, 1), (0.01, 0, 1), (0.2, 0, 10)])
def test_a_product_keeps_both_its_signs_and_all_its_ridge(noise, centre, prior):
    g, grid = vmp.FactorGraph(), prior * np.linspace(-7, 7, 20_001)
    a, b = g.add("a", vmp.Normal(centre, sd=prior)), g.add("b", vmp.Normal(0, sd=prior))
    g.add("y", vmp.Normal(a * b, sd=noise), observed=4.0)
    logs = stats.norm.logpdf(grid, centre, prior) + stats.norm.logpdf(4, 0, np.hypot(noise, prior * grid))
    assert_near((fit := vmp.infer(g))["a"], grid, logs)
    assert fit.log_evidence == approx(special.logsumexp(logs) + np.log(grid[1] - grid[0]), abs=0.05)


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_loading_keeps_one_sign(in_a_loop):
    g, y = vmp.FactorGraph(), [3.0, -4.0, 5.0]
    loading, row = g.add("loading", vmp.Normal(0, sd=3)), g.plate("row", 3)
    for k, own in enumerate(y) if in_a_loop else [(0, y)]:
        score = g.add(f"score{k}", vmp.Normal(0, sd=1), plates := () if in_a_loop else row)
        g.add(f"y{k}", vmp.Normal(loading * score, sd=0.5), plates, observed=own)
    assert abs(vmp.infer(g)["loading"].mean) > 2


@pytest.mark.parametrize("shape, rate", [(2, 1), (0.5, 1e-3)])
def test_one_event_makes_a_funnel_of_a_weibull_shape(shape, rate):
    g, time = vmp.FactorGraph(), np.random.default_rng(0).exponential(size=12)
    row, level = g.plate("row", 12), g.add("level", vmp.Normal(0, sd=1000))
    life = vmp.Weibull(g.add("shape", vmp.Gamma(shape, rate=rate)), scale=vmp.exp(level))
    g.add("y", vmp.Censored(life, event=g.data("event", np.arange(12) == 0, row)), row, observed=time)
    shapes, scaled = (x.ravel() for x in np.meshgrid(np.geomspace(1e-4, 30, 200), np.linspace(-5, 60, 400)))
    scores = shapes[:, None] * np.log(time) - scaled[:, None]
    logs = scores[:, 0] - np.exp(scores).sum(1) - (scaled / shapes) ** 2 / 2e6 + shape * np.log(shapes) - rate * shapes
    assert_near((fit := vmp.infer(g))["level"], scaled / shapes, logs)
    assert_near(fit["shape"], shapes, logs)


def test_an_explosive_series_presses_into_a_corner_of_the_stationary_region():
    y = signal.lfilter([1], [1, -0.6, -0.5], np.random.default_rng(0).normal(size=150))
    g, lags = vmp.FactorGraph(), np.c_[y[1:-1], y[:-2]]
    mean = g.data("lags", lags, row := g.plate("row", 148)) @ g.add("ar", vmp.Stationary(2))
    g.add("y", vmp.Normal(mean, sd=g.add("precision", vmp.Gamma(1, rate=1)) ** -0.5), row, observed=y[2:])
    under, over = (x.ravel() for x in np.meshgrid(np.geomspace(1e-9, 1e-3, 150), np.geomspace(1e-7, 0.1, 150)))
    values = np.c_[2 - over - under, over - 1]  # by their distances from two walls
    logs = np.log(under * over) - 75 * np.log1p(((y[2:] - values @ lags.T) ** 2).sum(1) / 2)
    assert (fit := vmp.infer(g)).converged and fit.sweeps < 100
    assert_near(fit["ar"], values, logs)


@pytest.mark.parametrize("size", [2, 4])
def test_what_constraints_order_is_drawn_in_order(size):
    g, draws = vmp.FactorGraph(), np.sort(np.random.default_rng(0).normal(size=(20_000, size)))
    x = g.add("x", vmp.Normal(np.zeros(size), sd=1))
    g.constrain("rises", np.diff(np.eye(size), axis=0) @ x > 0)
    assert_near((fit := vmp.infer(g))["x"], draws, np.zeros(len(draws)))
    assert np.diff(fit.sample(1000, "x", seed=0)).min() > 0


def test_a_bound_shapes_what_follows_the_bounded_variable():
    g, rng = vmp.FactorGraph(), np.random.default_rng(0)
    g.constrain("positive", (x := g.add("x", vmp.Normal(0, sd=1))) > 0)
    g.add("y", vmp.Normal(g.add("twin", vmp.Normal(x, sd=0.1)), sd=1), observed=0.0)
    draws = abs(rng.normal(size=20_000)) + 0.1 * rng.normal(size=20_000)
    assert_near(vmp.infer(g)["twin"], draws, -(draws**2) / 2)
