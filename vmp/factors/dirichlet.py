from typing import Any

from .. import families
from ..graph.expressions import Expression
from ..graph.factor import Distribution
from ..graph.functions import gammaln, log, total
from .ports import SHAPE


class Dirichlet(Distribution):
    """A vector of probabilities, with mean proportional to `concentration`."""

    ports = {"concentration": SHAPE}

    def __init__(self, concentration: Any) -> None:
        super().__init__(concentration=concentration)

    @property
    def family(self) -> families.Dirichlet:
        return families.Dirichlet(*self.require_ndim("concentration", 1))

    def log_density(self, x: Expression, concentration: Expression) -> Expression:
        return gammaln(total(concentration)) + total(concentration * log(x) - log(x) - gammaln(concentration))
