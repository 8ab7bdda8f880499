"""The compiled passes of a large categorical agree with the general one, and all with the stored belief."""

import numpy as np
import pytest

import vmp
from vmp.engine.qfactors import implicit as collapsed
from vmp.engine.qfactors import passes

ROWS = 700


def gated(emission, counts=None):
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    state, row = g.plate("state", 5), g.plate("row", ROWS, counts=counts)
    z = g.add("z", vmp.Categorical(g.add("weights", vmp.Dirichlet(np.full(5, 0.7)))), row)
    distribution, observed = emission(g, rng, state, row, z)
    g.add("y", distribution, row, observed)
    return g


def isotropic(g, rng, state, row, z):
    mean, noise = g.add("mean", vmp.Normal(np.zeros(3), sd=3), state), g.add("noise", vmp.Gamma(2, rate=3), state)
    return vmp.Normal(mean[z], precision=noise[z]), rng.normal(size=(ROWS, 3)) + rng.integers(4, size=(ROWS, 1))


def regressions(g, rng, state, row, z):
    X, slopes = rng.normal(size=(ROWS, 2)), g.add("slopes", vmp.Normal(np.zeros(2), sd=3), state)
    weight = g.data("weight", rng.uniform(1, 2, ROWS), row)
    return vmp.Normal(g.data("X", X, row) @ slopes[z], precision=weight), X[:, 0] * rng.choice([-2, 2], ROWS)


def rates(g, rng, state, row, z):
    exposure = g.data("exposure", rng.uniform(1, 2, ROWS), row)
    y = np.where(rng.random(ROWS) < 0.1, np.nan, rng.poisson(rng.choice([1, 9], ROWS)))
    return vmp.Poisson(exposure * g.add("rate", vmp.Gamma(2, rate=0.5), state)[z]), y


def words(g, rng, state, row, z):
    return vmp.Categorical(g.add("topics", vmp.Dirichlet(np.full(9, 0.3)), state)[z]), rng.integers(9, size=ROWS)


@pytest.mark.parametrize(
    ("graph", "kind"),
    [
        (gated(isotropic), passes.ProductPass),
        (gated(isotropic, counts=np.arange(ROWS) % 3), passes.ProductPass),
        (gated(regressions), passes.ProductPass),
        (gated(rates), passes.ProductPass),
        (gated(words), passes.LookupPass),
        (vmp.models.gaussian_mixture(np.random.default_rng(0).normal(size=(ROWS, 3)), 5), passes.ProductPass),
    ],
)
def test_every_pass_gives_the_same_run(graph, kind, monkeypatch):
    def run():
        engine = vmp.Engine(graph)
        for block in engine.blocks * 3:
            engine.update(block)
        qfactor = engine.program.qfactor_of[graph["z"]]
        return qfactor, engine.elbo(), qfactor.states_at(qfactor.variable, np.linspace(0.01, 0.99, ROWS))

    _, *stored = run()
    monkeypatch.setattr(collapsed, "LARGE", 1)
    qfactor, *compiled = run()
    assert type(qfactor._pass) is kind
    monkeypatch.setattr(collapsed, "plate_pass", passes.TiledPass)
    for elbo, drawn in (compiled, run()[1:]):
        assert elbo == pytest.approx(stored[0], rel=1e-11) and (drawn == stored[1]).all()
