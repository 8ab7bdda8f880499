"""Choosing the order of a contraction, by dynamic programming over subsets of its operands."""

import math
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from itertools import combinations
from typing import NamedTuple

from .tensors import SMALL, Labels

Tree = int | tuple["Tree", "Tree"]  # a leaf is a set of operands, one bit each
_CALL = 4000  # costs are in elementwise operations; this is one call into NumPy
_EXHAUSTIVE = 8  # operands; the search takes 3^n steps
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


@lru_cache(maxsize=4096)
def members(tree: Tree) -> tuple[int, ...]:
    """The positions of the bits of a set, or of all a tree's leaves."""
    if isinstance(tree, int):
        return tuple(i for i in range(tree.bit_length()) if tree >> i & 1)
    return members(tree[0]) + members(tree[1])


def stays_sparse(size: int, entries: int) -> bool:
    return size > max(4 * entries, 2048)


@lru_cache(maxsize=4096)
def best_order(operands: tuple[Sketch, ...], out: Labels, sizes: tuple[int, ...]) -> tuple[float, Tree]:
    """The cheapest way to multiply the operands two at a time, and its cost for one sweep.

    A step is charged once for each belief that it depends on, since each one's update undoes it.
    That draws data and one belief together first, which is what the messages and the ELBO share.
    """
    full, wanted = (1 << len(operands)) - 1, sum(1 << label for label in out)

    @cache
    def union(subset: int) -> tuple[int, int]:
        """The labels and the sources of some operands, a bit each."""
        if not subset:
            return 0, 0
        low, (labels, sources) = operands[(subset & -subset).bit_length() - 1], union(subset & subset - 1)
        return labels | sum(1 << label for label in low.labels), sources | low.sources

    kept = cache(lambda subset: union(subset)[0] & (union(full ^ subset)[0] | wanted))
    size = cache(lambda mask: math.prod(max(sizes[label], 1) for label in members(mask)))
    extent = max(math.prod(sizes[label] for label in x.labels[: len(x.labels) - x.is_lookup]) for x in operands)

    def step(a: int, b: int) -> float:
        left, right, result = kept(a), kept(b), size(kept(a | b))
        if plans[a].entries or plans[b].entries:
            if plans[a].entries < plans[b].entries:
                a, b, left, right = b, a, right, left
            return 2 * _CALL + plans[a].entries * (4 + 2 * size(right & ~left)) + size(right) + result
        work, batch = size(left | right), left & right & kept(a | b)
        if left & right & ~batch and left & ~right and right & ~left:
            return _CALL + work / 10 + (size(left) + size(right) + result) / 2 + 400 * size(batch)
        return _CALL + work + result

    def plan(subset: int, cuts: Iterable[int]) -> _Plan:
        """The cheapest product of a subset, as one of the planned `cuts` of it times the rest."""
        if (entries := _entry_count([operands[i] for i in members(subset)], sizes)) is not None:
            return _Plan(_ONCE * entries, subset, max(entries, 1) if stays_sparse(size(kept(subset)), entries) else 0)
        sources, best = union(subset)[1], _Plan(math.inf if subset & subset - 1 else 0.0, subset, 0)
        share = _ONCE if not sources and size(kept(subset)) <= max(SMALL, 2 * extent) else 1
        for a in cuts:
            b = subset ^ a
            cost = (plans[a].cost + plans[b].cost + max(1, sources.bit_count()) * step(a, b)) * share
            if cost < best.cost:
                best = _Plan(cost, (plans[a].tree, plans[b].tree), 0)
        return best

    parts = [1 << i for i in range(len(operands))]
    plans = {part: plan(part, ()) for part in parts}
    while len(parts) > _EXHAUSTIVE:  # take first the product that shrinks its operands most
        a, b = min(combinations(parts, 2), key=lambda x: size(kept(sum(x))) - size(kept(x[0])) - size(kept(x[1])))
        plans[a | b], parts = plan(a | b, [a]), [*(part for part in parts if part not in (a, b)), a | b]
    subsets = [0]
    for part in parts:
        subsets += [subset | part for subset in subsets]
    for chosen, subset in enumerate(subsets):
        if chosen & chosen - 1:
            plans[subset] = plan(subset, (subsets[cut] for cut in _cuts(chosen)))
    return plans[full].cost, plans[full].tree


def _cuts(subset: int) -> Iterator[int]:
    """One side of each way to cut a set in two."""
    side = subset
    while (side := side - 1 & subset) > subset ^ side:
        yield side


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
