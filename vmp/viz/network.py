"""The graph in NetworkX."""

import json
from typing import Any

from ..graph.factor_graph import FactorGraph
from ..graph.plates import Plate
from ..io.networks import model_attribute
from .notes import graph_of, selected


def to_networkx(
    graph: FactorGraph,
    *,
    unroll: bool = False,
    around: Any = None,
    radius: int = 1,
    directed: bool = False,
    plain: bool = False,
) -> Any:
    """The bipartite graph, keyed by name. `vmp.from_networkx` reads it back, unless it is unrolled.

    Parameters
    ----------
    graph : FactorGraph or Fit
    unroll
        Each plate element is a node such as "z[3]", with the attributes `node` and `element`.
    around, radius
        Keeps only what lies within `radius` factors of some nodes.
    directed
        The edges point from inputs to factors to their variables.
    plain
        Every attribute is a number or a text, as GraphML and GEXF need: lists are in JSON. Unless it is unrolled, the
        network's `model` is then the whole model as text, with its data.

    Returns
    -------
    networkx.Graph or networkx.DiGraph
        Nodes have `kind` ("variable", "factor" or "data"), `bipartite` (1 for a factor) and `plates`; a factor has
        `distribution`, a variable `family`, `observed` and any named `states`, and a variable or data `shape`. Edges
        have `roles` and `ports`.

    Examples
    --------
    >>> import networkx as nx
    >>> g = vmp.FactorGraph()
    >>> _ = g.add("rain", vmp.Table([0.8, 0.2], states=["no", "yes"]))
    >>> nx.write_graphml(g.to_networkx(plain=True), "rain.graphml")
    >>> vmp.infer(vmp.from_networkx(nx.read_graphml("rain.graphml")))["rain"].probs
    array([0.8, 0.2])
    """
    import networkx as nx

    graph = graph_of(graph)
    diagram = selected(graph, unroll, around, radius)
    network = (nx.DiGraph if directed else nx.Graph)(
        plates={name: plate.size for name, plate in graph.nodes.items() if isinstance(plate, Plate)},
        joints=[group.names for group in graph.groups.joints],
        chains=[variable.name for variable in graph.groups.chains],
    )
    attributes: dict[str, Any]
    for name, node in diagram.nodes.items():
        attributes = {"distribution": node.form} if node.kind == "factor" else {"shape": node.source.shape}
        if node.kind == "variable":
            attributes |= {"family": node.form, "observed": node.seen > 0}
            if node.source.categories is not None:
                attributes["states"] = tuple(node.source.categories.index.tolist())
        if unroll:
            attributes |= {"node": node.source.name, "element": node.element}
        plates = tuple(plate.name for plate in node.source.plates)
        network.add_node(name, kind=node.kind, bipartite=int(node.kind == "factor"), plates=plates, **attributes)
    for (tail, head, role), ports in diagram.edges.items():
        known = network.get_edge_data(tail, head, {"roles": (), "ports": ()})
        network.add_edge(tail, head, roles=(*known["roles"], role), ports=tuple(dict.fromkeys(known["ports"] + ports)))
    if not unroll:
        network.graph["model"] = model_attribute(graph, plain)
    for attributes in (network.graph, *network.nodes.values(), *network.edges.values()) if plain else ():
        nested = {key: value for key, value in attributes.items() if not isinstance(value, str | int)}
        attributes |= {key: json.dumps(value, default=str) for key, value in nested.items()}
    return network
