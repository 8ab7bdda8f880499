"""A Gaussian joint with its own precision: the Normal-Gamma and Normal-Wishart beliefs.

Their statistics are the precision's own, and the Gaussian's multiplied by the precision:
"scaled x", "scaled square" and "scaled outer". Under a Wishart L these are L x and x' L x.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from ..kernels import linalg
from ..kernels.special import LOG_2PI
from .base import Natural, Shape, with_ndim
from .gamma import Gamma, GammaBelief
from .gaussian import FullGaussian, Gaussian, GaussianBelief
from .student import Student
from .wishart import Wishart, WishartBelief

SCALED = "scaled "


@dataclass(eq=False)
class NormalGamma:
    """q(t) q(x | t), where `conditional` is x given t = 1.

    The precision's arrays have as many axes as the Gaussian's, of length 1 where they share one t.
    `copies` is the full shape of x, and `shared` lists the axes along which one t serves.
    """

    precision: GammaBelief
    conditional: GaussianBelief
    copies: Shape
    shared: tuple[int, ...]

    @classmethod
    def from_natural(cls, family: Gaussian, natural: Natural, copies: Shape, shared: tuple[int, ...]) -> Self:
        inner = {name.removeprefix(SCALED): value for name, value in natural.items() if name.startswith(SCALED)}
        conditional = family.belief(inner)
        explained = np.broadcast_to(inner["x"] * conditional.location, copies).sum(shared, keepdims=True)
        count = np.prod([copies[axis] for axis in shared])
        own = {"x": natural["x"] + 0.5 * explained, "log": natural["log"] - 0.5 * count}
        return cls(Gamma().belief(own), conditional, copies, shared)

    def natural(self) -> Natural:
        inner = self.conditional.natural()
        explained = np.broadcast_to(inner["x"] * self.location, self.copies).sum(self.shared, keepdims=True)
        count = np.prod([self.copies[axis] for axis in self.shared])
        own = {"x": -self.precision.rate - 0.5 * explained, "log": self.precision.shape + 0.5 * count}
        return own | {SCALED + name: value for name, value in inner.items()}

    @property
    def location(self) -> np.ndarray:
        return self.conditional.location

    def shifted(self, offset: np.ndarray) -> Self:
        return replace(self, conditional=self.conditional.shifted(offset))

    def narrowed(self, location: np.ndarray) -> Self:
        family = self.conditional.family
        narrow = family.belief(family.near(location, self.conditional))
        return replace(self, conditional=narrow.full() if isinstance(self.conditional, FullGaussian) else narrow)

    def curvature(self) -> np.ndarray:
        return self.precision.mean / self.conditional.var

    def expect(self, statistic: str) -> np.ndarray:
        if not statistic.startswith(SCALED):
            return self.precision.expect(statistic)
        name = statistic.removeprefix(SCALED)
        at_location = self.conditional.family.statistics[name](self.location)
        moment = with_ndim(self.precision.mean, at_location.ndim) * at_location
        if name == "x":
            return moment
        return moment + (self.conditional.var if name == "square" else self.conditional.cov)

    def _by_coordinate(self, per_element: np.ndarray) -> np.ndarray:
        return with_ndim(per_element, len(self.copies)) / self.conditional.family.size

    def _total(self, of_precision: np.ndarray, by_coordinate: np.ndarray) -> np.ndarray:
        """Adds the shares of the coordinates of x to the precision that serves them."""
        return of_precision + np.broadcast_to(by_coordinate, self.copies).sum(self.shared, keepdims=True)

    def entropy_over_base(self) -> np.ndarray:
        inner = self._by_coordinate(self.conditional.entropy_over_base()) - 0.5 * self.precision.expect("log")
        return self._total(self.precision.entropy_over_base(), inner)

    def kl(self, other: Self) -> np.ndarray:
        stretched = other.location + np.sqrt(self.precision.mean) * (self.location - other.location)
        inner = replace(self.conditional, location=stretched).kl(other.conditional)
        return self._total(self.precision.kl(other.precision), self._by_coordinate(inner))

    def marginal(self) -> Student:
        family, spread = self.conditional.family, 1 / self.precision.mean
        df = 2 * self.precision.shape
        if isinstance(self.conditional, FullGaussian):
            matrix = self.conditional.cov * with_ndim(spread, self.conditional.cov.ndim)
            return Student.correlated(family, df, self.location, matrix)
        return Student(family, df, self.location, np.sqrt(self.conditional.var * spread))


@dataclass(eq=False)
class NormalWishart:
    """q(L) q(x | L), where x has mean `location` (..., D) and precision `strength` (...) times L."""

    precision: WishartBelief
    location: np.ndarray
    strength: np.ndarray

    @classmethod
    def from_natural(cls, family: Wishart, natural: Natural) -> Self:
        strength, linear = -2 * natural[SCALED + "outer"], natural[SCALED + "x"]
        location = linear / strength[..., None]
        half = natural["x"] + (0.5 * linear)[..., :, None] * location[..., None, :]
        return cls(family.from_scatter(2 * natural["logdet"] + family.order, -(half + half.mT)), location, strength)

    def natural(self) -> Natural:
        linear = self.strength[..., None] * self.location
        return {
            "x": -0.5 * (self.precision.scatter + linear[..., :, None] * self.location[..., None, :]),
            "logdet": 0.5 * (self.precision.df - self.location.shape[-1]),
            SCALED + "x": linear,
            SCALED + "outer": -0.5 * self.strength,
        }

    def shifted(self, offset: np.ndarray) -> Self:
        return replace(self, location=self.location + offset)

    def narrowed(self, location: np.ndarray) -> Self:
        return replace(self, location=location, strength=np.maximum(self.strength, 100.0))

    def curvature(self) -> np.ndarray:
        return (self.strength * self.precision.df)[..., None] * linalg.diagonal(self.precision.scale)

    def _mahalanobis(self, vectors: np.ndarray) -> np.ndarray:
        return self.precision.df * np.einsum("...i,...ij,...j->...", vectors, self.precision.scale, vectors)

    @cached_property
    def _moments(self) -> Natural:
        mean = self.precision.mean
        linear = (mean @ self.location[..., None])[..., 0]
        quadratic = linalg.sum_rows(linear * self.location) + self.location.shape[-1] / self.strength
        return {"x": mean, SCALED + "x": linear, SCALED + "outer": quadratic}

    def expect(self, statistic: str) -> np.ndarray:
        return self.precision.expected_logdet if statistic == "logdet" else self._moments[statistic]

    def entropy_over_base(self) -> np.ndarray:
        inner = self.location.shape[-1] * (LOG_2PI + 1 - np.log(self.strength)) - self.precision.expected_logdet
        return self.precision.entropy_over_base() + 0.5 * inner

    def kl(self, other: Self) -> np.ndarray:
        ratio = other.strength / self.strength
        spread = self.location.shape[-1] * (ratio - 1 - np.log(ratio))
        shift = other.strength * self._mahalanobis(self.location - other.location)
        return self.precision.kl(other.precision) + 0.5 * (spread + shift)

    def marginal(self) -> Student:
        order = self.location.shape[-1]
        df = self.precision.df - order + 1
        matrix = self.precision.scatter / (self.strength * df)[..., None, None]
        return Student.correlated(Gaussian((order,)), df[..., None], self.location, matrix)


ScaledGaussian = NormalGamma | NormalWishart
