"""Loopy belief propagation on Ising grids: the time of a sweep, and how the schedules compare.

`python -m tests.benchmarks.bench_fields` prints the table of schedules.
"""

import os
import subprocess
import warnings
from pathlib import Path

import numpy as np

import vmp
from tests.propagation.fields import grid_edges, ising

from .harness import Row, in_turn, sweep_seconds


def _grid(side, strength, seed):
    rng, edges = np.random.default_rng(seed), grid_edges(side)
    return ising(edges, rng.uniform(-strength, strength, len(edges)), rng.uniform(-1, 1, side * side))


def case_sweep():
    g = _grid(200, 0.5, 0)
    (seconds,) = in_turn(lambda: sweep_seconds(g, 30, rule="bp"), repeats=3)
    work = "Loopy BP, 200 × 200 binary grid: a sweep and the Bethe evidence"
    if python := os.environ.get("PGMAX_PYTHON"):
        theirs = float(subprocess.check_output([python, "-I", Path(__file__).with_name("pgmax_sweep.py")]))
        yield Row(work, "PGMax", seconds, theirs, 2, 5, "Its sweep gives no evidence.")
    else:
        yield Row(work, "limit", seconds, 3.2e-3, required=1)


SCHEDULES = {
    "synchronous": lambda engine: [vmp.schedules.Together("coupling")],
    "cyclic": vmp.schedules.Cyclic("coupling"),
    "residual": "residual",
}

if __name__ == "__main__":
    warnings.simplefilter("ignore", vmp.ConvergenceWarning)
    print("Of 6 grids of 11 × 11, how many converge in 500 sweeps; and the mean updates on those where all do")
    for strength in (0.5, 1, 1.5, 2):
        grids = [_grid(11, strength, seed) for seed in range(6)]
        fits = [[vmp.infer(g, x, rule="bp", max_sweeps=500) for g in grids] for x in SCHEDULES.values()]
        converged = np.array([[fit.converged for fit in own] for own in fits])
        for name, own, flags in zip(SCHEDULES, fits, converged):
            updates = [fit.updates for fit, common in zip(own, converged.all(0)) if common]
            print(f"±{strength:<4}{name:12}{flags.sum():2}", f"{np.mean(updates):9,.0f}" if updates else "")
