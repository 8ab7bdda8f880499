"""The batch fit that a stochastic run or a stream starts from."""

import math
import warnings
from typing import Any

from ..errors import ConvergenceWarning
from ..fitting.engine import Engine
from ..fitting.fit import Fit
from ..fitting.search.restarts import search
from ..fitting.settings import Settings
from ..graph.factor_graph import FactorGraph
from ..schedules import Cyclic

_TOL = 1e-5  # nats a row


def briefly(sweeps: int, tol: float) -> Settings:
    """For a run that stops by its ELBO alone."""
    return Settings(Cyclic(), sweeps, tol, math.inf, accelerate=True)


def pilot(graph: FactorGraph, rows: int, sweeps: int, seed: Any, init: Any = None, q: str | None = None) -> Fit:
    """It searches as `infer` does, but need not converge, since later batches go on from it.

    With no `q`, the graph's groups stand as they are.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        fit = search(Engine(graph, seed, init, q=q), briefly(sweeps, _TOL * max(rows, 1)))
    if fit.stop_reason == "interrupted":
        raise KeyboardInterrupt
    return fit
