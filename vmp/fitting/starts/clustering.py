"""Quick clusterings of feature rows, to start a gate from."""

from typing import Any

import numpy as np
from scipy.linalg import qr

from ...kernels.threads import parallel_map, split

_SAMPLE = 3000  # rows that place the centres
_LLOYD_STEPS = 10
_MOST_SPREAD = 1000  # centres; placing each takes a pass over the sample
_ITERATIONS = 9
_TURNS = 25
_SAME_SKEW = 1e-3  # relative


def embedded(features: Any, clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Sparse rows (N, C) as unit vectors in their leading singular directions, by subspace iteration."""
    squares = np.add.reduceat(np.append(features.data, 0) ** 2, features.indptr[:-1])[:, None]
    weights = 1 / np.maximum(squares, 1e-300)  # as if each row were of unit length
    basis = _whitened(rng.standard_normal((features.shape[1], min(clusters + 2, *features.shape))))
    for _ in range(_ITERATIONS):
        image = features.T @ (weights * (features @ basis))
        # Centring the unwanted eigenvalues on zero halves the number of iterations.
        basis = _whitened(image - 0.45 * np.linalg.eigvalsh(basis.T @ image)[0] * basis)
    rows = np.sqrt(weights) * (features @ basis)
    rows = rows @ np.linalg.eigh(rows.T @ rows)[1][:, -clusters:]
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)


def embedded_counts(table: Any, clusters: int, rng: np.random.Generator) -> np.ndarray:
    """As `embedded`, for a CSR table of counts, which it overwrites. Repeats and common columns say less."""
    np.sqrt(table.data, out=table.data)
    totals = table.sum(0)
    table.data *= ((totals + totals.mean() + 1e-300) ** -0.5)[table.indices]
    return embedded(table, clusters, rng)


def _whitened(columns: np.ndarray) -> np.ndarray:
    spread, turn = np.linalg.eigh(columns.T @ columns)
    return columns @ (turn / np.sqrt(np.maximum(spread, 1e-24 * spread[-1] + 1e-300)))


def shares(points: np.ndarray, clusters: int, rng: np.random.Generator) -> np.ndarray:
    """How much of each point (N, D) belongs to each cluster, where points are blends of a few, as documents are.

    The axes are turned until the points are as skewed along them as they can be, which points each at a cluster.
    Half of every point is then spread evenly: no cluster takes up a category that it has not seen.
    """
    white = _whitened(points)
    sample = white[:: 1 + len(white) // max(_SAMPLE, 30 * clusters)]
    turn, skew = _most_skewed(sample, rng.standard_normal((white.shape[1], clusters)))
    if len(sample) >= clusters:
        # Random axes can end with two in one cluster and none in another. The points that column pivoting picks are
        # nearly orthogonal, so they start in different clusters (Damle, Minden and Ying, 2019).
        pivots = qr(sample.T, mode="r", pivoting=True, check_finite=False)[1][:clusters]
        other, other_skew = _most_skewed(sample, sample[pivots].T)
        turn = other if other_skew > (1 + _SAME_SKEW) * skew else turn
    weights = np.maximum(white @ turn, 0) ** 2 + 1e-300
    return 0.5 * weights / weights.sum(1, keepdims=True) + 0.5 / clusters


def _most_skewed(points: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, float]:
    """Orthogonal axes (D, K), climbed from these, and the sum of the cubes of the points' positive parts on them."""
    parts, skew = np.maximum(points @ axes, 0), 0.0
    for _ in range(_TURNS):
        left, _, right = np.linalg.svd(points.T @ parts**2, full_matrices=False)
        axes = left @ right
        parts = np.maximum(points @ axes, 0)
        before, skew = skew, float(np.einsum("nk,nk,nk->", parts, parts, parts))
        if skew - before <= 1e-6 * skew:
            break
    return axes, skew


def draw_by_group(probs: np.ndarray, groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A label for each of the `groups` (N,) from its row of `probs` (G, K), with no (N, K) array."""
    ends, labels = (np.cumsum(probs, 1) + np.arange(len(probs))[:, None]).ravel(), np.empty(len(groups), np.int32)
    for part in split(len(groups), len(groups) // 2**16):
        own = groups[part].astype(np.intp)
        found = ends.searchsorted(own + rng.random(len(own))) - own * probs.shape[1]
        labels[part] = found.clip(0, probs.shape[1] - 1)
    return labels


def nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """The closest of the centres (K, D) to each of the points (N, D)."""
    half_norms = 0.5 * (centres * centres).sum(1)

    def label(rows: slice) -> np.ndarray:
        scores = points[rows] @ centres.T
        scores -= half_norms
        return scores.argmax(1)

    return np.concatenate(parallel_map(label, split(len(points), len(points) * len(centres) // 2**17)))


def _spread_out(sample: np.ndarray, weights: np.ndarray, clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Some of the points (N, D), far from each other, by greedy k-means++."""
    norms = (sample * sample).sum(1)
    distances, picks, trials = np.full(len(sample), np.inf), list[int](), 2 + int(2 * np.log(clusters))
    for _ in range(clusters):
        mass = np.cumsum(weights * distances if picks else weights)
        tried = np.searchsorted(mass, rng.random(trials if picks else 1) * mass[-1]).clip(max=len(sample) - 1)
        options = np.clip(norms[tried, None] - 2 * sample[tried] @ sample.T + norms, 0, distances)
        best = np.argmin(options @ weights)
        distances = options[best]
        picks.append(tried[best])
    return sample[picks]


def k_means(
    points: np.ndarray, clusters: int, rng: np.random.Generator, weights: np.ndarray | None = None
) -> np.ndarray:
    """Labels (N,) from a few of Lloyd's steps on a sample of the points (N, D)."""
    size = max(_SAMPLE, min(30 * clusters, 5 * _SAMPLE), 3 * clusters)
    chosen: Any = slice(None)
    if len(points) > size:
        chosen = rng.choice(len(points), size, replace=False)
        chosen[0] = np.einsum("nd,nd->n", points, points).argmax()  # a wild row would spoil any cluster but its own
    sample = points[chosen]
    weights = np.ones(len(sample)) if weights is None else weights[chosen] + 1e-300
    if clusters <= _MOST_SPREAD:
        centres = _spread_out(sample, weights, clusters, rng)
    else:
        centres = sample[rng.choice(len(sample), clusters, replace=clusters > len(sample))]
    labels, weighted = None, np.vstack([sample.T * weights, weights])
    for _ in range(_LLOYD_STEPS):
        labels, before = nearest(sample, centres), labels
        if before is not None and (labels == before).all():
            break
        sums = np.array([np.bincount(labels, row, clusters) for row in weighted]).T
        centres = np.where(sums[:, -1:] > 0, sums[:, :-1] / np.maximum(sums[:, -1:], 1e-300), centres)
    return nearest(points, centres)
