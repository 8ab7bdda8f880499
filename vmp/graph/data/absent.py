"""Nodes whose values were left out of a file. Whatever reads them is refused, and told the remedy."""

import math
from typing import Any, NoReturn

import numpy as np

from ...errors import DataError
from ...families import Family
from ...families.base import Shape
from ..nodes import Data, Variable, sizes
from ..plates import Plate


def refuse(name: str) -> NoReturn:
    raise DataError(
        f"this needs the values of {name!r}, which were left out of the saved file. Give them as new data, or keep "
        f"them with fit.save(path, data=[{name!r}]). To resume, build the graph and call vmp.infer(g, init=fit)."
    )


class _Missing:
    """Stands where an array was, and cannot be read as one."""

    def __init__(self, name: str, shape: Shape) -> None:
        self._name, self.shape, self.ndim, self.size = name, shape, len(shape), math.prod(shape)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        refuse(self._name)

    __array__ = __getitem__ = take = copy = _refuse
    dtype = property(_refuse)


class _Absent:
    name: str

    @property
    def numbers(self) -> np.ndarray:
        refuse(self.name)

    def codes(self, target: Any) -> np.ndarray:
        refuse(self.name)


class AbsentData(_Absent, Data):
    def __init__(self, name: str, shape: Shape, plates: tuple[Plate, ...]) -> None:
        self.name, self.plates, self.shape = name, plates, shape
        self.values = _Missing(name, sizes(plates) + shape)


class AbsentVariable(_Absent, Variable):
    def __init__(self, name: str, family: Family, plates: tuple[Plate, ...]) -> None:
        Variable.__init__(self, name, family, plates)
        self.observed = _Missing(name, sizes(plates) + self.shape)


def is_absent(node: Any) -> bool:
    return isinstance(node, _Absent)
