"""The marginals of a conditioned fit: an average of whole distributions, and a table of quantiles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import ndtr, ndtri

from ..errors import ModelError
from ..kernels import linalg
from ..kernels.special import LOG_2PI
from .base import Belief, Shape, Summary, central_ends, sum_last
from .beta import Beta
from .categorical import Discrete
from .derived import Derived, Probabilities, central
from .dirichlet import Dirichlet
from .gamma import Gamma, GammaBelief
from .gaussian import DiagonalGaussian, Gaussian, GaussianBelief
from .mixture import log_sum, solve_quantile
from .partly_observed import PartlyObserved
from .wishart import Wishart

SCORES = np.linspace(-4.5, 4.5, 181)  # the probits at which quantiles are tabulated
_ENTRIES = 2**22  # of the draws behind an interval that has no distribution function


class Matched(Derived):
    """Its `params` are those of the member of its family with the same mean and variance."""

    def matched(self) -> Any:
        family, mean, var = self.family, self.mean, self.var
        if isinstance(family, Gaussian):
            cov = getattr(self, "cov", None) if family.shape else None
            if cov is None:
                return DiagonalGaussian(family, mean, var)
            return family.from_covariance(mean, family.flat(cov, 2))
        if isinstance(family, Gamma):
            return GammaBelief(family, mean**2 / var, mean / var)
        if isinstance(family, Wishart):
            df = np.maximum((2 * linalg.diagonal(mean) ** 2 / linalg.diagonal(var)).mean(-1), family.order - 0.9)
            return family.from_scatter(df, df[..., None, None] * linalg.invert(mean)[0])
        if isinstance(family, Beta):
            total = mean * (1 - mean) / var - 1
            return family.belief({"log": mean * total, "log1m": (1 - mean) * total})
        if isinstance(family, Discrete):
            return Probabilities(family, self.probs)  # type: ignore[attr-defined]
        return self._otherwise()

    def _otherwise(self) -> Any:
        raise ModelError("no named distribution has its moments. Use .mean, .sd, .interval() or .sample().")

    @property
    def params(self) -> dict[str, Any]:
        return self.matched().params

    def to_scipy(self) -> Any:
        return self.matched().to_scipy()


def averaged(weights: np.ndarray, parts: Sequence[Any]) -> Summary:
    """The mixture of like distributions, with weights that add up to 1."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if all(isinstance(part, PartlyObserved) for part in parts):
        return replace(first, belief=averaged(weights, [part.belief for part in parts]))
    return Averaged(first.family, weights, parts)


@dataclass(eq=False)
class Averaged(Matched):
    """One of `parts` holds for all the plate elements at once. `sampler(n, rng)` draws, where the parts cannot."""

    weights: np.ndarray
    parts: Sequence[Any]
    sampler: Callable[[int, np.random.Generator], np.ndarray] | None = None

    def _average(self, quantity: Callable[[Any], Any]) -> Any:
        return sum(weight * quantity(part) for weight, part in zip(self.weights, self.parts))

    def _otherwise(self) -> Any:
        """Of a family with no such match, the member with the parts' average natural parameters."""
        members = [part.matched() if isinstance(part, Matched) else part for part in self.parts]
        if not all(isinstance(member, Belief) for member in members):
            return super()._otherwise()
        each = [member.natural() for member in members]
        return self.family.belief({key: sum(w * x[key] for w, x in zip(self.weights, each)) for key in each[0]})

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        return replace(self, parts=[part.map(function) for part in self.parts], sampler=None)

    @cached_property
    def mean(self) -> np.ndarray:
        return self._average(lambda part: part.mean)

    @cached_property
    def var(self) -> np.ndarray:
        return self._average(lambda part: part.var + (part.mean - self.mean) ** 2)

    def _outer(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        own = self.family.shape
        return left.reshape(left.shape + (1,) * len(own)) * np.expand_dims(
            right, tuple(range(-2 * len(own), -len(own)))
        )

    @property
    def cov(self) -> np.ndarray:
        return self._average(lambda part: part.cov + self._outer(*[np.asarray(part.mean - self.mean)] * 2))

    @property
    def probs(self) -> np.ndarray:
        return self._average(lambda part: part.probs)

    @property
    def most_probable_path(self) -> np.ndarray:
        if isinstance(self.family, Gaussian) and hasattr(self.parts[0], "most_probable_path"):
            return self.mean
        return self.parts[int(self.weights.argmax())].most_probable_path

    def pairwise_along(self, previous: np.ndarray) -> np.ndarray:
        """`pairwise` of a chain whose steps follow those at the positions `previous`."""
        if isinstance(self.family, Discrete):
            return self._average(lambda part: _pairwise(part, previous))
        own = len(self.family.shape)
        later = (previous != np.arange(len(previous))).reshape(-1, *(1,) * own)

        def moment(part: Any) -> np.ndarray:
            offset = (part.mean - self.mean) * 1.0
            return _pairwise(part, previous) + self._outer(offset.take(previous, -1 - own) * later, offset)

        return self._average(moment)

    def log_density_of_seen(self, values: np.ndarray) -> np.ndarray:
        logs = [np.log(weight) + part.log_density_of_seen(values) for weight, part in zip(self.weights, self.parts)]
        return log_sum(np.stack(np.broadcast_arrays(*logs)))

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        if self.sampler is not None:
            return self.sampler(size[0], rng)
        counts = rng.multinomial(size[0], self.weights)
        return rng.permutation(np.concatenate([x.draw(rng, (n, *size[1:])) for x, n in zip(self.parts, counts) if n]))

    def coordinates(self) -> Any:
        if all(isinstance(part, GaussianBelief) for part in self.parts):
            arrays = np.broadcast_arrays(*(x for part in self.parts for x in (part.mean, part.var)))
            return Normals(self.weights, np.stack(arrays[::2], -1), np.sqrt(np.stack(arrays[1::2], -1)))
        return _Weighted(self.weights, [part.coordinates() for part in self.parts])

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(self.family, Discrete):
            return Probabilities(self.family, self.probs).interval(level)
        try:
            whole = getattr(each := self.coordinates(), "is_whole", False)
            each.cdf(np.asarray(0.0 * np.nan_to_num(self.mean)))
        except (ModelError, AttributeError, ValueError, TypeError):
            count = int(np.clip(_ENTRIES // max(np.size(self.mean), 1), 1000, 40_000))
            return central(self.draw(np.random.default_rng(0), (count, *np.shape(self.mean))), level)
        heaviest = np.array(self.parts[int(self.weights.argmax())].interval(level), dtype=np.float64)
        with np.errstate(all="ignore"):
            lower, upper = (
                solve_quantile(each.cdf, tail, start + np.zeros(np.shape(self.mean)), np.ptp(heaviest, 0) / 2, whole)
                for tail, start in zip(((1 - level) / 2, (1 + level) / 2), heaviest)
            )
        return lower, upper


def _pairwise(part: Any, previous: np.ndarray) -> np.ndarray:
    return part.pairwise_along(previous) if isinstance(part, Averaged) else part.pairwise


class _Weighted:
    """As much of a SciPy distribution as intervals and pictures need."""

    def __init__(self, weights: np.ndarray, members: list[Any]) -> None:
        self._pairs = list(zip(weights, members))
        self.is_whole = all(getattr(x, "is_whole", hasattr(getattr(x, "dist", x), "pmf")) for x in members)

    def cdf(self, at: np.ndarray) -> Any:
        return sum(weight * member.cdf(at) for weight, member in self._pairs)

    def pdf(self, at: np.ndarray) -> Any:
        return sum(weight * member.pdf(at) for weight, member in self._pairs)

    def pmf(self, at: np.ndarray) -> Any:
        return sum(weight * member.pmf(at) for weight, member in self._pairs)


@dataclass
class Normals:
    """The same for Gaussians, along a last axis."""

    weights: np.ndarray
    means: np.ndarray
    sds: np.ndarray

    def _scores(self, at: np.ndarray) -> np.ndarray:
        return (np.asarray(at)[..., None] - self.means) / np.maximum(self.sds, 1e-300)

    def cdf(self, at: np.ndarray) -> np.ndarray:
        return np.vecdot(ndtr(self._scores(at)), self.weights)

    def pdf(self, at: np.ndarray) -> np.ndarray:
        return np.vecdot(np.exp(-0.5 * (self._scores(at) ** 2 + LOG_2PI)) / self.sds, self.weights)


@dataclass(eq=False)
class Tabulated(Matched):
    """Each coordinate's quantiles (..., SCORES), as logs where it is `logged`, with its exact mean and variance.

    Between and beyond the table, those are linear in the probit.
    """

    location: np.ndarray
    variance: np.ndarray
    table: np.ndarray
    logged: np.ndarray
    covariance: np.ndarray | None = None

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        return Summary.map(self, function)

    @property
    def mean(self) -> np.ndarray:
        return self.location

    @property
    def var(self) -> np.ndarray:
        return self.variance

    @property
    def cov(self) -> np.ndarray:
        if self.covariance is None:
            raise AttributeError("cov")
        return self.covariance

    def _otherwise(self) -> Any:
        if not isinstance(self.family, Dirichlet):
            return super()._otherwise()
        total = (self.mean * (1 - self.mean)).sum(-1) / self.var.sum(-1) - 1
        return self.family.belief({"log": self.mean * total[..., None]})

    def coordinates(self) -> Self:
        return self

    def _segment(self, position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The table at some positions, and its slope by the probit from there."""
        table = np.broadcast_to(self.table, (*position.shape, len(SCORES)))
        low, high = (np.take_along_axis(table, position[..., None] + i, -1)[..., 0] for i in (0, 1))
        return low, (high - low) / (SCORES[1] - SCORES[0])

    def ppf(self, level: Any) -> np.ndarray:
        score = ndtri(level) + np.zeros(self.location.shape)
        position = np.asarray(np.clip(np.searchsorted(SCORES, score) - 1, 0, len(SCORES) - 2))
        low, slope = self._segment(position)
        value = low + slope * (score - SCORES[position])
        return np.where(self.logged, np.exp(value * self.logged), value)

    def _score(self, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The probit of some values, and the log of its derivative."""
        with np.errstate(all="ignore"):
            value = np.where(self.logged, np.log(np.maximum(at, 1e-300)), at)
            position = np.asarray(np.clip((self.table <= value[..., None]).sum(-1) - 1, 0, len(SCORES) - 2))
            low, slope = self._segment(position)
            slope = np.maximum(slope, 1e-150)
            return SCORES[position] + (value - low) / slope, -np.log(slope) - value * self.logged

    def cdf(self, at: np.ndarray) -> np.ndarray:
        return ndtr(self._score(at)[0])

    def logpdf(self, at: np.ndarray) -> np.ndarray:
        score, log_slope = self._score(at)
        return np.where(self.logged & (at <= 0), -np.inf, log_slope - 0.5 * (score**2 + LOG_2PI))

    def pdf(self, at: np.ndarray) -> np.ndarray:
        return np.exp(self.logpdf(at))

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        return central_ends(self.ppf, level)

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return self.matched().draw(rng, size) if self.family.support.ndim else self.ppf(rng.random(size))

    def log_density_of_seen(self, values: np.ndarray) -> np.ndarray:
        """Of a vector or a matrix, with its coordinates' dependence left out."""
        if self.family.support.ndim:
            return self.matched().log_density_of_seen(values)
        missing = np.isnan(values)
        logs = np.where(missing, 0.0, self.logpdf(np.where(missing, self.location, values)))
        return sum_last(logs, len(self.family.shape))
