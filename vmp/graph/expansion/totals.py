"""The sufficient statistics of many rows, as one expression that stands in for their log-likelihood.

With no local variables, each term of a conjugate factor is known numbers times statistics of global variables. The
numbers add up over the rows: X'X and X'y, and for what rows look up, a sum for each *cell* of elements that they meet.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ...families.base import Shape
from ...families.powers import power_of
from ..expressions import Apply, Expression, Operation, referent
from ..functions import statistic
from ..nodes import Data
from ..plates import Plate
from .axes import Axes, Axis, Lookup
from .polynomial import Polynomial, Table, alone, product

Read = Callable[[Expression, Mapping[Plate, Axis], Axes], Polynomial]  # as `Expander.expand`


class Form(NamedTuple):
    """A term: (variable's name, statistic, a label for each axis) for each thing that it multiplies, and the labels
    that its numbers vary along. The label -1 - c is the cell's coordinate c.
    """

    leaves: tuple[tuple[str, str, tuple[int, ...]], ...]
    varying: tuple[int, ...]

    @property
    def width(self) -> int:
        return -min((label for *_, labels in self.leaves for label in labels if label < 0), default=0)


class Total(NamedTuple):
    cells: np.ndarray  # (cells, width)
    values: np.ndarray  # (cells, *varying)


@dataclass(eq=False, repr=False)
class Summed(Operation):
    """Its children are the numbers and the cells, each in one flat array, and then the variable of each leaf.

    `terms` holds each one's `Form` and the shape of its numbers. Gaussians are taken about the `origins`, whose numbers
    come first, so that a sum of squares keeps its digits.
    """

    terms: tuple[tuple[Any, Shape], ...]
    origins: tuple[tuple[str, Shape], ...]

    def __post_init__(self) -> None:
        self.shape, self.plates = (), ()

    def expanded(self, read: Read) -> Polynomial:
        values, cells, *variables = self.children
        numbers, codes = _pieces(values.numbers), _pieces(cells.values)  # type: ignore[attr-defined]
        origins = {name: numbers(shape) for name, shape in self.origins}
        children, found = iter(variables), []
        for stated, shape in self.terms:
            form, cell = Form(*stated), Axis(shape[0])
            axes: dict[int, Axis] = {}
            columns, factors = codes((form.width, cell.size)), []
            for (name, kind, labels), child in zip(form.leaves, children):
                if name in origins:
                    child -= Data("origin", padded(origins[name], child), child.plates)
                leaf = _statistic(child, kind)
                for label, size in zip(labels, leaf.full_shape):
                    axes.setdefault(label, Axis(size) if label >= 0 else Lookup(columns[~label], (cell,), size))
                own, count = tuple(map(axes.__getitem__, labels)), len(leaf.plates)
                factors.append(read(leaf, dict(zip(leaf.plates, own)), own[count:]))
            along = (cell, *map(axes.__getitem__, form.varying))
            table = _padded(numbers(shape), tuple(axis.size for axis in along))
            terms: Polynomial = reduce(product, factors, alone(Table(table, along)))
            found += terms
        return found

    def __repr__(self) -> str:
        return f"totals({', '.join(dict.fromkeys(map(repr, self.children)))})"


def _pieces(flat: np.ndarray) -> Callable[[Shape], np.ndarray]:
    """A function that gives the next stretch of an array, in a shape."""
    end = 0

    def take(shape: Shape) -> np.ndarray:
        nonlocal end
        return flat[end : (end := end + math.prod(shape))].reshape(shape)

    return take


def _padded(array: np.ndarray, shape: Shape) -> np.ndarray:
    """With zeros for the elements that plates have gained since."""
    return array if array.shape == shape else np.pad(array, [(0, b - a) for a, b in zip(array.shape, shape)])


def padded(origin: np.ndarray, variable: Expression) -> np.ndarray:
    """An origin for each element that a variable has now."""
    shape = variable.full_shape
    return _padded(origin, shape) if origin.ndim == len(shape) else np.broadcast_to(origin, shape)


def _statistic(child: Any, name: str) -> Expression:
    if name == "x":
        return child
    if (power := power_of(name)) is not None:
        return child**power
    family = referent(child).family  # type: ignore[attr-defined]
    function, kept = family.statistics[name], len(family.statistic_shape(name))
    if kept == 2 == family.support.ndim:
        return Apply((child,), name, function, kept, kept)
    return statistic(name, function, child, core=len(family.shape) - kept)
