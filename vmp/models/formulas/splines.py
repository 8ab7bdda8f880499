"""Bases that the fitted values of their covariates fix. Those of one covariate are piecewise polynomials."""

import math
from typing import Any

import numpy as np

from ...errors import DataError, ModelError
from ...graph.data.labels import listed
from ...graph.design.transforms import thin_plates
from ...options import require_count

Piecewise = tuple[np.ndarray, np.ndarray, bool]  # breaks, coefficients (powers, pieces, functions), whether periodic

_SAMPLE = 4000  # rows, which are enough to centre a penalised basis


def _distinct(x: np.ndarray, fewest: int) -> tuple[np.ndarray, np.ndarray]:
    values, counts = np.unique(x, return_counts=True)
    if len(values) < fewest:
        raise DataError(f"it needs {fewest} distinct values, and the table has {len(values)}. Use a simpler term.")
    return values, counts


def orthogonal(x: np.ndarray, degree: int) -> Piecewise:
    """R's `poly`: columns of length 1 that are orthogonal to each other and to a constant."""
    require_count("degree", degree)
    _distinct(x, degree + 1)
    centre, scale = x.mean(), x.std()
    triangle = np.linalg.qr(np.vander((x - centre) / scale, degree + 1, increasing=True), mode="r")
    coefficients = np.linalg.inv(triangle) * np.sign(np.diag(triangle)) / scale ** np.arange(degree + 1)[:, None]
    return np.array([centre, centre + scale]), coefficients[::-1, None, 1:], False


def _knots(x: np.ndarray, inner: Any, count: int) -> np.ndarray:
    """With the ends of the data. By default, `count` inner ones lie at quantiles."""
    inner = np.quantile(x, np.linspace(0, 1, count + 2)[1:-1]) if inner is None else np.sort(np.ravel(inner))
    if (np.diff(knots := np.concatenate([[x.min()], inner, [x.max()]])) <= 0).any():
        raise DataError(f"its knots {listed(knots)} do not increase. Give fewer, or place them with knots=[...].")
    return knots


def b_splines(x: np.ndarray, df: int | None, degree: int, knots: Any) -> Piecewise:
    """R's `bs`."""
    from scipy.interpolate import BSpline

    require_count("degree", degree)
    require_count("df", df := degree if df is None else df, degree)
    breaks = _knots(x, knots, df - degree)
    basis = BSpline(np.pad(breaks, degree, "edge"), np.eye(len(breaks) + degree - 1)[:, 1:], degree)
    return breaks, np.array([basis(breaks[:-1], k) / math.factorial(k) for k in range(degree, -1, -1)]), False


def _natural(knots: np.ndarray, values: np.ndarray, periodic: bool = False) -> Piecewise:
    """The cubic splines through `values` (knots, functions), which go on as straight lines, or else repeat."""
    from scipy.interpolate import CubicSpline

    if periodic:
        return knots, CubicSpline(knots, np.vstack([values, values[:1]]), bc_type="periodic").c, True
    spline, width = CubicSpline(knots, values, bc_type="natural"), np.ptp(knots)
    slopes, ends = spline(knots[[0, -1]], 1), np.zeros((4, 2, values.shape[1]))
    ends[2], ends[3] = slopes, [values[0] - width * slopes[0], values[-1]]
    breaks = np.concatenate([[knots[0] - width], knots, [knots[-1] + width]])
    return breaks, np.concatenate([ends[:, :1], spline.c, ends[:, 1:]], 1), False


def natural_splines(x: np.ndarray, df: int, knots: Any) -> Piecewise:
    """They span what R's `ns` does. Each coefficient is the value at a knot, less that at the first."""
    require_count("df", df)
    breaks = _knots(x, knots, df - 1)
    return _natural(breaks, np.eye(len(breaks))[:, 1:])


def penalised(x: np.ndarray, size: int, period: Any = None) -> Piecewise:
    """A cubic regression spline as independent random effects.

    The sum of its squared coefficients is proportional to the integral of its squared second derivative. It holds
    no straight line, and coefficients of sd 1 give it a mean square of 1 over `x`.
    """
    from scipy.interpolate import PPoly

    require_count("k", size, 3)
    if periodic := period is not None:
        if not (isinstance(period, int | float) and period > 0):
            raise ModelError(f"period is a positive number, and {period!r} is not.")
        x = x % period
    knots, counts = _distinct(x, 3)
    if len(knots) > size:  # at quantiles; a value counts by the root of its ties, or they could draw in every knot
        ranks = np.cumsum(np.sqrt(counts)) - np.sqrt(counts) / 2
        knots = np.interp(np.linspace(ranks[0], ranks[-1], size), ranks, knots)
    unit = np.eye(len(knots))
    knots = np.append(knots, knots[0] + period) if periodic else knots
    breaks, coefficients, _ = _natural(knots, unit, periodic)
    basis = PPoly(coefficients, breaks, "periodic" if periodic else True)
    # The second derivative is linear between knots, so two Gauss points on each piece integrate its square.
    widths = np.diff(knots)
    points = (knots[:-1] + widths * (0.5 + np.array([[-0.5], [0.5]]) / np.sqrt(3))).ravel()
    _, roots, directions = np.linalg.svd(basis(points, 2) * np.sqrt(np.tile(widths, 2))[:, None], full_matrices=False)
    rank = len(unit) - (1 if periodic else 2)
    rough = directions[:rank].T / roots[:rank]
    sample = np.sort(x)[np.linspace(0, len(x) - 1, min(len(x), _SAMPLE)).astype(int)]
    rows, lines = basis(sample), np.vander((knots[: len(unit)] - knots[0]) / np.ptp(knots), len(unit) - rank)
    rough -= lines @ np.linalg.lstsq(rows @ lines, rows @ rough)[0]
    return breaks, coefficients @ rough / np.sqrt(np.square(rows @ rough).sum(1).mean()), periodic


def penalised_surface(points: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """As `penalised`, for standardised points (rows, 2): the knots of a thin plate spline, and its coefficients."""
    require_count("k", size, 4)
    points = points[np.lexsort(points.T)]
    sample = points[np.linspace(0, len(points) - 1, min(len(points), _SAMPLE)).astype(int)]
    # Cells about points that lie far apart. A knot is a cell's mean, so the knots cover the data and do not repeat it.
    distances, cells = np.full(len(sample), np.inf), np.zeros(len(sample), int)
    for cell in range(size):
        own = np.square(sample - sample[distances.argmax()]).sum(1)
        cells, distances = np.where(own < distances, cell, cells), np.minimum(own, distances)
    knots = np.array([sample[cells == cell].mean(0) for cell in np.unique(cells)])
    energy, planes = np.split(thin_plates(knots, knots), [len(knots)], 1)
    if len(knots) < 4 or np.linalg.matrix_rank(planes, 1e-8) < 3:
        raise DataError("it needs four distinct points that do not lie on one line. Use a simpler term.")
    free = np.linalg.svd(planes)[0][:, 3:]
    values, vectors = np.linalg.eigh(free.T @ energy @ free)
    rough, rows = free @ vectors / np.sqrt(np.maximum(values, 1e-12 * values[-1])), thin_plates(sample, knots)
    rough = np.vstack([rough, -np.linalg.lstsq(rows[:, -3:], rows[:, :-3] @ rough)[0]])
    return knots, rough / np.sqrt(np.square(rows @ rough).sum(1).mean())
