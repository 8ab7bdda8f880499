from typing import Any

from .. import families
from ..graph.expressions import Expression
from ..graph.factor import Threshold
from ..graph.functions import log
from ..graph.port import exactly_one
from ..kernels.quadrature import laws
from ..kernels.special import LOG_2PI
from .continuous import Continuous, log_sd
from .ports import LOCATION, RATE, SPREAD


class Normal(Continuous):
    """A Gaussian, elementwise over any shape.

    Parameters
    ----------
    mean : array_like or Expression
        Known values and Gaussian or discrete variables, in sums and products.
    sd, variance, precision : array_like or Expression, optional
        Give exactly one: known values, positive variables, `vmp.exp` of Gaussian ones, and their products and powers.

    Notes
    -----
    In a latent chain, a coordinate may have no noise: an `sd` or `variance` of 0, or a `precision` of `inf`.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> _ = g.add("y", vmp.Normal(g.add("mean", vmp.Normal(0, sd=1)), sd=1), observed=3.0)
    >>> print(vmp.infer(g)["mean"].mean)
    1.5
    """

    kind = families.Gaussian
    ports = {"mean": LOCATION, "sd": SPREAD, "variance": SPREAD, "precision": RATE}

    def __init__(self, mean: Any, *, sd: Any = None, variance: Any = None, precision: Any = None) -> None:
        super().__init__(mean=mean, **exactly_one(self, sd=sd, variance=variance, precision=precision))

    def log_density(
        self, x: Expression, mean: Expression, sd: Any = None, variance: Any = None, precision: Any = None
    ) -> Expression:
        if precision is None:
            precision = (variance if sd is None else sd**2) ** -1
        return 0.5 * (log(precision) - LOG_2PI - precision * (x - mean) ** 2)

    def law(self, mean: Expression, **spread: Expression) -> tuple[Any, ...]:
        return laws.NORMAL, mean, log_sd(**spread)

    def threshold(
        self, x: Expression, mean: Expression, sd: Any = None, variance: Any = None, precision: Any = None
    ) -> Threshold:
        if variance is None:
            variance = precision**-1 if sd is None else sd**2
        return Threshold(x - mean, 0, 0, variance=variance)
