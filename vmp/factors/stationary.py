from typing import Any

import numpy as np
from scipy.special import betaln, erf

from .. import families
from ..families.base import Summary
from ..families.derived import Empirical
from ..graph.expansion.rules import Nonlinear, Reads
from ..graph.expressions import Expression, as_expression
from ..graph.factor import Distribution
from ..graph.traits import Arguments
from ..kernels.special import LOG_ZERO, log_cosh
from ..options import require_count

_DRAWS, _TINY = 20_000, 1e-30


def _partials(coefficients: np.ndarray) -> np.ndarray:
    """The partial autocorrelations, last first, by the Levinson-Durbin recursion. It takes complex numbers too."""
    found = []
    while coefficients.shape[-1]:
        found.append(coefficients[..., -1])
        last, rest = coefficients[..., -1:], coefficients[..., :-1]
        last = last * (abs(last.real) < 1)
        coefficients = (rest + last * rest[..., ::-1]) / (1 - last**2)
    return np.stack(found, -1)


def _wall(coefficients: np.ndarray) -> np.ndarray:
    return np.where((abs(_partials(coefficients)) < 1).all(-1), 0.0, LOG_ZERO)


def _coefficients(partials: np.ndarray) -> np.ndarray:
    """The same recursion forward, in place on (n, order)."""
    for lag in range(1, partials.shape[1]):
        partials[:, :lag] -= partials[:, lag, None] * partials[:, lag - 1 :: -1]
    return partials


def _barrier(mean: np.ndarray, cov: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A sum over the walls, each z of q's sds from the mean, of log(2 Phi(z) - 1); and its derivative in `cov`."""
    stepped = _partials(mean[..., None, :] + 1j * _TINY * np.eye(mean.shape[-1]))
    partials, slopes = stepped.real[..., 0, :], stepped.imag / _TINY
    variances = np.maximum(((cov @ slopes) * slopes).sum(-2), _TINY)
    gaps = np.maximum([1 - partials, 1 + partials], _TINY) / np.sqrt(2 * variances)
    pulls = -(gaps * np.exp(-(gaps**2)) / erf(gaps)).sum(0) / (np.sqrt(np.pi) * variances)
    return np.log(erf(gaps)).sum((0, -1)), (slopes * pulls[..., None, :]) @ slopes.mT


def _expected_wall(moments: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """Under a Gaussian it would be -inf. The barrier holds q inside, about as far as truncating it would."""
    mean, cov = moments
    margins = np.maximum(1 - abs(_partials(mean)), 1e-9).min(-1)[..., None]
    steps = 1e-5 * margins[..., None] * np.eye(mean.shape[-1])
    ahead, behind = (_barrier(mean[..., None, :] + x, cov[..., None, :, :])[0] for x in (steps, -steps))
    value, spread = _barrier(mean, cov)
    return value + _wall(mean), ((ahead - behind) / (2e-5 * margins), spread)


class Stationary(Distribution):
    """Uniform over the coefficients of a stationary autoregression, a vector that starts with that of lag 1.

    Where the coefficients are conditioned on or sampled, all their mass is stationary. Of a Gaussian q, most is.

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
        return Nonlinear((x,), "stationary", _wall, 1, kernel=_expected_wall, reads=(Reads.VECTOR,)) - volume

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

    def to_unbounded(self, values: np.ndarray) -> np.ndarray:
        """The inverse, which puts a value that is not stationary just within the walls."""
        return np.arctanh(np.clip(_partials(values)[:, ::-1], 1e-9 - 1, 1 - 1e-9))


class _Shared(Empirical):
    """The same draws serve every element."""

    def map(self, function: Any) -> "_Shared":
        return self

    def draw(self, rng: np.random.Generator, size: tuple[int, ...]) -> np.ndarray:
        return self.draws[rng.integers(len(self.draws), size=size[:-1])]
