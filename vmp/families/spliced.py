"""Distributions that take each entry from another distribution."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from .base import Shape, with_ndim
from .derived import Derived


class Combined(Derived):
    """A distribution whose every summary is `combine` of the same summary of other distributions."""

    def combine(self, read: Callable[[Any], Any]) -> np.ndarray:
        raise NotImplementedError

    @property
    def mean(self) -> np.ndarray:
        return self.combine(lambda distribution: distribution.mean)

    @property
    def var(self) -> np.ndarray:
        return self.combine(lambda distribution: distribution.var)

    @property
    def cov(self) -> np.ndarray:
        return self.combine(lambda distribution: distribution.cov)

    @property
    def probs(self) -> np.ndarray:
        return self.combine(lambda distribution: distribution.probs)

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        ends = cache(lambda distribution: distribution.interval(level))
        return self.combine(lambda distribution: ends(distribution)[0]), self.combine(
            lambda distribution: ends(distribution)[1]
        )


@dataclass(eq=False)
class Spliced(Combined):
    """`chosen` where `mask` (*plates, *value) holds, and `other` elsewhere."""

    mask: np.ndarray
    chosen: Any
    other: Any

    def combine(self, read: Callable[[Any], Any]) -> np.ndarray:
        chosen, other = read(self.chosen), read(self.other)
        return np.where(with_ndim(self.mask, np.ndim(chosen)), chosen, other)

    def log_density_of_seen(self, values: np.ndarray) -> np.ndarray:
        inside, outside = np.where(self.mask, values, np.nan), np.where(self.mask, np.nan, values)
        return self.chosen.log_density_of_seen(inside) + self.other.log_density_of_seen(outside)


@dataclass(eq=False)
class Taken(Combined):
    """The `positions` along one `axis` of a distribution on plates of the sizes `plates`."""

    distribution: Any
    plates: Shape
    axis: int
    positions: np.ndarray

    def combine(self, read: Callable[[Any], Any]) -> np.ndarray:
        array = read(self.distribution)
        return np.broadcast_to(array, self.plates + array.shape[len(self.plates) :]).take(self.positions, self.axis)

    def log_density_of_seen(self, values: np.ndarray) -> np.ndarray:
        shape = self.plates + self.family.shape
        whole = np.full(values.shape[: max(values.ndim - len(shape), 0)] + shape, np.nan)
        where: Any = (..., self.positions) + (slice(None),) * (len(shape) - self.axis - 1)
        np.fmax.at(whole, where, values)  # of a position that is taken twice, one value may be missing
        return self.distribution.log_density_of_seen(whole).take(self.positions, self.axis - len(self.plates))


@dataclass(eq=False)
class Picked(Combined):
    """The coordinates of a vector at a position or a list of them. `sample(n, rng)` draws whole vectors."""

    distribution: Any
    positions: Any
    sample: Callable[[int, np.random.Generator], np.ndarray]

    def combine(self, read: Callable[[Any], Any]) -> np.ndarray:
        return read(self.distribution)[..., self.positions]

    @property
    def cov(self) -> np.ndarray:
        return self.distribution.cov[self.positions][..., self.positions]

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return self.sample(size[0], rng)[..., self.positions]

    def log_density_of_seen(self, values: np.ndarray) -> np.ndarray:
        whole = np.full(values.shape[: values.ndim - len(self.family.shape)] + self.distribution.family.shape, np.nan)
        whole[..., self.positions] = values
        return self.distribution.log_density_of_seen(whole)


@dataclass(eq=False)
class ExactMarginals(Combined):
    """A vector whose coordinates have closed forms, though their joint distribution is `sampled`."""

    marginals: Any
    sampled: Any

    def combine(self, read: Any) -> np.ndarray:
        return read(self.marginals)

    @property
    def cov(self) -> np.ndarray:
        return self.sampled.cov

    def log_density_of_seen(self, values: np.ndarray) -> np.ndarray:
        return self.sampled.log_density_of_seen(values)
