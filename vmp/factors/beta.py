from dataclasses import replace
from typing import Any

from .. import families
from ..errors import ModelError
from ..graph.elementwise import expit
from ..graph.expansion.smooth import smooth
from ..graph.expressions import Expression
from ..graph.functions import gammaln, log, log1m
from ..graph.validate import is_unknown
from ..kernels.quadrature import laws
from .continuous import Continuous
from .ports import LOCATION, RATE, SHAPE


class Beta(Continuous):
    """A number between 0 and 1 with mean `a / (a + b)`, elementwise over any shape.

    Parameters
    ----------
    a, b : array_like or Expression, optional
        Positive pseudo-counts of successes and failures: known, or Gamma variables times known values. Give these two,
        or the next two.
    logits : array_like or Expression, optional
        The log odds of its mean, as in beta regression (Ferrari and Cribari-Neto, 2004): known values and Gaussian
        variables, in sums and products.
    precision : array_like or Expression, optional
        `a + b`: known values, positive variables, `vmp.exp` of Gaussian ones, and their products and powers. If it or
        `logits` is latent, the variable is observed, perhaps with gaps.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> _ = g.add("p", vmp.Beta([1, 3], 1))
    >>> vmp.infer(g)["p"].mean
    array([0.5 , 0.75])
    """

    kind, seen = families.Beta, families.domains.PROPORTION
    ports = {"a": SHAPE, "b": SHAPE, "logits": LOCATION, "precision": replace(RATE, start=10.0)}

    def __init__(self, a: Any = None, b: Any = None, *, logits: Any = None, precision: Any = None) -> None:
        given = {port: x for port, x in zip(self.ports, (a, b, logits, precision)) if x is not None}
        if list(given) not in (["a", "b"], ["logits", "precision"]):
            raise ModelError("Beta takes a and b, or else logits and precision.")
        super().__init__(**given)

    def law(self, a: Any = None, b: Any = None, logits: Any = None, precision: Any = None) -> tuple[Any, ...]:
        return (laws.BETA_BY_COUNTS, log(a), log(b)) if logits is None else (laws.BETA, logits, log(precision))

    def log_density(
        self, x: Expression, a: Any = None, b: Any = None, logits: Any = None, precision: Any = None
    ) -> Expression:
        if logits is not None:
            if is_unknown(logits) or is_unknown(precision):
                return smooth("Beta", laws.BETA_DENSITY, logits, log(precision), log(x), log1m(x))
            a, b = precision * expit(logits), precision * expit(-logits)
        return gammaln(a + b) - gammaln(a) - gammaln(b) + a * log(x) - log(x) + b * log1m(x) - log1m(x)
