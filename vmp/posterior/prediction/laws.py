"""The distributions that predictions need beyond the families: mixtures, splices, selections and plain draws."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Self

import numpy as np
from scipy.special import gammaln, ndtri, xlogy

from ...engine.core import IMPOSSIBLE
from ...errors import ModelError
from ...families import Gaussian
from ...families.base import Shape, Summary, scipy_stats, sum_last, with_ndim
from ...families.categorical import Discrete, DiscreteBelief
from ...graph.arrays import require_memory
from ...kernels import special
from ..densities import given_seen, log_density

_EMPTY = 1e-3

Part = tuple[np.ndarray, Any]  # log weights (components, *plates), and a law with those leading axes


def shares(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From logs (K, ...): each one's share of their total (..., K), and the log of that total (...)."""
    probs, total = special.softmax(np.maximum(logs, special.LOG_ZERO).transpose(*range(1, logs.ndim), 0))
    return probs, np.where(total < IMPOSSIBLE, -np.inf, total)[..., 0]


def log_sum(logs: np.ndarray) -> np.ndarray:
    """The log of the sum of exp over the first axis."""
    return shares(logs)[1]


def central(draws: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray]:
    """The interval that holds a further draw with probability `level`. Whole numbers stay whole."""
    method: Any = "inverted_cdf" if (draws[:50] % 1 == 0).all() else "weibull"
    lower, upper = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0, method=method)
    return lower, upper


class Probabilities(DiscreteBelief):
    """Their logs are taken only if they are read."""

    def __init__(self, family: Any, probs: np.ndarray) -> None:
        self.family, self.probs = family, probs

    @cached_property
    def log_probs(self) -> np.ndarray:  # type: ignore[override]
        return special.log(self.probs)

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        return type(self)(self.family, function(self.probs))


class Derived(Summary):
    """A law that is made of others. Its arrays broadcast to the plates, and it has no parameters of its own."""

    def expanded(self, plates: Shape) -> Self:
        return self

    @property
    def params(self) -> dict[str, Any]:
        return self.to_scipy()

    def to_scipy(self) -> Any:
        raise ModelError(
            "this is not one named distribution. Use .mean, .sd, .interval(), .sample() or .log_density()."
        )


@dataclass(eq=False)
class Frozen(Derived):
    """A frozen SciPy distribution of each coordinate."""

    frozen: Any

    @property
    def params(self) -> dict[str, Any]:
        names = [*(self.frozen.dist.shapes or "").replace(",", " ").split(), "loc", "scale"]
        return dict(zip(names, self.frozen.args)) | self.frozen.kwds

    def to_scipy(self) -> Any:
        return self.frozen

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        params = {name: function(x) if np.ndim(x) else x for name, x in self.params.items()}
        return type(self)(self.family, self.frozen.dist(**params))


@dataclass(eq=False)
class Tallies(Derived):
    """Counts of `trials` (...) draws at `probs` (..., K); with a `strength` (...), the Dirichlet-multinomial."""

    trials: np.ndarray
    probs: np.ndarray
    strength: np.ndarray | None = None

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: array for name, array in super().arrays().items() if array is not None}

    def coordinates(self) -> Any:
        stats = scipy_stats()
        if self.strength is None:
            return stats.binom(self.trials[..., None], self.probs)
        total = self.strength[..., None]
        return stats.betabinom(self.trials[..., None], total * self.probs, np.maximum(total * (1 - self.probs), 1e-300))

    def log_density(self, values: np.ndarray) -> np.ndarray:
        if self.strength is None:
            terms = xlogy(values, self.probs).sum(-1)
        else:
            a = self.strength[..., None] * self.probs
            terms = (gammaln(a + values) - gammaln(a)).sum(-1) + gammaln(self.strength)
            terms = terms - gammaln(self.strength + self.trials)
        terms = terms + special.log_factorial(self.trials) - special.log_factorial(values).sum(-1)
        return np.where(values.sum(-1) == self.trials, terms, -np.inf)

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        assert self.strength is None  # a prediction is drawn with its parents
        return rng.multinomial(self.trials.astype(np.intp), self.probs, size[:-1])


@dataclass(eq=False)
class Empirical(Derived):
    """Draws (n, *plates, *value)."""

    draws: np.ndarray

    @property
    def mean(self) -> np.ndarray:
        return self.draws.mean(0)

    @property
    def var(self) -> np.ndarray:
        return self.draws.var(0)

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        return central(self.draws, level)

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return rng.choice(self.draws, size[0])

    def log_density_of_seen(self, values: np.ndarray) -> np.ndarray:
        raise ModelError("an expression is known through its draws alone, so it has no density. Use .sample().")


@dataclass(eq=False)
class Mixture(Derived):
    """A weighted sum of laws on plates of the sizes `plates`. `parts()` yields them, a few at a time.

    If the components are over scalars and `family` is not, each coordinate is a mixture of its own.
    `sampled` components are many and equally weighted.
    """

    plates: Shape
    parts: Callable[[], Iterable[Part]]
    sampled: bool = False

    def _average(self, quantity: Callable[[Any], np.ndarray]) -> np.ndarray:
        total = np.zeros(())
        for logs, law in self.parts():
            values, weights = quantity(law), np.exp(logs)
            if not np.isfinite(values).all():  # an emptied component keeps its prior, which may have no variance
                values = np.where(np.isinf(values) & (with_ndim(weights, values.ndim) < _EMPTY), 0.0, values)
            total = total + np.einsum("k...,k...->...", with_ndim(weights, values.ndim), values)
        return total

    @cached_property
    def mean(self) -> np.ndarray:
        return self._average(lambda law: law.mean)

    @cached_property
    def var(self) -> np.ndarray:
        return self._average(lambda law: law.var + (law.mean - self.mean) ** 2)

    @property
    def cov(self) -> np.ndarray:
        family = self.family
        if not isinstance(family, Gaussian):
            raise AttributeError("cov")
        if next(iter(self.parts()))[1].family != family:
            return family.unflat(family.flat(self.var)[..., None] * np.eye(family.size), 2)
        return self._average(lambda law: law.cov + family.statistics.get("outer", np.square)(law.mean - self.mean))

    @property
    def probs(self) -> np.ndarray:
        if not isinstance(self.family, Discrete):
            raise AttributeError("probs")
        return self._average(lambda law: law.probs)

    def log_density_of_seen(self, values: np.ndarray) -> np.ndarray:
        ndim = len(self.plates) + len(self.family.shape)
        values = values[(None,) * (ndim - values.ndim)]
        lead, total = values.ndim - ndim, None
        if lead and self.sampled:
            return np.array([self.log_density_of_seen(one) for one in values])
        for logs, law in self.parts():
            terms = log_density(law, np.expand_dims(values, lead)) + logs
            part = log_sum(np.moveaxis(terms, lead, 0))
            total = part if total is None else np.logaddexp(total, part)
        assert total is not None
        return sum_last(total, total.ndim - lead - len(self.plates))

    def given_seen(self, values: np.ndarray, reweigh: bool = True) -> "Mixture":
        """`reweigh` unless the weights already allow for the values."""
        if next(iter(self.parts()))[1].family != self.family:
            return self
        partly = sum_last(np.isnan(values), len(self.family.shape)) > 0
        evidence = log_density(self, values) if reweigh else None

        def parts() -> Iterator[Part]:
            for logs, law in self.parts():
                if evidence is not None:
                    logs = logs + partly * (log_density(law, values[None]) - evidence)
                yield logs, given_seen(law, values[None])

        return Mixture(self.family, self.plates, parts, self.sampled)

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(self.family, Discrete):
            return Probabilities(self.family, self.probs).interval(level)
        if self.sampled:
            return central(self._draws(), level)
        return self._quantile((1 - level) / 2), self._quantile((1 + level) / 2)

    def _draws(self) -> np.ndarray:
        """One seeded draw from each component."""
        rng, shape, found = np.random.default_rng(0), self.plates + self.family.shape, list[np.ndarray]()
        for logs, law in self.parts():
            found.append(law.draw(rng, (len(logs), *shape)))
            require_memory(3 * sum(part.size for part in found), "an interval from draws")
        return np.concatenate(found)

    def _leaves(self) -> Iterator[tuple[np.ndarray, Any]]:
        """Weights and SciPy distributions, with one leading axis for each level of mixing."""
        for logs, law in self.parts():
            weights = with_ndim(np.exp(logs), 1 + len(self.plates) + len(self.family.shape))
            for inner, frozen in law._leaves() if isinstance(law, Mixture) else [(1.0, law.coordinates())]:
                yield inner * weights, frozen

    def _quantile(self, level: float) -> np.ndarray:
        shape, leaves = self.plates + self.family.shape, list(self._leaves())

        def over(array: np.ndarray, reduce: Any = np.sum) -> np.ndarray:
            return np.broadcast_to(reduce(array, tuple(range(array.ndim - len(shape)))), shape)

        def cdf(at: np.ndarray) -> np.ndarray:
            return sum((over(weights * frozen.cdf(at)) for weights, frozen in leaves), np.zeros(()))

        # The heaviest components tell where to look, and how far to step.
        weights, frozen = max(leaves, key=lambda leaf: leaf[0].max(initial=0.0))
        weights = weights * (weights >= 0.5 * over(weights, np.max))
        start, half = (
            over(weights * np.where(weights > 0, frozen.ppf(p), 0.0)) / np.maximum(over(weights), 1e-300)
            for p in (level, 0.5)
        )
        whole = hasattr(frozen.dist, "pmf")
        return _solve(cdf, level, np.round(start) if whole else start, np.abs(start - half), whole)


def _solve(cdf: Callable[[np.ndarray], np.ndarray], level: float, start: Any, spread: Any, whole: bool) -> np.ndarray:
    """The least point where a cdf reaches `level`: a bracket by doubling, then false position on its probit."""

    def excess(at: np.ndarray) -> np.ndarray:
        return ndtri(np.clip(cdf(at), 1e-12, 1 - 1e-12)) - ndtri(level)

    step = np.ceil(0.1 * spread + 0.5) if whole else 0.1 * spread + np.spacing(np.abs(start))
    low = high = start
    under = above = excess(start)
    while (out := ((under >= 0) | (above < 0)) & np.isfinite(step)).any():
        up = above < 0
        probe = np.where(up, high + step, low - step)
        found, step = excess(probe), 3 * step
        low, high = np.where(out, np.where(up, [high, probe], [probe, low]), [low, high])
        under, above = np.where(out, np.where(up, [above, found], [found, under]), [under, above])
    for turn in range(200):
        if whole and not (high - low > 1).any():
            return high
        share = 0.5 if whole or turn % 4 == 3 else under / np.minimum(under - above, -1e-300)
        probe = np.floor(low + share * (high - low)) if whole else low + share * (high - low)
        found = excess(probe)
        if not whole and not ((np.abs(found) > 1e-8) & (high - low > 4 * np.spacing(np.abs(probe)))).any():
            break
        low, high, under, above = np.where(found < 0, [probe, high, found, above], [low, probe, under, found])
    return probe


class Combined(Derived):
    """A law whose every summary is `combine` of the same summary of other laws."""

    def combine(self, read: Callable[[Any], Any]) -> np.ndarray:
        raise NotImplementedError

    @property
    def mean(self) -> np.ndarray:
        return self.combine(lambda law: law.mean)

    @property
    def var(self) -> np.ndarray:
        return self.combine(lambda law: law.var)

    @property
    def cov(self) -> np.ndarray:
        return self.combine(lambda law: law.cov)

    @property
    def probs(self) -> np.ndarray:
        return self.combine(lambda law: law.probs)

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        ends = cache(lambda law: law.interval(level))
        return self.combine(lambda law: ends(law)[0]), self.combine(lambda law: ends(law)[1])


@dataclass(eq=False)
class Spliced(Combined):
    """`chosen` where `mask` (*plates, *value) holds, and `other` elsewhere."""

    mask: np.ndarray
    chosen: Any
    other: Any

    def combine(self, read: Callable[[Any], Any]) -> np.ndarray:
        chosen, other = read(self.chosen), read(self.other)
        return np.where(with_ndim(self.mask, np.ndim(chosen)), chosen, other)

    def log_density_of_seen(self, values: np.ndarray) -> np.ndarray:
        inside, outside = np.where(self.mask, values, np.nan), np.where(self.mask, np.nan, values)
        return log_density(self.chosen, inside) + log_density(self.other, outside)


@dataclass(eq=False)
class Taken(Combined):
    """The `positions` along one `axis` of a law on plates of the sizes `plates`."""

    law: Any
    plates: Shape
    axis: int
    positions: np.ndarray

    def combine(self, read: Callable[[Any], Any]) -> np.ndarray:
        array = read(self.law)
        return np.broadcast_to(array, self.plates + array.shape[len(self.plates) :]).take(self.positions, self.axis)

    def log_density_of_seen(self, values: np.ndarray) -> np.ndarray:
        shape = self.plates + self.family.shape
        whole = np.full(values.shape[: max(values.ndim - len(shape), 0)] + shape, np.nan)
        whole[(..., self.positions) + (slice(None),) * (len(shape) - self.axis - 1)] = values
        return log_density(self.law, whole).take(self.positions, self.axis - len(self.plates))
