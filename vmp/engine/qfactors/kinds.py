"""Which kind of q-factor a variable gets. A new built-in kind is one line of `KINDS`."""

from typing import Any

from ...errors import ModelError
from ...graph.factor_graph import FactorGraph
from ...graph.groups import CHAIN, DISCRETE, FACTORIZED, GAUSSIAN, SCALED, Group
from ...graph.nodes import Variable, sizes
from .base import QFactor
from .chains import ChainQ
from .crossed_gaussian import CrossedGaussianQ, hubs_if_crossed
from .joint_gaussian import JointGaussianQ
from .joint_state_space import JointStateSpaceQ, JointStateSpaceWithGapsQ
from .joint_with_gaps import JointWithGapsQ
from .junction_tree import JunctionTreeQ
from .mean_field import MeanFieldQ
from .partly_observed import PartlyObservedQ
from .scaled_gaussian import ScaledGaussianQ
from .state_space import StateSpaceQ
from .transitions import is_noiseless_chain, needs_state_space, require_noise, steps_of

KINDS: dict[str, Any] = {CHAIN: ChainQ, DISCRETE: JunctionTreeQ, GAUSSIAN: JointGaussianQ, SCALED: ScaledGaussianQ}


def qfactor_for(variable: Variable, graph: FactorGraph) -> QFactor:
    """A new q-factor for a latent variable, and for the rest of its group."""
    group = graph.groups.of(variable)
    if group and group.kind == CHAIN and not _joins_nothing(group, graph) and needs_state_space(variable, graph):
        return StateSpaceQ(*steps_of(variable, graph) or ())
    if group and group.kind == GAUSSIAN and any(is_noiseless_chain(x, graph) for x in group.variables):
        has_gaps = any(member.missing is not None for member in group.variables)
        return (JointStateSpaceWithGapsQ if has_gaps else JointStateSpaceQ).for_group(group, graph)
    for member in group.variables if group else (variable,):
        require_noise(member, graph)
    if group and not _joins_nothing(group, graph):
        kind: Any = KINDS.get(group.kind, group.kind)
        if kind is JointGaussianQ and any(member.missing is not None for member in group.variables):
            kind = JointWithGapsQ
        elif kind is JointGaussianQ and hubs_if_crossed(group, graph) is not None:
            kind = CrossedGaussianQ
        if not (isinstance(kind, type) and issubclass(kind, QFactor)):
            raise ModelError(f"joint({', '.join(group.names)}): kind is a subclass of QFactor, and {kind!r} is not.")
        return kind.for_group(group, graph)
    if variable.missing is not None:
        return PartlyObservedQ(variable, any(map(graph.is_childless, graph.densities(variable))))
    return MeanFieldQ(variable)


def _joins_nothing(group: Group, graph: FactorGraph) -> bool:
    first, *others = group.variables
    if group.kind == CHAIN:
        return not all(sizes(first.plates))
    if group.kind == FACTORIZED:
        return True
    if group.kind == DISCRETE and not all(size for x in group.variables for size in sizes(x.plates)):
        return True
    return group.kind in (DISCRETE, GAUSSIAN) and not (others or group.across or first in graph.groups.chains)
