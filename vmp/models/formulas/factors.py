"""What each factor of a term computes: from its syntax tree, and the table that is fitted, to a recipe."""

import ast
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from ...errors import DataError, ModelError, about
from ...graph.data.labels import Labels, listed
from ...graph.design.columns import Coded
from ...graph.design.transforms import Evaluator, Recipe
from ...graph.named_functions import function_named
from . import splines
from .syntax import Syntax, function_of

_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.Pow: "power",
    ast.USub: "negative",
    ast.UAdd: "positive",
    ast.Not: "not",
    ast.And: "and",
    ast.Or: "or",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
}
_CONSTANTS = {"pi": np.pi, "inf": np.inf}
_STATISTICS: dict[str, Any] = {
    "mean": np.nanmean,
    "median": np.nanmedian,
    "min": np.nanmin,
    "max": np.nanmax,
    "std": np.nanstd,
    "sd": partial(np.nanstd, ddof=1),
}
_CONTRASTS = "treatment", "sum", "helmert", "poly", "diff"


@dataclass(eq=False)
class Numeric:
    """A factor of one number for each row, or of several whose names end in `suffixes`."""

    label: str
    recipe: Recipe
    suffixes: tuple[str, ...] = ("",)


@dataclass(eq=False)
class Categorical:
    """A factor of labels. `contrasts` is one of formulaic's, or None for treatment contrasts with the first level."""

    label: str
    recipe: Recipe
    levels: np.ndarray
    contrasts: Any = None

    def _is_indicators(self, full: bool) -> bool:
        return full or self.contrasts is None or len(self.levels) < 2

    def endings(self, full: bool) -> list[str]:
        """Of its columns' names."""
        names = [str(x) for x in self.levels]
        if self._is_indicators(full):
            return [f"[{x}]" for x in names] if full else [f"[T.{x}]" for x in names[1:]]
        form = self.contrasts.get_factor_format(names)
        return [form.format(name="", field=x) for x in self.contrasts.get_coding_column_names(names)]

    def coding(self, full: bool, dense: bool) -> Any:
        """(levels, columns)."""
        if self._is_indicators(full):
            shape, shift = (len(self.levels), len(self.levels) - (not full)), 0 if full else -1
            return np.eye(*shape, shift) if dense else sparse.eye_array(*shape, k=shift, format="csr")
        table = sparse.csr_array(self.contrasts.get_coding_matrix([str(x) for x in self.levels], sparse=True))
        return table.toarray() if dense else table


def apply(name: str, *operands: Any) -> Recipe:
    return ["apply", name, *(x if isinstance(x, list) else ["value", x] for x in operands)]


class Factors:
    """Each method whose name begins `_call_` is a function of the formula language, and takes syntax trees."""

    def __init__(self, syntax: Syntax, run: Evaluator) -> None:
        self.syntax, self.run, self._made = syntax, run, dict[str, Numeric | Categorical]()
        self.measured, self.labelled = list[Recipe](), list[Recipe]()  # as in `Source`

    def __getitem__(self, code: str) -> Numeric | Categorical:
        if code not in self._made:
            self._made[code] = self.of(self.syntax.tree(code))
        return self._made[code]

    def lone(self) -> list[Categorical]:
        """The terms' factors that have one level, and so no column."""
        return [x for x in self._made.values() if isinstance(x, Categorical) and len(x.levels) < 2]

    def of(self, node: ast.expr, may_lack: bool = False) -> Numeric | Categorical:
        label = self.syntax.label(node)
        if isinstance(node, ast.Constant):
            raise ModelError(f"the number {label} is not a term. Write a product as I({label} * x).")
        if isinstance(found := self._read(node), Categorical):
            return Categorical(label, found.recipe, found.levels, found.contrasts)
        recipe, suffixes = (found.recipe, found.suffixes) if isinstance(found, Numeric) else (found, ("",))
        if isinstance(values := self.run(recipe), Coded):
            _require_labels(values, label)
            return self.categorical(recipe, label)
        self.run(recipe := ["finite", recipe, label, may_lack])
        return Numeric(label, recipe, suffixes)

    def categorical(self, recipe: Recipe, label: str, levels: Any = None) -> Categorical:
        labels = ["labels", recipe]
        self.labelled += [labels] * (levels is None)
        levels = self.run(labels).used().levels if levels is None else Labels.of(levels).values
        return Categorical(label, ["factor", labels, levels, label], levels)

    def recipe(self, node: ast.expr) -> Recipe:
        """Of one number or label for each row."""
        if isinstance(found := self._read(node), Numeric) and len(found.suffixes) > 1:
            raise ModelError(f"{self.syntax.label(node)} has several columns, so it stands only as a term's factor.")
        return ["only", found.recipe] if isinstance(found, Numeric) else getattr(found, "recipe", found)

    def numbers(self, node: ast.expr) -> tuple[Recipe, np.ndarray]:
        return (recipe := ["finite", self.recipe(node), self.syntax.label(node)]), self.run(recipe)

    def measure(self, recipe: Recipe) -> np.ndarray:
        """Numbers from which a constant of the design is about to be taken."""
        self.measured.append(recipe)
        return self.run.numbers(recipe)

    def _statistic(self, name: str, recipe: Recipe) -> float:
        """Of all the rows, even if the terms are made from a sample: what a coefficient means depends on it."""
        values, all_rows = self.measure(recipe), self.run.columns.all_rows
        return float(_STATISTICS[name](all_rows(recipe) if all_rows else values, axis=0))

    def standardised(self, recipe: Recipe) -> Recipe:
        centre, scale = (self._statistic(name, recipe) for name in ("mean", "sd"))
        return apply("divide", apply("subtract", recipe, centre), scale or 1.0)

    def constant(self, node: Any) -> Any:
        """A number, a string or a list of them. An argument's default is one already."""
        if not isinstance(node, ast.AST):
            return node
        if isinstance(node, ast.List | ast.Tuple) or function_of(node) == "c":
            return [self.constant(x) for x in getattr(node, "elts", getattr(node, "args", ()))]
        if (recipe := self.recipe(node))[0] != "value":  # type: ignore[arg-type]
            raise ModelError(f"{self.syntax.label(node)} must be a constant here. Put a label in quotes.")
        return recipe[1]

    def call(self, function: Callable[..., Any], node: Any) -> Any:
        """A function of the syntax trees of a call's arguments."""
        signature = inspect.signature(function)
        try:
            bound = signature.bind(*node.args, **{x.arg: x.value for x in node.keywords})
        except TypeError as error:
            takes = ", ".join(signature.parameters)
            raise ModelError(f"{self.syntax.label(node)}: {error}. Its arguments are {takes}.") from None
        with about(self.syntax.label(node)):
            return function(*bound.args, **bound.kwargs)

    def _read(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return ["value", value]
            case ast.Name(name) if name in self.syntax.meanings:
                return self.syntax.meanings[name]
            case ast.Name() | ast.Attribute():
                if (name := re.sub(r"^(np|numpy)\.", "", ast.unparse(node))) not in _CONSTANTS:
                    raise self.syntax.columns.lacks(name)
                return ["value", _CONSTANTS[name]]
            case ast.Compare(left, [ast.In() | ast.NotIn() as test], [right]):
                found = ["is in", self.recipe(left), tuple(self.constant(right))]
                return found if isinstance(test, ast.In) else apply("subtract", 1, found)
            case ast.Compare(left, tests, others) if all(type(x) in _OPERATORS for x in tests):
                sides = [self.recipe(x) for x in (left, *others)]
                return apply("and", *map(self._compared, tests, sides, sides[1:]))
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                return self._applied(_OPERATORS[type(sign)], left, right)
            case ast.UnaryOp(unary, operand) if type(unary) in _OPERATORS:
                return self._applied(_OPERATORS[type(unary)], operand)
            case ast.BoolOp(logic, operands):
                return self._applied(_OPERATORS[type(logic)], *operands)
            case ast.Call():
                return self._called(node)
        raise ModelError(f"{self.syntax.label(node)!r} is not part of the formula language. Make it a column first.")

    def _applied(self, name: str, *nodes: ast.expr) -> Recipe:
        operands = [self.recipe(x) for x in nodes]
        if all(x[0] == "value" and isinstance(x[1], int | float) for x in operands):
            with np.errstate(all="ignore"):
                return ["value", float(function_named(name)(*(np.float64(x[1]) for x in operands)))]
        return apply(name, *operands)

    def _compared(self, test: ast.cmpop, left: Recipe, right: Recipe) -> Recipe:
        left, right = (right, left) if isinstance(test, ast.Eq | ast.NotEq) and left[0] == "value" else (left, right)
        if not (isinstance(test, ast.Eq | ast.NotEq) and right[0] == "value" and isinstance(self.run(left), Coded)):
            return apply(_OPERATORS[type(test)], left, right)
        if Labels(levels := self.run(left).levels).find(Labels.of(right[1:]))[0] < 0:
            raise DataError(f"{right[1]!r} is none of the labels that it is compared with, {listed(levels, 12)}.")
        found = ["is in", left, (right[1],)]
        return found if isinstance(test, ast.Eq) else apply("subtract", 1, found)

    def _called(self, node: ast.Call) -> Any:
        name = function_of(node) or ""
        if own := getattr(self, f"_call_{name}", None):
            return self.call(own, node)
        if name in _STATISTICS:  # of the fitted table, whatever a new one holds
            return self.call(lambda x: ["value", self._statistic(name, self.recipe(x))], node)
        if isinstance(found := function_named(name), np.ufunc) and found.nin == len(node.args) and not node.keywords:
            return self._applied(name, *node.args)
        known = [x.removeprefix("_call_") for x in vars(Factors) if x.startswith("_call_")]
        raise ModelError(
            f"{self.syntax.label(node)} cannot be computed here. A formula runs no code: it knows {', '.join(known)}, "
            f"{', '.join(_STATISTICS)}, and NumPy's elementwise functions, such as log(x); and, as terms of their "
            "own, s, offset, bym2 and icar. Make anything else a column first."
        )

    def _call_I(self, x: Any) -> Recipe:
        return self.recipe(x)

    def _call_C(self, x: Any, contrasts: Any = None, levels: Any = None, ref: Any = None) -> Categorical:
        found = self.categorical(self.recipe(x), self.syntax.label(x), self.constant(levels))
        if not Labels(found.levels).are_distinct:
            raise ModelError("its levels repeat.")
        if contrasts is None and ref is None:
            return found
        from formulaic.transforms.contrasts import ContrastsRegistry

        kind = "treatment" if contrasts is None else function_of(contrasts) or self.syntax.label(contrasts)
        arguments = [*getattr(contrasts, "args", ()), *(x.value for x in getattr(contrasts, "keywords", ()))]
        arguments += [] if ref is None else [ref]
        if (kind := kind.strip("'").lower().removeprefix("contr.")) not in _CONTRASTS:
            raise ModelError(f"contrasts are one of {[x.capitalize() for x in _CONTRASTS]}.")
        if len(arguments) > (kind == "treatment"):
            raise ModelError('only Treatment takes an argument, the reference level, as in Treatment("placebo").')
        bases = Labels(found.levels).find(Labels.of(map(self.constant, arguments)))
        if (bases < 0).any():
            raise DataError(f"its reference is none of its levels, {listed(found.levels, 12)}.")
        found.contrasts = getattr(ContrastsRegistry, kind)(*map(str, found.levels[bases]))
        return found

    _call_factor = _call_C

    def _call_relevel(self, x: Any, ref: Any) -> Categorical:
        return self._call_C(x, ref=ref)

    def _call_where(self, condition: Any, yes: Any, no: Any) -> Recipe:
        return ["where", *map(self.recipe, (condition, yes, no))]

    _call_ifelse = _call_where

    def _call_center(self, x: Any) -> Recipe:
        return apply("subtract", recipe := self.recipe(x), self._statistic("mean", recipe))

    def _call_scale(self, x: Any) -> Recipe:
        return self.standardised(self.recipe(x))

    def _basis(self, x: Any, make: Callable[..., splines.Piecewise], *options: Any) -> Numeric:
        pieces = make(self.measure(recipe := self.numbers(x)[0]), *map(self.constant, options))
        return Numeric("", ["piecewise", recipe, *pieces], tuple(f"[{k + 1}]" for k in range(pieces[1].shape[2])))

    def _call_poly(self, x: Any, degree: Any = 1, raw: Any = False) -> Numeric:
        found = self._basis(x, splines.orthogonal, degree)
        if self.constant(raw):
            found.recipe[2:4] = np.array([0.0, 1.0]), np.eye(len(found.suffixes) + 1)[::-1, None, 1:]
        return found

    def _call_bs(self, x: Any, df: Any = None, knots: Any = None, degree: Any = 3) -> Numeric:
        return self._basis(x, splines.b_splines, df, degree, knots)

    def _call_ns(self, x: Any, df: Any = 1, knots: Any = None) -> Numeric:
        return self._basis(x, splines.natural_splines, df, knots)


_FEW = 12  # labels


def _require_labels(column: Coded, label: str) -> None:
    """Measurements that were read as text, perhaps for one stray word, would each be given a coefficient."""
    if column.declared or len(column.levels) <= _FEW:
        return
    is_number = [bool(re.fullmatch(r"\s*[-+]?\d*[.,]?\d+([eE][-+]?\d+)?\s*", str(x))) for x in column.levels]
    words = column.levels[~np.array(is_number)]
    if len(words) < 0.1 * len(is_number) and (len(words) or not all(str(x).isdigit() for x in column.levels)):
        stray = f", among which are {listed(words)}" if len(words) else ""
        raise DataError(
            f"{label!r} holds numbers as text{stray}. Convert it, as pd.to_numeric(column, errors='coerce') does; or, "
            f"if they are labels, write C({label})."
        )
