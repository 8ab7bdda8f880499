"""The family of correlation matrices."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import ModelError
from ..kernels import linalg, special
from ..kernels import partial_correlations as partials
from ..kernels.quadrature.grids import Densities
from .base import NARROW, UNNAMED, Belief, Family, Natural, Shape, identity
from .domains import CORRELATION

_TAME = 10.0  # the least power of the determinant in a starting belief
_STRATA = 4000


def _inverse(matrices: np.ndarray) -> np.ndarray:
    return linalg.invert(matrices)[0]


@dataclass(frozen=True)
class Correlation(Family):
    """A correlation matrix with `order` rows.

    q has independent canonical partial correlations, each of any shape. That holds the LKJ distributions, and with two
    rows every coordinate update; with more, an update is the nearest member.
    """

    order: int
    support = CORRELATION
    statistics = {"x": identity, "inverse": _inverse, "logdet": special.logdet}

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", (self.order, self.order))

    @property
    def neutral(self) -> Natural:
        return {"inverse": np.zeros(self.shape), "logdet": np.full((), _TAME)}

    def near(self, values: np.ndarray, prior: Any) -> Natural:
        return {"inverse": -0.5 * NARROW * values, "logdet": np.full(values.shape[:-2], -0.5 * NARROW)}

    def belief(self, natural: Natural) -> "CorrelationBelief":
        lead = np.broadcast_shapes(natural["inverse"].shape[:-2], natural["logdet"].shape)
        scatter = np.array(np.broadcast_to(0.5 * (natural["inverse"] + natural["inverse"].mT), lead + self.shape))
        power = np.array(np.broadcast_to(natural["logdet"], lead))
        found = partials.best_independent(scatter.reshape(-1, *self.shape), power.ravel())
        return CorrelationBelief(self, scatter, power, *(x.reshape(lead + x.shape[1:]) for x in found))


@dataclass(eq=False)
class CorrelationBelief(Belief):
    """`weights` and `summaries` describe each partial correlation, as `best_independent` gives them."""

    scatter: np.ndarray
    power: np.ndarray
    weights: np.ndarray
    summaries: np.ndarray
    inverse: np.ndarray

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.natural())

    def natural(self) -> Natural:
        return {"inverse": self.scatter, "logdet": self.power}

    def tamed(self) -> Natural:
        return {"inverse": self.scatter, "logdet": np.maximum(self.power, _TAME)}

    def expect(self, statistic: str) -> np.ndarray:
        if statistic == "logdet":
            return -2 * self.summaries[..., 0].sum(-1)
        return self.inverse if statistic == "inverse" else self.mean

    def entropy_over_base(self) -> np.ndarray:
        return (self.summaries[..., -2] - partials.jacobian_powers(self.family.order) * self.summaries[..., 0]).sum(-1)

    def log_normalizer(self) -> np.ndarray:
        """Its variational bound, with which `kl` is what an update gains."""
        return self.entropy_over_base() + self._pair(self.natural(), self.expect)

    def log_density(self, values: np.ndarray) -> np.ndarray:
        y = partials.from_matrix(values)
        logs = sum(self.weights[..., k] * curve(y) for k, curve in enumerate(partials.CURVES))
        return (logs - self.summaries[..., -3] + partials.jacobian_powers(self.family.order) * special.log_cosh(y)).sum(
            -1
        )

    def standardized_change(self, other: Any) -> np.ndarray:
        """Of the partial correlations."""
        mine, theirs = self.summaries[..., [5, -1]], other.summaries[..., [5, -1]]
        return np.abs(mine - theirs).max(-1) / np.maximum(mine[..., 1], theirs[..., 1])

    def _at(self, levels: np.ndarray) -> np.ndarray:
        """The matrices whose partial correlations are at levels (m, *plates, pairs)."""
        full = self.expanded(levels.shape[1:-1])
        low, high = (full.summaries[..., k].ravel() for k in (-5, -4))
        densities = Densities(partials.CURVES, full.weights.reshape(low.size, len(partials.CURVES)))
        y = densities.quantiles(low, high, levels.reshape(len(levels), low.size).T)
        return partials.to_matrix(y.T.reshape(levels.shape), self.family.order)

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        cut = len(size) - self.scatter.ndim
        return self._at(rng.random((math.prod(size[:cut]), *size[cut:-2], self.weights.shape[-2]))).reshape(size)

    @cached_property
    def _strata(self) -> np.ndarray:
        """A fixed Latin hypercube sample, which is a quadrature rule for the first column."""
        shape = self.weights.shape[:-1]
        levels = np.add.outer((np.arange(_STRATA) + 0.5) / _STRATA, np.zeros(shape[-1]))
        levels = np.random.default_rng(0).permuted(levels, axis=0)
        return self._at(levels.reshape(_STRATA, *(1,) * (len(shape) - 1), -1) + np.zeros(shape))

    @property
    def mean(self) -> np.ndarray:
        return self._strata.mean(0)

    @property
    def var(self) -> np.ndarray:
        return self._strata.var(0)

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        lower, upper = np.quantile(self._strata, [0.5 - level / 2, 0.5 + level / 2], axis=0, method="hazen")
        return lower, upper

    def to_scipy(self) -> Any:
        raise ModelError(UNNAMED)
