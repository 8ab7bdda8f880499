"""Weighted sums of distributions: over the states of a gate, the nodes of a quadrature, or draws."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy.special import ndtri

from ..kernels import special
from ..kernels.memory import require_memory
from ..kernels.special import IMPOSSIBLE
from .base import Shape, central_ends, sum_last, with_ndim
from .categorical import Discrete
from .derived import Derived, Probabilities, central
from .gaussian import Gaussian

_EMPTY = 1e-3
_SETTLED, _FEWEST = 0.005, 40  # the standard error of an average, in its own unit; and the draws that can show it

Part = tuple[np.ndarray, Any]  # log weights (components, *plates), and a distribution with those leading axes


def shares(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From logs (K, ...): each one's share of their total (..., K), and the log of that total (...)."""
    probs, total = special.softmax(np.maximum(logs, special.LOG_ZERO).transpose(*range(1, logs.ndim), 0))
    return probs, np.where(total < IMPOSSIBLE, -np.inf, total)[..., 0]


def log_sum(logs: np.ndarray) -> np.ndarray:
    """The log of the sum of exp over the first axis."""
    peak = np.maximum(logs.max(0), special.LOG_ZERO)
    terms = np.maximum(logs - peak, special.EXP_FLOOR)
    return np.where(peak < IMPOSSIBLE, -np.inf, np.log(np.exp(terms, out=terms).sum(0)) + peak)


def settled_mean(
    batches: Iterable[tuple[int, np.ndarray]], square: Callable[[np.ndarray], np.ndarray], weight: float
) -> np.ndarray:
    """The mean of the means of some batches of draws, each with its size. It stops once their spread shows it settled.

    `square(mean)` is the square of the unit that an error is judged in. The mean has a `weight` in an average of
    others like it, whose errors are independent.
    """
    draws, total, squares = 0, np.zeros(()), np.zeros(())
    for count, (size, own) in enumerate(batches):
        draws, total, squares = draws + size, total + size * own, squares + size * own**2
        mean = total / draws
        errors = weight * (squares / draws - mean**2)
        if count > 1 and draws >= weight * _FEWEST and (errors <= count * _SETTLED**2 * square(mean) + 1e-15).all():
            break
    return mean


@dataclass(eq=False)
class Mixture(Derived):
    """A weighted sum of distributions on plates of the sizes `plates`. `parts()` yields them, a few at a time.

    If the components are over scalars and `family` is not, each coordinate is a mixture of its own.
    `sampled` components are many and equally weighted.
    """

    plates: Shape
    parts: Callable[[], Iterable[Part]]
    sampled: bool = False
    settles: float = 0.0  # its weight for `settled_mean`, if its mean may leave out the last batches of draws

    def _average(self, quantity: Callable[[Any], np.ndarray]) -> np.ndarray:
        total = np.zeros(())
        for logs, distribution in self.parts():
            values, weights = quantity(distribution), np.exp(logs)
            if not np.isfinite(values).all():  # an emptied component keeps its prior, which may have no variance
                values = np.where(np.isinf(values) & (with_ndim(weights, values.ndim) < _EMPTY), 0.0, values)
            total = total + np.einsum("k...,k...->...", with_ndim(weights, values.ndim), values)
        return total

    @cached_property
    def mean(self) -> np.ndarray:
        if not self.settles:
            return self._average(lambda distribution: distribution.mean)
        noise = np.nan_to_num(next(iter(self.parts()))[1].var.min(0), posinf=0.0)
        return settled_mean(((len(logs), x.mean.mean(0)) for logs, x in self.parts()), lambda _: noise, self.settles)

    @cached_property
    def var(self) -> np.ndarray:
        return self._average(lambda distribution: distribution.var + (distribution.mean - self.mean) ** 2)

    @property
    def cov(self) -> np.ndarray:
        family = self.family
        if not isinstance(family, Gaussian):
            raise AttributeError("cov")
        if next(iter(self.parts()))[1].family != family:
            return family.unflat(family.flat(self.var)[..., None] * np.eye(family.size), 2)
        return self._average(
            lambda distribution: (
                distribution.cov + family.statistics.get("outer", np.square)(distribution.mean - self.mean)
            )
        )

    @property
    def probs(self) -> np.ndarray:
        if not isinstance(self.family, Discrete):
            raise AttributeError("probs")
        if not self.settles:
            return self._average(lambda distribution: distribution.probs)
        means = ((len(logs), x.probs.mean(0)) for logs, x in self.parts())
        return settled_mean(means, lambda p: p * (1 - p), self.settles)

    def log_density_of_seen(self, values: np.ndarray) -> np.ndarray:
        ndim = len(self.plates) + len(self.family.shape)
        values = values[(None,) * (ndim - values.ndim)]
        lead, total = values.ndim - ndim, None
        if lead and self.sampled:
            return np.array([self.log_density_of_seen(one) for one in values])
        for logs, distribution in self.parts():
            terms = distribution.log_density_of_seen(np.expand_dims(values, lead)) + logs
            part = log_sum(np.moveaxis(terms, lead, 0))
            total = part if total is None else np.logaddexp(total, part)
        assert total is not None
        return sum_last(total, total.ndim - lead - len(self.plates))

    def given_seen(self, values: np.ndarray, reweigh: bool = True) -> "Mixture":
        """`reweigh` unless the weights already allow for the values."""
        if next(iter(self.parts()))[1].family != self.family:
            return self
        partly = sum_last(np.isnan(values), len(self.family.shape)) > 0
        evidence = self.log_density_of_seen(values) if reweigh else None

        def parts() -> Iterator[Part]:
            for logs, distribution in self.parts():
                if evidence is not None:
                    logs = logs + partly * (distribution.log_density_of_seen(values[None]) - evidence)
                yield logs, distribution.given_seen(values[None])

        return Mixture(self.family, self.plates, parts, self.sampled)

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(self.family, Discrete):
            return Probabilities(self.family, self.probs).interval(level)
        if self.sampled:
            return central(self._draws(), level)
        return central_ends(self._quantile, level)

    def _draws(self) -> np.ndarray:
        """One seeded draw from each component."""
        rng, shape, found = np.random.default_rng(0), self.plates + self.family.shape, list[np.ndarray]()
        for logs, distribution in self.parts():
            found.append(distribution.draw(rng, (len(logs), *shape)))
            require_memory(3 * sum(part.size for part in found), "an interval from draws")
        return np.concatenate(found)

    def _leaves(self) -> Iterator[tuple[np.ndarray, Any]]:
        """Weights and SciPy distributions, with one leading axis for each level of mixing."""
        for logs, distribution in self.parts():
            weights = with_ndim(np.exp(logs), 1 + len(self.plates) + len(self.family.shape))
            for inner, frozen in (
                distribution._leaves() if isinstance(distribution, Mixture) else [(1.0, distribution.coordinates())]
            ):
                yield inner * weights, frozen

    def _quantile(self, level: float) -> np.ndarray:
        shape, leaves = self.plates + self.family.shape, list(self._leaves())

        def over(array: np.ndarray, reduce: Any = np.sum) -> np.ndarray:
            return np.broadcast_to(reduce(array, tuple(range(array.ndim - len(shape)))), shape)

        last, known = np.full(shape, np.nan), np.zeros(shape)
        can_pick = bool(shape) and all(hasattr(frozen, "kwds") for _, frozen in leaves)

        def cdf(at: np.ndarray) -> np.ndarray:
            """Most elements are soon found, and are then asked about the same point."""
            if not can_pick or 2 * (moved := at != last).sum() > moved.size:
                known[...] = sum((over(weights * frozen.cdf(at)) for weights, frozen in leaves), np.zeros(()))
            else:
                parts = (_picked(w, moved) * _with_arguments(x, _picked, moved).cdf(at[moved]) for w, x in leaves)
                known[moved] = sum(part.sum(tuple(range(part.ndim - 1))) for part in parts)
            last[...] = at
            return known.copy()

        # The heaviest components tell where to look, and how far to step.
        weights, frozen = max(leaves, key=lambda leaf: leaf[0].max(initial=0.0))
        if can_pick and weights.ndim == len(shape) + 1 and weights.size == len(weights):  # one is the heaviest for all
            frozen, weights = (
                _with_arguments(frozen, _component, weights.argmax(), weights.ndim),
                np.ones_like(weights[:1]),
            )
        weights = weights * (weights >= 0.5 * over(weights, np.max))
        with np.errstate(invalid="ignore"):  # a far node of a quadrature may have an infinite spread
            start, half = (
                over(weights * np.where(weights > 0, frozen.ppf(p), 0.0)) / np.maximum(over(weights), 1e-300)
                for p in (level, 0.5)
            )
        whole = hasattr(frozen.dist, "pmf")
        return solve_quantile(cdf, level, np.round(start) if whole else start, np.abs(start - half), whole)


def _picked(array: Any, mask: np.ndarray) -> np.ndarray:
    """(..., chosen): some elements of an array whose last axes broadcast to the mask's."""
    return np.broadcast_to(array, np.broadcast_shapes(np.shape(array), mask.shape))[..., mask]


def _component(array: Any, position: int, ndim: int) -> Any:
    return array[position] if np.ndim(array) == ndim and len(array) > 1 else array


def _with_arguments(frozen: Any, change: Callable[..., Any], *options: Any) -> Any:
    """The `cdf`, `ppf` and `dist` of a frozen SciPy distribution with its arguments changed. Freezing one is slow."""
    args, kwds = [change(x, *options) for x in frozen.args], {k: change(x, *options) for k, x in frozen.kwds.items()}
    methods = {x: lambda at, x=x: getattr(frozen.dist, x)(at, *args, **kwds) for x in ("cdf", "ppf")}
    return SimpleNamespace(dist=frozen.dist, **methods)


def solve_quantile(
    cdf: Callable[[np.ndarray], np.ndarray], level: float, start: Any, spread: Any, whole: bool
) -> np.ndarray:
    """The least point where a cdf reaches `level`: a bracket by doubling, then false position on its probit."""

    def excess(at: np.ndarray) -> np.ndarray:
        return ndtri(np.clip(cdf(at), 1e-12, 1 - 1e-12)) - ndtri(level)

    step = np.ceil(0.1 * spread + 0.5) if whole else 0.1 * spread + np.spacing(np.abs(start))
    low = high = probe = start
    under = above = excess(start)
    while (out := ((under >= 0) | (above < 0)) & np.isfinite(step)).any():
        up = above < 0
        probe = np.where(out, np.where(up, high + step, low - step), probe)
        found, step = excess(probe), 3 * step
        low, high = np.where(out, np.where(up, [high, probe], [probe, low]), [low, high])
        under, above = np.where(out, np.where(up, [above, found], [found, under]), [under, above])
    for turn in range(200):
        if whole and not (high - low > 1).any():
            return high
        share = 0.5 if whole or turn % 4 == 3 else under / np.minimum(under - above, -1e-300)
        inside = low + share * (high - low)
        probe = np.where(high - low > 1, np.floor(inside), probe) if whole else inside
        found = excess(probe)
        if not whole and not ((np.abs(found) > 1e-8) & (high - low > 4 * np.spacing(np.abs(probe)))).any():
            break
        ends = np.where(found < 0, [probe, high, found, above], [low, probe, under, found])
        low, high, under, above = np.where(high - low > 1, ends, [low, high, under, above]) if whole else ends
    return probe
