"""The faults that only the whole graph shows."""

import math
from graphlib import CycleError, TopologicalSorter
from typing import Any

from ..errors import ModelError, about
from ..families import Gaussian
from ..families.categorical import Discrete
from ..graph.data.arrays import require_memory
from ..graph.factor_graph import FactorGraph
from ..graph.fields import require_normalized
from ..graph.nodes import FactorNode, Variable
from .qfactors.base import QFactor
from .qfactors.implicit import ImplicitCategoricalQ

_MOST_CHOICES = 10**11  # probabilities that a sweep computes without storing them


def parents_first(graph: FactorGraph) -> list[Variable]:
    """The variables, each after the arguments of its density."""
    parents = {
        variable: [p for density in graph.densities(variable) for p in density.parents if p is not variable]
        for variable in graph.variables
    }
    try:
        return list(TopologicalSorter(parents).static_order())
    except CycleError as error:
        loop = " -> ".join(variable.name for variable in error.args[1][:10])
        raise ModelError(f"the densities form a cycle, {loop}. A density cannot depend on its own variable.") from None


def check_graph(graph: FactorGraph) -> None:
    if graph.conditions:
        raise ModelError(
            f"{next(iter(graph.conditions))!r} was added under g.when, and each submodel is a fit of its own. "
            "Use vmp.infer, with no client."
        )
    require_normalized(graph)
    densities: list[Any] = [node for node in graph.factors if node.out is not None]
    added = {variable: number for number, variable in enumerate(graph.variables)}
    if any(added[parent] > added[node.out] for node in densities for parent in node.parents):
        parents_first(graph)  # which finds any cycle
    with_prior = {v for node in graph.factors if node.factor.undirected for v in node.variables}
    with_prior.update(node.out for node in densities)
    for variable in (v for v in graph.variables if v not in with_prior and _is_parameter(v)):
        if not graph.factors_of(variable):
            raise ModelError(f"{variable.name!r} is in no factor. Give it a prior with g.factor(..., out=...).")
        if not isinstance(variable.family, Gaussian):
            raise ModelError(f"{variable.name!r} has no prior. Give it one with g.factor(..., out=...).")
    undirected = {v: x for x in reversed(graph.factors) if _shapes_prior(x) for v in x.variables}
    if constrained := [variable for variable in undirected if isinstance(variable.family, Discrete)]:
        learned = _learned(graph)
        for variable in (variable for variable in constrained if variable in learned):
            raise ModelError(
                f"{learned[variable].name!r} cannot be learned: the undirected factor {undirected[variable].name!r} on "
                f"{variable.name!r} makes the normalising constant depend on it. Give it a known value."
            )


def _shapes_prior(node: FactorNode) -> bool:
    return node.factor.undirected and not node.factor.is_observation


def _is_parameter(variable: Variable) -> bool:
    return not (variable.complete or isinstance(variable.family, Discrete))


def _learned(graph: FactorGraph) -> dict[Variable, Variable]:
    """For each variable whose prior depends on a latent parameter, such a parameter."""
    learned: dict[Variable, Variable] = {}
    for variable in parents_first(graph):
        for parent in (parent for density in graph.densities(variable) for parent in density.parents):
            if parent in learned or _is_parameter(parent):
                learned[variable] = learned.get(parent, parent)
    return learned


def require_room(qfactor: QFactor) -> None:
    """A belief, its replacement and the messages must fit in memory together."""
    arrays = [math.prod(inbox.operand.tensor.shape) for inbox in qfactor.inboxes.values() if inbox.operand]
    if not isinstance(qfactor, ImplicitCategoricalQ):
        arrays += [
            math.prod(x.shape) for key, x in qfactor.inboxes.items() if not key[1].endswith(("outer", "pair", "joint"))
        ]
    elif qfactor.size * qfactor.family.states > _MOST_CHOICES:
        raise ModelError(
            f"{qfactor.name!r}: {qfactor.size:,} elements with {qfactor.family.states:,} states would take "
            "minutes a sweep. Use fewer states, or infer_stochastic."
        )
    with about(qfactor.name):
        require_memory(3 * max(arrays, default=0), "its belief")
