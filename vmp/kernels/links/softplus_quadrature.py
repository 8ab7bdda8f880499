"""The rules of `links` for the softplus, each fused into one loop that vectorises along the elements.

Each returns (3, N): the expectations of the softplus and of its first two derivatives.
"""

import numpy as np

from ..compiled import inlined, kernel, vector_exp
from ..special import EXP_FLOOR

_STRIP = 256  # elements, so that a strip's sums stay in the first-level cache


@inlined
def _curve(x: float) -> tuple[float, float, float]:
    small = vector_exp(EXP_FLOOR if -abs(x) < EXP_FLOOR else -abs(x))
    # log(1 + small) is 2 atanh(z) or that plus log(sqrt 2), with |z| < 0.172. One division serves it and the sigmoid.
    near = small < 0.41421356237309503
    shift = 0.0 if near else 0.41421356237309503
    top, bottom = small - shift, small + 2 + shift
    inverse = 1 / ((1 + small) * bottom)
    larger, z = inverse * bottom, inverse * (1 + small) * top
    s = z * z
    tail = 1 / 11 + s * (1 / 13 + s * (1 / 15 + s * (1 / 17 + s * (1 / 19))))
    log = 2 * z * (1 + s * (1 / 3 + s * (1 / 5 + s * (1 / 7 + s * (1 / 9 + s * tail)))))
    log += 0.0 if near else 0.34657359027997264
    return (x + log if x > 0 else log), (larger if x > 0 else small * larger), small * larger * larger


@kernel
def series(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Taylor's, to the fourth power of the variance. Each derivative is a polynomial in the second, which is u."""
    result = np.empty((3, len(mean)))
    values, slopes, bends = result[0], result[1], result[2]
    for n in range(len(mean)):
        value, slope, u = _curve(mean[n])
        h = 0.5 * variance[n]
        fourth, sixth, eighth = 1 - 6 * u, 1 + u * (120 * u - 30), 1 + u * (u * (1680 - 5040 * u) - 126)
        tenth = 1 + u * (u * (17640 + u * (362880 * u - 151200)) - 510)
        fifth, seventh, ninth = 1 - 12 * u, 1 + u * (360 * u - 60), 1 + u * (u * (5040 - 20160 * u) - 252)
        h2, h3, h4 = h * h * 0.5, h * h * h * (1 / 6), h * h * h * h * (1 / 24)
        values[n] = value + u * (h + h2 * fourth + h3 * sixth + h4 * eighth)
        slopes[n] = slope + u * (1 - 2 * slope) * (h + h2 * fifth + h3 * seventh + h4 * ninth)
        bends[n] = u * (1 + h * fourth + h2 * sixth + h3 * eighth + h4 * tenth)
    return result


@kernel
def narrow(mean: np.ndarray, sd: np.ndarray, nodes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    result = np.zeros((3, len(mean)))
    for start in range(0, len(mean), _STRIP):
        rows = slice(start, start + _STRIP)
        centre, width, values, slopes, bends = mean[rows], sd[rows], result[0, rows], result[1, rows], result[2, rows]
        for node, weight in zip(nodes, weights):
            for n in range(len(centre)):
                value, slope, bend = _curve(centre[n] + width[n] * node)
                values[n] += weight * value
                slopes[n] += weight * slope
                bends[n] += weight * bend
    return result


@kernel
def wide(mean: np.ndarray, sd: np.ndarray, power: np.ndarray, ratio: np.ndarray, count: int) -> np.ndarray:
    """The nodes are 3 sinh(t), where exp(t) starts at `power`, which is overwritten, and grows by `ratio`."""
    result = np.zeros((4, len(mean)))
    for start in range(0, len(mean), _STRIP):
        rows = slice(start, start + _STRIP)
        centre, scale, up, step = mean[rows], 1 / sd[rows], power[rows], ratio[rows]
        values, slopes, bends, total = result[0, rows], result[1, rows], result[2, rows], result[3, rows]
        nodes, weights = np.empty(_STRIP), np.empty(_STRIP)
        for _ in range(count):
            for n in range(len(centre)):
                nodes[n] = 1.5 * (up[n] - 1 / up[n])
                weights[n] = (up[n] + 1 / up[n]) * vector_exp(-0.5 * ((nodes[n] - centre[n]) * scale[n]) ** 2)
                up[n] *= step[n]
            for n in range(len(centre)):
                value, slope, bend = _curve(nodes[n])
                values[n] += weights[n] * value
                slopes[n] += weights[n] * slope
                bends[n] += weights[n] * bend
                total[n] += weights[n]
    return result[:3] / result[3]
