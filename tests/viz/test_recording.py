"""The record of a run: true, and bounded."""

import gc
import pickle
import tracemalloc

import networkx as nx
import numpy as np
import pytest

import vmp
from tests.benchmarks.harness import plain_fit
from tests.viz.graphs import faithful
from vmp.fitting import recording


def record(fit):
    return fit.history.recording.record()


def far_from_zero():
    g = vmp.FactorGraph()
    mean, noise = g.add("mean", vmp.Normal(1e9, sd=1e6)), g.add("noise", vmp.Gamma(1, rate=1))
    g.add("y", vmp.Normal(mean, precision=noise), g.plate("row", 4), observed=1e9 + 1e5 + np.arange(4.0))
    return g


def collapsed():
    return vmp.models.gaussian_mixture(np.random.default_rng(0).standard_t(3, size=(20_000, 2)), 3)


@pytest.mark.parametrize("build", [faithful, far_from_zero, collapsed])
def test_residuals_add_up_to_the_gains_of_the_elbo(build):
    gains = []

    def schedule(engine):
        before = engine.elbo()
        yield from engine.blocks
        gains.append(engine.elbo() - before)

    found = record(plain_fit(build(), 4, schedule=schedule))
    assert found.sampled.tolist() == [1, 2, 3, 4]
    np.testing.assert_allclose(found.residuals.sum(1), gains, rtol=1e-6, atol=1e-7)


def test_a_long_plate_with_gaps_is_recorded_while_its_origin_moves(tmp_path):
    g, seen = vmp.FactorGraph(), np.where(np.arange(2000) % 2, np.nan, 1e9)
    row = g.plate("row", 2000)
    x = g.add("x", vmp.Normal(1e9, sd=1), row, observed=seen)
    g.add("y", vmp.Normal(x, sd=1), row, observed=np.full(2000, 1e9))
    gains = []

    def schedule(engine):
        before = engine.elbo()
        yield "x"
        gains.append(engine.elbo() - before)

    fit = plain_fit(g, 1, schedule=schedule, init={"x": 1e9 + 1e4})
    assert record(fit).residuals[0, 0] == pytest.approx(gains[0], rel=0.1)
    fit.save(tmp_path / "fit.vmp")


@pytest.mark.parametrize("cause", ["some elements", "origins"])
def test_a_collapsed_belief_that_loses_its_tables_is_left_out(cause, tmp_path):
    def schedule(engine):
        yield from ("z", "mean", "weights")
        if cause == "origins":
            engine.move_origins({engine.program.graph["mean"]: np.full(2, float(engine.updates % 7))})
        else:
            yield "z", [3, 5, 7]

    fit = plain_fit(collapsed(), 2, schedule=schedule)
    found = record(fit)
    assert (np.isnan(found.residuals) == [name == "z" for name in found.qfactors]).all()
    fit.save(tmp_path / "fit.vmp")


def test_steps_are_what_the_schedule_asked_for():
    found = record(plain_fit(faithful(), 2, schedule=lambda engine: ["weights", ("z", [3, 5, 7]), "mean"]))
    assert [found.blocks[block] for block in found.block] == ["weights", "z", "mean"] * 2
    assert found.elements.tolist() == [1, 3, 6] * 2 and found.sweep.tolist() == [1, 1, 1, 2, 2, 2]
    assert found.complete


def test_a_long_run_is_thinned_and_pickles_as_plain_data():
    fit = plain_fit(far_from_zero(), 2100)
    found = record(fit)
    assert len(found.block) == recording.MOST_STEPS and not found.complete
    assert len(found.sampled) <= recording.MOST_SWEEPS
    assert found.sampled[:10].tolist() == list(range(1, 11)) and found.sampled[-1] > 1400
    assert b"vmp" not in pickle.dumps(fit.history.recording.__getstate__())
    np.testing.assert_equal(tuple(record(pickle.loads(pickle.dumps(fit)))), tuple(found))


def test_a_long_plate_is_sampled_and_its_beliefs_are_not_kept():
    field = np.random.default_rng(0).normal(size=(20_000, 2))
    g = vmp.models.markov_random_field(nx.path_graph(20_000), field, 0.5)
    g.factorize("state")
    tracemalloc.start()
    fit = plain_fit(g, 20)
    gc.collect()  # or the run's own garbage would count as freed
    found, held = record(fit), tracemalloc.get_traced_memory()[0]
    fit.history.recording._kept.clear()
    gc.collect()
    freed = held - tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert found.estimated.all() and freed < 4 * field.nbytes
    assert found.residuals[1, 0] == pytest.approx(fit.trace[1] - fit.trace[0], rel=0.5)


def lattice():
    return vmp.models.markov_random_field(nx.grid_2d_graph(24, 24), np.random.default_rng(0).normal(size=(576, 2)), 0.5)


@pytest.mark.parametrize(
    ("build", "schedule"),
    [(faithful, vmp.schedules.Random()), (far_from_zero, vmp.schedules.Cyclic()), (lattice, vmp.schedules.Residual())],
)
def test_each_update_has_its_own_gain_and_elements_also_in_a_file(build, schedule, tmp_path):
    gains, chosen = [], []

    def measured(engine):
        for request in schedule(engine):
            before = engine.elbo()
            yield request
            gains.append(engine.elbo() - before)
            chosen.append(request[1] if isinstance(request, tuple) else request.elements)

    vmp.infer(build(), measured, q="mean-field", restarts=1, moves=False).save(tmp_path / "fit.vmp")
    found = record(vmp.load(tmp_path / "fit.vmp"))
    assert found.schedule == "measured" and (found.kinds == recording.EXACT).all()
    np.testing.assert_allclose(found.gains, gains[: len(found.gains)], rtol=1e-6, atol=1e-7)
    assert len(found.spans) == len(found.block) * (build is lattice)
    for span, own in zip(found.spans, chosen):
        assert found.positions[slice(*span)].tolist() == ([] if own is None else sorted(own))
