"""Continuous distributions in unbounded parameters: their log densities, and the log probabilities of intervals.

The first parameter is a location, and the others are logs. Arrays broadcast, and an end may be infinite.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from ..special import LOG_2PI, gammaln
from .smooth import Curve

_TINY = 1e-280  # a probability under which a tail takes its asymptotic form


class Law(NamedTuple):
    """`density(x, *parameters)` and `tail(x, upper, *parameters)` are logs. `unit(*parameters)` is about its sd."""

    parameters: int
    density: Callable[..., np.ndarray]
    tail: Callable[..., np.ndarray]
    unit: Callable[..., np.ndarray]


def _exp(x: np.ndarray) -> np.ndarray:
    return np.exp(np.minimum(x, 200.0))


def _log_or(probability: np.ndarray, remote: Callable[[], np.ndarray]) -> np.ndarray:
    logs = np.log(probability)
    return np.where(tiny, np.fmax(remote(), -np.inf), logs) if (tiny := probability < _TINY).any() else logs


def _log_sd_unit(_: np.ndarray, log_sd: np.ndarray, *others: np.ndarray) -> np.ndarray:
    return _exp(log_sd)


def _normal(x: np.ndarray, mean: np.ndarray, log_sd: np.ndarray) -> np.ndarray:
    return -0.5 * ((x - mean) * _exp(-log_sd)) ** 2 - (log_sd + 0.5 * LOG_2PI)


def _normal_tail(x: np.ndarray, upper: bool, mean: np.ndarray, log_sd: np.ndarray) -> np.ndarray:
    return special.log_ndtr((mean - x if upper else x - mean) * _exp(-log_sd))


def _weibull(location: np.ndarray, log_sd: np.ndarray, x: np.ndarray, censored: Any) -> np.ndarray:
    score = (x - location) * _exp(-log_sd)
    return (1 - censored) * (score - log_sd) - _exp(score)


def _extreme(x: np.ndarray, location: np.ndarray, log_sd: np.ndarray) -> np.ndarray:
    """The smallest extreme value distribution, which is that of a Weibull's log."""
    return _weibull(location, log_sd, x, 0)


def _extreme_tail(x: np.ndarray, upper: bool, location: np.ndarray, log_sd: np.ndarray) -> np.ndarray:
    score = (x - location) * _exp(-log_sd)
    return -_exp(score) if upper else _log_or(-np.expm1(-_exp(score)), lambda: score)


def _log_gamma(x: np.ndarray, log_mean: np.ndarray, log_shape: np.ndarray) -> np.ndarray:
    """Of a Gamma's log."""
    shape = _exp(log_shape)
    return shape * (x - log_mean - _exp(x - log_mean)) + (shape * log_shape - special.gammaln(shape))


def _log_gamma_tail(x: np.ndarray, upper: bool, log_mean: np.ndarray, log_shape: np.ndarray) -> np.ndarray:
    shape, scaled = _exp(log_shape), _exp(x - log_mean + log_shape)

    def remote() -> np.ndarray:
        slope = scaled + 1 - shape if upper else shape - scaled * shape / (shape + 1)
        return _log_gamma(np.minimum(x, 1e30), log_mean, log_shape) - np.log(slope)

    return _log_or((special.gammaincc if upper else special.gammainc)(shape, scaled), remote)


def _log_betainc(a: np.ndarray, b: np.ndarray, x: np.ndarray) -> np.ndarray:
    def remote() -> np.ndarray:
        return a * np.log(x) + b * np.log1p(-x) - special.betaln(a, b) - np.log(a - a * x * (a + b) / (a + 1))

    return _log_or(special.betainc(a, b, x), remote)


def _student(x: np.ndarray, mean: np.ndarray, log_scale: np.ndarray, log_df: np.ndarray) -> np.ndarray:
    df, square = _exp(log_df), ((x - mean) * _exp(-log_scale)) ** 2
    constant = np.log(special.poch(0.5 * df, 0.5)) - 0.5 * np.log(np.pi * df) - log_scale
    return constant - 0.5 * (df + 1) * np.log1p(square / df)


def _student_tail(x: np.ndarray, upper: bool, mean: np.ndarray, log_scale: np.ndarray, log_df: np.ndarray) -> Any:
    df, score = _exp(log_df), (mean - x if upper else x - mean) * _exp(-log_scale)
    return _log_or(
        special.stdtr(df, score), lambda: _log_betainc(df / 2, np.array(0.5), df / (df + score**2)) - np.log(2)
    )


def _counts(logits: np.ndarray, log_precision: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    odds, precision = np.exp(np.clip(logits, -300, 300)), _exp(log_precision)
    rest = 1 / (1 + odds)
    return precision * (odds * rest), precision * rest


def _beta(x: np.ndarray, logits: np.ndarray, log_precision: np.ndarray) -> np.ndarray:
    return _beta_of_logs(logits, log_precision, np.log(x), np.log1p(-x))


def _beta_of_logs(logits: np.ndarray, log_precision: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    a, b = _counts(logits, log_precision)
    return a * first + b * second - gammaln(a) - gammaln(b) + (gammaln(_exp(log_precision)) - (first + second))


def _beta_tail(x: np.ndarray, upper: bool, logits: np.ndarray, log_precision: np.ndarray) -> np.ndarray:
    (a, b), x = _counts(logits, log_precision), np.clip(x, 0.0, 1.0)
    return _log_betainc(b, a, 1 - x) if upper else _log_betainc(a, b, x)


def _by_counts(function: Callable[..., np.ndarray], *arguments: Any) -> np.ndarray:
    *others, log_a, log_b = arguments
    return function(*others, log_a - log_b, np.logaddexp(log_a, log_b))


NORMAL = Law(2, _normal, _normal_tail, _log_sd_unit)
STUDENT = Law(3, _student, _student_tail, _log_sd_unit)
EXTREME = Law(2, _extreme, _extreme_tail, _log_sd_unit)
EXPONENTIAL = Law(1, *(partial(function, log_sd=np.zeros(1)) for function in EXTREME[1:]))
LOG_GAMMA = Law(2, _log_gamma, _log_gamma_tail, lambda _, log_shape: np.minimum(_exp(-0.5 * log_shape), 1.0))
BETA = Law(2, _beta, _beta_tail, lambda _, log_precision: np.minimum(4 * _exp(-0.5 * log_precision), 1.0))
BETA_BY_COUNTS = Law(2, *(partial(_by_counts, function) for function in BETA[1:]))

WEIBULL_DENSITY = Curve(_weibull, 2, _log_sd_unit, "weibull")  # at log x, and at whether X is only known to exceed x
BETA_DENSITY = Curve(_beta_of_logs, 2, jet="beta")  # at log x and log(1 - x)


def log_difference(low: tuple[Any, Any], high: tuple[Any, Any]) -> np.ndarray:
    """The log probability between two ends, from each one's log lower and upper tails, losing no digits."""
    is_left = high[0] < low[1]
    larger, smaller = np.where(is_left, high[0], low[1]), np.where(is_left, low[0], high[1])
    return larger + np.log(-np.expm1(np.fmin(smaller - larger, 0.0)))


def _mass(law: Law, low: np.ndarray, high: np.ndarray, *parameters: np.ndarray) -> np.ndarray:
    if (high == np.inf).all():
        return law.tail(low, True, *parameters)
    if (low == -np.inf).all():
        return law.tail(high, False, *parameters)
    return log_difference(*((law.tail(x, False, *parameters), law.tail(x, True, *parameters)) for x in (low, high)))


def _log_probability(law: Law, of_point: bool, *arrays: np.ndarray) -> np.ndarray:
    parameters, (first, *others) = arrays[: law.parameters], arrays[law.parameters :]
    logs = law.density(first, *parameters) if of_point else _mass(law, first, others.pop(0), *parameters)
    return logs - _mass(law, others[0], others[1], *parameters) if others else logs


@cache
def curve(law: Law, of_point: bool) -> Curve:
    """Of the parameters; then a point, or an interval's two ends; and then, if it is truncated, its two bounds."""
    return Curve(partial(_log_probability, law, of_point), law.parameters, law.unit)


def survival(law: Law) -> Curve:
    """`curve`, for an interval with no upper end."""
    return curve(law, False)._replace(jet="normal_survival" if law is NORMAL else None)


def recorded_ends(values: Any, lower: Any, upper: Any, event: Any, until: Any) -> tuple[np.ndarray, np.ndarray]:
    """Between what a censored value is known to lie. The two are equal where it was seen."""
    under, over = values <= lower, values >= upper
    high = np.where(over | (event == 0), np.inf, np.maximum(values, until))
    return np.where(under, -np.inf, np.minimum(values, upper)), np.where(under, lower, high)
