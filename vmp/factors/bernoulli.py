from typing import Any

from .. import families
from ..graph.expressions import Expression
from ..graph.factor import Elementwise, Threshold, exactly_one
from ..graph.functions import log, log1m, log_probit, softplus
from .ports import LOCATION, PROBABILITY


class Bernoulli(Elementwise):
    """1 or 0, elementwise over any shape. Give one of the probability `p` of a 1, its `logits` and its `probits`."""

    kind = families.Bernoulli
    ports = {"p": PROBABILITY, "logits": LOCATION, "probits": LOCATION}

    def __init__(self, p: Any = None, *, logits: Any = None, probits: Any = None) -> None:
        super().__init__(**exactly_one(self, p=p, logits=logits, probits=probits))

    def log_density(self, x: Expression, p: Any = None, logits: Any = None, probits: Any = None) -> Expression:
        if logits is not None:
            return x * logits - softplus(logits)
        if probits is not None:
            return log_probit(probits, x)
        return x * log(p) + (1 - x) * log1m(p)

    def threshold(self, x: Expression, p: Any = None, logits: Any = None, probits: Any = None) -> Threshold | None:
        if p is not None:
            return None
        return Threshold(probits, 0, 0, x, 1 - x, 1) if logits is None else Threshold(logits, 0, 0, x, 1 - x)
