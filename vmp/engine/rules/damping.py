"""How far to move stored messages, with nothing to tune."""

import numpy as np

_LEAST, _GROWTH = 1e-4, 1.5


class Damping:
    """Aitken's dynamic relaxation: the step that would have cancelled the last residual, and never over 1.

    If a step of length s turns the residual r into ρ r, a step of s / (1 - ρ) removes it. So messages that overshoot
    are damped by as much as they need, and those that do not are not.
    """

    def __init__(self) -> None:
        self.step = 1.0
        self._last: list[np.ndarray] | None = None

    def next_step(self, residual: list[np.ndarray]) -> float:
        last, self._last = self._last, residual
        if last is not None and (before := dot(last, last)) > 0:
            # While the beliefs are still narrowing, a residual that turns back may also be much longer.
            ratio = dot(residual, last) / max(before, np.sqrt(before * dot(residual, residual)) / 3)
            wanted = self.step / (1 - ratio) if ratio < 1 else np.inf
            self.step = float(np.clip(wanted, _LEAST, min(_GROWTH * self.step, 1.0)))
        return self.step

    def skip(self) -> None:
        """Call for an update that did not take its step."""
        self._last = None


def dot(left: list[np.ndarray], right: list[np.ndarray]) -> float:
    return sum(float(np.vdot(a, b)) for a, b in zip(left, right))
