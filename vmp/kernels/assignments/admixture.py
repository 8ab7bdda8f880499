"""Coordinate ascent on groups of rows that each choose a state by their group's Dirichlet weights.

A group's rows stay in the cache while it is iterated, and it stops as soon as it has itself converged.
"""

from typing import Any

import numpy as np

from ..compiled import compiler
from ..threads import parallel_map, split

_FLOOR = 1e-100  # on both factors of a row's weight, so that its total is never zero or denormal
_ROWS_PER_TASK = 16_384

_kernel = compiler("reassoc", "contract", "arcp", "nsz")


def fit_groups(
    prior: np.ndarray,
    table: np.ndarray,
    codes: np.ndarray,
    groups: np.ndarray,
    counts: np.ndarray,
    tol: float,
    most: int,
) -> tuple[np.ndarray, bool]:
    """The concentrations (G, K), and whether all came within `tol` sds of still in `most` rounds.

    `prior` is (G, K). Row n belongs to `groups[n]`, has the weight `counts[n]`, and has the log likelihoods
    `table[codes[n]]` (K,).
    """
    if (groups[1:] < groups[:-1]).any():
        order = np.argsort(groups, kind="stable")
        codes, groups, counts = codes[order], groups[order], counts[order]
    if len(codes) < len(table):
        table, codes = table[codes], np.arange(len(codes))
    likelihoods = np.ascontiguousarray(np.maximum(np.exp(table - table.max(1, keepdims=True)), _FLOOR))
    starts, result = np.searchsorted(groups, np.arange(len(prior) + 1)), np.array(prior, dtype=float, order="C")
    codes, counts = np.array(codes, dtype=np.intp), np.array(counts, dtype=float)

    def run(part: slice) -> bool:
        return _fit(result[part], likelihoods, codes, counts, starts[part.start : part.stop + 1], tol, most)

    return result, all(parallel_map(run, split(len(prior), len(codes) // _ROWS_PER_TASK)))


@_kernel
def _fit(result: Any, likelihoods: Any, codes: Any, counts: Any, starts: Any, tol: float, most: int) -> bool:
    states, converged = result.shape[1], True
    weights, shifts, live = np.empty(states), np.empty(states), np.empty(states, dtype=np.bool_)
    for group in range(len(result)):
        start, length = starts[group], starts[group + 1] - starts[group]
        padded = -(-length // 16) * 16  # whole vectors, so that no loop has a slow remainder
        block = np.ones((states, padded + 8))  # a stride that is a power of two would thrash the cache
        copies, shares = np.zeros(padded), np.empty(padded)
        for row in range(length):
            copies[row] = counts[start + row]
            for state in range(states):
                block[state, row] = likelihoods[codes[start + row], state]
        prior, now = result[group].copy(), result[group]
        weights[:], live[:] = 1.0, True
        for turn in range(most):
            whole, moved = live.all(), turn == 0
            shares[:] = 1e-290
            for state in range(states):
                if live[state]:
                    weight = weights[state]
                    for row in range(padded):
                        shares[row] += weight * block[state, row]
            for row in range(padded):
                shares[row] = copies[row] / shares[row]
            for state in range(states):
                if live[state]:
                    total = 0.0
                    for row in range(padded):
                        total += shares[row] * block[state, row]
                    value = prior[state] + weights[state] * total
                    moved |= (value - now[state]) ** 2 > tol * tol * value
                    # A state that has emptied sits out until the others are still.
                    live[state] = weights[state] * total > 0.1 * tol * min(prior[state], 1.0)
                    now[state] = value
            if not moved:
                if whole:
                    break
                live[:] = True
            _exp_digamma(now, weights, shifts)
        else:
            converged = False
    return converged


@_kernel
def _exp_digamma(values: np.ndarray, out: np.ndarray, shifts: np.ndarray) -> None:
    """exp(digamma(x)), up to one factor for all: six steps of the recurrence, then the asymptotic series."""
    for i in range(len(values)):
        x = values[i]
        a = x * (x + 5)  # the six reciprocals pair up over a, a + 4 and a + 6
        shifts[i] = (2 * x + 5) * (1 / a + (2 * a + 10) / ((a + 4) * (a + 6)))
        y = x + 5.5
        r = 1 / (y * y)
        out[i] = y * (1 + r * (1 / 24 + r * (-37 / 5760 + r * (10313 / 2903040 - r * (5509121 / 1393459200)))))
    least = shifts.min()
    for i in range(len(values)):
        out[i] = max(out[i] * np.exp(max(least - shifts[i], -300.0)), _FLOOR)
