"""The log likelihood of one series under many linear Gaussian state-space models, by Kalman's filter.

    x[t] = move @ x[t - 1] + offset + noise,    y[t] = loadings[t] @ x[t] + noise

The models share the zeros of `move`, which cost nothing, and run eight at a time in the lanes of a vector.
"""

from typing import NamedTuple

import numpy as np

from ..compiled import kernel, plain
from ..simd import LANES, add, divide, load, multiply, multiply_add, scratch, splat, store, sum_lanes
from ..special import LOG_2PI
from ..threads import parallel_map, split

_SETTLED = 1e-18  # the squared relative change of the gain in a step, from which on it is held
_TASK = 2e6  # of steps times entries of a covariance, that repay a thread


class Series(NamedTuple):
    """What the models share, for T steps and a state of size D."""

    starts: np.ndarray  # (sequences + 1,)
    values: np.ndarray  # (T,), with NaN where missing
    loadings: np.ndarray  # (1 or T, D)
    first_mean: np.ndarray  # (D,)
    offset: np.ndarray  # (D,)
    first_cov: np.ndarray  # (D, D), beside each model's own variances

    def head(self, steps: int | None) -> "Series":
        """Up to that many observed values; with None, all."""
        end = len(self.values) if steps is None else int(np.searchsorted(np.isfinite(self.values).cumsum(), steps + 1))
        return self._replace(
            starts=np.minimum(self.starts, end), values=self.values[:end], loadings=self.loadings[:end]
        )


class Filtered(NamedTuple):
    """Each model's log likelihood, and its last state given the series."""

    logs: np.ndarray  # (n,)
    mean: np.ndarray  # (n, D)
    cov: np.ndarray  # (n, D, D)


def filtered(series: Series, moves: np.ndarray, first: np.ndarray, later: np.ndarray, noise: np.ndarray) -> Filtered:
    """From `moves` (n, D, D), the variances (n, D) of the `first` and `later` steps, and `noise` (n,)."""
    count, size = later.shape
    (rows, columns), read = np.nonzero(moves.any(0)), np.flatnonzero(series.loadings.any(0))
    pattern = np.searchsorted(rows, np.arange(size + 1)), np.ascontiguousarray(columns), read
    table = np.c_[moves[:, rows, columns], first, later, noise]
    groups = plain(np.resize(table, (-(-count // LANES), LANES, table.shape[1])).mT)
    shared = (np.array(series.starts, np.int64), *map(plain, series._replace(loadings=series.loadings[:, read])[1:]))
    totals, ends = np.zeros((len(groups), LANES)), np.zeros((len(groups), (size + 1) * size * LANES))
    tasks = split(len(groups), int(len(groups) * len(series.values) * (size + 2) ** 2 // _TASK))
    parallel_map(lambda own: _filter(*shared, *pattern, groups[own], totals[own], ends[own]), tasks)
    last = ends.reshape(len(groups), -1, LANES).mT.reshape(-1, size + 1, size)[:count]
    logs = -0.5 * (totals.ravel()[:count] + np.isfinite(series.values).sum() * LOG_2PI)
    return Filtered(logs, last[:, 0], last[:, 1:])


@kernel
def _move_rows(
    pointers: np.ndarray, columns: np.ndarray, table: np.ndarray, width: int, rows: np.ndarray, out: np.ndarray
) -> None:
    """out = move @ rows, which are `width` numbers long."""
    for i in range(len(pointers) - 1):
        if pointers[i] == pointers[i + 1]:
            for j in range(0, width, LANES):
                store(out, i * width + j, splat(0.0))
        for e in range(pointers[i], pointers[i + 1]):
            weight, source = load(table, e * LANES), columns[e] * width
            if e == pointers[i]:
                for j in range(0, width, LANES):
                    store(out, i * width + j, multiply(weight, load(rows, source + j)))
            else:
                for j in range(0, width, LANES):
                    store(out, i * width + j, multiply_add(weight, load(rows, source + j), load(out, i * width + j)))


@kernel
def _filter(
    starts: np.ndarray,
    values: np.ndarray,
    loadings: np.ndarray,
    first_mean: np.ndarray,
    offset: np.ndarray,
    first_cov: np.ndarray,
    pointers: np.ndarray,
    columns: np.ndarray,
    read: np.ndarray,
    groups: np.ndarray,
    totals: np.ndarray,
    ends: np.ndarray,
) -> None:
    """Adds each model's log variances and squared standardised errors to `totals` (groups, LANES).

    `ends` gets the mean and then the covariance of its last state.
    """
    size, one, minus = len(offset), splat(1.0), splat(-1.0)
    width, first = size * LANES, len(columns) * LANES
    mean, ahead, cross, gain = scratch(width), scratch(width), scratch(width), scratch(width)
    cov, moved, lanes = scratch(size * width), scratch(size * width), scratch(LANES)
    for g in range(len(groups)):
        table, squares, product, variance = groups[g], splat(0.0), one, one
        for s in range(len(starts) - 1):
            still = 0
            for i in range(size):
                store(mean, i * LANES, splat(first_mean[i]))
                for j in range(size):
                    own = load(table, first + i * LANES) if i == j else splat(0.0)
                    store(cov, i * width + j * LANES, add(own, splat(first_cov[i, j])))
            for t in range(starts[s], starts[s + 1]):
                z, seen = min(t, len(loadings) - 1), values[t] == values[t]
                still *= seen and len(loadings) == 1
                held = still > size
                if seen and not held:
                    variance, change = load(table, first + 2 * width), splat(0.0)
                    for i in range(size):
                        total = splat(0.0)
                        for k in range(len(read)):
                            total = multiply_add(splat(loadings[z, k]), load(cov, read[k] * width + i * LANES), total)
                        store(cross, i * LANES, total)
                    for k in range(len(read)):
                        variance = multiply_add(splat(loadings[z, k]), load(cross, read[k] * LANES), variance)
                    inverse = divide(one, variance)
                    for i in range(0, width, LANES):
                        new = multiply(load(cross, i), inverse)
                        if still or t % 32 == 0:
                            ratio = divide(multiply_add(minus, new, load(gain, i)), add(new, splat(1e-100)))
                            change = multiply_add(ratio, ratio, change)
                        store(gain, i, new)
                    still = (still + 1) * ((still > 0 or t % 32 == 0) and sum_lanes(change) < _SETTLED)
                if seen:
                    error = splat(values[t])
                    for k in range(len(read)):
                        error = multiply_add(splat(-loadings[z, k]), load(mean, read[k] * LANES), error)
                    for i in range(0, width, LANES):
                        store(mean, i, multiply_add(load(gain, i), error, load(mean, i)))
                    squares, product = (
                        multiply_add(error, divide(error, variance), squares),
                        multiply(product, variance),
                    )
                if t == len(values) - 1:
                    for i in range(size):
                        store(ends[g], i * LANES, load(mean, i * LANES))
                        weight = multiply(minus, load(gain, i * LANES))
                        for j in range(0, width, LANES):
                            entry = load(cov, i * width + j)
                            entry = multiply_add(weight, load(cross, j), entry) if seen else entry
                            store(ends[g], (i + 1) * width + j, entry)
                if t % 4 == 3 or t == len(values) - 1:
                    store(lanes, 0, product)
                    product = one
                    for lane in range(LANES):
                        totals[g, lane] += np.log(lanes[lane])
                for i in range(size):
                    total = splat(offset[i])
                    for e in range(pointers[i], pointers[i + 1]):
                        total = multiply_add(load(table, e * LANES), load(mean, columns[e] * LANES), total)
                    store(ahead, i * LANES, total)
                for i in range(0, width, LANES):
                    store(mean, i, load(ahead, i))
                if held:
                    continue
                for i in range(size if seen else 0):
                    weight = multiply(minus, load(gain, i * LANES))
                    for j in range(0, width, LANES):
                        store(cov, i * width + j, multiply_add(weight, load(cross, j), load(cov, i * width + j)))
                _move_rows(pointers, columns, table, width, cov, moved)
                for i in range(size):
                    for j in range(i, size):
                        total = load(table, first + width + i * LANES) if i == j else splat(0.0)
                        for e in range(pointers[j], pointers[j + 1]):
                            total = multiply_add(
                                load(table, e * LANES), load(moved, i * width + columns[e] * LANES), total
                            )
                        store(cov, i * width + j * LANES, total)
                        store(cov, j * width + i * LANES, total)
        store(totals, g * LANES, add(load(totals, g * LANES), squares))
