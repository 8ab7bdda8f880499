from functools import cache
from typing import Any

import numpy as np

from .. import families
from ..families import Family
from ..families.base import Summary, with_ndim
from ..families.powers import power_name
from ..graph.expressions import Expression
from ..graph.factor import Elementwise
from ..graph.functions import log
from ..graph.traits import Arguments
from .ports import KNOWN_POSITIVE

_FLOOR = 1e-3


def _member(family: Family, mean: np.ndarray) -> Any:
    return family.belief({"log": np.ones(mean.shape), "x": -1 / mean, power_name(-2): -((_FLOOR * mean) ** 2)})


@cache
def _log_normalizer() -> float:
    return float(_member(families.Gamma(), np.ones(())).log_normalizer())


class NoisePrior(Elementwise):
    """An exponential prior for the sd of noise, which dies out under a thousandth of its mean.

    The density is proportional to `exp(-x / mean - (0.001 * mean / x) ** 2)`. Under a plain `Exponential`, data that a
    model fits exactly would have no proper posterior.

    Parameters
    ----------
    mean : array_like or Expression
        Known.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> sd = g.add("sd", vmp.NoisePrior(1.0))
    >>> _ = g.add("y", vmp.Normal(0, sd=sd), plates=g.plate("row", 200), observed=np.zeros(200))
    >>> print(vmp.infer(g)["sd"].mean.round(4))
    0.0001
    """

    kind = families.Gamma
    ports = {"mean": KNOWN_POSITIVE}

    def __init__(self, mean: Any) -> None:
        super().__init__(mean=mean)

    def log_density(self, x: Expression, mean: Expression) -> Expression:
        return -x / mean - (_FLOOR * mean) ** 2 * x**-2 - log(mean) - _log_normalizer()

    def at(self, family: Family, arguments: Arguments) -> Summary:
        """As `Distribution.at`."""
        mean = arguments["mean"]
        spare = len(family.shape) - len(self.arguments["mean"].shape)
        return _member(family, with_ndim(mean, mean.ndim + spare))
