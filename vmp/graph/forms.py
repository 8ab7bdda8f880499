"""The form of a factor: all that it is, except for which nodes and numbers it reads."""

from collections.abc import Hashable
from dataclasses import fields
from functools import cache
from typing import NamedTuple

from .expressions import Constant, Expression
from .nodes import FactorNode, Named, Variable


class Form(NamedTuple):
    """`leaves` are its distinct nodes and its constants, in an order that equal `key`s share."""

    key: Hashable
    leaves: tuple[Expression, ...]


@cache
def _settings(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in fields(kind) if field.name != "children")


def _kind(leaf: Expression) -> tuple[object, ...]:
    if isinstance(leaf, Variable):
        return type(leaf.family), leaf.shape, getattr(leaf.family, "states", 0), leaf.plates, leaf.complete
    return type(leaf), leaf.shape, leaf.plates


def form_of(node: FactorNode) -> Form:
    leaves: dict[Expression, int] = {} if node.out is None else {node.out: 0}
    steps: list[Hashable] = []
    for argument in node.factor.arguments.values():
        for part in argument.walk():
            if isinstance(part, Named | Constant):
                steps.append(leaves.setdefault(part, len(leaves)))
            else:
                kind: type = type(part)
                steps.append((kind, len(part.children), *(getattr(part, x) for x in _settings(kind))))
    factor = node.factor
    options = tuple((k, v if isinstance(v, Hashable) else id(v)) for k, v in vars(factor).items() if k != "arguments")
    key = (
        type(factor),
        options,
        tuple(factor.arguments),
        node.plates,
        node.steps,
        tuple(steps),
        *map(_kind, leaves),
    )
    return Form(key, tuple(leaves))
