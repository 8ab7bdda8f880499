"""Gaussians whose precision is sparse, with a pattern that is analysed once and factorised many times.

Low-degree nodes are eliminated by sparse loops, a supernode at a time; what is left is dense enough for
LAPACK. Nested random effects eliminate without fill, and crossed ones leave the smaller factor as the tail.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit, uint64
from scipy import sparse
from scipy.linalg import lapack, solve_triangular

from ..compiled import reordered_kernel
from .fill_reducing import elimination_rounds, links_of

_PANEL = 32  # columns, which stay in the cache while they update the later ones

# Counting references to their arguments would cost these helpers five times their work.
_options: dict[str, Any] = {"forceinline": True, "_nrt": False}
_helper = njit(**_options)


class _Layout(NamedTuple):
    """Where the lower triangle lies in one flat array, with nodes numbered in order of elimination.

    Sparse column c is `pointers[c]:pointers[c + 1]`, with sorted `rows`, so its diagonal comes first. The
    tail follows, as a square matrix in column order.
    """

    pointers: np.ndarray
    rows: np.ndarray
    tail: int


class SparsePattern:
    """The analysis of a (size, size) pattern, whose entry e lies at `rows[e]`, `columns[e]`.

    Repeated entries add up, and the matrix is the symmetric part of their sum. So list both triangles, or
    list one with its off-diagonal values doubled.
    """

    def __init__(self, rows: np.ndarray, columns: np.ndarray, size: int) -> None:
        self._order, self._layout = _analyze(links_of(rows, columns, size))
        self._rank = np.argsort(self._order)
        self._positions = _locate(*self._layout, self._rank[rows], self._rank[columns])
        self._shares = np.where(np.equal(rows, columns), 1.0, 0.5)

    @property
    def stored_entries(self) -> int:
        """The size of a factor, fill included."""
        return len(self._layout.rows) + self._layout.tail**2

    @property
    def tail(self) -> int:
        """The order of the dense block that is left when the sparse columns are eliminated."""
        return self._layout.tail

    def factorize(self, values: np.ndarray) -> "SparseFactor":
        """The Cholesky factor of the matrix with these `values` (entries,)."""
        return SparseFactor(self, values)


class SparseFactor:
    """A factorised precision. If it is not positive definite, every result is NaN."""

    def __init__(self, pattern: SparsePattern, values: np.ndarray) -> None:
        self._pattern, self._layout = pattern, pattern._layout
        summed = np.bincount(pattern._positions, values * pattern._shares, pattern.stored_entries)
        self._lower = summed.astype(np.float64, copy=False)
        _eliminate(*self._layout, self._lower)
        tail = self._tail(self._lower)
        failed = lapack.dpotrf(tail, lower=True, clean=False, overwrite_a=True)[1]
        diagonal = np.append(self._lower[self._layout.pointers[:-1]], tail.diagonal())
        if failed or not (diagonal > 0).all():
            self._lower[:] = diagonal[:] = np.nan
        self.log_pivots = 2 * np.log(diagonal)[pattern._rank]  # over an independent block, they sum to its logdet

    def solve(self, linear: np.ndarray) -> np.ndarray:
        """The inverse times each vector in `linear` (..., size)."""
        vectors = self._permuted(linear)
        _substitute_forward(*self._layout[:2], self._lower, vectors)
        self._solve_tail(vectors, transpose=False)
        return self._substitute_back(vectors).reshape(linear.shape)

    def sample(self, normals: np.ndarray) -> np.ndarray:
        """Draws with mean zero, from standard `normals` (..., size)."""
        return self._substitute_back(self._permuted(normals)).reshape(normals.shape)

    def selected_inverse(self) -> np.ndarray:
        """The inverse at each entry of the pattern (entries,)."""
        inverse = self._lower.copy()
        lapack.dpotri(self._tail(inverse), lower=True, overwrite_c=True)
        _invert(*self._layout, self._lower, inverse)
        return inverse[self._pattern._positions]

    def _tail(self, entries: np.ndarray) -> np.ndarray:
        return entries[len(self._layout.rows) :].reshape(self._layout.tail, -1).T

    def _permuted(self, vectors: np.ndarray) -> np.ndarray:
        order = self._pattern._order
        if vectors.shape[-1] != len(order):
            raise ValueError(f"expected vectors of length {len(order)}, not {vectors.shape[-1]}")
        return np.ascontiguousarray(vectors.reshape(-1, len(order)).take(order, axis=1), np.float64)

    def _solve_tail(self, vectors: np.ndarray, transpose: bool) -> None:
        part, tail = vectors[:, -self._layout.tail :].T, self._tail(self._lower)
        part[:] = solve_triangular(tail, part, trans=int(transpose), lower=True, check_finite=False)

    def _substitute_back(self, vectors: np.ndarray) -> np.ndarray:
        self._solve_tail(vectors, transpose=True)
        _substitute_back(*self._layout[:2], self._lower, vectors)
        return vectors.take(self._pattern._rank, axis=1)


def _analyze(graph: sparse.csr_array) -> tuple[np.ndarray, _Layout]:
    """The order of elimination and the factor's layout, for a symmetric graph with a full diagonal."""
    size = graph.shape[0]
    order, degrees, neighbours = [], [np.zeros(1, np.int64)], [np.zeros(0, np.int64)]
    in_tail = np.ones(size, dtype=bool)
    for eliminated, among, columns, _ in elimination_rounds(graph):
        order.append(eliminated)
        degrees.append(np.diff(columns.indptr))
        neighbours.append(among[columns.indices])
        in_tail[eliminated] = False
    remaining = np.flatnonzero(in_tail)
    nodes = np.concatenate([*order, remaining])
    pointers, rows = np.cumsum(np.concatenate(degrees)), np.argsort(nodes)[np.concatenate(neighbours)]
    lower = sparse.csr_array((np.ones(len(rows), bool), rows, pointers), shape=(len(pointers) - 1, size))
    lower.sort_indices()
    return nodes, _Layout(pointers, lower.indices.astype(np.uint32), len(remaining))


@_helper
def _find(pointers: np.ndarray, rows: np.ndarray, tail: int, row: int, column: int, low: int) -> int:
    """The position of an entry of the lower triangle. In a sparse column it must be at `low` or later."""
    head = len(pointers) - 1
    if column >= head:
        return len(rows) + (column - head) * tail + row - head
    high = pointers[column + 1] - 1
    while rows[low] < row:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if rows[middle] <= row else (low + 1, middle - 1)
    return low


@reordered_kernel
def _locate(pointers: np.ndarray, rows: np.ndarray, tail: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    positions = np.empty(len(first), np.int64)
    for e in range(len(first)):
        row, column = max(first[e], second[e]), min(first[e], second[e])
        positions[e] = _find(pointers, rows, tail, row, column, pointers[min(column, len(pointers) - 1)])
    return positions


@_helper
def _partners(pointers: np.ndarray, rows: np.ndarray, tail: int, p: int, end: int, out: np.ndarray) -> None:
    """The positions of the entries `(rows[q], rows[p])`, for q from p to `end`."""
    head, column = len(pointers) - 1, np.int64(rows[p])
    if column >= head:
        base = len(rows) + (column - head) * tail - head
        for i in range(end - p):
            out[i] = base + rows[uint64(p + i)]
    else:
        position = pointers[column]
        for i in range(end - p):
            position = _find(pointers, rows, tail, rows[uint64(p + i)], column, position)
            out[i] = position
            position += 1


@_helper
def _continues(pointers: np.ndarray, rows: np.ndarray, column: int) -> bool:
    """Whether a column has the pattern of the one before it, less that one's diagonal: they are in one supernode."""
    start = pointers[column]
    before = pointers[column - 1] + 1
    return start - before == pointers[column + 1] - start and rows[before] == column


@_helper
def _add(out: np.ndarray, at: int, weight: float, values: np.ndarray, start: int, length: int) -> None:
    for i in range(length):
        out[uint64(at + i)] += weight * values[uint64(start + i)]


@_helper
def _dot_and_add(row: np.ndarray, at: int, lower: np.ndarray, inverse: np.ndarray, p: int, length: int) -> None:
    """Adds to a column of `inverse` the share of one row of a symmetric matrix times the same column of `lower`.

    The row is given from its diagonal on, at `at`, and the columns from `p` on.
    """
    total = row[at] * lower[p]
    for i in range(1, length):
        total += row[uint64(at + i)] * lower[uint64(p + i)]
    inverse[p] += total
    _add(inverse, p + 1, lower[p], row, at + 1, length - 1)


@reordered_kernel
def _eliminate(pointers: np.ndarray, rows: np.ndarray, tail: int, lower: np.ndarray) -> None:
    """Factorise the sparse columns in place, which leaves their Schur complement in the tail."""
    partners, update = np.empty(len(pointers) + tail, np.uint64), np.empty(len(pointers) + tail)
    head, first = len(pointers) - 1, 0
    for column in range(head):
        diagonal, end = pointers[column], pointers[column + 1]
        length = end - diagonal
        if column > first:
            update[:length] = 0.0
            for earlier in range(first, column):
                at = pointers[earlier + 1] - length
                _add(update, 0, lower[at], lower, at, length)
            _add(lower, diagonal, -1.0, update, 0, length)
        root = np.sqrt(lower[diagonal]) if lower[diagonal] > 0 else np.nan
        for p in range(diagonal, end):
            lower[uint64(p)] /= root
        if column + 1 < min(head, first + _PANEL) and _continues(pointers, rows, column + 1):
            continue
        for p in range(diagonal + 1, end):
            _partners(pointers, rows, tail, p, end, partners)
            length, weight = end - p, lower[p]
            if column == first:
                for i in range(length):
                    lower[partners[i]] -= weight * lower[uint64(p + i)]
                continue
            for i in range(length):
                update[i] = weight * lower[uint64(p + i)]
            for earlier in range(first, column):
                at = pointers[earlier + 1] - length
                _add(update, 0, lower[at], lower, at, length)
            for i in range(length):
                lower[partners[i]] -= update[i]
        first = column + 1


@reordered_kernel
def _invert(pointers: np.ndarray, rows: np.ndarray, tail: int, lower: np.ndarray, inverse: np.ndarray) -> None:
    """Takahashi's recursion: extend the tail's inverse to the sparse columns, last to first."""
    partners, row = np.empty(len(pointers) + tail, np.uint64), np.empty(len(pointers) + tail)
    inverse[: len(rows)] = 0.0
    last = len(pointers) - 2
    while last >= 0:
        first, end = last, pointers[last + 1]
        while first > max(0, last + 1 - _PANEL) and _continues(pointers, rows, first):
            first -= 1
        for p in range(pointers[last] + 1, end):
            _partners(pointers, rows, tail, p, end, partners)
            for i in range(end - p):
                row[i] = inverse[partners[i]]
            for column in range(first, last + 1):
                _dot_and_add(row, 0, lower, inverse, pointers[column + 1] - (end - p), end - p)
        for column in range(last, first - 1, -1):
            diagonal, end = pointers[column], pointers[column + 1]
            reciprocal, explained = 1 / lower[diagonal], 0.0
            for p in range(diagonal + 1, end):
                explained += inverse[uint64(p)] * lower[uint64(p)]
                inverse[uint64(p)] *= -reciprocal
            inverse[diagonal] = (1 + explained) * reciprocal**2
            if column > first:
                for i in range(end - diagonal):
                    row[i] = inverse[uint64(diagonal + i)]
            for earlier in range(first, column):
                _dot_and_add(row, 0, lower, inverse, pointers[earlier + 1] - (end - diagonal), end - diagonal)
        last = first - 1


@reordered_kernel
def _substitute_forward(pointers: np.ndarray, rows: np.ndarray, lower: np.ndarray, vectors: np.ndarray) -> None:
    for v in range(len(vectors)):
        for column in range(len(pointers) - 1):
            value = vectors[v, column] = vectors[v, column] / lower[pointers[column]]
            for p in range(pointers[column] + 1, pointers[column + 1]):
                vectors[v, rows[uint64(p)]] -= lower[uint64(p)] * value


@reordered_kernel
def _substitute_back(pointers: np.ndarray, rows: np.ndarray, lower: np.ndarray, vectors: np.ndarray) -> None:
    for v in range(len(vectors)):
        for column in range(len(pointers) - 2, -1, -1):
            total = vectors[v, column]
            for p in range(pointers[column] + 1, pointers[column + 1]):
                total -= lower[uint64(p)] * vectors[v, rows[uint64(p)]]
            vectors[v, column] = total / lower[pointers[column]]
