"""The graph in NetworkX."""

from typing import Any

from ..graph.factor_graph import FactorGraph
from ..graph.plates import Plate
from .notes import graph_of, selected


def to_networkx(
    graph: FactorGraph, *, unroll: bool = False, around: Any = None, radius: int = 1, directed: bool = False
) -> Any:
    """The bipartite graph, keyed by name: a `Graph`, or a `DiGraph` from inputs to factors to their variables.

    Nodes have `kind` ("variable", "factor" or "data"), `bipartite` (1 for a factor) and `plates`; a factor has
    `distribution`, a variable `family` and `observed`, and a variable or data `shape`. Edges have `roles` and
    `ports`. With `unroll`, each plate element is a node such as "z[3]", with `node` and `element`.
    `around` keeps only what lies within `radius` factors of some nodes.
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
        if unroll:
            attributes |= {"node": node.source.name, "element": node.element}
        plates = tuple(plate.name for plate in node.source.plates)
        network.add_node(name, kind=node.kind, bipartite=int(node.kind == "factor"), plates=plates, **attributes)
    for (tail, head, role), ports in diagram.edges.items():
        known = network.get_edge_data(tail, head, {"roles": (), "ports": ()})
        network.add_edge(tail, head, roles=(*known["roles"], role), ports=tuple(dict.fromkeys(known["ports"] + ports)))
    return network
