"""The data's own units, for priors under which neither units nor offsets change a fit."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ...kernels.contraction.tensors import cut, scattered

FAR = 1e4  # sds from zero; beyond that, rounding blurs an intercept at zero with a covariate's effect
_RARE = 0.01  # of the rows
_BLOCK = 1 << 16  # entries read at a time, so that no copy of the data is made


# The units that a prior may be in. From 0 on, they are those of the covariates' weights.
CENTRE_UNIT, REACH_UNIT, SPREAD_UNIT, NOISE_UNIT, NO_UNIT = range(-5, 0)


class Units(NamedTuple):
    """Where each column lies, and how widely."""

    centre: np.ndarray
    scale: np.ndarray


def units(values: Any, unvaried: float = 1.0) -> Units:
    """The mean and sd along the first axis, of the entries that are not NaN.

    A column that does not vary has the scale `unvaried`, and one with no entries also has the centre 0.
    """
    if sparse.issparse(values):
        return _sparse_units(sparse.csr_array(values), unvaried)
    flat = values.reshape(len(values), math.prod(values.shape[1:]))
    # Measured from one of its own entries, a column far from zero keeps its digits, and a constant one is zero.
    lazy = not isinstance(flat, np.ndarray)  # a Dask array, which is read a chunk at a time
    head = np.asarray(flat[: 1 + _BLOCK // max(flat.shape[1], 1)]) if lazy else flat
    origin = head[0] if len(head) and np.isfinite(head[0]).all() else np.fmax.reduce(head, initial=-np.inf)
    origin = np.where(np.isfinite(origin), origin, 0.0)
    if lazy:
        sums = flat.rechunk({1: -1}).map_blocks(partial(_sums, origin), chunks=(3, flat.shape[1]), dtype=float)
        count, total, squares = np.asarray(sums).reshape(-1, 3, flat.shape[1]).sum(0)
    else:
        step = 1 + _BLOCK // max(flat.shape[1], 1)
        blocks = (_sums(origin, flat[i : i + step]) for i in range(step, len(flat), step))
        count, total, squares = sum(blocks, _sums(origin, flat[:step]))
    with np.errstate(all="ignore"):
        mean, mean_square = np.array([total, squares]) / np.maximum(count, 1)
        scale = np.sqrt(np.where(mean_square > mean**2, mean_square - mean**2, unvaried**2))
    return Units((origin + mean).reshape(values.shape[1:]), scale.reshape(values.shape[1:]))


def _sums(origin: np.ndarray, block: np.ndarray) -> Any:
    """(3, columns): the powers 0, 1 and 2 of the entries that are seen, less the origin."""
    with np.errstate(all="ignore"):
        moved, count = np.asarray(block) - origin, np.full(len(origin), len(block))
        if not math.isfinite((total := np.einsum("nc->c", moved)).sum()):
            moved[~(seen := np.isfinite(moved))] = 0
            count, total = seen.sum(0), np.einsum("nc->c", moved)
        return np.array([count, total, np.einsum("nc,nc->c", moved, moved)])


def rarity(values: Any, inputs: Units) -> np.ndarray:
    """For each column, how many of its sds make its unit: 1, unless it is zero in over 99% of the rows.

    The indicator of a rare level has so small an sd that a prior for each sd would allow log odds in the thousands.
    """
    rows, width = values.shape
    shares = np.ones(width)
    if sparse.issparse(values):
        shares = np.ones(rows) @ sparse.csr_array(
            (1.0 * (values.data != 0), values.indices, values.indptr), (rows, width)
        )
        shares /= max(rows, 1)
    elif len(suspects := np.flatnonzero(inputs.centre**2 < 2 * _RARE * inputs.scale**2)) and rows * _RARE > 1:
        sample = np.asarray(values[:: 1 + rows // 256])[:, suspects]
        suspects = suspects[np.count_nonzero(sample, 0) < 0.5 * len(sample)]
        shares[suspects] = np.asarray((values[:, suspects] != 0).mean(0)) if len(suspects) else 1.0
    return np.sqrt(_RARE / np.where(shares > 0, np.minimum(shares, _RARE), _RARE))


def _sparse_units(values: sparse.csr_array, unvaried: float) -> Units:
    (rows, width), columns = values.shape, values.indices
    shares = np.full(rows, 1 / max(rows, 1))
    centre = shares @ values
    variance = shares @ sparse.csr_array((values.data**2, columns, values.indptr), values.shape) - centre**2
    if (variance < 1e-4 * centre**2).any():  # a column far from zero has lost its digits
        centre, zeros = np.bincount(columns, values.data, width) / rows, rows - np.bincount(columns, minlength=width)
        variance = (np.bincount(columns, (values.data - centre[columns]) ** 2, width) + zeros * centre**2) / rows
    return Units(centre, np.sqrt(np.where(variance > 1e-28 * centre**2, variance, unvaried**2)))


def signature(argument: Any) -> Any:
    """What tells a prior's argument from another: its values, or the name of the data that holds them."""
    return getattr(argument, "name", None) or getattr(argument, "values", None)


def robust_sd(response: np.ndarray) -> Any:
    """From the median absolute deviation, which a few wild values do not move."""
    seen = response[np.isfinite(response)]
    return (1.4826 * np.median(np.abs(seen - np.median(seen))) if len(seen) else 0.0) or units(response).scale


def unexplained(columns: Any, response: np.ndarray) -> np.ndarray:
    """The sd of the least-squares residuals of some thousands of rows; that of the response if too few show it."""
    rows, width = np.flatnonzero(np.isfinite(response)), 0 if columns is None else columns.shape[1]
    if not len(rows) > 2 * (width + 1) > 2:
        return units(response).scale
    if len(rows) > (enough := 5000 + 10 * width):
        rows = rows[scattered(len(rows), enough)]
    columns, response = cut(columns, 0, rows), response[rows]
    response = response - response.mean()
    centre, scale = units(columns := columns if sparse.issparse(columns) else np.asarray(columns))
    if not sparse.issparse(columns):
        columns, centre = columns - centre, 0 * centre
    gram = (columns.T @ columns / len(rows) - np.outer(centre, centre)) / np.outer(scale, scale)
    weights = np.linalg.solve(gram + 1e-10 * np.eye(width), response @ columns / len(rows) / scale) / scale
    return units(response - columns @ weights).scale
