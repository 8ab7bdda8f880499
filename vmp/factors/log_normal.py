from typing import Any

import numpy as np

from .. import families
from ..families.base import scipy_stats
from ..graph.expressions import Expression
from ..graph.functions import log
from ..kernels.quadrature import laws
from ..kernels.special import LOG_2PI
from .continuous import Continuous
from .ports import LOCATION, SPREAD


class LogNormal(Continuous):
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

    kind, seen = families.Gamma, families.domains.POSITIVE
    ports = {"mean": LOCATION, "sd": SPREAD}

    def __init__(self, mean: Any, *, sd: Any) -> None:
        super().__init__(mean=mean, sd=sd)

    def log_density(self, x: Expression, mean: Expression, sd: Expression) -> Expression:
        return -0.5 * (LOG_2PI + (sd**2) ** -1 * (log(x) - mean) ** 2) - log(sd) - log(x)

    def law(self, mean: Expression, sd: Expression) -> tuple[Any, ...]:
        return laws.NORMAL, mean, log(sd)

    def to_scipy(self, mean: np.ndarray, sd: np.ndarray) -> Any:
        """The distribution at known arguments."""
        return scipy_stats().lognorm(sd, scale=np.exp(mean))
