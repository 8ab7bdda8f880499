"""One run: sweeps of a schedule from one start."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from ..engine.blocks import Block
from ..errors import ModelError
from ..schedules import Cyclic, Together
from .acceleration.accelerator import Accelerator
from .acceleration.mixing import Mixer
from .engine import Engine
from .history import History
from .recording import Recorder
from .settings import Settings
from .stopping import Stopping

_TRIAL = 200  # sweeps


class Run:
    def __init__(self, engine: Engine, settings: Settings, cold: bool = False) -> None:
        """`cold` says that the run begins at the library's own start."""
        self.engine, self.settings, self.history = engine, settings, History()
        symmetric = settings.statistical and engine.start.has_many_optima
        solved = cold and settings.statistical and engine.start.is_solved
        self.stopping = Stopping(engine, settings, cold, symmetric, solved)
        # The ELBO that a solver's start reached. Such a start has already waited for the slow directions.
        self._solved = engine.log_evidence() if solved else -math.inf
        self.recorder = self.history.recording = Recorder(schedule=settings.schedule)
        self._began, self._updates = time.perf_counter(), 0
        self._unfinished: Iterator[Any] | None = None
        # A schedule that never ends is cut into sweeps, so that the stopping rules still get a turn.
        self._elements = sum(block.size for block in engine.blocks)
        self._longest = 1000 + 10 * len(engine.blocks), 10 * self._elements
        self._accelerator: Accelerator | Mixer | None = None
        self._complete, self._partial, self._resumed = False, False, 0
        self._next_trial = 0.0  # the sweep from which convergence may be put to the test again
        self._accelerates = settings.accelerate and not any(engine.stored(x).in_turn for x in engine.blocks if x.factor)
        self._asked: set[Any] = set()  # the blocks and names of the last sweep
        self._beliefs = [qfactor.belief for qfactor in engine.qfactors]
        self._idle = self._never_moved = set(range(len(self._beliefs)))  # positions of q-factors

    def _requests(self) -> Iterator[Any]:
        requests = self.settings.schedule(self.engine)
        if isinstance(requests, str | Block | Together) or not hasattr(requests, "__iter__"):
            raise ModelError(f"a schedule must yield its updates, and this one returned {requests!r}.")
        return iter(requests)

    def _follow_schedule(self) -> None:
        engine, before = self.engine, self.engine.updates
        requests, self._unfinished = self._unfinished or self._requests(), None
        self._asked, self._partial, relaxed = set(), False, engine.relaxed
        for count, request in enumerate(requests, 1):
            block, elements = request if isinstance(request, tuple) and len(request) == 2 else (request, None)
            try:
                self.recorder.watch(block, elements)
                engine.update(block, elements)
            except ModelError as error:
                raise ModelError(
                    f"the schedule yielded {request!r}: {error} Yield a block, a variable's name or (block, elements)."
                ) from None
            blocks = [one for one, _ in block.requests] if isinstance(block, Together) else [block]
            self._partial |= elements is not None
            self._asked.update(blocks)
            self.recorder.note(*blocks)
            if count >= self._longest[0] and engine.updates - before + count >= self._longest[1]:
                self._unfinished = requests
                break
        self._partial |= engine.relaxed > relaxed

    def _advance(self) -> None:
        engine, before = self.engine, self.engine.updates
        engine.extrapolating = self._complete
        if self._complete:
            if self._accelerator is None or not self._accelerator.is_current:
                self._accelerator = Accelerator(engine) if engine.monotone else Mixer(engine)
            self._accelerator.jump(engine.log_evidence())
        elif self._accelerator is not None:
            self._accelerator.forget()
        # A residual of d^2 / 2 is a step of d sds, and the more steps a run has needed, the more remain.
        elements, settings = max(self._elements, 1), self.settings
        step = self.stopping.resolution / max(20, 3 * self._updates / elements)
        engine.negligible = max(min(step**2 / 2, settings.tol / elements), Engine.negligible)
        self.recorder.begin_sweep(engine)
        self._follow_schedule()
        self._updates += engine.updates - before
        self._note_idle_qfactors()

    def _note_idle_qfactors(self) -> None:
        engine = self.engine
        before, self._beliefs = self._beliefs, [qfactor.belief for qfactor in engine.qfactors]
        idle = {position for position, (old, new) in enumerate(zip(before, self._beliefs)) if old is new}
        if idle:
            asked = {engine.qfactor(one) for block in self._asked for one, _ in engine.parts(block)}
            idle = {position for position in idle if engine.qfactors[position] not in asked}
        # Once jumps are on, a schedule may pass over a q-factor that the last sweep had only just updated.
        skipped = idle & self._idle if self._complete else idle
        self._idle, self._never_moved = idle, idle & self._never_moved
        # Acceleration updates every block, so it must not serve a schedule that leaves some out on purpose.
        self._complete = self._accelerates and not self._partial and not self._any_could_gain(skipped)

    def _any_could_gain(self, positions: set[int]) -> bool:
        qfactors = (self.engine.qfactors[position] for position in positions)
        with np.errstate(all="ignore"):
            return any(qfactor.heard and qfactor.gain() > self.engine.negligible for qfactor in qfactors)

    @property
    def holds_a_block(self) -> bool:
        """Whether the schedule has kept a block where it started, against its messages."""
        return self._any_could_gain(self._never_moved)

    def resume(self) -> None:
        """Call after the engine's beliefs were changed from outside."""
        self.stopping.reset()
        self._accelerator, self._complete, self._resumed = None, False, len(self.history.trace)

    def _recent(self) -> list[float]:
        return self.history.trace[max(self._resumed, len(self.history.trace) - 4) :]

    @property
    def pace(self) -> float:
        """What the last sweep gained."""
        trace = self._recent()
        return abs(trace[-1] - trace[-2]) if len(trace) > 1 else math.inf

    def is_hopeless(self, target: float) -> bool:
        """Whether the recent gains, kept up for long, would still not reach `target`."""
        trace = self._recent()
        if len(trace) < 3 or not self.engine.monotone:
            return False
        gains = [abs(after - before) for before, after in pairwise(trace)]
        return target - trace[-1] > 20 * max(gains[-2:]) and gains[-1] <= gains[0]

    def _is_confirmed(self) -> bool:
        """Damping can make a long way look like a standstill, so ordinary sweeps must find nowhere to go either."""
        engine, trace = self.engine, self.history.trace
        if not (self.stopping.is_relaxed and engine.monotone):
            return True
        if len(trace) < self._next_trial:
            return False
        self._next_trial, state, updates = 1.2 * len(trace), engine.state(), engine.updates
        trial = Run(
            engine, replace(self.settings, schedule=Cyclic(), accelerate=True, callback=None, max_sweeps=_TRIAL)
        )
        try:
            while True:
                reason = trial.sweep()
                if not (stayed := trial.stopping.is_still_at(state, trace[-1])) or reason:
                    return stayed
        finally:
            engine.restore(state)
            engine.updates = updates

    def sweep(self) -> str | None:
        """One sweep; then why the run should stop, if it should."""
        history, settings = self.history, self.settings
        self._advance()
        history.trace.append(self.engine.log_evidence())
        self.recorder.end_sweep(self.engine)
        history.seconds.append(time.perf_counter() - self._began)
        history.updates.append(self._updates)
        if settings.callback is not None and settings.callback(self.engine) in (True,):
            return "callback"
        slowness = self._accelerator.slowness if self._accelerator else 1.0
        if len(history.trace) == 1 and self._complete and self.stopping.confirms(history.trace[0] - self._solved):
            return "converged"
        if self.stopping.is_met(history.trace[-1], slowness) and self._is_confirmed():
            return "converged"
        if self.stopping.oscillates():
            return "oscillating"
        return "max_sweeps" if len(history.trace) >= settings.max_sweeps else None
