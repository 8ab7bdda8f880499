"""Runs on a cluster of two worker processes on loopback, against local runs."""

import logging
import os
import pickle
import signal
import time
import warnings

import numpy as np
import pytest
from scipy import sparse

import vmp
from vmp.graph.data import partitions
from vmp.scale import response

from . import models
from .models import OVER

distributed = pytest.importorskip("distributed")
import dask  # noqa: E402
import dask.array as da  # noqa: E402

from vmp.scale.distributed import coordinator as module  # noqa: E402
from vmp.scale.distributed import remote  # noqa: E402

pytestmark = [pytest.mark.filterwarnings("ignore::vmp.ConvergenceWarning"), pytest.mark.xdist_group("cluster")]
PLAIN = {"tol": 0, "max_sweeps": 3, "restarts": 1, "accelerate": False, "rule": "vmp"}


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.CRITICAL}
    cluster = distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options)
    with cluster, distributed.Client(cluster, set_as_default=False) as client:
        yield client


def await_both(client):
    """Asks the scheduler: `wait_for_workers` reads the cluster's own list, which can miss a restarted worker."""
    deadline = time.monotonic() + 60
    while len(client.nthreads()) < 2:
        assert time.monotonic() < deadline, "a killed worker was not restarted"
        time.sleep(0.05)


def assert_same(fit, local):
    np.testing.assert_allclose(fit.trace, local.trace, rtol=1e-9)
    assert (fit.updates, fit.stop_reason, list(fit)) == (local.updates, local.stop_reason, list(local))
    for name in local:
        np.testing.assert_allclose(fit[name].mean, local[name].mean, rtol=1e-7, atol=1e-7)


def both(graph, over, client, **options):
    if over == "subject":  # q="auto" joins the subjects' effects with the fixed ones, which no split can
        options["q"] = "mean-field"
    fit = vmp.infer(graph, over=over, client=client, **options)
    assert_same(fit, vmp.infer(graph, **options))
    return fit


@pytest.mark.parametrize("model", [x for x in OVER if x not in (models.mixture, models.pca, models.regression)])
def test_the_trace_is_the_local_one(model, client):
    both(model(48), OVER[model], client, **PLAIN | {"schedule": "random", "seed": 1, "max_sweeps": 2})


@pytest.mark.parametrize(("model", "size"), [(models.mixed, 48), (models.factorised_hmm, 48), (models.lda, 600)])
def test_the_residual_schedule_makes_the_same_choices(model, size, client):
    both(model(size), OVER[model], client, **PLAIN | {"schedule": "residual", "max_sweeps": 2})


@pytest.mark.parametrize("model", [models.pca, models.poisson_mixed])
def test_damped_simultaneous_updates_are_the_local_ones(model, client):
    def parallel(engine):
        yield vmp.schedules.Together(*engine.blocks, step=0.5)

    both(model(48), OVER[model], client, **PLAIN | {"schedule": parallel, "max_sweeps": 2})


@pytest.mark.parametrize(("model", "size"), [(models.mixture, 12_000), (models.pca, 100)])
def test_a_run_converges_with_acceleration_and_moves(model, size, client):
    assert both(model(size), "row", client, restarts=1).converged


def test_a_spread_of_few_groups_is_integrated_out(client):
    graph, exact = models.few_groups()
    fit = vmp.infer(graph, over="row", client=client)
    assert (fit["mean"].sd, fit["spread"].mean, fit.log_evidence) == pytest.approx(exact, rel=0.005)
    assert fit.traffic.requests > 0


def test_skills_reach_the_fixed_point_of_ep(client):
    rng = np.random.default_rng(0)
    first, second = np.transpose([rng.permutation(12)[:2] for _ in range(200)])
    games = first, second, np.sign(np.round((first - second) / 4 + rng.normal(size=200)))
    fit = vmp.infer(vmp.models.skill_rating(*(da.from_array(x, 70) for x in games)), over="game", client=client)
    local = vmp.infer(vmp.models.skill_rating(*games))
    np.testing.assert_allclose([fit["skill"].mean, fit["skill"].sd], [local["skill"].mean, local["skill"].sd], 1e-3)
    assert fit.log_evidence == pytest.approx(local.log_evidence, abs=1e-3)


def test_a_given_start_is_split_as_it_is_locally(client):
    graph, options = models.mixture(300), {"init": {"mean": [[3.0, 0], [0, 6], [50, 50]]}, "restarts": 1}
    fit = vmp.infer(graph, over="row", client=client, **options)
    assert fit.elbo == pytest.approx(vmp.infer(graph, **options).elbo, abs=1e-6)
    assert fit.elbo > vmp.infer(graph, moves=False, **options).elbo + 50


def dynamical_system(n):
    return vmp.models.linear_dynamical_system(models.points(10 * n).cumsum(0) % 7, 2, lengths=[10] * n)


@pytest.mark.parametrize("model", [models.lda, models.mixed, models.poisson_mixed, dynamical_system])
def test_local_beliefs_are_accelerated_as_in_a_local_run(model, client):
    graph = model(24)
    plain = PLAIN | {"max_sweeps": 4, "init": vmp.infer(graph, **PLAIN)}
    fit = both(graph, OVER.get(model, "time"), client, **plain | {"accelerate": True})
    assert fit.elbo > vmp.infer(graph, q=fit.graph.q, **plain).elbo


@pytest.mark.filterwarnings("ignore:.*acceleration")
@pytest.mark.parametrize("model", [models.lda, models.poisson_mixed])
def test_large_local_beliefs_stay_on_the_workers_and_still_climb(model, client, monkeypatch):
    monkeypatch.setattr(module, "_MIRRORED", 0)
    graph = model(24)
    best = vmp.infer(graph, restarts=1, rule="vmp")
    fit = vmp.infer(graph, over=OVER[model], client=client, **PLAIN | {"accelerate": True, "max_sweeps": 10})
    assert (np.diff(fit.trace) > -1e-9).all() and fit.elbo == pytest.approx(best.elbo, rel=0.01)
    assert fit.resume().elbo() == pytest.approx(fit.elbo, rel=1e-9)


def test_a_callback_sees_the_local_engine(client):
    graph, seen = models.mixture(90), []

    def watch(engine):
        engine.update("z", elements=[0, 89])
        seen.append(
            [engine.residual("z", per_element=True), engine.elbo("p(x)"), engine.posterior()["z"].probs]
            + list(engine.message("p(z)", "weights").values())
        )
        return isinstance(engine, vmp.Engine)

    assert both(graph, "row", client, **PLAIN, callback=watch).stop_reason == "callback"
    for ours, theirs in zip(*seen):
        np.testing.assert_allclose(ours, theirs, rtol=1e-7, atol=1e-10)


def test_the_bytes_of_a_sweep_do_not_grow_with_the_data(client):
    def last_sweep(graph):
        totals = []
        vmp.infer(graph, over="row", client=client, **PLAIN, callback=lambda x: totals.append(sum(x.traffic[1:])))
        return totals[-1] - totals[-2]

    assert last_sweep(models.pca(20_000)) == pytest.approx(last_sweep(models.pca(200)), rel=0.05)


def test_dask_arrays_serve_as_data(client, monkeypatch):
    X = models.points(6000)
    graph, local = models.mixture_of(da.from_array(X, chunks=(700, 2))), models.mixture_of(X)
    assert_same(vmp.infer(graph, over="row", client=client, **PLAIN), vmp.infer(local, **PLAIN))
    with pytest.raises(vmp.DataError, match="Dask array"):
        vmp.infer_stochastic(graph, "row")

    monkeypatch.setattr(module, "_EXACT_START", 5000)  # so that the client sees only a sample
    fit = vmp.infer(graph, over="row", client=client, restarts=1)
    assert fit.converged and fit.elbo == pytest.approx(vmp.infer(local).elbo, abs=1e-3)
    assert fit.updates > 6000 * fit.sweeps and fit["z"].probs.shape == (6000, 3)
    X[5990] = np.inf
    with pytest.raises(vmp.DataError, match="'x'.*not finite"):
        vmp.infer(models.mixture_of(da.from_array(X, chunks=(700, 2))), over="row", client=client)


def test_a_parquet_file_stays_lazy(client, tmp_path):
    frames, pd = pytest.importorskip("dask.dataframe"), pytest.importorskip("pandas")
    X = models.points(300)
    frames.from_pandas(pd.DataFrame(X, columns=["a", "b"]), 3).to_parquet(tmp_path)
    graph = models.mixture_of(frames.read_parquet(tmp_path))
    assert graph["x"].unloaded and graph["x"].columns == ("a", "b")
    assert_same(vmp.infer(graph, over="row", client=client, **PLAIN), vmp.infer(models.mixture_of(X), **PLAIN))


@pytest.mark.parametrize("name", ["mixture", "crossed"])
def test_the_client_never_holds_a_parquet_data_set(name, client, tmp_path, monkeypatch):
    frames, pd = pytest.importorskip("dask.dataframe"), pytest.importorskip("pandas")
    rng, n, fetched = np.random.default_rng(0), 20_000, []
    a, b, shop, day = *models.points(n).T, np.arange(n) // 1500, rng.integers(4, size=n)
    shop[-2] = 99  # which no sample would meet
    table = pd.DataFrame({"a": a, "b": b, "shop": shop, "day": day, "y": a + np.sin(shop) + day + rng.normal(size=n)})
    frames.from_pandas(table, 4).to_parquet(tmp_path)

    def model(rows):
        if name == "mixture":
            return vmp.models.gaussian_mixture(rows[["a", "b"]], 3)
        return vmp.models.regression("y ~ a + (1 | shop) + (1 | day)", rows)

    def scheduler(*arguments, **options):
        fetched.append(len(pickle.dumps(results := dask.get(*arguments, **options))))
        return results

    monkeypatch.setattr(module, "_EXACT_START", 10_000)
    monkeypatch.setattr(response, "_WHOLE", 10_000)
    monkeypatch.setattr(partitions, "_ROWS", (500, 500))
    with dask.config.set(scheduler=scheduler):
        graph = model(frames.read_parquet(tmp_path))
        fit = vmp.infer(graph, over="point" if name == "mixture" else "row", client=client, restarts=1, tol=1e-4)
        assert ("conditioned on" in str(fit.approximation)) == (name == "crossed") and str(fit.summary())
    assert 0 < max(fetched) < 8 * n / 3  # bytes: a third of one column
    local = vmp.infer(model(table), tol=1e-4)
    for x in ["mean", "weights"] if name == "mixture" else ["weights", "noise_sd", "shop_effect"]:
        gap = np.sort(fit[x].mean, None) - np.sort(local[x].mean, None)
        assert np.abs(gap).max() < 0.1 * np.max(local[x].sd)


@pytest.mark.parametrize("chunk", [np.asarray, sparse.csr_matrix])
def test_the_client_never_holds_a_corpus(chunk, client, monkeypatch):
    rng, fetched = np.random.default_rng(0), []
    counts = rng.multinomial(100, rng.dirichlet(np.full(2, 0.2), 400) @ np.kron(np.eye(2), np.full(40, 1 / 40)))

    def scheduler(*arguments, **options):
        fetched.append(len(pickle.dumps(results := dask.get(*arguments, **options))))
        return results

    monkeypatch.setattr(module, "_EXACT_START", 20_000)
    with dask.config.set(scheduler=scheduler):
        graph = vmp.models.lda(da.from_array(counts, chunks=(150, 30)).map_blocks(chunk), 2)
        fit = vmp.infer(graph, over="documents", client=client, restarts=1, accelerate=False, max_sweeps=20)
        halves = fit["topics"].mean[:, :40].sum(1)
    assert 0 < max(fetched) < 2 * np.count_nonzero(counts)  # bytes: a quarter of one array
    assert np.sort(halves) == pytest.approx([0, 1], abs=0.02)
    assert fit.resume().elbo() == pytest.approx(fit.elbo)


def test_a_ready_made_regression_leaves_its_covariates_lazy():
    data = models.regression_data(200)
    lazy, held = (vmp.models.glm(X, data["y"] > 0) for X in (da.from_array(data["X"], chunks=50), data["X"]))
    assert lazy["X"].unloaded and vmp.infer(lazy).elbo == pytest.approx(vmp.infer(held).elbo)


def test_a_fit_outlives_its_client(client, tmp_path):
    graph = models.lda(600)
    with distributed.Client(client.scheduler.address, set_as_default=False) as brief:
        fit = vmp.infer(graph, over="documents", client=brief, **PLAIN)
    local = vmp.infer(graph, **PLAIN)
    fit.save(tmp_path / "fit.vmp")
    for other in (fit, vmp.load(tmp_path / "fit.vmp"), pickle.loads(pickle.dumps(fit))):
        assert_same(other, local)
    both(graph, "documents", client, **PLAIN | {"max_sweeps": 1}, init=fit)


def test_what_a_cluster_cannot_do_is_said(client, monkeypatch):
    with pytest.raises(vmp.ModelError, match="anneal"):
        vmp.infer(models.mixture(30), over="row", client=client, anneal=3)
    with pytest.raises(vmp.ModelError, match="client must be"):
        vmp.infer(models.mixture(30), over="row", client="localhost")
    with pytest.raises(vmp.ModelError, match="over must name"):
        vmp.infer(models.mixture(30), client=client)
    monkeypatch.setattr(module, "_MIRRORED", 0)
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="'proportions'.*acceleration"):
        warnings.simplefilter("error")
        vmp.infer(models.lda(30), over="documents", client=client)


@pytest.mark.parametrize(("history", "accelerate"), [(2**27, False), (0, False), (2**27, True)])
def test_a_killed_worker_changes_nothing(client, history, accelerate, monkeypatch):
    monkeypatch.setattr(remote, "_HISTORY", history)  # with none, beliefs are fetched and the replay is short
    await_both(client)
    graph, sweeps, options = models.lda(60), [], PLAIN | {"max_sweeps": 6, "accelerate": accelerate}

    def kill(engine):
        sweeps.append(engine.remote.cluster.places[1].worker)
        if len(sweeps) == 4:
            (pid,) = client.run(os.getpid, workers=sweeps[-1:]).values()
            os.kill(pid, signal.SIGKILL)

    fit = vmp.infer(graph, over="documents", client=client, callback=kill, **options)
    assert sweeps[-1] != sweeps[0]
    assert_same(fit, vmp.infer(graph, **options))


def test_a_task_s_own_error_reaches_the_user(client):
    def read(block):
        try:
            distributed.get_worker()
        except ValueError:
            return block
        raise FileNotFoundError("part-7 is not here")

    lazy = da.from_array(models.points(200), chunks=(50, 2)).map_blocks(read, dtype=float)
    with pytest.raises(FileNotFoundError, match="part-7"):
        vmp.infer(models.mixture_of(lazy), over="row", client=client, **PLAIN)


def test_shards_go_where_their_chunks_lie(client):
    await_both(client)
    homes, seen = sorted(client.nthreads(), reverse=True), []
    parts = [client.scatter(x, workers=[home]) for x, home in zip(np.split(models.points(200), 2), homes)]
    lazy = da.concatenate([da.from_delayed(part, (100, 2), float) for part in parts])
    with client.as_current(), dask.config.set(scheduler=client):
        vmp.infer(models.mixture_of(lazy), over="row", client=client, **PLAIN, callback=seen.append)
    assert [place.worker for place in seen[0].remote.cluster.places] == homes


def test_a_paused_worker_s_shard_moves(client):
    def set_status(dask_worker, name):
        dask_worker.memory_manager.memory_pause_fraction = False  # or it would resume at once
        dask_worker.status = distributed.Status[name]

    def pause(engine):
        workers.append(engine.remote.cluster.places[0].worker)
        if len(workers) == 1:
            client.run(set_status, name="paused", workers=workers)

    await_both(client)
    graph, workers = models.mixture(90), []
    try:
        fit = vmp.infer(graph, over="row", client=client, callback=pause, **PLAIN)
    finally:
        client.run(set_status, name="running")
    assert workers[0] != workers[-1]
    assert_same(fit, vmp.infer(graph, **PLAIN))


def test_an_adaptive_cluster_starts_a_worker():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.CRITICAL}
    with distributed.LocalCluster(n_workers=0, processes=False, protocol="tcp://", **options) as cluster:
        cluster.adapt(maximum=1, interval="100ms", wait_count=30)
        with distributed.Client(cluster, set_as_default=False) as client:
            both(models.mixture(90), "row", client, **PLAIN)
