"""The q-factor of a partly observed variable: q over its missing entries, with the rest held at their values."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import ModelError
from ...families import Belief, Gaussian
from ...families.base import LEAST_LOG, Natural, Summary, sum_last, with_ndim
from ...families.gaussian import DiagonalGaussian, FullGaussian
from ...families.partly_observed import PartlyObserved
from ...graph.nodes import Variable
from ...kernels import linalg
from .base import Key
from .mean_field import MeanFieldQ


class PartlyObservedQ(MeanFieldQ):
    """Its belief holds the family's neutral member at each fixed entry, and nothing reads those.

    If the variable is `childless`, a wholly missing element has left the model, and counts as fixed.
    """

    batches = False

    def __init__(self, variable: Variable, childless: bool) -> None:
        super().__init__(variable)
        if getattr(self.family, "trials", 0) is None:
            raise ModelError(f"{self.name!r} has missing values and children, so it needs one number for n.")
        self.by_rows, self._childless = False, childless
        self._find_gaps()

    def _find_gaps(self) -> None:
        missing = self.variable.missing
        assert missing is not None
        self._gone = missing.all(tuple(range(len(self.plates), missing.ndim)), keepdims=True) & self._childless
        self._free = missing & ~self._gone
        # One flag for each independent part: a coordinate, or a whole vector or matrix.
        self._free_parts = self._free.all(tuple(range(-self.family.support.ndim, 0)))

    def reobserve(self) -> bool:
        self._find_gaps()
        self._proposal.value = None
        self.commit(self.neutral())
        return True

    @property
    def _values(self) -> np.ndarray:
        return self.variable.observed - self.origins.get(self.variable, 0.0)

    def belief_from(self, natural: Natural) -> Belief:
        family = self.family
        if "outer" in natural:
            assert isinstance(family, Gaussian)
            free, precision = family.flat(self._free), family.precision(natural)
            linear = family.flat(natural["x"]) - linalg.apply(precision, family.flat(self._values) * ~free)
            return family.from_information(linear * free, np.where(linalg.outer(free), precision, np.eye(family.size)))
        free = self._free_parts
        return family.belief({s: np.where(with_ndim(free, x.ndim), x, family.neutral[s]) for s, x in natural.items()})

    def _pinned(self, belief: Any) -> Any:
        """A Gaussian belief with no spread at the fixed entries."""
        location = self.deviation(belief, self.variable)
        if isinstance(belief, FullGaussian):
            covariance = belief.covariance * linalg.outer(belief.family.flat(self._free))
            return replace(belief, location=location, covariance=covariance)
        return DiagonalGaussian(self.family, location, belief.variance * self._free)

    def moment(self, key: Key, over: tuple[int, ...]) -> np.ndarray:
        if self.gaussians:
            return self._pinned(self.belief).expect_total(key[1], self.shape, over)
        free = self.belief.expect(key[1])
        return np.where(with_ndim(self._free_parts, free.ndim), free, self._fixed(key[1])).sum(over)

    def _fixed(self, statistic: str) -> np.ndarray:
        """A statistic of the observed values. The log of a zero must cancel from the base measure, so it is small."""
        values = self.family.statistics.get(statistic, np.asarray)(self.variable.observed)
        return np.maximum(values, LEAST_LOG) if statistic == "log" else values

    def entropies(self, belief: Belief) -> np.ndarray:
        family, own = self.family, len(self.family.shape)
        fixed_share = sum_last(~self._free, own) / np.prod(family.shape)
        entropy = belief.entropy_over_base() - fixed_share * family.belief(family.neutral).entropy_over_base()
        for statistic, weight in family.base.items():  # the engine takes the base measure out of every entry
            fixed = self._fixed(statistic)
            fixed = fixed * with_ndim(~self._free_parts, fixed.ndim)
            entropy = entropy + weight * sum_last(fixed, fixed.ndim - len(self.plates))
        return entropy

    def tangents(self, directions: Any, wanted: Any) -> None:
        return None

    def deviation(self, belief: Any, variable: Variable) -> np.ndarray:
        return np.where(self._free, belief.location, self._values)

    def shifted(self, belief: Any, variable: Variable, offset: np.ndarray) -> Any:
        return belief.shifted(offset * self._free)

    def marginal(self, belief: Belief, variable: Variable) -> Summary:
        values = np.where(self._gone, np.nan, self._values)
        return PartlyObserved(self.family, belief.expanded(self.shape), self._free, values)
