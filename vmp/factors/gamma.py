from typing import Any

from .. import families
from ..errors import DataError
from ..graph.arrays import outside
from ..graph.expressions import Expression
from ..graph.factor import Elementwise
from ..graph.functions import gammaln, log
from ..graph.nodes import Variable
from .ports import KNOWN_POSITIVE, RATE, SHAPE


class Gamma(Elementwise):
    """A positive number with mean `shape / rate`, elementwise over any shape: the prior of a precision or a rate.

    Parameters
    ----------
    shape : array_like or Expression
        Positive: known, or Gamma variables times known values.
    rate : array_like or Expression
        The inverse of the scale: known values, Gamma variables, `vmp.exp` of Gaussian ones, and their products.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> _ = g.add("y", vmp.Normal(0, precision=g.add("precision", vmp.Gamma(1, rate=1))), observed=2.0)
    >>> print(vmp.infer(g)["precision"].mean)
    0.5
    """

    kind = families.Gamma
    ports = {"shape": SHAPE, "rate": RATE}
    start: float | None = None  # if set, its variable starts at this over the rate, and not at the prior

    def __init__(self, shape: Any, *, rate: Any) -> None:
        super().__init__(shape=shape, rate=rate)

    def check(self, out: Variable | None) -> None:
        if out is not None and out.observed is not None and (fault := outside(KNOWN_POSITIVE.domain, out.observed)):
            raise DataError(f"in observed, {fault}.")

    def typical(self) -> Expression | None:
        """As `Distribution.typical`."""
        return None if self.start is None else self.start / self.arguments["rate"]

    def log_density(self, x: Expression, shape: Expression, rate: Expression) -> Expression:
        # Not (shape - 1) * log(x), which would round a tiny shape away.
        return shape * log(rate) - gammaln(shape) + shape * log(x) - log(x) - rate * x
