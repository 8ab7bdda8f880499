from typing import Any

import numpy as np

from .. import families
from ..errors import DataError
from ..families.base import scipy_stats
from ..graph.arrays import outside
from ..graph.expressions import Expression
from ..graph.factor import Elementwise
from ..graph.functions import log
from ..graph.nodes import Variable
from ..kernels.special import LOG_2PI
from .normal import Normal
from .ports import KNOWN_POSITIVE, LOCATION, SPREAD


class LogNormal(Elementwise):
    """A positive number whose log is Gaussian, elementwise over any shape.

    Parameters
    ----------
    mean : array_like or Expression
        That of the log: known values and Gaussian or discrete variables, in sums and products.
    sd : array_like or Expression
        That of the log: known values, positive variables, `vmp.exp` of Gaussian ones, and their products and powers.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> _ = g.add("y", vmp.LogNormal(g.add("mean", vmp.Normal(0, sd=1)), sd=1), observed=np.exp(3.0))
    >>> print(vmp.infer(g)["mean"].mean.round(6))
    1.5
    """

    kind = families.Gamma
    ports = {"mean": LOCATION, "sd": SPREAD}

    def __init__(self, mean: Any, *, sd: Any) -> None:
        super().__init__(mean=mean, sd=sd)

    def check(self, out: Variable | None) -> None:
        if out is not None and out.observed is not None and (fault := outside(KNOWN_POSITIVE.domain, out.observed)):
            raise DataError(f"in observed, {fault}.")

    def log_density(self, x: Expression, mean: Expression, sd: Expression) -> Expression:
        return -0.5 * (LOG_2PI + (sd**2) ** -1 * (log(x) - mean) ** 2) - log(sd) - log(x)

    def log_tail(self, x: Expression, side: Expression, mean: Expression, sd: Expression) -> Expression:
        """For `Censored`."""
        return Normal(mean, sd=sd).log_tail(log(x), side, mean, sd=sd)

    def to_scipy(self, mean: np.ndarray, sd: np.ndarray) -> Any:
        """The distribution at known arguments."""
        return scipy_stats().lognorm(sd, scale=np.exp(mean))
