from typing import Any

from .. import families
from ..families.base import Family, Summary
from ..families.derived import Probabilities
from ..graph.expressions import Expression
from ..graph.factor import Distribution
from ..graph.functions import log, log_sum_exp
from ..graph.port import exactly_one
from ..graph.traits import Arguments
from .ports import LOCATION, PROBABILITIES


class Categorical(Distribution):
    """One of the states 0 to K - 1. As an index, as in `mean[z]`, it makes a mixture.

    Parameters
    ----------
    probs : array_like or Expression, shape (K,), optional
        The probabilities: known, or a Dirichlet or StickBreaking variable. Give this or `logits`.
    logits : array_like or Expression, shape (K,), optional
        Their logs, up to a constant: known values and Gaussian variables, in sums and products.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> z = g.add("z", vmp.Categorical([0.25, 0.75]))
    >>> _ = g.add("y", vmp.Bernoulli(g.data("p", [0.9, 0.1], g.plate("state", 2))[z]), observed=1)
    >>> vmp.infer(g)["z"].probs.round(2)
    array([0.75, 0.25])
    """

    ports = {"probs": PROBABILITIES, "logits": LOCATION}

    def __init__(self, probs: Any = None, *, logits: Any = None) -> None:
        super().__init__(**exactly_one(self, probs=probs, logits=logits))

    @property
    def family(self) -> families.Categorical:
        return families.Categorical(*self.require_ndim("probs" if "probs" in self.arguments else "logits", 1))

    def log_density(self, x: Expression, probs: Any = None, logits: Any = None) -> Expression:
        return log(probs)[..., x] if logits is None else logits[..., x] - log_sum_exp(logits)

    def at(self, family: Family, arguments: Arguments) -> Summary:
        """As `Distribution.at`, with no logs taken of a large table."""
        return Probabilities(family, arguments["probs"]) if "probs" in arguments else super().at(family, arguments)
