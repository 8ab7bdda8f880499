"""Integrating a density of a few coordinates, each of whose values costs a refit.

Each axis is walked, and warped so that the density along it is a standard normal: that takes up walls and long tails.
What is left, the axes' interaction, is a Gaussian process, which is evaluated next where it is least sure and the
density is high. That is active Bayesian quadrature (Gunter and others, 2014; Acerbi, 2018), in place of INLA's grid.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import ndtri

from ...kernels.linalg import sum_rows
from ...kernels.special import LOG_2PI, softmax
from ...kernels.threads import split
from .profiles import Profile, walk

_ALONE, _TOGETHER = (0.8, 10.0), (1.5, 12.0)  # a walk's pace in sds and its depth in nats, for one axis and for several
_SEARCHED, _CANDIDATES, _FINAL = 512, 256, 4096  # quasi-random points
_PROPOSAL = (1.25, 0.75), (2.5, 0.25)  # Gaussians for importance sampling: each one's width in sds, and its share
_REACH = 5.0  # sds over which the process varies
_LOW = 12.0  # nats under the peak, where no mass is left
_SURE = 0.06  # nats of error in a batch that was predicted before it was evaluated
_MOST_PARTS = 64


@dataclass
class Design:
    """`points` (K, d) are where the density was evaluated, as the `kept` of all its calls; `weights` integrate by them.

    `cloud` (M, d) with its `masses` is the density itself, finely. It `is_sure` if its last points held no surprise.
    """

    kept: np.ndarray
    points: np.ndarray
    weights: np.ndarray
    cloud: np.ndarray
    masses: np.ndarray
    log_total: float
    is_sure: bool = True


@cache
def _normals(count: int, dimensions: int) -> np.ndarray:
    """A Kronecker sequence of the generalised golden ratio, as standard normals in mirrored pairs."""
    ratio = 2.0
    for _ in range(40):
        ratio = (1 + ratio) ** (1 / (dimensions + 1))
    half = ndtri((0.5 + np.arange(1, count // 2 + 1)[:, None] * ratio ** -np.arange(1.0, dimensions + 1)) % 1)
    return np.stack([half, -half], 1).reshape(count, dimensions)


@cache
def _proposed(count: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Points (count, size) of the `_PROPOSAL`, and its log density there but for the 2 pi."""
    offsets = np.vstack([width * _normals(int(share * count), size) for width, share in _PROPOSAL])
    squares = _lengths(offsets)
    return offsets, np.logaddexp.reduce([math.log(x / w**size) - 0.5 * squares / w**2 for w, x in _PROPOSAL])


def _lengths(points: np.ndarray) -> np.ndarray:
    """Squared."""
    return sum_rows(points * points)


def _squares(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The squared distances (len(a), len(b)), as one matrix product."""
    left, right = np.ones((a.shape[1] + 2, len(a))), np.ones((a.shape[1] + 2, len(b)))
    left[2:], right[2:] = a.T, -2 * b.T
    left[0], right[1] = np.einsum("in,in->n", left[2:], left[2:]), 0.25 * np.einsum("in,in->n", right[2:], right[2:])
    return np.abs(squares := left.T @ right, out=squares)


_pairs = cache(np.triu_indices)


def _quadratic(x: np.ndarray) -> np.ndarray:
    """(n, features): 1, each coordinate, and each product of two."""
    rows, (first, second) = np.ones((x.shape[1] + 1, len(x))), _pairs(x.shape[1] + 1)
    rows[1:] = x.T
    return (rows[first] * rows[second]).T


class _Surrogate:
    """The log density in warped coordinates: a standard normal's, plus a quadratic and a Gaussian process.

    Points far under the peak count as noisy, so that a wall does not bend the bulk; but they are known to be low.
    `root` is that of a covariance, in whose sds the process varies.
    """

    is_cautious = False  # whether to discount the mass that lies far from any evaluation, which may be made up

    def __init__(self, points: np.ndarray, logs: np.ndarray, root: np.ndarray) -> None:
        self._peak, self._scaling = logs.max(), np.linalg.inv(root).T * (math.sqrt(5) / _REACH)
        self._points, depths = points, self._peak - logs
        noise = 0.003 + 0.002 * depths**2 + 0.3 * np.maximum(depths - _LOW, 0)
        covariance, prior = self._kernel(points, points), 0.5 * (points**2).sum(1)
        for _ in range(3):
            self._inverse = np.linalg.inv(covariance + np.diag(noise**2))
            self._weights = self._inverse @ (prior - depths)
            if not (high := (noise > 0.5) & (prior - covariance @ self._weights < 0.8 * _LOW)).any():
                break
            depths, noise = np.where(high, np.minimum(depths, 1.5 * _LOW), depths), np.where(high, 0.5, noise)

    def _kernel(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Matern's of order 5/2, and that of a quadratic."""
        distance = np.sqrt(squares := _squares(a @ self._scaling, b @ self._scaling))
        squares += 3 * distance + 3
        squares *= np.exp(np.subtract(math.log(3), distance, out=distance), out=distance)
        squares += _quadratic(a) @ (0.1 * _quadratic(b)).T
        return squares

    def _variances(self, points: np.ndarray, cross: np.ndarray) -> np.ndarray:
        return np.maximum(9 + 0.1 * _lengths(_quadratic(points)) - sum_rows((cross @ self._inverse) * cross), 0.0)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        logs = []
        for tile in (points[rows] for rows in split(len(points), len(points) * len(self._points) >> 14)):  # in cache
            cross = self._kernel(tile, self._points)
            doubt = np.maximum(self._variances(tile, cross) - 0.3, 0.0) if self.is_cautious else 0.0
            logs.append(cross @ self._weights - 10 * doubt)
        return self._peak + np.minimum(np.concatenate(logs) - 0.5 * _lengths(points), 1.0)

    def cloud(self, count: int, centre: np.ndarray, root: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """Points about a centre, their masses and the log of the integral, by importance sampling."""
        size = len(centre)
        offsets, proposal = _proposed(count, size)
        points = (centre[:, None] + root @ offsets.T).T  # by columns, along which all that follows runs
        logs = self(points) - proposal + 0.5 * size * LOG_2PI + np.log(np.diag(root)).sum()
        masses, total = softmax(
            np.minimum(logs, np.partition(logs, -count // 200)[-count // 200] + 2)
        )  # so none holds much
        return points, masses, float(total[0]) - math.log(count)

    def doubtful(self, candidates: np.ndarray, count: int) -> np.ndarray:
        """Those whose values would say most, each allowing for the ones before: a pivoted Cholesky factorisation."""
        cross = self._kernel(candidates, self._points)
        solved, logs = cross @ self._inverse, cross @ self._weights - 0.5 * _lengths(candidates)
        variances = self._variances(candidates, cross)
        importance, chosen, columns = np.exp(0.5 * np.minimum(logs, 0.0)), [], np.zeros((count, len(candidates)))
        for column in columns:
            chosen.append(best := int(np.argmax(variances * importance)))
            own = self._kernel(candidates, candidates[[best]])[:, 0] - solved @ cross[best] - columns[:, best] @ columns
            column[:] = own / math.sqrt(max(own[best], 0.0) + 1e-6)
            variances = variances - column**2
        return candidates[chosen]


def _moments(points: np.ndarray, masses: np.ndarray, before: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the covariance's root, which stays near the one `before` if few points carry the mass."""
    centre, doubt = masses @ points, min(10 * masses @ masses, 1.0)
    covariance = (points - centre).T @ ((points - centre) * masses[:, None])
    return centre, np.linalg.cholesky((1 - doubt) * covariance + doubt * before @ before.T)


class _Explorer:
    def __init__(self, log_density: Callable[[np.ndarray], float]) -> None:
        self._log_density, self.profiles = log_density, list[Profile]()
        self.points: list[np.ndarray] = []
        self.logs: list[float] = []
        self._wasted = 0  # evaluations on the way to the mass
        self.is_sure = True
        self._seen: dict[bytes, float] = {}

    def evaluate(self, point: np.ndarray) -> float:
        if (key := point.tobytes()) not in self._seen:
            self._seen[key] = self._log_density(point)
            self.points.append(point)
            self.logs.append(self._seen[key])
        return self._seen[key]

    def walk_axes(self, start: np.ndarray, scales: np.ndarray, longest: np.ndarray) -> None:
        """Again, from the best point, if that was far from the start."""
        pace, depth = _ALONE if len(start) == 1 else _TOGETHER
        for _ in range(3):
            first, self.profiles, self._wasted = self.evaluate(start), [], len(self.points) - 1
            for axis, unit in enumerate(np.eye(len(start))):
                step = min(pace * scales[axis], longest[axis])
                logs = walk(lambda x: self.evaluate(start + x * unit), step, longest[axis], pace, depth)  # noqa: B023
                self.profiles.append(Profile(start[axis] + np.array(list(logs)), np.array(list(logs.values()))))
                if max(logs.values()) > logs.get(0.0, -math.inf) + 0.5:
                    start = start + max(logs, key=logs.__getitem__) * unit
            if len(start) == 1 or self.evaluate(start) < first + 4:
                break

    def _each(self, method: Callable[[Profile, np.ndarray], np.ndarray], points: np.ndarray) -> np.ndarray:
        return np.stack([method(profile, column) for profile, column in zip(self.profiles, points.T)], 1)

    def scores(self, points: np.ndarray) -> np.ndarray:
        return self._each(Profile.score, points)

    def positions(self, scores: np.ndarray) -> np.ndarray:
        return self._each(Profile.position, scores)

    def _warped(self) -> tuple[np.ndarray, np.ndarray]:
        """The points and their log densities, in warped coordinates."""
        scores, logs = self.scores(np.array(self.points)), np.maximum(self.logs, max(self.logs) - 60)
        return scores, logs + self._each(Profile.log_slope, scores).sum(1)

    def fill(self, most: int) -> tuple[np.ndarray, np.ndarray, float]:
        """Evaluates batches off the axes until they hold no surprise. Returns the cloud, in warped coordinates."""
        size = len(self.profiles)
        for profile in self.profiles:
            profile.loosen()
        centre, root, sure, error = np.zeros(size), np.eye(size), 0, 0.0
        for _ in range(most):
            scores, logs = self._warped()
            if (np.linalg.solve(root, scores[logs.argmax()] - centre) ** 2).sum() > 9 + 3 * size:
                centre = scores[logs.argmax()]  # the cloud has strayed from the highest point that is known
            surrogate = _Surrogate(scores, logs, root)
            cloud, masses, _ = surrogate.cloud(_SEARCHED, centre, root)
            centre, root = _moments(cloud, masses, root)
            if sure >= 2 or (count := len(self.points)) >= self._wasted + most * (1 if error < 4 * _SURE else 2):
                break
            # Two come from its own mass, which tests whether it has made any up.
            typical = cloud[np.searchsorted(np.cumsum(masses), np.arange(0.5, 24) / 24)]
            batch = surrogate.doubtful(centre + 2 * _normals(_CANDIDATES, size) @ root.T, 2 * size)
            for point in self.positions(np.vstack([batch, surrogate.doubtful(typical, 2)])):
                self.evaluate(point)
            if len(self.points) == count:
                break
            scores, logs = self._warped()
            expected = surrogate(scores[count:])
            heights = np.exp(0.4 * (np.maximum(logs[count:], expected) - logs.max()))
            error = math.sqrt(np.mean((heights * np.minimum(abs(logs[count:] - expected), 3.0)) ** 2))
            sure = (sure + 1 + (error < _SURE / 4)) * (error < _SURE)
        surrogate.is_cautious, self.is_sure = error > 4 * _SURE, error < 2 * _SURE
        return surrogate.cloud(_FINAL * min(size - 1, 2), centre, root)


def _weights(points: np.ndarray, cloud: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """Each point's share of the cloud by nearness, tilted so that both have the same low moments."""
    centre, root = _moments(cloud, masses, np.eye(cloud.shape[1]))
    near, far = ((x - centre) @ np.linalg.inv(root).T for x in (points, cloud))
    weights = np.bincount(_squares(far, near).argmin(1), masses, len(points))
    order = np.argsort(-weights)
    kept = order[: min(_MOST_PARTS, 1 + np.searchsorted(np.cumsum(weights[order]), 1 - 2e-5))]

    def features(x: np.ndarray) -> np.ndarray:
        x = (x - centre) / np.linalg.norm(root, axis=1)
        return np.hstack([_quadratic(x)[:, 1:], x * x * x / 4, (x * x) ** 2 / 12])

    gaps, logs = features(points[kept]) - masses @ features(cloud), np.log(weights[kept] + 1e-12)
    tilt, ridge = np.zeros(gaps.shape[1]), 1e-3
    for _ in range(30):  # Newton's method on the dual of least relative entropy
        shares = softmax(logs + gaps @ tilt)[0]
        mean = shares @ gaps
        curvature = (gaps - mean).T @ ((gaps - mean) * shares[:, None]) + ridge * np.eye(len(tilt))
        step = np.linalg.solve(curvature, mean + ridge * tilt)
        tilt -= step / max(1.0, (size := abs(gaps @ step).max()) / 2)
        if size < 1e-4:
            break
    return np.bincount(kept, softmax(logs + gaps @ tilt)[0], len(points))


def integrate(
    log_density: Callable[[np.ndarray], float], start: np.ndarray, scales: np.ndarray, longest: np.ndarray, most: int
) -> Design:
    """Explores from `start` (d,), with about `most` evaluations at the most.

    `scales` (d,) guess each axis's sd, and `longest` (d,) are the longest steps along them where the mass is.
    """
    explorer = _Explorer(log_density)
    explorer.walk_axes(start, scales, longest)
    if len(start) == 1:
        cloud = np.linspace(-4.8, 4.8, 961)[:, None]
        masses, log_total = softmax(-0.5 * cloud[:, 0] ** 2)[0], explorer.profiles[0].log_total
    else:
        cloud, masses, log_total = explorer.fill(most)
        cloud, masses = cloud[masses > 1e-10], masses[masses > 1e-10]
    finite = np.flatnonzero(np.isfinite(explorer.logs))
    points = np.array(explorer.points)[finite]
    weights = _weights(explorer.scores(points), cloud, masses)
    kept = weights > 0
    return Design(
        finite[kept], points[kept], weights[kept], explorer.positions(cloud), masses, log_total, explorer.is_sure
    )
