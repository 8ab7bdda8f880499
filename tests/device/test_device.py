"""Each test runs on a GPU where there is one, and always on a stand-in with CuPy's limits."""

import pickle
import sys

import numpy as np
import pytest

import vmp
from vmp.kernels import device, linalg

from . import graphs, stand_in

pytestmark = pytest.mark.filterwarnings("ignore::vmp.ConvergenceWarning")


@pytest.fixture(params=["stand-in", "gpu"])
def rows(request, monkeypatch):
    if request.param == "stand-in":
        monkeypatch.setattr(device, "_cupy", lambda: stand_in.LIBRARY)
        monkeypatch.setattr(device, "LARGE", 500)
        return 3000
    try:
        device._cupy()
    except vmp.ModelError as error:
        pytest.skip(str(error))
    return 100_000


@pytest.mark.parametrize("graph", [*graphs.ALL.values(), graphs.hmm])
def test_the_trace_matches_the_cpus(graph, rows, monkeypatch):
    monkeypatch.setattr(device, "_on_host", lambda function, *_: pytest.fail(f"{function} left the card"))
    graph = graph(rows)
    rule = "vmp" if "topics" in graph else None  # the collapsed rule is not for a card
    for options in ({"accelerate": False, "rule": rule}, {"schedule": "residual", "rule": rule}):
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


@pytest.mark.parametrize("graph", [graphs.black_box, graphs.student_mixture])
def test_a_default_run_of_other_factors_matches_the_cpus(graph, rows):
    cpu, gpu = (vmp.infer(graph(rows), restarts=1, max_sweeps=12, device=where) for where in ("cpu", "cuda"))
    assert gpu.elbo == pytest.approx(cpu.elbo, rel=1e-6)


def _written(write):
    return lambda x: (write(x), x)[1]


CALLS = {
    "a list to search": lambda x: np.searchsorted([-1.0, 0.5], x),
    "a list operand": lambda x: np.where(x > 0, x + [1.0, 2.0], [3.0, 4.0]),
    "a missing function": lambda x: np.insert(x, 1, 0.0, axis=1),
    "a missing ufunc": lambda x: np.vecdot(x, x),
    "a missing option": lambda x: np.sum(x, axis=1, where=x > 0),
    "a missing option of a method": lambda x: x.mean(0, where=x > 0),
    "a missing reduction": lambda x: np.logaddexp.reduce(x, axis=1),
    "a masked write": _written(lambda x: np.negative(x, out=x, where=x > 0)),
    "a scattered write": _written(lambda x: np.logaddexp.at(x, [0, 0, 3], 1.0)),
}


@pytest.mark.parametrize("call", CALLS)
def test_an_array_on_the_card_does_what_cupy_refuses(call, rows):
    values = np.random.default_rng(0).normal(size=(rows, 2))
    with device.using_device("cuda"):
        np.testing.assert_allclose(np.asarray(CALLS[call](device.placed(values))), CALLS[call](values.copy()), 1e-9)


def test_the_stand_in_refuses_what_cupy_does():
    arrays, card = stand_in.LIBRARY.arrays, stand_in.LIBRARY.arrays.ones(3)
    for refused in (
        lambda: arrays.add(card, np.ones(3)),
        lambda: arrays.searchsorted([0.0], card),
        lambda: arrays.sum(card, where=card > 0),
        lambda: arrays.logaddexp.reduce(card),
        lambda: card.max(initial=0),
        lambda: arrays.block,
    ):
        with pytest.raises((TypeError, NotImplementedError, AttributeError)):
            refused()
    assert np.isfinite(arrays.linalg.cholesky(arrays.array([[1.0, 2.0], [2.0, 1.0]]))).all()


def test_a_matrix_that_is_not_positive_definite_is_found_on_the_card(rows):
    matrices = np.tile([[2.0, 1.0], [1.0, 3.0]], (rows, 1, 1))
    matrices[7] = [[1.0, 2.0], [2.0, 1.0]]
    with device.using_device("cuda"):
        with pytest.raises(np.linalg.LinAlgError):
            np.linalg.cholesky(device.placed(matrices))
        inverse, logdet = map(np.asarray, linalg.invert(device.placed(matrices)))
    assert np.isnan(inverse[7]).all() and np.isnan(logdet[7])
    np.testing.assert_allclose(np.delete(logdet, 7), np.log(5))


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


def test_a_junction_tree_is_propagated_on_the_host(rows):
    g, rng = vmp.FactorGraph(), np.random.default_rng(0)
    row, side = g.plate("row", rows), g.plate("side", 2)
    a = g.add("a", vmp.Bernoulli(0.3), row)
    b = g.add("b", vmp.Bernoulli(g.add("p", vmp.Beta(1, 1), side)[a]), row)
    g.add("y", vmp.Normal(a + 2 * b, sd=0.5), row, rng.integers(4, size=rows) + 0.5 * rng.normal(size=rows))
    cpu, gpu = (vmp.infer(g, tol=0, max_sweeps=4, device=where) for where in ("cpu", "cuda"))
    np.testing.assert_allclose(gpu.trace, cpu.trace, rtol=1e-9)


def test_a_topic_model_says_why_it_keeps_the_textbook_rule(rows):
    graph, once = graphs.lda(rows), {"tol": 0, "max_sweeps": 1}
    assert "(CVB0), which predicts words better, does not run on a GPU" in str(
        vmp.infer(graph, device="cuda", **once).approximation
    )
    assert "CVB0" not in str(vmp.infer(graph, device="cuda", rule="vmp", **once).approximation)
    graph.add("extra", vmp.Normal(graph.add("shift", vmp.Normal(0, sd=1)), sd=1), observed=1.0)
    assert "serves only a plain topic model" in str(vmp.infer(graph, **once).approximation)
