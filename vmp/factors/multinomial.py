from typing import Any

import numpy as np

from .. import families
from ..graph.expressions import Expression
from ..graph.factor import Distribution
from ..graph.functions import log, log_factorial, total
from ..graph.nodes import Variable
from .ports import KNOWN_COUNT, PROBABILITIES
from .trials import check_trials, fixed_trials


class Multinomial(Distribution):
    """The count of each of K states in `n` draws with probabilities `probs`."""

    ports = {"n": KNOWN_COUNT, "probs": PROBABILITIES}

    def __init__(self, n: Any, probs: Any) -> None:
        super().__init__(n=n, probs=probs)

    @property
    def family(self) -> families.Multinomial:
        self.require_ndim("n", 0)
        return families.Multinomial(self.require_ndim("probs", 1)[0], fixed_trials(self.arguments["n"]))

    def check(self, out: Variable | None) -> None:
        if out is not None and out.observed is not None:
            totals = np.asarray(out.observed.sum(axis=-1))
            check_trials(self.arguments["n"], out, totals, np.not_equal, "the counts sum to {:g} and not n = {:g}")

    def log_density(self, x: Expression, n: Expression, probs: Expression) -> Expression:
        return log_factorial(n) + total(x * log(probs) - log_factorial(x))
