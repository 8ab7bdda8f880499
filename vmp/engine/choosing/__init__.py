"""Choosing q from the graph: structured mean-field, with the richest groups that are cheap."""

from collections.abc import Callable, Iterable

from ...errors import ModelError
from ...graph.batching import Batching
from ...graph.factor_graph import FactorGraph
from ...graph.groups import AUTO, MEAN_FIELD, Group

# Each reads the folded graph, with the groups so far, and gives further groups with their reasons.
CHOOSERS: list[Callable[[FactorGraph], Iterable[Group]]] = []


def choose_q(graph: FactorGraph, q: str, fold: Callable[[], Batching]) -> Batching:
    """Replaces the groups that were chosen for a graph, and returns it folded. The declared groups hold."""
    if not isinstance(q, str) or q not in (AUTO, MEAN_FIELD):
        raise ModelError(f"q is {AUTO!r} or {MEAN_FIELD!r}, and {q!r} is not.")
    graph.q, graph.groups = q, graph.groups.declared()
    batching = fold()
    for chooser in CHOOSERS if q == AUTO else ():
        for group in list(chooser(batching.graph)):
            batching.add_group(group)
    return batching
