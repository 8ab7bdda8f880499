"""What a picture shows, apart from where: nodes, edges and plates, as written or unrolled."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..errors import ModelError
from ..graph.constraints import Constraint
from ..graph.expressions import Choice, Expression, Indexed, PlateSum, Position, Previous
from ..graph.factor_graph import FactorGraph
from ..graph.logic import Logic
from ..graph.nodes import Data, FactorNode, Named, Variable, sizes
from ..graph.plates import Plate

MOST_UNROLLED = 100_000  # nodes, and ten times as many edges
Element = tuple[int, ...]
Chosen = Mapping[Plate, Sequence[int]]


class Card(NamedTuple):
    """A variable of a Bayesian network: its states, each with its probability if that is known."""

    rows: list[tuple[str, float | None]]
    remark: str


@dataclass(eq=False)
class Node:
    """It stands for `sources`: one node of the graph, an `element` of one, or many like nodes."""

    name: str
    sources: list[Any]
    plates: tuple[str, ...]
    element: Element | None = None
    notes: list[str] = field(default_factory=list)  # the lines beside it
    joint: bool = False
    conditioned: bool = False
    card: Card | None = None

    @property
    def source(self) -> Any:
        return self.sources[0]

    @property
    def kind(self) -> str:
        if isinstance(self.source, FactorNode):
            return "factor"
        return "data" if isinstance(self.source, Data) else "variable"

    @property
    def form(self) -> str:
        """A factor's distribution, or a variable's family."""
        return "" if self.kind == "data" else type(getattr(self.source, "factor", None) or self.source.family).__name__

    @property
    def is_constraint(self) -> bool:
        return isinstance(getattr(self.source, "factor", None), Constraint | Logic)

    @property
    def seen(self) -> float:
        """The share of a variable's entries that are observed."""
        if self.kind != "variable" or self.source.observed is None:
            return 0.0
        missing = self.source.missing
        return 1.0 if missing is None else 1.0 - float(np.mean(missing[self.element or ()]))


class Edge(NamedTuple):
    """From a factor with the role "out"; or into one as a "value", "gate", "lookup" or "previous" step.

    Between two cards, the role is "parent".
    """

    tail: str
    head: str
    role: str

    def other(self, end: str) -> str:
        return self.head if end == self.tail else self.tail


@dataclass
class Diagram:
    """`edges` gives each edge's ports, and `plates` each plate's size, as text. A submodel is a plate with none."""

    nodes: dict[str, Node]
    edges: dict[Edge, tuple[str, ...]]
    plates: dict[str, str]

    def connect(self, edge: Edge, ports: Iterable[str]) -> None:
        self.edges[edge] = tuple(dict.fromkeys((*self.edges.get(edge, ()), *ports)))

    def edges_of(self) -> dict[str, list[Edge]]:
        """The edges at each node."""
        found: dict[str, list[Edge]] = {name: [] for name in self.nodes}
        for edge in self.edges:
            found[edge.tail].append(edge)
            found[edge.head].append(edge)
        return found

    def members(self) -> dict[str, list[str]]:
        """The nodes on each plate that has any."""
        members = defaultdict(list)
        for node in self.nodes.values():
            for plate in node.plates:
                members[plate].append(node.name)
        return {plate: members[plate] for plate in self.plates if plate in members}


def plate_form(graph: FactorGraph) -> Diagram:
    diagram = Diagram({}, {}, {})
    for name, source in graph.nodes.items():
        if isinstance(source, Plate):
            sequences = "" if source.lengths is None else f" in {len(source.lengths):,} sequences"
            diagram.plates[name] = f"{source.size:,}{sequences}{'' if source.counts is None else ', with counts'}"
            continue
        plates = source.plates[:-1] if getattr(source, "steps", None) == "first" else source.plates
        diagram.nodes[name] = Node(name, [source], tuple(plate.name for plate in plates))
        if isinstance(source, FactorNode):
            for port, argument in source.factor.arguments.items():
                for leaf, role, _ in _reads(argument, None):
                    if isinstance(leaf, Named):
                        diagram.connect(Edge(leaf.name, name, role), [port])
            if source.out is not None:
                diagram.connect(Edge(name, source.out.name, "out"), [])
    return diagram


def unrolled(graph: FactorGraph) -> Diagram:
    """One node for each plate element. An edge joins a factor to the elements that it can read."""
    sources = [node for node in graph.nodes.values() if not isinstance(node, Plate)]
    _require_small(sum(math.prod(sizes(source.plates)) for source in sources), MOST_UNROLLED, "nodes")
    diagram, names = Diagram({}, {}, {}), {}
    for source in sources:
        mask = getattr(source, "mask", None)
        for element in np.ndindex(sizes(source.plates)):
            if mask is None or mask[element[-1]]:
                name = element_name(source.name, source.plates, element)
                while element and (name in diagram.nodes or name in graph):
                    name += "'"
                names[source, element], diagram.nodes[name] = name, Node(name, [source], (), element)
    for (source, element), name in names.items():
        if not isinstance(source, FactorNode):
            continue
        chosen = {plate: [position] for plate, position in zip(source.plates, element)}
        for port, argument in source.factor.arguments.items():
            for leaf, role, where in _reads(argument, chosen):
                for read in _elements(leaf, where) if isinstance(leaf, Named) else ():
                    diagram.connect(Edge(names[leaf, read], name, role), [port])
        if source.out is not None:
            diagram.connect(Edge(name, names[source.out, element], "out"), [])
        _require_small(len(diagram.edges), 10 * MOST_UNROLLED, "edges")
    return diagram


def box_submodels(diagram: Diagram, graph: FactorGraph) -> None:
    """Puts the nodes of each `g.when` on a plate of its own. A variable of several submodels is in what they share."""
    for node in diagram.nodes.values() if graph.conditions else ():
        own = (graph.densities(node.source) if node.kind == "variable" else []) or [node.source]
        conditions = [graph.conditions.get(x.name, ()) for x in own]
        shared = itertools.takewhile(lambda level: len(set(level)) == 1, zip(*conditions))
        states = [
            f"{gate} = {state if graph[gate].categories is None else graph[gate].categories.index[state]}"
            for (gate, state), *_ in shared
        ]
        boxes = [f"when {', '.join(states[:depth])}" for depth in range(1, len(states) + 1)]
        node.plates += tuple(boxes)
        diagram.plates |= dict.fromkeys(boxes, "")


def without_indices(diagram: Diagram) -> Diagram:
    """Once unrolled, a look-up is its edge, and a potential's table is its square."""

    def is_told(edge: Edge) -> bool:
        return edge.role == "lookup" or diagram.nodes[edge.head].form == "Potential"

    edges_of = diagram.edges_of()
    data = [name for name, node in diagram.nodes.items() if node.kind == "data" and edges_of[name]]
    gone = {name for name in data if all(map(is_told, edges_of[name]))}
    nodes = {name: node for name, node in diagram.nodes.items() if name not in gone}
    return Diagram(nodes, {edge: ports for edge, ports in diagram.edges.items() if edge.tail in nodes}, diagram.plates)


def copies(plates: Sequence[Plate]) -> np.ndarray:
    """How many each element stands for, (*plates,)."""
    counts = np.ones(())
    for plate in plates:
        counts = np.multiply.outer(counts, plate.copies)
    return counts


def element_name(name: str, plates: Sequence[Plate], position: Sequence[int]) -> str:
    """`position` runs over the plates, which give it their labels, and then over the value's own axes."""
    labels = [i if plate.labels is None else plate.labels[i] for plate, i in zip(plates, position)]
    return f"{name}[{', '.join(map(str, [*labels, *position[len(plates) :]]))}]" if len(position) else name


def _require_small(count: int, most: int, what: str) -> None:
    if count > most:
        raise ModelError(f"unrolled, this graph has over {most:,} {what}. Use the plate form, or fewer rows of data.")


def _reads(expression: Expression, chosen: Chosen | None, role: str = "value") -> Iterator[tuple[Any, str, Any]]:
    """Each leaf, its role, and the positions along plates at which it is read; a plate left out is read whole."""
    if not expression.children:
        indexing = "gate" if isinstance(expression, Variable) and not expression.complete else "lookup"
        yield expression, indexing if role == "index" else role, chosen
    elif isinstance(expression, Choice):
        inner, *indices = expression.children
        within = chosen
        if chosen is not None and isinstance(expression, Indexed):
            within = {**chosen, **{plate: _picks(i, plate, chosen) for plate, i in zip(expression.used, indices)}}
        yield from _reads(inner, within, "previous" if role == "value" and isinstance(indices[0], Previous) else role)
        for index in indices:
            yield from _reads(index, chosen, "index")
    else:
        if chosen is not None and isinstance(expression, PlateSum):
            chosen = {plate: positions for plate, positions in chosen.items() if plate is not expression.over}
        for child in expression.children:
            yield from _reads(child, chosen, role)


def _elements(leaf: Expression, chosen: Chosen) -> Iterator[Element]:
    return itertools.product(*(chosen.get(plate, range(plate.size)) for plate in leaf.plates))


def _picks(index: Expression, plate: Plate, chosen: Chosen) -> Sequence[int]:
    """The positions along a plate that an index can take."""
    leaf, _, where = next(_reads(index, chosen))
    if isinstance(leaf, Position):
        return [int(leaf.values)]
    known = isinstance(leaf, Data | Previous) or (isinstance(leaf, Variable) and leaf.complete)
    if not known or leaf.shape or not all(isinstance(part, Indexed) for part in index.walk() if part.children):
        return range(plate.size)
    return sorted({int(leaf.codes(plate)[element]) for element in _elements(leaf, where)})


def neighbourhood(diagram: Diagram, names: Iterable[str], radius: int) -> Diagram:
    """The nodes within `radius` factors of those named, with all that those factors read."""
    beside = {name: {edge.other(name) for edge in edges} for name, edges in diagram.edges_of().items()}
    near = set(names)
    for name in near - diagram.nodes.keys():
        raise ModelError(f"{name!r} is not a variable, factor or data node, such as {list(diagram.nodes)[:5]}.")
    factors = {name for name in near if diagram.nodes[name].kind == "factor"}
    spreading = near - factors
    for _ in range(radius):
        factors |= {other for name in spreading for other in beside[name]}
        reached = {other for name in factors for other in beside[name]}
        spreading = {name for name in reached - near if diagram.nodes[name].kind == "variable"}
        near |= factors | reached
    return Diagram(
        {name: node for name, node in diagram.nodes.items() if name in near},
        {edge: ports for edge, ports in diagram.edges.items() if edge.tail in near and edge.head in near},
        diagram.plates,
    )
