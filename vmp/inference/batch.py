"""`infer`: fit a graph to all its data at once."""

from collections.abc import Callable, Mapping
from typing import Any

from ..graph.factor_graph import FactorGraph
from ..kernels.threads import using_threads
from .engine import Engine
from .fit import Fit
from .search import search
from .settings import Schedule, Settings


def infer(
    graph: FactorGraph,
    schedule: str | Schedule = "cyclic",
    *,
    seed: Any = 0,
    init: Fit | Mapping[str, Any] | None = None,
    restarts: int | None = None,
    max_sweeps: int = 2000,
    tol: float = 1e-4,
    param_tol: float = 1e-3,
    accelerate: bool = True,
    callback: Callable[[Engine], Any] | None = None,
    progress: bool | None = None,
    threads: int | None = None,
) -> Fit:
    """Fits a graph by coordinate ascent."""
    settings = Settings.checked(schedule, max_sweeps, tol, param_tol, accelerate, restarts, callback, progress, threads)
    with using_threads(threads):
        return search(Engine(graph, seed, init), settings)
