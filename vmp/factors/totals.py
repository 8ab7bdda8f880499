"""The factor that stands in for a stream's earlier rows."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..families import Family
from ..families.domains import REAL
from ..graph.expansion.totals import Form, Summed, Total
from ..graph.expressions import Expression
from ..graph.factor import Factor
from ..graph.nodes import Data, FactorNode
from ..graph.plates import Plate
from ..graph.port import Port

NAMES = PLATE, VALUES, CELLS, NAME = "earlier row", "earlier totals", "earlier cells", "earlier rows"


class Totals(Factor):
    """The log-likelihood of a stream's earlier rows, for each of them."""

    ports = {"each": Port(REAL, (Family,), arithmetic=True)}
    undirected, is_observation = False, True

    def __init__(self, each: Expression) -> None:
        super().__init__(each=each)

    def log_density(self, each: Expression) -> Expression:
        return each


def nodes_of(
    totals: Mapping[Form, Total], origins: Mapping[str, np.ndarray], rows: float, keep: float, variables: Any
) -> Iterator[Any]:
    """A factor for the totals of so many `rows`, at `keep` of their weight, after its plate and its data."""
    numbers = [*origins.values(), *(total.values / rows for total in totals.values())]
    codes = [np.zeros(0, np.int32), *(total.cells.T for total in totals.values())]
    yield (plate := Plate(1, [keep * rows], name=PLATE))
    yield (values := Data(VALUES, np.concatenate([np.zeros(0), *map(np.ravel, numbers)]), ()))
    yield (cells := Data(CELLS, np.concatenate(list(map(np.ravel, codes))), ()))
    children = (values, cells, *(variables[name] for form in totals for name, *_ in form.leaves))
    terms = tuple((tuple(form), total.values.shape) for form, total in totals.items())
    yield FactorNode(NAME, Totals(Summed(children, terms, tuple((x, y.shape) for x, y in origins.items()))), (plate,))
