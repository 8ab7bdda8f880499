from typing import Any

import numpy as np
from scipy.special import betaln

from .. import families
from ..families.base import Summary
from ..families.derived import Empirical
from ..graph.expansion.rules import Nonlinear, Reads
from ..graph.expressions import Expression, as_expression
from ..graph.factor import Distribution
from ..graph.traits import Arguments
from ..kernels.special import LOG_ZERO, log_cosh
from ..options import require_count

_DRAWS = 20_000


def _wall(coefficients: np.ndarray) -> np.ndarray:
    """log 0 unless all the partial autocorrelations lie within (-1, 1), by the Levinson-Durbin recursion."""
    inside = np.ones(coefficients.shape[:-1], bool)
    while coefficients.shape[-1]:
        inside &= abs(coefficients[..., -1]) < 1
        last, rest = coefficients[..., -1:] * inside[..., None], coefficients[..., :-1]
        coefficients = (rest + last * rest[..., ::-1]) / (1 - last**2)
    return np.where(inside, 0.0, LOG_ZERO)


def _coefficients(partials: np.ndarray) -> np.ndarray:
    """The same recursion forward, in place on (n, order)."""
    for lag in range(1, partials.shape[1]):
        partials[:, :lag] -= partials[:, lag, None] * partials[:, lag - 1 :: -1]
    return partials


def _wall_at_mean(moments: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    return _wall(moments[0]), (0 * moments[0], 0 * moments[1])


class Stationary(Distribution):
    """Uniform over the coefficients of a stationary autoregression, a vector that starts with that of lag 1.

    Where the coefficients are conditioned on, all their mass is stationary. A Gaussian q only keeps its mean so.

    Parameters
    ----------
    order : int

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> _ = g.add("ar", vmp.Stationary(1))
    >>> print(abs(vmp.sample_prior(g, 100, "ar", seed=0)).max() < 1)
    True
    """

    ports: dict[str, Any] = {}

    def __init__(self, order: int) -> None:
        require_count("order", order)
        super().__init__()
        self.order = int(order)

    @property
    def family(self) -> families.Gaussian:
        return families.Gaussian((self.order,))

    def _shapes(self) -> tuple[np.ndarray, np.ndarray]:
        """The partial autocorrelations are independent, and Beta on (-1, 1) (Jones, 1987)."""
        lags = np.arange(1, self.order + 1)
        return (lags + 1) // 2, lags // 2 + 1

    def log_density(self, x: Expression) -> Expression:
        a, b = self._shapes()
        volume = (betaln(a, b) + (a + b - 1) * np.log(2)).sum()
        return Nonlinear((x,), "stationary", _wall, 1, kernel=_wall_at_mean, reads=(Reads.VECTOR,)) - volume

    def typical(self) -> Expression:
        return as_expression(np.zeros(self.order))

    def at(self, family: families.Family, arguments: Arguments) -> Summary:
        """As `Distribution.at`."""
        return _Shared(
            family, _coefficients(2 * np.random.default_rng(0).beta(*self._shapes(), (_DRAWS, self.order)) - 1)
        )

    def from_unbounded(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Values (n, order) from Fisher transforms of their partial autocorrelations, and log Jacobians (n,)."""
        (a, b), logs = self._shapes(), log_cosh(points)
        return _coefficients(np.tanh(points)), (points - logs) @ a - (points + logs) @ b


class _Shared(Empirical):
    """The same draws serve every element."""

    def map(self, function: Any) -> "_Shared":
        return self

    def draw(self, rng: np.random.Generator, size: tuple[int, ...]) -> np.ndarray:
        return self.draws[rng.integers(len(self.draws), size=size[:-1])]
