"""Loops over sparse designs: those of `designs`, over the rows `start` to `stop`, and the search for equal rows.

A design comes as its CSR pointers, columns and values. A flat table has `block` entries for each of the `codes`, if
there are any, and for two designs a block has rows of that `width`.
"""

import numpy as np
from numba import uint64
from numpy import ndarray as Array

from ..compiled import kernel

SINGLE, PAIR, TRIANGLE = range(3)


@kernel
def gather(
    pointers: Array,
    columns: Array,
    values: Array,
    pointers2: Array,
    columns2: Array,
    values2: Array,
    codes: Array,
    block: int,
    width: int,
    form: int,
    start: int,
    stop: int,
    table: Array,
    out: Array,
) -> None:
    for n in range(start, stop):
        base, total = codes[n] * block if len(codes) else 0, 0.0
        for p in range(uint64(pointers[n]), uint64(pointers[n + 1])):
            if form == SINGLE:
                total += values[p] * table[uint64(base + columns[p])]
                continue
            line, inner = base + columns[p] * width, 0.0
            for q in range(p if form == TRIANGLE else uint64(pointers2[n]), uint64(pointers2[n + 1])):
                inner += values2[q] * table[uint64(line + columns2[q])]
            total += values[p] * inner
        out[n] = total


@kernel
def scatter(
    pointers: Array,
    columns: Array,
    values: Array,
    pointers2: Array,
    columns2: Array,
    values2: Array,
    codes: Array,
    block: int,
    width: int,
    form: int,
    start: int,
    stop: int,
    weights: Array,
    size: int,
) -> Array:
    table = np.zeros(size)
    for n in range(start, stop):
        base = codes[n] * block if len(codes) else 0
        for p in range(uint64(pointers[n]), uint64(pointers[n + 1])):
            weight = weights[n] * values[p]
            if form == SINGLE:
                table[uint64(base + columns[p])] += weight
                continue
            line = base + columns[p] * width
            for q in range(p if form == TRIANGLE else uint64(pointers2[n]), uint64(pointers2[n + 1])):
                table[uint64(line + columns2[q])] += weight * values2[q]
    return table


@kernel
def gram_times_one(pointers: Array, columns: Array, values: Array, vector: Array) -> Array:
    """X' X times a vector, in one pass over X."""
    out = np.zeros_like(vector)
    for n in range(len(pointers) - 1):
        total = 0.0
        for p in range(uint64(pointers[n]), uint64(pointers[n + 1])):
            total += values[p] * vector[uint64(columns[p])]
        for p in range(uint64(pointers[n]), uint64(pointers[n + 1])):
            out[uint64(columns[p])] += values[p] * total
    return out


@kernel
def gram_times(pointers: Array, columns: Array, values: Array, vectors: Array) -> Array:
    """The same for (columns, 4) vectors, at about twice the cost."""
    out = np.zeros_like(vectors)
    flat, sums = vectors.ravel(), out.ravel()
    one, two, three = uint64(1), uint64(2), uint64(3)
    for n in range(len(pointers) - 1):
        a = b = c = d = 0.0
        for p in range(uint64(pointers[n]), uint64(pointers[n + 1])):
            at, x = uint64(4 * columns[p]), values[p]
            a, b, c, d = a + x * flat[at], b + x * flat[at + one], c + x * flat[at + two], d + x * flat[at + three]
        for p in range(uint64(pointers[n]), uint64(pointers[n + 1])):
            at, x = uint64(4 * columns[p]), values[p]
            new = sums[at] + x * a, sums[at + one] + x * b, sums[at + two] + x * c, sums[at + three] + x * d
            sums[at], sums[at + one], sums[at + two], sums[at + three] = new
    return out
