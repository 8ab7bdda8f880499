"""Tables whose rows stay in Dask partitions: a bounded sample of them, and lazy arrays of what is made from them."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ...errors import about
from ..design.columns import coded, read_column
from ..factor_graph import FactorGraph
from ..nodes import Data, Variable
from ..plates import Plate
from .arrays import as_array, as_numbers, gaps
from .rebind import Rebound
from .tables import is_dask

Part = dict[str, Any]  # the same rows of each table, in memory
Names = str | tuple[str, ...]
Key = tuple[tuple[str, int], ...]  # some columns, each by its table and its position there

_ROWS, _ENTRIES = (1000, 50_000), 2**22  # of a sample


class Partitions:
    """Tables of the same rows, cut at the same places. One that is in memory is sliced there.

    `size` is None if their lengths differ.
    """

    def __init__(self, tables: Mapping[str, Any]) -> None:
        self.tables, lengths = tables, {}
        lazy = {name: _parts_of(x) for name, x in tables.items() if is_dask(x)}
        if lazy:
            import dask

            (lengths,) = dask.compute({name: _lengths_of(tables[name], own) for name, own in lazy.items()})
        ends = {name: np.cumsum([0, *(lengths[name] if name in lazy else [len(x)])]) for name, x in tables.items()}
        self._ends = np.unique(max(ends.values(), key=len))
        self.size = int(self._ends[-1]) if len({own[-1] for own in ends.values()}) == 1 else None

        def between(name: str, start: int, stop: int) -> Any:
            if name not in lazy:
                return tables[name][start:stop]
            first, last = np.searchsorted(ends[name], start, "right") - 1, np.searchsorted(ends[name], stop)
            rows = slice(int(start - ends[name][first]), int(stop - ends[name][first]))
            return dask.delayed(_joined)(lazy[name][first:last], rows)

        self._parts = [{x: between(x, *own) for x in tables} for own in zip(self._ends, self._ends[1:]) if self.size]

    def _each(self, function: Callable[..., Any], arguments: Iterable[Any]) -> tuple[Any, ...]:
        if not any(map(is_dask, self.tables.values())):
            return tuple(map(function, self._parts, arguments))
        import dask

        return dask.compute(*map(dask.delayed(function), self._parts, arguments))

    def columns(self, name: str) -> list[tuple[str, int]]:
        table = self.tables[name]
        return [(name, j) for j in range(table.shape[1] if table.ndim == 2 else 1)]

    def covering(self, keys: Mapping[Key, float]) -> np.ndarray | None:
        """A row for each column's gaps, and for each combination of a key's values unless those exceed its number.

        None if the tables' indexes differ, so that their rows do not go by position.
        """
        firsts: dict[Any, int] = {}
        for start, found in zip(self._ends, self._each(_firsts, [list(keys.items())] * len(self._parts))):
            if found is None:
                return None
            for what, row in found:
                firsts.setdefault(what, start + row)
        counts, limits = Counter(place for place, _ in firsts), list(keys.values())
        rows = [row for (place, _), row in firsts.items() if place is None or counts[place] <= limits[place]]
        return np.unique(np.array(rows, np.intp))

    def sample(self, keys: Mapping[Key, float]) -> Part | None:
        """Some random rows and those of `covering`, in order and without their index. A small table is all taken."""
        if not self.size or (needed := self.covering(keys)) is None:
            return None
        width = sum(len(self.columns(name)) for name in self.tables)
        count = min(self.size, int(np.clip(_ENTRIES // max(width, 1), *_ROWS)))
        rows = np.union1d(needed, np.random.default_rng(0).choice(self.size, count, replace=False))
        own = np.split(rows, np.searchsorted(rows, self._ends[1:-1]))
        parts = self._each(_taken, [x - start for x, start in zip(own, self._ends)])
        joined = {name: _joined([part[name] for part in parts], slice(None)) for name in self.tables}
        return {name: x.reset_index(drop=True) if hasattr(x, "iloc") else x for name, x in joined.items()}

    def array(self, names: Names, function: Callable[..., np.ndarray], shape: tuple[int, ...], dtype: Any) -> Any:
        """(rows, *shape): a function of each partition of those named tables that there are, and lazy if any is."""
        import dask

        own = [name for name in ([names] if isinstance(names, str) else names) if name in self.tables]
        if not any(is_dask(self.tables[name]) for name in own):
            return function(*(self.tables[name] for name in own))
        pieces = (dask.delayed(function)(*(part[name] for name in own)) for part in self._parts)
        return _stacked(pieces, np.diff(self._ends).tolist(), shape, dtype)

    def for_node(self, node: Data | Variable, names: Names, function: Callable[..., Any] = as_array) -> Any:
        """All the values of a node that was made from the sample, by a function of each partition of some tables."""
        like = node.values if isinstance(node, Data) else node.observed
        shape, dtype = like.shape[1:], like.dtype if isinstance(node, Data) else np.dtype(float)
        states = getattr(node, "categories", None)

        def values(*parts: Any) -> np.ndarray:
            with about("a partition of the data"):
                own = as_array(function(*parts))
                own = (own if states is None else states.states(own)).reshape(-1, *shape)
                return as_numbers(own) if dtype.kind == "f" else own.astype(dtype)

        return self.array(names, values, shape, dtype)


def on_all_rows(graph: FactorGraph, name: str, rows: Plate, arrays: Mapping[str, Any]) -> FactorGraph:
    """A model that was built on a sample, with all the `rows` on that plate."""
    return Rebound(graph, {name: rows, **arrays}, renew=False).graph


def computed(*values: Any) -> tuple[Any, ...]:
    """In one pass over whatever Dask data they are made from."""
    if not any(hasattr(x, "__dask_graph__") for x in values):
        return values
    import dask

    return dask.compute(*values)


def nonzeros(table: Any, entries: Callable[[Any], Any]) -> tuple[int, list[Any]]:
    """A Dask table's number of rows, and lazy arrays of its nonzeros' rows, columns and values.

    `entries` gives a partition as a checked COO matrix.
    """
    import dask

    def found(part: Any) -> tuple[np.ndarray, ...]:
        with about("a partition of the data"):
            own = entries(part)
        return (
            own.row.astype(np.int64),
            own.col.astype(float),
            own.data.astype(float),
            np.array([own.shape[0], own.nnz]),
        )

    parts = list(map(dask.delayed(found), _parts_of(table)))
    heights, sizes = np.transpose(dask.compute(*(part[3] for part in parts))).tolist()
    starts = np.cumsum([0, *heights]).tolist()
    pieces = ([(part[0] + start, part[1], part[2])[k] for part, start in zip(parts, starts)] for k in range(3))
    return starts[-1], [_stacked(own, sizes, (), kind) for own, kind in zip(pieces, (np.int64, float, float))]


def _stacked(pieces: Iterable[Any], sizes: list[int], shape: tuple[int, ...], dtype: Any) -> Any:
    import dask.array

    return dask.array.concatenate([dask.array.from_delayed(x, (n, *shape), dtype) for x, n in zip(pieces, sizes)])


def _parts_of(table: Any) -> list[Any]:
    whole_rows = table.rechunk(dict.fromkeys(range(1, table.ndim), -1)) if hasattr(table, "chunks") else table
    return list(np.ravel(whole_rows.to_delayed()) if hasattr(table, "chunks") else table.to_delayed())


def _lengths_of(table: Any, parts: list[Any]) -> list[Any]:
    import dask

    known = hasattr(table, "chunks") and not np.isnan(table.shape[0])
    return list(table.chunks[0]) if known else list(map(dask.delayed(len), parts))


def _joined(parts: list[Any], rows: slice) -> Any:
    if not hasattr(parts[0], "iloc"):
        return (np.concatenate(parts) if parts[1:] else parts[0])[rows]
    from dask.dataframe.dispatch import concat  # which unites the partitions' categories

    return concat(list(parts)).iloc[rows]


def _taken(part: Part, rows: np.ndarray) -> Part:
    return {name: x.take(rows, 0) for name, x in part.items()}


def _column(table: Any, position: int) -> Any:
    return table if table.ndim == 1 else (table.iloc if hasattr(table, "iloc") else table)[:, position]


def _firsts(part: Part, keys: list[tuple[Key, float]]) -> list[tuple[Any, int]] | None:
    """The first row of each (key's place, labels), and of each (None, column) that has a gap."""
    indexes = [x.index for x in part.values() if hasattr(x, "iloc")]
    if not all(index.equals(indexes[0]) for index in indexes[1:]):
        return None
    found: list[tuple[Any, int]] = []
    for name, table in part.items():
        missing = np.asarray(table.isna() if hasattr(table, "iloc") else gaps(table)).reshape(len(table), -1)
        found += [((None, (name, j)), int(missing[:, j].argmax())) for j in np.flatnonzero(missing.any(0))]
    for place, (key, most) in enumerate(keys):
        columns = [_column(part[name], j) for name, j in key]
        if most < math.inf and len(np.unique(np.asarray(columns[0])[: 2 * int(most)])) > most:
            continue  # measurements, which are dear to sort
        labels = [coded(read_column(column)) for column in columns]
        if max(len(x.levels) for x in labels) <= most:
            codes = np.zeros(len(labels[0].codes), np.int64)
            for x in labels:
                codes = coded(codes * (len(x.levels) + 1) + x.codes + 1).codes.astype(np.int64)
            rows = np.unique(codes, return_index=True)[1]
            shown = (np.append(x.levels.astype(object), np.array([None]))[x.codes[rows]] for x in labels)
            found += [((place, own), row) for own, row in zip(zip(*shown), rows.tolist())]
    return found
