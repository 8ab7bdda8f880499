"""What a censored variable shows: a distribution whose mass beyond two bounds sits at them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import gammainc, ndtr, ndtri

from ..kernels.tilted import legendre, truncated
from .base import Shape, sum_last
from .derived import Derived
from .gamma import GammaBelief
from .gaussian import DiagonalGaussian


@dataclass(eq=False)
class Clipped(Derived):
    """`lower` and `upper` are (*plates, *value), and may be infinite. It is its own `coordinates()`."""

    inner: Any
    lower: np.ndarray
    upper: np.ndarray

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        return type(self)(self.family, self.inner.map(function), function(self.lower), function(self.upper))

    @cached_property
    def _frozen(self) -> Any:
        return self.inner.coordinates()

    def _clip(self, values: np.ndarray) -> np.ndarray:
        return np.clip(values, self.lower, self.upper)

    def _inside(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Between the bounds: the probability, and the first two moments about the unclipped mean times it."""
        inner, centre = self.inner, self.inner.mean
        if isinstance(inner, DiagonalGaussian):
            sd = np.sqrt(inner.var)
            log, shift, spread = truncated((self.lower - centre) / sd, (self.upper - centre) / sd)
            return np.exp(log), np.exp(log) * sd * shift, np.exp(log) * inner.var * (spread + shift**2)
        if isinstance(inner, GammaBelief):
            ends = inner.rate * np.maximum(self.lower, 0), inner.rate * self.upper
            mass, first, second = (
                gammainc(inner.shape + k, ends[1]) - gammainc(inner.shape + k, ends[0]) for k in range(3)
            )
            return mass, centre * (first - mass), (inner.var + centre**2) * second - centre**2 * (2 * first - mass)
        low, high = (np.clip(ndtri(self._frozen.cdf(end)), -7, 7) for end in (self.lower, self.upper))
        total: Any = 0.0
        for node, weight in zip(*legendre(40)):  # in the normal score
            score = low + node * (high - low)
            mass, gap = weight * (high - low) * np.exp(-0.5 * score**2), self._frozen.ppf(ndtr(score)) - centre
            total = total + np.array([mass, mass * gap, mass * gap**2]) / np.sqrt(2 * np.pi)
        return tuple(total)

    @cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        (_, first, second), centre = self._inside(), self.inner.mean
        for end, mass in ((self.lower, self._frozen.cdf), (self.upper, self._frozen.sf)):
            if np.isfinite(end).any():
                gap = np.where(np.isfinite(end), end - centre, 0.0)
                first, second = first + (share := mass(end) * gap), second + share * gap
        return self._clip(centre + first), np.maximum(second - first**2, 0.0)

    @property
    def mean(self) -> np.ndarray:
        return self._moments[0]

    @property
    def var(self) -> np.ndarray:
        return self._moments[1]

    def coordinates(self) -> Self:
        return self

    @property
    def dist(self) -> Any:
        return self._frozen.dist

    def cdf(self, values: np.ndarray) -> np.ndarray:
        return np.where(values < self.lower, 0.0, np.where(values < self.upper, self._frozen.cdf(values), 1.0))

    def ppf(self, levels: Any) -> np.ndarray:
        return self._clip(self._frozen.ppf(levels))

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        return self.ppf((1 - level) / 2), self.ppf((1 + level) / 2)

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return self._clip(self.inner.draw(rng, size))

    def log_density_of_seen(self, values: np.ndarray) -> np.ndarray:
        """A value at or past a bound has the probability of being beyond it."""
        logs = self._frozen.logpdf(values)
        if (under := values <= self.lower).any():
            logs = np.where(under, self._frozen.logcdf(self.lower), logs)
        if (over := values >= self.upper).any():
            logs = np.where(over, self._frozen.logsf(self.upper), logs)
        return sum_last(np.where(np.isnan(values), 0.0, logs), len(self.family.shape))
