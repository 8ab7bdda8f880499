"""Choosing q from the graph: structured mean-field, with the richest groups that are cheap."""

from collections.abc import Callable, Iterable
from copy import copy

from ...errors import ModelError
from ...graph.batching import Batching
from ...graph.factor_graph import FactorGraph
from ...graph.fields import normalize
from ...graph.groups import AUTO, MEAN_FIELD, PREDICTIVE, Group
from ...graph.nodes import Variable
from .barren import barren_variables, inexact_among, left_out
from .discrete import declared_nodes, join_discrete
from .fields import confined_fields
from .gaussians import declared_elements, join_gaussians

# Each reads the folded graph, with the groups so far, and gives further groups with their reasons.
CHOOSERS: list[Callable[[FactorGraph], Iterable[Group]]] = [join_gaussians, join_discrete]


def choose_q(graph: FactorGraph, q: str, fold: Callable[[], Batching]) -> Batching:
    """Replaces the groups that were chosen for a graph, and returns it folded. The declared groups hold."""
    if not isinstance(q, str) or q not in (AUTO, MEAN_FIELD):
        raise ModelError(f"q is {AUTO!r} or {MEAN_FIELD!r}, and {q!r} is not.")
    normalize(graph)
    return choose_groups(graph, q, fold)


def choose_groups(graph: FactorGraph, q: str, fold: Callable[[], Batching]) -> Batching:
    """`choose_q`, for a graph that needs no more factors."""
    graph.q, declared = q, graph.groups.declared()
    barren, inexact = barren_variables(graph) if q == AUTO else [], set[Variable]()
    while True:
        out = left_out(barren, graph, inexact)
        graph.groups = copy(declared)
        if out:
            graph.groups.add(Group(PREDICTIVE, tuple(out), reason="nothing that is observed depends on them"))
        batching = fold()
        for chooser in [declared_elements, confined_fields, declared_nodes, *CHOOSERS * (q == AUTO)]:
            for group in list(chooser(batching.graph)):
                batching.add_group(group)
        if not (found := inexact_among([variable for variable in barren if variable not in out], graph)):
            return batching
        inexact |= found
