from typing import Any

from .. import families
from ..graph.expressions import Expression
from ..graph.factor import Elementwise
from ..graph.functions import gammaln, log, log1m
from .ports import SHAPE


class Beta(Elementwise):
    """A number between 0 and 1 with mean `a / (a + b)`, elementwise over any shape.

    Parameters
    ----------
    a, b : array_like or Expression
        Positive pseudo-counts of successes and failures: known, or Gamma variables times known values.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> _ = g.add("p", vmp.Beta([1, 3], 1))
    >>> vmp.infer(g)["p"].mean
    array([0.5 , 0.75])
    """

    kind = families.Beta
    ports = {"a": SHAPE, "b": SHAPE}

    def __init__(self, a: Any, b: Any) -> None:
        super().__init__(a=a, b=b)

    def log_density(self, x: Expression, a: Expression, b: Expression) -> Expression:
        return gammaln(a + b) - gammaln(a) - gammaln(b) + a * log(x) - log(x) + b * log1m(x) - log1m(x)
