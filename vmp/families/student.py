"""Student's t: the marginal of a Gaussian that is joint with its precision."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import stdtrit

from ..kernels import linalg
from .base import Shape, Summary, central_ends, each, scipy_stats
from .elliptical import Ellipsoid, uncorrelated
from .gaussian import Gaussian


@dataclass(eq=False)
class Student(Summary):
    """Uncorrelated coordinates. All three arrays broadcast to (*plates, *shape)."""

    df: np.ndarray
    location: np.ndarray
    scale: np.ndarray

    @staticmethod
    def correlated(family: Gaussian, df: np.ndarray, location: np.ndarray, matrix: np.ndarray) -> "Student":
        flat = family.flat(matrix, 2)
        return CorrelatedStudent(family, df, location, family.unflat(np.sqrt(linalg.diagonal(flat))), flat)

    @property
    def params(self) -> dict[str, Any]:
        return {"df": np.broadcast_to(self.df, self.location.shape), "mean": self.location, "scale": self.scale}

    @property
    def mean(self) -> np.ndarray:
        return self.location

    @property
    def _inflation(self) -> np.ndarray:
        return np.divide(self.df, self.df - 2, out=np.full(self.df.shape, np.inf), where=self.df > 2)

    @property
    def var(self) -> np.ndarray:
        return self.scale**2 * self._inflation

    @property
    def cov(self) -> np.ndarray:
        diagonal = np.eye(self.family.size, dtype=bool)
        return self.family.unflat(np.where(diagonal, self.family.flat(self.var)[..., None], 0.0), 2)

    def shifted(self, offset: np.ndarray) -> Self:
        return replace(self, location=self.location + offset)

    def to_scipy(self) -> Any:
        return scipy_stats().t(self.df, self.location, self.scale)

    coordinates = to_scipy

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        return central_ends(lambda p: self.location + self.scale * stdtrit(self.df, p), level)

    def log_density_of_seen(self, values: np.ndarray) -> np.ndarray:
        return uncorrelated(values, self.family.shape, self.location, self.scale**2, self.df)

    def _noise(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return self.scale * rng.standard_normal(size)

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        shared = size[: len(size) - self.df.ndim] + self.df.shape  # coordinates that share a precision
        return self.location + self._noise(rng, size) * np.sqrt(self.df / rng.chisquare(self.df, shared))


@dataclass(eq=False)
class CorrelatedStudent(Student):
    """`matrix` is the scale matrix, (*plates, size, size), and `df` is one per element."""

    matrix: np.ndarray

    @property
    def params(self) -> dict[str, Any]:
        df = self.df.reshape(self.df.shape[: self.df.ndim - len(self.family.shape)])
        return {"df": df, "mean": self.location, "scale": self.family.unflat(self.matrix, 2)}

    @property
    def cov(self) -> np.ndarray:
        inflation = self._inflation.reshape(self.params["df"].shape + (1, 1))
        return self.family.unflat(self.matrix * np.where(self.matrix == 0, 0.0, inflation), 2)

    @cached_property
    def _ellipsoid(self) -> Ellipsoid:
        return Ellipsoid(self.family.flat(self.location), self.matrix, self.params["df"])

    def log_density_of_seen(self, values: np.ndarray) -> np.ndarray:
        return self._ellipsoid.log_density(self.family.flat(values))

    def given_seen(self, values: np.ndarray) -> Student:
        given: Any = self._ellipsoid.given(self.family.flat(values))
        return self.correlated(self.family, given.df[..., None], self.family.unflat(given.centre), given.matrix)

    def _noise(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        noise = self.family.flat(rng.standard_normal(size))
        return self.family.unflat(np.einsum("...ij,...j->...i", np.linalg.cholesky(self.matrix), noise))

    def to_scipy(self) -> Any:
        df = self.params["df"]
        return each(scipy_stats().multivariate_t, df.shape, self.family.flat(self.location), self.matrix, df)
