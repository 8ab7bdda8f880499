"""Finishing the few rows of a link that still move when the rest have settled, at a cost that follows their number.

A rare level whose outcomes are all alike has a posterior far out along a ridge, and takes a hundred evaluations to get
there. Meanwhile the other rows' messages hardly change, so they are held, and the true ELBO judges the result.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..graph.expansion.axes import Axis
from ..graph.expansion.polynomial import Function, Term
from ..kernels.contraction.tensors import Tensor
from . import terms
from .merging import is_of_known_rows, on_rows
from .program import Program
from .qfactors.base import Key, Messages, QFactor
from .qfactors.inbox import Inbox
from .stepping import ROUNDING, Energy, Stepper

_FEWEST_ROWS, _ROW_WORK = 4096, 100  # of a link; and the nanoseconds that each takes
_FEW = 1 / 8  # of the rows
_MOVING, _STILL = 0.2, 0.02  # the largest move of a predictor; and the share of that under which a row is held
_SMALL_STEP, _RIDGE, _DONE = 2.0, 0.05, 1e-4  # nats
_MOST_STEPS, _MOST_TRIES = 50, 4


class _Held(Inbox):
    """The message of some rows, plus that of all else as it is now."""

    def __init__(self, whole: Inbox, rows: Inbox | None) -> None:
        super().__init__(None, whole.shape, whole.plates)
        self._rows = rows or Inbox(None, whole.shape, whole.plates)
        self.others = whole.read() - self._rows.read()

    def read(self, rows: Any = None) -> np.ndarray:
        return self.others + self._rows.read()


class Stragglers:
    """Takes a q-factor's steps, and if it is Gaussian, watches the longest link that reads it."""

    def __init__(self, program: Program, stepper: Stepper, qfactor: QFactor) -> None:
        self._program, self._stepper, self._qfactor = program, stepper, qfactor
        self._link = max(self._links(), key=lambda link: link[1].size, default=None)
        self._tries = 0
        self._before: np.ndarray = np.zeros(0)  # the predictor after the last step
        self._found: Term | None = None  # the link at the stragglers

    def _links(self) -> Iterator[tuple[Term, Axis, Tensor]]:
        """Each with its rows, and the mean of a predictor."""
        program, qfactor = self._program, self._qfactor
        if not qfactor.gaussians or qfactor.counts is not None or qfactor.size > 1:
            return
        fewest = max(_FEWEST_ROWS, qfactor.weight**3 / 30 / _ROW_WORK)
        for owner in dict.fromkeys(owner for owner, _, _ in program.incoming[qfactor]):
            for term, atom in ((x, y) for x in program.terms[owner] for y in x.atoms if isinstance(y, Function)):
                if len(atom.batch) == 1 and atom.batch[0].size >= fewest and is_of_known_rows(term, atom.batch[0]):
                    inputs = (program.tensor(atom.inputs[i], atom.batch + atom.core) for i in atom.rule.curved)
                    for tensor, axes in [x for x in inputs if qfactor.source in x.tensor.sources][:1]:
                        if axes[:1] == atom.batch:
                            yield term, atom.batch[0], tensor

    def step(self, energy: Energy) -> Messages:
        """A safeguarded step, after which any stragglers are finished. Returns the messages that it went toward."""
        qfactor, old, is_open = self._qfactor, self._qfactor.belief, self._tries < _MOST_TRIES
        messages = self._stepper.step(qfactor, None, energy, self._try if self._found and is_open else None)
        if self._link is None or not is_open:
            return messages
        term, rows, predictor = self._link
        before, self._before = self._before, np.asarray(predictor.get()).reshape(rows.size, -1)
        if len(before) and qfactor.divergence(old, qfactor.belief) < _SMALL_STEP:
            moves = np.abs(self._before - before).max(1)
            moving = np.flatnonzero(moves > _STILL * moves.max())
            if moves.max() > _MOVING and len(moving) <= _FEW * rows.size:
                self._found = on_rows(term, rows, moving)
                self._try()
        return messages

    def _try(self) -> float:
        """Returns the gain."""
        assert self._found is not None
        start, reached = self._qfactor.belief, self._share()
        self._tries, self._before = self._tries + 1, np.zeros(0)
        try:
            self._finish(self._found)
        finally:
            if not (gain := self._share() - reached) >= 0:
                self._qfactor.commit(start)
        return gain if gain >= 0 else 0.0

    def _share(self) -> float:
        return self._stepper.energy(self._qfactor)[0] + self._qfactor.entropy()

    def _finish(self, term: Term) -> None:
        program, qfactor = self._program, self._qfactor
        own = program.inboxes(qfactor, (x for x in terms.messages([term]) if x[0].variable in qfactor.variables))
        held = {key: _Held(inbox, own.get(key)) for key, inbox in qfactor.inboxes.items()}
        exact = program.tensor([term]).tensor

        def energy(_: QFactor) -> tuple[float, float]:
            parts = [float((x.others * qfactor.moment(key, ())).sum()) for key, x in held.items()]
            parts.append(float(exact.get()))
            size = sum(map(abs, parts))
            return (sum(parts), ROUNDING * size) if size < 1e200 else (-math.inf, 0.0)

        with _hearing(qfactor, held):
            for _ in range(_MOST_STEPS):
                if (gain := self._stepper.newton_step(qfactor, None, energy)) < _RIDGE:
                    before = energy(qfactor)[0] + qfactor.entropy()
                    self._stepper.step(qfactor, None, energy, on_ridge=float)  # which leaves the ridge to the next turn
                    if gain + (energy(qfactor)[0] + qfactor.entropy() - before) < _DONE:
                        break


@contextmanager
def _hearing(qfactor: QFactor, inboxes: dict[Key, Any]) -> Iterator[None]:
    own, qfactor.inboxes = qfactor.inboxes, inboxes
    qfactor.source.changed()
    try:
        yield
    finally:
        qfactor.inboxes = own
        qfactor.source.changed()
