"""What is left out at one time."""

import math
from functools import cached_property, reduce
from typing import Any

import numpy as np

from ...errors import DataError, ModelError
from ...families.base import sum_last
from ...graph.data.absent import is_absent
from ...graph.evaluate import Values
from ...graph.expansion.axes import aligned
from ...graph.expressions import Opaque
from ...graph.factor_graph import FactorGraph
from ...graph.nodes import FactorNode, Variable, sizes
from ...graph.plates import Plate
from ...kernels.special import IMPOSSIBLE
from ..prediction.classifier import summed_to
from ..prediction.log_factors import LogFactor
from ..prediction.score import Elements

_LEAST = -1e8  # stands for a log 0, which has to be subtracted again


class Units:
    """The elements of `plates`, each with its entries of the `nodes`; if `grouped`, with the rows that look it up."""

    def __init__(self, nodes: list[FactorNode], plates: tuple[Plate, ...], grouped: Elements | None = None) -> None:
        self.nodes, self.plates, self.grouped = nodes, plates, grouped
        self.names = list(dict.fromkeys(_name(node) for node in nodes))
        self.size = math.prod(sizes(plates))

    def _gathered(self, array: np.ndarray, node: FactorNode) -> np.ndarray:
        array = np.broadcast_to(array, (len(array), *sizes(node.plates)))
        return self.grouped.total(array, node.plates) if self.grouped else array.reshape(len(array), self.size)

    @cached_property
    def factors(self) -> list[LogFactor]:
        return list(map(LogFactor, self.nodes))

    def logs(self, values: Values, floored: bool = True) -> np.ndarray:
        """(samples, units): each one's log density, given values of its parents. Only if `floored` is a tiny one 0."""

        def finite(logs: np.ndarray) -> np.ndarray:
            return np.maximum(logs, _LEAST) if floored else np.where(logs < IMPOSSIBLE, _LEAST, logs)

        parts = [(finite(x(values)), _is_seen(x.node)) for x in self.factors]
        masked = (logs if seen.all() else np.where(seen, logs, 0.0) for logs, seen in parts)
        return reduce(np.add, map(self._gathered, masked, self.nodes))

    @cached_property
    def copies(self) -> np.ndarray:
        """(units,): how many times each was observed. That is 0 where it is missing."""
        seen = sum(self._gathered(1.0 * _is_seen(node), node)[0] for node in self.nodes)
        counts = (aligned(x.counts, (x,), self.plates) for x in self.plates if x.counts is not None)
        return (np.asarray(seen) > 0) * reduce(np.multiply, counts, np.ones(sizes(self.plates))).ravel()

    def owners(self, groups: Elements) -> np.ndarray | None:
        """(units,): the group of each, if each lies within one."""
        if (anchor := groups.anchor(self.plates)) is None:
            return None
        rows = np.arange(anchor.size) if groups.of[anchor] is None else groups.of[anchor]
        return np.broadcast_to(aligned(rows, (anchor,), self.plates), sizes(self.plates)).ravel()

    def total(self, logs: np.ndarray, groups: Elements) -> np.ndarray:
        """(samples, units) to (samples, groups)."""
        logs = logs.reshape(len(logs), *sizes(self.plates))
        return groups.total(logs, self.plates) if self.plates else summed_to(logs, (), ())


def _name(node: FactorNode) -> str:
    return node.name if node.out is None else node.out.name


def _is_seen(node: FactorNode) -> np.ndarray:
    """(1, *plates)."""
    if node.out is None or node.out.missing is None:
        return np.ones((1,) * (1 + len(node.plates)), dtype=bool)
    return np.asarray(sum_last(~node.out.missing, len(node.out.shape)) > 0)[None]


def observed_names(graph: FactorGraph) -> list[str]:
    """The observed variables that have densities; or failing those, the black boxes on plates."""
    names = [x.name for x in graph.variables if x.observed is not None and graph.densities(x)]
    return names or [node.name for node in graph.factors if node.plates and isinstance(node.log_density(), Opaque)]


def require_data(fit: Any, purpose: str) -> None:
    for node in filter(is_absent, fit.graph.nodes.values()):
        raise DataError(f"{purpose} needs {node.name!r}, which was left out of the saved file.")
    if not fit.holds_all_data:
        raise ModelError(f"{purpose} needs all the data, and a stream keeps only its latest batch.")


def units_of(graph: FactorGraph, names: list[str], over: Any = None) -> list[Units]:
    """Variables on the same plates are left out together, a row at a time."""
    nodes = [node for name in names for node in _likelihood(graph, name)]
    if not nodes:
        raise ModelError("the model observes nothing, so there is nothing to leave out. Name a factor that holds data.")
    if over is None:
        together: dict[Any, list[FactorNode]] = {}
        for node in nodes:
            together.setdefault(node.plates or node, []).append(node)
        return [Units(own, own[0].plates) for own in together.values()]
    plate = graph.nodes.get(name) if isinstance(name := getattr(over, "name", over), str) else None
    if not isinstance(plate, Plate):
        raise ModelError(f"over must name a plate of the model, and is {over!r}.")
    grouped = Elements(plate, nodes, [])
    for node in (node for node in nodes if grouped.anchor(node.plates) is None):
        raise ModelError(f"{_name(node)!r} neither lies on {plate.name!r} nor looks it up. Name the variables that do.")
    return [Units(nodes, (plate,), grouped)]


def _likelihood(graph: FactorGraph, name: Any) -> list[FactorNode]:
    node = graph.nodes.get(name) if isinstance(name, str) else None
    if isinstance(node, FactorNode):
        return [node]
    if not isinstance(node, Variable) or node.observed is None or not graph.densities(node):
        raise ModelError(f"{name!r} is not an observed variable or a factor. Name one of {observed_names(graph)[:20]}.")
    return graph.densities(node)
