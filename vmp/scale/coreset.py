"""A bounded set of weighted rows that stands for many more: merge and reduce, by stratified sampling.

The rows are ordered along a k-d tree, and sampled systematically in proportion to their weights and leverage. The
weights are then raked to the whole's totals (Deville and Särndal, 1992), and the columns that may hold any real number
are moved a little, so that their means and cross products are the whole's. A linear Gaussian model reads nothing else.
"""

import math
from itertools import combinations_with_replacement

import numpy as np
from scipy import sparse

from ..families.domains import REAL
from ..graph.expressions import Choice, Opaque, referent
from ..graph.nodes import Data, Variable
from ..graph.plates import Plate
from ..kernels.contraction.tensors import cut
from .split import Piece, Split

ROWS = 4096  # that are kept
_WIDEST = 512  # numbers in a row
_MOST_LABELS = 256  # that the rows look up; with more, each would have too few rows
_MOST_TOTALS = 160  # that the weights are raked to, if products are among them
_NULL = 1e-10  # of the largest eigenvalue


def can_reduce(split: Split) -> bool:
    """Whether the rows are independent given the global variables, may have counts, and are narrow."""
    if not ROWS or len(split.plates) > 1 or split.chained or split.over.lengths is not None or not split.arrays:
        return False
    boxes = (x for x in split.graph.factors if x.name in split.local and isinstance(x.log_density(), Opaque))
    labels = sum(plate.size for index, plate in dict.fromkeys(split.indices) if index.name in split.local)
    counts = any(isinstance(node, Variable) and sparse.issparse(x) for node, x in split.sources.items())
    narrow = sum(math.prod(x.shape) for x in split.sources.values()) <= _WIDEST * max(split.size, 1)
    return narrow and not counts and not any(boxes) and labels <= _MOST_LABELS


def weights_of(plate: Plate) -> np.ndarray:
    return np.ones(plate.size) if plate.counts is None else plate.counts


def reduced(split: Split, rng: np.random.Generator, match: bool) -> Piece:
    """About `ROWS` weighted rows in place of the split's. With `match`, they have its first and second moments."""
    piece, weights = split.piece(slice(0, split.size)), weights_of(split.over)
    piece |= {name: x.toarray() for name, x in piece.items() if sparse.issparse(x)}  # such as a formula's indicators
    indices = {referent(x) for _, part in split.parts if isinstance(part, Choice) for x in part.children[1:]}
    tables = {node: _by_row(piece[node.name], split.home(node)[0]) for node in split.arrays}
    free = [node for node in tables if match and node not in indices and _is_free(node, split)]
    fixed = [_features(x, node in indices and x.shape[1] == 1) for node, x in tables.items() if node not in free]
    design = _standardized(np.hstack([np.ones((split.size, 1)), *fixed]), weights)
    if not match:
        rows, kept = _sampled(design, weights, weights, rng)
        return _rows_of(piece, split, rows, kept)
    basis = _orthonormal(design, weights)
    values = np.hstack([np.empty((split.size, 0)), *(tables[node] for node in free)]).astype(float)
    fitted = basis @ _inner(basis, values, weights)
    spread = _orthonormal(values - fitted, weights)
    leverage = np.square(basis).sum(1) + np.square(spread).sum(1)
    sizes = weights * (leverage + np.average(leverage, weights=weights))
    rows, kept = _sampled(np.hstack([10 * basis, spread]), weights, sizes, rng)
    totals = _with_products(basis)
    kept = _raked(totals[rows], kept, weights @ totals)
    kept *= weights.sum() / kept.sum()
    own = _orthonormal(basis[rows], kept)
    rest = spread[rows] - own @ _inner(own, spread[rows], kept)
    moved = fitted[rows] + rest @ _inverse_root(_inner(rest, rest, kept)) @ _inner(spread, values - fitted, weights)
    result = _rows_of(piece, split, rows, kept)
    for node, columns in zip(free, np.split(moved, np.cumsum([tables[node].shape[1] for node in free]), 1)):
        axis = split.home(node)[0]
        result[node.name] = np.moveaxis(columns.reshape(np.moveaxis(result[node.name], axis, 0).shape), 0, axis)
    return result


def _rows_of(piece: Piece, split: Split, rows: np.ndarray, weights: np.ndarray) -> Piece:
    arrays = {node.name: cut(piece[node.name], split.home(node)[0], rows) for node in split.arrays}
    return {split.over.name: Plate(len(rows), weights), **arrays}


def _by_row(values: np.ndarray, axis: int) -> np.ndarray:
    return np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)


def _is_free(node: Data | Variable, split: Split) -> bool:
    """Whether any real numbers would do in its place."""
    if not (node.complete and node.family.support is REAL if isinstance(node, Variable) else node.finite):
        return False
    factors = (x.factor for x in split.graph.factors)
    ports = (x.ports[name] for x in factors for name, argument in x.arguments.items() if node in argument.walk())
    return all(port.domain is REAL for port in ports)


def _features(table: np.ndarray, labels: bool) -> np.ndarray:
    """(rows, columns) of numbers: an indicator for each label, or the values and an indicator for any gaps."""
    if labels or table.dtype.kind not in "biuf":
        codes: dict[object, int] = {}
        numbers = np.array([codes.setdefault(tuple(row), len(codes)) for row in table.tolist()])
        return np.equal.outer(numbers, np.arange(min(len(codes), _MOST_LABELS))).astype(float)
    gaps = ~np.isfinite(table)
    return np.hstack([np.where(gaps, 0.0, table), gaps[:, gaps.any(0)]]) if gaps.any() else table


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


def _sampled(
    points: np.ndarray, weights: np.ndarray, sizes: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Some rows, each with a chance that follows its size, and their weights over those chances."""
    from scipy.spatial import KDTree

    descending = np.sort(sizes)[::-1]
    # The k largest are certain, and the others share what is left.
    thresholds = descending[::-1].cumsum()[::-1][:ROWS] / np.arange(ROWS, 0, -1)
    chances = np.minimum(sizes / max(thresholds.min(), 1e-300), 1.0)
    order = KDTree(points, leafsize=4).indices
    passed = np.floor(np.concatenate([[0.0], chances[order].cumsum()]) + rng.random())
    rows = np.sort(order[np.diff(passed) > 0])
    return rows, weights[rows] / chances[rows]


def _raked(features: np.ndarray, weights: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Positive weights near those given, under which the features have the totals; or as near as Newton's steps get."""
    scale = np.maximum(np.sqrt(weights @ np.square(features)), 1e-300)
    features, totals, best, least = features / scale, totals / scale, weights, math.inf
    for _ in range(20):
        miss = totals - weights @ features
        if not (size := float(miss @ miss)) < least:
            break
        best, least = weights, size
        step = np.linalg.pinv(_inner(features, features, weights), _NULL, hermitian=True) @ miss
        weights = weights * np.exp(np.clip(features @ step, -1.0, 1.0))
    return best
