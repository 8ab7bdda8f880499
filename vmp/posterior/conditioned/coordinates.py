"""Unconstrained coordinates for the variables that can be conditioned on."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from scipy import special

from ...families import Beta, Correlation, Dirichlet, Gamma, Gaussian, Wishart
from ...graph.nodes import FactorNode, Variable, sizes
from ...kernels import partial_correlations
from ...kernels.special import log_cosh


class Coordinates:
    """A real variable's entries. Arrays of coordinates are (n, size), and of values (n, *plates, *shape)."""

    longest = math.inf  # the longest step that resolves what depends on a coordinate

    def __init__(self, variable: Variable) -> None:
        self.name, self.shape = variable.name, variable.full_shape
        self.size = math.prod(self.shape)

    @property
    def positive(self) -> np.ndarray:
        """Which entries of a value are."""
        return np.zeros(self.shape, dtype=bool)

    def of(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(len(values), self.size)

    def values(self, coordinates: np.ndarray) -> np.ndarray:
        return coordinates.reshape(len(coordinates), *self.shape)

    def log_jacobian(self, coordinates: np.ndarray) -> np.ndarray:
        """(n,), of `values`."""
        return np.zeros(len(coordinates))


class Logs(Coordinates):
    """Of a positive variable."""

    longest = 1.2

    @property
    def positive(self) -> np.ndarray:
        return np.ones(self.shape, dtype=bool)

    def of(self, values: np.ndarray) -> np.ndarray:
        return np.log(super().of(values))

    def values(self, coordinates: np.ndarray) -> np.ndarray:
        return np.exp(super().values(coordinates))

    def log_jacobian(self, coordinates: np.ndarray) -> np.ndarray:
        return coordinates.sum(1)


class LogOdds(Coordinates):
    """Of a proportion against its complement, or of each of a vector of probabilities against its last."""

    def __init__(self, variable: Variable) -> None:
        super().__init__(variable)
        self._is_vector = isinstance(variable.family, Dirichlet)
        self._states = self.shape[-1] if self._is_vector else 2
        self.size -= self._is_vector * (self.size // self._states)

    def _logs(self, coordinates: np.ndarray) -> np.ndarray:
        odds = coordinates.reshape(len(coordinates), -1, self._states - 1)
        return special.log_softmax(np.pad(odds, ((0, 0), (0, 0), (0, 1))), -1)

    def of(self, values: np.ndarray) -> np.ndarray:
        logs = np.log(values if self._is_vector else np.stack([values, 1 - values], -1))
        return (logs[..., :-1] - logs[..., -1:]).reshape(len(values), self.size)

    def values(self, coordinates: np.ndarray) -> np.ndarray:
        logs = self._logs(coordinates)
        return np.exp(logs if self._is_vector else logs[..., 0]).reshape(len(logs), *self.shape)

    def log_jacobian(self, coordinates: np.ndarray) -> np.ndarray:
        return self._logs(coordinates).sum((1, 2))


class Correlations(Coordinates):
    """The Fisher transforms of canonical partial correlations (Lewandowski, Kurowicka and Joe, 2009)."""

    longest = 0.8

    def __init__(self, variable: Variable) -> None:
        super().__init__(variable)
        self._order, self._count = variable.shape[0], math.prod(sizes(variable.plates))
        self._powers = np.tile(partial_correlations.jacobian_powers(self._order), self._count)
        self.size = len(self._powers)

    def of(self, values: np.ndarray) -> np.ndarray:
        return partial_correlations.from_matrix(values).reshape(len(values), -1)

    def values(self, coordinates: np.ndarray) -> np.ndarray:
        return partial_correlations.to_matrix(coordinates.reshape(len(coordinates), *self.shape[:-2], -1), self._order)

    def log_jacobian(self, coordinates: np.ndarray) -> np.ndarray:
        return -log_cosh(coordinates) @ self._powers


class Precisions(Coordinates):
    """A precision matrix, by the log variances and the correlations of its inverse."""

    longest = 1.0

    def __init__(self, variable: Variable) -> None:
        super().__init__(variable)
        self._correlations, self._order = Correlations(variable), variable.shape[0]
        self._variances = self.size // self._order
        self.size = self._variances + self._correlations.size

    @property
    def positive(self) -> np.ndarray:
        return np.broadcast_to(np.eye(self._order, dtype=bool), self.shape)

    def of(self, values: np.ndarray) -> np.ndarray:
        covariance = np.linalg.inv(values)
        logs = np.log(np.diagonal(covariance, axis1=-2, axis2=-1)).reshape(len(values), -1)
        return np.hstack([logs, self._correlations.of(covariance)])

    def values(self, coordinates: np.ndarray) -> np.ndarray:
        logs, angles = coordinates[:, : self._variances], coordinates[:, self._variances :]
        roots = np.exp(-0.5 * logs).reshape(len(logs), *self.shape[:-1])
        inverse = np.linalg.inv(self._correlations.values(angles))
        return 0.5 * (inverse + inverse.mT) * roots[..., :, None] * roots[..., None, :]

    def log_jacobian(self, coordinates: np.ndarray) -> np.ndarray:
        logs, angles = coordinates[:, : self._variances], coordinates[:, self._variances :]
        logdet = -2 * log_cosh(angles).sum(1)  # of the correlations
        return self._correlations.log_jacobian(angles) - (self._order + 1) * (logdet + 0.5 * logs.sum(1))


class Unbounded(Coordinates):
    """Of real vectors whose `prior` has walls, and coordinates of its own that have none."""

    longest = 0.8

    def __init__(self, variable: Variable, prior: Any) -> None:
        super().__init__(variable)
        self.plain, self._prior = Coordinates(variable), prior

    def of(self, values: np.ndarray) -> np.ndarray:
        return super().of(self._prior.to_unbounded(values.reshape(-1, self.shape[-1])).reshape(values.shape))

    def values(self, coordinates: np.ndarray) -> np.ndarray:
        return self._prior.from_unbounded(coordinates.reshape(-1, self.shape[-1]))[0].reshape(-1, *self.shape)

    def log_jacobian(self, coordinates: np.ndarray) -> np.ndarray:
        logs = self._prior.from_unbounded(coordinates.reshape(-1, self.shape[-1]))[1]
        return logs.reshape(len(coordinates), -1).sum(1)


def coordinates_for(variable: Variable, densities: Sequence[FactorNode] = ()) -> Coordinates | None:
    """Given its `densities`, they are those in which to explore it. A cloud keeps those that need no prior."""
    if len(densities) == 1 and hasattr(densities[0].factor, "to_unbounded"):
        return Unbounded(variable, densities[0].factor)
    family = variable.family
    if isinstance(family, Wishart):
        return Precisions(variable) if family.order > 1 else Logs(variable)
    if isinstance(family, Correlation):
        return Correlations(variable) if family.order > 1 else None
    if isinstance(family, Gamma):
        return Logs(variable)
    if isinstance(family, Beta) or (isinstance(family, Dirichlet) and family.size > 1):
        return LogOdds(variable)
    return Coordinates(variable) if isinstance(family, Gaussian) else None


class Space:
    """The coordinates of several variables, end to end."""

    def __init__(self, parts: Sequence[Coordinates]) -> None:
        ends = list(accumulate((part.size for part in parts), initial=0))
        self.parts, self.spans = parts, list(map(slice, ends, ends[1:]))

    def values(self, coordinates: np.ndarray) -> dict[str, np.ndarray]:
        return {x.name: x.values(coordinates[:, own]) for x, own in zip(self.parts, self.spans)}

    def log_jacobian(self, coordinates: np.ndarray) -> np.ndarray:
        return sum((x.log_jacobian(coordinates[:, own]) for x, own in zip(self.parts, self.spans)), np.zeros(1))

    def plain(self, *arrays: np.ndarray) -> tuple["Space", list[np.ndarray]]:
        """The space that `coordinates_for` gives with no priors, and some arrays (n, d) of points in that."""
        found = list(arrays)
        for x, own in zip(self.parts, self.spans):
            if isinstance(x, Unbounded):
                found = [np.c_[z[:, : own.start], x.plain.of(x.values(z[:, own])), z[:, own.stop :]] for z in found]
        return Space([getattr(x, "plain", x) for x in self.parts]), found
