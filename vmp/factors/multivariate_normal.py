from collections.abc import Callable
from typing import Any

from .. import families
from ..errors import ModelError
from ..families.domains import POSITIVE_DEFINITE, POSITIVE_SEMIDEFINITE
from ..graph.expressions import Expression
from ..graph.factor import Distribution, Port, exactly_one
from ..graph.functions import inverse, logdet, quadratic_form
from ..kernels.special import LOG_2PI
from .gaps import marginals_of
from .noiseless import on_range
from .ports import LOCATION


class MultivariateNormal(Distribution):
    """A Gaussian vector of length D.

    Parameters
    ----------
    mean : array_like or Expression, shape (D,) or scalar
        Known values and Gaussian or discrete variables, in sums and products.
    cov : array_like or Expression, shape (D, D), optional
        A known covariance. In a latent chain it may be singular. Give this or `precision`.
    precision : array_like or Expression, shape (D, D), optional
        Its inverse: known or a Wishart variable, times any known numbers and scalar Gamma variables.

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
            "a known matrix or a Wishart variable, times any known numbers and scalar Gamma variables",
            arithmetic=True,
        ),
    }
    chain_domains = {"cov": POSITIVE_SEMIDEFINITE}

    def __init__(self, mean: Any, *, cov: Any = None, precision: Any = None) -> None:
        super().__init__(mean=mean, **exactly_one(self, cov=cov, precision=precision))

    @property
    def family(self) -> families.Gaussian:
        port = "cov" if "cov" in self.arguments else "precision"
        shape = self.require_ndim(port, 2)[:1]
        if self.arguments["mean"].shape and self.require_ndim("mean", 1) != shape:
            raise ModelError(f"mean has shape {self.arguments['mean'].shape}, and {port} has {shape * 2}.")
        return families.Gaussian(shape)

    def log_density(self, x: Expression, mean: Expression, cov: Any = None, precision: Any = None) -> Expression:
        if precision is None:
            precision = inverse(cov)
        return 0.5 * (logdet(precision) - x.shape[0] * LOG_2PI - quadratic_form(x - mean, precision))

    def on_support(self) -> Callable[..., Expression] | None:
        return on_range(self.arguments["cov"]) if "cov" in self.arguments else None

    def marginals(self) -> Any:
        return marginals_of(self) if type(self).log_density is MultivariateNormal.log_density else None
