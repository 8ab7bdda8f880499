from typing import Any

from .. import families
from ..graph.expressions import Expression
from ..graph.factor import Elementwise
from ..graph.functions import log_factorial, xlog
from ..graph.port import Port
from .ports import LOCATION


class Poisson(Elementwise):
    """A count with mean `rate`, elementwise over any shape.

    Parameters
    ----------
    rate : array_like or Expression
        Known values, Gamma variables, `vmp.exp` of Gaussian ones, and their sums and products. A Bernoulli variable
        may multiply a product.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> _ = g.add("count", vmp.Poisson(3 * g.add("rate", vmp.Gamma(1, rate=1))), observed=7)
    >>> print(vmp.infer(g)["rate"].mean)
    2.0
    """

    kind = families.Poisson
    ports = {
        "rate": Port(
            families.domains.NOT_NEGATIVE,
            (families.Gamma, families.Bernoulli),
            "known values, positive variables, vmp.exp of Gaussian ones, and their sums and products; "
            "a Bernoulli variable may multiply a product",
            arithmetic=True,
            exponent=LOCATION,
        )
    }

    def __init__(self, rate: Any) -> None:
        super().__init__(rate=rate)

    def log_density(self, x: Expression, rate: Expression) -> Expression:
        return xlog(x, rate) - rate - log_factorial(x)
