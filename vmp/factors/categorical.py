from typing import Any

from .. import families
from ..families.base import Family, Summary
from ..families.derived import Probabilities
from ..graph.expressions import Expression
from ..graph.factor import Distribution, exactly_one
from ..graph.functions import log, log_sum_exp
from ..graph.traits import Arguments
from .ports import LOCATION, PROBABILITIES


class Categorical(Distribution):
    """One of the states 0 to K - 1, with probabilities `probs`, or the softmax of `logits`."""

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
