"""Saving a long run as it goes, and when it ends."""

import math
import numbers
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from ..errors import ModelError
from .fit import Fit

# Those that the innermost run has called, also from inside a callback of the user's own.
_called: ContextVar[set["_Checkpoint"] | None] = ContextVar("checkpoints", default=None)


def checkpoint(path: Any, seconds: float = 60.0, **options: Any) -> Callable[[Any], None]:
    """A callback that saves q after the first sweep, then at most once in `seconds`, and the result at the end.

    During a run it never replaces its own save by one with a lower ELBO, as a new restart would. A write that fails
    gives a warning and leaves the earlier file whole, and the run goes on.

    Parameters
    ----------
    path : str or path
        The file, which `vmp.load` reads.
    seconds : float
        The least time between two saves.
    **options
        Those of `fit.save`, such as `data=False`.

    Returns
    -------
    callable
        The `callback` of `infer` or `infer_stochastic`. A callback of your own may also call it.
    """
    if not (isinstance(seconds, numbers.Real) and seconds >= 0):
        raise ModelError(f"seconds must be a number that is not negative, and is {seconds!r}.")
    return _Checkpoint(path, seconds, options)


class _Checkpoint:
    def __init__(self, path: Any, seconds: float, options: dict[str, Any]) -> None:
        self.path, self.seconds, self.options = path, seconds, options
        self.reset()

    def reset(self) -> None:
        self.due, self.best, self.failing = -math.inf, -math.inf, False

    def __call__(self, run: Any) -> None:
        if (called := _called.get()) is not None:
            called.add(self)
        if time.monotonic() < self.due:
            return
        try:
            fit = run.posterior()
            if fit.elbo >= self.best or not fit.holds_all_data:  # a stream's ELBO falls as its data grows
                fit.save(self.path, **self.options)
                self.best, self.failing = fit.elbo, False
        except (OSError, MemoryError) as error:  # any other is a mistake, and best found at the first sweep
            if not self.failing:
                self._warn(error, "The run goes on, and will try again.")
            self.failing = True
        self.due = time.monotonic() + self.seconds

    def finish(self, fit: Fit) -> None:
        try:
            fit.save(self.path, **self.options)
        except (Exception, KeyboardInterrupt) as error:
            self._warn(error, "The file does not hold the result: call fit.save.")

    def _warn(self, error: BaseException, outcome: str) -> None:
        cause = f"{type(error).__name__}: {error}"
        warnings.warn(f"the checkpoint {str(self.path)!r} was not written ({cause}). {outcome}", stacklevel=3)


@contextmanager
def checkpointing(callback: Any) -> Iterator[Callable[[Fit], Fit]]:
    """Surrounds a driver's run. It gives a function that saves the result to the run's checkpoints, and returns it."""
    called = {callback} if isinstance(callback, _Checkpoint) else set()

    def finished(fit: Fit) -> Fit:
        for one in called:
            one.finish(fit)
        return fit

    token = _called.set(called)
    try:
        yield finished
    finally:
        _called.reset(token)
        for one in called:
            one.reset()
