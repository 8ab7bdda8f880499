"""A Gaussian chain in state-space form, for sequences laid end to end.

Each later state is `x[t] = move[t] @ x[t - 1] + offset[t] + root[t] @ w[t]`, and the shocks w have the log-density

    linear . x - x' J x / 2 + pull . w - w' stiffness w / 2

with J in the blocks of `kernels.chains.gaussian`. No step's covariance is inverted, so it may be singular.

A backward Riccati recursion, in Joseph's form, gathers what the future says about each state. That leaves
`w[t] | x[t - 1]` Gaussian, with covariance `spread' spread` and mean `gain @ x[t - 1]` plus a constant. A forward
pass then only adds covariances, so none of them cancels. Steps with the same matrices share a slot in their tables.
"""

from typing import NamedTuple

import numpy as np

from .. import linalg
from ..compiled import plain, reordered_kernel
from .gaussian import SETTLED
from .sequences import checked_starts, during


class Model(NamedTuple):
    """For S sequences with T steps in all, D dimensions and R shocks. A matrix's first axis may have length 1."""

    starts: np.ndarray  # (S + 1,)
    move: np.ndarray  # (T, D, D)
    root: np.ndarray  # (T, D, R)
    stiffness: np.ndarray  # (T, R, R)
    first_root: np.ndarray  # (S, D, D): a first state is `offset + first_root @ w`
    first_stiffness: np.ndarray  # (S, D, D)
    blocks: tuple[np.ndarray, ...]


class Moments(NamedTuple):
    """The shocks' arrays are zero at the first steps, which have their own."""

    means: np.ndarray  # (T, D)
    covariances: np.ndarray  # (T, D, D)
    lagged: np.ndarray  # (T, D, D): entry [t, i, j] is Cov(x[t - 1, i], x[t, j])
    shocks: np.ndarray  # (T, R)
    shock_covariances: np.ndarray  # (T, R, R)
    first_shocks: np.ndarray  # (S, D)
    first_covariances: np.ndarray  # (S, D, D)
    logdet: np.ndarray  # (S,), of the shocks' precision


class _Factor(NamedTuple):
    starts: np.ndarray
    roots: np.ndarray  # (1 or T, D, R)
    slots: np.ndarray  # (T,)
    futures: np.ndarray  # (slots, D, D): the precision that this step and the later ones give a state
    closed: np.ndarray  # (slots, D, D): move + root @ gain
    gains: np.ndarray  # (slots, R, D)
    spreads: np.ndarray  # (slots, R, R), lower triangular
    logdets: np.ndarray  # (slots,)


def smooth(model: Model, offset: np.ndarray, linear: np.ndarray, pull: np.ndarray, first_pull: np.ndarray) -> Moments:
    """`offset` and `linear` are (T, D), `pull` is (T, R) and `first_pull` (S, D). An improper sequence gives NaN."""
    factor, future, precision = _factorize(model)
    (length, size), rank, firsts, root = linear.shape, model.root.shape[-1], factor.starts[:-1], model.first_root
    offset, linear, shocks = plain(offset), np.array(linear, order="C"), np.array(pull, order="C")
    _gather(factor, plain(model.blocks[-1]), offset, linear, shocks)
    first_covariances, first_logdet = linalg.invert(precision)
    slope = linear[firsts] - linalg.apply(future, offset[firsts])
    first_shocks = linalg.apply(first_covariances, linalg.apply(root.mT, slope) + first_pull)
    means, shock_covariances = linear, np.zeros((length, rank, rank))
    covariances, lagged = np.zeros((length, size, size)), np.zeros((length, size, size))
    means[firsts] = offset[firsts] + linalg.apply(root, first_shocks)
    covariances[firsts], shocks[firsts] = root @ first_covariances @ root.mT, 0.0
    _advance(factor, offset, means, shocks)
    _covariances(factor, covariances, lagged, shock_covariances)
    logdets = factor.logdets[factor.slots]
    logdets[firsts] = first_logdet
    logdet = np.add.reduceat(logdets, firsts)
    return Moments(means, covariances, lagged, shocks, shock_covariances, first_shocks, first_covariances, logdet)


def solve(model: Model, linears: np.ndarray) -> np.ndarray:
    """The means (n, T, D) for each of n linear terms of that shape, with no offset and no pull."""
    factor, _, precision = _factorize(model)
    firsts, paths, zero = factor.starts[:-1], np.array(linears, order="C"), np.zeros(linears.shape[1:])
    first = model.first_root @ linalg.invert(precision)[0] @ model.first_root.mT
    for path in paths:
        _gather(factor, plain(model.blocks[-1]), zero, path, shocks := np.zeros((len(zero), model.root.shape[-1])))
        path[firsts] = linalg.apply(first, path[firsts])
        _advance(factor, zero, path, shocks)
    return paths


def sample_paths(model: Model, normals: np.ndarray) -> np.ndarray:
    """Joint draws of the path less its mean (draws, T, D), from standard `normals` of that shape."""
    factor, _, precision = _factorize(model)
    firsts, paths = factor.starts[:-1], np.zeros(normals.shape)
    first_root = model.first_root @ np.linalg.inv(np.linalg.cholesky(precision)).mT
    paths[:, firsts] = np.einsum("sij,nsj->nsi", first_root, normals[:, firsts])
    shocks = np.einsum("tji,ntj->nti", factor.spreads[factor.slots], normals[..., : model.root.shape[-1]])
    zero = np.zeros(normals.shape[1:])
    for path, own in zip(paths, plain(shocks)):
        _advance(factor, zero, path, own)
    return paths


def _factorize(model: Model) -> tuple[_Factor, np.ndarray, np.ndarray]:
    """Also the precisions (S, D, D) that the chain's factors give each first state, and its shocks in all."""
    length, (size, rank) = int(model.starts[-1]), model.root.shape[1:]
    starts, (every, first, *between) = checked_starts(model.starts, length), map(plain, model.blocks)
    shapes = (size, size), (size, size), (rank, size), (rank, rank), ()
    tables = (np.zeros((length, *shape)) for shape in shapes)  # touched only where used
    factor = _Factor(starts, plain(model.root), np.zeros(length, np.int64), *tables)
    future = np.zeros((len(starts) - 1, size, size))
    _eliminate(factor, plain(model.move), plain(model.stiffness), (every, *between), future)
    future += during(every, starts[:-1]) + first
    return factor, future, model.first_stiffness + model.first_root.mT @ future @ model.first_root


# These take stacks of matrices and positions in them, since a view would cost more than a small product.


@reordered_kernel
def _add_product(out: np.ndarray, o: int, left: np.ndarray, a: int, flip: bool, right: np.ndarray, b: int) -> None:
    """out[o] += left[a] @ right[b], with left[a] transposed if `flip`. Its zeros, as in a seasonal move, are free."""
    for i in range(out.shape[1]):
        for k in range(right.shape[1]):
            weight = left[a, k, i] if flip else left[a, i, k]
            if weight != 0:
                for j in range(out.shape[2]):
                    out[o, i, j] += weight * right[b, k, j]


@reordered_kernel
def _set(out: np.ndarray, o: int, source: np.ndarray, a: int, flip: bool) -> None:
    for i in range(out.shape[1]):
        for j in range(out.shape[2]):
            out[o, i, j] = source[a, j, i] if flip else source[a, i, j]


@reordered_kernel
def _has_settled(new: np.ndarray, n: int, old: np.ndarray, o: int, scale: np.ndarray, s: int) -> bool:
    """Makes new[n] symmetric, and says whether it differs from old[o] by no more than rounding."""
    settled = True
    for i in range(new.shape[1]):
        for j in range(i + 1):
            new[n, i, j] = new[n, j, i] = 0.5 * (new[n, i, j] + new[n, j, i])
            settled &= (new[n, i, j] - old[o, i, j]) ** 2 <= SETTLED**2 * scale[s, i, i] * scale[s, j, j]
    return settled


@reordered_kernel
def _invert_root(matrix: np.ndarray, out: np.ndarray, o: int) -> float:
    """Sets out[o] to the inverse of the Cholesky factor of matrix[0], which it spoils. Gives the log determinant."""
    logdet = 0.0
    for i in range(matrix.shape[1]):
        for j in range(i + 1):
            total = matrix[0, i, j]
            for k in range(j):
                total -= matrix[0, i, k] * matrix[0, j, k]
            if j < i:
                matrix[0, i, j] = total * out[o, j, j]
            else:
                out[o, i, i] = 1 / np.sqrt(total) if total > 0 else np.nan
                logdet += np.log(total)
        for j in range(i):
            total = 0.0
            for k in range(j, i):
                total -= matrix[0, i, k] * out[o, k, j]
            out[o, i, j] = total * out[o, i, i]
    return logdet


@reordered_kernel
def _eliminate(
    factor: _Factor, move: np.ndarray, stiffness: np.ndarray, blocks: tuple[np.ndarray, ...], carried: np.ndarray
) -> None:
    """Fills the tables, and `carried` (S, D, D) with the precision that the later steps give each first state."""
    starts, roots, slots, futures, closed, gains, spreads, logdets = factor
    every, current, previous, cross = blocks
    size, rank, z = roots.shape[1], roots.shape[2], np.int64(0)
    yes, no = size > 0, size < 0  # not literals, for each of which Numba would compile the helpers again
    invariant = max(len(every), len(current), len(previous), len(cross), len(move), len(roots), len(stiffness)) == 1
    wide, tall, small = np.empty((1, rank, size)), np.empty((1, size, rank)), np.empty((1, rank, rank))
    link, square, flipped = np.empty((1, size, rank)), np.empty((1, size, size)), np.empty((1, size, size))
    slot = z - 1
    for s in range(len(carried)):
        settled = False
        for t in range(starts[s + 1] - 1, starts[s], -1):
            slots[t] = slot + (not settled)
            if settled:
                continue
            slot += 1
            a, r, k, c = (
                min(t, len(move) - 1),
                min(t, len(roots) - 1),
                min(t, len(stiffness) - 1),
                min(t, len(cross) - 1),
            )
            e, u = min(t, len(every) - 1), min(t, len(current) - 1)
            for i in range(size):
                for j in range(size):
                    futures[slot, i, j] = carried[s, i, j] + every[e, i, j] + current[u, i, j]
            # The shocks' precision, and `link`, which is their block with the state before.
            wide.fill(0.0)
            _add_product(wide, z, roots, r, yes, futures, slot)
            _set(tall, z, wide, z, yes)
            _set(small, z, stiffness, k, no)
            _add_product(small, z, roots, r, yes, tall, z)
            logdets[slot] = _invert_root(small, spreads, slot)
            link.fill(0.0)
            _add_product(link, z, move, a, yes, tall, z)
            _add_product(link, z, cross, c, no, roots, r)
            wide.fill(0.0)
            for i in range(rank):
                for m in range(i + 1):
                    for j in range(size):
                        wide[0, i, j] -= spreads[slot, i, m] * link[0, j, m]
            _add_product(gains, slot, spreads, slot, yes, wide, z)
            _set(closed, slot, move, a, no)
            _add_product(closed, slot, roots, r, no, gains, slot)
            # Each term is carried back at the best shocks, so an error in the gain counts only squared.
            _set(square, z, cross, c, no)
            _add_product(square, z, closed, slot, yes, futures, slot)
            _set(flipped, z, square, z, yes)
            _set(square, z, previous, min(t, len(previous) - 1), no)
            _add_product(square, z, closed, slot, yes, flipped, z)
            _add_product(square, z, cross, c, no, closed, slot)
            wide.fill(0.0)
            _add_product(wide, z, stiffness, k, no, gains, slot)
            _add_product(square, z, gains, slot, yes, wide, z)
            settled = _has_settled(square, z, carried, s, futures, slot) and invariant
            _set(carried, s, square, z, no)


@reordered_kernel
def _gather(factor: _Factor, cross: np.ndarray, offset: np.ndarray, linear: np.ndarray, shocks: np.ndarray) -> None:
    """Adds the later steps' share to `linear`, and turns `shocks` from their pull into their means' constants."""
    starts, roots, slots, futures, closed, gains, spreads, _ = factor
    size, rank = roots.shape[1:]
    slope, whitened = np.empty(size), np.empty(rank)
    for s in range(len(starts) - 1):
        for t in range(starts[s + 1] - 1, starts[s], -1):
            slot, r, c = slots[t], min(t, len(roots) - 1), min(t, len(cross) - 1)
            for i in range(size):
                total = linear[t, i]
                for k in range(size):
                    total -= futures[slot, i, k] * offset[t, k]
                slope[i] = total
            for i in range(size):
                total = 0.0
                for k in range(size):
                    total += closed[slot, k, i] * slope[k] - cross[c, i, k] * offset[t, k]
                for k in range(rank):
                    total += gains[slot, k, i] * shocks[t, k]
                linear[t - 1, i] += total
            for i in range(rank):
                for k in range(size):
                    shocks[t, i] += roots[r, k, i] * slope[k]
                whitened[i] = 0.0
                for k in range(i + 1):
                    whitened[i] += spreads[slot, i, k] * shocks[t, k]
            for i in range(rank):
                shocks[t, i] = 0.0
                for k in range(i, rank):
                    shocks[t, i] += spreads[slot, k, i] * whitened[k]


@reordered_kernel
def _advance(factor: _Factor, offset: np.ndarray, path: np.ndarray, shocks: np.ndarray) -> None:
    """Fills `path` from its first states on, and adds to each shock the part that the state before gives it."""
    starts, roots, slots, _, closed, gains, _, _ = factor
    size, rank = roots.shape[1:]
    for s in range(len(starts) - 1):
        for t in range(starts[s] + 1, starts[s + 1]):
            slot, r = slots[t], min(t, len(roots) - 1)
            for i in range(size):
                total = offset[t, i]
                for k in range(size):
                    total += closed[slot, i, k] * path[t - 1, k]
                for k in range(rank):
                    total += roots[r, i, k] * shocks[t, k]
                path[t, i] = total
            for i in range(rank):
                for k in range(size):
                    shocks[t, i] += gains[slot, i, k] * path[t - 1, k]


@reordered_kernel
def _covariances(factor: _Factor, covariances: np.ndarray, lagged: np.ndarray, shocks: np.ndarray) -> None:
    """Fills the three, which are zero but for the first states' covariances."""
    starts, roots, slots, _, closed, gains, spreads, _ = factor
    size, rank, z = roots.shape[1], roots.shape[2], np.int64(0)
    yes, no = size > 0, size < 0
    square, wide, tall = np.empty((1, size, size)), np.empty((1, rank, size)), np.empty((1, size, rank))
    flipped = np.empty((1, rank, size))
    for s in range(len(starts) - 1):
        settled = False
        for t in range(starts[s] + 1, starts[s + 1]):
            slot = slots[t]
            if settled and slot == slots[t - 1]:
                _set(covariances, t, covariances, t - 1, no)
                _set(lagged, t, lagged, t - 1, no)
                _set(shocks, t, shocks, t - 1, no)
                continue
            square.fill(0.0)
            _add_product(square, z, closed, slot, no, covariances, t - 1)
            _set(lagged, t, square, z, yes)
            _add_product(covariances, t, closed, slot, no, lagged, t)
            _set(flipped, z, roots, min(t, len(roots) - 1), yes)
            wide.fill(0.0)
            _add_product(wide, z, spreads, slot, no, flipped, z)
            _add_product(covariances, t, wide, z, yes, wide, z)
            wide.fill(0.0)
            _add_product(wide, z, gains, slot, no, covariances, t - 1)
            _set(tall, z, wide, z, yes)
            _add_product(shocks, t, gains, slot, no, tall, z)
            _add_product(shocks, t, spreads, slot, yes, spreads, slot)
            settled = _has_settled(covariances, t, covariances, t - 1, covariances, t - 1)
