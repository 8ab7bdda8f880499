"""Summing a new element's one discrete variable out exactly: the classifier, and a mixture's density."""

from typing import Any

import numpy as np

from ...families.categorical import Discrete
from ...graph.expressions import Indexed, PlateSum
from ...graph.nodes import FactorNode, Variable, sizes
from ...graph.plates import Plate
from ...kernels import special
from .closed_form import by_state, closed_form, gate_of
from .densities import log_density
from .scene import Scene, parents_of, with_gaps


def lone_gate(nodes: list[FactorNode], unknown: list[Variable]) -> Variable | None:
    """The only unknown variable, if it is discrete and each of its elements has its own entries of each factor."""
    if len(unknown) != 1 or not isinstance((gate := unknown[0]).family, Discrete):
        return None
    readers = [node for node in nodes if gate in node.parents]
    direct = all(gate_of(node) is gate and not node.steps and node.out is not None for node in readers)
    direct = direct and not any(node.steps for node in nodes if node.out is gate)
    return gate if direct and gate.observed is None and not gate.shape else None


def are_independent(scene: Scene, nodes: list[FactorNode], plates: tuple[Plate, ...], gate: Any = None) -> bool:
    """Whether, at one element of the plates, no two entries of the factors read the same uncertain number."""
    taken: set[Any] = set()
    for node in nodes:
        parents = [x for x in parents_of([node]) if x is not gate and not x.complete]
        extra = set(node.plates) - set(plates)
        parts = [part for argument in node.factor.arguments.values() for part in argument.walk()]
        used = {p for x in parts if isinstance(x, Indexed) for p in x.used}
        used |= {x.over for x in parts if isinstance(x, PlateSum)}
        for parent in parents if extra else ():
            holder = scene.holder(parent)
            own = set(holder.site(parent).plates) if holder and holder.is_joint(parent) else set(parent.plates)
            if not holder or not extra <= own - used:
                return False
        if not taken.isdisjoint(sources := scene.sources(parents)):
            return False
        taken |= sources
    return True


def summed_to(array: np.ndarray, plates: tuple[Plate, ...], kept: tuple[Plate, ...]) -> np.ndarray:
    """(samples, *plates) to (samples, *kept), with each copy of an element of the other plates counted."""
    if array.shape[1:] != sizes(plates):
        array = np.broadcast_to(array, (len(array), *sizes(plates)))
    if plates == kept:
        return array
    counts = [x for i, p in enumerate(plates, 1) if p not in kept and p.counts is not None for x in (p.counts, [i])]
    return np.einsum(array, range(1 + len(plates)), *counts, [0, *(1 + plates.index(plate) for plate in kept)])


def state_logs(scene: Scene, nodes: list[FactorNode], gate: Variable) -> np.ndarray | None:
    """(states, *gate.plates): the log predictive probability of each state with the evidence that reads it."""
    nodes = [node for node in nodes if gate in node.variables]
    if not are_independent(scene, nodes, gate.plates, gate):
        return None
    parts = [np.zeros((gate.family.states, *(1,) * len(gate.plates)))]  # type: ignore[attr-defined]
    for node in nodes:
        if (law := closed_form(scene, node) if node.out is gate else by_state(scene, node, gate)) is None:
            return None
        if node.out is gate:
            parts[0] = np.moveaxis(special.log(law.probs), -1, 0)
        else:
            parts.append(summed_to(log_density(law, with_gaps(node.out)[None]), node.plates, gate.plates))  # type: ignore
    shape = (len(parts[0]), *sizes(gate.plates))
    total = np.require(parts.pop() if parts[-1].shape == shape else np.zeros(shape), float, ["C", "W"])
    for part in parts:
        total += part
    return total
