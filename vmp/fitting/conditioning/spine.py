"""Importance sampling along one coordinate that bends or scales the others, as on a thin ridge or in a funnel.

No few Gaussians cover such a density. But the rest is near one at each value of that coordinate, so a walk along it
matches a Gaussian at each step, and the proposal interpolates between them.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from ...kernels.special import softmax
from .importance import Sample, tempered

LogDensity = Callable[[np.ndarray], np.ndarray]

_DF = 6.0  # of the t that is drawn about each Gaussian
_DEPTH = 9.0  # nats under the peak, where a walk ends
_MOST_STEPS, _MOST_MATCHES = 150, 8
_DRAWS, _ENOUGH = 12_000, 600  # and the effective number that must be left of them


class _Knot(NamedTuple):
    """The `mean` of the rest `at` one value, its covariance's `root`, and the `log` of its integral."""

    at: float
    mean: np.ndarray
    root: np.ndarray
    log: float


def _students(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    half = rng.standard_normal((count // 2, size)) * np.sqrt(_DF / rng.chisquare(_DF, (count // 2, 1)))
    return np.stack([half, -half], 1).reshape(-1, size)


def _log_student(scores: np.ndarray, roots: np.ndarray) -> np.ndarray:
    size = scores.shape[1]
    height = special.gammaln((_DF + size) / 2) - special.gammaln(_DF / 2) - size / 2 * math.log(_DF * math.pi)
    volumes = np.log(roots.diagonal(0, -2, -1)).sum(-1)
    return height - volumes - (_DF + size) / 2 * np.log1p(np.vecdot(scores, scores) / _DF)


def _matched(log_density: LogDensity, guess: _Knot, scores: np.ndarray) -> _Knot:
    at, mean, root, _ = guess
    for _ in range(_MOST_MATCHES):
        logs = log_density(np.c_[np.full(len(scores), at), mean + scores @ root.T]) - _log_student(scores, root)
        if not np.isfinite(logs.max()):
            return guess._replace(log=-math.inf)
        masses, power = tempered(logs, len(scores) / 4)
        gaps = scores - (centre := masses @ scores)
        spread = gaps.T * masses @ gaps + 1e-4 * np.eye(len(mean))
        mean, root = mean + root @ centre, root @ np.linalg.cholesky(spread)
        if power == 1 and np.linalg.eigvalsh(spread)[-1] < 1.3:  # draws that are too narrow can weigh evenly
            break
    return _Knot(at, mean, root, float(special.logsumexp(logs)) - math.log(len(logs)))


def _worths(knots: list[_Knot], first: _Knot) -> np.ndarray:
    """Logs of the mass times the reach from the `first`, since a funnel's far end makes much of a variance."""
    means, roots = np.array([x.mean for x in knots]), np.array([x.root for x in knots])
    squares = ((means - first.mean) ** 2 + (roots**2).sum(2)) / (first.mean**2 / 100 + (first.root**2).sum(1))
    return np.array([x.log for x in knots]) + np.log1p(squares.max(1) / 10)


def _walk(log_density: LogDensity, first: _Knot, step: float, scores: np.ndarray) -> list[_Knot]:
    """In one direction, by steps over which the Gaussian and its mass change smoothly."""
    knots, slope, peak = [first], 0.0, first.log
    for _ in range(_MOST_STEPS):
        last = knots[-1]
        guess = last._replace(at=last.at + step, mean=last.mean + step * slope)
        new = _matched(log_density, guess, scores)
        miss = np.linalg.norm(np.linalg.solve(new.root, new.mean - guess.mean)) / 3
        stretch = abs(np.log(np.linalg.svd(np.linalg.solve(last.root, new.root), compute_uv=False))).max() / 0.7
        change = max(math.sqrt(miss), stretch, abs(new.log - last.log) / 2)
        if change < 2:
            knots, slope, peak = [*knots, new], (new.mean - last.mean) / step, max(peak, new.log)
            if _worths([new], first)[0] < peak - _DEPTH:
                break
        step *= min(max(1 / max(change, 1e-9), 0.25), 1.6)
    return knots[1:]


class _Spine:
    """A proposal: the first coordinate has a histogram between the knots, and the rest a t given it."""

    def __init__(self, knots: list[_Knot], first: _Knot) -> None:
        self.places, self._means, self._roots, logs = map(np.array, zip(*knots))
        self._widths, both = np.diff(self.places), np.array([logs, _worths(knots, first)])
        self._shares = [0.7, 0.3] @ softmax(0.8 * np.logaddexp(both[:, 1:], both[:, :-1]) + np.log(self._widths))[0]

    def _given(self, at: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The bins, and the means and the roots."""
        k = np.clip(np.searchsorted(self.places, at) - 1, 0, len(self._widths) - 1)
        share = np.clip((at - self.places[k]) / self._widths[k], 0, 1)[:, None]
        roots = self._roots[k] + share[..., None] * (self._roots[k + 1] - self._roots[k])
        return k, self._means[k] + share * (self._means[k + 1] - self._means[k]), roots

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        scores = _students(count, self._means.shape[1], rng)
        at = np.interp((np.arange(len(scores)) + 0.5) / len(scores), np.r_[0, np.cumsum(self._shares)], self.places)
        _, means, roots = self._given(at)
        return np.c_[at, means + np.einsum("nij,nj->ni", roots, scores)]

    def log_density(self, points: np.ndarray) -> np.ndarray:
        k, means, roots = self._given(at := points[:, 0])
        scores = np.linalg.solve(roots, (points[:, 1:] - means)[..., None])[..., 0]
        logs = np.log(self._shares / self._widths)[k] + _log_student(scores, roots)
        return np.where((self.places[0] <= at) & (at <= self.places[-1]), logs, -np.inf)


def along(log_density: LogDensity, axis: int, starts: np.ndarray, cov: np.ndarray, rng: np.random.Generator) -> Sample:
    """Walks from each of the `starts` (K, d) that no earlier walk has passed. `cov` (d, d) guesses the local spread."""
    order = np.r_[axis, np.delete(np.arange(len(cov)), axis)]

    def ordered(points: np.ndarray) -> np.ndarray:
        return log_density(points[:, np.argsort(order)])

    root, spines = np.linalg.cholesky(cov[np.ix_(order, order)]), list[_Spine]()
    scores = _students(100 * len(cov), len(cov) - 1, rng)
    for start in starts[:, order]:
        if not any(x.places[0] < start[0] < x.places[-1] for x in spines):
            first = _Knot(start[0], start[1:], root[1:, 1:], 0.0)
            first = _matched(ordered, _matched(ordered, first, scores), scores)
            down, up = (_walk(ordered, first, side * root[0, 0] / 2, scores) for side in (-1, 1))
            spines += [_Spine([*down[::-1], first, *up], first)] if down and up else []
    if not spines:
        return Sample(starts, np.ones(len(starts)), [-math.inf], False)
    points = np.concatenate([x.draw(_DRAWS // len(spines), rng) for x in spines])
    proposal = np.logaddexp.reduce([x.log_density(points) for x in spines]) + math.log(len(points) / len(spines))
    masses, total = softmax(ordered(points) - proposal)
    kept = masses > 1e-14
    return Sample(points[kept][:, np.argsort(order)], masses[kept], [float(total[0])], masses @ masses < 1 / _ENOUGH)
