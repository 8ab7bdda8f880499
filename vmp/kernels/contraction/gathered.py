"""Products with gathered rows that never gather them, for a factorisation's entries: a[i] . b[j], and its gradient."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import device
from .lookups import Entries, SparseProduct
from .tensors import SMALL, Input, Operation, Tensor


class _Gather(NamedTuple):
    """Some `rows` (N,) of a `table` (R, K), times any `weights` (N,)."""

    table: Tensor
    rows: Input
    weights: np.ndarray | None


def _gathered(tensor: Tensor) -> _Gather | None:
    """None unless the tensor is long, and is some rows of a table."""
    long = len(tensor.shape) == 2 and tensor.shape[0] > SMALL // 4 and not device.is_on()
    if long and isinstance(tensor, SparseProduct) and (found := tensor.as_gather()):
        return _Gather(tensor.inputs[0], _constant(found[0]), found[1])
    return None


def _constant(index: np.ndarray) -> Input:
    return Input(index.shape, lambda: np.require(index, np.int32, ["C", "W"]))


def _loop(name: str, *last: Any) -> Callable[..., np.ndarray]:
    def run(*arrays: np.ndarray) -> np.ndarray:
        from ..compiled import plain
        from . import gathered_loops

        return getattr(gathered_loops, name)(*(plain(x) if x.dtype.kind == "f" else x for x in arrays), *last)

    return run


def row_dots(left: Tensor, right: Tensor) -> Operation | None:
    """(N,): the dot products of the rows of two tensors (N, K), if both are gathered."""
    if not ((a := _gathered(left)) and (b := _gathered(right)) and a.weights is b.weights is None):
        return None
    sizes = dict(enumerate((*left.shape, a.table.shape[0], b.table.shape[0])))
    operation = Operation(_loop("dots"), (a.table, a.rows, b.table, b.rows), ((2, 1), (0,), (3, 1), (0,)), (0,), sizes)
    operation.rigid, operation.work = (1, 2, 3), sizes[0] * sizes[1]
    return operation


def weighted_scatter(entries: Entries, target: int, product: Tensor, dim: int) -> Operation | None:
    """(R, K), if `product` is weights (N,) times gathered rows (N, K), and its axis `dim` is that of the N entries.

    The rows are summed by the entries' positions along `target`.
    """
    if not (isinstance(product, Operation) and product.is_product):
        return None
    (weights, own), (rows, labels) = sorted(zip(product.inputs, product.subscripts), key=lambda side: len(side[1]))
    along_entries = own == labels[:1] == (product.out[dim],) and set(product.out) == set(labels)
    if entries.sources or not (along_entries and (found := _gathered(rows))):
        return None
    sizes = dict(enumerate((*rows.shape, found.table.shape[0], entries.sizes[target])))
    constants = [x for x in (entries.weights, found.weights) if x is not None]
    known = Input(weights.shape, lambda: math.prod(constants, start=np.ones(weights.shape)))
    inputs = found.table, found.rows, weights, known, _constant(entries.coordinate(target))
    subscripts = ((2, 1), *[(0,)] * 4)
    operation = Operation(_loop("scatter", sizes[3]), inputs, subscripts, (3, 1), sizes, sizes[1] * sizes[3])
    operation.rigid, operation.work = (1, 2, 3), sizes[0] * sizes[1]
    return operation
