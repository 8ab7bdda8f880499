"""What the chain kernels share. `starts` (S + 1,) are the offsets of S sequences laid end to end."""

from collections.abc import Callable

import numpy as np

from .threads import parallel_map, split


def group_sequences(starts: np.ndarray, steps: int) -> list[slice]:
    """Runs of whole sequences with about this many steps each."""
    length = starts[-1]
    cuts = np.searchsorted(starts, [part.start for part in split(length, length // max(steps, 1))])
    bounds = sorted({*cuts.tolist(), len(starts) - 1})
    return [slice(*bound) for bound in zip(bounds, bounds[1:])]


def run_all(tasks: list[Callable[[], None]], large: bool) -> None:
    """Run the tasks, at once if they are large enough to repay waking a thread."""
    if large:
        parallel_map(lambda task: task(), tasks)
    else:
        for task in tasks:
            task()


def checked_starts(starts: np.ndarray, length: int) -> np.ndarray:
    starts = np.array(starts, np.int64)
    if len(starts) < 2 or starts[0] != 0 or starts[-1] != length or (starts[1:] <= starts[:-1]).any():
        raise ValueError(f"starts must increase strictly from 0 to {length}")
    return starts


def during(array: np.ndarray, steps: slice | np.ndarray) -> np.ndarray:
    """Some steps of an array whose first axis may be broadcast."""
    return array if len(array) == 1 else array[steps]


def plain(array: np.ndarray) -> np.ndarray:
    """Numba would otherwise compile once for each layout and flag."""
    return np.require(array, np.float64, ["C", "W"])
