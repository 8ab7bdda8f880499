from typing import Any

from .. import families
from ..graph.expressions import Expression
from ..graph.factor import Distribution, exactly_one
from ..graph.functions import log
from .ports import PROBABILITIES


class Categorical(Distribution):
    """One of the states 0 to K - 1, with probabilities `probs`."""

    ports = {"probs": PROBABILITIES}

    def __init__(self, probs: Any = None) -> None:
        super().__init__(**exactly_one(self, probs=probs))

    @property
    def family(self) -> families.Categorical:
        return families.Categorical(*self.require_ndim("probs", 1))

    def log_density(self, x: Expression, probs: Expression) -> Expression:
        return log(probs)[..., x]
