import operator
from functools import reduce

import numpy as np
import pytest

import vmp

from .fields import built, exact

PRIORS = [[0.3, 0.7], [0.6, 0.4], [0.8, 0.2], [0.2, 0.5, 0.3], [0.1, 0.3, 0.6]]
CONDITIONS = [
    lambda a, b, c, y, z: ~(a & b),
    lambda a, b, c, y, z: a ^ b ^ c,
    lambda a, b, c, y, z: c == a | b,
    lambda a, b, c, y, z: (a != b) & (y == z),
    lambda a, b, c, y, z: (y != 1) | (a & ~c) | (z == 2),
    lambda a, b, c, y, z: (a & b) | (~a & c),
    lambda a, b, c, y, z: (a ^ True) == (y != z),
    lambda a, b, c, y, z: 1 * a + b + y <= 1,
    lambda a, b, c, y, z: 1 * a + b + c == 2,
    lambda a, b, c, y, z: a,
]


@pytest.mark.parametrize("rule", [None, "bp"])
@pytest.mark.parametrize("condition", CONDITIONS)
def test_conditions_against_enumeration(condition, rule):
    g = vmp.FactorGraph()
    nodes = [g.add(name, vmp.Categorical(p) if p[2:] else vmp.Bernoulli(p[1])) for name, p in zip("abcyz", PRIORS)]
    g.constrain("holds", condition(*nodes))
    grid = np.indices([len(p) for p in PRIORS])
    prior = sum(np.log(p)[states] for p, states in zip(PRIORS, grid))
    marginals, evidence = exact(np.where(condition(*grid[:3].astype(bool), *grid[3:]), prior, -np.inf))
    fit = vmp.infer(g, rule=rule)
    for node, probs in zip(nodes, marginals):
        np.testing.assert_allclose(fit[node].probs, probs, atol=1e-9)
    assert fit.log_evidence == pytest.approx(evidence)
    assert fit.sample(200, condition(*nodes), seed=0).all()


@pytest.mark.parametrize("name", ["and_", "or_", "xor"])
def test_gates_of_many_inputs_are_exact(name, tmp_path):
    p = np.random.default_rng(0).uniform(0.0001, 0.02, 70)
    p, g = 1 - p if name == "and_" else p, vmp.FactorGraph()
    bits = [g.add(f"x{i}", vmp.Bernoulli(one)) for i, one in enumerate(p)]
    g.constrain("gate", g.add("out", vmp.Bernoulli(0.5)) == reduce(getattr(operator, name), bits))
    g.add("seen", vmp.Bernoulli(g.data("rate", [0.1, 0.9], g.plate("state", 2))[g["out"]]), observed=1)
    on = {"and_": p.prod(), "or_": 1 - (1 - p).prod(), "xor": (1 - (1 - 2 * p).prod()) / 2}[name]
    fit = vmp.infer(g)
    assert fit["out"].mean == pytest.approx(0.9 * on / (0.9 * on + 0.1 * (1 - on)))
    assert fit.log_evidence == pytest.approx(np.log(0.5 * (0.9 * on + 0.1 * (1 - on))))
    best = fit.most_probable()
    assert best["out"] == reduce(getattr(operator, name), [best[bit.name] for bit in bits])
    fit.save(tmp_path / "fit.vmp")
    assert vmp.load(tmp_path / "fit.vmp").log_evidence == pytest.approx(fit.log_evidence)


def regular_code(bits, rng):
    """(checks, 6): the bits of each check of a (3, 6) code."""
    return np.concatenate([rng.permutation(bits).reshape(-1, 6) for _ in range(3)])


def test_a_long_code_decodes_at_six_percent_of_flips():
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    members, word = regular_code(10_002, rng), rng.integers(2, size=10_002)
    position, check = g.plate("position", len(word)), g.plate("check", len(members))
    received = word ^ (rng.random(len(word)) < 0.06)
    bit = g.add("bit", vmp.Bernoulli(g.data("p", np.where(received, 0.94, 0.06), position)), position)
    parity = reduce(operator.xor, [bit[g.data(f"member{k}", column, check)] for k, column in enumerate(members.T)])
    g.constrain("parity", parity == g.data("syndrome", word[members].sum(1) % 2, check), check)
    fit = vmp.infer(g)
    assert fit.converged and (fit["bit"].mean.round() == word).all()


def test_a_code_of_tables_is_not_called_impossible():
    rng = np.random.default_rng(0)
    even, flipped = np.where(np.indices((2,) * 6).sum(0) % 2, -np.inf, 0.0), rng.choice(96, 4, replace=False)
    channel = [((i,), np.log([1, 23] if i in flipped else [23, 1])) for i in range(96)]
    fit = vmp.infer(built([2] * 96, channel + [(sorted(scope), even) for scope in regular_code(96, rng)]))
    assert len(fit.compiled_graph.factors) == 2
    assert max(fit[f"x{i}"].mean for i in range(96)) < 1e-6 and not any(fit.most_probable().values())


def test_max_product_breaks_the_ties_of_a_colouring():
    import networkx as nx

    edges, g = np.array(nx.random_regular_graph(4, 300, seed=0).edges), vmp.FactorGraph()
    colour, edge = g.add("colour", vmp.Categorical(np.full(4, 0.25)), g.plate("node", 300)), g.plate("edge", 600)
    g.constrain("differ", colour[g.data("a", edges[:, 0], edge)] != colour[g.data("b", edges[:, 1], edge)], edge)
    fit = vmp.infer(g)
    assert np.diff(fit.most_probable()["colour"][edges]).all()
    assert (np.diff(fit.sample(20, "colour", seed=0)[:, edges]) == 0).mean() < 0.01  # a quarter, if drawn apart


def test_named_states_gaps_and_a_learned_prior():
    g = vmp.FactorGraph()
    row, p = g.plate("row", 3), g.add("p", vmp.Beta(1, 1))
    sky = g.add("sky", vmp.Table([0.5, 0.3, 0.2], states=["sun", "rain", "snow"]), row, observed=["sun", "rain", None])
    wet = g.add("wet", vmp.Bernoulli(p), row, observed=[None, None, 1])
    g.constrain("rule", wet == (sky != "sun"), row)
    for rule in (None, "bp"):
        fit = vmp.infer(g, rule=rule)
        np.testing.assert_allclose(fit["sky"].probs[2], [0, 0.6, 0.4], atol=1e-9)
        assert fit["p"].mean == pytest.approx(0.6)


def test_faults_and_identity():
    g = vmp.FactorGraph()
    a, z, x = (
        g.add("a", vmp.Bernoulli(0.5)),
        g.add("z", vmp.Categorical([0.2, 0.3, 0.5])),
        g.add("x", vmp.Normal(0, sd=1)),
    )
    assert a in [z, x, a] and a not in [z, x] and a != z and not a == z  # noqa: SIM201
    for condition, why in [(a & z, "not always 0 or 1"), (z == 3, "states 0 to 2"), (a & (x > 0), "not a condition")]:
        with pytest.raises(vmp.ModelError, match=why):
            g.constrain("bad", condition)
    with pytest.raises(vmp.ModelError, match="is an expression"):
        bool(z == 1)
