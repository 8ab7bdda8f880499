"""The methods of `FactorGraph` that declare groups of q, and submodels."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ..errors import ModelError, about
from ..families import Gamma, Gaussian, Wishart
from ..families.categorical import Discrete
from .checking import expanded
from .conditions import are_exclusive, describe, state_of
from .expansion.scaled import require_precision_of
from .groups import CHAIN, DISCRETE, FACTORIZED, GAUSSIAN, SCALED, Group, Groups
from .nodes import Variable

if TYPE_CHECKING:
    from .factor_graph import FactorGraph


def joint(self: "FactorGraph", *variables: Variable | str, kind: type | None = None) -> None:
    """Gives variables one q for each element of the plates that they share, joint over the rest.

    Parameters
    ----------
    *variables
        Latent variables or their names: any Gaussians, or any discrete variables, which may have observed entries;
        or a Gaussian and its own Gamma or Wishart precision. One variable alone is joint across its elements.
    kind
        Your own subclass of `vmp.extend.QFactor`, which then decides what variables it takes.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> a, b = (g.add(name, vmp.Normal(0, sd=1)) for name in "ab")
    >>> y = g.add("y", vmp.Normal(a + b, sd=1), observed=3.0)
    >>> g.joint(a, b)
    >>> print(vmp.infer(g, q="mean-field")["a"].var.round(3))
    0.667
    """
    members = tuple(dict.fromkeys(self._variable(variable) for variable in variables))
    with about(f"joint({', '.join(member.name for member in members)})"):
        for member in members:
            group = self.groups.of(member)
            takes_gaps = isinstance(member.family, Discrete | Gaussian)
            observed = member.complete or (member.observed is not None and not takes_gaps)
            if observed or (group and group.kind not in (CHAIN, FACTORIZED) and not group.reason):
                state = f"{member.name!r} is {'observed' if observed else 'already in a joint'}"
                raise ModelError(f"{state}. Name all of one joint's latent variables in one call.")
        group = Group(kind, members) if kind and members else _joint(self, members)
    if any(map(self.groups.of, members)):  # in a fit's graph, what was chosen may overlap the new group
        self.groups = self.groups.declared()
    self.groups.add(group)


def factorize(self: "FactorGraph", *variables: Variable | str) -> None:
    """Keeps variables mean-field, with one q for each plate element, where `q="auto"` would join them.

    Parameters
    ----------
    *variables
        Variables or their names, which are in no joint and are not joint chains.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> a, b = (g.add(name, vmp.Normal(0, sd=1)) for name in "ab")
    >>> y = g.add("y", vmp.Normal(a + b, sd=1), observed=3.0)
    >>> g.factorize(a, b)
    >>> print(vmp.infer(g)["a"].uncorrected.var.round(3))
    0.5
    """
    members = tuple(dict.fromkeys(self._variable(variable) for variable in variables))
    declared = self.groups.declared()
    for member in (member for member in members if declared.kind_of(member) not in (None, FACTORIZED)):
        raise ModelError(f"{member.name!r} was declared joint. Drop that joint, or pass joint=False to g.chain.")
    if members:
        self.groups = Groups([*declared, Group(FACTORIZED, members)])


def _joint(graph: "FactorGraph", members: tuple[Variable, ...]) -> Group:
    gaussians = [member for member in members if isinstance(member.family, Gaussian)]
    precisions = [member for member in members if isinstance(member.family, Gamma | Wishart)]
    if members and len(gaussians) == len(members):
        return Group(GAUSSIAN, members)
    if members and all(isinstance(member.family, Discrete) for member in members):
        return Group(DISCRETE, members)
    if len(members) == 2 and gaussians and precisions and gaussians[0].observed is None:
        _require_scale(graph, gaussians[0], precisions[0])
        return Group(SCALED, (gaussians[0], precisions[0]))
    raise ModelError(
        "a joint takes Gaussians, or one Gaussian and its own Gamma or Wishart precision, or discrete variables."
    )


def _require_scale(graph: "FactorGraph", gaussian: Variable, precision: Variable) -> None:
    if gaussian in graph.groups.chains or precision in graph.groups.chains:
        raise ModelError("a chain cannot be joint with a precision. Leave the precision out.")
    require_precision_of(gaussian, precision)
    scales = graph.groups.scales | {gaussian: precision}
    for node in (node for node in graph.factors_of(gaussian) if not node.unloaded):
        with about(node.name):
            expanded(graph, node, scales)


@contextmanager
def when(self: "FactorGraph", variable: Variable | str, state: Any) -> Iterator[None]:
    """Opens a submodel: the variables and factors added inside exist only in one state of a discrete variable.

    `vmp.infer` fits each state's model and weighs it by its evidence. Blocks may nest. A name that is added in
    two states is one variable, with a density in each. A variable's posterior is given that it exists.

    Parameters
    ----------
    variable
        A Bernoulli or Categorical variable on no plate, or its name.
    state
        One of its states.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> biased = g.add("biased", vmp.Bernoulli(0.5))
    >>> with g.when(biased, 0):
    ...     _ = g.add("heads", vmp.Binomial(100, 0.5), observed=63)
    >>> with g.when(biased, 1):
    ...     _ = g.add("heads", vmp.Binomial(100, g.add("p", vmp.Beta(1, 1))), observed=63)
    >>> print(vmp.infer(g)["biased"].probs.round(3))
    [0.214 0.786]
    """
    gate, before = self._variable(variable), self._open
    outer = (*self.conditions.get(gate.name, ()), *before) if len(self.densities(gate)) < 2 else before
    condition = tuple(dict.fromkeys((*outer, (gate.name, state_of(gate, state)))))
    if are_exclusive(condition, condition):
        raise ModelError(f"{describe(condition)} cannot all hold. Close the other g.when block first.")
    self._open = condition
    try:
        yield
    finally:
        self._open = before
