"""A correlation matrix R as its canonical partial correlations tanh(y) (Lewandowski, Kurowicka and Joe, 2009).

The pair (i, j), with j < i, is the correlation of i and j given all before j. Taking j out of i is the linear step
x[i] <- cosh(y) x[i] - sinh(y) x[j], and all the steps in turn whiten x. So if the y are independent, the expectation of
inv(R) is one pass over them.
"""

import numpy as np

from .quadrature.grids import Curve, Densities
from .special import log_cosh

_TOLERANCE = 1e-9  # sds
_MOST_PASSES = 200


def _sinh_square(y: np.ndarray) -> np.ndarray:
    return np.sinh(y) ** 2


def _sinh_cosh(y: np.ndarray) -> np.ndarray:
    return 0.5 * np.sinh(2 * y)


CURVES: tuple[Curve, ...] = (log_cosh, np.cosh, np.sinh, _sinh_square, _sinh_cosh, np.positive)


def pairs(order: int) -> list[tuple[int, int]]:
    return [(i, j) for j in range(order) for i in range(j + 1, order)]


def jacobian_powers(order: int) -> np.ndarray:
    """The Jacobian from y to R is the product of cosh(y) to minus these."""
    return np.array([order - j for _, j in pairs(order)], dtype=float)


def to_matrix(y: np.ndarray, order: int) -> np.ndarray:
    """(..., pairs) to (..., D, D)."""
    root = np.zeros((*y.shape[:-1], order, order)) + np.eye(order)
    for pair, (i, j) in enumerate(pairs(order)):
        root[..., i, j] = root[..., i, i] * np.tanh(y[..., pair])
        root[..., i, i] /= np.cosh(y[..., pair])
    return np.where(np.eye(order, dtype=bool), 1.0, root @ root.mT)


def from_matrix(matrix: np.ndarray) -> np.ndarray:
    """(..., D, D), a covariance or a correlation matrix, to (..., pairs)."""
    root = np.linalg.cholesky(matrix)
    later = (np.linalg.norm(root[..., i, j + 1 :], axis=-1) for i, j in pairs(matrix.shape[-1]))
    return np.arcsinh(np.stack([root[..., i, j] / rest for (i, j), rest in zip(pairs(matrix.shape[-1]), later)], -1))


def _forward(scatter: np.ndarray, i: int, j: int, moments: np.ndarray) -> np.ndarray:
    """E[G S G'] for the step G."""
    _, cosh, sinh, square, product = moments.T[:5]
    new = scatter.copy()
    new[:, i] = new[:, :, i] = cosh[:, None] * scatter[:, i] - sinh[:, None] * scatter[:, j]
    new[:, i, i] = (1 + square) * scatter[:, i, i] - 2 * product * scatter[:, i, j] + square * scatter[:, j, j]
    return new


def _backward(weight: np.ndarray, i: int, j: int, moments: np.ndarray) -> np.ndarray:
    """E[G' W G] for the step G."""
    _, cosh, sinh, square, product = moments.T[:5]
    new, own, cross = weight.copy(), weight[:, i, i], weight[:, i, j]
    new[:, i] = new[:, :, i] = cosh[:, None] * weight[:, i]
    new[:, j] = new[:, :, j] = weight[:, j] - sinh[:, None] * weight[:, i]
    new[:, i, i], new[:, j, j] = (1 + square) * own, weight[:, j, j] - 2 * sinh * cross + square * own
    new[:, i, j] = new[:, j, i] = cosh * cross - product * own
    return new


def _after(summaries: np.ndarray, order: int) -> list[np.ndarray]:
    """For each step, E[M' M] for the product M of it and all that follow; then the identity."""
    weights = [np.zeros((len(summaries), 1, 1)) + np.eye(order)]
    for pair, (i, j) in reversed(list(enumerate(pairs(order)))):
        weights.append(_backward(weights[-1], i, j, summaries[:, pair]))
    return weights[::-1]


def _first_guess(scatter: np.ndarray) -> np.ndarray:
    """Summaries of points at the partial correlations of the data."""
    order, size = scatter.shape[-1], np.sqrt(-np.einsum("ndd->nd", scatter))
    unit = np.nan_to_num(-scatter / size[:, None] / size[..., None], posinf=0, neginf=0).clip(-1, 1)
    y = from_matrix(unit + (1e-3 - np.minimum(np.linalg.eigvalsh(unit)[:, :1, None], 0)) * np.eye(order))
    return np.stack([curve(y) for curve in CURVES] + [0 * y] * 5, -1)


@np.errstate(all="ignore")
def best_independent(scatter: np.ndarray, power: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The independent densities of y nearest to det(R)**power exp(trace(scatter inv(R))), by coordinate ascent.

    From `scatter` (n, D, D) and `power` (n,), gives the weights of the `CURVES` (n, pairs, 6), their
    `Densities.summaries` (n, pairs, 11), and the expectation of inv(R). It is exact for D = 2, or with no scatter.
    """
    order, summaries = scatter.shape[-1], _first_guess(scatter)
    weights = np.zeros((*summaries.shape[:2], len(CURVES)))
    weights[..., 0] = -2 * power[:, None] - jacobian_powers(order)
    for _ in range(_MOST_PASSES if order > 2 and scatter.any() else 1):
        left, before = scatter, summaries[..., 5].copy()
        for pair, ((i, j), after) in enumerate(zip(pairs(order), _after(summaries, order)[1:])):
            own, others = after[:, i, i], after[:, i] * (np.arange(order) != i)
            weights[:, pair, 1], weights[:, pair, 2] = (
                2 * (others * left[:, i]).sum(1),
                -2 * (others * left[:, j]).sum(1),
            )
            weights[:, pair, 3], weights[:, pair, 4] = own * (left[:, i, i] + left[:, j, j]), -2 * own * left[:, i, j]
            summaries[:, pair] = Densities(CURVES, weights[:, pair]).summaries()
            left = _forward(left, i, j, summaries[:, pair])
        if not (np.abs(summaries[..., 5] - before) > _TOLERANCE * summaries[..., -1]).any():
            break
    return weights, summaries, _after(summaries, order)[0]
