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
    """A Gaussian vector. Give one of `cov` and `precision`. In a latent chain, `cov` may be singular."""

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
