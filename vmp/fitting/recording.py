"""A bounded record of a run, for plots and reports.

Nothing is computed while the run lasts. The beliefs before and after some sweeps are kept by
reference, and compared when a plot asks.
"""

from dataclasses import is_dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ..engine.core import Core, State
from ..engine.qfactors.base import QFactor
from ..families import Belief
from ..kernels.tensors import take

MOST_STEPS = 4096  # updates
MOST_SWEEPS = 40  # whose beliefs are kept
MOST_BYTES = 2**24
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


class Recorder:
    """Call `begin_sweep`, then `note` after each update that the schedule asked for, then `end_sweep`."""

    def __init__(self, finished: Record | None = None) -> None:
        self.sweeps = 0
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

    def note(self, *blocks: Any) -> None:
        """Blocks that were updated together share the elements, in proportion to their sizes."""
        self._complete = self._complete and len(self._steps) + 3 * len(blocks) <= 3 * MOST_STEPS
        if self._complete:
            made, self._updates = self._engine.updates - self._updates, self._engine.updates
            sizes = [self._size(block) for block in blocks] if len(blocks) > 1 else [1]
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
                    _divergence(qfactor, keep, before, after, k)
                    for k, (qfactor, keep) in enumerate(zip(qfactors, self._keeps))
                ]
                for _, before, after in self._kept
            ]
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
        )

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


def _part(belief: Any, keep: Keep) -> Any:
    return belief if keep == "whole" else belief.map(_sample) if keep == "sample" else None


def _divergence(qfactor: QFactor, keep: Keep, before: State, after: State, position: int) -> float:
    old, new = before.beliefs[position], after.beliefs[position]
    if new is None:
        return np.nan
    own = qfactor.origins if old is None else before.origins
    if not qfactor.can_compare(old, new, own is after.origins or not (own or after.origins)):
        return np.nan
    for variable in qfactor.gaussians:
        if before.origins.get(variable) is not after.origins.get(variable):
            offset = np.asarray(before.origins.get(variable, 0.0) - after.origins.get(variable, 0.0))
            if keep == "whole":
                old = qfactor.shifted(old, variable, offset)
            else:  # the q-factor knows which entries an offset moves, but only in a belief with all the rows
                moved = qfactor.shifted(qfactor.belief, variable, offset).location - qfactor.belief.location
                old = old.shifted(_sample(moved))
    if keep == "whole":
        return 0.0 if old is new else qfactor.divergence(old, new)
    counts = 1.0 if qfactor.counts is None else _sample(np.asarray(qfactor.counts))
    return qfactor.size * float(np.mean(old.kl(new) * counts))
