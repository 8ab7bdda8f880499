"""A count with extra zeros."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .base import Shape
from .derived import Altered


@dataclass(eq=False)
class Inflated(Altered):
    """`share` is the probability of an extra zero, (*plates, *value)."""

    share: np.ndarray

    @property
    def mean(self) -> np.ndarray:
        return (1 - self.share) * self.inner.mean

    @property
    def var(self) -> np.ndarray:
        return (1 - self.share) * (self.inner.var + self.share * self.inner.mean**2)

    def cdf(self, values: np.ndarray) -> np.ndarray:
        return self.share * (values >= 0) + (1 - self.share) * self.frozen.cdf(values)

    def ppf(self, levels: Any) -> np.ndarray:
        rest = np.maximum(levels - self.share, 0.0) / np.maximum(1 - self.share, 1e-300)
        return np.maximum(self.frozen.ppf(rest), 0.0)

    def logpmf(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.logaddexp(np.log(self.share * (values == 0)), np.log1p(-self.share) + self.frozen.logpmf(values))

    def pmf(self, values: np.ndarray) -> np.ndarray:
        return np.exp(self.logpmf(values))

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return self.inner.draw(rng, size) * (rng.random(size) >= self.share)
