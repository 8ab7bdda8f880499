"""Precision matrices that may be singular: their rank, generalised determinant and null space."""

from typing import Any

import numpy as np
from scipy import linalg as scipy_linalg
from scipy import sparse

from .. import linalg
from .patterns import Pattern
from .subspaces import ConstrainedPattern, Subspace

_DENSE = 500  # the largest connected block whose null space is found from all its eigenvalues
_MOST_NULL = 8  # dimensions of a larger one's


def _is_null(eigenvalues: np.ndarray, order: int, largest: Any) -> np.ndarray:
    """A negative eigenvalue shows how far rounding can have moved the others."""
    rounding = np.maximum(1e-15 * np.sqrt(order) * largest, -10 * eigenvalues.min(-1, keepdims=True))
    return eigenvalues <= rounding


def rank_and_logdet(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of semidefinite (..., D, D): the number of eigenvalues that are not zero, and the log of their product."""
    matrices = matrices * np.sign(linalg.diagonal(matrices).sum(-1))[..., None, None]  # a negative scalar may follow
    order, diagonal = matrices.shape[-1], linalg.diagonal(matrices)
    inverse, logdet = linalg.invert(matrices)
    if np.all(linalg.diagonal(inverse) * diagonal < 1e9):
        return np.full(np.shape(logdet), float(order)), logdet
    # The rank is that of the correlations, so it does not depend on units. With M = S C S and N the null space of C,
    # the generalised determinant of M is that of C, times det(S)^2 det(N' S^-2 N).
    scale = np.sqrt(np.where(diagonal > 0, diagonal, 1.0))
    values, vectors = np.linalg.eigh(matrices / linalg.outer(scale))
    null = _is_null(values, order, values[..., -1:])
    free = vectors * null[..., None, :] / scale[..., None]
    volume = np.linalg.slogdet(free.mT @ free + np.eye(order) * ~null[..., None])[1]
    return 1.0 * (~null).sum(-1), np.log(np.where(null, 1.0, values)).sum(-1) + 2 * np.log(scale).sum(-1) + volume


def _null_space(block: Any) -> np.ndarray:
    """(size, dimensions), of a connected sparse block. Raises LinAlgError if it is indefinite."""
    from scipy.sparse.linalg import eigsh

    size, sums = block.shape[0], abs(block).sum(1)
    if (block.data > 0).sum() == size and (abs(block.sum(1)) <= 1e-12 * sums).all():  # a graph's Laplacian
        return np.ones((size, 1))
    if (2 * block.diagonal() > (1 + 1e-9) * sums).all():
        return np.ones((size, 0))
    if size <= _DENSE:
        values, vectors = np.linalg.eigh(block.toarray())
    else:
        start = np.random.default_rng(0).normal(size=size)
        values, vectors = eigsh(block.tocsc(), _MOST_NULL + 1, sigma=-1e-12 * sums.max(), v0=start)
    null = _is_null(values, 1, sums.max())
    if values.min() < -1e-6 * sums.max() or (size > _DENSE and null.all()):
        raise np.linalg.LinAlgError
    return vectors[:, null]


def _rows(pieces: list[tuple[np.ndarray, np.ndarray]], size: int) -> Any:
    """A sparse matrix from each row's positions and values."""
    positions, values = (np.concatenate([np.zeros(0), *(piece[i] for piece in pieces)]) for i in range(2))
    ends = np.cumsum([0, *(len(piece[0]) for piece in pieces)])
    return sparse.csr_array((values, positions.astype(np.intp), ends), (len(pieces), size))


class Field:
    """The Gaussian whose precision is a sparse semidefinite `matrix`. Raises LinAlgError if it is not that.

    `free` (size, dimensions) spans the null space on each connected block, if it is known. `constrain` is "sum", "all"
    or None: which of those directions are held at zero. The rest are flat. `variances` are with all of them held, and
    with `scale` their geometric mean is made 1 on each block (Sorbye and Rue, 2014).
    """

    def __init__(self, matrix: Any, free: np.ndarray | None, constrain: str | None, scale: bool) -> None:
        from scipy.sparse.csgraph import connected_components

        self.size = size = matrix.shape[0]
        count, blocks = connected_components(matrix, directed=False)
        diagonal, lengths = matrix.diagonal(), np.bincount(blocks, minlength=count)
        null: list[tuple[np.ndarray, np.ndarray]] = []
        held, pins = list[int](), list[int]()
        for nodes in np.split(np.argsort(blocks, kind="stable"), np.cumsum(lengths)[:-1]):
            if len(nodes) == 1:
                continue
            basis = scipy_linalg.orth(_null_space(matrix[nodes][:, nodes]) if free is None else free[nodes])
            level = basis.sum(0) / np.sqrt(len(nodes))
            if has_level := level @ level > 1 - 1e-6:  # the constant goes first
                rest = basis @ scipy_linalg.null_space(level[None])
                basis = np.c_[np.full(len(nodes), len(nodes) ** -0.5), rest - rest.mean(0)]
            held += range(len(null), len(null) + {"all": basis.shape[1], "sum": has_level, None: 0}[constrain])
            null += [(nodes, column) for column in basis.T]
            pins += list(nodes[scipy_linalg.qr(basis.T, mode="r", pivoting=True)[1][: basis.shape[1]]])
        self.loose = (lengths[blocks] == 1) & (diagonal == 0)  # coordinates that the matrix does not touch
        self.rank = size - len(null) - int(self.loose.sum())
        self.is_proper = len(held) == len(null) and not self.loose.any()
        whole = Subspace(_rows(null, size), np.array(pins, np.intp))
        self._null = whole.basis
        self.subspace = Subspace(whole.basis[held], whole.pins) if held else None
        links = sparse.triu(matrix, 1).tocoo()
        self.left, self.right, own = links.row.astype(np.intp), links.col.astype(np.intp), np.arange(size)
        pattern = Pattern(np.r_[own, self.left], np.r_[own, self.right], size, ())
        self._pattern = ConstrainedPattern(pattern, whole if null else None)
        self._values = np.r_[diagonal + self.loose, 2 * links.data]
        _, covariances, logdet = self._pattern.moments(self._values, np.zeros(size))
        self.variances, self.logdet = covariances[:size], float(logdet)
        if not (np.isfinite(logdet) and (self.variances > 0).all()):
            raise np.linalg.LinAlgError
        if scale:
            factors = np.exp(np.bincount(blocks, np.log(self.variances)) / lengths)[blocks]
            self._values, self.variances = self._values * factors[pattern.rows], self.variances / factors
            self.logdet += np.log(factors).sum() - np.log(factors[whole.pins]).sum()
        self.diagonal, self.weights = self._values[:size] * ~self.loose, self._values[size:]

    def projected(self, values: np.ndarray) -> np.ndarray:
        """Values (..., size), less their part in the null space."""
        rows = np.broadcast_to(values, (*values.shape[:-1], self.size)).reshape(-1, self.size)
        return (rows - rows @ self._null.T @ self._null).reshape(*values.shape[:-1], self.size)

    def noise(self, rng: np.random.Generator, samples: int) -> np.ndarray:
        """Draws (samples, size), in units of each element's sd, with every null direction at zero."""
        return self._pattern.noise(self._values, rng, samples) / np.sqrt(self.variances)
