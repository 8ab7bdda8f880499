"""A formula on a Dask frame: its terms are made from a sample, and their recipes replayed on each partition."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from ...graph.data.partitions import Key, Partitions, on_all_rows
from ...graph.design import ROWS
from ...graph.design.columns import Coded, Columns
from ...graph.design.transforms import Evaluator, Recipe, columns_in
from ...graph.factor_graph import FactorGraph
from ...graph.plates import Plate

_MOST_LEVELS = 1024  # of a column of numbers that may yet be read as labels


class LazyFrame:
    """Its `columns` have no rows until `sample` is called."""

    def __init__(self, frame: Any) -> None:
        self._frame, self._names = frame, {str(name): name for name in frame.columns}
        self.columns = Columns(dict.fromkeys(self._names, np.zeros(0)))

    def sample(self, used: list[str], complete: list[str], groupings: Iterable[Iterable[str]]) -> None:
        """Fills the `columns`, from rows with no gap in the `complete` ones."""
        used = used or list(self._names)[:1]
        frame = self._frame[[self._names[name] for name in used]]
        frame = frame.dropna(subset=[self._names[name] for name in complete]) if complete else frame
        keys: dict[Key, float] = {
            (("", j),): math.inf if dtype.kind == "O" else _MOST_LEVELS for j, dtype in enumerate(frame.dtypes)
        }
        keys |= {key: math.inf for own in groupings if (key := tuple(("", used.index(x)) for x in sorted(own)))}
        self._whole = Partitions({"": frame})
        if (rows := self._whole.sample(keys)) is not None:
            self.columns.given |= Columns(rows[""]).given
            self.columns.all_rows = self._numbers if len(rows[""]) != self._whole.size else None

    def _numbers(self, recipe: Recipe) -> Any:
        return self._whole.array("", partial(_replayed, recipe), (), float)

    def on_all_rows(self, g: FactorGraph) -> FactorGraph:
        design: Any = g.design
        recipes = {name: x for name, x in (design.inputs | design.outcomes).items() if name in g.nodes}
        arrays = {name: self._whole.for_node(g[name], "", partial(_replayed, x)) for name, x in recipes.items()}
        counts = self._numbers(design.counts) if design.counts else None
        return on_all_rows(g, ROWS, Plate(self._whole.size, counts), arrays)


def _replayed(recipe: Recipe, table: Any) -> Any:
    (columns := Columns(table)).load(columns_in(recipe))
    return values.labels if isinstance(values := Evaluator(columns)(recipe), Coded) else values
