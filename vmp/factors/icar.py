from typing import Any

import numpy as np
from scipy import sparse

from ..errors import DataError, ModelError
from ..graph.data.labels import Labels, listed
from ..graph.plates import Plate
from .gaussian_field import GaussianField, symmetric


class ICAR(GaussianField):
    """Besag's intrinsic autoregression: along the variable's last plate, each element is like its neighbours.

    Given the others, an element has their mean, and the variance `sd**2` over their number. Each connected component
    sums to zero. An island, which has no neighbour, is an independent Gaussian of that `sd`.

    Parameters
    ----------
    network : networkx.Graph, or a sparse matrix or array_like of shape (elements, elements)
        The graph's nodes are matched to the plate's labels, or are 0 to size - 1. An edge counts once, whatever its
        direction or attributes. A matrix holds the weights of the edges, in the order of the plate.
    sd, precision, constrain, scale
        As for `GaussianField`.

    Examples
    --------
    >>> import networkx as nx
    >>> g = vmp.FactorGraph()
    >>> area = g.plate("area", ["north", "middle", "south"])
    >>> field = g.add("field", vmp.ICAR(nx.path_graph(["south", "middle", "north"]), sd=1), area)
    >>> _ = g.add("y", vmp.Normal(field, sd=1), area, observed=[2.0, np.nan, -2.0])
    >>> vmp.infer(g)["field"].mean.round(3) + 0.0
    array([ 1.,  0., -1.])
    """

    def __init__(
        self, network: Any, *, sd: Any = None, precision: Any = None, constrain: Any = "sum", scale: bool = False
    ) -> None:
        self._configure(sd, precision, constrain, scale)
        self.network = network
        if not hasattr(network, "edges"):
            self._link(symmetric("network", network))

    def _link(self, weights: Any) -> None:
        if (weights.data < 0).any():
            raise ModelError("network has a negative weight. For a precision matrix, use vmp.GaussianField.")
        self.network = weights = weights - sparse.diags_array(weights.diagonal())
        degrees = weights.sum(1)
        self._set(sparse.csr_array(sparse.diags_array(degrees + (degrees == 0)) - weights), np.ones((len(degrees), 1)))

    def _lay_along(self, plate: Plate) -> None:
        if sparse.issparse(self.network):
            return
        nodes = {node: number for number, node in enumerate(self.network)}
        positions = plate.shown.find(labels := Labels(np.fromiter(nodes, dtype=object)))
        if (positions < 0).any() or len(nodes) != plate.size:
            strays, absent = labels.values[positions < 0], np.delete(plate.shown.values, positions[positions >= 0])
            which = f"nodes {listed(strays)} are not on" if len(strays) else f"it has no node for {listed(absent)} of"
            raise DataError(
                f"{which} the plate {plate.name!r}. Make the plate from the network, as g.plate(name, list(network)), "
                "and look it up from the rows. Add an area that has no neighbour with network.add_node."
            )
        ends = positions[np.array([nodes[x] for edge in self.network.edges() for x in edge], np.intp)].reshape(-1, 2)
        counts = sparse.csr_array((np.ones(len(ends)), tuple(ends.T)), (plate.size, plate.size))
        self._link((counts + counts.T).sign())
