"""Large arrays that are remembered by how they were made, and not kept."""

import math
import weakref
from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np

from .tensors import SMALL, Input, Tensor


class LazyArray:
    """An array that `make` gives again once nothing else holds it. A copy or a pickle is the array itself."""

    def __init__(self, make: Callable[[], np.ndarray], made: np.ndarray | None = None) -> None:
        self._make, self._made = make, None if made is None else weakref.ref(made)

    def get(self) -> np.ndarray:
        array = self._made() if self._made else None
        if array is None:
            array = self._make()
            self._made = weakref.ref(array)
        return array

    def __reduce__(self) -> Any:
        return np.asarray, (self.get(),)


def frozen(tensor: Tensor) -> Callable[[], Tensor] | None:
    """Makes tensors that have the value that this one has now. None if that would take a copy of a large array."""
    if not tensor.sources:
        return lambda: tensor
    if math.prod(tensor.shape) <= SMALL:
        value = tensor.get().copy()
        return lambda: Input(value.shape, lambda: value)
    if isinstance(tensor, Input) or not all(source.often for source in tensor.sources):
        return None
    inputs = [make for source in tensor.inputs if (make := frozen(source))]

    def twin() -> Tensor:
        other = copy(tensor)
        other.inputs, other.stored = tuple(make() for make in inputs), False
        other.value = other._compute = None
        return other

    return twin if len(inputs) == len(tensor.inputs) else None
