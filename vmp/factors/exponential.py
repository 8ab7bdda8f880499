from typing import Any

from .. import families
from ..graph.expressions import Expression
from ..graph.factor import Distribution
from ..graph.functions import log
from .ports import RATE


class Exponential(Distribution):
    """A positive number with mean `1 / rate`, elementwise over any shape."""

    ports = {"rate": RATE}

    def __init__(self, rate: Any) -> None:
        super().__init__(rate=rate)

    @property
    def family(self) -> families.Gamma:
        return families.Gamma(self.shape)

    def log_density(self, x: Expression, rate: Expression) -> Expression:
        return log(rate) - rate * x
