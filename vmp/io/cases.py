"""Laying a network's variables on a plate of cases."""

import heapq
from collections.abc import Collection, Iterable, Iterator, Mapping
from graphlib import TopologicalSorter
from typing import Any

from ..errors import DataError
from ..graph.data.labels import listed
from ..graph.data.tables import Table, by_column, together
from ..graph.factor_graph import FactorGraph
from ..graph.plates import Plate


def case_plate(g: FactorGraph, cases: Any, names: Collection[str]) -> tuple[tuple[Plate, ...], dict[str, Table]]:
    """Adds the plate `case`, unless there are no `cases`. Returns the plates, and the columns by variable's name."""
    if cases is None:
        return (), {}
    if not (given := by_column(cases)):
        raise DataError("the cases are a table, or a mapping, with a column for each variable that is ever known.")
    columns = {str(name): column for name, column in given.items()}
    if unknown := [name for name in columns if name not in names]:
        raise DataError(f"the columns {listed(unknown)} are not among the variables {listed(list(names))}. Drop them.")
    if len(columns) < len(given):
        raise DataError("two columns have the same name. Drop one.")
    rows, tables = together(columns)
    for name in (name for name, table in tables.items() if table.ndim != 1):
        raise DataError(f"{name!r} needs one state for each case. For a single case, use g.observe.")
    plate = "case"
    while plate in names:
        plate += "'"
    return (g.plate(plate, rows),), tables


def in_order(parents: Mapping[str, Iterable[str]]) -> Iterator[str]:
    """The names in their own order, except that each waits for its parents."""
    names, sorter, ready = list(parents), TopologicalSorter(parents), list[int]()
    numbers = {name: number for number, name in enumerate(names)}
    sorter.prepare()
    while sorter.is_active():
        for name in sorter.get_ready():
            heapq.heappush(ready, numbers[name])
        yield (name := names[heapq.heappop(ready)])
        sorter.done(name)
