"""The functions of arrays that an expression may apply, by the names that files give them. Truth is 1."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from scipy import special


def _greater(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return 1.0 * (left > right)


def _at_least(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return 1.0 * (left >= right)


def _between(value: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return 1.0 * ((low < value) & (value < high))


COMPARISONS: dict[str, Callable[..., np.ndarray]] = {"greater": _greater, "at_least": _at_least, "between": _between}


def _all(*values: np.ndarray) -> np.ndarray:
    return 1.0 * reduce(np.logical_and, values)


def _any(*values: np.ndarray) -> np.ndarray:
    return 1.0 * reduce(np.logical_or, values)


def _odd(*values: np.ndarray) -> np.ndarray:
    return 1.0 * reduce(np.logical_xor, values)


def _not(value: np.ndarray) -> np.ndarray:
    return 1.0 * (value == 0)


def _equal(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return 1.0 * (left == right)


LOGIC: dict[str, Callable[..., np.ndarray]] = {"and": _all, "or": _any, "xor": _odd, "not": _not, "equal": _equal}


def function_named(name: str) -> Any:
    """The function that a saved `Apply` stands for: a comparison, `inv`, or an elementwise one of NumPy or SciPy."""
    found = vars(np).get(name) or vars(special).get(name)
    is_elementwise = isinstance(found, np.ufunc) and found.nout == 1 and found.signature is None
    return (COMPARISONS | LOGIC | {"inv": np.linalg.inv}).get(name, found if is_elementwise else None)
