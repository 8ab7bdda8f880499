"""A regression that stands in for the evidence of many spreads, between the refits that measured it.

Effects of covariance C, which the data would estimate with covariance F, have the log evidence of Gaussian draws of
covariance C + F. With T the inverse of that sum's Cholesky factor, it is a quadratic in T plus the logs of its
diagonal. So the surface is one quadratic in all the spreads' T, whose floors F are fitted; plus each spread's own such
terms at a few fixed floors, since the data inform some effects better than others.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.linalg import lapack

from ...kernels.linalg import diagonal

_FIXED = 0.02, 0.3, 4.0  # floors, in units of the average covariance
_OWN, _MAIN, _PAIR = range(3)  # kinds of feature, each with its own usual size of coefficient
_TAILS = 3.0  # the degrees of freedom of a coefficient's prior
_PASSES, _NUDGE = 3, 1e-4  # of a fit; and the step of a finite difference
_LONGEST = 0.5  # step in the log of a floor's root

Covariances = Sequence[np.ndarray]  # each is (D, D, count, n), so that small matrices cost little


def _whitened(covariances: np.ndarray, floors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """T's entries (D (D + 1) / 2, count, n) at `floors` (count, D, D), and the logs of the pivots (D, count, n)."""
    left, order = covariances + floors.T[..., None], len(covariances)
    if order == 1:
        return left[0] ** -0.5, np.log(left[0])
    rows = np.zeros_like(left)
    for k in range(order):
        ratios, rows[k, k] = left[k + 1 :, k] / left[k, k], 1.0
        left[k + 1 :, k + 1 :] -= ratios[:, None] * left[k, k + 1 :]
        rows[k + 1 :, : k + 1] -= ratios[:, None] * rows[k, : k + 1]
    pivots = left[range(order), range(order)]
    return (rows / np.sqrt(pivots[:, None]))[np.tril_indices(order)], np.log(pivots)


def _stacked(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) for x in arrays])


class Surface:
    """A function of n points' `covariances` and `others` (k, n), of size about 1. The floors start at one point's."""

    def __init__(self, covariances: Covariances, others: np.ndarray) -> None:
        self._usual = [x[..., 0].T for x in covariances]
        self._roots = [np.linalg.cholesky(x) for x in self._usual]
        main = len(self._main(covariances, others))
        self._first, self._second = np.triu_indices(main)
        self._kinds = np.r_[
            np.full(len(self._own(covariances, others)), _OWN),
            np.full(main, _MAIN),
            np.where(self._first == self._second, _MAIN, _PAIR),
        ]
        self._variances, self._noise = np.array([1.0, 3.0, 0.5 / main])[self._kinds], 1.0
        self._main_place = slice(-main - len(self._first), -len(self._first))
        self._weights = np.zeros(len(self._kinds))

    def _main(self, covariances: Covariances, others: np.ndarray) -> np.ndarray:
        """(d, n): what the quadratic is of."""
        return _stacked([*(_whitened(x, root @ root.mT)[0] for x, root in zip(covariances, self._roots)), others])

    def _own(self, covariances: Covariances, others: np.ndarray) -> np.ndarray:
        """(features, n), each of which reads one spread."""
        found = [np.tanh(others) ** power for power in (1, 2, 3)]
        for own, usual in zip(covariances, self._usual):
            for entries, logs in (_whitened(own, times * usual) for times in _FIXED):
                found += [entries, entries**2, logs]
        return _stacked(found)

    def _quadratic(self) -> np.ndarray:
        matrix = np.zeros((self._first[-1] + 1,) * 2)
        matrix[self._first, self._second] = self._weights[-len(self._first) :]
        return matrix

    def __call__(self, covariances: Covariances, others: np.ndarray) -> np.ndarray:
        """(n,). It falls off beyond the points that it was fitted to, where a polynomial could make up mass."""
        scores = (np.r_[self._own(covariances, others), self._main(covariances, others)] - self._centres) / self._scales
        main = scores[-len(self._range[0]) :]
        logs = self._level + self._weights[: len(scores)] @ scores + ((self._quadratic() @ main) * main).sum(0)
        return logs - 0.5 * ((main - main.clip(*self._range)) ** 2).sum(0)

    def _by_floors(self, covariances: Covariances, main: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """The derivatives (entries of all the floors' roots, n), at points whose standardised `main` is given."""
        matrix, found, end = self._quadratic(), [main[:0]], 0
        slopes = (self._weights[self._main_place, None] + (matrix + matrix.T) @ main) / self._scales[-len(main) :]
        for own, root in zip(covariances, self._roots):
            here = _whitened(own, root @ root.mT)[0]
            place = slice(end, end := end + here[..., 0].size)
            for i, j in zip(*np.tril_indices(len(own))):
                nudged = root.copy()
                nudged[..., j] += _NUDGE * root[..., i]
                moves = _stacked([_whitened(own, nudged @ nudged.mT)[0] - here]) / _NUDGE
                moves -= (moves @ shares)[:, None]  # standardising takes out any change of mean or of size
                moves -= main[place] * ((moves * main[place]) @ shares)[:, None]
                found.append((slopes[place] * moves).reshape(here.shape).sum(0))
        return np.concatenate(found)

    def _move_floors(self, steps: np.ndarray) -> None:
        steps, end = steps.clip(-_LONGEST, _LONGEST), 0
        for root in self._roots:
            (count, order, _), moves = root.shape, np.zeros(root.shape)
            own = steps[end : (end := end + count * math.comb(order + 1, 2))]
            moves[:, *np.tril_indices(order)] = own.reshape(-1, count).T
            root[:] = root @ np.where(np.eye(order), np.exp(diagonal(moves))[..., None], moves)

    def fit(self, covariances: Covariances, others: np.ndarray, values: np.ndarray, trust: np.ndarray) -> None:
        """Bayesian least squares, in which a value's variance goes as 1 / `trust`.

        Each pass updates the variances of the noise and the coefficients (MacKay, 1992), and each but the last takes a
        Gauss-Newton step in the floors.
        """
        shares, size, kinds = trust / trust.sum(), len(self._kinds), self._kinds
        self._usual = [(x @ shares).T for x in covariances]
        own = self._own(covariances, others)
        for left in reversed(range(_PASSES if self._weights.any() else 2 * _PASSES)):
            plain = np.r_[own, self._main(covariances, others)]
            self._centres = (plain @ shares)[:, None]
            self._scales = np.sqrt((plain - self._centres) ** 2 @ shares + 1e-300)[:, None]
            scores = (plain - self._centres) / self._scales
            main = scores[len(own) :]
            self._range = main.min(1, keepdims=True), main.max(1, keepdims=True)
            design = np.r_[scores, main[self._first] * main[self._second]]
            design = np.r_[design, self._by_floors(covariances, main, shares)] if left else design
            means, sds = design @ shares, np.sqrt(np.r_[self._variances, np.ones(len(design) - size)])
            design = (design - means[:, None]) * (weights := np.sqrt(trust) / self._noise) * sds[:, None]
            targets = (values - values @ shares) * weights
            whitener = lapack.dtrtri(np.linalg.cholesky(design @ design.T + np.eye(len(design))), lower=1)[0]
            solved, known = whitener.T @ (whitener @ (design @ targets)), 1 - (whitener**2).sum(0)
            self._weights, self._level = (solved * sds)[:size], values @ shares - means @ (solved * sds)
            misfit = np.sum((targets - solved @ design) ** 2) / max(len(values) - 1 - known.sum(), 1.0)
            self._noise, squares, known = max(self._noise * math.sqrt(misfit), 0.01), self._weights**2, known[:size]
            usual = (np.bincount(kinds, squares) + 0.01) / (np.bincount(kinds, known) + 0.1)
            self._variances = (_TAILS * usual[kinds] + squares) / (_TAILS + known)
            if left:
                self._move_floors((solved * sds)[size:])
