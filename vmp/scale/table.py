"""The table that a formula's stream keeps, so that its design is that of all the rows and not of the first.

A design has constants that come from its table: a factor's levels, a spline's knots, the mean and sd of `scale`. When
later rows outgrow them, the model is made again, and the stream starts anew from the kept rows.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import about
from ..graph.design import ROWS
from ..graph.design.columns import Coded, Column, Columns, in_order, stacked, take
from ..graph.design.transforms import Evaluator, Recipe, require_known_steps
from ..graph.factor_graph import FactorGraph
from . import calibration, coreset, surveys
from .batch import checked
from .split import Split

_NUMBERS, _THINNING = 2**18, 4  # that may be kept; and by how much they are then thinned
_STALE, _OUTGROWN = 0.01, 0.5  # the drift at which a read makes the design again, and that at which a batch does


@dataclass(frozen=True)
class KeptTable:
    """The `columns`' rows stand for `counts` each, and end with the `latest` batch's, which are given by their index.

    `options`, `measured` and `labelled` are as in `Source`. The measured numbers' `ends` (measured, 2) were their
    `reach` when the design was made, and rows of the weight `added` have come since.
    """

    options: dict[str, Any]
    columns: dict[str, Column]
    counts: np.ndarray
    measured: list[Recipe]
    labelled: list[Recipe]
    reach: np.ndarray
    ends: np.ndarray
    added: float = 0.0
    latest: Any = 0

    @classmethod
    def of(cls, graph: FactorGraph) -> "KeptTable | None":
        """None if the design has no constant of its table's, or the graph is no longer the formula's own."""
        if graph.design is None or (source := graph.design.source) is None or not source.made(graph):
            return None
        options, ends = dict(source.options), _ends(source.measured, Columns.holding(source.columns))
        if (network := options.get("network")) is not None:
            options["network"] = {node: list(network[node]) for node in network}
        return cls(options, source.columns, np.ones(graph[ROWS].size), source.measured, source.labelled, ends, ends)

    def read(self, batch: Any) -> Columns:
        (rows := Columns(batch)).load(self.columns)
        return rows

    def next(self, rows: Columns, keep: float) -> "KeptTable":
        """With a batch, at whose coming the earlier rows `keep` a share of their weight."""
        columns = {name: stacked(name, column, rows[name]) for name, column in self.columns.items()}
        both = np.stack([self.ends, _ends(self.measured, rows)])
        ends = np.stack([both[..., 0].min(0), both[..., 1].max(0)], 1)
        counts, added = np.append(keep * self.counts, np.ones(len(rows))), keep * self.added + len(rows)
        return replace(self, columns=columns, counts=counts, ends=ends, added=added, latest=rows.rows)

    @property
    def _beyond(self) -> float:
        """The greatest share of a measured range that the design has not seen."""
        spans = np.ptp(self.ends, axis=1)
        return 1 - np.divide(np.ptp(self.reach, axis=1), spans, out=np.ones(len(spans)), where=spans > 0).min(initial=1)

    @property
    def _drift(self) -> float:
        """That, or the share of the rows."""
        return max(self._beyond, self.added / self.counts.sum()) if self.measured else 0.0

    @property
    def reaches_further(self) -> bool:
        return self._beyond > _STALE

    @property
    def is_stale(self) -> bool:
        return self._drift > _STALE

    @property
    def is_outgrown(self) -> bool:
        return self._drift > _OUTGROWN

    def settled(self) -> "KeptTable":
        """With no drift, for a design that is as good as its rows can make it."""
        return replace(self, reach=self.ends, added=0.0)

    def remade(self, seed: int) -> tuple["KeptTable", FactorGraph]:
        """The model that the formula makes of rows that are like all those seen, and the table with its design."""
        import networkx as nx

        from ..models.regression import regression

        network = self.options.get("network")
        options = self.options | ({} if network is None else {"network": nx.Graph(network)})
        rows = np.arange(len(self.counts))
        if np.ptp(self.counts):
            times = surveys.draws(self.counts / self.counts.mean(), np.random.default_rng(seed))
            rows = rows.repeat(np.maximum(times, np.isin(rows, self._landmarks())))
        with about("the stream's rows, with this batch last"):
            graph = regression(table=self._rows(rows), **options)
        source: Any = graph.design and graph.design.source or self
        ends = _ends(source.measured, Columns.holding(self.columns))
        return replace(self, measured=source.measured, labelled=source.labelled, ends=ends).settled(), graph

    def parts(self) -> tuple[Columns, np.ndarray, Columns]:
        """The rows before the latest batch, their counts, and that batch."""
        first = len(self.counts) - (self.latest if isinstance(self.latest, int) else len(self.latest))
        return self._rows(slice(first)), self.counts[:first], self._rows(slice(first, None), self.latest)

    def _rows(self, rows: Any, index: Any = None) -> Columns:
        return Columns.holding({name: in_order(take(x, rows)) for name, x in self.columns.items()}, index)

    def _landmarks(self) -> np.ndarray:
        """The rows that a design cannot do without: one for each level, and those at the ends of each range."""
        run = Evaluator(Columns.holding(self.columns))
        levels = [np.unique(x.codes, return_index=True)[1] for x in map(run, self.labelled)]
        ends = [[np.nanargmin(x), np.nanargmax(x)] for x in map(run.numbers, self.measured)]
        return np.concatenate([np.zeros(0, int), *levels, *ends])

    # Thinning

    def _room(self, split: Split) -> int:
        return max(_NUMBERS // _THINNING // len(self.columns), coreset.least_room(split))

    def is_full(self, graph: FactorGraph) -> bool:
        size = len(self.counts)
        return size * len(self.columns) > _NUMBERS and size > _THINNING * self._room(Split(graph, ROWS))

    def thinned(self, state: Any, seed: Any) -> "KeptTable":
        """With fewer rows, which give the fit of the stream's `state`."""
        split, fit = checked(state.graph, ROWS, self._rows(slice(None))), state.rough
        raw = np.stack([x.codes if isinstance(x, Coded) else x.astype(float) for x in self.columns.values()], 1)
        rng = np.random.default_rng(seed)
        rows, counts = calibration.chosen(split, fit, self.counts, raw, self._landmarks(), self._room(split), rng)
        columns = {name: take(column, rows) for name, column in self.columns.items()}
        return replace(self, columns=columns, counts=counts, latest=0)

    # Saving

    def stated(self) -> dict[str, Any]:
        """As the `extra` of a file."""
        columns = {name: vars(x) if isinstance(x, Coded) else x for name, x in self.columns.items()}
        own = {"options": self.options | {"priors": None}, "columns": columns, "latest": 0}
        return {"table": vars(self) | own, "priors": self.options["priors"] or {}}

    @classmethod
    def restored(cls, priors: Any, options: dict[str, Any], columns: dict[str, Any], **rest: Any) -> "KeptTable":
        for recipe in (*rest["measured"], *rest["labelled"]):
            require_known_steps(recipe)
        columns = {name: Coded(**x) if isinstance(x, dict) else x for name, x in columns.items()}
        return cls(options | {"priors": priors}, columns, **rest)


def _ends(measured: list[Recipe], rows: Columns) -> np.ndarray:
    run = Evaluator(rows)
    finite = (x[np.isfinite(x)] for x in map(run.numbers, measured))
    return np.reshape([(x.min(initial=np.inf), x.max(initial=-np.inf)) for x in finite], (-1, 2))
