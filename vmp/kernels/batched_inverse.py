"""Inverses of many small positive definite matrices, vectorised across the batch."""

import numpy as np
from numba import uint64

from .compiled import inlined, kernel, read_only
from .threads import parallel_map, split

STRIP = 64  # matrices worked on at once: enough for SIMD, few enough to stay in cache
WORK_PER_PART = 4_000_000


def invert_many(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Inverses (N, D, D) and log-determinants (N,) of symmetric `matrices` (N, D, D).

    Only lower triangles are read. A matrix that is not positive definite gives NaN. The inverses are
    laid out as the matrices are; batch-last is the faster.
    """
    count, size, _ = matrices.shape
    if matrices.flags.c_contiguous or count == 1:
        entry_step, matrix_step = 1, size * size
    else:
        matrices, entry_step, matrix_step = matrices.transpose(1, 2, 0), count, 1
    source = read_only(matrices).reshape(-1)
    inverse = np.empty(matrices.shape)

    def invert(part: slice) -> np.ndarray:
        pivots = _sweep(source, entry_step, matrix_step, part.start, part.stop, size, inverse.reshape(-1))
        return np.log(pivots, out=pivots).sum(axis=0)

    parts = split(count, min(count * (size + 3) ** 3 // WORK_PER_PART, count // STRIP))
    return inverse if entry_step == 1 else inverse.transpose(2, 0, 1), np.concatenate(parallel_map(invert, parts))


@kernel
def _sweep(
    source: np.ndarray, entry_step: int, matrix_step: int, begin: int, end: int, size: int, inverse: np.ndarray
) -> np.ndarray:
    """Fill the flat `inverse` from matrix `begin` to `end` by symmetric Gauss-Jordan sweeps, and return the pivots."""
    pivots = np.empty((size, end - begin))
    # One buffer, aligned to cache lines: the packed lower triangles, a column, and that column scaled.
    column = size * (size + 1) // 2
    scaled = column + size
    buffer = np.ones((scaled + size + 1) * STRIP)
    skip = np.int64(-buffer.ctypes.data % 64) // 8
    work = buffer[skip : skip + (scaled + size) * STRIP].reshape(-1, STRIP)
    reciprocal = np.empty(STRIP)
    for start in range(begin, end, STRIP):
        width = min(STRIP, end - start)
        for i in range(size):
            for j in range(i + 1):
                entry, first = _packed(i, j), (i * size + j) * entry_step + start * matrix_step
                for n in range(width):
                    work[entry, n] = source[uint64(first + n * matrix_step)]
        for k in range(size):
            diagonal = _packed(k, k)
            for n in range(width):
                pivot = work[diagonal, n] if work[diagonal, n] > 0 else np.nan
                pivots[k, uint64(start - begin + n)] = pivot
                reciprocal[n] = 1 / pivot
                work[diagonal, n] = -1.0
            # With this column zeroed and -1 for its pivot, one rank-one update does the whole sweep.
            for i in range(size):
                entry = _packed(i, k)
                for n in range(STRIP):
                    work[column + i, n] = work[entry, n]
                    work[scaled + i, n] = work[entry, n] * reciprocal[n]
                    work[entry, n] = 0.0
            for i in range(size):
                for j in range(i + 1):
                    entry = _packed(i, j)
                    for n in range(STRIP):
                        work[entry, n] -= work[scaled + i, n] * work[column + j, n]
        for n in range(width if entry_step == 1 else 0):
            for i in range(size):
                first = (start + n) * matrix_step + i * size
                for j in range(size):
                    inverse[uint64(first + j)] = -work[_packed(i, j), n]
        for i in range(0 if entry_step == 1 else size):
            for j in range(size):
                entry, first = _packed(i, j), (i * size + j) * entry_step + start
                for n in range(width):
                    inverse[uint64(first + n)] = -work[entry, n]
    return pivots


@inlined
def _packed(i: int, j: int) -> int:
    return max(i, j) * (max(i, j) + 1) // 2 + min(i, j)
