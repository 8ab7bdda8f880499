"""What makes a large question quick keeps its answer: look-ups that are fused, tiles, and stopping early."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import vmp
from vmp.graph.evaluate import Evaluator, evaluate
from vmp.kernels.quadrature.thresholds import log_logistic, logistic_levels
from vmp.posterior.prediction import log_factors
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


def test_importance_sampling_stops_only_where_it_is_hopeless():
    rng, fits = np.random.default_rng(0), {}
    for q in ("auto", "mean-field"):
        g = vmp.FactorGraph()
        row, y = g.plate("row", 800), rng.normal(size=800)
        a, b = (g.add(name, vmp.Normal(0, sd=1), row) for name in "ab")
        g.add("y", vmp.Normal(a + b, sd=0.5), row, observed=y)
        fits[q] = vmp.infer(g, q=q), stats.norm.logpdf(y, 0, 1.5).sum()
    exact, apart = fits["auto"][0].psis(), fits["mean-field"][0].psis()
    assert (exact.draws, exact.verdict, exact.log_evidence) == (4000, "good", pytest.approx(fits["auto"][1]))
    assert (apart.draws, apart.verdict) == (200, fits["mean-field"][0].psis(2000).verdict) == (200, "unreliable")
