"""Guessing where the sweeps are taking some q-factors' natural parameters: by Anderson's method, or by momentum.

Call `observe` after each sweep, and `report` after trying what `propose` gave. `length` is that jump's, in plain steps.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from ...engine.qfactors.base import Key, Messages, QFactor
from ...families import Beta, Dirichlet, Gamma
from ...kernels import device

Naturals = dict[QFactor, Messages]

_MEMORY = 8  # steps
_LARGE = 50_000  # parameters; from here on, the history costs as much as the sweep
_ROOM = 2**23  # entries of history
_MANY_COUNTS = 30_000
_FIRST_REACH = 4.0
_GROWTH = 3.0
_QUICK = 0.05  # a step over the one before; plain steps that shrink faster need no help


def is_signed(key: Key) -> bool:
    """Whether a parameter cannot cross zero. A Gaussian's precision is left to move as its linear parameter does."""
    return isinstance(key[0].family, Beta | Dirichlet | Gamma)


def log_size(parameters: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(np.abs(parameters), 1e-300))  # an unused statistic's are zero


def _naturals(qfactors: list[QFactor]) -> Naturals:
    return {qfactor: qfactor.natural(qfactor.belief) for qfactor in qfactors}


class _Slot(NamedTuple):
    """Where one statistic lies in a flat vector."""

    qfactor: QFactor
    key: Key
    shape: tuple[int, ...]
    where: slice


def extrapolation(qfactors: list[QFactor]) -> "Anderson | Momentum":
    """Anderson's method removes a few slow directions. A large table of counts has thousands, one for each row."""
    slots, size = [], 0
    for qfactor, naturals in _naturals(qfactors).items():
        for key, natural in naturals.items():
            shape = qfactor.inboxes[key].shape if key in qfactor.inboxes else natural.shape
            slots.append(_Slot(qfactor, key, shape, slice(size, size := size + math.prod(shape))))
    counts = sum(math.prod(slot.shape) for slot in slots if is_signed(slot.key))
    return Anderson(slots) if 0 < size <= _ROOM // 2 and counts < max(_MANY_COUNTS, size / 2) else Momentum(qfactors)


def shortest_mix(gram: np.ndarray) -> np.ndarray:
    """The weights, which add up to 1, of the shortest mix of some steps. `gram` holds their inner products."""
    scale = 1 / np.sqrt(np.maximum(gram.diagonal(), 1e-300))
    values, vectors, _ = lapack.dsyev(gram * scale * scale[:, None])
    weights = scale * (vectors @ (scale @ vectors / (np.abs(values) + 1e-10)))
    return weights / weights.sum()


class Momentum:
    """Nesterov's: a growing share of the last move is made again, and that share starts afresh after a failure."""

    def __init__(self, qfactors: list[QFactor]) -> None:
        self._qfactors, self._streak, self.length = qfactors, 0, 0.0
        self._before: Naturals = {}
        self._now: Naturals = {}

    def observe(self) -> None:
        self._before, self._now = self._now, _naturals(self._qfactors)

    def propose(self) -> Naturals | None:
        self._streak += 1
        self.length = min(self._streak / 1.5, 100.0)
        before, self._before = self._before, {}
        return {
            qfactor: {key: self._ahead(key, now, before[qfactor][key]) for key, now in self._now[qfactor].items()}
            for qfactor in before
            if self._now[qfactor]
        } or None

    def _ahead(self, key: Key, now: np.ndarray, before: np.ndarray) -> np.ndarray:
        ahead = now + self.length / (1 + self.length) * (now - before)
        if not (is_signed(key) and now.size):
            return ahead
        # The entry nearest to zero has most likely fallen to its prior, under which none belongs.
        if (least := float(now.min())) > 0:
            return np.maximum(ahead, np.maximum(0.7 * now, least))
        return np.minimum(ahead, np.minimum(0.7 * now, float(now.max())))

    def report(self, accepted: bool) -> None:
        self._streak *= accepted

    def forget(self) -> None:
        self._now = {}


class Anderson:
    """Mixes the last few steps so that the next is shortest. Signed parameters move in log space.

    Steps are measured in the Fisher metric, as the change in natural parameters times the change in moments, so the
    result depends on no variable's units. A point is (2, parameters): the natural parameters, then the moments.
    """

    def __init__(self, slots: list[_Slot]) -> None:
        self._slots, self._qfactors = slots, list(dict.fromkeys(slot.qfactor for slot in slots))
        signed = np.concatenate([np.full(math.prod(slot.shape), is_signed(slot.key)) for slot in slots])
        memory = min(_MEMORY if len(signed) < _LARGE else _MEMORY // 2, _ROOM // len(signed))
        self._signed = slice(None) if signed.all() else device.placed(np.flatnonzero(signed))
        self._ends, self._steps = (device.empty((2, memory, len(signed))) for _ in range(2))
        self._logs = device.empty((memory, int(signed.sum())))
        self._gram = np.zeros((memory, memory))
        self._count, self._last = 0, -1
        self._reach, self.length = _FIRST_REACH, 0.0  # the longest jump to try, and the last one tried
        self._plain = 0  # steps since the last jump that was kept
        self._start: np.ndarray | None = None  # of the coming sweep
        self._own: dict[Key, tuple[int, ...]] = {}  # the beliefs' shapes, where they share parameters along a plate

    def _point(self) -> np.ndarray:
        point, naturals = device.empty((2, self._slots[-1].where.stop)), _naturals(self._qfactors)
        for qfactor, key, shape, where in self._slots:
            both, natural = point[:, where].reshape(2, *shape), naturals[qfactor][key]
            both[0], both[1], self._own[key] = natural, qfactor.moment(key, ()), natural.shape
        return point

    def observe(self) -> None:
        start, end = self._start, self._point()
        self._start = end
        if start is None:
            return
        memory = len(self._gram)
        self._last = last = (self._last + 1) % memory
        self._count = count = min(self._count + 1, memory)
        self._ends[:, last], self._logs[last] = end, self._log_sizes(end)
        np.subtract(end, start, out=self._steps[:, last])
        naturals, moments = self._steps[:, :count]
        products = 0.5 * (naturals @ moments[last] + moments @ naturals[last])
        self._gram[last, :count] = self._gram[:count, last] = products
        self._plain += 1

    def _log_sizes(self, point: np.ndarray) -> np.ndarray:
        return log_size(point[0][self._signed])

    def propose(self) -> Naturals | None:
        """None if there is nothing to go on, or no need."""
        count, last = self._count, self._last
        squared = self._gram[last, last]
        if count < 2 or not (squared > 0 and np.isfinite(self._gram).all()):
            return None
        if self._plain > 1 and squared < _QUICK**2 * self._gram[last - 1, last - 1]:
            return None
        mix = shortest_mix(self._gram[:count, :count])
        mix[last] -= 1
        jump, dual = mix @ self._ends[:, :count]
        if not jump @ self._steps[1, last] > 0:
            # The fixed point lies behind: a saddle, which the run is leaving. Make the last whole move again. Its
            # plain step alone would be a worse guide, being mostly a recoil from the jump before it.
            mix = np.zeros(count)
            mix[last], mix[last - 1] = 1.0, -1.0
            jump, dual = self._ends[:, last] - self._ends[:, (last - 1) % count]
        length = math.sqrt(abs(jump @ dual) / squared)
        self.length = min(length, self._reach)
        share, end = self.length / length if length else 0.0, self._ends[0, last]
        proposal, logs = end + share * jump, share * (mix @ self._logs[:count])
        proposal[self._signed] = end[self._signed] * np.exp(np.minimum(np.maximum(logs, -5.0), 5.0))
        return self._unflattened(proposal)

    def _unflattened(self, flat: np.ndarray) -> Naturals:
        naturals: Naturals = {qfactor: {} for qfactor in self._qfactors}
        for qfactor, key, shape, where in self._slots:  # what a belief shares along a plate stays shared
            whole, own = flat[where].reshape(shape), self._own[key]
            naturals[qfactor][key] = whole if own == shape else whole[tuple(map(slice, own))]
        return naturals

    def report(self, accepted: bool) -> None:
        if not accepted:
            self._reach = max(self.length / 2, 0.5)
            return
        self._start, self._plain = self._point(), 0
        self._reach *= _GROWTH if self.length >= self._reach else 1.0

    def forget(self) -> None:
        self._start = None
