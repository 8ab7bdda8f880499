"""The value of an expression at given values of its variables."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any, cast

import numpy as np

from ..errors import ModelError
from ..families.base import with_ndim
from ..kernels.contraction.changing import derived
from .expansion.axes import aligned
from .expansion.opaque import calls_of
from .expansion.totals import Summed
from .expressions import Add, Apply, Choice, Constant, Expression, Indexed, Opaque, Pick, PlateSum, Product
from .nodes import Data, Variable, sizes
from .plates import Plate

Values = Mapping[Variable, np.ndarray]
Memo = dict[Expression, np.ndarray | None]
_SAMPLES = "samples"


def evaluate(expression: Expression, values: Values = MappingProxyType({})) -> np.ndarray:
    """(samples, *expression.plates, *expression.shape), with one sample if nothing is drawn.

    `values` holds (samples, *plates, *shape) for each variable that is not to take its observed value.
    One that is the same all along a plate may have length 1 there, which saves work.
    """
    if not expression.children:
        return _operation(expression, values, {})
    return _whole(_operation(expression, values, _repeated(expression) if values else {}), expression)


class Evaluator:
    """`evaluate` for many values of an expression's unknowns. Functions of known values are taken only once."""

    def __init__(self, expression: Expression) -> None:
        self.expression, self._repeated = expression, _repeated(expression)
        self._known: list[Expression] = []
        self.width = self._survey(expression)  # the most numbers that an array holds for one sample

    def _survey(self, part: Expression, made: bool = True) -> int:
        parts = part.walk()
        if made and not _holds_design(part) and all(x.complete for x in parts if isinstance(x, Variable)):
            self._known += [part] if any(isinstance(x, Apply) for x in parts) else []
            return 1
        inner = (self._survey(x, i > 0 or not _is_fused(part)) for i, x in enumerate(part.children))
        return max([1, (made and not _holds_design(part)) * math.prod(part.full_shape), *inner])

    @cached_property
    def _memo(self) -> Memo:
        return self._repeated | {part: evaluate(part) for part in self._known}

    def __call__(self, values: Values) -> np.ndarray:
        return _whole(_value(self.expression, values, dict(self._memo)), self.expression)


def _is_fused(part: Expression) -> bool:
    """`table[a][..., b]` is one look-up, so that a word does not gather its topic's whole vocabulary."""
    return isinstance(part, Choice) and not isinstance(part, Indexed) and isinstance(part.children[0], Indexed)


def _whole(array: np.ndarray, expression: Expression) -> np.ndarray:
    shape = (len(array), *sizes(expression.plates), *array.shape[1 + len(expression.plates) :])
    return array if array.shape == shape else np.broadcast_to(array, shape)


def _repeated(expression: Expression) -> Memo:
    """An empty place for each operation that is read twice, such as the difference in a square."""
    waiting, seen, found = [expression], set[Expression](), Memo()
    while waiting:
        if (part := waiting.pop()) in seen:
            found[part] = None
        elif part.children:
            seen.add(part)
            waiting += part.children
    return found


def _value(expression: Expression, values: Values, memo: Memo) -> np.ndarray:
    """As `evaluate`, but it may have length 1 along a plate."""
    if (array := memo.get(expression)) is None:
        array = _operation(expression, values, memo)
        if expression in memo:
            memo[expression] = array
    return array


def _operation(expression: Expression, values: Values, memo: Memo) -> np.ndarray:
    match expression:
        case Constant():
            return expression.values[None]
        case Variable() if expression in values:
            return values[expression]
        case Data() | Variable():
            return expression.numbers[None]
        case Opaque():
            return _call(expression, values)
        case Summed():
            raise ModelError("this answer needs all the data, and the graph has only the totals of a stream's rows.")
        case PlateSum():
            (inner,) = expression.children
            return _whole(_value(inner, values, memo), inner).sum(1 + inner.plates.index(expression.over))
        case Choice():
            return _choose(expression, lambda table: _value(table, values, memo), values)
        case Product(children=(left, right), subscripts=((1,), (1, *_))) if _holds_design(left) and not right.plates:
            return _times(left, _value(right, values, memo), values)
        case Product(children=(left, right), subscripts=((1,), (1,))) if _holds_design(right) and not left.plates:
            return _times(right, _value(left, values, memo), values)
    arrays = [along(_value(child, values, memo), child.plates, expression.plates) for child in expression.children]
    if isinstance(expression, Product):
        pairs: list[Any] = [part for array, own in zip(arrays, expression.subscripts) for part in (array, [..., *own])]
        # Pair by pair, sums go to BLAS. NumPy's own search would leave a quadratic form as one slow loop.
        path = [] if expression.elementwise else [(0, 1)] * (len(arrays) - 1)
        product = np.einsum(*pairs, [..., *expression.out], optimize=bool(path) and ["einsum_path", *path])
        # BLAS may leave a table transposed, and every later operation with the data would then stride across it.
        return product.copy() if path and len(expression.plates) > 1 and not product.flags.c_contiguous else product
    ndim = max(array.ndim for array in arrays)
    arrays = [with_ndim(array, ndim) for array in arrays]
    if isinstance(expression, Add):
        first, *others = sorted(arrays, key=np.size) if values else arrays
        return sum(others, first)
    assert isinstance(expression, Apply)
    return expression.function(*arrays)


def _holds_design(vector: Expression) -> bool:
    parts = vector.children if isinstance(vector, Add) else (vector,)
    return len(vector.plates) == 1 and any(isinstance(part, Data) and part.is_sparse for part in parts)


def _times(vector: Expression, table: np.ndarray, values: Values) -> np.ndarray:
    """`vector @ table`, for a table (samples, D, ...), with no dense copy of the sparse data that the vector adds."""
    flat, total = table.reshape(*table.shape[:2], -1), np.zeros(())
    for part in vector.children if isinstance(vector, Add) else (vector,):
        if isinstance(part, Data) and part.is_sparse:
            product = part.matrix @ flat.swapaxes(0, 1).reshape(flat.shape[1], -1)
            total = total + product.reshape(len(product), *flat.shape[::2]).swapaxes(0, 1)
        else:
            rows = with_ndim(along(evaluate(part, values), part.plates, vector.plates), 3)
            total = total + np.broadcast_to(rows, (*rows.shape[:2], flat.shape[1])) @ flat
    return total.reshape(*total.shape[:2], *table.shape[2:])


def pinned(expression: Expression, reading: Callable[[], Any]) -> np.ndarray:
    """`reading()`, on which a compilation rests: if new values of the expression change it, that is done again."""
    changing = (part.changing for part in expression.walk() if isinstance(part, Data | Variable) and part.changing)
    return np.asarray(derived(lambda *_: np.asarray(reading()), *changing))


def _call(box: Opaque, values: Values) -> np.ndarray:
    arrays = [along(evaluate(child, values), child.plates, box.plates) for child in box.children]
    samples = max(map(len, arrays))
    arrays = [np.broadcast_to(array, (samples, *array.shape[1:])) for array in arrays]
    return calls_of(box, repr(box)).values(arrays, sizes(box.plates), may_forbid=True)


def along(array: np.ndarray, plates: tuple[Plate, ...], order: tuple[Plate, ...]) -> np.ndarray:
    """(samples, *plates, ...) as (samples, *order, ...), of length 1 along a plate that it lacks."""
    if not plates or plates == order:
        return array[(slice(None), *[None] * (len(order) - len(plates)))]
    return aligned(array, (_SAMPLES, *plates), (_SAMPLES, *order))


def choices(index: Any, target: Plate | int, values: Values) -> np.ndarray:
    """The positions (samples, *index.plates) that an index chooses."""
    found = _positions(index, target, values)
    return _whole(found, index) if index.children else found


def _positions(index: Any, target: Plate | int, values: Values) -> np.ndarray:
    if isinstance(index, Choice):
        return _choose(index, lambda table: _positions(table, target, values), values)
    if isinstance(index, Variable) and index in values:
        return values[index].astype(np.intp, copy=False)
    return index.codes(target)[None]


def _choose(expression: Choice, read: Callable[[Expression], np.ndarray], values: Values) -> np.ndarray:
    order, table = expression.plates, cast(Any, expression.children[0])

    def picks(choice: Choice) -> list[np.ndarray]:
        return [along(_positions(x, target, values), x.plates, order) for x, target in choice.indices]

    if isinstance(expression, Indexed):
        chosen, coordinates = dict(zip(expression.used, picks(expression))), []
    elif _is_fused(expression):
        chosen, coordinates, table = dict(zip(table.used, picks(table))), picks(expression), table.children[0]
    else:
        chosen, coordinates = {}, picks(expression)
    keys = [chosen[p] if p in chosen else along(np.arange(p.size)[None], (p,), order) for p in table.plates]
    array = _whole(read(table), table)
    if isinstance(expression, Pick):
        array = np.moveaxis(array, -1, 1 + len(keys))
    return _gathered(array, keys + coordinates)


def _gathered(array: np.ndarray, keys: list[np.ndarray]) -> np.ndarray:
    """Each sample's entries at its `keys`. `take` is several times the quicker, but would copy a strided array."""
    samples = with_ndim(np.arange(len(array)), keys[0].ndim)
    if len(array) == 1 or not array.flags.c_contiguous or not array.size:
        return array[(samples, *keys)] if len(array) > 1 else array[0][tuple(keys)]
    flat, size = keys[0], array.shape[1]
    for key, length in zip(keys[1:], array.shape[2:]):
        flat, size = flat * np.intp(length) + key, size * length
    rest = array.shape[1 + len(keys) :]
    if len(flat) == 1:
        return array.reshape(len(array), size, *rest).take(flat[0], 1)
    return array.reshape(-1, *rest).take(samples * size + flat, 0)
