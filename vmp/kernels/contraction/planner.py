"""Building tensors from named axes, so that equal work is shared and nothing is built only to be summed."""

import math
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from functools import partial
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
from .tensors import SMALL, Cell, Input, Labels, Operation, Source

Names = tuple[Hashable, ...]
Built = TypeVar("Built")
_ONE = np.ones(())
_PACK_ROWS = 1024  # fewer rows than this do not repay packing a symmetric product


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


def _needed(subset: int, operands: list[Operand], keep: Names) -> set[Hashable]:
    """The axes that the product of a subset must not sum out."""
    return {*keep, *(axis for i, x in enumerate(operands) if not subset >> i & 1 for axis in x.axes)}


def _oriented(operand: Operand, operands: list[Operand], keep: Names) -> Operand:
    """A symmetric matrix with its axes in a set order, so that a' M b and b' M a are one product."""
    if not getattr(operand.tensor, "symmetric", False):
        return operand
    met = [*(axis for other in operands if other is not operand for axis in other.axes), *keep, *operand.axes]
    return Operand(operand.tensor, (*operand.axes[:-2], *sorted(operand.axes[-2:], key=met.index)))


def _is_short(operand: Operand) -> bool:
    return math.prod(operand.tensor.shape) < 2 * _PACK_ROWS


def _exact_sum(parts: list[float]) -> float:
    return math.fsum(parts) if all(map(math.isfinite, parts)) else sum(parts)


def _identity(operand: Operand) -> tuple[int, int]:
    tensor = operand.tensor
    return (id(tensor.codes), tensor.size) if isinstance(tensor, Codes) else (id(tensor), -1)


def _contiguous(array: np.ndarray) -> np.ndarray:
    return array if array.flags.c_contiguous else array.copy()


class Planner:
    """Makes each distinct tensor once."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Any] = {}
        self._ranks: dict[tuple[int, int], tuple[int, Any]] = {}

    def once(self, key: Hashable, make: Callable[[], Built]) -> Built:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def rank(self, operand: Operand) -> int:
        """A number for each tensor, which orders operands the same way on every run."""
        return self._ranks.setdefault(_identity(operand), (len(self._ranks), operand.tensor))[0]

    def _sources(self, values: Changing) -> list[Source]:
        return [self.once(("source", root), root.source) for root in values.roots]

    def codes(self, codes: np.ndarray | Changing, size: int) -> Codes:
        """A look-up. Its codes stay on the host."""
        if isinstance(codes, Changing):
            return Codes(self.once(("codes", codes), lambda: Input(codes.shape, codes.get, self._sources(codes))), size)
        return Codes(codes, size)

    def constant(self, values: np.ndarray | Changing) -> Input:
        """The tensor of a known array."""
        if sparse.issparse(current(values)):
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
        axes = tuple(axis for axis in order if any(axis in operand.axes for operand in operands))
        if totals == {Operand(operands[0].tensor, axes): 1}:
            operands[0].tensor.held = True
            return operands[0]
        _, (out, *subscripts) = _numbered(axes, *(operand.axes for operand in operands))
        tensors, scales = tuple(x.tensor for x in operands), tuple(totals[x] for x in operands)

        def make() -> Operation:
            if not device.is_on() and (stacked := stacked_sum(totals, axes)):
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
        if any(isinstance(operand.tensor, Design) for operand in operands):
            operands = without_designs(self, sorted(operands, key=self.rank), keep)
        operands = sorted(operands, key=self.rank)
        operands = chosen = [_oriented(operand, operands, keep) for operand in operands]
        if len(operands) < 3 and all(isinstance(x.tensor, Cell) and _is_short(x) for x in operands):
            return self._plainly(operands, keep)
        least, tree = self._order(operands, keep) if len(operands) > 1 else (0.0, 1)
        for a, b in combinations(range(len(operands)), 2):
            if packed := self._packed(operands[a], operands[b]):
                option = [x for i, x in enumerate(operands) if i not in (a, b)] + packed
                cost, order = self._order(option, keep)
                pairs = packed[0].tensor
                cost += 0 if pairs.stored and not pairs.varies else math.prod(pairs.shape)
                if cost < least:
                    least, tree, chosen = cost, order, option
        return self._dense(*self._build(tree, chosen, keep)[1])

    def _plainly(self, operands: list[Operand], keep: Names) -> Operand:
        """One or two short dense operands, which leave no order to choose."""
        needed = {*keep, *(set(operands[0].axes) & set(operands[1].axes) if len(operands) > 1 else ())}
        sides = [self._dense([x], tuple([axis for axis in x.axes if axis in needed])) for x in operands]
        return self._dense_product(sides[0], sides[1], keep) if len(sides) > 1 else sides[0]

    def _order(self, operands: list[Operand], keep: Names) -> tuple[float, Tree]:
        numbers, subscripts = _numbered(*(operand.axes for operand in operands))
        bits: dict[Source, int] = {}
        sketches = []
        for (tensor, _), labels in zip(operands, subscripts):
            is_lookup = isinstance(tensor, Codes)
            sources = [source for source in tensor.sources if source.often and not is_lookup]
            sketches.append(Sketch(labels, sum(1 << bits.setdefault(s, len(bits)) for s in sources), is_lookup))
        sizes = _sizes(operands, subscripts)
        out = tuple(sorted(numbers[axis] for axis in set(keep) if axis in numbers))
        return best_order(tuple(sketches), out, tuple(sizes[label] for label in range(len(sizes))))

    def _packed(self, a: Operand, b: Operand) -> list[Operand] | None:
        """x[n, i] x[n, j] as its distinct products, and a look-up of (i, j) among them."""
        tensor = a.tensor
        differing = [dim for dim, (i, j) in enumerate(zip(a.axes, b.axes)) if i != j]
        if tensor is not b.tensor or isinstance(tensor, Codes) or len(differing) != 1:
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

    def _build(self, tree: Tree, operands: list[Operand], keep: Names) -> tuple[int, _Pending]:
        """The subset of the operands that a tree covers, and its product."""
        if isinstance(tree, int):
            parts, needed = [operands[i] for i in members(tree)], _needed(tree, operands, keep)
            return tree, (parts, tuple(dict.fromkeys(axis for part in parts for axis in part.axes if axis in needed)))
        (a, left), (b, right) = (self._build(branch, operands, keep) for branch in tree)
        product = self._multiply(left, right, _needed(a | b, operands, keep))
        return a | b, ([product], product.axes)

    def _entries(self, parts: list[Operand], *more: Operand) -> tuple[dict[Hashable, int], Entries, Hashable]:
        numbers, subscripts = _numbered(*(x.axes for x in (*parts, *more)))
        entries = Entries([(x.tensor, own) for x, own in zip(parts, subscripts)], _sizes((*parts, *more), subscripts))
        return numbers, entries, (tuple(map(self.rank, (*parts, *more))), tuple(subscripts))

    def _dense(self, parts: list[Operand], axes: Names) -> Operand:
        if any(isinstance(part.tensor, Codes) for part in parts):
            numbers, entries, key = self._entries(parts)
            out = tuple(numbers[axis] for axis in axes)
            shape = tuple(entries.sizes[label] for label in out)
            read = partial(Input, shape, lambda: device.placed(entries.dense(out)), entries.sources)
            return Operand(self.once((key, out), read), axes)
        (operand,) = parts
        if len(axes) == len(operand.axes):
            return operand
        _, (labels, out) = _numbered(operand.axes, axes)
        sizes = _sizes(parts, [labels])
        make = partial(Operation, dense.reduction(labels, out), (operand.tensor,), (labels,), out, sizes)
        return Operand(self.once(("sum", operand.tensor, out), make), axes)

    def _sparse_count(self, parts: list[Operand], axes: Names) -> int:
        if not any(isinstance(part.tensor, Codes) for part in parts):
            return 0
        numbers, entries, _ = self._entries(parts)
        size = math.prod(entries.sizes[numbers[axis]] for axis in axes)
        return max(entries.count, 1) if stays_sparse(size, entries.count) else 0

    def _multiply(self, left: _Pending, right: _Pending, needed: set[Hashable]) -> Operand:
        counts = self._sparse_count(*left), self._sparse_count(*right)
        if any(counts):
            (parts, axes), other = (left, right) if counts[0] >= counts[1] else (right, left)
            return self._sparse_product(parts, axes, self._dense(*other), needed)
        return self._dense_product(self._dense(*left), self._dense(*right), needed)

    def _dense_product(self, a: Operand, b: Operand, needed: Container[Hashable]) -> Operand:
        a, b = (a, b) if self.rank(a) <= self.rank(b) else (b, a)
        axes = tuple([axis for axis in dict.fromkeys(a.axes + b.axes) if axis in needed])
        _, (first, second, out) = _numbered(a.axes, b.axes, axes)

        def make() -> Operation:
            if first == second == (0, 1) and out == (0,) and (dots := row_dots(a.tensor, b.tensor)):
                return dots
            sizes = _sizes((a, b), (first, second))
            function = dense.contraction(first, second, out, sizes)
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
