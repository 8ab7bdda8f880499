"""A factor's distribution at known values of its arguments."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ...engine.program import Program
from ...families import Binomial, Multinomial
from ...graph.evaluate import Values, along, evaluate
from ...graph.expressions import Expression
from ...graph.factor_graph import FactorGraph
from ...graph.nodes import Data, FactorNode, Variable
from ...graph.plates import Plate
from .laws import Frozen, Tallies, padded


class Known(Data):
    """Computed values, which need no copy and no check. As an index, they are positions."""

    def __init__(self, values: np.ndarray, plates: tuple[Plate, ...]) -> None:
        self.name, self.values, self.plates, self.shape = "known", values, plates, values.shape[len(plates) :]

    def codes(self, target: Plate | int) -> np.ndarray:
        return self.values


def value_of(expression: Expression, plates: tuple[Plate, ...], values: Values) -> np.ndarray:
    """(samples, *plates, *expression.shape), of length 1 where it does not vary."""
    return along(evaluate(expression, values), expression.plates, plates)


def restated(node: FactorNode, plates: tuple[Plate, ...], change: Callable[[Expression], Expression]) -> FactorNode:
    """A density on other plates, with each argument changed."""
    assert node.out is not None
    factor = node.factor.with_arguments({port: change(x) for port, x in node.factor.arguments.items()})
    return FactorNode(node.name, factor, plates, Variable(node.out.name, node.out.family, plates))


def conditional(node: FactorNode, values: Values) -> Any:
    """The law of a density's variable given its parents' values. Its arrays start with (samples, *plates)."""
    assert node.out is not None
    family, lead = node.out.family, 1 + len(node.plates)
    with np.errstate(all="ignore"):
        arguments = {port: value_of(x, node.plates, values) for port, x in node.factor.arguments.items()}
        if to_scipy := getattr(node.factor, "to_scipy", None):
            ndim = lead + len(family.shape)
            return Frozen(family, to_scipy(**{port: padded(array, ndim) for port, array in arguments.items()}))
        law = _belief_at_message(node, arguments)
    if isinstance(family, Multinomial):
        return Tallies(family, arguments["n"], law.probs)
    if isinstance(family, Binomial):  # the family does not know trials that vary
        trials = padded(arguments["n"], lead + len(family.shape)).astype(np.intp)
        return Frozen(family, replace(law, family=replace(family, trials=trials)).to_scipy())  # type: ignore[arg-type]
    return law


def _belief_at_message(node: FactorNode, arguments: Mapping[str, np.ndarray]) -> Any:
    """With known arguments, the factor's message to its variable is that variable's exact distribution."""
    assert node.out is not None
    lead = 1 + len(node.plates)
    lengths = np.broadcast_shapes(*(array.shape[:lead] for array in arguments.values()))
    plates = tuple(Plate(length, name=str(axis)) for axis, length in enumerate(lengths))
    known: dict[str, Expression] = {}
    for port, array in arguments.items():
        same = tuple(axis for axis in range(lead) if array.shape[axis] == 1)
        known[port] = Known(array.squeeze(same), tuple(x for axis, x in enumerate(plates) if axis not in same))
    graph = FactorGraph()
    out = graph.put(Variable(node.out.name, node.out.family, plates))
    graph.put(FactorNode(node.name, node.factor.with_arguments(known), plates, out))
    return Program(graph, {}, collapse=False).site_of[out].proposal()
