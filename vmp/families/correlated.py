"""The marginal of a Gaussian variable whose elements are correlated under q."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from .base import Natural, Shape
from .gaussian import DenseGaussian, DiagonalGaussian, FullGaussian, GaussianBelief


@dataclass(eq=False)
class CorrelatedGaussian(DenseGaussian):
    """Reads as each element's own Gaussian, and is drawn jointly: `noise(rng, n)` gives n draws, less the mean."""

    noise: Callable[[np.random.Generator, int], np.ndarray]

    def arrays(self) -> dict[str, np.ndarray]:
        return {"location": self.location, "covariance": self.covariance}

    def element(self, position: int) -> Self:
        return replace(super().element(position), noise=lambda rng, samples: self.noise(rng, samples)[:, position])

    @cached_property
    def _alone(self) -> GaussianBelief:
        if not self.family.shape:
            return DiagonalGaussian(self.family, self.location, self.var)
        return self.family.from_covariance(self.location, self.covariance)

    @property
    def params(self) -> dict[str, Any]:
        with np.errstate(divide="ignore"):  # an observed step has no spread
            return self._alone.params

    def natural(self) -> Natural:
        return self._alone.natural()

    def log_density(self, values: np.ndarray) -> np.ndarray:
        return self._alone.log_density(values)

    def log_density_of_seen(self, values: np.ndarray) -> np.ndarray:
        return self._alone.log_density_of_seen(values)

    def full(self) -> FullGaussian:
        return self._alone.full()

    def to_scipy(self) -> Any:
        return self._alone.to_scipy()

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        samples = math.prod(size[: len(size) - self.location.ndim])
        return self.location + self.noise(rng, samples).reshape(size)
