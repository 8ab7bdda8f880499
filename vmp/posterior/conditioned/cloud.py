"""q of the continuous variables that a fit is conditioned on: a fine, weighted cloud of their coordinates."""

from functools import cache, cached_property

import numpy as np
from scipy.special import ndtri

from ...families import Dirichlet, Gaussian
from ...families.averaged import SCORES, Tabulated
from ...graph.nodes import Variable, sizes
from .coordinates import Space

_WINDOW = 8  # entries on each side, over which a table of quantiles is smoothed
_BLUR = 0.01  # sds that are added to a draw, so that no two are alike


@cache
def _smoother() -> np.ndarray:
    """The weights of a local quadratic fit (Savitzky and Golay, 1964)."""
    return np.linalg.pinv(np.vander(np.arange(-_WINDOW, _WINDOW + 1), 3))[-1]


def _probits(values: np.ndarray, masses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order of some values, and the probit of each one's rank in that order."""
    order = np.argsort(values)
    return order, ndtri(np.clip(np.cumsum(masses[order]) - masses[order] / 2, 1e-12, 1 - 1e-12))


def _quantiles(values: np.ndarray, masses: np.ndarray, rough: bool) -> np.ndarray:
    order, scores = _probits(values, masses)
    table = np.interp(SCORES, scores, values[order])
    if rough:
        table = np.convolve(np.pad(table, _WINDOW, "reflect", reflect_type="odd"), _smoother(), "valid")
        # Smoothing overshoots where a tail has few points, and that must not shift the rest of the table.
        table = np.maximum.accumulate(table) + np.linspace(-1e-6, 1e-6, len(table)) * np.ptp(table)
    return table


class Cloud:
    """`coordinates` (M, d) in a `space`, with their `masses`. The parts lie at `points` (K, d), with `weights`."""

    def __init__(
        self, space: Space, coordinates: np.ndarray, masses: np.ndarray, points: np.ndarray, weights: np.ndarray
    ) -> None:
        self.space, (self.coordinates, self.points) = space.plain(coordinates, points)
        self.masses, self.weights = masses / masses.sum(), weights
        self.names = [part.name for part in space.parts]

    @cached_property
    def values(self) -> dict[str, np.ndarray]:
        return self.space.values(self.coordinates)

    def marginal(self, variable: Variable) -> Tabulated:
        values, masses = self.values[variable.name], self.masses
        mean = np.tensordot(masses, values, 1)
        logged = self.space.parts[self.names.index(variable.name)].positive
        columns = np.log(values, where=logged, out=values.copy()).reshape(len(values), -1).T
        table = np.array([_quantiles(column, masses, self.coordinates.shape[1] > 1) for column in columns])
        variance = np.tensordot(masses, (values - mean) ** 2, 1)
        gaps = (values - mean).reshape(len(values), *sizes(variable.plates), -1)
        cov = np.einsum("m,m...i,m...j->...ij", masses, gaps, gaps).reshape(mean.shape + variable.shape)
        is_vector = bool(variable.shape) and isinstance(variable.family, Gaussian | Dirichlet)
        table = table.reshape(*mean.shape, -1)
        return Tabulated(variable.family, mean, variance, table, logged, cov if is_vector else None)

    @cached_property
    def _coupling(self) -> np.ndarray:
        """(M, K): the cumulative chance of each part, given a point of the cloud.

        Near parts are likelier, and each has its weight over all: entropic optimal transport, by Sinkhorn's scaling.
        """
        far, near = np.empty(self.coordinates.shape), np.empty(self.points.shape)
        for axis, column in enumerate(self.coordinates.T):
            order, scores = _probits(column, self.masses)
            far[order, axis], near[:, axis] = scores, np.interp(self.points[:, axis], column[order], scores)
        inverse = np.linalg.inv(np.linalg.cholesky(far.T @ (far * self.masses[:, None])))
        far, near = far @ inverse.T, near @ inverse.T
        squares = (far**2).sum(1)[:, None] + (near**2).sum(1) - 2 * far @ near.T
        least = squares.min(1)
        kernel, scaling = np.exp((least[:, None] - squares) / (2 * self.masses @ least)) + 1e-30, self.weights
        for _ in range(300):
            found = scaling * ((self.masses / (kernel @ scaling)) @ kernel)
            scaling = scaling * self.weights / found
            if abs(found - self.weights).sum() < 1e-3:
                break
        chances = np.cumsum(kernel * scaling, 1)
        return chances / chances[:, -1:]

    def draw(self, n: int, rng: np.random.Generator, blurred: bool) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Values by name, and the part that goes with each. Draws that are `blurred` may cross a wall."""
        rows = rng.choice(len(self.masses), n, p=self.masses)
        spread = np.sqrt(self.masses @ (self.coordinates - self.masses @ self.coordinates) ** 2)
        found = self.coordinates[rows] + blurred * _BLUR * spread * rng.standard_normal((n, len(spread)))
        return self.space.values(found), (self._coupling[rows] < rng.random((n, 1))).sum(1)
