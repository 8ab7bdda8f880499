"""Matching a table's axes to plates."""

import numpy as np

from ...errors import DataError
from ..plates import Plate
from .labels import BY_POSITION, Labels, listed
from .tables import Table
from .timeline import require_regular


def onto(table: Table, plates: tuple[Plate, ...]) -> tuple[Table, tuple[tuple[Plate, Labels], ...]]:
    """The table in the plates' order; and its labels for those plates that have no table's index yet."""
    table = table.transposed([(plate.name,) for plate in plates] + [()] * (table.ndim - len(plates)))
    indexes = []
    for axis, plate in enumerate(plates[: table.ndim]):
        table = on_plate(table, axis, plate)
        labels, had = table.labels(axis), plate.table_index
        if labels is not None and len(labels) == plate.size and (had is None or had.are_default):
            if plate.labels is None and plate.is_time:
                require_regular(labels, plate.starts)
            if had is None and plate.counted is not None and _reorders(labels, plate.counted):
                raise DataError(
                    f"its rows are those of the counts of the plate {plate.name!r}, in another order. "
                    f"Give both one order; or, {BY_POSITION}."
                )
            if plate.is_numbered:
                require_in_order(plate, labels)
            if (had is None or not labels.are_integers) and labels.values is not plate.labels:
                indexes.append((plate, labels))
    return table, tuple(indexes)


def _reorders(given: Labels, other: Labels) -> bool:
    return not given.equals(other) and given.are_distinct and bool((other.find(given) >= 0).all())


def require_in_order(plate: Plate, index: Labels | None) -> None:
    """For a plate that is looked up by number, where a number could then mean a position or a label."""
    if index is not None and index.are_shuffled:
        raise DataError(
            f"the plate {plate.name!r} is looked up by position, and a table on it has those numbers in another order "
            f"as its index: {listed(index.values)}. To go by that index, pass .sort_index(); or, {BY_POSITION}."
        )


def on_plate(table: Table, axis: int, plate: Plate, some: bool = False) -> Table:
    """With one axis matched to a plate: to its labels, or else to the index of the plate's first table."""
    given, wanted = table.labels(axis), plate.table_index
    if given is None or (wanted is not None and given.equals(wanted)):
        return table
    if plate.labels is not None:
        shared = plate.shown.find(given) >= 0
        # Row numbers that are left over from a larger table say nothing about the plate's labels.
        numbers = given.are_default or (given.are_integers and given.names == (None,) and not np.any(shared))
        if shared.all() or (wanted is None and not numbers):
            wanted = plate.shown
    return table.matched(axis, wanted, f"the plate {plate.name!r}", some)
