"""An upper bound on E[log sum exp(x)] for a Gaussian vector x, exact to second order in its spread.

For any probabilities a, subtracting a'x inside the sum and using Jensen's inequality gives
log sum_k exp(mean_k + (e_k - a)' cov (e_k - a) / 2). That is convex in a, and least where a is the
softmax of those exponents. It extends the tilted bound of Knowles and Minka to a full covariance.
"""

import numpy as np

from . import linalg
from .special import softmax

_SETTLED = 1e-11
_NARROW = 0.3  # a total variance under which plain iteration beats Newton's method


def _bound(base: np.ndarray, cov: np.ndarray, tilt: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    pull = linalg.apply(cov, tilt)
    probs, normalizer = softmax(base - pull)
    return normalizer[:, 0] + 0.5 * np.einsum("nk,nk->n", tilt, pull), probs


def _curvature(probs: np.ndarray) -> np.ndarray:
    return probs[:, :, None] * (np.eye(probs.shape[1]) - probs[:, None, :])


def _minimized(base: np.ndarray, cov: np.ndarray, tilt: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The least bound (N,), and the softmax and the tilt (N, K) there."""
    value, probs = _bound(base, cov, tilt)
    wide, length = linalg.diagonal(cov).sum(1) > _NARROW, np.ones(len(base))
    rows = np.arange(len(base))
    for _ in range(200):
        step = probs[rows] - tilt[rows]
        unsettled = (np.einsum("nk,nk->n", step, step) > _SETTLED**2) & (length[rows] > _SETTLED)
        rows, step = rows[unsettled], step[unsettled]
        if not len(rows):
            break
        if (newton := wide[rows]).any():
            system = np.eye(base.shape[1]) + _curvature(probs[rows[newton]]) @ cov[rows[newton]]
            step[newton] = np.linalg.solve(system, step[newton, :, None])[..., 0]
        trial = tilt[rows] + length[rows, None] * step
        found, found_probs = _bound(base[rows], cov[rows], trial)
        better = found <= value[rows] + 1e-14 * (1 + np.abs(found))
        moved = rows[better]
        tilt[moved], value[moved], probs[moved] = trial[better], found[better], found_probs[better]
        length[rows] = np.where(better, np.minimum(4 * length[rows], 1.0), 0.25 * length[rows])
    return value, probs, tilt


def log_sum_exp(logits: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """From a mean (..., K) and covariance (..., K, K): the bound (...), and its derivatives by both."""
    mean, cov = logits
    size, shape = mean.shape[-1], np.broadcast_shapes(mean.shape[:-1], cov.shape[:-2])
    mean = np.broadcast_to(mean, (*shape, size)).reshape(-1, size)
    cov = np.broadcast_to(cov, (*shape, size, size)).reshape(-1, size, size)
    cov = cov - cov.mean(1, keepdims=True)  # a shift of all the logits plays no part, however vague it is
    cov -= cov.mean(2, keepdims=True)
    value, probs, tilt = _minimized(mean + 0.5 * linalg.diagonal(cov), cov, softmax(mean)[0])
    by_cov = 0.5 * (_curvature(probs) + linalg.outer(probs - tilt))
    return value.reshape(shape), (probs.reshape(*shape, size), by_cov.reshape(*shape, size, size))
