"""The likelihood P(low < f + e < high), for Gaussian or logistic noise e: its tilted moments and its expected log.

Either end may be infinite. Arrays broadcast.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from .. import links
from ..special import LOG_2PI, log_add
from .tilted import Tilted, hermite_count, interval, legendre, mixed, quadrature, truncated

NARROWEST = 1e-4  # half the width of an ordinal level; under this, its log goes on as a parabola for VMP to climb
_NARROW = 2.0  # sds of a cavity, up to which Gauss-Hermite resolves a logistic curve
_ZERO = np.zeros(())
_TAIL = -20.0  # the log probability under which the scale mixture's tails are too light


def log_logistic(points: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """F(b) - F(a) is F(b) F(-a) (1 - exp(a - b)), which loses no digits in the tails."""
    with np.errstate(divide="ignore"):
        return np.log(-np.expm1(low - high)) - log_add(_ZERO, points - high) - log_add(_ZERO, low - points)


def logistic_levels(points: np.ndarray, cutpoints: np.ndarray) -> np.ndarray:
    """Every level's probability (..., K), by the same product, with one exponential for each cutpoint (..., K - 1)."""
    cuts = np.moveaxis(cutpoints, -1, 0)  # NumPy is slow along a short last axis
    probs = np.ones((len(cuts) + 1, *np.broadcast_shapes(points.shape, cuts.shape[1:])))
    for level, cut in enumerate(cuts):
        odds = np.exp(np.clip(points - cut, -700.0, 700.0))
        under = 1 / (1 + odds)
        probs[level] *= under * -np.expm1(cuts[level - 1] - cut) if level else under
        probs[level + 1] = odds * under
    return np.moveaxis(probs, 0, -1)


def log_normal(points: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return truncated(low - points, high - points).log_normalizer


@cache
def _scale_mixture() -> tuple[np.ndarray, np.ndarray]:
    """Variances and log weights. The logistic is a Gaussian with twice a Kolmogorov sd (Stefanski, 1991)."""
    steps = 0.85 * np.arange(15) - 2.2
    sds, terms = 0.45 + 0.72 * np.logaddexp(0, steps), np.arange(1, 40)[:, None]
    density = ((-1.0) ** (terms + 1) * terms**2 * np.exp(-0.5 * (terms * sds) ** 2)).sum(0)
    weights = density * sds / (1 + np.exp(-steps))
    return sds**2, np.log(weights / weights.sum())


def _narrow_logistic(mean: np.ndarray, variance: np.ndarray, low: np.ndarray, high: np.ndarray) -> Tilted:
    nodes, weights = links.hermite(hermite_count(variance))
    sd, zero = np.sqrt(variance), np.zeros(())
    return mixed((log_logistic(mean + sd * x, low, high) + w, x, zero) for x, w in zip(nodes, np.log(weights)))


def _wide_logistic(mean: np.ndarray, variance: np.ndarray, low: np.ndarray, high: np.ndarray) -> Tilted:
    parts = ((interval(mean, variance, low, high, noise), weight) for noise, weight in zip(*_scale_mixture()))
    return mixed((part.log_normalizer + weight, part.shift, part.spread) for part, weight in parts)


def logistic(mean: np.ndarray, variance: np.ndarray, low: np.ndarray, high: np.ndarray) -> Tilted:
    """The tilted moments under standard logistic noise."""
    arrays = np.broadcast_arrays(mean, variance, low, high)
    result, narrow = np.empty((3, *arrays[0].shape)), arrays[1] <= _NARROW**2
    for rows, method in ((narrow, _narrow_logistic), (~narrow, _wide_logistic)):
        if rows.any():
            result[:, rows] = method(*(array[rows] for array in arrays))
    if (rows := ~narrow & (result[0] < _TAIL)).any():
        mean, variance, low, high = (array[rows] for array in arrays)
        result[:, rows] = quadrature(partial(log_logistic, low=low, high=high), mean, variance)
    return Tilted(*result)


def expected_log_normal(gaussian: links.Moments, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, links.Moments]:
    """E[log(Φ(high - f) - Φ(low - f))], and its derivatives by the mean and the variance of f."""
    mean, variance, low, high = np.broadcast_arrays(*gaussian, low, high)
    result, above, below = np.zeros((3, *mean.shape)), np.isfinite(low), np.isfinite(high)
    if (rows := above != below).any():
        end = np.where(above, low, high)[rows]
        value, slopes = links.log_probit((mean[rows] - end, variance[rows]), above[rows].astype(float))
        result[:, rows] = value, *slopes
    if (rows := above & below).any():
        sd, low, high = np.sqrt(variance[rows]), (low - mean)[rows], (high - mean)[rows]
        total = np.zeros((3, len(sd)))
        for node, weight in zip(*links.hermite(hermite_count(variance[rows]))):
            total += weight * np.array(truncated(low - sd * node, high - sd * node))
        result[:, rows] = total[0], total[1], 0.5 * (total[2] - 1)
    return result[0], (result[1], result[2])


def expected_log_logistic(gaussian: links.Moments, low: np.ndarray, high: np.ndarray) -> tuple[Any, links.Moments]:
    """The same under logistic noise."""
    value, by_mean, by_variance = np.log(-np.expm1(low - high)), np.zeros(()), np.zeros(())
    for end, sign in ((high, 1), (low, -1)):
        counts = np.isfinite(end)
        part, slopes = links.softplus((sign * (gaussian[0] - np.where(counts, end, gaussian[0])), gaussian[1]))
        value, by_mean = value - counts * part, by_mean - counts * sign * slopes[0]
        by_variance = by_variance - counts * slopes[1]
    return value, (by_mean, by_variance)


def expected_log(
    mean: np.ndarray, variance: np.ndarray, low: np.ndarray, high: np.ndarray, noise: np.ndarray | None
) -> np.ndarray:
    """Under Gaussian noise of this variance, which may be zero; or under logistic noise, for None."""
    if noise is None:
        return expected_log_logistic((mean, variance), low, high)[0]
    hard, point = noise == 0, low == high
    noise = np.where(hard, 1.0, noise)
    sd = np.sqrt(noise)
    ends = np.where(point | hard, -np.inf, (low - mean) / sd), np.where(point | hard, np.inf, (high - mean) / sd)
    value = expected_log_normal((np.zeros(()), variance / noise), *ends)[0]
    value = np.where(point, -0.5 * (((low - mean) ** 2 + variance) / noise + LOG_2PI) - np.log(sd), value)
    sure = np.where(variance > 0, np.isinf(low) & np.isinf(high), (low < mean) & (mean < high))
    return np.where(hard, np.where(sure, 0.0, -np.inf), value)


def with_width(
    tilt: Callable[..., Tilted], mean: np.ndarray, cov: np.ndarray, above: np.ndarray, below: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For the likelihood P(-w < f + e < w), where (f, w) is Gaussian with `mean` (2, ...) and `cov` (2, 2, ...).

    `tilt(mean, variance, low, high)` integrates f, and quadrature integrates w over its positive values. An end applies
    where `above` or `below` says so, and with one end w is zero. The result is the log normaliser, its gradient by the
    mean, and minus its Hessian.
    """
    both = above & below
    sd = np.sqrt(np.where(both, cov[1, 1], 0.0))
    slope = cov[0, 1] * _reciprocal(sd)
    rest = np.maximum(cov[0, 0] - slope * slope, 0.0)
    start = np.where(sd > 0, -mean[1] * _reciprocal(sd), -np.inf)  # where w is zero, in sds
    if start.max(initial=-np.inf) < -5:
        nodes, weights = links.hermite(9 if start.max(initial=-np.inf) > -15 else 4)
        rule = list(zip(nodes, np.log(weights)))
    else:
        start = np.maximum(start, -6.0)
        length = np.where(start > 5, 30 / np.maximum(start, 5), np.hypot(6, np.maximum(start, 0)) - start)
        points = ((start + length * node, weight * length) for node, weight in zip(*legendre(24)))
        rule = [(x, np.log(weight) - 0.5 * (x * x + LOG_2PI)) for x, weight in points]
    top, sums = np.full(sd.shape, -np.inf), np.zeros((6, *sd.shape))
    for x, log_weight in rule:
        width = np.where(both, np.maximum(mean[1] + sd * x, 1e-150), 0.0)
        ends = np.where(above, -width, -np.inf), np.where(below, width, np.inf)
        log, shift, spread = tilt(mean[0] + slope * x, rest, *ends)
        before, top = top, np.maximum(top, log + log_weight)
        moments = np.broadcast_arrays(1.0, x, shift, x * x, x * shift, spread + shift * shift)
        sums = sums * np.exp(before - top) + np.exp(log + log_weight - top) * np.array(moments)
    shift = sums[1:3] / sums[0]
    lost = np.eye(2).reshape(2, 2, *(1,) * sd.ndim) - sums[[[3, 4], [4, 5]],] / sums[0] + shift * shift[:, None]
    across = _reciprocal(np.sqrt(rest))
    whiten = np.array([[0 * sd, _reciprocal(sd)], [across, -slope * _reciprocal(sd) * across]])
    curvature = np.einsum("ai...,ab...,bj...->ij...", whiten, lost, whiten)
    return top + np.log(sums[0]), np.einsum("ai...,a...->i...", whiten, shift), curvature


def _reciprocal(values: np.ndarray) -> np.ndarray:
    return np.where(values > 0, 1 / np.maximum(values, 1e-150), 0.0)
