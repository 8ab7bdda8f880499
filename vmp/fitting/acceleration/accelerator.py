"""Jumps between sweeps, kept only if the ELBO does not fall.

A jump sets the q-factors that carry the run from one sweep to the next, and updates the leading q-factors
to suit. The next sweep would have begun with those updates, so a jump that is kept costs little.
"""

import math
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from ...engine.blocks import leading_qfactors
from ...engine.core import Core, State
from ...engine.qfactors.base import QFactor
from ...engine.shortcuts.expansions import expansions
from ...engine.shortcuts.rotation import Rotation
from ...errors import NumericalError
from .extrapolation import Naturals, extrapolation

_FIRST_PRUNING = 8  # the jump; and again after each success, or when their number doubles
_SLOW = 1.0  # nats in a sweep; a run that gains more is left to drop its own spares
_LONG = 2000  # coordinates
_RECOVERY = 20  # sweeps


def _is_long(qfactor: QFactor, gates: list[QFactor]) -> bool:
    """A chain, or a large q-factor that has an element for each of a gate's."""
    return bool(qfactor.time is not None and qfactor.gaussians) or (
        qfactor.weight > _LONG and any(x.plates == qfactor.plates for x in gates)
    )


class _Backoff:
    """Tries less often what keeps failing."""

    def __init__(self, patience: int) -> None:
        self._patience, self._failures, self._wait = patience, 0, 0

    def is_due(self) -> bool:
        self._wait -= 1
        return self._wait < 0

    def report(self, worked: bool) -> None:
        self._failures = 0 if worked else self._failures + 1
        self._wait = min(2 ** (self._failures - self._patience), 32) if self._failures >= self._patience else 0


class Accelerator:
    """Serves the engine's q-factors as they are now, and not those of a later compilation."""

    def __init__(self, engine: Core) -> None:
        self.engine, self.qfactors = engine, engine.qfactors
        leaders = leading_qfactors(self.qfactors)
        gates = [qfactor for qfactor in leaders if qfactor.discrete]
        if switched := [x for x in self.qfactors if x not in leaders and _is_long(x, gates)]:
            # They are too long to carry, so they follow the parameters, and the discrete leaders follow them.
            leaders = switched + gates
        self._leading = [block for qfactor in leaders for block in engine.blocks_of[qfactor.variables[0]]]
        carried = [qfactor for qfactor in self.qfactors if qfactor not in leaders and not qfactor.discrete]
        self._expansions = expansions(engine, leaders)
        self._left: State | None = None  # q as the last jump left it
        self._extrapolation = extrapolation(carried)
        self._expanding, self._jumping = _Backoff(1), _Backoff(3)
        self._jumps, self._next_pruning, self._elbo = 0, _FIRST_PRUNING, -math.inf
        self._lengths: deque[float] = deque([0.0], maxlen=12)

    @property
    def is_current(self) -> bool:
        return self.engine.qfactors is self.qfactors

    @property
    def slowness(self) -> float:
        """How much longer than the last move a move along the slowest direction seen lately would be."""
        return (1 + max(self._lengths)) / (1 + self._lengths[-1])

    def _set(self, naturals: Naturals) -> None:
        for qfactor, messages in naturals.items():
            self.engine.assign(qfactor, qfactor.propose(messages))

    def _succeeds(self, change: Callable[[], bool | None], elbo: float) -> bool:
        """Makes a change, and undoes it if the ELBO has fallen. The change returns True if it knows otherwise."""
        engine, before, counted = self.engine, self.engine.state(), self.engine.updates
        try:
            if not change():
                for block in self._leading:
                    engine.update(block)
            reached = engine.log_evidence()
            if reached >= elbo or reached >= elbo - 0.25 * min(engine.rounding(), 1e-12 * abs(elbo)):
                engine.updates = counted  # the sweep will count them, and find them already made
                return True
        except (NumericalError, np.linalg.LinAlgError):
            pass  # the jump left the family; that is one more way to fail
        except KeyboardInterrupt:
            engine.restore(before)
            raise
        engine.restore(before)
        return False

    def _extrapolate(self, elbo: float) -> bool:
        if not self.is_current:
            return False
        self._extrapolation.observe()
        if not self._jumping.is_due() or (proposal := self._extrapolation.propose()) is None:
            return False
        worked = self._succeeds(partial(self._set, proposal), elbo)
        self._extrapolation.report(worked)
        self._jumping.report(worked)
        self._lengths[-1] = worked * self._extrapolation.length
        return worked

    def _expand(self, elbo: float) -> bool:
        """Extrapolates from the expanded point, so that one update of the leading q-factors tests both."""
        for expansion in self._expansions:
            if self.is_current:
                expansion.apply(self.engine, self._left or self.engine.state())
        return self._extrapolate(elbo)

    def _drop(self, rotation: Rotation, direction: int, target: float) -> None:
        """Sweeps after the drop while the ELBO may reach the target. A spare's loss is mostly made up at once."""
        rotation.drop(self.engine, direction)
        reached = dropped = self.engine.log_evidence()
        for remaining in reversed(range(_RECOVERY)):
            for block in self.engine.blocks:
                self.engine.update(block)
            before, reached = reached, self.engine.log_evidence()
            if not 0 < target - reached < min(remaining * (reached - before), 0.3 * (target - dropped)):
                break

    def _prune(self, pace: float) -> bool:
        """Drops a spare direction of a product, if that gains more than going on at this pace would."""
        target = self.engine.log_evidence() + 3 * pace
        for x in (x for x in self._expansions if isinstance(x, Rotation) and self.is_current):
            if (spare := x.spare()) is not None and self._succeeds(partial(self._drop, x, spare, target), target):
                self.forget()
                return True
        return False

    def jump(self, elbo: float) -> None:
        """Call between two sweeps that each update every block, with the ELBO as it stands."""
        with np.errstate(all="ignore"):
            self._lengths.append(0.0)
            if self._expansions and self._expanding.is_due():
                self._expanding.report(worked := self._succeeds(partial(self._expand, elbo), elbo))
                if not worked:
                    self.forget()
            else:
                self._extrapolate(elbo)
            self._jumps, self._elbo, pace = self._jumps + 1, elbo, elbo - self._elbo
            if self._jumps >= self._next_pruning and pace < _SLOW:
                self._next_pruning = self._jumps + (1 if self._prune(pace) else self._jumps)
            self._left = self.engine.state()

    def forget(self) -> None:
        """Call after a sweep that was not one application of the same map."""
        self._extrapolation.forget()
