"""Single elements: their updates, residuals and neighbours."""

import networkx as nx
import numpy as np
import pytest

import vmp
from vmp.engine import fields

from ..scale import models
from . import graphs

MEAN_FIELD = {"q": "mean-field"}


def potts():
    """A table for each edge, repeated edges, a hub, and learned levels."""
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    site, edge = g.plate("site", 80), g.plate("edge", 170)
    left, right = np.r_[np.zeros(70, int), rng.integers(40, size=100)], np.r_[1:71, rng.integers(40, 80, size=100)]
    x = g.variable("x", vmp.families.Categorical(3), site)
    level = g.add("level", vmp.Normal(0, sd=1), g.plate("state", 3))
    g.add("y", vmp.Normal(level[x], sd=1), site, observed=rng.normal(size=80))
    table = g.data("table", 0.3 * rng.normal(size=(170, 3, 3)), edge)
    g.factor("coupling", vmp.Potential(table, x[g.data("left", left, edge)], x[g.data("right", right, edge)]), edge)
    return g


def smooth(offset=0.0):
    """Gaussians whose weighted differences are seen, with a learned precision."""
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    site, edge = g.plate("site", 30), g.plate("edge", 60)
    left = rng.integers(30, size=60)
    x, right = g.add("x", vmp.Normal(offset, sd=3), site), (left + rng.integers(1, 30, size=60)) % 30
    gap = g.data("weight", rng.uniform(1, 2, 60), edge) * (x[g.data("i", left, edge)] - x[g.data("j", right, edge)])
    g.add("y", vmp.Normal(gap, precision=g.add("tau", vmp.Gamma(2, rate=2))), edge, observed=rng.normal(size=60))
    return g


def walk():
    g = vmp.FactorGraph()
    time = g.plate("time", 25)
    x = g.chain("x", vmp.Normal(0, sd=2), lambda before: vmp.Normal(0.8 * before, sd=1), time, joint=False)
    g.add("y", vmp.Normal(x, sd=1), time, observed=np.where(np.arange(25) % 7, np.sin(np.arange(25)), np.nan))
    return g


def triples():
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    x, row = g.variable("x", vmp.families.Categorical(2), g.plate("site", 12)), g.plate("row", 10)
    ends = (x[g.data(f"end {k}", np.arange(10) + k, row)] for k in range(3))
    g.factor("coupling", vmp.Potential(rng.normal(size=(2, 2, 2)), *ends), row)
    return g


@pytest.mark.parametrize(
    ("graph", "name", "is_field"),
    [
        (graphs.grid(7), "spin", True),
        (potts(), "x", True),
        (smooth(), "x", True),
        (smooth(1e7), "x", True),
        (walk(), "x", True),
        (graphs.overlapping(30), "z", True),
        (triples(), "x", False),
    ],
    ids=["grid", "potts", "smooth", "far", "walk", "mixture", "triples"],
)
def test_one_element_gains_its_residual_and_leaves_none(graph, name, is_field, monkeypatch):
    monkeypatch.setattr(fields, "_FIRST", 0)
    readings, read = [], fields.Field._read
    monkeypatch.setattr(fields.Field, "_read", lambda self: readings.append(1) or read(self))
    engine, rng = vmp.Engine(graph, **MEAN_FIELD), np.random.default_rng(1)
    others = [block for block in engine.blocks if name not in block.variables]
    for _ in range(2):
        kept = engine.posterior()
        mean = np.array(kept[name].mean)
        for i in rng.integers(len(mean), size=25):
            promised, before = engine.residual(name, elements=[i])[0], engine.elbo()
            engine.update(name, [i])
            assert engine.elbo() - before == pytest.approx(promised, abs=1e-7)
            tracked = [engine.residual(x, per_element=True) for x in (name, *others)]
        engine.forget_residuals()
        for x, residuals in zip((name, *others), tracked):
            np.testing.assert_allclose(residuals, engine.residual(x, per_element=True), atol=1e-9)
        assert engine.residual(name, elements=i) == pytest.approx([0], abs=1e-12)
        np.testing.assert_array_equal(kept[name].mean, mean)
        for block in others:
            engine.update(block)
    assert len(readings) == is_field * (1 + bool(others))


def test_single_updates_follow_new_values(monkeypatch):
    monkeypatch.setattr(fields, "_FIRST", 0)
    engine = vmp.Engine(graphs.grid(4, coupling=0.0), changing="seen", **MEAN_FIELD)
    for seen in np.linspace(-2, 2, 32).reshape(2, 16):
        assert engine.set_values({"seen": seen})
        for i in range(16):
            engine.update("spin", i)
        np.testing.assert_allclose(engine.posterior()["spin"].probs[:, 1], 1 / (1 + np.exp(-seen / 2)))


def _residuals(engine):
    engine.forget_residuals()
    return {block: engine.residual(block, per_element=True).ravel() for block in engine.blocks}


@pytest.mark.parametrize(
    ("graph", "options"),
    [
        (potts(), MEAN_FIELD),
        (smooth(), MEAN_FIELD),
        (triples(), MEAN_FIELD),
        (graphs.crossed(60), MEAN_FIELD),
        (models.poisson_mixed(8), MEAN_FIELD),
        (models.joint_mixed(8), MEAN_FIELD),
        (models.looped(6), MEAN_FIELD),
        (graphs.grid(4), {"rule": "bp"}),
    ],
    ids=["potts", "smooth", "triples", "crossed", "poisson", "joint", "looped", "bp"],
)
def test_no_residual_changes_but_the_neighbors(graph, options):
    engine, rng = vmp.Engine(graph, **options), np.random.default_rng(0)
    for block in (block for block in engine.blocks if not block.factor):
        engine.update(block)
    for block in engine.blocks:
        own = np.arange(block.size) if block.elements is None else block.elements
        for elements in (rng.choice(own, 1), rng.choice(own, 2)):
            before = _residuals(engine)
            engine.update(block, elements)
            listed = dict(engine.neighbors(block, elements))
            assert set(listed) <= {block, *engine.neighbors(block)}
            for other, after in _residuals(engine).items():
                changed = np.flatnonzero(~np.isclose(after, before[other], rtol=1e-7, atol=1e-11))
                assert set(changed) <= {*listed.get(other, ()), *(elements if other is block else ())}


def test_neighbors_on_a_network_are_its_edges():
    network = nx.gnm_random_graph(40, 70, seed=0)
    g = vmp.models.markov_random_field(network, np.zeros((40, 2)), coupling=0.2)
    engine = vmp.Engine(g, **MEAN_FIELD)
    (name,) = engine.blocks[0].variables
    for node in network:
        pairs = engine.neighbors(name, elements=[node])
        assert sorted(j for _, own in pairs for j in own) == sorted(network[node])
        assert all(set(own) <= set(block.elements) for block, own in pairs)
    assert {j for _, own in engine.neighbors(name, [3, 9]) for j in own} == {*network[3], *network[9]}
    assert engine.neighbors(name, []) == []


def test_the_variables_of_a_loop_are_elements(monkeypatch):
    monkeypatch.setattr(fields, "_FIRST", 0)
    g = vmp.FactorGraph()
    xs = [g.add(f"x{i}", vmp.Normal(0, sd=1)) for i in range(20)]
    for i in range(19):
        g.add(f"y{i}", vmp.Normal(xs[i] - xs[i + 1], sd=1), observed=float(i % 3))
    engine = vmp.Engine(g, **MEAN_FIELD)
    for name in (f"x{i}" for i in range(18, 0, -1)):
        promised, before = engine.residual(name, elements=0)[0], engine.elbo()
        engine.update(name)
        assert engine.elbo() - before == pytest.approx(promised, abs=1e-9)
    assert [len(own) for _, own in engine.neighbors("x5", 0)] == [2]
    assert "x0" in [block.name for block, _ in engine.neighbors("x1", 0)]


def test_a_name_stands_for_the_stored_messages_to_its_elements():
    engine = vmp.Engine(graphs.grid(5), rule="bp")
    engine.update("spin")
    residuals = engine.residual("spin", per_element=True)
    assert residuals.sum() == pytest.approx(engine.residual("coupling")) and residuals[12] > 0
    before = engine.posterior()["spin"].mean
    engine.update("spin", [12])
    assert np.flatnonzero(abs(engine.posterior()["spin"].mean - before) > 1e-12).tolist() == [7, 11, 12, 13, 17]


def test_residuals_of_elements_come_in_order_and_are_zero_outside_a_block():
    engine = vmp.Engine(graphs.grid(4), **MEAN_FIELD)
    everywhere = engine.residual("spin", per_element=True)
    np.testing.assert_array_equal(engine.residual("spin", elements=[5, 0, 5]), everywhere[[5, 0, 5]])
    np.testing.assert_array_equal(engine.residual(engine.blocks[0], elements=[1, 0]), [0, everywhere[0]])
    assert engine.pending("spin", np.median(everywhere))[0].size == 8


@pytest.mark.parametrize("elements", [[16], [-1], [0.5], [True], "a", [[0], [1, 2]]])
def test_bad_elements_are_refused(elements):
    engine = vmp.Engine(graphs.grid(4), **MEAN_FIELD)
    for method in (engine.update, engine.neighbors, engine.residual):
        with pytest.raises(vmp.ModelError, match="0 to 15"):
            method("spin", elements=elements)
