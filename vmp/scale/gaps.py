"""Joining the gaps in a row's discrete variables, as `infer` does. Each batch has its own gaps and groups."""

from ..engine.choosing.discrete import join_discrete
from ..graph.batching import Batching
from ..graph.groups import AUTO, DISCRETE, FACTORIZED, Group, Groups
from .split import Split


def may_join(split: Split) -> bool:
    """Whether an observed discrete variable of the rows has children, whatever gaps it has here."""
    graph = split.graph
    observed = (x for x in graph.variables if x.name in split.local and x.is_discrete and x.observed is not None)
    plain = graph.q == AUTO and len(split.plates) == 1 and not split.chained
    return plain and any(len(graph.factors_of(x)) > 1 for x in observed)


def joined(split: Split) -> Split:
    """The split, whose graph now has the discrete groups that suit its rows."""
    if not may_join(split):
        return split

    def is_own(group: Group) -> bool:
        is_local = all(x.is_discrete and x.name in split.local for x in group.variables)
        return is_local and group.kind in (DISCRETE, FACTORIZED) and split.over not in group.across

    split.graph.groups = Groups(x for x in split.graph.groups if not (x.reason and is_own(x)))
    batching = Batching(split.graph, split.names)
    for group in list(join_discrete(batching.graph)):
        if group.kind == DISCRETE and all(split.over in x.plates for x in group.variables) and not group.across:
            batching.add_group(group)
    return split
