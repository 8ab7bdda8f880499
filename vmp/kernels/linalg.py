"""Batches of symmetric positive definite matrices."""

import math
from contextlib import suppress
from functools import lru_cache

import numpy as np
from scipy.linalg import lapack

from . import device

_CALL = 2048  # work, in elementwise operations, that NumPy spends on each matrix however small it is
_ENTRY = 256  # and on each of its entries
_FEW = 4096  # entries
_WIDE = 24  # from this order on, LAPACK's time dwarfs a Python loop's
_BATCHED = 64  # and from this one, LAPACK beats vectorising across many matrices


@lru_cache(maxsize=64)
def _bands(count: int, order: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For a block-diagonal matrix in LAPACK's band storage: each entry's flat position in the blocks, whether it has
    one, and an identity for each block."""
    column, below = np.indices((order, order))
    inside = column + below < order
    positions = order * order * np.arange(count)[:, None, None] + np.where(inside, (column + below) * order + column, 0)
    return positions.reshape(-1, order), np.tile(inside * 1.0, (count, 1)), np.tile(np.eye(order), count).T


def _invert_few(matrices: np.ndarray, count: int, order: int) -> tuple[np.ndarray, np.ndarray] | None:
    """As one band matrix, in two calls. None unless all are positive definite."""
    positions, inside, identities = _bands(count, order)
    root, failed = lapack.dpbtrf((matrices.take(positions) * inside).T, 1, order, 1)
    if failed or not math.isfinite(root[0, -1]):  # a NaN spreads down the band
        return None
    halves = lapack.dtbtrs(root, identities, "L")[0].reshape(matrices.shape)
    return halves.mT @ halves, 2 * np.add.reduce(np.log(root[0]).reshape(matrices.shape[:-1]), -1)


def _invert_one(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The inverse and the log pivots (D,), or None if it is not positive definite."""
    root, failed = lapack.dpotrf(matrix, lower=True)
    if failed:
        return None
    half = lapack.dtrtri(root, lower=True)[0]
    return half.T.dot(half), 2 * np.log(root.diagonal())


def invert(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Inverses (..., D, D) and log determinants (...) of (..., D, D); NaN where not positive definite."""
    *batch, order, _ = matrices.shape
    count = math.prod(batch)
    many = count * _CALL >= device.COMPILED
    if 0 < count * order * order <= _FEW and order < _WIDE and not many:
        if found := _invert_few(np.asarray(matrices), count, order):
            return found
    elif order < _BATCHED and device.repays_compiling(matrices, count * max(_CALL, _ENTRY * order * order)):
        from .batched_inverse import invert_many

        inverse, logdet = invert_many(matrices.reshape(count, order, order))
        return inverse.reshape(matrices.shape), logdet.reshape(batch)
    elif count > 1 and (order < _WIDE or (many and isinstance(matrices, device.Resident))):
        with suppress(np.linalg.LinAlgError):  # the loop below finds which ones
            roots = np.linalg.cholesky(matrices)
            halves = np.linalg.inv(roots)
            return halves.mT @ halves, 2 * np.log(diagonal(roots)).sum(-1)
    matrices = np.asarray(matrices)
    if not batch and (found := _invert_one(matrices)):
        return found[0], np.asarray(found[1].sum())
    inverse, logdet = np.full(matrices.shape, np.nan), np.full(batch, np.nan)
    for position in np.ndindex(*batch):
        if found := _invert_one(matrices[position]):
            inverse[position], logdet[position] = found[0], found[1].sum()
    return inverse, logdet


def apply(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """(..., C, D) times (..., D). A matrix that all vectors share makes one matrix product."""
    *batch, height, width = matrices.shape
    if matrices.size == height * width and vectors.ndim > len(batch):
        product = matrices.reshape(height, width) @ vectors.reshape(-1, width).T
        return product.T.reshape(*vectors.shape[:-1], height)
    return np.einsum("...ij,...j->...i", matrices, vectors)


@lru_cache(maxsize=64)
def _ones(size: int) -> np.ndarray:
    return np.ones(size)


def sum_rows(rows: np.ndarray) -> np.ndarray:
    """(..., D) to (...), several times faster than `sum`."""
    size = rows.shape[-1]
    return rows @ (_ones(size) if size <= _FEW else np.ones(size))


def outer(vectors: np.ndarray) -> np.ndarray:
    """(..., D) to (..., D, D)."""
    return vectors[..., :, None] * vectors[..., None, :]


def diagonal(matrices: np.ndarray) -> np.ndarray:
    """(..., D, D) to (..., D)."""
    return matrices.diagonal(0, -2, -1)
