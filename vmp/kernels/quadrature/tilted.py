"""Moments of a Gaussian cavity times a likelihood: the tilted distribution of expectation propagation (Minka, 2001).

Arrays broadcast. A likelihood is given as `log_density(points)`, for points (count, *shape).
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr

from ..links import hermite
from ..special import LOG_2PI

LogDensity = Callable[[np.ndarray], np.ndarray]

_FAR = 1e150  # sds; stands for an infinite end
_ENTRIES = 2**16  # evaluations at a time
_DEPTH = 25.0  # nats under the mode, where a tilted density is taken to end
_AGREEMENT = 1e-5


class Tilted(NamedTuple):
    """The log normaliser, the move of the mean in the cavity's sds, and the variance over the cavity's."""

    log_normalizer: np.ndarray
    shift: np.ndarray
    spread: np.ndarray


def truncated(low: np.ndarray, high: np.ndarray) -> Tilted:
    """A standard normal between two ends, either of which may be infinite; accurate far into the tails."""
    sign = np.copysign(1.0, np.minimum(high, _FAR) + np.maximum(low, -_FAR))  # mirrored, so that ndtr keeps its digits
    near, far = np.minimum(sign * low, sign * high), np.maximum(sign * low, sign * high)
    near = np.maximum(near, -40.0)
    far = np.minimum(far, np.maximum(2 * near, 0.0) + 40)
    with np.errstate(all="ignore"):
        mass, (at_near, at_far) = (
            ndtr(-near) - ndtr(-far),
            (np.exp(-0.5 * np.minimum(x * x, 1400)) for x in (near, far)),
        )
        scale = (2 * np.pi) ** -0.5 / mass
        shift = (at_near - at_far) * scale
        result = np.array([np.log(mass), shift, 1 + ((near - shift) * at_near - (far - shift) * at_far) * scale])
    if (rows := (near > 25) | ((far - near) * np.maximum(far, 1.0) < 0.05)).any():
        result[:, rows] = _past(near[rows], np.minimum((far - near)[rows], 35 / np.maximum(near[rows], 1.0)))
    return Tilted(result[0], sign * result[1], result[2])


def _past(near: np.ndarray, width: np.ndarray) -> Tilted:
    """A narrow or remote interval, by Gauss-Legendre quadrature in the distance past its nearer end."""
    nodes, weights = legendre(24 if (near * width > 1).any() else 4)
    past = np.multiply.outer(nodes, width)
    masses = np.exp(-past * (near + 0.5 * past))
    mass, first, second = (np.tensordot(weights, masses * x, 1) for x in (1.0, past, past * past))
    with np.errstate(divide="ignore"):
        log_normalizer = np.log(mass * width) - 0.5 * (near * near + LOG_2PI)
    return Tilted(log_normalizer, near + first / mass, second / mass - (first / mass) ** 2)


def interval(mean: np.ndarray, variance: np.ndarray, low: np.ndarray, high: np.ndarray, noise: np.ndarray) -> Tilted:
    """For the likelihood P(low < f + e < high), where e is Gaussian with the variance `noise`, which may be zero.

    Where `low` equals `high`, it is the density of f + e there.
    """
    total = np.maximum(variance + noise, 1e-300)
    sd = np.sqrt(total)
    start = (low - mean) / sd
    log_normalizer, shift, spread = truncated(start, (high - mean) / sd)
    if (point := low == high).any():
        log_normalizer = np.where(point, -0.5 * (start * start + LOG_2PI) - np.log(sd), log_normalizer)
    share = variance / total
    return Tilted(log_normalizer, shift * np.sqrt(share), noise / total + share * spread)


@cache
def legendre(count: int) -> tuple[np.ndarray, np.ndarray]:
    """The nodes and weights of Gauss-Legendre quadrature on (0, 1)."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return 0.5 * (nodes + 1), 0.5 * weights


def hermite_count(variance: np.ndarray) -> int:
    """How many Gauss-Hermite nodes give about seven digits for a curve that bends within a unit."""
    return (3, 5, 8, 14, 24, 40)[np.searchsorted([0.02, 0.15, 0.4, 0.8, 1.3], variance.max(initial=0.0) ** 0.5)]


def mixed(parts: Iterable[tuple[np.ndarray, Any, Any]]) -> Tilted:
    """The mixture of parts, each a log mass with a mean and a variance. One is held at a time."""
    top: Any = -np.inf
    mass = first = second = np.zeros(())
    for log_mass, shift, spread in parts:
        before, top = top, np.maximum(top, log_mass)
        kept, new = np.exp(before - top), np.exp(log_mass - top)
        mass, first, second = kept * mass + new, kept * first + new * shift, kept * second + new * (spread + shift**2)
    return Tilted(top + np.log(mass), first / mass, second / mass - (first / mass) ** 2)


def expectation(log_density: LogDensity, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """E[log_density] under a Gaussian, whose `mean` has the full shape."""
    sd, (nodes, weights) = np.sqrt(variance), hermite(40)
    return sum((w * log_density((mean + sd * x)[None])[0] for x, w in zip(nodes, weights)), np.zeros(()))


class _Integrand:
    """The log of a likelihood times a cavity, at points in the cavity's sds."""

    def __init__(self, log_density: LogDensity, mean: np.ndarray, sd: np.ndarray) -> None:
        self._log_density, self._mean, self._sd = log_density, mean, sd
        self.step = max(1, _ENTRIES // max(mean.size, 1))

    def __call__(self, points: np.ndarray) -> np.ndarray:
        logs = self._log_density(self._mean + self._sd * points) - 0.5 * points * points
        return np.fmax(logs, -1e300)  # an overflow is far from the mass

    def column(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, *(1,) * self._mean.ndim)

    def moments(self, centre: np.ndarray, rules: list[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> Tilted:
        """Each rule is a scale, and nodes about `centre` with their log weights. A few nodes are held at a time."""
        top, sums = np.full(self._mean.shape, -np.inf), np.zeros((3, *self._mean.shape))
        for scale, nodes, log_weights in rules:
            for start in range(0, len(nodes), self.step):
                away = self.column(nodes[start : start + self.step]) * scale
                logs = self(centre + away) + self.column(log_weights[start : start + self.step]) + np.log(abs(scale))
                before, top = top, np.maximum(top, logs.max(0))
                masses = np.exp(logs - top)
                sums = sums * np.exp(before - top) + [(masses * x).sum(0) for x in (1.0, away, away * away)]
        first = sums[1] / sums[0]
        return Tilted(top + np.log(sums[0]) - 0.5 * LOG_2PI, centre + first, sums[2] / sums[0] - first * first)

    def by_hermite(self, centre: np.ndarray, scale: np.ndarray, count: int) -> Tilted:
        nodes, weights = hermite(count)
        return self.moments(centre, [(scale, nodes, np.log(weights) + 0.5 * (nodes * nodes + LOG_2PI))])

    def mode(self) -> tuple[np.ndarray, np.ndarray]:
        """The highest point of ever finer grids, and its height. The first reaches a million sds."""
        best, height = np.zeros(self._mean.shape), np.full(self._mean.shape, -np.inf)
        outer = 6 * 2.0 ** np.arange(1, 18)
        grid, reach = np.concatenate([-outer, np.linspace(-6, 6, 25), outer]), np.ones(self._mean.shape)
        for finer in range(24):
            origin, lowest = best, np.full(best.shape, np.inf)
            for start in range(0, len(grid), self.step):
                points = origin + reach * self.column(grid[start : start + self.step])
                logs = self(points)
                found = np.take_along_axis(points, logs.argmax(0)[None], 0)[0]
                best, height = np.where(logs.max(0) > height, found, best), np.maximum(height, logs.max(0))
                lowest = np.minimum(lowest, logs.min(0))
            if finer and (height - lowest < 0.05).all():
                break
            reach = reach / 4 if finer else np.where(abs(best) < 6, 0.5, abs(best))
            grid = np.array([-0.75, -0.5, -0.25, 0.25, 0.5, 0.75])
        return best, height

    def ends(self, mode: np.ndarray, height: np.ndarray) -> np.ndarray:
        """(2, *shape): how far each way the integrand falls by `_DEPTH`, by bisecting the log of the distance."""
        reach = self.column(np.array([-1.0, 1.0])) * np.full(mode.shape, np.exp(-12.0))
        for jump in 8 * 0.5 ** np.arange(9):
            reach = reach * np.exp(np.where(self(mode + reach) > height - _DEPTH, jump, -jump))
        return reach * np.exp(1 / 32)


def quadrature(log_density: LogDensity, mean: np.ndarray, variance: np.ndarray) -> Tilted:
    """For any likelihood. `mean` has the full shape.

    Adaptive Gauss-Hermite serves where two rules agree. Elsewhere the likelihood is much sharper than the cavity, or
    has a kink, and Gauss-Legendre panels run from the mode to each end.
    """
    integrand = _Integrand(log_density, mean, np.sqrt(variance))
    with np.errstate(all="ignore"):
        found = integrand.by_hermite(np.zeros(mean.shape), np.ones(mean.shape), 8)
        for count in (11, 24, 37):
            rough, found = found, integrand.by_hermite(found.shift, np.sqrt(np.maximum(found.spread, 1e-2)), count)
            agrees = (abs(np.array(found) - np.array(rough)) < _AGREEMENT).all(0) & (found.spread > 1e-2)
            if agrees.all():
                return found
        mode, height = integrand.mode()
        nodes, weights = legendre(40)
        panels = integrand.moments(mode, [(end, nodes, np.log(weights)) for end in integrand.ends(mode, height)])
    return Tilted(*np.where(agrees, found, panels))
