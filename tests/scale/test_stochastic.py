"""Stochastic inference against batch inference and closed forms."""

import pickle
import tracemalloc

import numpy as np
import pytest

import vmp
from tests.viz.graphs import ready_made
from vmp.engine.core import Core
from vmp.scale import minibatches, split_fit
from vmp.scale.stochastic import batches

from . import models
from .models import OVER

pytestmark = pytest.mark.filterwarnings("ignore::vmp.ConvergenceWarning")


def plain(graph, sweeps, **options):
    return vmp.infer(graph, tol=0, max_sweeps=sweeps, restarts=1, accelerate=False, **options)


@pytest.mark.parametrize("model", OVER)
def test_a_full_batch_step_of_size_one_is_a_sweep(model):
    graph = model(480 if model is models.logistic else 48)  # whose few rows would take EP
    fit, batch = vmp.infer_stochastic(graph, OVER[model], 10**6, epochs=2, step_size=1), plain(graph, 2, rule="vmp")
    np.testing.assert_allclose(fit.trace, batch.trace, rtol=1e-11)
    for name in batch:
        np.testing.assert_allclose(fit[name].mean, batch[name].mean, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("model", OVER)
def test_default_steps_come_near_the_batch_optimum(model):
    graph = model(480)
    batch = vmp.infer(graph, restarts=1, tol=1e-2, param_tol=np.inf, rule="vmp")  # as minibatches take
    fit = vmp.infer_stochastic(graph, OVER[model], graph[OVER[model]].size // 6, epochs=4)
    assert fit.elbo > batch.elbo - 0.003 * abs(batch.elbo)
    assert (fit.sweeps, fit.stop_reason, list(fit)) == (24, "epochs", list(batch))


def test_data_of_one_batch_is_fitted_as_well_as_more():
    graph = models.pca(200)
    assert vmp.infer_stochastic(graph, "row").elbo == pytest.approx(vmp.infer(graph).elbo, abs=0.1)


def test_a_batch_takes_whole_groups(tmp_path):
    graph = models.ratings(1500)
    fit = vmp.infer_stochastic(graph, "rating", 500, epochs=2)
    assert fit.elbo == pytest.approx(vmp.infer(graph).elbo, rel=1e-3)
    fit.save(tmp_path / "fit.vmp", data=False)
    np.testing.assert_allclose(vmp.load(tmp_path / "fit.vmp")["truth"].probs, fit["truth"].probs)


def test_an_interrupt_keeps_the_last_whole_step():
    def size(step):
        if step == 3:
            raise KeyboardInterrupt
        return 0.5

    graph = models.mixture(900)
    with pytest.warns(vmp.ConvergenceWarning, match="interrupted"):
        fit = vmp.infer_stochastic(graph, "row", 100, step_size=size)
    stopped = vmp.infer_stochastic(graph, "row", 100, step_size=size, callback=lambda run: run.steps == 3)
    assert (fit.stop_reason, fit.sweeps, fit.elbo) == ("interrupted", 3, stopped.elbo)


def test_averaging_one_epoch_gives_the_exact_posterior():
    data = models.regression_data(600)
    graph = models.regression_of(data, joint=True)
    fit = vmp.infer_stochastic(graph, "row", 50, epochs=1, step_size=lambda step: 1 / (step + 1))
    X, y = data["X"], data["y"]
    np.testing.assert_allclose(fit["w"].mean, np.linalg.solve(X.T @ X + 0.1 * np.eye(3), X.T @ y), rtol=1e-10)
    assert fit["noise"].params["shape"] == pytest.approx(301)


@pytest.mark.parametrize(
    "model",
    [
        "far_mixture",
        "gappy_mixture",
        "gappy_pca",
        "logistic",
        "walks",
        "factorised_hmm",
        "poisson_mixed",
        "joint_mixed",
    ],
)
def test_a_shard_with_new_values_takes_the_steps_of_a_new_one(model, monkeypatch):
    build, kept, set_values = getattr(models, model), [], Core.set_values
    graph, over = build(203), OVER[build]
    monkeypatch.setattr(Core, "set_values", lambda *given: kept.append(set_values(*given)) or kept[-1])
    reused = vmp.infer_stochastic(graph, over, graph[over].size // 4, epochs=2)
    monkeypatch.setattr(minibatches, "_PATIENCE", 0)
    fresh = vmp.infer_stochastic(graph, over, graph[over].size // 4, epochs=2)
    np.testing.assert_allclose(reused.trace, fresh.trace, rtol=1e-9)
    assert any(kept) or (model == "joint_mixed" and len(kept) == 2)  # whose pairs depend on the batch


@pytest.mark.parametrize(
    "name", ["ard_regression", "factor_analysis", "glm", "irt", "latent_class", "softmax_regression"]
)
def test_a_ready_made_model_is_refilled_only_where_that_changes_nothing(name, monkeypatch):
    graph = ready_made()[name]()
    over = graph.variables[-1].plates[0].name
    start = vmp.infer(graph, restarts=1, max_sweeps=2)
    reused = vmp.infer_stochastic(graph, over, graph[over].size // 3, epochs=1, init=start)
    monkeypatch.setattr(minibatches, "_PATIENCE", 0)
    fresh = vmp.infer_stochastic(graph, over, graph[over].size // 3, epochs=1, init=start)
    np.testing.assert_allclose(reused.trace, fresh.trace, rtol=1e-9)


@pytest.mark.parametrize("users", [6, 300])
def test_groups_of_any_sizes_share_a_few_compilations(users, monkeypatch):
    rng, compiled, compile_ = np.random.default_rng(0), [], Core._compile
    user, item = rng.integers(users, size=1500), rng.integers(8, size=1500)
    table = {"user": user, "item": item, "y": np.sin(user) + np.cos(item) + rng.normal(size=1500)}
    graph = vmp.models.regression("y ~ (1 | user) + (1 | item)", table)
    options = {"batch_size": 100, "epochs": 1, "step_size": 0.3, "init": vmp.infer(graph, q="mean-field")}
    monkeypatch.setattr(Core, "_compile", lambda *given: (compiled.append(1), compile_(*given)))
    reused = vmp.infer_stochastic(graph, "row", **options, callback=lambda run: run.steps == 15)
    assert len(compiled) < 10
    monkeypatch.setattr(minibatches, "_PATIENCE", -100)
    np.testing.assert_allclose(reused.trace, vmp.infer_stochastic(graph, "row", **options).trace, rtol=1e-7)


def test_a_refilled_shard_of_many_rows_takes_the_steps_of_a_new_one(monkeypatch):
    graph = models.mixture(200_000)
    reused = vmp.infer_stochastic(graph, "row", 50_000, epochs=1)
    monkeypatch.setattr(minibatches, "_PATIENCE", 0)
    np.testing.assert_allclose(reused.trace, vmp.infer_stochastic(graph, "row", 50_000, epochs=1).trace, rtol=1e-9)


@pytest.mark.parametrize(("size", "per_epoch"), [(1, 1), (7, 7), (1000, 7), (100_003, 12)])
def test_an_epoch_visits_every_unit_once(size, per_epoch):
    drawn = batches(size, per_epoch, np.random.default_rng(0))
    first, second = ([next(drawn) for _ in range(per_epoch)] for _ in range(2))
    np.testing.assert_array_equal(np.sort(np.concatenate(first)), np.arange(size))
    if size >= 1000:
        assert len(np.intersect1d(first[0], second[0])) < 2 * size / per_epoch**2
        assert abs(first[0].mean() / size - 0.5) < 4 * (12 * len(first[0])) ** -0.5


def test_a_memory_map_is_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(split_fit, "_LARGE", 10**6)
    X = models.points(2_000_000).astype(np.float32)
    np.save(tmp_path / "x.npy", X)
    expected = vmp.infer_stochastic(models.mixture_of(X), "row", epochs=0.005)
    tracemalloc.start()
    fit = vmp.infer_stochastic(models.mixture_of(np.load(tmp_path / "x.npy", mmap_mode="r")), "row", epochs=0.005)
    fit.summary("weights"), fit.score({"x": X[:10]}), repr(fit), vmp.viz.to_dot(fit)
    vmp.infer_stochastic(fit.graph, "row", epochs=0.001, init=fit)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 2
    np.testing.assert_array_equal(fit["mean"].mean, expected["mean"].mean)


def test_a_memory_map_is_checked_and_may_have_gaps(tmp_path):
    X = models.points(300)
    X[::7, 1] = np.nan
    np.save(tmp_path / "x.npy", X)
    graph = models.mixture_of(np.load(tmp_path / "x.npy", mmap_mode="r"))
    assert plain(graph, 3).elbo == plain(models.mixture_of(X), 3).elbo
    mapped, held = (vmp.infer_stochastic(g, "row", 100, epochs=1) for g in (graph, models.mixture_of(X)))
    assert mapped.elbo == held.elbo
    np.testing.assert_array_equal(mapped["x"].mean, held["x"].mean)
    X[250, 0] = np.inf
    np.save(tmp_path / "bad.npy", X)
    with pytest.raises(vmp.DataError, match=r"'x'.*\(250, 0\)"):
        models.mixture_of(np.load(tmp_path / "bad.npy", mmap_mode="r"))


def test_the_fit_answers_as_any_other(tmp_path):
    graph = models.mixed(200)
    fit = vmp.infer_stochastic(graph, "subject", 50, epochs=3)
    engine = fit.resume()
    assert engine.elbo() == pytest.approx(fit.elbo, rel=1e-10) and engine.residual("u") < 1e-9
    fit.save(tmp_path / "fit.vmp")
    for other in (vmp.load(tmp_path / "fit.vmp"), pickle.loads(pickle.dumps(fit))):
        np.testing.assert_allclose(other["u"].mean, fit["u"].mean, rtol=1e-10)
    known = {"X": np.array([[1.0, 0.0]]), "who": [107]}
    assert fit.predict("y", known).mean == pytest.approx(fit["beta"].mean[0] + fit["u"].mean[7])
    assert vmp.infer(graph, init=fit).elbo >= fit.elbo
    doubled = fit[2 * graph["u"]].mean
    assert doubled.shape == (200,) and np.abs(doubled - 2 * fit["u"].mean).max() < 0.1


def test_a_file_without_the_data_has_the_error_of_the_whole_elbo(tmp_path):
    def tails(a, y):
        return -np.abs(a.prod(-1)[:, None] - y)

    g = vmp.FactorGraph()
    row = g.plate("row", 120)
    y = g.data("y", np.random.default_rng(0).normal(size=120), row)
    a = g.add("a", vmp.Normal(np.ones(3), sd=1))
    g.factor("box", vmp.BlackBox(tails, a, y, method="score"), row)
    fit = vmp.infer_stochastic(g, "row", 20, epochs=0.5, init=plain(g, 30))
    fit.save(tmp_path / "fit.vmp", data=False)
    assert vmp.load(tmp_path / "fit.vmp", [tails]).elbo_se == fit.elbo_se > 1e-6


def test_init_seed_and_callback():
    graph, means = models.mixture(900), []
    start = {"mean": np.array([[6.0, 0.0], [0.0, 6.0], [0.0, 0.0]])}

    def watch(run):
        means.append(run.posterior()["mean"].mean)
        return run.steps == 5

    fit = vmp.infer_stochastic(graph, "row", 100, init=start, callback=watch)
    assert (fit.stop_reason, fit.sweeps, len(means)) == ("callback", 5, 5) and (means[0] != means[-1]).all()
    np.testing.assert_allclose(fit["mean"].mean, start["mean"], atol=0.4)
    traces = [vmp.infer_stochastic(graph, "row", 300, epochs=1, seed=seed).trace.tolist() for seed in (0, 0, 1)]
    assert traces[0] == traces[1] != traces[2]


def test_a_run_goes_on_from_an_earlier_fit():
    graph = models.mixture(900)
    first = vmp.infer_stochastic(graph, "row", 100, epochs=1)
    again = vmp.infer_stochastic(graph, "row", 100, epochs=1, init=first, step_size=1e-9)
    np.testing.assert_allclose(again["weights"].params["concentration"], first["weights"].params["concentration"])


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 0}, {"epochs": -1}, {"step_size": 1.5}, {"step_size": lambda _: 0}, {"callback": 3}],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(vmp.ModelError, match=next(iter(options))):
        vmp.infer_stochastic(models.regression(20), "row", **options)
