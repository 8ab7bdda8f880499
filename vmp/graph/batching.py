"""Folding like nodes, added one at a time in a loop, onto hidden plates."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .expressions import Constant, Expression, Indexed, Position
from .factor import Factor
from .factor_graph import FactorGraph
from .nodes import Data, FactorNode, Variable
from .plates import Plate

FEWEST = 8  # like nodes that are worth folding


class Place(NamedTuple):
    """Where a node went: `node` itself, or the element `position` of its first plate."""

    node: Any
    position: int | None = None


class _Indices(Data):
    """Positions, whatever labels the plate has."""

    def codes(self, target: Plate | int) -> np.ndarray:
        return self.values


class LookedUpDensity(Factor):
    """A distribution whose variable is reached through a look-up."""

    undirected = False

    def __init__(self, distribution: Factor, value: Expression) -> None:
        super().__init__(value=value, **distribution.arguments)
        self.distribution = distribution

    def log_density(self, value: Expression, **arguments: Expression) -> Expression:
        return self.distribution.log_density(value, **arguments)


class Batching:
    """`graph` is the same model with each group of like nodes as one node. `members` lists each group."""

    def __init__(self, original: FactorGraph) -> None:
        self.original, self.graph = original, original
        self.members: dict[Any, list[Any]] = {}
        self._places: dict[Any, Place] = {}
        self._plates: dict[int, Plate] = {}
        if len(original.nodes) < FEWEST:
            return
        dropped = original.dropped()
        gone = {variable for variable in dropped if _leaves_no_trace(variable, original)}
        factors = [node for node in original.factors if node.out not in gone]
        # An observed leaf folds with its density and so stays its `out`, which missing values and starts rely on.
        childless = (node.out for node in factors if node.out is not None and original.is_childless(node))
        leaves = {variable for variable in childless if isinstance(variable.observed, np.ndarray)}
        others = [variable for variable in original.variables if variable not in gone and variable not in leaves]
        alike = self._like_variables(others, factors)
        if not alike and len({node.form.key for node in factors}) + FEWEST > len(factors) + 1:
            return
        self.graph = original.without_nodes()
        for variable in others:
            if variable not in alike:
                self.graph.put(variable)
            elif variable not in self._places:
                self._fold_variables(alike[variable])
        groups: dict[Hashable, list[FactorNode]] = defaultdict(list)
        for node in factors:
            read = tuple(
                (_family(leaf), leaf in dropped) if leaf in leaves else self.place(leaf).node
                for leaf in node.form.leaves
                if isinstance(leaf, Variable)
            )
            groups[node.form.key, read].append(node)
        for nodes in groups.values():
            self._put_factors(nodes, [node.out for node in nodes if node.out in leaves])

    def _put_factors(self, nodes: list[FactorNode], leaves: list[Any]) -> None:
        folds = any(self.place(variable).position is not None for variable in nodes[0].variables)
        out = nodes[0].out
        if folds and len(nodes) == 1 and out is not None and self.place(out).position is None:
            for node in (*leaves, self._redirected(nodes[0])):
                self.graph.put(node)
        elif folds or (len(nodes) >= FEWEST and (leaves or nodes[0].out is None)):
            if leaves:
                self._fold_variables(leaves)
            self.graph.put(self._fold_factors(nodes))
        else:
            for node in (*leaves, *nodes):
                self.graph.put(node)

    def _redirected(self, node: FactorNode) -> FactorNode:
        """The density of a variable that was not folded, with its folded parents read at their positions."""
        leaves: dict[Expression, Expression] = {}
        for parent in node.parents:
            home, position = self.place(parent)
            if position is not None:
                leaves[parent] = Indexed((home, Position(np.array(position))), home.plates[:1])
        redirected = replace(node, factor=_with_leaves(node.factor, leaves))
        self._places[node] = Place(redirected)
        return redirected

    def place(self, node: Any) -> Place:
        return self._places.get(node) or Place(node)

    def _like_variables(self, variables: list[Variable], factors: list[FactorNode]) -> dict[Variable, list[Variable]]:
        """Variables are alike if they play the same parts in factors of the same forms."""
        graph, numbers = self.original, dict[Hashable, int]()
        parts: dict[Expression, set[tuple[int, int]]] = defaultdict(set)
        for node in factors:
            number = numbers.setdefault(node.form.key, len(numbers))
            for position, leaf in enumerate(node.form.leaves):
                if isinstance(leaf, Variable):
                    parts[leaf].add((number, position))
        apart = {*graph.scales, *graph.scales.values(), *(v for joint in graph.joints for v in joint)}
        apart.update(v for node in factors if node.steps for v in node.variables)
        groups: dict[Hashable, list[Variable]] = defaultdict(list)
        for variable in variables:
            if isinstance(variable.observed, np.ndarray | None) and variable not in apart:
                state = variable.observed is None, variable.complete
                groups[_family(variable), variable.plates, state, frozenset(parts[variable])].append(variable)
        return {variable: group for group in groups.values() if len(group) >= FEWEST for variable in group}

    def _name(self, nodes: list[Any]) -> str:
        name = f"{nodes[0].name} ... {nodes[-1].name}"
        while name in self.original or name in self.graph:
            name += "'"
        return name

    def _plate(self, size: int) -> Plate:
        """Groups of one size share a plate, so factors that run through variables in order need no look-up."""
        return self._plates.setdefault(size, Plate(size, name=f"{size} like nodes"))

    def _register(self, folded: Any, nodes: list[Any]) -> Any:
        self.members[folded] = nodes
        self._places.update((node, Place(folded, position)) for position, node in enumerate(nodes))
        return folded

    def _fold_variables(self, variables: list[Variable]) -> None:
        first, name = variables[0], self._name(variables)
        observed = None if first.observed is None else np.array([variable.with_gaps for variable in variables])
        folded = Variable(name, _family(first), (self._plate(len(variables)), *first.plates), observed)
        self.graph.put(self._register(folded, variables))

    def _fold_factors(self, nodes: list[FactorNode]) -> FactorNode:
        first, name = nodes[0], self._name(nodes)
        columns = list(zip(*(node.form.leaves for node in nodes)))
        plate = self._plate(len(nodes))
        leaves = {column[0]: self._fold_leaves(column, plate) for column in columns}
        factor = _with_leaves(first.factor, leaves)
        out = None if first.out is None else leaves[first.out]
        if out is not None and not (isinstance(out, Variable) and plate in out.plates):
            factor, out = LookedUpDensity(factor, out), None
        return self._register(FactorNode(name, factor, (plate, *first.plates), out, first.steps), nodes)

    def _fold_leaves(self, leaves: tuple[Any, ...], plate: Plate) -> Expression:
        first = leaves[0]
        if isinstance(first, Variable):
            home, positions = self.place(first).node, [self.place(leaf).position for leaf in leaves]
            if home is first or (home.plates[0] is plate and self.members[home] == list(leaves)):
                return home
            return Indexed((home, _Indices(home.name, np.array(positions), (plate,))), home.plates[:1])
        if all(leaf is first for leaf in leaves):
            return first
        values = np.array([leaf.values for leaf in leaves])
        if isinstance(first, Constant) and (values == values[0]).all():
            return first
        return (_Indices if isinstance(first, Position) else Data)(plate.name, values, (plate, *first.plates))


def _leaves_no_trace(dropped: Any, graph: FactorGraph) -> bool:
    """A wholly missing leaf need not stop its fellows from folding; but it is what gives a parent's gaps their q."""
    parents = (parent for node in graph.densities(dropped) for parent in node.parents)
    return dropped.missing.all() and all(parent.missing is None for parent in parents)


def _family(variable: Variable) -> Any:
    """Observed counts are alike whatever their numbers of trials."""
    varies = variable.complete and hasattr(variable.family, "trials")
    return replace(variable.family, trials=None) if varies else variable.family  # type: ignore[type-var]


def _with_leaves(factor: Factor, leaves: Mapping[Expression, Expression]) -> Factor:
    return factor.with_arguments({port: x.rewritten(leaves.get) for port, x in factor.arguments.items()})
