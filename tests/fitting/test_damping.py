"""Damped and simultaneous updates."""

import numpy as np
import pytest

import vmp
from vmp.engine.qfactors import implicit
from vmp.schedules import Together

from ..scale import models
from . import graphs

MEAN_FIELD = {"q": "mean-field"}


def parallel(step):
    return lambda engine: [Together(*engine.blocks, step=step)]


def summed(count, sd=1.0):
    """Standard normals whose sum is seen to be 3."""
    g = vmp.FactorGraph()
    first, *others = (g.add(f"x{k}", vmp.Normal(0, sd=1)) for k in range(count))
    g.add("y", vmp.Normal(sum(others, first), sd=sd), observed=3.0)
    return g


def test_a_simultaneous_update_of_elements_is_a_damped_jacobi_step():
    g = graphs.grid(5)
    engine, i, j = vmp.Engine(g, **MEAN_FIELD), g["i"].values.astype(int), g["j"].values.astype(int)
    old = 2 * engine.posterior()["spin"].mean - 1
    field = g["seen"].observed / 4 + np.bincount(i, old[j], 25) + np.bincount(j, old[i], 25)
    expected, chosen = old.copy(), [0, 1, 2, 6, 7]
    expected[chosen] = np.tanh(0.7 * np.arctanh(old) + 0.3 * field)[chosen]
    before = engine.updates
    engine.update(Together(("spin", chosen[:3]), ("spin", chosen[2:]), step=0.3))
    np.testing.assert_allclose(2 * engine.posterior()["spin"].mean - 1, expected, atol=1e-12)
    assert engine.updates - before == 5


def _series(columns=()):
    return np.random.default_rng(0).normal(size=(30, *columns)).cumsum(0)


def _gappy():
    g = vmp.FactorGraph()
    row = g.plate("row", 4)
    x = g.add("x", vmp.Normal(g.add("mean", vmp.Normal(0, sd=5)), sd=1), row, observed=[1.0, np.nan, 2.0, np.nan])
    g.add("y", vmp.Normal(x, sd=g.add("sd", vmp.HalfNormal(2.0))), row, observed=[0.5, 3.0, 2.0, -1.0])
    return g


def _noiseless():
    g = vmp.FactorGraph()
    time, A = g.plate("time", 30), np.array([[1.0, 1.0], [0.0, 1.0]])
    first = vmp.MultivariateNormal(np.zeros(2), cov=np.eye(2))
    x = g.chain("x", first, lambda x: vmp.MultivariateNormal(A @ x, cov=np.diag([0.0, 0.1])), time)
    noise = g.add("noise", vmp.Gamma(1, rate=1))
    g.add("y", vmp.Normal(x @ np.array([1.0, 0.0]), precision=noise), time, observed=_series())
    return g


KINDS = {
    "MeanFieldQ": lambda: models.mixture(40),
    "ImplicitCategoricalQ": lambda: graphs.overlapping(60, gap=5),
    "PartlyObservedQ": _gappy,
    "JointWithGapsQ": _gappy,
    "JointGaussianQ": lambda: models.joint_mixed(8),
    "ScaledGaussianQ": lambda: vmp.models.gaussian_mixture(models.points(40), 2),
    "DiscreteChainQ": lambda: models.hmm(20),
    "GaussianChainQ": lambda: vmp.models.local_level(_series()),
    "StateSpaceQ": _noiseless,
    "JunctionTreeQ": lambda: graphs.grid(3),
    "stepped": lambda: models.poisson_mixed(8),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_q_factor_is_damped(kind, monkeypatch):
    if kind == "ImplicitCategoricalQ":
        monkeypatch.setattr(implicit, "LARGE", 100)
    engine = vmp.Engine(KINDS[kind](), q="auto" if kind in ("JointWithGapsQ", "JunctionTreeQ") else "mean-field")
    assert kind in {type(x).__name__ for x in engine.qfactors} | {"stepped" * bool(engine.stepper.qfactors)}
    for block in engine.blocks * 2:
        state = engine.state()
        elbos = []
        for steps in ([], [0.2], [0.5, 0.5], [0.75], [1]):
            engine.restore(state)
            for step in steps:
                engine.update(block, step=step)
            elbos.append(engine.elbo())
        if not engine.is_stepped(engine.qfactor(block)):
            assert elbos[2] == pytest.approx(elbos[3], abs=1e-4)
        assert (np.diff(np.delete(elbos, 2)) > -1e-4).all()
        assert elbos[4] - elbos[0] < 1e-3 or elbos[0] < elbos[1] < elbos[4]
        engine.restore(state)
        engine.update(block, step=0.9)
    before = engine.elbo()
    engine.update(Together(*engine.blocks, step=0.01))
    assert engine.elbo() > before - 1e-9


@pytest.mark.parametrize(
    "graph",
    [graphs.overlapping(60, gap=5), models.poisson_mixed(8), models.far_mixture(40), graphs.low_rank(20, 4, 1)],
    ids=["mixture", "poisson", "far", "pca"],
)
def test_a_damped_parallel_schedule_ends_where_coordinate_ascent_stays(graph):
    fit = vmp.infer(graph, parallel(0.7), restarts=1, moves=False, param_tol=1e-2, **MEAN_FIELD)
    assert fit.converged
    assert vmp.infer(graph, init=fit, moves=False, **MEAN_FIELD).elbo == pytest.approx(fit.elbo, abs=1e-3)


def test_damping_turns_growing_swings_into_the_exact_means():
    g, start = summed(4), {"x0": 1.0}
    with pytest.warns(vmp.ConvergenceWarning, match="smaller step"):
        assert vmp.infer(g, parallel(1), init=start, **MEAN_FIELD).stop_reason == "oscillating"
    fit = vmp.infer(g, parallel(0.5), init=start, **MEAN_FIELD)
    assert fit.converged and [fit[name].mean for name in fit] == pytest.approx([0.6] * 4, abs=1e-3)


def test_a_steady_oscillation_is_not_convergence():
    g = graphs.field(np.array([[0], [1]]), np.zeros(2), coupling=3.0, noise=100.0)
    with pytest.warns(vmp.ConvergenceWarning, match="'spin' still swings"):
        assert not vmp.infer(g, parallel(1), init={"spin": [0, 1]}, **MEAN_FIELD).converged


@pytest.mark.parametrize("yields", [True, False])
def test_a_damped_run_that_stands_still_in_a_valley_has_not_converged(yields):
    """The means are 1.5, and no single update from (2, 1) gains as much as the tolerances."""

    def by_hand(engine):
        for block in engine.blocks:
            engine.update(block, step=1e-7)
        return []

    g = summed(2, sd=1e-4)
    engine = vmp.Engine(g, init={"x0": 2.0, "x1": 1.0}, **MEAN_FIELD)
    for block in engine.blocks:
        engine.update(block)
    with pytest.warns(vmp.ConvergenceWarning):
        schedule = parallel(1e-7) if yields else by_hand
        fit = vmp.infer(g, schedule, init=engine.posterior(), max_sweeps=20, **MEAN_FIELD)
    assert not fit.converged and fit["x0"].mean == pytest.approx(2, abs=1e-3)


def test_a_damped_update_leaves_a_sure_start():
    engine = vmp.Engine(graphs.grid(3, coupling=0.0), init={"spin": np.zeros(9, int)}, **MEAN_FIELD)
    for _ in range(20):
        engine.update("spin", step=0.5)
    assert engine.residual("spin") < 1e-8


def test_the_record_shares_a_simultaneous_update_among_its_blocks():
    fit = vmp.infer(graphs.overlapping(60), parallel(0.5), callback=lambda _: True, **MEAN_FIELD)
    record = fit.history.recording.record()
    assert dict(zip(record.blocks, record.elements)) == {"z": 60, "mean": 2, "precision": 2, "weights": 1}


@pytest.mark.parametrize("step", [0, -0.5, 1.5, np.nan, "half", [0.5]])
def test_a_bad_step_is_refused(step):
    engine = vmp.Engine(summed(2), **MEAN_FIELD)
    for request in (lambda: engine.update("x0", step=step), lambda: engine.update(Together("x0", step=step))):
        with pytest.raises(vmp.ModelError, match="share of the way"):
            request()
