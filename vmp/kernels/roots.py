"""Square roots of covariance matrices that may be singular."""

from typing import NamedTuple

import numpy as np

from . import linalg

_ROUNDING = 1e-15  # of a variance; times the order, it is the least share that counts as noise


class Root(NamedTuple):
    """A Gaussian vector as `root @ w`, for standard normals w. A column of `root` that is not needed is zero.

    `whitener` gives w back, and `log_volume` (...) is the log of that map's Jacobian: at full rank, half the
    covariance's log determinant.
    """

    root: np.ndarray
    whitener: np.ndarray
    log_volume: np.ndarray

    @property
    def used(self) -> np.ndarray:
        """(..., D): which columns are not zero."""
        return np.asarray(self.root.any(-2))


def square_root(covariances: np.ndarray) -> Root:
    """Of (..., D, D), by Cholesky's method with pivoting. It works on correlations, so units do not affect the rank."""
    order, variances = covariances.shape[-1], linalg.diagonal(covariances)
    scale, eye = np.sqrt(np.where(variances > 0, variances, 1.0)), np.eye(order)
    rest = np.where(eye, 1.0, np.clip(covariances / linalg.outer(scale), -1, 1)) * linalg.outer(variances > 0)
    root, filler = np.zeros((2, *rest.shape))
    log_volume, waiting = np.zeros(rest.shape[:-2]), np.ones(variances.shape)
    for column in range(order):
        chosen = eye[np.where(waiting, linalg.diagonal(rest), -np.inf).argmax(-1)]
        values = np.einsum("...ij,...j->...i", rest, chosen) * waiting
        pivot = np.vecdot(values, chosen)
        used = pivot > _ROUNDING * order
        pivot = np.sqrt(np.where(used, pivot, 1.0))
        root[..., column] = values * (used / pivot)[..., None]
        filler[..., column] = chosen * ~used[..., None]
        log_volume += used * np.log(pivot * np.vecdot(scale, chosen))
        rest, waiting = rest - linalg.outer(root[..., column]), waiting - chosen
    whitener = np.linalg.inv(root + filler) * root.any(-2)[..., None]
    return Root(scale[..., None] * root, whitener / scale[..., None, :], log_volume)


def is_singular(covariances: np.ndarray) -> bool:
    """Whether any of (..., D, D) is singular to float64. An inverse rules that out sooner than a root does."""
    inflation = linalg.diagonal(linalg.invert(covariances)[0]) * linalg.diagonal(covariances)
    return not (inflation < 1e12).all() and not square_root(covariances).used.all()
