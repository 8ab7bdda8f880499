"""A bounded set of weighted units that stands for many more: merge and reduce, by stratified sampling.

The units are ordered along a k-d tree, and sampled systematically. Documents, subjects and sequences all get one
weight. Plain rows each get their own, as counts: they are sampled by their leverage, and raked to the whole's totals,
each label's included (Deville and Särndal, 1992). The columns that may hold any real number are then moved a little, so
that their means and cross products are the whole's.
"""

import math
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from scipy import sparse

from ..families import Gaussian
from ..families.domains import REAL
from ..graph.expressions import Choice, Opaque, referent
from ..graph.nodes import Data, Variable, sizes
from ..graph.plates import Plate
from ..kernels.contraction.tensors import cut
from .split import Piece, Split, appended, on_piece

ROWS, NUMBERS = 4096, 2**17  # the fewest that are kept
_MOST, _NARROW = 2**20, 2  # numbers that are kept, unless the parameters need more; and the fewest that a row counts as
STRETCH = 512  # steps, into which a longer sequence is cut
_EACH = 8  # the fewest rows for each number that they must tell; and the fewest units
_MANY = 128  # numbers to tell, for which `ROWS` are enough
_WIDEST = 512  # columns of a sparse table that are moved
_FEW = 16  # columns, for a k-d tree
_MOST_TOTALS = 64  # that the weights are raked to, if products are among them
_NULL, _RIDGE = 1e-10, 1e-4  # of the largest eigenvalue; and what keeps weights finite where totals are out of reach


def can_count(split: Split) -> bool:
    """Whether the units are single rows, which may have counts."""
    if len(split.plates) > 1 or split.chained or split.over.lengths is not None:
        return False
    return not any(x.name in split.local and isinstance(x.log_density(), Opaque) for x in split.graph.factors)


def whole(split: Split) -> Piece:
    return split.piece(slice(0, split.size))


def learned(split: Split) -> list[Variable]:
    return [x for x in split.graph.variables if x.name not in split.local and not x.complete]


def _width(split: Split) -> float:
    return max(split.entries / max(split.elements, 1), 1.0)


def _to_tell(split: Split) -> float:
    """How many global numbers each need their own rows: those that rows look up, or the coefficients of one vector."""
    numbers = {x: math.prod(x.full_shape) for x in learned(split)}
    looked_up = (x for x in numbers if any(plate.name in split.looked_up for plate in x.plates))
    each = sum(numbers[x] + 3 * math.prod(sizes(x.plates)) for x in looked_up)
    vectors = (x.shape[0] for x in numbers if isinstance(x.family, Gaussian) and x.shape)
    return max(each, sum(numbers.values()) / _width(split), 1, *vectors)


def room(split: Split) -> int:
    """The elements to keep."""
    width, count = _width(split), _to_tell(split)
    wanted = max(ROWS, ROWS * count / _MANY, NUMBERS / max(width, _NARROW))
    return int(max(min(wanted, _MOST / width), _EACH * count))


# Units of one weight


def thinned(split: Split, older: Piece | None, weight: float, rng: np.random.Generator) -> tuple[Piece, float]:
    """A sample of the split's units and of `older` ones, which each stand for `weight`; and its own units' weight."""
    piece, first = whole(split), 0
    if split.chained:
        lengths = [np.diff(np.linspace(0, n, max(n // STRETCH, 1) + 1, dtype=int)) for n in np.diff(split.over.starts)]
        piece[split.over.name] = Plate(split.over.size, lengths=np.concatenate(lengths))
    both = own = split_of(piece, split)
    if older is not None:
        both = split_of(appended(older, own), split)
        first = both.size - own.size
    weights = np.where(np.arange(both.size) < first, weight, 1.0)
    elements = weight * (both.elements - own.elements) + own.elements
    weight = max(weight, min(elements / room(both), weights.sum() / _EACH))
    return both.piece(_sampled(_tree_order(_points(both, rng)), weights / weight, rng)), weight


def split_of(rows: Piece, like: Split) -> Split:
    return Split(on_piece(like.graph, rows), like.over.name)


def _points(split: Split, rng: np.random.Generator) -> np.ndarray:
    """(units, few): each unit's mean of its rows' features, or of a random projection of them."""
    parts = [np.zeros((split.size, 1))]
    for node, table in _tables(whole(split), split).items():
        if node not in split.lookups:
            plate = split.home(node)[1]
            members = sparse.diags_array(plate.copies) @ _indicators(split._units(plate), split.size)
            features = _few(_features(table, node in _indices(split)), rng)
            means = members.T @ features / np.maximum(members.sum(0), 1e-300)[:, None]
            parts.append((means - means.mean(0)) / np.maximum(features.std(0), 1e-300))
    return _few(np.hstack(parts), rng)


def _few(features: Any, rng: np.random.Generator) -> np.ndarray:
    if features.shape[1] > _FEW:
        return np.asarray(features @ rng.standard_normal((features.shape[1], _FEW)))
    return features.toarray() if sparse.issparse(features) else features


def _tree_order(points: np.ndarray) -> np.ndarray:
    from scipy.spatial import KDTree

    return np.asarray(KDTree(np.nan_to_num(points), leafsize=4).indices)


def _sampled(order: np.ndarray, chances: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Increasing positions, each drawn with its chance, and spread evenly along an order."""
    passed = np.floor(np.concatenate([[0.0], chances[order].cumsum()]) + rng.random())
    return np.sort(order[np.diff(passed) > 0])


# Rows with counts


def reduced(split: Split, rng: np.random.Generator, match: bool) -> Piece:
    """About `room` weighted rows in place of the split's. With `match`, they have its first and second moments."""
    piece, weights, indices = whole(split), split.over.copies, _indices(split)
    if not match:
        return _rows_of(piece, split, *_weighted(_tree_order(_points(split, rng)), weights, weights, room(split), rng))
    narrow = (x.name for x in split.arrays if isinstance(x, Data) and sparse.issparse(piece[x.name]))
    piece |= {name: piece[name].toarray() for name in narrow if piece[name].shape[1] <= _WIDEST}  # such as indicators
    tables, empty = _tables(piece, split), np.empty((split.size, 0))
    free = [x for x, table in tables.items() if x not in indices and not sparse.issparse(table) and _is_free(x, split)]
    fixed = {node: _features(x, node in indices) for node, x in tables.items() if node not in free}
    dense = [x for x in fixed.values() if not sparse.issparse(x)]
    basis = _orthonormal(_standardized(np.hstack([np.ones((split.size, 1)), *dense]), weights), weights)
    design = sparse.hstack([sparse.csr_array(basis), *filter(sparse.issparse, fixed.values())], "csr")
    cells = sparse.hstack([sparse.csr_array(empty), *_by_response(fixed)], "csr")
    totals, squares = sparse.hstack([sparse.csr_array(_with_products(basis)), cells], "csr"), cells.power(2)
    values = np.hstack([empty, *(tables[node] for node in free)]).astype(float)
    fitted = _projected(design, weights, values)
    spread = _orthonormal(values - fitted, weights)

    leverage = np.square(basis).sum(1) + np.square(spread).sum(1) + squares @ (1 / (weights @ squares + 1e-300))
    order = _tree_order(np.hstack([_few(10 * basis, rng), _few(spread, rng)]))
    for labels in sorted((x for node, x in fixed.items() if node in indices), key=lambda x: x.shape[1]):
        order = order[np.argsort(labels.indices[labels.indptr[:-1]][order], kind="stable")]
    leverage += np.average(leverage, weights=weights)
    rows, kept = _weighted(order, weights, weights * leverage, room(split), rng)
    kept = _raked(totals[rows], kept, weights @ totals)
    kept *= weights.sum() / kept.sum()
    rest = spread[rows] - _projected(design[rows], kept, spread[rows])
    moved = fitted[rows] + rest @ _inverse_root(_inner(rest, rest, kept)) @ _inner(spread, values - fitted, weights)
    result = _rows_of(piece, split, rows, kept)
    for node, columns in zip(free, np.split(moved, np.cumsum([tables[node].shape[1] for node in free]), 1)):
        axis = split.home(node)[0]
        result[node.name] = np.moveaxis(columns.reshape(np.moveaxis(result[node.name], axis, 0).shape), 0, axis)
    return result


def _weighted(
    order: np.ndarray, weights: np.ndarray, sizes: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Some rows, each with a chance that follows its size, and their weights over those chances."""
    # The k largest are certain, and the others share what is left.
    remaining = np.sort(sizes).cumsum()[::-1][:count]
    chances = np.minimum(sizes / max((remaining / (count - np.arange(len(remaining)))).min(), 1e-300), 1.0)
    rows = _sampled(order, chances, rng)
    return rows, weights[rows] / chances[rows]


def _rows_of(piece: Piece, split: Split, rows: np.ndarray, weights: np.ndarray) -> Piece:
    arrays = {node.name: cut(piece[node.name], split.home(node)[0], rows) for node in split.arrays}
    return {split.over.name: Plate(len(rows), weights), **arrays}


def _by_response(fixed: dict[Any, Any]) -> list[Any]:
    """The sparse features, and each times the responses, if those are few: their totals are a regression's X'y."""
    responses = [x for node, x in fixed.items() if isinstance(node, Variable)]
    columns = [] if sum(x.shape[1] for x in responses) > _FEW else responses
    scales = [column for x in columns for column in (x.toarray() if sparse.issparse(x) else x).T]
    covariates = [x for node, x in fixed.items() if sparse.issparse(x) and isinstance(node, Data)]
    products = (sparse.diags_array(1.0 * scale) @ x for x in covariates for scale in scales)
    return [*filter(sparse.issparse, fixed.values()), *products]


def _is_free(node: Data | Variable, split: Split) -> bool:
    """Whether any real numbers would do in its place."""
    if not (node.complete and node.family.support is REAL if isinstance(node, Variable) else node.finite):
        return False
    factors = (x.factor for x in split.graph.factors)
    ports = (x.ports[name] for x in factors for name, argument in x.arguments.items() if node in argument.walk())
    return all(port.domain is REAL for port in ports)


# Features


def _indices(split: Split) -> set[Any]:
    """The arrays that hold labels or states."""
    chosen = {referent(x) for _, part in split.parts if isinstance(part, Choice) for x in part.children[1:]}
    return {x for x in split.arrays if x in chosen or getattr(getattr(x, "family", None), "states", 0) > 2}


def _tables(piece: Piece, split: Split) -> dict[Any, Any]:
    """(rows, columns) for each array."""

    def by_row(values: Any, axis: int) -> Any:
        if sparse.issparse(values):
            return sparse.csr_array(values.T if axis else values)
        return np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)

    return {node: by_row(piece[node.name], split.home(node)[0]) for node in split.arrays}


def _features(table: Any, labels: bool) -> Any:
    """(rows, columns) of numbers: a sparse indicator for each label, or the values and an indicator for any gaps."""
    if sparse.issparse(table) and not labels:
        return table.astype(float)
    if labels or table.dtype.kind not in "biuf":
        columns = (table.toarray() if sparse.issparse(table) else table).T
        return sparse.hstack([_indicators(_numbered(column)) for column in columns], "csr")
    gaps = ~np.isfinite(table)
    return np.hstack([np.where(gaps, 0.0, table), gaps[:, gaps.any(0)]]) if gaps.any() else table.astype(float)


def _numbered(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind != "O":
        return np.unique(labels, return_inverse=True)[1]
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(label, len(numbers)) for label in labels.tolist()])


def _indicators(codes: np.ndarray, count: int = 0) -> Any:
    shape = len(codes), max(count, codes.max(initial=0) + 1)
    return sparse.csr_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1)), shape)


# Least squares under weights


def _standardized(design: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Its first column, of ones, stays."""
    design[:, 1:] -= np.average(design[:, 1:], 0, weights)
    return design / np.maximum(np.sqrt(np.average(np.square(design), 0, weights)), 1e-300)


def _inner(a: np.ndarray, b: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return (a.T * weights) @ b


def _orthonormal(columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A basis for their span under the weights. A second pass resolves columns that nearly repeat each other."""
    columns = columns / np.maximum(np.sqrt(weights @ np.square(columns)), 1e-300)
    for last in (False, True):
        values, vectors = np.linalg.eigh(_inner(columns, columns, weights))
        kept = values > _NULL * values.max(initial=0.0) if last else slice(None)
        floor = 1e-15 * values.max(initial=1.0)
        columns = columns @ (vectors[:, kept] / np.sqrt(np.maximum(values[kept], floor)))
    return columns


def _inverse_root(matrix: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.where(values > _NULL, np.maximum(values, _NULL) ** -0.5, 0.0) @ vectors.T


def _with_products(basis: np.ndarray) -> np.ndarray:
    """The products of its columns, which span the columns too, if they are few."""
    if math.comb(basis.shape[1] + 1, 2) > _MOST_TOTALS:
        return basis
    left, right = zip(*combinations_with_replacement(range(basis.shape[1]), 2))
    return basis[:, left] * basis[:, right]


def _of_unit_length(features: Any, weights: np.ndarray) -> tuple[Any, np.ndarray]:
    """Sparse features, and what each was multiplied by: 0 for one that these rows lack."""
    lengths = np.sqrt(weights @ features.power(2))
    scale = np.divide(1, lengths, out=np.zeros(len(lengths)), where=lengths > 0)
    return features @ sparse.diags_array(scale), scale


def _solved(features: Any, weights: np.ndarray, targets: np.ndarray, ridge: float, tol: float) -> np.ndarray:
    """The normal equations for each target, by conjugate gradients: crossed labels would fill a factor."""
    from scipy.sparse.linalg import LinearOperator, cg

    back, size = (features.T @ sparse.diags_array(weights)).tocsr(), features.shape[1]
    gram = LinearOperator((size, size), lambda x: back @ (features @ x) + ridge * x, dtype=float)
    return np.array([cg(gram, x, rtol=tol, maxiter=100)[0] for x in targets.T]).reshape(-1, size).T


def _projected(features: Any, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    features = _of_unit_length(features, weights)[0]
    return np.asarray(features @ _solved(features, weights, features.T @ (weights[:, None] * values), 0.0, _NULL))


def _raked(features: Any, weights: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Positive weights near those given, under which the features have the totals; or as near as Newton's steps get."""
    features, scale = _of_unit_length(features, weights)
    best, least, moves = weights, math.inf, np.zeros(len(scale))
    for _ in range(12):
        miss = scale * totals - weights @ features - _RIDGE * moves
        if not 1e-12 < (size := float(miss @ miss)) < least:
            return weights if size < least else best
        best, least = weights, size
        step = _solved(features, weights, miss[:, None], _RIDGE, 1e-3)[:, 0]
        moves += step
        weights = weights * np.exp(np.clip(features @ step, -1.0, 1.0))
    return best
