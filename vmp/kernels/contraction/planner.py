"""Building tensors from named axes, so that equal work is shared and nothing is built only to be summed."""

import math
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from functools import partial, reduce
from itertools import combinations
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy import sparse

from .. import device
from . import dense
from .changing import Changing, current
from .designs import Design, without_designs
from .gathered import row_dots, weighted_scatter
from .lookups import Codes, Entries, SparseProduct
from .ordering import Sketch, Tree, best_order, members, stays_sparse
from .stacking import stacked_sum
from .tensors import SMALL, Input, Labels, Operation, Source

Names = tuple[Hashable, ...]
Built = TypeVar("Built")
_ONE = np.ones(())
_PACK_ROWS = 1024  # fewer rows than this do not repay packing a symmetric product
_KEPT_PAIRS = 2**19  # entries; up to so many are read back sooner than they are made again


class Operand(NamedTuple):
    """A tensor or a look-up, with a name for each axis."""

    tensor: Any
    axes: Names


_Pending = tuple[list[Operand], Names]  # one tensor, or look-ups and their weights; and the axes of their product


def _numbered(*groups: Names) -> tuple[dict[Hashable, int], list[Labels]]:
    numbers: dict[Hashable, int] = {}
    return numbers, [tuple([numbers.setdefault(axis, len(numbers)) for axis in group]) for group in groups]


def _sizes(operands: Iterable[Operand], subscripts: Iterable[Labels]) -> dict[int, int]:
    return {label: size for x, own in zip(operands, subscripts) for label, size in zip(own, x.tensor.shape)}


def _is_dense(parts: list[Operand]) -> bool:
    return len(parts) == 1 and type(parts[0].tensor) is not Codes


def _oriented(operand: Operand, operands: list[Operand], keep: Names) -> Operand:
    """A symmetric matrix with its axes in a set order, so that a' M b and b' M a are one product."""
    if not getattr(operand.tensor, "symmetric", False):
        return operand
    met = [*(axis for other in operands if other is not operand for axis in other.axes), *keep, *operand.axes]
    return Operand(operand.tensor, (*operand.axes[:-2], *sorted(operand.axes[-2:], key=met.index)))


def _is_short(operand: Operand) -> bool:
    return math.prod(operand.tensor.shape) < 2 * _PACK_ROWS


def _is_small(operands: list[Operand], keep: Names) -> bool:
    """Whether their product costs no more to scale than any of them does."""
    sizes = {axis: size for tensor, axes in operands for axis, size in zip(axes, tensor.shape) if axis in keep}
    return math.prod(sizes.values()) < _PACK_ROWS


def _exact_sum(parts: list[float]) -> float:
    return math.fsum(parts) if len(parts) > 1 and all(map(math.isfinite, parts)) else sum(parts)


def _contiguous(array: np.ndarray) -> np.ndarray:
    return array if array.flags.c_contiguous else array.copy()


class Planner:
    """Makes each distinct tensor once."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Any] = {}
        self._ranks: dict[Hashable, tuple[int, Any]] = {}

    def once(self, key: Hashable, make: Callable[[], Built]) -> Built:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def rank(self, operand: Operand) -> int:
        """A number for each tensor, which orders operands the same way on every run."""
        tensor = operand.tensor
        key = (id(tensor.codes), tensor.size) if type(tensor) is Codes else tensor
        return self._ranks.setdefault(key, (len(self._ranks), tensor))[0]

    def _sources(self, values: Changing) -> list[Source]:
        return [self.once(("source", root), root.source) for root in values.roots]

    def codes(self, codes: np.ndarray | Changing, size: int) -> Codes:
        """A look-up. Its codes stay on the host."""
        if isinstance(codes, Changing):
            return Codes(self.once(("codes", codes), lambda: Input(codes.shape, codes.get, self._sources(codes))), size)
        return Codes(codes, size)

    def constant(self, values: np.ndarray | Changing) -> Input:
        """The tensor of a known array."""
        if type(values) is not np.ndarray and sparse.issparse(current(values)):
            sources = self._sources(values) if isinstance(values, Changing) else ()
            return self.once(id(values), lambda: Design(values.shape, partial(current, values), sources))
        if isinstance(values, Changing):
            return self.once(
                values, lambda: Input(values.shape, lambda: device.placed(values.get()), self._sources(values))
            )
        return self.once(id(values), lambda: Input(values.shape, lambda: device.placed(values)))

    def apply(
        self,
        function: Callable[..., Any],
        operands: Sequence[Operand],
        batch: Names,
        core: Names = (),
        kept: int = 0,
    ) -> Operand:
        """`function` of arrays with the axes (*batch, *core), which returns `batch` and the first `kept` of `core`."""
        present = {axis for operand in operands for axis in operand.axes}
        batch = tuple(axis for axis in batch if axis in present)
        _, (order, *subscripts) = _numbered(batch + core, *(operand.axes for operand in operands))
        tensors, out = tuple(operand.tensor for operand in operands), order[: len(batch) + kept]

        def make() -> Operation:
            aligned = dense.pointwise(function, subscripts, order)
            operation = Operation(aligned, tensors, tuple(subscripts), out, _sizes(operands, subscripts))
            operation.rigid = order[len(batch) :]
            operation.work = 0 if function is _contiguous else 4 * math.prod(operation.shape)
            return operation

        return Operand(self.once((function, tensors, tuple(subscripts), out), make), batch + core[:kept])

    @staticmethod
    def merged(terms: Iterable[tuple[float, Operand]]) -> dict[Operand, float]:
        """Each operand's total weight. The sum is exact, so a term and its negative leave no trace."""
        weights: dict[Operand, list[float]] = {}
        for weight, operand in terms:
            weights.setdefault(operand, []).append(weight)
        return {operand: total for operand, parts in weights.items() if (total := _exact_sum(parts))}

    def add(self, terms: Iterable[tuple[float, Operand]], order: Names) -> Operand | None:
        """A weighted sum, with those axes of `order` that some term has; None if it is zero."""
        totals = self.merged(terms)
        if not totals:
            return None
        operands = sorted(totals, key=lambda operand: math.prod(operand.tensor.shape))
        present = {axis for operand in operands for axis in operand.axes}
        axes = tuple([axis for axis in order if axis in present])
        if totals == {Operand(operands[0].tensor, axes): 1}:
            operands[0].tensor.held = True
            return operands[0]
        _, (out, *subscripts) = _numbered(axes, *[operand.axes for operand in operands])
        tensors, scales = tuple([x.tensor for x in operands]), tuple([totals[x] for x in operands])

        def make() -> Operation:
            if len(axes) > 1 and not device.is_on() and (stacked := stacked_sum(totals, axes)):
                add, sides, inner = stacked
                operation = self.apply(add, [Operand(*x) for x in sides], axes[:-1], axes[-1:] + inner, 1).tensor
                operation.held, operation.work = True, 0  # tiles would only add a copy
                return operation
            function, sizes = dense.weighted_sum(scales, subscripts, out), _sizes(operands, subscripts)
            if math.prod(sizes.values()) > max(SMALL, 2 * math.prod(tensors[-1].shape)):
                function = dense.outer_sum(scales, subscripts, out, max(out, key=sizes.__getitem__))
            operation = Operation(function, tensors, tuple(subscripts), out, sizes)
            operation.held = True
            return operation

        return Operand(self.once((scales, tensors, tuple(subscripts)), make), axes)

    def contract(self, operands: Sequence[Operand], keep: Names) -> Operand:
        """The product of the operands, summed over every axis not in `keep`."""
        if not operands:
            return Operand(self.constant(_ONE), ())
        operands = sorted(operands, key=self.rank)
        if len(operands) > 2 and (scalars := [x for x in operands if not x.axes]) and _is_small(operands, keep):
            # They come last, which leaves fewer orders to search, and a product that other terms share.
            arrays = [x for x in operands if x.axes] or [scalars.pop(0)]
            return reduce(partial(self._dense_product, needed=keep), scalars, self.contract(arrays, keep))
        if Design in (kinds := [type(x.tensor) for x in operands]):
            operands = sorted(without_designs(self, operands, keep), key=self.rank)
            kinds = [type(x.tensor) for x in operands]
        operands = chosen = [_oriented(x, operands, keep) if len(x.axes) > 1 else x for x in operands]
        twins = [(a, b) for a, b in combinations(range(len(operands)), 2) if operands[a].tensor is operands[b].tensor]
        if len(operands) < 3 and Codes not in kinds and (not twins or _is_short(operands[0])):
            return self._plainly(operands, keep)
        least, tree = self._order(operands, keep) if len(operands) > 1 else (0.0, 1)
        for a, b in twins:
            if packed := self._packed(operands[a], operands[b]):
                option = [x for i, x in enumerate(operands) if i not in (a, b)] + packed
                cost, order = self._order(option, keep)
                pairs = packed[0].tensor
                cost += 0 if pairs.stored and not pairs.varies else math.prod(pairs.shape)
                if cost < least:
                    least, tree, chosen = cost, order, option
                    pairs.stored |= not pairs.varies and math.prod(pairs.shape) <= _KEPT_PAIRS
        return self._dense(*self._build(tree, chosen, {*keep}))

    def _plainly(self, operands: list[Operand], keep: Names) -> Operand:
        """One or two dense operands, which leave no order to choose."""
        if len(operands) == 1:
            return self._summed(operands[0], keep)
        a, b = operands
        return self._dense_product(self._summed(a, keep + b.axes), self._summed(b, keep + a.axes), keep)

    def _order(self, operands: list[Operand], keep: Names) -> tuple[float, Tree]:
        numbers, sizes, bits, sketches = dict[Hashable, int](), dict[Hashable, int](), dict[Source, int](), []
        for tensor, axes in operands:
            sizes.update(zip(axes, tensor.shape))
            mask, is_lookup = 0, type(tensor) is Codes
            for source in () if is_lookup else tensor.sources:
                mask |= 1 << bits.setdefault(source, len(bits)) if source.often else 0
            sketches.append(Sketch(tuple([numbers.setdefault(axis, len(numbers)) for axis in axes]), mask, is_lookup))
        out = tuple([number for axis, number in numbers.items() if axis in keep])
        return best_order(tuple(sketches), out, tuple(sizes.values()))

    def _packed(self, a: Operand, b: Operand) -> list[Operand] | None:
        """x[n, i] x[n, j] as its distinct products, and a look-up of (i, j) among them."""
        tensor = a.tensor
        differing = [dim for dim, (i, j) in enumerate(zip(a.axes, b.axes)) if i != j]
        if isinstance(tensor, Codes) or len(differing) != 1:
            return None
        (dim,) = differing
        order, pair = tensor.shape[dim], object()
        if order < 2 or math.prod(tensor.shape) < _PACK_ROWS * order:
            return None
        labels, count = tuple(range(len(a.axes))), order * (order + 1) // 2

        def make() -> Operation:
            out = (*labels[:dim], len(labels), *labels[dim + 1 :])
            sizes = dict(enumerate((*tensor.shape, count)))
            operation = Operation(dense.packed_pairs(dim), (tensor,), (labels,), out, sizes)
            operation.rigid = (dim, len(labels))
            return operation

        return [
            Operand(self.once(("packed", tensor, dim), make), (*a.axes[:dim], pair, *a.axes[dim + 1 :])),
            Operand(Codes(dense.pair_positions(order), count), (a.axes[dim], b.axes[dim], pair)),
        ]

    def _build(self, tree: Tree, operands: list[Operand], needed: set[Hashable]) -> _Pending:
        """The product of the operands that a tree covers, summed over the axes that are not `needed`."""
        if isinstance(tree, int):
            parts = [operands[i] for i in members(tree)]
            return parts, tuple({axis: None for part in parts for axis in part.axes if axis in needed})
        left = self._build(tree[0], operands, needed.union(*[operands[i].axes for i in members(tree[1])]))
        right = self._build(tree[1], operands, needed.union(*[operands[i].axes for i in members(tree[0])]))
        product = self._multiply(left, right, needed)
        return [product], product.axes

    def _entries(self, parts: list[Operand], *more: Operand) -> tuple[dict[Hashable, int], Entries, Hashable]:
        numbers, subscripts = _numbered(*(x.axes for x in (*parts, *more)))
        entries = Entries([(x.tensor, own) for x, own in zip(parts, subscripts)], _sizes((*parts, *more), subscripts))
        return numbers, entries, (tuple(map(self.rank, (*parts, *more))), tuple(subscripts))

    def _dense(self, parts: list[Operand], axes: Names) -> Operand:
        if _is_dense(parts):
            return self._summed(parts[0], axes)
        numbers, entries, key = self._entries(parts)
        out = tuple(numbers[axis] for axis in axes)
        shape = tuple(entries.sizes[label] for label in out)
        read = partial(Input, shape, lambda: device.placed(entries.dense(out)), entries.sources)
        return Operand(self.once((key, out), read), axes)

    def _summed(self, operand: Operand, needed: Container[Hashable]) -> Operand:
        if len(axes := tuple([axis for axis in operand.axes if axis in needed])) == len(operand.axes):
            return operand
        _, (labels, out) = _numbered(operand.axes, axes)
        sizes = _sizes([operand], [labels])
        make = partial(Operation, dense.reduction(labels, out), (operand.tensor,), (labels,), out, sizes)
        return Operand(self.once(("sum", operand.tensor, out), make), axes)

    def _sparse_count(self, parts: list[Operand], axes: Names) -> int:
        if _is_dense(parts):
            return 0
        sizes = {axis: size for part in parts for axis, size in zip(part.axes, part.tensor.shape)}
        count = math.prod(max([x.shape for x, _ in parts if type(x) is Codes], key=len)[:-1])
        return max(count, 1) if stays_sparse(math.prod([sizes[axis] for axis in axes]), count) else 0

    def _multiply(self, left: _Pending, right: _Pending, needed: set[Hashable]) -> Operand:
        counts = self._sparse_count(*left), self._sparse_count(*right)
        if any(counts):
            (parts, axes), other = (left, right) if counts[0] >= counts[1] else (right, left)
            return self._sparse_product(parts, axes, self._dense(*other), needed)
        return self._dense_product(self._dense(*left), self._dense(*right), needed)

    def _dense_product(self, a: Operand, b: Operand, needed: Container[Hashable]) -> Operand:
        a, b = (a, b) if self.rank(a) <= self.rank(b) else (b, a)
        numbers, (first, second) = _numbered(a.axes, b.axes)
        kept = {axis: number for axis, number in numbers.items() if axis in needed}
        axes, out = tuple(kept), tuple(kept.values())

        def make() -> Operation:
            if first == second == (0, 1) and out == (0,) and (dots := row_dots(a.tensor, b.tensor)):
                return dots
            sizes = dict(zip(first + second, a.tensor.shape + b.tensor.shape))
            function = dense.contraction(first, second, out, tuple(sizes.values()))
            operation = Operation(function, (a.tensor, b.tensor), (first, second), out, sizes)
            operation.work, operation.is_product = math.prod(sizes.values()) // 8, True
            return operation

        return Operand(self.once((a.tensor, b.tensor, first, second, out), make), axes)

    def _sparse_product(self, parts: list[Operand], axes: Names, table: Operand, needed: set[Hashable]) -> Operand:
        rows = tuple(axis for axis in axes if axis in needed)
        columns = tuple(axis for axis in axes if axis in table.axes)
        rest = tuple(axis for axis in table.axes if axis not in axes)
        whole, table = table, self.apply(_contiguous, [table], columns + rest)
        numbers, entries, key = self._entries(parts, table)
        labels = [tuple(numbers[axis] for axis in group) for group in (rows, columns, rest)]

        def make() -> Operation:
            scatters = list(map(len, labels)) == [1, 1, 1] and labels[0] != labels[1] == entries.source
            fused = (
                weighted_scatter(entries, labels[0][0], whole.tensor, whole.axes.index(columns[0]))
                if scatters
                else None
            )
            return fused or SparseProduct(entries, table.tensor, *labels)

        return Operand(self.once((key, labels[0]), make), rows + rest)
