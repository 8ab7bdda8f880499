"""The modes of a density whose values are cheap in batches, by Newton's method from several starts at once."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_LENGTHS = np.array([0.03, 0.25, 1.0, 2.5])  # of a Newton step, which are tried together
_LONGEST = 1.5  # move along any direction in one step
_FLATTEST = 0.3  # curvature
_SETTLED = 0.1  # nats
_MOST_STEPS = 30


class Modes(NamedTuple):
    """`points` (K, d), the highest first, with their log densities and the covariances of Laplace's method."""

    points: np.ndarray
    logs: np.ndarray
    covariances: np.ndarray


def _derivatives(
    log_density: Callable[..., np.ndarray], points: np.ndarray, logs: np.ndarray, steps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The gradients and minus the Hessians, by central differences."""
    count, size = points.shape
    rows, columns = np.triu_indices(size, 1)
    moves = np.r_[(unit := np.eye(size)), unit[rows] + unit[columns]] * steps[:, None]
    above, below = log_density((points[:, None] + np.stack([moves, -moves])).reshape(-1, size)).reshape(2, count, -1)
    bends, curvatures = 2 * logs[:, None] - above - below, np.empty((count, size, size))
    curvatures[:, rows, columns] = 0.5 * (bends[:, size:] - bends[:, rows] - bends[:, columns])
    curvatures[:, columns, rows], curvatures[:, range(size), range(size)] = (
        curvatures[:, rows, columns],
        bends[:, :size],
    )
    return (above - below)[:, :size] / (2 * steps), curvatures / (steps[:, :, None] * steps[:, None])


def find_modes(log_density: Callable[[np.ndarray], np.ndarray], starts: np.ndarray, depth: float) -> Modes:
    """The distinct ones that `starts` (K, d) lead to, down to `depth` nats under the highest."""
    points, logs, (count, size) = starts.copy(), log_density(starts), starts.shape
    steps, covariances = np.full(starts.shape, 1e-3), np.tile(np.eye(size), (count, 1, 1))
    kept, moving = np.isfinite(logs), np.isfinite(logs)
    for turn in range(_MOST_STEPS):
        if not len(live := np.flatnonzero(kept & moving)):
            break
        slopes, curvatures = _derivatives(log_density, points[live], logs[live], steps[live])
        sound = np.isfinite(curvatures).all((1, 2))
        steps[live[~sound]] /= 10  # they reached past a wall
        if not len(live := live[sound]):
            continue
        steps[live] = np.clip(0.05 / np.sqrt(abs(curvatures[sound].diagonal(0, 1, 2))), 1e-8, 0.02)
        values, vectors = np.linalg.eigh(curvatures[sound])
        values = np.maximum(abs(values), _FLATTEST)  # so that it leaves a saddle
        covariances[live] = (vectors / values[:, None]) @ vectors.mT
        moves = vectors @ np.clip(slopes[sound, None] @ vectors / values[:, None], -_LONGEST, _LONGEST).mT
        trials = points[live, None] + _LENGTHS[:, None] * moves.mT
        found = log_density(trials.reshape(-1, size)).reshape(len(live), -1)
        gains = np.maximum(found.max(1) - logs[live], 0.0)
        points[live] = np.where(gains[:, None] > 0, trials[np.arange(len(live)), found.argmax(1)], points[live])
        logs[live] += gains
        moving[live] = (gains > _SETTLED) & ((turn < 3) | (logs[live] + 30 * gains > logs.max() - depth))
        for k in live:
            gaps = points - points[k]
            rivals = kept & (logs >= logs[k]) & (np.arange(count) != k)
            kept[k] = not (rivals & (np.vecdot(gaps @ np.linalg.inv(covariances[k]), gaps) < size)).any()
    order = [k for k in np.argsort(-logs) if kept[k] and logs[k] > logs.max() - depth]
    return Modes(points[order], logs[order], covariances[order])
