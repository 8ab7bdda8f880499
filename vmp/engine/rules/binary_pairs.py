"""A shortcut for belief propagation on large fields of binary variables, such as images and Ising models."""

from typing import Any

import numpy as np

_FEWEST = 2000  # factors that repay it


class BinaryPairs:
    """Whole updates of messages that are (4, factors) logs, in odds. `serves` says whether these tables allow that."""

    def __init__(self, potentials: Any, places: np.ndarray) -> None:
        self.potentials, self._ends = potentials, (places // 2).astype(np.uint32)
        self._messages: np.ndarray | None = None  # those that it made last, whose odds it keeps
        self._odds = np.zeros((2, 0))
        is_table = potentials.logs.shape[1] == 4 and places.shape[0] == 2 and places.shape[1] >= _FEWEST
        self.serves = bool(is_table and potentials.scaled.all() and (places[0] != places[1]).all())
        self.serves = self.serves and self._is_bounded(potentials.depths)

    def _is_bounded(self, logs: np.ndarray) -> bool:
        from ...kernels.binary_pairs import SWING

        return bool(
            np.bincount(self._ends.ravel(), np.broadcast_to(np.abs(logs), self._ends.shape).ravel()).max() < SWING
        )

    def advanced(self, messages: np.ndarray, probs: np.ndarray, step: float) -> np.ndarray | None:
        """The messages after each factor is updated in turn. None if the present ones are too large for odds."""
        from ...kernels.binary_pairs import sweep

        if messages is not self._messages:
            flat = messages.reshape(4, -1)
            if not self._is_bounded(logs := flat[1::2] - flat[::2]):
                return None
            self._odds = np.exp(logs)
        self._messages = np.empty(messages.shape)
        sweep(self.potentials.scaled, self._ends, probs[1] / probs[0], self._odds, step, self._messages.reshape(4, -1))
        return self._messages

    def knows(self, messages: np.ndarray) -> bool:
        return messages is self._messages

    def log_normalizers(self, probs: np.ndarray) -> np.ndarray:
        """Under the messages that it made last."""
        from ...kernels.binary_pairs import log_normalizers

        logs = log_normalizers(self.potentials.scaled, self._ends, probs, self._odds)
        return np.add(logs, self.potentials.peaks, out=logs)
