"""The normalising constant of an undirected model whose weights are learned."""

from collections import defaultdict
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from ..errors import ModelError
from ..families import Gaussian, domains
from .data.rebind import graph_of
from .expansion.rules import Nonlinear, Reads
from .expressions import Expression, Product, as_expression, referent
from .factor import Factor
from .factor_graph import FactorGraph
from .functions import plate_sum
from .groups import CHAIN, Groups
from .nodes import FactorNode, Variable
from .port import Port

_WEIGHT = Port(domains.REAL, (Gaussian,), "a Gaussian variable")


def _no_closed_form(*_: Any) -> Any:
    raise ModelError("this answer needs the normalising constant of a learned Potential, which has no closed form.")


class Normalizer(Factor):
    """1 / Z(weights), where Z sums the product of a graph's Potentials over all the states of their variables.

    A fit adds it by itself, as the factor "1/Z", where a `Potential` reads latent Gaussians.

    Parameters
    ----------
    *weights : Variable
        Those Gaussians.
    """

    ports = defaultdict(lambda: _WEIGHT)

    def __init__(self, *weights: Expression) -> None:
        super().__init__(**{f"weight_{i}": weight for i, weight in enumerate(weights, 1)})

    def needs_ep(self) -> str:
        return "Give the Potentials known tables."

    def log_density(self, **weights: Expression) -> Expression:
        """It is never evaluated. It says that all the weights meet in one function, so that q joins them."""
        totals = []
        for weight in weights.values():
            own = tuple(range(len(weight.shape)))
            total: Expression = Product((weight, as_expression(np.ones(weight.shape))), (own, own), ())
            totals.append(reduce(plate_sum, weight.plates, total))
        return Nonlinear(
            (reduce(add, totals),), "log Z", _no_closed_form, kernel=_no_closed_form, reads=(Reads.GAUSSIAN,)
        )


def learned_weights(graph: FactorGraph) -> list[Variable]:
    """The latent Gaussians that the factors of its field read."""
    read = (x for node in graph.factors if node.factor.field() for x in node.variables)
    return list(dict.fromkeys(x for x in read if not (x.is_discrete or x.complete)))


def normalize(graph: FactorGraph) -> None:
    """Gives a fit's graph the `Normalizer` that it needs, in place of any that it had."""
    weights = learned_weights(graph)
    for node in (node for node in graph.factors if isinstance(node.factor, Normalizer)):
        if set(node.variables) == set(weights):
            return
        del graph.nodes[node.name]
        for variable in node.variables:
            graph.factors_of(variable).remove(node)
    if weights:
        for weight in (weight for weight in weights if weight.observed is not None):
            raise ModelError(f"{weight.name!r} is a Potential's weight with gaps. Put its known entries in a g.data.")
        name = next(name for primes in range(len(graph.nodes) + 1) if (name := "1/Z" + "'" * primes) not in graph)
        graph.put(FactorNode(name, Normalizer(*weights), ()))


def require_normalized(graph: FactorGraph) -> None:
    if (weights := learned_weights(graph)) and not any(isinstance(x.factor, Normalizer) for x in graph.factors):
        raise ModelError(
            f"{weights[0].name!r} is a weight of a Potential, and learning it takes the whole field's normalising "
            "constant. Use vmp.infer with no client, or give it a known value."
        )


def free_field(graph: FactorGraph) -> FactorGraph:
    """The graph whose evidence is Z: the field's factors and its variables' priors, with none of those observed."""
    members = (referent(x) for node in graph.factors for x in node.factor.field())
    free: dict[Any, Any] = {x: Variable(x.name, x.family, x.plates) for x in dict.fromkeys(members)}  # type: ignore[attr-defined]
    nodes = []
    for node in graph.factors:
        out = node.out if node.factor.undirected or node.out is not None else referent(node.factor.arguments["value"])
        shapes = node.factor.undirected and not node.factor.is_observation and any(x in free for x in node.variables)
        if out in free or shapes:
            for other in (x for x in node.variables if not (x in free or x.complete)):
                if other.is_discrete or not node.factor.field():
                    raise ModelError(
                        f"{node.name!r} reads {other.name!r}, so the normalising constant of the learned Potentials "
                        "would depend on that too. Give it a known value, or make it a variable of a Potential."
                    )
            factor = node.factor.rewritten(free.get)
            nodes.append(FactorNode(node.name, factor, node.plates, free.get(node.out), node.steps))
    field = graph_of(nodes)
    field.groups = Groups(x for x in graph.groups.declared() if x.kind == CHAIN).mapped(free.get)
    return field
