"""The pass over categorical variables whose logits are weighted sums of products of two data columns (mixtures).

The products exist only in registers. Each is made once for a block of states, on the way to the logits and again on
the way to the sums, which BLAS would have to read from memory.
"""

from typing import Any

import numpy as np
from numba import uint64
from numba.core.codegen import get_host_cpu_features

from ..compiled import read_only, reordered_kernel
from ..simd import LANES, load, multiply, multiply_add, registers, scratch, splat, store, sum_lanes
from ..threads import parallel_map, split
from ..tile_kernels import normalize

_STRIP = 256  # rows, so that a strip's columns and probabilities stay in the nearest caches
_PITCH = _STRIP + LANES  # a power of two would thrash them
_ROOM = 24 if "+avx512f" in get_host_cpu_features() else 6  # running sums that fit the registers
_MOST_STATES, _MOST_DEPTH = 6, 4  # in a block
_FAINT = -60.0  # a state whose log-probability stays under this all along a strip is left out of it
_WORK_PER_PART = 2**21
_MOST_PARTS, _MOST_PARTIAL_SUMS = 64, 2**22
_TILE = 2**15

_NONE: Any = np.empty(0)


def product_pass(
    data: np.ndarray,
    pairs: np.ndarray,
    weights: np.ndarray,
    counts: np.ndarray | None = None,
    labels: np.ndarray | None = None,
) -> tuple[float, np.ndarray]:
    """The log-normaliser, and its gradient with respect to `weights` (F, K).

    Feature f of a row of `data` (N, D) is the product of its columns `pairs[f]`, where column D is all ones. The row's
    logits are its features times `weights`, and it counts `counts[n]` times. Given `labels` (N,), those take the place
    of the softmax.
    """
    blocks = _Blocks(data, pairs, weights)

    def run(part: slice) -> tuple[float, np.ndarray]:
        normalizer, sums = 0.0, np.zeros((len(blocks.pairs), weights.shape[1] + 1))
        for start in range(part.start, part.stop, _TILE):
            rows = slice(start, min(start + _TILE, part.stop))
            copies = np.ones(rows.stop - start) if counts is None else counts[rows].copy()
            given = _NONE if labels is None else labels[rows].astype(float)
            peaks, totals = blocks.run(rows, copies, given, _NONE, sums)
            normalizer += float(np.einsum("n,n", np.log(totals) + peaks, copies)) if labels is None else 0.0
        return normalizer, sums

    normalizers, sums = zip(*parallel_map(run, blocks.parts))
    return sum(normalizers), sum(sums[1:], sums[0])[: len(pairs), :-1]


def draw(data: np.ndarray, pairs: np.ndarray, weights: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Each row's state at its level (N,) of its distribution function."""
    blocks, states = _Blocks(data, pairs, weights), np.array(levels, dtype=float)
    parallel_map(lambda rows: blocks.run(rows, _NONE, _NONE, states[rows], np.empty((0, 0))), blocks.parts)
    return states.astype(np.intp)


def all_logits(data: np.ndarray, pairs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(N, K), with each state's column contiguous."""
    blocks, result = _Blocks(data, pairs, weights), np.empty((weights.shape[1], len(data)))

    def fill(rows: slice) -> None:
        _fill_logits(blocks.data[rows], blocks.pairs, blocks.weights, result, rows.start, *blocks.shape)

    parallel_map(fill, blocks.parts)
    return result.T


class _Blocks:
    """The arguments, padded to whole blocks. A tuple's length is a constant to the compiler."""

    def __init__(self, data: np.ndarray, pairs: np.ndarray, weights: np.ndarray) -> None:
        self.data = read_only(data)
        features, self.states = weights.shape
        count = -(-self.states // _MOST_STATES)
        width = max(-(-self.states // count), 2)
        depth = next(depth for depth in (_MOST_DEPTH, 2, 1) if depth * width <= _ROOM)
        self.shape = (0,) * width, (0,) * depth
        self.pairs = np.zeros((-(-features // depth) * depth, 2), np.uint64)
        self.pairs[:features] = pairs * _PITCH
        padded = np.zeros((features, count * width))
        padded[:, : self.states] = weights
        self.weights = np.ascontiguousarray(padded.reshape(features, count, width).transpose(1, 0, 2))
        parts = min(len(data) * (features + 8) * self.states // _WORK_PER_PART, _MOST_PARTIAL_SUMS // padded.size)
        self.parts = split(len(data), 2 ** (min(max(parts, 1), _MOST_PARTS).bit_length() - 1))

    def run(self, rows: slice, copies: np.ndarray, labels: np.ndarray, levels: np.ndarray, sums: np.ndarray) -> Any:
        return _pass(self.data[rows], self.pairs, self.weights, self.states, copies, labels, levels, sums, *self.shape)


@reordered_kernel
def _pass(data, pairs, weights, states, copies, labels, levels, sums, wide, deep):  # type: ignore[no-untyped-def]
    """Adds to `sums`; or, given `levels`, overwrites them with states. Returns each row's peak and total."""
    length, order = data.shape
    size = len(weights) * len(wide) + 1  # the last row stays empty, and fills out a block
    columns = scratch((order + 1) * _PITCH).reshape(order + 1, _PITCH)
    logits, probs = scratch(size * _PITCH).reshape(size, _PITCH), scratch(size * _PITCH).reshape(size, _PITCH)
    result, live = np.empty((2, length)), np.empty(size + len(wide), np.uint64)
    peaks, totals = result[0], result[1]
    for start in range(0, length, _STRIP):
        stop = min(start + _STRIP, length)
        count = _transpose(data[start:stop], columns)
        if len(labels):
            for k in range(states):
                row, given = probs[k], labels[start:stop]
                for n in range(count):
                    row[n] = given[n] == k
        else:
            _logits(columns, pairs, weights, logits, count, wide, deep)
            normalize(logits[:states], probs[:states], 0, peaks[start:stop], totals[start:stop], _FAINT)
        if len(levels):
            _quantiles(probs[:states], levels[start:stop], logits[0])
            continue
        found, weight = 0, copies[start:stop]
        for k in range(states):
            row, mass = probs[k], 0.0
            for n in range(count):
                row[n] *= weight[n]
                mass += row[n]
            row[count:] = 0.0
            live[found] = k
            found += mass != 0
        live[found:] = size - 1
        _add_sums(columns, pairs, probs, live[: -(-found // len(wide)) * len(wide)], count, sums, wide, deep)
    return result  # with a tuple of arrays, Numba would turn Ctrl-C into a SystemError


@reordered_kernel
def _fill_logits(data, pairs, weights, result, first, wide, deep):  # type: ignore[no-untyped-def]
    columns = scratch((data.shape[1] + 1) * _PITCH).reshape(-1, _PITCH)
    logits = scratch(len(weights) * len(wide) * _PITCH).reshape(-1, _PITCH)
    for start in range(0, len(data), _STRIP):
        count = _transpose(data[start : start + _STRIP], columns)
        _logits(columns, pairs, weights, logits, count, wide, deep)
        for k in range(len(result)):
            row, out = logits[k], result[k, first + start : first + start + count]
            for n in range(count):
                out[n] = row[n]


@reordered_kernel
def _transpose(strip: np.ndarray, columns: np.ndarray) -> int:
    """Writes the strip's columns and one of ones. Returns their length."""
    for n in range(len(strip)):
        for i in range(strip.shape[1]):
            columns[i, n] = strip[n, i]
    columns[-1] = 1.0
    return len(strip)


@reordered_kernel
def _logits(columns, pairs, weights, logits, count, wide, deep):  # type: ignore[no-untyped-def]
    width, depth = len(wide), len(deep)
    running, products = registers(_ROOM), registers(_MOST_DEPTH)
    for block in range(len(weights)):
        own = weights[block]
        for n in range(0, count, depth * LANES):
            for j in range(width * depth):
                store(running, j * LANES, splat(0.0))
            for f in range(len(own)):
                left, right = pairs[f, 0] + uint64(n), pairs[f, 1] + uint64(n)
                for r in range(depth):
                    at = uint64(r * LANES)
                    store(products, at, multiply(load(columns, left + at), load(columns, right + at)))
                for k in range(width):
                    weight = splat(own[f, k])
                    for r in range(depth):
                        j = (k * depth + r) * LANES
                        store(running, j, multiply_add(weight, load(products, r * LANES), load(running, j)))
            for k in range(width):
                for r in range(depth):
                    store(logits, (block * width + k) * _PITCH + n + r * LANES, load(running, (k * depth + r) * LANES))


@reordered_kernel
def _add_sums(columns, pairs, probs, live, count, sums, wide, deep):  # type: ignore[no-untyped-def]
    width, depth = len(wide), len(deep)
    running, products = registers(_ROOM), registers(_MOST_DEPTH)
    for block in range(0, len(live), width):
        states = live[block : block + width]
        for f in range(0, len(pairs), depth):
            own = pairs[f : f + depth]
            for j in range(width * depth):
                store(running, j * LANES, splat(0.0))
            for n in range(0, count, LANES):
                for r in range(depth):
                    left, right = own[r, 0] + uint64(n), own[r, 1] + uint64(n)
                    store(products, r * LANES, multiply(load(columns, left), load(columns, right)))
                for k in range(width):
                    share = load(probs, states[k] * uint64(_PITCH) + uint64(n))
                    for r in range(depth):
                        j = (k * depth + r) * LANES
                        store(running, j, multiply_add(share, load(products, r * LANES), load(running, j)))
            for k in range(width):
                state = min(states[k], uint64(sums.shape[1] - 1))
                for r in range(depth):
                    sums[uint64(f + r), state] += sum_lanes(load(running, (k * depth + r) * LANES))


@reordered_kernel
def _quantiles(probs: np.ndarray, levels: np.ndarray, left: np.ndarray) -> None:
    for n in range(len(levels)):
        left[n], levels[n] = levels[n], 0.0
    for row in probs[:-1]:
        for n in range(len(levels)):
            left[n] -= row[n]
            levels[n] += left[n] >= 0
