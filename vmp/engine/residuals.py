"""Each element's residual, recomputed only next to a change."""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from ..kernels.lookups import runs
from ..kernels.tensors import Rows, take
from .blocks import Block
from .coupling import influence
from .program import Program
from .qfactors.base import QFactor
from .qfactors.mean_field import MeanFieldQ


@dataclass
class _Tracked:
    gains: np.ndarray
    stale: np.ndarray
    last: tuple[np.ndarray, Any] | None = None  # the rows last refreshed, and their proposal


class Residuals:
    """Tracks a q-factor from the first time that its elements' residuals are asked for."""

    def __init__(self, program: Program) -> None:
        self._tracked: dict[QFactor, _Tracked] = {}
        self._influence = cache(partial(influence, program))

    def gains(self, qfactor: QFactor, block: Block | None) -> np.ndarray:
        """What updating each element would gain, flat. It is up to date in `block`, or everywhere."""
        if qfactor not in self._tracked:
            self._tracked[qfactor] = _Tracked(np.zeros(qfactor.size), np.ones(qfactor.size, dtype=bool))
        tracked = self._tracked[qfactor]
        due = tracked.stale.nonzero()[0]
        due, rows = (due, None) if block is None else (block.among(due), block.rows)
        if not len(due):
            return tracked.gains
        where: np.ndarray | slice
        if isinstance(qfactor, MeanFieldQ) and qfactor.by_rows and (rows is not None or 3 * len(due) < qfactor.size):
            part = rows if rows is not None and 3 * len(due) > len(rows.index) else Rows(due)
            proposal, due = qfactor.propose_rows(part), part.index
            found = qfactor.divergences(qfactor.belief_at(part), proposal)
            tracked.last, where = (due, proposal), due
        else:
            found = np.broadcast_to(qfactor.divergences(qfactor.belief, qfactor.proposal()), qfactor.shape).ravel()
            where = slice(None)
        counts = 1.0 if qfactor.counts is None else np.broadcast_to(qfactor.counts, qfactor.shape).ravel()[where]
        tracked.gains[where], tracked.stale[where] = np.maximum(found * counts, 0.0), False
        return tracked.gains

    def proposal(self, qfactor: MeanFieldQ, rows: Rows) -> Any:
        """The proposal at some rows: the one that gave their residuals, if that still stands."""
        if (tracked := self._tracked.get(qfactor)) and tracked.last:
            index, proposal = tracked.last
            found = np.minimum(index.searchsorted(rows.index), len(index) - 1)
            if (index[found] == rows.index).all():
                return proposal.map(lambda array: take(array, 0, found) if len(array) > 1 else array)
        return qfactor.propose_rows(rows)

    def updated(self, qfactor: QFactor, elements: np.ndarray | None) -> None:
        """Notes that some elements, or all, took their proposals."""
        if tracked := self._tracked.get(qfactor):
            where = slice(None) if elements is None else elements
            tracked.gains[where], tracked.stale[where] = 0.0, False
        for other, tracked in self._tracked.items():
            if qfactor.source in other.heard:
                tracked.stale[self._reached(qfactor, other, elements)] = True
                tracked.last = None

    def forget(self) -> None:
        self._tracked.clear()

    def _reached(self, qfactor: QFactor, other: QFactor, elements: np.ndarray | None) -> np.ndarray | slice:
        if elements is None or (relation := self._influence(qfactor, other)) is None:
            return slice(None)
        return relation.indices[runs(relation.indptr, elements)[0]]
