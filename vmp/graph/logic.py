"""Conditions on discrete variables, as factors."""

import math
from typing import Any

import numpy as np

from ..errors import ModelError
from ..families import domains
from ..families.categorical import Discrete
from ..kernels import special
from .evaluate import evaluate
from .expressions import Apply, Choice, Constant, Expression, Position, as_expression, referent
from .factor import Factor
from .named_functions import COMPARISONS, LOGIC
from .nodes import Variable
from .port import Port
from .validate import is_unknown

_MOST_ENTRIES = 2**16  # of a condition that may be written out as a table
CONNECTIVES = ("and", "or", "xor", "not")


class Logic(Factor):
    """1 where a condition on discrete variables holds, and 0 elsewhere. `g.constrain` makes one.

    Belief propagation's cost is linear in the length of a formula of `&`, `|`, `^`, `~`, `==` and `!=`, so parity, AND
    and OR may have any number of inputs. A condition with few joint states is also a table, for a junction tree.

    Parameters
    ----------
    condition : Expression
        A scalar. With few joint states it may also compare sums, as `a + b + c <= 1` does.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> a, b = (g.add(name, vmp.Bernoulli(0.5)) for name in "ab")
    >>> _ = g.constrain("not both", ~(a & b))
    >>> print(vmp.infer(g)["a"].mean.round(3))
    0.333
    """

    ports = {"condition": Port(domains.REAL, (Discrete,), "Bernoulli and Categorical variables", arithmetic=True)}
    is_observation = True

    def __init__(self, condition: Any) -> None:
        super().__init__(condition=as_expression(condition))

    @property
    def expands(self) -> bool:  # type: ignore[override]
        parts = _references(self.arguments["condition"])
        return math.prod(map(_states, {_identity(part): part for part in parts}.values())) <= _MOST_ENTRIES

    def needs_ep(self) -> str | None:
        return None if self.expands else "Split it into shorter conditions, with a variable for each part."

    def check(self, out: Variable | None) -> None:
        condition = self.arguments["condition"]
        for part in (part for part in condition.walk() if is_operation(part, *LOGIC) or part is condition):
            if part.shape:
                raise ModelError(
                    f"{part} has the shape {part.shape}. Put its values on a plate, or pick one: v[..., k]."
                )
            for operand in part.children if is_operation(part, *CONNECTIVES) else ():
                _require_truth(operand)
            if is_operation(part, "equal"):
                _require_state(*part.children)
                _require_state(*part.children[::-1])
        _require_truth(condition)
        if not self.expands and not is_formula(condition):
            raise ModelError(
                f"it has over {_MOST_ENTRIES:,} joint states, so it must be a formula of & | ^ ~ == and != on "
                "variables and known values. Split it into shorter conditions, with a variable for each part."
            )

    def log_density(self, condition: Expression) -> Expression:
        return Apply((condition,), "holds", special.log)


def is_operation(expression: Expression, *names: str) -> bool:
    return isinstance(expression, Apply) and expression.name in names


def is_reference(expression: Expression) -> bool:
    """Whether it is one latent discrete value, chosen by known indices."""
    while isinstance(expression, Choice) and not any(map(is_unknown, expression.children[1:])):
        expression = expression.children[0]
    return isinstance(expression, Variable) and expression.is_discrete and not expression.complete


def is_truth(expression: Expression) -> bool:
    """Whether it is 1 or 0 by its very form."""
    source = referent(expression)
    return is_operation(source, *LOGIC, *COMPARISONS) or (isinstance(source, Variable) and _states(source) == 2)


def is_formula(expression: Expression) -> bool:
    """Whether only connectives and equalities stand between it and its latent variables."""
    if is_reference(expression) or not is_unknown(expression):
        return True
    if is_operation(expression, "equal"):
        sides = expression.children
        if all(is_reference(x) or not is_unknown(x) for x in sides):
            return True
        return all(is_formula(x) and (is_truth(x) or not is_unknown(x)) for x in sides)
    return is_operation(expression, *CONNECTIVES) and all(map(is_formula, expression.children))


def _references(expression: Expression) -> list[Expression]:
    return (
        [expression] if is_reference(expression) else [x for child in expression.children for x in _references(child)]
    )


def _identity(reference: Expression) -> tuple[Any, ...]:
    leaves = (part for part in reference.walk() if not part.children)
    return tuple((int(leaf.values),) if isinstance(leaf, Position) else id(leaf) for leaf in leaves)


def _states(expression: Expression) -> int:
    return getattr(getattr(referent(expression), "family", None), "states", 0)


def _require_truth(operand: Expression) -> None:
    if not is_truth(operand) and (is_unknown(operand) or not np.isin(evaluate(operand), (0, 1)).all()):
        raise ModelError(f"{operand} is not always 0 or 1, so it is not true or false. Compare it, as in z == 2.")


def _require_state(side: Expression, other: Expression) -> None:
    states = 2 if is_truth(side) else _states(side)
    if states and isinstance(other, Constant) and other.values not in range(states):
        raise ModelError(f"{side} has the states 0 to {states - 1}, and is compared with {other}.")
