"""Choosing the order of a contraction, by dynamic programming over subsets of its operands."""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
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
    kept: int  # the result's labels, a bit each


class _Sizes(dict[int, int]):
    """The number of entries of an array, by its labels' bits."""

    def __init__(self, lengths: tuple[int, ...]) -> None:
        self._lengths = lengths

    def __missing__(self, mask: int) -> int:
        size = self[mask] = math.prod([self._lengths[label] or 1 for label in members(mask)])
        return size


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
    full, wanted, size = (1 << len(operands)) - 1, sum([1 << label for label in out]), _Sizes(sizes)
    masks = [sum([1 << label for label in x.labels]) for x in operands]
    extent = max([math.prod([sizes[label] for label in x.labels[: len(x.labels) - x.is_lookup]]) for x in operands])
    lookups = sum([x.is_lookup << i for i, x in enumerate(operands)])

    def reach(subset: int) -> tuple[int, int]:
        """The labels that the product of some operands keeps, and its sources, a bit each."""
        inside, outside, sources = 0, wanted, 0
        for i in members(subset):
            inside, sources = inside | masks[i], sources | operands[i].sources
        for i in members(full ^ subset):
            outside |= masks[i]
        return inside & outside, sources

    def step(a: _Plan, b: _Plan, kept: int) -> float:
        if a.entries or b.entries:
            a, b = (b, a) if a.entries < b.entries else (a, b)
            return 2 * _CALL + a.entries * (4 + 2 * size[b.kept & ~a.kept]) + size[b.kept] + size[kept]
        left, right = a.kept, b.kept
        if left & right & ~kept and left & ~right and right & ~left:
            moved = size[left] + size[right] + size[kept]
            return _CALL + size[left | right] / 10 + moved / 2 + 400 * size[left & right & kept]
        return _CALL + size[left | right] + size[kept]

    def plan(subset: int, cuts: Iterable[int]) -> _Plan:
        """The cheapest product of a subset, as one of the planned `cuts` of it times the rest."""
        kept, sources = reach(subset)
        rows = None if sources or not subset & lookups else _entry_count([operands[i] for i in members(subset)], sizes)
        if rows is not None:
            return _Plan(_ONCE * rows, subset, max(rows, 1) if stays_sparse(size[kept], rows) else 0, kept)
        share = _ONCE if not sources and size[kept] <= max(SMALL, 2 * extent) else 1
        least, times = math.inf if subset & subset - 1 else 0.0, max(1, sources.bit_count())
        tree: Tree = subset
        for cut in cuts:
            a, b = plans[cut], plans[subset ^ cut]
            if (cost := (a.cost + b.cost + times * step(a, b, kept)) * share) < least:
                least, tree = cost, (a.tree, b.tree)
        return _Plan(least, tree, 0, kept)

    parts = [1 << i for i in range(len(operands))]
    plans = {part: plan(part, ()) for part in parts}
    while len(parts) > _EXHAUSTIVE:  # take first the product that shrinks its operands most
        a, b = min(combinations(parts, 2), key=lambda x: size[reach(sum(x))[0]] - sum(size[plans[i].kept] for i in x))
        plans[a | b], parts = plan(a | b, [a]), [*(part for part in parts if part not in (a, b)), a | b]
    subsets = [0]
    for part in parts:
        subsets += [subset | part for subset in subsets]
    for chosen, subset in enumerate(subsets):
        if chosen & chosen - 1:
            plans[subset] = plan(subset, map(subsets.__getitem__, _cuts(chosen)))
    return plans[full].cost, plans[full].tree


def _cuts(subset: int) -> Iterator[int]:
    """One side of each way to cut a set in two."""
    side = subset
    while (side := side - 1 & subset) > subset ^ side:
        yield side


def _entry_count(operands: list[Sketch], sizes: tuple[int, ...]) -> int | None:
    """If known operands are look-ups from the same rows and weights on them: the number of those rows."""
    lookups = [x.labels for x in operands if x.is_lookup]
    rows, targets = set(max(lookups, key=len)[:-1]), {labels[-1] for labels in lookups}
    nested = all(rows.issuperset(x.labels[: len(x.labels) - x.is_lookup]) for x in operands)
    if not nested or len(targets) < len(lookups) or targets & rows:
        return None
    return math.prod(sizes[label] for label in rows)
