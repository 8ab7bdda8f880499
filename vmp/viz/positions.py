"""Positions that do not come from rows: those that the user gives, and those of an undirected graph."""

import itertools
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import ModelError
from .diagram import Diagram

Positions = dict[str, np.ndarray]  # by a node's name, (x, y), with the nearest two a distance of 1 apart
_WIDEST = 100  # in those units
_FEWEST_LINKS = 4


def given_positions(diagram: Diagram, pos: Any) -> Positions:
    """A key is a node, its name, or the label of an unrolled variable's element, as in NetworkX's layouts."""
    if not isinstance(pos, Mapping) or not pos:
        raise ModelError("pos maps the names of one or more nodes to (x, y), such as {'a': (0, 0), 'b': (1, 0)}.")
    known: dict[Any, str] = {}
    for name, node in reversed(diagram.nodes.items()):
        if node.kind == "variable" and node.element is not None and len(node.element) == 1:
            labels = node.source.plates[0].labels
            known[node.element[0] if labels is None else labels[node.element[0]]] = name
    known |= {name: name for name in diagram.nodes}
    found = {}
    for key, point in pos.items():
        if (name := known.get(getattr(key, "name", key), "")) not in diagram.nodes:
            raise ModelError(
                f"pos has {key!r}, which is not drawn. The picture has nodes such as {list(diagram.nodes)[:5]}; "
                "a plate's elements need unroll=True, and a Bayesian network's factors need factors=True."
            )
        if name in found:
            raise ModelError(f"pos places {name!r} twice, the second time as {key!r}. Keep one.")
        try:
            found[name] = np.array(point, dtype=float).reshape(2)
        except (TypeError, ValueError):
            found[name] = np.full(2, np.nan)
        if not np.isfinite(found[name]).all():
            raise ModelError(f"pos[{key!r}] must be two finite numbers, (x, y), and is {point!r}.")
    return _normalised(found)


def _normalised(found: Positions) -> Positions:
    from scipy.spatial import KDTree

    names, points = list(found), np.array(list(found.values()))
    distances, pairs = KDTree(points).query(points, 2)
    least = distances[closest := distances[:, 1].argmin(), 1]
    if not least * _WIDEST > np.ptp(points, axis=0).max():
        a, b = (names[i] for i in pairs[closest])
        raise ModelError(f"pos puts {a!r} and {b!r} within 1/{_WIDEST} of the picture's width. Move them apart.")
    return dict(zip(names, (points - points.min(0)) / least))


def undirected_links(diagram: Diagram) -> list[tuple[str, str]]:
    """The pairs of variables that share a factor; none unless most such factors have no direction to make rows of."""
    if diagram.members():
        return []
    edges_of, nodes = diagram.edges_of(), diagram.nodes
    scopes = {
        name: [x for x in dict.fromkeys(edge.other(name) for edge in edges_of[name]) if nodes[x].kind == "variable"]
        for name, node in nodes.items()
        if node.kind == "factor"
    }
    undirected = [scope for name, scope in scopes.items() if len(scope) > 1 and nodes[name].source.out is None]
    directed = [scope for name, scope in scopes.items() if nodes[name].source.out is not None]
    if len(undirected) < max(_FEWEST_LINKS, sum(sum(nodes[x].seen < 1 for x in scope) > 1 for scope in directed)):
        return []
    readers = Counter(name for scope in undirected for name in scope)
    shared = {name for name, count in readers.items() if count == len(undirected)}  # a weight would fold the sheet
    pairs = (pair for scope in undirected for pair in itertools.combinations([x for x in scope if x not in shared], 2))
    return list(dict.fromkeys(pairs))


def squared_up(found: Positions, links: list[tuple[str, str]]) -> Positions:
    """Turned so that the links run along the axes; and exactly a lattice, in reading order, if they form one."""
    import networkx as nx

    points = {name: complex(*point) for name, point in found.items()}
    turn = np.exp(-0.25j * np.angle(sum((points[a] - points[b]) ** 4 for a, b in links)))

    def step(a: str, b: str) -> complex:
        return (1, 1j, -1, -1j)[round(np.angle((points[b] - points[a]) * turn) / (np.pi / 2)) % 4]

    first, second = min(links, key=lambda link: [list(found).index(name) for name in link])
    cells = {first: 0j}
    for a, b in nx.bfs_edges(nx.Graph(links), first):
        cells[b] = cells[a] + step(a, b)
    if len(set(cells.values())) == len(points) and all(cells[b] - cells[a] == step(a, b) for a, b in links):
        points = {name: cell / cells[second] for name, cell in cells.items()}
        points = {name: x.conjugate() for name, x in points.items()} if sum(points.values()).imag > 0 else points
    else:
        points = {name: point * turn for name, point in points.items()}
    return _normalised({name: np.array([x.real, x.imag]) for name, x in points.items()})
