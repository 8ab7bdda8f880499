from typing import Any

from .. import families
from ..graph.expressions import Expression
from ..graph.functions import log
from ..kernels.quadrature import laws
from .continuous import Continuous
from .ports import RATE


class Exponential(Continuous):
    """A positive number with mean `1 / rate`, elementwise over any shape.

    Parameters
    ----------
    rate : array_like or Expression
        Known values, Gamma variables, `vmp.exp` of Gaussian ones, and their products.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> _ = g.add("wait", vmp.Exponential(g.add("rate", vmp.Gamma(1, rate=1))), observed=3.0)
    >>> print(vmp.infer(g)["rate"].mean)
    0.5
    """

    kind = families.Gamma
    ports = {"rate": RATE}

    def __init__(self, rate: Any) -> None:
        super().__init__(rate=rate)

    def log_density(self, x: Expression, rate: Expression) -> Expression:
        return log(rate) - rate * x

    def law(self, rate: Expression) -> tuple[Any, ...]:
        return laws.EXPONENTIAL, -log(rate)

    def right_censored(self, x: Expression, censored: Expression, **arguments: Any) -> Expression:
        """It stays conjugate."""
        return (1 - censored) * log(arguments["rate"]) - arguments["rate"] * x
