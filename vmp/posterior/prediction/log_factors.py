"""The logs of factors at draws of their variables, a few draws at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...families.base import sum_last
from ...families.mixture import log_sum
from ...graph.evaluate import Evaluator, Values, along
from ...graph.expressions import Opaque
from ...graph.nodes import FactorNode, sizes
from ...kernels.memory import require_memory
from ...kernels.threads import parallel_map, split
from ..beliefs import entries
from .classifier import summed_to
from .conditional import conditional

_TILE = 2**17  # entries


class LogFactor:
    """A factor's log (samples, *plates) at values of its unknowns. No array has over `width` numbers for a sample."""

    def __init__(self, node: FactorNode) -> None:
        self.node, density = node, node.log_density()
        self.is_opaque, self._density = isinstance(density, Opaque), Evaluator(density)
        self._has_gaps = node.out is not None and node.out.missing is not None
        arguments = map(entries, node.factor.arguments.values()) if self._has_gaps else ()
        self.width = max([self._density.width, *arguments, *map(entries, node.variables[:1])])

    def __call__(self, values: Values) -> np.ndarray:
        node: Any = self.node
        with np.errstate(all="ignore"):
            if self._has_gaps and node.out not in values:
                return masked(conditional(node, values).log_density_of_seen(node.out.with_gaps[None]), node)
            require_memory(3 * entries(density := self._density.expression), "this answer")
            logs = along(self._density(values), density.plates, node.plates)
            return masked(sum_last(logs, logs.ndim - 1 - len(node.plates)), node)


def masked(logs: np.ndarray, node: FactorNode) -> np.ndarray:
    return logs if node.mask is None else np.where(node.mask, logs, 0.0)


def in_tiles(function: Callable[[Values], Any], draws: Values, factors: Sequence[LogFactor], copies: int = 1) -> list:
    """`function` of a few draws at a time, so that some `copies` of the factors' arrays stay in the cache."""
    count, width = max(map(len, draws.values()), default=1), copies * max((x.width for x in factors), default=1)
    tiles = [
        {x: own[rows] if len(own) > 1 else own for x, own in draws.items()}
        for rows in split(count, count * width // _TILE)
    ]
    threads = not any(x.is_opaque for x in factors)  # a user's function may not be thread-safe
    return parallel_map(function, tiles) if threads else list(map(function, tiles))


class LogFactors:
    """The total log (samples, elements) of each of the `elements`' factors at draws, with the `gate` summed out."""

    def __init__(self, nodes: list[FactorNode], gate: Any, elements: Any) -> None:
        self._gate, self._elements = gate, elements
        self._gated = [LogFactor(node) for node in nodes if gate in node.variables]
        self._others = [LogFactor(node) for node in nodes if gate not in node.variables]

    def __call__(self, draws: Values) -> np.ndarray:
        total = np.zeros((max(map(len, draws.values()), default=1), self._elements.size))
        for factor in self._others:  # each in its own tiles, since a small prior needs only one
            total += np.concatenate(in_tiles(self._total_of(factor), _read_by([factor], draws), [factor]))
        if self._gated:
            total += np.concatenate(in_tiles(self._over_states, _read_by(self._gated, draws), self._gated))
        return total

    def _total_of(self, factor: LogFactor) -> Callable[[Values], np.ndarray]:
        return lambda values: self._elements.total(factor(values), factor.node.plates)

    def _over_states(self, draws: Values) -> np.ndarray:
        gate, by_state = self._gate, []
        for state in range(gate.family.states):
            values = {**draws, gate: np.full((1, *(1 for _ in gate.plates)), state)}
            own = (summed_to(x(values), x.node.plates, gate.plates) for x in self._gated)
            by_state.append(sum(own, np.zeros((1, *sizes(gate.plates)))))
        return self._elements.total(log_sum(np.stack(by_state)), gate.plates)


def _read_by(factors: list[LogFactor], draws: Values) -> Values:
    return {x: draws[x] for factor in factors for x in factor.node.variables if x in draws}
