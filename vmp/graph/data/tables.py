"""The one place where users' tables come in: pandas, xarray, and Polars, PyArrow and others through narwhals.

`read` gives a `Table`, which holds an array and what its container knew about it. `by_column` splits a table into
named columns, and `together` puts the rows of several tables in one order.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, Self

import numpy as np
from scipy import sparse

from ...errors import DataError, about
from .labels import BY_POSITION, Labels, listed, order


@dataclass(eq=False)
class Table:
    """Values of any rank. It stands wherever an array does.

    `axes` holds each axis's labels or None, and `dims` its name or None; both are empty for a bare array.
    `categorical` names the columns that hold categories, with None for a single column. If it is a sample that a
    ready-made model is being built on, `whole` is a lazy array of all the rows. `is_private` says that nothing else
    holds the values, so that a graph need not copy them.
    """

    values: Any
    axes: tuple[Labels | None, ...] = ()
    dims: tuple[Any, ...] = ()
    categorical: tuple[Any, ...] = ()
    whole: Any = None
    is_private: bool = False

    @property
    def all_rows(self) -> Any:
        return self.values if self.whole is None else self.whole

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype=dtype, copy=copy)

    def labels(self, axis: int) -> Labels | None:
        return self.axes[axis] if -len(self.axes) <= axis < len(self.axes) else None

    def elements(self, axis: int) -> Labels | int:
        """What `g.plate` takes for one axis: its labels, or its size."""
        return self.labels(axis) or self.shape[axis]

    def holding(self, values: Any) -> Self:
        """Other values of the same shape, under the same labels."""
        return replace(self, values=values, categorical=())

    def as_column(self) -> Self:
        """With one more axis, of length 1."""
        axes, dims = (each and (*each, None) for each in (self.axes, self.dims))
        return replace(self, values=self.values[..., None], axes=axes, dims=dims)

    def matched(self, axis: int, wanted: Labels | None, whose: str, some: bool = False) -> Self:
        """With one axis in the order of the `wanted` labels. With `some`, those that it lacks hold missing values."""
        what = "columns" if axis == self.ndim - 1 > 0 else "rows"
        if (found := order(self.labels(axis), wanted, what, whose, some)) is None:
            return self
        values = self.values
        if (found < 0).any():
            gap = np.full((*self.shape[:axis], 1, *self.shape[axis + 1 :]), np.nan)
            values = np.concatenate([values if values.dtype.kind in "biuf" else _objects(values), gap], axis)
        return replace(self, values=values.take(found, axis), axes=(*self.axes[:axis], wanted, *self.axes[axis + 1 :]))

    def transposed(self, names: Sequence[Sequence[Any]]) -> Self:
        """With each named dimension on the axis that goes by that name. `names` lists each axis's names."""
        if not any(self.dims) or len(names) != self.ndim:
            return self
        homes = [next((i for i, dim in enumerate(self.dims) if dim and dim in own), None) for own in names]
        others = (axis for axis in range(self.ndim) if axis not in homes)
        moved = [next(others) if home is None or home in homes[:i] else home for i, home in enumerate(homes)]
        axes, dims = (tuple(each[axis] for axis in moved) for each in (self.axes, self.dims))
        return replace(self, values=self.values.transpose(moved), axes=axes, dims=dims)

    def require_numbers(self) -> None:
        if self.categorical:
            refuse_categories(self.categorical)


def refuse_categories(columns: tuple[Any, ...]) -> None:
    subject = "it is categorical" if columns == (None,) else f"the columns {listed(columns)} are categorical"
    raise DataError(
        f"{subject}, and a category is not a number. Make indicator columns, as pd.get_dummies(X, drop_first=True) "
        "does, or look effects up by these labels. If they are quantities, cast them to float."
    )


def is_unloaded(values: Any) -> bool:
    """Whether an array is a memory map or a Dask array, which may be too large to hold."""
    return isinstance(values, np.memmap) or (hasattr(values, "__dask_graph__") and hasattr(values, "numblocks"))


def is_dask(data: Any) -> bool:
    """Whether it is a Dask frame, series or array, with rows."""
    return _is(data, "dask.dataframe", "DataFrame", "Series") or (_is(data, "dask.array", "Array") and data.ndim > 0)


def left_lazy(data: Any) -> Table | None:
    """A Dask frame or series of floats, as a Dask array with its rows by position. None for anything else."""
    if not _is(data, "dask.dataframe", "DataFrame", "Series"):
        return None
    if not all(dtype in (np.float32, np.float64) for dtype in (data.dtypes if data.ndim == 2 else [data.dtype])):
        return None
    return Table(data.to_dask_array(lengths=True), (None, Labels.of(data.columns)) if data.ndim == 2 else ())


def read(data: Any) -> Table:
    """Any array, list, series or table. The values may share the caller's memory.

    A missing entry is NaN or None. A lazy frame is collected; a sparse, mapped or Dask array stays as it is.
    """
    if isinstance(data, Table):
        return data
    if type(data) in (float, int, np.float64) or (type(data) is np.ndarray and not data.dtype.names):
        return Table(np.asarray(data))
    if isinstance(data, Mapping) or (isinstance(data, np.ndarray) and data.dtype.names):
        return _from_columns(by_column(data) or {})
    if sparse.issparse(data) or is_unloaded(data):
        return Table(data)
    if isinstance(data, np.ma.MaskedArray):
        gap = np.array(np.nan if data.dtype.kind in "biuf" else None)
        return Table(np.where(np.ma.getmaskarray(data), gap, data.data))
    if isinstance(data, list | tuple | range | int | float | str | np.ndarray | np.generic | None):
        return Table(_array(data))
    if _is(data := _as_pandas(data), "pandas", "DataFrame", "Series", "Index", "Categorical"):
        return _from_pandas(data)
    if _is(data, "xarray", "DataArray", "Dataset"):
        return _from_xarray(data)
    return Table(_array(data)) if (frame := _narwhals(data)) is None else _from_narwhals(frame)


def by_column(data: Any) -> dict[Any, Any] | None:
    """The entries of a mapping, or a table's columns with their row labels, by name. None for anything else."""
    if type(data) is dict:
        return dict(data)
    if hasattr(data := _as_pandas(data), "keys"):
        return {name: data[name] for name in data.keys()}  # noqa: SIM118 (a DataFrame will do)
    if isinstance(data, np.ndarray):
        return {name: data[name] for name in data.dtype.names} if data.dtype.names else None
    frame = _narwhals(data)
    return {name: frame[name].to_native() for name in frame.columns} if hasattr(frame, "columns") else None


def categories_of(column: Any) -> tuple[np.ndarray, np.ndarray, bool, bool] | None:
    """A column of categories or of text, coded by its own library, which is far quicker than a loop over its labels.

    Returns each row's code or -1, the labels, whether its type declares them, and whether it declares an order of
    size. None for any other column.
    """
    if _is(column, "pandas", "Series", "Index", "Categorical") and column.dtype.kind == "O":
        if column.dtype == "category":
            own = getattr(column, "array", column)
            return own.codes, np.asarray(own.categories), True, bool(own.ordered)
        codes, labels = column.factorize()
        return codes, np.asarray(labels, dtype=object), False, False
    if _is(column, "polars", "Series"):
        pl = sys.modules["polars"]
        if not (is_enum := column.dtype == pl.Enum) and column.dtype not in (pl.String, pl.Categorical):
            return None
        kind = column.dtype if is_enum else pl.Enum(column.unique().drop_nulls().cast(pl.String).sort())
        codes = column.cast(kind).to_physical().cast(pl.Int32).fill_null(-1)
        return codes.to_numpy(), kind.categories.to_numpy(), column.dtype != pl.String, is_enum
    if _is(column, "pyarrow", "Array", "ChunkedArray"):
        pa = sys.modules["pyarrow"]
        if not (declared := pa.types.is_dictionary(column.type)) and "string" not in str(column.type):
            return None
        own = column.dictionary_encode()
        own = own.combine_chunks() if isinstance(own, pa.ChunkedArray) else own
        codes = own.indices.cast(pa.int32()).fill_null(-1).to_numpy()
        return codes, own.dictionary.to_numpy(zero_copy_only=False), declared, bool(own.type.ordered)
    return None


def together(tables: Mapping[str, Any], axes: Mapping[str, int] | None = None) -> tuple[Any, dict[str, Table]]:
    """The rows that some tables share, as `g.plate` takes them, and the tables with their rows in that order.

    The order is that of the first table with labels. Entries that are None are left out. `axes` says where each
    table's rows lie, if not along its first axis.
    """
    found: dict[str, Table] = {}
    for name, data in tables.items():
        with about(name):
            found |= {} if data is None else {name: read(data)}
    along = {name: axes[name] if axes else 0 for name, table in found.items() if table.ndim}
    labelled = {name: labels for name, axis in along.items() if (labels := found[name].labels(axis)) is not None}
    if not labelled:
        return next((found[name].shape[axis] for name, axis in along.items()), 0), found
    lead = next(iter(labelled))
    if labelled[lead].are_default:  # which goes by position with names, while names must still match each other
        lead = next((name for name, labels in labelled.items() if not labels.are_integers), lead)
    for name in labelled:
        with about(name):
            before, found[name] = found[name], found[name].matched(along[name], labelled[lead], repr(lead))
            if found[name] is not before and (bare := [other for other in along if other not in labelled]):
                raise DataError(
                    f"its rows are in another order than those of {lead!r}, and {bare[0]!r} has no index to say "
                    f"which it follows. Put them in one order, or give {bare[0]!r} an index; or, {BY_POSITION}."
                )
    return labelled[lead], found


def _is(data: Any, library: str, *kinds: str) -> bool:
    """Asked without importing the library."""
    return library in sys.modules and isinstance(data, tuple(getattr(sys.modules[library], kind) for kind in kinds))


def _array(data: Any) -> np.ndarray:
    try:
        array = np.asarray(data)
    except ValueError:
        raise DataError("the rows have unequal lengths. Lay them end to end, or fill with NaN.") from None
    if array.dtype.kind in "US" and not isinstance(data, np.ndarray):
        return np.asarray(data, dtype=object)  # NumPy would turn a list's numbers and NaN into text
    return array


def _objects(values: np.ndarray) -> np.ndarray:
    """As objects, among which a date stays a date."""
    return (values.astype(f"{values.dtype.kind}8[us]") if values.dtype.kind in "Mm" else values).astype(object)


def _as_pandas(data: Any) -> Any:
    """A Dask frame computed, or an Arrow table that holds a pandas index as some of its columns. Else `data`."""
    if _is(data, "dask.dataframe", "DataFrame", "Series"):
        return data.compute()
    if _is(data, "pyarrow", "Table", "RecordBatch") and find_spec("pandas"):
        index = (data.schema.pandas_metadata or {}).get("index_columns", ())
        return data.to_pandas() if any(name in data.column_names for name in index) else data
    return data


def _from_pandas(data: Any) -> Table:
    """Not through narwhals, which has no repeated or nested column names."""
    kinds = list(data.dtypes.items()) if data.ndim == 2 else [(None, data.dtype)]
    categorical = tuple(name for name, dtype in kinds if dtype == "category")
    dtypes = {dtype for _, dtype in kinds}
    plain = len(dtypes) == 1 and all(isinstance(dtype, np.dtype) for dtype in dtypes)
    if data.ndim == 2 and not plain and all(dtype.kind in "biuf" for dtype in dtypes):
        whole = all(dtype.kind in "iu" for dtype in dtypes) and not data.isna().any(axis=None)
        values = data.to_numpy(np.int64) if whole else data.to_numpy(float, na_value=np.nan)
    else:
        values = np.asarray(data)
    return Table(values, tuple(map(Labels.of, getattr(data, "axes", ()))), (), categorical)


def _from_xarray(data: Any) -> Table:
    categorical = tuple(name for name, x in getattr(data, "data_vars", {None: data}).items() if x.dtype == "category")
    if hasattr(data, "data_vars"):
        if len({frozenset(column.dims) for column in data.data_vars.values()}) != 1:
            raise DataError(
                "the variables of this Dataset lie on different dimensions. Select those that share theirs."
            )
        data = data.map(lambda column: column.copy(data=np.asarray(column))).to_dataarray().transpose(..., "variable")
    indexes = (data.indexes.get(dim) for dim in data.dims)
    axes = tuple(None if index is None else Labels.of(index) for index in indexes)
    return Table(np.asarray(data), axes, data.dims, categorical)


def _narwhals(data: Any) -> Any:
    """An eager frame or series, or None for what narwhals does not know."""
    import narwhals.stable.v2 as nw

    if _is(data, "pyarrow", "Array", "RecordBatch"):
        arrow = sys.modules["pyarrow"]
        data = arrow.chunked_array([data]) if isinstance(data, arrow.Array) else arrow.table(data)
    frame = nw.from_native(data, pass_through=True, allow_series=True)
    if isinstance(frame, nw.LazyFrame):
        return frame.collect()
    return frame if isinstance(frame, nw.DataFrame | nw.Series) else None


def _from_narwhals(frame: Any) -> Table:
    import narwhals.stable.v2 as nw

    if frame.implementation.is_pandas_like():
        return _from_pandas(frame.to_pandas())
    if isinstance(frame, nw.DataFrame):
        return _from_columns({name: _from_narwhals(frame[name]) for name in frame.columns})
    if isinstance(frame.dtype, nw.Categorical | nw.Enum):
        return Table(_array(frame.to_list()), categorical=(None,))
    return Table(frame.to_numpy())


def _from_columns(named: Mapping[Any, Any]) -> Table:
    rows, tables = together(named)
    columns = [table.values for table in tables.values()]
    if len(tables) < len(named) or len({x.shape for x in columns}) > 1 or any(x.ndim != 1 for x in columns):
        raise DataError("each column of a table holds one number or label for each row, and those here do not.")
    if not all(column.dtype.kind in "biuf" for column in columns):
        columns = list(map(_objects, columns))
    axes = rows if isinstance(rows, Labels) else None, Labels.of(list(tables))
    categorical = tuple(name for name, table in tables.items() if table.categorical)
    return Table(np.stack(columns, 1) if columns else np.empty((0, 0)), axes, (), categorical)
