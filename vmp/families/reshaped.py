"""A Gaussian average whose coordinates have truer marginals of their own, and keep their dependence."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import ndtr

from .averaged import Matched, Normals
from .base import Shape, central_ends
from .mixture import solve_quantile

_LEVELS = ndtr(np.linspace(-5.0, 5.0, 41))


@dataclass(eq=False)
class Reshaped(Matched):
    """Each coordinate of `inner` is moved, in rank, to a mixture of Gaussians.

    `sums` (3, *plates, *value, components) holds the components' weights, and those times their first two moments.
    """

    inner: Any
    sums: np.ndarray

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        return replace(self, inner=self.inner.map(function), sums=np.stack(list(map(function, self.sums))))

    @cached_property
    def mean(self) -> np.ndarray:
        return self.sums[1].sum(-1)

    @cached_property
    def var(self) -> np.ndarray:
        own = self.coordinates()
        return np.vecdot(own.weights, own.sds**2 + (own.means - self.mean[..., None]) ** 2)

    @property
    def cov(self) -> np.ndarray:
        ratios, own = np.sqrt(self.var / self.inner.var), self.family.shape
        return (
            self.inner.cov
            * ratios.reshape(ratios.shape + (1,) * len(own))
            * np.expand_dims(ratios, tuple(range(-2 * len(own), -len(own))))
        )

    def coordinates(self) -> Normals:
        means, squares = self.sums[1:] / np.maximum(self.sums[0], 1e-300)
        return Normals(self.sums[0], means, np.sqrt(np.maximum(squares - means**2, 1e-14 * squares + 1e-300)))

    def _quantile(self, of: Any, level: Any) -> np.ndarray:
        start = self.mean + np.zeros(np.shape(level))
        with np.errstate(all="ignore"):
            return solve_quantile(of.coordinates().cdf, level, start, 10 * np.sqrt(self.var) + 0 * start, False)

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        return central_ends(lambda tail: self._quantile(self, tail), level)

    @cached_property
    def _tables(self) -> np.ndarray:
        """(entries, 2, levels): the quantiles of `inner`, and its own."""
        levels = _LEVELS.reshape(-1, *(1,) * self.mean.ndim)
        return np.stack([self._quantile(x, levels) for x in (self.inner, self)]).reshape(2, len(levels), -1).T.mT

    def moved(self, draws: np.ndarray) -> np.ndarray:
        """From draws (n, *plates, *value) of `inner`."""
        columns = [np.interp(x, *table) for x, table in zip(draws.reshape(len(draws), -1).T, self._tables)]
        return np.stack(columns, 1).reshape(draws.shape)

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return self.moved(self.inner.draw(rng, size))

    def log_density_of_seen(self, values: np.ndarray) -> np.ndarray:
        """A vector's is that of `inner`."""
        if self.family.shape:
            return self.inner.log_density_of_seen(values)
        return np.nan_to_num(np.log(np.maximum(self.coordinates().pdf(values), 1e-300)))
