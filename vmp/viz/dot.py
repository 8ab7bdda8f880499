"""The notation, as Graphviz attributes, and a diagram as DOT text."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..fitting.fit import Fit
from ..graph.factor_graph import FactorGraph
from .diagram import Diagram, Node
from .notes import annotated
from .text import short, visible, wrapped

Attributes = dict[str, Any]

INK, QUIET, ACCENT = "#1b1b1b", "#555555", "#1f5a96"
FONT: Attributes = {"fontname": "Helvetica,Arial,Liberation Sans,sans-serif", "fontsize": 11, "fontcolor": INK}
SMALL: Attributes = FONT | {"fontsize": 9.5}
PLATE: Attributes = {"style": "rounded", "color": "#777777", "penwidth": 0.9}
SQUARE = 10  # points
EDGES: dict[str, Attributes] = {
    "out": {"arrowhead": "normal"},
    "value": {"arrowhead": "none"},
    "previous": {"arrowhead": "empty"},
    "gate": {"arrowhead": "odot", "style": "dashed"},
    "lookup": {"arrowhead": "none", "style": "dotted", "penwidth": 1.6},
}


def identifier(name: str) -> str:
    """Distinct names stay distinct."""
    return '"' + visible(name.replace("\\", "\\\\")).replace('"', '\\"') + '"'


def listed(attributes: Mapping[str, Any]) -> str:
    """Graphviz reads backslashes and HTML entities inside strings, so both are escaped."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n", "\r": "\\l"})
    return "[" + ", ".join(f'{key}="{str(value).translate(escapes)}"' for key, value in attributes.items()) + "]"


def left_aligned(lines: list[str]) -> str:
    return "".join(line + "\r" for line in lines)


def node_style(node: Node) -> Attributes:
    if node.kind == "factor":
        return {"shape": "square", "style": "filled", "fillcolor": INK, "label": "", "width": round(SQUARE / 72, 3)}
    label = wrapped(node.name)
    if node.kind == "data":
        return {"shape": "box", "style": "filled,rounded", "fillcolor": "#eeeeee", "color": "#999999", "label": label}
    fill = "#c4c4c4" if node.seen == 1 else "#dddddd" if node.seen else "white"
    outline = {"color": ACCENT, "penwidth": 2.8} if node.joint else {}
    return {"shape": "circle", "style": "filled", "fillcolor": fill, "label": label} | outline


def plate_label(diagram: Diagram, plate: str) -> str:
    return f"{short(plate)} ({diagram.plates[plate]})"


def nesting(diagram: Diagram) -> dict[str, tuple[str, ...]]:
    """Each node's plates, outermost first. A plate that crosses another turns up under several prefixes."""
    members = diagram.members()
    order = {plate: position for position, plate in enumerate(sorted(members, key=lambda x: -len(members[x])))}
    return {name: tuple(sorted(node.plates, key=order.__getitem__)) for name, node in diagram.nodes.items()}


def clustered(diagram: Diagram, statement: Callable[[Node], str], style: Callable[[str], Attributes]) -> list[str]:
    """Each node's statement, inside nested clusters."""
    paths, count = nesting(diagram), itertools.count()

    def inside(names: list[str], depth: int) -> Iterator[str]:
        deeper, indent = defaultdict(list), "  " * (depth + 1)
        for name in names:
            if len(paths[name]) == depth:
                yield indent + statement(diagram.nodes[name])
            else:
                deeper[paths[name][depth]].append(name)
        for plate, within in deeper.items():
            yield f"{indent}subgraph cluster_{next(count)} {{"
            yield f"{indent}  graph {listed(style(plate))}"
            yield from inside(within, depth + 1)
            yield indent + "}"

    return list(inside(list(diagram.nodes), 0))


def to_dot(
    subject: FactorGraph | Fit, *, unroll: bool = False, around: Any = None, radius: int = 1, fold: bool = True
) -> str:
    """Graphviz source. Clusters cannot cross, so a crossing plate is several.

    Parameters
    ----------
    subject : FactorGraph or Fit
    unroll, around, radius, fold
        As for `draw`.

    Returns
    -------
    str
    """
    diagram = annotated(subject, unroll, around, radius, fold)

    def statement(node: Node) -> str:
        notes = {"xlabel": "\n".join(node.notes)} if node.notes else {}
        return f"{identifier(node.name)} {listed(node_style(node) | notes)}"

    def style(plate: str) -> Attributes:
        return PLATE | {"label": plate_label(diagram, plate), "labelloc": "b", "labeljust": "r", "margin": 16}

    lines = [
        "digraph model {",
        f"  graph {listed(SMALL | {'newrank': 'true', 'nodesep': 0.7, 'ranksep': 0.4})}",
        f"  node {listed(FONT | {'margin': 0.03, 'height': 0.1})}",
        f"  edge {listed({'arrowsize': 0.7})}",
        *clustered(diagram, statement, style),
        *(f"  {identifier(tail)} -> {identifier(head)} {listed(EDGES[role])}" for tail, head, role in diagram.edges),
    ]
    return "\n".join([*lines, "}\n"])
