"""Which clusters of a mixture look worth splitting or merging, judged cheaply from their features.

Along a line, points score what describing them as two Gaussians gains over one. One Gaussian
cut in the middle scores about -0.19 a point, so more than that is a sign of two clusters.
"""

from itertools import zip_longest
from typing import NamedTuple

import numpy as np

_ONE_GAUSSIAN = -0.187
_SIGNIFICANT = 3.0  # standard errors
_PLAIN = 7.0  # before a run has settled, its clusters are ragged, and only plain signs count
_SAMPLE = 400  # points of each cluster that are looked at


class Cut(NamedTuple):
    """A plane through cluster `a`, or between `a` and `b`. `gain` is in nats; `evidence` in standard errors."""

    gain: float
    evidence: float
    a: int
    b: int
    normal: np.ndarray | None = None
    offset: float = 0.0


class Move(NamedTuple):
    """Pours `merge.b` into `merge.a`; then gives the far side of `split` to the state `spare`."""

    merge: Cut | None
    split: Cut | None = None
    spare: int = -1

    @property
    def states(self) -> list[int]:
        merged = [] if self.merge is None else [self.merge.a, self.merge.b]
        return merged + ([] if self.split is None else [self.split.a, self.spare])

    def relabelled(self, labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
        labels = labels.copy()
        if self.merge is not None:
            labels[labels == self.merge.b] = self.merge.a
        if self.split is not None:
            members = np.flatnonzero(labels == self.split.a)
            labels[members[rows[members] @ self.split.normal > self.split.offset]] = self.spare
        return labels


def _score(share: np.ndarray, gap: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """For each point, from the left group's share, the gap between the two means, and their variances."""
    within = share * left + (1 - share) * right
    total = within + share * (1 - share) * gap**2
    entropy = -share * np.log(share) - (1 - share) * np.log1p(-share)
    return 0.5 * np.log((total + 1e-300) / (within + 1e-12 * total + 1e-300)) - entropy


def _evidence(score: np.ndarray, count: np.ndarray) -> np.ndarray:
    return (score - _ONE_GAUSSIAN) * np.sqrt(count) / 0.5


def _split(points: np.ndarray, state: int, size: int) -> Cut:
    centre = points.mean(0)
    centred = points - centre
    normal = centred[np.argmax(np.einsum("nd,nd->n", centred, centred))]
    for _ in range(6):  # towards the principal axis
        normal = centred @ normal @ centred
        normal /= np.linalg.norm(normal) + 1e-300
    line = np.sort(centred @ normal)
    counts, sums = np.arange(1, len(line)), np.cumsum(line)[:-1]
    best = np.argmax(sums**2 / (counts * counts[::-1]))  # the best cut into two means
    left, right = line[: best + 1], line[best + 1 :]
    score = _score(np.float64(len(left) / len(line)), right.mean() - left.mean(), left.var(), right.var())  # type: ignore
    offset = centre @ normal + 0.5 * (left[-1] + right[0])
    return Cut(float(score * size), float(_evidence(score, len(line))), state, state, normal, offset)  # type: ignore


def _merges(samples: dict[int, np.ndarray], sizes: np.ndarray) -> list[Cut]:
    """Each cluster with the one that it would lose least by joining; the least loss first."""
    states = np.array(list(samples))
    centres = np.array([points.mean(0) for points in samples.values()])
    gaps = np.empty((len(states), len(states)))
    spreads = np.empty_like(gaps)  # of cluster i, along the line to cluster j
    for i, points in enumerate(samples.values()):
        lines = centres - centres[i]
        gaps[i] = np.linalg.norm(lines, axis=1)
        spreads[i] = (((points - centres[i]) @ lines.T) ** 2).mean(0) / (gaps[i] ** 2 + 1e-300)
    totals = sizes[states][:, None] + sizes[states]
    scores = _score(sizes[states][:, None] / totals, gaps, spreads, spreads.T)
    # Next to a much larger cluster a small one scores near zero wherever it is; the gap in sds tells more.
    apart = gaps / np.sqrt(np.maximum(spreads, spreads.T) + 1e-300)
    np.fill_diagonal(apart, np.inf)
    pairs = sorted({(min(i, j), max(i, j)) for i, j in enumerate(apart.argmin(1).tolist()) if i != j})
    cuts = [
        Cut(-float(scores[i, j] * totals[i, j]), float(apart[i, j]), int(states[i]), int(states[j])) for i, j in pairs
    ]
    return sorted(cuts, key=lambda cut: cut.evidence)


def candidate_moves(rows: np.ndarray, labels: np.ndarray, states: int, thorough: bool, settled: bool) -> list[Move]:
    """The likeliest first. Unless `thorough`, only those with clear signs in the features."""
    sizes = np.bincount(labels, minlength=states)
    order, ends = np.argsort(labels.astype(np.int32 if states > 2**15 else np.int16), kind="stable"), np.cumsum(sizes)
    samples = {
        state: rows[order[ends[state] - size : ends[state] : -(-size // _SAMPLE)]]
        for state, size in enumerate(sizes)
        if size
    }
    splits = [_split(points, state, sizes[state]) for state, points in samples.items() if len(points) >= 4]
    splits = sorted(
        (cut for cut in splits if thorough or cut.evidence > (_SIGNIFICANT if settled else _PLAIN)),
        key=lambda cut: -cut.evidence,
    )
    merges = _merges(samples, sizes)
    moves = []
    if len(samples) < states:
        moves += [Move(None, split, int(np.argmin(sizes))) for split in splits]
    for split in splits if len(samples) == states else ():
        others = [merge for merge in merges if split.a not in (merge.a, merge.b)]
        moves += [Move(merge, split, merge.b) for merge in others[:1] if thorough or merge.gain + split.gain > 0]
    # The two halves of one Gaussian lie 2.6 of their own sds apart.
    alone = [Move(merge) for merge in merges if thorough or merge.evidence < 3.2]
    return [move for pair in zip_longest(moves, alone) for move in pair if move is not None]
