"""Sequential Monte Carlo, for a density that no mixture of Gaussians is near enough to, such as a cone's.

A population is tempered from a proposal to the density (Del Moral, Doucet and Jasra, 2006). Between temperatures it
takes Crank-Nicolson steps that leave a Student's t as it is, and need no gradient.
"""

import math
from collections.abc import Callable

import numpy as np

from ...kernels.special import softmax
from .importance import Proposal, Sample, evenly, tempered

_SIZE, _DF = 1000, 8.0  # of the population; and of the t
_ACCEPTED = 0.25
_BETWEEN, _SNAPSHOTS = 1.0, 6  # the distance that it moves at each temperature, in sds squared; and at the last one


class _Population:
    """`logs` (2, n) are those of the proposal and of the density at the `points`."""

    def __init__(self, both: Callable[[np.ndarray], np.ndarray], points: np.ndarray, rng: np.random.Generator) -> None:
        self._both, self._rng, self._length = both, rng, 0.5
        self.points, self.logs, self.steps = points, both(points), 0

    def resample(self, masses: np.ndarray) -> None:
        rows = evenly(masses, _SIZE, self._rng.random())
        self.points, self.logs = self.points[rows], self.logs[:, rows]

    def move(self, power: float, distance: float, most_steps: int) -> None:
        """Each half's t is fitted to the other half. One fitted to its own points would draw them together."""
        rng, size, mix = self._rng, self.points.shape[1], np.array([1 - power, power])
        others = self.points.reshape(2, -1, size)[::-1]
        centres = others.mean(1, keepdims=True)
        roots = np.linalg.cholesky((others - centres).mT @ (others - centres) / others.shape[1])
        scores = np.linalg.solve(roots, (others[::-1] - centres).mT).mT.reshape(-1, size)
        while distance > 0 and self.steps < most_steps:
            widths = _DF + np.vecdot(scores, scores)
            noise = rng.standard_normal(scores.shape) * np.sqrt(widths / rng.chisquare(_DF + size, _SIZE))[:, None]
            lengths = np.minimum(self._length * np.exp(0.5 * rng.standard_normal((_SIZE, 1))), 1.0)
            trials = np.sqrt(1 - lengths**2) * scores + lengths * noise
            logs = self._both(points := (centres + trials.reshape(others.shape) @ roots.mT).reshape(-1, size))
            odds = mix @ (logs - self.logs) + 0.5 * (_DF + size) * np.log((_DF + np.vecdot(trials, trials)) / widths)
            taken = odds > -rng.standard_exponential(_SIZE)
            distance -= 0.5 * np.sum((trials - scores)[taken] ** 2) / scores.size
            scores[taken], self.points[taken], self.logs[:, taken] = trials[taken], points[taken], logs[:, taken]
            self._length, self.steps = min(self._length * math.exp(taken.mean() - _ACCEPTED), 3.0), self.steps + 1


def moved(
    log_density: Callable[[np.ndarray], np.ndarray], proposal: Proposal, most: float, rng: np.random.Generator
) -> Sample:
    """It has settled if it took under `most` evaluations."""

    def both(points: np.ndarray) -> np.ndarray:
        return np.maximum([proposal.log_density(points), log_density(points)], -1e100)

    population, most_steps = _Population(both, proposal.draw(4 * _SIZE, rng), rng), int(most / _SIZE)
    power, total, snapshots = 0.0, 0.0, list[np.ndarray]()
    while power < 1 and population.steps < most_steps:
        logs = (1 - power) * (population.logs[1] - population.logs[0])
        share = tempered(logs, 0.5 * np.sum(logs > logs.max() - 1e10))[1]
        masses, log_sum = softmax(share * logs)
        power, total = 1.0 if share == 1 else power + share * (1 - power), total + log_sum[0] - math.log(len(logs))
        population.resample(masses)
        population.move(power, _BETWEEN, most_steps)
    for _ in range(_SNAPSHOTS):
        population.move(power, 1.0, most_steps)
        snapshots.append(population.points.copy())
    points = np.concatenate(snapshots)
    return Sample(points, np.full(len(points), 1 / len(points)), [float(total)], population.steps < most_steps)
