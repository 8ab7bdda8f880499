"""Gaussians of which most are the states of a chain that lacks noise in some directions. The rest are its *border*.

Given the border, a Riccati recursion solves for the states. The border's precision is then a dense Schur complement.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .patterns import ENTRY_WORK, Pattern, dense_work
from .subspaces import products, whitened


def bordered_work(steps: int, size: int, border: int) -> float:
    """Of one update, for states of a `size`."""
    return steps * size * (ENTRY_WORK * (3 * size + border) + 4 * (size + border) ** 2) + dense_work(border)


class States(NamedTuple):
    """`places` (T, D) are their coordinates. The other arrays have the batch's chains laid end to end."""

    places: np.ndarray
    model: Any  # of `kernels.chains.state_space`, whose blocks are left out
    offset: np.ndarray


class BorderedPattern(Pattern):
    """No entry may join two states that are over one step apart.

    The border is `through` (*batch, size) plus the span of the orthonormal `basis` (border, rank). Log determinants
    are those in the shocks and in that basis, less twice the shocks' `log_volume` (*batch).
    """

    def __init__(self, pattern: Pattern, states: States, basis: np.ndarray, through: Any, log_volume: Any) -> None:
        super().__init__(pattern.rows, pattern.columns, pattern.size, pattern.batch)
        self.states, self.basis, self.through, self._log_volume, self._dense = states, basis, through, log_volume, False
        (steps, size), self.border = states.places.shape, np.setdiff1d(np.arange(self.size), states.places)
        step, slot = np.full((2, self.size), -1)
        step[states.places], slot[states.places] = np.indices((steps, size))
        slot[self.border] = np.arange(len(self.border))
        rows, columns = self.rows, self.columns
        self._inner = np.flatnonzero((step[rows] >= 0) & (step[columns] >= 0))
        a, b = rows[self._inner], columns[self._inner]
        a, b = np.where(step[a] > step[b], (b, a), (a, b))
        is_first = np.isin(step[b], states.model.starts)
        self.is_banded = bool((step[b] - step[a] <= 1 - is_first).all())
        self._in_blocks = (((step[b] > step[a]) * steps + step[b]) * size + slot[a]) * size + slot[b]
        ends = np.r_[rows, columns], np.r_[columns, rows]
        outer = np.flatnonzero(step[ends[0]] < 0)
        self._outer, self._in_strip = outer % len(rows), slot[ends[0][outer]] * self.size + ends[1][outer]

    def _gathered(self, values: np.ndarray, entries: np.ndarray, cells: np.ndarray, *shape: int) -> np.ndarray:
        halves, stride = 0.5 * values.reshape(self._count, -1)[:, entries], int(np.prod(shape))
        return np.bincount(self._spread(cells, stride), halves.ravel(), self._count * stride).reshape(
            self._count, *shape
        )

    def factorize(self, values: np.ndarray) -> "_Factor":
        steps, size = self.states.places.shape
        blocks = self._gathered(values, self._inner, self._in_blocks, 2, steps, size, size)
        (every, cross), zero = blocks.swapaxes(0, 1).reshape(2, -1, size, size), np.zeros((1, size, size))
        model = self.states.model._replace(blocks=(every + every.mT, zero, zero, zero, cross))
        return _Factor(self, model, self._gathered(values, self._outer, self._in_strip, len(self.border), self.size))

    @property
    def _sparse(self) -> Any:  # type: ignore[override]
        return self

    @property
    def stored_entries(self) -> int:
        return self._count * self.size * (self.states.places.shape[1] + len(self.border))

    @property
    def cubic_work(self) -> float:
        return self._count * dense_work(len(self.border))

    def moments(self, values: np.ndarray, linear: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        from ..chains.state_space import smooth

        factor, (places, _, offset) = self.factorize(values), self.states
        point, linear = np.zeros((self._count, self.size)), linear.reshape(self._count, self.size)
        point[:, self.border] = self.through.reshape(point.shape)[:, self.border]
        pull = (linear - np.einsum("bk,bki->bi", point[:, self.border], factor.strip))[:, places].reshape(offset.shape)
        model = factor.model
        found = smooth(model, offset, pull, np.zeros((len(pull), model.root.shape[-1])), np.zeros(pull.shape[-1]))
        point[:, places] = found.means.reshape(self._count, *places.shape)
        whitener, loadings, logdet = factor.schur
        slope = (linear[:, self.border] - np.einsum("bki,bi->bk", factor.strip, point)) @ self.basis
        point += (loadings.mT @ (whitener @ slope[..., None]))[..., 0]
        selected = products(loadings, self.rows, self.columns)
        blocks = np.concatenate([x.reshape(self._count, -1) for x in (found.covariances, found.lagged)], 1)
        selected[:, self._inner] += blocks[:, self._in_blocks]
        logdet = (logdet + found.logdet.reshape(self._count, -1).sum(1)).reshape(self.batch) - 2 * self._log_volume
        return point.reshape(*self.batch, self.size), selected.reshape(values.shape), np.asarray(logdet)


class _Factor:
    """`strip` (batch, border, size) holds the border's rows of the precision. Vectors are flat over the batch."""

    def __init__(self, pattern: BorderedPattern, model: Any, strip: np.ndarray) -> None:
        self._pattern, self.model, self.strip = pattern, model, strip

    def _on_states(self, function: Any, vectors: np.ndarray) -> np.ndarray:
        """From and to (n, batch, size), with zeros at the border."""
        (places, _, offset), result = self._pattern.states, np.zeros(vectors.shape)
        own = vectors[..., places]
        result[..., places] = function(self.model, own.reshape(len(own), *offset.shape)).reshape(own.shape)
        return result

    @cached_property
    def schur(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Its whitener, the loadings (batch, rank, size) whose squares it adds to the covariance, and its log det."""
        from ..chains.state_space import solve

        basis = self._pattern.basis
        strip = basis.T @ self.strip
        moves = -self._on_states(solve, strip.swapaxes(0, 1)).swapaxes(0, 1)
        moves[..., self._pattern.border] = basis.T
        whitener, logdet = whitened(moves @ strip.mT)
        return whitener, whitener @ moves, logdet

    def solve(self, linear: np.ndarray) -> np.ndarray:
        from ..chains.state_space import solve

        loadings, vectors = self.schur[1], linear.reshape(len(linear), len(self.strip), -1)
        through_border = vectors.swapaxes(0, 1) @ loadings.mT @ loadings
        return (self._on_states(solve, vectors) + through_border.swapaxes(0, 1)).reshape(linear.shape)

    def sample(self, normals: np.ndarray) -> np.ndarray:
        from ..chains.state_space import sample_paths

        loadings, vectors = self.schur[1], normals.reshape(len(normals), len(self.strip), -1)
        own = vectors[..., self._pattern.border[: loadings.shape[1]]].swapaxes(0, 1) @ loadings
        return (self._on_states(sample_paths, vectors) + own.swapaxes(0, 1)).reshape(normals.shape)
