"""Keeping compiled kernels on disk.

Numba's own cache looks only at a kernel's file, so it misses a change to a helper or a constant from another. Here
a kernel's files are named by a digest of all that it is compiled from, and a disk that fails costs only time.
"""

import hashlib
import inspect
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache

from ..version import __version__

_UNUSABLE = OSError, EOFError, pickle.UnpicklingError


class KernelCache(NullCache):
    """It looks for its folder and its sources at the first call, when every helper has been defined."""

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher

    @cached_property
    def _files(self) -> Any:
        function, stamp = self._dispatcher.py_func, digest(self._dispatcher)
        try:
            files: Any = FunctionCache(function)
        except RuntimeError:  # no folder is writeable
            return NullCache()
        name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}-{stamp}"
        files._cache_file = IndexDataCacheFile(files.cache_path, name, stamp)
        return files

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        with suppress(*_UNUSABLE):
            return self._files.load_overload(sig, target_context)

    def save_overload(self, sig: Any, cres: Any) -> None:
        with suppress(*_UNUSABLE):
            self._files.save_overload(sig, cres)


def digest(kernel: Any) -> str:
    """Of the releases of vmp and Python, and of the code, options and constants that a kernel reaches."""
    package = kernel.py_func.__module__.partition(".")[0]
    parts = [__version__, sys.implementation.cache_tag, *_described(kernel, package, set())]
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:20]


def _described(value: Any, package: str, seen: set[FunctionType]) -> Iterator[str]:
    inner: Any = ()
    if hasattr(value, "py_func"):  # a compiled function
        inner = value.py_func, value.targetoptions
    elif hasattr(value, "_defn"):  # an intrinsic
        inner = (value._defn,)
    elif isinstance(value, FunctionType):
        yield f"{value.__module__}.{value.__qualname__}"
        if value not in seen and value.__module__.partition(".")[0] == package:
            seen.add(value)
            inner = value.__code__, value.__defaults__, *_read_by(value, package)
    elif isinstance(value, CodeType):
        yield value.co_code.hex()
        inner = value.co_names, value.co_varnames, value.co_consts
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype}{value.shape}{value.tobytes().hex()}"
    elif isinstance(value, tuple | list | dict | set | frozenset):
        yield f"{len(value)}{getattr(value, '_fields', '')}"
        unordered = isinstance(value, set | frozenset)
        inner = value.items() if isinstance(value, dict) else sorted(value, key=repr) if unordered else value
    elif isinstance(value, type | ModuleType):
        yield f"{value.__name__}{getattr(value, '_fields', '')}"
    else:
        yield repr(value).partition(" at 0x")[0]
    for item in inner:
        yield from _described(item, package, seen)


def _read_by(function: FunctionType, package: str) -> Iterator[Any]:
    """The values that a function takes from its closure, its module, and the package's modules that it names."""
    names = sorted(_names(function.__code__))
    for value in (
        *(function.__globals__.get(name) for name in names),
        *(x.cell_contents for x in function.__closure__ or ()),
    ):
        yield value
        if inspect.ismodule(value) and value.__name__.partition(".")[0] == package:
            yield from map(vars(value).get, names)


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
