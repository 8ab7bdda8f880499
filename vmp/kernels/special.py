"""Special functions that stay finite at the edge of a support."""

import numpy as np
from scipy import special

from . import device

LOG_2PI = float(np.log(2 * np.pi))
LOG_ZERO = -1e100  # stands for log 0, so that 0 * log 0 is 0 inside a matrix product
IMPOSSIBLE = -1e30  # a sum of logs under this holds a log 0
EXP_FLOOR = -500.0  # exp is ten times slower where it underflows


def log(values: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.maximum(np.log(values), LOG_ZERO)


def log1m(values: np.ndarray) -> np.ndarray:
    """log(1 - values)."""
    with np.errstate(divide="ignore"):
        return np.maximum(np.log1p(-values), LOG_ZERO)


def log_add(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """`np.logaddexp` of finite values, in operations that vectorise."""
    return np.maximum(first, second) + np.log1p(np.exp(np.maximum(-np.abs(first - second), EXP_FLOOR)))


def log_factorial(values: np.ndarray) -> np.ndarray:
    return special.gammaln(values + 1.0)


def log_choose(values: np.ndarray, trials: np.ndarray) -> np.ndarray:
    return log_factorial(trials) - log_factorial(values) - log_factorial(trials - values)


def logdet(matrices: np.ndarray) -> np.ndarray:
    """(..., D, D) to (...)."""
    return np.linalg.slogdet(matrices)[1]


def log_multigamma(values: np.ndarray, order: int) -> np.ndarray:
    halves = np.asarray(values)[..., None] - 0.5 * np.arange(order)
    return special.gammaln(halves).sum(-1) + 0.25 * order * (order - 1) * np.log(np.pi)


def digamma_and_gammaln(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both functions of positive values."""
    if not device.repays_compiling(values, 21 * values.size):
        return special.digamma(values), special.gammaln(values)
    from .gamma_functions import digamma_and_gammaln_many

    return digamma_and_gammaln_many(values)


def gammaln(values: np.ndarray) -> np.ndarray:
    """Of positive values."""
    if not device.repays_compiling(values, 64 * values.size):
        return special.gammaln(values)
    from .gamma_functions import gammaln_many

    return gammaln_many(np.ascontiguousarray(values).ravel()).reshape(values.shape)


def softmax(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Probabilities (..., K) and log normalisers (..., 1). On the host, no probability is under 1e-218."""
    peak = logits.max(-1, keepdims=True)
    probs = logits - peak
    np.exp(np.maximum(probs, EXP_FLOOR, out=probs) if isinstance(probs, np.ndarray) else probs, out=probs)
    total = probs.sum(-1, keepdims=True)
    probs *= 1 / total
    return probs, np.log(total) + peak


def fused_softmax(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `softmax`, compiled, for (N, K) on the host."""
    from . import tile_kernels

    return tile_kernels.softmax(logits)


def quantile_states(probs: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """The states (...) at which the running sums of `probs` (..., K) pass `levels` (..., 1)."""
    states = probs.shape[-1]
    if states > 32:  # by bisection, since many levels may share one row
        shape = np.broadcast_shapes((*probs.shape[:-1], 1), np.shape(levels))
        sums, found = np.cumsum(probs, -1)[(None,) * (len(shape) - probs.ndim)], np.zeros(shape, np.intp)
        for bit in reversed(range((states - 1).bit_length())):
            further = np.minimum(found + 2**bit, states - 1)
            found = np.where(np.take_along_axis(sums, further - 1, -1) <= levels, further, found)
        return found[..., 0]
    sums = probs @ np.tri(states)[:-1].T  # BLAS is quicker than cumsum
    return ((sums <= levels) @ np.ones(states - 1)).astype(np.intp)


def log_cosh(values: np.ndarray) -> np.ndarray:
    return np.logaddexp(values, -values) - np.log(2.0)
