from functools import cache, partial
from typing import Any

import numpy as np

from .. import families
from ..errors import ArgumentError
from ..families.domains import POSITIVE_DEFINITE
from ..graph.evaluate import evaluate
from ..graph.expressions import Expression
from ..graph.factor import Distribution
from ..graph.functions import inverse, logdet, statistic, total
from ..graph.nodes import Variable
from ..graph.port import Port
from ..graph.validate import known_parts
from ..kernels.special import log_multigamma
from .ports import KNOWN_POSITIVE

_log_multigamma = cache(lambda order: partial(log_multigamma, order=order))


class Wishart(Distribution):
    """A positive definite matrix with mean `df * scale`: the prior of a precision matrix.

    Parameters
    ----------
    df : float or Expression
        The known degrees of freedom, over D - 1.
    scale : array_like or Expression, shape (D, D)
        A known positive definite matrix.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> precision = g.add("precision", vmp.Wishart(3, np.eye(2)))
    >>> _ = g.add("y", vmp.MultivariateNormal(0, precision=precision), observed=[1.0, 0.0])
    >>> np.diag(vmp.infer(g)["precision"].mean).round(2)
    array([2., 4.])
    """

    ports = {"df": KNOWN_POSITIVE, "scale": Port(POSITIVE_DEFINITE)}

    def __init__(self, df: Any, scale: Any) -> None:
        super().__init__(df=df, scale=scale)

    @property
    def family(self) -> families.Wishart:
        self.require_ndim("df", 0)
        return families.Wishart(self.require_ndim("scale", 2)[0])

    def check(self, out: Variable | None) -> None:
        order = self.family.order
        for part in known_parts(self.arguments["df"]):
            if (least := evaluate(part).min(initial=np.inf)) <= order - 1:
                raise ArgumentError(f"df must be over {order - 1} for a {order} x {order} matrix, and is {least:g}.")

    def log_density(self, x: Expression, df: Expression, scale: Expression) -> Expression:
        order = x.shape[0]
        normalizer = 0.5 * df * (order * np.log(2) + logdet(scale))
        normalizer += statistic("log_multigamma", _log_multigamma(order), 0.5 * df)
        return 0.5 * ((df - order - 1) * logdet(x) - total(inverse(scale) * x)) - normalizer
