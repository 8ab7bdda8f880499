"""How cost grows with the data, the nodes and the threads, and what starting up costs."""

import os
import subprocess
import sys
import tempfile

import numpy as np
from bayespy import nodes
from bayespy.inference import VB

import vmp

from .datasets import blobs, corpus
from .harness import Call, Row, bayespy_sweep, in_turn, peak_megabytes, plain_fit, seconds, sweep_seconds


def _readings(size):
    rng = np.random.default_rng(0)
    return rng.normal(size=size) + rng.normal(size=size)


def _looped(size, chained):
    """`size` variables, added one at a time: hidden values, around one mean or in a chain, and a reading of each."""
    g = vmp.FactorGraph()
    parent, precision = g.add("mean", vmp.Normal(0, precision=0.1)), g.add("precision", vmp.Gamma(2, rate=2))
    for i, reading in enumerate(_readings(size // 2)):
        hidden = g.add(f"hidden {i}", vmp.Normal(parent, precision=precision))
        g.add(f"reading {i}", vmp.Normal(hidden, precision=4), observed=reading)
        parent = hidden if chained else parent
    return plain_fit(g, 100, q="mean-field")  # as the peer's


def _bayespy_looped(size, chained):
    parent, precision = nodes.GaussianARD(0, 0.1), nodes.Gamma(2, 2)
    model = [parent]
    for reading in _readings(size // 2):
        hidden = nodes.GaussianARD(parent, precision)
        model += [hidden, nodes.GaussianARD(hidden, 4)]
        model[-1].observe(reading)
        parent = hidden if chained else parent
    return VB(*model, precision)


def _loop(chained):
    build = Call(lambda: _bayespy_looped(300, chained))
    building = build()
    sweep = bayespy_sweep(build.result)
    theirs = (building + 100 * np.median([sweep() for _ in range(12)])) * 15_000 / 300
    np.testing.assert_allclose(_looped(300, chained).elbo, sweep.result, rtol=1e-3)
    work = f"15,000 nodes added in a loop, as a {'chain' if chained else 'star'}: build, compile, 100 sweeps"
    return Row(work, "BayesPy", seconds(lambda: _looped(15_000, chained)), theirs, 100, 300, "Scaled from 300 nodes.")


def case_loop():
    yield _loop(chained=False)
    yield _loop(chained=True)


def case_long_loop():
    _looped(300, chained=True)
    # A mean, because one short run either holds a full garbage collection or does not.
    small = np.mean([seconds(lambda: _looped(10_000, chained=True)) for _ in range(5)])
    large = seconds(lambda: _looped(100_000, chained=True))
    note = f"{small:.2g} s, then {large:.2g} s."
    yield Row("Time for a loop of 100,000 nodes over 10,000", "limit", large / small, 12, 1, note=note, unit="times")


def case_ten_times_the_data():
    X = blobs(1_000_000, 10, 20)
    graphs = [vmp.models.gaussian_mixture(part, 20) for part in (X[:100_000], X)]
    small, large = in_turn(*(lambda graph=graph: sweep_seconds(graph, 3) for graph in graphs), repeats=2)
    yield Row("Mixture sweep, N 1,000,000 over 100,000", "limit", large / small, 12, 1, unit="times")
    small, large = (peak_megabytes(lambda graph=graph: plain_fit(graph, 2)) for graph in graphs)
    yield Row("Mixture peak memory, N 1,000,000 over 100,000", "limit", large / small, 12, 1, unit="times")


def case_two_threads():
    graphs = {
        "Mixture sweep, N 400,000, D 10, K 20": vmp.models.gaussian_mixture(blobs(400_000, 10, 20), 20),
        "LDA sweep, 1M tokens, K 50": vmp.models.lda(corpus(10_000, 10_000, 50, 100), 50),
        "HMM sweep, T 1,000,000, K 8": vmp.models.hmm(np.repeat(blobs(50_000, 1, 8), 20, 0) + blobs(10**6, 1, 1), 8),
    }
    for work, graph in graphs.items():
        two, one = (plain_fit(graph, 15, threads=threads) for threads in (2, 1))
        np.testing.assert_array_equal(two.trace, one.trace)
        times = (np.median(np.diff(fit.history.seconds)) for fit in (two, one))
        yield Row(f"{work}, two threads", "one thread", *times, 1.6, note="Identical results.")


_FIRST_FIT = """
import numpy as np, vmp
counts = np.random.default_rng(0).poisson(0.2, size=(1000, 1000))
vmp.infer(vmp.models.{}, max_sweeps=3, restarts=1)
"""
_FIRST_MODELS = {
    "LDA": "lda(counts, 20)",
    "mixture": "gaussian_mixture(counts.reshape(-1, 10), 10)",
    "HMM": "hmm(counts.reshape(-1, 10), 4)",
}


def _python(code, **environment):
    command = [sys.executable, "-W", "ignore", "-c", code]
    return seconds(lambda: subprocess.run(command, env=os.environ | environment, check=True))


def case_start_up():
    times = in_turn(lambda: _python("import vmp"), lambda: _python("import sklearn.mixture"), repeats=1)
    yield Row("Start Python and import", "scikit-learn", *times)
    for name, model in _FIRST_MODELS.items():
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (_python(_FIRST_FIT.format(model), NUMBA_CACHE_DIR=cache) for _ in range(2))
        yield Row(f"Numba compilation for a first {name} fit", "limit", cold - warm, 10, 1, note="Once per install.")
