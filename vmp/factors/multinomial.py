from typing import Any

import numpy as np

from .. import families
from ..graph.expressions import Expression
from ..graph.factor import Distribution
from ..graph.functions import log, log_factorial, log_sum_exp, total
from ..graph.nodes import Variable
from ..graph.port import exactly_one
from .ports import KNOWN_COUNT, LOCATION, PROBABILITIES
from .trials import check_trials, fixed_trials


class Multinomial(Distribution):
    """The count of each of K states in `n` draws.

    Parameters
    ----------
    n : int or Expression
        The known number of draws. It may vary along a plate, through `g.data`, if the counts are observed.
    probs : array_like or Expression, shape (K,), optional
        The probabilities: known, or a Dirichlet or StickBreaking variable. Give this or `logits`.
    logits : array_like or Expression, shape (K,), optional
        Their logs, up to a constant: known values and Gaussian variables, in sums and products.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> _ = g.add("votes", vmp.Multinomial(7, g.add("share", vmp.Dirichlet([1, 1, 1]))), observed=[4, 3, 0])
    >>> vmp.infer(g)["share"].mean
    array([0.5, 0.4, 0.1])
    """

    ports = {"n": KNOWN_COUNT, "probs": PROBABILITIES, "logits": LOCATION}

    def __init__(self, n: Any, probs: Any = None, *, logits: Any = None) -> None:
        super().__init__(n=n, **exactly_one(self, probs=probs, logits=logits))

    @property
    def family(self) -> families.Multinomial:
        self.require_ndim("n", 0)
        (size,) = self.require_ndim("probs" if "probs" in self.arguments else "logits", 1)
        return families.Multinomial(size, fixed_trials(self.arguments["n"]))

    def check(self, out: Variable | None) -> None:
        if out is not None and out.observed is not None:
            totals = np.asarray(out.observed.sum(axis=-1))
            check_trials(self.arguments["n"], out, totals, np.not_equal, "the counts sum to {:g} and not n = {:g}")

    def log_density(self, x: Expression, n: Expression, probs: Any = None, logits: Any = None) -> Expression:
        if logits is not None:
            return log_factorial(n) + total(x * logits - log_factorial(x)) - n * log_sum_exp(logits)
        return log_factorial(n) + total(x * log(probs) - log_factorial(x))
