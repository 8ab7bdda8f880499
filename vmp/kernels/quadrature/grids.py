"""Normalising many one-dimensional densities at once, by the trapezoid rule on a grid that fits each.

A smooth density that dies out at both ends is integrated to about ten digits by a few dozen even steps.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

Curve = Callable[[np.ndarray], np.ndarray]

LIMIT = 150.0  # every density is restricted to within this of zero, so that exp(2 u) can still be multiplied
_DROP = 42.0  # nats under the mode at which a grid ends
_VALLEY = 12.0  # nats
_STEP = 0.2  # the longest that resolves exp(-exp(2 u))
_NODES = 56, 640
_ROUNDS = 14
_CHUNK = 1024  # densities at a time


class Densities:
    """Each row of `weights` (n, K) gives the density exp(sum over k of weights[k] * curves[k](u))."""

    def __init__(self, curves: Sequence[Curve], weights: np.ndarray) -> None:
        self.curves, self.weights = curves, weights
        self._terms = [(curves[k], weights[:, k, None]) for k in np.flatnonzero(weights.any(0)).tolist()]

    def parts(self) -> Iterator[tuple[slice, "Densities"]]:
        if len(self.weights) <= _CHUNK:
            yield slice(None), self
            return
        for start in range(0, len(self.weights), _CHUNK):
            yield (rows := slice(start, start + _CHUNK)), Densities(self.curves, self.weights[rows])

    def logs(self, points: np.ndarray) -> np.ndarray:
        """Not normalised, at points (n, m)."""
        parts = [weight * curve(points) for curve, weight in self._terms]
        return sum(parts[1:], parts[0]) if parts else np.zeros(points.shape)

    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each has died out; NaN if it is improper."""
        low, high = self._zoomed(np.full(len(self.weights), -LIMIT), np.full(len(self.weights), 2 * LIMIT))
        if (rising := np.isnan(low)).any():
            part = Densities(self.curves, self.weights[rising])
            low[rising], high[rising] = part._zoomed(*part._between_valleys())
        return low, high

    def _between_valleys(self) -> tuple[np.ndarray, np.ndarray]:
        """The start and the width of its highest peak, which is all that is kept of one that rises again far away.

        A derivative by a weight that is zero has to step to both sides.
        """
        points = np.linspace(-LIMIT, LIMIT, 601)
        logs = self.logs(np.broadcast_to(points, (len(self.weights), len(points))))
        rises, places = np.diff(logs) > 0, np.arange(len(points) - 1)
        peak = 1 + np.where(rises[:, :-1] & ~rises[:, 1:], logs[:, 1:-1], -np.inf).argmax(1, keepdims=True)
        first = np.where(~rises & (places < peak), places + 1, 0).max(1, keepdims=True)
        last = np.where(rises & (places >= peak), places, len(places)).min(1, keepdims=True)
        left, top, right = np.take_along_axis(logs, np.hstack([first, peak, last]), 1).T
        low = np.where(top - np.maximum(left, right) > _VALLEY, points[first[:, 0]], np.nan)
        return low, points[last[:, 0]] - low

    def _zoomed(self, low: np.ndarray, width: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ends, by zooming in on the top. NaN if that lies at the limit."""
        count = 65 if len(self.weights) < 32 else 17
        steps = np.arange(count) / (count - 1)
        for _ in range(_ROUNDS):
            points = low[:, None] + width[:, None] * steps
            logs = self.logs(points)
            alive = logs >= logs.max(1, keepdims=True) - _DROP
            first = np.maximum(alive.argmax(1) - 1, 0)
            kept = (np.minimum(count - alive[:, ::-1].argmax(1), count - 1) - first) / (count - 1)
            low, width = low + width * steps[first], width * kept
            if kept.min(initial=1.0) > 12 / count:
                break
        top = points[np.arange(len(points)), logs.argmax(1)]
        low = np.where((np.abs(top) < LIMIT - 1e-9) & alive.any(1), low, np.nan)
        return low, low + width

    def grid(self, low: np.ndarray, high: np.ndarray, refinement: int = 1) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Even points (n, m), the log of each one's share of the mass, and the log normaliser (n,)."""
        count = math.ceil(np.fmax.reduce(high - low, initial=0.0) / _STEP)
        count = refinement * min(max(count, _NODES[0]), _NODES[1])
        step = (high - low) / count
        points = low[:, None] + step[:, None] * np.arange(0.5, count)
        logs = self.logs(points)
        top = logs.max(1)
        logs -= top[:, None]
        total = np.log(np.exp(logs).sum(1))
        return points, np.maximum(logs - total[:, None], -700.0), top + total + np.log(step)

    @np.errstate(all="ignore")
    def summaries(self) -> np.ndarray:
        """(n, K + 5): each curve's expectation; then the two ends, the log normaliser, the entropy and the sd."""
        found = np.empty((len(self.weights), len(self.curves) + 5))
        for rows, part in self.parts():
            low, high = part.ends()
            points, logs, normalizer = part.grid(low, high)
            shares = np.exp(logs)
            means = np.vecdot(shares, np.array([points, logs, *(curve(points) for curve in self.curves)]))
            entropy = np.log((high - low) / points.shape[1]) - means[1]
            sd = np.sqrt(np.vecdot(shares, (points - means[0][:, None]) ** 2))
            found[rows] = np.array([*means[2:], low, high, normalizer, entropy, sd]).T
        return found

    @np.errstate(all="ignore")
    def quantiles(self, low: np.ndarray, high: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """At levels (n, m)."""
        found = np.empty(levels.shape)
        for rows, part in self.parts():
            _, logs, _ = part.grid(low[rows], high[rows], refinement=8)
            edges = np.pad(np.exp(logs).cumsum(1), ((0, 0), (1, 0)))
            offsets = 2.0 * np.arange(len(edges))[:, None]  # so that one search serves every row
            shares = np.broadcast_to(np.linspace(0, 1, edges.shape[1]), edges.shape)
            if edges.size:
                shares = np.interp(levels[rows] + offsets, np.nan_to_num(edges + offsets).ravel(), shares.ravel())
                found[rows] = low[rows, None] + (high - low)[rows, None] * shares
        return found
