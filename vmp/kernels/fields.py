"""Updating one element of a pairwise field, and the residuals next to it.

The natural parameters of element i are `base[i]` plus, for each edge e from `starts[i]` to `starts[i + 1]`,
`weights[kinds[e]] @ first[senders[e]]`. A discrete belief is probabilities `first` and their logs `second`, both
(N, K). A Gaussian one is means and variances (N, 1), and its `base` (N, 2) is for x and its square.
"""

import math
from typing import Any

import numpy as np

from .compiled import kernel

REFUSED, DONE, LEFT_STALE = 0, 1, 2
_HUB = 64  # edges; the residual of an element with more waits until it is asked for
_NEGLIGIBLE = 1e-200  # as in a discrete family


@kernel
def _propose(i: int, field: Any, first: np.ndarray, second: np.ndarray, new: np.ndarray) -> float:
    """Fills the two rows of `new` with an element's proposal. Returns KL(its belief || that)."""
    base, starts, senders, kinds, weights = field
    states = first.shape[1]
    for s in range(states):
        total = base[i, s]
        for e in range(starts[i], starts[i + 1]):
            for t in range(states):
                total += weights[kinds[e], s, t] * first[senders[e], t]
        new[1, s] = total
    if base.shape[1] > states:
        variance = -0.5 / base[i, 1]
        new[0, 0], new[1, 0] = new[1, 0] * variance, variance
        ratio = second[i, 0] / variance
        return 0.5 * ((first[i, 0] - new[0, 0]) ** 2 / variance + (ratio - 1 - np.log(ratio)))
    peak, total, gain = -math.inf, 0.0, 0.0
    for s in range(states):
        peak = max(peak, new[1, s])
    for s in range(states):
        new[0, s] = np.exp(new[1, s] - peak)
        total += new[0, s]
    for s in range(states):
        new[0, s] = new[0, s] / total if new[0, s] > _NEGLIGIBLE * total else 0.0
        new[1, s] -= peak + np.log(total)
        gain += first[i, s] * (second[i, s] - new[1, s])
    return gain


@kernel
def update(
    i: int,
    base: np.ndarray,
    starts: np.ndarray,
    senders: np.ndarray,
    kinds: np.ndarray,
    weights: np.ndarray,
    limit: float,
    first: np.ndarray,
    second: np.ndarray,
    gains: np.ndarray,
    stale: np.ndarray,
) -> int:
    """In place, unless the proposal is improper or a Gaussian's squared mean is over `limit` variances.

    `gains` and `stale` are (N,), or empty if no residuals are kept.
    """
    field, new = (base, starts, senders, kinds, weights), np.empty((2, first.shape[1]))
    if not np.isfinite(_propose(i, field, first, second, new)):
        return REFUSED
    if base.shape[1] > first.shape[1] and not new[0, 0] ** 2 <= limit * new[1, 0]:
        return REFUSED
    for s in range(first.shape[1]):
        first[i, s], second[i, s] = new[0, s], new[1, s]
    outcome = DONE
    if len(gains):
        gains[i], stale[i] = 0.0, False
        for e in range(starts[i], starts[i + 1]):
            j = senders[e]
            stale[j] = starts[j + 1] - starts[j] > _HUB
            if stale[j]:
                outcome = LEFT_STALE
            else:
                gains[j] = max(_propose(j, field, first, second, new), 0.0)
    return outcome
