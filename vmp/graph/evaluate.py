"""The value of an expression at given values of its variables."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from ..families.base import with_ndim
from ..kernels.contraction.changing import derived
from .expansion.axes import aligned
from .expansion.opaque import calls_of
from .expressions import Add, Apply, Choice, Constant, Expression, Indexed, Opaque, Pick, PlateSum, Product
from .nodes import Data, Variable, sizes
from .plates import Plate

Values = Mapping[Variable, np.ndarray]
_SAMPLES = "samples"


def evaluate(expression: Expression, values: Values = MappingProxyType({})) -> np.ndarray:
    """(samples, *expression.plates, *expression.shape), with one sample if nothing is drawn.

    `values` holds (samples, *plates, *shape) for each variable that is not to take its observed value.
    """
    match expression:
        case Constant():
            return expression.values[None]
        case Variable() if expression in values:
            return values[expression]
        case Data() | Variable():
            return expression.numbers[None]
        case Opaque():
            return _call(expression, values)
        case PlateSum():
            (inner,) = expression.children
            return evaluate(inner, values).sum(1 + inner.plates.index(expression.over))
        case Choice():
            return _choose(expression, evaluate(expression.children[0], values), values)
        case Product(children=(left, right), subscripts=((1,), (1, *_))) if _holds_design(left) and not right.plates:
            return _times(left, evaluate(right, values), values)
        case Product(children=(left, right), subscripts=((1,), (1,))) if _holds_design(right) and not left.plates:
            return _times(right, evaluate(left, values), values)
    arrays = [along(evaluate(child, values), child.plates, expression.plates) for child in expression.children]
    if isinstance(expression, Product):
        pairs: list[Any] = [part for array, own in zip(arrays, expression.subscripts) for part in (array, [..., *own])]
        return np.einsum(*pairs, [..., *expression.out], optimize=not expression.elementwise)
    ndim = max(array.ndim for array in arrays)
    arrays = [with_ndim(array, ndim) for array in arrays]
    if isinstance(expression, Add):
        return sum(arrays[1:], arrays[0])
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
    return aligned(array, (_SAMPLES, *plates), (_SAMPLES, *order))


def choices(index: Any, target: Plate | int, values: Values) -> np.ndarray:
    """The positions (samples, *index.plates) that an index chooses."""
    if isinstance(index, Choice):
        return _choose(index, choices(index.children[0], target, values), values)
    if isinstance(index, Variable) and index in values:
        return values[index].astype(np.intp, copy=False)
    return index.codes(target)[None]


def _choose(expression: Choice, array: np.ndarray, values: Values) -> np.ndarray:
    inner, order = expression.children[0], expression.plates
    picks = [along(choices(x, target, values), x.plates, order) for x, target in expression.indices]
    chosen = dict(zip(expression.used, picks))
    samples = along(np.arange(len(array)), (), order)
    keys = [chosen[p] if p in chosen else along(np.arange(p.size)[None], (p,), order) for p in inner.plates]
    if isinstance(expression, Pick):
        array = np.moveaxis(array, -1, 1 + len(keys))
    if not isinstance(expression, Indexed):
        keys += picks
    result = array[(samples, *keys)]
    return np.broadcast_to(result, (len(result), *sizes(order), *expression.shape))
