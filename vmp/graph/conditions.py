"""Submodels that exist in one state of a discrete variable: the gates of Minka and Winn (2008)."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import DataError, ModelError, about
from ..families.categorical import Discrete
from .groups import CHAIN, Groups
from .nodes import FactorNode, Variable

if TYPE_CHECKING:
    from .factor_graph import FactorGraph

Condition = tuple[tuple[str, int], ...]  # variables' names and their states, the outermost first


def state_of(gate: Variable, state: Any) -> int:
    """The position of a state, which may be given by its label."""
    with about(gate.name):
        if not isinstance(gate.family, Discrete) or gate.plates or gate.shape:
            raise ModelError(
                "g.when takes one Bernoulli or Categorical variable on no plate. To choose for each element of a "
                "plate, index the parameters by the variable, as in mean[z]."
            )
        if gate.categories is not None and isinstance(state, str):
            return int(gate.categories.states(state))
        if np.ndim(state) or state not in range(gate.family.states):
            raise ModelError(f"its states are 0 to {gate.family.states - 1}, and {state!r} is not among them.")
    return int(state)


def are_exclusive(a: Condition, b: Condition) -> bool:
    return any(dict(b).get(name, state) != state for name, state in a)


def describe(condition: Condition) -> str:
    return ", ".join(f"{name} = {state}" for name, state in condition)


def require_same(old: Variable, new: Variable) -> None:
    """One name in two submodels is one variable."""
    if (old.family, old.plates) != (new.family, new.plates):
        raise ModelError("another submodel has it with another family or other plates. Give this one another name.")
    before, now = (np.zeros(0) if x.observed is None else x.with_gaps for x in (old, new))
    if not np.array_equal(before, now, equal_nan=True):
        raise DataError("another submodel has it with other observations. Give both the same, or use another name.")


def outermost_gate(graph: "FactorGraph") -> Variable:
    return graph[next(iter(graph.conditions.values()))[0][0]]


def submodel(graph: "FactorGraph", gate: str, state: int) -> "FactorGraph":
    """The graph as it is in one state of a gate."""
    conditions = dict(graph.conditions)
    gone = {name for name, condition in conditions.items() if are_exclusive(condition, ((gate, state),))}
    unchained = set()
    for variable in (x for x in graph.variables if graph.densities(x)):
        if kept := [x for x in graph.densities(variable) if x.name not in gone]:  # it is where its first density is
            conditions[variable.name] = conditions.get(kept[0].name, ())
            unchained |= {variable} if variable.name in graph.conditions and not any(x.steps for x in kept) else set()
        (gone.discard if kept else gone.add)(variable.name)
    other = graph.without_nodes()
    for node in (node for node in graph.nodes.values() if node.name not in gone):
        for absent in (x for x in node.variables if x.name in gone) if isinstance(node, FactorNode) else ():
            raise ModelError(
                f"{node.name!r} reads {absent.name!r}, which does not exist when {gate} = {state}. "
                "Add both under the same g.when, or add the variable outside it."
            )
        other.put(node)
    groups = Groups(x for x in graph.groups if x.kind != CHAIN or x.variables[0] not in unchained)
    other.groups = groups.mapped(lambda node: None if node.name in gone else node)
    left = {name: tuple(x for x in own if x[0] != gate) for name, own in conditions.items() if name not in gone}
    other.conditions = {name: own for name, own in left.items() if own}
    return other
