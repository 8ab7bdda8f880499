"""The expectation of a smooth function of a few jointly Gaussian predictors, from its values alone.

The rule is a product of Gauss-Hermite rules, each as long as its predictor's spread needs, so a regression on many rows
takes three or four nodes a predictor. The derivatives come from the same values, by Stein's identity.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, reduce
from itertools import combinations_with_replacement, product
from typing import Any, NamedTuple

import numpy as np

from .. import device
from ..links import hermite
from ..special import LOG_ZERO

Pair = tuple[int, int]  # of predictors, the later one first

_SDS = np.array(
    [0.04, 0.15, 0.25, 0.5, 0.7, 1.0, 1.4, 2.0, 4.0]
)  # up to each, in units, this many nodes give six digits
_NODES = (3, 4, 6, 10, 12, 16, 24, 41, 81, 161)
_HERMITE = 24  # nodes; longer rules are trapezoids, which resolve a bend that is much narrower than the Gaussian
_MOST = 4000  # nodes in all
_LEAST = 1e-4  # units; over a shorter step, a second difference is mostly rounding
_NARROW = 0.15  # units; up to this sd, a jet gives five digits or more
_CHUNK = 2**16  # evaluations that fit the cache
_ZERO = np.zeros(1)


class Curve(NamedTuple):
    """`function(*predictors, *known)`, elementwise on arrays that broadcast.

    It bends over a distance of about 1 in each predictor; or, in the first, of `unit(*predictors)`. `jet` names a
    kernel of `jets.py` that is the same function.
    """

    function: Callable[..., np.ndarray]
    predictors: int
    unit: Callable[..., np.ndarray] | None = None
    jet: str | None = None

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.fmax(self.function(*arrays), LOG_ZERO)


@cache
def _rule(counts: tuple[int, ...]) -> tuple[list[np.ndarray], np.ndarray]:
    """Each axis's standard nodes t; and rows of weights for f, each t_i f, and each (t_i t_j - [i = j]) f."""
    nodes, weights = [], np.ones(())
    for axis, count in enumerate(counts):
        points, own = hermite(count) if count <= _HERMITE else (x := np.linspace(-6, 6, count), np.exp(-0.5 * x * x))
        points = points / np.sqrt(own @ points**2 / own.sum())
        nodes.append(points.reshape(-1, *(1,) * (len(counts) - axis)))
        weights = np.multiply.outer(weights, own / own.sum())
    seconds = [nodes[i] * nodes[j] - (i == j) for i, j in product(range(len(counts)), repeat=2)]
    return nodes, np.array([(weights[..., None] * x).ravel() for x in (1.0, *nodes, *seconds)])


def _at(array: np.ndarray, rows: Any) -> np.ndarray:
    return array if len(array) == 1 else array[rows]


class _Rows:
    """Each array has `size` entries, or one. The `spreads` are the `moving` predictors' variances, in their `units`."""

    def __init__(self, curve: Curve, means: list[Any], cov: Mapping[Pair, Any], known: list[Any], size: int) -> None:
        self.means, self.cov, self.known, self.size = means, cov, known, size
        self.moving = [i for i in range(len(means)) if (i, i) in cov]
        self.units = [curve.unit(*means) if curve.unit and i == 0 else 1.0 for i in self.moving]
        self.spreads = [cov[i, i] * unit**-2 for i, unit in zip(self.moving, self.units)]

    def at(self, curve: Curve, rows: np.ndarray) -> "_Rows":
        means, known = ([_at(x, rows) for x in arrays] for arrays in (self.means, self.known))
        return _Rows(curve, means, {pair: _at(x, rows) for pair, x in self.cov.items()}, known, len(rows))


def _groups(tiers: list[np.ndarray], size: int) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Rows that take one rule, a cache's worth at a time."""
    most = [int(x.max()) for x in tiers]
    nodes, fewest = (math.prod(_NODES[x] for x in ends) for ends in (most, [int(x.min()) for x in tiers]))
    found: list[tuple[Any, Any]] = [(most, None)]
    if size * nodes > _CHUNK and nodes > fewest:
        shape = (len(_NODES),) * len(tiers)
        codes = np.ravel_multi_index(np.broadcast_arrays(*tiers), shape)
        found = [(np.unravel_index(x, shape), np.flatnonzero(codes == x)) for x in np.flatnonzero(np.bincount(codes))]
    for own, rows in found:
        counts = [_NODES[tier] for tier in own]
        while math.prod(counts) > _MOST:
            counts[counts.index(max(counts))] = _NODES[_NODES.index(max(counts)) - 1]
        step = max(_CHUNK // math.prod(counts), 2)
        for start in range(0, size if rows is None else len(rows), step):
            yield tuple(counts), slice(start, start + step) if rows is None else rows[start : start + step]


def _root(cov: Mapping[Pair, np.ndarray], units: list[Any]) -> tuple[dict[Pair, np.ndarray], list[np.ndarray]]:
    """The Cholesky factor's entries that may not be zero, and what was added to each variance for its floor."""
    root: dict[Pair, np.ndarray] = {}
    raised = []
    for i, unit in enumerate(units):
        for j in range(i + 1):
            shared = [root[i, k] * root[j, k] for k in range(j) if (i, k) in root and (j, k) in root]
            if i == j:
                left = cov[i, i] - sum(shared) if shared else cov[i, i]
                root[i, i] = np.sqrt(widened := np.maximum(left, (_LEAST * unit) ** 2))
                raised.append(widened - left)
            elif shared or (i, j) in cov:
                root[i, j] = (cov.get((i, j), 0.0) - sum(shared)) / root[j, j]
    return root, raised


def _unwhitened(root: Mapping[Pair, np.ndarray], rows: np.ndarray) -> None:
    """Solves root.T @ x = rows, in place."""
    for j in reversed(range(len(rows))):
        for i in (i for i in range(j + 1, len(rows)) if (i, j) in root):
            rows[j] -= root[i, j] * rows[i]
        rows[j] *= 1 / root[j, j]


def _concave(hessian: np.ndarray, points: list[np.ndarray]) -> None:
    """Along `points` the Hessian changes no expectation, and a first step needs it to curve down."""
    for i, j in combinations_with_replacement(range(len(hessian)), 2):
        if (rows := points[i] & points[j]).any():
            limit = np.sqrt(np.abs(hessian[i, i] * hessian[j, j]))
            bent = -limit if i == j else np.clip(hessian[i, j], -limit, limit)
            hessian[i, j] = hessian[j, i] = np.where(rows, bent, hessian[i, j])


def _by_values(curve: Curve, rows: _Rows) -> np.ndarray:
    moving, order = rows.moving, len(rows.moving)
    root, raised = _root({(moving.index(i), moving.index(j)): x for (i, j), x in rows.cov.items()}, rows.units)
    result = np.empty((1 + order + order * order, rows.size))
    for counts, part in _groups([np.searchsorted(_SDS**2, x) for x in rows.spreads], rows.size):
        (nodes, weights), points = _rule(counts), [_at(mean, part) for mean in rows.means]
        for (i, j), entry in root.items():
            points[moving[i]] = points[moving[i]] + _at(entry, part) * nodes[j]
        values = curve(*points, *(_at(x, part) for x in rows.known))
        values = np.broadcast_to(values, (*counts, values.shape[-1])).reshape(weights.shape[1], -1)
        middle = values[len(values) // 2]  # taken out, so that a constant has no derivative however large it is
        sums = weights @ (values - middle)
        sums[0] += middle
        result[:, part] = sums
    hessian = result[1 + order :].reshape(order, order, rows.size)
    for derivatives in (result[1 : 1 + order], hessian, hessian.swapaxes(0, 1)):
        _unwhitened(root, derivatives)
    for i in (i for i in range(order) if raised[i].any()):
        result[0] -= 0.5 * raised[i] * hessian[i, i]
    return result


def _by_jets(curve: Curve, rows: _Rows) -> np.ndarray:
    """The rows that are too wide for a jet go by values."""
    is_wide = reduce(np.maximum, rows.spreads) > _NARROW**2
    if is_wide.all():
        return _by_values(curve, rows)
    from . import jets

    covariances = (rows.cov.get(pair, _ZERO) for pair in ((0, 0), (1, 0), (1, 1)))
    arrays = (*rows.means, *covariances, *(*rows.known, _ZERO)[:2])
    result = jets.expected(str(curve.jet), arrays, rows.size)
    if len(rows.moving) == 1:
        result = result[[0, 1, 3] if rows.moving == [0] else [0, 2, 6]]
    if len(wide := np.flatnonzero(is_wide)):
        result[:, wide] = _by_values(curve, rows.at(curve, wide))
    return result


def _expected(curve: Curve, rows: _Rows) -> np.ndarray:
    is_fused = curve.jet and device.repays_compiling(rows.means[0], 256 * rows.size)
    result, order = (_by_jets if is_fused else _by_values)(curve, rows), len(rows.moving)
    _concave(result[1 + order :].reshape(order, order, rows.size), [x < _LEAST**3 for x in rows.spreads])
    return result


def expected(
    curve: Curve, means: Sequence[Any], cov: Mapping[Pair, Any], known: Sequence[Any], where: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The curve's expectation (...), its gradient (M, ...) and its Hessian (M, M, ...). They are 0 outside `where`.

    Arrays broadcast. The M predictors that have a variance in `cov` are integrated, and a covariance left out is 0.
    """
    shape = np.broadcast_shapes(*(x.shape for x in (*means, *cov.values(), *known, where)))
    size, order = math.prod(shape), sum(i == j for i, j in cov)

    def flat(array: Any) -> np.ndarray:
        array = np.asarray(array)  # on the host
        return array.reshape(-1) if array.size in (1, size) else np.broadcast_to(array, shape).ravel()

    with np.errstate(all="ignore"):
        rows = _Rows(curve, [*map(flat, means)], {pair: flat(cov[pair]) for pair in cov}, [*map(flat, known)], size)
        if size and where.all():
            result = _expected(curve, rows)
        else:
            result, chosen = np.zeros((1 + order + order * order, size)), np.flatnonzero(flat(where))
            for whole, part in zip(result, _expected(curve, rows.at(curve, chosen))) if size and len(chosen) else ():
                whole[chosen] = part
    value, gradient, hessian = result[0], result[1 : 1 + order], result[1 + order :]
    return value.reshape(shape), gradient.reshape(order, *shape), hessian.reshape(order, order, *shape)
