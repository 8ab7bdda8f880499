"""What the chain kernels share. `starts` (S + 1,) are the offsets of S sequences laid end to end."""

from collections.abc import Callable, Sequence

import numpy as np

from ..compiled import inlined
from ..threads import Item, Result, parallel_map, split


def unrolled(size: int, most: int) -> tuple[int, ...]:
    """A tuple's length is a constant to the compiler, so a kernel reads a small size as `len(fixed) or size`."""
    return (0,) * size if size <= most else ()


def group_sequences(starts: np.ndarray, steps: int) -> list[slice]:
    """Runs of whole sequences with about this many steps each."""
    if (length := int(starts[-1])) < 2 * steps:
        return [slice(0, len(starts) - 1)]
    cuts = np.searchsorted(starts, [part.start for part in split(length, length // max(steps, 1))])
    bounds = sorted({*cuts.tolist(), len(starts) - 1})
    return [slice(*bound) for bound in zip(bounds, bounds[1:])]


def map_if(large: bool, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`function` of each item, on threads if the work is large enough to repay waking one."""
    return parallel_map(function, items) if large else [function(item) for item in items]


def checked_starts(starts: np.ndarray, length: int) -> np.ndarray:
    starts = np.array(starts, np.int64)
    if len(starts) < 2 or starts[0] != 0 or starts[-1] != length or (starts[1:] <= starts[:-1]).any():
        raise ValueError(f"starts must increase strictly from 0 to {length}")
    return starts


def during(array: np.ndarray, steps: slice | np.ndarray) -> np.ndarray:
    """Some steps of an array whose first axis may be broadcast."""
    return array if len(array) == 1 else array[steps]


@inlined
def slot(slots: int, length: int, sequence: int, step: int) -> int:
    """The place of a step in an array with 1, S or T entries."""
    return step if slots == length else min(sequence, slots - 1)
