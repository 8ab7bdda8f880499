"""The families of positive numbers: the Gamma, and its extension by further statistics."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.special import gammaincinv, zeta

from ..errors import ModelError
from ..kernels import special
from ..kernels.quadrature import gamma_moments
from ..kernels.quadrature.grids import Densities
from .base import NARROW, UNNAMED, Belief, Family, Natural, Shape, central_ends, identity, scipy_stats, sum_last
from .domains import NOT_NEGATIVE
from .powers import LOG_SQUARE, is_further, of_log, power_of

GEOMETRIC = "geometric"  # exp(E[log x]), which bounds the log of a sum of rates
_TAME = 10.0  # the least precision of log x in a starting belief


@dataclass(frozen=True)
class Gamma(Family):
    """Positive numbers, elementwise over any shape.

    q is a Gamma if its messages are in x and log x alone. An sd, or a `HalfNormal`, gets others too: see `TiltedGamma`.
    """

    shape: Shape = ()
    support = NOT_NEGATIVE
    statistics = {"x": identity, "log": special.log}
    base = {"log": -1.0}

    @property
    def neutral(self) -> Natural:
        return {"x": -np.ones(self.shape), "log": np.ones(self.shape)}

    def near(self, values: np.ndarray, prior: Any) -> Natural:
        return {"x": -NARROW / values, "log": np.full(values.shape, NARROW)}

    def belief(self, natural: Natural) -> Any:
        if len(natural) > 2:
            return self.receiving(natural).belief(natural)
        return GammaBelief(self, np.where(natural["log"] > 0, natural["log"], np.nan), -natural["x"])

    def has(self, statistic: str) -> bool:
        return statistic in self.statistics or is_further(statistic)

    def statistic_shape(self, name: str) -> Shape:
        return self.shape

    def receiving(self, statistics: Collection[str]) -> "Gamma":
        further = tuple(sorted(filter(is_further, statistics)))
        return TiltedGamma(self.shape, further) if further else self


def _of_value(statistic: str, values: np.ndarray) -> np.ndarray:
    return of_log(statistic)(special.log(values))


@dataclass(frozen=True)
class TiltedGamma(Gamma):
    """The exponential family whose statistics are a Gamma's and some `further` ones, such as x**-2.

    It holds the exact coordinate update of any positive variable. Its normaliser is by quadrature in log x.
    """

    further: tuple[str, ...] = ()

    @property
    def statistics(self) -> Any:  # type: ignore[override]
        return Gamma.statistics | {name: partial(_of_value, name) for name in self.further}

    @property
    def names(self) -> tuple[str, ...]:
        return ("log", "x", *self.further)

    @property
    def neutral(self) -> Natural:
        return self._padded({name: _TAME * value for name, value in super().neutral.items()})

    def near(self, values: np.ndarray, prior: Any) -> Natural:
        return self._padded(super().near(values, prior))

    def _padded(self, natural: Natural) -> Natural:
        return {name: natural[name] if name in natural else np.zeros(self.shape) for name in self.names}

    def belief(self, natural: Natural) -> Any:
        if not set(natural) <= set(self.names):  # as in a file that has left out some factors with their data
            return self.receiving({*natural, *self.names}).belief(natural)
        parts = self._padded(natural).values()
        weights = np.empty((*np.broadcast(*parts).shape, len(parts)))
        for position, part in enumerate(parts):
            weights[..., position] = part
        found = self.densities(weights).summaries().reshape(*weights.shape[:-1], len(self.names) + 5)
        return TiltedGammaBelief(self, weights, found[..., :-5], *[found[..., i] for i in range(-5, 0)])

    def densities(self, weights: np.ndarray) -> Densities:
        """Those of log x, at natural parameters (..., statistics)."""
        return Densities([of_log(name) for name in self.names], weights.reshape(-1, len(self.names)))


@dataclass(eq=False)
class GammaBelief(Belief):
    shape: np.ndarray
    rate: np.ndarray

    @cached_property
    def _special(self) -> tuple[np.ndarray, np.ndarray]:
        return special.digamma_and_gammaln(self.shape)

    @property
    def mean(self) -> np.ndarray:
        return self.shape / self.rate

    @property
    def var(self) -> np.ndarray:
        return self.mean / self.rate

    def expect(self, statistic: str) -> np.ndarray:
        if statistic == GEOMETRIC:
            return _geometric(self)
        if is_further(statistic):
            return further_moment(statistic, self.mean, self.expect("log"))[0]
        return self.mean if statistic == "x" else self._special[0] - np.log(self.rate)

    def natural(self) -> Natural:
        return {"x": -self.rate, "log": self.shape}

    def log_normalizer(self) -> np.ndarray:
        return sum_last(self._special[1] - self.shape * np.log(self.rate), len(self.family.shape))

    def entropy_over_base(self) -> np.ndarray:
        digamma, gammaln = self._special
        entropy = np.where(self.rate > 0, gammaln + self.shape * (1 - digamma), np.nan)
        return sum_last(entropy, len(self.family.shape))

    @property
    def log_sd(self) -> np.ndarray:
        return np.sqrt(zeta(2, self.shape))

    def log_quantiles(self, levels: np.ndarray) -> np.ndarray:
        """Those of log x, at levels (m, *plates, *value)."""
        return np.log(np.maximum(gammaincinv(self.shape, levels), 1e-100) / self.rate)

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        return central_ends(lambda p: gammaincinv(self.shape, p) / self.rate, level)

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return rng.standard_gamma(self.shape, size) / self.rate

    def to_scipy(self) -> Any:
        return scipy_stats().gamma(self.shape, scale=1 / self.rate)


def _geometric(belief: Belief) -> np.ndarray:
    return np.exp(np.maximum(belief.expect("log"), -300.0))  # two must multiply without underflow


def further_moment(statistic: str, mean: np.ndarray, mean_log: np.ndarray) -> list[np.ndarray]:
    """A further statistic's expectation under a Gamma, and its derivatives by E[x] and E[log x]."""
    if statistic == LOG_SQUARE:
        return gamma_moments.log_square(mean, mean_log)
    return gamma_moments.power(power_of(statistic) or 0.0, mean, mean_log)


@dataclass(eq=False)
class TiltedGammaBelief(Belief):
    """`weights` and `moments` are (..., statistics). The other fields describe the density of log x."""

    weights: np.ndarray
    moments: np.ndarray
    low: np.ndarray
    high: np.ndarray
    normalizer: np.ndarray
    log_entropy: np.ndarray
    log_sd: np.ndarray

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.natural())

    @property
    def mean(self) -> np.ndarray:
        return self.expect("x")

    @cached_property
    def var(self) -> np.ndarray:  # type: ignore[override]
        return self.power_moments(1.0)[1]

    def expect(self, statistic: str) -> np.ndarray:
        if statistic in self.family.names:
            return self.moments[..., self.family.names.index(statistic)]
        if statistic == LOG_SQUARE:
            return self.expect("log") ** 2 + self.log_sd**2
        return _geometric(self) if statistic == GEOMETRIC else self.power_moments(power_of(statistic) or 0.0)[0]

    @np.errstate(all="ignore")
    def power_moments(self, power: float) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the variance of x**power, on a grid that reaches as far as its square does."""
        found, tilt = np.empty((2, self.low.size)), 2 * power * np.eye(len(self.family.names))[0]
        for rows, part in self.family.densities(self.weights).parts():
            low, high = Densities(part.curves, part.weights + tilt).ends()
            ends = np.fmin(low, self.low.reshape(-1)[rows]), np.fmax(high, self.high.reshape(-1)[rows])
            points, logs = part.grid(*ends)
            shares, values = np.exp(logs), np.exp(power * points)
            mean = (shares * values).sum(1)
            found[:, rows] = mean, np.where(np.isnan(low), np.inf, (shares * (values - mean[:, None]) ** 2).sum(1))
        return found[0].reshape(self.low.shape), found[1].reshape(self.low.shape)

    def natural(self) -> Natural:
        return {name: self.weights[..., i] for i, name in enumerate(self.family.names)}

    def tamed(self) -> Natural:
        power = np.maximum(_TAME * self.log_sd**2, 1.0)
        return {name: power * weight for name, weight in self.natural().items()}

    def log_normalizer(self) -> np.ndarray:
        return sum_last(self.normalizer, len(self.family.shape))

    def entropy_over_base(self) -> np.ndarray:
        return sum_last(self.log_entropy, len(self.family.shape))

    def coordinate_logs(self, values: np.ndarray) -> np.ndarray:
        logs = np.log(values)
        exponent = sum(weight * of_log(name)(logs) for name, weight in self.natural().items())
        return np.where(values > 0, exponent - logs - self.normalizer, -np.inf)

    def standardized_change(self, other: Any) -> np.ndarray:
        """Of log x."""
        moves = np.maximum(abs(self.expect("log") - other.expect("log")), abs(self.log_sd - other.log_sd))
        return moves / np.maximum(self.log_sd, other.log_sd)

    def log_quantiles(self, levels: np.ndarray) -> np.ndarray:
        """Those of log x, at levels (m, *plates, *value)."""
        full = self.expanded(levels.shape[1:])
        flat = levels.reshape(len(levels), full.low.size).T
        return (
            self.family.densities(full.weights)
            .quantiles(full.low.ravel(), full.high.ravel(), flat)
            .T.reshape(levels.shape)
        )

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        lower, upper = np.exp(self.log_quantiles(np.add.outer([0.5 - level / 2, 0.5 + level / 2], 0 * self.low)))
        return lower, upper

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        cut = len(size) - self.low.ndim
        return np.exp(self.log_quantiles(rng.random((math.prod(size[:cut]), *size[cut:])))).reshape(size)

    def to_scipy(self) -> Any:
        raise ModelError(UNNAMED)
