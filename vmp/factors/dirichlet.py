from typing import Any

from .. import families
from ..graph.expressions import Expression
from ..graph.factor import Distribution
from ..graph.functions import gammaln, log, total
from .ports import SHAPE


class Dirichlet(Distribution):
    """A vector of K probabilities, with mean proportional to `concentration`.

    Parameters
    ----------
    concentration : array_like or Expression, shape (K,)
        Positive pseudo-counts: known, or Gamma variables times known values.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> _ = g.add("roll", vmp.Categorical(g.add("die", vmp.Dirichlet([1, 1, 1]))), observed=2)
    >>> vmp.infer(g)["die"].mean
    array([0.25, 0.25, 0.5 ])
    """

    ports = {"concentration": SHAPE}
    # If set, the concentration is only a default, and the collapsed rule learns a variable of this name and shape.
    learned_as: tuple[str, tuple[int, ...]] | None = None

    def __init__(self, concentration: Any) -> None:
        super().__init__(concentration=concentration)

    @property
    def family(self) -> families.Dirichlet:
        return families.Dirichlet(*self.require_ndim("concentration", 1))

    def log_density(self, x: Expression, concentration: Expression) -> Expression:
        return gammaln(total(concentration)) + total(concentration * log(x) - log(x) - gammaln(concentration))
