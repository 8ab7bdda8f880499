"""Families over the states 0 to K - 1. A variable of one of these can be a gate."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..kernels import device, linalg, special
from .base import Belief, Family, Natural, Shape, Statistics, central_ends, each, scipy_stats, sum_last
from .domains import Domain

RARE = 1e-16  # a probability whose logit may change vastly, and to no effect
_NEGLIGIBLE = 1e-200  # softmax's floor lies under this, and stands for an exact zero


def entries_at(table: np.ndarray, states: np.ndarray) -> np.ndarray:
    """From a table (..., K) and states (..., 1), which broadcast."""
    extra = states.ndim - table.ndim
    return np.take_along_axis(table[(None,) * extra], states[(None,) * -extra], -1)[..., 0]


class Discrete(Family):
    """The one statistic, "onehot", has shape (*shape, states)."""

    states: int

    @property
    def support(self) -> Domain:
        return Domain(f"a whole number from 0 to {self.states - 1}", self._is_state)

    def _is_state(self, values: np.ndarray) -> np.ndarray:
        return (values >= 0) & (values < self.states) & (values == np.floor(values))

    @property
    def statistics(self) -> Statistics:
        return {"onehot": self._onehot}

    def _onehot(self, values: np.ndarray) -> np.ndarray:
        return (np.asarray(values)[..., None] == np.arange(self.states)).astype(float)

    @property
    def neutral(self) -> Natural:
        return {"onehot": np.zeros((*self.shape, self.states))}

    def near(self, values: np.ndarray, prior: Any) -> Natural:
        """`values` are probabilities."""
        return {"onehot": special.log(values)}

    def belief(self, natural: Natural, softmax: Any = special.softmax) -> "DiscreteBelief":
        logits = natural["onehot"]
        if softmax is special.softmax and logits.ndim == 2 and device.repays_compiling(logits, 16 * logits.size):
            softmax = special.fused_softmax if logits.shape[-1] < 16 else softmax
        if logits.size > 256 and logits.shape[-1] < 16:
            logits = logits.astype(float, order="F", copy=False)  # NumPy reduces a short contiguous axis slowly
        probs, normalizer = softmax(logits)
        probs *= probs > _NEGLIGIBLE
        return DiscreteBelief(self, probs, logits - normalizer)

    def from_probs(self, probs: np.ndarray) -> "DiscreteBelief":
        return DiscreteBelief(self, probs, special.log(probs))


@dataclass(frozen=True)
class Categorical(Discrete):
    """One of the states 0 to `states` - 1."""

    states: int
    shape = ()


@dataclass(frozen=True)
class Bernoulli(Discrete):
    """0 or 1, elementwise over any shape."""

    shape: Shape = ()
    states = 2


@dataclass(eq=False)
class DiscreteBelief(Belief):
    probs: np.ndarray
    log_probs: np.ndarray

    @property
    def params(self) -> dict[str, Any]:
        return {"p": self.probs[..., 1]} if isinstance(self.family, Bernoulli) else {"probs": self.probs}

    @property
    def mean(self) -> np.ndarray:
        return self.probs @ np.arange(self.family.states)

    @property
    def var(self) -> np.ndarray:
        return (self.probs * (np.arange(self.family.states) - self.mean[..., None]) ** 2).sum(-1)

    def expect(self, statistic: str) -> np.ndarray:
        return self.probs

    def natural(self) -> Natural:
        return {"onehot": self.log_probs}

    def _average(self, table: np.ndarray) -> np.ndarray:
        return sum_last(np.einsum("...k,...k->...", self.probs, table), len(self.family.shape))

    def entropy_over_base(self) -> np.ndarray:
        return -self._average(self.log_probs)

    def log_normalizer(self) -> np.ndarray:
        return np.zeros(self.probs.shape[: -1 - len(self.family.shape)])

    def kl(self, other: Self) -> np.ndarray:
        return self._average(self.log_probs - other.log_probs)

    def standardized_change(self, other: Self) -> np.ndarray:
        # To first order, the change in a probability p over the sd sqrt(p) of its indicator.
        return 2 * np.abs(np.sqrt(self.probs) - np.sqrt(other.probs))

    def tangents(self, logits: np.ndarray) -> np.ndarray:
        """The changes of the probabilities, from those of the logits, which have one more axis in front."""
        probs = self.probs * (self.probs > RARE)
        weighted = probs * logits
        return weighted - probs * linalg.sum_rows(weighted)[..., None]

    def coordinate_logs(self, values: np.ndarray) -> np.ndarray:
        inside = self.family.support.contains(values)
        chosen = self._logs_at(np.where(inside, values, 0).astype(np.intp)[..., None])
        return np.where(inside & (chosen > -1e90), chosen, -np.inf)

    def _logs_at(self, states: np.ndarray) -> np.ndarray:
        return entries_at(self.log_probs, states)

    def _quantile(self, level: Any) -> np.ndarray:
        return special.quantile_states(self.probs, np.asarray(level)[..., None])

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        return central_ends(self._quantile, level)

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return self._quantile(rng.random(size))

    def to_scipy(self) -> Any:
        stats, states = scipy_stats(), np.arange(self.family.states)
        if isinstance(self.family, Bernoulli):
            return stats.bernoulli(self.probs[..., 1])
        return each(lambda probs: stats.rv_discrete(values=(states, probs)), self.probs.shape[:-1], self.probs)
