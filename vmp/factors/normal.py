from typing import Any

from .. import families
from ..graph.expressions import Expression
from ..graph.factor import Elementwise, Threshold, exactly_one
from ..graph.functions import log
from ..graph.rules import Nonlinear, Reads
from ..kernels.special import LOG_2PI
from ..kernels.thresholds import expected_log_tail, log_tail
from .ports import LOCATION, RATE, SPREAD


class Normal(Elementwise):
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

    def log_tail(
        self,
        x: Expression,
        side: Expression,
        mean: Expression,
        sd: Any = None,
        variance: Any = None,
        precision: Any = None,
    ) -> Expression:
        """For `Censored`."""
        if precision is None:
            precision = (variance if sd is None else sd**2) ** -1
        reads = Reads.GAUSSIAN, Reads.VALUE, Reads.GAMMA
        return Nonlinear((mean - x, side, precision), "log_tail", log_tail, kernel=expected_log_tail, reads=reads)

    def threshold(
        self, x: Expression, mean: Expression, sd: Any = None, variance: Any = None, precision: Any = None
    ) -> Threshold:
        if variance is None:
            variance = precision**-1 if sd is None else sd**2
        return Threshold(x - mean, 0, 0, variance=variance)
