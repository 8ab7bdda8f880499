"""What a checkpoint holds during a run and after it, and what a failing machine costs."""

import errno
import os
import stat

import numpy as np
import pytest

import vmp

pytestmark = pytest.mark.filterwarnings("ignore::vmp.ConvergenceWarning")
PLAIN = {"tol": 0, "accelerate": False, "q": "mean-field"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.vmp"


def mixture(rows=200):
    rng = np.random.default_rng(0)
    return vmp.models.gaussian_mixture(rng.normal(size=(rows, 2)) + 3 * rng.integers(2, size=(rows, 1)), 2)


def on_a_cluster(callback):
    from distributed import Client

    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with Client(n_workers=2, threads_per_worker=1, processes=False, **local) as client:
        return vmp.infer(mixture(), over="point", client=client, max_sweeps=3, callback=callback)


def interrupted(callback):
    calls = iter(range(3))

    def then_stop(engine):
        callback(engine)
        if next(calls) == 2:
            raise KeyboardInterrupt

    return vmp.infer(mixture(), callback=then_stop)


DRIVERS = {
    "default": lambda callback: vmp.infer(mixture(), callback=callback),
    "wrapped": lambda callback: vmp.infer(mixture(), restarts=2, callback=lambda engine: callback(engine)),
    "stopped": lambda callback: vmp.infer(mixture(), callback=lambda engine: callback(engine) or True),
    "interrupted": interrupted,
    "stochastic": lambda callback: vmp.infer_stochastic(mixture(), "point", 50, epochs=2, callback=callback),
    "no steps": lambda callback: vmp.infer_stochastic(mixture(), "point", 50, epochs=0, callback=callback),
    "cluster": on_a_cluster,
}


@pytest.mark.parametrize("driver", DRIVERS)
def test_the_file_holds_the_result_when_a_run_ends(driver, path):
    fit = DRIVERS[driver](vmp.checkpoint(path))
    saved = vmp.load(path)
    assert (saved.elbo, saved.stop_reason, saved.sweeps) == (fit.elbo, fit.stop_reason, fit.sweeps)
    np.testing.assert_allclose(saved["mean"].mean, fit["mean"].mean, rtol=1e-12)


def test_a_checkpoint_waits_its_time(path):
    save, held = vmp.checkpoint(path, seconds=1000), []
    fit = vmp.infer(mixture(), max_sweeps=4, callback=lambda x: save(x) or held.append(vmp.load(path).elbo), **PLAIN)
    assert held == [fit.trace[0]] * 4
    with pytest.raises(vmp.ModelError, match="seconds"):
        vmp.checkpoint(path, seconds=-1)


def test_a_restart_does_not_overwrite_a_better_save_but_another_run_does(path):
    save, held, seen = vmp.checkpoint(path, seconds=0, data=False), [], []

    def callback(engine):
        save(engine)
        held.append(vmp.load(path).elbo), seen.append(engine.elbo())

    vmp.infer(mixture(), max_sweeps=4, restarts=2, callback=callback, **PLAIN)
    assert seen != sorted(seen) and held == list(np.maximum.accumulate(seen))
    held.clear()
    assert vmp.infer(mixture(400), max_sweeps=2, callback=callback, **PLAIN).trace.tolist() == held


@pytest.mark.parametrize("driver", ["default", "stochastic"])
def test_a_full_disk_costs_the_checkpoint_and_not_the_run(driver, path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    save, held = vmp.checkpoint(path, seconds=0), []

    def callback(run):
        save(run)
        held.append(path.read_bytes())
        monkeypatch.setattr(os, "fsync", full)

    with pytest.warns(UserWarning, match="No space left") as caught:
        fit = DRIVERS[driver](callback)
    assert fit.elbo == DRIVERS[driver](None).elbo
    assert ["fit.save" in str(x.message) for x in caught if "checkpoint" in str(x.message)] == [False, True]
    assert path.read_bytes() == held[0] and list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot sync a folder")
def test_a_save_syncs_the_file_and_after_the_rename_its_folder(path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda x: synced.append((stat.S_ISDIR(os.fstat(x).st_mode), path.exists())))
    vmp.infer(mixture(), max_sweeps=1).save(path)
    assert synced == [(False, False), (True, True)]


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.EIO, "I/O"), ImportError("pandas"), UserWarning("x")])
def test_a_failing_machine_is_not_called_a_damaged_file(error, path, monkeypatch):
    def failing(*_, **__):
        raise error

    vmp.infer(mixture(), max_sweeps=1).save(path)
    monkeypatch.setattr(np.lib.format, "read_array", failing)
    with pytest.raises(type(error)):
        vmp.load(path)


def test_a_file_too_large_for_this_machine_is_not_called_damaged(path, monkeypatch):
    vmp.infer(mixture(), max_sweeps=1).save(path)
    monkeypatch.setattr(os, "sysconf", lambda name: 2, raising=False)
    with pytest.raises(vmp.ModelError, match="this machine has") as caught:
        vmp.load(path)
    assert "damaged" not in str(caught.value)
