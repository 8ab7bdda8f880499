"""Expectations under a Gamma that is known by its moments."""

from collections.abc import Callable

import numpy as np
from scipy import special

_LARGE = 50.0  # from this shape up, a series keeps the digits that log - digamma would lose
_TAIL = 32.0  # nats under the mode at which the quadrature ends
_SHARP, _HERMITE = 300.0, np.polynomial.hermite_e.hermegauss(7)  # from this shape up, seven points suffice
_NODES = ((100.0, 20), (5.0, 32), (0.5, 64), (0.0, 160))  # from each shape up


def _gap(shape: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """log E[x] - E[log x], and its derivative by the shape."""
    r = 1 / shape
    series = r * (1 / 2 + r * (1 / 12 - r * r * (1 / 120 - r * r / 252)))
    slope = -r * r * (1 / 2 + r * (1 / 6 - r * r * (1 / 30 - r * r / 42)))
    large = shape > _LARGE
    exact = np.log(shape) - special.digamma(shape), r - special.zeta(2, shape)
    return np.where(large, series, exact[0]), np.where(large, slope, exact[1])


def shape_of(mean: np.ndarray, mean_log: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shape, and the derivative of its reciprocal by log E[x] - E[log x]."""
    gap = np.maximum(np.log(mean) - mean_log, 1e-16)
    shape = (3 + (9 + 18 * gap) / (np.sqrt(gap * gap + 18 * gap + 9) + gap)) / (12 * gap)  # Minka's, within 2%
    for _ in range(4):  # Newton's method in 1 / shape, in which the gap is nearly linear
        found, slope = _gap(shape)
        rate = -1 / (shape * shape * slope)
        shape = 1 / (1 / shape + (gap - found) * rate)
    return shape, rate


def variance(mean: np.ndarray, mean_log: np.ndarray) -> list[np.ndarray]:
    """Var[x], and its derivatives by E[x] and E[log x]."""
    shape, rate = shape_of(mean, mean_log)
    return [mean * mean / shape, mean * (2 / shape + rate), -mean * mean * rate]


def x_log_x(mean: np.ndarray, mean_log: np.ndarray) -> list[np.ndarray]:
    """E[x log x], and its derivatives by E[x] and E[log x]."""
    shape, rate = shape_of(mean, mean_log)
    return [mean * (mean_log + 1 / shape), mean_log + 1 / shape + rate, mean * (1 - rate)]


def power(power: float, mean: np.ndarray, mean_log: np.ndarray) -> list[np.ndarray]:
    """E[x**power], and its derivatives by E[x] and E[log x]."""
    shape, rate = shape_of(mean, mean_log)
    value = np.where(shape + power > 0, special.poch(shape, power) * (mean / shape) ** power, np.inf)
    slope = shape * rate * (power - shape * (special.digamma(shape + power) - special.digamma(shape)))
    return [value, value * (power + slope) / mean, -value * slope]


def log_square(mean: np.ndarray, mean_log: np.ndarray) -> list[np.ndarray]:
    """E[log(x)**2], and its derivatives by E[x] and E[log x]."""
    shape, rate = shape_of(mean, mean_log)
    slope = 2 * special.zeta(3, shape) * shape * shape * rate
    return [mean_log**2 + special.zeta(2, shape), slope / mean, 2 * mean_log - slope]


def _nodes(shape: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Points in log(x / mean), and the width that each stands for.

    The rule is Gauss and Hermite's where that log is all but Gaussian, and else the trapezoid's in its asinh.
    """
    least, lead = shape.min(initial=np.inf), (-1,) + (1,) * shape.ndim
    if least > _SHARP:
        points, weights = (x.reshape(lead) for x in _HERMITE)
        return points / np.sqrt(shape), weights * np.exp(points**2 / 2)
    reach, scale = _TAIL / shape, np.minimum(2.0, 8 / np.sqrt(shape))
    reach = reach + np.sqrt(2 * reach)
    first, last = np.arcsinh(-reach / scale), np.arcsinh(np.log1p(reach) / scale)
    count = next((count for bound, count in _NODES if least > bound), 1)
    steps = first + (last - first) * np.linspace(0, 1, count).reshape(lead)
    return scale * np.sinh(steps), np.cosh(steps)


def average(
    function: Callable[[np.ndarray], list[np.ndarray]], mean: np.ndarray, variance: np.ndarray
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The expectation of each array that `function` returns; and the derivatives of the first by mean and variance.

    `function` takes values with a leading axis of nodes.
    """
    unit = np.where(mean > 0, mean, 1.0)
    shape = unit * unit / np.maximum(variance, 1e-14 * unit * unit)
    logs, widths = _nodes(shape)
    excess = np.expm1(logs)
    weights = widths * np.exp(shape * (logs - excess))
    weights /= weights.sum(0)
    parts = function(np.maximum(mean * np.exp(logs), 1e-300))
    means = [np.einsum("k...,k...->...", weights, part) for part in parts]
    centred = parts[0] - means[0]
    by_log_mean, by_shape = (np.einsum("k...,k...->...", weights * x, centred) for x in (shape * excess, logs - excess))
    return means, [(by_log_mean + 2 * shape * by_shape) / unit, -by_shape * (shape / unit) ** 2]
