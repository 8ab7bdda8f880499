from typing import Any

import numpy as np

from .. import families
from ..graph.expressions import Expression
from ..graph.factor import Distribution, exactly_one
from ..graph.functions import log, log_factorial, log_sum_exp, total
from ..graph.nodes import Variable
from .ports import KNOWN_COUNT, LOCATION, PROBABILITIES
from .trials import check_trials, fixed_trials


class Multinomial(Distribution):
    """The count of each of K states in `n` draws with probabilities `probs`, or the softmax of `logits`."""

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
