"""One side of a sparse matrix factorisation, updated and summed for the other side without being stored.

An element's statistics are the packed lower triangle of the outer product of (vector, s), and then (vector, s) itself,
which each rating weighs by its residual. Both parts are padded to whole SIMD vectors. s multiplies the other side's
bias, and is 1 in the sums.
"""

from functools import cache

import numpy as np
from numba import uint64

from .. import simd
from ..compiled import inlined, kernel, plain
from ..simd import LANES


def statistics(vectors: np.ndarray, covariances: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(N, width), from the means (N, rank + 1) and covariances (N, rank + 1, rank + 1) of (vector, s), and weights."""
    count, rank = len(vectors), vectors.shape[1] - 1
    size = (rank + 1) * (rank + 2) // 2
    linear = size + -size % LANES
    table = _zeros(count * (linear + rank + 1 + -(rank + 1) % LANES)).reshape(count, -1)
    _fill(table, plain(vectors), plain(covariances), weights, linear)
    return table


def unpacked(sums: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """The two parts of some statistics, (N, rank + 1, rank + 1) and (N, rank + 1)."""
    size = (rank + 1) * (rank + 2) // 2
    return sums[:, positions(rank + 1)], sums[:, size + -size % LANES :][:, : rank + 1]


@cache
def positions(order: int) -> np.ndarray:
    """Of each entry of a symmetric matrix in its packed lower triangle."""
    larger, smaller = (pick.outer(np.arange(order), np.arange(order)) for pick in (np.maximum, np.minimum))
    return larger * (larger + 1) // 2 + smaller


@kernel
def _zeros(length: int) -> np.ndarray:
    return simd.scratch(length)


@kernel
def _fill(table: np.ndarray, vectors: np.ndarray, covariances: np.ndarray, weights: np.ndarray, linear: int) -> None:
    for n, weight in enumerate(weights):
        row = table[n]
        for i in range(vectors.shape[1]):
            row[linear + i] = weight * vectors[n, i]
            for j in range(i + 1):
                row[i * (i + 1) // 2 + j] = weight * (vectors[n, i] * vectors[n, j] + covariances[n, i, j])


@inlined
def _at(i: int, j: int) -> int:
    return LANES * (max(i, j) * (max(i, j) + 1) // 2 + min(i, j))


@inlined
def _eliminate(work: np.ndarray, column: np.ndarray, rank: int, pivots: np.ndarray) -> None:
    """Gauss-Jordan sweeps of the first `rank` pivots, on a packed matrix of order `rank + 2` in each lane."""
    for k in range(rank):
        pivot = simd.load(work, _at(k, k))
        simd.store(pivots, k * LANES, pivot)
        scale = simd.divide(simd.splat(-1.0), pivot)
        simd.store(work, _at(k, k), simd.splat(-1.0))  # with the column zeroed, one rank-one update does it all
        for i in range(rank + 2):
            simd.store(column, i * LANES, simd.load(work, _at(i, k)))
            simd.store(work, _at(i, k), simd.splat(0.0))
        place = 0
        for i in range(rank + 2):
            weight = simd.multiply(simd.load(column, i * LANES), scale)
            for j in range(i + 1):
                simd.store(work, place, simd.multiply_add(weight, simd.load(column, j * LANES), simd.load(work, place)))
                place += LANES


@kernel
def update_and_sum(
    ends: np.ndarray,
    others: np.ndarray,
    ratings: np.ndarray,
    table: np.ndarray,
    offsets: np.ndarray,
    prior: np.ndarray,
    variance: float,
    rank: int,
    means: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, float]:
    """Updates the elements whose ratings are `ends[n]` to `ends[n + 1]`, and writes their `means` (N, rank + 1).

    `table` (M, width) has the other side's statistics and `offsets` (M,) its biases. `prior` is a packed precision,
    times the noise's `variance`. The bias is last, and apart from the vector in q.

    Returns the statistics summed for each of the others (M, width); the packed sum of the covariances; and the log
    determinant of the vectors' precisions over the noise's.
    """
    size, width = (rank + 1) * (rank + 2) // 2, table.shape[1]
    linear = -(-size // LANES) * LANES
    sums, rows = simd.scratch(table.size), simd.scratch(LANES * width)
    work, spread = simd.scratch(LANES * (size + rank + 2)), simd.scratch(LANES * size)
    column, pivots, mean = (
        simd.scratch(LANES * (rank + 2)),
        simd.scratch(LANES * rank),
        simd.scratch(LANES * (rank + 1)),
    )
    logdet, product = 0.0, 1.0
    for first in range(0, len(means), LANES):
        count = min(LANES, len(means) - first)
        for lane in range(count):
            begin, end = ends[first + lane], ends[first + lane + 1]
            for c in range(0, linear, LANES):
                total = simd.splat(0.0)
                for n in range(begin, end):
                    total = simd.add(total, simd.load(table, others[uint64(n)] * width + c))
                simd.store(rows, lane * width + c, total)
            for c in range(linear, width, LANES):
                total = simd.splat(0.0)
                for n in range(begin, end):
                    residual = simd.splat(ratings[uint64(n)] - offsets[uint64(others[uint64(n)])])
                    total = simd.multiply_add(residual, simd.load(table, others[uint64(n)] * width + c), total)
                simd.store(rows, lane * width + c, total)
        for lane in range(LANES):
            own = min(lane, count - 1) * width
            for c in range(size):
                work[uint64(c * LANES + lane)] = rows[uint64(own + c)] + prior[c]
            for c in range(rank + 1):
                work[uint64((size + c) * LANES + lane)] = rows[uint64(own + linear + c)]
        _eliminate(work, column, rank, pivots)
        bias = simd.divide(simd.load(work, _at(rank + 1, rank)), simd.load(work, _at(rank, rank)))
        simd.store(mean, rank * LANES, simd.splat(1.0))
        against, scale = simd.multiply(bias, simd.splat(-1.0)), simd.splat(-variance)
        for i in range(rank):
            own_mean = simd.multiply_add(against, simd.load(work, _at(rank, i)), simd.load(work, _at(rank + 1, i)))
            simd.store(mean, i * LANES, own_mean)
            for j in range(i + 1):
                covariance = simd.multiply(scale, simd.load(work, _at(i, j)))
                simd.store_first(spread, _at(i, j), count, simd.add(simd.load(spread, _at(i, j)), covariance))
                simd.store(work, _at(i, j), simd.multiply_add(own_mean, simd.load(mean, j * LANES), covariance))
        for i in range(rank + 1):
            simd.store(work, _at(rank, i), simd.load(mean, i * LANES))
        simd.store(column, 0, bias)
        for lane in range(count):
            for k in range(rank):
                product *= pivots[k * LANES + lane]
                if not 1e-100 < product < 1e100:
                    logdet, product = logdet + np.log(product), 1.0
            for c in range(size):
                rows[c] = work[uint64(c * LANES + lane)]
            for c in range(rank + 1):
                rows[linear + c] = means[first + lane, c] = mean[c * LANES + lane]
            means[first + lane, rank] = column[lane]
            for n in range(ends[first + lane], ends[first + lane + 1]):
                place, residual = others[uint64(n)] * width, simd.splat(ratings[uint64(n)] - column[lane])
                for c in range(0, linear, LANES):
                    simd.store(sums, place + c, simd.add(simd.load(sums, place + c), simd.load(rows, c)))
                for c in range(linear, width, LANES):
                    simd.store(
                        sums, place + c, simd.multiply_add(residual, simd.load(rows, c), simd.load(sums, place + c))
                    )
    return sums.reshape(table.shape), spread.reshape(size, LANES).sum(1), logdet + np.log(product)
