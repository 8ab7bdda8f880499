from typing import Any

from .. import families
from ..graph.expressions import Expression
from ..graph.factor import Elementwise, Threshold
from ..graph.functions import log, log1m, log_probit, softplus
from ..graph.port import exactly_one
from .ports import LOCATION, PROBABILITY


class Bernoulli(Elementwise):
    """1 or 0, elementwise over any shape.

    Parameters
    ----------
    p : array_like or Expression, optional
        The probability of a 1: known, or a Beta variable. Give exactly one of the three.
    logits, probits : array_like or Expression, optional
        Its log odds, or its standard normal quantile: known values and Gaussian variables, in sums and products.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> p = g.add("p", vmp.Beta(1, 1))
    >>> _ = g.add("heads", vmp.Bernoulli(p), plates=g.plate("toss", 3), observed=[1, 1, 0])
    >>> print(vmp.infer(g)["p"].mean)
    0.6
    """

    kind = families.Bernoulli
    ports = {"p": PROBABILITY, "logits": LOCATION, "probits": LOCATION}

    def __init__(self, p: Any = None, *, logits: Any = None, probits: Any = None) -> None:
        super().__init__(**exactly_one(self, p=p, logits=logits, probits=probits))

    def log_density(self, x: Expression, p: Any = None, logits: Any = None, probits: Any = None) -> Expression:
        if logits is not None:
            return x * logits - softplus(logits)
        if probits is not None:
            return log_probit(probits, x)
        return x * log(p) + (1 - x) * log1m(p)

    def threshold(self, x: Expression, p: Any = None, logits: Any = None, probits: Any = None) -> Threshold | None:
        if p is not None:
            return None
        return Threshold(probits, 0, 0, x, 1 - x, 1) if logits is None else Threshold(logits, 0, 0, x, 1 - x)
