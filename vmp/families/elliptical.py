"""What the Gaussian and Student's t share: a log density with missing entries left out, and conditionals."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln

from ..kernels import linalg
from ..kernels.memory import require_memory
from ..kernels.special import LOG_2PI
from .base import Shape, sum_last

_COMPILED = 2**19  # operations that repay loading the compiled kernel


def _radial(squares: np.ndarray, logdet: Any, count: Any, df: Any) -> np.ndarray:
    """A Gaussian's (with no `df`) or Student's log density in `count` dimensions. `squares` are distances."""
    if df is None:
        return -0.5 * (squares + (logdet + count * LOG_2PI))
    half = 0.5 * (df + count)
    constant = gammaln(half) - gammaln(0.5 * df) - 0.5 * (count * np.log(np.pi * df) + logdet)
    return constant - half * np.log1p(squares * (1 / df))


def uncorrelated(
    values: np.ndarray, shape: Shape, location: np.ndarray, variance: np.ndarray, df: np.ndarray | None = None
) -> np.ndarray:
    """`log_density_of_seen`, for values of this `shape`. With `df`, the `variance` is the square of a t's scale."""
    own, count, missing = len(shape), np.ones(shape), np.isnan(values)
    if missing.any():
        values, variance = np.where(missing, location, values), np.where(missing, 1.0, variance)
        count = 1.0 * ~missing
    squares, logs = (values - location) ** 2 / variance, np.log(variance)
    if own and df is not None and df.shape[-own:] != shape:  # the coordinates share one precision
        squares, logs, count = (sum_last(part, own) for part in (squares, logs * count, count))
        return _radial(squares, logs, count, df.reshape(df.shape[:-own]))
    return sum_last(_radial(squares, logs, count, df), own)


class _Seen(NamedTuple):
    """Of the coordinates that are seen. The arrays are zero at the others."""

    inverse: np.ndarray  # of their matrix
    logdet: np.ndarray
    offset: np.ndarray  # from the centre
    squares: np.ndarray


class Ellipsoid:
    """Correlated coordinates: a `centre` (..., D), a `matrix` (..., D, D) and, for a t, degrees of freedom (...)."""

    def __init__(self, centre: np.ndarray, matrix: np.ndarray, df: np.ndarray | None = None) -> None:
        self.centre, self.matrix, self.df = centre, matrix, df

    @cached_property
    def _whitening(self) -> tuple[np.ndarray, np.ndarray]:
        roots = np.linalg.cholesky(self.matrix)
        return np.linalg.inv(roots), 2 * np.log(linalg.diagonal(roots)).sum(-1)

    def _seen(self, points: np.ndarray, seen: np.ndarray) -> _Seen:
        shape = np.broadcast_shapes(self.matrix.shape, seen[..., None].shape)
        require_memory(4 * math.prod(shape), "partly missing vectors")
        both = linalg.outer(seen)
        inverse, logdet = linalg.invert(np.where(both, self.matrix, np.eye(seen.shape[-1])))
        offset = np.where(seen, points - self.centre, 0.0)
        return _Seen(inverse * both, logdet, offset, np.einsum("...i,...ij,...j->...", offset, inverse, offset))

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """(..., D) to (...). A coordinate that is NaN is integrated out."""
        if (seen := ~np.isnan(points)).all():
            whiteners, logdet = self._whitening
            return _radial(_squared_distances(points, self.centre, whiteners), logdet, points.shape[-1], self.df)
        part = self._seen(points, seen)
        return _radial(part.squares, part.logdet, seen.sum(-1), self.df)

    def given(self, points: np.ndarray) -> "Ellipsoid":
        """With each coordinate that is NaN conditioned on those seen. Those keep their marginals."""
        missing, matrix = np.isnan(points), self.matrix
        part = self._seen(points, ~missing)
        gain = matrix @ part.inverse
        centre = self.centre + missing * np.einsum("...ij,...j->...i", gain, part.offset)
        rest, kept = (matrix - gain @ matrix) * linalg.outer(missing), matrix * linalg.outer(~missing)
        if self.df is None:
            return Ellipsoid(centre, rest + kept)
        df = self.df + (~missing).sum(-1) * missing.any(-1)
        return Ellipsoid(centre, rest * ((self.df + part.squares) / df)[..., None, None] + kept, df)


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
