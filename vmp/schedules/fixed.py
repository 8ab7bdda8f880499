"""Schedules that do not look at the beliefs."""

from collections.abc import Iterator, Sequence
from typing import Any


class Cyclic:
    """Every block once, in the engine's order; or the updates in `order`."""

    def __init__(self, order: Sequence[Any] | None = None) -> None:
        self.order = None if order is None else [order] if isinstance(order, str) else list(order)

    def __call__(self, engine: Any) -> Iterator[Any]:
        return iter(engine.blocks if self.order is None else self.order)

    def __repr__(self) -> str:
        return f"Cyclic({'' if self.order is None else self.order})"


class Random:
    """Every block once, in a new order each sweep, drawn from the engine's seeded generator."""

    def __call__(self, engine: Any) -> Iterator[Any]:
        return (engine.blocks[position] for position in engine.rng.permutation(len(engine.blocks)))

    def __repr__(self) -> str:
        return "Random()"
