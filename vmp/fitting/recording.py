"""A bounded record of a run, for plots and reports.

Nothing is computed while the run lasts. The beliefs before and after some sweeps and updates are kept by
reference, and compared when a plot asks.
"""

from dataclasses import is_dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ..engine.blocks import Block
from ..engine.centring import Origins
from ..engine.core import Core, State
from ..engine.qfactors.base import QFactor
from ..families import Belief
from ..kernels.contraction.tensors import take

MOST_STEPS = 4096  # updates
MOST_SWEEPS = 40  # whose beliefs are kept
MOST_BYTES = 2**24
MOST_WATCHED = 1024  # updates whose elements and gains are kept
MOST_POSITIONS = 2**18  # of those elements
_WATCHED_BYTES, _SMALL = 2**22, 2**17  # of the beliefs around those updates; and of one that is kept whole
EXACT, ESTIMATED, MOVED = range(3)  # a step's figure is its gain; that, from a sample; or only a divergence
_EVERY_SWEEP, _SPACING = 10, 1.5  # later sweeps are kept ever further apart: holding memory is what costs time
_LONG = 1024  # rows; a longer plate is sampled
_SPREAD = np.sort(np.arange(256) * 0.6180339887 % 1)  # where; a fixed stride could fall on one colour of a grid

Keep = Literal["whole", "sample", "nothing"]


class Record(NamedTuple):
    """What a run did, as plain names and arrays.

    Step i updated `elements[i]` elements of `blocks[block[i]]`, in sweep `sweep[i]`; sweeps count from 1.
    `residuals[j, k]` is KL(before || after) of `qfactors[k]` over sweep `sampled[j]`: the ELBO that its update
    gained, if it had one conjugate update and no acceleration. It is NaN where a belief was too large to keep
    or to compare, and where `estimated[k]` it is scaled up from a sample of the rows.

    `gains[i]` is the same over step i alone, and `kinds[i]` says whether that is a gain. A step that updated part of a
    plate took the flat `positions[slice(*spans[i])]`. A block of stored messages names their factor in `senders`.
    These are empty where no step has any, and in an older file.
    """

    blocks: tuple[str, ...]
    variables: tuple[tuple[str, ...], ...]
    block: np.ndarray
    sweep: np.ndarray
    elements: np.ndarray
    complete: bool  # whether the steps reach the end of the run
    qfactors: tuple[str, ...]
    sampled: np.ndarray
    residuals: np.ndarray
    estimated: np.ndarray
    schedule: str = ""
    senders: tuple[str, ...] = ()
    gains: np.ndarray = np.zeros(0)
    kinds: np.ndarray = np.zeros(0, np.int8)
    spans: np.ndarray = np.zeros((0, 2), np.int64)
    positions: np.ndarray = np.zeros(0, np.int32)


class _Change(NamedTuple):
    """A q-factor's belief around an update: all of it, or the `rows` that stand for the `updated` ones."""

    anchor: Any
    rows: np.ndarray | None
    updated: int
    states: list[tuple[Origins, Any]]


class Recorder:
    """Call `begin_sweep`; `watch` before and `note` after each update that the schedule asks for; then `end_sweep`."""

    def __init__(self, finished: Record | None = None, schedule: Any = None) -> None:
        self.sweeps = 0
        self._schedule = "" if schedule is None else str(getattr(schedule, "__name__", type(schedule).__name__))
        self._watched: dict[int, tuple[Any, list[_Change], bool]] = {}  # by step: elements, changes, and if it is plain
        self._pending: list[_Change] = []
        self._whole: dict[Block, Any] = {}  # the anchors of blocks whose beliefs have proved small enough to keep whole
        self._room, self._places = _WATCHED_BYTES, MOST_POSITIONS
        self._sizes: dict[Any, int] = {}  # of beliefs, by anchor
        self._held: dict[Any, Any] = {}  # the last that was kept of each
        self._engine: Any = None
        self._record = finished
        self._steps: list[Any] = []  # for each, in turn: a block, the sweep, and the elements updated
        self._updates = 0
        self._complete = True
        self._kept: list[tuple[int, State, State]] = []
        self._before: State | None = None
        self._next, self._capacity = 0, MOST_SWEEPS  # the next sweep to keep, and how many may be
        self._keeps: list[Keep] = []  # of each q-factor's belief

    def begin_sweep(self, engine: Core) -> None:
        self._engine, self._updates = engine, engine.updates
        if not self.sweeps:
            self._before = engine.state()

    def watch(self, block: Any, elements: Any) -> None:
        if len(self._steps) >= 3 * MOST_WATCHED:
            return
        engine, is_block = self._engine, elements is None and type(block) is Block
        if is_block and self._room > 0 and (anchor := self._whole.get(block)) is not None:
            qfactor = engine.qfactor_of[anchor]
            self._pending = [_Change(anchor, None, qfactor.size, [(engine.origins, qfactor.snapshot())])]
            self._room -= self._sizes[anchor] * (qfactor.belief is not self._held[anchor])
            self._watched[len(self._steps) // 3] = None, self._pending, True
            return
        together = getattr(block, "requests", None)
        for step, request in enumerate(together or [(block, elements)], len(self._steps) // 3):
            whole = isinstance(request[0], Block) and request[1] is None
            if not (parts := [request] if whole else engine.parts(*request)):
                continue
            first, chosen = parts[0][0], None
            if len(parts) == 1 and parts[0][1] is None:
                chosen = first.elements
            elif all(own is not None and (x.anchor, x.factor) == (first.anchor, first.factor) for x, own in parts):
                chosen = np.concatenate([own for _, own in parts])
            qfactors = engine.stored(first).receivers if first.factor else [engine.qfactor(first)]
            changes = [self._change(x, None if first.factor else chosen, not first.factor) for x in qfactors]
            kept = [x for x in changes if x is not None] if all(changes) else []
            if chosen is not None and chosen is not first.elements:
                self._places -= len(chosen)
                chosen = chosen if self._places >= 0 else None
            self._watched[step] = chosen, kept, not (together or first.factor)
            self._pending = self._pending + kept
            if is_block and self.sweeps and kept and chosen is None and not first.factor and kept[0].rows is None:
                self._whole[block] = kept[0].anchor

    def _change(self, qfactor: QFactor, chosen: np.ndarray | None, may_sample: bool) -> _Change | None:
        if self._room <= 0 or not qfactor.at_hand:
            return None
        rows, count = None, qfactor.size if chosen is None else len(chosen)
        by_rows = may_sample and qfactor.elementwise and len(qfactor.shape) == 1 and isinstance(qfactor.belief, Belief)
        if by_rows and (large := self._bytes(qfactor) > _SMALL) | (4 * count < qfactor.size):
            rows = np.arange(count) if count <= len(_SPREAD) or not large else (_SPREAD * count).astype(np.intp)
            rows = rows if chosen is None else chosen[rows]
        change = _Change(qfactor.variables[0], rows, count, [])
        return change if self._hold(change) else None

    def _bytes(self, qfactor: QFactor) -> int:
        """A belief has its full size once it has been updated."""
        if self.sweeps == 0 or qfactor.variables[0] not in self._sizes:
            self._sizes[qfactor.variables[0]] = _bytes(qfactor.belief)
        return self._sizes[qfactor.variables[0]]

    def _hold(self, change: _Change) -> bool:
        (anchor, rows, _, states), engine = change, self._engine
        size = self._bytes(qfactor := engine.qfactor_of[anchor])
        if size > _SMALL if rows is None else size * len(rows) > _WATCHED_BYTES // 2 * qfactor.size:
            return False
        belief = qfactor.snapshot() if rows is None else _rows(qfactor.belief, rows)
        if belief is not self._held.get(anchor):
            self._room -= size if rows is None else size * len(rows) // qfactor.size
        self._held[anchor] = belief
        states.append((engine.origins, belief))
        return True

    def note(self, *blocks: Any) -> None:
        """Blocks that were updated together share the elements, in proportion to their sizes."""
        for change in self._pending:
            self._hold(change)
        self._pending = []
        self._complete = self._complete and len(self._steps) + 3 * len(blocks) <= 3 * MOST_STEPS
        made, self._updates = self._engine.updates - self._updates, self._engine.updates
        if self._complete and len(blocks) == 1:
            self._steps += blocks[0], self.sweeps, made
        elif self._complete:
            sizes = [self._size(block) for block in blocks]
            each = made / max(sum(sizes), 1)
            for block, size in zip(blocks, sizes):
                self._steps += block, self.sweeps, round(each * size)

    def _size(self, block: Any) -> int:
        return sum(one.size if own is None else len(own) for one, own in self._engine.parts(block))

    def end_sweep(self, engine: Core) -> None:
        self.sweeps += 1
        before, self._before = self._before, None
        if before is None and self.sweeps + 1 != self._next:
            return
        if before is not None and not self._kept:
            self._plan(engine.qfactors)
            before = State(before.origins, [_part(*pair) for pair in zip(before.beliefs, self._keeps)])
        state = self._parts(engine.qfactors)
        if before is not None:
            self._kept.append((self.sweeps, before, state))
            later = self.sweeps + 1 if self.sweeps < _EVERY_SWEEP else round(_SPACING * self.sweeps)
            self._next = later if len(self._kept) < self._capacity else 0
        if self.sweeps + 1 == self._next:
            self._before = state

    def _plan(self, qfactors: list[QFactor]) -> None:
        """Shares out the memory, once the first sweep has given the beliefs their full sizes."""
        total = 0
        for qfactor in qfactors:
            long = qfactor.elementwise and isinstance(qfactor.belief, Belief) and qfactor.shape[:1] > (_LONG,)
            size = _bytes(qfactor.belief) * len(_SPREAD) // qfactor.shape[0] if long else _bytes(qfactor.belief)
            fits = total + size <= MOST_BYTES // 16
            self._keeps.append("nothing" if not fits else "sample" if long else "whole")
            total += size * fits
        self._capacity = min(MOST_SWEEPS, MOST_BYTES // (2 * total + 1))

    def _parts(self, qfactors: list[QFactor]) -> State:
        # A snapshot makes the q-factor's next update copy its belief, so none is taken of a large one.
        parts = [
            qfactor.snapshot() if x == "whole" else _part(qfactor.belief, x)
            for qfactor, x in zip(qfactors, self._keeps)
        ]
        return State(self._engine.origins, parts)

    def record(self) -> Record:
        """The run so far."""
        if self._record is not None:
            return self._record
        names = [getattr(block, "name", block) for block in self._steps[::3]]
        blocks = dict(zip(names, self._steps[::3]))
        numbers = {name: number for number, name in enumerate(blocks)}
        qfactors = self._engine.qfactors if self._kept else []
        with np.errstate(all="ignore"):
            residuals = [
                [
                    _divergence(qfactor, _spread(qfactor) if keep == "sample" else None, before, after, k)
                    for k, (qfactor, keep) in enumerate(zip(qfactors, self._keeps))
                ]
                for _, before, after in self._kept
            ]
            gains, kinds = self._gains(len(names))
        spans, positions = self._elements(len(names))
        senders = tuple(x.factor.name if isinstance(x, Block) and x.factor else "" for x in blocks.values())
        return Record(
            blocks=tuple(blocks),
            variables=tuple(getattr(block, "variables", (name,)) for name, block in blocks.items()),
            block=np.array([numbers[name] for name in names], dtype=np.int64),
            sweep=np.array(self._steps[1::3], dtype=np.int64) + 1,
            elements=np.array(self._steps[2::3], dtype=np.int64),
            complete=self._complete,
            qfactors=tuple(qfactor.name for qfactor in qfactors),
            sampled=np.array([sweep for sweep, _, _ in self._kept], dtype=np.int64),
            residuals=np.maximum(np.array(residuals, dtype=float).reshape(len(self._kept), len(qfactors)), 0.0),
            estimated=np.array([keep == "sample" for keep in self._keeps], dtype=bool),
            schedule=self._schedule,
            senders=senders if any(senders) else (),
            gains=gains,
            kinds=kinds,
            spans=spans,
            positions=positions,
        )

    def _gains(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        gains, kinds, engine = np.full(steps, np.nan), np.full(steps, MOVED, np.int8), self._engine
        for step, (_, changes, plain) in self._watched.items():
            if step >= steps or not changes or any(len(x.states) < 2 for x in changes):
                continue
            gains[step] = 0.0
            for anchor, rows, count, states in changes:
                before, after = (State(origins, [belief]) for origins, belief in states)
                if (qfactor := engine.qfactor_of.get(anchor)) is None:
                    gains[step] = np.nan
                    break
                gains[step] += _divergence(qfactor, rows, before, after, 0) * (
                    1 if rows is None else count / qfactor.size
                )
                if plain and engine.monotone and not engine.is_stepped(qfactor):
                    kinds[step] = EXACT if rows is None or len(rows) == count else ESTIMATED
        return np.maximum(gains, 0.0), kinds

    def _elements(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """A colour's are listed once."""
        spans, arrays, found, total = np.zeros((steps, 2), np.int64), [np.zeros(0, np.int32)], {}, 0
        for step, (chosen, _, _) in self._watched.items():
            if chosen is not None and id(chosen) not in found and total + len(chosen) <= MOST_POSITIONS:
                found[id(chosen)], total = (total, total + len(chosen)), total + len(chosen)
                arrays.append(chosen.astype(np.int32))
            spans[step : step + 1] = found.get(id(chosen), 0)
        return spans if total else spans[:0], np.concatenate(arrays)

    def __getstate__(self) -> dict[str, Any]:
        return self.record()._asdict()

    def __setstate__(self, saved: dict[str, Any]) -> None:
        Recorder.__init__(self, Record(**saved))


def _bytes(belief: Any) -> int:
    if hasattr(belief, "nbytes"):
        return belief.nbytes
    if isinstance(belief, list | tuple):
        return sum(map(_bytes, belief))
    return sum(map(_bytes, vars(belief).values())) if is_dataclass(belief) else 0


def _sample(array: np.ndarray) -> np.ndarray:
    return take(array, 0, (_SPREAD * len(array)).astype(np.intp))


def _spread(qfactor: QFactor) -> np.ndarray:
    return (_SPREAD * qfactor.shape[0]).astype(np.intp)


def _rows(belief: Any, rows: np.ndarray) -> Any:
    return belief.map(lambda array: take(array, 0, rows if len(array) > 1 else 0 * rows))


def _part(belief: Any, keep: Keep) -> Any:
    return belief if keep == "whole" else belief.map(_sample) if keep == "sample" else None


def _divergence(qfactor: QFactor, rows: np.ndarray | None, before: State, after: State, position: int) -> float:
    """Beliefs that hold only some `rows` are scaled up to all."""
    old, new = before.beliefs[position], after.beliefs[position]
    if new is None:
        return np.nan
    own = qfactor.origins if old is None else before.origins
    if not qfactor.can_compare(old, new, own is after.origins or not (own or after.origins)):
        return np.nan
    for variable in qfactor.gaussians:
        if before.origins.get(variable) is not after.origins.get(variable):
            offset = np.asarray(before.origins.get(variable, 0.0) - after.origins.get(variable, 0.0))
            if rows is None:
                old = qfactor.shifted(old, variable, offset)
            else:  # the q-factor knows which entries an offset moves, but only in a belief with all the rows
                moved = qfactor.shifted(qfactor.belief, variable, offset).location - qfactor.belief.location
                old = old.shifted(take(moved, 0, rows))
    if rows is None:
        return 0.0 if old is new else qfactor.divergence(old, new)
    counts = np.atleast_1d(1.0 if qfactor.counts is None else qfactor.counts)
    counts = take(counts, 0, rows if len(counts) > 1 else 0 * rows)
    return qfactor.size * float(np.mean(old.kl(new) * counts))
