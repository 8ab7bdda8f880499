"""The left side of a formula, and the options that say how each response was seen."""

import ast
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from ...errors import DataError, ModelError
from ...graph.data.labels import Labels, listed
from ...graph.design import ROWS, Design
from ...graph.design.columns import Coded
from ...graph.design.transforms import Recipe, columns_in
from ...graph.factor_graph import FactorGraph
from ...graph.plates import Plate
from .factors import Categorical, Factors, apply
from .syntax import Syntax, function_of

Options = dict[str, Any]  # a syntax tree for each, or a pair of them
_PAIRS = "censored", "truncated"
_SINGLE = {"weights": "weights", "trials": "trials", "se": "se", "rate": "exposure", "event": "event"}
_LIST_THEM = " If other rows have other levels, list them all: C(name, levels=[...])."
_CENSORING = {"none": (0, "none"), "right": (1, "right"), "left": (-1, "left"), "interval": (2, "interval")}


def options_of(syntax: Syntax, response: ast.expr, calls: list[Any], given: Mapping[str, Any]) -> tuple[Any, Options]:
    """The response, and what its own calls and the caller's keywords say about it."""
    found = [(name, _argument(syntax, name, x)) for name, x in given.items() if x is not None]
    parts: Any = getattr(response, "args", ())
    if function_of(response) == "cbind" and len(parts) == 2:
        response, found = parts[0], [*found, ("trials", ast.BinOp(parts[0], ast.Add(), parts[1]))]
    elif function_of(response) == "Surv" and len(parts) in (2, 3):
        response, found = parts[-2], [*found, ("event", parts[-1]), *[("truncated", (parts[0], None))] * len(parts[2:])]
    for call in calls:
        name, named = function_of(call), {x.arg: x.value for x in getattr(call, "keywords", ())}
        if name in _SINGLE and len(call.args) == 1 and not named:
            found.append((_SINGLE[name], call.args[0]))
        elif name == "cens" and len(call.args) in (1, 2) and not named:
            found += zip(("cens", "until"), call.args)
        elif name == "trunc" and len(call.args) <= 2 and set(named) <= set(("lb", "ub")[len(call.args) :]):
            bounds = dict(zip(("lb", "ub"), call.args)) | named
            found.append(("truncated", (bounds.get("lb"), bounds.get("ub"))))
        else:
            raise ModelError(
                f"{syntax.label(call)} cannot follow the response. These can: weights(w), trials(n), rate(exposure), "
                "se(sd), event(seen), cens(kind), cens(kind, end) and trunc(lb=, ub=)."
            )
    names = ["event" if name == "cens" else name for name, _ in found]
    for name in (name for name in names if names.count(name) > 1):
        raise ModelError(f"{name} is given twice. Give it in the formula or as a keyword, once.")
    return response, dict(found)


def _argument(syntax: Syntax, name: str, value: Any, is_bound: bool = False) -> Any:
    """A keyword's value: a column's name, an expression's text, a number, or values that join the table as a column."""
    if name in _PAIRS and not is_bound:
        if not isinstance(value, tuple | list) or len(value) != 2 or all(x is None for x in value):
            raise ModelError(f"{name} is a pair, (lower, upper), with None for a side that has no limit.")
        sides = zip(("lower", "upper"), value)
        return tuple(None if x is None else _argument(syntax, f"{name}_{side}", x, True) for side, x in sides)
    if isinstance(value, Real):
        return ast.Constant(float(value))
    if not isinstance(value, str):
        if not hasattr(value, "__len__"):
            raise ModelError(f"{name} is a column's name, a number, or a value for each row, and {value!r} is not.")
        name = str(value.name) if _is_column(value, syntax.columns.given) else name  # type: ignore[attr-defined]
        while name in syntax.columns and not np.array_equal(syntax.columns.given[name], value):
            name += "_"
        syntax.columns.given[name], value = value, name
    return syntax.tree(syntax.mark("column", value) if value in syntax.columns else syntax.marked(value))


def _is_column(values: Any, table: Mapping[str, Any]) -> bool:
    return (name := str(getattr(values, "name", None))) in table and np.array_equal(table[name], values)


class Outcome:
    """A response as `values`, with NaN where missing. They are positions if it has `levels`."""

    def __init__(self, factors: Factors, design: Design, node: ast.expr, options: Options, kind: str | None) -> None:
        """`kind` is "binary", "ordinal", or None for numbers."""
        self._factors, self._design, self.options = factors, design, options
        found = factors.of(node, may_lack=True)
        self.name, self.recipe = found.label, found.recipe
        self.levels: Any = None
        if kind == "ordinal":
            found = self._ordered(found, node)
        elif kind == "binary" and isinstance(found, Categorical) and len(found.levels) == 1:
            found = factors.categorical(labels := found.recipe[1], self.name, factors.run(labels).levels)  # declared
        if not isinstance(found, Categorical):
            self.values = factors.run(self.recipe)
            if self.values.ndim > 1:
                raise ModelError(f"the response {self.name} has several columns. Fit one at a time.")
            if kind == "binary":
                self._require_binary(node)
        elif kind is None or (kind == "binary" and len(found.levels) != 2):
            raise DataError(
                f"the response {self.name!r} holds the labels {listed(found.levels)}. Two labels suit the family "
                '"logistic", ordered ones "ordinal", and others vmp.models.softmax_regression. Cast numbers to float.'
                + _LIST_THEM
                * (len(found.levels) < 2)
            )
        else:
            codes = factors.run(found.recipe).codes
            self.levels, self.recipe = Plate(found.levels, name="classes"), ["states", found.recipe]
            self.values = np.where(codes < 0, np.nan, codes)

    def _require_binary(self, node: ast.expr) -> None:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):  # a sum in R, and a pair in statsmodels
            pair = ", ".join(map(self._factors.syntax.label, (node.left, node.right)))
            raise ModelError(
                f"the response {self.name} has two meanings. Write cbind({pair}) for successes and failures under "
                f'the family "logistic", or I({self.name}) for their sum.'
            )
        if (other := (self.values != 0) & (self.values != 1) & ~np.isnan(self.values)).any():
            raise DataError(
                f"the response {self.name!r} is neither 0 nor 1 in {self._factors.run.columns.where(other)}. If it "
                f"holds two labels, write C({self.name}), and the greater counts as 1. If it counts successes, give "
                'the family "logistic" their trials=. For proportions, use the family "beta".'
            )

    def _ordered(self, found: Any, node: ast.expr) -> Categorical:
        if not isinstance(found, Categorical):
            found = self._factors.categorical(found.recipe, self.name)
            if len(found.levels) > 100:
                raise DataError(f'{self.name!r} has {len(found.levels):,} distinct values: too many for "ordinal".')
        elif not any(x.arg == "levels" for x in getattr(node, "keywords", ())):
            column: Coded = self._factors.run(labels := found.recipe[1])
            if column.ordered:
                found = self._factors.categorical(labels, self.name, column.levels)
            elif not all(isinstance(x, Real) for x in found.levels.tolist()):
                raise DataError(
                    f"the labels of {self.name!r} have no order. Make it an ordered categorical, or list them from "
                    f"least to most, as in C({self.name}, levels={listed(found.levels, 12)})."
                )
            elif (np.diff(found.levels) < 0).any():
                found = self._factors.categorical(labels, self.name, np.sort(found.levels))
        if len(found.levels) < 2:
            raise DataError(
                f'{self.name!r} has {len(found.levels)} levels, and "ordinal" needs two or more.{_LIST_THEM}'
            )
        return found

    def numbers(self, option: str) -> np.ndarray | None:
        return self._factors.numbers(self.options[option])[1] if option in self.options else None

    def weights(self) -> np.ndarray | None:
        if (values := self.numbers("weights")) is not None:
            if (values < 0).any():
                rows = self._factors.run.columns.where(values < 0)
                raise DataError(f"the weights are negative in {rows}. A weight is how many rows a row stands for.")
            self._design.counts = self._factors.numbers(self.options["weights"])[0]
        return values

    def data(self, g: FactorGraph, name: str, node: Any, finite: bool = True) -> Any:
        """A known value: a number, or the data `name`, which new tables give too."""
        if node is None:
            return None
        recipe = self._factors.numbers(node)[0] if finite else apply("positive", self._factors.recipe(node))
        if not any(columns_in(recipe)):
            return float(self._factors.constant(node))
        if name == "trials" and set(columns_in(self.recipe)) <= set(columns_in(recipe)):
            self._design.stand_ins[name] = 1.0  # with no successes and failures to count, predict one trial
        self._design.inputs[name] = recipe
        return g.data(name, self._factors.run(recipe), ROWS)

    def bounds(self, g: FactorGraph, option: str) -> dict[str, Any]:
        sides = zip(("lower", "upper"), self.options.get(option, (None, None)))
        return {side: self.data(g, f"{option}_{side}", x, finite=False) for side, x in sides if x is not None}

    def censoring(self, g: FactorGraph) -> dict[str, Any]:
        """The arguments of `Censored`."""
        factors, recipes = self._factors, dict[str, Recipe]()
        ends = apply("positive", factors.recipe(self.options["until"])) if "until" in self.options else None
        if "event" in self.options:
            recipes["event"] = self._among("event", {"censored": (0,), "seen": (1,)})["seen"]
        if "cens" in self.options:
            kinds = self._among("cens", _CENSORING)
            if factors.run(kinds["left"]).any():
                if "censored" in self.options:
                    raise ModelError("cens() marks rows as censored on the left, so censored= cannot give limits too.")
                is_left = apply("and", kinds["left"], apply("isfinite", self.recipe))
                recipes["lower"] = ["where", is_left, self.recipe, ["value", -np.inf]]
            recipes["event"] = apply("subtract", 1, kinds["right"])
            if ends is not None:
                ends = ["where", kinds["interval"], ends, self.recipe]
            elif factors.run(kinds["interval"]).any():
                raise ModelError("cens() marks some rows as intervals. Name the column of their ends: cens(kind, end).")
        if ends is not None:
            recipes["until"] = ["where", apply("isnan", self.recipe), ["value", -np.inf], ends]
            recipes["event"] = apply("and", recipes.get("event", 1), apply("not_equal", ends, np.inf))
        found = self.bounds(g, "censored")
        for port, recipe in recipes.items():
            name = f"censored_{port}"
            self._design.outcomes[name] = recipe
            self._design.stand_ins[name] = 1.0 if port == "event" else -np.inf
            found[port] = g.data(name, factors.run(recipe), ROWS)
        return found

    def _among(self, option: str, kinds: Mapping[str, tuple[Any, ...]]) -> dict[str, Recipe]:
        """For each kind, whether a row is of it. A row of no kind is refused, also in a new table."""
        levels = Labels.of(x for own in kinds.values() for x in own).values
        found = self._factors.run(labels := ["labels", self._factors.recipe(node := self.options[option])]).used()
        label = self._factors.syntax.label(node)
        if (strange := Labels(levels).find(Labels(found.levels)) < 0).any():
            raise DataError(
                f"{label!r} holds {listed(found.levels[strange])}, and {option} takes {dict(kinds)}. "
                f"Recode it, or give a condition, such as {label} == {found.levels[-1:].tolist()[0]!r}."
            )
        known = ["factor", labels, levels, label]
        return {kind: ["is in", known, own] for kind, own in kinds.items()}
