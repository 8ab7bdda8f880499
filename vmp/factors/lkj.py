from functools import cache, partial
from typing import Any

import numpy as np
from scipy.special import betaln

from .. import families
from ..errors import ModelError
from ..graph.expressions import Expression
from ..graph.factor import Distribution
from ..graph.functions import logdet, statistic
from .ports import KNOWN_POSITIVE


def _log_normalizer(concentration: np.ndarray, order: int) -> Any:
    """Its canonical partial correlations are independent, each a symmetric Beta on (-1, 1)."""
    return sum(k * betaln(0.5, concentration + 0.5 * (k - 1)) for k in range(1, order))


_of_order = cache(lambda order: partial(_log_normalizer, order=order))


class LKJ(Distribution):
    """A correlation matrix R with density proportional to `det(R) ** (concentration - 1)`.

    This is the distribution of Lewandowski, Kurowicka and Joe (2009), for `MultivariateNormal(correlation=)`.

    Parameters
    ----------
    order : int
        The number of rows, 2 or more.
    concentration : float or Expression
        Known. At 1, all matrices are alike; larger values favour weak correlations.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> R = g.add("R", vmp.LKJ(2, concentration=2.0))
    >>> y = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], 500)
    >>> _ = g.add("y", vmp.MultivariateNormal(0, sd=1, correlation=R), plates=g.plate("row", 500), observed=y)
    >>> print(vmp.infer(g)["R"].mean[0, 1].round(1))
    0.6
    """

    ports = {"concentration": KNOWN_POSITIVE}

    def __init__(self, order: int, concentration: Any = 1.0) -> None:
        if not isinstance(order, int | np.integer) or order < 2:
            raise ModelError(f"LKJ's order is its number of rows, 2 or more, and {order!r} is not.")
        super().__init__(concentration=concentration)
        self.order = int(order)

    @property
    def family(self) -> families.Correlation:
        self.require_ndim("concentration", 0)
        return families.Correlation(self.order)

    def log_density(self, x: Expression, concentration: Expression) -> Expression:
        return (concentration - 1) * logdet(x) - statistic("log_normalizer", _of_order(self.order), concentration)
