"""Explicit SIMD for Numba: on short rows, LLVM's own vectoriser spends most of its time on set-up and remainders.

LLVM lowers these vectors to whatever the processor has. Positions index the flattened array.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from .compiled import INTERPRETED, inlined

LANES = 8


@inlined
def scratch(length: int) -> np.ndarray:
    """Zeros that start on a cache line, and share none with memory that another thread uses."""
    buffer = np.zeros(length + 4 * LANES)
    skip = np.int64(-buffer.ctypes.data % 64) // 8 + LANES
    return buffer[skip : skip + length]


_VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_INT = ir.IntType(32)


def _intrinsic(meaning: Callable[..., Any], literal: bool = False) -> Callable[[Any], Any]:
    """`meaning` is the same operation in NumPy, which runs where Numba is told not to compile."""
    return lambda definition: meaning if INTERPRETED else intrinsic(prefer_literal=literal)(definition)


def _span(array: np.ndarray, position: int, count: int = LANES) -> np.ndarray:
    return array.reshape(-1)[int(position) :][: max(min(int(count), LANES), 0)]


def _load(array: np.ndarray, position: int, count: int = LANES) -> np.ndarray:
    return np.concatenate([_span(array, position, count), np.zeros(LANES)])[:LANES]


def _store(array: np.ndarray, position: int, count: int, lanes: np.ndarray) -> None:
    span = _span(array, position, count)
    span[:] = lanes[: len(span)]


class _Lanes(types.Type):
    pass


_lanes = _Lanes("lanes")
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _address(context: Any, builder: Any, signature: Any, args: Any, pointee: Any = _VECTOR) -> Any:
    kind = signature.args[0]
    data = args[0] if isinstance(kind, types.CPointer) else context.make_array(kind)(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), pointee.as_pointer())


def _shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT, LANES)(order))


@_intrinsic(_load)
def load(_: Any, array: Any, position: Any) -> Any:
    return _lanes(array, types.intp), lambda c, b, s, args: b.load(_address(c, b, s, args), align=8)


@_intrinsic(lambda array, position, lanes: _store(array, position, LANES, lanes))
def store(_: Any, array: Any, position: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args), align=8)

    return types.void(array, types.intp, lanes), emit


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _first_lanes(builder: Any, count: Any) -> Any:
    integers = ir.VectorType(count.type, LANES)
    counts = _shuffle(builder, builder.insert_element(integers(None), count, _INT(0)), [0] * LANES)
    return builder.icmp_signed("<", integers(list(range(LANES))), counts)


@_intrinsic(_load)
def load_first(_: Any, array: Any, position: Any, count: Any) -> Any:
    """At most `count` entries, and zero in the other lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, mask = _address(context, builder, signature, args), _first_lanes(builder, args[2])
        return _call(builder, "llvm.masked.load.v8f64.p0", _VECTOR, address, _INT(8), mask, _VECTOR(None))

    return _lanes(array, types.intp, types.intp), emit


@_intrinsic(_store)
def store_first(_: Any, array: Any, position: Any, count: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, mask = _address(context, builder, signature, args), _first_lanes(builder, args[2])
        _call(builder, "llvm.masked.store.v8f64.p0", ir.VoidType(), args[3], address, _INT(8), mask)

    return types.void(array, types.intp, types.intp, lanes), emit


@_intrinsic(lambda array, position: None)
def prefetch(_: Any, array: Any, position: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _address(context, builder, signature, args, ir.IntType(8))
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT(0), _INT(3), _INT(1))  # read, L1, data

    return types.void(array, types.intp), emit


@_intrinsic(lambda value: np.full(LANES, value, float))
def splat(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _shuffle(builder, builder.insert_element(_VECTOR(None), args[0], _INT(0)), [0] * LANES)

    return _lanes(types.float64), emit


def _lane_by_lane(instruction: str, meaning: np.ufunc) -> Any:
    def arithmetic(_: Any, left: Any, right: Any) -> Any:
        return _lanes(left, right), lambda c, builder, s, args: getattr(builder, instruction)(*args)

    return _intrinsic(meaning)(arithmetic)


add, multiply, divide = map(_lane_by_lane, ("fadd", "fmul", "fdiv"), (np.add, np.multiply, np.divide))


@_intrinsic(lambda left, right, addend: left * right + addend)
def multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Any:
    return _lanes(left, right, addend), lambda c, builder, s, args: _call(builder, "llvm.fmuladd.v8f64", _VECTOR, *args)


@_intrinsic(lambda count: np.empty(count * LANES), literal=True)
def registers(_: Any, count: Any) -> Any:
    """Room for a constant number of vectors. Read and written at constant positions, they never touch memory."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        room = cgutils.alloca_once(builder, ir.ArrayType(_VECTOR, count.literal_value))
        return builder.bitcast(room, ir.DoubleType().as_pointer())

    return types.CPointer(types.float64)(count), emit


@_intrinsic(lambda lanes, bound: np.where(lanes < bound, 0.0, lanes))
def zero_below(_: Any, lanes: Any, bound: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *args), _VECTOR(None), args[0])

    return _lanes(lanes, bound), emit


@_intrinsic(np.sum)
def sum_lanes(_: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total = args[0]
        for distance in (4, 2, 1):
            total = builder.fadd(total, _shuffle(builder, total, [i ^ distance for i in range(LANES)]))
        return builder.extract_element(total, _INT(0))

    return types.float64(lanes), emit
