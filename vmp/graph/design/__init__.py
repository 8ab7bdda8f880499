"""How a table's columns become a graph's data, so that another table can stand for all of its new data."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...errors import DataError, ModelError
from ..data.tables import by_column
from ..definitions import Coordinates, Definition
from ..plates import Plate
from .columns import Coded, Columns, new_levels
from .source import Source
from .transforms import Evaluator, Recipe, columns_in, require_known_steps

if TYPE_CHECKING:
    from ..factor_graph import FactorGraph

ROWS = "row"


class Zero:
    """In new data, in the place of a latent variable's values: read it as zero."""


class Grouping(NamedTuple):
    """The names of a group term's nodes: each row's label, the plate of levels, and the effects on it."""

    name: str
    labels: str
    plate: str
    effect: str


@dataclass(eq=False)
class Design:
    """`inputs` and `outcomes` hold a recipe for each node, by name.

    The outcomes are the `response` and whatever describes how it was seen. A prediction of the response reads none of
    them, so that a test table cannot give its answers away, and takes their `stand_ins` instead. Those also serve
    for inputs whose columns a table lacks.
    """

    formula: str
    response: str = "y"
    inputs: dict[str, Recipe] = field(default_factory=dict)
    outcomes: dict[str, Recipe] = field(default_factory=dict)
    stand_ins: dict[str, float] = field(default_factory=dict)
    counts: Recipe | None = None  # the rows' weights
    groupings: list[Grouping] = field(default_factory=list)
    terms: dict[str, tuple[str, int | tuple[int, ...]]] = field(default_factory=dict)  # a vector, and positions in it
    details: list[str] = field(default_factory=list)  # effects that a summary lists only when they are named
    quantities: dict[str, Definition] = field(default_factory=dict)  # too large to list unless they are asked for
    complete: list[str] = field(default_factory=list)  # the columns in which a gap drops a row that is to be fitted
    source: Source | None = None  # which no file holds

    @classmethod
    def stated(cls, fields: dict[str, Any], quantities: dict[str, Definition]) -> "Design":
        """From a file."""
        design = cls(**fields, quantities={compact(name): x for name, x in quantities.items()})
        design.groupings = [Grouping(*x) for x in design.groupings]
        for recipe in (*design.inputs.values(), *design.outcomes.values(), design.counts):
            require_known_steps(recipe)
        return design

    def find(self, name: str, graph: "FactorGraph") -> Definition | None:
        """The coefficients of a term, or one of the `quantities`."""
        if (quantity := self.quantities.get(compact(name))) is not None:
            return quantity
        found = self.terms.get(name) or self.terms.get(compact(name))
        if found is None or (vector := graph.nodes.get(found[0])) is None:
            return None
        return Coordinates.of(name, vector, found[1])

    def new_data(self, graph: "FactorGraph", table: Any, outcomes: bool, groups: Any = True, fits: bool = False) -> Any:
        """A table as new data by the nodes' names. With `fits`, its rows are dropped and weighted for a fit."""
        left_out = self._left_out(groups)
        data: dict[str, Any] = {x.effect: Zero for x in left_out}
        if table is None:
            return data or None
        columns = Columns.of(table)
        absent = [x for x in self.groupings if x not in left_out and _is_absent(self.inputs[x.labels], columns)]
        skipped = {x.labels for x in (*left_out, *absent)}
        skipped |= {x for x in self.stand_ins if x in self.inputs and not _has(self.inputs[x], columns)}
        recipes = {name: x for name, x in self.inputs.items() if name not in skipped}
        recipes |= self.outcomes if outcomes else {}
        weights = [self.counts] if fits and self.counts else []
        columns.load(name for recipe in (*recipes.values(), *weights) for name in columns_in(recipe))
        if fits:
            columns.drop_gaps(filter(columns.__contains__, self.complete))
        needed = (column for name, x in recipes.items() if name not in self.outcomes for column in columns_in(x))
        columns.require_complete(needed, "Drop or fill those rows.")
        run, size = Evaluator(columns), len(columns)
        data |= {name: np.full(size, value) for name, value in self.stand_ins.items()}
        data |= {name: run(recipe) for name, recipe in recipes.items()}
        index = None if isinstance(columns.rows, int) else columns.rows
        data[ROWS] = Plate(size, *map(run, weights)).changed(table_index=index)
        for grouping in self.groupings:
            fitted = graph[grouping.plate]
            if grouping in left_out:
                data[grouping.labels] = fitted.index[np.zeros(size, int)]
            elif grouping in absent:  # each row is of a new group
                data[grouping.labels], data[grouping.plate] = np.arange(size), Plate(size)
            elif new_levels(column := data[grouping.labels], fitted.shown, grouping.name).any():
                data[grouping.plate] = Plate(column.levels)
        data |= {name: x.labels for name, x in data.items() if isinstance(x, Coded)}
        own = {name: x for name, x in columns.given.items() if name in graph.nodes and name not in self._made(graph)}
        return {name: x for name, x in (own | data).items() if name in graph.nodes}

    def _made(self, graph: "FactorGraph") -> Collection[str]:
        """The nodes up to the response. Any later ones were added by hand, and a table may give them too."""
        names = list(graph.nodes)
        return names[: names.index(self.response) + 1] if self.response in names else names

    def _left_out(self, groups: Any) -> list[Grouping]:
        names = [x.name for x in self.groupings]
        kept = (names if groups else []) if isinstance(groups, bool | np.bool_) else groups
        kept = [kept] if isinstance(kept, str) else kept
        if not isinstance(kept, Collection) or not set(kept) <= set(names):
            raise ModelError(f"groups is True, False, or a list of some of {names}, and {groups!r} is not.")
        return [x for x in self.groupings if x.name not in kept]


def compact(name: str) -> str:
    """A term's name, however it was spaced or quoted."""
    return name.replace(" ", "").replace("^", "**").replace("`", "").replace('"', "'")


def _has(recipe: Recipe, columns: Columns) -> bool:
    return all(name in columns for name in columns_in(recipe))


def _is_absent(recipe: Recipe, columns: Columns) -> bool:
    """A column that is only spelled otherwise is not taken for one that was left out."""
    spellings = {name.strip().lower() for name in columns.given}
    for name in (name for name in columns_in(recipe) if name not in columns and name.strip().lower() in spellings):
        raise columns.lacks(name)
    return not _has(recipe, columns)


def question(graph: "FactorGraph", name: Any, data: Any, groups: Any) -> tuple[Any, Any]:
    """A target and its new data, in the names of the graph's nodes. With no target, the data is to be scored."""
    if (design := graph.design) is None:
        if groups is not True:
            raise ModelError("groups= is for the models of vmp.models.regression, whose formula names the groups.")
        return name, data
    if name is None and isinstance(data, str):
        raise DataError("score takes the table alone, with the response among its columns: fit.score(table).")
    if data is None and not isinstance(name, str | None) and by_column(name) is not None:
        name, data = design.response, name  # a table alone asks for the response
    if isinstance(data, Mapping) and any(isinstance(x, Plate) or x is Zero for x in data.values()):
        return name, data  # no table holds those
    target = getattr(name, "name", name)
    if isinstance(target, str) and target == "y" and target not in graph:
        name = target = design.response
    effects = [x.effect for x in design.groupings]  # which learn from the responses of their rows
    learns = target in effects and _has(design.outcomes[design.response], Columns({} if data is None else data))
    return name, design.new_data(graph, data, name is None or learns, groups)
