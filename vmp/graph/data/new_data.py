"""A user's new data, matched by name and index to what the model was built with."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from ...errors import DataError, about
from ..design import Zero
from ..factor_graph import FactorGraph
from ..nodes import Data, Variable
from ..plates import Plate
from .labels import BY_POSITION, Labels, listed, order
from .matching import on_plate, onto
from .tables import Table, by_column, read, together
from .timeline import following, is_time, require_regular, resumed

_Tables = dict[Data | Variable, Table]


class Codes(np.ndarray):
    """Positions among `labels`, for a variable whose states are a table's columns, as a document's words are."""

    labels: Labels | None

    @classmethod
    def among(cls, positions: np.ndarray, labels: Labels | None) -> Self:
        codes = positions.view(cls)
        codes.labels = labels
        return codes

    def __array_finalize__(self, source: Any) -> None:
        self.labels = getattr(source, "labels", None)


def with_states(graph: FactorGraph, data: Any, over: str | None = None, renew: bool = True) -> dict[str, Any]:
    """`matched` data, with states in place of the labels of each variable that has `categories`."""
    data = matched(graph, data, over, renew)
    for name, values in data.items():
        if values is not None and (categories := getattr(graph.nodes.get(name), "categories", None)) is not None:
            with about(name):
                data[name] = categories.states(values)
    return data


def matched(graph: FactorGraph, data: Any, over: str | None = None, renew: bool = True) -> dict[str, Any]:
    """New data as `Rebound` takes it: arrays in the model's order, and a `Plate` for new rows that have an index.

    Columns are matched to the fitted ones, and those that an observed variable lacks are missing. Tables that share
    new rows are matched to each other. `over` is the plate to renew, where an array leaves that open. Without
    `renew`, only the plates that are given are new.
    """
    if (entries := _entries(graph, data)) is None:
        raise DataError(f"new data maps names to arrays, such as {{'x': values}}, and is not a {type(data).__name__}.")
    tables: _Tables = {}
    for name, values in entries.items():
        if isinstance(node := graph.nodes.get(name), Data | Variable) and values is not None and values is not Zero:
            with about(name):
                tables[node] = _by_coordinate(node, values)
    ranked = {node: table for node, table in tables.items() if table.ndim == len(node.plates) + len(node.shape)}
    if any(table.axes or len(node.plates) > 1 for node, table in ranked.items()):
        given = {graph.nodes.get(name): x.changed(name=name) for name, x in entries.items() if isinstance(x, Plate)}
        entries |= _by_plate(graph, ranked, given, _renewed(graph, ranked, given, over) if renew else set())
    for node, table in (tables | ranked).items():
        entries[node.name] = Table(table.values, categorical=table.categorical) if table.categorical else table.values
    return entries


def future(graph: FactorGraph, time: Plate, steps: int, data: Any) -> tuple[Plate, dict[str, Any]]:
    """The plate of `steps` after each sequence, dated if `time` is; and the `matched` data for those steps."""
    sequences = len(time.starts) - 1
    labels = following(time.naming, time.starts, steps) if time.onward is None else resumed(time.onward, steps)
    plate = Plate(labels or sequences * steps, lengths=[steps] * sequences, name=time.name)
    if (entries := _entries(graph, data)) is None or time.name in entries:
        raise DataError(f"a forecast's data maps names to arrays. steps sets the plate {time.name!r}: leave it out.")
    dated = time.onward is not None or is_time(time.naming, time.starts)
    entries = matched(graph, entries | {time.name: plate if dated else Plate(plate.size, lengths=plate.lengths)})
    return plate, {name: values for name, values in entries.items() if name != time.name}


def starting_value(variable: Variable, values: Any) -> Table:
    """A value or the states' probabilities for a latent variable, matched to its plates, columns and categories."""
    table, rank = read(values), len(variable.plates) + len(variable.shape)
    table = table if variable.categories is None else variable.by_position(table)
    if not table.axes:
        return table
    if table.ndim >= rank:
        table = onto(table, variable.plates)[0]
    if table.ndim > rank and variable.categories is not None:
        return on_plate(table, rank, variable.categories)
    if variable.columns and 0 < len(variable.shape) <= table.ndim <= rank:
        first = table.ndim - len(variable.shape)
        for axis in range(first, first + (2 if variable.family.support.ndim == 2 else 1)):
            table = table.matched(axis, _columns(variable), "the model's table")
    return table


def _entries(graph: FactorGraph, data: Any) -> dict[Any, Any] | None:
    """By the nodes' names. A table that names no node, but the columns of one `g.data`, is the value of that one."""
    if not (entries := by_column(data)) or isinstance(data, Mapping) or any(name in graph for name in entries):
        return entries
    owners = [x for x in graph.nodes.values() if isinstance(x, Data) and any(c in entries for c in x.columns or ())]
    return {owners[0].name: data} if len(owners) == 1 else entries


def _by_coordinate(node: Data | Variable, values: Any) -> Table:
    """With its axes, and the coordinates of its value, in the model's order."""
    if isinstance(values, Codes):
        return Table(_recoded(values, _columns(node)))
    rank = len(node.plates) + len(node.shape)
    if rank == 1 and isinstance(values, list) and set(map(type, values)) == {tuple}:  # labels, and no rows of a table
        values = np.fromiter(values, dtype=object)
    table = read(values)
    if table.ndim == len(node.dims) == rank - 1:  # the model took a single column as a table of one
        table = table.as_column()
    if not table.axes:
        return table
    names = [[plate.name] for plate in node.plates] + [[] for _ in node.shape]
    table = table.transposed([own + list(node.dims[axis : axis + 1]) for axis, own in enumerate(names)])
    if node.shape and table.ndim == rank:
        table = table.matched(rank - 1, _columns(node), "the fitted table", isinstance(node, Variable))
    return table


def _columns(node: Data | Variable) -> Labels | None:
    return Labels.of(node.columns) if node.columns else None


def _recoded(codes: Codes, fitted: Labels | None) -> np.ndarray:
    positions, given = np.asarray(codes), codes.labels
    if given is None or fitted is None:
        return positions
    if given.are_distinct and fitted.are_distinct and not (given.are_default or fitted.are_default):
        found = fitted.find(given)[positions]  # a column that is never used does no harm
        if (found < 0).any():
            unknown = listed(given.values[np.unique(positions[found < 0])])
            raise DataError(f"the columns {unknown} are not in the fitted table. Drop them; or, {BY_POSITION}.")
        return found
    return (
        positions
        if order(given, fitted, "columns", "the fitted table", True) is None
        else fitted.find(given)[positions]
    )


def _by_plate(graph: FactorGraph, tables: _Tables, given: dict[Any, Plate], renewed: set[Plate]) -> dict[str, Plate]:
    """Puts the tables in the order of their plates, and returns the new plates."""
    users: dict[Plate, dict[Data | Variable, int]] = defaultdict(dict)
    for node in tables:
        for axis, old in enumerate(node.plates):
            users[old][node] = axis
    plates = {}
    for old, axes in users.items():
        plate = given.get(old, None if old in renewed else old)
        if plate is not None and (plate is old or plate.naming is not None):
            renewable = plate is old and _can_be_new(graph, tables, old)
            for node, axis in axes.items():
                with about(node.name):
                    tables[node] = _on_known(tables[node], axis, plate, isinstance(node, Variable), renewable)
        else:
            rows, ordered = together({x.name: tables[x] for x in axes}, {x.name: axis for x, axis in axes.items()})
            tables |= {node: ordered[node.name] for node in axes}
            if isinstance(rows, Labels) and (plate is None or plate.size == len(rows)):
                # Look-ups of a new plate that was not given labels go by position.
                plate = (Plate(len(rows)) if plate is None else plate).changed(table_index=rows)
        if plate is not None and plate is not old:
            with about(next(iter(axes)).name):
                require_regular(plate.naming if old.is_time else None, plate.starts)
            plates[old.name] = plate
    return plates


def _can_be_new(graph: FactorGraph, tables: _Tables, plate: Plate) -> bool:
    """Not if it carries other `g.data`, such as the priors that a ready-made model sets for each column."""
    return not any(isinstance(x, Data) and plate in x.plates and x not in tables for x in graph.nodes.values())


def _on_known(table: Table, axis: int, plate: Plate, some: bool, renewable: bool) -> Table:
    try:
        return on_plate(table, axis, plate, some)
    except DataError as error:
        labels = table.labels(axis)
        if renewable and some and labels is not None and (plate.shown.find(labels) < 0).any():
            error.args = (f"{error} If these are new elements, add {plate.name!r}: vmp.Plate(labels) to the data.",)
        raise


def _renewed(graph: FactorGraph, tables: _Tables, given: dict[Any, Plate], over: str | None) -> set[Plate]:
    """The plates that the tables make new. Columns with names never are: they are matched, or given as a `Plate`."""
    renewed = set(given)
    for node, table in sorted(tables.items(), key=lambda item: len(item[0].plates)):
        if not node.plates:
            continue
        lead = next((plate for plate in node.plates if plate.name == over), node.plates[0])
        resized = [
            plate
            for axis, plate in enumerate(node.plates)
            if plate is not lead
            and plate not in renewed
            and (plate.is_time and _has_other_rows(table, axis, plate) or _is_resized(table, axis, plate))
        ]
        renewed.update(resized)
        if renewed.isdisjoint(node.plates) or _has_other_rows(table, node.plates.index(lead), lead):
            renewed.add(lead)
        for plate in (plate for plate in resized if lead in renewed and not plate.is_time):
            if lost := [x.name for x in graph.variables if plate in x.plates and lead not in x.plates]:
                or_new = f"; or, if these are new, add {plate.name!r}: vmp.Plate(size)"
                raise DataError(
                    f"{node.name!r}: it has {table.shape[node.plates.index(plate)]} elements along {plate.name!r}, "
                    f"and nothing says which of the {plate.size} that {lost[0]!r} was fitted for they are. Give all of "
                    f"those, with NaN where missing{or_new * _can_be_new(graph, tables, plate)}."
                )
    return renewed


def _is_resized(table: Table, axis: int, plate: Plate) -> bool:
    """Whether an axis has another size than its plate, and no labels to be matched by."""
    given, fitted = table.labels(axis), plate.naming
    named = given is not None and fitted is not None
    if given is not None and fitted is not None and given.are_integers != fitted.are_integers:
        named = not (given.are_default or fitted.are_default)
    return not named and table.shape[axis] != plate.size


def _has_other_rows(table: Table, axis: int, plate: Plate) -> bool:
    try:
        return on_plate(table, axis, plate).shape[axis] != plate.size
    except DataError:
        return True
