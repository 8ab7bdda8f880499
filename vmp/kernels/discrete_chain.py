"""Forward-backward, Viterbi and path sampling for discrete chains laid end to end.

Every function takes the same log potentials, for S sequences with T steps in all and K states:

    unary       (T, K), fastest as a view of a (K, T) array
    initial     (1 or S, K)
    transition  (1 or T, K, K): entry [t, j, k] is from j at t - 1 to k at t, and is ignored at starts
    starts      (S + 1,) strictly increasing offsets from 0 to T
"""

from typing import NamedTuple

import numpy as np
from numba import njit, uint64

from vmp.kernels.threads import parallel_map, split

# The scaled recursion raises potentials to this floor under their peak, so nothing underflows. That adds at
# most TINY / overlap to any probability, where the overlap is the product of the two messages at a step.
LOG_FLOOR = -231.0
TINY = 1e-100  # just over exp(LOG_FLOOR)
SAFE_OVERLAP = 1e-70
TILE = 65_536  # entries
MAX_UNROLLED = 12

_kernel = njit(nogil=True, cache=True, error_model="numpy", fastmath={"contract", "reassoc", "nsz"})
_exact_kernel = njit(nogil=True, cache=True, error_model="numpy")


class ChainMarginals(NamedTuple):
    states: np.ndarray  # (T, K), a view of a (K, T) array
    pairs: np.ndarray  # (1, K, K) summed over steps, or (T, K, K) with zeros at starts
    log_normalizer: np.ndarray  # (S,)


class _Chain(NamedTuple):
    unary: np.ndarray  # (K, T)
    initial: np.ndarray  # (S, K)
    transition: np.ndarray
    starts: np.ndarray

    def select(self, sequences: slice) -> tuple[slice, "_Chain"]:
        starts = self.starts[sequences.start : sequences.stop + 1]
        steps = slice(starts[0], starts[-1])
        transition = during(self.transition, steps)
        return steps, _Chain(self.unary[:, steps], self.initial[sequences], transition, starts - starts[0])


def forward_backward(
    unary: np.ndarray,
    initial: np.ndarray,
    transition: np.ndarray,
    starts: np.ndarray,
    weights: np.ndarray | None = None,
    per_step: bool = False,
) -> ChainMarginals:
    """Marginals of the states and of consecutive pairs, and each sequence's log-normaliser.

    The pairs are summed over steps unless `per_step` is set or the transition varies. `weights` (T,)
    multiplies each step's pair, and nothing else.
    """
    chain = _prepare(unary, initial, transition, starts)
    size, length = chain.unary.shape
    per_step = per_step or len(transition) > 1
    states = np.empty((size, length))
    pairs = np.empty((length, size, size)) if per_step else None
    step_weights = np.ones(length) if weights is None else np.array(weights, np.float64)
    step_weights[chain.starts[:-1]] = 0

    def smooth(sequences: slice) -> tuple[np.ndarray, np.ndarray]:
        steps, part = chain.select(sequences)
        return _smooth(part, step_weights[steps], states[:, steps], None if pairs is None else pairs[steps])

    totals, log_normalizers = zip(*parallel_map(smooth, group_sequences(chain.starts, TILE // size)))
    pairs = np.sum(totals, axis=0)[None] if pairs is None else pairs
    return ChainMarginals(states.T, pairs, np.concatenate(log_normalizers))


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


def group_sequences(starts: np.ndarray, steps: int) -> list[slice]:
    """Runs of whole sequences with about this many steps each."""
    length = starts[-1]
    cuts = np.searchsorted(starts, [part.start for part in split(length, length // max(steps, 1))])
    bounds = sorted({*cuts.tolist(), len(starts) - 1})
    return [slice(*bound) for bound in zip(bounds, bounds[1:])]


def checked_starts(starts: np.ndarray, length: int) -> np.ndarray:
    starts = np.array(starts, np.int64)
    if len(starts) < 2 or starts[0] != 0 or starts[-1] != length or (starts[1:] <= starts[:-1]).any():
        raise ValueError(f"starts must increase strictly from 0 to {length}")
    return starts


def during(array: np.ndarray, steps: slice) -> np.ndarray:
    """A slice of an array whose first axis may be broadcast."""
    return array if len(array) == 1 else array[steps]


def plain(array: np.ndarray) -> np.ndarray:
    """Numba would otherwise compile once for each layout and flag."""
    return np.require(array, np.float64, ["C", "W"])


def _prepare(unary: np.ndarray, initial: np.ndarray, transition: np.ndarray, starts: np.ndarray) -> _Chain:
    length, size = unary.shape
    starts = checked_starts(starts, length)
    if transition.shape not in ((1, size, size), (length, size, size)):
        raise ValueError(f"the transition must have shape (1 or {length}, {size}, {size})")
    transition = plain(transition)
    if len(transition) > 1 and not np.isfinite(transition[starts[:-1]]).all():
        transition = transition.copy()
        transition[starts[:-1]] = 0
    initial = np.broadcast_to(initial, (len(starts) - 1, size))
    return _Chain(np.asarray(unary, np.float64).T, initial, transition, starts)


def _exponentiate(potentials: np.ndarray, axis: int | tuple[int, ...], out: np.ndarray) -> np.ndarray:
    """Fill `out` with the exponentials, scaled to peak at one and floored, and return the log peaks."""
    peaks = potentials.max(axis=axis, keepdims=True)
    with np.errstate(invalid="ignore"):
        np.subtract(potentials, peaks, out=out)
    np.exp(np.maximum(out, LOG_FLOOR, out=out), out=out)
    return peaks.reshape(-1)


def _smooth(
    chain: _Chain, weights: np.ndarray, states: np.ndarray, pairs: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Fill `states` (K, T) and any `pairs`; return the sum of pairs if there are none, and log-normalisers.

    One long sequence is spread over the threads here; groups of short ones already are.
    """
    size, length = chain.unary.shape
    tiles = split(length, length * size // TILE)
    evidence, forward, backward = (np.empty((size, length)) for _ in range(3))
    initial, transition = np.empty(chain.initial.shape), np.empty(chain.transition.shape)
    scales, overlaps = np.empty(length), np.empty(length)
    firsts = chain.starts[:-1]

    shifts = np.concatenate(
        parallel_map(lambda t: _exponentiate(chain.unary[:, t], 0, evidence[:, t]), tiles)
    )
    step_shifts = np.full(length, _exponentiate(chain.transition, (1, 2), transition))
    step_shifts[firsts] = _exponentiate(chain.initial.T, 0, initial.T)

    unrolled = (0,) * size if size <= MAX_UNROLLED else ()
    directions = [
        (transition.transpose(0, 2, 1).copy(), initial, False, forward, scales),
        (transition, np.ones(initial.shape), True, backward, overlaps),  # its scales are not needed
    ]
    parallel_map(lambda direction: _recurse(unrolled, evidence, chain.starts, *direction), directions)
    transition[transition < TINY] = 0  # an impossible step must get no probability at all

    def combine(tile: slice) -> np.ndarray:
        left, right = _combine(evidence, forward, backward, scales, weights, tile.start, overlaps[tile])
        np.multiply(forward[:, tile], right, out=states[:, tile])
        if pairs is None:
            return transition[0] * (left @ right.T)
        np.multiply(left.T[:, :, None] * right.T[:, None, :], during(transition, tile), out=pairs[tile])
        return np.zeros((size, size))

    totals = parallel_map(combine, tiles)
    log_normalizer = np.add.reduceat(np.log(scales) + shifts + step_shifts, firsts)
    unsafe = np.logical_or.reduceat(overlaps < SAFE_OVERLAP, firsts)
    if unsafe.any():
        redo = np.repeat(unsafe, np.diff(chain.starts))
        redo_weights, weights = weights[redo], np.where(redo, 0, weights)
        totals = parallel_map(combine, tiles)
        starts = np.append(0, np.cumsum(np.diff(chain.starts)[unsafe]))
        log_transition = chain.transition if len(transition) == 1 else chain.transition[redo]
        hard = _Chain(chain.unary[:, redo], chain.initial[unsafe], log_transition, starts)
        messages, log_normalizer[unsafe] = _filter(hard, maximize=False)
        redone = np.zeros((1 if pairs is None else len(messages), size, size))
        _smooth_back(messages, log_transition, starts, redo_weights, redone)
        states[:, redo] = messages.T
        if pairs is None:
            totals.append(redone[0])
        else:
            pairs[redo] = redone
    return np.sum(totals, axis=0), log_normalizer


@_kernel
def _recurse(
    unrolled: tuple[int, ...],
    evidence: np.ndarray,
    starts: np.ndarray,
    matrices: np.ndarray,
    edges: np.ndarray,
    reverse: bool,
    messages: np.ndarray,
    scales: np.ndarray,
) -> None:
    """The message (K, T) that reaches each step from one side, and its product with that step's evidence.

    A tuple's length is a constant to the compiler, so `unrolled`, if not empty, fixes the number of states.
    """
    size = len(unrolled) or len(evidence)
    belief = np.empty(size)
    for s in range(len(starts) - 1):
        first, last = starts[s], starts[s + 1] - 1
        scale = 1.0
        for k in range(size):
            messages[k, last if reverse else first] = edges[s, k]
        for i in range(last - first + 1):
            t = uint64(last - i if reverse else first + i)
            if i:
                step = uint64(min(last - i + 1 if reverse else first + i, len(matrices) - 1))
                reciprocal = 1 / scale
                for k in range(size):
                    total = 0.0
                    for j in range(size):
                        total += matrices[step, k, j] * belief[j]
                    messages[k, t] = total * reciprocal
            scale = 0.0
            for k in range(size):
                belief[k] = messages[k, t] * evidence[k, t]
                scale += belief[k]
            scales[t] = scale


@_exact_kernel
def _combine(
    evidence: np.ndarray,
    forward: np.ndarray,
    backward: np.ndarray,
    scales: np.ndarray,
    weights: np.ndarray,
    start: int,
    overlaps: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """For one tile, fill `overlaps` and return the factors of the marginals.

    A weighted pair is `left[j] * transition[j, k] * right[k]`, and a state `forward[k] * right[k]`.
    """
    size, length = len(evidence), len(overlaps)
    left, right = np.zeros((size, length)), np.empty((size, length))
    overlaps[:] = 0
    for k in range(size):
        for i in range(length):
            t = uint64(start + i)
            overlaps[i] += forward[k, t] * evidence[k, t] * backward[k, t]
    reciprocals = 1 / overlaps
    skip = int(start == 0)
    left_scales = weights[start + skip : start + length] / scales[start + skip - 1 : start + length - 1]
    for k in range(size):
        for i in range(length):
            t = uint64(start + i)
            onward = evidence[k, t] * backward[k, t]
            right[k, i] = 0.0 if onward * forward[k, t] < TINY else onward * reciprocals[i]
        for i in range(length - skip):
            t = uint64(start + skip + i - 1)
            belief = forward[k, t] * evidence[k, t]
            left[k, uint64(skip + i)] = 0.0 if belief < TINY else belief * left_scales[i]
    return left, right


def _filter(chain: _Chain, maximize: bool) -> tuple[np.ndarray, np.ndarray]:
    """Normalised log forward messages (T, K), evidence included, and the log-normalisers (S,)."""
    messages = chain.unary.T.copy()
    messages[chain.starts[:-1]] += chain.initial
    return messages, _filter_in_place(messages, chain.transition, chain.starts, maximize)


@_exact_kernel
def _filter_in_place(
    messages: np.ndarray, transition: np.ndarray, starts: np.ndarray, maximize: bool
) -> np.ndarray:
    size = messages.shape[1]
    log_normalizer, terms = np.zeros(len(starts) - 1), np.empty(size)
    for s in range(len(starts) - 1):
        for t in range(starts[s], starts[s + 1]):
            if t > starts[s]:
                for k in range(size):
                    _incoming(messages, transition, t, k, terms)
                    messages[t, k] += _peak(terms) if maximize else _softmax(terms)
            for k in range(size):
                terms[k] = messages[t, k]
            shift = _peak(terms) if maximize else _softmax(terms)
            log_normalizer[s] += shift
            for k in range(size):
                messages[t, k] -= shift
    return log_normalizer


@_exact_kernel
def _smooth_back(
    messages: np.ndarray, transition: np.ndarray, starts: np.ndarray, weights: np.ndarray, pairs: np.ndarray
) -> None:
    """Turn log forward messages into marginals in place, and add to `pairs` (1 or T, K, K)."""
    size = messages.shape[1]
    terms, earlier = np.empty(size), np.empty(size)
    for s in range(len(starts) - 1):
        _softmax(messages[starts[s + 1] - 1])
        for t in range(starts[s + 1] - 1, starts[s], -1):
            earlier[:] = 0
            for k in range(size):
                if messages[t, k] < TINY:
                    continue
                _incoming(messages, transition, t, k, terms)
                _softmax(terms)
                for j in range(size):
                    earlier[j] += terms[j] * messages[t, k]
                    pairs[min(t, len(pairs) - 1), j, k] += weights[t] * terms[j] * messages[t, k]
            for j in range(size):
                messages[t - 1, j] = earlier[j]


@_exact_kernel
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
                    _incoming(messages, transition, t, paths[draw, t], terms)
    return paths


@_exact_kernel
def _incoming(messages: np.ndarray, transition: np.ndarray, t: int, state: int, terms: np.ndarray) -> None:
    for j in range(len(terms)):
        terms[j] = messages[t - 1, j] + transition[min(t, len(transition) - 1), j, state]


@_exact_kernel
def _peak(terms: np.ndarray) -> float:
    peak = terms[0]
    for k in range(1, len(terms)):
        peak = max(peak, terms[k])
    return peak


@_exact_kernel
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


@_exact_kernel
def _draw(terms: np.ndarray, uniform: float) -> int:
    _softmax(terms)
    state = 0
    for k in range(len(terms)):
        if terms[k] > 0 and uniform >= 0:  # rounding must never pick an impossible state
            state = k
            uniform -= terms[k]
    return state
