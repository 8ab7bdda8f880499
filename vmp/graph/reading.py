"""The methods of `FactorGraph` that say how its nodes are connected, and take parts of it."""

from collections.abc import Collection
from copy import copy
from typing import TYPE_CHECKING, Any

from ..families import Wishart
from .expressions import Expression
from .gaps import marginals_of
from .groups import AUTO
from .nodes import FactorNode, Named, Variable

if TYPE_CHECKING:
    from .factor_graph import FactorGraph


def current(self: "FactorGraph", expression: Expression) -> Expression:
    """With this graph's version of each node that an edit has succeeded, here or in a copy."""

    def version(part: Expression) -> Any:
        if not isinstance(part, Named) or part.lineage is None:
            return None
        return own if getattr(own := self.nodes.get(part.name), "lineage", None) is part.lineage else None

    return expression.rewritten(version)


def factors_of(self: "FactorGraph", variable: Variable | str) -> list[FactorNode]:
    """The factors that read a variable, or are its density.

    Parameters
    ----------
    variable
        A variable of this graph, or its name.

    Returns
    -------
    list of FactorNode
        In the order added.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> y = g.add("y", vmp.Normal(g.add("mean", vmp.Normal(0, sd=1)), sd=1), observed=0.5)
    >>> [node.name for node in g.factors_of("mean")]
    ['p(mean)', 'p(y)']
    """
    return self._factors[self._variable(variable)]


def densities(self: "FactorGraph", variable: Variable | str) -> list[FactorNode]:
    """The factors that a variable is the `out` of.

    Parameters
    ----------
    variable
        A variable of this graph, or its name.

    Returns
    -------
    list of FactorNode
        None, one, or a chain's two.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> y = g.add("y", vmp.Normal(g.add("mean", vmp.Normal(0, sd=1)), sd=1), observed=0.5)
    >>> g.densities(y)
    [p(y): Normal(mean=mean, sd=1)]
    """
    variable = self._variable(variable)
    return [node for node in self._factors[variable] if node.out is variable]


def is_childless(self: "FactorGraph", density: FactorNode) -> bool:
    """Whether no other factor reads the variable that this one is the density of."""
    return density.out is not None and not density.steps and self._factors.get(density.out, []) in ([], [density])


def dropped(self: "FactorGraph") -> set[Variable]:
    """The variables whose missing entries leave the model exactly, with no q."""
    gapped = (variable for variable in self._factors if variable.missing is not None)
    return {v for v in gapped for density in self.densities(v) if is_dropped(self, v, density)}


def is_dropped(self: "FactorGraph", variable: Variable, density: FactorNode) -> bool:
    if variable.missing is None or not self.is_childless(density):
        return False
    if density.log_density().shape == variable.shape or not variable.has_partial_values():
        return True
    # A mean that is joint with its Wishart precision has no moments but those that the whole matrix scales.
    scales = (self.groups.scales.get(parent) for parent in density.parents)
    is_scaled = any(isinstance(getattr(scale, "family", None), Wishart) for scale in scales)
    return self.q == AUTO and not is_scaled and marginals_of(density) is not None


def without(self: "FactorGraph", variables: Collection[Variable]) -> "FactorGraph":
    """The graph less some variables and their densities. No other factor may read them."""
    other = self.without_nodes()
    for node in self.nodes.values():
        if getattr(node, "out", node) not in variables:
            other.put(node)
    other.groups = self.groups.mapped(lambda node: None if node in variables else node)
    return other


def without_nodes(self: "FactorGraph") -> "FactorGraph":
    """An empty graph with the same choices of q."""
    other = type(self)()
    other.groups, other.q, other.pairs = copy(self.groups), self.q, self.pairs
    other.rule, other.rules, other.conditions = self.rule, self.rules, dict(self.conditions)
    other.definitions, other.design, other.scaled = dict(self.definitions), self.design, self.scaled
    return other
