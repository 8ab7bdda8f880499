"""Deciding that a run is near its fixed point, and not merely slow.

A small step proves little: at a rate of 0.999 a thousand more like it remain. So the steps still
to come are added up, from the rate at which the recent ones shrank.
"""

import math
from typing import Any

from ..engine.core import Core

_WINDOW = 5
_STILL = 1e-10  # sds; a smaller move is rounding error
_JITTER_SWEEPS = 12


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


class Stopping:
    """`tol` is in nats, and `param_tol` in posterior sds."""

    def __init__(self, engine: Core, tol: float, param_tol: float) -> None:
        self.engine, self.tol, self.param_tol = engine, tol, param_tol
        self.unsettled: str | None = None  # a block that the schedule is leaving behind
        self.reset()

    def reset(self) -> None:
        self._elbo, self._before = -math.inf, self.engine.state()
        self._gains: list[float] = []
        self._moves: list[float] = []
        self._anchor: Any = None

    def _distance(self, old: Any, new: Any) -> float:
        if old.origins is not new.origins:
            return math.inf
        pairs = zip(self.engine.program.sites, old.beliefs, new.beliefs)
        return max((site.change(a, b) for site, a, b in pairs if a is not b), default=0.0)

    def is_met(self, elbo: float, slowness: float = 1.0) -> bool:
        """Call after each sweep. `slowness` is how many plain steps the slowest known direction is worth."""
        if self.tol == 0:
            return False
        gain, self._elbo = max(elbo - self._elbo, 0.0), elbo
        before, self._before = self._before, self.engine.state()
        self._gains.append(gain)
        noise = self.engine.rounding() if gain < 1e-9 * abs(elbo) + self.tol else 0.0
        if gain > max(self.tol, noise):
            self._moves, self._anchor = [], None
            return False
        move = self._distance(before, self._before)
        self._moves.append(move)
        if move <= _STILL or (gain <= noise and self._only_jitters()):
            return self._no_block_is_left(noise)
        elbo_near = gain <= noise or remaining(self._gains) <= self.tol
        params_near = self.param_tol == math.inf or max(move * slowness, remaining(self._moves)) <= self.param_tol
        return elbo_near and params_near and self._no_block_is_left(noise)

    def _only_jitters(self) -> bool:
        """Whether the last moves led nowhere, as rounding errors do."""
        if self._anchor is None:
            self._anchor = self._before, len(self._moves)
        state, count = self._anchor
        if len(self._moves) - count < _JITTER_SWEEPS:
            return False
        self._anchor = None
        return self._distance(state, self._before) < 0.3 * sum(self._moves[count:]) < math.inf

    def _no_block_is_left(self, noise: float) -> bool:
        """The schedule may have skipped a block. A gain of d^2 / 2 nats is a move of about d sds."""
        for block in self.engine.blocks:
            gain = self.engine.residual(block)
            if gain > max(self.tol, noise) or (
                gain > max(self.param_tol**2 / 2, noise)
                and self.engine.site(block).resolves_elements
                and len(self.engine.pending(block, max(self.param_tol**2 / 2, noise))[0])
            ):
                self.unsettled = block.name
                return False
        self.unsettled = None
        return True
