"""Leave-one-out against closed forms, grids and refits; and the same through ArviZ."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from scipy import special, stats

import vmp
from vmp.posterior.loo.likelihood import Likelihood
from vmp.posterior.loo.units import units_of
from vmp.posterior.prediction.query import Query


def gaussian_loo(cov, y):
    """Of y ~ Normal(0, cov)."""
    precision = np.linalg.inv(cov)
    return stats.norm.logpdf(precision @ y / np.diag(precision), 0, np.diag(precision) ** -0.5)


def grid_loo(logs, prior=0.0):
    """From each row's log likelihood (points, rows) on a grid."""
    whole = logs.sum(1) + prior
    return special.logsumexp(whole) - special.logsumexp(whole[:, None] - logs, 0)


def with_rows(n):
    g = vmp.FactorGraph()
    return g, g.plate("row", n), np.random.default_rng(0)


def grouped(who, y):
    g, row, _ = with_rows(len(y))
    mean, effect = g.add("mean", vmp.Normal(0, sd=3)), g.add("u", vmp.Normal(0, sd=2), g.plate("group", who.max() + 1))
    g.add("y", vmp.Normal(mean + effect[g.data("who", who, row)], sd=0.3), row, observed=y)
    return vmp.infer(g), 9 + 4 * (who[:, None] == who) + 0.09 * np.eye(len(y))


@pytest.mark.parametrize("each", [1, 2, 5])
def test_gaussian_effects_of_a_row_or_a_small_group(each):
    rng, who = np.random.default_rng(0), np.arange(30) // each
    y = 2 * rng.normal(size=30)[who] + 0.3 * rng.normal(size=30)
    fit, cov = grouped(who, y)
    found, exact = fit.loo(), gaussian_loo(cov, y)
    assert_allclose(found.pointwise, exact, atol=0.02)
    assert (found.elpd, found.se) == approx((exact.sum(), np.sqrt(30 * exact.var())), abs=0.1) and not found.refits


def test_whole_groups_and_gaps():
    rng, who = np.random.default_rng(0), np.arange(36) // 3
    y = 2 * rng.normal(size=12)[who] + 0.3 * rng.normal(size=36)
    fit, cov = grouped(who, y)
    whole = stats.multivariate_normal(cov=cov).logpdf(y)
    rest = [stats.multivariate_normal(cov=cov[np.ix_(who != k, who != k)]).logpdf(y[who != k]) for k in range(12)]
    assert_allclose(fit.loo(over="group").pointwise, whole - np.array(rest), atol=0.03)
    seen = np.arange(36) % 7 > 0
    found = grouped(who, np.where(seen, y, np.nan))[0].loo()
    assert_allclose(found.pointwise[seen], gaussian_loo(cov[np.ix_(seen, seen)], y[seen]), atol=0.02)
    assert not found.pointwise[~seen].any() and found.copies.sum() == seen.sum()


def test_an_outlier_is_refitted():
    g, row, rng = with_rows(12)
    x, y = np.r_[rng.normal(size=11), 25], np.r_[rng.normal(size=11), 30]
    g.add("y", vmp.Normal(g.add("slope", vmp.Normal(0, sd=3)) * g.data("x", x, row), sd=1), row, observed=y)
    fit = vmp.infer(g)
    assert fit.loo().refits == 1
    assert_allclose(fit.loo().pointwise, gaussian_loo(9 * np.outer(x, x) + np.eye(12), y), atol=0.01)
    with pytest.warns(vmp.ConvergenceWarning, match="too optimistic"):
        assert fit.loo(refits=0).unreliable == 1


def test_assignments_are_summed_out():
    g, row, rng = with_rows(80)
    x = rng.normal(size=80) + 3 * (rng.random(80) < 0.4)
    g.add("x", vmp.Normal(3 * g.add("z", vmp.Bernoulli(g.add("w", vmp.Beta(1, 1))), row), sd=1), row, observed=x)
    w = np.linspace(0, 1, 801)[1:-1, None]
    exact = grid_loo(np.log((1 - w) * stats.norm.pdf(x) + w * stats.norm.pdf(x, 3)))
    assert_allclose(vmp.infer(g).loo().pointwise, exact, atol=0.02)


@pytest.mark.parametrize("kind", ["lognormal", "gamma", "beta"])
def test_a_latent_number_for_each_count(kind):
    g, row, rng = with_rows(40)
    y = rng.poisson(np.exp(2 + rng.normal(size=40)))
    if kind == "lognormal":
        u = g.add("u", vmp.Normal(g.add("m", vmp.Normal(0, sd=3)), sd=1), row)
        g.add("y", vmp.Poisson(vmp.exp(u)), row, observed=y)
        m, u = np.linspace(1, 3, 101), np.linspace(-5, 8, 1301)
        logs = np.log(0.01 * stats.norm.pdf(u, m[:, None]) @ stats.poisson.pmf(y, np.exp(u)[:, None]))
        exact = grid_loo(logs, stats.norm.logpdf(m, 0, 3))
    elif kind == "gamma":
        g.add("y", vmp.Poisson(g.add("rate", vmp.Gamma(0.6, rate=0.05), row)), row, observed=(y := y - y.min()))
        exact = stats.nbinom.logpmf(y, 0.6, 0.05 / 1.05)
    else:
        g.add("y", vmp.Binomial(200, g.add("p", vmp.Beta(0.8, 9), row)), row, observed=y)
        exact = stats.betabinom.logpmf(y, 200, 0.8, 9)
    assert_allclose(vmp.infer(g).loo(draws=2000).pointwise, exact, atol=0.03)


def test_a_vector_for_each_row():
    g, row, rng = with_rows(10)
    loadings, y = rng.normal(size=(4, 2)), rng.normal(size=(10, 4))
    g.add("y", vmp.Normal(loadings @ g.add("z", vmp.Normal(np.zeros(2), sd=1), row), sd=0.2), row, observed=y)
    exact = stats.multivariate_normal(cov=loadings @ loadings.T + 0.04 * np.eye(4)).logpdf(y)
    assert_allclose(vmp.infer(g).loo().pointwise, exact, rtol=1e-6)


def test_chains():
    g, time, rng = with_rows(20)
    y = rng.normal(size=20).cumsum()
    level = g.chain("level", vmp.Normal(0, sd=1), lambda before: vmp.Normal(before, sd=1), along=time)
    g.add("y", vmp.Normal(level, sd=0.3), time, observed=y)
    cov = 1 + np.minimum.outer(np.arange(20), np.arange(20)) + 0.09 * np.eye(20)
    assert_allclose(vmp.infer(g).loo().pointwise, gaussian_loo(cov, y), atol=0.05)

    g, time, rng = with_rows(8)
    y, moves = 5 * np.array([0, 0, 1, 0, 1, 1, 1, 0]) + rng.normal(size=8), np.array([[0.9, 0.1], [0.2, 0.8]])
    table = g.data("on", moves[:, 1], g.plate("k", 2))
    state = g.chain("state", vmp.Bernoulli(0.5), lambda before: vmp.Bernoulli(table[before]), along=time)
    g.add("y", vmp.Normal(5 * state, sd=1), time, observed=y)
    paths = np.indices((2,) * 8).reshape(8, -1).T
    exact = grid_loo(stats.norm.logpdf(y, 5 * paths), np.log(moves[paths[:, :-1], paths[:, 1:]]).sum(1))
    assert_allclose(vmp.infer(g).loo().pointwise, exact, atol=0.05)


def test_a_learned_spread_of_one_effect_for_each_row():
    y, se = np.array([28, 8, -3, 7, -1, 1, 18, 12]), np.array([15, 10, 16, 11, 9, 11, 10, 18])
    g, school, _ = with_rows(8)
    theta = g.add("theta", vmp.Normal(g.add("mu", vmp.Normal(0, sd=5)), sd=g.add("tau", vmp.HalfCauchy(5))), school)
    g.add("y", vmp.Normal(theta, sd=g.data("se", se, school)), school, observed=y)
    mu, tau = (x.reshape(-1, 1) for x in np.meshgrid(np.linspace(-20, 25, 91), np.arange(0.1, 100, 0.2)))
    prior = stats.norm.logpdf(mu, 0, 5) + stats.halfcauchy.logpdf(tau, 0, 5)
    assert_allclose(
        vmp.infer(g).loo().pointwise, grid_loo(stats.norm.logpdf(y, mu, np.hypot(tau, se)), prior[:, 0]), atol=0.03
    )


def test_counts_are_copies_and_submodels_are_weighed():
    g = vmp.FactorGraph()
    side = g.plate("side", 2, counts=[6, 14])
    g.add("y", vmp.Bernoulli(g.add("p", vmp.Beta(1, 1))), side, observed=[0, 1])
    assert vmp.infer(g).loo().elpd == approx(6 * np.log(6 / 21) + 14 * np.log(14 / 21), abs=0.1)

    g, toss, _ = with_rows(20)
    y, bent = np.arange(20) < 14, g.add("bent", vmp.Bernoulli(0.5))
    with g.when(bent, 0):
        g.add("y", vmp.Bernoulli(0.5), toss, observed=y)
    with g.when(bent, 1):
        g.add("y", vmp.Bernoulli(g.add("p", vmp.Beta(1, 1))), toss, observed=y)
    fit, whole = vmp.infer(g), 0.5**20 + special.beta(15, 7)
    exact = np.log(whole / (0.5**19 + special.beta(15 - y, 7 - ~y)))
    assert_allclose(fit.loo().pointwise, exact, atol=0.01)
    assert fit.to_arviz(draws=50)["log_likelihood"]["y"].shape == (1, 50, 20)


def test_refusals(tmp_path):
    fit = grouped(np.arange(6) // 2, np.arange(6.0))[0]
    for options, message in ({"names": "u"}, "not an observed"), ({"over": "y"}, "a plate"), ({"draws": 5}, "draws"):
        with pytest.raises(vmp.ModelError, match=message):
            fit.loo(**options)
    fit.save(tmp_path / "fit.vmp", data=False)
    loaded = vmp.load(tmp_path / "fit.vmp")
    for call in (loaded.loo, lambda: loaded.to_arviz(log_likelihood=True)):
        with pytest.raises(vmp.DataError, match="left out"):
            call()
    assert "log_likelihood" not in loaded.to_arviz(draws=5)


def test_arviz_finds_the_same_elpd_and_plots_replicates():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import arviz
    rng, who = np.random.default_rng(0), np.arange(30) // 2
    y = 2 * rng.normal(size=15)[who] + 0.3 * rng.normal(size=30)
    fit, cov = grouped(who, y)
    exported = fit.to_arviz(draws=2000)
    found = arviz.loo(exported)
    assert (found.elpd if hasattr(found, "elpd") else found.elpd_loo) == approx(gaussian_loo(cov, y).sum(), abs=0.1)
    replicates, posterior = exported["posterior_predictive"]["y"], exported["posterior"]
    assert replicates.dims == exported["log_likelihood"]["y"].dims == ("chain", "draw", "row")
    noise = replicates.values - posterior["mean"].values[..., None] - posterior["u"].values[..., who]
    assert noise.std() == approx(0.3, rel=0.02)
    if arviz.__version__.startswith("0."):
        assert arviz.plot_ppc(exported, num_pp_samples=3, mean=False).lines
    assert "log_likelihood" not in fit.to_arviz(draws=5, log_likelihood=False)
    y[4] = np.nan
    assert grouped(who, y)[0].to_arviz(draws=5)["log_likelihood"]["y"].shape == (1, 5, 29)


def test_a_factor_model_against_a_grid():
    g, row, rng = with_rows(60)
    y = rng.normal(size=60) * 3
    scale, z = g.add("scale", vmp.Normal(3, sd=2)), g.add("z", vmp.Normal(0, sd=1), row)
    g.add("y", vmp.Normal(scale * z, sd=1), row, observed=y)
    g.factorize(scale, z)
    grid = np.linspace(1, 7, 301)
    exact = grid_loo(stats.norm.logpdf(y, 0, np.hypot(grid[:, None], 1)), stats.norm.logpdf(grid, 3, 2))
    assert vmp.infer(g).loo().elpd == approx(exact.sum(), abs=0.25)


def test_rare_draws_of_almost_no_noise_leave_the_densities_of_a_small_group_sound():
    rng, who = np.random.default_rng(0), np.arange(8) // 2
    g, row, _ = with_rows(8)
    effect, y = g.add("u", vmp.Normal(0, sd=2), g.plate("group", 4)), rng.normal(size=8)
    g.add("y", vmp.Normal(effect[g.data("who", who, row)], sd=g.add("sd", vmp.HalfNormal(1))), row, observed=y)
    fit = vmp.infer(g)
    likelihood = Likelihood(Query(fit.graph, fit), units_of(fit.graph, ["y"])[0])
    sds = np.array([0.5, 1e-7, 0.8, 3e-5] + [0.5] * 96)
    found = likelihood({likelihood.variables[0]: sds}, 100)[:4]
    exact = [gaussian_loo(4 * (who[:, None] == who) + sd**2 * np.eye(8), y) for sd in (0.5, 0.5, 0.8, 3e-5)]
    assert_allclose(found, exact, rtol=1e-5)


@pytest.mark.parametrize(("each", "outlier"), [(3, 0), (150, 0), (150, 9)])
def test_logs_that_are_too_many_to_hold_give_the_same_answer_in_two_passes(each, outlier, monkeypatch):
    who = np.arange(300) // each
    fit, _ = grouped(who, np.r_[outlier, 0.1 * np.random.default_rng(0).normal(size=299)])
    held = fit.loo(draws=200, refits=20)
    monkeypatch.setattr("vmp.posterior.loo.estimate._HELD", 0)
    summed = fit.loo(draws=200, refits=20)
    for name in ("pointwise", "pareto_k", "fitted"):
        assert_allclose(getattr(summed, name), getattr(held, name), rtol=1e-9)
