"""What makes a large question quick keeps its answer: look-ups that are fused, tiles, and stopping early."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import vmp
from vmp.graph.evaluate import Evaluator, evaluate
from vmp.kernels.quadrature.thresholds import log_logistic, logistic_levels
from vmp.kernels.special import quantile_states
from vmp.posterior.prediction import log_factors, simulation
from vmp.posterior.prediction.score import Elements


@pytest.fixture(scope="module")
def topics():
    """A graph of tokens with its variables, and draws of those."""
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    token, words, docs = g.plate("token", 50), rng.integers(40, size=50), rng.integers(6, size=50)
    table = g.add("table", vmp.Dirichlet(np.ones(40)), g.plate("topic", 3))
    weights = g.add("weights", vmp.Dirichlet(np.ones(3)), g.plate("document", 6))
    z = g.add("z", vmp.Categorical(weights[g.data("docs", docs, token)]), token)
    word = g.add("word", vmp.Categorical(table[z]), token, observed=words)
    draws = {table: rng.dirichlet(np.ones(40), (7, 3)), weights: rng.dirichlet(np.ones(3), (7, 6))}
    return g, (table, weights, z, word), draws, words, docs


@pytest.mark.parametrize("states", [(7, 50), (1, 50), (7, 1), (1, 1)])
@pytest.mark.parametrize("order", "CF")
def test_two_indices_are_one_look_up(topics, states, order):
    _, (table, _, z, word), draws, words, _ = topics
    chosen = np.random.default_rng(0).integers(3, size=states)
    values = {table: np.asarray(draws[table], order=order), z: chosen}
    expected, expression = draws[table][np.arange(7)[:, None], chosen, words], table[z][..., word]
    assert_allclose(evaluate(expression, values), expected)
    assert_allclose(Evaluator(expression)(values), expected)
    assert Evaluator(expression).width == 3 * 40  # and not a row of the table for each token


@pytest.mark.parametrize("tile", [1, 2**17])
def test_factors_are_the_same_in_tiles(topics, tile, monkeypatch):
    g, (table, weights, z, word), draws, words, docs = topics
    monkeypatch.setattr(log_factors, "_TILE", tile)
    nodes = g.densities(weights) + g.densities(z) + g.densities(word)
    found = log_factors.LogFactors(nodes, z, Elements(None, nodes, []))(draws)[:, 0]
    tokens = np.einsum("stk,skt->st", draws[weights][:, docs], draws[table][..., words])
    assert_allclose(found, np.log(tokens).sum(1) + 6 * np.log(2))


def test_the_levels_of_a_logistic_keep_their_digits_in_the_tails():
    points, cutpoints = np.linspace(-300, 300, 41)[:, None], np.array([[[-2.0, 0.0, 1e-9, 5.0], [-1.0, 0.0, 0.0, 1.0]]])
    ends = np.pad(cutpoints, [(0, 0), (0, 0), (1, 1)], constant_values=(-np.inf, np.inf))
    probs = logistic_levels(points, cutpoints)
    assert_allclose(probs, np.exp(log_logistic(points[..., None], ends[..., :-1], ends[..., 1:])), rtol=1e-10)
    assert_allclose(probs, np.diff(special.expit(ends - points[..., None])), atol=1e-15)


def test_importance_sampling_stops_once_its_verdict_is_plain():
    rng, fits = np.random.default_rng(0), {}
    for q in ("auto", "mean-field"):
        g = vmp.FactorGraph()
        row, y = g.plate("row", 800), rng.normal(size=800)
        a, b = (g.add(name, vmp.Normal(0, sd=1), row) for name in "ab")
        g.add("y", vmp.Normal(a + b, sd=0.5), row, observed=y)
        fits[q] = vmp.infer(g, q=q), stats.norm.logpdf(y, 0, 1.5).sum()
    exact, apart = fits["auto"][0].psis(), fits["mean-field"][0].psis()
    assert (exact.draws, exact.verdict, exact.log_evidence) == (800, "good", pytest.approx(fits["auto"][1]))
    assert (apart.draws, apart.verdict) == (200, fits["mean-field"][0].psis(2000).verdict) == (200, "unreliable")


def test_states_by_bisection_are_those_by_counting():
    rng = np.random.default_rng(0)
    probs, levels = rng.dirichlet(np.ones(64), (3, 1)), np.r_[0.0, rng.random(48), 1.0][:, None]
    probs[..., 5:9] = 0.0
    for own in (probs, probs[..., :33], probs[0, 0]):
        expected = (np.cumsum(own[..., :-1], -1) <= levels).sum(-1)
        np.testing.assert_array_equal(quantile_states(own, levels), expected)


def test_words_drawn_at_every_state_keep_their_own(topics, monkeypatch):
    g, (table, _, z, word), *_ = topics
    monkeypatch.setattr(simulation, "_TILE", 3000)
    rng = np.random.default_rng(0)
    chosen, tables = rng.integers(3, size=(200, 50)), np.zeros((200, 3, 40))
    tables[..., :3], tables[..., 30:33] = 0.25 * np.eye(3), 0.75 * np.eye(3)
    words = simulation.simulated(g.densities(word)[0], {table: tables, z: chosen}, 200, rng, None)
    np.testing.assert_array_equal(words % 30, chosen)
    assert (words >= 30).mean() == pytest.approx(0.75, abs=0.015)


def test_vectors_drawn_at_every_state_have_their_own_covariance():
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    roots = rng.normal(size=(2, 4, 4))
    covariances, cluster, point = roots @ roots.mT + np.eye(4), g.plate("cluster", 2), g.plate("point", 100)
    z = g.add("z", vmp.Categorical([0.5, 0.5]), point)
    centres, precisions = g.data("c", 5 * np.eye(2, 4), cluster), g.data("p", np.linalg.inv(covariances), cluster)
    g.add("x", vmp.MultivariateNormal(centres[z], precision=precisions[z]), point)
    draws = vmp.sample_prior(g, 1000, seed=0)
    for k in range(2):
        own = draws["x"][draws["z"] == k]
        assert_allclose(own.mean(0), 5 * np.eye(4)[k], atol=0.05)
        assert_allclose(np.cov(own.T), covariances[k], atol=0.03 * covariances[k].max())


@pytest.mark.parametrize("df", [3.0, 9.0, 5000.0])
def test_the_intervals_of_a_wishart_hold_their_share_of_its_draws(df):
    scale = np.array([[4.0, 1.9, -0.5], [1.9, 1.0, -0.2], [-0.5, -0.2, 0.5]])
    lower, upper = vmp.families.Wishart(3).from_scatter(np.array(df), np.linalg.inv(scale)).interval(0.9)
    draws = stats.wishart(df, scale).rvs(60_000, random_state=0)
    assert_allclose([(draws < lower).mean(0), (draws > upper).mean(0)], 0.05, atol=0.004)


@pytest.mark.parametrize("rows", [3, 3000])
def test_few_nodes_give_the_tails_of_a_count_whose_predictor_is_narrow(rows):
    g, counts = vmp.FactorGraph(), np.array([0, 4, 25])
    level = g.add("level", vmp.Normal(0, sd=3))
    g.add("y", vmp.Poisson(vmp.exp(level)), g.plate("row", rows), observed=np.resize([3, 4, 5], rows))
    fit, points = vmp.infer(g, q="mean-field"), np.linspace(-12, 12, 2001)[:, None]
    logs = stats.poisson.logpmf(counts, np.exp(fit["level"].mean + fit["level"].sd * points))
    exact = special.logsumexp(logs, 0, special.softmax(-0.5 * points**2))
    assert_allclose(fit.score({"y": counts}), exact, atol=1e-6 if rows > 3 else 1e-3)


def test_the_parts_of_a_conditioned_fit_share_few_draws_and_give_the_answer_of_many():
    rng, group = np.random.default_rng(0), np.arange(600) % 4
    table = {"x": rng.normal(size=600), "group": group}
    table["y"] = np.digitize(table["x"] + 0.5 * rng.normal(size=4)[group] + rng.logistic(size=600), [-1, 1])
    fit = vmp.infer(vmp.models.regression("y ~ x + (1 | group)", table, "ordinal"))
    assert len(fit.mixture.parts) > 4
    few, many = ({name: np.resize(x[:5], rows) for name, x in table.items()} for rows in (5, 10_000))
    exact = fit.predict("y", {"x": few["x"], "group": few["group"]}, draws=40_000).probs
    assert_allclose(fit.predict("y", {"x": many["x"], "group": many["group"]}).probs[:5], exact, atol=2e-3)
    assert_allclose(fit.score(many)[:5], np.log(exact[np.arange(5), few["y"]]), atol=5e-3)
