"""The faults that only the whole graph shows."""

import math
from graphlib import CycleError, TopologicalSorter

from ..errors import ModelError, about
from ..families import Gaussian
from ..families.categorical import Discrete
from ..graph.arrays import require_memory
from ..graph.factor_graph import FactorGraph
from ..graph.nodes import Variable
from .collapsed import CollapsedSite
from .site import Site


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
    learned: dict[Variable, Variable] = {}  # a latent parameter that a variable's density depends on
    for variable in parents_first(graph):
        factors, densities = graph.factors_of(variable), graph.densities(variable)
        if not variable.complete and not factors and not isinstance(variable.family, Discrete):
            raise ModelError(f"{variable.name!r} is in no factor. Give it a prior with g.factor(..., out=...).")
        has_prior = densities or any(node.factor.undirected for node in factors)
        if not (variable.complete or has_prior or isinstance(variable.family, Discrete | Gaussian)):
            raise ModelError(f"{variable.name!r} has no prior. Give it one with g.factor(..., out=...).")
        for parent in (parent for density in densities for parent in density.parents):
            if parent in learned or not (parent.complete or isinstance(parent.family, Discrete)):
                learned[variable] = learned.get(parent, parent)
        for node in factors if variable in learned and isinstance(variable.family, Discrete) else ():
            if node.factor.undirected:
                raise ModelError(
                    f"{learned[variable].name!r} cannot be learned: the undirected factor {node.name!r} on "
                    f"{variable.name!r} makes the normalising constant depend on it. Give it a known value."
                )


def require_room(site: Site) -> None:
    """A belief, its replacement and the messages must fit in memory together."""
    arrays = [math.prod(inbox.operand.tensor.shape) for inbox in site.inboxes.values() if inbox.operand]
    if not isinstance(site, CollapsedSite):
        arrays += [math.prod(x.shape) for key, x in site.inboxes.items() if not key[1].endswith(("outer", "pair"))]
    with about(site.name):
        require_memory(3 * max(arrays, default=0), "its belief")
