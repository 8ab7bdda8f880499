from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import ArgumentError, ModelError
from ..families import domains
from ..families.base import Family, Summary, with_ndim
from ..families.clipped import Clipped
from ..graph.arrays import culprit
from ..graph.evaluate import evaluate
from ..graph.expressions import Apply, Expression, as_expression
from ..graph.factor import Distribution, Port, Threshold
from ..graph.nodes import Variable
from ..graph.traits import Arguments

_BOUND = Port(replace(domains.REAL, contains=lambda values: ~np.isnan(values), infinite=True))
_NONE = {"lower": -np.inf, "upper": np.inf}


def _side(values: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    return 1.0 * (values >= upper) - (values <= lower)


class Censored(Distribution):
    """A distribution whose values are seen only between bounds. A value at or past a bound means "beyond it".

    Parameters
    ----------
    distribution : Distribution
        A `Normal`, for a Tobit model; a `LogNormal`; an `Exponential`, with `upper` alone; or any other that defines
        ``log_tail(self, x, side, **arguments)``: log P(X > x) where `side` is 1, log P(X < x) where it is -1, else 0.
    lower, upper : array_like or Expression, optional
        Known, and through `g.data` if they differ by row. Give one or both.

    Notes
    -----
    The variable is observed, perhaps with gaps. Its predictions and samples are of what would be seen, so they are
    clipped to the bounds, and a value at a bound is scored by its probability.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> mean = g.add("mean", vmp.Normal(0, sd=10))
    >>> _ = g.add("y", vmp.Censored(vmp.Normal(mean, sd=1), lower=0), g.plate("row", 4), observed=[0, 0, 0, 0.5])
    >>> print(vmp.infer(g)["mean"].mean.round(1))
    -0.8
    """

    def __init__(self, distribution: Distribution, lower: Any = None, upper: Any = None) -> None:
        if not (isinstance(distribution, Distribution) and hasattr(distribution, "log_tail")):
            raise ModelError(
                f"Censored takes a Normal, a LogNormal, an Exponential, or a distribution with a log_tail method, and "
                f"{distribution!r} is none of them."
            )
        if not (bounds := {port: x for port, x in (("lower", lower), ("upper", upper)) if x is not None}):
            raise ModelError("Censored needs lower, upper or both.")
        for port in (port for port in bounds if port not in getattr(distribution, "tails", _NONE)):
            raise ModelError(f"a censored {type(distribution).__name__} cannot have the bound {port}. Leave it out.")
        super().__init__(**distribution.arguments, **bounds)
        self._inner: Any = distribution.with_arguments({})

    @property
    def distribution(self) -> Any:
        """The one that is censored."""
        return self._inner.with_arguments({port: x for port, x in self.arguments.items() if port not in _NONE})

    @property
    def ports(self) -> Mapping[str, Port]:  # type: ignore[override]
        return {**self._inner.ports, **dict.fromkeys(_NONE, _BOUND)}

    @property
    def options(self) -> list[Hashable]:
        kind: Any = type(self._inner)
        return [kind, *self._inner.options, self.message_rule]

    @property
    def family(self) -> Family:
        family = self.distribution.family
        return family if family.shape == self.shape else replace(family, shape=self.shape)

    def check(self, out: Variable | None) -> None:
        self.distribution.check(out)
        if "lower" in self.arguments and "upper" in self.arguments:
            widths = evaluate(self.arguments["upper"] - self.arguments["lower"])[0]
            if (bad := ~(widths > 0)).any():
                raise ArgumentError(f"upper must be over lower, and their difference is {culprit(widths, bad)}.")

    def _seen(self, x: Expression, arguments: dict[str, Any]) -> tuple[Expression, Expression]:
        """The clipped value; and -1 at the lower bound, 1 at the upper and else 0. The bounds leave `arguments`."""
        operands = (x, *(as_expression(arguments.pop(port, none)) for port, none in _NONE.items()))
        return Apply(operands, "clip", np.clip), Apply(operands, "censoring", _side)

    def log_density(self, x: Expression, **arguments: Any) -> Expression:
        (seen, side), inner = self._seen(x, arguments), self.distribution
        return (1 - side * side) * inner.log_density(seen, **arguments) + inner.log_tail(seen, side, **arguments)

    def threshold(self, x: Expression, **arguments: Any) -> Threshold | None:
        seen, side = self._seen(x, arguments)
        form = self.distribution.threshold(seen, **arguments)
        return form and form._replace(above=1 - side, below=1 + side)

    def at(self, family: Family, arguments: Arguments) -> Summary:
        """As `Distribution.at`."""
        ndim = max(x.ndim - len(self.arguments[port].shape) for port, x in arguments.items()) + len(family.shape)
        inner = self.distribution.at(family, {port: x for port, x in arguments.items() if port not in _NONE})
        return Clipped(family, inner, *(with_ndim(np.asarray(arguments.get(*bound)), ndim) for bound in _NONE.items()))
