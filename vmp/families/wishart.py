"""The Wishart family."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from scipy.special import digamma, gammainc, gammaincinv, gammaln, ndtr, ndtri

from ..kernels import linalg, special
from .base import NARROW, Belief, Family, Natural, Shape, each, identity, scipy_stats
from .domains import POSITIVE_DEFINITE
from .mixture import solve_quantile

_LOG_2 = float(np.log(2))
_LOG_PI = float(np.log(np.pi))
_CORRELATIONS, _SCORES = np.linspace(0, 1, 17), np.linspace(-4.8, 4.8, 33)


@cache
def _half_steps(order: int) -> np.ndarray:
    return 0.5 * np.arange(order)


@dataclass(frozen=True)
class Wishart(Family):
    """A positive definite matrix with `order` rows."""

    order: int
    support = POSITIVE_DEFINITE
    statistics = {"x": identity, "logdet": special.logdet}

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", (self.order, self.order))

    @property
    def neutral(self) -> Natural:
        return {"x": -0.5 * (self.order + 1) * np.eye(self.order), "logdet": np.zeros(())}

    def near(self, values: np.ndarray, prior: Any) -> Natural:
        logdet = np.full(values.shape[:-2], 0.5 * (NARROW - self.order - 1))
        return {"x": -0.5 * NARROW * linalg.invert(values)[0], "logdet": logdet}

    def belief(self, natural: Natural) -> "WishartBelief":
        return self.from_scatter(2 * natural["logdet"] + (self.order + 1), -(natural["x"] + natural["x"].mT))

    def from_scatter(self, df: np.ndarray, scatter: np.ndarray) -> "WishartBelief":
        """From degrees of freedom (...) and the inverse of the scale (..., D, D)."""
        scale, logdet = linalg.invert(scatter)
        half = 0.5 * df
        halves = half[..., None] - _half_steps(self.order)
        halves[halves <= 0] = np.nan
        log_volume = self.order * _LOG_2 - logdet
        constant = 0.25 * self.order * (self.order - 1) * _LOG_PI
        normalizer = half * log_volume + linalg.sum_rows(gammaln(halves)) + constant
        return WishartBelief(self, df, scale, scatter, linalg.sum_rows(digamma(halves)) + log_volume, normalizer)


def _entry_quantiles(df: np.ndarray, level: float) -> np.ndarray:
    """(df, correlations r): those of (1 + r) X - (1 - r) Y, for two Gammas of shape df / 2, by quadrature over Y."""
    shape, r = df[:, None] / 2, _CORRELATIONS[:-1]
    others, weights = gammaincinv(shape, ndtr(_SCORES))[:, None], special.softmax(-0.5 * _SCORES**2)[0]

    def cdf(at: np.ndarray) -> np.ndarray:
        reach = (at[..., None] + (1 - r[:, None]) * others) / (1 + r[:, None])
        return gammainc(shape[..., None], np.maximum(reach, 0.0)) @ weights

    sd = np.sqrt(2 * shape * (1 + r**2))
    inner = solve_quantile(cdf, level, 2 * shape * r + ndtri(level) * sd, sd, False)
    return np.hstack([inner, 2 * gammaincinv(shape, level)])


@dataclass(eq=False)
class WishartBelief(Belief):
    df: np.ndarray
    scale: np.ndarray
    scatter: np.ndarray
    expected_logdet: np.ndarray
    normalizer: np.ndarray

    @property
    def params(self) -> dict[str, Any]:
        return {"df": self.df, "scale": self.scale}

    @property
    def mean(self) -> np.ndarray:
        return self.df[..., None, None] * self.scale

    @property
    def var(self) -> np.ndarray:
        return self.df[..., None, None] * (self.scale**2 + linalg.outer(linalg.diagonal(self.scale)))

    def expect(self, statistic: str) -> np.ndarray:
        return self.mean if statistic == "x" else self.expected_logdet

    def natural(self) -> Natural:
        return {"x": -0.5 * self.scatter, "logdet": 0.5 * (self.df - (self.family.order + 1))}

    def log_normalizer(self) -> np.ndarray:
        return self.normalizer

    def entropy_over_base(self) -> np.ndarray:
        order = self.family.order
        return self.normalizer + 0.5 * (order * self.df - (self.df - (order + 1.0)) * self.expected_logdet)

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        order = self.family.order  # Bartlett's decomposition
        lengths = np.sqrt(rng.chisquare(self.df[..., None] - np.arange(order), size[:-1]))
        triangle = np.tril(rng.standard_normal(size), -1) + lengths[..., None] * np.eye(order)
        root = np.linalg.cholesky(self.scale) @ triangle
        return root @ root.mT

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        """An entry's distribution, in the units of its row and column, depends only on df and on their correlation."""
        units = linalg.outer(np.sqrt(linalg.diagonal(self.scale)))
        distinct, which = np.unique(self.df, return_inverse=True)
        lower, upper = (_entry_quantiles(distinct, tail) for tail in ((1 - level) / 2, (1 + level) / 2))
        places = np.minimum(np.abs(correlations := self.scale / units), 1.0) * (len(_CORRELATIONS) - 1)
        below, rows = np.minimum(places.astype(np.intp), len(_CORRELATIONS) - 2), which.reshape(*self.df.shape, 1, 1)
        low, high = (x[rows, below] + (places - below) * np.diff(x)[rows, below] for x in (lower, upper))
        return units * np.where(correlations < 0, -high, low), units * np.where(correlations < 0, -low, high)

    def to_scipy(self) -> Any:
        return each(scipy_stats().wishart, self.df.shape, self.df, self.scale)
