"""A belief with its mean kept and its variances replaced, as linear response asks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from scipy.special import betaincinv, gammaincinv

from ..kernels import linalg
from .base import Shape, Summary, central_ends, scipy_stats
from .beta import Beta, BetaBelief
from .correlated import CorrelatedGaussian
from .dirichlet import Dirichlet
from .gamma import Gamma, GammaBelief
from .gaussian import DiagonalGaussian, Gaussian
from .partly_observed import PartlyObserved
from .stick_breaking import StickBreaking
from .student import Student
from .wishart import Wishart

PROPORTIONS = Beta | Dirichlet | StickBreaking
_LEAST_SHAPE = 0.25  # under it, nearly all of a Gamma's or a Beta's mass is at an end of its support
_SHARP = 0.1  # a variance over the squared mean, under which any positive belief is near a Gamma


def can_widen(own: Any) -> bool:
    own = own.belief if isinstance(own, PartlyObserved) else own
    if isinstance(own.family, Gamma):
        return isinstance(own, GammaBelief) or bool((own.var < _SHARP * own.mean**2).all())
    return isinstance(own.family, Gaussian | Wishart | PROPORTIONS)


def widest(family: Any, mean: np.ndarray) -> np.ndarray:
    """The largest variance at which a coordinate with this mean still has a proper interval."""
    if isinstance(family, PROPORTIONS):
        return mean * (1 - mean) / (1 + _LEAST_SHAPE / np.minimum(mean, 1 - mean))
    if isinstance(family, Gaussian):
        return np.full(mean.shape, np.inf)
    return (linalg.outer(linalg.diagonal(mean)) if isinstance(family, Wishart) else mean**2) / _LEAST_SHAPE


def beta_shapes(mean: np.ndarray, var: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    total = np.maximum(mean * (1 - mean) / np.maximum(var, 1e-300) - 1, 1e-10)
    return np.maximum(mean * total, 1e-300), np.maximum((1 - mean) * total, 1e-300)


def widened(own: Any, var: np.ndarray, cov: np.ndarray | None, noise: Any) -> Summary:
    """`own` with the variances (*plates, *value).

    Gaussians also take each element's `cov` (*plates, size, size), and the joint `noise` of a `CorrelatedGaussian`.
    """
    family = own.family
    if isinstance(own, PartlyObserved):
        return replace(own, belief=widened(own.belief, np.where(var > 0, var, own.belief.var), cov, noise))
    mean = np.broadcast_to(own.mean, var.shape)
    if isinstance(family, Gamma):
        return GammaBelief(family, mean**2 / var, mean / var)
    if isinstance(family, Beta):
        return BetaBelief(family, *beta_shapes(mean, var))
    if not isinstance(family, Gaussian):
        return Widened(family, own, var)
    if not isinstance(own, Student):
        return DiagonalGaussian(family, mean, var) if cov is None else CorrelatedGaussian(family, mean, cov, noise)
    share = np.where(finite := np.isfinite(var), own.scale**2 / own.var, 1.0)  # of a variance, that is the scale's
    if cov is None or not hasattr(own, "matrix"):
        return Student(family, own.df, mean, np.where(finite, np.sqrt(var * share), own.scale))
    matrix = np.where(family.flat(finite)[..., None], cov * family.flat(share)[..., None], own.matrix)
    return Student.correlated(family, own.df, mean, matrix)


@dataclass(eq=False)
class Widened(Summary):
    """Proportions or a precision matrix. No member of the family has these variances, so `params` stay its `own`."""

    own: Any
    variance: np.ndarray

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        return replace(self, own=self.own.map(function), variance=function(self.variance))

    @property
    def params(self) -> dict[str, Any]:
        return self.own.params

    @property
    def mean(self) -> np.ndarray:
        return np.broadcast_to(self.own.mean, self.variance.shape)

    @property
    def var(self) -> np.ndarray:
        return self.variance

    def coordinates(self) -> Any:
        """Betas; or shifted Gammas with a Wishart's skew, which on its diagonal are plain Gammas."""
        if not isinstance(self.family, Wishart):
            return scipy_stats().beta(*beta_shapes(self.mean, self.var))
        return scipy_stats().pearson3(self._skew(), self.mean, np.sqrt(self.var))

    def _skew(self) -> np.ndarray:
        unit = np.sqrt(linalg.outer(linalg.diagonal(self.mean)))
        r = self.mean / unit
        return (2 * r**3 + 6 * r) / (1 + r**2) ** 2 * np.sqrt(self.var) / unit

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        if not isinstance(self.family, Wishart):
            return central_ends(partial(betaincinv, *beta_shapes(self.mean, self.var)), level)
        skew = np.copysign(np.maximum(np.abs(skew := self._skew()), 1e-4), skew)
        shape, scale = 4 / skew**2, 0.5 * skew * np.sqrt(self.var)
        return central_ends(
            lambda p: self.mean + scale * (gammaincinv(shape, np.where(skew > 0, p, 1 - p)) - shape), level
        )

    def _nearest(self) -> Any:
        """The member with this mean whose variances are right on average."""
        ratio = (self.own.var + 1e-300) / (self.var + 1e-300)
        if isinstance(self.family, Wishart):
            df = np.maximum(self.own.df * linalg.diagonal(ratio).mean(-1), self.family.order - 0.9)
            return self.family.from_scatter(df, self.own.scatter * (df / self.own.df)[..., None, None])
        return self.family.belief({"log": self.own.natural()["log"] * (ratio * self.mean).sum(-1, keepdims=True)})

    def to_scipy(self) -> Any:
        return self._nearest().to_scipy()

    def log_density(self, values: np.ndarray) -> np.ndarray:
        return self._nearest().log_density(values)

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return self._nearest().draw(rng, size)
