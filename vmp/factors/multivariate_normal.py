from typing import Any

from .. import families
from ..errors import ModelError
from ..families.domains import CORRELATION, POSITIVE, POSITIVE_DEFINITE
from ..graph.expressions import Expression
from ..graph.factor import Distribution, Port, exactly_one
from ..graph.functions import inverse, log, logdet, quadratic_form, total
from ..kernels.special import LOG_2PI
from .ports import LOCATION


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
        Its inverse: known or a Wishart variable, times any known numbers and scalar positive variables.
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
            POSITIVE_DEFINITE,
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
        return 0.5 * (logdet(precision) - x.shape[0] * LOG_2PI - quadratic_form(x - mean, precision))
