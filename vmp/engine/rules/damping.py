"""How far to move stored messages, with nothing to tune."""

import numpy as np

_PATIENCE, _LEAST_HALVED = 10, 1 / 16
_LEAST, _GROWTH, _RECOVERY = 1e-4, 1.5, 1.02


class Damping:
    """Aitken's dynamic relaxation: the step that would have cancelled the last residual, and never over 1.

    If a step of length s turns the residual r into ρ r, a step of s / (1 - ρ) removes it. So messages that overshoot
    are damped by as much as they need, and those that do not are not. Far from a fixed point that estimate can fail
    repeatedly, so each swing back that is no shorter than the last step also lowers a ceiling, which recovers slowly.
    """

    def __init__(self) -> None:
        self.step = self._ceiling = 1.0
        self.swings = 0
        self._last: list[np.ndarray] | None = None

    def next_step(self, residual: list[np.ndarray]) -> float:
        last, self._last = self._last, residual
        if last is not None and (before := dot(last, last)) > 0:
            # While the beliefs are still narrowing, a residual that turns back may also be much longer.
            ratio = dot(residual, last) / max(before, np.sqrt(before * dot(residual, residual)) / 3)
            wanted = self.step / (1 - ratio) if ratio < 1 else np.inf
            self.swings += ratio < -1
            self._ceiling = min(self._ceiling, 0.5 * self.step) if ratio < -1 else min(_RECOVERY * self._ceiling, 1.0)
            self.step = max(min(float(wanted), _GROWTH * self.step, self._ceiling), _LEAST)
        return self.step

    def skip(self) -> None:
        """Call for an update that did not take its step."""
        self._last = None


class Patience:
    """Whole steps, which are halved each time that the beliefs keep turning without their moves getting shorter.

    It reads only where the beliefs have been, so it costs no proposal, and a long way in one direction is not damped.
    """

    def __init__(self) -> None:
        self.step, self._turns, self._shortest = 1.0, 0, np.inf
        self._point: np.ndarray | None = None
        self._move: np.ndarray | None = None

    def next_step(self, point: np.ndarray) -> float:
        last, self._move = self._move, None if self._point is None else point - self._point
        self._point = point
        if self._move is not None and last is not None and (length := self._move @ self._move) > 1e-24:
            if length < 0.5 * self._shortest:
                self._turns, self._shortest = 0, length
            elif self._move @ last < 0.9 * np.sqrt(length * (last @ last)):
                self._turns += 1
            if self._turns == _PATIENCE:
                self.step, self._turns, self._shortest = max(self.step / 2, _LEAST_HALVED), 0, np.inf
        return self.step


def dot(left: list[np.ndarray], right: list[np.ndarray]) -> float:
    return sum(float(np.vdot(a, b)) for a, b in zip(left, right))
