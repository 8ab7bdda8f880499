"""Leave-one-out by Pareto-smoothed importance sampling (Vehtari, Gelman and Gabry, 2017)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import numpy as np

from ...families.mixture import log_sum
from ...graph.data.arrays import require_memory
from ...graph.nodes import sizes
from ...kernels.threads import parallel_map, split
from ...options import require_count
from ..pareto import smoothed_weights
from ..prediction.query import Batches, Query
from .likelihood import FEWEST, Likelihood, suited
from .units import Units

UNRELIABLE = 0.7  # of the Pareto shape
_EVEN = 2.0  # nats; weights within this range have no tail to smooth
_WIDEST = 600.0  # nats; a wider range could overflow
_TILE, _HELD, _CACHED = 2**18, 2**27, 2**15  # entries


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


def _log_mean(logs: np.ndarray) -> np.ndarray:
    return log_sum(logs) - math.log(len(logs))


def _weighed(logs: np.ndarray, even: float) -> np.ndarray:
    """(3, units): the log density with each unit, that without it, and its Pareto shape."""
    found = np.stack([_log_mean(logs), -_log_mean(-logs), np.full(logs.shape[1], -np.inf)])
    if (uneven := np.ptp(logs, 0) > even).any():
        weights, found[2, uneven] = smoothed_weights(-(own := logs.T[uneven]))
        found[1, uneven] = log_sum((weights + own).T)
    return found


def _streamed(tiles: Iterator[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """From logs (samples, units): each unit's log density with and without it, (2, units), and its logs' range."""
    first = next(tiles)
    origin, count = first[0].copy(), 0
    sums, least, most = np.zeros((2, len(origin))), np.ones(len(origin)), np.ones(len(origin))
    with np.errstate(all="ignore"):
        for tile in chain([first], tiles):
            count, step = count + len(tile), max(_CACHED // len(tile), 256)
            for own in (slice(start, start + step) for start in range(0, len(origin), step)):
                ratios = np.exp(tile[:, own] - origin[own])
                sums[0, own] += ratios.sum(0)
                sums[1, own] += (1 / ratios).sum(0)
                np.minimum(least[own], ratios.min(0), out=least[own])
                np.maximum(most[own], ratios.max(0), out=most[own])
        return origin + np.log(sums / count) * [[1], [-1]], np.log(most / least)


def _judged(fit: Any, likelihood: Likelihood, draws: int, seed: Any, even: float = _EVEN) -> np.ndarray:
    """As `_weighed`, at draws of the posterior. If their logs are too many to hold, a first pass sums them."""
    query, units = suited(Query(fit.graph, fit, None, draws, seed), [likelihood]), likelihood.units
    batches = Batches(query, units.nodes, likelihood.variables, tiled=True)
    found, kept = np.full((3, units.size), -np.inf), np.arange(units.size)

    def tiles() -> Iterator[np.ndarray]:
        return (tile for _, values in batches for tile in likelihood.tiles(values))

    if batches.count * units.size > _HELD:
        found[:2], ranges = _streamed(tiles())
        kept = np.flatnonzero(~(ranges <= min(even, _WIDEST)))
    require_memory(batches.count * len(kept), "leave-one-out")
    logs, start = np.empty((batches.count, len(kept))), 0
    for tile in tiles() if len(kept) else ():
        logs[start : (start := start + len(tile))] = tile if len(kept) == units.size else tile[:, kept]
    logs, parts = likelihood.mended(logs), split(len(kept), logs.size // _TILE)
    found[:, kept] = np.concatenate(parallel_map(lambda own: _weighed(logs[:, own].copy(), even), parts), -1)
    return found


def estimated(fit: Any, units: Units, draws: int | None, seed: Any) -> LeaveOneOut:
    if draws is not None:
        require_count("draws", draws, FEWEST)  # for the tail of the weights
    likelihood = Likelihood(Query(fit.graph, fit), units)
    draws = draws or likelihood.draws
    fitted, pointwise, shapes = _judged(fit, likelihood, draws, seed)
    if likelihood.pools:  # its densities have already left each unit out of its group's effect
        plain = Likelihood(Query(fit.graph, fit), units, integrates=False)
        fitted = _judged(fit, plain, draws, seed, even=np.inf)[0]
    shape = sizes(units.plates)
    return LeaveOneOut(
        pointwise.reshape(shape), shapes.reshape(shape), units.copies.reshape(shape), fitted.reshape(shape)
    )
