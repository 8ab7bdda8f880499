"""Finding the rows that repeat. It is in array operations, since loading Numba would take longer than most fits."""

import math
from typing import Any

import numpy as np
from scipy import sparse

from .contraction.tensors import cut

_SAMPLE = 8  # times the root of the number of rows; if half are repeats, such a sample holds 32 pairs or more
_ODD = np.uint64(0x9E3779B97F4A7C15)


def equal_rows(arrays: list[Any]) -> tuple[np.ndarray, np.ndarray] | None:
    """Each row's group of rows that are equal in all the arrays, and one row of each group.

    None if under half are repeats, or if rows that differ have one key, as beside a column 1e16 times as large.
    """
    arrays, rng = [x if x.ndim == 2 else x.reshape(len(x), x[0].size) for x in arrays], np.random.default_rng(0)
    rows, weights = arrays[0].shape[0], [1 + rng.random(x.shape[1]) for x in arrays]
    sample = np.sort(rng.choice(rows, min(int(_SAMPLE * math.sqrt(rows)), rows), replace=False))
    keys = np.sort(_keys([cut(x, 0, sample) for x in arrays], weights))
    if np.count_nonzero(keys[1:] == keys[:-1]) < 12:
        return None
    leaders = _leaders(_keys(arrays, weights))
    chosen, places = np.flatnonzero(leaders == np.arange(rows)), np.empty(rows, np.intp)
    places[chosen] = np.arange(len(chosen))
    groups = places.take(leaders)
    is_few = 2 * len(chosen) <= rows
    return (groups, chosen) if is_few and all(_repeats(x, cut(x, 0, chosen), groups) for x in arrays) else None


@np.errstate(all="ignore")
def _keys(arrays: list[Any], weights: list[np.ndarray]) -> np.ndarray:
    """The bits of a random sum of each row."""
    first, *others = (x @ own for x, own in zip(arrays, weights))
    return sum(others, first).view(np.uint64)


def _leaders(keys: np.ndarray, most_bits: int = 16) -> np.ndarray:
    """For each key, a position that its equals share. Those that lose their slot in a hash table go on to another."""
    bits = min(len(keys).bit_length() + 1, most_bits)  # the first table stays in the cache
    mixed = keys * _ODD
    slots, table = (mixed >> np.uint64(64 - bits)).view(np.int64), np.empty(1 << bits, np.intp)
    table[slots] = np.arange(len(keys))
    leaders = table.take(slots)
    if len(lost := np.flatnonzero(keys.take(leaders) != keys)):
        leaders[lost] = lost[_leaders(mixed[lost] ^ (mixed[lost] >> np.uint64(32)), most_bits + 5)]
    return leaders


def _repeats(array: Any, distinct: Any, groups: np.ndarray) -> bool:
    """Whether it is the `distinct` rows at `groups`."""
    if sparse.issparse(array):
        other = distinct[groups]
        return all(np.array_equal(getattr(array, x), getattr(other, x)) for x in ("indptr", "indices", "data"))
    if not array.flags.f_contiguous:
        return np.array_equal(distinct.take(groups, 0), array)
    return all(np.array_equal(own.take(groups), column) for own, column in zip(distinct.T, array.T))
