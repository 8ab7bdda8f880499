"""The damped iteration of `softmax_bound`, fused into loops that vectorise along a strip of elements."""

import numpy as np

from ..compiled import inlined, kernel, vector_exp, vector_log
from ..special import EXP_FLOOR

_STRIP = 128
_MOST_STEPS = 120


@inlined
def _softmax(logits: np.ndarray, probs: np.ndarray, top: np.ndarray, total: np.ndarray) -> None:
    """Of (K, strip). The normaliser is `total` times exp(`top`)."""
    for n in range(_STRIP):
        top[n], total[n] = logits[0, n], 0.0
    for k in range(1, len(logits)):
        for n in range(_STRIP):
            top[n] = max(top[n], logits[k, n])
    for k in range(len(logits)):
        for n in range(_STRIP):
            probs[k, n] = vector_exp(max(logits[k, n] - top[n], EXP_FLOOR))
            total[n] += probs[k, n]
    for k in range(len(logits)):
        for n in range(_STRIP):
            probs[k, n] /= total[n]


@kernel
def iterated(mean: np.ndarray, cov: np.ndarray, widest: float, settled: float) -> tuple[np.ndarray, ...]:
    """From (K, N) and (K, K, N), the bound and its derivatives.

    It is NaN where the total variance is over `widest`, or the tilt has not `settled`.
    """
    size, count = mean.shape
    value, by_mean, by_cov = np.empty(count), np.empty((size, count)), np.empty((size, size, count))
    own, vectors, numbers = np.zeros((size, size, _STRIP)), np.zeros((5, size, _STRIP)), np.zeros((5, _STRIP))
    base, pull, logits, tilt, probs = vectors[0], vectors[1], vectors[2], vectors[3], vectors[4]
    top, total, trace, spread, step = numbers[0], numbers[1], numbers[2], numbers[3], numbers[4]
    for start in range(0, count, _STRIP):
        length = min(_STRIP, count - start)
        own[:], pull[:], numbers[:] = 0.0, 0.0, 0.0
        for i in range(size):
            for j in range(size):
                given = cov[i, j, start : start + length]
                for n in range(length):
                    own[i, j, n] = given[n]
                    pull[i, n] += given[n] / size
            for n in range(length):
                logits[i, n] = mean[i, start + n]
                total[n] += pull[i, n] / size
        for i in range(size):  # a shift of all the logits plays no part
            for j in range(size):
                for n in range(_STRIP):
                    own[i, j, n] += total[n] - pull[i, n] - pull[j, n]
            for n in range(_STRIP):
                trace[n] += own[i, i, n]
        for i in range(size):
            for j in range(size):
                for n in range(_STRIP):
                    own[i, j, n] = own[i, j, n] if trace[n] <= widest else 0.0
            for n in range(_STRIP):
                base[i, n] = logits[i, n] + 0.5 * own[i, i, n]
        _softmax(logits, tilt, top, total)
        for steps in range(1, _MOST_STEPS + 1):
            pull[:] = 0.0
            for j in range(size):
                for i in range(size):
                    for n in range(_STRIP):
                        pull[i, n] += own[i, j, n] * tilt[j, n]
            for i in range(size):
                for n in range(_STRIP):
                    logits[i, n] = base[i, n] - pull[i, n]
            _softmax(logits, probs, top, total)
            moving = 0
            for i in range(size):
                for n in range(_STRIP):
                    moving += abs(probs[i, n] - tilt[i, n]) > settled
            if not moving or steps == _MOST_STEPS:
                break
            step[:] = 0.0
            for i in range(size):  # the logits' variance under the tilt bounds how far a whole step overshoots
                for n in range(_STRIP):
                    step[n] += tilt[i, n] * (own[i, i, n] - pull[i, n])
            for n in range(_STRIP):
                step[n] = (1 + step[n]) / (1 + step[n] * (1 + step[n]))
            for i in range(size):
                for n in range(_STRIP):
                    tilt[i, n] += step[n] * (probs[i, n] - tilt[i, n])
        for i in range(size):
            for n in range(length):
                by_mean[i, start + n] = probs[i, n]
                spread[n] += tilt[i, n] * pull[i, n]
                trace[n] = trace[n] if abs(probs[i, n] - tilt[i, n]) <= settled else np.inf
            for j in range(size):
                out = by_cov[i, j, start : start + length]
                for n in range(length):
                    out[n] = 0.5 * probs[i, n] * ((i == j) - probs[j, n])
        for n in range(length):
            value[start + n] = top[n] + vector_log(total[n]) + 0.5 * spread[n] if trace[n] <= widest else np.nan
    return value, by_mean, by_cov
