"""The further statistics of a positive number x, by name: its powers, and the square of its log."""

from collections.abc import Callable
from functools import cache

import numpy as np

from ..kernels.quadrature.grids import Power

LOG_SQUARE = "log square"
_POWER = "power "


def power_name(power: float) -> str:
    return "x" if power == 1 else _POWER + repr(float(power)).removesuffix(".0")


def power_of(statistic: str) -> float | None:
    """k, if the statistic is x**k."""
    return 1.0 if statistic == "x" else float(statistic[len(_POWER) :]) if statistic.startswith(_POWER) else None


def product_name(a: str, b: str) -> str | None:
    """The statistic that is the product of two, if there is one; "" if that product is 1."""
    left, right = power_of(a), power_of(b)
    if left is None or right is None:
        return LOG_SQUARE if a == b == "log" else None
    return power_name(left + right) if left + right else ""


def is_further(statistic: str) -> bool:
    """Whether it is one of these, and not one of a Gamma's own two."""
    return statistic == LOG_SQUARE or statistic.startswith(_POWER)


@cache
def of_log(statistic: str) -> Callable[[np.ndarray], np.ndarray]:
    """A statistic as a function of log x."""
    if statistic == LOG_SQUARE:
        return np.square
    return Power(power_of(statistic) or 0.0)
