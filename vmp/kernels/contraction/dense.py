"""Functions for dense operations, built once from integer subscripts. None depends on a tile's length."""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from operator import call, itemgetter, methodcaller, mul
from string import ascii_letters
from typing import Any

import numpy as np

from .tensors import Labels

Function = Callable[..., np.ndarray]
_TINY = 700  # multiplications; under this, einsum's one call beats reshaping for BLAS


@lru_cache(maxsize=4096)
def aligner(labels: Labels, out: Labels) -> Function:
    """Puts an array's axes in the order `out`, with length 1 for those it lacks."""
    if labels == out:
        return lambda array: array
    order = tuple(labels.index(label) for label in out if label in labels)
    index = tuple(slice(None) if label in labels else None for label in out)
    if order == tuple(range(len(order))):
        return itemgetter(index)
    if len(order) == len(out):
        return methodcaller("transpose", order)
    return lambda array: array.transpose(order)[index]


def pointwise(function: Function, subscripts: Sequence[Labels], order: Labels) -> Function:
    if all(labels == order for labels in subscripts):
        return function
    aligners = [aligner(labels, order) for labels in subscripts]
    if len(aligners) == 2:
        left, right = aligners
        return lambda a, b: function(left(a), right(b))
    return lambda *arrays: function(*map(call, aligners, arrays))


def weighted_sum(weights: Sequence[float], subscripts: Sequence[Labels], out: Labels) -> Function:
    """Give the inputs with the fewest axes first, so that they are added while still small."""
    if not out:
        vector = np.array(weights)
        return lambda *scalars: vector.dot([*map(float, scalars)])
    whole = any(len(own) == len(out) for own in subscripts)  # then broadcasting supplies the others' leading axes
    plain = [out[len(out) - len(own) :] if whole else out for own in subscripts]
    steps = [(w, None if own == x else aligner(own, out)) for w, own, x in zip(weights, subscripts, plain)]

    def add(*arrays: np.ndarray) -> np.ndarray:
        total: Any = None
        for array, (weight, align) in zip(arrays, steps):
            part = array if align is None else align(array)
            if total is None:
                total = part if weight == 1 else weight * part
            else:
                total = total + part if weight == 1 else total - part if weight == -1 else total + weight * part
        return total

    return add


def outer_sum(weights: Sequence[float], subscripts: Sequence[Labels], out: Labels, long: int) -> Function:
    """A weighted sum that is larger than any of its terms, laid out with the axis `long` contiguous."""
    layout = (*(label for label in out if label != long), long)
    add, back = weighted_sum(weights, [layout] * len(weights), layout), aligner(layout, out)
    return pointwise(lambda *arrays: back(add(*[x.copy() for x in arrays])), subscripts, layout)


def _einsum(subscripts: Sequence[Labels], out: Labels) -> Function:
    *inputs, result = ("".join(ascii_letters[label] for label in labels) for labels in (*subscripts, out))
    return partial(np.einsum, f"{','.join(inputs)}->{result}")


def _by_columns(whole: Function, a: Any, b: Any) -> Any:
    """The inner product of two narrow matrices, over which einsum crawls if their layouts differ."""
    if not (type(a) is type(b) is np.ndarray and a.dtype == b.dtype == float and a.shape == b.shape):
        return whole(a, b)
    return whole(a, b) if a.strides == b.strides or 0 in a.strides + b.strides else sum(map(np.dot, a.T, b.T))


@lru_cache(maxsize=4096)
def reduction(labels: Labels, out: Labels) -> Function:
    on_host, axes = _einsum([labels], out), tuple(dim for dim, label in enumerate(labels) if label not in out)
    return lambda array: on_host(array) if isinstance(array, np.ndarray) else array.sum(axes)


@lru_cache(maxsize=4096)
def contraction(left: Labels, right: Labels, out: Labels, sizes: tuple[int, ...]) -> Function:
    """The product of two arrays, summed over the labels that `out` lacks: a matrix product where it can be."""
    inner = tuple(label for label in left if label not in out)
    batch = tuple(label for label in out if label in left and label in right)
    rows, columns = (tuple(x for x in own if x not in inner + batch) for own in (left, right))
    if not inner:
        if out in (left, right) and all(own == out[len(out) - len(own) :] for own in (left, right)):
            return mul  # they broadcast as they are, and two numbers need no ufunc
        return pointwise(np.multiply, (left, right), out)
    tiny = math.prod(sizes) <= _TINY
    if tiny and not out and sorted(left) == sorted(right):
        order = tuple(map(right.index, left))
        return np.vdot if left == right else lambda a, b: np.vdot(a, b.transpose(order))
    plain = not batch and (left, right, out) == (rows + inner, inner + columns, rows + columns)
    if tiny and plain and max(len(rows), len(inner), len(columns)) == 1:
        return np.dot
    if not out and left == right and len(left) == 2 and sizes[left[1]] <= 4:
        return partial(_by_columns, _einsum((left, right), out))
    if tiny or not (rows or columns) or (batch and not (rows and columns)):
        return _einsum((left, right), out)
    # The longer side goes last: later steps then run along long contiguous rows.
    if math.prod(sizes[x] for x in rows) > math.prod(sizes[x] for x in columns):
        flipped = _matrix_product(right, left, out, batch, columns, inner, rows)
        return lambda a, b: flipped(b, a)
    return _matrix_product(left, right, out, batch, rows, inner, columns)


def _times(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    # `@` keeps the interpreter's lock for a result of under 500 entries, however long the sum; `dot` never does.
    return np.dot(a, b) if a.ndim == 2 and len(a) * b.shape[1] <= 500 else a @ b


def _matrix_product(
    left: Labels, right: Labels, out: Labels, batch: Labels, rows: Labels, inner: Labels, columns: Labels
) -> Function:
    left_order = tuple(map(left.index, batch + rows + inner))
    right_order = tuple(map(right.index, batch + inner + columns))
    out_order = tuple(map((batch + rows + columns).index, out))
    lead, left_cut, right_cut = len(batch), len(batch + rows), len(batch + inner)
    if len(rows) == len(inner) == len(columns) == 1:
        return lambda a, b: _times(a.transpose(left_order), b.transpose(right_order)).transpose(out_order)

    def multiply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        a, b = a.transpose(left_order), b.transpose(right_order)
        head, tail, depth = a.shape[:left_cut], b.shape[right_cut:], math.prod(a.shape[left_cut:])
        a = a.reshape(*head[:lead], math.prod(head[lead:]), depth)
        product = _times(a, b.reshape(*head[:lead], depth, math.prod(tail)))
        return product.reshape(head + tail).transpose(out_order)

    return multiply


def packed_pairs(dim: int) -> Function:
    """The D (D + 1) / 2 distinct products x[i] x[j] along the axis `dim`, in the order of `pair_positions`."""

    def pack(array: np.ndarray) -> np.ndarray:
        x = array.swapaxes(0, dim)
        x = x if x.strides[-1] == 8 else x.copy()
        order, start = len(x), 0
        pairs = np.empty_like(x, order="C", shape=(order * (order + 1) // 2, *x.shape[1:]))
        for i in range(order):
            np.multiply(x[i], x[i:], out=pairs[start : start + order - i])
            start += order - i
        return pairs.swapaxes(0, dim)

    return pack


@cache
def pair_positions(order: int) -> np.ndarray:
    """(D, D): where each product lies among the packed ones."""
    positions = np.empty((order, order), dtype=np.intp)
    upper = np.triu_indices(order)
    positions[upper] = positions.T[upper] = np.arange(len(upper[0]))
    return positions
