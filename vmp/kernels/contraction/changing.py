"""Known arrays that can be replaced after compiling.

A tensor reads one through a source of its own, and is cleared when the array is replaced. Any other reader, such as
one that lists a joint's pairs, goes through `np.asarray`. That *pins* the array: the program's structure now rests on
its values, and `outgrown` says when those no longer hold.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import numpy as np

from .tensors import Source


class TableSource(Source):
    """The source of a changing array. Its `followers` change whenever it does."""

    def __init__(self, often: bool) -> None:
        super().__init__()
        self.often = often
        self.followers: list[Source] = []

    def changed(self) -> None:
        super().changed()
        for follower in self.followers:
            follower.changed()


class Changing:
    """An array that stands where a known one would, as in `Table(Changing(values), axes)`. It outlives compilations.

    Parameters
    ----------
    values
        Its first value. Later ones have the same shape, and none is changed in place.
    often
        Whether it changes about once a sweep, as a stored message does. Contractions then treat it as they treat a
        belief. Otherwise they are planned exactly as for a constant.
    """

    def __init__(self, values: Any, often: bool = False) -> None:
        self.values, self.often, self.version = values, often, 0
        self.roots: tuple[Changing, ...] = (self,)
        self._sources: WeakSet[TableSource] = WeakSet()
        self._pinned: dict[Changing, np.ndarray] = {}

    def get(self) -> Any:
        """The current value, for a reader that asks again after each change."""
        return self.values

    def set(self, values: Any) -> None:
        """Replaces the value, and clears every tensor that reads it."""
        self.values, self.version = values, self.version + 1
        for source in self._sources:
            source.changed()

    def outgrown(self) -> bool:
        """Whether a pinned array has changed, so that what read it must be compiled again."""
        return not all(np.array_equal(array.get(), then) for array, then in self._pinned.items())

    def source(self) -> TableSource:
        """A new source, which is told of changes for as long as something else holds it."""
        self._sources.add(source := TableSource(self.often))
        return source

    def tells(self, source: Source) -> bool:
        """Whether a source changes when this array does."""
        return any(source is own or source in own.followers for own in self._sources)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.get().shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        for root in self.roots:
            root._pinned.setdefault(self, self.get())
        return np.array(self.get(), dtype, copy=copy)


class _Derived(Changing):
    def __init__(self, function: Callable[..., np.ndarray], arguments: tuple[Any, ...]) -> None:
        self._function, self._arguments, self.version = function, arguments, -1
        self.roots = tuple(dict.fromkeys(root for x in arguments if isinstance(x, Changing) for root in x.roots))

    def get(self) -> np.ndarray:
        if self.version != (version := sum(root.version for root in self.roots)):
            self.values, self.version = self._function(*map(current, self._arguments)), version
        return self.values


def derived(function: Callable[..., np.ndarray], *arguments: Any) -> Any:
    """`function(*arguments)`; as an array that follows them, if any of them is `Changing`."""
    return _Derived(function, arguments) if any(isinstance(x, Changing) for x in arguments) else function(*arguments)


def current(values: Any) -> Any:
    """The value of an array that may be `Changing`, without pinning it."""
    return values.get() if isinstance(values, Changing) else values
