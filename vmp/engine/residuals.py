"""Each element's residual, recomputed only next to a change."""

from collections.abc import Container
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ..graph.nodes import Variable
from ..kernels.contraction.lookups import runs
from ..kernels.contraction.tensors import Rows, take
from .blocks import Block
from .centring import Centring
from .coupling import influence
from .fields import Field
from .naming import Span
from .program import Program
from .qfactors.base import QFactor
from .qfactors.mean_field import MeanFieldQ

if TYPE_CHECKING:
    from .core import Core


@dataclass
class _Tracked:
    gains: np.ndarray
    stale: np.ndarray
    last: tuple[np.ndarray, Any] | None = None  # the rows last refreshed, and their proposal
    clean: bool = False  # whether none is known to be stale


_UNTRACKED = _Tracked(np.zeros(0), np.zeros(0, dtype=bool))


class Residuals:
    """Tracks a q-factor from the first time that its elements' residuals are asked for."""

    def __init__(self, program: Program, centring: Centring | None, stepped: Container[QFactor]) -> None:
        """With no `centring`, the messages are not all the program's own."""
        self._program, self._centring, self._stepped = program, centring, stepped
        self._fields: dict[QFactor, Field | None] = {}
        self._tracked: dict[QFactor, _Tracked] = {}
        self._influence = cache(partial(influence, program))

    def gains(self, qfactor: QFactor, block: Block | None) -> np.ndarray:
        """What updating each element would gain, flat. It is up to date in `block`, or everywhere."""
        if qfactor not in self._tracked:
            self._tracked[qfactor] = _Tracked(np.zeros(qfactor.size), np.ones(qfactor.size, dtype=bool))
        tracked = self._tracked[qfactor]
        due = tracked.stale.nonzero()[0]
        tracked.clean = not len(due)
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

    def current(self, variable: Variable) -> np.ndarray | None:
        """The `gains` of a variable's q-factor, if they are known to be up to date everywhere."""
        tracked = self._tracked.get(self._program.qfactor_of[variable])
        return tracked.gains if tracked is not None and tracked.clean else None

    def update(self, qfactor: QFactor, position: int) -> bool:
        """Updates one element and the residuals next to it, if the q-factor can be had as a `Field`."""
        if qfactor not in self._fields:
            self._fields[qfactor] = self._field(qfactor)
        field, tracked = self._fields[qfactor], self._tracked.get(qfactor, _UNTRACKED)
        if field is None or not (outcome := field.update(position, tracked.gains, tracked.stale)):
            return False
        tracked.last, tracked.clean = None, tracked.clean and outcome == Field.DONE
        if len(self._tracked) > (tracked is not _UNTRACKED):
            self._disturb(qfactor, np.array([position]), but=qfactor)
        return True

    def _field(self, qfactor: Any) -> Field | None:
        if self._centring is None or qfactor in self._stepped or not Field.serves(qfactor):
            return None
        return Field(self._program, qfactor, self._centring.limit(qfactor))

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
        self._disturb(qfactor, elements)

    def _disturb(self, qfactor: QFactor, elements: np.ndarray | None, but: QFactor | None = None) -> None:
        for other, tracked in self._tracked.items():
            if qfactor.source in other.heard and other is not but:
                tracked.stale[self._reached(qfactor, other, elements)] = True
                tracked.last, tracked.clean = None, False

    def forget(self) -> None:
        self._tracked.clear()

    def _reached(self, qfactor: QFactor, other: QFactor, elements: np.ndarray | None) -> np.ndarray | slice:
        by_rows = qfactor.by_rows and other.by_rows
        if elements is None or not by_rows or (relation := self._influence(qfactor, other)) is None:
            return slice(None)
        return relation.indices[runs(relation.indptr, elements)[0]]


def residual(engine: "Core", block: Block | str, per_element: bool = False, *, elements: Any = None) -> Any:
    """The ELBO that an update would gain now: exact for conjugate factors, and an estimate for others.

    For stored messages it is about the KL divergence by which they would move the beliefs.

    Parameters
    ----------
    block : Block or str
        A name stands for all its blocks, and for the stored messages that go to it.
    per_element : bool
        Whether to give each element's residual, and not their sum.
    elements : int, array of int, slice or mask, optional
        Gives the residuals of just these flat positions, at a cost that follows their number.

    Returns
    -------
    float or ndarray
        In nats. With `per_element`, (*plates,); with `elements`, (n,) in their order. It is 0 outside the block.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> _ = g.add("y", vmp.Normal(g.add("x", vmp.Normal(0, sd=1)), sd=1), observed=2.0)
    >>> engine = vmp.Engine(g, changing="y")
    >>> _ = engine.set_values({"y": 4.0})
    >>> round(engine.residual("x"), 6)
    1.0
    """
    span = engine.names.span(block)
    if not span.blocks:
        return np.zeros(0) if per_element or elements is not None else 0.0
    if elements is None and not per_element:
        return _total(engine, span)
    gains = engine.tracker.current(span.blocks[0].anchor) if span.is_belief else None
    gains = _gains_of_span(engine, span) if gains is None else gains
    if elements is None and span.colours is None:
        return gains[span.run].reshape(span.shape).copy()
    if span.has_few(elements):
        return gains[elements]
    if elements is not None and (position := span.single(elements)) is not None:
        return gains[position : position + 1].copy()
    positions = span.positions(slice(None) if elements is None else elements, block)
    found = gains[positions]
    if span.colours is not None:
        found[span.colours[positions] != span.blocks[0].colour] = 0.0
    return found.reshape(span.shape) if elements is None else found


@np.errstate(all="ignore")
def _total(engine: "Core", span: Span) -> float:
    first = span.blocks[0]
    if first.colours is None and span.offset is None and span.is_belief:
        qfactor = engine.qfactor(first)
        if engine.remote and not qfactor.at_hand:
            return max(engine.remote.gain(qfactor), 0.0)
        if not engine.is_stepped(qfactor):
            return max(engine.trusted(first.anchor)[0].gain(), 0.0)
    return float(_gains_of_span(engine, span)[span.run if span.colours is None else first.elements].sum())


@np.errstate(all="ignore")
def _gains_of_span(engine: "Core", span: Span) -> np.ndarray:
    """Flat, and up to date in its blocks. It may be the tracker's own array."""
    first, *others = span.blocks
    gains = _gains(engine, first, everywhere=bool(others))
    for feeder in span.feeders:
        own = _gains(engine, feeder) * (1 if feeder.colours is None else feeder.colours == feeder.colour)
        gains = gains + engine.neighborhood.shared_out(feeder, own, engine.qfactor(first))
    return gains


def _gains(engine: "Core", block: Block, everywhere: bool = False) -> np.ndarray:
    """Flat, and up to date in a block, or in all those of its plates."""
    if block.factor:
        return engine.stored(block).gains()
    qfactor = engine.qfactor(block)
    if engine.remote and not qfactor.at_hand:
        return engine.remote.gains(qfactor)
    if engine.is_stepped(qfactor):
        return engine.stepper.gains(qfactor).ravel()
    return engine.tracker.gains(qfactor, None if everywhere else block)


@np.errstate(all="ignore")
def pending(engine: "Core", block: Any, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """The elements that have more than `threshold` nats to gain.

    Parameters
    ----------
    block : Block or str
    threshold : float
        In a schedule, `engine.negligible` is the least that matters to the run.

    Returns
    -------
    elements : ndarray of int, (n,)
        Flat positions, in rising order.
    residuals : ndarray, (n,)
    """
    if not isinstance(block, Block):
        gains = residual(engine, block, per_element=True).ravel()
        return (elements := (gains > threshold).nonzero()[0]), gains[elements]
    if engine.remote and not engine.qfactor(block).at_hand:
        return engine.remote.pending(block, threshold)
    gains = _gains(engine, block)
    elements = block.among((gains > threshold).nonzero()[0])
    return elements, gains[elements]
