"""What a censored variable shows, whose mass beyond two bounds sits at them; and a truncated one, which has none."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from ..kernels.quadrature.laws import log_difference, recorded_ends
from ..kernels.quadrature.tilted import truncated
from .base import Shape, scipy_stats, sum_last
from .derived import Altered, SciPyDistribution

Ends = tuple[np.ndarray, np.ndarray]


def _between(frozen: Any, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """By the tail that keeps its digits."""
    under = frozen.cdf(low)
    return np.where(under > 0.5, frozen.sf(low) - frozen.sf(high), frozen.cdf(high) - under)


def _log_between(frozen: Any, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return log_difference(*((frozen.logcdf(end), frozen.logsf(end)) for end in (low, high)))


def _student(power: int, ends: Ends, df: np.ndarray) -> np.ndarray:
    df = np.where((df == 1) | (df == 2), df - 1e-7, df)  # where the formula is 0 / 0
    frozen = scipy_stats().t(df)
    if not power:
        return _between(frozen, *ends)
    low, high = (
        np.where(
            np.isinf(x),
            np.where(df > power, 0.0, x ** (power - 1) * np.inf),
            x ** (power - 1) * (df + x * x) * frozen.pdf(x),
        )
        for x in ends
    )
    return (low - high + (power - 1) * df * _between(frozen, *ends)) / (df - power)


def _gamma(power: Any, ends: Ends, a: Any) -> np.ndarray:
    return special.poch(a, power) * _between(scipy_stats().gamma(a + power), *ends)


def _beta(power: int, ends: Ends, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return special.poch(a, power) / special.poch(a + b, power) * _between(scipy_stats().beta(a + power, b), *ends)


def _log_normal(power: int, ends: Ends, s: np.ndarray) -> np.ndarray:
    low, high = (np.log(np.maximum(end, 0.0)) / s - power * s for end in ends)
    return np.exp(0.5 * (power * s) ** 2 + truncated(*np.broadcast_arrays(low, high)).log_normalizer)


def _weibull(power: int, ends: Ends, c: np.ndarray) -> np.ndarray:
    return _gamma(power / c, (np.maximum(ends[0], 0.0) ** c, np.maximum(ends[1], 0.0) ** c), 1.0)


# By SciPy's name, the integral of x**power times the standard density between two ends.
_PARTIAL_MOMENTS: dict[str, Callable[..., np.ndarray]] = {
    "t": _student,
    "gamma": _gamma,
    "beta": _beta,
    "lognorm": _log_normal,
    "weibull_min": _weibull,
}


@np.errstate(all="ignore")
def _within(frozen: Any, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The probability between two bounds, and the mean and the variance there."""
    if isinstance(frozen, Restricted):
        mass, mean, var = _within(frozen.frozen, *map(frozen.clip, (lower, upper)))
        return mass / np.exp(frozen.log_mass), mean, var
    shapes = SciPyDistribution(None, frozen).params
    centre, scale = shapes.pop("loc", 0.0), shapes.pop("scale", 1.0)
    ends: Any = np.broadcast_arrays((lower - centre) / scale, (upper - centre) / scale)
    if frozen.dist.name == "norm":
        log_mass, mean, var = truncated(*ends)
        mass = np.exp(log_mass)
    else:
        mass, first, second = (_PARTIAL_MOMENTS[frozen.dist.name](power, ends, **shapes) for power in range(3))
        # Where the probability underflows, all of it is at the end that is nearer the bulk.
        mean = np.where(mass > 0, first / mass, np.clip(frozen.dist.median(**shapes), *ends))
        var = np.where(mass > 0, np.where(np.isinf(second), np.inf, second / mass - mean * mean), 0.0)
    return mass, np.clip(centre + scale * mean, lower, upper), scale * scale * np.maximum(var, 0.0)


@dataclass(eq=False)
class _Bounded(Altered):
    """`lower` and `upper` are (*plates, *value), and may be infinite."""

    lower: np.ndarray
    upper: np.ndarray

    def clip(self, values: np.ndarray) -> np.ndarray:
        return np.clip(values, self.lower, self.upper)

    @cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        return _within(self.frozen, self.lower, self.upper)[1:]

    @property
    def mean(self) -> np.ndarray:
        return self._moments[0]

    @property
    def var(self) -> np.ndarray:
        return self._moments[1]


class Restricted(_Bounded):
    """A distribution given that it lies between the bounds."""

    @cached_property
    @np.errstate(all="ignore")
    def log_mass(self) -> np.ndarray:
        return _log_between(self.frozen, self.lower, self.upper)

    @np.errstate(all="ignore")
    def logcdf(self, values: np.ndarray) -> np.ndarray:
        return np.fmax(_log_between(self.frozen, self.lower, self.clip(values)) - self.log_mass, -np.inf)

    @np.errstate(all="ignore")
    def logsf(self, values: np.ndarray) -> np.ndarray:
        return np.fmax(_log_between(self.frozen, self.clip(values), self.upper) - self.log_mass, -np.inf)

    def cdf(self, values: np.ndarray) -> np.ndarray:
        return np.exp(self.logcdf(values))

    def sf(self, values: np.ndarray) -> np.ndarray:
        return np.exp(self.logsf(values))

    def logpdf(self, values: np.ndarray) -> np.ndarray:
        return np.where(values == self.clip(values), self.frozen.logpdf(values) - self.log_mass, -np.inf)

    def pdf(self, values: np.ndarray) -> np.ndarray:
        return np.exp(self.logpdf(values))

    def ppf(self, levels: Any) -> np.ndarray:
        frozen, mass = self.frozen, np.exp(self.log_mass)
        quantiles = frozen.ppf((under := frozen.cdf(self.lower)) + levels * mass)
        if (under > 0.5).any():
            quantiles = np.where(under > 0.5, frozen.isf(frozen.sf(self.upper) + (1 - levels) * mass), quantiles)
        return self.clip(quantiles if (mass > 0).all() else np.where(mass > 0, quantiles, self.mean))

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return self.ppf(rng.random(size))


@dataclass(eq=False)
class Clipped(_Bounded):
    """`event` and `until` say how the values that it scores were recorded, as they do for `Censored`."""

    event: np.ndarray
    until: np.ndarray

    @property
    def _is_bounded(self) -> bool:
        return bool(np.isfinite(self.lower).any() or np.isfinite(self.upper).any())

    @cached_property
    @np.errstate(all="ignore")
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        if not self._is_bounded:
            return self.inner.mean, self.inner.var
        mass, centre, var = _within(self.frozen, self.lower, self.upper)
        first, second = np.zeros(()), np.where(mass > 0, mass * var, 0.0)
        for end, tail in ((self.lower, self.frozen.cdf), (self.upper, self.frozen.sf)):
            gap = np.where(np.isfinite(end - centre), end - centre, 0.0)
            first, second = first + (share := tail(end) * gap), second + share * gap
        return self.clip(centre + first), np.maximum(second - first**2, 0.0)

    def cdf(self, values: np.ndarray) -> np.ndarray:
        return np.where(values < self.lower, 0.0, np.where(values < self.upper, self.frozen.cdf(values), 1.0))

    def ppf(self, levels: Any) -> np.ndarray:
        return self.clip(self.frozen.ppf(levels))

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return self.clip(self.inner.draw(rng, size))

    @np.errstate(all="ignore")
    def log_density_of_seen(self, values: np.ndarray) -> np.ndarray:
        """A censored value has the probability of its interval."""
        low, high = recorded_ends(values, self.lower, self.upper, self.event, self.until)
        logs = self.frozen.logpdf(values)
        if (low < high).any():
            logs = np.where(low < high, _log_between(self.frozen, low, high), logs)
        return sum_last(np.where(np.isnan(values), 0.0, logs), len(self.family.shape))
