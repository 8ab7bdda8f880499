"""Digamma and log-gamma of long arrays, several times faster than SciPy's scalar loops.

Both use Stirling's series at x + 8, and the recurrence back down to x. The logarithms are
left to NumPy, which vectorises them.
"""

import numpy as np

from .compiled import inlined, kernel, plain, vector_log
from .threads import parallel_map, split

_SHIFT = 8
_TILE = 32_768


@kernel
def _recurrence(x: np.ndarray, shifted: np.ndarray, ratio: np.ndarray) -> None:
    """x + 8, and x (x + 1) ... (x + 7) / (x + 8)^8, which cannot overflow."""
    for n in range(x.size):
        shifted[n] = x[n] + _SHIFT
        scale = 1.0 / shifted[n]
        product = 1.0
        for j in range(_SHIFT):
            product *= (x[n] + j) * scale
        ratio[n] = product


@inlined
def _psi(s: float) -> float:
    """What the series takes from digamma, at the square of its argument's reciprocal."""
    tail = 1 / 132 - s * (691 / 32760 - s * (1 / 12 - s * 3617 / 8160))
    return s * (1 / 12 - s * (1 / 120 - s * (1 / 252 - s * (1 / 240 - s * tail))))


@inlined
def _stirling(r: float) -> float:
    """What Stirling's series adds to log-gamma, at the reciprocal of its argument."""
    s = r * r
    tail = 1 / 1188 - s * (691 / 360360 - s * (1 / 156 - s * 3617 / 122400))
    return 0.9189385332046728 + r * (1 / 12 - s * (1 / 360 - s * (1 / 1260 - s * (1 / 1680 - s * tail))))


@inlined
def log_gamma_jet(x: float) -> tuple[float, float, float]:
    """Log-gamma, digamma and trigamma."""
    y = x + _SHIFT
    r, product, slope, bend = 1.0 / y, 1.0, 0.0, 0.0
    for j in range(_SHIFT):
        factor = (x + j) * r
        product, slope, bend = product * factor, slope * factor + product * r, bend * factor + 2 * slope * r
    log_y, inverse, s = vector_log(y), 1 / product, r * r
    trigamma = r + s * (0.5 + r * (1 / 6 - s * (1 / 30 - s * (1 / 42 - s * (1 / 30 - s * 5 / 66)))))
    return (
        (x - 0.5) * log_y - y + _stirling(r) - vector_log(product),
        log_y - 0.5 * r - _psi(s) - slope * inverse,
        trigamma + (slope * inverse) ** 2 - bend * inverse,
    )


@kernel
def gammaln_many(x: np.ndarray) -> np.ndarray:
    """Log-gamma alone, of a vector."""
    result = np.empty(x.size)
    for n in range(x.size):
        result[n] = log_gamma_jet(x[n])[0]
    return result


@kernel
def _series(x: np.ndarray, log_shifted: np.ndarray, log_ratio: np.ndarray) -> None:
    """Overwrites the two logarithms with digamma and log-gamma."""
    for n in range(x.size):
        y = x[n] + _SHIFT
        r = 1.0 / y
        product, slope = 1.0, 0.0
        for j in range(_SHIFT):
            slope = slope * ((x[n] + j) * r) + product * r
            product *= (x[n] + j) * r
        log_y = log_shifted[n]
        log_shifted[n] = log_y - 0.5 * r - _psi(r * r) - slope / product
        log_ratio[n] = (x[n] - 0.5) * log_y - y + _stirling(r) - log_ratio[n]


def digamma_and_gammaln_many(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both functions of positive values, in the memory layout of `values`."""
    digamma, gammaln = np.empty_like(values), np.empty_like(values)
    order = np.argsort(digamma.strides)[::-1]
    x, first, second = (array.transpose(order).ravel() for array in (values, digamma, gammaln))
    x = plain(x)

    def fill(part: slice) -> None:
        _recurrence(x[part], first[part], second[part])
        _series(x[part], np.log(first[part], out=first[part]), np.log(second[part], out=second[part]))

    parallel_map(fill, split(x.size, x.size // _TILE))
    return digamma, gammaln
