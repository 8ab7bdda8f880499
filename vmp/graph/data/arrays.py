"""Users' values as private, read-only NumPy arrays."""

import math
import numbers
from decimal import Decimal
from typing import Any

import numpy as np
from scipy import sparse

from ...errors import DataError
from ...families.domains import Domain
from ...kernels.contraction.designs import densified
from ...kernels.memory import require_memory as require_memory
from .labels import is_missing
from .tables import is_unloaded as is_unloaded
from .tables import read


def gaps(array: np.ndarray) -> np.ndarray:
    """Where numbers or labels are missing."""
    if array.dtype.kind != "O":
        return np.asarray(array != array)
    plain = set(map(type, array.ravel().tolist())) <= {str, int, tuple}
    return np.zeros(array.shape, bool) if plain else np.vectorize(is_missing, otypes=[bool])(array)


def first(where: np.ndarray | np.bool_) -> tuple[int, ...]:
    """The position of the first true entry."""
    return tuple(int(i) for i in np.unravel_index(np.argmax(where), where.shape))


def at(position: tuple[int, ...]) -> str:
    return f" at position {position[0] if len(position) == 1 else position}" if position else ""


def show(value: Any) -> str:
    if not np.ndim(value):
        return repr(np.asarray(value).item())
    return np.array2string(value, threshold=8, separator=", ").replace("\n", "")


def culprit(values: np.ndarray, bad: np.ndarray) -> str:
    """The first bad value and its position, in words."""
    return f"{show(values[first(bad)])}{at(first(bad))}"


def frozen(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def as_array(values: Any) -> np.ndarray:
    """Numbers or labels, with NaN or None for a missing entry. May share the caller's memory."""
    if type(values) is np.ndarray:
        return values
    values = read(values).values
    return densified(values) if sparse.issparse(values) else np.asarray(values)


def as_matrix(values: Any) -> sparse.csr_array:
    """A float64 copy of a sparse matrix, in which each row's columns are sorted and distinct."""
    if values.dtype.kind not in "biuf":
        raise DataError(f"the values are {values.dtype}, not real numbers. Convert or encode them first.")
    matrix = sparse.csr_array(values.astype(np.float64, copy=True))
    matrix.sum_duplicates()
    return matrix


def as_numbers(values: Any) -> np.ndarray:
    """A float64 copy, with NaN for a missing entry."""
    if isinstance(values, (float, int)) and abs(values) < 2**63:
        return np.array(values, dtype=np.float64)
    if type(values) is np.ndarray and values.dtype.kind in "biuf":
        return np.array(values, dtype=np.float64, order="C")
    table = read(values)
    table.require_numbers()
    array = as_array(table.values)
    if array.dtype.kind in "biuf":
        return np.array(array, dtype=np.float64, order="C")
    if array.dtype.kind != "O":
        raise DataError(f"the values are {array.dtype}, not real numbers. Convert or encode them first.")
    converted = np.empty(array.shape)
    for position, value in np.ndenumerate(array):
        if is_missing(value):
            converted[position] = np.nan
        elif isinstance(value, numbers.Real | Decimal | np.bool_):
            converted[position] = np.inf if isinstance(value, int) and abs(value) > 1e308 else float(value)
        else:
            names = table.labels(1) if array.ndim == 2 else None
            column = "" if names is None or names.are_default else f", in the column {names.values[position[1]]!r},"
            raise DataError(f"{value!r}{at(position)}{column} is not a real number. Convert or encode it first.")
    return converted


def compact(integers: np.ndarray) -> np.ndarray:
    """A copy, in 32 bits if they fit: index arrays are a large share of a sparse model's memory."""
    fits = integers.itemsize > 4 and integers.min(initial=0) >= -(2**31) and integers.max(initial=0) < 2**31
    return integers.astype(np.int32 if fits else integers.dtype, order="C")


def all_finite(values: np.ndarray) -> bool:
    return bool(np.isfinite(values).all()) if values.ndim else math.isfinite(values)


def require_finite(values: np.ndarray, missing_allowed: bool = False) -> None:
    bad = np.isinf(values) if missing_allowed else ~np.isfinite(values)
    if bad.any():
        remedy = "Correct it, or mark it missing with NaN" if missing_allowed else "Correct or remove it"
        raise DataError(f"{culprit(values, bad)} is not finite. {remedy}.")


def outside(domain: Domain, values: np.ndarray) -> str | None:
    """A description of the first value that is not in the domain, if there is one."""
    inside = np.asarray(domain.contains(values[()]))
    if inside.all() if inside.ndim else inside:
        return None
    return f"{culprit(values, ~inside)} is not {domain.description}"
