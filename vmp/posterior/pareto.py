"""Pareto-smoothed importance sampling (Vehtari, Simpson, Gelman, Yao and Gabry, 2024)."""

import math
from typing import Any

import numpy as np
from scipy import special

from ..kernels.special import softmax

_LOG_TINY = math.log(np.finfo(float).tiny)


def smoothed_weights(log_ratios: np.ndarray) -> tuple[np.ndarray, Any]:
    """Normalised log weights (..., S) of S independent draws, and the Pareto shape k (...) of their tail.

    The largest weights are replaced by quantiles of a generalised Pareto distribution that is fitted to them.
    k is infinite where too few weights stand above the rest to fit one.
    """
    count = log_ratios.shape[-1]
    logs = (log_ratios - log_ratios.max(-1, keepdims=True)).reshape(-1, count)
    rest = count - math.ceil(min(count / 5, 3 * math.sqrt(count))) - 1
    order = np.argpartition(logs, rest)[:, rest:]
    order = np.take_along_axis(order, np.argsort(np.take_along_axis(logs, order, 1)), 1)
    largest = np.take_along_axis(logs, order, 1)
    cutoffs, k = np.maximum(largest[:, :1], _LOG_TINY), np.full(len(logs), np.inf)
    lengths = (largest > cutoffs).sum(1)  # which ties shorten
    with np.errstate(all="ignore"):
        for length in np.unique(lengths[lengths > 4]):
            tails, cutoff = largest[rows := np.flatnonzero(lengths == length), -length:], np.exp(cutoffs[rows])
            shape, scale = _generalised_pareto(np.exp(tails) - cutoff)
            quantiles = -scale * special.boxcox1p(-(np.arange(length) + 0.5) / length, -shape)
            smoothed = np.where(np.isfinite(shape), np.minimum(np.log(quantiles + cutoff), 0.0), tails)
            logs[rows[:, None], order[rows, -length:]], k[rows] = smoothed, shape[:, 0]
    return (logs - softmax(logs)[1]).reshape(log_ratios.shape), k.reshape(log_ratios.shape[:-1])[()]


def _generalised_pareto(excesses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shape and scale (rows, 1) for sorted excesses (Zhang and Stephens, 2009), the shape drawn a little to 0.5."""
    count = excesses.shape[1]
    points, quartile = 30 + math.isqrt(count), excesses[:, int(count / 4 + 0.5) - 1, None]
    rates = 1 / excesses[:, -1:] + (1 - np.sqrt(points / (np.arange(points) + 0.5))) / (3 * quartile)
    shapes = np.log1p(-rates[..., None] * excesses[:, None]).mean(-1)
    rate = np.vecdot(softmax(count * (np.log(-rates / shapes) - shapes - 1))[0], rates)[:, None]
    shape = np.log1p(-rate * excesses).mean(1, keepdims=True)
    return (count * shape + 5) / (count + 10), -shape / rate
