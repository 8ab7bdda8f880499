"""The closed set of steps that turn a table's columns into a model's inputs.

A recipe is a list, `[step, *arguments]`, of names, numbers, arrays and other recipes. It is data, so a file can hold it
and replay it on another table with no code run.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np
from scipy import sparse, special

from ...errors import DataError
from ...kernels.threads import split
from ..data.labels import Labels, listed
from ..named_functions import function_named
from .columns import Coded, Column, Columns, coded

Recipe = list[Any]
Block = Any  # (rows, columns), dense or CSR


class NewLevels(DataError):
    """A factor has levels that the design lacks."""


def columns_in(recipe: Any) -> Iterator[str]:
    if isinstance(recipe, list) and recipe[0] == "column":
        yield recipe[1]
    elif isinstance(recipe, list):
        yield from (name for part in recipe for name in columns_in(part))


def require_known_steps(recipe: Any) -> None:
    if isinstance(recipe, list):
        if recipe[0] not in STEPS or (recipe[0] == "apply" and function_named(recipe[1]) is None):
            raise ValueError("a step of the design is of no known kind")
        for part in recipe:
            require_known_steps(part)


class Evaluator:
    """Runs recipes on the loaded columns, each once."""

    def __init__(self, columns: Columns) -> None:
        self.columns, self._done = columns, dict[int, tuple[Recipe, Any]]()

    def __call__(self, recipe: Recipe) -> Any:
        if id(recipe) not in self._done:
            step, *arguments = recipe
            with np.errstate(all="ignore"):
                self._done[id(recipe)] = recipe, STEPS[step](self, *arguments)
        return self._done[id(recipe)][1]

    def numbers(self, recipe: Recipe) -> np.ndarray:
        """As float64, with one row for each of the table's."""
        if isinstance(values := self(recipe), Coded) or np.asarray(values).dtype.kind not in "biuf":
            name = next(columns_in(recipe), values)
            if isinstance(values, Coded | str):
                raise DataError(f"{name!r} holds labels where numbers are needed. If they are numbers, cast them.")
            raise DataError(f"{name!r} holds dates or times. Give them as numbers, such as the days since the first.")
        values = np.asarray(values, dtype=np.float64)
        return values if values.ndim else np.full(len(self.columns), values)


def _apply(run: Evaluator, name: str, *operands: Recipe) -> np.ndarray:
    return function_named(name)(*map(run.numbers, operands)).astype(np.float64, copy=False)


def _finite(run: Evaluator, recipe: Recipe, label: str, may_lack: bool = False) -> np.ndarray:
    """With `may_lack`, a row is NaN where a column that it reads has a gap."""
    bad = ~np.isfinite(values := run.numbers(recipe))
    if bad.any() and may_lack:
        gaps = np.any([run.columns.gaps(name) for name in columns_in(recipe)], axis=0)
        values, bad = np.where(gaps, np.nan, values), bad & ~gaps
    if bad.any():
        rows = run.columns.where(bad.reshape(len(bad), -1).any(1))
        raise DataError(f"{label!r} is {values[bad][0]} in {rows}. Correct or drop those rows.")
    return values


def _is_in(run: Evaluator, recipe: Recipe, wanted: tuple[Any, ...]) -> np.ndarray:
    column = coded(run(recipe))
    return np.append(Labels.of(wanted).find(Labels(column.levels)) >= 0, np.nan)[column.codes]


def _where(run: Evaluator, *operands: Recipe) -> np.ndarray:
    condition, chosen, other = map(run.numbers, operands)
    return np.where(np.isnan(condition), np.nan, np.where(condition != 0, chosen, other))


def _piecewise(run: Evaluator, recipe: Recipe, breaks: np.ndarray, coefficients: np.ndarray, periodic: bool) -> Any:
    """(rows, functions) of piecewise polynomials, as SciPy's `PPoly` states them."""
    from scipy.interpolate import PPoly

    return PPoly(coefficients, breaks, "periodic" if periodic else True)(run.numbers(recipe))


def thin_plates(points: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """(rows, knots + 3) for points (rows, 2): r² log r from each knot, and then a plane."""
    squares = np.square(points[:, :1] - knots[:, 0]) + np.square(points[:, 1:] - knots[:, 1])
    return np.hstack([special.xlogy(squares / 2, squares), np.ones((len(points), 1)), points])


def _surface(run: Evaluator, first: Recipe, second: Recipe, knots: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    return thin_plates(np.stack([run.numbers(first), run.numbers(second)], 1), knots) @ coefficients


def _labels(run: Evaluator, recipe: Recipe) -> Coded:
    column: Column = run(recipe)
    return coded(column if isinstance(column, Coded) else np.broadcast_to(column, len(run.columns)))


def _factor(run: Evaluator, recipe: Recipe, levels: np.ndarray, label: str) -> Coded:
    """Among the fitted levels."""
    column = run(recipe)
    positions = Labels(levels).find(Labels(column.levels))
    if (positions < 0).any() and (unseen := np.append(positions < 0, False)[column.codes]).any():
        raise NewLevels(
            f"{label!r} has the new levels {listed(column.levels[np.unique(column.codes[unseen])])} in "
            f"{run.columns.where(unseen)}, and the model has {listed(levels, 12)}. Drop those rows; or, to predict "
            "for new levels, fit it as a grouping, with (1 | name), or list them all, with C(name, levels=[...])."
        )
    return column.among(levels, positions)


def _states(run: Evaluator, recipe: Recipe) -> np.ndarray:
    """Labels, with None where missing."""
    column = run(recipe)
    return np.append(column.levels.astype(object), np.array([None]))[column.codes]


def _combined(run: Evaluator, *recipes: Recipe) -> Coded:
    """The combinations of some labels that occur, as tuples."""
    first, *others = map(run, recipes)
    if not others:
        return first.used()
    codes, keys = first.codes, [(x,) for x in first.levels.tolist()]
    for other in others:
        pairs, labels = coded(codes.astype(np.int64) * len(other.levels) + other.codes), other.levels.tolist()
        codes, keys = pairs.codes, [(*keys[x // len(labels)], labels[x % len(labels)]) for x in pairs.levels.tolist()]
    return Coded(codes, np.fromiter(keys, object, len(keys)))


def _contrasts(run: Evaluator, recipe: Recipe, coding: Any) -> Block:
    """Each row's own row of `coding`, which is (levels, columns)."""
    if isinstance(coding, np.ndarray):
        return coding.T.take(run(recipe).codes, 1).T
    table, codes = sparse.csr_array(coding), run(recipe).codes
    if not table.shape[1] or np.diff(table.indptr).max(initial=0) > 1:
        return table[codes]
    # A reference level keeps a stored zero, since rows of one length are quicker to join and to multiply.
    columns, values = np.zeros(table.shape[0], np.int32), np.zeros(table.shape[0])
    columns[filled := np.diff(table.indptr) > 0], values[filled] = table.indices, table.data
    entries = values.take(codes), columns.take(codes), np.arange(len(codes) + 1, dtype=np.int32)
    return sparse.csr_array(entries, (len(codes), table.shape[1]))


def _as_sparse(block: Block) -> sparse.csr_array:
    if sparse.issparse(block):
        return block
    rows, width = block.shape
    kind = np.int32 if block.size < 2**31 else np.int64
    entries = block.ravel(), np.tile(np.arange(width, dtype=kind), rows), np.arange(rows + 1, dtype=kind) * width
    return sparse.csr_array(entries, block.shape)


def by_row(left: Block, right: Block) -> Block:
    """Every product of a column of each. Those of `left` vary fastest, as in R."""
    shape = left.shape[0], left.shape[1] * right.shape[1]
    if not sparse.issparse(left) and not sparse.issparse(right):
        return (right.T[:, None] * left.T).reshape(shape[::-1]).T
    a, b = _as_sparse(left), _as_sparse(right)
    counts = np.diff(a.indptr) * np.diff(b.indptr)
    starts, rows = np.append(0, np.cumsum(counts)), np.repeat(np.arange(shape[0]), counts)
    outer, inner = np.divmod(np.arange(starts[-1]) - starts[rows], np.diff(a.indptr)[rows])
    i, j = a.indptr[rows] + inner, b.indptr[rows] + outer
    return sparse.csr_array((a.data[i] * b.data[j], b.indices[j] * a.shape[1] + a.indices[i], starts), shape)


def _product(run: Evaluator, *recipes: Recipe) -> Block:
    return reduce(by_row, (x[:, None] if x.ndim == 1 else x for x in map(run, recipes)))


def _side_by_side(blocks: list[sparse.csr_array]) -> sparse.csr_array:
    """`sparse.hstack`, without its copies where each block's rows have one length."""
    rows = blocks[0].shape[0]
    lengths = [x.nnz // max(rows, 1) for x in blocks]
    if not 0 < rows * sum(lengths) < 2**31 or any((np.diff(x.indptr) != n).any() for x, n in zip(blocks, lengths)):
        return sparse.hstack(blocks, format="csr")
    values, columns = (np.empty((rows, sum(lengths)), kind) for kind in (float, np.int32))
    for tile in split(rows, values.size >> 15):  # which stays in the cache while its columns are written
        start = width = 0
        for block, length in zip(blocks, lengths):
            own = tile, slice(start, start := start + length)
            values[own] = block.data.reshape(rows, length)[tile]
            np.add(block.indices.reshape(rows, length)[tile], width, out=columns[own], casting="unsafe")
            width += block.shape[1]
    pointers = np.arange(0, values.size + 1, start, dtype=np.int32)
    return sparse.csr_array((values.ravel(), columns.ravel(), pointers), (rows, width))


def _matrix(run: Evaluator, is_sparse: bool, *recipes: Recipe) -> Block:
    blocks = list(map(run, recipes))
    if is_sparse:
        return _side_by_side(list(map(_as_sparse, blocks)))
    # By columns: each is then one copy, and products with a narrow matrix run along long rows.
    matrix = np.empty((len(run.columns), sum(x.shape[1] for x in blocks)), order="F")
    return np.concatenate([x.toarray() if sparse.issparse(x) else x for x in blocks], 1, out=matrix)


STEPS: dict[str, Callable[..., Any]] = {
    "column": lambda run, name: run.columns[name],
    "value": lambda run, value: value,
    "apply": _apply,
    "finite": _finite,
    "is in": _is_in,
    "where": _where,
    "piecewise": _piecewise,
    "surface": _surface,
    "labels": _labels,
    "factor": _factor,
    "states": _states,
    "combined": _combined,
    "contrasts": _contrasts,
    "product": _product,
    "matrix": _matrix,
    "only": lambda run, recipe: run(recipe)[:, 0],
}
