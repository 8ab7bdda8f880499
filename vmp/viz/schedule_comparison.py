"""Running several schedules from one start, and showing how far each got for its work."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from inspect import isfunction
from typing import Any

import numpy as np

from ..errors import ConvergenceWarning, ModelError
from ..fitting.fit import Fit
from ..graph.factor_graph import FactorGraph
from ..inference import infer
from .runs import plot_elbo
from .text import extra

_ALONE: dict[str, Any] = {"restarts": 1, "accelerate": False, "moves": False}
_WARM_UP: dict[str, Any] = {"max_sweeps": 1, "tol": 0, "callback": None, "progress": False}
_MANY = 100  # requests in one sweep, beyond one for each block
_FORMATS = {"objective": ".3f", "gap": ".3g", "sweeps": ",", "updates": ",", "seconds": ".3g", "stop_reason": ""}


class ScheduleComparison:
    """What `vmp.compare_schedules` found. It prints as a table.

    Attributes
    ----------
    fits : dict of Fit
        By the schedules' names, in the order given.
    """

    def __init__(self, fits: dict[str, Fit]) -> None:
        self.fits = fits

    def _columns(self) -> dict[str, list[Any]]:
        runs = [fit.history for fit in self.fits.values()]
        objectives = [run.trace[-1] for run in runs]
        return {
            "objective": objectives,
            "gap": [max(objectives) - objective for objective in objectives],
            "sweeps": [len(run.trace) for run in runs],
            "updates": [run.updates[-1] for run in runs],
            "seconds": [run.seconds[-1] for run in runs],
            "stop_reason": [run.stop_reason for run in runs],
        }

    def to_pandas(self) -> Any:
        """The table, with a row for each schedule.

        Returns
        -------
        pandas.DataFrame
            `objective` is the last ELBO, or the evidence estimate of EP or BP, and `gap` is its distance under the
            best, in nats. Then `sweeps`, element `updates`, `seconds`, `stop_reason` and `converged`.
        """
        import pandas as pd

        frame = pd.DataFrame(self._columns(), index=pd.Index(list(self.fits), name="schedule"))
        return frame.assign(converged=frame["stop_reason"] == "converged")

    def plot(self, axes: Any = None, *, gap: bool = False) -> Any:
        """Plots the objective after each sweep, against updates and against time.

        Parameters
        ----------
        axes : two Matplotlib axes, optional
            By default, those of a new figure.
        gap : bool
            Plots the distance under the best objective instead, on a log scale.

        Returns
        -------
        The two axes.
        """
        if axes is None:
            _, axes = extra("matplotlib.pyplot").subplots(1, 2, figsize=(9.0, 3.2), sharey=True, layout="constrained")
        if np.shape(axes) != (2,):
            raise ModelError("this plot takes two axes, such as those of plt.subplots(1, 2).")
        for ax, by in zip(axes, ("update", "time")):
            plot_elbo(self.fits, ax, by=by, gap=gap).set_ylabel("")
        axes[0].set_ylabel("nats under the best objective" if gap else "objective (nats)")
        if legend := axes[0].get_legend():
            legend.remove()
        return axes

    def __repr__(self) -> str:
        cells = [[name, *(format(x, _FORMATS[name]) for x in column)] for name, column in self._columns().items()]
        names = ["schedule", *map(str, self.fits)]
        padded = [[x.ljust(max(map(len, names))) for x in names]]
        padded += [[x.rjust(max(map(len, column))) for x in column] for column in cells]
        return "\n".join(map("  ".join, zip(*padded)))


class _InSweeps:
    """A schedule whose long sweeps, such as a queue's, are cut to the work of a cyclic one, so that it has a curve."""

    def __init__(self, schedule: Any) -> None:
        self._schedule, self._rest = schedule, None

    def __call__(self, engine: Any) -> Any:
        requests, self._rest = self._rest or self._schedule(engine), None
        return self._cut(requests, engine) if isinstance(requests, Iterator) else requests

    def _cut(self, requests: Any, engine: Any) -> Iterator[Any]:
        enough = engine.updates + sum(block.size for block in engine.blocks)
        for count, request in enumerate(requests, 1 - len(engine.blocks)):
            yield request
            if count >= _MANY and engine.updates >= enough:
                self._rest = requests
                return


def _named(schedules: Any) -> dict[str, Any]:
    if isinstance(schedules, Mapping):
        return dict(schedules)
    named: dict[str, Any] = {}
    for number, schedule in enumerate([schedules] if isinstance(schedules, str) or callable(schedules) else schedules):
        name = schedule if isinstance(schedule, str) else getattr(schedule, "__name__", repr(schedule))
        named[f"{name} ({number + 1})" if name in named else name] = schedule
    return named


def compare_schedules(
    graph: FactorGraph, schedules: Mapping[str, Any] | Iterable[Any], **options: Any
) -> ScheduleComparison:
    """Fits a graph with each of several schedules, from the same start.

    Each first makes one sweep that is not timed, so that none pays for loading a kernel. A run that does not converge
    gives no warning: its row says so. A generator's sweep of many small updates is cut into sweeps of a cyclic one's
    work, so that the plot shows its progress.

    Parameters
    ----------
    graph : FactorGraph
    schedules : dict or list
        Whatever `vmp.infer` takes as a schedule. A dict names them.
    **options
        For `vmp.infer`. So that only the schedules are compared, the defaults here are `restarts=1`,
        `accelerate=False` and `moves=False`. Where `q="auto"` would be exact in one sweep, pass `q="mean-field"`.

    Returns
    -------
    ScheduleComparison
        It prints as a table, and has `fits`, `to_pandas()` and `plot()`.

    Examples
    --------
    >>> import networkx as nx
    >>> g = vmp.models.markov_random_field(nx.path_graph(30), np.sin(np.arange(60)).reshape(30, 2), coupling=0.3)
    >>> table = vmp.compare_schedules(g, ["cyclic", "splash"], q="mean-field").to_pandas()
    >>> table["converged"].to_dict()
    {'cyclic': True, 'splash': True}
    """
    named = _named(schedules) if isinstance(schedules, Iterable) or callable(schedules) else {}
    if not named or options.get("max_sweeps") == 0:
        raise ModelError("compare_schedules takes a dict or a list of schedules, and runs each for one sweep or more.")
    options = _ALONE | options
    if isinstance(seed := options.get("seed", 0), np.random.Generator) or seed is None:  # all must draw the same start
        options["seed"] = int(np.random.default_rng(seed).integers(2**63))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the run did not converge|the .* oscillate", ConvergenceWarning)
        fits = {}
        for own in (options | _WARM_UP, options):
            for name, schedule in named.items():
                fits[name] = infer(graph, _InSweeps(schedule) if isfunction(schedule) else schedule, **own)
                if fits[name].stop_reason == "interrupted":
                    raise KeyboardInterrupt
    return ScheduleComparison(fits)
