"""The ready-made models' arguments, as tables of the right rank and type."""

import inspect
import math
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import wraps
from itertools import product
from typing import Any, ParamSpec

import numpy as np
from scipy import sparse

from ..errors import DataError, about
from ..graph.data.arrays import as_array, as_numbers, at, first, gaps, require_memory
from ..graph.data.partitions import Partitions, on_all_rows
from ..graph.data.tables import Table, by_column, is_dask, read
from ..graph.factor_graph import FactorGraph
from ..graph.plates import Plate
from ..options import require_count

P = ParamSpec("P")
Builder = Callable[P, FactorGraph]
Recipes = Mapping[str, tuple[str | tuple[str, ...], Callable[..., Any]]]


def stays_lazy(
    plate: str,
    *same: str,
    labels: Collection[str] = (),
    pairs: Collection[tuple[str, str]] = (),
    recipes: Recipes = {},  # noqa: B006
    tabled: Callable[[str, Any], Any] = lambda argument, value: value,
    unless: Callable[[dict[str, Any]], bool] = lambda given: False,
    **nodes: str,
) -> Callable[[Builder[P]], Builder[P]]:
    """Lets a ready-made model take Dask data. It is built on a sample, and then given lazy arrays of all the rows.

    `nodes` names the node on `plate` that each argument becomes, unless it is one of the `same` name. An argument
    whose node has `{}` in its name holds several, by name. The sample has each value of the `labels` arguments, and
    each combination of the `pairs`. A node that is not its argument as it stands has one of the `recipes`: arguments,
    and a function of a partition of each that is given. `tabled` puts an argument in columns beforehand.
    `unless` is given the arguments by name, and says whether they must be loaded.
    """
    nodes |= {name: name for name in same}

    def decorated(build: Builder[P]) -> Builder[P]:
        @wraps(build)
        def model(*args: P.args, **options: P.kwargs) -> FactorGraph:
            if not any(_has_dask(x) for x in (*args, *options.values())):
                return build(*args, **options)
            call = inspect.signature(build).bind(*args, **options)
            if unless(call.arguments):
                return build(*args, **options)
            call.arguments.update({name: tabled(name, x) for name, x in call.arguments.items()})
            return _from_sample(build, call, plate, nodes, labels, pairs, recipes) or build(*args, **options)

        return model

    return decorated


def _has_dask(given: Any) -> bool:
    return any(map(is_dask, given.values())) if isinstance(given, dict) else is_dask(given)


def _from_sample(
    build: Any, call: Any, plate: str, nodes: dict[str, str], labels: Collection[str], pairs: Any, recipes: Recipes
) -> Any:
    """None unless the rows go by position. Those that are matched by an index must be loaded."""
    given, tables, homes = call.arguments, dict[str, Any](), dict[str, tuple[str, Any]]()
    for argument, node in nodes.items():
        own = {None: (value := given.get(argument))}
        if "{}" in node and value is not None:
            own = {x: value[x] for x in value.columns} if is_dask(value) and value.ndim == 2 else by_column(value) or {}
            given[argument] = own or value
        for key, x in own.items():
            if not is_dask(x) and (sparse.issparse(x) or read(x).axes):
                return None
            if is_dask(x) or read(x).ndim:
                tables[node.format(key)], homes[node.format(key)] = x if is_dask(x) else as_array(x), (argument, key)
    if not any(map(is_dask, tables.values())):
        return None
    whole = Partitions(tables)
    keys: Any = {(x,): math.inf for name in tables if homes[name][0] in labels for x in whole.columns(name)}
    for a, b in (pair for pair in pairs if tables.keys() >= set(pair)):
        keys |= dict.fromkeys(product(whole.columns(a), whole.columns(b)), math.inf)
    if (sample := whole.sample(keys)) is None:
        return None
    for name, (argument, key) in homes.items():
        table = read(rows := sample[name])
        if len(rows) != whole.size and is_dask(tables[name]):
            table = replace(table, whole=whole.array(name, as_numbers, table.shape[1:], float))
        (given if key is None else given[argument])[argument if key is None else key] = table
    lengths = given.pop("lengths", None)  # the sample is one sequence
    with about("a sample of the rows") if len(rows) != whole.size else nullcontext():
        g = build(*call.args, **call.kwargs)
    recipes = {**{x: (x, as_array) for x in tables}, **recipes}
    arrays = {x: whole.for_node(g[x], *recipe) for x, recipe in recipes.items() if x in g}
    return on_all_rows(g, plate, Plate(whole.size, lengths=lengths), arrays)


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


def states_of(name: str, labels: Any, **listed: Any) -> np.ndarray:
    """The states of a Categorical variable that was given as labels; or those that a keyword has `listed`."""
    name, labels = next((x for x in listed.items() if x[1] is not None), (name, labels))
    if not len(found := distinct(labels)):
        raise DataError(f"{name!r} holds no label, so its categories are unknown. Give at least one.")
    if found.dtype.kind == "f" and np.isinf(found).any():
        place = at(first(np.isinf(as_array(labels))))
        raise DataError(f"{name!r} is infinite{place}, which is no label. Correct it, or mark it missing with NaN.")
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
