"""The loops of `gathered`."""

import numpy as np
from numba import uint64

from ..compiled import reordered_kernel


@reordered_kernel
def dots(left: np.ndarray, left_rows: np.ndarray, right: np.ndarray, right_rows: np.ndarray) -> np.ndarray:
    result = np.empty(len(left_rows))
    for n in range(len(result)):
        i, j, total = uint64(left_rows[n]), uint64(right_rows[n]), 0.0
        for k in range(left.shape[1]):
            total += left[i, k] * right[j, k]
        result[n] = total
    return result


@reordered_kernel
def scatter(
    table: np.ndarray, rows: np.ndarray, weights: np.ndarray, known: np.ndarray, targets: np.ndarray, height: int
) -> np.ndarray:
    """(height, K): each of the table's `rows`, times both its weights, added to its row among the `targets`."""
    result = np.zeros((height, table.shape[1]))
    for n in range(len(rows)):
        i, j, weight = uint64(targets[n]), uint64(rows[n]), weights[n] * known[n]
        for k in range(table.shape[1]):
            result[i, k] += weight * table[j, k]
    return result
