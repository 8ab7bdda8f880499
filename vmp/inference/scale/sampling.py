"""Random batches that visit every unit once an epoch, with no array as long as the data."""

from collections.abc import Iterator

import numpy as np

_AT_ONCE = 2**15


def shuffled(positions: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Some entries of a permutation of 0 to size - 1, which the unsigned `keys` (rounds, 2) choose.

    Each round permutes the numbers under a power of two. One that lands past `size` goes round again.
    """
    bits = max(int(size - 1).bit_length(), 2)
    mask, half = np.uint64(2**bits - 1), np.uint64(bits // 2)
    result, waiting = positions.astype(np.uint64), np.arange(len(positions))
    while len(waiting):
        values = result[waiting]
        for multiplier, offset in keys:
            values = (values * (multiplier | np.uint64(1)) + offset) & mask
            values ^= values >> half
        result[waiting] = values
        waiting = waiting[values >= size]
    return result.astype(np.intp)


def batches(size: int, per_epoch: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Without end: `per_epoch` sorted batches of nearly equal size that part 0 to size - 1, in a new way each time."""
    group = max(1, _AT_ONCE * per_epoch // size)
    while True:
        keys = rng.integers(2**63, size=(4, 2), dtype=np.uint64)
        for first in range(0, per_epoch, group):
            ends = np.array([i * size // per_epoch for i in range(first, min(first + group, per_epoch) + 1)])
            units = shuffled(np.arange(ends[0], ends[-1]), size, keys)
            yield from map(np.sort, np.split(units, ends[1:-1] - ends[0]))
