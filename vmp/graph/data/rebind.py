"""The same model on new data."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from ...errors import DataError, about
from ..design import Zero
from ..expressions import Expression, Indexed, PlateSum, Position, Previous, referent
from ..factor_graph import FactorGraph
from ..groups import CHAIN, Group, Groups
from ..nodes import Data, FactorNode, Variable
from ..plates import Plate
from ..validate import check_values
from .arrays import as_array, frozen, is_unloaded


def in_memory(graph: FactorGraph) -> FactorGraph:
    """A copy of the graph, with the arrays that it left in memory maps or Dask arrays read and checked."""
    data = {name: x for name, x in graph.nodes.items() if isinstance(x, Plate) and is_unloaded(x.counts)}
    renewed = bool(data)  # a new plate keeps only what is given
    for name, node in graph.nodes.items():
        if isinstance(node, Data | Variable) and (node.unloaded or renewed) and given_values(node) is not None:
            data[name] = given_values(node)
    return Rebound(graph, loaded(data), renew=False).graph if data else graph.copy()


def given_values(node: Data | Variable) -> Any:
    if isinstance(node, Data):
        return node.values
    return node.observed if node.missing is None else node.with_gaps


def loaded(data: Mapping[str, Any]) -> dict[str, Any]:
    """New data, with its memory maps and Dask arrays read."""
    counted = {name: x for name, x in data.items() if isinstance(x, Plate) and is_unloaded(x.counts)}
    arrays = {name: np.asarray(x) if is_unloaded(x) else x for name, x in data.items()}
    return arrays | {name: with_counts(plate, plate.counts) for name, plate in counted.items()}


def with_counts(plate: Plate, counts: Any) -> Plate:
    return plate.changed(counts=Plate(plate.size, np.asarray(counts)).counts)


class Rebound:
    """`graph` is `original` on `data`, which maps names to arrays, and a plate's name to a `Plate`.

    `new_plates` maps each replaced plate to its replacement. A plate is new if it is given. With `renew`, it is also
    new if an array has another size along it; and failing that, an array makes one of its plates new: `over`, or
    else its first. So more rows of a table keep the fitted columns.

    `rebound[old]` is the counterpart of a plate, node or expression: `old` itself, if the data does not touch it.
    A variable on a new plate is observed only if it is given. Nodes are made when first asked for, so a part of
    the model needs only its own data.
    """

    def __init__(
        self, original: FactorGraph, data: Mapping[str, Any], over: str | None = None, renew: bool = True
    ) -> None:
        if not hasattr(data, "keys"):
            raise DataError(
                f"new data maps names to arrays, such as {{'x': values}}, and is not a {type(data).__name__}."
            )
        self.original = original
        self.new_plates: dict[Plate, Plate] = {}
        self.given: dict[Data | Variable, Any] = {}
        self.zeroed: list[Data | Variable] = []
        for name in data.keys():  # noqa: SIM118 (a DataFrame will do)
            node = self._replaceable(name)
            if isinstance(node, Plate):
                self.new_plates[node] = _named(data[name], name)
            elif data[name] is Zero:
                self.zeroed.append(node)
            else:
                self.given[node] = data[name]
        if renew:
            self._renew_plates(over)
        self._made: dict[Any, Any] = dict(self.new_plates)
        self._made |= {x: Data(x.name, np.zeros(x.full_shape), x.plates) for x in self.zeroed}

    def _replaceable(self, name: Any) -> Plate | Data | Variable:
        node = self.original.nodes.get(name)
        if not isinstance(node, Plate | Data | Variable):
            names = [key for key, other in self.original.nodes.items() if not isinstance(other, FactorNode)]
            raise DataError(f"the new data has {name!r}, which is none of the model's {names[:30]}.")
        return node

    def _renew_plates(self, over: str | None) -> None:
        lengths = {node: _lengths(node, values) for node, values in self.given.items()}
        for own in lengths.values():
            for plate, size in own.items():
                if size != plate.size and plate not in self.new_plates:
                    self.new_plates[plate] = Plate(size, name=plate.name)
        for own in sorted(lengths.values(), key=len):
            if own and not any(plate in self.new_plates for plate in own):
                plate = next((plate for plate in own if plate.name == over), next(iter(own)))
                self.new_plates[plate] = Plate(plate.size, name=plate.name)

    def is_new(self, node: Any) -> bool:
        """Whether a node of the original graph lies on a new plate, or is given."""
        return node in self.given or any(plate in self.new_plates for plate in node.plates)

    def __getitem__(self, old: Any) -> Any:
        if old not in self._made:
            self._made[old] = self._make(old)
        return self._made[old]

    def _make(self, old: Any) -> Any:
        if isinstance(old, Data | Variable):
            return self._named_node(old) if self.is_new(old) else old
        if isinstance(old, FactorNode):
            return self._factor(old)
        return old if isinstance(old, Plate) else self._expression(old)

    def _read(self, old: Expression) -> Expression:
        """What a factor reads in place of an expression."""
        return self[old]

    def _plates(self, plates: tuple[Plate, ...]) -> tuple[Plate, ...]:
        return tuple(self.new_plates.get(plate, plate) for plate in plates)

    def _named_node(self, old: Data | Variable) -> Data | Variable:
        plates = self._plates(old.plates)
        with about(old.name):
            if isinstance(old, Variable):
                variable = Variable(old.name, old.family, plates, self.given.get(old))
                variable.categories, variable.columns, variable.dims = old.categories, old.columns, old.dims
                return variable
            if old not in self.given:
                new = next(plate.name for plate in old.plates if plate in self.new_plates)
                raise DataError(f"the plate {new!r} is new, so the new data needs values for {old.name!r} too.")
            node = Data(old.name, self.given[old], plates)
            if node.shape != old.shape:
                raise DataError(f"each element has shape {node.shape}, and the model was built for {old.shape}.")
            node.columns, node.dims, node.is_setting = old.columns, old.dims, old.is_setting
            return node

    def _expression(self, old: Expression) -> Expression:
        if isinstance(old, Previous):
            return Previous(self[old.along]) if old.along in self.new_plates else old
        children = tuple(map(self._read, old.children))
        if all(new is child for new, child in zip(children, old.children)):
            return old
        if isinstance(old, Indexed):
            indices = (self._index(index, plate) for index, plate in zip(old.children[1:], old.used))
            return Indexed((children[0], *indices), self._plates(old.used))
        if isinstance(old, PlateSum):
            return PlateSum(children, self[old.over])
        return old.with_children(*children)

    def _index(self, index: Expression, plate: Plate) -> Expression:
        if plate in self.new_plates:
            if isinstance(index, Position):
                return Position(frozen(self[plate].locate(plate.index[index.values])))
            if isinstance(source := referent(index), Data) and not self.is_new(source):
                raise DataError(f"the plate {plate.name!r} is new, so the new data needs its look-up {source.name!r}.")
        return self._read(index)

    def _factor(self, old: FactorNode) -> FactorNode:
        if old.factor.ties_elements and old.plates[-1] in self.new_plates:
            raise DataError(
                f"{old.name!r} ties together the elements of {old.plates[-1].name!r}, which therefore cannot be split "
                "or take new ones. Fit with all of them on that plate, even those that have no data."
            )
        out = None if old.out is None else self[old.out]
        idle = old.factor.records if out is not None and out is not old.out and out.observed is None else ()
        arguments = {port: self._read(x) for port, x in old.factor.arguments.items() if port not in idle}
        same = all(arguments.get(port) is argument for port, argument in old.factor.arguments.items())
        if same and out is old.out and not self.is_new(old):
            return old
        return FactorNode(old.name, old.factor.with_arguments(arguments), self._plates(old.plates), out, old.steps)

    @cached_property
    def graph(self) -> FactorGraph:
        """The whole model, with its new values checked."""
        graph = FactorGraph()
        for old in self.original.nodes.values():
            node = graph.put(self[old])
            if isinstance(node, FactorNode) and node is not old and not node.unloaded:
                with about(node.name):
                    check_values(node)
        self.copy_groups(graph)
        return graph

    def copy_groups(self, graph: FactorGraph) -> None:
        """Gives `graph` the original's groups, for those counterparts that it holds and does not observe."""

        def counterpart(old: Any) -> Any:
            new = self[old] if old.name in graph else None
            return new if graph.nodes.get(old.name) is new else None

        def latent(old: Any) -> Any:
            return new if getattr(new := counterpart(old), "observed", None) is None else None

        # A chain that was wholly observed made no choice, and takes the default.
        original = self.original
        seen = [node.out for node in original.factors if node.steps == "later" and node.variables[0].complete]
        chains = (new for new in map(counterpart, [*original.groups.chains, *seen]) if new is not None)
        others = (group for group in original.groups.mapped(latent) if group.kind != CHAIN)
        graph.groups = Groups([*(Group(CHAIN, (chain,)) for chain in chains if not chain.complete), *others])
        graph.q, graph.conditions = original.q, dict(original.conditions)
        graph.definitions, graph.design, graph.scaled = dict(original.definitions), original.design, original.scaled


def _named(given: Any, name: str) -> Plate:
    """The caller's plate is not changed, and may serve again."""
    if not isinstance(given, Plate):
        raise DataError(f"{name!r} is a plate. Give its new elements as vmp.Plate(size_or_labels).")
    return given.changed(name=name)


def _lengths(node: Data | Variable, values: Any) -> dict[Plate, int]:
    with about(node.name):
        shape = values.shape if sparse.issparse(values) or isinstance(values, np.ndarray) else as_array(values).shape
        if len(shape) != len(node.plates) + len(node.shape):
            raise DataError(
                f"the new values have shape {shape}, and need one axis for each of the plates "
                f"{[plate.name for plate in node.plates]}, then the value's shape {node.shape}."
            )
    return dict(zip(node.plates, shape))


def graph_of(nodes: list[FactorNode]) -> FactorGraph:
    """Some factors with all that they read, and no groups."""
    graph = FactorGraph()
    named: Any = dict.fromkeys(x for node in nodes for x in (*node.inputs, *node.variables))
    for node in (*dict.fromkeys(plate for x in (*named, *nodes) for plate in x.plates), *named, *nodes):
        if (other := graph.nodes.get(node.name)) is not None:  # a fitted node and its new counterpart share a name
            graph.nodes[alias := f"{node.name} {len(graph.nodes)}"] = other
            if isinstance(other, Variable):
                graph._variables[alias] = graph._variables.pop(node.name)
        graph.put(node)
    return graph
