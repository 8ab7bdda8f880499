"""Choosing the order of a contraction, by dynamic programming over subsets of its operands."""

import math
from functools import lru_cache
from typing import NamedTuple

from .tensors import SMALL, Labels

Tree = int | tuple["Tree", "Tree"]  # a leaf is a set of operands, one bit each
_CALL = 4000  # costs are in elementwise operations; this is one call into NumPy
_ONCE = 0.02  # what is computed from data alone is computed once


class Sketch(NamedTuple):
    """What the search needs of an operand. `sources` has a bit for each belief that it depends on."""

    labels: Labels
    sources: int
    is_lookup: bool


class _Plan(NamedTuple):
    cost: float
    tree: Tree
    entries: int  # of a sparse result; 0 for a dense one


def members(subset: int) -> list[int]:
    return [i for i in range(subset.bit_length()) if subset >> i & 1]


def stays_sparse(size: int, entries: int) -> bool:
    return size > max(4 * entries, 2048)


@lru_cache(maxsize=4096)
def best_order(operands: tuple[Sketch, ...], out: Labels, sizes: tuple[int, ...]) -> tuple[float, Tree]:
    """The cheapest way to multiply the operands two at a time, and its cost for one sweep.

    A step is charged once for each belief that it depends on, since each one's update undoes it.
    That draws data and one belief together first, which is what the messages and the ELBO share.
    """
    full = (1 << len(operands)) - 1
    labels, sources = [0] * (full + 1), [0] * (full + 1)
    for subset in range(1, full + 1):
        low = operands[(subset & -subset).bit_length() - 1]
        labels[subset] = labels[subset & subset - 1] | sum(1 << label for label in low.labels)
        sources[subset] = sources[subset & subset - 1] | low.sources
    wanted = sum(1 << label for label in out)
    kept = [labels[subset] & (labels[full ^ subset] | wanted) for subset in range(full + 1)]
    size = lru_cache(None)(lambda mask: math.prod(max(sizes[label], 1) for label in members(mask)))
    extent = max(math.prod(sizes[label] for label in x.labels[: len(x.labels) - x.is_lookup]) for x in operands)

    def step(a: int, b: int) -> float:
        left, right, result = kept[a], kept[b], size(kept[a | b])
        if plans[a].entries or plans[b].entries:
            if plans[a].entries < plans[b].entries:
                a, b, left, right = b, a, right, left
            return 2 * _CALL + plans[a].entries * (4 + 2 * size(right & ~left)) + size(right) + result
        work, batch = size(left | right), left & right & kept[a | b]
        if left & right & ~batch and left & ~right and right & ~left:
            return _CALL + work / 10 + (size(left) + size(right) + result) / 2 + 400 * size(batch)
        return _CALL + work + result

    plans: dict[int, _Plan] = {}
    for subset in range(1, full + 1):
        if (entries := _entry_count([operands[i] for i in members(subset)], sizes)) is not None:
            is_sparse = stays_sparse(size(kept[subset]), entries)
            plans[subset] = _Plan(_ONCE * entries, subset, max(entries, 1) if is_sparse else 0)
        elif not subset & subset - 1:
            plans[subset] = _Plan(0.0, subset, 0)
        else:
            once = not sources[subset] and size(kept[subset]) <= max(SMALL, 2 * extent)
            repeats, best, a = max(1, sources[subset].bit_count()), _Plan(math.inf, 0, 0), subset
            while (a := a - 1 & subset) > subset ^ a:
                b = subset ^ a
                cost = (plans[a].cost + plans[b].cost + repeats * step(a, b)) * (_ONCE if once else 1)
                if cost < best.cost:
                    best = _Plan(cost, (plans[a].tree, plans[b].tree), 0)
            plans[subset] = best
    return plans[full].cost, plans[full].tree


def _entry_count(operands: list[Sketch], sizes: tuple[int, ...]) -> int | None:
    """If the operands are look-ups from the same rows and known weights on them: the number of those rows."""
    lookups = [x.labels for x in operands if x.is_lookup]
    if not lookups or any(x.sources for x in operands):
        return None
    rows, targets = set(max(lookups, key=len)[:-1]), {labels[-1] for labels in lookups}
    nested = all(rows.issuperset(x.labels[: len(x.labels) - x.is_lookup]) for x in operands)
    if not nested or len(targets) < len(lookups) or targets & rows:
        return None
    return math.prod(sizes[label] for label in rows)
