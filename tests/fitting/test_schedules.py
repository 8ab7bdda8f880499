import itertools

import numpy as np
import pytest

import vmp

from . import graphs, queues

PLAIN = {"restarts": 1, "accelerate": False, "moves": False}


@pytest.mark.parametrize("graph", [graphs.grid(40), graphs.irregular(2000)], ids=["grid", "irregular"])
def test_residual_reaches_a_fixed_point_in_far_fewer_updates(graph):
    cyclic, residual = (vmp.infer(graph, schedule, q="mean-field", restarts=1) for schedule in ("cyclic", "residual"))
    assert residual.converged and residual.updates < cyclic.updates / 3
    assert residual.elbo == pytest.approx(cyclic.elbo, rel=1e-3)
    assert vmp.Engine(graph, init=residual, q="mean-field").residual("spin", per_element=True).max() < 1e-6


def test_tracked_residuals_equal_fresh_ones_after_partial_updates():
    graph, rng = graphs.irregular(1500), np.random.default_rng(0)
    engine = vmp.Engine(graph, q="mean-field")
    for _ in range(8):
        block = engine.blocks[rng.integers(2)]
        elements = rng.choice(block.elements, 20)
        promised, before = engine.residual(block, per_element=True)[np.unique(elements)].sum(), engine.elbo()
        engine.update(block, elements)
        assert engine.elbo() - before == pytest.approx(promised, abs=1e-9)
    fresh = vmp.Engine(graph, init=engine.posterior(), q="mean-field")
    np.testing.assert_allclose(*(x.residual("spin", per_element=True) for x in (engine, fresh)), atol=1e-12)


def two_best(engine):
    for _ in range(2):
        yield max(engine.blocks, key=engine.residual)


def worst_half(engine):
    for block in engine.blocks:
        residuals = np.ravel(engine.residual(block, per_element=True))
        yield block, np.flatnonzero(residuals >= np.median(residuals))


def endless(engine):
    return itertools.cycle(engine.blocks)


@pytest.mark.parametrize(
    "schedule",
    [
        *("random", "residual", "splash", vmp.schedules.Cyclic(["weights", "z", "precision", "mean"])),
        *(two_best, worst_half, endless, queues.priority_queue),
    ],
)
def test_every_schedule_reaches_the_same_optimum(schedule):
    graph = graphs.overlapping(200, gap=4)
    fit = vmp.infer(graph, schedule, restarts=1)
    assert fit.converged and (np.diff(fit.trace) > -1e-9).all()
    assert fit.elbo == pytest.approx(vmp.infer(graph).elbo, abs=1e-3)


def test_a_starved_block_is_named_and_prevents_convergence():
    with pytest.warns(vmp.ConvergenceWarning, match="'precision' behind"):
        fit = vmp.infer(graphs.overlapping(200, gap=4), lambda _: ["z", "mean", "weights"], max_sweeps=100, **PLAIN)
    assert not fit.converged and fit.stop_reason == "max_sweeps"


@pytest.mark.parametrize("yielded", ["nobody", "x", "p(x)", 3, None, ("z", [999]), ("z", [0.5]), ("z", [0], [1])])
def test_nonsense_from_a_schedule_is_named(yielded):
    with pytest.raises(vmp.ModelError, match="the schedule yielded"):
        vmp.infer(graphs.overlapping(50), lambda _: [yielded])


@pytest.mark.parametrize(
    "options",
    [
        {"schedule": "best"},
        {"schedule": lambda _: None},
        {"tol": -1},
        {"restarts": 0},
        {"max_sweeps": 2.5},
        {"over": "point"},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(vmp.ModelError):
        vmp.infer(graphs.overlapping(50), **options)


def test_neighbors_are_the_blocks_whose_residuals_change():
    engine = vmp.Engine(graphs.overlapping(50))
    assert {block.name for block in engine.neighbors("weights")} == {"z"}
    assert {block.name for block in engine.neighbors("mean")} == {"z", "precision"}


def test_tol_zero_is_the_plain_loop():
    graph = graphs.overlapping(100)
    engine, trace = vmp.Engine(graph, seed=3), []
    for _ in range(5):
        for block in engine.blocks:
            engine.update(block)
        trace.append(engine.elbo())
    with pytest.warns(vmp.ConvergenceWarning):
        fit = vmp.infer(graph, seed=3, tol=0, max_sweeps=5, accelerate=False)
    assert fit.trace.tolist() == trace and fit.updates == engine.updates == 5 * 105


def test_a_callback_sees_each_sweep_and_can_stop_the_run():
    seen = []
    fit = vmp.infer(graphs.overlapping(), callback=lambda engine: seen.append(engine.elbo()) or len(seen) == 3)
    assert fit.stop_reason == "callback" and not fit.converged and fit.trace.tolist() == seen


def test_ctrl_c_returns_the_last_posterior():
    def interrupted(engine):
        yield from engine.blocks
        if engine.updates > 5000:
            raise KeyboardInterrupt

    with pytest.warns(vmp.ConvergenceWarning, match="interrupted"):
        fit = vmp.infer(graphs.overlapping(), interrupted)
    assert fit.stop_reason == "interrupted" and fit.elbo >= fit.trace[-1]
    assert vmp.Engine(fit.graph, init=fit).elbo() == pytest.approx(fit.elbo)


def test_progress_shows_only_when_asked_or_watched(capsys):
    vmp.infer(graphs.overlapping(50))
    assert capsys.readouterr().err == ""
    vmp.infer(graphs.overlapping(50), progress=True)
    assert "ELBO" in capsys.readouterr().err


@pytest.mark.parametrize("schedule", ["splash", queues.priority_queue])
def test_schedules_by_element_solve_a_gaussian_field(schedule):
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    site, edge, y = g.plate("site", 40), g.plate("edge", 39), rng.normal(size=39)
    x = g.add("x", vmp.Normal(0, sd=1), site)
    gaps = x[g.data("right", np.arange(1, 40), edge)] - x[g.data("left", np.arange(39), edge)]
    g.add("y", vmp.Normal(gaps, sd=1), edge, observed=y)
    fit, D = vmp.infer(g, schedule, q="mean-field"), np.diff(np.eye(40), axis=0)
    assert fit.converged
    np.testing.assert_allclose(fit["x"].mean, np.linalg.solve(np.eye(40) + D.T @ D, D.T @ y), atol=1e-3)


@pytest.mark.parametrize("schedule", ["splash", queues.priority_queue])
def test_schedules_by_element_make_belief_propagation_exact_on_a_tree(schedule):
    g = graphs.field(np.array([np.arange(14) // 2, np.arange(1, 15)]), np.ones(15))
    fit = vmp.infer(g, schedule, rule="bp")
    assert fit.converged
    np.testing.assert_allclose(fit["spin"].probs, vmp.infer(g)["spin"].probs, atol=1e-4)


def test_a_splash_runs_to_its_root_and_back():
    engine = vmp.Engine(graphs.field(np.array([np.arange(8), np.arange(1, 9)]), np.eye(9)[4] * 20), q="mean-field")
    first = itertools.islice(vmp.schedules.Splash(size=5)(engine), 5)
    assert [elements.tolist() for _, elements in first] == [[2, 6], [3, 5], [4], [3, 5], [2, 6]]


def test_schedules_are_compared_from_one_start():
    plt = pytest.importorskip("matplotlib.pyplot")
    g, schedules = graphs.grid(8, coupling=0.2), ["cyclic", "splash", "cyclic", lambda engine: engine.blocks[:1]]
    found = vmp.compare_schedules(g, schedules, q="mean-field", max_sweeps=60, seed=np.random.default_rng(0))
    table = found.to_pandas()
    assert table["converged"].to_dict() == {"cyclic": True, "splash": True, "cyclic (3)": True, "<lambda>": False}
    assert found.fits["cyclic"].trace.tolist() == found.fits["cyclic (3)"].trace.tolist()
    assert table["updates"].tolist() == [fit.updates for fit in found.fits.values()]
    assert table["gap"].iloc[:3].max() < 1e-3 < table["gap"].iloc[3] and "max_sweeps" in repr(found)
    by_update, by_time = found.plot()
    assert by_update.lines[1].get_xdata()[-1] == table["updates"]["splash"]
    assert by_time.lines[1].get_xdata()[-1] == table["seconds"]["splash"]
    plt.close(by_time.figure)
    (queue,) = vmp.compare_schedules(graphs.grid(12), queues.priority_queue, q="mean-field").fits.values()
    assert queue.converged and queue.history.updates[:2] == [144, 288]
    for bad in ([], 3, ["best"]):
        with pytest.raises(vmp.ModelError):
            vmp.compare_schedules(g, bad)
