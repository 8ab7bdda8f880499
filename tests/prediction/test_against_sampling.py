"""Closed forms against joint draws, which share none of their code, on kinds of model that cross several of them."""

import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp

import vmp
from vmp import models

DRAWS = 20_000


def assert_matches_its_draws(prediction, whole=False):
    draws = prediction.sample(DRAWS, seed=1)
    assert (np.abs(prediction.mean - draws.mean(0)) <= 5 * draws.std(0) / np.sqrt(DRAWS / 2) + 1e-3).all()
    assert_allclose(prediction.sd, draws.std(0), rtol=0.1, atol=0.01)
    lower, upper = prediction.interval(0.8)
    held = ((lower <= draws) & (draws <= upper)).mean(0)
    assert (held > 0.78).all() and (whole or (held < 0.82).all())
    if whole:
        assert_allclose(np.exp(prediction.log_density(draws[0])), (draws == draws[0]).mean(0), atol=0.015)


def test_a_link_depends_on_the_blocks_of_both_its_ends():
    network = nx.planted_partition_graph(3, 4, 0.8, 0.3, seed=0)
    fit = vmp.infer(models.stochastic_block_model(network, 3), restarts=1)
    pairs = {"source": [0, 3, 11, 5], "target": [7, 2, 0, 6]}
    assert_matches_its_draws(prediction := fit.predict("link", pairs), whole=True)
    assert_allclose(fit.score(pairs | {"link": [1, 0, 0, 1]}), prediction.log_density([1, 0, 0, 1]))


def test_a_row_that_pairs_an_element_with_itself():
    g = vmp.FactorGraph()
    game, player = g.plate("game", 3), g.plate("player", 3)
    skill = g.add("skill", vmp.Normal(0, sd=3), plates=player)
    gap = skill[g.data("home", [0, 1, 2], game)] - skill[g.data("away", [1, 2, 0], game)]
    g.add("margin", vmp.Normal(gap, sd=2), plates=game, observed=[1.0, 2, -4])
    fit = vmp.infer(g)
    prediction = fit.predict("margin", {"home": [0, 1], "away": [0, 2]})
    cov = np.linalg.inv(np.eye(3) / 9 + (3 * np.eye(3) - 1) / 4)
    assert_allclose(prediction.var, [4, 4 + cov[1, 1] + cov[2, 2] - 2 * cov[1, 2]], rtol=0.02)


def test_raters_take_labels_and_many_classes_need_no_array_for_each_rating():
    rng, names = np.random.default_rng(0), np.array([f"class {k}" for k in range(100, 500)])
    item, rater = np.arange(8000) % 4000, rng.integers(2, size=8000)
    label = names[np.where(rng.random(8000) < 0.8, item % 400, rng.integers(400, size=8000))]
    engine = vmp.Engine(models.dawid_skene(item, rater, label))
    fit, new = engine.posterior(), {"item": item, "rater": rater}
    exact = np.einsum("nk,nkl->nl", fit["truth"].probs[item[:9]], fit["confusion"].mean[rater[:9]])
    assert_allclose(fit.predict("label", new).probs[:9], exact)
    assert_allclose(fit.score(new | {"label": label})[:9], np.log(exact[range(9), np.searchsorted(names, label[:9])]))
    assert list(fit["truth"].to_pandas("probs").columns) == list(names)


def test_latent_classes_take_answers_as_they_were_given():
    answers = 1 + np.random.default_rng(0).integers(3, size=(40, 4))
    fit, plain = (vmp.infer(models.latent_class(x, 2)) for x in (answers, answers - 1))
    assert_allclose(fit.score({"answer": [[1, 3, np.nan, 2]]}), plain.score({"answer": [[0, 2, np.nan, 1]]}))
    with pytest.raises(vmp.DataError, match="'answer'.*0.*not one of its states"):
        fit.predict("z", {"answer": [[1, 3, 0, 2]]})


def test_a_sum_of_rates():
    counts = np.random.default_rng(0).poisson(np.outer([1, 2, 3, 0.2], [1, 5, 2]))
    assert_matches_its_draws(vmp.infer(models.poisson_factorization(counts, 2)).predict("count"), whole=True)


@pytest.mark.parametrize("emission", ["diagonal", "poisson", "categorical"])
def test_a_hidden_markov_model_with_learned_moves(emission):
    rng = np.random.default_rng(0)
    values = rng.poisson(np.repeat([2, 9, 2, 9], 10) / (5 if emission == "categorical" else 1))
    fit = vmp.infer(models.hmm(values, 2, lengths=[25, 15], emission=emission), restarts=1)
    for name in ("x", "state"):
        whole = name == "state" or emission != "diagonal"
        assert_matches_its_draws(fit.forecast(name, 4), whole)
        assert_matches_its_draws(fit.predict(name, {"time": vmp.Plate(5, lengths=[2, 3])}), whole)


def test_a_chain_whose_moves_follow_a_covariate():
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    site, time, season, k = g.plate("site", 2), g.plate("time", 12), g.plate("season", 2), g.plate("k", 2)
    wet = g.add("wet", vmp.Beta(g.data("a", [[1, 3], [5, 1]], (season, k)), 1), plates=(season, k))
    now = g.data("now", rng.integers(2, size=12), time)
    state = g.chain("state", vmp.Bernoulli(0.2), lambda before: vmp.Bernoulli(wet[now, before]), time, plates=site)
    g.add("y", vmp.Normal(3 * state, sd=1), (site, time), observed=3 * rng.integers(2, size=(2, 12)))
    fit = vmp.infer(g)
    assert_matches_its_draws(fit.forecast("state", 3, {"now": [1, 0, 1]}), whole=True)
    assert_matches_its_draws(fit.forecast("y", 3, {"now": [1, 0, 1]}))


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_a_large_batch_and_a_kept_classifier_agree_with_one_row(covariance):
    rng = np.random.default_rng(0)
    X, new = rng.normal(size=(90, 5)) + np.repeat(3 * np.eye(3, 5), 30, 0), 2 * rng.normal(size=(60_001, 5))
    fit = vmp.infer(models.gaussian_mixture(X, 3, covariance=covariance, concentration=1.0), restarts=1)
    few = {"x": new[[0, 31, 32, 30_000, -1]]}
    probs, scores = fit.predict("z", few).probs, fit.score(few)
    assert_allclose(fit.predict("z", {"x": new}).probs[[0, 31, 32, 30_000, -1]], probs, rtol=1e-9)
    assert_allclose(fit.score({"x": new})[[0, 31, 32, 30_000, -1]], scores, rtol=1e-12)


def test_a_kept_classifier_still_checks_the_data():
    g = vmp.FactorGraph()
    row, k = g.plate("row", 4), g.plate("k", 2)
    z = g.add("z", vmp.Categorical([0.4, 0.6]), plates=row)
    g.add("y", vmp.Binomial(5, g.data("p", [0.2, 0.7], k)[z]), plates=row, observed=[0, 1, 5, 4])
    fit = vmp.infer(g)
    for y in (1, 4):
        assert_allclose(fit.score({"y": [y]}), logsumexp(stats.binom.logpmf(y, 5, [0.2, 0.7]), b=[0.4, 0.6]))
    with pytest.raises(vmp.DataError, match="more than n"):
        fit.score({"y": [6]})


def test_rows_with_known_loadings_score_their_exact_density():
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    row, column, loadings = g.plate("row", 3), g.plate("column", 4), rng.normal(size=(4, 2))
    mean = g.add("scores", vmp.Normal(np.full(2, 1e4), sd=2), row) @ g.data("loadings", loadings, column)
    X = rng.normal(size=(6, 4)) + 1e4 * loadings.sum(1)
    g.add("x", vmp.Normal(mean, sd=0.7), (row, column), observed=X[:3])
    exact = stats.multivariate_normal(1e4 * loadings.sum(1), 4 * loadings @ loadings.T + 0.49 * np.eye(4))
    assert_allclose(vmp.infer(g).score({"x": X}), exact.logpdf(X), rtol=1e-8)


@pytest.mark.parametrize("gated", [False, True])
def test_bits_that_share_a_class_or_a_probability_are_dependent(gated):
    g = vmp.FactorGraph()
    row, k, bits = g.plate("row", 4), g.plate("k", 2), [[1, 1, 1], [0, 0, 0], [1, 1, 1], [0, 0, 0]]
    y = g.variable("y", vmp.families.Bernoulli((3,)), row, bits)
    p = (
        g.add("p", vmp.Beta(np.ones(3), 1), k)[g.add("z", vmp.Bernoulli(0.5), row)]
        if gated
        else g.add("p", vmp.Beta(1, 1))
    )
    g.factor("p(y)", vmp.Bernoulli(p), row, out=y)
    prediction = vmp.infer(g).predict("y", {"row": vmp.Plate(1)})
    together = prediction.sample(DRAWS, seed=0).all(-1).mean(0)
    assert_allclose(np.exp(prediction.log_density([[1, 1, 1]])), together, atol=0.008)


def test_a_forecast_of_an_observed_markov_chain():
    g = vmp.FactorGraph()
    time, moves = g.plate("time", 8), g.add("moves", vmp.Dirichlet([1, 1, 1]), g.plate("k", 3))
    y = [0, 1, 2, 2, 1, 0, 0, 1]
    g.chain("y", vmp.Categorical([0.5, 0.25, 0.25]), lambda before: vmp.Categorical(moves[before]), time, observed=y)
    forecast = vmp.infer(g).forecast("y", 3)
    assert_allclose(forecast.probs[0], [0.4, 0.2, 0.4], atol=0.005)
    assert_matches_its_draws(forecast, whole=True)
