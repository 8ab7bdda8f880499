"""A bounded record of a run, for plots and reports."""

from typing import Any


class Recorder:
    def __init__(self) -> None:
        self.sweeps = 0

    def note(self, block: Any, elements: Any) -> None:
        """Called after each update that a schedule asked for: a block or a name, and its elements or None."""

    def end_sweep(self, engine: Any) -> None:
        self.sweeps += 1
