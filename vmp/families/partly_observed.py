"""The marginal of a variable with some entries observed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import ModelError
from ..kernels import linalg
from .base import Shape, Summary


@dataclass(eq=False)
class PartlyObserved(Summary):
    """`belief` where `free`, and exactly `values` elsewhere. An element that left the model is NaN."""

    belief: Any
    free: np.ndarray
    values: np.ndarray

    def expanded(self, plates: Shape) -> "PartlyObserved":
        return self

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "PartlyObserved":
        return PartlyObserved(self.family, self.belief.map(function), function(self.free), function(self.values))

    def element(self, position: int) -> "PartlyObserved":
        return PartlyObserved(self.family, self.belief.element(position), self.free[position], self.values[position])

    def shifted(self, offset: np.ndarray) -> "PartlyObserved":
        return replace(self, belief=self.belief.shifted(offset), values=self.values + offset)

    def _pin(self, free: np.ndarray) -> np.ndarray:
        return np.where(self.free, free, self.values)

    @property
    def params(self) -> dict[str, Any]:
        """Of the missing entries; the observed ones hold placeholders."""
        return self.belief.params

    @property
    def mean(self) -> np.ndarray:
        return self._pin(self.belief.mean)

    @property
    def var(self) -> np.ndarray:
        return np.where(self.free, self.belief.var, 0 * self.values)

    @property
    def cov(self) -> np.ndarray:
        cov, size = self.belief.cov, int(np.prod(self.family.shape))
        return cov * linalg.outer((self.free + 0 * self.values).reshape(-1, size)).reshape(cov.shape)

    @property
    def probs(self) -> np.ndarray:
        return np.where(self.free[..., None], self.belief.probs, self.family.statistics["onehot"](self.values))

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        lower, upper = self.belief.interval(level)
        return self._pin(lower), self._pin(upper)

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return self._pin(self.belief.draw(rng, size))

    def log_density_of_seen(self, values: np.ndarray) -> np.ndarray:
        return self.belief.log_density_of_seen(np.where(self.free, values, np.nan))

    def to_scipy(self) -> Any:
        raise ModelError("SciPy has no partly observed distribution. Use .mean, .sd, .interval() or .sample().")
