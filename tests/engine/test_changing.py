"""An engine whose inputs are replaced equals one that is compiled afresh on the new values."""

import os

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import vmp
from tests.random_graphs import DRAW, LAWS, SIZES, RandomModel
from vmp.engine.core import Core
from vmp.engine.qfactors import implicit
from vmp.graph import batching
from vmp.graph.expansion.polynomial import Moment, Table, Term
from vmp.kernels.contraction import ordering, tensors
from vmp.kernels.contraction.changing import Changing

SEEDS = range(int(os.environ.get("VMP_RANDOM_GRAPHS", len(LAWS))))


def redraw(model, rng):
    """New values, labels and gaps for every known node. Labels are shuffled alike, so those that differ still do."""
    shuffles = {size: rng.permutation(size) for size in set(SIZES.values())}
    for node in (node for node in model.nodes.values() if node.values is not None and node.kind != "nothing"):
        moved = node.values
        for axis, size in enumerate(moved.shape[: len(node.plates)]):
            moved = moved.take(shuffles[size], axis)
        fresh = moved if node.kind == "label" else DRAW[node.kind](rng, moved.shape[: len(node.plates)])
        node.values = np.where(np.isnan(moved), np.nan, fresh) if node.law else np.asarray(fresh)


def values_of(graph):
    arrays = {name: getattr(node, "values", None) for name, node in graph.nodes.items()}
    arrays |= {variable.name: variable.with_gaps for variable in graph.variables if variable.observed is not None}
    return {name: array for name, array in arrays.items() if array is not None}


def sweep(engine, names):
    for name in names:
        engine.update(name)


@pytest.mark.parametrize("seed", SEEDS)
def test_new_values_equal_a_fresh_compilation(seed, monkeypatch):
    model, loop = RandomModel(7000 + seed, law=list(LAWS)[seed % len(LAWS)], counts=(seed % 4 == 1) * 3), seed % 8 == 4
    if seed % 3 == 0:
        for module, name in [(implicit, "LARGE"), (tensors, "SMALL"), (ordering, "SMALL")]:
            monkeypatch.setattr(module, name, 1)
    monkeypatch.setattr(batching, "FEWEST", 4 if loop else 100)
    graph, rng = model.graph(loop), np.random.default_rng(seed)
    engine = vmp.Engine(graph, init=model.starting_values(loop), q="mean-field", changing=list(values_of(graph)))
    sweep(engine, [name for node in model.unknown for name in model.names(node, loop)])
    earlier = engine.posterior()
    assert earlier.elbo == approx(engine.elbo(), rel=1e-9)

    redraw(model, rng)
    graph, names = model.graph(loop), [name for node in model.unknown for name in model.names(node, loop)]
    engine.set_values(values_of(graph))
    fresh = engine.fixed()
    assert all(np.array_equal(x, values_of(fresh.graph)[name], equal_nan=True) for name, x in values_of(graph).items())
    assert not fresh.changing and fresh.elbo() == approx(engine.elbo(), rel=1e-9)
    for each in (engine, fresh):
        sweep(each, names)
    assert fresh.elbo() == approx(engine.elbo(), rel=1e-7)
    assert earlier.resume().elbo() == approx(earlier.elbo, rel=1e-12)


def hierarchy(y, who, sd=1.0, joint=False):
    g = vmp.FactorGraph()
    group, row = g.plate("group", 3), g.plate("row", len(y))
    mu = g.add("mu", vmp.Normal(0, sd=2))
    u = g.add("u", vmp.Normal(0, sd=g.data("sd", sd)), plates=group)
    w = g.add("w", vmp.Normal(0, sd=1), plates=group)
    mean = mu + u[g.data("who", who, row)] + w[g.data("other", np.arange(len(y)) % 3, row)]
    g.add("y", vmp.Normal(mean, sd=1), plates=row, observed=y)
    if joint:
        g.joint(mu, u, w)
    return g


def evidence(y, who, sd):
    other, seen = np.arange(len(y)) % 3, ~np.isnan(y)
    cov = 4 + sd**2 * np.equal.outer(who, who) + np.equal.outer(other, other) + np.eye(len(y))
    return stats.multivariate_normal(cov=cov[seen][:, seen]).logpdf(y[seen])


Y, WHO = np.array([0.3, 1.2, np.nan, 2.0, -0.7, 0.1]), np.array([0, 0, 1, 1, 2, 2])


def test_a_conditioned_sd_gives_the_evidence_at_each_value_with_no_compiling():
    engine = Core(hierarchy(Y, WHO, joint=True), changing=["sd"])
    for sd in [0.01, 1.0, 30.0]:
        assert engine.set_values({"sd": sd})
        engine.update("u")
        assert engine.elbo() == approx(evidence(Y, WHO, sd))


def test_gaps_and_codes_need_no_compiling_but_new_pairs_do():
    for joint in (False, True):
        engine = Core(hierarchy(Y, WHO, joint=joint), changing=["y", "who"])
        for y, who in [(Y[::-1], WHO), (np.arange(6.0), WHO), (Y, np.array([2, 0, 0, 0, 1, 2]))]:
            assert engine.set_values({"y": y, "who": who}) == (not joint or who is WHO)
            fresh = Core(hierarchy(y, who, joint=joint))
            for each in (engine, fresh):
                sweep(each, ["mu", "u", "w"] * (1 if joint else 150))
            assert engine.elbo() == approx(evidence(y, who, 1.0) if joint else fresh.elbo())


def test_evidence_can_come_and_go():
    g = vmp.FactorGraph()
    state = g.plate("state", 2)
    rain = g.add("rain", vmp.Categorical([0.8, 0.2]))
    g.add("wet", vmp.Categorical(g.data("table", [[0.9, 0.1], [0.3, 0.7]], state)[rain]), observed=1)
    engine = vmp.Engine(g, changing=["wet", "rain"], q="mean-field")
    for values, exact in [({"wet": 0}, 0.78), ({"rain": 1}, 0.06), ({"rain": None, "wet": 1}, 0.22)]:
        engine.set_values(values)
        sweep(engine, engine.blocks)
        assert engine.elbo() == approx(np.log(exact))


@pytest.mark.parametrize("values", [{"sd": -1.0}, {"sd": [1.0, 2.0]}, {"who": WHO + 1}, {"y": Y}, {"nothing": 1}])
def test_refused_values_leave_the_engine_as_it_was(values):
    engine = vmp.Engine(hierarchy(Y, WHO), changing=["sd", "who"])
    before = engine.elbo()
    with pytest.raises((vmp.ModelError, vmp.DataError), match=next(iter(values))):
        engine.set_values(values)
    assert engine.elbo() == before


def test_a_term_may_hold_a_table_that_changes():
    program = vmp.Engine(hierarchy(Y, WHO), q="mean-field").program
    u, weights = program.graph["u"], Changing(np.zeros(3), often=True)
    total = program.tensor([Term(1.0, (Table(weights, u.plates), Moment(u, "x", u.plates)))]).tensor
    assert total.get() == 0
    weights.set(np.array([1.0, 2.0, 3.0]))
    assert total.get() == approx(program.qfactor_of[u].belief.mean @ [1, 2, 3])
