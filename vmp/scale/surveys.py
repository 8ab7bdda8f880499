"""Survey sampling on arrays: choosing rows evenly along an order, and raking their weights to the whole's totals."""

import math
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from scipy import sparse

FEW = 16  # columns, for a k-d tree
_MOST_TOTALS = 64  # that the weights are raked to, if products are among them
_NARROW = 1024  # totals, up to which Newton's steps are solved directly
_NEAR = 1e-4  # the squared miss, in sds of the totals, that is near enough
_NULL, _RIDGE = 1e-10, 1e-4  # of the largest eigenvalue; and what keeps weights finite where totals are out of reach


def few(features: Any, rng: np.random.Generator) -> np.ndarray:
    if features.shape[1] > FEW:
        return np.asarray(features @ rng.standard_normal((features.shape[1], FEW)))
    return features.toarray() if sparse.issparse(features) else features


def tree_order(points: np.ndarray) -> np.ndarray:
    from scipy.spatial import KDTree

    return np.asarray(KDTree(np.nan_to_num(points), leafsize=4).indices)


def draws(chances: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """How often systematic sampling draws each."""
    return np.diff(np.floor(np.concatenate([[0.0], chances.cumsum()]) + rng.random())).astype(int)


def sampled(order: np.ndarray, chances: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Increasing positions, each drawn with its chance, and spread evenly along an order."""
    return np.sort(order[draws(chances[order], rng) > 0])


def weighted(
    order: np.ndarray, weights: np.ndarray, sizes: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Some rows, each with a chance that follows its size, and their weights over those chances."""
    # The k largest are certain, and the others share what is left.
    remaining = np.sort(sizes).cumsum()[::-1][:count]
    chances = np.minimum(sizes / max((remaining / (count - np.arange(len(remaining)))).min(), 1e-300), 1.0)
    rows = sampled(order, chances, rng)
    return rows, weights[rows] / chances[rows]


# Least squares under weights


def basis(tables: list[np.ndarray], weights: np.ndarray) -> np.ndarray:
    """Orthonormal columns that span a constant and the tables' columns."""
    design = np.hstack([np.ones((len(weights), 1)), *tables])
    design[:, 1:] -= np.average(design[:, 1:], 0, weights)
    return orthonormal(design, weights)


def inner(a: np.ndarray, b: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return (a.T * weights) @ b


def orthonormal(columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A basis for their span under the weights. A second pass resolves columns that nearly repeat each other."""
    columns = columns / np.maximum(np.sqrt(weights @ np.square(columns)), 1e-300)
    for last in (False, True):
        values, vectors = np.linalg.eigh(inner(columns, columns, weights))
        kept = values > _NULL * values.max(initial=0.0) if last else slice(None)
        floor = 1e-15 * values.max(initial=1.0)
        columns = columns @ (vectors[:, kept] / np.sqrt(np.maximum(values[kept], floor)))
    return columns


def inverse_root(matrix: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.where(values > _NULL, np.maximum(values, _NULL) ** -0.5, 0.0) @ vectors.T


def with_products(basis: np.ndarray) -> np.ndarray:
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


def projected(features: Any, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    features = _of_unit_length(features, weights)[0]
    return np.asarray(features @ _solved(features, weights, features.T @ (weights[:, None] * values), 0.0, _NULL))


def _gram(full: np.ndarray, rest: Any, weights: np.ndarray) -> np.ndarray:
    """Of dense columns and then sparse ones, with the ridge."""
    root = np.sqrt(weights)
    full, rest = full * root[:, None], sparse.diags_array(root) @ rest
    across = rest.T @ full
    gram = np.block([[full.T @ full, across.T], [across, (rest.T @ rest).toarray()]])
    return gram + _RIDGE * np.eye(len(gram))


def raked(features: Any, weights: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Positive weights near those given, under which the features have the totals; or as near as Newton's steps get."""
    features, scale = _of_unit_length(features, weights)
    best, least, moves = weights, math.inf, np.zeros(len(scale))
    if is_narrow := len(scale) <= _NARROW:
        is_full = np.bincount(features.indices, minlength=len(scale)) > len(weights) / 8
        full, rest = features[:, is_full].toarray(), features[:, ~is_full]
        back = np.argsort(np.argsort(~is_full, kind="stable"))
    for _ in range(12):
        miss = scale * totals - weights @ features - _RIDGE * moves
        if not _NEAR < (size := float(miss @ miss)) < least:
            return weights if size < least else best
        best, least = weights, size
        if is_narrow:
            step = np.linalg.solve(_gram(full, rest, weights)[np.ix_(back, back)], miss)
        else:
            step = _solved(features, weights, miss[:, None], _RIDGE, 1e-3)[:, 0]
        moves += step
        weights = weights * np.exp(np.clip(features @ step, -1.0, 1.0))
    return best
