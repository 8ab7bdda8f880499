"""The Gaussian family, over a scalar or over an array of any shape."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import erfinv

from ..kernels import linalg
from ..kernels.roots import square_root
from ..kernels.special import LOG_2PI
from .base import NARROW, Belief, Family, Natural, Shape, Statistics, each, identity, plate_total, scipy_stats, sum_last
from .domains import REAL
from .elliptical import Ellipsoid, uncorrelated


def _has_room(new: Any, other: Any) -> bool:
    """Whether to add to a new array in place. A large one takes longer to allocate than to fill."""
    is_large = type(new) is type(other) is np.ndarray and new.size > 2**16 and new.dtype == other.dtype
    return is_large and np.broadcast_shapes(new.shape, other.shape) == new.shape


@dataclass(frozen=True)
class Gaussian(Family):
    """Statistics: "x"; "square", elementwise; and "outer", of shape (*shape, *shape)."""

    shape: Shape = ()
    support = REAL

    @property
    def statistics(self) -> Statistics:
        elementwise: Statistics = {"x": identity, "square": np.square}
        return {**elementwise, "outer": self._outer} if self.shape else elementwise

    def statistic_shape(self, name: str) -> Shape:
        return self.shape * 2 if name == "outer" else self.shape  # an example's "outer" may be too large to make

    @property
    def neutral(self) -> Natural:
        return {"x": np.zeros(self.shape), "square": np.full(self.shape, -0.5)}

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    def flat(self, array: np.ndarray, copies: int = 1) -> np.ndarray:
        """(..., *shape) to (..., size); with two copies, (..., *shape, *shape) to (..., size, size)."""
        if len(self.shape) == 1:
            return array
        return array.reshape(array.shape[: array.ndim - copies * len(self.shape)] + (self.size,) * copies)

    def unflat(self, array: np.ndarray, copies: int = 1) -> np.ndarray:
        return array if len(self.shape) == 1 else array.reshape(array.shape[:-copies] + self.shape * copies)

    def _outer(self, values: np.ndarray) -> np.ndarray:
        return self.unflat(linalg.outer(self.flat(values)), 2)

    def precision(self, natural: Natural) -> np.ndarray:
        """The precision matrices (..., size, size) that natural parameters stand for."""
        parts = []
        if "outer" in natural:
            quadratic = self.flat(natural["outer"], 2)
            parts.append(np.negative(summed := quadratic + quadratic.mT, out=summed))
        if "square" in natural:
            square = self.flat(natural["square"])
            if parts and _has_room(parts[0], square[..., None]):
                np.einsum("...ii->...i", parts[0])[...] -= 2 * square
            else:
                parts.append(square[..., None] * (-2 * np.eye(self.size)))
        return sum(parts[1:], parts[0])

    def curvature(self, natural: Natural) -> np.ndarray:
        """The diagonal of `precision`, (..., *shape)."""
        if "outer" not in natural:
            return -2 * natural["square"]
        return -2 * (natural.get("square", 0.0) + self.unflat(linalg.diagonal(self.flat(natural["outer"], 2))))

    def near(self, values: np.ndarray, prior: Any) -> Natural:
        precision = NARROW**2 / prior.var
        return {"x": precision * values, "square": -0.5 * precision}

    def belief(self, natural: Natural) -> "GaussianBelief":
        if "outer" not in natural:
            variance = -0.5 / natural["square"]
            return DiagonalGaussian(self, natural["x"] * variance, variance)
        return self.from_information(self.flat(natural["x"]), self.precision(natural))

    def from_information(self, linear: np.ndarray, precision: np.ndarray) -> "FullGaussian":
        """From precision times mean (..., size) and precision (..., size, size)."""
        covariance, logdet = linalg.invert(precision)
        return FullGaussian(self, self.unflat(linalg.apply(covariance, linear)), covariance, precision, logdet)

    def from_covariance(self, location: np.ndarray, covariance: np.ndarray) -> "FullGaussian":
        """From the mean (..., *shape) and the covariance (..., size, size)."""
        precision, logdet = linalg.invert(covariance)
        return FullGaussian(self, location, covariance, precision, -logdet)


def tangents(
    mean: np.ndarray, covariance: np.ndarray, linear: np.ndarray, precision: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The changes of a mean (..., D) and a covariance, from those of precision times mean and of the precision.

    The changes have one more axis in front.
    """

    def times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        if matrices.ndim > 2 and matrices.shape[-3] == 1:  # rows that share a matrix make one product
            return vectors @ matrices[..., 0, :, :].mT
        return (matrices @ vectors[..., None])[..., 0]

    return times(covariance[None], linear - times(precision, mean[None])), -covariance @ precision @ covariance


@dataclass(eq=False)
class GaussianBelief(Belief):
    """Held as mean and covariance: raw second moments would lose the covariance's digits."""

    location: np.ndarray

    @property
    def mean(self) -> np.ndarray:
        return self.location

    @property
    def cov(self) -> np.ndarray:
        """(*plates, *shape, *shape)."""
        return self.family.unflat(self.family.flat(self.var)[..., None] * np.eye(self.family.size), 2)

    def expect(self, statistic: str) -> np.ndarray:
        if statistic == "x":
            return self.location
        spread = self.var if statistic == "square" else self.cov
        squares = self.family.statistics[statistic](self.location)
        return np.add(squares, spread, out=squares) if _has_room(squares, spread) else squares + spread

    def expect_total(self, statistic: str, plates: Shape, over: tuple[int, ...]) -> np.ndarray:
        if statistic != "outer" or not over or len(over) < len(plates):
            return super().expect_total(statistic, plates, over)
        rows = plate_total(self.location, plates, ()).reshape(-1, self.family.size)
        cov = self.cov
        sharing = len(rows) // max(1, math.prod(cov.shape[: len(plates)]))
        return self.family.unflat(rows.T @ rows, 2) + sharing * cov.sum(over)

    def coordinates(self) -> Any:
        return scipy_stats().norm(self.location, np.sqrt(self.var))

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        half_width = np.sqrt(2 * self.var) * erfinv(level)
        return self.location - half_width, self.location + half_width

    def log_normalizer(self) -> np.ndarray:
        return -self.log_density(np.zeros(self.family.shape))

    def shifted(self, offset: np.ndarray) -> Self:
        return replace(self, location=self.location + offset)

    @abstractmethod
    def full(self) -> "FullGaussian": ...


@dataclass(eq=False)
class DiagonalGaussian(GaussianBelief):
    """A scalar, or an array whose coordinates no factor couples."""

    variance: np.ndarray

    @property
    def var(self) -> np.ndarray:
        return self.variance

    @property
    def params(self) -> dict[str, Any]:
        return {"mean": self.location, "precision": 1 / self.variance}

    def natural(self) -> Natural:
        return {"x": self.location / self.variance, "square": -0.5 / self.variance}

    def _total(self, array: np.ndarray) -> np.ndarray:
        return sum_last(array, len(self.family.shape))

    def entropy_over_base(self) -> np.ndarray:
        return 0.5 * self._total(np.log(self.variance) + (LOG_2PI + 1))

    def kl(self, other: GaussianBelief) -> np.ndarray:
        if isinstance(other, FullGaussian):
            return self.full().kl(other)
        ratio = self.variance / other.var
        return 0.5 * self._total((self.location - other.location) ** 2 / other.var + (ratio - 1 - np.log(ratio)))

    def log_density(self, values: np.ndarray) -> np.ndarray:
        return -0.5 * self._total((values - self.location) ** 2 / self.variance + np.log(self.variance) + LOG_2PI)

    def log_density_of_seen(self, values: np.ndarray) -> np.ndarray:
        return uncorrelated(values, self.family.shape, self.location, self.variance)

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return self.location + np.sqrt(self.variance) * rng.standard_normal(size)

    def to_scipy(self) -> Any:
        return self.coordinates()

    def full(self) -> "FullGaussian":
        variance, eye = self.family.flat(self.variance)[..., None], np.eye(self.family.size)
        logdet = -self._total(np.log(self.variance))
        return FullGaussian(self.family, self.location, eye * variance, eye / variance, logdet)


@dataclass(eq=False)
class DenseGaussian(GaussianBelief):
    covariance: np.ndarray  # (*plates, size, size)

    @property
    def var(self) -> np.ndarray:
        return self.family.unflat(linalg.diagonal(self.covariance))

    @property
    def cov(self) -> np.ndarray:
        return self.family.unflat(self.covariance, 2)


@dataclass(eq=False)
class FullGaussian(DenseGaussian):
    """`precision` is (*plates, size, size), and `logdet` is its own."""

    precision: np.ndarray
    logdet: np.ndarray

    @property
    def params(self) -> dict[str, Any]:
        return {"mean": self.location, "precision": self.family.unflat(self.precision, 2)}

    def natural(self) -> Natural:
        linear = linalg.apply(self.precision, self.family.flat(self.location))
        return {"x": self.family.unflat(linear), "outer": self.family.unflat(-0.5 * self.precision, 2)}

    def entropy_over_base(self) -> np.ndarray:
        return 0.5 * (self.family.size * (LOG_2PI + 1) - self.logdet)

    def _mahalanobis(self, values: np.ndarray) -> np.ndarray:
        deviation = self.family.flat(values - self.location)
        return np.einsum("...i,...i->...", deviation, linalg.apply(self.precision, deviation))

    def kl(self, other: GaussianBelief) -> np.ndarray:
        full = other.full()
        trace = np.einsum("...ij,...ij->...", full.precision - self.precision, self.covariance)
        return 0.5 * (full._mahalanobis(self.location) + (trace + (self.logdet - full.logdet)))

    def log_density(self, values: np.ndarray) -> np.ndarray:
        return 0.5 * (self.logdet - self.family.size * LOG_2PI - self._mahalanobis(values))

    @cached_property
    def _ellipsoid(self) -> Ellipsoid:
        return Ellipsoid(self.family.flat(self.location), self.covariance)

    def log_density_of_seen(self, values: np.ndarray) -> np.ndarray:
        return self._ellipsoid.log_density(self.family.flat(values))

    def given_seen(self, values: np.ndarray) -> "FullGaussian":
        given = self._ellipsoid.given(self.family.flat(values))
        return self.family.from_covariance(self.family.unflat(given.centre), given.matrix)

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        noise = self.family.flat(rng.standard_normal(size))
        try:
            root = np.linalg.cholesky(self.covariance)
        except np.linalg.LinAlgError:  # a chain's step may have no noise in some directions
            root = square_root(self.covariance).root
        if root.size and math.prod(root.shape[:-2]) == 1:  # one matrix product serves every draw
            noise = (noise.reshape(-1, root.shape[-1]) @ root.reshape(root.shape[-2:]).T).reshape(noise.shape)
        else:
            noise = np.einsum("...ij,...j->...i", root, noise)
        return self.location + self.family.unflat(noise)

    def to_scipy(self) -> Any:
        means = self.family.flat(self.location)
        return each(scipy_stats().multivariate_normal, means.shape[:-1], means, self.covariance)

    def full(self) -> "FullGaussian":
        return self
