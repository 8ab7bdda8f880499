"""A graph or a fit as SVG, PNG or PDF."""

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import ModelError
from ..fitting.fit import Fit
from ..graph.factor_graph import FactorGraph
from .diagram import Diagram, Node
from .dot import EDGES, FONT, INK, QUIET, SMALL, left_aligned, listed, node_style, plate_label, plate_style
from .free_layout import arranged
from .layout import STACK, Layout, graphviz
from .notes import annotated
from .positions import given_positions

FORMATS = ("svg", "png", "pdf")


class Picture:
    """A drawn graph, which displays itself in Jupyter. In its SVG, node i has the id "n{i}" and edge i "e{i}"."""

    def __init__(self, diagram: Diagram, pos: Mapping[Any, Any] | None = None) -> None:
        self.diagram = diagram
        fixed = None if pos is None else given_positions(diagram, pos)
        self.layout = arranged(diagram, fixed) if diagram.nodes else None
        self._lines = [] if self.layout is None else _statements(diagram, self.layout)

    def render(self, format: str, dpi: float = 200) -> bytes:
        """The bytes of an "svg", "png" or "pdf" file. `dpi` is a PNG's."""
        _require_format(format)
        if not dpi > 0:
            raise ModelError(f"dpi must be positive, and is {dpi!r}.")
        settings = {"pad": 0.08, "outputorder": "nodesfirst"} | ({"dpi": dpi} if format == "png" else {})
        return graphviz([f"graph {listed(settings)}", *self._lines]).draw(format=format, prog="nop2")

    def save(self, path: str | os.PathLike[str], dpi: float = 200) -> None:
        """In the format that the path's suffix names."""
        Path(path).write_bytes(self.render(_suffix(path), dpi))

    @cached_property
    def svg(self) -> str:
        """The <svg> element alone."""
        text = self.render("svg").decode()
        return text[text.index("<svg") :]

    def _repr_svg_(self) -> str:
        return self.svg

    def __repr__(self) -> str:
        return f"Picture({len(self.diagram.nodes):,} nodes, {len(self.diagram.edges):,} edges)"


def draw(
    subject: FactorGraph | Fit,
    path: str | os.PathLike[str] | None = None,
    *,
    around: Any = None,
    radius: int = 1,
    unroll: bool = False,
    fold: bool = True,
    pos: Mapping[Any, Any] | None = None,
    names: bool = False,
    rules: bool = False,
    factors: bool = False,
    dpi: float = 200,
) -> Picture:
    """Draws a graph, or a fit with its posteriors and what q keeps together.

    Parameters
    ----------
    subject : FactorGraph or Fit
    path : str or path, optional
        A .svg, .png or .pdf file to write.
    around : node, name or a list of them, optional
        Only what lies within `radius` factors of these is drawn.
    radius : int
    unroll : bool
        Whether to draw each plate element.
    fold : bool
        Whether to draw eight or more like nodes as one.
    pos : mapping, optional
        From some nodes or their names to (x, y), in any units and with y up. The other nodes go near their neighbours,
        and nothing folds. When unrolled, a key may be the label of a variable's element, as in NetworkX's layouts.
    names : bool
        Whether every factor shows its name. Otherwise only those that you named do.
    rules : bool
        Whether every factor shows its message rule. Otherwise VMP goes unmarked.
    factors : bool
        Whether to draw a Bayesian network as a factor graph, as `names`, `rules` and `unroll` also do.
    dpi : float
        The resolution of a PNG.

    Returns
    -------
    Picture
        It displays itself in Jupyter.
    """
    if path is not None:
        _require_format(_suffix(path))
    fold = fold and pos is None
    picture = Picture(annotated(subject, unroll, around, radius, fold, factors=factors, names=names, rules=rules), pos)
    if path is not None:
        picture.save(path, dpi)
    return picture


def mimebundle(subject: FactorGraph | Fit) -> dict[str, str]:
    """What Jupyter shows. Showing a value never raises: text says why there is no picture."""
    try:
        return {"text/plain": repr(subject), "image/svg+xml": draw(subject).svg}
    except (ImportError, ModelError) as error:
        return {"text/plain": f"{subject!r}\n({error})"}


def _suffix(path: str | os.PathLike[str]) -> str:
    return Path(path).suffix.lower().removeprefix(".")


def _require_format(format: str) -> None:
    if format not in FORMATS:
        raise ModelError(f"a picture is a .svg, .png or .pdf file, and {format!r} is none of them.")


def _classes(node: Node) -> str:
    """For a style sheet."""
    marks = {"observed": node.seen == 1, "partly": 0 < node.seen < 1, "joint": node.joint}
    marks |= {"conditioned": node.conditioned, "constraint": node.is_constraint, "card": node.card is not None}
    return " ".join([node.kind, *(mark for mark, holds in marks.items() if holds)])


def _statements(diagram: Diagram, layout: Layout) -> list[str]:
    """DOT with every position fixed. Names appear only inside labels."""
    bounds = layout.bounds

    def at(*points: np.ndarray) -> str:
        return " ".join("{:.2f},{:.2f}".format(*(point - bounds[:2])) for point in points)

    def placed(box: np.ndarray) -> dict[str, Any]:
        width, height = (box[2:] - box[:2]) / 72
        return {"pos": at((box[:2] + box[2:]) / 2), "width": f"{width:.4f}", "height": f"{height:.4f}"}

    text = SMALL | {"shape": "plain"}
    lines = [
        f"graph {listed({'bb': at(bounds[:2], bounds[2:]).replace(' ', ','), 'notranslate': 'true'})}",
        f"node {listed(FONT | {'fixedsize': 'shape', 'margin': 0, 'color': INK})}",
        f"edge {listed({'color': INK, 'arrowsize': 0.7, 'penwidth': 0.9})}",
    ]
    for i, (plate, box, label) in enumerate(zip(layout.plates, layout.boxes, layout.labels)):
        frame = {"shape": "box", "label": "", "class": "plate" if diagram.plates[plate] else "plate submodel"}
        title = {"label": plate_label(diagram, plate), "fontcolor": QUIET, "class": "label"}
        lines.append(f"p{i} {listed(plate_style(diagram, plate) | placed(box) | frame)}")
        lines.append(f"l{i} {listed(text | placed(label) | title)}")
    for i, (node, shape, note) in enumerate(zip(diagram.nodes.values(), layout.shapes, layout.notes)):
        style, step = node_style(node), STACK / 2.4 * np.tile((1, node.kind != "variable"), 2)
        for copy in (2, 1) if len(node.sources) > 1 else ():
            behind = {"label": "", "penwidth": 0.7, "class": "copy"}
            behind |= {"fillcolor": "white"} if node.kind == "factor" else {}
            lines.append(f"c{copy}_{i} {listed(style | placed(shape + copy * step) | behind)}")
        lines.append(f"n{i} {listed(style | placed(shape) | {'id': f'n{i}', 'class': _classes(node)})}")
        if node.notes:
            words = {"label": left_aligned(node.notes), "id": f"t{i}", "class": "note"}
            lines.append(f"t{i} {listed(text | placed(note) | words)}")
    for i, edge in enumerate(diagram.edges):
        curve, tip = layout.spline(edge)
        path = {"pos": at(*curve) if tip is None else f"e,{at(tip, *curve)}", "id": f"e{i}", "class": edge.role}
        lines.append(f"n{layout.number[edge.tail]} -> n{layout.number[edge.head]} {listed(EDGES[edge.role] | path)}")
    return lines
