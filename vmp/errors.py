"""The library's exceptions and warnings."""

from collections.abc import Sequence
from typing import Any


class ModelError(ValueError):
    """The model is invalid, or is one that the engine cannot fit."""


class DataError(ValueError):
    """The data does not fit the model."""


class ImpossibleData(DataError):
    """The data has probability zero. A state that is conditioned on then has no weight, which is no fault."""


class ArgumentError(ModelError, DataError):
    """A known argument of a factor lies outside its domain: a fault of the model and of its numbers."""


class UnknownName(ModelError, KeyError):
    """`graph[name]` or `fit[name]` has no such entry."""

    __str__ = ModelError.__str__


class NumericalError(ArithmeticError):
    """A run produced a value that is not finite, or a belief that is not a distribution."""


class ConvergenceWarning(UserWarning):
    """A run ended before it converged."""


def abridged(names: Sequence[str], most: int) -> str:
    """The first few names, and how many more there are."""
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


class about:
    """A context that puts a node's name in front of the faults found inside."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, (ModelError, DataError)):
            error.args = (f"{self.name!r}: {error}",)
        elif isinstance(error, MemoryError):
            raise ModelError(f"{self.name!r}: it does not fit in memory. {error}. Use smaller plates.") from None
        elif isinstance(error, RecursionError):
            raise ModelError(f"{self.name!r}: its expressions nest too deeply. Put the repeats on a plate.") from None
