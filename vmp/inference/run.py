"""One run: sweeps of a schedule from one start."""

import time
from collections.abc import Iterator
from typing import Any

from ..engine.blocks import Block
from ..errors import ModelError
from .engine import Engine
from .fit import History
from .recording import Recorder
from .settings import Settings
from .stopping import Stopping


class Run:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self.engine, self.settings, self.history = engine, settings, History()
        self.stopping = Stopping(engine, settings.tol, settings.param_tol)
        self.recorder = self.history.recording = Recorder()
        self._began, self._updates = time.perf_counter(), 0
        self._unfinished: Iterator[Any] | None = None
        # A schedule that never ends is cut into sweeps, so that the stopping rules still get a turn.
        self._longest = 1000 + 10 * len(engine.blocks), 10 * sum(block.size for block in engine.blocks)

    def _requests(self) -> Iterator[Any]:
        requests = self.settings.schedule(self.engine)
        if isinstance(requests, str | Block) or not hasattr(requests, "__iter__"):
            raise ModelError(f"a schedule must yield its updates, and this one returned {requests!r}.")
        return iter(requests)

    def _follow_schedule(self) -> None:
        engine, before = self.engine, self.engine.updates
        requests, self._unfinished = self._unfinished or self._requests(), None
        for count, request in enumerate(requests, 1):
            block, elements = request if isinstance(request, tuple) and len(request) == 2 else (request, None)
            try:
                engine.update(block, elements)
            except ModelError as error:
                raise ModelError(
                    f"the schedule yielded {request!r}: {error} Yield a block, a variable's name or (block, elements)."
                ) from None
            self.recorder.note(block, elements)
            if count >= self._longest[0] and engine.updates - before + count >= self._longest[1]:
                self._unfinished = requests
                break
        self._updates += engine.updates - before

    def sweep(self) -> str | None:
        """One sweep; then why the run should stop, if it should."""
        history, settings = self.history, self.settings
        self._follow_schedule()
        history.trace.append(self.engine.elbo())
        self.recorder.end_sweep(self.engine)
        history.seconds.append(time.perf_counter() - self._began)
        history.updates.append(self._updates)
        if settings.callback is not None and settings.callback(self.engine) in (True,):
            return "callback"
        if self.stopping.is_met(history.trace[-1]):
            return "converged"
        return "max_sweeps" if len(history.trace) >= settings.max_sweeps else None
