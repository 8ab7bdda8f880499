"""Leave-one-out by Pareto-smoothed importance sampling (Vehtari, Gelman and Gabry, 2017)."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import logsumexp

from ...graph.data.arrays import require_memory
from ...graph.nodes import sizes
from ...options import require_count
from ..pareto import smoothed_weights
from ..prediction.query import Batches, Query
from .likelihood import FEWEST, Likelihood, suited
from .units import Units

UNRELIABLE = 0.7  # of the Pareto shape
_EVEN = 2.0  # nats; weights within this range have no tail to smooth


@dataclass(frozen=True, repr=False)
class LeaveOneOut:
    """How well a model predicts each observation from all the others.

    Attributes
    ----------
    pointwise : ndarray
        Each observation's log predictive density, in nats, and 0 where it is missing. It has the shape of the
        observations' plates; where they lie on different plates, it runs over all of them end to end.
    pareto_k : ndarray
        Shaped alike: the Pareto shape of each one's importance weights. Over 0.7, its density is too optimistic.
        It is -inf where the weights hardly vary, or where the model was fitted again without the observation.
    copies : ndarray
        Shaped alike: how many times each was observed, which is 1 but for gaps and plates with counts.
    fitted : ndarray
        Shaped alike: each one's log density under the posterior that has seen it.
    refits : int
        How many observations were left out by fitting again.
    """

    pointwise: np.ndarray
    pareto_k: np.ndarray
    copies: np.ndarray
    fitted: np.ndarray
    refits: int = 0

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        fields = ("pointwise", "pareto_k", "copies", "fitted")
        a, b, c, d = (np.concatenate([np.ravel(getattr(x, name)) for x in parts]) for name in fields)
        return cls(a, b, c, d, sum(x.refits for x in parts))

    @property
    def elpd(self) -> float:
        """The expected log predictive density: the sum over the observations. Higher is better."""
        return float((self.copies * self.pointwise).sum())

    @property
    def se(self) -> float:
        """The standard error of `elpd`, from the spread of the observations."""
        return math.sqrt((self.copies * (self.pointwise - self.elpd / max(self.copies.sum(), 1e-300)) ** 2).sum())

    @property
    def p_loo(self) -> float:
        """The effective number of parameters, not counting a row's own variables."""
        return float((self.copies * self.fitted).sum()) - self.elpd

    @property
    def unreliable(self) -> int:
        """How many observations have a Pareto shape over 0.7."""
        return int((self.pareto_k > UNRELIABLE).sum())

    def __repr__(self) -> str:
        lines = [
            f"elpd {self.elpd:.2f} ± {self.se:.2f} over {self.copies.sum():,.0f} observations; p_loo {self.p_loo:.2f}"
        ]
        lines += [f"  {self.refits:,} of them by fitting again"] * bool(self.refits)
        lines += [f"  {self.unreliable:,} of them are too optimistic, with a Pareto k over 0.7"] * bool(self.unreliable)
        return "\n".join(lines)


def _at_draws(fit: Any, likelihood: Likelihood, draws: int, seed: Any) -> np.ndarray:
    """(draws, units)."""
    query, units = suited(Query(fit.graph, fit, None, draws, seed), [likelihood]), likelihood.units
    batches = Batches(query, units.nodes, likelihood.variables)
    require_memory(3 * batches.count * units.size, "leave-one-out")
    return np.concatenate([likelihood(values, size) for size, values in batches])


def estimated(fit: Any, units: Units, draws: int | None, seed: Any) -> LeaveOneOut:
    if draws is not None:
        require_count("draws", draws, FEWEST)  # for the tail of the weights
    likelihood = Likelihood(Query(fit.graph, fit), units)
    logs = seen = _at_draws(fit, likelihood, draws or likelihood.draws, seed)
    if likelihood.pools:  # its densities have already left each unit out of its group's effect
        seen = _at_draws(fit, Likelihood(Query(fit.graph, fit), units, integrates=False), len(logs), seed)
    fitted, pointwise = logsumexp(seen, 0) - math.log(len(seen)), math.log(len(logs)) - logsumexp(-logs, 0)
    shapes = np.full(units.size, -np.inf)
    for unit in np.flatnonzero(np.ptp(logs, 0) > _EVEN):
        weights, shapes[unit] = smoothed_weights(-logs[:, unit])
        pointwise[unit] = logsumexp(weights + logs[:, unit])
    shape = sizes(units.plates)
    return LeaveOneOut(
        pointwise.reshape(shape), shapes.reshape(shape), units.copies.reshape(shape), fitted.reshape(shape)
    )
