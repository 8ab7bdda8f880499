"""A field that is held to a subspace has no mean-field q: independent elements cannot sum to exactly zero."""

from collections.abc import Iterator
from dataclasses import replace

from ...errors import ModelError
from ...graph.factor import subspace_of
from ...graph.factor_graph import FactorGraph
from ...graph.groups import GAUSSIAN, Group

_REASON = "a constraint ties its elements together"


def confined_fields(graph: FactorGraph) -> Iterator[Group]:
    for node in (node for node in graph.factors if node.factor.ties_elements and subspace_of([node])):
        if (field := node.out) is None or field.complete:
            continue
        group = graph.groups.of(field) or Group(GAUSSIAN, (field,))
        if group.kind != GAUSSIAN:
            raise ModelError(
                f"{field.name!r}: {_REASON}, so its q is one joint Gaussian. Leave it out of g.factorize or of that "
                "g.joint, or give it constrain=None."
            )
        if field.plates[-1] in group.shared:
            yield replace(group, across=(*group.across, field.plates[-1]), reason=_REASON)
