"""Quick clusterings of feature rows, to start a gate from."""

from typing import Any

import numpy as np
from scipy import sparse

from ..kernels.threads import parallel_map, split

_SAMPLE = 3000  # rows that place the centres
_LLOYD_STEPS = 10


def embedded(features: Any, clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Sparse rows (N, C) as unit vectors in their leading singular directions, by subspace iteration."""
    lengths = np.sqrt(features.multiply(features).sum(1))
    features = sparse.diags_array(1 / np.maximum(lengths, 1e-300)) @ features
    rank = min(clusters + 2, *features.shape)
    basis = rng.standard_normal((features.shape[1], rank))
    for _ in range(6):
        basis = features.T @ (features @ basis)
        spread, turn = np.linalg.eigh(basis.T @ basis)
        basis = basis @ (turn / np.sqrt(np.maximum(spread, 1e-24 * spread[-1] + 1e-300)))
    rows = features @ basis
    rows = rows @ np.linalg.eigh(rows.T @ rows)[1][:, -clusters:]
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)


def nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """The closest of the centres (K, D) to each of the points (N, D)."""
    half_norms = 0.5 * (centres * centres).sum(1)

    def label(rows: slice) -> np.ndarray:
        scores = points[rows] @ centres.T
        scores -= half_norms
        return scores.argmax(1)

    return np.concatenate(parallel_map(label, split(len(points), len(points) * len(centres) // 2**17)))


def k_means(
    points: np.ndarray, clusters: int, rng: np.random.Generator, weights: np.ndarray | None = None
) -> np.ndarray:
    """Labels (N,) from greedy k-means++ and a few of Lloyd's steps, on a sample of the points (N, D)."""
    size = max(_SAMPLE, 30 * clusters)
    chosen = rng.choice(len(points), size, replace=False) if len(points) > size else slice(None)
    sample = points[chosen]
    weights = np.ones(len(sample)) if weights is None else weights[chosen] + 1e-300
    norms = (sample * sample).sum(1)
    distances, picks, trials = np.full(len(sample), np.inf), list[int](), 2 + int(2 * np.log(clusters))
    for _ in range(clusters):
        mass = np.cumsum(weights * distances if picks else weights)
        tried = np.searchsorted(mass, rng.random(trials if picks else 1) * mass[-1]).clip(max=len(sample) - 1)
        options = np.clip(norms[tried, None] - 2 * sample[tried] @ sample.T + norms, 0, distances)
        best = np.argmin(options @ weights)
        distances = options[best]
        picks.append(tried[best])
    centres, labels = sample[picks], None
    for _ in range(_LLOYD_STEPS):
        labels, before = nearest(sample, centres), labels
        if before is not None and (labels == before).all():
            break
        members = (labels == np.arange(clusters)[:, None]) * weights
        totals = members.sum(1, keepdims=True)
        centres = np.where(totals > 0, members @ sample / np.maximum(totals, 1e-300), centres)
    return nearest(points, centres)
