"""A plain Kalman filter and smoother, in 60-digit decimals, so that its own rounding never shows."""

import math
from decimal import Decimal, localcontext

import numpy as np


def exact(array):
    return np.vectorize(lambda x: Decimal(float(x)), otypes=[object])(array)


def smoother(y, reads, noise, mean, cov, move, shake, offset=0.0):
    """The log likelihood, means and covariances. The smoother is de Jong's, which inverts no covariance.

    `y` is (T, P) with NaN for gaps, and `noise` holds variances. `move`, `shake` and `offset` may vary with time.
    """
    steps, size = len(y), len(mean)
    move, shake = (exact(np.broadcast_to(x, (steps, size, size))) for x in (move, shake))
    offset, reads, noise = (
        exact(np.broadcast_to(offset, (steps, size))),
        exact(reads),
        exact(noise * np.ones(len(reads))),
    )
    mean, cov, total, kept = exact(mean), exact(cov), 0.0, []
    with localcontext(prec=60):
        for t in range(steps):
            if t:
                mean, cov = move[t] @ mean + offset[t], move[t] @ cov @ move[t].T + shake[t]
            kept.append((mean, cov, []))
            for i in np.flatnonzero(~np.isnan(y[t])):
                link = cov @ reads[i]
                miss, variance = Decimal(float(y[t, i])) - reads[i] @ mean, reads[i] @ link + noise[i]
                total -= (math.log(2 * math.pi * float(variance)) + float(miss**2 / variance)) / 2
                mean, cov = mean + link * miss / variance, cov - np.outer(link, link) / variance
                kept[-1][2].append((reads[i], link / variance, miss, variance))
        r, n, means, covs = exact(np.zeros(size)), exact(np.zeros((size, size))), [], []
        for t, (mean, cov, readings) in reversed(list(enumerate(kept))):
            for row, gain, miss, variance in reversed(readings):
                rest = exact(np.eye(size)) - np.outer(gain, row)
                r, n = row * miss / variance + rest.T @ r, np.outer(row, row) / variance + rest.T @ n @ rest
            means.append(mean + cov @ r)
            covs.append(cov - cov @ n @ cov)
            r, n = move[t].T @ r, move[t].T @ n @ move[t]
    return total, np.array(means[::-1], dtype=float), np.array(covs[::-1], dtype=float)


def assert_smooths(mean, cov, expected, tolerance=1e-8):
    """In units of each coordinate's sd, but for the rounding of the mean itself."""
    _, means, covs = expected
    sd = np.sqrt(np.abs(np.diagonal(covs, 0, 1, 2)))
    sd = np.maximum(sd, 1e-6 * sd.max(0))
    assert (np.abs(mean.reshape(means.shape) - means) <= tolerance * sd + 1e-14 * np.abs(means).max(0)).all()
    assert (np.abs(cov.reshape(covs.shape) - covs) <= tolerance * sd[:, :, None] * sd[:, None, :]).all()
