"""The notation, as Graphviz attributes, and a diagram as DOT text."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..fitting.fit import Fit
from ..graph.factor_graph import FactorGraph
from .bayes_nets import card_label
from .diagram import Diagram, Node
from .notes import annotated
from .positions import given_positions, undirected_links
from .text import short, visible, wrapped

Attributes = dict[str, Any]

INK, QUIET, ACCENT, WARM = "#1b1b1b", "#555555", "#1f5a96", "#c2620a"
FONT: Attributes = {"fontname": "Helvetica,Arial,Liberation Sans,sans-serif", "fontsize": 11, "fontcolor": INK}
SMALL: Attributes = FONT | {"fontsize": 9.5}
PLATE: Attributes = {"style": "rounded", "color": "#777777", "penwidth": 0.9}
SQUARE = 10  # points
_SPACING = 2.2  # inches between the nearest two nodes of `pos`
EDGES: dict[str, Attributes] = {
    "out": {"arrowhead": "normal"},
    "parent": {"arrowhead": "normal"},
    "value": {"arrowhead": "none"},
    "previous": {"arrowhead": "empty"},
    "gate": {"arrowhead": "odot", "style": "dashed"},
    "lookup": {"arrowhead": "none", "style": "dotted", "penwidth": 1.6},
}


class Markup(str):
    """An HTML-like label, whose text is escaped already."""


def identifier(name: str) -> str:
    """Distinct names stay distinct."""
    return '"' + visible(name.replace("\\", "\\\\")).replace('"', '\\"') + '"'


def listed(attributes: Mapping[str, Any]) -> str:
    """Graphviz reads backslashes and HTML entities inside strings, so both are escaped."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n", "\r": "\\l"})
    values = (f"<{x}>" if isinstance(x, Markup) else f'"{str(x).translate(escapes)}"' for x in attributes.values())
    return "[" + ", ".join(f"{key}={value}" for key, value in zip(attributes, values)) + "]"


def left_aligned(lines: list[str]) -> str:
    return "".join(line + "\r" for line in lines)


def node_style(node: Node) -> Attributes:
    if node.card is not None:
        is_evidence = node.seen > 0 and not node.source.plates
        label: str = Markup(card_label(node, "#c4c4c4" if node.seen else "#dfe9f4", INK if is_evidence else ACCENT))
        return {"shape": "box", "style": "filled", "fillcolor": "white", "label": label, "penwidth": 1 + is_evidence}
    if node.kind == "factor":
        fill = "white" if node.is_constraint else INK
        return {"shape": "square", "style": "filled", "fillcolor": fill, "label": "", "width": round(SQUARE / 72, 3)}
    label = wrapped(node.name)
    if node.kind == "data":
        return {"shape": "box", "style": "filled,rounded", "fillcolor": "#eeeeee", "color": "#999999", "label": label}
    fill = "#c4c4c4" if node.seen == 1 else "#dddddd" if node.seen else "white"
    outline = {"color": ACCENT, "penwidth": 2.8} if node.joint else {}
    outline |= {"color": WARM, "penwidth": 2.2, "style": "filled,dashed"} if node.conditioned else {}
    return {"shape": "circle", "style": "filled", "fillcolor": fill, "label": label} | outline


def plate_label(diagram: Diagram, plate: str) -> str:
    return f"{short(plate)} ({diagram.plates[plate]})" if diagram.plates[plate] else short(plate, 60)


def plate_style(diagram: Diagram, plate: str) -> Attributes:
    return PLATE if diagram.plates[plate] else PLATE | {"style": "dashed", "color": INK}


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
    subject: FactorGraph | Fit,
    *,
    unroll: bool = False,
    around: Any = None,
    radius: int = 1,
    fold: bool = True,
    pos: Mapping[Any, Any] | None = None,
    names: bool = False,
    rules: bool = False,
    factors: bool = False,
) -> str:
    """Graphviz source. Clusters cannot cross, so a crossing plate is several.

    With `pos`, and for an undirected graph, the source asks for Graphviz's engine neato.

    Parameters
    ----------
    subject : FactorGraph or Fit
    unroll, around, radius, fold, pos, names, rules, factors
        As for `draw`.

    Returns
    -------
    str
    """
    diagram = annotated(
        subject, unroll, around, radius, fold and pos is None, factors=factors, names=names, rules=rules
    )
    fixed = {} if pos is None else given_positions(diagram, pos)
    engine = {"layout": "neato", "splines": "true"} if fixed or undirected_links(diagram) else {}

    def statement(node: Node) -> str:
        notes = {"xlabel": "\n".join(node.notes)} if node.notes else {}
        notes |= {"pos": "{:.3f},{:.3f}!".format(*_SPACING * fixed[node.name])} if node.name in fixed else {}
        return f"{identifier(node.name)} {listed(node_style(node) | notes)}"

    def style(plate: str) -> Attributes:
        label = {"label": plate_label(diagram, plate), "labelloc": "b", "labeljust": "r", "margin": 16}
        return plate_style(diagram, plate) | label

    lines = [
        "digraph model {",
        f"  graph {listed(SMALL | {'newrank': 'true', 'nodesep': 0.7, 'ranksep': 0.4} | engine)}",
        f"  node {listed(FONT | {'margin': 0.03, 'height': 0.1})}",
        f"  edge {listed({'arrowsize': 0.7})}",
        *clustered(diagram, statement, style),
        *(f"  {identifier(tail)} -> {identifier(head)} {listed(EDGES[role])}" for tail, head, role in diagram.edges),
    ]
    return "\n".join([*lines, "}\n"])
