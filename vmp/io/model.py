"""A graph as a list of nodes, each in the words that built it."""

import inspect
from collections.abc import Collection, Hashable, Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from .. import factors, families
from ..engine.qfactors.base import QFactor
from ..errors import ModelError, about
from ..factors.totals import Totals
from ..graph.data.absent import AbsentData, AbsentVariable, is_absent
from ..graph.data.arrays import frozen
from ..graph.data.labels import Labels
from ..graph.data.timeline import onward
from ..graph.definitions import Definition
from ..graph.design import Design
from ..graph.expansion.totals import Summed
from ..graph.expressions import (
    Add,
    Apply,
    Constant,
    Expression,
    Indexed,
    Pick,
    PlateSum,
    Position,
    Previous,
    Product,
    Row,
)
from ..graph.factor import Factor
from ..graph.factor_graph import FactorGraph
from ..graph.groups import CHAIN, Group
from ..graph.named_functions import function_named
from ..graph.nodes import Data, FactorNode, Named, Variable
from ..graph.plates import Plate
from ..graph.validate import check_structure, check_values
from .values import Reader, Writer

_NAMINGS = "columns", "dims"
_ARGUMENT_OF = {"function": "log_density"}  # the attributes of built-in factors that are not named as their arguments


@cache
def _public(module: ModuleType) -> dict[str, Any]:
    """The classes that a file may name. Only a stream makes `Totals`."""
    return {name: getattr(module, name) for name in module.__all__} | ({"Totals": Totals} if module is factors else {})


@cache
def _parameters(kind: type) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(kind).parameters


def _names(nodes: Any) -> list[str]:
    return [node.name for node in nodes]


class ModelWriter:
    """`left_out` are the nodes whose values, labels or counts stay out of the file."""

    def __init__(self, values: Writer, left_out: Collection[Any]) -> None:
        self.values, self.left_out, self._written = values, left_out, set[Plate]()

    def graph(self, graph: FactorGraph) -> dict[str, Any]:
        return {
            "nodes": [self._node(node) for node in graph.nodes.values()],
            "q": graph.q,
            "conditions": graph.conditions,
            "definitions": [self._definition(graph[name]) for name in graph.definitions],
            "rules": {"asked": graph.rule, "chosen": graph.rules},
            "groups": [self._group(x) for x in graph.groups if self._is_needed(x, graph)],
        } | ({} if graph.design is None else {"design": self._design(graph.design, graph)})

    def _design(self, design: Design, graph: FactorGraph) -> dict[str, Any]:
        self.values.context = design.formula
        entry = self.values.each({name: x for name, x in vars(design).items() if name not in ("quantities", "source")})
        whole = (
            x
            for x in design.quantities.values()
            if all(y.name in graph.nodes for y in x.walk() if isinstance(y, Named))
        )
        return entry | {"quantities": [self._definition(x.within(graph)) for x in whole]}

    def _definition(self, defined: Definition) -> dict[str, Any]:
        self.values.context = defined.name
        entry = {"name": defined.name, "expression": self._expression(defined.children[0]), "summary": defined.summary}
        return entry | self.values.each({"columns": list(defined.columns)})

    def _is_needed(self, group: Group, graph: FactorGraph) -> bool:
        """A chain that is left out has no belief, unless it is part of a joint's."""
        first = group.variables[0]
        return group.kind != CHAIN or first not in self.left_out or graph.groups.of(first) is not group

    def _group(self, group: Group) -> dict[str, Any]:
        kind: dict[str, Any] = (
            {"kind": group.kind} if isinstance(group.kind, str) else {"custom": self.values.name(group.kind)}
        )
        kind |= {"folds": [_names(run) for run in group.folds]} if group.folds else {}
        return kind | {"variables": list(group.names), "across": _names(group.across), "reason": group.reason}

    def _node(self, node: Any) -> dict[str, Any]:
        self.values.context, absent = node.name, node in self.left_out
        if isinstance(node, Plate):
            self._written.add(node)
            given = {"lengths": node.lengths} | ({} if absent else {"labels": node.labels, "counts": node.counts})
            arrays = self.values.each({key: np.asarray(value) for key, value in given.items() if value is not None})
            return {"plate": node.name, "size": node.size} | arrays | self._table_index(node, absent)
        plates = {"plates": _names(node.plates)} | ({} if node.owner is None else {"owner": node.owner})
        if not (absent and not node.plates and len(node.shape) == 1):  # a lone series' names may be its rows'
            plates |= self.values.each({key: list(getattr(node, key)) for key in _NAMINGS if getattr(node, key, ())})
        if (categories := getattr(node, "categories", None)) is not None:
            plates["categories"] = categories.name
            plates |= {} if categories in self._written else self.values.each({"states": categories.labels})
        if isinstance(node, Data):
            values: Any = {"shape": list(node.shape)} if absent else {"values": node.values}
            values = {"values": np.asarray(node.values)} if node.unloaded and not absent else values
            setting = {"setting": True} if node.is_setting else {}
            return {"data": node.name} | plates | self.values.each(values) | setting
        if isinstance(node, Variable):
            entry = {"variable": node.name} | plates | self._family(node.family)
            if absent:
                return entry | {"observed": "left out"}
            as_held = node.missing is None and not node.unloaded
            return entry | {"observed": self.values.encode(node.observed if as_held else np.asarray(node.with_gaps))}
        entry = {"factor": node.name} | plates | self.factor(node.factor)
        rule = {} if node.factor.message_rule is None else {"rule": node.factor.message_rule}
        return entry | rule | {"out": getattr(node.out, "name", None), "steps": node.steps}

    def _table_index(self, plate: Plate, absent: bool) -> dict[str, Any]:
        ahead = plate.onward or (onward(plate.naming, plate.starts) if absent and plate.is_time else None)
        entry = {} if ahead is None else {"onward": [ahead.values, ahead.names, ahead.freq]}
        # Beside other labels, a table's index only says which rows they were taken from.
        absent |= bool(self.left_out) and plate.naming is not plate.table_index
        if (index := plate.table_index) is not None and not absent:
            values = "labels" if index.values is plate.labels else "default" if index.are_default else index.values
            entry["index"] = [values, index.names, index.freq]
        return self.values.each(entry)

    def _class(self, kind: type, module: ModuleType) -> dict[str, Any]:
        public = _public(module).get(kind.__name__) is kind
        return {"class": kind.__name__} if public else {"custom": self.values.name(kind)}

    def _family(self, family: families.Family) -> dict[str, Any]:
        options = {x.name: getattr(family, x.name) for x in fields(family)} if is_dataclass(family) else None
        options = family.__getstate__() if options is None else options
        return self._class(type(family), families) | {"options": self.values.each(options)}

    def factor(self, factor: Factor) -> dict[str, Any]:
        entry = self._class(type(factor), factors)
        options = {name: value for name, value in vars(factor).items() if name != "arguments"}
        if "class" in entry:  # only what its signature has, which later releases keep
            parameters = _parameters(type(factor))
            named = {_ARGUMENT_OF.get(name, name): value for name, value in options.items()}
            options = {name: value for name, value in named.items() if name in parameters}
        inner = getattr(factor, "distribution", None) if "class" in entry else None  # one that it wraps
        entry |= {} if inner is None else {"distribution": self.factor(inner)}
        own = (port for port in factor.arguments if port in getattr(factor, "own_ports", factor.arguments))
        arguments = {port: self._expression(factor.arguments[port]) for port in own}
        return entry | {"arguments": arguments, "options": self.values.each(options)}

    def _expression(self, expression: Expression) -> Any:
        """A node's name, a number, or [operation, its settings, *its operands]."""
        operands = [self._expression(child) for child in expression.children]
        match expression:
            case Named():
                return expression.name
            case Position():
                return ["position", int(expression.values)]
            case Constant():
                plain = not expression.shape and np.isfinite(expression.values)
                return float(expression.values) if plain else ["constant", self.values.encode(expression.values)]
            case Previous():
                return ["previous", expression.along.name]
            case Add():
                return ["add", None, *operands]
            case Product():
                return ["einsum", [*map(list, expression.subscripts), list(expression.out)], *operands]
            case Indexed():
                return ["index", _names(expression.used), *operands]
            case Pick():
                return ["pick", None, *operands]
            case Row():
                return ["row", None, *operands]
            case PlateSum():
                return ["sum", expression.over.name, *operands]
            case Summed():
                return ["totals", self.values.encode([expression.terms, expression.origins]), *operands]
            case Apply() if function_named(expression.name) is expression.function:
                return [expression.name, None, *operands]
            case Apply() if type(expression) is Apply:
                settings = [expression.name, expression.function, expression.core, expression.kept]
                return ["apply", self.values.encode(settings), *operands]
        raise ModelError(f"{self.values.context!r}: the expression {expression} cannot be saved.")


class ModelReader:
    def __init__(self, values: Reader) -> None:
        self.values, self._graph, self._forms = values, FactorGraph(), set[Hashable]()

    def graph(self, entry: dict[str, Any]) -> FactorGraph:
        graph = self._graph
        for node in entry["nodes"]:
            self._node(node)
        graph.q = entry["q"]
        for name, condition in entry.get("conditions", {}).items():
            graph.conditions[graph[name].name] = tuple((graph[gate].name, int(state)) for gate, state in condition)
        graph.definitions = self._definitions(entry.get("definitions", ()))
        if design := entry.get("design"):
            parts = self.values.each({name: x for name, x in design.items() if name != "quantities"})
            graph.design = Design.stated(parts, self._definitions(design["quantities"]))
        if rules := entry.get("rules"):
            graph.rule, graph.rules = rules["asked"], {name: (x, why) for name, (x, why) in rules["chosen"].items()}
        for group in entry["groups"]:
            kind = group.get("kind") or self.values.subclass(group["custom"], QFactor)
            variables, across, *folds = map(self._nodes, [group["variables"], group["across"], *group.get("folds", ())])
            graph.groups.add(Group(kind, variables, across, group["reason"], tuple(folds)))
        return graph

    def _definitions(self, entries: Any) -> dict[str, Definition]:
        found = {}
        for x in entries:
            expression, columns = self._expression(x["expression"]), self.values.decode(x["columns"])
            found[x["name"]] = Definition((expression,), x["name"], tuple(columns), bool(x["summary"]))
        return found

    def _nodes(self, names: list[str]) -> tuple[Any, ...]:
        return tuple(self._graph[name] for name in names)

    def _node(self, entry: dict[str, Any]) -> None:
        graph, decode = self._graph, self.values.decode
        match entry:
            case {"plate": str(name), "size": int(size)}:
                given = map(decode, (entry.get("labels", size), entry.get("counts"), entry.get("lengths")))
                graph.put(self._indexed(Plate(*given, name=name), entry))
            case {"data": str(name), "plates": plates, "shape": shape}:
                graph.put(AbsentData(name, tuple(shape), self._nodes(plates)))
            case {"data": str(name), "plates": plates, "values": values}:
                graph.data(name, decode(values), plates, setting="setting" in entry)
            case {"variable": str(name), "plates": plates, "observed": "left out"}:
                graph.put(AbsentVariable(name, self._family(entry), self._nodes(plates)))
            case {"variable": str(name), "plates": plates, "observed": observed}:
                graph.variable(name, self._family(entry), plates, decode(observed))
            case {"factor": str(name), "plates": plates, "out": out, "steps": None | "first" | "later" as steps}:
                out = None if out is None else graph[out]
                factor = self.factor(entry).with_rule(entry.get("rule"))
                self._attach(FactorNode(name, factor, self._nodes(plates), out, steps))
            case _:
                raise ValueError("a node is of no known kind")
        if "owner" in entry:
            vars(graph[name])["owner"] = str(entry["owner"])
        if "categories" in entry:
            own = Plate(decode(entry["states"]), name=entry["categories"]) if "states" in entry else None
            graph[entry["variable"]].categories = own or graph[entry["categories"]]
        for key in (key for key in _NAMINGS if key in entry):
            setattr(graph[entry.get("data") or entry["variable"]], key, tuple(decode(entry[key])))

    def _indexed(self, plate: Plate, entry: dict[str, Any]) -> Plate:
        if "onward" in entry:
            plate = plate.changed(onward=Labels(*self.values.decode(entry["onward"])))
        if "index" not in entry:
            return plate
        values, *rest = self.values.decode(entry["index"])
        if isinstance(values, str):
            values = plate.labels if values == "labels" else np.arange(plate.size)
        if len(values) != plate.size:
            raise ValueError("a plate's index has another size than the plate")
        return plate.changed(table_index=Labels(values, *rest))

    def _attach(self, node: FactorNode) -> None:
        with about(node.name):
            if node.form not in self._forms:
                self._forms.add(node.form)
                check_structure(node)
            if not any(map(is_absent, (node.out, *node.inputs))):
                check_values(node)
        self._graph.put(node)

    def _custom(self, entry: dict[str, Any], base: type) -> Any:
        """An instance of the user's class, whose constructor may take anything, and so is not called."""
        kind = self.values.subclass(entry["custom"], base)
        instance = kind.__new__(kind)
        vars(instance).update(self.values.each(entry["options"]))
        return instance

    def _family(self, entry: dict[str, Any]) -> families.Family:
        if "custom" in entry:
            return self._custom(entry, families.Family)
        return _public(families)[entry["class"]](**self.values.each(entry["options"]))

    def factor(self, entry: dict[str, Any]) -> Factor:
        arguments = {port: self._expression(argument) for port, argument in entry["arguments"].items()}
        if "custom" in entry:
            return self._custom(entry, Factor).with_arguments(arguments)
        kind = _public(factors)[entry["class"]]
        parameters, given = _parameters(kind), arguments | self.values.each(entry["options"])
        if "distribution" in entry:
            given["distribution"] = self.factor(entry["distribution"])
        if not any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters.values()):
            return kind(**given)
        leading = [given.pop(name) for name, x in parameters.items() if x.kind is x.POSITIONAL_OR_KEYWORD]
        rest = [given.pop(name) for name in arguments if name not in parameters]
        return kind(*leading, *rest, **given)

    def _expression(self, entry: Any) -> Expression:
        if isinstance(entry, str):
            return self._graph[entry]
        if not isinstance(entry, list):
            return Constant(frozen(np.array(float(entry))))
        operands = tuple(map(self._expression, entry[2:]))
        match entry[0], self.values.decode(entry[1]):
            case "position", int(position):
                return Position(frozen(np.array(position)))
            case "constant", values:
                return Constant(frozen(values))
            case "previous", plate:
                return Previous(self._graph[plate])
            case "add", None:
                return Add(operands)
            case "einsum", [*subscripts, out]:
                return Product(operands, tuple(map(tuple, subscripts)), tuple(out))
            case "index", plates:
                return Indexed(operands, self._nodes(plates))
            case "pick", None:
                return Pick(operands)
            case "row", None:
                return Row(operands)
            case "sum", plate:
                return PlateSum(operands, self._graph[plate])
            case "totals", settings:
                return Summed(operands, *settings)
            case "apply", settings:
                return Apply(operands, *settings)
        if (function := function_named(entry[0])) is None:
            raise ValueError("an operation is of no known kind")
        return Apply(operands, entry[0], function, *(2, 2) * (entry[0] == "inv"))
