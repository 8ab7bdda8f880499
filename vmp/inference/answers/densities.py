"""Log densities with missing entries left out, and the missing coordinates of a vector given the others."""

import math
from typing import Any

import numpy as np
from scipy.special import gammaln

from ...engine.clamped import PartlyObserved
from ...families.base import sum_last
from ...families.categorical import DiscreteBelief
from ...families.correlated import CorrelatedGaussian
from ...families.gaussian import DiagonalGaussian, FullGaussian
from ...families.student import CorrelatedStudent, Student
from ...graph.arrays import require_memory
from ...kernels import linalg
from ...kernels.special import LOG_2PI
from ...kernels.tensors import SMALL
from ...kernels.threads import parallel_map, split


def log_density(law: Any, values: np.ndarray) -> np.ndarray:
    """(..., *plates, *value) to (..., *plates), for any `Summary`. An entry that is NaN is integrated out."""
    own = len(law.family.shape)
    if hasattr(law, "log_density_of_seen"):
        return law.log_density_of_seen(values)
    if isinstance(law, PartlyObserved):
        return log_density(law.belief, np.where(law.free, values, np.nan))
    missing = np.isnan(values)
    if isinstance(law, CorrelatedGaussian):
        law = law.full() if own else DiagonalGaussian(law.family, law.location, law.var)
    if isinstance(law, FullGaussian | CorrelatedStudent):
        return _partly_seen(law, values)[0] if missing.any() else _correlated(law, values)
    if isinstance(law, DiagonalGaussian | Student):
        return _uncorrelated(law, values, missing)
    with np.errstate(all="ignore"):
        if law.family.support.ndim:
            inside = law.family.support.contains(np.where(missing, law.family.example, values))
            return np.where(sum_last(missing, own), 0.0, np.where(inside, law.log_density(values), -np.inf))
        return sum_last(np.where(missing, 0.0, _elementwise(law, values)), own)


def _elementwise(law: Any, values: np.ndarray) -> np.ndarray:
    if not isinstance(law, DiscreteBelief):
        frozen = law.coordinates()
        return frozen.logpmf(values) if hasattr(frozen.dist, "pmf") else frozen.logpdf(values)
    inside, table = law.family.support.contains(values), law.log_probs
    states = np.where(inside, values, 0).astype(np.intp)[..., None]
    ndim = max(states.ndim, table.ndim)
    chosen = np.take_along_axis(table[(None,) * (ndim - table.ndim)], states[(None,) * (ndim - states.ndim)], -1)[
        ..., 0
    ]
    return np.where(inside & (chosen > -1e90), chosen, -np.inf)


def _radial(squares: np.ndarray, logdet: Any, count: Any, df: Any) -> np.ndarray:
    """A Gaussian's (with no `df`) or Student's log density in `count` dimensions. `squares` are distances."""
    if df is None:
        return -0.5 * (squares + (logdet + count * LOG_2PI))
    half = 0.5 * (df + count)
    constant = gammaln(half) - gammaln(0.5 * df) - 0.5 * (count * np.log(np.pi * df) + logdet)
    logs = np.log1p(squares * (1 / df))
    return constant - half * logs


def _uncorrelated(law: Any, values: np.ndarray, missing: np.ndarray) -> np.ndarray:
    own, df = len(law.family.shape), getattr(law, "df", None)
    variance = law.variance if df is None else law.scale**2
    count = np.ones(law.family.shape)
    if missing.any():
        values, variance, count = (
            np.where(missing, law.location, values),
            np.where(missing, 1.0, variance),
            1.0 * ~missing,
        )
    squares, logs = (values - law.location) ** 2 / variance, np.log(variance)
    if own and df is not None and df.shape[-own:] != law.family.shape:  # the coordinates share one precision
        totals = (sum_last(part, own) for part in (squares, logs * count, count))
        return _radial(*totals, df.reshape(df.shape[:-own]))  # type: ignore[call-arg]
    return sum_last(_radial(squares, logs, count, df), own)


def _parts(law: Any) -> tuple[np.ndarray, np.ndarray, Any]:
    """The centre (..., D), the matrix (..., D, D) and the degrees of freedom (...), if any."""
    if isinstance(law, FullGaussian):
        return law.family.flat(law.location), law.covariance, None
    return law.family.flat(law.location), law.matrix, law.params["df"]


def _correlated(law: Any, values: np.ndarray) -> np.ndarray:
    (centre, matrix, df), points = _parts(law), law.family.flat(values)
    roots = np.linalg.cholesky(matrix)
    whiten, logdet = np.linalg.inv(roots), 2 * np.log(linalg.diagonal(roots)).sum(-1)
    batch, order = np.broadcast_shapes(centre.shape[:-1], logdet.shape, np.shape(df)), points.shape[-1]
    shape = np.broadcast_shapes(batch, points.shape[:-1])
    count, rows = math.prod(batch), points.reshape(-1, order)
    if not batch or count != batch[0] or len(batch) != len(shape) or count * len(rows) != math.prod(shape):
        white = np.einsum("...ij,...j->...i", whiten, points - centre)
        return _radial(np.einsum("...i,...i->...", white, white), logdet, order, df)

    # Every row against each of a few laws: one matrix product for each tile of rows.
    def flat(array: Any, *own: int) -> np.ndarray:
        return np.broadcast_to(array, batch + own).reshape(count, *own)

    centre, whiten, logdet = flat(centre, order), flat(whiten, order, order), flat(logdet)[:, None]
    origin, df = centre[0], None if df is None else flat(df)[:, None]
    stacked = np.concatenate([whiten, whiten @ (origin - centre)[..., None]], -1).reshape(-1, order + 1)
    result = np.empty((count, len(rows)))

    def run(tile: slice) -> None:
        padded = np.ones((tile.stop - tile.start, order + 1))
        np.subtract(rows[tile], origin, out=padded[:, :-1])
        white = (stacked @ padded.T).reshape(count, order, -1)
        result[:, tile] = _radial(np.einsum("kin,kin->kn", white, white), logdet, order, df)

    length = max(256, SMALL // max(len(stacked) // 4, 2 * count))
    parallel_map(run, split(len(rows), -(-len(rows) // length)))
    return result.reshape(shape)


def _partly_seen(law: Any, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The log density of what is seen, the inverse of its matrix, its offset from the centre, and its distance."""
    (centre, matrix, df), points = _parts(law), law.family.flat(values)
    seen = ~np.isnan(points)
    require_memory(4 * math.prod(np.broadcast_shapes(matrix.shape, seen[..., None].shape)), "partly missing vectors")
    both = linalg.outer(seen)
    inverse, logdet = linalg.invert(np.where(both, matrix, np.eye(seen.shape[-1])))
    offset = np.where(seen, points - centre, 0.0)
    squares = np.einsum("...i,...ij,...j->...", offset, inverse, offset)
    return _radial(squares, logdet, seen.sum(-1), df), inverse * both, offset, squares


def given_seen(law: Any, values: np.ndarray) -> Any:
    """The law with each missing coordinate conditioned on those seen in its vector. Those keep their marginals."""
    if hasattr(law, "given_seen"):
        return law.given_seen(values)
    if not isinstance(law, FullGaussian | CorrelatedStudent):
        return law
    family, (centre, matrix, df) = law.family, _parts(law)
    missing = np.isnan(family.flat(values))
    _, inverse, offset, squares = _partly_seen(law, values)
    gain = matrix @ inverse
    centre = family.unflat(centre + missing * np.einsum("...ij,...j->...i", gain, offset))
    rest = (matrix - gain @ matrix) * linalg.outer(missing)
    if df is None:
        return full_gaussian(family, centre, rest + matrix * linalg.outer(~missing))
    learned = df + (~missing).sum(-1) * missing.any(-1)
    matrix = rest * ((df + squares) / learned)[..., None, None] + matrix * linalg.outer(~missing)
    return Student.correlated(family, learned[..., None], centre, matrix)


def full_gaussian(family: Any, location: np.ndarray, covariance: np.ndarray) -> FullGaussian:
    precision, logdet = linalg.invert(covariance)
    return FullGaussian(family, location, covariance, precision, -logdet)
