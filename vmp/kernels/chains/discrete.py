"""Forward-backward for discrete chains laid end to end.

The log potentials, for S sequences with T steps in all and K states, are:

    unary       (T, K), fastest as a view of a (K, T) array
    initial     (1 or S, K)
    transition  (1, S or T, K, K): entry [t, j, k] is from j at t - 1 to k at t, and is ignored at starts
    starts      (S + 1,) strictly increasing offsets from 0 to T

Each sequence is filtered from both ends to its middle, and smoothed from there back to its ends, so even one sequence
keeps two threads busy. One array holds the evidence, then the filtered beliefs, and then the marginals.

Potentials are raised to a floor under their peak, so nothing underflows. Smoothing bounds the probability that this
adds. It is dropped where it is negligible; a sequence where it is not is done again in logs.
"""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from ..compiled import inlined, kernel, plain, vector_exp
from ..simd import (
    LANES,
    add,
    divide,
    load,
    load_first,
    multiply,
    scratch,
    splat,
    store,
    store_first,
    sum_lanes,
    zero_below,
)
from ..threads import parallel_map, split
from .paths import LOG_FLOOR, Potentials, smooth_in_logs
from .sequences import checked_starts, during, group_sequences, map_if, slot, unrolled

TINY = 1e-100  # just over exp(LOG_FLOOR)
NEGLIGIBLE = 1e-30
TILE = 131_072  # entries of the unary
MAX_GROUPS = 32  # each sums its own pairs
MAX_UNROLLED = 16
STRIP = 64  # steps that stay in the first-level cache


class ChainMarginals(NamedTuple):
    states: np.ndarray  # (T, K)
    pairs: np.ndarray  # (1 or S, K, K) summed over steps, or (T, K, K) with zeros at starts
    log_normalizer: np.ndarray  # (S,)


def forward_backward(
    unary: np.ndarray, initial: np.ndarray, transition: np.ndarray, starts: np.ndarray, slots: int = 1
) -> ChainMarginals:
    """Marginals of the states and of consecutive pairs, and each sequence's log-normaliser.

    The pairs are summed into 1, S or T `slots`, and never into fewer than the transition has.
    """
    length, size = unary.shape
    starts = checked_starts(starts, length)
    if transition.shape not in [(count, size, size) for count in (1, len(starts) - 1, length)]:
        raise ValueError(f"the transition must have shape (1, {len(starts) - 1} or {length}, {size}, {size})")
    slots, unsafe = max(slots, len(transition)), np.zeros(len(starts) - 1, bool)
    potentials = unary, initial, transition, starts
    result = _smooth_scaled(potentials, slots, unsafe)
    if unsafe.any():
        del result
        result = _smooth_scaled(potentials, slots, unsafe)  # without their pairs
        smooth_in_logs(potentials, np.flatnonzero(unsafe), *result)
    return result


def _smooth_scaled(potentials: Potentials, slots: int, unsafe: np.ndarray) -> ChainMarginals:
    """Leaves out the sequences that are marked `unsafe` (S,), and marks those that the floor may have spoiled."""
    unary, initial, transition, starts = potentials
    length, size = unary.shape
    fixed, large = unrolled(size, MAX_UNROLLED), unary.size * size > 4 * TILE
    firsts, lasts = starts[:-1], starts[1:] - 1
    middles = (firsts + lasts + 1) // 2
    (states, shifts), (edges, log_normalizer) = _exponentiate(unary, fixed), _exponentiate(initial, fixed)
    matrices, links = _exponentiate(transition)
    states[firsts] *= edges
    if len(links) == length:
        links[firsts] = 0
        shifts += links
    else:
        log_normalizer = log_normalizer + links * (lasts - firsts)
    log_normalizer = log_normalizer + np.add.reduceat(shifts, firsts)

    # A half is a group of sequences, seen from one end: 0 for their first steps, and 1 for their last.
    groups = group_sequences(starts, max(TILE // size, length // MAX_GROUPS))
    halves = [(group, side) for group in groups for side in (0, 1)]
    ends = np.where(unsafe, middles, firsts), np.where(unsafe, middles, lasts)
    inner = np.maximum(middles - 1, ends[0]), middles
    inward = matrices, matrices.mT.copy()
    logs, pairs = np.zeros((2, len(firsts))), np.zeros((1 if slots == length else 2, slots, size, size))

    def within(array: np.ndarray, group: slice) -> np.ndarray:
        return array if len(array) == length else during(array, group)

    def filter_half(half: tuple[slice, int]) -> None:
        group, side = half
        _filter(fixed, states, ends[side][group], inner[side][group], within(inward[side], group), logs[side, group])

    def smooth_half(half: tuple[slice, int]) -> np.ndarray:
        group, side = half
        own = np.zeros((1, size, size)) if slots == 1 else within(pairs[side % len(pairs)], group)
        both = within(inward[side], group), within(inward[1 - side], group)
        _smooth(fixed, states, middles[group], ends[side][group], *both, side == 1, own, unsafe[group])
        return own

    map_if(large, filter_half, halves)
    _filter(fixed, states, inner[0], middles, matrices, logs[0])  # what came from the other end is the evidence here
    _normalize(states, middles, logs[0], unsafe)
    sums = map_if(large, smooth_half, halves)
    return ChainMarginals(states, reduce(np.add, sums if slots == 1 else pairs), log_normalizer + logs.sum(0))


def _exponentiate(potentials: np.ndarray, fixed: tuple[int, ...] = ()) -> tuple[np.ndarray, np.ndarray]:
    """The floored exponentials of each item on the first axis, scaled to peak at one, and the log peaks."""
    columns = plain(potentials.reshape(len(potentials), -1).T)
    rows, peaks = np.empty(columns.shape[::-1]), np.empty(len(potentials))
    if rows.size < 2 * TILE:
        _exponentiate_tile(fixed, columns, 0, rows, peaks)
    else:
        tiles = split(len(rows), rows.size // TILE)
        parallel_map(lambda tile: _exponentiate_tile(fixed, columns, tile.start, rows[tile], peaks[tile]), tiles)
    return rows.reshape(potentials.shape), peaks


@kernel
def _exponentiate_tile(
    fixed: tuple[int, ...], columns: np.ndarray, start: int, rows: np.ndarray, peaks: np.ndarray
) -> None:
    size = len(fixed) or len(columns)
    for offset in range(0, len(rows), STRIP):
        for i in range(offset, min(offset + STRIP, len(rows))):
            row, t, peak = uint64(i), uint64(start + i), -np.inf
            for k in range(size):
                peak = columns[k, t] if columns[k, t] > peak else peak
            peaks[row] = peak
            for k in range(size):
                rows[row, k] = columns[k, t] - peak
        gaps = rows[offset : offset + STRIP].reshape(-1)
        for n in range(len(gaps)):
            gaps[n] = vector_exp(LOG_FLOOR if gaps[n] < LOG_FLOOR else gaps[n])


@inlined
def _times(work: np.ndarray, vector: int, matrices: np.ndarray, matrix: int, size: int, k: int) -> Any:
    """The lanes from `k` on of the vector that starts at `work[vector]`, times `matrices[matrix]`."""
    a = b = c = d = splat(0.0)  # four sums in turn, so that no addition waits for the last
    for j in range(size):
        row = load_first(matrices, (matrix * size + j) * size + k, size - k)
        a, b, c, d = b, c, d, add(a, multiply(splat(work[uint64(vector + j)]), row))
    return add(add(a, b), add(c, d))


@kernel
def _filter(
    fixed: tuple[int, ...],
    states: np.ndarray,
    begins: np.ndarray,
    ends: np.ndarray,
    matrices: np.ndarray,
    logs: np.ndarray,
) -> None:
    """Carries the belief at each of `begins` to its end, either way, and adds the scales taken out to `logs`."""
    size = len(fixed) or states.shape[1]
    width = (size + LANES - 1) // LANES * LANES
    work, old, new = scratch(2 * width), 0, width
    for s in range(len(begins)):
        way, scale, product = 1 if ends[s] > begins[s] else -1, 0.0, 1.0
        for k in range(size):
            work[old + k] = states[begins[s], k]
            scale += work[old + k]
        for t in range(begins[s] + way, ends[s] + way, way):
            product *= scale
            if not TINY < product < 1 / TINY:  # a log at every step would cost more than the step
                logs[s], product = logs[s] + np.log(product), 1.0
            matrix = slot(len(matrices), len(states), s, max(t, t - way))
            share, total = splat(1 / scale), splat(0.0)
            for k in range(0, size, LANES):
                evidence = multiply(load_first(states, t * size + k, size - k), share)
                belief = multiply(_times(work, old, matrices, matrix, size, k), evidence)
                store(work, new + k, belief)
                store_first(states, t * size + k, size - k, belief)
                total = add(total, belief)
            scale, old, new = sum_lanes(total), new, old
        logs[s] += np.log(product)


@kernel
def _normalize(states: np.ndarray, steps: np.ndarray, logs: np.ndarray, unsafe: np.ndarray) -> None:
    for s, t in enumerate(steps):
        total = states[t].sum()
        logs[s] += np.log(total)
        unsafe[s] |= TINY / total > NEGLIGIBLE
        for k in range(states.shape[1]):
            states[t, k] = 0.0 if states[t, k] < TINY else states[t, k] / total


@kernel
def _smooth(
    fixed: tuple[int, ...],
    states: np.ndarray,
    begins: np.ndarray,
    ends: np.ndarray,
    inward: np.ndarray,
    outward: np.ndarray,
    flipped: bool,
    pairs: np.ndarray,
    unsafe: np.ndarray,
) -> None:
    """Carries the marginal at each of `begins` back over the beliefs that `_filter` left with the matrices `inward`.

    `outward` are their transposes, and `flipped` says that `inward` runs back in time.
    A pair's probability is a belief, times the matrix, times the next marginal over that belief's prediction of it.
    """
    size = len(fixed) or states.shape[1]
    width = (size + LANES - 1) // LANES * LANES
    work, flat = scratch((2 + size) * width), states.reshape(-1)
    marginal, ratios, sums = 0, width, 2 * width

    def move_sums(matrix: int, to: int) -> None:
        for j in range(size):
            for k in range(size):
                link, place = inward[matrix, j, k], sums + j * width + k
                pairs[to, k if flipped else j, j if flipped else k] = 0.0 if link < TINY else link * work[place]
                work[place] = 0.0

    for s in range(len(begins)):
        way, scale = 1 if ends[s] > begins[s] else -1, 1.0
        for k in range(0, size, LANES):
            store(work, marginal + k, load_first(states, begins[s] * size + k, size - k))
        for t in range(begins[s] + way, ends[s] + way, way):
            step = max(t, t - way)
            matrix, total = slot(len(inward), len(states), s, step), splat(0.0)
            for k in range(0, size, LANES):
                predicted = add(_times(flat, t * size, inward, matrix, size, k), splat(1e-300))
                ratio = multiply(load(work, marginal + k), divide(splat(1.0), predicted))
                store(work, ratios + k, ratio)
                total = add(total, ratio)
            for j in range(size):
                row, weight = sums + j * width, splat(states[uint64(t), j])
                for k in range(0, size, LANES):
                    store(work, row + k, add(load(work, row + k), multiply(weight, load(work, ratios + k))))
            spurious = TINY * sum_lanes(total)  # the most that the floor can have added to a probability
            if spurious > NEGLIGIBLE:
                unsafe[s] = True
            share, total = splat(1 / scale), splat(0.0)
            for k in range(0, size, LANES):
                belief = multiply(load_first(states, t * size + k, size - k), share)
                probs = zero_below(multiply(_times(work, ratios, outward, matrix, size, k), belief), splat(spurious))
                store(work, marginal + k, probs)
                store_first(states, t * size + k, size - k, probs)
                total = add(total, probs)
            scale = sum_lanes(total)
            if len(pairs) == len(states):
                move_sums(matrix, step)
        if len(pairs) < len(states) and (len(pairs) > 1 or s == len(begins) - 1):
            move_sums(min(s, len(inward) - 1), min(s, len(pairs) - 1))


def averages(unary: np.ndarray, states: np.ndarray) -> np.ndarray:
    """(T,): each step's unary under its marginal. NumPy is slow at this, because their layouts differ."""
    columns, result = plain(unary.T), np.empty(len(unary))
    fixed, tiles = unrolled(len(columns), MAX_UNROLLED), split(len(unary), unary.size // TILE)
    parallel_map(lambda tile: _average(fixed, columns, tile.start, states[tile], result[tile]), tiles)
    return result


@kernel
def _average(fixed: tuple[int, ...], columns: np.ndarray, start: int, states: np.ndarray, result: np.ndarray) -> None:
    for i in range(len(states)):
        total = 0.0
        for k in range(len(fixed) or len(columns)):
            total += columns[k, uint64(start + i)] * states[i, k]
        result[i] = total
