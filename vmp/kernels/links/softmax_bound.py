"""An upper bound on E[log sum exp(x)] for a Gaussian vector x, exact to second order in its spread.

For any probabilities a, subtracting a'x inside the sum and using Jensen's inequality gives
log sum_k exp(mean_k + (e_k - a)' cov (e_k - a) / 2). That is convex in a, and least where a is the
softmax of those exponents. It extends the tilted bound of Knowles and Minka to a full covariance.

Inside, the N elements lie along the last axis, so that every step runs along long rows.
"""

import numpy as np

from .. import device
from ..special import softmax
from . import softplus

_SETTLED = 1e-11
_NARROW = 0.3  # a total variance under which plain iteration beats Newton's method
_WIDE = 100.0  # and under which compiled, damped iteration is tried first


def _bound(base: np.ndarray, cov: np.ndarray, tilt: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    pull = np.einsum("ijn,jn->in", cov, tilt)
    probs, normalizer = softmax((base - pull).T)
    return normalizer[:, 0] + 0.5 * np.einsum("kn,kn->n", tilt, pull), probs.T


def _newton(probs: np.ndarray, cov: np.ndarray, gap: np.ndarray) -> np.ndarray:
    system = probs[:, None] * (cov - np.einsum("in,ijn->jn", probs, cov)) + np.eye(len(probs))[..., None]
    return np.linalg.solve(system.transpose(2, 0, 1), gap.T[..., None])[..., 0].T


def _minimized(base: np.ndarray, cov: np.ndarray, tilt: np.ndarray) -> list[np.ndarray]:
    """The least bound (N,), and the softmax and the tilt (K, N) there."""
    results = value, probs, tilt = [*_bound(base, cov, tilt), tilt]
    wide, length, rows = np.einsum("kkn->n", cov) > _NARROW, np.ones_like(value), np.arange(len(value))
    for remaining in reversed(range(200)):
        step = probs - tilt
        live = (np.einsum("kn,kn->n", step, step) > _SETTLED**2) & (length > _SETTLED) & (remaining > 0)
        if 2 * live.sum() <= len(rows):  # the settled ones are worth leaving behind
            if len(rows) == len(results[0]):
                results = [value, probs, tilt]
            else:
                for result, part in zip(results, (value, probs, tilt)):
                    result[..., rows] = part
            if not live.any():
                break
            arrays = base, cov, value, probs, tilt, wide, length, rows, step
            base, cov, value, probs, tilt, wide, length, rows, step = (x.take(live.nonzero()[0], -1) for x in arrays)
        if wide.any():
            step[:, wide] = _newton(probs[:, wide], cov[..., wide], step[:, wide])
        trial = tilt + length * step
        found, found_probs = _bound(base, cov, trial)
        better = found <= value + 1e-14 * (1 + np.abs(found))
        old, new = (value, probs, tilt), (found, found_probs, trial)
        value, probs, tilt = new if better.all() else (np.where(better, a, b) for a, b in zip(new, old))
        length = np.where(better, np.minimum(4 * length, 1.0), 0.25 * length)
    return results


def _of_two(mean: np.ndarray, cov: np.ndarray) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """Two logits need no bound: the sum is the first plus the softplus of their difference."""
    contrast = np.array([-1.0, 1.0])
    value, (slope, bend) = softplus((mean @ contrast, np.maximum(cov @ contrast @ contrast, 0.0)))
    by_cov = bend[..., None, None] * np.outer(contrast, contrast)
    return mean[..., 0] + value, (np.stack([1 - slope, slope], -1), by_cov)


def log_sum_exp(logits: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """From a mean (..., K) and covariance (..., K, K): the bound (...), and its derivatives by both."""
    mean, cov = logits
    if mean.shape[-1] == 2:
        return _of_two(mean, cov)
    size, shape = mean.shape[-1], np.broadcast_shapes(mean.shape[:-1], cov.shape[:-2])
    mean = np.broadcast_to(mean, (*shape, size)).reshape(-1, size).T
    cov = np.broadcast_to(cov, (*shape, size, size)).reshape(-1, size, size).transpose(1, 2, 0)
    value, probs, by_cov = (_fused if device.repays_compiling(cov, 32 * cov.size) else _by_arrays)(mean, cov)
    return value.reshape(shape), (probs.T.reshape(*shape, size), by_cov.transpose(2, 0, 1).reshape(*shape, size, size))


def _fused(mean: np.ndarray, cov: np.ndarray, widest: float = _NARROW) -> tuple[np.ndarray, ...]:
    """Wide elements take more steps, so they are gathered, and hold up no narrow ones."""
    from ..compiled import read_only
    from .softmax_loop import iterated

    results = iterated(read_only(mean), read_only(cov), widest, _SETTLED)
    if len(wide := np.flatnonzero(np.isnan(results[0]))):
        left = mean.take(wide, -1), cov.take(wide, -1)
        for result, part in zip(results, _fused(*left, _WIDE) if widest < _WIDE else _by_arrays(*left)):
            result[..., wide] = part
    return results


def _by_arrays(mean: np.ndarray, cov: np.ndarray) -> tuple[np.ndarray, ...]:
    mean, cov, size = mean.copy(), cov.copy(), len(mean)
    cov -= cov.mean(0)  # a shift of all the logits plays no part, however vague it is
    cov -= cov.mean(1, keepdims=True)
    value, probs, tilt = _minimized(mean + 0.5 * np.einsum("kkn->kn", cov), cov, softmax(mean.T)[0].T)
    by_cov = 0.5 * probs[:, None] * (np.eye(size)[..., None] - probs) + 0.5 * (probs - tilt)[:, None] * (probs - tilt)
    return value, probs, by_cov
