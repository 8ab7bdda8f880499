from typing import Any

import numpy as np

from .. import families
from ..families.base import scipy_stats
from ..graph.expressions import Expression
from ..graph.factor import Elementwise
from ..graph.functions import log
from .ports import SPREAD


class HalfNormal(Elementwise):
    """The size of a Gaussian with mean 0 and sd `scale`, elementwise over any shape: a prior for an sd.

    Parameters
    ----------
    scale : array_like or Expression
        Known values, positive variables, `vmp.exp` of Gaussian ones, and their products and powers.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> sd = g.add("sd", vmp.HalfNormal(5.0))
    >>> _ = g.add("y", vmp.Normal(0, sd=sd), plates=g.plate("row", 4), observed=[1.0, -2.0, 0.5, 3.0])
    >>> print(vmp.infer(g)["sd"].mean.round(1))
    2.6
    """

    kind = families.Gamma
    ports = {"scale": SPREAD}

    def __init__(self, scale: Any) -> None:
        super().__init__(scale=scale)

    def log_density(self, x: Expression, scale: Expression) -> Expression:
        return 0.5 * np.log(2 / np.pi) - log(scale) - 0.5 * x**2 * (scale**2) ** -1

    def to_scipy(self, scale: np.ndarray) -> Any:
        """The distribution at known arguments."""
        return scipy_stats().halfnorm(scale=scale)
