"""Checks of the options that many calls share."""

import numbers
from contextlib import suppress
from typing import Any

import numpy as np

from .errors import ModelError


def require_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise ModelError(f"{name} must be a whole number, {least} or more, and is {value!r}.")


def generator(seed: Any) -> np.random.Generator:
    with suppress(TypeError, ValueError):
        return np.random.default_rng(seed)
    raise ModelError(f"seed must be a whole number, 0 or more, or a NumPy Generator, and is {seed!r}.")
