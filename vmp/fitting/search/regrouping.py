"""Which states of a gate look worth merging or splitting.

The labels are drawn from q. Where the model fits, each cluster is then a plain sample of its component, with no edge
cut off by its neighbours, so any departure from a Gaussian is a sign of two.
"""

from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from .shapes import Cloud, Clusters, Tree, price
from .tuning import CONFUSED_SHARE, MOST_MERGE_TRIALS, MOST_SPLIT_CANDIDATES, PERSISTENT_SPLIT, PROMISING_SPLIT

_FEWEST = 4  # elements, for a state to be a cluster
_STRAY = 0.05  # of the average state's elements


class Rigour(NamedTuple):
    """How many points of a cluster are looked at, and how many standard errors from Gaussian count as a sign."""

    sample: int
    sign: float


ROUGH = Rigour(500, 7.0)  # before a run has settled, its clusters are ragged
FINE = Rigour(4000, 2.5)
THOROUGH = Rigour(4000, -np.inf)


def _leaves(tree: Tree) -> list[int]:
    leaves, waiting = [], [tree]
    while waiting:
        if isinstance(tree := waiting.pop(), tuple):
            waiting += tree
        else:
            leaves.append(tree)
    return sorted(leaves)


class Split(NamedTuple):
    """Gives the `elements` of a `state` to a `spare` one, which looks `worth` so many times a component's price."""

    state: int
    spare: int
    worth: float
    elements: np.ndarray


class Move(NamedTuple):
    """Pours each tree of states into its lowest, and then makes a split."""

    trees: tuple[Tree, ...] = ()
    split: Split | None = None

    @property
    def states(self) -> frozenset[int]:
        return frozenset([*(state for tree in self.trees for state in _leaves(tree)), *(self.split or ())[:2]])

    def parts(self) -> list["Move"]:
        """The smaller merges that this one is made of."""
        trees = self.trees[0] if len(self.trees) == 1 and isinstance(self.trees[0], tuple) else self.trees
        return [Move((tree,)) for tree in trees if isinstance(tree, tuple)]

    def relabelled(self, labels: np.ndarray, states: int) -> np.ndarray:
        target = np.arange(states)
        for group in map(_leaves, self.trees):
            target[group] = group[0]
        labels = target[labels]
        if self.split is not None:
            labels[self.split.elements] = self.split.spare
        return labels


def _disjoint(trees: list[Tree]) -> list[Tree]:
    chosen, taken = [], set[int]()
    for tree in trees:
        if taken.isdisjoint(_leaves(tree)):
            chosen.append(tree)
            taken.update(_leaves(tree))
    return chosen


def _batched(trees: list[Tree]) -> list[Move]:
    together = max(1, -(-len(trees) // MOST_MERGE_TRIALS))
    return [Move(tuple(trees[i : i + together])) for i in range(0, len(trees), together)]


def strays(sizes: np.ndarray) -> list[Tree]:
    """Two states that hold only outliers, if none is empty. Each is most like some cluster, yet they can share one."""
    order = np.argsort(sizes, kind="stable")[:2].tolist()
    few = len(sizes) > 2 and sizes.all() and sizes[order[1]] < max(_FEWEST, _STRAY * sizes.mean())
    return [(order[0], order[1])] if few else []


class Grouping:
    """The features (N, D) of a gate's elements, by their `labels` (N,)."""

    def __init__(self, rows: np.ndarray, labels: np.ndarray, states: int, rigour: Rigour, rng: np.random.Generator):
        self._rows, self._labels, self._rigour, self._rng = rows, labels, rigour, rng
        self._sizes = sizes = np.bincount(labels, minlength=states)
        self._members = np.split(np.argsort(labels.astype(np.min_scalar_type(states)), kind="stable"), sizes.cumsum())
        self.used, self._spare = np.flatnonzero(sizes).tolist(), np.flatnonzero(sizes == 0).tolist()

    def _sample(self, group: list[int]) -> np.ndarray:
        step = -(-self._sizes[group].sum() // self._rigour.sample)
        return np.concatenate([self._members[state][::step] for state in group])

    # Merges

    @cached_property
    def _clusters(self) -> Clusters:
        return Clusters({x: self._rows.take(self._sample([x]), 0) for x in self.used}, self._sizes[self.used])

    def _is_one(self, tree: Tree) -> bool:
        group = _leaves(tree)
        sample, size = self._sample(group), self._sizes[group].sum()
        cloud = Cloud(self._rows.take(sample, 0))
        overfit = (len(group) - 1) * cloud.order * (cloud.order + 3) / 4 / cloud.count
        gain = cloud.gain_as_pieces(np.searchsorted(group, self._labels[sample])) - overfit
        return not gain * size > price(cloud.order, size)

    def groups(self) -> list[Tree]:
        """The largest sets of states that each look like the pieces of one Gaussian."""
        groups, waiting = list[Tree](), self._clusters.trees()
        while waiting:
            if isinstance(tree := waiting.pop(), tuple):
                if self._is_one(tree):
                    groups.append(tree)
                else:
                    waiting += tree
        return groups

    def gaussian_share(self) -> float:
        """Of the elements, in clusters that look Gaussian once those that are pieces of one are joined."""
        groups = [_leaves(tree) for tree in self.groups()]
        groups += [[state] for state in set(self.used).difference(*groups)]
        clouds = ((group, Cloud(self._rows.take(self._sample(group), 0))) for group in groups)
        plain = (group for group, x in clouds if x.order == self._rows.shape[1] and x.evidence() < self._rigour.sign)
        return sum(int(self._sizes[group].sum()) for group in plain) / len(self._labels)

    def neighbours(self) -> list[Tree]:
        """Each state with the one that it is most like."""
        return self._clusters.pairs()

    def confused(self, first: np.ndarray, second: np.ndarray) -> list[Tree]:
        """The pairs of states that two draws (N,) of the labels often swap, the most often first."""
        states = len(self._sizes)
        swaps = np.bincount(first * states + second, minlength=states**2).reshape(states, states)
        swaps = (swaps + swaps.T)[np.ix_(self.used, self.used)]
        shares = np.triu(swaps / np.maximum(np.minimum.outer(swaps.sum(1), swaps.sum(1)), 1), 1)
        least = 0 if self._rigour is THOROUGH else CONFUSED_SHARE
        order = np.argsort(-shares, axis=None)[: min(len(shares), np.count_nonzero(shares > least))]
        return [(self.used[a], self.used[b]) for a, b in zip(*np.unravel_index(order, shares.shape))]

    # Splits

    def _division(self, state: int, in_sequence: bool) -> tuple[float, np.ndarray] | None:
        """If a cluster looks like two: what dividing it is worth, and the elements that leave."""
        members, rigour = self._members[state], self._rigour
        cloud = Cloud(self._rows.take(self._sample([state]), 0))
        if cloud.order and cloud.evidence() > rigour.sign:
            boundary = cloud.boundary()
            worth = boundary.gain * len(members) / price(cloud.order, len(members))
            if worth > (-np.inf if rigour is THOROUGH else PROMISING_SPLIT):
                return worth, members[boundary.log_odds(self._rows[members]) > self._rng.logistic(size=len(members))]
        if cloud.order and in_sequence:
            evidence, drift = Cloud(self._rows[members]).persistence()
            if evidence > max(rigour.sign, PERSISTENT_SPLIT):
                return PROMISING_SPLIT, members[drift > 0]
        return None

    def moves(self, groups: list[Tree], pairs: list[Tree], in_sequence: bool) -> list[Move]:
        """Those merges, and the splits that look worthwhile; the likeliest first."""
        merging = {state for tree in groups for state in _leaves(tree)}
        merges = _batched(groups) + (_batched(_disjoint(pairs)) if len(pairs) > 4 * MOST_MERGE_TRIALS else [])
        merges += [Move((pair,)) for pair in pairs[: 4 * MOST_MERGE_TRIALS]]
        candidates = [
            x for x in self.used if x not in merging and self._sizes[x] >= _FEWEST and (self._spare or not groups)
        ]
        candidates = sorted(candidates, key=lambda state: -self._sizes[state])[:MOST_SPLIT_CANDIDATES]
        divisions = {x: division for x in candidates if (division := self._division(x, in_sequence))}
        splits, partners = [], pairs + strays(self._sizes) + self.neighbours() if divisions and not self._spare else []
        for i, state in enumerate(sorted(divisions, key=lambda state: -divisions[state][0])):
            if self._spare:
                splits.append(Move((), Split(state, self._spare[i % len(self._spare)], *divisions[state])))
            elif pair := next((x for x in partners if state not in _leaves(x)), None):
                splits.append(Move((pair,), Split(state, _leaves(pair)[1], *divisions[state])))
        return [move for pair in zip_longest(merges, splits) for move in pair if move is not None]
