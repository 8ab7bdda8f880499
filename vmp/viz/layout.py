"""Where everything in a picture goes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..errors import ModelError
from . import routing
from .diagram import Diagram, Edge, Node
from .dot import EDGES, FONT, SMALL, SQUARE, clustered, left_aligned, listed, nesting, node_style, plate_label
from .placement import LABEL_STRIP, Placement, crossings
from .text import extra

MOST_NODES = 1500
_FEW = 50  # nodes; a larger picture is placed only once
_EFFORT = 2000  # for crossing plates: tries, times pairs that cross, times nodes squared
STACK = 6.0  # how far the copies behind a folded node stick out
_HEADS = {"none": 0.0, "normal": 7.5, "empty": 7.5, "odot": 6.0}  # their lengths


def graphviz(lines: list[str]) -> Any:
    return extra("pygraphviz").AGraph(string="\n".join(["digraph picture {", *lines, "}"]))


def _measured(texts: list[str], font: dict[str, Any]) -> np.ndarray:
    """Widths and heights, (texts, 2), in the font that will draw them."""
    numbers = {text: i for i, text in enumerate(dict.fromkeys(texts))}
    style = listed(font | {"shape": "plain", "pos": "0,0"})
    graph = graphviz([f"node {style}", *(f"{i} {listed({'label': text})}" for text, i in numbers.items())])
    graph.layout("nop")
    sizes = [[72 * float(graph.get_node(i).attr[side]) for side in ("width", "height")] for i in numbers.values()]
    return np.array([sizes[numbers[text]] if text else (0.0, 0.0) for text in texts]).reshape(-1, 2)


def around(centres: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], -1)


@dataclass
class Layout:
    """Boxes are (left, bottom, right, top) in points: `shapes` and `notes` by node, `boxes` and `labels` by plate.

    `plates` names the boxes. A plate has several only where no one rectangle can hold just its own nodes.
    """

    number: dict[str, int]  # of each node
    round: np.ndarray  # which nodes are circles
    shapes: np.ndarray
    notes: np.ndarray
    plates: list[str]
    boxes: np.ndarray
    labels: np.ndarray
    curves: dict[Edge, np.ndarray]  # from centre to centre
    routed: dict[Edge, np.ndarray] = field(default_factory=dict)  # Graphviz's own: a tip, then control points

    @property
    def texts(self) -> np.ndarray:
        return np.r_[self.notes[self.notes[:, 0] < self.notes[:, 2]], self.labels]

    def ends(self, edge: Edge) -> list[int]:
        return [self.number[edge.tail], self.number[edge.head]]

    def others(self, edge: Edge) -> tuple[np.ndarray, np.ndarray]:
        """The shapes that an edge should miss, and which are round."""
        return np.delete(self.shapes, self.ends(edge), 0), np.delete(self.round, self.ends(edge))

    def route(self, edges: Collection[Edge], texts: np.ndarray) -> None:
        taken: dict[frozenset[str], list[np.ndarray]] = defaultdict(list)
        pairs = Counter(frozenset(edge[:2]) for edge in edges)
        for edge in sorted(edges, key=lambda edge: (edge.role != "out", pairs[frozenset(edge[:2])])):
            pair, clutter = frozenset(edge[:2]), [texts]
            if taken[pair]:  # it has to bend, and does so away from the other edges of its nodes
                near = [curve for ends, curves in taken.items() if len(ends & pair) == 1 for curve in curves]
                clutter += [around(routing.points(curve, np.linspace(0.1, 0.6, 8)), np.full(2, 8.0)) for curve in near]
            start, end = self.shapes[self.ends(edge)].reshape(2, 2, 2).mean(1)
            self.curves[edge] = routing.route(start, end, *self.others(edge), np.concatenate(clutter), taken[pair])
            taken[pair].append(self.curves[edge])

    def _lines(self) -> dict[Edge, np.ndarray]:
        cubics = {edge: [x[i : i + 4] for i in range(1, len(x) - 1, 3)] for edge, x in self.routed.items()}
        return {edge: routing.points(np.array(x)).reshape(-1, 2) for edge, x in (self.curves | cubics).items()}

    def samples(self) -> np.ndarray:
        """Points along every edge."""
        return np.concatenate([np.zeros((0, 2)), *self._lines().values()])

    def spline(self, edge: Edge) -> tuple[np.ndarray, np.ndarray | None]:
        """An edge's curve between its nodes' outlines, and the tip of its arrowhead if it has one."""
        if edge in self.routed:
            return self.routed[edge][1:], self.routed[edge][0]
        head, ends = _HEADS[EDGES[edge.role]["arrowhead"]], self.ends(edge)
        curve, tip = routing.trimmed(self.curves[edge], self.shapes[ends], self.round[ends], head)
        return curve, tip if head else None

    @property
    def bounds(self) -> np.ndarray:
        corners = np.r_[self.shapes + (0, 0, STACK, STACK), self.notes, self.boxes].reshape(-1, 2)
        corners = np.r_[corners, self.samples()]
        return np.r_[corners.min(0), corners.max(0)]

    def overlaps(self) -> int:
        """How many edges run through text, or through a node that is not theirs."""
        lines, texts = self._lines(), self.texts
        return sum(bool(routing.hits(x, texts) + routing.hits(x, *self.others(edge))) for edge, x in lines.items())

    def ugliness(self) -> float:
        extent = np.ptp(self.bounds.reshape(2, 2), axis=0).sum()
        return 1000 * self.overlaps() + routing.tangle(np.reshape(list(self.curves.values()), (-1, 4, 2))) + extent


class Sizes:
    """Widths and heights, in points: of `nodes` and their `notes`, (nodes, 2), and of each plate's label."""

    def __init__(self, diagram: Diagram) -> None:
        nodes = list(diagram.nodes.values())
        self.number = {name: i for i, name in enumerate(diagram.nodes)}
        self.round = np.array([node.kind == "variable" and node.card is None for node in nodes])
        self.notes = _measured([left_aligned(node.notes) for node in nodes], SMALL)
        self.labels = dict(zip(diagram.plates, _measured([plate_label(diagram, x) for x in diagram.plates], SMALL)))
        # The circles share one size, except those whose names need much more.
        texts = _measured([node_style(node)["label"] for node in nodes], FONT)
        needed = np.maximum(np.hypot(texts[:, 0], 0.8 * texts[:, 1]) + 8, 36)
        usual = needed[self.round & (needed <= 68)].max(initial=36)
        boxes = np.maximum(texts + [(2, 2) if node.card else (12, 8) for node in nodes], 22)
        self.nodes = np.where(self.round[:, None], np.maximum(needed, usual)[:, None], boxes)
        self.nodes[[node.kind == "factor" for node in nodes]] = SQUARE


def require_drawable(diagram: Diagram) -> None:
    if len(diagram.nodes) > MOST_NODES:
        raise ModelError(
            f"a picture holds up to {MOST_NODES:,} nodes, and this one has {len(diagram.nodes):,}. "
            "Draw the folded plate form, or a neighbourhood with around=name."
        )


def lay_out(diagram: Diagram) -> Layout:
    """The neatest of a few layouts, from Graphviz's rows for several orders of the nodes."""
    arranger, names = _Arranger(diagram), list(diagram.nodes)
    parts = defaultdict(list)
    for name, path in nesting(diagram).items():
        for depth in range(len(path)):
            parts[path[: depth + 1]].append(name)
    whole, split = list(diagram.members().items()), [(path[-1], names) for path, names in parts.items()]
    # Crossing plates take an integer program, whose cost grows fast with their number and the nodes'.
    pairs = crossings(set(members) for _, members in whole)
    tries = _EFFORT // (pairs * len(names) ** 2 or 1)
    starts, lifted = arranger.starts(), (arranger.rough(names, plate) for plate, _ in whole[:tries])
    for candidates, plates in ((starts[:tries] if pairs < 3 else [], whole), (lifted, whole), (starts, split)):
        if layouts := [layout for rough in candidates for layout in arranger.layouts(rough, plates)]:
            return min(layouts, key=Layout.ugliness)
    raise ModelError("these plates could not be laid out. Draw a neighbourhood with around=name.")


class _Arranger:
    def __init__(self, diagram: Diagram) -> None:
        self.diagram, self.nodes = diagram, list(diagram.nodes.values())
        sizes = Sizes(diagram)
        self.number, self.round = sizes.number, sizes.round
        self._sizes, self._note_sizes, self._label_sizes = sizes.nodes, sizes.notes, sizes.labels
        outs = {edge.tail: edge.head for edge in diagram.edges if edge.role == "out"}
        upright = {(a, b) for a, b in outs.items() if diagram.nodes[a].source.steps != "first"}
        weights = {edge[:2]: 6.0 if edge[:2] in upright else 1.0 for edge in diagram.edges}
        self._links = [(self.number[a], self.number[b], w) for (a, b), w in weights.items() if outs.get(b) != a]
        self._gated = {edge.head for edge in diagram.edges if edge.role == "gate"}
        self._spots = [self._note_spots(i) for i in range(len(self.nodes))]

    def _note_spots(self, i: int) -> np.ndarray:
        """Boxes about a node's centre for its note, the best first. Edges come into a factor from above."""
        (width, height), (x, y) = self._note_sizes[i], self._sizes[i] / 2
        node = self.nodes[i]
        stack = STACK * (len(node.sources) > 1)
        gap = 8 if node.name in self._gated else 5  # room for a gate's ring
        right, left = x + stack + gap + width / 2, -x - gap - width / 2
        levels = (3 - height / 2, -height / 2, 0, height / 2) if node.kind == "factor" else (0, height / 2, -height / 2)
        centres = [(side, level) for level in levels for side in (right, left)]
        if node.kind == "factor" and all(head != i for _, head, _ in self._links):
            centres.insert(0, (0, y + stack + 2 + height / 2))
        return around(np.array(centres), self._note_sizes[i]) if width else np.zeros((1, 4))

    def starts(self) -> list[np.ndarray]:
        """The least tangled of several rough layouts that differ in more than a mirror image."""
        rng, names, roughs = np.random.default_rng(0), list(self.number), dict[Any, np.ndarray]()
        for attempt in range(min(12, 1 + 250 // len(names))):
            rough = self.rough([names[i] for i in rng.permutation(len(names))] if attempt else names)
            orders = (tuple(np.lexsort((sign * rough[:, 0], rough[:, 1].round()))) for sign in (1, -1))
            roughs.setdefault(min(orders), rough)
        found = [variant for rough in roughs.values() for variant in (rough, *self._centred(rough))]
        ends = np.array([(a, a, b, b) for a, b, _ in self._links], dtype=int).reshape(-1, 4)  # as straight curves
        return sorted(found, key=lambda rough: routing.tangle(rough[ends]))[: min(6, 1 + 120 // len(names))]

    def rough(self, order: list[str], lifted: str | None = None) -> np.ndarray:
        """Graphviz's centres, (nodes, 2), when it meets the nodes in this order.

        The nodes of a `lifted` plate stand above their fellows: three plates cannot cross from one row.
        """

        def statement(node: Node) -> str:
            i = self.number[node.name]
            return f"{i} [width={(self._sizes[i, 0] + self._note_sizes[i, 0] / 2) / 72:.3f}]"

        diagram = replace(self.diagram, nodes={name: self.diagram.nodes[name] for name in order})
        turn = {self.number[name]: position for position, name in enumerate(order)}
        lines = ["newrank=true; splines=none; nslimit=4", 'node [shape=box, fixedsize=true, label=""]']
        lines += clustered(diagram, statement, lambda plate: {"margin": 8})
        inputs, readers = Counter(head for _, head, _ in self._links), Counter[int]()
        for a, b, weight in sorted(self._links, key=lambda link: turn[link[0]]):
            readers[a] += 1
            if readers[a] > 10 and inputs[b] > 1:  # Graphviz takes minutes over a hub's many long edges
                inputs[b] -= 1
                continue
            lift = lifted in self.nodes[a].plates and self.nodes[a].plates != self.nodes[b].plates
            lines.append(f"{a} -> {b} [weight={weight:.0f}, minlen={1 + 2 * lift}]")
        graph = graphviz(lines)
        graph.layout("dot")
        return np.array([graph.get_node(i).attr["pos"].split(",") for i in range(len(self.nodes))], dtype=float)

    def _centred(self, rough: np.ndarray) -> Iterator[np.ndarray]:
        """With the plates of the busiest factor in the middle of its inputs. Graphviz leaves them at one end."""
        plates = [np.array([self.number[name] for name in names]) for names in self.diagram.members().values()]
        for hub, _ in Counter(head for _, head, _ in self._links).most_common(1):
            block = np.isin(np.arange(len(rough)), [i for plate in plates if hub in plate for i in plate])
            inputs = sorted(rough[tail, 0] for tail, head, _ in self._links if head == hub and not block[tail])
            if block.any() and len(inputs) > 2:
                x, cut = rough[:, 0], inputs[(len(inputs) - 1) // 2]
                cut = max([cut, *(x[plate].max() for plate in plates if hub not in plate and x[plate].min() <= cut)])
                moved = np.where(block, x - x[block].min() + cut + 10, x + (x > cut) * (np.ptp(x[block]) + 20))
                yield np.c_[moved, rough[:, 1]]

    def layouts(self, rough: np.ndarray, plates: list[tuple[str, list[str]]]) -> Iterator[Layout]:
        """Places the nodes, moves any text that lies on an edge, and places them again."""
        names = [plate for plate, _ in plates]
        placement = Placement(rough, self._links, [{self.number[name] for name in names} for _, names in plates])
        sizes = np.reshape([self._label_sizes[name] for name in names], (-1, 2))
        pull = np.zeros(len(self.nodes))
        for tail, head, _ in self._links:
            pull[[tail, head]] += (rough[head, 0] - rough[tail, 0]) * np.array([1, -1])
        # A note starts on the side that its node's edges leave free.
        picks = [int(x > 30 and spots[0, 0] > 0) for x, spots in zip(pull, self._spots)]
        bulk, signs = around(np.zeros(2), self._sizes), np.array([-1, -1, 1, 1])
        bulk[[len(node.sources) > 1 for node in self.nodes], 2:] += STACK
        for _ in range(4):
            notes = np.array([spots[pick] for spots, pick in zip(self._spots, picks)])
            if (found := placement.solve(np.maximum(bulk * signs, notes * signs), sizes[:, 0] + 20)) is None:
                return
            centres, boxes = np.tile(found[0], 2), found[1]
            shapes, none = around(found[0], self._sizes), np.zeros((0, 4))
            layout = Layout(self.number, self.round, shapes, notes + centres, names, boxes, none, {})
            layout.route(self.diagram.edges, none)
            lines = layout.samples()
            layout.labels = plate_labels(boxes, sizes, lines)
            if routing.hits(lines, layout.texts):
                layout.route(self.diagram.edges, layout.texts)
            yield layout
            if len(self.nodes) > _FEW:
                return
            better = [_clearest(spots + at, pick, lines) for spots, at, pick in zip(self._spots, centres, picks)]
            if better == picks:
                return
            picks = better


def _clearest(spots: np.ndarray, pick: int, lines: np.ndarray) -> int:
    if len(spots) == 1 or not routing.hits(lines, spots[pick : pick + 1]):
        return pick
    return int(np.argmin([routing.hits(lines, spot[None]) for spot in spots]))


def plate_labels(boxes: np.ndarray, sizes: np.ndarray, lines: np.ndarray) -> np.ndarray:
    """Each along its plate's bottom, in a corner if that is clear."""
    uprights = [np.linspace((x, box[1]), (x, box[3]), int(box[3] - box[1]) // 4) for box in boxes for x in box[::2]]
    lines, labels = np.concatenate([lines, *uprights]), []
    for box, size in zip(boxes, sizes):
        xs = np.linspace(box[2] - 9 - size[0] / 2, box[0] + 9 + size[0] / 2, 25)[[0, 24, *range(1, 24)]]
        spots = around(np.c_[xs, np.full(25, box[1] + LABEL_STRIP / 2 + 1.5)], size)
        costs = (routing.depth(lines[abs(lines[:, 1] - box[1]) < 30], spots) > -2.5).sum(0)
        # Inside a plate that crosses its own, a label could be read as that one's.
        crossing = boxes[(boxes[:, :2] > box[:2]).any(1) | (boxes[:, 2:] < box[2:]).any(1)]
        shared = (routing.depth((spots[:, :2] + spots[:, 2:]) / 2, crossing) > 0).any(1)
        labels.append(spots[np.argmin(costs + 0.5 * shared)])
    return np.reshape(labels, (-1, 4))
