"""A few coordinates of a posterior, read without summarising all of a long plate."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import ModelError
from ..families.derived import Derived
from ..graph.nodes import sizes
from ..graph.plates import Plate
from ..posterior.marginal import Marginal, coordinate_labels
from .diagram import element_name


def require_marginal(marginal: Any) -> None:
    if not isinstance(marginal, Marginal):
        raise ModelError(f"this plot takes a posterior such as fit['mean'], and was given {type(marginal).__name__}.")


def value_labels(marginal: Marginal) -> list[np.ndarray]:
    """Along each axis of a value, the names of its columns; or else positions."""
    variable = marginal._labelled
    if getattr(variable, "columns", ()) and variable.shape == marginal.family.shape:
        return coordinate_labels(variable)
    return [np.arange(size) for size in marginal.family.shape]


class Coordinates:
    """The entries of a marginal at flat `positions` of (*plates, *value)."""

    def __init__(self, marginal: Marginal, positions: Sequence[int] | np.ndarray) -> None:
        self.marginal, self.positions = marginal, np.asarray(positions, dtype=np.intp)
        self.row, self.within = np.divmod(self.positions, math.prod(marginal.family.shape))
        if isinstance(marginal.distribution, Derived) and type(marginal.distribution).map is Derived.map:
            self.part = marginal  # such as a mixture over draws, which cannot be cut into elements
            return
        elements, self.row = np.unique(self.row, return_inverse=True)
        index = np.unravel_index(elements, sizes(marginal.plates)) if marginal.plates else (None,)
        rows = marginal.distribution.map(lambda array: np.asarray(array)[index])
        self.part = Marginal(marginal.name, (Plate(len(elements)),), rows)

    @classmethod
    def chosen(cls, marginal: Marginal, elements: Any, most: int) -> "Coordinates":
        """Those that the NumPy index `elements` picks; or else the first `most`."""
        require_marginal(marginal)
        size = math.prod(marginal.shape)
        if elements is not None:
            return cls(marginal, np.ravel(np.arange(size).reshape(marginal.shape)[elements]))
        return cls(marginal, np.arange(min(size, most)))

    def __len__(self) -> int:
        return len(self.positions)

    def pick(self, array: np.ndarray) -> np.ndarray:
        """From (..., *part.shape) to (..., coordinates)."""
        lead = array.shape[: array.ndim - len(self.part.shape)]
        return array.reshape(*lead, math.prod(sizes(self.part.plates)), math.prod(self.part.family.shape))[
            ..., self.row, self.within
        ]

    @property
    def names(self) -> list[str]:
        marginal, lead = self.marginal, len(self.marginal.plates)
        index: list[Any] = list(np.unravel_index(self.positions, marginal.shape)) if marginal.shape else []
        index[lead:] = [labels[own] for labels, own in zip(value_labels(marginal), index[lead:])]
        return [element_name(marginal.name, marginal.plates, [own[i] for own in index]) for i in range(len(self))]

    @property
    def mean(self) -> np.ndarray:
        return self.pick(self.part.mean)

    @property
    def sd(self) -> np.ndarray:
        return self.pick(self.part.sd)

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        lower, upper = self.part.interval(level)
        return self.pick(lower), self.pick(upper)
