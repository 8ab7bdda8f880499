"""Saving a long run as it goes."""

import math
import numbers
import time
from collections.abc import Callable
from typing import Any

from ..errors import ModelError


def checkpoint(path: Any, seconds: float = 60.0, **options: Any) -> Callable[[Any], None]:
    """A callback that saves q after the first sweep, and then at most once in `seconds`.

    It never replaces its own earlier save by one with a lower ELBO, as a new restart would. `options` go to `fit.save`.
    """
    if not (isinstance(seconds, numbers.Real) and seconds >= 0):
        raise ModelError(f"seconds must be a number that is not negative, and is {seconds!r}.")
    due, best = -math.inf, -math.inf

    def callback(engine: Any) -> None:
        nonlocal due, best
        if time.monotonic() >= due:
            if (fit := engine.posterior()).elbo >= best:
                fit.save(path, **options)
                best = fit.elbo
            due = time.monotonic() + seconds

    return callback
