"""Checking a factor against the graph that it is about to join."""

import math
import textwrap
from typing import TYPE_CHECKING, Any

from ..errors import ModelError, about
from .data.columns import has_columns, require_one_order
from .data.matching import require_in_order
from .expansion.expand import Expander
from .expansion.polynomial import Polynomial
from .expressions import Indexed, Previous, common_plates
from .factor import Distribution
from .nodes import FactorNode, Named, Variable
from .plates import Plate
from .reading import is_dropped
from .validate import check_structure, check_values

if TYPE_CHECKING:
    from .factor_graph import FactorGraph


def checked(graph: "FactorGraph", node: FactorNode) -> FactorNode:
    """The node, reading the graph's present version of each of its inputs."""
    for source in node.leaves:
        if isinstance(source, Named) and source is not node.out and graph.nodes.get(source.name) is not source:
            if (present := graph.current(source)) is source:
                raise ModelError(f"{source.name!r} belongs to another graph, or was removed. Add it to this one.")
            arguments = {port: graph.current(argument) for port, argument in node.factor.arguments.items()}
            if present.shape != source.shape:
                raise ModelError(f"{source.name!r} has been given another shape. Use g[{source.name!r}].")
            factor = node.factor.with_arguments(arguments)
            return checked(graph, FactorNode(node.name, factor, node.plates, node.out, node.steps))
    if node.out in graph._factors and node.out in node.inputs and node.steps != "later":
        raise ModelError("a variable cannot be an argument of its own density. For a sequence, use g.chain.")
    # In a loop, the form is the same each time: only the numbers and labels need checking again.
    seen = graph._forms.get(node.form)
    vars(node)["form"] = seen or node.form  # one object, not one for each node
    fresh = not seen or any(v.missing is not None or v in graph.groups.scales for v in node.variables)
    if fresh:
        check_structure(node)
    if Indexed in node.form:
        _note_numbered(node)
    if has_columns(node):
        readers = (reversed(graph._factors.get(x, ())) for x in node.variables if x.shape)
        latest = (next((x for x in own if x.name != node.name and has_columns(x)), None) for own in readers)
        require_one_order(node, filter(None, latest))
    if node.unloaded:
        return node
    check_values(node)
    if fresh and node.factor.expands and not node.is_tabulated:
        if not all(math.isfinite(term.coefficient) for term in expanded(graph, node, graph.groups.scales)):
            raise ModelError("its log-density overflows float64. Use units in which its numbers are nearer 1.")
        graph._forms[node.form] = node.form
    return node


def _note_numbered(node: FactorNode) -> None:
    for part in (part for part in node.walk() if isinstance(part, Indexed)):
        for plate, index in zip(part.used, part.children[1:]):
            if plate.labels is None and not isinstance(index, Previous):
                require_in_order(plate, plate.table_index or dict(getattr(node.out, "indexes", ())).get(plate))
                vars(plate)["is_numbered"] = True


def expanded(graph: "FactorGraph", node: FactorNode, scales: dict[Variable, Variable]) -> Polynomial:
    """Expanding is what finds that a factor is not conjugate."""
    dropped = [node.out] if node.out is not None and is_dropped(graph, node.out, node) else []
    try:
        return Expander(dropped, scales).factor(node, graph.is_childless(node))
    except ModelError as error:  # which was found in the expansion, and so needs the user's own words
        error.args = (f"in {textwrap.shorten(repr(node.factor), 200)}, {error}",)
        raise


def implied_by(graph: "FactorGraph", density: Any) -> list[FactorNode]:
    """The further factors that a density needs, checked."""
    nodes = []
    for name, factor in density.factor.implied(density.out):
        with about(name):
            if name in graph.nodes and getattr(graph.nodes[name], "owner", None) != density.out.name:
                raise ModelError("that name is taken. Plates and nodes share one namespace.")
            nodes.append(checked(graph, FactorNode(name, factor, common_plates(factor.arguments.values()))))
        nodes[-1].owner = density.out.name
    return nodes


def require_distribution(distribution: Any) -> Distribution:
    if not isinstance(distribution, Distribution):
        raise ModelError(f"{distribution!r} is not a distribution, such as vmp.Normal(0, sd=1). Others go in g.factor.")
    return distribution


def variable_of(density: Distribution, name: str, plates: tuple[Plate, ...], observed: Any) -> Variable:
    return Variable(name, require_distribution(density).family, plates, observed, density.categories(name))
