"""Forward-backward, Viterbi and path sampling for discrete chains laid end to end.

Every function takes the same log potentials, for S sequences with T steps in all and K states:

    unary       (T, K), fastest as a view of a (K, T) array
    initial     (1 or S, K)
    transition  (1, S or T, K, K): entry [t, j, k] is from j at t - 1 to k at t, and is ignored at starts
    starts      (S + 1,) strictly increasing offsets from 0 to T
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from numba import njit, uint64

from .sequences import checked_starts, during, group_sequences, plain, run_all
from .simd import LANES, add, load, load_first, multiply, scratch, splat, store, store_first, sum_lanes, zero_below
from .threads import parallel_map, split

# The scaled recursion raises potentials to this floor under their peak, so nothing underflows. That adds at
# most TINY / overlap to any probability, where the overlap is the product of the two messages at a step.
LOG_FLOOR = -231.0
TINY = 1e-100  # just over exp(LOG_FLOOR)
SAFE_OVERLAP = 1e-70
TILE = 131_072  # entries of the unary
MAX_UNROLLED = 16

_kernel = njit(nogil=True, cache=True, error_model="numpy")


class ChainMarginals(NamedTuple):
    states: np.ndarray  # (T, K)
    pairs: np.ndarray  # (1 or S, K, K) summed over steps, or (T, K, K) with zeros at starts
    log_normalizer: np.ndarray  # (S,)


class _Chain(NamedTuple):
    unary: np.ndarray  # (K, T)
    initial: np.ndarray  # (S, K)
    transition: np.ndarray
    starts: np.ndarray


def forward_backward(
    unary: np.ndarray,
    initial: np.ndarray,
    transition: np.ndarray,
    starts: np.ndarray,
    weights: np.ndarray | None = None,
    per_step: bool = False,
    per_sequence: bool = False,
) -> ChainMarginals:
    """Marginals of the states and of consecutive pairs, and each sequence's log-normaliser.

    The pairs are summed, unless they are asked for, or the transition varies, `per_step` or `per_sequence`.
    `weights` (T,) multiplies each step's pair, and nothing else.
    """
    chain = _prepare(unary, initial, transition, starts)
    length = len(unary)
    weights = np.ones(1) if weights is None else plain(np.broadcast_to(weights, length))
    slots = max(len(transition), length if per_step else len(chain.initial) if per_sequence else 1)
    result, unsafe = _smooth_scaled(chain, weights, slots)
    if unsafe.any():
        lengths = np.diff(chain.starts)
        redo = np.repeat(unsafe, lengths)
        result, _ = _smooth_scaled(chain, np.where(redo, 0, weights), slots)  # without their pairs
        starts = np.append(0, np.cumsum(lengths[unsafe]))
        transition = during(chain.transition, redo if len(transition) == length else unsafe)
        hard = _Chain(chain.unary[:, redo], chain.initial[unsafe], transition, starts)
        messages, result.log_normalizer[unsafe] = _filter(hard, maximize=False)
        own = redo if slots == length else unsafe
        pairs = during(result.pairs, own)
        _smooth_back(messages, hard.transition, starts, np.broadcast_to(weights, length)[redo], pairs)
        result.states[redo] = messages
        if len(result.pairs) > 1:
            result.pairs[own] = pairs
    return result


def viterbi(unary: np.ndarray, initial: np.ndarray, transition: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The most probable path (T,)."""
    chain = _prepare(unary, initial, transition, starts)
    messages, _ = _filter(chain, maximize=True)
    return _trace_back(messages, chain.transition, chain.starts, np.zeros((1, len(unary))), True)[0]


def sample_paths(
    unary: np.ndarray, initial: np.ndarray, transition: np.ndarray, starts: np.ndarray, uniforms: np.ndarray
) -> np.ndarray:
    """Joint draws of the path (draws, T), from `uniforms` (draws, T) in [0, 1)."""
    chain = _prepare(unary, initial, transition, starts)
    if uniforms.shape[1:] != (len(unary),):
        raise ValueError("there must be one uniform for each step of each draw")
    messages, _ = _filter(chain, maximize=False)
    return _trace_back(messages, chain.transition, chain.starts, plain(uniforms), False)


def averages(unary: np.ndarray, states: np.ndarray) -> np.ndarray:
    """(T,): each step's unary under its marginal. NumPy is slow at this, because their layouts differ."""
    columns, result = plain(unary.T), np.empty(len(unary))
    tiles = split(len(unary), unary.size // TILE)
    parallel_map(lambda tile: _average(columns, tile.start, states[tile], result[tile]), tiles)
    return result


@_kernel
def _average(columns: np.ndarray, start: int, states: np.ndarray, result: np.ndarray) -> None:
    for i in range(len(states)):
        total = 0.0
        for k in range(len(columns)):
            total += columns[k, uint64(start + i)] * states[i, k]
        result[i] = total


def _prepare(unary: np.ndarray, initial: np.ndarray, transition: np.ndarray, starts: np.ndarray) -> _Chain:
    length, size = unary.shape
    starts = checked_starts(starts, length)
    if transition.shape not in [(count, size, size) for count in (1, len(starts) - 1, length)]:
        raise ValueError(f"the transition must have shape (1, {len(starts) - 1} or {length}, {size}, {size})")
    initial = np.broadcast_to(initial, (len(starts) - 1, size))
    return _Chain(plain(unary.T), initial, plain(transition), starts)


def _exponentiate(potentials: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The floored exponentials of each item on the first axis, scaled to peak at one, and the log peaks."""
    columns = plain(potentials).reshape(len(potentials), -1).T
    scaled, peaks = np.empty(potentials.shape), np.empty(len(potentials))
    _shift((), columns, 0, scaled.reshape(len(scaled), -1), peaks)
    return np.exp(scaled, out=scaled), peaks


def _smooth_scaled(chain: _Chain, weights: np.ndarray, slots: int) -> tuple[ChainMarginals, np.ndarray]:
    """The marginals, with 1, S or T `slots` for pairs, and the sequences (S,) that the floor may have spoiled."""
    size, length = chain.unary.shape
    unrolled = (0,) * size if size <= MAX_UNROLLED else ()
    states = np.empty((length, size))
    per_step, varies = slots == length, len(chain.transition) == length
    per_sequence = slots > 1 and not per_step
    pairs = np.zeros((length if per_step else 0, size, size))

    def smooth(sequences: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        starts = chain.starts[sequences.start : sequences.stop + 1]
        steps, count, starts = slice(starts[0], starts[-1]), starts[-1] - starts[0], starts - starts[0]
        evidence, shifts, scales = np.empty((count, size)), np.empty(count), np.empty(count)
        transition, step_shifts = _exponentiate(during(chain.transition, steps if varies else sequences))
        initial, initial_shifts = _exponentiate(chain.initial[sequences])
        totals = np.empty((2, len(initial) if per_sequence else 1, size, size))
        unsafe = np.zeros(len(initial), bool)

        def exponentiate(tile: slice) -> None:
            _shift(unrolled, chain.unary, steps.start + tile.start, evidence[tile], shifts[tile])
            np.exp(evidence[tile], out=evidence[tile])

        # Groups of short sequences already share the threads, so only a long one gains from these maps.
        parallel_map(exponentiate, split(count, count * size // TILE))
        shared = (
            unrolled,
            starts,
            evidence,
            during(weights, steps),
            states[steps],
            pairs[steps],
            scales,
            unsafe,
        )
        directions = [
            (False, transition, initial, totals[0]),
            (True, transition.transpose(0, 2, 1).copy(), np.ones(initial.shape), totals[1]),
        ]
        large = evidence.size > TILE // 2
        for finish in (False, True):
            run_all([partial(_sweep, *shared, finish, *d) for d in directions], large)
        shifts += np.log(scales, out=scales)
        initial_shifts += shifts[starts[:-1]]
        shifts += step_shifts if varies or len(step_shifts) == 1 else np.repeat(step_shifts, np.diff(starts))
        shifts[starts[:-1]] = initial_shifts
        return totals[0] + totals[1].mT, np.add.reduceat(shifts, starts[:-1]), unsafe

    totals, log_normalizers, unsafe = zip(*parallel_map(smooth, group_sequences(chain.starts, TILE // size)))
    if not per_step:
        pairs = np.concatenate(totals) if per_sequence else np.sum(totals, axis=0)
    return ChainMarginals(states, pairs, np.concatenate(log_normalizers)), np.concatenate(unsafe)


@_kernel
def _shift(unrolled: tuple[int, ...], columns: np.ndarray, start: int, rows: np.ndarray, peaks: np.ndarray) -> None:
    """Copy the columns from `start` into `rows`, less their peaks and floored."""
    size = len(unrolled) or len(columns)
    for i in range(len(rows)):
        t, peak = uint64(start + i), -np.inf
        for k in range(size):
            peak = columns[k, t] if columns[k, t] > peak else peak
        peaks[i] = peak
        for k in range(size):
            gap = columns[k, t] - peak
            rows[i, k] = LOG_FLOOR if gap < LOG_FLOOR else gap


@_kernel
def _sweep(
    unrolled: tuple[int, ...],
    starts: np.ndarray,
    evidence: np.ndarray,
    weights: np.ndarray,
    states: np.ndarray,
    pairs: np.ndarray,
    scales: np.ndarray,
    unsafe: np.ndarray,
    finish: bool,
    reverse: bool,
    matrices: np.ndarray,
    edges: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Half of the recursion in one direction. The two directions can run at once.

    The first half goes from `edges` to the middle of each sequence, leaves its messages in `states`, and
    its last belief in `edges`. The `finish` goes on from there, and turns the messages that the other
    direction left into marginals. Pairs go to `pairs`, or if that is empty, to `totals`, oriented like
    `matrices`. A tuple's length is a constant to the compiler, so `unrolled`, if not empty, fixes K.
    """
    size = len(unrolled) or evidence.shape[1]
    width = (size + LANES - 1) // LANES * LANES
    # A belief is a message times the evidence. The old and the new one swap places at each step.
    work = scratch((4 + size) * width)
    old, new, joint, onward, sums = 0, width, 2 * width, 3 * width, 4 * width
    for s in range(len(starts) - 1):
        length = starts[s + 1] - starts[s]
        middle = length - length // 2 if reverse else length // 2
        scale = 0.0
        for k in range(size):
            work[old + k] = edges[s, k]
            scale += edges[s, k]
        for i in range(middle if finish else 0, length if finish else middle):
            t = starts[s + 1] - 1 - i if reverse else starts[s] + i
            step = t + reverse
            matrix = _slot(len(matrices), len(evidence), s, step) * size * size
            reciprocal, beliefs, overlaps = 1 / scale, splat(0.0), splat(0.0)
            for k in range(0, size, LANES):
                if i == 0:
                    message = load(work, old + k)
                else:
                    message = splat(0.0)
                    for j in range(size):
                        row = load_first(matrices, matrix + j * size + k, size - k)
                        message = add(message, multiply(splat(work[uint64(old + j)]), row))
                    message = multiply(message, splat(reciprocal))
                local = load_first(evidence, t * size + k, size - k)
                belief = multiply(message, local)
                store(work, new + k, belief)
                beliefs = add(beliefs, belief)
                if finish:
                    other = load_first(states, t * size + k, size - k)
                    product = multiply(belief, other)
                    overlaps = add(overlaps, product)
                    store(work, joint + k, zero_below(product, splat(TINY)))
                    store(work, onward + k, zero_below(multiply(local, other), splat(TINY)))
                else:
                    store_first(states, t * size + k, size - k, message)
            scale = sum_lanes(beliefs)
            if not reverse:
                scales[uint64(t)] = scale
            if finish:
                overlap = sum_lanes(overlaps)
                if overlap < SAFE_OVERLAP:
                    unsafe[s] = True
                share = 1 / overlap
                for k in range(0, size, LANES):
                    store_first(states, t * size + k, size - k, multiply(load(work, joint + k), splat(share)))
                if i > (middle if reverse else 0):  # the pair across the middle belongs to the forward half
                    share *= reciprocal * weights[uint64(min(step, len(weights) - 1))]
                    for k in range(0, size, LANES):
                        right = multiply(load(work, onward + k), splat(share))
                        for j in range(size):
                            # An impossible step must get no probability at all.
                            row = zero_below(load_first(matrices, matrix + j * size + k, size - k), splat(TINY))
                            pair = multiply(multiply(splat(work[uint64(old + j)]), right), row)
                            store(work, sums + j * width + k, add(load(work, sums + j * width + k), pair))
                    if len(pairs):
                        for j in range(size):
                            for k in range(size):
                                pairs[step, k if reverse else j, j if reverse else k] = work[sums + j * width + k]
                                work[sums + j * width + k] = 0.0
            old, new = new, old
        for k in range(size):
            edges[s, k] = work[old + k]
        if len(totals) > 1 or s == len(starts) - 2:
            for j in range(size):
                for k in range(size):
                    totals[min(s, len(totals) - 1), j, k] = work[sums + j * width + k]
                    work[sums + j * width + k] = 0.0


@njit(inline="always")
def _slot(slots: int, length: int, sequence: int, step: int) -> int:
    """The place of a step in an array with 1, S or T entries."""
    return step if slots == length else min(sequence, slots - 1)


def _filter(chain: _Chain, maximize: bool) -> tuple[np.ndarray, np.ndarray]:
    """Normalised log forward messages (T, K), evidence included, and the log-normalisers (S,)."""
    messages = chain.unary.T.copy()
    messages[chain.starts[:-1]] += chain.initial
    return messages, _filter_in_place(messages, chain.transition, chain.starts, maximize)


@_kernel
def _filter_in_place(messages: np.ndarray, transition: np.ndarray, starts: np.ndarray, maximize: bool) -> np.ndarray:
    size = messages.shape[1]
    log_normalizer, terms = np.zeros(len(starts) - 1), np.empty(size)
    for s in range(len(starts) - 1):
        for t in range(starts[s], starts[s + 1]):
            if t > starts[s]:
                for k in range(size):
                    _incoming(messages, transition, s, t, k, terms)
                    messages[t, k] += _peak(terms) if maximize else _softmax(terms)
            for k in range(size):
                terms[k] = messages[t, k]
            shift = _peak(terms) if maximize else _softmax(terms)
            log_normalizer[s] += shift
            for k in range(size):
                messages[t, k] -= shift
    return log_normalizer


@_kernel
def _smooth_back(
    messages: np.ndarray, transition: np.ndarray, starts: np.ndarray, weights: np.ndarray, pairs: np.ndarray
) -> None:
    """Turn log forward messages into marginals in place, and add to `pairs` (1, S or T, K, K)."""
    size = messages.shape[1]
    terms, earlier = np.empty(size), np.empty(size)
    for s in range(len(starts) - 1):
        _softmax(messages[starts[s + 1] - 1])
        for t in range(starts[s + 1] - 1, starts[s], -1):
            earlier[:] = 0
            for k in range(size):
                if messages[t, k] < TINY:
                    continue
                _incoming(messages, transition, s, t, k, terms)
                _softmax(terms)
                for j in range(size):
                    earlier[j] += terms[j] * messages[t, k]
                    pairs[_slot(len(pairs), len(messages), s, t), j, k] += weights[t] * terms[j] * messages[t, k]
            for j in range(size):
                messages[t - 1, j] = earlier[j]


@_kernel
def _trace_back(
    messages: np.ndarray, transition: np.ndarray, starts: np.ndarray, uniforms: np.ndarray, maximize: bool
) -> np.ndarray:
    size = messages.shape[1]
    paths, terms = np.empty(uniforms.shape, np.int64), np.empty(size)
    for draw in range(len(paths)):
        for s in range(len(starts) - 1):
            for k in range(size):
                terms[k] = messages[starts[s + 1] - 1, k]
            for t in range(starts[s + 1] - 1, starts[s] - 1, -1):
                paths[draw, t] = np.argmax(terms) if maximize else _draw(terms, uniforms[draw, t])
                if t > starts[s]:
                    _incoming(messages, transition, s, t, paths[draw, t], terms)
    return paths


@_kernel
def _incoming(messages: np.ndarray, transition: np.ndarray, s: int, t: int, state: int, terms: np.ndarray) -> None:
    for j in range(len(terms)):
        terms[j] = messages[t - 1, j] + transition[_slot(len(transition), len(messages), s, t), j, state]


@_kernel
def _peak(terms: np.ndarray) -> float:
    peak = terms[0]
    for k in range(1, len(terms)):
        peak = max(peak, terms[k])
    return peak


@_kernel
def _softmax(terms: np.ndarray) -> float:
    """Turn log weights into probabilities in place, and return their log-normaliser."""
    peak, total = _peak(terms), 0.0
    if peak == -np.inf:
        return peak
    for k in range(len(terms)):
        terms[k] = 0.0 if terms[k] - peak < LOG_FLOOR else np.exp(terms[k] - peak)
        total += terms[k]
    for k in range(len(terms)):
        terms[k] /= total
    return peak + np.log(total)


@_kernel
def _draw(terms: np.ndarray, uniform: float) -> int:
    _softmax(terms)
    state = 0
    for k in range(len(terms)):
        if terms[k] > 0 and uniform >= 0:  # rounding must never pick an impossible state
            state = k
            uniform -= terms[k]
    return state
