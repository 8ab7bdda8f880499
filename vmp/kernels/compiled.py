"""What the compiled kernels share. This loads Numba, so they are imported only inside the functions that need them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import config, njit

from .caching import KernelCache

INTERPRETED = bool(config.DISABLE_JIT)  # type: ignore[attr-defined]


def compiler(*fastmath: str) -> Callable[[Any], Any]:
    """A decorator for kernels, with these of LLVM's fast-math flags. Use it in place of Numba's `cache=True`."""

    def decorate(function: Any) -> Any:
        if INTERPRETED:  # compiled code overflows and divides by zero in silence
            return np.errstate(all="ignore")(function)
        dispatcher: Any = njit(nogil=True, error_model="numpy", fastmath=set(fastmath))(function)
        dispatcher._cache = KernelCache(dispatcher)
        return dispatcher

    return decorate


kernel = compiler("contract", "nsz")
# Its sums vectorise, but reordering would undo the rounding that `vector_exp` relies on.
reordered_kernel = compiler("contract", "nsz", "reassoc")
inlined = njit(inline="always")  # it takes its caller's options


def plain(array: np.ndarray) -> np.ndarray:
    """Numba would otherwise compile once for each layout and flag."""
    array = np.asarray(array, np.float64, "C")
    return array if array.flags.writeable else array.copy()


def read_only(array: np.ndarray) -> np.ndarray:
    """As `plain`, for data that is too large to copy only to make it writeable."""
    view = np.ascontiguousarray(array, np.float64).view()
    view.flags.writeable = False
    return view


@inlined
def vector_exp(x: float) -> float:
    """For -700 < x <= 0, in a form that vectorises, which the C library's does not."""
    rounded = x * 1.4426950408889634 + 6755399441055744.0  # its low bits are now the power of two
    power = rounded - 6755399441055744.0
    r = x - power * 0.6931471803691238 - power * 1.9082149292705877e-10
    tail = 1 / 362880 + r * (1 / 3628800 + r * (1 / 39916800 + r * (1 / 479001600)))
    tail = 1 / 120 + r * (1 / 720 + r * (1 / 5040 + r * (1 / 40320 + r * tail)))
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * tail))))
    return series * np.int64((np.float64(rounded).view(np.int64) + 1023) << 52).view(np.float64)


@inlined
def vector_log(x: float) -> float:
    """For a positive normal x, in a form that vectorises."""
    power = (np.float64(x * 1.4142135623730951).view(np.int64) >> 52) - 1023
    mantissa = np.int64(np.float64(x).view(np.int64) - (power << 52)).view(np.float64)
    z = (mantissa - 1) / (mantissa + 1)
    s = z * z
    tail = 1 / 11 + s * (1 / 13 + s * (1 / 15 + s * (1 / 17 + s * (1 / 19))))
    series = 1 + s * (1 / 3 + s * (1 / 5 + s * (1 / 7 + s * (1 / 9 + s * tail))))
    return 2 * z * series + np.int32(power) * 0.6931471805599453
