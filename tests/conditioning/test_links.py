"""Sparse groups, skewed coefficients, heavy tails and local spreads, against grids and importance sampling."""

import numpy as np
import pytest
from scipy import special, stats

import vmp


def moments(grid, logs):
    weights = special.softmax(logs)
    mean = weights @ grid
    return mean, np.sqrt(weights @ (grid - mean) ** 2), np.interp([0.025, 0.975], np.cumsum(weights), grid)


@pytest.mark.parametrize("length", [1, 2])
def test_groups_with_a_known_spread_are_integrated_out(length):
    """Each group's effect is an intercept, or an intercept and a slope. Some rows are missing."""
    rng, sds = np.random.default_rng(0), np.array([2.5, 1.0])[:length]
    design = np.stack([np.ones((120, 4)), rng.normal(size=(120, 4))], -1)[..., :length]
    y = 1.0 * (rng.logistic(size=(120, 4)) < -2 + (design * (sds * rng.normal(size=(120, 1, length)))).sum(-1))
    y[::5, 0] = np.nan
    g = vmp.FactorGraph()
    group, visit = g.plate("group", 120), g.plate("visit", 4)
    effect = g.add("effect", vmp.Normal(0, sd=sds), group)
    logits = g.add("base", vmp.Normal(0, sd=10)) + g.data("design", design, (group, visit)) @ effect
    g.add("y", vmp.Bernoulli(logits=logits), (group, visit), observed=y)
    fit = vmp.infer(g)

    nodes, weights = np.polynomial.hermite_e.hermegauss(22)
    points = np.stack(np.meshgrid(*[nodes] * length), -1).reshape(-1, length)
    masses, grid = np.prod(np.meshgrid(*[weights / weights.sum()] * length), 0).ravel(), np.linspace(-3.6, -0.4, 17)
    shifts = design @ (points * sds).T
    rows = (np.nan_to_num(y[..., None] * (b + shifts) - np.logaddexp(0, b + shifts)) for b in grid)
    logs = np.array([np.log(np.exp(x.sum(1)) @ masses).sum() for x in rows]) + stats.norm.logpdf(grid, 0, 10)
    mean, sd, _ = moments(grid, logs)
    assert "quadrature" in fit.approximation["p(y)"].form
    assert abs(fit["base"].mean - mean) < 0.1 * sd and abs(fit["base"].sd / sd - 1) < 0.06
    assert fit.elbo + 1 < fit.log_evidence == pytest.approx(special.logsumexp(logs) + np.log(0.2), abs=0.15)


@pytest.mark.parametrize("on_a_plate", [False, True])
def test_a_coefficient_under_separation_keeps_its_skew(on_a_plate):
    """10 of 10 respond in one arm, and 8 of 30 in the other."""
    g, arm, y = vmp.FactorGraph(), np.repeat([0, 1], [30, 10]), np.repeat([1, 0, 1], [8, 22, 10])
    row = g.plate("row", 40)
    if on_a_plate:
        logits = g.add("odds", vmp.Normal(0, sd=20), g.plate("arms", 2))[g.data("arm", arm, row)]
    else:
        logits = g.data("arm", np.eye(2)[arm], row) @ g.add("odds", vmp.Normal(np.zeros(2), sd=20))
    g.add("y", vmp.Bernoulli(logits=logits), row, observed=y)
    fit, grid = vmp.infer(g), np.linspace(-10, 120, 5000)
    mean, sd, ends = moments(grid, -10 * np.logaddexp(0, -grid) - grid**2 / 800)
    found = fit["odds"]
    assert abs(found.mean[1] - mean) < 0.05 * sd and abs(found.sd[1] / sd - 1) < 0.05
    assert np.allclose(np.array(found.interval())[:, 1], ends, atol=0.06 * sd)
    assert (found.sample(4000, seed=0)[:, 1] < 0).mean() < 0.002 and list(fit) == ["odds"]


def test_heavy_tailed_noise_leaves_a_mean_its_whole_sd():
    y, g = np.random.default_rng(0).standard_t(3, 25), vmp.FactorGraph()
    mean, scale = g.add("mean", vmp.Normal(0, sd=10)), g.add("scale", vmp.HalfNormal(3.0))
    g.add("y", vmp.StudentT(3, mean, scale=scale), g.plate("row", 25), observed=y)
    means, scales = np.linspace(-2, 2, 100), np.linspace(0.2, 3.5, 100)
    logs = (
        stats.t.logpdf(y[:, None, None], 3, means[:, None], scales).sum(0) - means[:, None] ** 2 / 200 - scales**2 / 18
    )
    fit = vmp.infer(g)
    for name, grid, axis in (("mean", means, 1), ("scale", scales, 0)):
        mean, sd, _ = moments(grid, special.logsumexp(logs, axis))
        assert abs(fit[name].mean - mean) < 0.03 * sd and abs(fit[name].sd / sd - 1) < 0.03


@pytest.mark.parametrize(("df", "digits"), [(None, 0), (2, 9)])
def test_noise_that_collapses_on_ties_is_refused_with_a_remedy_that_works(df, digits):
    rng = np.random.default_rng(0)
    y = (rng.random(200) < 0.2) * rng.uniform(1, 12, 200).round(digits)

    def model(df):
        g = vmp.FactorGraph()
        mean, precision = g.add("mean", vmp.Normal(0, sd=10)), g.add("precision", vmp.Gamma(1e-6, rate=1e-6))
        noise = vmp.StudentT(df or g.add("df", vmp.Gamma(2, rate=0.1)), mean, precision=precision)
        g.add("y", noise, g.plate("row", 200), observed=y)
        return g

    with pytest.raises(vmp.DataError, match=r"'y': \d+ of its 200 values are 0.*fixed df of \d+") as refusal:
        vmp.infer(model(df))
    advised = int(str(refusal.value).split("df of ")[1].split()[0])
    assert vmp.infer(model(advised))["mean"].sd > 1e-2


@pytest.mark.parametrize(("rows", "features"), [(50, 100)])
def test_wide_ard_keeps_its_coverage(rows, features):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows + 500, features))
    y = 2 * X[:, 0] - X[:, 1] + X[:, 2] + rng.normal(size=rows + 500)
    prediction = vmp.infer(vmp.models.ard_regression(X[:rows], y[:rows])).predict("y", {"X": X[rows:]})
    lower, upper = prediction.interval(0.9)
    assert 0.8 < np.mean((lower < y[rows:]) & (y[rows:] < upper)) < 0.97
    assert np.std(prediction.mean - y[rows:]) < 1.25


def test_a_spread_for_each_of_a_few_kinds_of_group():
    rng, kinds = np.random.default_rng(0), np.repeat(["calm", "wild"], 8)
    y = rng.normal(size=16) * np.repeat([1.1, 2.5], 8)
    g = vmp.FactorGraph()
    group, sd = g.plate("group", 16), g.add("sd", vmp.HalfNormal(2.0), g.plate("kinds", ["calm", "wild"]))
    effect = g.add("effect", vmp.Normal(0, sd=sd[g.data("kind", kinds, group)]), group)
    g.add("y", vmp.Normal(effect, sd=1), group, observed=y)
    fit, grid = vmp.infer(g), np.linspace(0, 10, 2000)
    new = fit.predict("y", {"kinds": vmp.Plate(["wild", "other", "calm"]), "kind": ["calm", "wild", "other"]})
    for k, own in enumerate(y.reshape(2, 8)):
        mean, sd, ends = moments(grid, stats.norm.logpdf(own, 0, np.hypot(1, grid[:, None])).sum(1) - grid**2 / 8)
        assert np.allclose([fit["sd"].mean[k], *np.array(fit["sd"].interval())[:, k]], [mean, *ends], atol=0.15 * sd)
        assert new.var[k] == pytest.approx(1 + mean**2 + sd**2, rel=0.05)
    assert new.var[2] == pytest.approx(5, rel=0.05)


def test_a_weight_near_zero_keeps_its_tails_on_tall_data():
    rng = np.random.default_rng(2)
    X = np.linalg.qr(rng.normal(size=(400, 6)))[0] * 20  # orthogonal, so each weight's posterior is one integral
    y = X[:, :2] @ [2, 0.15] + rng.normal(size=400)
    g = vmp.FactorGraph()
    row, relevance = g.plate("row", 400), g.add("relevance", vmp.Gamma(np.full(6, 0.5), rate=1e-4))
    weights = g.add("weights", vmp.Normal(0, precision=relevance))
    g.add("y", vmp.Normal(g.data("X", X, row) @ weights, sd=1), row, observed=y)
    found = vmp.infer(g)["weights"]

    grid = np.linspace(-1, 3, 8001)[:, None]
    density = np.exp(-200 * (grid - X.T @ y / 400) ** 2) / (2e-4 + grid**2)
    density /= density.sum(0)
    mean = (density * grid).sum(0)
    sd = np.sqrt((density * (grid - mean) ** 2).sum(0))
    assert (abs(found.mean - mean) < 0.05 * sd).all()
    np.testing.assert_allclose(found.sd, sd, rtol=0.05)


def test_a_separated_regression_predicts_and_scores():
    X, new = np.random.default_rng(0).normal(size=(80, 2)), np.array([[0.1, 0.0], [-0.3, 1.0]])
    fit = vmp.infer(vmp.models.glm(X, X[:, 0] > 0))
    assert fit.mixture.names[0] not in fit.graph  # a copy of the skewed weight

    draws = fit.sample(40_000, seed=0)
    expected = special.expit(draws["intercept"][:, None] + draws["weights"] @ new.T).mean(0)
    np.testing.assert_allclose(fit.predict("y", {"X": new}).mean, expected, atol=0.005)
    np.testing.assert_allclose(np.exp(fit.score({"X": new, "y": [1, 1]})), expected, atol=0.005)
