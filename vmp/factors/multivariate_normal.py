from typing import Any

import numpy as np

from .. import families
from ..errors import DataError, ModelError
from ..families.base import Summary
from ..families.domains import CORRELATION, POSITIVE, POSITIVE_DEFINITE, POSITIVE_SEMIDEFINITE
from ..graph.evaluate import evaluate
from ..graph.expressions import Constant, Expression, Indexed, Product
from ..graph.factor import IMPROPER, Distribution
from ..graph.functions import inverse, log, logdet, quadratic_form, statistic, total
from ..graph.nodes import Variable
from ..graph.port import Port, exactly_one
from ..graph.traits import Arguments
from ..kernels.precision.intrinsic import rank_and_logdet
from ..kernels.special import LOG_2PI
from .ports import LOCATION


def _known_matrix(precision: Expression) -> Expression | None:
    """The known matrices that it scales or chooses among. A variable's value is never singular."""
    while True:
        if isinstance(precision, Product) and precision.elementwise and () in precision.subscripts:
            precision = max(precision.children, key=lambda child: len(child.shape))
        elif isinstance(precision, Indexed):
            precision = precision.children[0]
        else:
            return None if any(isinstance(x, Variable) for x in precision.walk()) else precision


def _rank(matrices: np.ndarray) -> np.ndarray:
    return rank_and_logdet(matrices)[0]


def _generalized_logdet(matrices: np.ndarray) -> np.ndarray:
    return rank_and_logdet(matrices)[1]


def _rank_and_logdet(precision: Expression) -> tuple[Any, Any]:
    if (known := _known_matrix(precision)) is None:
        return precision.shape[0], logdet(precision)
    if isinstance(precision, Constant):
        found = rank_and_logdet(precision.values)
        return float(found[0]), float(found[1])
    if precision is known:
        return statistic("rank", _rank, known, core=2), statistic("logdet", _generalized_logdet, known, core=2)
    if isinstance(precision, Indexed):
        table, *indices = precision.children
        rank, volume = _rank_and_logdet(table)
        rank = rank if np.isscalar(rank) else precision.with_children(rank, *indices)
        return rank, precision.with_children(volume, *indices)
    scalar, inner = sorted(precision.children, key=lambda child: len(child.shape))
    rank, volume = _rank_and_logdet(inner)
    return rank, rank * logdet(scalar * np.ones((1, 1))) + volume


class MultivariateNormal(Distribution):
    """A Gaussian vector of length D.

    Parameters
    ----------
    mean : array_like or Expression, shape (D,) or scalar
        Known values and Gaussian or discrete variables, in sums and products.
    cov : array_like or Expression, shape (D, D), optional
        A known covariance. In a latent chain it may be singular. Give this, `precision`, or `sd` and
        `correlation`.
    precision : array_like or Expression, shape (D, D), optional
        Its inverse: known or a Wishart variable, times any known numbers and scalar positive variables. A known
        one may be singular, as a spline's penalty is. The density is then flat along its null space, and has its rank
        and its generalised determinant. For a large sparse one, use `GaussianField`.
    sd : array_like or Expression, shape (D,) or scalar, optional
        Each coordinate's: known values, positive variables, and their products.
    correlation : array_like or Expression, shape (D, D), optional
        A known correlation matrix, or an `LKJ` variable.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> x = g.add("x", vmp.MultivariateNormal(0, cov=[[1, 0.5], [0.5, 1]]))
    >>> _ = g.add("y", vmp.Normal(x[..., 0], sd=1), observed=2.0)
    >>> vmp.infer(g)["x"].mean.round(2)
    array([1. , 0.5])
    """

    ports = {
        "mean": LOCATION,
        "cov": Port(POSITIVE_DEFINITE, accepts="known values only; to learn it, give precision= a Wishart variable"),
        "precision": Port(
            POSITIVE_SEMIDEFINITE,
            (families.Wishart, families.Gamma),
            "a known matrix or a Wishart variable, times any known numbers and scalar positive variables",
            arithmetic=True,
        ),
        "sd": Port(
            POSITIVE, (families.Gamma,), "known values, positive variables, and their products", arithmetic=True
        ),
        "correlation": Port(CORRELATION, (families.Correlation,), "a known matrix or an LKJ variable"),
    }

    def __init__(
        self, mean: Any, *, cov: Any = None, precision: Any = None, sd: Any = None, correlation: Any = None
    ) -> None:
        if (sd is None) != (correlation is None):
            raise ModelError("sd and correlation go together. For independent coordinates, use Normal(mean, sd=sd).")
        matrix = exactly_one(self, cov=cov, precision=precision, correlation=correlation)
        super().__init__(mean=mean, **({} if sd is None else {"sd": sd}), **matrix)

    @property
    def family(self) -> families.Gaussian:
        port = next(port for port in ("cov", "precision", "correlation") if port in self.arguments)
        shape = self.require_ndim(port, 2)[:1]
        for vector in (name for name in ("mean", "sd") if name in self.arguments):
            if self.arguments[vector].shape and self.require_ndim(vector, 1) != shape:
                raise ModelError(f"{vector} has shape {self.arguments[vector].shape}, and {port} has {shape * 2}.")
        return families.Gaussian(shape)

    def log_density(
        self,
        x: Expression,
        mean: Expression,
        cov: Any = None,
        precision: Any = None,
        sd: Any = None,
        correlation: Any = None,
    ) -> Expression:
        if correlation is not None:
            volume = logdet(correlation) + 2 * (total(log(sd)) if sd.shape else x.shape[0] * log(sd))
            return -0.5 * (volume + x.shape[0] * LOG_2PI + quadratic_form((x - mean) / sd, inverse(correlation)))
        if precision is None:
            precision = inverse(cov)
        rank, volume = _rank_and_logdet(precision) if cov is None else (x.shape[0], logdet(precision))
        return 0.5 * (volume - rank * LOG_2PI - quadratic_form(x - mean, precision))

    def is_proper(self) -> bool:
        """As `Distribution.is_proper`."""
        known = _known_matrix(self.arguments["precision"]) if "precision" in self.arguments else None
        return known is None or bool((_rank(evaluate(known)) == known.shape[0]).all())

    def without_flat(self, values: np.ndarray) -> np.ndarray:
        """As `Distribution.without_flat`, where the mean and the singular matrix are constants."""
        known, mean = None if self.is_proper() else _known_matrix(self.arguments["precision"]), self.arguments["mean"]
        if not (isinstance(known, Constant) and isinstance(mean, Constant)):
            return values
        null = np.linalg.svd(known.values)[2][int(_rank(known.values)) :]
        return values - (values - mean.values) @ null.T @ null

    def check(self, out: Variable | None) -> None:
        if out is not None and out.has_partial_values() and not self.is_proper():
            raise DataError("under a singular precision it cannot have gaps. Observe it through a child.")

    def at(self, family: families.Family, arguments: Arguments) -> Summary:
        """As `Distribution.at`."""
        if not self.is_proper():
            raise ModelError(IMPROPER)
        return super().at(family, arguments)
