"""Log densities with missing entries left out, and the missing coordinates of a vector given the others."""

import math
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from scipy.special import gammaln

from ..kernels import linalg
from ..kernels.memory import require_memory
from ..kernels.special import LOG_2PI
from .base import sum_last
from .categorical import DiscreteBelief
from .correlated import CorrelatedGaussian
from .gamma import TiltedGammaBelief
from .gaussian import DiagonalGaussian, FullGaussian
from .partly_observed import PartlyObserved
from .student import CorrelatedStudent, Student

_COMPILED = 2**19  # operations that repay loading the compiled kernel
_whitened = WeakKeyDictionary[
    Any, tuple[np.ndarray, np.ndarray]
]()  # so that a distribution that is kept is factorised once


def log_density(distribution: Any, values: np.ndarray) -> np.ndarray:
    """(..., *plates, *value) to (..., *plates), for any `Summary`. An entry that is NaN is integrated out."""
    own = len(distribution.family.shape)
    if hasattr(distribution, "log_density_of_seen"):
        return distribution.log_density_of_seen(values)
    if isinstance(distribution, PartlyObserved):
        return log_density(distribution.belief, np.where(distribution.free, values, np.nan))
    missing = np.isnan(values)
    if isinstance(distribution, CorrelatedGaussian):
        distribution = (
            distribution.full()
            if own
            else DiagonalGaussian(distribution.family, distribution.location, distribution.var)
        )
    if isinstance(distribution, FullGaussian | CorrelatedStudent):
        return _partly_seen(distribution, values)[0] if missing.any() else _correlated(distribution, values)
    if isinstance(distribution, DiagonalGaussian | Student):
        return _uncorrelated(distribution, values, missing)
    with np.errstate(all="ignore"):
        if isinstance(distribution, TiltedGammaBelief):  # SciPy has none
            logs = np.where(sum_last(~(values > 0), own), -np.inf, distribution.log_density(values))
            return np.where(sum_last(missing, own), 0.0, logs)
        if distribution.family.support.ndim:
            inside = distribution.family.support.contains(np.where(missing, distribution.family.example, values))
            return np.where(sum_last(missing, own), 0.0, np.where(inside, distribution.log_density(values), -np.inf))
        return sum_last(np.where(missing, 0.0, _elementwise(distribution, values)), own)


def _elementwise(distribution: Any, values: np.ndarray) -> np.ndarray:
    if not isinstance(distribution, DiscreteBelief):
        frozen = distribution.coordinates()
        return frozen.logpmf(values) if hasattr(frozen.dist, "pmf") else frozen.logpdf(values)
    inside, table = distribution.family.support.contains(values), distribution.log_probs
    states = np.where(inside, values, 0).astype(np.intp)[..., None]
    extra = states.ndim - table.ndim
    chosen = np.take_along_axis(table[(None,) * extra], states[(None,) * -extra], -1)[..., 0]
    return np.where(inside & (chosen > -1e90), chosen, -np.inf)


def _radial(squares: np.ndarray, logdet: Any, count: Any, df: Any) -> np.ndarray:
    """A Gaussian's (with no `df`) or Student's log density in `count` dimensions. `squares` are distances."""
    if df is None:
        return -0.5 * (squares + (logdet + count * LOG_2PI))
    half = 0.5 * (df + count)
    constant = gammaln(half) - gammaln(0.5 * df) - 0.5 * (count * np.log(np.pi * df) + logdet)
    return constant - half * np.log1p(squares * (1 / df))


def _uncorrelated(distribution: Any, values: np.ndarray, missing: np.ndarray) -> np.ndarray:
    own, df = len(distribution.family.shape), getattr(distribution, "df", None)
    variance = distribution.variance if df is None else distribution.scale**2
    count = np.ones(distribution.family.shape)
    if missing.any():
        values, variance = np.where(missing, distribution.location, values), np.where(missing, 1.0, variance)
        count = 1.0 * ~missing
    squares, logs = (values - distribution.location) ** 2 / variance, np.log(variance)
    if own and df is not None and df.shape[-own:] != distribution.family.shape:  # the coordinates share one precision
        squares, logs, count = (sum_last(part, own) for part in (squares, logs * count, count))
        return _radial(squares, logs, count, df.reshape(df.shape[:-own]))
    return sum_last(_radial(squares, logs, count, df), own)


def _parts(distribution: Any) -> tuple[np.ndarray, np.ndarray, Any]:
    """The centre (..., D), the matrix (..., D, D) and the degrees of freedom (...), if any."""
    centre = distribution.family.flat(distribution.location)
    return (
        (centre, distribution.covariance, None)
        if isinstance(distribution, FullGaussian)
        else (centre, distribution.matrix, distribution.params["df"])
    )


def _correlated(distribution: Any, values: np.ndarray) -> np.ndarray:
    (centre, matrix, df), points = _parts(distribution), distribution.family.flat(values)
    if distribution not in _whitened:
        roots = np.linalg.cholesky(matrix)
        _whitened[distribution] = np.linalg.inv(roots), 2 * np.log(linalg.diagonal(roots)).sum(-1)
    whiteners, logdet = _whitened[distribution]
    return _radial(_squared_distances(points, centre, whiteners), logdet, points.shape[-1], df)


def _squared_distances(points: np.ndarray, centres: np.ndarray, whiteners: np.ndarray) -> np.ndarray:
    """Of points (..., D) from centres (..., D), under lower triangles (..., D, D). All three broadcast."""
    order, distributions = points.shape[-1], np.broadcast(centres[..., 0], whiteners[..., 0, 0])
    if distributions.size * points.size * (order + 4) >= _COMPILED:
        spanned = len(np.trim_zeros(np.subtract(points.shape[:-1], 1), "f"))
        if math.prod(distributions.shape[::-1][:spanned]) == 1:  # every point meets every distribution
            from ..kernels.distances import squared_distances

            centres = np.broadcast_to(centres, (*distributions.shape, order)).reshape(-1, order)
            whiteners = np.broadcast_to(whiteners, (*distributions.shape, order, order)).reshape(-1, order, order)
            squares = squared_distances(points.reshape(-1, order), centres, whiteners)
            return squares.reshape(np.broadcast_shapes(distributions.shape, points.shape[:-1]))
    white = np.einsum("...ij,...j->...i", whiteners, points - centres)
    return np.einsum("...i,...i->...", white, white)


def _partly_seen(distribution: Any, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The log density of what is seen, the inverse of its matrix, its offset from the centre, and its distance."""
    (centre, matrix, df), points = _parts(distribution), distribution.family.flat(values)
    seen = ~np.isnan(points)
    require_memory(4 * math.prod(np.broadcast_shapes(matrix.shape, seen[..., None].shape)), "partly missing vectors")
    both = linalg.outer(seen)
    inverse, logdet = linalg.invert(np.where(both, matrix, np.eye(seen.shape[-1])))
    offset = np.where(seen, points - centre, 0.0)
    squares = np.einsum("...i,...ij,...j->...", offset, inverse, offset)
    return _radial(squares, logdet, seen.sum(-1), df), inverse * both, offset, squares


def given_seen(distribution: Any, values: np.ndarray) -> Any:
    """With each missing coordinate conditioned on those seen in its vector. Those keep their marginals."""
    if hasattr(distribution, "given_seen"):
        return distribution.given_seen(values)
    if not isinstance(distribution, FullGaussian | CorrelatedStudent):
        return distribution
    family, (centre, matrix, df) = distribution.family, _parts(distribution)
    missing = np.isnan(family.flat(values))
    _, inverse, offset, squares = _partly_seen(distribution, values)
    gain = matrix @ inverse
    centre = family.unflat(centre + missing * np.einsum("...ij,...j->...i", gain, offset))
    rest = (matrix - gain @ matrix) * linalg.outer(missing)
    if df is None:
        return full_gaussian(family, centre, rest + matrix * linalg.outer(~missing))
    learned = df + (~missing).sum(-1) * missing.any(-1)
    matrix = rest * ((df + squares) / learned)[..., None, None] + matrix * linalg.outer(~missing)
    return Student.correlated(family, learned[..., None], centre, matrix)


def full_gaussian(family: Any, location: np.ndarray, cov: np.ndarray) -> FullGaussian:
    inverse, logdet = linalg.invert(cov)
    return FullGaussian(family, location, cov, inverse, -logdet)
