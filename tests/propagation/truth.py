"""Posteriors of a few parameters by importance sampling, with nothing of vmp in them."""

import numpy as np
from scipy import special, stats


def posterior(log_joint, start, draws=2**15):
    """The means, the sds and the log evidence. `log_joint` takes (draws, parameters).

    The proposal is a Student's t on Sobol points, which is fitted to its own weighted draws a few times.
    """
    mean, cov, size = np.array(start, float), np.eye(len(start)), len(start)
    points = stats.qmc.Sobol(size + 1, seed=0).random(draws).clip(1e-12, 1 - 1e-12)
    noise = special.ndtri(points[:, 1:]) / np.sqrt(special.chdtri(6, points[:, :1]) / 6)
    for count in (*[2**11] * 6, draws):
        values = mean + noise[:count] @ np.linalg.cholesky(cov).T
        with np.errstate(all="ignore"):
            logs = np.nan_to_num(log_joint(values), nan=-np.inf) - stats.multivariate_t(mean, cov, 6).logpdf(values)
        weights, wide = special.softmax(logs), cov
        mean, cov = weights @ values, np.atleast_2d(np.cov(values.T, aweights=weights, ddof=0))
        found, cov = cov, cov + 0.1 * wide
    assert 1 / (weights**2).sum() > 0.05 * draws
    return mean, np.sqrt(found.diagonal()), special.logsumexp(logs) - np.log(draws)


def errors(fit, names, truth):
    """The largest error of a mean in sds, that of an sd as a share, and that of the log evidence."""
    mean, sd = (np.concatenate([np.ravel(getattr(fit[name], x)) for name in names]) for x in ("mean", "sd"))
    return abs((mean - truth[0]) / truth[1]).max(), abs(sd / truth[1] - 1).max(), abs(fit.log_evidence - truth[2])
