"""The Dirichlet family."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import digamma, gammaln

from ..kernels import linalg, special
from .base import NARROW, Belief, Natural, Shape, Vectors, each, scipy_stats
from .domains import OPEN_SIMPLEX


class Dirichlet(Vectors):
    """A vector of `size` probabilities that sum to 1."""

    support = OPEN_SIMPLEX
    statistics = {"log": special.log}
    base = {"log": -1.0}

    @property
    def neutral(self) -> Natural:
        return {"log": np.ones(self.size)}

    def near(self, values: np.ndarray, prior: Any) -> Natural:
        return {"log": NARROW * values}

    def belief(self, natural: Natural) -> "DirichletBelief":
        return DirichletBelief(self, natural["log"])


@dataclass(eq=False)
class DirichletBelief(Belief):
    concentration: np.ndarray

    @cached_property
    def _total(self) -> np.ndarray:
        return linalg.sum_rows(self.concentration)[..., None]

    @cached_property
    def _moment_and_normalizer(self) -> tuple[np.ndarray, np.ndarray]:
        logs, log_gammas = special.digamma_and_gammaln(self.concentration)
        total = linalg.sum_rows(self.concentration)
        logs -= digamma(total)[..., None]
        normalizer = linalg.sum_rows(log_gammas) - gammaln(total)
        return logs, normalizer if self.concentration.min(initial=1.0) > 0 else normalizer * np.nan

    @property
    def mean(self) -> np.ndarray:
        return self.concentration / self._total

    @property
    def var(self) -> np.ndarray:
        return (1 - (mean := self.mean)) * mean / (self._total + 1)

    @property
    def cov(self) -> np.ndarray:
        mean = self.mean
        return (mean[..., None] * np.eye(self.family.size) - linalg.outer(mean)) / (self._total[..., None] + 1)

    def expect(self, statistic: str) -> np.ndarray:
        return self._moment_and_normalizer[0]

    def natural(self) -> Natural:
        return {"log": self.concentration}

    def log_normalizer(self) -> np.ndarray:
        return self._moment_and_normalizer[1]

    def entropy_over_base(self) -> np.ndarray:
        logs, normalizer = self._moment_and_normalizer
        return normalizer - np.einsum("...k,...k->...", self.concentration, logs)

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        # Gamma draws in log space: small concentrations would all underflow to zero.
        logs = np.log(rng.standard_gamma(self.concentration + 1, size))
        return special.softmax(logs - rng.standard_exponential(size) / self.concentration)[0]

    def coordinates(self) -> Any:
        return scipy_stats().beta(self.concentration, np.maximum(self._total - self.concentration, 1e-300))

    def to_scipy(self) -> Any:
        return each(scipy_stats().dirichlet, self.concentration.shape[:-1], self.concentration)
