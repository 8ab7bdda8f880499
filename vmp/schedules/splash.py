"""Updating along trees, so that news crosses many elements in one visit."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..options import require_count

Level = list[tuple[Any, np.ndarray]]


class Splash:
    """Residual splash (Gonzalez, Low and Guestrin, 2009).

    A splash grows a breadth-first tree from the element with the largest residual, and updates it from the leaves to
    the root and back, a level at a time. The tree does not grow through elements that have nothing to gain. A sweep
    ends when it has made as many updates as a cyclic one, or when no residual is left.

    Parameters
    ----------
    size : int
        A tree stops growing at the level that gives it this many elements.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> a, b = (g.add(name, vmp.Normal(0, sd=1)) for name in "ab")
    >>> _ = g.add("y", vmp.Normal(a + b, sd=1), observed=3.0)
    >>> print(vmp.infer(g, vmp.schedules.Splash(size=50), q="mean-field")["a"].mean.round(2))
    1.0
    """

    def __init__(self, size: int = 200) -> None:
        require_count("size", size)
        self.size = size

    def __call__(self, engine: Any) -> Iterator[Any]:
        budget = sum(block.size for block in engine.blocks)
        while budget > 0 and (root := _root(engine)):
            levels = self._tree(engine, root)
            for block, elements in (part for level in levels[:0:-1] + levels for part in level):
                yield block if len(elements) == block.size else (block, elements)
                budget -= len(elements)

    def _tree(self, engine: Any, level: Level) -> list[Level]:
        levels, seen = [level], {block: set(elements.tolist()) for block, elements in level}
        while levels[-1] and sum(map(len, seen.values())) < self.size:
            found: dict[Any, set[int]] = {}
            for block, elements in (pair for part in levels[-1] for pair in engine.neighbors(*part)):
                found.setdefault(block, set()).update(elements.tolist())
            levels.append([])
            for block, reached in found.items():
                new = np.array(sorted(reached - seen.setdefault(block, set())), dtype=np.intp)
                if len(new := new[engine.residual(block, elements=new) > engine.negligible]):
                    seen[block].update(new.tolist())
                    levels[-1].append((block, new))
        return levels

    def __repr__(self) -> str:
        return f"Splash(size={self.size})"


def _root(engine: Any) -> Level:
    root, largest = [], engine.negligible
    for block in engine.blocks:
        elements, residuals = engine.pending(block, largest)
        if len(elements):
            root, largest = [(block, elements[[residuals.argmax()]])], residuals.max()
    return root
