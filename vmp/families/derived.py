"""Distributions that are read and drawn, and are never a q: named predictive ones, and plain draws."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import gammaln, xlogy

from ..errors import ModelError
from ..kernels import special
from .base import UNNAMED, Shape, Summary, central_ends, scipy_stats
from .categorical import DiscreteBelief, entries_at
from .counts import poisson_draws


def central(draws: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray]:
    """The interval that holds a further draw with probability `level`. Whole numbers stay whole."""
    method: Any = "inverted_cdf" if (draws[:50] % 1 == 0).all() else "weibull"
    lower, upper = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0, method=method)
    return lower, upper


class Probabilities(DiscreteBelief):
    """Their logs are taken only if they are read."""

    def __init__(self, family: Any, probs: np.ndarray) -> None:
        self.family, self.probs = family, probs

    @cached_property
    def log_probs(self) -> np.ndarray:  # type: ignore[override]
        return special.log(self.probs)

    def _logs_at(self, states: np.ndarray) -> np.ndarray:
        return special.log(entries_at(self.probs, states))

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        return type(self)(self.family, function(self.probs))


class Derived(Summary):
    """It is made of others. Its arrays broadcast to the plates, and it has no parameters of its own."""

    def expanded(self, plates: Shape) -> Self:
        return self

    @property
    def params(self) -> dict[str, Any]:
        return self.to_scipy()

    def to_scipy(self) -> Any:
        raise ModelError(UNNAMED)


@dataclass(eq=False)
class Altered(Derived):
    """Made from the distribution `inner` and the arrays of its further fields. It is its own `coordinates()`."""

    inner: Any

    @abstractmethod
    def ppf(self, levels: Any) -> np.ndarray: ...

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        arrays = {name: function(array) for name, array in self.arrays().items() if name != "inner"}
        return replace(self, inner=self.inner.map(function), **arrays)

    @cached_property
    def frozen(self) -> Any:
        return self.inner.coordinates()

    @property
    def dist(self) -> Any:
        return self.frozen.dist

    def coordinates(self) -> Self:
        return self

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        return central_ends(self.ppf, level)


@dataclass(eq=False)
class SciPyDistribution(Derived):
    """A frozen SciPy distribution of each coordinate, as a prediction reads it.

    Parameters
    ----------
    family : Family
        That of the variable.
    frozen : scipy.stats frozen distribution
        Its parameters broadcast to (*batch, *value).

    Examples
    --------
    >>> from scipy import stats
    >>> from vmp.extend import SciPyDistribution
    >>> SciPyDistribution(vmp.families.Gaussian(), stats.laplace([0, 1], 2)).var
    array([8., 8.])
    """

    frozen: Any

    @property
    def params(self) -> dict[str, Any]:
        names = [*(self.frozen.dist.shapes or "").replace(",", " ").split(), "loc", "scale"]
        return dict(zip(names, self.frozen.args)) | self.frozen.kwds

    def to_scipy(self) -> Any:
        return self.frozen

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        params = {name: function(x) if np.ndim(x) else x for name, x in self.params.items()}
        return type(self)(self.family, self.frozen.dist(**params))


class Centred(SciPyDistribution):
    """A symmetric one, whose centre stands for its mean even where its tails are too heavy to have one."""

    @property
    def mean(self) -> np.ndarray:
        return np.broadcast_arrays(self.params["loc"], *self.params.values())[0]


class GammaPoisson(SciPyDistribution):
    """A frozen `nbinom`, whose draws take a mean of any size."""

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        shape, chance = self.params["n"], np.maximum(self.params["p"], 1e-300)
        return poisson_draws(rng, rng.standard_gamma(shape, size) * (1 / chance - 1), size)


@dataclass(eq=False)
class CategoryCounts(Derived):
    """Counts of `trials` (...) draws at `probs` (..., K); with a `strength` (...), the Dirichlet-multinomial."""

    trials: np.ndarray
    probs: np.ndarray
    strength: np.ndarray | None = None

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: array for name, array in super().arrays().items() if array is not None}

    def coordinates(self) -> Any:
        stats = scipy_stats()
        if self.strength is None:
            return stats.binom(self.trials[..., None], self.probs)
        total = self.strength[..., None]
        return stats.betabinom(self.trials[..., None], total * self.probs, np.maximum(total * (1 - self.probs), 1e-300))

    def log_density(self, values: np.ndarray) -> np.ndarray:
        if self.strength is None:
            terms = xlogy(values, self.probs).sum(-1)
        else:
            a = self.strength[..., None] * self.probs
            terms = (gammaln(a + values) - gammaln(a)).sum(-1) + gammaln(self.strength)
            terms = terms - gammaln(self.strength + self.trials)
        terms = terms + special.log_factorial(self.trials) - special.log_factorial(values).sum(-1)
        return np.where(values.sum(-1) == self.trials, terms, -np.inf)

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        assert self.strength is None  # a prediction is drawn with its parents
        return rng.multinomial(self.trials.astype(np.intp), self.probs, size[:-1])


@dataclass(eq=False)
class Empirical(Derived):
    """Draws (n, *plates, *value)."""

    draws: np.ndarray

    @property
    def mean(self) -> np.ndarray:
        return self.draws.mean(0)

    @property
    def var(self) -> np.ndarray:
        return self.draws.var(0)

    @property
    def cov(self) -> np.ndarray:
        offsets = self.family.flat(self.draws - self.mean)
        return self.family.unflat(np.einsum("n...i,n...j->...ij", offsets, offsets) / len(offsets), 2)

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        return central(self.draws, level)

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return rng.choice(self.draws, size[0])

    def log_density_of_seen(self, values: np.ndarray) -> np.ndarray:
        raise ModelError("an expression is known through its draws alone, so it has no density. Use .sample().")
