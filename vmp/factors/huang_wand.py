from functools import cache, partial
from typing import Any

import numpy as np

from .. import families
from ..families import Family
from ..families.base import Summary
from ..families.domains import Domain
from ..families.huang_wand import HuangWandDistribution, log_constant
from ..graph.expansion.rules import Nonlinear, Reads
from ..graph.expressions import Expression, Product, as_expression
from ..graph.factor import Distribution
from ..graph.functions import logdet, statistic, total
from ..graph.port import Port
from ..graph.traits import Arguments
from .ports import KNOWN_POSITIVE

_log_constant = cache(lambda order: partial(log_constant, order=order))


def _log_volume(matrices: np.ndarray) -> np.ndarray:
    return np.linalg.slogdet(matrices)[1]


def _tail(values: np.ndarray) -> np.ndarray:
    return -np.log1p(values)


def _tail_bound(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Jensen's bound, which is that of the mixture with each weight at its best belief."""
    return _tail(values), -1 / (1 + values)


class HuangWand(Distribution):
    """A precision matrix under which each sd is half-t (Huang and Wand, 2013). Its q is a Wishart, in closed form.

    Parameters
    ----------
    scale : array_like or Expression, shape (D,) or (D, D)
        The known scale of each sd. With a matrix, the vector is `scale @ z`, and each sd of z has the scale 1.
    df : float or Expression
        Of the half-t distributions. At 2, each correlation is uniform.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> precision = g.add("precision", vmp.HuangWand([1.0, 100.0]))
    >>> y = np.random.default_rng(0).normal(size=(2000, 2)) * [2, 50]
    >>> _ = g.add("y", vmp.MultivariateNormal(0, precision=precision), plates=g.plate("row", 2000), observed=y)
    >>> (np.diag(vmp.infer(g)["precision"].mean) ** -0.5).round()
    array([ 2., 50.])
    """

    ports = {
        "scale": Port(Domain("an invertible matrix, or its diagonal", lambda x: np.isfinite(_log_volume(x)), 2)),
        "df": KNOWN_POSITIVE,
    }

    def __init__(self, scale: Any, df: Any = 2.0) -> None:
        if len((scale := as_expression(scale)).shape) == 1:
            scale = Product((scale, as_expression(np.eye(scale.shape[0]))), ((0,), (0, 1)), (0, 1))
        super().__init__(scale=scale, df=df)

    @property
    def family(self) -> families.Wishart:
        self.require_ndim("df", 0)
        return families.Wishart(self.require_ndim("scale", 2)[0])

    def log_density(self, x: Expression, scale: Expression, df: Expression) -> Expression:
        order, diagonal = x.shape[0], Product((scale, x, scale), ((0, 2), (0, 1), (1, 2)), (2,))
        tails = total(Nonlinear((df * diagonal,), "log_tail", _tail, kernel=_tail_bound, reads=(Reads.MEAN,)))
        volume = (df + order - 1) * statistic("log_volume", _log_volume, scale, core=2) + 0.5 * (df - 2) * logdet(x)
        return statistic("log_constant", _log_constant(order), df) + volume + 0.5 * (df + order) * tails

    def at(self, family: Family, arguments: Arguments) -> Summary:
        """As `Distribution.at`."""
        return HuangWandDistribution(family, arguments["df"], arguments["scale"])

    def typical(self) -> Any:
        """As `Distribution.typical`. The bound's message would bring q only slowly from far away."""
        scale = self.arguments["scale"]
        inverse: Any = np.linalg.inv(scale)  # type: ignore[call-overload]
        return Product((inverse, inverse), ((0, 1), (0, 2)), (1, 2))
