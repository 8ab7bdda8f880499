"""Normalising many one-dimensional densities at once, by the trapezoid rule on a grid that fits each.

A smooth density that dies out at both ends is integrated to about ten digits by a few dozen even steps.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

Curve = Callable[[np.ndarray], np.ndarray]

LIMIT = 150.0  # every density is restricted to within this of zero, so that exp(2 u) can still be multiplied
_DROP = 42.0  # nats under the mode at which a grid ends
_VALLEY = 12.0  # nats
_STEP, _FINE = 0.2, 0.14  # the longest that resolves exp(-exp(2 u)); and to rounding, which one density can afford
_NODES = 56, 640
_ROUNDS = 14
_CHUNK = 1024  # densities at a time


@dataclass(frozen=True)
class Power:
    """The curve exp(power * u), or u itself for a power of 0."""

    power: float

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return np.exp(np.minimum(self.power * points, 500.0)) if self.power else points


def _mode(slope: float, terms: list[tuple[float, float]]) -> float:
    """Of slope * u less the sum of weight * exp(power * u). Newton's method balances the logs of the two pulls."""
    mode = 0.0
    for _ in range(_ROUNDS):
        pulls, bends = [max(slope, 0.0), max(-slope, 0.0)], [0.0, 0.0]  # up, and down
        for weight, power in terms:
            pull = abs(power) * weight * math.exp(power * mode)
            pulls[power > 0] += pull
            bends[power > 0] += abs(power) * pull
        mode += (step := math.log(pulls[0] / pulls[1]) / (bends[0] / pulls[0] + bends[1] / pulls[1]))
        if abs(step) < 1e-7:
            return mode
    return math.nan


def _reach(terms: list[tuple[float, float]], side: float) -> float:
    """How far to one side of a mode at zero such a log density has dropped, by Newton's method in the logs of both."""
    reach = side * math.sqrt(2 * _DROP / sum([weight * power * power for weight, power in terms]))
    for _ in range(_ROUNDS):
        drop = slope = 0.0
        for weight, power in terms:
            rise = math.expm1(move := power * reach)
            drop, slope = drop + weight * (rise - move), slope + weight * rise * move
        if abs(gap := math.log(drop / _DROP)) < 0.05:
            return reach
        reach *= math.exp(-gap * drop / slope)
    return math.nan


def _even(low: np.ndarray, high: np.ndarray, refinement: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Points (n, m) between some ends, and their steps (n,)."""
    count = math.ceil(np.fmax.reduce(widths := high - low, initial=0.0) / (_FINE if len(low) == 1 else _STEP))
    step = widths / (count := refinement * min(max(count, _NODES[0]), _NODES[1]))
    return low[:, None] + step[:, None] * np.arange(0.5, count), step


class Densities:
    """Each row of `weights` (n, K) gives the density exp(sum over k of weights[k] * curves[k](u))."""

    def __init__(self, curves: Sequence[Curve], weights: np.ndarray) -> None:
        self.curves, self.weights = curves, weights

    @cached_property
    def _terms(self) -> list[tuple[Curve, np.ndarray]]:
        return [(self.curves[k], self.weights[:, k, None]) for k in np.flatnonzero(self.weights.any(0)).tolist()]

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
        if len(self.weights) == 1 and (found := self._concave_ends()):
            return np.array(found[:1]), np.array(found[1:])
        low, high = self._zoomed(np.full(len(self.weights), -LIMIT), np.full(len(self.weights), 2 * LIMIT))
        if (rising := np.isnan(low)).any():
            part = Densities(self.curves, self.weights[rising])
            low[rising], high[rising] = part._zoomed(*part._between_valleys())
        return low, high

    def _concave_ends(self) -> tuple[float, float] | None:
        """Those of one density, if it is of `Power`s and log-concave. Plain numbers are far quicker than zooming."""
        slope, terms = 0.0, []
        for weight, curve in zip(self.weights.tolist()[0], self.curves):
            if weight and (not isinstance(curve, Power) or (curve.power and weight > 0)):
                return None
            if weight and isinstance(curve, Power):
                slope += 0.0 if curve.power else weight
                terms += [(-weight, curve.power)] if curve.power else []
        with suppress(ArithmeticError, ValueError):
            mode = _mode(slope, terms)
            terms = [(weight * math.exp(power * mode), power) for weight, power in terms]
            low, high = mode + _reach(terms, -1.0), mode + _reach(terms, 1.0)
            return (low, high) if low > -LIMIT and high < LIMIT else None
        return None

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

    def grid(self, low: np.ndarray, high: np.ndarray, refinement: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Even points (n, m), and the log of each one's share of the mass."""
        points, _ = _even(low, high, refinement)
        logs = self.logs(points)
        logs -= logs.max(1, keepdims=True)
        return points, np.maximum(logs - np.log(np.exp(logs).sum(1, keepdims=True)), -700.0)

    @np.errstate(all="ignore")
    def summaries(self) -> np.ndarray:
        """(n, K + 5): each curve's expectation; then the two ends, the log normaliser, the entropy and the sd."""
        found = np.empty((len(self.curves) + 5, len(self.weights)))
        for rows, part in self.parts():
            low, high = part.ends()
            points, step = _even(low, high)
            values = np.array([*[curve(points) for curve in self.curves], points, points])
            logs = np.einsum("nk,knm->nm", part.weights, values[:-2])
            top = np.maximum.reduce(logs, 1)
            shares = np.exp(np.maximum(logs - top[:, None], -700.0, out=values[-1]))
            total = np.add.reduce(shares, 1)
            means = np.vecdot(shares, values) / total
            sd, volume = np.sqrt(np.vecdot(shares, (points - means[-2, :, None]) ** 2) / total), np.log(total * step)
            found[:-5, rows], found[-5:, rows] = means[:-2], (low, high, top + volume, volume - means[-1], sd)
        return found.T

    @np.errstate(all="ignore")
    def quantiles(self, low: np.ndarray, high: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """At levels (n, m)."""
        found = np.empty(levels.shape)
        for rows, part in self.parts():
            _, logs = part.grid(low[rows], high[rows], refinement=8)
            edges = np.pad(np.exp(logs).cumsum(1), ((0, 0), (1, 0)))
            offsets = 2.0 * np.arange(len(edges))[:, None]  # so that one search serves every row
            shares = np.broadcast_to(np.linspace(0, 1, edges.shape[1]), edges.shape)
            if edges.size:
                shares = np.interp(levels[rows] + offsets, np.nan_to_num(edges + offsets).ravel(), shares.ravel())
                found[rows] = low[rows, None] + (high - low)[rows, None] * shares
        return found
