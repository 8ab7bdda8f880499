"""`FactorGraph.chain`: a variable whose density at each step reads the step before."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..errors import ModelError
from .checking import checked, require_distribution, variable_of
from .conditions import describe, require_same
from .data.timeline import require_regular
from .expressions import Expression, Indexed, Previous
from .factor import Distribution
from .groups import CHAIN, FACTORIZED, Group
from .nodes import FactorNode, Variable
from .plates import Plate

if TYPE_CHECKING:
    from .factor_graph import FactorGraph, Plates


def chain(
    graph: "FactorGraph",
    name: str,
    first: Distribution,
    step: Callable[[Expression], Distribution],
    along: Plate | str,
    plates: "Plates" = (),
    observed: Any = None,
    joint: bool = True,
) -> Variable:
    """Adds a Markov chain, with the two factors `p(name[0])` and `p(name)`.

    Parameters
    ----------
    name
        Plates and nodes share one namespace.
    first
        The density of each sequence's first state.
    step
        A function from the state before to the density of the next. It reads its other inputs at the next one's
        time.
    along
        The plate of time. If it has dates, they must be in order, with no gap.
    plates
        Others, each of whose elements has its own chain.
    observed : (*plates, along, *value), optional
        With NaN where missing.
    joint
        Whether q is joint along the chain, or fully factorised.

    Returns
    -------
    Variable
        On the plates (*plates, along).

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> time = g.plate("time", 4)
    >>> g.chain("level", vmp.Normal(0, sd=10), lambda previous: vmp.Normal(previous, sd=1), along=time).plates
    (Plate('time', 4),)
    """
    name = graph._scoped(name)
    same = graph._in_other_submodels(name)
    label = name if same is None else f"{name} | {describe(graph._open)}"
    names = label, f"p({label}[0])", f"p({label})"
    with graph._adding(*names):
        listed = graph._plates((*graph._plates(plates), along))
        if (time := listed[-1]).counts is not None:
            raise ModelError(f"a chain cannot run along {time.name!r}, which has counts.")
        first = graph._placed(first, label, "first")
        variable = variable_of(first, name, listed, observed)
        if same is not None:
            require_same(same, variable)
            variable = same
        if not time.is_uneven:
            require_regular(dict(variable.indexes).get(time) if time.naming is None else time.naming, time.starts)
        later = graph._placed(step_density(step, variable), label)
        nodes = [FactorNode(names[1], first, listed, variable, "first")]
        nodes.append(FactorNode(names[2], later, listed, variable, "later"))
        nodes = [checked(graph, node) for node in nodes]
    with graph._adding(*names):  # again, because `step` may have added nodes
        for node in (variable, *nodes) if same is None else nodes:
            graph.put(node)
    if not variable.complete and not graph.groups.of(variable):
        graph.groups.add(Group(CHAIN if joint else FACTORIZED, (variable,)))
    return variable


def step_density(step: Any, chain: Variable) -> Distribution:
    """That of a chain's later steps."""
    try:
        inspect.signature(step).bind(None)
    except TypeError:
        raise ModelError("step is a function of the state before: step=lambda previous: vmp.Normal(...).") from None
    time = chain.plates[-1]
    return require_distribution(step(Indexed((chain, Previous(time)), (time,))))
