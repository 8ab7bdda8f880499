"""Discrete variables as numbered nodes, and the sets of nodes that terms multiply."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ...graph.expansion.axes import Axes, flat_positions, looked_up_from
from ...graph.expansion.polynomial import Moment, Term
from ...graph.nodes import Variable, sizes
from ...graph.plates import Plate
from .references import along


class Nodes:
    """One node for each discrete value that the `variables` hold within one element of the plates `shared`.

    A variable's nodes run over its `rest` of plates and then its own shape, from the number `first`.
    """

    def __init__(self, variables: Iterable[Variable], shared: tuple[Plate, ...]) -> None:
        self.shared = shared
        self.rest = {v: tuple(plate for plate in v.plates if plate not in shared) for v in variables}
        self.counts = {v: math.prod(sizes(rest) + v.shape) for v, rest in self.rest.items()}
        self._variables, self._ends = list(self.counts), np.cumsum(list(self.counts.values()))
        ends = self._ends.tolist()
        self.first = {v: end - count for (v, count), end in zip(self.counts.items(), ends)}
        self.count: int = ends[-1]

    @property
    def states(self) -> np.ndarray:
        """(nodes,): how many each has."""
        return np.repeat([states_of(variable) for variable in self.counts], list(self.counts.values()))

    def of(self, variable: Variable) -> np.ndarray:
        return self.first[variable] + np.arange(self.counts[variable])

    def by_variables(self, scopes: np.ndarray) -> Iterator[tuple[tuple[Variable, ...], np.ndarray]]:
        """The rows of `scopes` (sets, nodes in a set), grouped by the variables that their nodes belong to."""
        owners = np.searchsorted(self._ends, scopes, "right")
        keys = sortable(owners, len(self._ends))
        order = np.argsort(keys, kind="stable")
        for rows in np.split(order, np.unique(keys[order], return_index=True)[1][1:]):
            yield tuple(self._variables[owner] for owner in owners[rows[0]]), rows

    def products(self, term: Term) -> list[list[Moment]]:
        """The references of a term that meet in one element of the shared plates, where there are several."""
        found: dict[Axes, list[Moment]] = defaultdict(list)
        for atom in term.atoms:
            if isinstance(atom, Moment) and atom.variable in self.first:
                found[along(atom, self.shared)].append(atom)
        return [sorted(x, key=lambda moment: self.first[moment.variable]) for x in found.values() if len(x) > 1]

    def choice(self, moment: Moment) -> Axes:
        """The axes of a reference that choose its node."""
        return along(moment, self.rest[moment.variable]) + moment.own[:-1]

    def grid(self, references: Sequence[Moment]) -> Axes:
        """The axes along which some references read other nodes."""
        return looked_up_from(axis for moment in references for axis in self.choice(moment))

    def read(self, references: Sequence[Moment]) -> np.ndarray:
        """(points of the `grid`, references): the node that each reads."""
        grid = self.grid(references)
        if not grid and not any(map(self.choice, references)):
            return np.array([[self.first[moment.variable] for moment in references]])
        nodes = np.empty((*(axis.size for axis in grid), len(references)), np.int64)
        for column, moment in enumerate(references):
            nodes[..., column] = self.first[moment.variable] + flat_positions(self.choice(moment), grid)
        return nodes.reshape(-1, len(references))


def states_of(variable: Variable) -> int:
    return variable.family.states  # type: ignore[attr-defined]


def sortable(rows: np.ndarray, count: int) -> np.ndarray:
    """(rows,): a key for each row of numbers under `count`, which sorts as the rows do."""
    if count ** rows.shape[1] < 2**63:
        return np.ravel_multi_index(tuple(rows.T), (count,) * rows.shape[1])
    return np.ascontiguousarray(rows, ">i8").view(f"V{8 * rows.shape[1]}").ravel()
