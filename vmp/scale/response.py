"""Linear response for a split fit: on all its data if that is small, and else on a sample of the units.

Among like units, the share of q's information that is not in the data does not depend on their number. So a sample is
fitted to its own optimum, and each correction is carried over in units of q's sds. At the whole fit's beliefs the
sample would not do: its noise would outweigh the curvature along every ridge.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..engine.shard import ROUGHLY, Globals, Shard
from ..errors import NumericalError
from ..families.widened import widest
from ..fitting.engine import Engine
from ..fitting.fit import Fit
from ..fitting.run import Run
from ..kernels.threads import using_threads
from ..posterior.correction.choosing import REMEDY
from ..posterior.correction.shifts import Corrections, Shift
from .pilot import briefly
from .split import Split

UNCORRECTED = "its linear response needs all the data at once." + REMEDY
_WHOLE = 2**21  # entries, which may be loaded for it
_UNITS, _ENTRIES = (200, 2**14), 2**16  # of a sample
_SWEEPS, _TOL = 300, 1e-4


def is_small(split: Split) -> bool:
    return split.entries <= _WHOLE


def sample_size(split: Split, groups: bool = False) -> int:
    """The units that the response is solved on; 0 if no sample would stand for them, and they are too many.

    Fewer rows say less of each group that they look up, and so of the `groups`' spread, unless that is held.
    """
    size = min(_UNITS[1], _ENTRIES * split.size // max(split.entries, 1), split.size)
    if size >= max(_UNITS[0], split.fewest * split.size // split.elements) and (groups or not split.groups):
        return size
    return split.size if is_small(split) else 0


def fewer(split: Split, size: int) -> int:
    """A quarter of a sample on which the response was too slow, if that would still stand for the units."""
    return size if split.groups or size // 4 < _UNITS[0] else size // 4


def on_sample(split: Split, size: int, known: Globals) -> Engine:
    """From the whole fit's beliefs, so that its components keep their places."""
    graph = split.subgraph(split.sample(size, np.random.default_rng(0)))
    (shard := Shard(graph, split.names, known, make=Engine.unstarted)).settle(ROUGHLY)
    return shard.engine


def solved(start: Callable[[], Engine], hidden: Iterable[str] = ()) -> tuple[Corrections, dict[str, Any]]:
    """The corrections at the optimum nearest an engine's q, with q's variances there; none for the `hidden` names."""
    try:
        with using_threads():
            run, reason = Run(start(), briefly(_SWEEPS, _TOL)), None
            while reason is None:
                reason = run.sweep()
            run.history.stop_reason = reason
            found = (fit := Fit(run.engine, run.history))._corrections
    except NumericalError:
        return Corrections(otherwise=UNCORRECTED), {}
    except MemoryError:  # a cluster's client may have little
        return Corrections(otherwise="there is too little memory for its linear response."), {}
    shifts = {name: x for name, x in found.shifts.items() if name not in hidden}
    notes = found.notes | dict.fromkeys(hidden, UNCORRECTED)
    return Corrections(shifts, notes), {name: fit[name].uncorrected.var for name in shifts}


def carried(found: Corrections, variances: dict[str, Any], fit: Fit) -> Corrections:
    """What was `solved`, in units of the sds of a fit's own q."""
    shifts = {name: _scaled(x, variances[name], fit[name].uncorrected) for name, x in found.shifts.items()}
    return Corrections(shifts, found.notes, found.otherwise)


@np.errstate(all="ignore")
def _scaled(shift: Shift, variance: Any, own: Any) -> Shift:
    ratio = np.nan_to_num(np.asarray(own.var / variance), posinf=0.0)
    var = np.minimum(ratio * shift.var, np.fmax(own.var, widest(own.family, np.asarray(own.mean))))
    return Shift(ratio**0.5 * shift.added, ratio**0.5 * shift.removed, np.where(ratio, var, own.var), shift.stretched)
