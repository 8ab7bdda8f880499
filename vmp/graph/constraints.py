"""Conditions that are known to hold, as factors."""

from typing import Any

import numpy as np

from ..errors import ArgumentError, ModelError
from ..families import Gaussian, domains
from ..kernels.special import LOG_ZERO
from .data.arrays import culprit
from .evaluate import evaluate
from .expansion.rules import Nonlinear, Reads
from .expressions import Apply, Expression, as_expression
from .factor import Factor, Threshold
from .logic import Logic
from .named_functions import COMPARISONS
from .nodes import Variable
from .port import Port
from .validate import is_unknown

_LINEAR = Port(domains.REAL, (Gaussian,), "known values, and sums of Gaussian variables times them", arithmetic=True)


def between(value: Any, low: Any, high: Any) -> Expression:
    """The condition low < value < high, which Python cannot chain for expressions.

    Parameters
    ----------
    value, low, high : array_like or Expression
        Elementwise. The ends are finite: for one end, write `value > low`.

    Returns
    -------
    Expression
        1 where it holds and 0 elsewhere, for `g.constrain` or `fit[...]`.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> _ = g.constrain("inside", vmp.between(g.add("x", vmp.Normal(0, sd=1)), 0, 1))
    >>> print(vmp.infer(g)["x"].mean.round(4))
    0.4599
    """
    return Apply(tuple(map(as_expression, (value, low, high))), "between", COMPARISONS["between"])


def _log_positive(values: np.ndarray) -> np.ndarray:
    return np.where(values >= 0, 0.0, LOG_ZERO)


def _no_expectation(*_: Any) -> Any:
    raise ModelError("a constraint has no finite expected log under a Gaussian, so this answer needs EP.")


class Constraint(Factor):
    """1 where low < value < high and 0 elsewhere, elementwise. `g.constrain` makes one from a comparison.

    Parameters
    ----------
    value : Expression
        A sum of Gaussian variables times known values.
    low, high : array_like or Expression, optional
        Of the same kind, or known. Give one or both.
    """

    ports = {"value": _LINEAR, "low": _LINEAR, "high": _LINEAR}

    def __init__(self, value: Any, low: Any = None, high: Any = None) -> None:
        if low is None and high is None:
            raise ModelError("a Constraint needs low, high or both.")
        super().__init__(value=value, **{port: x for port, x in (("low", low), ("high", high)) if x is not None})

    def check(self, out: Variable | None) -> None:
        if len(self.arguments) < 3 or is_unknown(width := self.arguments["high"] - self.arguments["low"]):
            return
        if (bad := (widths := evaluate(width)[0]) <= 0).any():
            raise ArgumentError(f"high must be over low, and their difference is {culprit(widths, bad)}.")

    def margins(self, **arguments: Expression) -> list[Expression]:
        value, low, high = map(arguments.get, ("value", "low", "high"))
        return ([] if low is None else [value - low]) + ([] if high is None else [high - value])  # type: ignore[operator]

    def log_density(self, **arguments: Expression) -> Expression:
        gaps = self.margins(**arguments)
        logs = [Nonlinear((x,), "holds", _log_positive, kernel=_no_expectation, reads=(Reads.GAUSSIAN,)) for x in gaps]
        return sum(logs[1:], logs[0])

    def threshold(self, value: Expression, low: Any = None, high: Any = None) -> Threshold:
        if low is None or high is None:
            return Threshold(value - low if high is None else high - value, 0, 0, below=0, variance=0)
        return Threshold(value, low, high, variance=0)

    def needs_ep(self) -> str:
        return "In its place, observe a 1 of vmp.Bernoulli(probits=gap / sd), which is a constraint with noise."


def constraint_of(condition: Any) -> Factor:
    """The factor that is 1 where a condition holds, and 0 elsewhere."""
    reads_states = isinstance(condition, Expression) and condition.is_discrete
    if reads_states and all(x.is_discrete or not is_unknown(x) for x in condition.operands()):
        return Logic(condition)
    if isinstance(condition, Apply) and condition.function is COMPARISONS.get(condition.name):
        operands = condition.children
        return Constraint(*operands) if condition.name == "between" else Constraint(operands[0], low=operands[1])
    raise ModelError(
        f"{condition!r} is not a condition: one comparison of Gaussians, such as x > 0 or vmp.between(x, 0, 1), or "
        "logic on discrete variables, such as ~(a & b) or z == 2."
    )
