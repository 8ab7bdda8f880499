"""Deciding that a run is near its fixed point, and not merely slow.

A small step proves little: at a rate of 0.999 a thousand more like it remain. So the steps still
to come are added up, from the rate at which the recent ones shrank. A slow drift can still hide
behind steps that die out quickly, so a long run must then also stay where it is for a while.
"""

import math
from typing import Any

from ..engine.core import Core

_WINDOW = 5
_STILL = 1e-10  # sds; a smaller move is rounding error
_CREEP = 1e-8  # sds; a smaller move may repeat by rounding
_JITTER_SWEEPS = 12
_FEWEST = 8  # sweeps for entangled Gaussians, whose creeping shows only once the precisions have settled
_SHORT = 40  # sweeps; a longer run stays put for a share of the rest
_STAY = 0.15
_WATCH = 80  # sweeps, over which a run that climbs no objective is watched for going round
_FALLS = 12


def remaining(steps: list[float]) -> float:
    """The sum of all later steps, at the slower of the last step's rate and the recent average rate."""
    if len(steps) < 2:
        return math.inf
    total = 0.0
    for width in {1, min(len(steps) // 2, _WINDOW)}:
        recent, before = sum(steps[-width:]), sum(steps[-2 * width : -width])
        if recent >= before:
            return math.inf
        total = max(total, recent * recent / (before - recent))
    return total


def entangled(engine: Core) -> tuple[str, str] | None:
    """Two Gaussian q-factors that read each other. Like an intercept and a slope, they can be slow without limit."""
    qfactors = {qfactor.source: qfactor for qfactor in engine.qfactors if qfactor.gaussians}
    pairs = ((qfactor, qfactors.get(source, qfactor)) for qfactor in qfactors.values() for source in qfactor.heard)
    return min(((a.name, b.name) for a, b in pairs if a is not b), default=None)


class Stopping:
    """`tol` is in nats, and `param_tol` in posterior sds. `cold` says that no start was given."""

    def __init__(self, engine: Core, tol: float, param_tol: float, cold: bool) -> None:
        self.engine, self.tol, self.param_tol = engine, tol, param_tol
        self._coupled = sum(block.size for block in engine.blocks if block.elements is not None) if cold else 0
        self._largest_gain, self._fewest = 0.0, _FEWEST if entangled(engine) else 0
        self.unsettled: str | None = None  # a block that the schedule is leaving behind
        self.restless = ""  # the q-factor that moved most, while the run is watched
        self._relaxed = engine.relaxed
        self.reset()

    @property
    def is_relaxed(self) -> bool:
        """Whether the run has made a damped or simultaneous update."""
        return self.engine.relaxed > self._relaxed

    @property
    def climbs(self) -> bool:
        return self.engine.monotone and not self.is_relaxed

    def reset(self) -> None:
        self._elbo = -math.inf
        self._before: Any = self.engine.state() if self.tol else None  # it would keep the first beliefs alive
        self._gains: list[float] = []
        self._moves: list[float] = []
        self._last_changes: list[float] = []
        self._anchor: Any = None
        self._orbit: list[Any] = []  # the states at the start of this spell, and after the last sweep
        self._sweeps, self._path, self._last_path = 0, 0.0, math.inf
        self._falls = 0  # sweeps in a row, each of which lost more than the last
        self._arrival: Any = None  # the state in which the run first seemed near, and its sweep

    @property
    def resolution(self) -> float:
        """`param_tol`, or less while a young run on a coupled plate has hardly moved: it may be beside a saddle."""
        if not self._coupled:
            return self.param_tol
        typical_move = math.sqrt(2 * self._largest_gain / self._coupled)
        return self.param_tol * min(max(10 * typical_move, (len(self._gains) / 1000) ** 2, 1e-3), 1.0)

    def _changes(self, old: Any, new: Any) -> list[float]:
        """Each q-factor's move."""
        if old.origins is not new.origins:
            return [math.inf] * len(new.beliefs)
        pairs = zip(self.engine.qfactors, old.beliefs, new.beliefs)
        return [0.0 if a is b else qfactor.change(a, b) for qfactor, a, b in pairs]

    def _distance(self, old: Any, new: Any) -> float:
        return max(self._changes(old, new), default=0.0)

    def is_met(self, elbo: float, slowness: float = 1.0) -> bool:
        """Call after each sweep. `slowness` is how many plain steps the slowest known direction is worth."""
        if self.tol == 0:
            return False
        self._falls = self._falls + 1 if self._gains and self._elbo - elbo > max(self._gains[-1], self.tol) else 0
        gain, self._elbo = max(elbo - self._elbo, 0.0) if self.climbs else abs(elbo - self._elbo), elbo
        before, self._before = self._before, self.engine.state()
        self._gains.append(gain)
        self._largest_gain = max(self._largest_gain, gain if gain < math.inf else 0.0)
        noise = self.engine.rounding() if gain < 1e-9 * abs(elbo) + self.tol else 0.0
        if gain > max(self.tol, noise):
            self._moves, self._anchor, self._arrival = [], None, None
            return False
        earlier, self._last_changes = self._last_changes, self._changes(before, self._before)
        move = max(self._last_changes, default=0.0)
        self._moves.append(move)
        if move <= _STILL or (gain <= noise and self._only_jitters()):
            return self._no_block_is_left(noise)
        elbo_near = gain <= noise or remaining(self._gains) <= self.tol
        # A q-factor that creeps at a steady pace has its own rate, however quickly the larger moves of others shrink.
        creeping = (remaining([a, b]) for a, b in zip(earlier, self._last_changes) if abs(b - a) < 0.01 * (b - _CREEP))
        params_near = max(move * slowness, remaining(self._moves), *creeping) <= self.resolution
        return elbo_near and params_near and self._has_stayed() and self._no_block_is_left(noise)

    def oscillates(self) -> bool:
        """Call after each sweep. Whether the beliefs keep moving as far as before, and get nowhere.

        Damping and mixing get the first sweeps to themselves, and then two spells in which to calm the run.
        """
        self._sweeps += 1
        if self._falls >= _FALLS and self.is_relaxed and self.engine.monotone:  # the swings grow, and would overflow
            self.restless = max(self.engine.blocks, key=self.engine.residual).name
            return True
        if self.climbs or self.tol == 0 or self._sweeps < _WATCH:
            return False
        self._orbit.append(self.engine.state())
        if len(self._orbit) > 1:
            changes = self._changes(*self._orbit[-2:])
            self._path += max(changes, default=0.0)
            self.restless = self.engine.qfactors[changes.index(max(changes))].name
        del self._orbit[1:-1]
        if self._sweeps % _WATCH or len(self._orbit) < 2:
            return False
        circling = math.inf > self._path > max(_WATCH * self.param_tol, 10 * self._distance(*self._orbit))
        stuck = circling and self._path > 0.7 * self._last_path
        self._last_path, self._path, self._orbit = self._path if circling else math.inf, 0.0, self._orbit[1:]
        return stuck

    def is_still_at(self, state: Any, elbo: float) -> bool:
        """Whether the last sweep ended as near an earlier state as two converged runs may be."""
        near = self._elbo - elbo <= 2 * self.tol + self.engine.rounding()
        return near and self._distance(state, self._before) <= 2 * self.param_tol

    def _has_stayed(self) -> bool:
        sweeps = len(self._gains)
        if self._arrival is None or self._distance(self._arrival[0], self._before) > self.param_tol:
            self._arrival = self._before, sweeps
        return sweeps >= self._fewest and sweeps - self._arrival[1] >= int(_STAY * (self._arrival[1] - _SHORT))

    def _only_jitters(self) -> bool:
        """Whether the last moves led nowhere, as rounding errors do."""
        if self._anchor is None:
            self._anchor = self._before, len(self._moves)
        state, count = self._anchor
        if len(self._moves) - count < _JITTER_SWEEPS:
            return False
        self._anchor = None
        path = sum(self._moves[count:])
        small = self.climbs or path < self.param_tol  # an oscillation leads nowhere too
        return small and self._distance(state, self._before) < 0.3 * path < math.inf

    def _no_block_is_left(self, noise: float) -> bool:
        """The schedule may have skipped a block. A gain of d^2 / 2 nats is a move of about d sds."""
        for block in self.engine.blocks:
            gain = self.engine.residual(block)
            if gain > max(self.tol, noise) or (
                gain > max(self.param_tol**2 / 2, noise)
                and (block.factor or self.engine.qfactor(block).resolves_elements)
                and len(self.engine.pending(block, max(self.param_tol**2 / 2, noise))[0])
            ):
                self.unsettled = block.name
                return False
        self.unsettled = None
        return True
