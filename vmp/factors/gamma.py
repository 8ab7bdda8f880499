import math
from numbers import Real
from typing import Any

from .. import families
from ..errors import ModelError
from ..graph.expressions import Expression
from ..graph.functions import gammaln, log
from ..kernels.quadrature import laws
from .continuous import Continuous
from .ports import RATE, SHAPE


class Gamma(Continuous):
    """A positive number with mean `shape / rate`, elementwise over any shape: the prior of a precision or a rate.

    Parameters
    ----------
    shape : array_like or Expression
        Positive: known, or Gamma variables times known values.
    rate : array_like or Expression
        The inverse of the scale: known values, Gamma variables, `vmp.exp` of Gaussian ones, and their products.
    start : float, optional
        Its variable starts at this over the rate, and not at the prior.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> _ = g.add("y", vmp.Normal(0, precision=g.add("precision", vmp.Gamma(1, rate=1))), observed=2.0)
    >>> print(vmp.infer(g)["precision"].mean)
    0.5
    """

    kind, seen = families.Gamma, families.domains.POSITIVE
    ports = {"shape": SHAPE, "rate": RATE}
    start: float | None = None

    def __init__(self, shape: Any, *, rate: Any, start: float | None = None) -> None:
        super().__init__(shape=shape, rate=rate)
        if start is not None:
            if not (isinstance(start, Real) and 0 < start < math.inf):
                raise ModelError(f"start is a positive number, and {start!r} is not.")
            self.start = float(start)

    def typical(self) -> Expression | None:
        """As `Distribution.typical`."""
        return None if self.start is None else self.start / self.arguments["rate"]

    def law(self, shape: Expression, rate: Expression) -> tuple[Any, ...]:
        return laws.LOG_GAMMA, log(shape) - log(rate), log(shape)

    def log_density(self, x: Expression, shape: Expression, rate: Expression) -> Expression:
        # Not (shape - 1) * log(x), which would round a tiny shape away.
        return shape * log(rate) - gammaln(shape) + shape * log(x) - log(x) - rate * x
