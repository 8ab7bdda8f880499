from typing import Any

from .. import families
from ..graph.expressions import Expression
from ..graph.factor import Distribution, exactly_one
from ..graph.functions import log, log1m
from .ports import PROBABILITY


class Bernoulli(Distribution):
    """1 with probability `p` and otherwise 0, elementwise over any shape."""

    ports = {"p": PROBABILITY}

    def __init__(self, p: Any = None) -> None:
        super().__init__(**exactly_one(self, p=p))

    @property
    def family(self) -> families.Bernoulli:
        return families.Bernoulli(self.shape)

    def log_density(self, x: Expression, p: Expression) -> Expression:
        return x * log(p) + (1 - x) * log1m(p)
