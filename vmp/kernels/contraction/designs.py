"""Contractions with a sparse design X[n, i], at a cost that follows its stored entries.

One or two designs and a look-up from the same rows select entries of a table, as in x' S x. That either *gathers* a
number for each row, or *scatters* each row's weight into the table, as in X' diag(r) X.
"""

import math
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from .. import device
from ..memory import require_memory
from ..threads import parallel_map, split
from .dense import aligner
from .lookups import Codes
from .tensors import Input, Operation, Source

if TYPE_CHECKING:
    from .planner import Names, Operand, Planner

_CHUNK, _MOST_CHUNKS = 2**16, 16  # stored entries in a thread's task; and tasks
_NO_CODES = np.zeros(0, np.int32)


def densified(matrix: Any) -> np.ndarray:
    require_memory(math.prod(matrix.shape), f"a dense copy of this {matrix.shape} sparse array")
    return matrix.toarray()


class Design(Input):
    """A CSR `matrix` with sorted indices. Whatever has no use for its sparsity gets a dense copy."""

    def __init__(self, shape: tuple[int, ...], read: Callable[[], Any], sources: Iterable[Source] = ()) -> None:
        self.matrix: Any = Input(shape, read, sources)
        self.arrays: Any = Input(shape, lambda: _arrays(self.matrix.get()), sources)
        super().__init__(shape, lambda: device.placed(densified(self.matrix.get())), sources)


def _arrays(matrix: Any) -> Any:
    kinds = (matrix.indptr, np.int64), (matrix.indices, np.int32), (matrix.data, np.float64)
    return tuple(np.require(array, kind, ["C", "W"]) for array, kind in kinds)


def without_designs(planner: "Planner", operands: list["Operand"], keep: "Names") -> list["Operand"]:
    """Operands with the same product, in which each design has met what it multiplies, where that keeps it sparse."""
    designs = [x for x in operands if isinstance(x.tensor, Design) and not device.is_on()]
    for position, design in enumerate(designs):
        for twin in (x for x in designs[position + 1 :] if x.axes == design.axes):
            a, b = design.tensor, twin.tensor
            make = partial(Design, a.shape, partial(_elementwise, a, b), a.sources | b.sources)
            rest = [x for x in operands if x is not design and x is not twin]
            return without_designs(planner, [*rest, design._replace(tensor=planner.once((a, b), make))], keep)
    for design in designs:
        if (fewer := _eliminated(planner, design, operands, keep)) is not None:
            return without_designs(planner, fewer, keep)
    return operands


def _elementwise(a: Design, b: Design) -> Any:
    return sparse.csr_array(a.matrix.get().multiply(b.matrix.get()))


def _axes(operands: Iterable["Operand"]) -> dict[Hashable, None]:
    return dict.fromkeys(axis for operand in operands for axis in operand.axes)


def _less(operands: list["Operand"], taken: list["Operand"]) -> list["Operand"]:
    return [x for x in operands if not any(x is other for other in taken)]


def _selectors(design: "Operand", operands: list["Operand"], keep: "Names") -> list["Operand"]:
    """The design, with another and a look-up if their columns meet its own in a table or in the result."""
    row, group = design.axes[0], [design]
    along = [x for x in operands if row in x.axes]
    meetings = [x.axes for x in operands if row not in x.axes] + [keep] * (row not in keep)

    def is_free(x: "Operand") -> bool:
        return sum(x.axes[1] in y.axes for y in along) == 1 and not (row in keep and x.axes[1] in keep)

    for kind in (Design, Codes):
        others = (x for x in _less(along, group) if isinstance(x.tensor, kind) and x.axes[:-1] == (row,))
        met = {axis for axes in meetings if any(x.axes[1] in axes for x in group) for axis in axes}
        group += [x for x in others if x.axes[1] in met and is_free(x)][:1]
    return sorted(group, key=lambda x: isinstance(x.tensor, Design)) if is_free(design) else []


def _eliminated(planner: "Planner", design: "Operand", operands: list["Operand"], keep: "Names") -> Any:
    if not (group := _selectors(design, operands, keep)):
        return None
    row, columns, others = design.axes[0], tuple(x.axes[1] for x in group), _less(operands, group)
    tables = [x for x in others if not set(columns).isdisjoint(x.axes)]
    others, weights = _less(others, tables), list["Operand"]()
    while found := [x for x in others if not {row, *_axes(weights)}.isdisjoint(x.axes)]:
        others, weights = _less(others, found), weights + found
    # Known weights are scattered once for a whole run.
    known = not any(isinstance(x.tensor, Codes | Design) or x.tensor.varies for x in weights)
    scatters = row not in keep and (known or not set(columns).isdisjoint(keep))
    inner, outer = (weights, tables + others) if scatters else (tables, weights + others)
    taken, made = ((row,), columns) if scatters else (columns, (row,))
    rest = tuple(axis for axis in _axes(inner) if axis not in taken and (axis in keep or axis in _axes(outer)))
    source = planner.contract(inner, taken + rest)
    order, selectors = (row, *columns, *rest), [x.tensor for x in group]
    labels = tuple(map(order.index, source.axes))
    key = (scatters, source.tensor, labels, *map(planner.rank, group))
    operation = planner.once(key, partial(_selection, selectors, source.tensor, labels, scatters))
    return [*outer, design._replace(tensor=operation, axes=made + rest)]


def _selection(selectors: list[Any], source: Any, labels: tuple[int, ...], scatters: bool) -> Operation:
    """The label 0 is the rows. Then come the selectors' columns, and the other axes of the `source`."""
    sizes = dict(enumerate((selectors[0].shape[0], *(x.shape[1] for x in selectors))))
    columns, rest = tuple(sizes)[1:], tuple(sorted(set(labels) - set(sizes)))
    sizes |= dict(zip(labels, source.shape))
    taken, made = ((0,), columns) if scatters else (columns, (0,))
    given, own, shape = ([sizes[x] for x in axes] for axes in (rest + taken, made, made + rest))
    align, layers = aligner(labels, rest + taken), math.prod(given[: len(rest)])

    def function(array: np.ndarray) -> np.ndarray:
        require_memory(2 * math.prod(shape), "a product with a sparse array")
        each = np.broadcast_to(align(np.asarray(array)), given).reshape(layers, *given[len(rest) :])
        result = np.zeros((layers, *own))
        for layer, out in zip(each, result):
            (_scatter if scatters else _gather)(selectors, layer, out)
        return np.moveaxis(result, 0, -1).reshape(shape)

    sources = [x for selector in selectors for x in selector.sources]
    operation = Operation(function, (source,), (labels,), made + rest, sizes, math.prod(shape), sources)
    operation.rigid = tuple(sizes)
    return operation


def _arguments(selectors: list[Any]) -> tuple[tuple[Any, ...], bool, int]:
    """What the loops take; whether both designs are one, so that a triangle will do; and the number of entries."""
    from . import design_loops as loops

    codes = np.require(selectors[0].get(), np.int32, ["C", "W"]) if isinstance(selectors[0], Codes) else _NO_CODES
    designs = [x for x in selectors if isinstance(x, Design)]
    (a, b), widths = (x.arrays.get() for x in (designs[0], designs[-1])), [x.shape[1] for x in designs]
    form = loops.SINGLE if len(designs) == 1 else loops.TRIANGLE if designs[0] is designs[1] else loops.PAIR
    return (*a, *b, codes, math.prod(widths), widths[-1], form), form == loops.TRIANGLE, len(a[1])


def _with_mirror(table: np.ndarray) -> np.ndarray:
    """A matrix plus its transpose, with the diagonal once."""
    both, diagonal = table + table.mT, np.arange(table.shape[-1])
    both[..., diagonal, diagonal] = table[..., diagonal, diagonal]
    return both


def _gather(selectors: list[Any], table: np.ndarray, out: np.ndarray) -> None:
    from ..compiled import plain
    from .design_loops import gather

    arguments, symmetric, entries = _arguments(selectors)
    flat = plain(_with_mirror(table) if symmetric else table).ravel()
    chunks = split(len(out), min(entries // _CHUNK, _MOST_CHUNKS))
    parallel_map(lambda rows: gather(*arguments, rows.start, rows.stop, flat, out), chunks)


def _scatter(selectors: list[Any], weights: np.ndarray, out: np.ndarray) -> None:
    from ..compiled import plain
    from .design_loops import scatter

    (arguments, symmetric, entries), weights = _arguments(selectors), plain(weights)
    chunks = split(len(weights), min(entries // max(_CHUNK, 4 * out.size), _MOST_CHUNKS))
    parts = parallel_map(lambda rows: scatter(*arguments, rows.start, rows.stop, weights, out.size), chunks)
    total = sum(parts[1:], parts[0]).reshape(out.shape)
    out[...] = _with_mirror(total) if symmetric else total
