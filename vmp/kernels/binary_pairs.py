"""Sum-product for factors of two binary variables, in odds: it takes no exponential, and its logs vectorise.

A table is (t00, t01, t10, t11), or one row of those for each factor. `ends` (2, factors) are the variables' numbers.
"""

import numpy as np

from .compiled import kernel, vector_exp, vector_log

SWING = 100.0  # the most that the messages to one variable may add to its log odds, so that no odds overflow
_SURE = 400.0  # log odds, beyond which no message could tell the difference


@kernel
def probabilities(log_odds: np.ndarray) -> np.ndarray:
    """(2, variables)."""
    probs = np.empty((2, len(log_odds)))
    for i in range(len(log_odds)):
        small = vector_exp(-min(abs(log_odds[i]), _SURE))
        large = 1 / (1 + small)
        probs[0, i] = small * large if log_odds[i] > 0 else large
        probs[1, i] = large if log_odds[i] > 0 else small * large
    return probs


@kernel
def sweep(
    tables: np.ndarray, ends: np.ndarray, beliefs: np.ndarray, odds: np.ndarray, step: float, logs: np.ndarray
) -> None:
    """Updates the odds of the messages (2, factors) and of the beliefs in turn. `logs` (4, factors) takes them too."""
    stride = int(len(tables) > 1)
    for i in range(ends.shape[1]):
        a, b, to_a, to_b, row = ends[0, i], ends[1, i], odds[0, i], odds[1, i], i * stride
        t00, t01, t10, t11, at_a, at_b = (
            tables[row, 0],
            tables[row, 1],
            tables[row, 2],
            tables[row, 3],
            beliefs[a],
            beliefs[b],
        )
        by_a = (t10 * to_b + t11 * at_b) / ((t00 * to_b + t01 * at_b) * to_a)
        by_b = (t01 * to_a + t11 * at_a) / ((t00 * to_a + t10 * at_a) * to_b)
        if step < 1:
            by_a, by_b = (step * by_a + 1 - step), (step * by_b + 1 - step)
        odds[0, i], odds[1, i] = to_a * by_a, to_b * by_b
        beliefs[a], beliefs[b] = at_a * by_a, at_b * by_b
    for slot in range(2):
        source, zero, one = odds[slot], logs[2 * slot], logs[2 * slot + 1]
        for i in range(len(source)):
            zero[i], one[i] = 0.0, vector_log(source[i])


@kernel
def log_normalizers(tables: np.ndarray, ends: np.ndarray, probs: np.ndarray, odds: np.ndarray) -> np.ndarray:
    """(factors,): the log of the sum of each table times its cavities."""
    totals, stride = np.empty(ends.shape[1]), int(len(tables) > 1)
    for i in range(len(totals)):
        a, b, row = ends[0, i], ends[1, i], i * stride
        off, on = probs[0, b] * odds[1, i], probs[1, b]
        low, high = tables[row, 0] * off + tables[row, 1] * on, tables[row, 2] * off + tables[row, 3] * on
        totals[i] = (probs[0, a] * odds[0, i] * low + probs[1, a] * high) / (odds[0, i] * odds[1, i])
    for i in range(len(totals)):
        totals[i] = vector_log(totals[i])
    return totals
