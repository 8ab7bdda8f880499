from dataclasses import replace
from typing import Any

import numpy as np

from .. import families
from ..families.base import scipy_stats
from ..graph.expansion.smooth import smooth
from ..graph.expressions import Expression, as_expression
from ..graph.functions import log
from ..kernels.quadrature import laws
from .continuous import Continuous
from .ports import RATE


class Weibull(Continuous):
    """A positive number with P(X > x) = exp(-(x / scale)^shape), elementwise over any shape: a time to failure.

    Parameters
    ----------
    shape, scale : array_like or Expression
        Known values, positive variables, `vmp.exp` of Gaussian ones, and their products and powers. The hazard rises
        with time if the shape is over 1. `scale=vmp.exp(eta)` is the accelerated failure time model.

    Notes
    -----
    The variable is observed, perhaps with gaps. Put it in `Censored` for times that are cut short.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> scale = vmp.exp(g.add("level", vmp.Normal(0, sd=10)))
    >>> _ = g.add("life", vmp.Weibull(4, scale=scale), g.plate("lamp", 4), observed=[6.0, 7.0, 8.0, 8.0])
    >>> print(vmp.infer(g)["level"].mean.round(1))
    2.0
    """

    kind, seen = families.Gamma, families.domains.POSITIVE
    ports = {"shape": replace(RATE, start=1.0), "scale": RATE}

    def __init__(self, shape: Any, *, scale: Any) -> None:
        super().__init__(shape=shape, scale=scale)

    def law(self, shape: Expression, scale: Expression) -> tuple[Any, ...]:
        return laws.EXTREME, log(scale), -log(shape)

    def log_density(self, x: Expression, **arguments: Any) -> Expression:
        return self.right_censored(x, as_expression(0.0), **arguments)

    def right_censored(self, x: Expression, censored: Expression, **arguments: Any) -> Expression:
        predictors = self.law(**arguments)[1:]
        return smooth("Weibull", laws.WEIBULL_DENSITY, *predictors, log(x), censored) - (1 - censored) * log(x)

    def to_scipy(self, shape: np.ndarray, scale: np.ndarray) -> Any:
        """The distribution at known arguments."""
        return scipy_stats().weibull_min(shape, scale=scale)
