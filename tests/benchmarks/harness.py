"""What every benchmark shares. A `bench_*.py` file holds `case_*` functions, which yield rows."""

import statistics
import time
import warnings
from dataclasses import dataclass

import numpy as np

import vmp


@dataclass
class Row:
    """`ours` and `theirs` are in `unit`, and less is better. `required` and `goal` are ratios of theirs to ours."""

    work: str
    peer: str
    ours: float
    theirs: float
    required: float | None = None
    goal: float | None = None
    note: str = ""
    unit: str = "s"

    @property
    def ratio(self):
        return self.theirs / self.ours


def seconds(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def in_turn(*measures, repeats=5):
    """The median of each measure, a function that returns seconds, taken in turn after a warm-up."""
    for measure in measures:
        measure()
    rounds = [[measure() for measure in measures] for _ in range(repeats)]
    return [statistics.median(column) for column in zip(*rounds)]


def sweep_seconds(graph, sweeps=10, **options):
    """One plain sweep and the full ELBO, through `vmp.infer`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", vmp.ConvergenceWarning)
        fit = vmp.infer(graph, tol=0, max_sweeps=sweeps + 2, restarts=1, accelerate=False, **options)
    return float(np.median(np.diff(fit.history.seconds)[1:]))
