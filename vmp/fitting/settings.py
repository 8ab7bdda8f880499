"""The options of a run, checked once."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from .. import schedules
from ..errors import ModelError
from ..options import require_count

Schedule = Callable[[Any], Any]
_NAMED = {x.__name__.lower(): x for x in (schedules.Cyclic, schedules.Random, schedules.Residual, schedules.Splash)}


@dataclass(frozen=True)
class Settings:
    """The defaults ask for the fixed point."""

    schedule: Schedule = field(default_factory=schedules.Cyclic)
    max_sweeps: int = 2000
    tol: float = 1e-4
    param_tol: float = 1e-3
    accelerate: bool = True
    restarts: int | None = None
    callback: Callable[[Any], Any] | None = None
    progress: bool | None = False
    threads: int | None = None
    moves: bool | None = None
    anneal: int = 0
    statistical: bool = False  # whether a run may stop short of the tolerances, once no answer can move much

    @classmethod
    def checked(cls, schedule: Any, max_sweeps: Any, tol: Any, param_tol: Any, *options: Any) -> Self:
        schedule = _NAMED.get(schedule, schedule) if isinstance(schedule, str) else schedule
        schedule = schedule() if schedule in _NAMED.values() else schedule
        if not callable(schedule):
            raise ModelError(f"schedule is one of {list(_NAMED)} or a callable, and {schedule!r} is not.")
        tolerances = cls.tol if tol is None else tol, cls.param_tol if param_tol is None else param_tol
        settings = replace(cls(schedule, max_sweeps, *tolerances, *options), statistical=tol is param_tol is None)
        require_count("max_sweeps", settings.max_sweeps, 0)
        require_count("anneal", settings.anneal, 0)
        for name in ("restarts", "threads"):
            if getattr(settings, name) is not None:
                require_count(name, getattr(settings, name))
        for name in ("tol", "param_tol"):
            if not isinstance(value := getattr(settings, name), numbers.Real) or not float(value) >= 0:
                raise ModelError(f"{name} must be a number that is not negative, and is {value!r}.")
        if settings.callback is not None and not callable(settings.callback):
            raise ModelError(f"callback must be a function of the engine, and {settings.callback!r} is not.")
        return settings
