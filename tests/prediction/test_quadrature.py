"""Predictions that integrate over a parameter, against direct sums."""

import numpy as np
from scipy import special, stats

import vmp
from vmp.families import Gamma
from vmp.posterior.correction.draws import _quantiles


def test_a_noise_that_is_a_product_of_two_variables_needs_no_draws():
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    row, who = g.plate("row", 60), g.plate("who", 4)
    noise, own = g.add("noise", vmp.Gamma(2, rate=2)), g.add("own", vmp.Gamma(4, rate=4), who)
    precision = noise * own[g.data("person", np.arange(60) % 4, row)]
    g.add("y", vmp.Normal(g.add("mean", vmp.Normal(0, sd=3)), precision=precision), row, observed=rng.normal(size=60))
    fit = vmp.infer(g, q="mean-field")
    new = fit.predict("y", {"person": [0, 3]})
    inverse = {name: (p := fit[name].params)["rate"] / (p["shape"] - 1) for name in ("noise", "own")}
    np.testing.assert_allclose(new.mean, fit["mean"].mean, rtol=1e-12)
    np.testing.assert_allclose(new.var, fit["mean"].var + inverse["noise"] * inverse["own"][[0, 3]], rtol=1e-6)


def test_intervals_of_counts_are_the_quantiles_of_their_summed_probabilities():
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    row, x, new = g.plate("row", 12), rng.normal(size=12), np.r_[np.linspace(-2, 2, 60), 4, 5]
    slope = g.add("slope", vmp.Normal(0, sd=1))
    g.add("y", vmp.Poisson(vmp.exp(slope * g.data("x", x, row))), row, observed=rng.poisson(np.exp(x)))
    fit = vmp.infer(g, q="mean-field")
    slopes = fit["slope"].mean + fit["slope"].sd * special.ndtri(np.arange(0.5, 20_000) / 20_000)
    for level, end in zip((0.05, 0.95), fit.predict("y", {"x": new}).interval(0.9)):
        under, at = (special.pdtr(np.maximum(k, 0), np.exp(slopes[:, None] * new)).mean(0) for k in (end - 1, end))
        assert (under * (end > 0) < level + 1e-4).all() and (at > level - 1e-4).all()


def test_many_corrected_gamma_draws_have_the_right_quantiles():
    shape, scores = np.array([0.5, 3, 400]), np.random.default_rng(0).normal(size=(2000, 3))
    exact = stats.gamma(shape, scale=2).ppf(special.ndtr(scores))
    np.testing.assert_allclose(_quantiles(Gamma(), 2 * shape, 4 * shape, scores), exact, rtol=2e-3)


def test_many_rows_take_only_the_draws_that_they_need():
    rng = np.random.default_rng(0)
    X, new = rng.normal(size=(3000, 2)), rng.normal(size=(6000, 2))
    fit = vmp.infer(vmp.models.softmax_regression(X, np.digitize(X[:, 0] + rng.logistic(size=3000), [-1, 1])))
    data = {"X": new, "y": np.ones(6000, int)}
    few = {name: values[:5] for name, values in data.items()}
    exact = fit.predict("y", {"X": few["X"]}, draws=40_000).probs
    np.testing.assert_allclose(fit.predict("y", {"X": new}).probs[:5], exact, atol=2e-4)
    np.testing.assert_allclose(fit.score(data)[:5], np.log(exact[:, 1]), atol=1e-3)


def test_a_new_group_among_many_needs_no_draws():
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    row, who, codes = g.plate("row", 2000), g.plate("who", 500), np.arange(2000) % 500
    effect = g.add("effect", vmp.Normal(0, precision=g.add("precision", vmp.Gamma(1, rate=1))), who)
    y = 2 * rng.normal(size=500)[codes] + rng.normal(size=2000)
    g.add("y", vmp.Normal(effect[g.data("person", codes, row)], sd=1), row, observed=y)
    fit = vmp.infer(g, q="mean-field")
    new, belief = fit.predict("y", {"who": vmp.Plate([3, 777]), "person": [3, 777]}), fit["precision"].params
    np.testing.assert_allclose(new.mean, [fit["effect"].mean[3], 0], atol=1e-12)
    np.testing.assert_allclose(new.var, [1 + fit["effect"].var[3], 1 + belief["rate"] / (belief["shape"] - 1)], 1e-5)
