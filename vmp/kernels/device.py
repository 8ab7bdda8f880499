"""Running the same array code on a GPU.

Large arrays live on the card and small ones on the host. A `Resident` array takes part in any NumPy
call: host operands are copied over, and a small result comes back. So families, plans and schedules
need not know where their arrays are, and a small global block never waits on the card. What CuPy
cannot do is done on the host.
"""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ..errors import ModelError

LARGE = 2**14  # entries; fewer stay on the host
# The work, in elementwise operations, that repays loading Numba. Nothing does if it will only interpret.
COMPILED = 2**20 if os.environ.get("NUMBA_DISABLE_JIT", "0") in ("", "0") else math.inf
_LACKING = AttributeError, NotImplementedError, TypeError  # how CuPy refuses a function, an option or an operand
_OF_ARRAYS = {"searchsorted", "digitize", "interp", "where", "isin", "clip", "dot", "outer", "solve"}
_IN_PLACE = {"copyto", "put", "put_along_axis", "putmask", "place", "fill_diagonal"}
_VIEWS = {"broadcast_to", "broadcast_arrays", "moveaxis", "expand_dims", "reshape", "transpose", "swapaxes", "ravel"}


class Library(NamedTuple):
    """An array library with NumPy's interface, and its counterparts of two SciPy modules."""

    arrays: Any
    sparse: Any
    special: Any
    to_host: Callable[[Any], np.ndarray]
    out_of_memory: type[BaseException]


_library: ContextVar[Library | None] = ContextVar("library", default=None)


def _cupy() -> Library:
    try:
        import cupy
        from cupyx.scipy import sparse, special
    except ImportError as error:
        raise ModelError(
            'device="cuda" needs CuPy. Install the extra for your CUDA version, cuda12 or cuda13, or leave device out.'
        ) from error
    try:
        cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise ModelError(f'device="cuda" found no GPU ({error}). Check nvidia-smi, or leave device out.') from error
    return Library(cupy, sparse, special, cupy.asnumpy, cupy.cuda.memory.OutOfMemoryError)


@contextmanager
def using_device(device: str) -> Iterator[None]:
    if device not in ("cpu", "cuda"):
        raise ModelError(f'device is "cpu" or "cuda", and {device!r} is neither.')
    library = _cupy() if device == "cuda" else None
    token, out_of_memory = _library.set(library), library.out_of_memory if library else ()
    try:
        yield
    except out_of_memory as error:
        raise ModelError(
            f"the GPU's memory is too small for this model ({error}). Use infer_stochastic, which holds one batch "
            "at a time, or leave device out."
        ) from None
    except MemoryError as error:
        raise ModelError(
            f"this machine's memory is too small for this model ({error}). Use fewer dimensions or components, or "
            "infer_stochastic with a smaller batch_size."
        ) from error
    finally:
        _library.reset(token)


def is_on() -> bool:
    return _library.get() is not None


def repays_compiling(array: Any, work: int) -> bool:
    """Whether this much work on an array should go to a compiled kernel, which can read it only on the host."""
    return work >= COMPILED and isinstance(array, np.ndarray)


def placed(array: np.ndarray) -> Any:
    """The array, on the card if one is in use and the array is large."""
    library = _library.get()
    return array if library is None or array.size < LARGE else Resident(_sent(array, library), library)


def empty(shape: tuple[int, ...]) -> Any:
    library = _library.get()
    if library is None or math.prod(shape) < LARGE:
        return np.empty(shape)
    return Resident(library.arrays.empty(shape), library)


def sparse_product(matrix: Any) -> Callable[[Any], Any]:
    """Multiplication by a SciPy CSR matrix, on the card if it is large."""
    library = _library.get()
    if library is None or matrix.nnz < LARGE:
        return lambda dense: matrix @ np.asarray(dense)
    resident = library.sparse.csr_matrix(matrix)
    return lambda dense: _received(resident @ _sent(dense, library), library)


def _sent(value: Any, library: Library) -> Any:
    if isinstance(value, Resident):
        return value.array
    if isinstance(value, np.ndarray):
        distinct = value[(*(slice(None) if stride else slice(1) for stride in value.strides), ...)]
        array = library.arrays.array(distinct)
        return array if distinct.shape == value.shape else library.arrays.broadcast_to(array, value.shape)
    return type(value)(_sent(item, library) for item in value) if type(value) in (list, tuple) else value


def _received(value: Any, library: Library, view: bool = False) -> Any:
    """A view stays on the card whatever its size, so that writes to it reach their array."""
    if isinstance(value, list | tuple):
        return tuple(_received(item, library, view) for item in value)
    if not isinstance(value, library.arrays.ndarray):
        return value
    return Resident(value, library) if value.size >= LARGE or view else library.to_host(value)[()]


def _fetched(value: Any) -> Any:
    if isinstance(value, Resident):
        return np.array(value)
    return type(value)(map(_fetched, value)) if type(value) in (list, tuple) else value


def _on_host(function: Callable[..., Any], arguments: Any, options: dict[str, Any], in_place: bool = False) -> Any:
    """NumPy's answer to a call that CuPy lacks. `out`, and the first argument if `in_place`, are written back."""
    copies, settings = _fetched(arguments), {key: _fetched(value) for key, value in options.items()}
    result = function(*copies, **settings)
    if in_place:
        arguments[0][...] = copies[0]
    if (out := options.get("out")) is None:
        return result
    out[...] = result
    return out


def _operands(arguments: Any) -> tuple[Any, ...]:
    """NumPy reads a list as an array, and CuPy does not."""
    return tuple(np.asarray(value) if type(value) in (list, tuple) else value for value in arguments)


def _require_factors(roots: Any, matrices: Any) -> None:
    """Where NumPy raises, CuPy's Cholesky returns whatever its work had reached."""
    pivots, expected = roots.diagonal(0, -2, -1), matrices.diagonal(0, -2, -1)
    with np.errstate(all="ignore"):
        if not ((pivots > 0) & (abs((roots * roots).sum(-1) - expected) <= 1e-9 * expected)).all():
            raise np.linalg.LinAlgError("Matrix is not positive definite")


def _method(name: str, view: bool = False) -> Callable[..., Any]:
    def method(self: "Resident", *arguments: Any, **options: Any) -> Any:
        try:
            return self.call(getattr(self.array, name), arguments, options, view)
        except _LACKING:
            return _on_host(getattr(np.ndarray, name), (self, *arguments), options)

    return method


def _extreme(name: str, combine: np.ufunc) -> Callable[..., Any]:
    def method(self: "Resident", *arguments: Any, initial: float | None = None, **options: Any) -> Any:
        found = self.call(getattr(self.array, name), arguments, options)
        return found if initial is None else combine(found, initial)

    return method


class Resident(NDArrayOperatorsMixin):
    """An array on the card. `np.asarray`, a copy or a pickle of it is an ordinary array."""

    def __init__(self, array: Any, library: Library) -> None:
        self.array, self.library = array, library
        self.shape, self.ndim, self.size, self.dtype = array.shape, array.ndim, array.size, array.dtype
        self.strides, self.nbytes, self.flags = array.strides, array.nbytes, array.flags

    def call(self, function: Callable[..., Any], arguments: Any, options: dict[str, Any], view: bool = False) -> Any:
        library = self.library
        result = function(*_sent(arguments, library), **{key: _sent(x, library) for key, x in options.items()})
        return _received(result, library, view)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
        name, library = {"psi": "digamma"}.get(ufunc.__name__, ufunc.__name__), self.library
        inputs, out = _operands(inputs) if method == "__call__" else inputs, out and out[0]
        try:
            function = getattr(getattr(library.arrays, name, None) or getattr(library.special, name), method)
            if out is None:
                return self.call(function, inputs, options)
            if isinstance(out, Resident):
                self.call(function, inputs, options | {"out": out}, view=True)
            else:
                out[...] = self.call(function, inputs, options)
            return out
        except _LACKING:
            return _on_host(
                getattr(ufunc, method), inputs, options | ({} if out is None else {"out": out}), method == "at"
            )

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: dict[str, Any]) -> Any:
        name, arrays = function.__name__, self.library.arrays
        module = arrays.linalg if "linalg" in function.__module__ else arrays
        arguments = _operands(arguments) if name in _OF_ARRAYS else arguments
        try:
            result = self.call(getattr(module, name), arguments, options, name in _VIEWS)
        except _LACKING:
            return _on_host(function, arguments, options, name in _IN_PLACE)
        if name == "cholesky":
            _require_factors(result.mT if options.get("upper") else result, arguments[0])
        return result

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.library.to_host(self.array), dtype)

    def __reduce__(self) -> Any:
        return np.asarray, (np.asarray(self),)

    def __getitem__(self, key: Any) -> Any:
        part = self.array[_sent(key, self.library)]
        return _received(part, self.library, view=part.ndim > 0)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.array[_sent(key, self.library)] = _sent(value, self.library)

    def __len__(self) -> int:
        return self.shape[0]

    def __float__(self) -> float:
        return float(np.asarray(self).item())

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def sum(self, axis: Any = None, keepdims: bool = False) -> Any:
        axes = [i % self.ndim for i in np.atleast_1d(range(self.ndim) if axis is None else axis).astype(int)]
        kept = [i for i in range(self.ndim) if i not in axes]
        length = math.prod(self.shape[i] for i in axes)
        if not kept or length < 1024 or self.dtype != float:
            return self.call(self.array.sum, (axis,), {"keepdims": keepdims})
        # A card sums a few long columns with a few threads. As a matrix product it uses them all.
        total = self.library.arrays.ones(length) @ self.array.transpose(axes + kept).reshape(length, -1)
        shape = [1 if i in axes else size for i, size in enumerate(self.shape) if keepdims or i in kept]
        return _received(total.reshape(shape), self.library)

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.swapaxes(-1, -2)

    reshape, transpose, swapaxes = _method("reshape", True), _method("transpose", True), _method("swapaxes", True)
    ravel, squeeze, diagonal = _method("ravel", True), _method("squeeze", True), _method("diagonal", True)
    copy, astype, take, nonzero = _method("copy"), _method("astype"), _method("take"), _method("nonzero")
    mean, any, all = _method("mean"), _method("any"), _method("all")
    argmax, cumsum, dot = _method("argmax"), _method("cumsum"), _method("dot")
    argmin, prod, std, var = _method("argmin"), _method("prod"), _method("std"), _method("var")
    clip, round, repeat, flatten = _method("clip"), _method("round"), _method("repeat"), _method("flatten")
    argsort, searchsorted, item, tolist = (
        _method("argsort"),
        _method("searchsorted"),
        _method("item"),
        _method("tolist"),
    )
    max, min = _extreme("max", np.maximum), _extreme("min", np.minimum)
