"""Reading the arrays that a graph has left in memory maps or Dask arrays."""

import numpy as np

from .factor_graph import FactorGraph
from .nodes import Data, Variable
from .rebind import Rebound


class Replaced(Rebound):
    """A graph in which only the plates that are given are new."""

    def _size_plates(self, over: str | None) -> None:
        pass


def in_memory(graph: FactorGraph) -> FactorGraph:
    """A copy of the graph, with all its arrays read and checked."""
    nodes = [node for node in graph.nodes.values() if isinstance(node, Data | Variable) and node.unloaded]
    arrays = {node.name: np.asarray(node.values if isinstance(node, Data) else node.observed) for node in nodes}
    return Replaced(graph, arrays).graph if arrays else graph.copy()
