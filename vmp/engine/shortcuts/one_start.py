"""The shapes of model for which the search may trust one start."""

import math
from collections.abc import Collection

from ...families import Gaussian
from ...graph.factor_graph import FactorGraph
from ...graph.nodes import Variable


def is_gaussian_mixture(graph: FactorGraph, gate: Variable, chosen: Collection[Variable], order: int) -> bool:
    """Whether a gate chooses the mean and the full precision of one observed vector of this order, and no more."""
    children = [node.out for node in graph.factors_of(gate) if node.out is not gate]
    if gate in graph.groups.chains or gate.missing is not None or len(children) != 1 or children[0] is None:
        return False
    sizes = [math.prod(shape) for shape in sorted(variable.shape for variable in chosen)]
    return isinstance(children[0].family, Gaussian) and children[0].complete and sizes == [order, order * order]
