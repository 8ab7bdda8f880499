"""The axes that the operands of a term share, as subscripts do in an einsum.

Indexing makes new axes. In `mean[z]` and `effect[who]`, the variable's plate is replaced by an
axis that the index chooses along, and summing over that axis makes the choice.
"""

from collections.abc import Iterable
from functools import reduce
from itertools import count
from typing import Any, Self

import numpy as np

next_depth = count().__next__


class Axis:
    """A plain axis, equal only to itself.

    `depth` grows with each new axis, so those summed inside a sub-expression are the deepest.
    """

    source: "Axes" = ()

    def __init__(self, size: int) -> None:
        self.size, self.depth = size, next_depth()


Axes = tuple[Axis, ...]


class Chosen(Axis):
    """An axis that an index chooses along, at each point of the axes `source`. One index gives equal axes."""

    def __init__(self, index: Any, source: Axes, size: int) -> None:
        self.source, self.size, self.depth = source, size, max([axis.depth for axis in source], default=-1)
        self._key = id(index), source, size
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Chosen) and self._key == other._key


class Gate(Chosen):
    """The states of the element `source` of a latent discrete variable."""

    def __init__(self, variable: Any, source: Axes) -> None:
        super().__init__(variable, source, variable.family.states)
        self.variable = variable

    def at(self, source: Axes) -> Self:
        return type(self)(self.variable, source)


class Lookup(Chosen):
    """The position given by the known integers `codes`, whose axes are `source`.

    `table` holds them as they were given, perhaps as a `Changing`, which reading `codes` pins.
    """

    def __init__(self, codes: Any, source: Axes, size: int) -> None:
        super().__init__(codes, source, size)
        self.table = codes

    @property
    def codes(self) -> np.ndarray:
        return np.asarray(self.table)

    def at(self, source: Axes) -> Self:
        return type(self)(self.table, source, self.size)


def unique(axes: Iterable[Axis]) -> Axes:
    return tuple(dict.fromkeys(axes))


def with_sources(axes: Iterable[Axis]) -> list[Axis]:
    """The axes, and every axis that they derive from."""
    found = []
    for axis in axes:
        found += [axis, *with_sources(axis.source)] if axis.source else [axis]
    return found


def looked_up_from(axes: Iterable[Axis]) -> Axes:
    """The axes, with each look-up replaced by the axes of its codes."""
    return unique(root for axis in axes for root in (axis.source if isinstance(axis, Lookup) else (axis,)))


def aligned(array: np.ndarray, axes: tuple[Any, ...], order: tuple[Any, ...]) -> np.ndarray:
    """`array`, whose leading axes are `axes`, with those of `order` instead: of length 1 where it lacks one."""
    present = [axes.index(axis) for axis in order if axis in axes]
    moved = array.transpose(present + list(range(len(axes), array.ndim)))
    return moved[(*(slice(None) if axis in axes else None for axis in order), ...)]


def positions(axis: Axis, order: Axes) -> np.ndarray:
    """The position along `axis` at each point of the grid `order`, broadcastable to that grid."""
    if isinstance(axis, Lookup):
        return aligned(axis.codes, axis.source, order)
    return aligned(np.arange(axis.size), (axis,), order)


def flat_positions(element: Axes, order: Axes) -> np.ndarray:
    """The flat position that the axes `element` choose at each point of the grid `order`, broadcastable to it."""
    flat = np.zeros((1,) * len(order), dtype=np.intp)
    for axis in element:
        flat = flat * axis.size + positions(axis, order)
    return flat


def coincide(pairs: Iterable[tuple[Axis, Axis]], order: Axes) -> np.ndarray:
    """Where, on the grid `order`, the two axes of every pair are at one position."""
    return reduce(np.logical_and, (positions(a, order) == positions(b, order) for a, b in pairs), np.array(True))
