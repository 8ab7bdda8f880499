"""Gaussians that are confined to a subspace, at the cost of their sparse factor and two solves for each constraint.

This is conditioning by kriging (Rue and Held, 2005). The precision need be definite only on the subspace: it is
stiffened at a few *pins* before it is factorised, and Woodbury's identity takes that back out.
"""

from typing import Any, NamedTuple

import numpy as np

from .. import linalg
from .patterns import Pattern

_STIFFENING = 1e-3  # of a pin's own precision; much more or less would lose digits in one of the two corrections
_TILE = 2**20


class Subspace(NamedTuple):
    """Where `basis @ x` is known. The rows of the sparse `basis` (constraints, size) are orthonormal.

    No direction that the precision leaves free is zero at all the coordinates `pins`.
    """

    basis: Any
    pins: np.ndarray


class _Solved(NamedTuple):
    """The covariance is the stiffened one, less `removed' removed`, plus `added' added`: each (*batch, rank, size)."""

    stiffened: np.ndarray
    location: np.ndarray
    selected: np.ndarray
    logdet: np.ndarray
    removed: np.ndarray
    added: np.ndarray
    whitener: np.ndarray  # `removed` is this times the constraints' solutions


def whitened(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The inverse Cholesky factors and the log determinants; NaN if a matrix is not positive definite."""
    try:
        root = np.linalg.cholesky(gram)
    except np.linalg.LinAlgError:
        return np.full(gram.shape, np.nan), np.full(gram.shape[:-2], np.nan)
    return np.linalg.inv(root), 2 * np.log(linalg.diagonal(root)).sum(-1)


def products(factor: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """(..., entries) of `factor' factor`, a few of its rows at a time."""
    total, step = np.zeros(factor.shape[:-2] + rows.shape), max(1, _TILE // max(len(rows), 1))
    for start in range(0, factor.shape[-2], step):
        part = factor[..., start : start + step, :]
        total += np.einsum("...ke,...ke->...e", part.take(rows, -1), part.take(columns, -1))
    return total


class ConstrainedPattern(Pattern):
    """A `Pattern` of Gaussians whose constraints have the values that they have at `through` (*batch, size).

    Log determinants are those on the subspace. With no subspace, it is the plain pattern.
    """

    def __init__(self, pattern: Pattern, subspace: Subspace | None, through: Any = None) -> None:
        super().__init__(pattern.rows, pattern.columns, pattern.size, pattern.batch)
        self.subspace, self.through = subspace, through

    def _constraints(self, vectors: np.ndarray) -> np.ndarray:
        """(..., size) to (..., constraints)."""
        assert self.subspace is not None
        flat = self.subspace.basis @ vectors.reshape(-1, self.size).T
        return flat.T.reshape(*vectors.shape[:-1], len(flat))

    def _solved(self, values: np.ndarray, linear: np.ndarray | None = None) -> _Solved:
        assert self.subspace is not None
        (basis, pins), count = self.subspace, self.subspace.basis.shape[0]
        at_pins = np.flatnonzero(self.on_diagonal & np.isin(self.rows, pins))
        stiffened = values.copy()
        stiffened[..., at_pins] *= 1 + _STIFFENING
        stiffness = _STIFFENING * values[..., at_pins] @ (self.rows[at_pins, None] == pins)
        sides = np.zeros((1 + count + len(pins), *self.batch, self.size))
        sides[0] = 0.0 if linear is None else linear
        sides[1 : 1 + count] = basis.toarray().reshape(count, *(1,) * len(self.batch), self.size)
        sides[1 + count + np.arange(len(pins)), ..., pins] = 1.0
        solved, selected, logdet = super().moments(stiffened, sides)
        location, across, pinned = solved[0], *np.split(np.moveaxis(solved[1:], 0, -2), [count], -2)
        whitener, volume = whitened(self._constraints(across))
        removed = whitener @ across
        off = self._constraints(location if self.through is None else location - self.through)
        location = location - (linalg.apply(whitener, off)[..., None, :] @ removed)[..., 0, :]
        pinned = (pinned - removed[..., pins].mT @ removed) * np.sqrt(stiffness)[..., None]
        loosener, slack = whitened(np.eye(len(pins)) - pinned[..., pins] * np.sqrt(stiffness)[..., None, :])
        added = loosener @ pinned
        pull = linalg.apply(loosener, np.sqrt(stiffness) * location[..., pins])
        location = location + (pull[..., None, :] @ added)[..., 0, :]
        return _Solved(stiffened, location, selected, np.asarray(logdet + volume + slack), removed, added, whitener)

    def moments(self, values: np.ndarray, linear: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if self.subspace is None:
            return super().moments(values, linear)
        found = self._solved(values, linear)
        added, removed = (products(x, self.rows, self.columns) for x in (found.added, found.removed))
        return found.location, found.selected - removed + added, found.logdet

    def noise(self, values: np.ndarray, rng: np.random.Generator, samples: int) -> np.ndarray:
        if self.subspace is None:
            return super().noise(values, rng, samples)
        found = self._solved(values)
        draws = np.moveaxis(super().noise(found.stiffened, rng, samples), 0, -2)
        normals = np.moveaxis(rng.standard_normal((samples, *found.added.shape[:-1])), 0, -2)
        draws = draws - self._constraints(draws) @ found.whitener.mT @ found.removed + normals @ found.added
        return np.moveaxis(draws, -2, 0)

    def inverse_rows(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        if self.subspace is None:
            return super().inverse_rows(values, rows)
        found = self._solved(values)
        added, removed = (x[..., rows].mT @ x for x in (found.added, found.removed))
        return super().inverse_rows(found.stiffened, rows) - removed + added

    def inverse_at(self, values: np.ndarray, selected: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        if self.subspace is None:
            return super().inverse_at(values, selected, rows, columns)
        found = self._solved(values)
        flat = (np.moveaxis(x, -2, 0).reshape(x.shape[-2], found.location.size) for x in (found.added, found.removed))
        added, removed = (products(x, rows, columns) * (rows // self.size == columns // self.size) for x in flat)
        return super().inverse_at(found.stiffened, found.selected, rows, columns) - removed + added

    def log_pivots(self, values: np.ndarray) -> np.ndarray:
        """The pins take what the subspace changes."""
        if self.subspace is None:
            return super().log_pivots(values)
        found = self._solved(values)
        logs, pins = super().log_pivots(found.stiffened), self.subspace.pins
        logs[..., pins] += (found.logdet - logs.sum(-1))[..., None] / len(pins)
        return logs
