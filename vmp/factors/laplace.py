from typing import Any

import numpy as np

from .. import families
from ..families.base import scipy_stats
from ..graph.expansion.rules import Nonlinear, Reads
from ..graph.expressions import Expression
from ..graph.factor import Elementwise
from ..graph.functions import log
from ..kernels import links
from .ports import LOCATION, SPREAD


class Laplace(Elementwise):
    """The double exponential, elementwise over any shape: the lasso's prior, or the noise of a median regression.

    Parameters
    ----------
    mean : array_like or Expression
        Known values and Gaussian or discrete variables, in sums and products.
    scale : array_like or Expression
        The mean distance from `mean`: known values, positive variables, `vmp.exp` of Gaussian ones, and their products
        and powers.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> mean = g.add("mean", vmp.Normal(0, sd=100))
    >>> _ = g.add("y", vmp.Laplace(mean, scale=0.1), plates=g.plate("row", 3), observed=[-4.0, 1.0, 90.0])
    >>> print(vmp.infer(g)["mean"].mean.round(1))
    1.0
    """

    kind = families.Gaussian
    ports = {"mean": LOCATION, "scale": SPREAD}

    def __init__(self, mean: Any, *, scale: Any) -> None:
        super().__init__(mean=mean, scale=scale)

    def log_density(self, x: Expression, mean: Expression, scale: Expression) -> Expression:
        distance = Nonlinear((x - mean,), "abs", np.abs, kernel=links.absolute, reads=(Reads.GAUSSIAN,))
        return -np.log(2.0) - log(scale) - distance / scale

    def to_scipy(self, mean: np.ndarray, scale: np.ndarray) -> Any:
        """The distribution at known arguments."""
        return scipy_stats().laplace(mean, scale)
