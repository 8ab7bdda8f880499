"""Cutting a model into pieces, and what cannot be cut."""

import numpy as np
import pytest

import vmp
from vmp.engine.shard import Shard
from vmp.scale.split import Split

from . import models


def nested():
    """Pupils in classes in schools, with a covariate for each school and counts of like pupils."""
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    school, room, pupil = g.plate("school", list("abcdef")), g.plate("room", 15), g.plate("pupil", 60, rng.random(60))
    where, who = g.data("where", rng.choice(list("abcde"), 15), room), g.data("who", rng.integers(15, size=60), pupil)
    slope = g.add("slope", vmp.Normal(0, sd=1))
    a = g.add("a", vmp.Normal(slope * g.data("size", rng.normal(size=6), school), sd=1), school)
    b = g.add("b", vmp.Normal(0, sd=1), room)
    g.add("y", vmp.Normal(a[where[who]] + b[who] + 0.1 * who, sd=1), pupil, rng.normal(size=60))
    return g


def test_the_pieces_shares_add_up_to_the_whole():
    split = Split(nested(), "school")
    whole = Shard(split.graph, split.names)
    whole.settle(1e-3)
    total = 0.0
    for units in (np.array([0, 3]), np.array([1, 2]), slice(4, 6)):
        shard = Shard(split.subgraph(units), split.names, whole.known())
        shard.settle(0)
        total += shard.local_elbo()
    whole.settle(0)
    assert total == pytest.approx(whole.local_elbo(), rel=1e-10)


def test_documents_settle_one_by_one_as_they_do_together(monkeypatch):
    split = Split(models.lda(600), "documents")
    fitted = Shard(split.graph, split.names)
    fitted.engine.load(vmp.infer(split.graph, tol=1.0, param_tol=np.inf).saved)
    alone, together = (Shard(split.graph, split.names, fitted.known()) for _ in range(2))
    alone.settle(1e-10)
    monkeypatch.setattr("vmp.engine.local._by_document", lambda *_: None)
    together.settle(1e-10)
    assert alone.engine.updates < together.engine.updates / 10 and alone.elbo() == pytest.approx(
        together.elbo(), abs=1e-2
    )


@pytest.mark.parametrize(("seed", "levels"), [(1, 3), (0, 4)])
def test_a_switching_state_is_found_afresh(seed, levels):
    rng = np.random.default_rng(seed)
    Y = 3 * rng.normal(size=(levels, 4))[rng.integers(levels, size=60).repeat(10)] + rng.normal(size=(600, 4))
    graph = vmp.models.switching_linear_dynamical_system(Y, levels, lengths=[50] * 12)
    fit = vmp.infer(graph, restarts=1, tol=1.0, param_tol=np.inf, moves=False)
    fitted = Shard(fit.graph, ["time"])
    fitted.engine.load(fit.saved)
    afresh = Shard(fit.graph, ["time"], fitted.known())
    afresh.settle(1e-4)
    assert afresh.elbo() > fitted.elbo() - 0.3 * 600  # a state that sticks loses over a nat a step


def rivals():
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    player, game = g.plate("player", 6), g.plate("game", 600)
    a, b = rng.permuted(np.tile(np.arange(6), (600, 1)), axis=1).T[:2]
    skill = g.add("skill", vmp.Normal(0, sd=1), player)
    margin = skill[g.data("a", a, game)] - skill[g.data("b", b, game)]
    g.add("margin", vmp.Normal(margin, sd=1), game, (a - b) / 2 + rng.normal(size=600))
    return g


def total():
    g = vmp.FactorGraph()
    row = g.plate("row", 4)
    g.add("y", vmp.Normal(vmp.sum(g.add("x", vmp.Normal(0, sd=1), row), over=row), sd=1), observed=1.0)
    return g


@pytest.mark.parametrize(
    ("graph", "over", "reason"),
    [
        (rivals, "player", r"'p\(margin\)'.*links two"),
        (total, "row", r"'p\(y\)'.*sums over"),
        (lambda: models.mixture(9), "component", "chooses among"),
        (lambda: models.mixed(5, joint=True), "subject", r"joint\(beta, u\)"),
        (lambda: models.walks(3), "time", "chain links all.*Stream"),
        (lambda: models.mixture(9), "rows", "over must name"),
    ],
)
def test_what_cannot_be_split_is_refused(graph, over, reason):
    with pytest.raises(vmp.ModelError, match=reason):
        vmp.infer_stochastic(graph(), over)


def test_a_coupled_plate_may_be_global():
    graph = rivals()
    fit, batch = vmp.infer_stochastic(graph, "game", 100)["skill"], vmp.infer(graph)["skill"]
    assert np.ptp(fit.mean - batch.mean) < 0.5 * batch.sd.min()  # the data speaks only of differences
    np.testing.assert_allclose(fit.sd, batch.sd, rtol=0.02)
