"""Each test runs on a GPU where there is one, and always on a stand-in that only NumPy backs."""

import pickle
import sys

import numpy as np
import pytest
from scipy import sparse, special

import vmp
from vmp.kernels import device

from . import graphs

pytestmark = pytest.mark.filterwarnings("ignore::vmp.ConvergenceWarning")
STAND_IN = device.Library(np, sparse, special, np.array, MemoryError)


@pytest.fixture(params=["stand-in", "gpu"])
def rows(request, monkeypatch):
    if request.param == "stand-in":
        monkeypatch.setattr(device, "_cupy", lambda: STAND_IN)
        monkeypatch.setattr(device, "LARGE", 500)
        return 3000
    try:
        device._cupy()
    except vmp.ModelError as error:
        pytest.skip(str(error))
    return 100_000


@pytest.mark.parametrize("graph", [*graphs.ALL.values(), graphs.hmm])
def test_the_trace_matches_the_cpus(graph, rows):
    graph = graph(rows)
    for options in ({"accelerate": False}, {"schedule": "residual"}):
        cpu, gpu = (vmp.infer(graph, tol=0, max_sweeps=4, device=where, **options) for where in ("cpu", "cuda"))
        np.testing.assert_allclose(gpu.trace, cpu.trace, rtol=1e-9)
    for name in cpu:
        assert isinstance(gpu[name].mean, np.ndarray | float)
        np.testing.assert_allclose(gpu[name].mean, cpu[name].mean, rtol=1e-4, atol=1e-4)


def test_a_default_run_gives_a_fit_of_ordinary_arrays(rows):
    graph = graphs.mixture(rows)
    fit = vmp.infer(graph, device="cuda")
    assert fit.converged and fit.elbo == pytest.approx(vmp.infer(graph).elbo, abs=1e-2)
    assert type(fit["z"].sample(1, seed=0)) is np.ndarray and b"Resident" not in pickle.dumps(fit)
    assert vmp.infer(graph, init=fit).elbo == pytest.approx(fit.elbo, abs=1e-2)


def test_large_arrays_stay_on_the_card_and_small_ones_do_not(rows):
    def check(engine):
        beliefs = {qfactor.name: qfactor.belief for qfactor in engine.program.qfactors}
        assert isinstance(beliefs["scores"].covariance, device.Resident)
        assert isinstance(beliefs["noise"].rate, np.ndarray | np.floating)
        return True

    assert vmp.infer(graphs.missing_pca(rows), device="cuda", callback=check).stop_reason == "callback"


def test_running_out_of_memory_names_the_remedy(rows):
    def greedy(engine):
        device.empty((2**44,))

    with pytest.raises(vmp.ModelError, match="memory is too small.*infer_stochastic"):
        vmp.infer(graphs.linear(100), device="cuda", callback=greedy)


def test_running_out_of_host_memory_names_the_remedy():
    def greedy(engine):
        raise MemoryError("Unable to allocate 128 TiB")

    with pytest.raises(vmp.ModelError, match="machine's memory is too small.*128 TiB.*infer_stochastic"):
        vmp.infer(graphs.linear(100), callback=greedy)


def test_a_missing_cupy_or_an_unknown_device_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(vmp.ModelError, match="needs CuPy"):
        vmp.infer(graphs.linear(100), device="cuda")
    with pytest.raises(vmp.ModelError, match="'tpu'"):
        vmp.infer(graphs.linear(100), device="tpu")
