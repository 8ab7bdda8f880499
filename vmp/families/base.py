"""What a family and a belief must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from types import ModuleType
from typing import Any, ClassVar, Self

import numpy as np

from ..errors import ModelError
from .domains import Domain

Shape = tuple[int, ...]
Natural = Mapping[str, np.ndarray]
Statistics = Mapping[str, Callable[[np.ndarray], np.ndarray]]

NARROW = 1e6  # the concentration of a belief that stands for a starting value
LEAST_LOG = float(np.log(np.finfo(float).smallest_subnormal))  # stands for a log 0 that has to cancel
UNNAMED = "this is not one named distribution. Use .mean, .sd, .interval(), .sample() or .log_density()."


def identity(values: np.ndarray) -> np.ndarray:
    return values


def scipy_stats() -> ModuleType:
    """`scipy.stats`, which is too slow to import before it is needed."""
    import scipy.stats

    return scipy.stats


def sum_last(array: np.ndarray, count: int) -> np.ndarray:
    """The sum over the last `count` axes."""
    return array.sum(tuple(range(-count, 0))) if count else array


def with_ndim(array: np.ndarray, ndim: int) -> np.ndarray:
    """With axes of length 1 added at the end."""
    return array.reshape(array.shape + (1,) * (ndim - array.ndim))


def plate_total(moment: np.ndarray, plates: Shape, over: tuple[int, ...]) -> np.ndarray:
    """With its plates at their full length, and then summed over those at the positions `over`."""
    if moment.shape[: len(plates)] != plates:
        moment = np.broadcast_to(moment, plates + moment.shape[len(plates) :])
    return moment.sum(over) if over else moment


def each(build: Callable[..., Any], plates: Shape, *arrays: np.ndarray) -> Any:
    """One object for each plate element, for the SciPy distributions that take no batch."""
    built = np.empty(plates, dtype=object)
    for position in np.ndindex(plates):
        built[position] = build(*(array[position] for array in arrays))
    return built[()]


class Family(ABC):
    """An exponential family: q(x) is proportional to h(x) exp(sum of natural[s] * statistics[s](x)).

    log h(x) is the sum of `base[s] * statistics[s](x)`. Keeping it apart makes a Dirichlet's
    natural parameter its concentration, which 1e-10 - 1 would round away.
    """

    shape: Shape
    base: ClassVar[Mapping[str, float]] = {}

    @property
    @abstractmethod
    def support(self) -> Domain: ...

    @property
    @abstractmethod
    def statistics(self) -> Statistics:
        """The sufficient statistics by name, as functions of values (..., *shape). "x" is the value."""

    @property
    @abstractmethod
    def neutral(self) -> Natural:
        """The natural parameters of some proper member. Its keys are the statistics that take messages."""

    @abstractmethod
    def belief(self, natural: Natural) -> "Belief":
        """The member with these natural parameters, each (..., *statistic's shape)."""

    def has(self, statistic: str) -> bool:
        """Whether its beliefs can give a statistic's expectation."""
        return statistic in self.statistics

    def receiving(self, statistics: Collection[str]) -> "Family":
        """The family of a q whose messages are in these statistics."""
        return self

    def near(self, values: np.ndarray, prior: Any) -> Natural:
        """The natural parameters of a member with almost no spread about `values`. `prior` may set the units."""
        raise ModelError(f"init cannot set a {type(self).__name__} variable. Set its neighbours instead.")

    @cached_property
    def example(self) -> np.ndarray:
        """A value in the support."""
        return self.belief(self.neutral).draw(np.random.default_rng(0), self.shape)

    @cached_property
    def _shapes(self) -> dict[str, Shape]:
        return {name: np.shape(of(self.example)) for name, of in self.statistics.items()}

    def statistic_shape(self, name: str) -> Shape:
        return self._shapes[name]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("example", "_shapes")}


@dataclass(frozen=True)
class Vectors(Family):
    size: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", (self.size,))


@dataclass(eq=False)
class Summary(ABC):
    """Independent distributions, one for each plate element, as a user reads them.

    Every field but `family` is an array with the plates first. A plate has length 1 in a field
    that does not vary along it. The defaults below lean on `to_scipy`; override them for speed.
    """

    family: Any

    @abstractmethod
    def to_scipy(self) -> Any: ...

    @property
    def params(self) -> dict[str, Any]:
        return self.arrays()

    @property
    def mean(self) -> np.ndarray:
        return self.coordinates().mean()

    @property
    def var(self) -> np.ndarray:
        return self.coordinates().var()

    def coordinates(self) -> Any:
        """The marginal of each coordinate, as one SciPy distribution."""
        return self.to_scipy()

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        return self.coordinates().interval(level)

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        """Values of shape `size`, which is (*samples, *plates, *value)."""
        return np.asarray(self.to_scipy().rvs(size, random_state=rng))

    @np.errstate(all="ignore")
    def log_density_of_seen(self: Any, values: np.ndarray) -> np.ndarray:
        """(..., *plates, *value) to (..., *plates). An entry that is NaN is integrated out.

        Where the support ties the coordinates together, the default reads a method `log_density` of whole values.
        """
        family, own, missing = self.family, len(self.family.shape), np.isnan(values)
        if not family.support.ndim:
            return sum_last(np.where(missing, 0.0, self.coordinate_logs(values)), own)
        inside = family.support.contains(np.where(missing, family.example, values))
        return np.where(sum_last(missing, own), 0.0, np.where(inside, self.log_density(values), -np.inf))

    def coordinate_logs(self, values: np.ndarray) -> np.ndarray:
        """Each coordinate's own log density, with the shape of the values."""
        frozen = self.coordinates()
        return frozen.logpmf(values) if hasattr(frozen.dist, "pmf") else frozen.logpdf(values)

    def given_seen(self, values: np.ndarray) -> "Summary":
        """With each coordinate that is NaN conditioned on those seen in its vector. Those keep their marginals."""
        return self

    def arrays(self) -> dict[str, np.ndarray]:
        return {field.name: getattr(self, field.name) for field in fields(self)[1:]}

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        return replace(self, **{name: function(array) for name, array in self.arrays().items()})

    def element(self, position: int) -> Self:
        """At one position of the first plate."""
        return self.map(lambda array: array[position if len(array) > 1 else 0, ...])

    def expanded(self, plates: Shape) -> Self:
        """The same belief with every plate at its full length, as read-only views."""
        return self.map(lambda array: np.broadcast_to(array, plates + array.shape[len(plates) :]))


@dataclass(eq=False)
class Belief(Summary):
    """Members of one exponential family: what the engine holds for a variable."""

    @abstractmethod
    def expect(self, statistic: str) -> np.ndarray:
        """The expectation of a sufficient statistic, (*plates, *statistic's shape)."""

    @abstractmethod
    def natural(self) -> Natural: ...

    @abstractmethod
    def log_normalizer(self) -> np.ndarray:
        """(*plates,). Not finite where the belief is improper."""

    def tamed(self) -> Natural | None:
        """If a prior of this kind may lack the moments that are read, the natural parameters to start from instead."""
        return None

    def expect_total(self, statistic: str, plates: Shape, over: tuple[int, ...]) -> np.ndarray:
        """`expect`, summed over the plates at positions `over`."""
        return plate_total(self.expect(statistic), plates, over)

    def _pair(self, weights: Mapping[str, Any], statistic: Callable[[str], np.ndarray]) -> Any:
        return sum(
            sum_last(weight * statistic(name), len(self.family.statistic_shape(name)))
            for name, weight in weights.items()
        )

    def entropy_over_base(self) -> np.ndarray:
        """-E[log q - log h], (*plates,)."""
        return self.log_normalizer() - self._pair(self.natural(), self.expect)

    def entropy(self) -> np.ndarray:
        return self.entropy_over_base() - self._pair(self.family.base, self.expect)

    def kl(self, other: Self) -> np.ndarray:
        """KL(self || other), (*plates,)."""
        return other.log_normalizer() - self._pair(other.natural(), self.expect) - self.entropy_over_base()

    def log_density(self, values: np.ndarray) -> np.ndarray:
        """(..., *plates, *value) to (..., *plates)."""

        def statistic(name: str) -> np.ndarray:
            return self.family.statistics[name](values)

        exponent = self._pair(self.natural(), statistic) + self._pair(self.family.base, statistic)
        return exponent - self.log_normalizer()

    def standardized_change(self, other: Self) -> np.ndarray:
        """How far each coordinate's mean or sd is from `other`'s, in sds."""
        if type(self).var is Summary.var:  # SciPy may integrate to find it; for a small move, this is the same
            return np.sqrt(2 * np.abs(self.kl(other)))
        sd, other_sd = self.var**0.5, other.var**0.5
        # Operators, because NumPy then reuses the temporaries.
        return np.maximum(abs(self.mean - other.mean), abs(sd - other_sd)) / (np.maximum(sd, other_sd) + 1e-300)


def central_ends(quantile: Callable[[float], np.ndarray], level: float) -> tuple[np.ndarray, np.ndarray]:
    """An interval from a quantile function. Those of `scipy.special` spare importing `scipy.stats`."""
    return quantile((1 - level) / 2), quantile((1 + level) / 2)


def sampled_interval(belief: Summary, level: float) -> tuple[np.ndarray, np.ndarray]:
    """A central interval from 10,000 seeded draws, for coordinates with no closed-form quantile."""
    draws = belief.draw(np.random.default_rng(0), (10_000, *belief.mean.shape))
    lower, upper = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)
    return lower, upper
