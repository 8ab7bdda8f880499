from typing import Any

import numpy as np

from .. import families
from ..families.base import scipy_stats
from ..graph.expansion.rules import Nonlinear, Reads
from ..graph.expressions import Expression
from ..graph.factor import Elementwise
from ..graph.functions import log, statistic
from ..kernels.special import log_cosh
from .ports import SPREAD


def _floored_log(values: np.ndarray) -> np.ndarray:
    """The density is flat at zero, where its two logs must cancel."""
    return np.log(np.maximum(values, 1e-100))


def _tail(square: np.ndarray) -> np.ndarray:
    return -log_cosh(np.sqrt(np.maximum(square, 0.0)))


def _tail_bound(square: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The bound of Jaakkola and Jordan (2000): -log cosh(w) is convex in the square of w."""
    root = np.sqrt(np.maximum(square, 1e-16))
    return _tail(square), -0.5 * np.tanh(root) / root


class HalfCauchy(Elementwise):
    """The size of a Cauchy variable, elementwise over any shape: a prior for an sd that allows very large values.

    Parameters
    ----------
    scale : array_like or Expression
        Its median: known values, positive variables, `vmp.exp` of Gaussian ones, and their products and powers.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> sd = g.add("sd", vmp.HalfCauchy(1.0))
    >>> _ = g.add("y", vmp.Normal(0, sd=sd), plates=g.plate("row", 200), observed=np.tile([-30.0, 30.0], 100))
    >>> print(vmp.infer(g)["sd"].mean.round())
    30.0
    """

    kind = families.Gamma
    ports = {"scale": SPREAD}

    def __init__(self, scale: Any) -> None:
        super().__init__(scale=scale)

    def log_density(self, x: Expression, scale: Expression) -> Expression:
        logs = statistic("log", _floored_log, x)
        tail = Nonlinear(((logs - log(scale)) ** 2,), "log_sech", _tail, kernel=_tail_bound, reads=(Reads.MEAN,))
        return tail - logs - np.log(np.pi)

    def to_scipy(self, scale: np.ndarray) -> Any:
        """The distribution at known arguments."""
        return scipy_stats().halfcauchy(scale=scale)
