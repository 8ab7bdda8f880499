"""Folding like nodes, added one at a time in a loop, onto hidden plates."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .data.arrays import as_array
from .expressions import Constant, Expression, Indexed, Position
from .factor import Factor, Threshold
from .factor_graph import FactorGraph
from .groups import AUTO, FACTORIZED, PREDICTIVE, Group, Groups
from .nodes import Data, FactorNode, Variable
from .plates import Plate

FEWEST = 8  # like nodes that are worth folding
_MANY = 128  # and like parameters that can change: a fold copies their values, so that new ones cost a compile


class Place(NamedTuple):
    """Where a node went: `node` itself, or the element `position` of its first plate.

    For an observed node with a plate of its own, the position is a slice: such plates are laid end to end.
    """

    node: Any
    position: Any = None


class _Indices(Data):
    """Positions, whatever labels the plate has."""

    def codes(self, target: Plate | int) -> np.ndarray:
        return self.values


class LookedUpDensity(Factor):
    """A distribution whose variable is reached through a look-up."""

    undirected = False

    def __init__(self, distribution: Factor, value: Expression) -> None:
        super().__init__(value=value, **distribution.arguments)
        self.distribution, self.message_rule = distribution, distribution.message_rule

    def threshold(self, value: Expression, **arguments: Expression) -> Threshold | None:
        return self.distribution.threshold(value, **arguments)

    def needs_ep(self) -> str | None:
        return self.distribution.needs_ep()

    def log_density(self, value: Expression, **arguments: Expression) -> Expression:
        return self.distribution.log_density(value, **arguments)


class Batching:
    """`graph` is the same model with each group of like nodes as one node. `members` lists each group.

    It lacks the variables whose q is predictive. The plates named in `kept` are not laid end to end with others.
    """

    def __init__(self, original: FactorGraph, kept: Collection[str] = (), fold: bool = True) -> None:
        left_out = {x for group in original.groups if group.kind == PREDICTIVE for x in group.variables}
        self.original = original
        self.graph = self._fitted = original = original.without(left_out) if left_out else original
        self.members: dict[Any, list[Any]] = {}
        self._homes: dict[Any, Any] = {}
        self._positions: dict[Any, Any] = {}
        self._plates: dict[Hashable, Plate] = {}
        if not fold or (len(original.nodes) < FEWEST and not any(group.folds for group in original.groups)):
            return
        dropped, factors = original.dropped(), original.factors
        gone = {variable for variable in dropped if _leaves_no_trace(variable, original)}
        seen = (node for node in factors if node.out is not None and node.out.observed is not None)
        childless: set[Any] = {node.out for node in seen if original.is_childless(node)}
        # An end is observed and childless. It folds with its density, since gaps and starts need it as the `out`.
        ends = {variable for variable in childless if isinstance(variable.observed, np.ndarray)}
        others = [variable for variable in original.variables if variable not in ends]
        kinds = _kinds(factors, childless)
        alike = self._like_variables(others, factors, kinds)
        if not alike and len(set(kinds)) + FEWEST > len(factors) + 1:
            return
        self.graph = original.without_nodes()
        for variable in others:
            if variable not in alike:
                self.graph.put(variable)
            elif variable not in self._homes:
                self._fold_variables(alike[variable])
        homes = {end: _family(end) for end in ends} | self._homes
        plain = {end for end in ends if end.complete or end in dropped}
        groups: dict[Hashable, list[FactorNode]] = defaultdict(list)
        for node, kind in zip(factors, kinds):
            if node.out not in gone:
                joins = node.out in plain and not (node.plates and node.plates[0].name in kept)
                groups[kind, joins or node.plates, *map(homes.get, node.variables, node.variables)].append(node)
        for nodes in groups.values():
            self._put_factors(nodes, [node.out for node in nodes if node.out in ends])
        self.graph.groups = Groups(map(self._folded_group, original.groups))

    def _folded_group(self, group: Group) -> Group:
        """Its q is joint across the hidden plates, whose elements are its variables."""
        homes = tuple(dict.fromkeys(self.place(variable).node for variable in group.variables))
        hidden = (home.plates[0] for home in homes if home in self.members)
        return replace(group, variables=homes, across=tuple(dict.fromkeys((*group.across, *hidden))), folds=())

    def add_group(self, group: Group) -> None:
        """Adds a group of the folded graph to both graphs."""
        variables = tuple(member for home in group.variables for member in self.members.get(home, [home]))
        across = tuple(plate for plate in group.across if self.original.nodes.get(plate.name) is plate)
        folds = tuple(tuple(self.members[home]) for home in group.variables if home in self.members)
        self.original.groups.add(unfolded := replace(group, variables=variables, across=across, folds=folds))
        if self.graph is not self.original:
            self.graph.groups.add(self._folded_group(unfolded))

    def _put_factors(self, nodes: list[FactorNode], ends: list[Any]) -> None:
        folds = any(variable in self._homes for variable in nodes[0].variables)
        out = nodes[0].out
        if folds and len(nodes) == 1 and out is not None and out not in self._homes:
            nodes = [self._redirected(nodes[0])]
        elif folds or (len(nodes) >= FEWEST and (ends or out is None)):
            if ends:
                self._fold_variables(ends)
            ends, nodes = [], [self._fold_factors(nodes)]
        for node in (*ends, *nodes):
            self.graph.put(node)

    def _redirected(self, node: FactorNode) -> FactorNode:
        """The density of a variable that was not folded, with its folded parents read at their positions."""
        leaves: dict[Expression, Expression] = {}
        for parent in node.parents:
            home, position = self.place(parent)
            if position is not None:
                leaves[parent] = Indexed((home, Position(np.array(position))), home.plates[:1])
        self._homes[node] = replace(node, factor=node.factor.rewritten(leaves.get))
        return self._homes[node]

    def place(self, node: Any) -> Place:
        return Place(self._homes.get(node, node), self._positions.get(node))

    def _like_variables(
        self, variables: list[Variable], factors: list[FactorNode], kinds: list[int]
    ) -> dict[Variable, list[Variable]]:
        """Variables are alike if they play the same parts in factors of the same kinds.

        Gaps play no part, so that every batch of one model's data folds its latent variables in the same way.
        """
        graph, bits = self._fitted, dict[tuple[int, int], int]()
        parts: dict[Variable, int] = defaultdict(int)  # a set of bits
        for node, kind in zip(factors, kinds):
            for position, variable in enumerate(node.variables):
                # The bits of a code lie in their checks in too many ways for those to be told apart.
                is_tie = node.out is None and variable.is_discrete and (graph.q == AUTO or graph.rule in ("bp", "ep"))
                parts[variable] |= 1 << bits.setdefault((-1, 0) if is_tie else (kind, position), len(bits))
        apart = {x for group in graph.groups if group.kind != FACTORIZED for x in group.variables}
        apart.update(v for node in factors if node.steps for v in node.variables)
        groups: dict[Hashable, list[Variable]] = defaultdict(list)
        for variable in variables:
            if not sparse.issparse(variable.observed) and variable not in apart:
                state = variable.observed is None, variable.complete
                reason = group.reason if (group := graph.groups.of(variable)) else None
                groups[_family(variable), variable.plates, state, parts[variable], reason].append(variable)
        runs = [run for run in groups.values() if len(run) >= (_MANY if _changes(run[0]) else FEWEST)]
        joints = (group for group in graph.groups.deciding if group.kind != FACTORIZED)
        runs += [list(run) for group in joints for run in group.folds if graph.groups.of(run[0]) is group]
        return {variable: run for run in runs for variable in run}

    def _name(self, nodes: list[Any]) -> str:
        return folded_name(nodes, self.original, self.graph)

    def _plates_for(self, nodes: list[Any]) -> tuple[Plate, ...]:
        """Groups of one size share a plate, so factors that run through variables in order need no look-up."""
        if (lengths := _own_lengths(nodes)) is None:
            return self._plate(len(nodes)), *nodes[0].plates
        own = tuple(node.plates[0] for node in nodes)
        return self._plates.setdefault(own, Plate(sum(lengths), name=f"{len(nodes)} like plates")), *nodes[0].plates[1:]

    def _plate(self, size: int) -> Plate:
        return self._plates.setdefault(size, Plate(size, name=f"{size} like nodes"))

    def _register(self, folded: Any, nodes: list[Any]) -> Any:
        self.members[folded] = nodes
        positions: Iterable[Any] = range(len(nodes))
        if (lengths := _own_lengths(nodes)) is not None:
            positions = (slice(end - length, end) for end, length in zip(accumulate(lengths), lengths))
        self._homes |= dict.fromkeys(nodes, folded)
        self._positions.update(zip(nodes, positions))
        return folded

    def _fold_variables(self, variables: list[Variable]) -> None:
        first, observed = variables[0], None
        if first.observed is not None:
            join: Any = np.array if _own_lengths(variables) is None else np.concatenate
            observed = join([variable.observed if variable.complete else variable.with_gaps for variable in variables])
        folded = Variable(self._name(variables), _family(first), self._plates_for(variables), observed)
        self.graph.put(self._register(folded, variables))

    def _fold_factors(self, nodes: list[FactorNode]) -> FactorNode:
        first, plates, plate = nodes[0], self._plates_for(nodes), self._plate(len(nodes))
        lengths, leaves = _own_lengths(nodes), dict[Expression, Expression]()
        owners = None if lengths is None else _Indices(plate.name, np.arange(len(nodes)).repeat(lengths), plates[:1])
        for position, leaf in enumerate(first.leaves):
            column: list[Any] = [node.leaves[position] for node in nodes]
            if owners is None:
                leaves[leaf] = self._fold_leaves(column, plate)
            elif leaf is first.out:
                leaves[leaf] = self.place(leaf).node
            elif leaf.plates[:1] == first.plates[:1]:
                parts = [data.values for data in column]
                stays_sparse = all(map(sparse.issparse, parts))
                values = sparse.vstack(parts) if stays_sparse else np.concatenate(list(map(as_array, parts)))
                leaves[leaf] = Data(plates[0].name, values, (plates[0], *leaf.plates[1:]))
            else:
                each = self._fold_leaves(column, plate)
                leaves[leaf] = Indexed((each, owners), (plate,)) if plate in each.plates else each
        factor = first.factor.rewritten(leaves.get)
        out = None if first.out is None else leaves[first.out]
        if out is not None and not (isinstance(out, Variable) and plates[0] in out.plates):
            factor, out = LookedUpDensity(factor, out), None
        return self._register(FactorNode(self._name(nodes), factor, plates, out, first.steps), nodes)

    def _fold_leaves(self, leaves: list[Any], plate: Plate) -> Expression:
        first = leaves[0]
        if isinstance(first, Variable):
            home = self.place(first).node
            if home is first or (home.plates[0] is plate and self.members[home] == leaves):
                return home
            positions = np.array([self._positions[leaf] for leaf in leaves])
            return Indexed((home, _Indices(home.name, positions, (plate,))), home.plates[:1])
        if all(leaf is first for leaf in leaves):
            return first
        values = np.array([x.numbers if sparse.issparse(x.values) else x.values for x in leaves])
        if isinstance(first, Constant) and (values == values[0]).all():
            return first
        return (_Indices if isinstance(first, Position) else Data)(plate.name, values, (plate, *first.plates))


def folded_name(nodes: Sequence[Any], *graphs: FactorGraph) -> str:
    """That of the node which some like nodes become, free in these graphs."""
    name = f"{nodes[0].name} ... {nodes[-1].name}"
    while any(name in graph for graph in graphs):
        name += "'"
    return name


def _kinds(factors: list[FactorNode], childless: set[Variable]) -> list[int]:
    """A number for each form and first plate. The plate is left out if it is an end's own."""
    uses, numbers = Counter(node.plates[0] for node in factors if node.plates), dict[Hashable, int]()

    def plate_of(node: FactorNode) -> Plate | None:
        plate = node.plates[0]
        alone = node.out in childless and not any(plate in parent.plates for parent in node.parents)
        return None if alone and uses[plate] < FEWEST and plate.counts is None else plate

    return [numbers.setdefault((node.form, node.plates and plate_of(node)), len(numbers)) for node in factors]


def _changes(variable: Variable) -> bool:
    return variable.changing is not None and not variable.plates and not variable.is_discrete


def _own_lengths(nodes: list[Any]) -> list[int] | None:
    """The sizes of like nodes' first plates, unless they share one."""
    first = nodes[0].plates
    return [node.plates[0].size for node in nodes] if first and any(node.plates != first for node in nodes) else None


def _leaves_no_trace(dropped: Any, graph: FactorGraph) -> bool:
    """A wholly missing end can be left out, unless it is what gives a parent's gaps their q."""
    parents = (parent for node in graph.densities(dropped) for parent in node.parents)
    return dropped.missing.all() and all(parent.missing is None for parent in parents)


def _family(variable: Any) -> Any:
    """Observed counts are alike whatever their numbers of trials."""
    varies = variable.complete and hasattr(variable.family, "trials")
    return replace(variable.family, trials=None) if varies else variable.family
