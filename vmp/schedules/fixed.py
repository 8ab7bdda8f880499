"""Schedules that do not look at the beliefs."""

from collections.abc import Iterator, Sequence
from typing import Any


class Cyclic:
    """The same updates in every sweep. It is the default, `"cyclic"`.

    Parameters
    ----------
    order : list, optional
        Names, `(name, elements)` or `Together`. By default, every block once, in the engine's order.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> a, b = (g.add(name, vmp.Normal(0, sd=1)) for name in "ab")
    >>> _ = g.add("y", vmp.Normal(a + b, sd=1), observed=3.0)
    >>> print(vmp.infer(g, vmp.schedules.Cyclic(["b", "a"]), q="mean-field")["a"].mean.round(2))
    1.0
    """

    def __init__(self, order: Sequence[Any] | None = None) -> None:
        self.order = None if order is None else [order] if isinstance(order, str) else list(order)

    def __call__(self, engine: Any) -> Iterator[Any]:
        return iter(engine.blocks if self.order is None else self.order)

    def __repr__(self) -> str:
        return f"Cyclic({'' if self.order is None else self.order})"


class Random:
    """Every block once, in a new order each sweep, drawn from the engine's seeded generator: `"random"`.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> a, b = (g.add(name, vmp.Normal(0, sd=1)) for name in "ab")
    >>> _ = g.add("y", vmp.Normal(a + b, sd=1), observed=3.0)
    >>> print(vmp.infer(g, vmp.schedules.Random(), q="mean-field")["a"].mean.round(2))
    1.0
    """

    def __call__(self, engine: Any) -> Iterator[Any]:
        return (engine.blocks[position] for position in engine.rng.permutation(len(engine.blocks)))

    def __repr__(self) -> str:
        return "Random()"
