"""The factor protocol: named ports and one log-density."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from ..errors import ModelError
from ..families import Family, compound
from ..families.base import Shape, Summary, with_ndim
from ..families.derived import SciPyDistribution
from ..families.numerical import Numerical
from ..kernels.precision.subspaces import Subspace
from .expressions import Expression, as_expression, common_shape
from .nodes import FactorNode, Variable
from .plates import Plate
from .port import Port
from .traits import Arguments, Traits

VMP = "vmp"
IMPROPER = "its prior is flat in some direction, so nothing can be drawn or predicted from that alone."
_CLOSED_FORMS = "threshold", "tabulated", "to_scipy", "at"
_RULES = (VMP, "ep", "bp")


def require_rule(rule: Any) -> str | None:
    if rule is not None and not (isinstance(rule, str) and rule in _RULES):
        raise ModelError(f"rule is one of {list(_RULES)}, or None to let q choose, and {rule!r} is not.")
    return rule


class Threshold(NamedTuple):
    """A factor as P(low < predictor + noise < high), whose EP messages have a closed form. Fields may be expressions.

    The noise is Gaussian with this `variance`, which may be 0, or else standard logistic. `low` applies where `above`
    is 1, and `high` where `below` is. Where both apply and are equal, the factor is the density there.
    """

    predictor: Any
    low: Any
    high: Any
    above: Any = 1
    below: Any = 1
    variance: Any = None


class Tabulated(NamedTuple):
    """A factor as one known table, whose `logs()` has an axis for the states of each of the `variables`."""

    variables: tuple[Any, ...]
    logs: Callable[[], np.ndarray]


class Factor(ABC):
    """A function of its arguments, stated once as a log-density.

    The engine takes that expression's expectation for the ELBO, and its derivatives for the messages.
    A subclass sets `ports`, and defines ``log_density(self, **arguments)``, which returns an `Expression`.

    Parameters
    ----------
    **arguments
        For each port in use, known values or an expression.
    """

    ports: Mapping[str, Port]
    undirected: ClassVar[bool] = True
    is_observation: ClassVar[bool] = False  # whether it is a fact about its variables, and no part of their prior
    expands: ClassVar[bool] = True  # whether its log-density can be multiplied out
    ties_elements: ClassVar[bool] = False  # whether it is one density of all the elements of its last plate
    records: ClassVar[tuple[str, ...]] = ()  # ports that say how its variable was observed, and go where it is not
    message_rule: str | None = None  # as `rule=` gave it

    def __init_subclass__(cls) -> None:
        """A class with a log-density of its own inherits no closed form of another's."""
        for name in _CLOSED_FORMS if "log_density" in vars(cls) else ():
            if name not in vars(cls) and hasattr(cls, name):
                setattr(cls, name, next(vars(base)[name] for base in reversed(cls.__mro__) if name in vars(base)))

    def __init__(self, **arguments: Any) -> None:
        self.arguments = {port: as_expression(value) for port, value in arguments.items()}

    # Called with the arguments by name; a distribution's value comes first.
    log_density: Callable[..., Expression]
    # Optional, and called alike: the same function as a `Threshold`, or None. EP otherwise integrates numerically.
    threshold: Callable[..., Threshold | None] = staticmethod(lambda *value, **arguments: None)

    def field(self) -> list[Expression]:
        """The discrete arguments that it must be normalised over, if its parameters are learned."""
        return []

    def margins(self, **arguments: Expression) -> list[Expression]:
        """The expressions, linear in Gaussians, that it requires to be positive."""
        return []

    def needs_ep(self) -> str | None:
        """If it has no VMP message, a sentence that says what to write in its place; else None."""
        return None

    def prefers_ep(self, out: Variable) -> str | None:
        """If its VMP message would be a poor one for these observations, a clause that says why; else None."""
        return None

    def with_rule(self, rule: str | None) -> Self:
        if require_rule(rule) is None:
            return self
        if rule == VMP and (remedy := self.needs_ep()):
            raise ModelError(f'it has no VMP message, so it cannot take rule="vmp". {remedy}')
        changed = copy(self)
        changed.message_rule = rule
        return changed

    def tabulated(self, out: Variable | None) -> Tabulated | None:
        """If it is a known table over whole discrete variables, that table; else None."""
        return None

    def check(self, out: Variable | None) -> None:  # noqa: B027
        """Raises for any fault that the ports alone cannot express."""

    @property
    def options(self) -> list[Hashable]:
        """What sets it apart from others of its class, besides its arguments."""
        return [(k, v if isinstance(v, Hashable) else id(v)) for k, v in vars(self).items() if k != "arguments"]

    def with_arguments(self, arguments: Mapping[str, Expression]) -> Self:
        changed = copy(self)
        changed.arguments = dict(arguments)
        return changed

    def rewritten(self, replacement: Callable[[Any], Expression | None]) -> Self:
        """With each argument rewritten, as by `Expression.rewritten`."""
        return self.with_arguments({port: x.rewritten(replacement) for port, x in self.arguments.items()})

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{port}={value}' for port, value in self.arguments.items())})"


class Distribution(Factor):
    """A factor that is the density of one variable, given its arguments.

    A subclass sets `ports` and `family`, and defines ``log_density(self, x, **arguments)``. That is enough to fit,
    predict, score and sample. If the density is not a member of its family, as a Laplace is not Gaussian, it is
    integrated numerically; ``to_scipy(self, **arguments)``, which returns a frozen SciPy distribution, spares that.

    Parameters
    ----------
    **arguments
        For each port in use, known values or an expression.
    """

    undirected = False
    predicts_gaps: ClassVar[bool] = False  # whether `fit[name]` answers for gaps that left the model
    to_scipy: Any = None

    @property
    @abstractmethod
    def family(self) -> Family:
        """The family of that variable."""

    @property
    def shape(self) -> Shape:
        """The value shape that its arguments share."""
        return common_shape(self.arguments.values())

    def placed(self, graph: Any, name: str) -> Self:
        """As the density of the variable `name`, once it has added to the graph any parameters of its own."""
        return self

    def along(self, plate: Plate) -> Self:
        """If it `ties_elements`: as the density of those of this plate."""
        return self

    def subspace(self) -> Subspace | None:
        """If it `ties_elements`: the linear functions of them that are exactly zero, if any."""
        return None

    def is_proper(self) -> bool:
        """Whether it integrates to 1. A Gaussian with a singular precision is flat in some direction, and does not."""
        return True

    def without_flat(self, values: np.ndarray) -> np.ndarray:
        """Values of its variable that have the same density, less any part along which that is flat."""
        return values

    def categories(self, name: str) -> Plate | None:
        """The names that it gives to the states of the variable `name`, if any."""
        return None

    def implied(self, out: Variable) -> Iterable[tuple[str, Factor]]:
        """Further factors on its arguments that it cannot do without, by name. They are added with it."""
        return ()

    def traits(self, family: Family) -> Traits:
        """What its log-density shows: whether it is Gaussian, and which arguments are its mean and its precision.

        Parameters
        ----------
        family : Family
            That of its variable, which may be an array where the arguments are scalars.

        Examples
        --------
        >>> import vmp
        >>> traits = vmp.Normal(0, precision=2).traits(vmp.families.Gaussian())
        >>> traits.gaussian, traits.mean, traits.precision
        (True, 'mean', 'precision')
        """
        shapes = tuple((port, argument.shape) for port, argument in self.arguments.items())
        return _traits(_Kind((type(self), *self.options, shapes), family, [self]))

    def typical(self) -> Expression | None:
        """A function of known arguments at which its variable starts, if the prior itself would be a poor start."""
        return None

    def is_integrated(self, family: Family) -> bool:
        """Whether `at` has nothing but the log-density to go by, which makes moments and draws slow."""
        declared = self.to_scipy or type(self).at is not Distribution.at
        return not (declared or self.traits(family).exponential)

    def at(self, family: Family, arguments: Arguments) -> Summary:
        """The distribution at known arguments.

        Parameters
        ----------
        family : Family
            That of its variable.
        arguments : dict of ndarray
            By port, (*batch, *the argument's shape). The batches have equally many axes, and broadcast.

        Returns
        -------
        Summary
            Its `mean`, `var`, `interval` and `draw` are (*batch, *value).

        Examples
        --------
        >>> import numpy as np, vmp
        >>> gamma = vmp.Gamma(1, rate=1)
        >>> gamma.at(gamma.family, {"shape": np.array([3.0]), "rate": np.array([2.0, 4.0])}).mean
        array([1.5 , 0.75])
        """
        traits = self.traits(family)
        if traits.exponential:
            return self._member(traits, arguments)
        batch = max((array.ndim - len(self.arguments[port].shape) for port, array in arguments.items()), default=0)
        ndim = batch + len(family.shape)
        aligned = {port: with_ndim(array, ndim) for port, array in arguments.items()}
        if self.to_scipy:
            return SciPyDistribution(family, self.to_scipy(**aligned))
        if not traits.univariate:
            raise ModelError(
                f"{type(self).__name__} is a joint density of several numbers outside their family, so it cannot be "
                "integrated or drawn from. Give it the method at(family, arguments); see vmp.extend.Distribution."
            )
        return Numerical(family, type(self).__name__, traits.coordinate_log_density, aligned, ndim)

    def _member(self, traits: Traits, arguments: Arguments) -> Summary:
        family: Any = traits.family
        if traits.gaussian and traits.mean is not None:  # the mean keeps its digits, however wide or narrow it is
            mean = arguments[traits.mean]
            mean = with_ndim(mean, mean.ndim + len(family.shape) - len(self.arguments[traits.mean].shape))
            zero = np.zeros((1,) * (mean.ndim - len(family.shape)) + family.shape)
            if traits.covariance is not None:
                return family.from_covariance(mean + zero, arguments[traits.covariance])
            centred = family.belief(traits.natural(arguments, "square", "outer") | {"x": zero})
            return replace(centred, location=mean + zero)
        member = family.belief(traits.natural(arguments))
        if not hasattr(family, "trials"):
            return member
        return compound.with_trials(member, arguments["n"] if "n" in arguments else np.asarray(family.trials))

    def predictive(self, family: Family, port: str, parent: Summary, arguments: Arguments) -> Summary | None:
        """The distribution with one argument integrated out, if that has a closed form.

        The default knows the negative binomial, beta-binomial, Dirichlet-multinomial and beta prime distributions.

        Parameters
        ----------
        family : Family
            That of its variable.
        port : str
            The argument that is uncertain.
        parent : Summary
            That argument's belief, with arrays (*batch, *value).
        arguments : dict of ndarray
            The other arguments, as for `at`.

        Returns
        -------
        Summary or None
            With None, a prediction averages `at` over draws of the parent.
        """
        traits = self.traits(family)
        if port not in (traits.mean, traits.precision):
            return None
        mean: Any = parent.mean
        spare = len(family.shape) - len(self.arguments[port].shape)
        member = self.at(family, {**arguments, port: mean[(..., *(0,) * spare)]})
        return (compound.over_mean if port == traits.mean else compound.over_rate)(member, parent)

    def require_ndim(self, port: str, ndim: int) -> Shape:
        """The argument's shape, which must be a scalar's, a vector's or a square matrix's."""
        shape = self.arguments[port].shape
        if len(shape) != ndim or len(set(shape)) > 1 or 0 in shape:
            raise ModelError(
                f"{port} must be {('a number', 'a vector', 'a square matrix')[ndim]}, and has shape {shape}. "
                "What varies along a plate goes through g.data(name, values, plates=...)."
            )
        return shape


class Elementwise(Distribution):
    """A distribution of independent coordinates, over any shape. `kind` makes the family from that shape.

    Parameters
    ----------
    **arguments
        For each port in use, known values or an expression: a scalar, or an array of the value's shape.

    Examples
    --------
    >>> import numpy as np, vmp
    >>> from vmp import extend
    >>> class Laplace(extend.Elementwise):
    ...     kind = vmp.families.Gaussian
    ...     ports = {"rate": extend.ports.RATE}
    ...
    ...     def log_density(self, x, rate):
    ...         return extend.log(0.5 * rate) - rate * extend.statistic("abs", np.abs, x)
    >>> laplace = Laplace(rate=2.0)
    >>> laplace.at(laplace.family, {"rate": np.array([2.0])}).var.round(4)
    array([0.5])
    """

    kind: ClassVar[Any]

    @property
    def family(self) -> Family:
        return _shared(self.kind, self.shape)


def traits_of(density: FactorNode) -> Traits:
    """Those of a distribution that is placed in a graph."""
    assert isinstance(density.factor, Distribution) and density.out is not None
    return density.factor.traits(density.out.family)


def subspace_of(densities: Iterable[FactorNode]) -> Subspace | None:
    """What a variable's densities confine it to, if anything."""
    return next((x.factor.subspace() for x in densities if isinstance(x.factor, Distribution)), None)


@dataclass(frozen=True)
class _Kind:
    """Factors that differ in nothing but their arguments' values. One `example` is handed over, and not kept."""

    key: Hashable
    family: Family
    example: list[Distribution] = field(compare=False)


@lru_cache(maxsize=256)
def _traits(kind: _Kind) -> Traits:
    return Traits(kind.example.pop(), kind.family)


@cache
def _shared(kind: Callable[[Shape], Family], shape: Shape) -> Family:
    return kind(shape)
