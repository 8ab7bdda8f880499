from typing import Any

from .. import families
from ..families.stick_breaking import log_jacobian
from ..graph.expressions import Expression
from ..graph.factor import Distribution
from ..graph.functions import log, statistic
from ..graph.validate import require_sound
from .ports import RATE


class StickBreaking(Distribution):
    """The weights of a truncated Dirichlet process: each takes a Beta(1, concentration) share of the rest.

    Parameters
    ----------
    concentration : float or Expression
        Positive: known, or a Gamma variable. A larger one spreads the weight over more states.
    size : int
        The number of weights, so that the value has shape (size,). The last takes all that is left.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> _ = g.add("weights", vmp.StickBreaking(1.0, 3))
    >>> vmp.infer(g)["weights"].mean.round(2)
    array([0.5 , 0.25, 0.25])
    """

    ports = {"concentration": RATE}

    def __init__(self, concentration: Any, size: int) -> None:
        super().__init__(concentration=concentration)
        self.size = size

    @property
    def family(self) -> families.StickBreaking:
        self.require_ndim("concentration", 0)
        require_sound(families.StickBreaking(self.size))
        return families.StickBreaking(int(self.size))

    def log_density(self, x: Expression, concentration: Expression) -> Expression:
        # The fractions left at the breaks multiply to the last weight.
        of_fractions = (self.size - 1) * log(concentration) + (concentration - 1) * log(x)[..., -1]
        return of_fractions + statistic("log_jacobian", log_jacobian, x, core=1)
