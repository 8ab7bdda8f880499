"""Draws from q, moved so that they have the corrected covariance and stay inside their supports."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import special

from ...families import Beta, Gamma, Gaussian, Wishart
from ...families.base import with_ndim
from ...families.partly_observed import PartlyObserved
from ...families.widened import beta_shapes
from ...graph.nodes import Variable
from ...kernels import linalg
from ..beliefs import Draws
from .shifts import Corrections, Shift

_FAR = 8.0  # sds
_GRID = np.linspace(-_FAR, _FAR, 257)


def offsets(corrections: Corrections, variables: Iterable[Variable], n: int, noise: np.random.Generator) -> Draws:
    """(n, *plates, *value) for each corrected variable: joint Gaussian draws with the covariance that is added."""
    corrected = [x for x in variables if x.name in corrections.shifts]
    directions = corrections.directions(corrected)
    shared = noise.standard_normal((n, max(map(len, directions.values()), default=0)))
    return {x: np.tensordot(shared, directions[x], 1) if x in directions else np.zeros(()) for x in corrected}


def moved(own: Any, shift: Shift, values: np.ndarray, offset: np.ndarray) -> np.ndarray:
    """Draws (n, *plates, *value) from q's marginal `own`, with what is removed of their spread replaced by `offset`."""
    family, mean, var = own.family, own.mean, np.broadcast_to(own.var, shift.var.shape)
    with np.errstate(all="ignore"):
        kept, changed = np.sqrt(shift.kept(var)), np.isfinite(var) & (var > 0)
        if isinstance(family, Gaussian):
            deviations = values - mean
            new = mean + (deviations * np.sqrt(shift.var / var) if shift.stretched else kept * deviations + offset)
        elif isinstance(family, Wishart):
            belief = own.belief if isinstance(own, PartlyObserved) else own
            new = _matrices(belief, shift, kept, kept * (values - belief.mean) + offset)
            changed = changed & shift.added.any((0, -2, -1), keepdims=True).squeeze(0)
        else:
            # An entry that was observed has infinite shapes, over which SciPy takes a millisecond for each draw.
            var, wider = (np.where(changed, x, np.nan) for x in (var, shift.var))
            scores = offset + (kept * np.sqrt(var) * _scores(family, mean, var, values) if kept.max() > 0.01 else 0.0)
            new = _quantiles(family, mean, wider, scores / np.sqrt(kept**2 * var + (shift.added**2).sum(0)))
            changed = changed & shift.added.any(0)
        values = np.where(changed, new, values)
    return values if isinstance(family, Gaussian | Gamma | Beta | Wishart) else values / values.sum(-1, keepdims=True)


def _scores(family: Any, mean: np.ndarray, var: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The normal scores of positive numbers or of proportions, for a Gaussian copula."""
    if isinstance(family, Gamma):
        levels = special.gammainc(mean**2 / var, values * (mean / var))
    else:
        levels = special.betainc(*beta_shapes(mean, var), values)
    return np.clip(special.ndtri(levels), -_FAR, _FAR)


def _quantiles(family: Any, mean: np.ndarray, var: np.ndarray, scores: np.ndarray) -> np.ndarray:
    scores = np.clip(scores, -_FAR, _FAR)
    if isinstance(family, Gamma) and len(scores) > 4 * len(_GRID) and np.ndim(var) < scores.ndim:
        return _from_table(mean, var, scores)
    levels = special.ndtr(scores)
    if isinstance(family, Gamma):
        return np.maximum(special.gammaincinv(mean**2 / var, levels) * (var / mean), 1e-300)
    return np.clip(special.betaincinv(*beta_shapes(mean, var), levels), 1e-300, 1 - 1e-16)


def _from_table(mean: np.ndarray, var: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Many draws of each Gamma. The log of a quantile is nearly linear in its score, and inverting is slow."""
    shape = np.broadcast_to(mean**2 / var, scores.shape[1:])
    table = np.log(np.maximum(special.gammaincinv(shape, with_ndim(special.ndtr(_GRID), scores.ndim)), 1e-300))
    places = np.nan_to_num((scores + _FAR) / (_GRID[1] - _GRID[0]))
    below = np.minimum(places.astype(np.intp), len(_GRID) - 2)
    low, high = (np.take_along_axis(table, x, 0) for x in (below, below + 1))
    return np.maximum(np.exp(low + (places - below) * (high - low)) * (var / mean), 1e-300)


def _matrices(own: Any, shift: Shift, kept: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    """Positive definite matrices that follow the deviations to first order, by Bartlett's decomposition."""
    root, eye = np.linalg.cholesky(own.mean), np.eye(own.family.order)
    inverse = np.linalg.inv(root)
    white = inverse @ deviations @ inverse.mT
    var = ((inverse @ shift.added @ inverse.mT) ** 2).sum(0) + kept**2 * (1 + eye) / own.df[..., None, None]
    below, diagonal = np.tril(var, -1), linalg.diagonal(var)
    mean = np.maximum(1 - below.sum(-1), 0.05)
    spread = np.clip(diagonal - 2 * (below**2).sum(-1), 0.05 * diagonal, mean**2)
    lengths = np.sqrt(_quantiles(Gamma(), mean, spread, linalg.diagonal(white) / np.sqrt(diagonal)))
    triangle = root @ (np.tril(white, -1) + lengths[..., None] * eye)
    return triangle @ triangle.mT
