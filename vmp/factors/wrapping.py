"""A distribution that is made from another."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from ..errors import ArgumentError, ModelError
from ..families import domains
from ..families.base import Family, with_ndim
from ..graph.data.arrays import culprit
from ..graph.evaluate import along, evaluate
from ..graph.expressions import Expression
from ..graph.factor import Distribution
from ..graph.nodes import Variable
from ..graph.port import Port
from ..graph.traits import Arguments
from .continuous import Continuous

BOUND = Port(replace(domains.REAL, contains=lambda values: ~np.isnan(values), infinite=True))
NO_BOUNDS = {"lower": -np.inf, "upper": np.inf}
CONTINUOUS = "a Normal, StudentT, Gamma, LogNormal, Beta, Weibull or Exponential"
_INNER = "inner_"  # before a port of the other distribution that is named like one of this one's


class Wrapping(Distribution):
    """Its arguments are those of the `distribution`, and some for its `own_ports`."""

    own_ports: ClassVar[Mapping[str, Port]]

    def __init__(self, distribution: Distribution, **own: Any) -> None:
        given = {port: x for port, x in own.items() if x is not None}
        super().__init__(**self._renamed(distribution.arguments), **given)
        self._inner: Any = distribution.with_arguments({})

    def _renamed(self, by_port: Mapping[str, Any]) -> dict[str, Any]:
        return {_INNER * (port in self.own_ports) + port: x for port, x in by_port.items()}

    def _others(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the other distribution."""
        return {port.removeprefix(_INNER): x for port, x in arguments.items() if port not in self.own_ports}

    @property
    def distribution(self) -> Any:
        """The one that it is made from."""
        return self._inner.with_arguments(self._others(self.arguments))

    @property
    def ports(self) -> Mapping[str, Port]:  # type: ignore[override]
        return {**self._renamed(self._inner.ports), **self.own_ports}

    @property
    def options(self) -> list[Hashable]:
        kind: Any = type(self._inner)
        return [kind, *self._inner.options, self.message_rule]

    @property
    def family(self) -> Family:
        family = self.distribution.family
        return family if family.shape == self.shape else replace(family, shape=self.shape)

    def check(self, out: Variable | None) -> None:
        if out is not None and out.observed is None:
            raise ModelError(
                "its variable must be observed, with NaN where it is missing. To bound a latent variable, use "
                "g.constrain, or a prior such as HalfNormal."
            )

    def _aligned(self, family: Family, arguments: Arguments, defaults: Mapping[str, float]) -> list[np.ndarray]:
        """Some of the arguments that `at` was given, as (*batch, *value)."""
        ndim = max(x.ndim - len(self.arguments[port].shape) for port, x in arguments.items()) + len(family.shape)
        return [with_ndim(np.asarray(arguments.get(*default)), ndim) for default in defaults.items()]


def require_continuous(wrapper: str, distribution: Any, others: tuple[type, ...] = ()) -> None:
    """Its `law` must be that of its own log-density, and not of a base class's."""
    stated: Any = next((vars(base) for base in type(distribution).__mro__ if "log_density" in vars(base)), {})
    if not (isinstance(distribution, others) or (isinstance(distribution, Continuous) and "law" in stated)):
        raise ModelError(f"{wrapper} takes {CONTINUOUS}, and {distribution!r} is none of them.")


def require_ordered(arguments: Mapping[str, Expression]) -> None:
    if "lower" in arguments and "upper" in arguments:
        with np.errstate(invalid="ignore"):
            widths = evaluate(arguments["upper"] - arguments["lower"])[0]
        if (bad := ~(widths > 0)).any():
            raise ArgumentError(f"upper must be over lower, and their difference is {culprit(widths, bad)}.")


def beside(out: Variable, expression: Expression) -> np.ndarray:
    """Known values, with the axes of the observed ones."""
    return with_ndim(along(evaluate(expression), expression.plates, out.plates)[0], out.numbers.ndim)
