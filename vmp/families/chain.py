"""What beliefs over Markov chains share.

Arrays are (*plates, time, ...), and the time axis holds sequences laid end to end. Besides the
statistics of single steps, a chain has these, each zero at the steps that it does not apply to:

    first ...      of the step that starts a sequence
    current ...    of a later step
    previous ...   of the step before a later step
    pair           of the step before a later step, times that of the later step

A natural parameter has length 1 along any plate that it does not vary along. Along time, that
spares the chain an array with a matrix for each step.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .base import Natural, Shape


@dataclass(eq=False)
class Layout:
    """The shape of the other plates, and the offsets (sequences + 1,) of the sequences along time."""

    plates: Shape
    starts: np.ndarray

    def __post_init__(self) -> None:
        self.time, self.chains, self.length = len(self.plates), math.prod(self.plates), int(self.starts[-1])
        self.firsts, self.lasts = self.starts[:-1], self.starts[1:] - 1

    @cached_property
    def all_starts(self) -> np.ndarray:
        """The offsets with the chains laid end to end too, as the kernels take them."""
        return np.append(self.length * np.arange(self.chains)[:, None] + self.firsts, self.chains * self.length)

    def at(self, array: np.ndarray, steps: Any) -> np.ndarray:
        return array[(slice(None),) * self.time + (steps,)]

    def _flat(self, array: np.ndarray, steps: int) -> np.ndarray:
        own = array.shape[self.time + 1 :]
        if math.prod(array.shape[: self.time + 1]) == 1:
            return array.reshape(1, *own)
        full = (*self.plates, steps, *own)
        return (array if array.shape == full else np.broadcast_to(array, full)).reshape(-1, *own)

    def by_step(self, array: np.ndarray) -> np.ndarray:
        """(1 or all steps, ...)."""
        return self._flat(array, self.length)

    def every_step(self, array: np.ndarray) -> np.ndarray:
        """(all steps, ...)."""
        flat, steps = self.by_step(array), self.chains * self.length
        return flat if len(flat) == steps else np.broadcast_to(flat, (steps, *flat.shape[1:]))

    def by_sequence(self, array: np.ndarray) -> np.ndarray:
        """(1 or all sequences, ...): the values at their first steps."""
        return self._flat(self.at(array, self.firsts) if self.varies(array) else array, len(self.firsts))

    def varies(self, array: np.ndarray) -> bool:
        return array.shape[self.time] > 1

    def split(self, array: np.ndarray) -> np.ndarray:
        """From a kernel's first axis to (*plates, steps or sequences)."""
        return array.reshape(*self.plates, -1, *array.shape[1:])

    def total(self, array: np.ndarray) -> np.ndarray:
        """The sum along time, which keeps that axis."""
        if array.shape[self.time] == 1:
            return array
        rows = array.reshape(*array.shape[: self.time + 1], math.prod(array.shape[self.time + 1 :]))
        return (np.ones(rows.shape[-2]) @ rows).reshape(*array.shape[: self.time], 1, *array.shape[self.time + 1 :])

    def sequence_totals(self, values: np.ndarray) -> np.ndarray:
        """From (*plates, time) to (*plates, sequences)."""
        return np.add.reduceat(values, self.firsts, -1, dtype=float)

    def staged(self, array: np.ndarray, stage: str) -> np.ndarray:
        """A statistic of single steps (*plates, time, ...), as that of the "first", "current" or "previous" one."""
        if stage == "first":
            result = np.zeros(array.shape)
            result[(slice(None),) * self.time + (self.firsts,)] = self.at(array, self.firsts)
        else:
            result = np.roll(array, int(stage == "previous"), self.time)
            result[(slice(None),) * self.time + (self.firsts,)] = 0.0
        return result

    def inner(self, natural: Natural, statistic: Callable[[str, bool], np.ndarray]) -> np.ndarray:
        """(*plates,): the sum of parameters times `statistic(name, summed along time)`."""
        total = np.zeros(self.plates)
        for name, weights in natural.items():
            if self.varies(weights) or weights.any():
                axes: Any = [..., *range(weights.ndim - self.time)]
                total = total + np.einsum(weights, axes, statistic(name, not self.varies(weights)), axes, axes[:1])
        return total


@dataclass(eq=False)
class Chain:
    layout: Layout

    def __getstate__(self) -> dict[str, Any]:
        """Without what it has cached, which is large."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}
