"""The library's exceptions and warnings."""

from collections.abc import Iterator
from contextlib import contextmanager


class ModelError(ValueError):
    """The model is invalid, or is one that the engine cannot fit."""


class DataError(ValueError):
    """The data does not fit the model."""


class ArgumentError(ModelError, DataError):
    """A known argument of a factor lies outside its domain: a fault of the model and of its numbers."""


class NumericalError(ArithmeticError):
    """A run produced a value that is not finite, or a belief that is not a distribution."""


class ConvergenceWarning(UserWarning):
    """A run ended before it converged."""


@contextmanager
def about(name: str) -> Iterator[None]:
    """Puts a node's name in front of the faults found inside."""
    try:
        yield
    except (ModelError, DataError) as error:
        error.args = (f"{name!r}: {error}",)
        raise
