"""Fixed points under a standard normal. The same points at every update make the estimate a function of q."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from ..links import hermite

_NEGLIGIBLE = 1e-15


@dataclass(eq=False)
class Design:
    """`points` is (samples, dimensions). Random ones come in opposite pairs, side by side."""

    points: np.ndarray
    weights: np.ndarray
    smooth: int  # the leading dimensions, which stand for continuous inputs

    @cached_property
    def _projection(self) -> np.ndarray:
        z, (rows, columns) = self.points[:, : self.smooth], np.triu_indices(self.smooth)
        squares = (z[:, rows] * z[:, columns] - (rows == columns)) * np.where(rows == columns, 0.5, 1.0)
        features = np.column_stack([np.ones(len(z)), z, squares])
        weighted = features.T * self.weights
        return np.linalg.solve(weighted @ features, weighted)

    def parts(self, step: int) -> Iterator["Design"]:
        """Some points at a time. Their weighted sums, and their fits, add up to those of the whole."""
        for own in (slice(start, start + step) for start in range(0, len(self.weights), step)):
            part = Design(self.points[own], self.weights[own], self.smooth)
            vars(part)["_projection"] = self._projection[:, own]
            yield part

    def fit(self, values: np.ndarray) -> "Quadratic":
        """The least-squares quadratic through values (samples, ...)."""
        coefficients = self._projection.dot(values.reshape(len(values), -1)).T.reshape(*values.shape[1:], -1)
        if self.smooth == 1:
            return Quadratic(coefficients[..., 1:2], coefficients[..., 2:, None])
        bend, (rows, columns) = np.empty((*values.shape[1:], self.smooth, self.smooth)), np.triu_indices(self.smooth)
        bend[..., rows, columns] = bend[..., columns, rows] = coefficients[..., 1 + self.smooth :]
        return Quadratic(coefficients[..., 1 : 1 + self.smooth], bend)


class Quadratic(NamedTuple):
    """slope'z + z' bend z / 2, where `slope` and `bend` are a function's expected first and second derivatives.

    As a regression, they are the score-function estimates with every polynomial of degree two as a control variate.
    """

    slope: np.ndarray
    bend: np.ndarray

    def at(self, points: np.ndarray) -> np.ndarray:
        """From (samples, dimensions), (samples, ...)."""
        pulls = self.slope + 0.5 * np.tensordot(points, self.bend, (1, -1))
        return np.einsum("s...i,si->s...", pulls, points)

    def of(self, own: slice) -> "Quadratic":
        return Quadratic(self.slope[..., own], self.bend[..., own, own])


@lru_cache(maxsize=8)
def grid(dimensions: int, nodes: int) -> Design:
    """The product of Gauss-Hermite rules, without its negligible corners."""
    axis, masses = hermite(nodes)
    kept = np.flatnonzero(masses > _NEGLIGIBLE)
    index = np.array(list(product(kept, repeat=dimensions)), dtype=np.intp)
    weights = masses[index].prod(1)
    index, weights = index[weights > _NEGLIGIBLE], weights[weights > _NEGLIGIBLE]
    return Design(axis[index], weights / weights.sum(), dimensions)


@lru_cache(maxsize=4)
def pairs(dimensions: int, smooth: int, samples: int) -> Design:
    """Seeded draws and their opposites. The smooth dimensions have exactly the right covariance."""
    half = np.random.default_rng(20_140_401).standard_normal((samples // 2, dimensions))
    values, vectors = np.linalg.eigh(half[:, :smooth].T @ half[:, :smooth] / len(half))
    half[:, :smooth] = half[:, :smooth] @ (vectors / np.sqrt(values)) @ vectors.T
    return Design(np.stack([half, -half], 1).reshape(samples, dimensions), np.full(samples, 1 / samples), smooth)
