"""Batches of precision matrices that share one pattern of entries."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from .. import linalg

_DENSE = 80  # up to this order, inverting the whole matrix is as quick as following its pattern, which needs Numba
_SOLVED = 2**22  # entries of the inverse that are solved for at once

ENTRY_WORK = 10  # nanoseconds, roughly, to assemble one entry and read its moment; the other works are in this unit too


def dense_work(size: float) -> float:
    """Of factorising and inverting a dense matrix."""
    return size**3 / 30


def sparse_work(rows: np.ndarray, columns: np.ndarray, blocks: np.ndarray, limit: float) -> float:
    """Of a factorisation and its selected inverse, where node i stands for `blocks[i]` coordinates.

    The count stops once it passes `limit`, and the ordering once it has itself taken ten times that.
    """
    from .fill_reducing import elimination_rounds, links_of

    work, ordering, tail = 0.0, 0.0, float(blocks.sum())
    graph = links_of(rows, columns, len(blocks))
    for nodes, remaining, neighbours, links in elimination_rounds(graph, limit / ENTRY_WORK):
        degrees = neighbours @ blocks[remaining].astype(float)
        # A supernode's columns share one search for the entries that they update.
        searches = np.append(degrees[:-1] - blocks[nodes[:-1]] != degrees[1:], True)[: len(nodes)]
        work += float(degrees @ (blocks[nodes] * (ENTRY_WORK + 0.2 * degrees) + 2 * searches * degrees))
        ordering, tail = ordering + 30 * links, tail - blocks[nodes].sum()
        if work > limit or ordering > 10 * limit:
            return math.inf
    return work + dense_work(tail)


class Pattern:
    """Entry e of each (size, size) matrix lies at `rows[e]`, `columns[e]`.

    Repeated entries add up, and the matrix is the symmetric part of their sum. `values` are (*batch, entries), and
    vectors are (*batch, size). A matrix that is not positive definite gives NaN.
    """

    def __init__(self, rows: np.ndarray, columns: np.ndarray, size: int, batch: tuple[int, ...]) -> None:
        self.rows, self.columns, self.size, self.batch = rows, columns, size, batch
        self.on_diagonal = rows == columns
        self._count = math.prod(batch)
        self._dense = size * size <= 4 * len(rows) or (size <= _DENSE and self._count == 1) or not self._count

    def _spread(self, positions: np.ndarray, stride: int) -> np.ndarray:
        """Positions in one matrix, as flat positions in the whole batch."""
        return (stride * np.arange(self._count)[:, None] + positions).ravel()

    @cached_property
    def _cells(self) -> np.ndarray:
        return self._spread(self.rows * self.size + self.columns, self.size**2)

    @cached_property
    def _sparse(self) -> Any:
        from .sparse_gaussian import SparsePattern

        rows, columns = self._spread(self.rows, self.size), self._spread(self.columns, self.size)
        return SparsePattern(rows, columns, self._count * self.size)

    @property
    def stored_entries(self) -> int:
        """The size of the factors of the whole batch, fill included."""
        return self._count * self.size**2 if self._dense else self._sparse.stored_entries

    @property
    def cubic_work(self) -> float:
        """Of factorising and inverting the dense blocks."""
        return self._count * dense_work(self.size) if self._dense else dense_work(self._sparse.tail)

    def _matrices(self, values: np.ndarray) -> np.ndarray:
        summed = np.bincount(self._cells, values.ravel(), self._count * self.size**2)
        summed = summed.reshape(*self.batch, self.size, self.size)
        return 0.5 * (summed + summed.mT)

    def moments(self, values: np.ndarray, linear: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The inverse times `linear` (..., *batch, size), the inverse at the entries, and the log determinant."""
        if self._dense:
            inverse, logdet = linalg.invert(self._matrices(values))
            return linalg.apply(inverse, linear), inverse.ravel()[self._cells].reshape(values.shape), logdet
        factor = self._sparse.factorize(values.ravel())
        solution = factor.solve(linear.reshape(-1, self._count * self.size))
        logdet = factor.log_pivots.reshape(*self.batch, self.size).sum(-1)
        return solution.reshape(linear.shape), factor.selected_inverse().reshape(values.shape), np.asarray(logdet)

    def noise(self, values: np.ndarray, rng: np.random.Generator, samples: int) -> np.ndarray:
        """Draws (samples, *batch, size) from the Gaussian with mean zero and this precision."""
        normals = rng.standard_normal((samples, *self.batch, self.size))
        if self._dense:
            roots = np.linalg.cholesky(self._matrices(values))
            return np.moveaxis(np.linalg.solve(roots.mT, np.moveaxis(normals, 0, -1)), -1, 0)
        flat = normals.reshape(samples, self._count * self.size)
        return self._sparse.factorize(values.ravel()).sample(flat).reshape(normals.shape)

    def inverse_rows(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """(*batch, rows, size)."""
        if self._dense:
            return linalg.invert(self._matrices(values))[0][..., rows, :]
        units = np.tile(rows[:, None] == np.arange(self.size), self._count).astype(float)
        solved = self._sparse.factorize(values.ravel()).solve(units)
        return np.moveaxis(solved.reshape(len(rows), *self.batch, self.size), 0, -2)

    def log_pivots(self, values: np.ndarray) -> np.ndarray:
        """(*batch, size), of a Cholesky factorisation. Over any independent block they sum to its log determinant."""
        if self._dense:
            return 2 * np.log(linalg.diagonal(np.linalg.cholesky(self._matrices(values))))
        return self._sparse.factorize(values.ravel()).log_pivots.reshape(*self.batch, self.size)

    def inverse_at(self, values: np.ndarray, selected: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The inverse at some flat positions in (*batch, size). `selected` is the inverse at the pattern's entries.

        Any other entry takes one solve for its row or its column, a few at a time, so nothing dense is made.
        """
        total = self._count * self.size
        own = [self._spread(positions, self.size) for positions in (self.rows, self.columns)]
        stored, wanted = (np.minimum(*pair) * total + np.maximum(*pair) for pair in (own, (rows, columns)))
        order = np.argsort(stored)
        nearest = order[np.minimum(np.searchsorted(stored, wanted, sorter=order), len(order) - 1)]
        inverse = np.where(found := stored[nearest] == wanted, selected.ravel()[nearest], 0.0)
        rest = np.flatnonzero(~found & (rows // self.size == columns // self.size))
        if len(rest):
            left, right = sorted((rows[rest], columns[rest]), key=lambda positions: len(np.unique(positions)))
            (distinct, which), factor = np.unique(left, return_inverse=True), self._sparse.factorize(values.ravel())
            for start in range(0, len(distinct), step := max(1, _SOLVED // total)):
                solved = factor.solve(1.0 * (distinct[start : start + step, None] == np.arange(total)))
                here = (start <= which) & (which < start + step)
                inverse[rest[here]] = solved[which[here] - start, right[here]]
        return inverse

    def quadratic(self, values: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        return np.vecdot(vectors.take(self.rows, -1) * vectors.take(self.columns, -1), values)

    def times(self, values: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        halves = (
            np.bincount(self._spread(to, self.size), (values * vectors.take(of, -1)).ravel(), vectors.size)
            for to, of in ((self.rows, self.columns), (self.columns, self.rows))
        )
        return 0.5 * np.add(*halves).reshape(vectors.shape)
