"""Pareto-smoothed importance sampling (Vehtari, Simpson, Gelman, Yao and Gabry, 2024)."""

import math

import numpy as np
from scipy import special

_LOG_TINY = math.log(np.finfo(float).tiny)


def smoothed_weights(log_ratios: np.ndarray) -> tuple[np.ndarray, float]:
    """Normalised log weights (S,) of S independent draws, and the Pareto shape k of their tail.

    The largest weights are replaced by quantiles of a generalised Pareto distribution that is fitted to them.
    k is infinite where too few weights stand above the rest to fit one.
    """
    logs = log_ratios - log_ratios.max()
    order = np.argsort(logs)
    cutoff = max(logs[order[-math.ceil(min(len(logs) / 5, 3 * math.sqrt(len(logs)))) - 1]], _LOG_TINY)
    tail, k = order[logs[order] > cutoff], math.inf
    with np.errstate(all="ignore"):
        if len(tail) > 4:
            k, scale = _generalised_pareto(np.exp(logs[tail]) - math.exp(cutoff))
        if math.isfinite(k):
            quantiles = -scale * special.boxcox1p(-(np.arange(len(tail)) + 0.5) / len(tail), -k)
            logs[tail] = np.minimum(np.log(quantiles + math.exp(cutoff)), 0.0)
    return logs - special.logsumexp(logs), k


def _generalised_pareto(excesses: np.ndarray) -> tuple[float, float]:
    """The shape and scale for sorted excesses (Zhang and Stephens, 2009), with the shape drawn a little to 0.5."""
    count = len(excesses)
    points, quartile = 30 + math.isqrt(count), excesses[int(count / 4 + 0.5) - 1]
    rates = 1 / excesses[-1] + (1 - np.sqrt(points / (np.arange(points) + 0.5))) / (3 * quartile)
    shapes = np.log1p(-rates[:, None] * excesses).mean(1)
    rate = special.softmax(count * (np.log(-rates / shapes) - shapes - 1)) @ rates
    shape = np.log1p(-rate * excesses).mean()
    return float((count * shape + 5) / (count + 10)), float(-shape / rate)
