"""The default prior of a mixture's Gaussians, from a first guess at one cluster's shape.

It is read from the differences between near neighbours in a fixed sample. So it follows the correlations within
clusters, and is not moved by the distances between them, nor by a wild value.
"""

from typing import NamedTuple

import numpy as np

from .scaling import units

_WILD = 0.01  # the share of a column, at each end, that does not set its scale
_LEAST = 1e-5  # of a variance, under which no direction is guessed to fall
_BLUR = 0.05  # of a column's variance within clusters, the most that is put down to rounding
_STRETCH = 1e9  # a ratio of variances
_NARROWEST = 1e-3  # the most by which a column's tight places shrink its variance
_MANY_VALUES = 25  # a column with fewer is a count or a code


class Guess(NamedTuple):
    """A component's precision has the inverse scale `scatter`, (D, D) or (D,); its mean, `strength` rows' pull."""

    centre: np.ndarray
    scatter: np.ndarray
    strength: float


def guessed(values: np.ndarray, clusters: int, full: bool, spread: float | None, total: int = 0) -> Guess:
    """From `values` (rows, D), which may be a sample of a `total`."""
    if spread is None:
        return guess_from_neighbours(values, clusters, full, total or len(values))
    return guess_from_spread(values, spread, full)


def guess_from_spread(values: np.ndarray, spread: float, full: bool) -> Guess:
    """Where a cluster's sd is that share of each column's."""
    centre, scale = units(values)
    halves = (spread * scale) ** 2 / 2
    return Guess(centre, np.diag(len(halves) * halves) if full else 2 * halves, spread**2)


def _neighbours(points: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each point, the neighbour of this rank and its squared distance; and those that are as near (n, n)."""
    from scipy.spatial.distance import cdist

    squares = cdist(points, points, "sqeuclidean")
    squares[squares == 0] = 1e300  # a point itself, and its duplicates
    reach = np.partition(squares, rank)[:, rank, None]
    return (squares == reach).argmax(1), reach[:, 0], 1.0 * (squares <= reach)


def _shrunk(covariance: np.ndarray, rows: int) -> np.ndarray:
    """Toward its diagonal, if the correlations are many for the rows, or no larger than chance would make them."""
    order, variances = len(covariance), covariance.diagonal()
    signal = np.square(covariance / np.sqrt(np.outer(variances, variances))).sum() - order
    unsure = min(max(order / rows, 2 * order * (order - 1) / rows / max(signal, 1e-300)), 1.0) ** 3
    return (1 - unsure) * covariance + np.diag(unsure * variances)


def _rounding(ordered: np.ndarray) -> np.ndarray:
    """The variance (D,) of rounding to the grid that sorted columns seem to lie on, which end in their NaNs.

    A grid's step is the chance of a tie over the average density. A value that fills a quarter of a column is no
    rounding, but a point mass.
    """
    places, counts = np.arange(len(ordered))[:, None], np.isfinite(ordered).sum(0)
    firsts = np.maximum.accumulate(places * (ordered != np.roll(ordered, 1, 0)))
    ties = 2 * (places - firsts).sum(0) / np.maximum(counts * (counts - 1), 1)
    widths = np.take_along_axis(ordered, np.minimum(places + counts // 4, len(ordered) - 1), 0) - ordered
    inside = places + counts // 4 < counts
    densities = np.where(inside, 0.25 / np.maximum(widths, 1e-150), 0).sum(0) / np.maximum(inside.sum(0), 1)
    return (ties / np.maximum(densities, 1e-150)) ** 2 / 12


def _has_point_mass(ordered: np.ndarray) -> np.ndarray:
    """Whether each sorted column (D,) is a measurement, of many values, of which one fills a quarter."""
    quarter = max(len(ordered) // 4, 1)
    return (ordered[quarter:] == ordered[:-quarter]).any(0) & ((ordered[1:] > ordered[:-1]).sum(0) >= _MANY_VALUES)


def guess_from_neighbours(values: np.ndarray, clusters: int, full: bool, total: int) -> Guess:
    """From `values` (rows, D), by each row's neighbour that would lie halfway across its cluster."""
    (rows, order), rng = values.shape, np.random.default_rng(0)
    size = min(rows, int(np.clip(8 * clusters, 200, 1000)))
    sample = np.array(values[np.sort(rng.choice(rows, size, replace=False))], float)
    seen = np.isfinite(sample)
    if size < 3:
        return guess_from_spread(values, 1.0, full)
    ordered, counts, columns = np.sort(np.where(seen, sample, np.nan), 0), seen.sum(0), np.arange(order)
    wild = np.ceil(_WILD * counts).astype(int) * (counts > 10)
    sample = sample.clip(ordered[wild, columns], ordered[counts - 1 - wild, columns])
    centre, scale = units(sample)
    if (flat := ~(np.fmax.reduce(sample) > np.fmin.reduce(sample))).any():  # they may vary outside the sample
        centre[flat], scale[flat] = units(values[:, np.flatnonzero(flat)])
    points = np.where(seen, (sample - centre) / scale, 0.0)

    def whitened() -> np.ndarray:
        return points @ np.linalg.inv(np.linalg.cholesky(within)).T if full else points / np.sqrt(within)

    within, floor = np.eye(order) if full else np.ones(order), None
    for _ in range(2):  # the second time, nearness is measured in the first guess
        partners, reach, near = _neighbours(whitened(), size // (2 * clusters))
        both = seen & seen[partners]
        steps = (points - points[partners]) * both * np.sqrt(np.minimum(2 * np.median(reach) / reach, 1))[:, None]
        steps /= np.sqrt(2 * np.maximum(both.sum(0), 1))
        variances = np.square(steps).sum(0)
        floor = np.where(variances > 0, _LEAST * variances, np.where(flat, 1.0, _LEAST)) if floor is None else floor
        within = _shrunk(steps.T @ steps + np.diag(floor), size) if full else variances + floor

    # Left to itself, a component with many rows would shrink onto one value of a rounded column.
    # Its scatter gets the rounding error in advance, along the column's regression line, so thin clusters stay thin.
    variances = within.diagonal() if full else within
    rounding = total / clusters * np.minimum(_rounding(ordered / scale), _BLUR * variances)
    rounding = within * (rounding / variances**2) @ within if full else rounding

    # A skewed column, or one with many ties, is far tighter in some clusters than in the average one.
    near /= near.sum(1, keepdims=True)
    local = np.maximum(near @ points**2 - 2 * points * (near @ points) + points**2, 0) + 1e-12
    tightness = np.sqrt(np.clip(5 * np.sort(local, 0)[size // 5] / local.mean(0), _NARROWEST, 1))
    tightness[_has_point_mass(ordered)] = _NARROWEST**0.5
    within = within * (np.outer(tightness, tightness) if full else tightness**2)
    # A broad prior steadies clusters that have few rows for their parameters, and only blurs the others.
    parameters = clusters * ((order + 1) * (order + 2) / 2 if full else 2 * order + 1)
    weight = float(np.clip(4 * parameters / total, 0.05, 0.5))
    strength = min(2 * weight / max(np.square(whitened()).mean(), 1e-300), 1.0)
    scatter = (order + 1 if full else 2) * weight * within + rounding
    scatter = (scatter + scatter.T) / 2
    if isinstance(values, np.ndarray):  # the pull on a wild row's component must not swamp its scatter in rounding
        ends = np.array([np.fmin.reduce(values), np.fmax.reduce(values)])
        farthest = np.nan_to_num(np.abs(ends - centre).max(0) / scale, posinf=0)  # `observed` will refuse an infinity
        reaches = farthest**2 / (scatter.diagonal() if full else scatter)
        strength = min(strength, _STRETCH / max(reaches.sum(), 1.0))
    return Guess(centre, scatter * (np.outer(scale, scale) if full else scale**2), strength)
