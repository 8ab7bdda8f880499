"""Random starts for a gate, and random changes to its memberships (K, N).

Most changes are one operation: some elements are given to a state, which lets its own go. They
may be part of a cluster (a split), two clusters (a merge), none, a neighbourhood, or another optimum's cluster.
"""

from functools import cached_property
from typing import Any

import numpy as np

from ...engine.replicas.passes import IndependentPass
from ...engine.replicas.sweeping import Replica
from ..starts.windows import windowed
from .tuning import MUTATIONS

_EMPTY = 0.5  # elements
_WIDTHS = (5, 15, 41)  # steps


class Mutator:
    """`rows` (N, D) describe the elements. Those of a chain are `in_sequence`. With `swaps`, labels matter."""

    def __init__(
        self, rows: np.ndarray, data: IndependentPass, states: int, in_sequence: bool, swaps: bool, rng: Any
    ) -> None:
        self._kinds = [kind for kind in MUTATIONS if swaps or kind != "swap"]
        self._shares = np.array([MUTATIONS[kind] for kind in self._kinds])
        self._rows, self._data, self._states, self._rng = rows - rows.mean(0), data, states, rng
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
            return self._rows * self._rng.exponential(size=self._rows.shape[1])
        return self._white if choice == -2 else self._rows

    def start(self) -> np.ndarray:
        """The cells about some random elements; or, for some chains, spells in the order of the states."""
        rng, states, size = self._rng, self._states, len(self._rows)
        if self._in_sequence and rng.random() < 0.15:
            labels = np.sort(rng.integers(size, size=states - 1)).searchsorted(np.arange(size))
        else:
            rows = self._view()
            centres = rows[rng.integers(size, size=states if rng.random() < 0.6 else rng.integers(2, states + 1))]
            labels = (rows @ centres.T - 0.5 * np.vecdot(centres, centres)).argmax(1)
        return 1.0 * (labels == np.arange(states)[:, None])

    def mutated(self, parent: Replica, other: Replica | None) -> np.ndarray:
        """`other` is an optimum to cross it with."""
        kind = self._kinds[self._pick(self._shares)]
        if kind == "cross" and other is not None:
            return self._cross(parent, other)
        return getattr(self, "_split" if kind == "cross" else f"_{kind}")(parent, parent.probs.sum(1))

    def _given(self, probs: np.ndarray, shares: np.ndarray, kept: int | None = None) -> np.ndarray:
        """With `shares` (N,) given to a spare state, or else to one that has little left that is its own."""
        left = probs * (1 - shares)
        masses = np.vecdot(left, probs) + 1e-9
        if kept is not None:
            masses[kept] = np.inf
        state = masses.argmin() if masses.min() < _EMPTY else self._pick(masses**-2.0 if kept is None else 1 / masses)
        left[state] = shares
        return left

    def _split(self, parent: Replica, masses: np.ndarray) -> np.ndarray:
        """Across one column or axis, between two members, or into a core and its tails."""
        rng, state = self._rng, int(self._pick(masses))
        shares, way = parent.probs[state], rng.random()
        first, second = self._pick(shares, 2)
        if way < 0.2:
            line = self._data.logits(parent.tables[state])
        elif way < 0.4:
            line = self._rows[:, rng.integers(self._rows.shape[1])]
        else:
            centred, axes = self._axes(shares)
            if way < 0.75:
                line = centred @ axes[:, -1 if way < 0.55 else rng.integers(len(axes))]
            else:
                line = centred @ (axes @ ((centred[first] - centred[second]) @ axes))
        if self._widths and rng.random() < 0.5:  # states that last may differ only on average
            window = np.ones(self._widths[rng.integers(len(self._widths))])
            line = np.convolve(line * shares, window, "same") / (np.convolve(shares, window, "same") + 1e-300)
        return self._given(parent.probs, shares * (line > 0.5 * (line[first] + line[second])), state)

    def _birth(self, parent: Replica, masses: np.ndarray) -> np.ndarray:
        """The neighbours of one element, or the elements that are least well explained."""
        rng, size = self._rng, len(self._rows)
        if rng.random() < 0.25:
            distances, most = self._data.logits(parent.tables).max(0), size / 10
        else:
            rows = self._view()
            offsets = rows - rows[rng.integers(size)]
            distances, most = np.einsum("nd,nd->n", offsets, offsets), size / max(np.count_nonzero(masses > _EMPTY), 1)
        count = int(most * 10 ** -rng.random()) % size
        return self._given(parent.probs, 1.0 * (distances <= np.partition(distances, count)[count]))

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

    def _cross(self, parent: Replica, other: Replica) -> np.ndarray:
        """Takes one or two of another optimum's clusters, among those that it has nothing like."""
        probs, masses = parent.probs, other.probs.sum(1)
        likeness = other.probs @ probs.T
        likeness /= np.sqrt(np.outer(np.vecdot(other.probs, other.probs), np.vecdot(probs, probs))) + 1e-300
        for state in set(self._pick(np.maximum(1 - likeness.max(1), 1e-9) * (masses > _EMPTY), 2).tolist()):
            probs = self._given(probs, other.probs[state])
        return probs

    def _shake(self, parent: Replica, masses: np.ndarray) -> np.ndarray:
        """In many dimensions a component bends to each of its own points, which then never leave it."""
        size = len(self._rows)
        chosen = self._rng.random(size) < 0.6 * 10 ** -self._rng.random()
        return parent.probs[:, np.where(chosen, self._rng.integers(size, size=size), np.arange(size))]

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
