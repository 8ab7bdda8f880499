"""The layouts that need no plates to cross: a Bayesian network's, and one about nodes whose positions are fixed."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import ModelError
from . import routing
from .diagram import Diagram
from .dot import plate_label
from .layout import Layout, Sizes, around, graphviz, lay_out, plate_labels, require_drawable
from .placement import LABEL_STRIP
from .positions import Positions, squared_up, undirected_links

_GAP = 7.0  # points about a node that is placed here
_TURNS = np.exp(0.125j * np.pi * np.array([6, 2, 10, 14, 4, 12, 0, 8, 5, 3, 7, 1, 9, 15, 11, 13]))  # diagonals first


def arranged(diagram: Diagram, fixed: Positions | None) -> Layout:
    """In rows, unless positions are given or the graph has no direction."""
    require_drawable(diagram)
    if fixed is None and all(node.card for node in diagram.nodes.values()):
        return _of_cards(diagram)
    if fixed is None and (links := undirected_links(diagram)):
        fixed = _by_springs(diagram, links)
    return lay_out(diagram) if fixed is None else _about(diagram, fixed)


def _of_cards(diagram: Diagram) -> Layout:
    """Graphviz's, with its edges, which wind between the cards."""
    sizes = Sizes(diagram)
    ends = {edge: (sizes.number[edge.tail], sizes.number[edge.head]) for edge in diagram.edges}
    lines = ["nslimit=4; mclimit=0.5" * (len(ends) > 300), "graph [nodesep=0.25, ranksep=0.45]; edge [arrowsize=0.7]"]
    lines += ['node [shape=box, fixedsize=true, label=""]']
    lines += [f"{i} [width={width:.4f}, height={height:.4f}]" for i, (width, height) in enumerate(sizes.nodes / 72)]
    graph = graphviz(lines + [f"{a} -> {b}" for a, b in ends.values()])
    graph.layout("dot")
    centres = np.concatenate([_points(graph.get_node(i)) for i in sizes.number.values()])
    routed = {edge: _points(graph.get_edge(*pair)) for edge, pair in ends.items()}
    shapes, none = around(centres, sizes.nodes), np.zeros((0, 4))
    layout = Layout(sizes.number, sizes.round, shapes, np.tile(centres, 2), [], none, none, {}, routed)
    for plate in diagram.members():  # every card is on every plate
        layout.plates.append(plate)
        layout.boxes = np.r_[layout.boxes, [_plate_about(layout.bounds[None], sizes.labels[plate])]]
    layout.labels = plate_labels(
        layout.boxes, np.reshape([sizes.labels[x] for x in layout.plates], (-1, 2)), none[:, :2]
    )
    return layout


def _points(part: Any) -> np.ndarray:
    """Of a node or an edge that Graphviz has placed, (points, 2)."""
    return np.array([point.split(",")[-2:] for point in part.attr["pos"].split()], dtype=float)


def _plate_about(held: np.ndarray, label: np.ndarray) -> np.ndarray:
    box = np.r_[held[:, :2].min(0) - (8, LABEL_STRIP + 4), held[:, 2:].max(0) + 8]
    return box + np.array([-1, 0, 1, 0]) * max(label[0] + 20 - (box[2] - box[0]), 0) / 2


def _by_springs(diagram: Diagram, links: list[tuple[str, str]]) -> Positions | None:
    linked = {name for link in links for name in link}
    number = {name: i for i, name in enumerate(diagram.nodes) if name in linked}
    lines = ['start=self; splines=none; overlap=vpsc; node [shape=point, width=0.6, label=""]']
    graph = graphviz(lines + [f"{number[a]} -> {number[b]}" for a, b in links])
    graph.layout("neato")
    found = {name: _points(graph.get_node(i))[0] for name, i in number.items()}
    try:
        return squared_up(found, links)
    except ModelError:  # too long and thin to draw to scale
        return None


def _about(diagram: Diagram, fixed: Positions) -> Layout:
    """Each other node takes a clear spot near its neighbours, and then each note beside its node."""
    sizes = Sizes(diagram)
    number, centres = sizes.number, _centres(diagram, sizes, fixed)
    shapes, none = around(centres, sizes.nodes), np.zeros((0, 4))
    layout = Layout(number, sizes.round, shapes, np.tile(centres, 2), [], none, none, {})
    layout.route(diagram.edges, none)
    lines = layout.samples()
    for i in sorted(np.flatnonzero(sizes.notes[:, 0]), key=lambda i: -sizes.notes[i].prod()):
        spots = _note_spots(sizes.nodes[i], sizes.notes[i], sizes.round[i]) + np.tile(centres[i], 2)
        near = lines[np.maximum(*abs(lines - centres[i]).T) < (sizes.nodes[i] + sizes.notes[i]).max() + 10]
        others = np.r_[np.delete(shapes, i, 0), layout.texts]
        layout.notes[i] = spots[np.argmin((routing.depth(near, spots) > -1.5).sum(0) + 50 * _clashes(spots, others, 2))]
    extents = np.c_[np.minimum(shapes, layout.notes)[:, :2], np.maximum(shapes, layout.notes)[:, 2:]]
    members = {plate: {number[name] for name in names} for plate, names in diagram.members().items()}
    boxes: dict[str, np.ndarray] = {}
    for plate, own in sorted(members.items(), key=lambda item: len(item[1])):
        held = np.array([*extents[list(own)], *(box for other, box in boxes.items() if members[other] <= own)])
        box = _plate_about(held, sizes.labels[plate])
        if _clashes(box[None], np.delete(extents, list(own), 0), 0)[0]:
            return _about(_with_plate_as_notes(diagram, plate), fixed)
        boxes[plate] = box
    layout.plates, layout.boxes = list(boxes), np.reshape(list(boxes.values()), (-1, 4))
    layout.labels = plate_labels(layout.boxes, np.reshape([sizes.labels[plate] for plate in boxes], (-1, 2)), lines)
    if routing.hits(lines, layout.texts):
        layout.route(diagram.edges, layout.texts)
    return layout


def _with_plate_as_notes(diagram: Diagram, plate: str) -> Diagram:
    """For a plate whose box would hold nodes that are not its own."""
    for name in diagram.members()[plate]:
        node = diagram.nodes[name]
        plates = tuple(other for other in node.plates if other != plate)
        diagram.nodes[name] = replace(node, plates=plates, notes=[*node.notes, f"[{plate_label(diagram, plate)}]"])
    return diagram


def _centres(diagram: Diagram, sizes: Sizes, fixed: Positions) -> np.ndarray:
    """(nodes, 2), in points."""
    count, pinned = len(sizes.nodes), [sizes.number[name] for name in fixed]
    joined = np.zeros((count, count), dtype=bool)
    for edge in diagram.edges:
        joined[sizes.number[edge.tail], sizes.number[edge.head]] = True
    joined |= joined.T
    free = np.setdiff1d(np.arange(count), pinned)
    centres = np.zeros((count, 2))
    centres[pinned] = np.array(list(fixed.values())) * (sizes.nodes.max() + sizes.notes.max() + 60)
    # Each free node would like to be at the mean of its neighbours; a part with no fixed node, at the origin.
    laplacian = np.diag(joined.sum(1) + 1e-9) - joined
    centres[free] = np.linalg.solve(laplacian[free][:, free], joined[free] @ centres)
    wanted, is_placed, lines = centres.copy(), np.isin(np.arange(count), pinned), [np.zeros((0, 2))]
    for a, b in np.argwhere(np.triu(joined) & np.outer(is_placed, is_placed)):
        lines.append(np.linspace(centres[a], centres[b], 30))
    while not is_placed.all():
        i = int(np.argmax(np.where(is_placed, -1, joined[:, is_placed].sum(1))))  # those between others go first
        beside = np.flatnonzero(joined[i] & is_placed)
        target = wanted[i] + ((centres - wanted)[beside].mean(0) if len(beside) else 0)
        taken = around(centres[is_placed], sizes.nodes[is_placed] + 20 * joined[i, is_placed, None])
        centres[i] = _clear_spot(target, sizes.nodes[i], taken, np.concatenate(lines))
        lines += [np.linspace(centres[i], centres[j], 16) for j in beside]
        is_placed[i] = True
    return centres


def _clear_spot(target: np.ndarray, size: np.ndarray, boxes: np.ndarray, lines: np.ndarray) -> np.ndarray:
    """The nearest that is on none of the boxes and lines."""
    radius, distances = 0.0, np.maximum(*abs(lines - target).T)
    while True:
        spots = target + radius * np.c_[_TURNS.real, _TURNS.imag]
        own, near = around(spots, size), lines[distances < radius + size.max() + _GAP]
        close = boxes[routing.depth(target, boxes) > -radius - size.max() - _GAP]
        if (clear := (_clashes(own, close, _GAP) == 0) & ~(routing.depth(near, own) > -_GAP).any(0)).any():
            return spots[clear.argmax()]
        radius = max(radius * 1.15, radius + 18)


def _clashes(spots: np.ndarray, boxes: np.ndarray, gap: float) -> np.ndarray:
    """How many of the boxes each spot comes within `gap` of."""
    return ((spots[:, None, :2] < boxes[:, 2:] + gap) & (boxes[:, :2] < spots[:, None, 2:] + gap)).all(-1).sum(1)


def _note_spots(node: np.ndarray, note: np.ndarray, is_round: bool) -> np.ndarray:
    """Boxes on each side of a node at the origin, and at its corners."""
    sides, corners = np.array([(1, 0), (-1, 0), (0, 1), (0, -1)]), np.array([(1, -1), (1, 1), (-1, -1), (-1, 1)])
    corner = node / 2 * (0.75 if is_round else 0.4) + 3
    return around(np.r_[sides * ((node + note) / 2 + 4), corners * (corner + note / 2)], note)
