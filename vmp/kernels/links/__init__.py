"""Expectations of link functions under a Gaussian.

Each takes the Gaussian as `(mean, variance)` and returns the expectation with its derivatives by
both, `(value, (by_mean, by_variance))`. Arrays broadcast, and every mean and variance is safe.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from scipy.special import erf, erfcx

from .. import device

Moments = tuple[np.ndarray, np.ndarray]  # a mean and a variance, or the derivatives by them
Curve = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]  # a function and two derivatives

# Up to each sd, this many nodes give about ten digits. Gauss-Hermite serves the first _HERMITE of them.
_SDS = np.array([1e-8, 0.004, 0.05, 0.2, 0.5, 1.0, 5.0, 50.0, 1e4])
_NODES = (1, 2, 3, 6, 12, 26, 48, 96, 192, 384)
_HERMITE = 6
_SERIES = 0.17  # the sd up to which a series gives as many, for the cost of one node
_TRACE = 1e-4
_REACH = 7.5  # sds
_CHUNK = 2**14  # evaluations that fit the cache
_LONG_CHUNK = 2**25  # for a card, or the compiled kernel
_OVERHEAD = 6  # evaluations; what an element costs beside its nodes


@cache
def hermite(count: int) -> tuple[np.ndarray, np.ndarray]:
    """The nodes and weights of Gauss-Hermite quadrature under a standard normal."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    return nodes, weights / weights.sum()


def _ends(mean: np.ndarray, sd: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.arcsinh((mean - _REACH * sd) / 3), np.arcsinh((mean + _REACH * sd) / 3)


def _rule(curve: Curve, mean: np.ndarray, sd: np.ndarray, tier: int) -> Any:
    """A wide Gaussian takes the trapezoid rule in asinh(x / 3), which also resolves the curve's bend at zero."""
    if tier < _HERMITE:
        nodes, weights = hermite(_NODES[tier])
        return [weights @ part for part in curve(mean + sd * nodes[:, None])]
    first, last = _ends(mean, sd)
    x = 3 * np.sinh(first + (last - first) * np.linspace(0, 1, _NODES[tier])[:, None])
    weights = np.sqrt(9 + x * x) * np.exp(-0.5 * ((x - mean) / sd) ** 2)
    weights /= weights.sum(0)
    return [np.einsum("qn,qn->n", weights, part) for part in curve(x)]


def _fused_softplus(_: Curve, mean: np.ndarray, sd: np.ndarray, tier: int) -> Any:
    from .softplus_quadrature import narrow, wide

    mean, count = np.require(mean, requirements="W"), _NODES[tier]  # one signature for Numba
    if tier < _HERMITE:
        return narrow(mean, sd, *hermite(count))
    first, last = _ends(mean, sd)
    return wide(mean, sd, np.exp(first), np.exp((last - first) / (count - 1)), count)


def integrate(curve: Curve, gaussian: Moments) -> tuple[np.ndarray, Moments]:
    """The expectation of a smooth curve that bends only within a few units of zero."""
    mean, variance = np.broadcast_arrays(*gaussian)
    shape, mean, sd = mean.shape, mean.ravel(), np.sqrt(variance).ravel()
    result = np.empty_like(mean, shape=(3, mean.size))
    least, most = np.searchsorted(_SDS, [sd.min(initial=np.inf), sd.max(initial=0.0)])
    fused = curve is _softplus and device.repays_compiling(mean, 4 * mean.size * (_NODES[most] + _OVERHEAD))
    rule = _fused_softplus if fused else _rule
    chunk = _CHUNK if isinstance(mean, np.ndarray) and not fused else _LONG_CHUNK
    # Sorting elements by their need costs more than a few spare nodes do.
    tiers = None if most <= least or _NODES[most] <= (12 if fused else 6) else np.searchsorted(_SDS[2:], sd) + 2
    for tier in map(int, [most] if tiers is None else np.flatnonzero(np.bincount(tiers))):
        rows, step = None if tiers is None else np.flatnonzero(tiers == tier), chunk // _NODES[tier]
        for start in range(0, mean.size if rows is None else len(rows), step):
            part = slice(start, start + step) if rows is None else rows[start : start + step]
            for row, values in zip(result, rule(curve, mean[part], sd[part], tier)):
                row[part] = values
    value, slope, bend = result.reshape(3, *shape)
    return value, (slope, 0.5 * bend)


def _softplus(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    small = np.exp(-np.minimum(np.abs(x), 500.0))
    larger = 1 / (1 + small)
    smaller = small * larger
    return np.maximum(x, 0.0) + np.log1p(small), np.maximum(smaller, larger * (x > 0)), smaller * larger


def _log_phi(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    half_square, mills = 0.5 * x * x, 0.5 * erfcx(np.abs(x) * 0.5**0.5)
    bell, left = np.exp(-np.minimum(half_square, 500.0)), x < 0
    value = np.where(left, np.log(mills) - half_square, np.log1p(-mills * bell))
    slope = np.where(left, 1 / mills, bell / (1 - mills * bell)) * (2 * np.pi) ** -0.5
    return value, slope, np.where(x < -1e3, 0.5 / np.maximum(half_square, 1.0) - 1, -slope * (x + slope))


def exp(exponent: Moments) -> tuple[np.ndarray, Moments]:
    """It stops at 1e217, so that a mask's zero still removes it."""
    value = np.exp(np.minimum(exponent[0] + 0.5 * exponent[1], 500.0))
    return value, (value, 0.5 * value)


def absolute(gaussian: Moments) -> tuple[np.ndarray, Moments]:
    """|x|. A trace of Jensen's upper bound is mixed in, so that its curvature is not zero far from the kink."""
    mean, sd = gaussian[0], np.sqrt(gaussian[1] + 1e-300)
    ratio, root = np.clip(mean, -40 * sd, 40 * sd) / sd, np.hypot(mean, sd)
    bell, slope = np.exp(-0.5 * ratio * ratio) * (2 / np.pi) ** 0.5, erf(ratio * 0.5**0.5)
    exact, bound = (sd * bell + mean * slope, slope, 0.5 * bell / sd), (root, mean / root, 0.5 / root)
    value, by_mean, by_variance = (x + _TRACE * (y - x) for x, y in zip(exact, bound))
    if (on_kink := mean == 0).any():  # as a start's point may be, whose curvature would swamp every other row's
        by_variance = np.where(on_kink & (sd < 1e-9 * (widest := root.max())), 0.5 / widest, by_variance)
    return value, (by_mean, by_variance)


def softplus(logit: Moments) -> tuple[np.ndarray, Moments]:
    """log(1 + exp(logit))."""
    mean, variance = np.broadcast_arrays(*logit)
    if not device.repays_compiling(mean, 4 * mean.size * (3 + _OVERHEAD)):
        return integrate(_softplus, logit)
    if 2 * len(wide := np.flatnonzero(variance > _SERIES**2)) > mean.size:
        return integrate(_softplus, logit)
    from ..compiled import read_only
    from .softplus_quadrature import series

    means, variances = read_only(mean).ravel(), read_only(variance).ravel()
    result = series(means, variances)
    result[2] *= 0.5
    if len(wide):
        result[0, wide], (result[1, wide], result[2, wide]) = integrate(_softplus, (means[wide], variances[wide]))
    value, by_mean, by_variance = result.reshape(3, *mean.shape)
    return value, (by_mean, by_variance)


def log_probit(probit: Moments, outcome: np.ndarray) -> tuple[np.ndarray, Moments]:
    """The log probability of an outcome of 0 or 1."""
    sign = 2 * outcome - 1
    value, (by_mean, by_variance) = integrate(_log_phi, (sign * probit[0], probit[1]))
    return value, (sign * by_mean, by_variance)
