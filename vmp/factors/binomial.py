from typing import Any

import numpy as np

from .. import families
from ..families.base import LEAST_LOG
from ..graph.expressions import Expression, referent
from ..graph.factor import Distribution
from ..graph.functions import log, log1m, softplus, statistic
from ..graph.nodes import Variable
from ..graph.port import exactly_one
from ..kernels import special
from .ports import KNOWN_COUNT, LOCATION, PROBABILITY
from .trials import check_trials, fixed_trials


def _floored_log1m(p: np.ndarray) -> np.ndarray:
    return np.maximum(special.log1m(p), LEAST_LOG)


class Binomial(Distribution):
    """The successes in `n` trials, elementwise over any shape.

    Parameters
    ----------
    n : array_like or Expression
        The known number of trials. It may vary along a plate, through `g.data`, if the count is observed.
    p : array_like or Expression, optional
        The probability of success: known, or a Beta variable. Give this or `logits`.
    logits : array_like or Expression, optional
        Its log odds: known values and Gaussian variables, in sums and products.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> _ = g.add("cured", vmp.Binomial(8, g.add("p", vmp.Beta(1, 1))), observed=6)
    >>> print(vmp.infer(g)["p"].mean)
    0.7
    """

    ports = {"n": KNOWN_COUNT, "p": PROBABILITY, "logits": LOCATION}

    def __init__(self, n: Any, p: Any = None, *, logits: Any = None) -> None:
        super().__init__(n=n, **exactly_one(self, p=p, logits=logits))

    @property
    def family(self) -> families.Binomial:
        return families.Binomial(fixed_trials(self.arguments["n"]), self.shape)

    def check(self, out: Variable | None) -> None:
        if out is not None and out.observed is not None:
            check_trials(self.arguments["n"], out, out.numbers, np.greater, "{:g} is more than n = {:g}")

    def log_density(self, x: Expression, n: Expression, p: Any = None, logits: Any = None) -> Expression:
        ways = statistic("log_choose", special.log_choose, x, n)
        if logits is not None:
            return ways + x * logits - n * softplus(logits)
        # For a latent x, n log 0 and x log 0 must cancel, so that log is only as low as float64 can tell.
        unseen = getattr(referent(x), "observed", None) is None
        return ways + x * log(p) + (n - x) * (statistic("log1m", _floored_log1m, p) if unseen else log1m(p))
