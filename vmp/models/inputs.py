"""Users' tables and labels, read into what plates and variables take."""

import numbers
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..errors import DataError, about
from ..graph.arrays import as_array, as_numbers, at, column_names, first, gaps, require_memory
from ..graph.factor_graph import FactorGraph
from ..options import require_count


class Table(NamedTuple):
    """`values` is (rows, columns). `rows` and `columns` are what `g.plate` takes: labels, or a size."""

    values: Any
    rows: Any
    columns: Any


def labels_of(data: Any, size: int, axis: int = 0) -> Any:
    """A pandas object's labels along an axis, if they tell its elements apart; else the size."""
    axes = getattr(data, "axes", ())
    return axes[axis] if axis < len(axes) and axes[axis].is_unique and not axes[axis].isin([np.nan]).any() else size


def _labelled(name: str, data: Any, values: Any) -> Table:
    if values.ndim != 2 or not values.shape[1]:
        raise DataError(
            f"{name!r} has shape {values.shape}, and needs (rows, columns) with a column or more. "
            "For a single column, reshape it to (rows, 1)."
        )
    return Table(values, labels_of(data, values.shape[0]), labels_of(data, values.shape[1], 1))


def table(name: str, data: Any) -> Table:
    """A matrix of float64, with NaN where missing."""
    with about(name):
        values = as_array(data)
        values = values if values.dtype == np.float64 else as_numbers(values)
    return _labelled(name, data, values)


def count_table(name: str, data: Any) -> Table:
    """As `table`, but a sparse matrix stays sparse."""
    return _labelled(name, data, data) if sparse.issparse(data) else table(name, data)


def label_table(name: str, data: Any) -> Table:
    """A matrix of labels of any type."""
    with about(name):
        values = as_array(data)
    return _labelled(name, data, values)


def name_columns(data: Any, *nodes: Any) -> None:
    """Gives a table's column names to the nodes that have a coordinate for each."""
    for node in nodes:
        node.columns = column_names(data)


def row_data(g: FactorGraph, name: str, values: Any) -> Any:
    """`g.data` on the plate "row", with a remedy for gaps that a ready-made model's caller can follow."""
    try:
        return g.data(name, values, plates="row")
    except DataError:
        with about(name):
            if (missing := gaps(as_array(values))).any():
                raise DataError(f"the value{at(first(missing))} is missing. Drop or fill those rows.") from None
        raise


def categories(name: str, labels: Any) -> np.ndarray:
    """The states of a Categorical variable that was given as labels."""
    if not len(found := distinct(labels)):
        raise DataError(f"{name!r} holds no label, so its categories are unknown. Give at least one.")
    return found


def distinct(labels: Any) -> np.ndarray:
    """The labels that occur, sorted."""
    array = as_array(labels)
    array = array[~gaps(array)]
    if array.dtype.kind != "O":
        return np.unique(array)
    found = sorted(set(array), key=lambda label: ("" if isinstance(label, numbers.Real) else str(type(label)), label))
    return np.fromiter(found, dtype=object)


def require_size(name: str, size: Any, axes: int = 1) -> None:
    """Of a number of components, which the model's priors hold along that many `axes`."""
    require_count(name, size)
    require_memory(4 * int(size) ** axes, f"{name}={size:,}")
