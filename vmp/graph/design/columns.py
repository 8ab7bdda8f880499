"""The columns that a formula reads, from any table: numbers as arrays, and labels as codes."""

import difflib
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Self

import numpy as np

from ...errors import DataError, about
from ..data.arrays import gaps
from ..data.labels import Labels, listed
from ..data.tables import Table, by_column, categories_of, read, together

_SAMPLE = 512  # rows, which show all the levels of most columns


@dataclass(eq=False)
class Coded:
    """Each row's position among `levels`, or -1 if it has none. `declared` says that its type is categorical."""

    codes: np.ndarray
    levels: np.ndarray
    declared: bool = False
    ordered: bool = False

    @property
    def labels(self) -> np.ndarray:
        return self.levels[self.codes]

    def __len__(self) -> int:
        return len(self.codes)

    def among(self, levels: np.ndarray, positions: np.ndarray) -> Self:
        """With other levels, given each of its own's position there."""
        same = np.array_equal(positions, np.arange(len(positions)))
        codes = self.codes if same else np.append(positions, -1).astype(np.int32).take(self.codes)
        return replace(self, codes=codes, levels=levels)

    def used(self) -> Self:
        """Without the levels that no row has."""
        present = np.zeros(len(self.levels) + 1, bool)
        present[self.codes[:: 1 + len(self.codes) // _SAMPLE]] = True
        if present[:-1].all():
            return self
        present[self.codes] = True
        return self.among(self.levels[present[:-1]], np.cumsum(present[:-1]) - 1)


Column = np.ndarray | Coded


def coded(column: Column) -> Coded:
    """Any column as labels. Those with no declared order are sorted."""
    if isinstance(column, Coded):
        return column
    if column.dtype.kind in "iu" and len(column) and int(column.max()) - int(low := column.min()) < 4 * len(column):
        steps = np.subtract(column, low, dtype=np.int64 if column.itemsize < 8 else None).astype(np.int32)
        return Coded(steps, np.arange(int(low), int(column.max()) + 1, dtype=column.dtype)).used()
    if column.dtype.kind == "O":
        places: dict[Any, int] = {}
        codes = np.array([places.setdefault(x, len(places)) for x in column.tolist()], np.int32)
        return _sorted(Coded(codes, np.fromiter(places, object, len(places))))
    levels, inverse = np.unique(column, return_inverse=True)
    if levels.dtype.kind == "f" and (levels == levels.round()).all() and (np.abs(levels) < 2**53).all():
        levels = levels.astype(np.int64)  # a gap, since dropped, makes floats of a column of whole numbers
    return _sorted(Coded(inverse.astype(np.int32), levels.astype(object) if levels.dtype.kind in "UST" else levels))


def _sorted(column: Coded) -> Coded:
    levels, positions = column.levels, np.full(len(column.levels), -1)
    order: Any = np.flatnonzero(~gaps(levels))
    if levels.dtype.kind == "O":
        keys = [("" if isinstance(x, numbers.Real) else str(type(x)), x) for x in levels]
        order = sorted(order, key=keys.__getitem__)
    positions[order] = np.arange(len(order))
    return column.among(levels[order], positions)


def in_order(column: Column) -> Column:
    """With its levels sorted, unless their order was declared."""
    return _sorted(column) if isinstance(column, Coded) and not column.declared else column


def stacked(name: str, first: Column, later: Column) -> Column:
    """The rows of both. New levels come last, unless `later` declares an order for them all."""
    if not isinstance(first, Coded) and not isinstance(later, Coded):
        return np.concatenate([first, later])
    were_numbers, first, later = not isinstance(first, Coded), coded(first), coded(later)
    new = new_levels(later, Labels(first.levels), name)
    if were_numbers and len(first.levels) and (words := [x for x in later.levels if isinstance(x, str)]):
        raise DataError(f"{name!r} held numbers, and now holds labels: {listed(words)}. Give it one type throughout.")
    if not new.any():
        levels = first.levels
    elif first.declared and later.declared and (~new).sum() == len(first.levels):
        levels = later.levels
    elif first.ordered:
        raise DataError(f"{name!r} is ordered, and {listed(later.levels[new])} has no place. Declare all its levels.")
    else:
        levels = np.concatenate([x.astype(object) for x in (first.levels, later.levels[new])])
    parts = [
        x if x.levels is levels else x.among(levels, Labels(levels).find(Labels(x.levels))) for x in (first, later)
    ]
    return replace(parts[0], codes=np.concatenate([x.codes for x in parts]))


def new_levels(column: Coded, known: Labels, name: str) -> np.ndarray:
    """Which of its levels are not known. One that differs from a known one only in its type is refused."""
    new = known.find(Labels(column.levels)) < 0
    if new.any() and not set(map(_text, column.levels[new])).isdisjoint(map(_text, known.values)):
        raise DataError(
            f"{name!r} has the labels {listed(column.levels[new])}, and the fitted ones are of another type: "
            f"{listed(known.values)}. Cast them to that type."
        )
    return new


def _text(label: Any) -> Any:
    return tuple(map(str, label)) if isinstance(label, tuple) else str(label)


def _values(series: Any) -> np.ndarray:
    """Without a copy of its index, if it is a pandas series of plain numbers."""
    is_plain = type(values := getattr(series, "values", None)) is np.ndarray and values.dtype.kind in "biuf"
    return values if is_plain else np.asarray(read(series).values)  # type: ignore[return-value]


def read_column(series: Any) -> Column:
    if (found := categories_of(series)) is not None:
        column = Coded(*found)
        column = column if column.declared else _sorted(column)
    elif (values := _values(series)).ndim != 1:
        raise DataError(f"it has shape {values.shape}, and a column has one value for each row.")
    elif values.dtype.kind in "OUST":
        column = coded(values)
    else:
        return values
    if column.declared or not all(isinstance(x, numbers.Real | Decimal | np.bool_) for x in column.levels):
        return column
    is_whole = all(isinstance(x, numbers.Integral) for x in column.levels) and (column.codes >= 0).all()
    return np.array(column.levels.tolist() if is_whole else [*map(float, column.levels), np.nan])[column.codes]


class Columns:
    """A table's columns by the text of their names. `load` reads those that are needed, and sets `rows`."""

    all_rows: Any = None  # if the table is a sample: from a recipe of numbers to a lazy array, over all the rows

    def __init__(self, table: Any) -> None:
        if isinstance(table, list) and table and all(isinstance(row, Mapping) for row in table):
            table = {name: [row.get(name) for row in table] for name in {x: None for row in table for x in row}}
        if (found := by_column(table)) is None:
            raise DataError(
                f"a formula reads a table with named columns, such as a DataFrame or a dict of arrays, and a "
                f"{type(table).__name__} is not one."
            )
        self.given = {str(name): column for name, column in found.items()}
        self.rows: Labels | int = 0
        self._read: dict[str, Column] = {}

    @classmethod
    def of(cls, table: Any) -> "Columns":
        return table if isinstance(table, Columns) else cls(table)

    @classmethod
    def holding(cls, read: Mapping[str, Column], rows: Labels | int | None = None) -> Self:
        """Of columns that have been read already."""
        columns = cls({})
        columns.given, columns._read = dict(read), dict(read)
        columns.rows = len(next(iter(read.values()))) if rows is None else rows
        return columns

    def copied(self) -> dict[str, Column]:
        """Those that were read, in the table's order, and safe from later changes to it."""
        return {name: take(self[name], slice(None), np.copy) for name in self.given if name in self._read}

    def __contains__(self, name: str) -> bool:
        return name in self.given

    def __getitem__(self, name: str) -> Column:
        return self._read[name]

    def __len__(self) -> int:
        return self.rows if isinstance(self.rows, int) else len(self.rows)

    def lacks(self, name: str) -> DataError:
        near = difflib.get_close_matches(name, self.given, 1)
        hint = f"Is it {near[0]!r}?" if near else f"Its columns are {listed(list(self.given), 12)}."
        return DataError(f"the table has no column {name!r}. {hint}")

    def load(self, names: Iterable[str]) -> None:
        names = list(dict.fromkeys(names))
        if self._read and self._read.keys() >= set(names):
            return
        for name in (name for name in names if name not in self):
            raise self.lacks(name)
        self._repeat_single_values([*self._read, *names] or list(self.given)[:1])
        for name in names:
            with about(name):
                self._read[name] = read_column(self.given[name])
        given = {name: self.given[name] for name in list(self._read) or list(self.given)[:1]}
        if len(set(lengths := [len(column) for column in given.values()])) > 1:
            raise DataError(f"the columns differ in length: {dict(zip(given, lengths))}.")
        indexes = {name: x.index for name, x in given.items() if hasattr(getattr(x, "index", None), "equals")}
        if not indexes:
            self.rows = lengths[0] if lengths else 0
        elif all(index.equals(first) for first in list(indexes.values())[:1] for index in indexes.values()):
            self.rows = Labels.of(next(iter(indexes.values())))
        else:  # a dict of series, which are matched by their indexes
            axes = {name: (Labels.of(index),) for name, index in indexes.items()}
            self.rows, order = together({x: Table(np.arange(lengths[0]), axes.get(x, ())) for x in given})
            self._read = {name: take(column, order[name].values) for name, column in self._read.items()}

    def _repeat_single_values(self, names: list[str]) -> None:
        """A single value stands for every row, as in pandas. A table of them alone is one row."""
        single = [name for name in names if self.given[name] is None or np.isscalar(self.given[name])]
        others = (x for name, x in self.given.items() if name in names and name not in single)
        if single:
            size = next((len(x) for x in others if hasattr(x, "__len__")), 1)
            self.given |= {name: [self.given[name]] * size for name in single}

    def gaps(self, name: str) -> np.ndarray:
        return column.codes < 0 if isinstance(column := self[name], Coded) else gaps(column)

    def require_complete(self, names: Iterable[str], remedy: str) -> None:
        for name in names:
            if (missing := self.gaps(name)).any():
                raise DataError(f"{name!r} is missing in {self.where(missing)}. {remedy}")

    def where(self, marked: np.ndarray) -> str:
        """Some rows, in words."""
        first = int(marked.argmax())
        label = "" if isinstance(self.rows, int) or self.rows.are_default else listed(self.rows.values[first:][:1])
        return f"{marked.sum():,} of {len(self):,} rows, first at position {first}" + (label and f", index {label}")

    def drop_gaps(self, names: Iterable[str]) -> None:
        """The rows that stay keep their labels, or else take their old positions as labels."""
        if (missing := np.any([self.gaps(name) for name in names], axis=0)).any():
            kept = np.flatnonzero(~missing)
            self.rows = Labels(kept) if isinstance(self.rows, int) else self.rows.take(kept)
            self._read = {name: take(column, kept) for name, column in self._read.items()}


def take(column: Column, rows: Any, then: Any = np.asarray) -> Column:
    return replace(column, codes=then(column.codes[rows])) if isinstance(column, Coded) else then(column[rows])
