"""The softmax of a tile of a mixture's logits, fused into one loop along its rows."""

import numpy as np

from .compiled import kernel, plain, vector_exp, vector_log
from .special import EXP_FLOOR

_STRIP = 256  # rows, so that a strip's partial results stay in the first-level cache


@kernel
def normalize(
    logits: np.ndarray, probs: np.ndarray, start: int, peak: np.ndarray, total: np.ndarray, least: float
) -> None:
    """The softmax of a strip of the columns of `logits` (K, N), with each column's peak and the total under it.

    A state that is under the peak by more than `least` all along the strip gets zeros.
    """
    count, scales = len(peak), np.empty(len(peak))
    peak[:], total[:] = -np.inf, 0.0
    for k in range(len(logits)):
        row = logits[k, start : start + count]
        for n in range(count):
            peak[n] = row[n] if row[n] > peak[n] else peak[n]
    for k in range(len(logits)):
        row, out = logits[k, start : start + count], probs[k, start : start + count]
        faint = 0
        for n in range(count):
            faint += row[n] - peak[n] < least
        if faint == count:
            out[:] = 0.0
            continue
        for n in range(count):
            shifted = row[n] - peak[n]
            out[n] = vector_exp(EXP_FLOOR if shifted < EXP_FLOOR else shifted)
            total[n] += out[n]
    for n in range(count):
        scales[n] = 1 / total[n]
    for k in range(len(logits)):
        out = probs[k, start : start + count]
        for n in range(count):
            out[n] *= scales[n]


@kernel
def _softmax(logits: np.ndarray, probs: np.ndarray, peaks: np.ndarray, totals: np.ndarray) -> None:
    for start in range(0, len(peaks), _STRIP):
        normalize(logits, probs, start, peaks[start : start + _STRIP], totals[start : start + _STRIP], -np.inf)
    for n in range(len(peaks)):
        peaks[n] += vector_log(totals[n]) if totals[n] >= 1 else np.nan


def softmax(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `special.softmax`, for (N, K)."""
    by_state = plain(logits.T)
    probs, (peaks, totals) = np.empty_like(by_state), np.empty((2, len(logits)))
    _softmax(by_state, probs, peaks, totals)
    return probs.T, peaks[:, None]
