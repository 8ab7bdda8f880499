"""The ready-made models' arguments, as tables of the right rank and type."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from ..errors import DataError, about
from ..graph.arrays import as_array, as_numbers, at, first, gaps, require_memory
from ..graph.factor_graph import FactorGraph
from ..graph.tables import Table, read
from ..options import require_count


def numeric(name: str, data: Any) -> Table:
    """Of float64, with NaN where missing."""
    with about(name):
        given = read(data)
        given.require_numbers()
        ready = isinstance(given.values, np.ndarray) and given.values.dtype == np.float64
        return given.holding(np.asarray(given.values) if ready else as_numbers(given))


def column(name: str, data: Any) -> Table:
    """A vector of float64."""
    if (found := numeric(name, data)).ndim != 1:
        raise DataError(f"{name!r} has shape {found.shape}, and needs (rows,).")
    return found


def label_table(name: str, data: Any, plates: Sequence[str] = ()) -> Table:
    """A matrix of any type. An xarray dimension that is called as one of the two `plates` goes to that axis."""
    with about(name):
        found = read(data).transposed([[plate] for plate in plates])
    if found.ndim != 2 or not found.shape[1]:
        raise DataError(
            f"{name!r} has shape {found.shape}, and needs (rows, columns) with a column or more. "
            "For a single column, reshape it to (rows, 1)."
        )
    return found


def table(name: str, data: Any, plates: Sequence[str] = ()) -> Table:
    """A matrix of float64, with NaN where missing."""
    return numeric(name, label_table(name, data, plates))


def count_table(name: str, data: Any, plates: Sequence[str] = ()) -> Table:
    """As `table`, but a sparse matrix stays sparse."""
    return label_table(name, data) if sparse.issparse(data) else table(name, data, plates)


def design_table(name: str, data: Any, plates: Sequence[str] = ()) -> Table:
    """As `table`, but a sparse matrix with no gaps stays sparse."""
    is_sparse = sparse.issparse(data) and np.isfinite(data.sum())
    return label_table(name, sparse.csr_array(data, dtype=float)) if is_sparse else table(name, data, plates)


def name_columns(source: Any, *nodes: Any) -> None:
    """Gives the column names of one node to others that have a coordinate for each."""
    for node in nodes:
        node.columns = source.columns


def row_data(g: FactorGraph, name: str, values: Any, plate: str = "row") -> Any:
    """`g.data`, with a remedy for gaps that a ready-made model's caller can follow."""
    try:
        return g.data(name, values, plates=plate)
    except DataError:
        with about(name):
            if (missing := gaps(as_array(values))).any():
                raise DataError(f"the value{at(first(missing))} is missing. Drop or fill those rows.") from None
        raise


def categories(name: str, labels: Any) -> np.ndarray:
    """The states of a Categorical variable that was given as labels."""
    if not len(found := distinct(labels)):
        raise DataError(f"{name!r} holds no label, so its categories are unknown. Give at least one.")
    if found.dtype.kind == "f" and len(found) > _MOST_FRACTIONS and (found != found.round()).any():
        raise DataError(
            f"{name!r} holds {len(found):,} distinct real numbers, and each would be a category. Use a model of "
            "real values, or bin them; if they are labels, give them as text."
        )
    return found


_MOST_FRACTIONS = 100  # half stars and doses may be categories; more are measurements


def distinct(labels: Any) -> np.ndarray:
    """The labels that occur, sorted."""
    array = as_array(labels)
    if array.dtype.kind != "O":
        return np.unique(array[~gaps(array)])
    array = np.fromiter(set(array.ravel().tolist()), dtype=object)
    found = sorted(array[~gaps(array)], key=lambda x: ("" if isinstance(x, numbers.Real) else str(type(x)), x))
    return np.fromiter(found, dtype=object)


def require_size(name: str, size: Any, axes: int = 1) -> None:
    """Of a number of components, which the model's priors hold along that many `axes`."""
    require_count(name, size)
    require_memory(4 * int(size) ** axes, f"{name}={size:,}")
