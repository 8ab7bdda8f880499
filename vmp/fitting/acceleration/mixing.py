"""Anderson mixing (Anderson, 1965) for a run with stored messages, which has no objective to judge a jump by.

It mixes the last few proposals so that their residuals, in sds, nearly cancel, and is judged by the next residual.
The messages' next update goes to the mix, so a jump costs no update of its own. Small q-factors that take no stored
message, such as precisions, are mixed along with them.
"""

import math
from collections import deque
from typing import Any

import numpy as np

from ...engine.core import Core, State
from ...engine.rules.damping import dot
from ...errors import NumericalError
from .extrapolation import is_signed, log_size, shortest_mix

_MEMORY = 12  # steps
_ROOM = 2**24  # entries of history
_SMALL = 2000  # coordinates of a q-factor that is mixed
_CALM, _SHARE = 0.5, 0.3  # sds that a sweep moves a belief; and a residual over the messages themselves
_WORSE = 3.0  # times the least residual so far, at which the history is dropped


class Mixer:
    """Serves one compilation of the graph."""

    def __init__(self, engine: Core) -> None:
        self.engine, self._qfactors = engine, engine.qfactors
        self._stored = list(dict.fromkeys(engine.stored(block) for block in engine.blocks if block.factor))
        others = [x for x in engine.qfactors if not any(x in stored.receivers for stored in self._stored)]
        gated = any(x.discrete for x in others)  # where a mix would settle on saddles
        self._carried = [x for x in others if x.elementwise and x.weight <= _SMALL and x.heard and not gated]
        self._best: State | None = None  # where the residual was least
        self._used: dict[Any, Any] | None = None  # the beliefs as the last sweep began
        self._targets = self._residuals = np.zeros((0, 0))
        self._lengths: deque[float] = deque([1.0], maxlen=12)
        self._count, self._least, self._failures, self._wait = 0, math.inf, 0, 0

    @property
    def is_current(self) -> bool:
        return self._qfactors is self.engine.qfactors

    @property
    def slowness(self) -> float:
        """How much longer than the last move a move along the slowest direction seen lately would be."""
        return max(self._lengths) / self._lengths[-1]

    def forget(self) -> None:
        self._count, self._least, self._used = 0, math.inf, None
        for stored in self._stored:
            stored.aim = None

    def _naturals(self) -> list[tuple[Any, Any, np.ndarray]]:
        return [
            (qfactor, key, np.broadcast_to(value, qfactor.inboxes[key].shape))
            for qfactor in self._carried
            for key, value in qfactor.natural(qfactor.belief).items()
        ]

    def _observe(self, used: dict[Any, Any]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Where a plain sweep would go, and how far that is in sds. Parameters that keep a sign go by their logs."""
        targets, residuals = [], []
        for stored in self._stored:
            proposal = stored.shortcut(stored.proposal())
            targets += stored.moved(proposal, None, stored.damping.step)
            residuals += stored.standardized([new - old for new, old in zip(proposal, stored.values())])
        targets += [log_size(value) if is_signed(key) else value for _, key, value in self._naturals()]
        for qfactor in self._carried:
            old, new = (qfactor.marginal(x, qfactor.variables[0]) for x in (used[qfactor], qfactor.belief))
            shape = qfactor.shape + qfactor.variables[0].shape
            residuals.append(np.broadcast_to(2 * (new.mean - old.mean) / (new.var**0.5 + old.var**0.5), shape))
        return targets, residuals

    @np.errstate(all="ignore")
    def jump(self, _: float = 0.0) -> None:
        """Call between two sweeps that each update every block."""
        self._wait -= 1
        if self._wait < 0 and self._used is not None:
            if self._count % _MEMORY or self._is_near(self._used):
                self._mix(*self._observe(self._used))
            else:
                self._fail()
        self._used = {qfactor: qfactor.snapshot() for qfactor in self._qfactors} if self.is_current else None

    def _is_near(self, used: dict[Any, Any]) -> bool:
        """Whether the map is about linear here: the beliefs are calm, and the messages change by a small share."""
        steps = [x for stored in self._stored for x in stored.steps()]
        whole = [x for stored in self._stored for x in stored.standardized(stored.values())]
        moves = (x.change(used[x], x.belief) for stored in self._stored for x in stored.receivers)
        return dot(steps, steps) < _SHARE**2 * dot(whole, whole) and (self._count > 0 or max(moves) < _CALM)

    def _mix(self, targets: list[np.ndarray], residuals: list[np.ndarray]) -> None:
        now, target, residual = map(_flat, ([x for own in self._stored for x in own.values()], targets, residuals))
        size = math.sqrt(residual @ residual)
        if size < self._least:
            self._least, self._best = size, self.engine.state()
        if not 0 < size <= _WORSE * self._least:
            self._fail()
            return
        if (weights := self._weights(target, residual)) is None:
            return
        mix = weights @ self._targets[: len(weights)]
        parts = (x.reshape(like.shape) for x, like in zip(np.split(mix, np.cumsum([x.size for x in targets])), targets))
        aims = {stored: [next(parts) for _ in stored.tables] for stored in self._stored}
        naturals: dict[Any, dict[Any, np.ndarray]] = {qfactor: {} for qfactor in self._carried}
        for (qfactor, key, value), new, old in zip(self._naturals(), parts, targets[-len(self._naturals()) :]):
            naturals[qfactor][key] = value * np.exp(np.clip(new - old, -1, 1)) if is_signed(key) else new
        try:
            for qfactor, messages in naturals.items():
                self.engine.assign(qfactor, qfactor.propose(messages))
        except NumericalError:
            self._fail()
            return
        for stored, aim in aims.items():
            stored.aim = aim
        jump, plain = (np.linalg.norm(x[: len(now)] - now) for x in (mix, target))
        self._lengths.append(max(float(jump / plain), 1.0) if plain else 1.0)

    def _fail(self) -> None:
        """Plain, damped sweeps take over, for longer each time that a mix has done harm."""
        if self._count > 1 and self._best is not None:
            self.engine.restore(self._best)
            self._failures += 1
            self._wait = 2 ** min(self._failures, 8)
        self.forget()
        self._lengths.append(1.0)

    def _weights(self, target: np.ndarray, residual: np.ndarray) -> np.ndarray | None:
        """Adds a step to the history, and gives the weights, which add up to 1, of the shortest mix of residuals."""
        if not self._targets.size:
            memory = max(min(_MEMORY, _ROOM // (2 * len(target))), 2)
            self._targets, self._residuals = np.empty((memory, len(target))), np.empty((memory, len(residual)))
            self._gram = np.zeros((memory, memory))
        last, self._count = self._count % len(self._gram), self._count + 1
        count = min(self._count, len(self._gram))
        self._targets[last], self._residuals[last] = target, residual
        self._gram[last, :count] = self._gram[:count, last] = self._residuals[:count] @ residual
        return shortest_mix(self._gram[:count, :count]) if count > 1 else None


def _flat(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.ravel() for array in arrays])
