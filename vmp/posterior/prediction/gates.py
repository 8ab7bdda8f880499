"""How a factor reads gates, which are discrete variables that are not wholly observed."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...families.categorical import Discrete
from ...graph.expressions import Expression, Indexed, PlateSum, referent
from ...graph.nodes import FactorNode, Variable
from ...graph.plates import Plate
from .conditional import Known, restated


def is_gate(node: Any) -> bool:
    return isinstance(node, Variable) and isinstance(node.family, Discrete) and not node.complete


def choices(expression: Expression) -> list[Expression]:
    """The largest parts that are the value of a gate."""
    if is_gate(referent(expression)):
        return [expression]
    return [choice for child in expression.children for choice in choices(child)]


def used_up(part: Expression) -> tuple[Plate, ...]:
    """The plates that an index or a sum removes."""
    return part.used if isinstance(part, Indexed) else (part.over,) if isinstance(part, PlateSum) else ()


def gates_of(node: FactorNode) -> list[Expression] | None:
    """The discrete choices that each element of a factor depends on, such as `z` or `z[item]`.

    None unless each is one state of one variable, and no element reads the choices of another.
    """
    found = {repr(choice): choice for argument in node.factor.arguments.values() for choice in choices(argument)}
    for choice in found.values():
        if choice.shape or sum(isinstance(part, Variable) and not part.complete for part in choice.walk()) > 1:
            return None
        for part in node.walk():
            across = referent(part) is not referent(choice) and not set(used_up(part)).isdisjoint(choice.plates)
            if across and referent(choice) in part.children[0].walk():
                return None
    return list(found.values())


def gate_of(node: FactorNode) -> Expression | None:
    """The one choice of `gates_of`, if there is just one."""
    found = gates_of(node) or ()
    return found[0] if len(found) == 1 else None


def lone_gate(nodes: list[FactorNode], unknown: list[Variable], beside: bool = False) -> Variable | None:
    """The only unknown variable, if it is discrete and each of its elements has its own entries of each factor.

    It may stand `beside` other gates, if the caller draws those.
    """
    if len(unknown) != 1 or not isinstance((gate := unknown[0]).family, Discrete):
        return None
    readers = [node for node in nodes if gate in node.parents]
    read = ([x for x in gates_of(node) or () if not beside or referent(x) is gate] for node in readers)
    direct = all(len(own) == 1 and own[0] is gate for own in read)
    direct = direct and all(not node.steps and node.out is not None for node in readers)
    direct = direct and not any(node.steps for node in nodes if node.out is gate)
    return gate if direct and gate.observed is None and not gate.shape else None


def at_each_state(node: FactorNode, gates: Sequence[Any]) -> FactorNode:
    """A density on a further first plate, which runs through the gates' joint states in place of each reference."""
    counts = [gate.family.states for gate in gates]
    state = Plate(math.prod(counts), name="state")
    states = {gate: Known(own.ravel(), (state,)) for gate, own in zip(gates, np.indices(counts))}
    return restated(node, (state, *node.plates), lambda x: x.rewritten(lambda part: states.get(referent(part))))
