"""Deciding that a run is near its fixed point, and not merely slow.

A small step proves little: at a rate of 0.999 a thousand more like it remain. So the steps still
to come are added up, from the rate at which the recent ones shrank. A slow drift can still hide
behind steps that die out quickly, so a long run must then also stay where it is for a while.

By default a run need only be near in the statistical sense. An ELBO that is g nats short puts every linear function of
the variables within sqrt(2 g) of its true posterior sd, whatever q is. Further digits are taken where they are cheap.
"""

import math
from functools import cached_property
from typing import Any

from ..engine.core import Core
from ..graph.nodes import sizes
from .settings import Settings

_WINDOW = 5
_STILL = 1e-10  # sds; a smaller move is rounding error
_CREEP = 1e-8  # sds; a smaller move may repeat by rounding
_JITTER_SWEEPS = 12
_FEWEST = 8  # sweeps for entangled Gaussians, whose creeping shows only once the precisions have settled
_SHORT = 40  # sweeps; a longer run stays put for a share of the rest
_STAY = 0.15
_WATCH = 80  # sweeps, over which a run that climbs no objective is watched for going round
_FALLS = 12

# Statistical stopping
_NEAR = 0.03  # sds that any one answer may have to go
_TYPICAL = 0.02  # sds that the average coordinate may have to go
_LEAST = 0.04**2 / 2  # nats
_SPARE_WORK = 400_000  # that further digits are worth
_LINK_WORK = 40  # times that of a conjugate row
_SPARE_SWEEPS = {False: 100, True: 12}  # and the most sweeps; fewer where components are interchangeable
_PATIENCE = 15  # sweeps; a run is not drifting if it is under twice as long, or would arrive within them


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


def work(engine: Core) -> int:
    """About how many numbers a sweep touches."""
    rows = sum(math.prod(sizes(node.plates)) for node in engine.folded.factors)
    return rows + sum(math.prod(box.shape) for x in engine.qfactors for box in x.inboxes.values())


class Stopping:
    """`cold` says that no start was given, and `symmetric` that the model has many optima.

    After a `solved` start, sweeps are most of the cost, so none is spent on further digits.
    """

    def __init__(
        self, engine: Core, settings: Settings, cold: bool, symmetric: bool = False, solved: bool = False
    ) -> None:
        self.engine, self.tol, self.param_tol = engine, settings.tol, settings.param_tol
        # Among discrete variables alone, sweeps may reach the exact answer, and nothing rotates.
        continuous = any(not x.discrete for x in engine.qfactors)
        self._statistical, self._symmetric = settings.statistical and continuous, symmetric
        self._solved = solved
        self._enough = max(_LEAST, _TYPICAL**2 / 2 * sum(qfactor.weight for qfactor in engine.qfactors))  # nats
        self._coupled = sum(block.size for block in engine.blocks if block.elements is not None) if cold else 0
        self._largest_gain, self._fewest = 0.0, _FEWEST if entangled(engine) else 0
        self.unsettled: str | None = None  # a block that the schedule is leaving behind
        self.restless = ""  # the q-factor that moved most, while the run is watched
        self._relaxed, self._has_messages = engine.relaxed, any(block.factor for block in engine.blocks)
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
        self._changes_before: list[float] = []
        self._last_changes: list[float] = []
        self._anchor: Any = None
        self._orbit: list[Any] = []  # the states at the start of this spell, and after the last sweep
        self._sweeps, self._path, self._last_path = 0, 0.0, math.inf
        self._falls = 0  # sweeps in a row, each of which lost more than the last
        self._arrivals: dict[float, Any] = {}  # by tolerance, the state and sweep at which the run first seemed near
        self._deadline = math.inf  # the sweep after which no more digits are sought

    @property
    def resolution(self) -> float:
        """`param_tol`, or less while a young run on a coupled plate has hardly moved: it may be beside a saddle."""
        return self.param_tol * self._trust()

    def _trust(self) -> float:
        if not self._coupled:
            return 1.0
        typical_move = math.sqrt(2 * self._largest_gain / self._coupled)
        return min(max(10 * typical_move, (len(self._gains) / 1000) ** 2, 1e-3), 1.0)

    @cached_property
    def _spare_sweeps(self) -> int:
        each = _LINK_WORK if any(map(self.engine.is_stepped, self.engine.qfactors)) else 1
        return min(_SPARE_SWEEPS[self._symmetric], _SPARE_WORK // max(each * work(self.engine), 1))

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
        rises = self.climbs and not self._has_messages  # so that a fall is rounding
        gain, self._elbo = max(elbo - self._elbo, 0.0) if rises else abs(elbo - self._elbo), elbo
        before, self._before = self._before, self.engine.state()
        self._gains.append(gain)
        if self._statistical and not self.is_relaxed and self.engine.has_settled(before, gain):
            return True
        self._largest_gain = max(self._largest_gain, gain if gain < math.inf else 0.0)
        noise = self.engine.rounding() if gain < 1e-9 * abs(elbo) + self.tol else 0.0
        # Damping makes a long way look short, so a damped climb is held to the fixed point.
        loosely = self._statistical and (self.climbs or not self.engine.monotone)
        if gain > max(self.tol, noise, self._enough if loosely and not self._symmetric else 0.0):
            self._moves, self._anchor, self._arrivals = [], None, {}
        else:
            self._changes_before, self._last_changes = self._last_changes, self._changes(before, self._before)
            self._moves.append(max(self._last_changes, default=0.0))
            settled = self._moves[-1] <= _STILL or (gain <= noise and self._only_jitters())
            if gain <= max(self.tol, noise) and (settled or self._is_near(self.tol, self.param_tol, slowness, noise)):
                return self._no_block_is_left(self.tol, self.param_tol, noise)
        if not loosely or gain > self._enough:
            return False
        if self._symmetric:
            enough = self._trust() == 1 and self._only_drifts()
        else:
            enough = self._is_near(self._enough, _NEAR, slowness, noise)
        if not enough:
            return False
        self._deadline = min(self._deadline, len(self._gains) + self._spare_sweeps * (not self._solved))
        each = math.inf if self._symmetric else _NEAR
        return len(self._gains) >= self._deadline and self._no_block_is_left(self._enough, each, noise)

    def confirms(self, gain: float) -> bool:
        """Whether a whole sweep from a solver's answer gained so little that it was the answer."""
        return abs(gain) <= self._enough / 1000

    def _is_near(self, tol: float, param_tol: float, slowness: float, noise: float) -> bool:
        """Whether the steps still to come add up to less than `tol` nats, and `param_tol` sds."""
        if self._gains[-1] > noise and remaining(self._gains) > tol:
            return False
        # A q-factor that creeps at a steady pace has its own rate, however quickly the larger moves of others shrink.
        pairs = zip(self._changes_before, self._last_changes)
        creeping = (remaining([a, b]) for a, b in pairs if abs(b - a) < 0.01 * (b - _CREEP))
        distance = max(self._moves[-1] * slowness, remaining(self._moves), *creeping)
        return distance <= param_tol * self._trust() and self._has_stayed(param_tol)

    def _only_drifts(self) -> bool:
        """Whether what remains changes no answer; or else changes predictions little, and would take long.

        Components may turn, swap elements or empty for thousands of sweeps, so only the ELBO is read. Jumps make its
        gains uneven, so they are summed over spans.
        """
        if 2 < len(self._gains) < 5 and self._gains[-1] <= self._gains[1]:  # the start may have been the answer
            return sum(self._gains[1:]) <= self._enough / 100
        span = max(len(self._gains) // 6, 2)
        if len(self._gains) <= 2 * span:
            return False
        recent, before = sum(self._gains[-span:]), sum(self._gains[-2 * span : -span])
        ahead = recent * min(max(recent / (before - recent), 1.0) if recent < before else math.inf, 6.0)
        if ahead <= _LEAST or ahead > self._enough or len(self._gains) < 2 * _PATIENCE:
            return ahead <= _LEAST
        return recent >= before * (_LEAST / ahead) ** (span / max(_PATIENCE, len(self._gains) / 2))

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

    def _has_stayed(self, param_tol: float) -> bool:
        sweeps, arrival = len(self._gains), self._arrivals.get(param_tol)
        if arrival is None or self._distance(arrival[0], self._before) > param_tol:
            self._arrivals[param_tol] = arrival = self._before, sweeps
        return sweeps >= self._fewest and sweeps - arrival[1] >= int(_STAY * (arrival[1] - _SHORT))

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

    def _no_block_is_left(self, tol: float, param_tol: float, noise: float) -> bool:
        """The schedule may have skipped a block. A gain of d^2 / 2 nats is a move of about d sds."""
        for block in self.engine.blocks:
            gain = self.engine.residual(block)
            if gain > max(tol, noise) or (
                gain > max(param_tol**2 / 2, noise)
                and (block.factor or self.engine.qfactor(block).resolves_elements)
                and len(self.engine.pending(block, max(param_tol**2 / 2, noise))[0])
            ):
                self.unsettled = block.name
                return False
        self.unsettled = None
        return True
