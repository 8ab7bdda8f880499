"""The factor protocol: named ports and one log-density."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from copy import copy
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Self

from ..errors import ModelError
from ..families import Family
from ..families.base import Shape
from ..families.domains import Domain
from .expressions import Expression, as_expression, common_shape
from .nodes import Variable


@dataclass(frozen=True)
class Port:
    """What one argument of a factor may be.

    Known values must lie in `domain`. A latent variable may appear if its family is one of
    `parents`: alone or indexed, or also in arithmetic if `arithmetic` is set. `accepts` says this in words.
    """

    domain: Domain
    parents: tuple[type[Family], ...] = ()
    accepts: str = "known values only"
    arithmetic: bool = False
    exponent: "Port | None" = None  # what may stand inside `vmp.exp`


class Factor(ABC):
    """A function of its arguments, stated once as a log-density.

    The engine takes that expression's expectation for the ELBO, and its derivatives for the messages.
    """

    ports: Mapping[str, Port]
    undirected: ClassVar[bool] = True
    # Wider domains, by port, that hold in a latent chain, whose states may have no noise in some directions.
    chain_domains: ClassVar[Mapping[str, Domain]] = {}

    def __init__(self, **arguments: Any) -> None:
        self.arguments = {port: as_expression(value) for port, value in arguments.items()}

    # Called with the arguments by name; a distribution's value comes first.
    log_density: Callable[..., Expression]

    def on_support(self) -> Callable[..., Expression] | None:
        """If some direction has no noise, the `log_density` over those that have; else None."""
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

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{port}={value}' for port, value in self.arguments.items())})"


class Distribution(Factor):
    """A factor that is the density of one variable, given its arguments."""

    undirected = False

    @property
    @abstractmethod
    def family(self) -> Family:
        """The family of that variable."""

    @property
    def shape(self) -> Shape:
        """The value shape that its arguments share."""
        return common_shape(self.arguments.values())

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
    """A distribution of independent coordinates, over any shape. `kind` makes the family from that shape."""

    kind: ClassVar[Any]

    @property
    def family(self) -> Family:
        return _shared(self.kind, self.shape)


@cache
def _shared(kind: Callable[[Shape], Family], shape: Shape) -> Family:
    return kind(shape)


def exactly_one(factor: Factor, **choices: Any) -> dict[str, Any]:
    """The one of several alternative arguments that was given."""
    given = {port: value for port, value in choices.items() if value is not None}
    if len(given) != 1:
        raise ModelError(f"{type(factor).__name__} takes exactly one of {', '.join(choices)}.")
    return given
