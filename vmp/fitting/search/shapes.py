"""Quick judgements of whether points form one cluster or several, by treating each cluster as a Gaussian.

A point is a column with a 1 under it. A cluster is then the sum of its points' outer products, so clusters join by
addition, and the determinant and inverse of that one matrix give the Gaussian's density.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...kernels import linalg, special

_ONE_GAUSSIAN = -0.187  # nats a point that one Gaussian gains from being cut in the middle and described as two
_NEIGHBOURS = 6
_WINDOW = 9
_STEPS = (4, 12)  # of EM, from every cut and then from the best

Tree = int | tuple["Tree", "Tree"]


def price(order: int, size: np.ndarray | int) -> np.ndarray:
    """About what the parameters of one more Gaussian cost, in nats."""
    return (order * (order + 3) / 4 + 0.5) * np.log1p(size)


def _columns(rows: np.ndarray) -> np.ndarray:
    columns = np.ones((rows.shape[1] + 1, len(rows)))
    columns[:-1] = rows.T
    return columns


class Boundary(NamedTuple):
    """A quadratic that divides a cluster, and the nats a point that it gains."""

    gain: float
    centre: np.ndarray
    whitening: np.ndarray
    form: np.ndarray

    def log_odds(self, rows: np.ndarray) -> np.ndarray:
        columns = _columns((rows - self.centre) @ self.whitening)
        return np.einsum("dn,dn->n", self.form @ columns, columns)


class Cloud:
    """Some points (n, D), whitened. `order` counts the directions in which they vary."""

    def __init__(self, rows: np.ndarray) -> None:
        self.count = len(rows)
        self._centre = np.ones(self.count) @ rows / self.count
        centred = rows - self._centre
        variances, axes = np.linalg.eigh(centred.T @ centred / self.count)
        varies = variances > 1e-14 * variances[-1]
        self._whitening = axes[:, varies] / np.sqrt(variances[varies])
        self._points, self.order = _columns(centred @ self._whitening), self._whitening.shape[1]

    @cached_property
    def _lines(self) -> np.ndarray:
        """(directions, n): the points along their longest axis, their most skewed, flattest and most peaked."""
        white = self._points[:-1]
        if len(white) == 1 or self.count <= 5 * len(white):
            return white[-1:]
        weighted = white * np.einsum("dn,dn->n", white, white)
        turns, skew = np.linalg.eigh(weighted @ white.T)[1], weighted.sum(1)
        return np.array([np.eye(len(white))[-1], skew / (np.sqrt(skew @ skew) + 1e-300), *turns.T[[0, -1]]]) @ white

    @cached_property
    def _cuts(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each line is best cut into two means, and the nats a point that two Gaussians gain there."""
        lines, left = np.sort(self._lines), np.arange(1, self.count)
        explained = np.cumsum(lines[:, :-1], 1) ** 2 / (left * left[::-1])
        ends = explained.argmax(1)
        share, within = (ends + 1) / self.count, np.maximum(1 - explained.max(1), 1e-12)
        gains = share * np.log(share) + (1 - share) * np.log1p(-share) - 0.5 * np.log(within)
        return lines[np.arange(len(lines)), ends], gains

    def evidence(self) -> float:
        """For two clusters, in standard errors. Overlapping ones show in the third and fourth moments."""
        lines, count = self._lines, self.count
        squares = lines * lines
        shape = (np.vecdot(squares, lines) ** 2 / 6 + (np.vecdot(squares, squares) - 3 * count) ** 2 / 24) / count
        return max(shape.max() ** 0.5 - self.order**0.5, 2 * (self._cuts[1].max() - _ONE_GAUSSIAN) * count**0.5)

    def persistence(self) -> tuple[float, np.ndarray]:
        """For points in sequence: how plainly they linger on one side, in standard errors, and where each is (n,)."""
        white = self._points[:-1]
        sums = np.cumsum(np.pad(white, ((0, 0), (_WINDOW // 2 + 1, _WINDOW // 2))), 1)
        local = (sums[:, _WINDOW:] - sums[:, :-_WINDOW]) / _WINDOW**0.5
        variances, axes = np.linalg.eigh(local @ local.T / self.count)
        return (variances[-1] - 1) * (0.75 * self.count / _WINDOW) ** 0.5 - self.order**0.5, axes[:, -1] @ local

    def _mixtures(self, shares: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """EM from `shares` (..., K, n): the gain a point over one Gaussian, the logits' forms, and the new shares."""
        order = self.order
        pairs = (self._points[:, None] * self._points).reshape(-1, self.count)
        ridge = np.diag([0.01 * order] * order + [1e-9])
        for _ in range(steps):
            moments = (shares @ pairs.T).reshape(*shares.shape[:-1], order + 1, order + 1) + ridge
            sizes = moments[..., -1, -1]
            inverses, logdets = linalg.invert(moments / sizes[..., None, None])
            forms = -0.5 * inverses
            forms[..., -1, -1] += np.log(sizes / self.count) + 0.5 * (1 - logdets)
            probs, logs = special.softmax((forms.reshape(*sizes.shape, -1) @ pairs).mT)
            shares = probs.mT
        return logs.sum((-2, -1)) / self.count + 0.5 * order, forms, shares

    def gain_as_pieces(self, pieces: np.ndarray) -> float:
        """The nats a point that a Gaussian for each piece gains over one for all, given numbers (n,) from 0."""
        return float(self._mixtures(1.0 * (pieces == np.arange(pieces.max() + 1)[:, None]), 1)[0])

    def boundary(self) -> Boundary:
        """The best of several divisions in two: at each line's cut, and into a core and its tails."""
        sides = np.vstack([self._lines > self._cuts[0][:, None], np.abs(self._lines[-1]) > 1])
        gains, _, shares = self._mixtures(1.0 * np.stack([sides, ~sides], 1), _STEPS[0])
        gain, forms, _ = self._mixtures(shares[np.argmax(np.nan_to_num(gains, nan=-np.inf))], _STEPS[1])
        return Boundary(float(gain), self._centre, self._whitening, forms[0] - forms[1])


class Clusters:
    """Samples (n, D) of clusters by name, and their sizes. Covariances shrink to the pooled one."""

    def __init__(self, samples: dict[int, np.ndarray], sizes: np.ndarray) -> None:
        self._names, columns = list(samples), map(_columns, samples.values())
        self._moments = np.array([x @ x.T * (size / x.shape[1]) for x, size in zip(columns, sizes)])
        self._order = order = self._moments.shape[1] - 1
        sums = self._moments[:, -1]
        pooled = (self._moments.sum(0) - sums.T @ (sums / sizes[:, None])) / max(sizes.sum() - len(sizes), 1)
        self._prior = (order + 1) * pooled + np.diag([1e-6 * pooled.trace() + 1e-10] * order + [0])

    def _cost(self, moments: np.ndarray) -> np.ndarray:
        sizes, order = moments[..., -1, -1], self._order
        logdets = np.linalg.slogdet(moments + self._prior)[1] - order * np.log(sizes + order + 1)
        return sizes * (0.5 * logdets - 1.5 * np.log(sizes)) + price(order, sizes)

    def _partners(self, moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each cluster, the one that it loses least a point by joining, and that loss."""
        centres, each = moments[:, -1] / moments[:, -1, -1:], np.arange(len(moments))
        distances = np.vecdot(centres, centres) - 2 * centres @ centres.T
        distances[each, each] = np.inf
        near = np.argsort(distances)[:, : min(_NEIGHBOURS, len(each) - 1)]
        joined, alone = moments[:, None] + moments[near], self._cost(moments)
        losses = (self._cost(joined) - alone[:, None] - alone[near]) / joined[..., -1, -1]
        return near[each, losses.argmin(1)], losses.min(1)

    def pairs(self) -> list[Tree]:
        """Each cluster with its best partner; the least loss first."""
        if len(self._moments) < 2:
            return []
        partners, losses = self._partners(self._moments)
        pairs = dict.fromkeys((min(i, partners[i]), max(i, partners[i])) for i in np.argsort(losses))
        return [(self._names[a], self._names[b]) for a, b in pairs]

    def trees(self) -> list[Tree]:
        """The clusters, joined two at a time for as long as that gains."""
        trees, moments = list[Tree](self._names), self._moments.copy()
        while len(trees) > 1:
            partners, losses = self._partners(moments)
            taken, kept = set[int](), np.ones(len(trees), dtype=bool)
            for a in np.argsort(losses)[: np.count_nonzero(losses < 0)]:
                if taken.isdisjoint((a, b := partners[a])):
                    trees[a], moments[a], kept[b] = (trees[a], trees[b]), moments[a] + moments[b], False
                taken.update((a, b))  # one that has a better partner waits for it
            if not taken:
                break
            trees, moments = [tree for tree, stays in zip(trees, kept) if stays], moments[kept]
        return trees
