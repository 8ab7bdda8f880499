"""The distribution of Huang and Wand (2013) over a precision matrix: a Gamma mixture of Wisharts."""

from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln

from ..kernels import linalg, special
from .base import Shape
from .derived import Derived, central


def log_constant(df: np.ndarray, order: int) -> np.ndarray:
    """That of the density with an identity scale."""
    half = 0.5 * (df + order - 1)
    return order * (half * np.log(df) + gammaln(half + 0.5) - gammaln(0.5)) - special.log_multigamma(half, order=order)


@dataclass(eq=False)
class HuangWandDistribution(Derived):
    """`df` is (...), and `scale` is (..., D, D)."""

    df: np.ndarray
    scale: np.ndarray

    @property
    def mean(self) -> np.ndarray:
        """There is none, since an sd can be as near to zero as one likes."""
        return np.where(np.eye(self.family.order), np.inf, np.nan) + 0 * self.scale

    var = mean

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        weights = 2 * self.df[..., None] * np.maximum(rng.standard_gamma(0.5, size[:-1]), 1e-12)
        order, inverse = self.family.order, np.linalg.inv(self.scale)
        unit = self.family.from_scatter(self.df + (order - 1), weights[..., None] * np.eye(order)).draw(rng, size)
        return inverse.mT @ unit @ inverse

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        return central(self.draw(np.random.default_rng(0), (10_000, *self.scale.shape)), level)

    def log_density(self, values: np.ndarray) -> np.ndarray:
        df, order = self.df, self.family.order
        tails = np.log1p(df[..., None] * linalg.diagonal(self.scale.mT @ values @ self.scale)).sum(-1)
        volume = (df + order - 1) * np.linalg.slogdet(self.scale)[1] + 0.5 * (df - 2) * special.logdet(values)
        return log_constant(df, order) + volume - 0.5 * (df + order) * tails
