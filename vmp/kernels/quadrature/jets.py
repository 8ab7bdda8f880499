"""The commonest curves of two predictors, each fused with its quadrature into one loop that vectorises along the rows.

A *jet* is a function's value with its first and second derivatives. With it, four nodes integrate a narrow Gaussian.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev
from scipy.special import erfcx

from ..compiled import inlined, kernel, read_only, vector_exp, vector_log
from ..gamma_functions import log_gamma_jet
from .thresholds import NARROWEST

_STRIP = 256  # rows, so that a strip's sums stay in the first-level cache

Jet = tuple[float, float, float, float, float, float]  # f, f_1, f_2, f_11, f_12, f_22


def _scaled_tail(t: Any) -> Any:
    x = 4 * (1 + t) / (1 - t)
    return 0.5 * erfcx(x * 0.5**0.5) * (4 + x)


# (4 + x) exp(x^2 / 2) P(Z > x), as a polynomial in (x - 4) / (x + 4), to 13 digits.
_TAIL = chebyshev.cheb2poly(chebyshev.chebinterpolate(_scaled_tail, 19)).round(14)


@inlined
def _exp(x: float) -> float:
    return vector_exp(-500.0 if x < -500.0 else (200.0 if x > 200.0 else x))


@inlined
def _softplus(x: float) -> tuple[float, float, float]:
    """With the logistic function and its complement."""
    small = _exp(-abs(x))
    larger = 1 / (1 + small)
    # The quotient puts back the digits that adding 1 rounds away.
    value = vector_log(1 + small) + (small - ((1 + small) - 1)) * larger + (x if x > 0 else 0.0)
    return value, (larger if x > 0 else small * larger), (small * larger if x > 0 else larger)


@inlined
def _located(value: float, slope: float, bend: float, score: float, rate: float) -> Jet:
    """By a location and a log sd, from a jet in the score (x - location) * rate."""
    both = bend * score + slope
    return value, -slope * rate, -slope * score, bend * rate * rate, both * rate, both * score


@inlined
def _weibull(location: float, log_sd: float, x: float, censored: float) -> Jet:
    rate, seen = _exp(-log_sd), 1 - censored
    score = (x - location) * rate
    hazard = _exp(score)
    f, f1, f2, f11, f12, f22 = _located(seen * score - hazard, seen - hazard, -hazard, score, rate)
    return f - seen * log_sd, f1, f2 - seen, f11, f12, f22


@inlined
def _normal_survival(mean: float, log_sd: float, x: float, _: float) -> Jet:
    rate = _exp(-log_sd)
    score = max((x - mean) * rate, -40.0)
    inverse, ratio = 1 / (abs(score) + 4), 0.0
    for power in range(19, -1, -1):
        ratio = ratio * (1 - 8 * inverse) + _TAIL[power]
    ratio, half_square = ratio * inverse, 0.5 * score * score
    bell = _exp(-half_square) if score < 0 else 1.0
    tail = 1 - ratio * bell if score < 0 else ratio
    hazard = bell / tail * 0.3989422804014327
    bend = -1.0 if score > 1e4 else hazard * (score - hazard)
    return _located(vector_log(tail) - (0.0 if score < 0 else half_square), -hazard, bend, score, rate)


@inlined
def _negative_binomial(log_mean: float, log_dispersion: float, x: float, _: float) -> Jet:
    odds, dispersion = log_mean - log_dispersion, _exp(log_dispersion)
    soft, share, rest = _softplus(odds)
    slope, bend = x * rest - dispersion * share, -(x + dispersion) * share * rest
    own, cross = dispersion * soft, dispersion * share
    return x * (odds - soft) - own, slope, -slope - own, bend, -bend - cross, bend + 2 * cross - own


@inlined
def _zero_inflated_poisson(log_rate: float, logits: float, x: float, _: float) -> Jet:
    rate, (soft, share, rest) = _exp(log_rate), _softplus(logits)
    gain, extra, counted = _softplus(logits + rate)
    extra, counted = (0.0, 1.0) if x > 0 else (extra, counted)
    value = x * log_rate - rate if x > 0 else (logits if logits + rate > 40 else gain - rate)
    doubt, slope = extra * counted * (rate < 400), -rate * counted
    return value - soft, x + slope, extra - share, slope + doubt * rate * rate, doubt * rate, doubt - share * rest


@inlined
def _beta(logits: float, log_precision: float, first: float, second: float) -> Jet:
    odds, precision = _exp(logits), _exp(log_precision)
    rest = 1 / (1 + odds)
    a, b = precision * odds * rest, precision * rest
    (log_a, digamma_a, trigamma_a), (log_b, digamma_b, trigamma_b) = log_gamma_jet(a), log_gamma_jet(b)
    log_total, digamma, trigamma = log_gamma_jet(precision)
    by_a, by_b, rate = first + digamma - digamma_a, second + digamma - digamma_b, a * rest
    f1, f2 = rate * (by_a - by_b), a * by_a + b * by_b
    f11 = f1 * (2 * rest - 1) - rate * rate * (trigamma_a + trigamma_b)
    f12 = f1 - rate * (a * trigamma_a - b * trigamma_b)
    f22 = f2 + precision * precision * trigamma - a * a * trigamma_a - b * b * trigamma_b
    return (a - 1) * first + (b - 1) * second + log_total - log_a - log_b, f1, f2, f11, f12, f22


@inlined
def _ordered_logit(half: float, offset: float, above: float, below: float) -> Jet:
    (under, low, over_low), (over, high, under_high) = _softplus(-half - offset), _softplus(offset - half)
    low, high = above * low, below * high
    first, second = low * over_low, high * under_high
    past, inner = min(half - NARROWEST, 0.0), above * below
    mass = 1 - _exp(-2 * (half - past))
    slope = inner * (2 / mass - 2)
    bend = -2 * slope / mass
    value = inner * vector_log(mass) + past * (slope + 0.5 * past * bend) - above * under - below * over
    return value, low + high + slope + past * bend, low - high, bend - first - second, second - first, -first - second


@kernel
def _load(strip: np.ndarray, arrays: tuple[np.ndarray, ...], start: int, count: int) -> None:
    """With √2 times the Cholesky factor in place of the covariances, and then zeros for the sums."""
    for k in range(7):
        step = min(len(arrays[k]) - 1, 1)
        given, own = arrays[k][step * start :], strip[k * _STRIP :]
        for n in range(count):
            own[n] = given[n] if step else given[0]
    for n in range(count):
        first = np.sqrt(2 * max(strip[n + 2 * _STRIP], 0.0))
        shared = 2 * strip[n + 3 * _STRIP] / first if first > 1e-6 else 0.0
        strip[n + 2 * _STRIP], strip[n + 3 * _STRIP] = first, shared
        strip[n + 4 * _STRIP] = np.sqrt(max(2 * strip[n + 4 * _STRIP] - shared * shared, 0.0))
    for n in range(7 * _STRIP, 13 * _STRIP):
        strip[n] = 0.0


@kernel
def _store(strip: np.ndarray, result: np.ndarray, start: int, count: int) -> None:
    for k in range(7):
        own, sums = result[k, start:], strip[(7 + k - (k > 4)) * _STRIP :]  # the mixed derivative is stored twice
        for n in range(count):
            own[n] = 0.25 * sums[n]


@inlined
def _integrated(jet, arrays, strip: np.ndarray, result: np.ndarray) -> None:  # type: ignore[no-untyped-def]
    """Nodes lie √2 sds to either side along each axis, which is exact for a cubic.

    The `strip` holds 13 rows at fixed offsets, which shows the compiler that none overlap.
    """
    for start in range(0, result.shape[1], _STRIP):
        count = min(_STRIP, result.shape[1] - start)
        _load(strip, arrays, start, count)
        for along, across in ((1.0, 0.0), (-1.0, 0.0), (0.0, 1.0), (0.0, -1.0)):
            for n in range(count):
                one = strip[n] + along * strip[n + 2 * _STRIP]
                other = strip[n + _STRIP] + along * strip[n + 3 * _STRIP] + across * strip[n + 4 * _STRIP]
                f, f1, f2, f11, f12, f22 = jet(one, other, strip[n + 5 * _STRIP], strip[n + 6 * _STRIP])
                strip[n + 7 * _STRIP] += f
                strip[n + 8 * _STRIP] += f1
                strip[n + 9 * _STRIP] += f2
                strip[n + 10 * _STRIP] += f11
                strip[n + 11 * _STRIP] += f12
                strip[n + 12 * _STRIP] += f22
        _store(strip, result, start, count)


def expected(name: str, arrays: Iterable[np.ndarray], size: int) -> np.ndarray:
    """From two means, three covariances and two known values, each of length `size` or 1.

    The result is (7, size): the expectations of the value, the gradient and the Hessian.
    """
    result = np.empty((7, size))
    globals()[name](tuple(map(read_only, arrays)), np.empty(13 * _STRIP), result)
    return result


@kernel
def weibull(arrays: tuple[np.ndarray, ...], strip: np.ndarray, result: np.ndarray) -> None:
    _integrated(_weibull, arrays, strip, result)


@kernel
def normal_survival(arrays: tuple[np.ndarray, ...], strip: np.ndarray, result: np.ndarray) -> None:
    _integrated(_normal_survival, arrays, strip, result)


@kernel
def negative_binomial(arrays: tuple[np.ndarray, ...], strip: np.ndarray, result: np.ndarray) -> None:
    _integrated(_negative_binomial, arrays, strip, result)


@kernel
def zero_inflated_poisson(arrays: tuple[np.ndarray, ...], strip: np.ndarray, result: np.ndarray) -> None:
    _integrated(_zero_inflated_poisson, arrays, strip, result)


@kernel
def beta(arrays: tuple[np.ndarray, ...], strip: np.ndarray, result: np.ndarray) -> None:
    _integrated(_beta, arrays, strip, result)


@kernel
def ordered_logit(arrays: tuple[np.ndarray, ...], strip: np.ndarray, result: np.ndarray) -> None:
    _integrated(_ordered_logit, arrays, strip, result)
