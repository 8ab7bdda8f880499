"""A run's record as data for replay.js: what each update lit, read, moved and gained."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...fitting.fit import Fit
from ...fitting.recording import Record
from ...graph.expressions import Indexed
from ...graph.nodes import Data, FactorNode, sizes
from ..diagram import Diagram
from ..text import number, short, visible
from .markup import listed

_SIDE = 200  # cells of a map; a larger plate shares them


def replay(fit: Fit, diagram: Diagram, record: Record | None) -> dict[str, Any]:
    """Each step is its view, its sweep, its number of elements, its gain and what kind of figure that is.

    A view is what a step shows, by the numbers of nodes and edges in the picture. Like steps share one.
    """
    found: dict[str, Any] = {"names": [visible(name) for name in diagram.nodes], "views": [], "steps": []}
    if record is None:
        return found
    views, numbers = _Views(fit, diagram, record), dict[tuple[int, int, int], int]()
    spans = record.spans if len(record.spans) else np.full((len(record.block), 2), -1)
    for step, key in enumerate(zip(record.block.tolist(), *spans.T.tolist())):
        if key not in numbers:
            numbers[key] = len(numbers)
            found["views"].append(views.of(key[0], record.positions[key[1] : key[2]]))
        gain, kind = (record.gains[step], int(record.kinds[step])) if len(record.gains) else (math.nan, 0)
        figure = [float(f"{gain:.4g}"), number(gain), kind] if math.isfinite(gain) else []
        found["steps"].append([numbers[key], int(record.sweep[step]), int(record.elements[step]), *figure])
    trace = fit.trace[: record.sweep[-1]]
    sweeps = [
        [number(x, 10), number(rise) if math.isfinite(rise) else None]
        for x, rise in zip(trace, np.diff(trace, prepend=np.nan))
    ]
    return found | {"sweeps": sweeps, "complete": record.complete}


class _Views:
    def __init__(self, fit: Fit, diagram: Diagram, record: Record) -> None:
        self.graph, self.batching, self.record = fit.graph, fit._posterior.batching, record
        self.numbers = {name: i for i, name in enumerate(diagram.nodes)}
        self.drawn = {source.name: node.name for node in diagram.nodes.values() for source in node.sources}
        self.edge_numbers, self.edges_of = {edge: i for i, edge in enumerate(diagram.edges)}, diagram.edges_of()

    def of(self, block: int, positions: np.ndarray) -> dict[str, Any]:
        record, graph = self.record, self.graph
        name, sender = record.blocks[block], record.senders[block] if record.senders else ""
        variables = [graph[x] for x in record.variables[block] if x in graph.nodes]
        moved = None
        if len(positions) and variables and (home := self.batching.place(variables[0]).node) is not None:
            moved = self._moved(home, sender, positions)
        if moved is not None and (members := self.batching.members.get(home)):
            each = math.prod(sizes(home.plates)) // len(members)
            variables = [graph[members[i].name] for i in np.unique(moved // each)]
            name = name if sender else listed([x.name for x in variables], 4)
        read = dict.fromkeys(factor.name for variable in variables for factor in graph.factors_of(variable))
        view = self._lit([x.name for x in variables], [sender] if sender in read else list(read))
        action = (
            f"sent its messages to {listed([x.name for x in variables], 4)}" if sender else f"read {listed(list(read))}"
        )
        return (
            view | {"name": short(name, 80), "action": action} | ({} if moved is None else {"map": _map(home, moved)})
        )

    def _moved(self, home: Any, sender: str, positions: np.ndarray) -> np.ndarray | None:
        """The flat positions in a compiled variable: those updated, or those that a factor's elements look up."""
        if not sender:
            return positions if positions.max() < math.prod(sizes(home.plates)) else None
        if not isinstance(factor := self.batching.graph.nodes.get(sender), FactorNode):
            return None
        if factor.plates == home.plates:
            return positions
        looked_up = [
            np.ravel(part.children[1].codes(part.used[0]))[positions]
            for part in factor.walk()
            if isinstance(part, Indexed)
            and part.children[0] is home
            and tuple(part.used) == home.plates[-1:] == home.plates
            if isinstance(part.children[1], Data)
            and part.children[1].plates == factor.plates
            and not part.children[1].shape
        ]
        return np.unique(np.concatenate(looked_up)) if looked_up else None

    def _lit(self, variables: Sequence[str], read: Sequence[str]) -> dict[str, Any]:
        own, factors = ({self.drawn[x] for x in names if x in self.drawn} for names in (variables, read))
        factors -= own  # a Bayes net draws each table with its variable
        ends = {self.edge_numbers[x]: x.other(factor) for factor in factors for x in self.edges_of[factor]}
        return {
            "nodes": sorted(self.numbers[x] for x in own),
            "factors": sorted(self.numbers[x] for x in factors),
            "messages": sorted(i for i, end in ends.items() if end in own),
            "inputs": sorted(i for i, end in ends.items() if end not in own),
        }


def _map(variable: Any, moved: np.ndarray) -> dict[str, Any]:
    """The elements as cells in rows, and the gaps between those that moved."""
    size = math.prod(sizes(variable.plates))
    columns = _columns(variable.plates, size)
    rows = -(-size // columns)
    down, across = -(-rows // _SIDE), -(-columns // _SIDE)
    row, column = np.divmod(moved, columns)
    cells = np.unique(row // down * (width := -(-columns // across)) + column // across)
    count = size if down == across == 1 else width * -(-rows // down)
    return {
        "columns": width,
        "count": count,
        "gaps": np.diff(cells, prepend=0).tolist(),
        "moved": len(moved),
        "of": size,
    }


def _columns(plates: Sequence[Any], size: int) -> int:
    """Those of a grid, if two plates or labels that are pairs make one."""
    if len(plates) > 1:
        return plates[-1].size
    labels: Any = plates[0].shown.values if plates else ()
    if len(labels) and all(isinstance(x, tuple) and len(x) == 2 for x in (labels[0], labels[-1])):
        width = next((i for i, x in enumerate(labels) if not isinstance(x, tuple) or x[0] != labels[0][0]), size)
        if width > 1 and size % width == 0:
            return width
    side = math.isqrt(size)
    return size if size <= 64 else side if side**2 == size else 2 * side
