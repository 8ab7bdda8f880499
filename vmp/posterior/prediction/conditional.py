"""A density at known values of its arguments; and a chain run forward from its two, in every sequence at once."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...families.categorical import Discrete
from ...graph.data.arrays import require_memory
from ...graph.evaluate import Values, along, evaluate
from ...graph.expressions import Expression, Indexed
from ...graph.factor import Distribution
from ...graph.nodes import Data, FactorNode, Variable, sizes
from ...graph.plates import Plate


class Known(Data):
    """Computed values, which need no copy and no check. As an index, they are positions."""

    def __init__(self, values: np.ndarray, plates: tuple[Plate, ...]) -> None:
        self.name, self.values, self.plates, self.shape = "known", values, plates, values.shape[len(plates) :]

    def codes(self, target: Plate | int) -> np.ndarray:
        return self.values


def value_of(expression: Expression, plates: tuple[Plate, ...], values: Values) -> np.ndarray:
    """(samples, *plates, *expression.shape), of length 1 where it does not vary."""
    require_memory(3 * math.prod(expression.full_shape), "this answer")
    return along(evaluate(expression, values), expression.plates, plates)


def restated(node: FactorNode, plates: tuple[Plate, ...], change: Callable[[Expression], Expression]) -> FactorNode:
    """A density on other plates, with each argument changed."""
    assert node.out is not None
    factor = node.factor.with_arguments({port: change(x) for port, x in node.factor.arguments.items()})
    return FactorNode(node.name, factor, plates, Variable(node.out.name, node.out.family, plates))


def at_rows(expression: Expression, plate: Plate, rows: Known) -> Expression:
    """The expression at some positions of a plate, at a cost that follows their number."""
    if plate not in expression.plates:
        return expression
    if not expression.children:
        return Indexed((expression, rows), (plate,))
    whole = isinstance(expression, Indexed) and plate in expression.used
    children = (x if whole and i == 0 else at_rows(x, plate, rows) for i, x in enumerate(expression.children))
    return expression.with_children(*children)


def known_distribution(node: FactorNode, values: Values) -> Any:
    """As `conditional`, at one value of the parents. Its arrays start with the plates."""
    return conditional(node, values).map(lambda array: np.asarray(array[0]))


def conditional(node: FactorNode, values: Values) -> Any:
    """The distribution of a density's variable given its parents' values. Its arrays start with (samples, *plates)."""
    assert node.out is not None and isinstance(node.factor, Distribution)
    with np.errstate(all="ignore"):
        arguments = {port: value_of(x, node.plates, values) for port, x in node.factor.arguments.items()}
        distribution = node.factor.at(node.out.family, arguments)
    return distribution if arguments else distribution.map(lambda array: array[(None,) * (1 + len(node.plates))])


def is_integrated(node: Any) -> bool:
    """Whether a node is a density whose moments and draws take numerical integration."""
    return isinstance(getattr(node, "factor", None), Distribution) and node.factor.is_integrated(node.out.family)


def drawn(distribution: Any, plates: tuple[Plate, ...], n: int, rng: np.random.Generator) -> np.ndarray:
    """(n, *plates, *value)."""
    with np.errstate(all="ignore"):
        values = distribution.draw(rng, (n, *sizes(plates), *distribution.family.shape))
    # A vague Gamma's draws underflow, and a precision of exactly 0 has no density.
    return np.maximum(values, 1e-300) if "log" in distribution.family.base else values


def _steps(chain: Variable, densities: list[FactorNode]) -> Iterator[tuple[FactorNode, np.ndarray, np.ndarray]]:
    """Each step's density, with sequences in place of time, its positions in time, and the sequences still running."""
    time = chain.plates[-1]
    sequence, lengths = Plate(len(time.starts) - 1, name="sequence"), np.diff(time.starts)
    now = Known(time.starts[:-1], (sequence,))
    first, later = (restated(x, (*x.plates[:-1], sequence), lambda e: at_rows(e, time, now)) for x in densities)
    for step in range(lengths.max(initial=0)):
        now.values = time.starts[:-1] + np.minimum(step, lengths - 1)
        yield later if step else first, now.values, np.flatnonzero(step < lengths)


def paths(chain: Variable, densities: list[FactorNode], draws: Values, n: int, rng: Any, seen: Any) -> np.ndarray:
    """(n, *plates, *shape), given draws of the other parents. Entries that are `seen` keep their values."""
    axis, whole = len(chain.plates), isinstance(chain.family, Discrete)
    values = np.zeros((n, *chain.full_shape), dtype=np.intp if whole else float)
    for node, now, running in _steps(chain, densities):
        step = np.array(np.nan) if seen is None else seen.take(now, axis - 1)[None]
        if (gaps := np.isnan(step)).any():
            step = np.where(gaps, drawn(conditional(node, {**draws, chain: values}), node.plates, n, rng), step)
        values[(slice(None),) * axis + (now[running],)] = step.take(running, axis)
    return values


def state_probs(chain: Variable, first: FactorNode, moves: FactorNode, draws: Values) -> np.ndarray:
    """(*plates, states): a discrete chain's probabilities, exact for each draw of its parents, and then averaged.

    `moves` is its later density, on a further first plate for the state before.
    """
    total = np.zeros((*sizes(chain.plates), *chain.family.statistic_shape("onehot")))
    varies = any(chain.plates[-1] in argument.plates for argument in moves.factor.arguments.values())
    probs = table = None
    for node, now, running in _steps(chain, [first, moves]):
        if probs is None:
            probs = conditional(node, draws).probs
        else:
            if table is None or varies:
                table = np.ascontiguousarray(np.moveaxis(conditional(node, draws).probs, 1, -2))
            probs = (probs[..., None, :] @ table)[..., 0, :] if varies else probs @ table[..., 0, :, :]
        total[..., now[running], :] = probs.mean(0).take(running, -2, mode="clip")
    return total
