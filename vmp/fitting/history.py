"""How a run went."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Restart(NamedTuple):
    """How one start ended. Those that share an `optimum` reached the same one; 0 is the best, None is unknown."""

    elbo: float
    sweeps: int
    stop_reason: str
    optimum: int | None = None


@dataclass
class History:
    """How a run went."""

    trace: list[float] = field(default_factory=list)  # the ELBO after each sweep
    seconds: list[float] = field(default_factory=list)  # the time spent by the end of each sweep
    updates: list[int] = field(default_factory=list)  # the element updates made by then
    stop_reason: str = "not run"
    restarts: tuple[Restart, ...] = ()
    recording: Any = None  # what a report replays
