"""A log density along one axis: walked in adaptive steps, interpolated, and mapped to a standard normal."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
from scipy.special import ndtri

from ...errors import NumericalError
from ...kernels.special import LOG_2PI

_MOST_STEPS = 40  # in each direction
_MOST_SPLITS = 12
_FINE = np.arange(24) / 24  # where each step is tabulated


def _rise(peak: float, log: float) -> float:
    """How many sds from its mode a Gaussian has fallen this far."""
    return math.sqrt(2 * (peak - log))


def walk(
    log_density: Callable[[float], float], step: float, longest: float, pace: float, depth: float
) -> dict[float, float]:
    """The log density at offsets on both sides of 0, until it lies `depth` under its peak.

    Steps begin at `step` and aim at `pace` sds. They exceed `longest` only where little mass is left.
    """
    logs = {0.0: log_density(0.0)}
    for length in (step, -step):
        at, slope = 0.0, math.inf
        for _ in range(_MOST_STEPS):
            last, at = logs[at], at + length
            logs[at] = log = log_density(at)
            if not (peak := max(logs.values())) - log < depth:
                break
            before, slope = slope, (last - log) / abs(length)
            if peak - log > depth / 3 and abs(slope - before) < 0.01 * (slope - 0.2):  # as where an sd is negligible
                for share in (0.25, 0.5, 1.0):
                    logs[at + math.copysign(share * depth / slope, length)] = log - share * depth
                break
            moved = abs(_rise(peak, log) - _rise(peak, last))
            growth = 2.0 if log == peak and moved > pace else min(max(pace / max(moved, 1e-9), 0.6), 2.0)
            length = math.copysign(min(abs(length) * growth, longest * (1 + 0.25 * (peak - log))), length)
    for _ in range(_MOST_SPLITS):  # a step may have leapt over a peak, or far up a wall
        peak = max(logs.values())
        leaps = [
            (a + b) / 2
            for a, b in pairwise(sorted(logs))
            if peak - max(logs[a], logs[b]) < 0.7 * depth
            and not abs(_rise(peak, logs[a]) - _rise(peak, logs[b])) < 1.8 * pace
        ]
        if not leaps:
            break
        logs |= {at: log_density(at) for at in leaps}
    peak = max(logs.values())
    return {at: logs[at] for at in sorted(logs) if peak - logs[at] < 2.5 * depth}


def _spline(knots: np.ndarray, values: np.ndarray, at: np.ndarray) -> np.ndarray:
    """The cubic spline that is exact for a quadratic."""
    knots, at = ((x - knots.mean()) / np.ptp(knots) for x in (knots, at))

    def basis(x: np.ndarray) -> np.ndarray:
        return np.hstack([np.abs(x[:, None] - knots) ** 3, np.vander(x, 3)])

    system = np.vstack([basis(knots), np.hstack([np.vander(knots, 3).T, np.zeros((3, 3))])])
    return basis(at) @ np.linalg.solve(system, np.r_[values, 0, 0, 0])


class Profile:
    """The density through `logs` at `knots`. `log_total` is its integral, and `scores` its probit at each of `grid`."""

    def __init__(self, knots: np.ndarray, logs: np.ndarray) -> None:
        if len(knots) < 3:
            raise NumericalError("the evidence is not finite on either side of the fitted value.")
        self.grid = np.append(knots[:-1, None] + np.diff(knots)[:, None] * _FINE, knots[-1])
        peak = logs.max()
        fine = np.minimum(_spline(knots, logs - peak, self.grid), 1.0)
        widths, density = np.diff(self.grid), np.exp(fine)
        # Beyond each end the density decays at the rate that it had there.
        rates = np.maximum([fine[1] - fine[0], fine[-2] - fine[-1]], 0.01) / widths[[0, -1]]
        left, right = density[[0, -1]] / rates
        masses = np.r_[left, widths * np.exp((fine[1:] + fine[:-1]) / 2), right]
        below, above = np.cumsum(masses)[:-1], np.cumsum(masses[::-1])[::-1][1:]
        self.scores = np.where(below < above, 1, -1) * ndtri(np.minimum(below, above) / masses.sum())
        self.log_total = peak + math.log(masses.sum())
        self._log_slopes = math.log(masses.sum()) - fine - 0.5 * (self.scores**2 + LOG_2PI)

    def loosen(self) -> None:
        """Keeps the map from closing in on a wall, which may stand elsewhere when other coordinates differ."""
        floors = np.interp(np.clip(self.scores, -1, 1), self.scores, self._log_slopes)
        self._log_slopes = np.maximum(self._log_slopes, floors)
        steps = np.diff(self.grid) * np.exp(-(self._log_slopes[1:] + self._log_slopes[:-1]) / 2)
        scores = np.r_[0, np.cumsum(steps)]
        self.scores = scores - np.interp(0, self.scores, scores)

    def score(self, position: np.ndarray) -> np.ndarray:
        return _extended(position, self.grid, self.scores, np.exp(-self._log_slopes[[0, -1]]))

    def position(self, score: np.ndarray) -> np.ndarray:
        return _extended(score, self.scores, self.grid, np.exp(self._log_slopes[[0, -1]]))

    def log_slope(self, score: np.ndarray) -> np.ndarray:
        """Of `position`."""
        return np.interp(score, self.scores, self._log_slopes)


def _extended(at: np.ndarray, x: np.ndarray, y: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    return np.interp(at, x, y) + slopes[0] * np.minimum(at - x[0], 0) + slopes[1] * np.maximum(at - x[-1], 0)
