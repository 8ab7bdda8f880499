"""Which plates are the rows of the data, whose labels a report or a file without the data must not show."""

from collections.abc import Iterable
from typing import TypeGuard

from ...families import Categorical
from ..expressions import Indexed
from ..factor_graph import FactorGraph
from ..nodes import Data, Variable
from ..plates import Plate


def row_plates(graph: FactorGraph, nodes: Iterable[Data | Variable]) -> set[Plate]:
    """The first plate of each of these nodes, and the documents that its elements fall in, if they are tokens.

    A plate that a factor indexes is one of groups or of components, and others hold a table's columns or name a
    variable's states. Their labels are part of the model.
    """
    rows = {node.plates[0] for node in nodes if node.plates}
    documents, groups = set(), {variable.categories for variable in graph.variables}
    observed = [variable.plates for variable in graph.variables if variable.observed is not None]
    groups |= {plate for plates in observed for plate in plates[1:]} - {plates[0] for plates in observed if plates}
    for node in graph.factors:
        out = node.out
        assigns = out is not None and isinstance(out.family, Categorical) and out.observed is None
        tokens = assigns and node.steps is None and not rows.isdisjoint(node.plates)
        for part in node.walk():
            for plate, index in zip(part.used, part.children[1:]) if isinstance(part, Indexed) else ():
                if tokens and isinstance(index, Data):
                    documents.add(plate)
                elif any(isinstance(leaf, Data | Variable) for leaf in index.walk()):  # not a fixed or previous one
                    groups.add(plate)
    return (rows | documents) - groups


def holds_values(node: object) -> TypeGuard[Data | Variable]:
    """Whether a node is `g.data`, or a variable that is observed at least in part."""
    return isinstance(node, Data) or (isinstance(node, Variable) and node.observed is not None)
