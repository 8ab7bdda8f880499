from typing import Any

import numpy as np
from scipy.special import poch

from .. import families
from ..families.base import Summary, scipy_stats
from ..families.derived import Centred
from ..graph.expansion.rules import Nonlinear, Reads
from ..graph.expressions import Expression
from ..graph.functions import log
from ..graph.port import exactly_one
from ..graph.traits import Arguments
from ..kernels.quadrature import laws
from .continuous import Continuous, log_sd
from .ports import LOCATION, RATE, SHAPE, SPREAD


def _tail(square: np.ndarray, df: np.ndarray) -> np.ndarray:
    constant = np.log(poch(0.5 * df, 0.5)) - 0.5 * np.log(np.pi * df)
    return constant - 0.5 * (df + 1) * np.log1p(np.maximum(square, 0.0) / df)


def _tail_bound(square: np.ndarray, df: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Jensen's bound, which is that of a scale mixture with each weight at its best belief."""
    return _tail(square, df), -0.5 * (df + 1) / (df + np.maximum(square, 0.0))


class StudentT(Continuous):
    """Student's t, elementwise over any shape: noise that allows for outliers.

    Parameters
    ----------
    df : array_like or Expression
        The degrees of freedom: known, or a Gamma variable.
    mean : array_like or Expression
        Its centre: known values and Gaussian or discrete variables, in sums and products.
    scale, precision : array_like or Expression, optional
        Give one, where `precision` is `1 / scale**2`: known values, positive variables, `vmp.exp` of Gaussian ones,
        and their products and powers.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> mean = g.add("mean", vmp.Normal(0, sd=10))
    >>> _ = g.add("y", vmp.StudentT(3, mean, scale=1), plates=g.plate("row", 4), observed=[0.5, 1, 1.5, 90])
    >>> print(vmp.infer(g)["mean"].mean.round(1))
    1.0
    """

    kind = families.Gaussian
    ports = {"df": SHAPE, "mean": LOCATION, "scale": SPREAD, "precision": RATE}

    def __init__(self, df: Any, mean: Any, *, scale: Any = None, precision: Any = None) -> None:
        super().__init__(df=df, mean=mean, **exactly_one(self, scale=scale, precision=precision))

    def log_density(
        self, x: Expression, df: Expression, mean: Expression, scale: Any = None, precision: Any = None
    ) -> Expression:
        if precision is None:
            precision = (scale**2) ** -1
        square, reads = precision * (x - mean) ** 2, (Reads.MEAN, Reads.GAMMA)
        return 0.5 * log(precision) + Nonlinear((square, df), "student", _tail, kernel=_tail_bound, reads=reads)

    def law(self, df: Expression, mean: Expression, scale: Any = None, precision: Any = None) -> tuple[Any, ...]:
        return laws.STUDENT, mean, log_sd(scale, precision=precision), log(df)

    def to_scipy(self, df: np.ndarray, mean: np.ndarray, scale: Any = None, precision: Any = None) -> Any:
        """The distribution at known arguments."""
        return scipy_stats().t(df, mean, precision**-0.5 if scale is None else scale)

    def at(self, family: families.Family, arguments: Arguments) -> Summary:
        """As `Distribution.at`."""
        return Centred(family, super().at(family, arguments).to_scipy())
