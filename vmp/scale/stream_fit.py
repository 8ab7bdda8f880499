"""A stream's posterior, whose linear response is solved on the units that the stream keeps."""

from functools import cached_property, partial
from typing import Any

from ..factors import totals
from ..fitting.fit import Fit
from ..graph.groups import AUTO
from ..posterior.beliefs import entries
from ..posterior.correction.choosing import MOST_ROWS, REMEDY, SLOW, coupled
from ..posterior.correction.shifts import Corrections, Shift
from . import coreset, gaps
from .response import UNCORRECTED, carried, fewer, on_sample, sample_size, solved
from .split import Split
from .state import State

_NO_ROWS = "this stream keeps no rows to solve its linear response on."
_LOCAL = "it is local, and its linear response is solved on a sample of the stream."
_FAILED = "its linear response has no solution on the rows that the stream keeps."


class StreamFit(Fit):
    """The state's fit, and the corrections that are found when a spread is first read."""

    def __init__(self, state: State, over: str) -> None:
        vars(self).update(vars(state.fit))
        vars(self).pop("_corrections", None)
        self._state, self._over = state, over

    @cached_property
    def _corrections(self) -> Corrections:
        if self.graph.q != AUTO:
            return Corrections()
        moving, latest = list(coupled(self)), Split(self.graph, self._over)
        if not moving or self._state.memory is None:
            found = Corrections(otherwise=_NO_ROWS)
        else:
            found = self._solved(latest) if entries(moving[0]) <= MOST_ROWS else Corrections(otherwise=SLOW)
        notes = {x.name: _FAILED if found.note(x.name) == UNCORRECTED else found.note(x.name) for x in moving}
        return Corrections(found.shifts, {name: x.removesuffix(REMEDY) for name, x in notes.items() if x})

    def _solved(self, latest: Split) -> Corrections:
        memory = self._state.memory
        assert memory is not None
        kept = gaps.joined(coreset.split_of(memory.sample or memory.rows, latest))
        if totals.PLATE in kept.graph or kept.chained:  # sums would outweigh a sample, and sequences are few
            return self._solved_on(kept, kept.size, latest)
        size = sample_size(kept) or kept.size
        while True:
            found = self._solved_on(kept, size, latest)
            slow = (name for name, x in found.notes.items() if x == SLOW + REMEDY and name not in latest.local)
            if size == (smaller := fewer(kept, size)) or not any(entries(self.graph[x]) <= MOST_ROWS for x in slow):
                return found
            size = smaller

    def _solved_on(self, kept: Split, size: int, latest: Split) -> Corrections:
        is_whole = size == kept.size and kept.over.size == self._state.seen
        hidden = set() if is_whole else latest.local
        found, variances = solved(partial(on_sample, kept, size, self._state.known), hidden)
        shifts = {name: x for name, x in found.shifts.items() if self.graph[name] in self._posterior}
        for name in latest.local & shifts.keys():  # the latest batch comes last
            axis, plate = latest.home(self.graph[name])
            own, x = (*[slice(None)] * axis, slice(kept.graph[plate.name].size - plate.size, None)), shifts[name]
            shifts[name] = Shift(x.added[:, *own], x.removed[:, *own], x.var[own], x.stretched)
            variances[name] = variances[name][own]
        notes = found.notes | dict.fromkeys(hidden, _LOCAL)
        return carried(Corrections(shifts, notes, found.otherwise), variances, self)

    def __reduce__(self) -> Any:
        """As a plain fit, without the stream's rows."""
        own = {name: x for name, x in self.__getstate__().items() if name not in ("_state", "_over")}
        return Fit.__new__, (Fit,), own | {"_corrections": self._corrections}
