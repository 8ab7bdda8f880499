"""A Gaussian belief about coordinates that lie between bounds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import ndtr

from ..kernels.quadrature.tilted import truncated
from .averaged import Matched
from .base import Shape
from .clipped import Restricted
from .gaussian import DiagonalGaussian

_FLATTEST = -6.9  # a log precision, in the belief's units. The bound is then up to 32 sds out, where a tail has digits.


@dataclass(eq=False)
class Walled(Matched):
    """Each coordinate of `inner` is moved, in rank, to the truncated normal with its mean and variance.

    That is the cavity times the constraint, whose moments expectation propagation gave to q.
    """

    inner: Any
    lower: np.ndarray
    upper: np.ndarray

    @property
    def mean(self) -> np.ndarray:
        return self.inner.mean

    @property
    def var(self) -> np.ndarray:
        return self.inner.var

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        return replace(self, inner=self.inner.map(function), lower=function(self.lower), upper=function(self.upper))

    def __getattr__(self, name: str) -> Any:
        if name not in ("cov", "pairwise"):
            raise AttributeError(name)
        return getattr(self.inner, name)

    @cached_property
    def _sd(self) -> np.ndarray:
        return np.sqrt(np.maximum(self.var, 1e-300))

    @cached_property
    def _restricted(self) -> Restricted:
        """By bisecting the precision, with Newton's steps on the other natural parameter."""
        ends = (np.array([self.lower, self.upper]) - self.mean) / self._sd
        log, pull = np.zeros((2, *ends.shape[1:]))
        for jump in -_FLATTEST * 0.5 ** np.arange(20):
            for _ in range(4):
                width = np.exp(-0.5 * log)
                _, shift, spread = truncated(*(ends / width - pull * width)[:, None])
                pull = pull - np.clip((pull + shift[0] / width) / np.maximum(spread[0], 1e-12), -0.5, 0.5)
            log = np.clip(log + np.where(spread[0] * width**2 > 1, jump, -jump) / 2, _FLATTEST, 0.0)
        whole = DiagonalGaussian(self.family, self.mean + self._sd * pull * width**2, (self._sd * width) ** 2)
        return Restricted(self.family, whole, self.lower, self.upper)

    def coordinates(self) -> Restricted:
        return self._restricted

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        return self._restricted.interval(level)

    def moved(self, draws: np.ndarray) -> np.ndarray:
        """From draws (n, *plates, *value) of `inner`."""
        return self._restricted.ppf(ndtr(np.clip((draws - self.mean) / self._sd, -7, 7)))

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return self.moved(self.inner.draw(rng, size))
