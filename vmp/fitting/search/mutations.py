"""Random starts for a gate, and random changes to its memberships (K, N).

Most changes are one operation: some elements are given to a state, which lets its own go. They
may be part of a cluster (a split), two clusters (a merge), none, a neighbourhood, or another optimum's cluster.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from ...engine.replicas.sweeping import Replica
from ...kernels import special
from ..starts.clustering import k_means
from ..starts.gates import Features
from ..starts.windows import windowed
from . import tuning as T

_EMPTY = 0.5  # elements
_PROBES, _CROWD = 100, 8  # elements, and the neighbours that each has in a crowd
_COMMON = 0.04  # of the rows
_WIDTHS = (5, 15, 41)  # steps


def _common_values(rows: np.ndarray) -> np.ndarray:
    """(values, 3): the column of each, the value, and a weight that grows with its count."""
    ordered, least = np.sort(rows, 0), max(int(_COMMON * len(rows)), _CROWD)
    places, columns = np.nonzero(ordered[least:] == ordered[:-least])
    found, counts = np.unique(columns + 1j * ordered[places, columns], return_counts=True)
    return np.column_stack([found.real, found.imag, np.sqrt(counts + least)])


class Mutator:
    """`features` describe the elements. Those of a chain are `in_sequence`. With `swaps`, labels matter.

    `pliancy`, up to 1, says how much call there is to free elements from components that have bent to them.
    """

    def __init__(
        self, features: Features, states: int, in_sequence: bool, swaps: bool, pliancy: float, rng: Any
    ) -> None:
        self._columns, rows = features.rows, features.compact
        self._ties = _common_values(features.rows if features.measured else rows[:0])
        unused = {"swap": not swaps, "tie": not len(self._ties)}
        kinds = {kind: float(share) for kind, share in T.MUTATIONS.items() if not unused.get(kind)}
        kinds["forget"] *= pliancy
        self.pliancy = pliancy
        self._kinds, self._shares = [getattr(self, f"_{kind}") for kind in kinds], np.array([*kinds.values()])
        self._rows, self._states, self._rng = rows, states, rng
        self._widths = [width for width in _WIDTHS if in_sequence and 4 * width < len(rows)]
        self._in_sequence, self._views = in_sequence, dict[int, np.ndarray]()

    def _pick(self, weights: np.ndarray, count: int | None = None) -> np.ndarray:
        ends = weights.cumsum()
        return np.minimum(ends.searchsorted(self._rng.random(count) * ends[-1]), len(ends) - 1)

    def _axes(self, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows about a cluster's centre, and its principal axes (D, D) over their sds, the longest last."""
        centred = self._rows - shares @ self._rows / shares.sum()
        variances, axes = np.linalg.eigh((centred.T * shares) @ centred)
        return centred, axes / np.sqrt(np.maximum(variances, 1e-10 * variances[-1] + 1e-300))

    @cached_property
    def _white(self) -> np.ndarray:
        return np.matmul(*self._axes(np.ones(len(self._rows))))

    def _view(self) -> np.ndarray:
        """The rows in one of several metrics, since starts that are alike end alike."""
        choice = self._rng.integers(3 + len(self._widths)) - 3
        if choice >= 0:
            if choice not in self._views:
                self._views[choice] = windowed(self._rows, len(self._rows), self._widths[choice])
            return self._views[choice]
        if choice == -1:
            return self._rows * self._rng.exponential(size=self._rows.shape[1]) ** self._rng.integers(1, 5)
        return self._white if choice == -2 else self._rows

    def starts(self) -> Iterator[np.ndarray]:
        """Without end. Every third, while they last, clusters one column, as if its units were the largest."""
        if len(self._ties):  # a column of a few values may hold the clusters by itself
            column = int(self._ties[self._ties[:, 2].argmax(), 0])
            own = self._ties[self._ties[:, 0] == column]
            probs = np.zeros((self._states, len(self._rows)))
            for state, value in enumerate(own[np.argsort(-own[:, 2])[: self._states - 1], 1]):
                probs[state] = self._columns[:, column] == value
            probs[-1] = 1 - probs.sum(0)
            yield probs
        for column in self._rng.permutation(self._rows.shape[1]):
            yield from (self._start(), self._start())
            yield 1.0 * (k_means(self._rows[:, [column]], self._states, self._rng) == np.arange(self._states)[:, None])
        while True:
            yield self._start()

    def _start(self) -> np.ndarray:
        """The cells about some random elements; or, for some chains, spells in the order of the states."""
        rng, states, size = self._rng, self._states, len(self._rows)
        if self._in_sequence and rng.random() < 0.15:
            labels = np.sort(rng.integers(size, size=states - 1)).searchsorted(np.arange(size))
        else:
            rows = self._view()
            centres = rows[rng.integers(size, size=states if rng.random() < 0.6 else rng.integers(2, states + 1))]
            labels = (rows @ centres.T - 0.5 * np.vecdot(centres, centres)).argmax(1)
        return 1.0 * (labels == np.arange(states)[:, None])

    def mutated(self, parent: Replica) -> np.ndarray:
        """One change, of a random kind."""
        return self._kinds[self._pick(self._shares)](parent, parent.probs.sum(1))

    def _given(self, probs: np.ndarray, shares: np.ndarray, kept: int | None = None) -> np.ndarray:
        """With `shares` (N,) given to a spare state, or else to one whose elements have other places to go."""
        left = probs * (1 - shares)
        losses = 1e-9 - np.log(1 - (1 - 1e-6) * np.minimum(left, 1)).sum(1)
        if kept is not None:
            losses[kept] = np.inf
        left[losses.argmin() if losses.min() < _EMPTY else self._pick(losses**-2.0)] = shares
        return left

    def _split(self, parent: Replica, masses: np.ndarray) -> np.ndarray:
        """Across one column or axis, between two members, or into a core and its tails; at a point, or round a band."""
        rng, state = self._rng, int(self._pick(masses))
        shares, way = parent.probs[state], rng.random()
        first, second = self._pick(shares, 2)
        if way < 0.15:
            line = parent.logits[state]
        elif way < 0.5:
            line = self._rows[:, rng.integers(self._rows.shape[1])]
        else:
            centred, axes = self._axes(shares)
            if way < 0.8:
                line = centred @ axes[:, -1 if way < 0.65 else rng.integers(len(axes))]
            else:
                line = centred @ (axes @ ((centred[first] - centred[second]) @ axes))
        if self._widths and rng.random() < 0.5:  # states that last may differ only on average
            window = np.ones(self._widths[rng.integers(len(self._widths))])
            line = np.convolve(line * shares, window, "same") / (np.convolve(shares, window, "same") + 1e-300)
        side = line > 0.5 * (line[first] + line[second])
        if rng.random() < T.BANDS:
            offsets = np.abs(line - line[first])
            side = offsets <= offsets[self._pick(shares, 4)].min()
        return self._given(parent.probs, shares * side, state)

    @cached_property
    def _crowding(self) -> tuple[np.ndarray, np.ndarray]:
        """Some elements, and the log density of the data about each, less a constant."""
        rows, norms = self._white, np.vecdot(self._white, self._white)
        chosen, rank = self._rng.permutation(len(rows))[:_PROBES], min(_CROWD, len(rows) - 1)
        squares = np.partition(norms - 2 * rows[chosen] @ rows.T, rank)[:, rank] + norms[chosen]
        return chosen, -0.5 * rows.shape[1] * np.log(np.maximum(squares, 1e-8 * norms.mean() + 1e-300))

    def _birth(self, parent: Replica, masses: np.ndarray) -> np.ndarray:
        """The elements that are least well explained; or the neighbours of one of them, or of one in a crowd."""
        rng, size, way = self._rng, len(self._rows), self._rng.random()
        fits, most = parent.logits.max(0), size / max(int((masses > _EMPTY).sum()), 1)
        if way < 0.2:
            distances, most = fits, size / 10
        else:
            rows, centre = self._view(), rng.integers(size)
            if way < 0.4:
                centre, most = np.argsort(fits)[(rng.geometric(0.2) - 1) % size], most / 3
            elif way < 0.7:
                chosen, crowding = self._crowding
                centre, most = (
                    chosen[np.argsort(fits[chosen] - crowding)[(rng.geometric(0.2) - 1) % len(chosen)]],
                    most / 3,
                )
            offsets = rows - rows[centre]
            distances = np.einsum("nd,nd->n", offsets, offsets)
        count = int(most * 10 ** -rng.random()) % size
        return self._given(parent.probs, 1.0 * (distances <= np.partition(distances, count)[count]))

    def _tie(self, parent: Replica, masses: np.ndarray) -> np.ndarray:
        """The elements that have a common value in a column, such as its zeros; or those of them in one cluster."""
        column, value, _ = self._ties[self._pick(self._ties[:, 2])]
        shares = 1.0 * (self._columns[:, int(column)] == value)
        if self._rng.random() < 0.5:
            shares *= parent.probs[self._pick(parent.probs @ shares)]
        return self._given(parent.probs, shares)

    def _merge(self, parent: Replica, masses: np.ndarray) -> np.ndarray:
        """A cluster joins one that it overlaps, or leaves its elements to find their own places."""
        probs, used = parent.probs.copy(), masses > _EMPTY
        state = self._pick(used / np.sqrt(masses + 1))
        overlaps = (probs @ probs[state] + 1e-300) * used
        overlaps[state] = 0
        if self._rng.random() < 0.6:
            probs[self._pick(overlaps)] += probs[state]
        probs[state] = 0
        return probs

    def crossed(self, parent: Replica, other: Replica) -> np.ndarray:
        """Takes one or two of another optimum's clusters, among those that it has nothing like."""
        probs, masses = parent.probs, other.probs.sum(1)
        likeness = other.probs @ probs.T
        likeness /= np.sqrt(np.outer(np.vecdot(other.probs, other.probs), np.vecdot(probs, probs))) + 1e-300
        for state in set(self._pick(np.maximum(1 - likeness.max(1), 1e-9) * (masses > _EMPTY), 2).tolist()):
            probs = self._given(probs, other.probs[state])
        return probs

    def _forget(self, parent: Replica, masses: np.ndarray) -> np.ndarray:
        """In many dimensions a component bends to each of its own points, which then never leave it.

        So some sit out one update: those that fit their clusters worst, those on the borders, or any.
        """
        way, (second, best) = self._rng.random(), np.sort(parent.logits, 0)[[-min(self._states, 2), -1]]
        if way < 0.5:
            safety = best - (parent.probs @ best / (masses + 1e-9)) @ parent.probs
        else:
            safety = best - second if way < 0.8 else self._rng.random(len(best))
        count = int(len(best) * self._rng.uniform(0.05, 0.6))
        return parent.probs * (safety >= np.partition(safety, count)[count])

    def _melt(self, parent: Replica, masses: np.ndarray) -> np.ndarray:
        """The memberships at a higher temperature, which frees the elements on the clusters' edges."""
        return special.softmax(0.3 * 10 ** -self._rng.random() * parent.logits.T)[0].T

    def _swap(self, parent: Replica, masses: np.ndarray) -> np.ndarray:
        """Where the states' priors differ, the same clusters fit better or worse under other labels."""
        order, way = np.arange(self._states), self._rng.random()
        if way < 0.2:
            order = np.argsort(-masses)
        elif way < 0.4:
            order = self._rng.permutation(order)
        else:
            first = self._pick(masses)
            second = (first + self._rng.integers(1, self._states)) % self._states
            order[[first, second]] = second, first
        return parent.probs[order]
