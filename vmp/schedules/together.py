"""A synchronous update."""

from typing import Any


class Together:
    """Updates that all read the same old state. Yield it from a schedule, or pass it to `engine.update`.

    Unlike a coordinate step it may lower the ELBO, and it may oscillate. A smaller `step` damps that.

    Parameters
    ----------
    *updates
        Blocks, names, or `(block, elements)`.
    step : float
        The share of the way to go, in natural parameters: over 0 and at most 1.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> a, b = (g.add(name, vmp.Normal(0, sd=1)) for name in "ab")
    >>> _ = g.add("y", vmp.Normal(a + b, sd=1), observed=3.0)
    >>> fit = vmp.infer(g, lambda engine: [vmp.schedules.Together("a", "b", step=0.5)], q="mean-field")
    >>> print(fit["a"].mean.round(2))
    1.0
    """

    def __init__(self, *updates: Any, step: float = 1.0) -> None:
        self.requests = [x if isinstance(x, tuple) and len(x) == 2 else (x, None) for x in updates]
        self.step = step

    def __repr__(self) -> str:
        return f"Together({', '.join(repr(block) for block, _ in self.requests)}, step={self.step})"
