"""Families of counts. Such a variable is nearly always observed; a latent one needs its `trials`."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit, logsumexp

from ..kernels import special
from .base import Belief, Family, Natural, Shape, Statistics, Vectors, identity, scipy_stats, sum_last
from .domains import COUNT, Domain


class _CountFamily(Family):
    support = COUNT

    @property
    def example(self) -> np.ndarray:
        return np.zeros(self.shape)

    @property
    def neutral(self) -> Natural:
        return {"x": np.zeros(self.shape)}


@dataclass(eq=False)
class _CountBelief(Belief):
    logits: np.ndarray

    def natural(self) -> Natural:
        return {"x": self.logits}

    def expect(self, statistic: str) -> np.ndarray:
        if statistic == "x":
            return self.mean
        # The base measure cancels from the ELBO; only its split between nodes asks for this sum.
        marginal = self.coordinates()
        first, last = marginal.ppf(1e-17), np.ceil(marginal.mean() + 10 * marginal.std() + 20)
        counts = first + np.arange(np.max(last - first) + 1).reshape((-1,) + (1,) * np.ndim(first))
        mass = marginal.pmf(counts)
        return (mass * self.family.statistics[statistic](np.where(mass > 0, counts, 0))).sum(0)


@dataclass(frozen=True)
class Poisson(_CountFamily):
    """Counts with no upper limit, elementwise over any shape."""

    shape: Shape = ()
    statistics = {"x": identity, "log_factorial": special.log_factorial}
    base = {"log_factorial": -1.0}

    def belief(self, natural: Natural) -> "PoissonBelief":
        return PoissonBelief(self, natural["x"])


def poisson_draws(rng: np.random.Generator, rate: np.ndarray, size: Shape) -> np.ndarray:
    """A prior's tail may give a rate past NumPy's limit, where a count is its rate to nine digits."""
    is_vast = np.asarray(rate > 1e18)
    counts = np.asarray(rng.poisson(np.where(is_vast, 0.0, rate), size))
    return np.where(is_vast, rate, counts) if is_vast.any() else counts


class PoissonBelief(_CountBelief):
    @property
    def params(self) -> dict[str, Any]:
        return {"rate": self.mean}

    @property
    def mean(self) -> np.ndarray:
        return np.exp(self.logits)

    var = mean

    def log_normalizer(self) -> np.ndarray:
        return sum_last(self.mean, len(self.family.shape))

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return poisson_draws(rng, np.exp(np.minimum(self.logits, 700.0)), size)

    def to_scipy(self) -> Any:
        return scipy_stats().poisson(self.mean)


@dataclass(frozen=True)
class Binomial(_CountFamily):
    """Counts out of `trials`, elementwise over any shape. `trials` is None where it varies by element."""

    trials: int | None = None
    shape: Shape = ()
    base = {"log_choose": 1.0}

    @property
    def statistics(self) -> Statistics:
        return {"x": identity, "log_choose": partial(special.log_choose, trials=np.asarray(self.trials))}

    def belief(self, natural: Natural) -> "BinomialBelief":
        return BinomialBelief(self, natural["x"])


class BinomialBelief(_CountBelief):
    @property
    def params(self) -> dict[str, Any]:
        return {"n": self.family.trials, "p": expit(self.logits)}

    @property
    def mean(self) -> np.ndarray:
        return self.family.trials * expit(self.logits)

    def log_normalizer(self) -> np.ndarray:
        return self.family.trials * sum_last(np.logaddexp(0, self.logits), len(self.family.shape))

    def to_scipy(self) -> Any:
        return scipy_stats().binom(self.family.trials, expit(self.logits))


@dataclass(frozen=True)
class Multinomial(_CountFamily, Vectors):
    """A vector of `size` counts that sum to `trials`, which is None where it varies by element."""

    trials: int | None = None
    support = Domain("a vector of whole numbers that are not negative", lambda x: np.all(COUNT.contains(x), -1), 1)
    statistics = Poisson.statistics
    base = Poisson.base

    def belief(self, natural: Natural) -> "MultinomialBelief":
        return MultinomialBelief(self, natural["x"])


class MultinomialBelief(_CountBelief):
    @property
    def probs(self) -> np.ndarray:
        return special.softmax(self.logits)[0]

    @property
    def params(self) -> dict[str, Any]:
        return {"n": self.family.trials, "probs": self.probs}

    @property
    def mean(self) -> np.ndarray:
        return self.family.trials * self.probs

    @property
    def cov(self) -> np.ndarray:
        return self.mean[..., None] * (np.eye(self.family.size) - self.probs[..., None, :])

    def log_normalizer(self) -> np.ndarray:
        return self.family.trials * logsumexp(self.logits, -1) - special.log_factorial(self.family.trials)

    def coordinates(self) -> Any:
        return scipy_stats().binom(self.family.trials, self.probs)

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return rng.multinomial(self.family.trials, self.probs, size[:-1])

    def to_scipy(self) -> Any:
        return scipy_stats().multinomial(self.family.trials, self.probs)
