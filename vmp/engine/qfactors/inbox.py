"""Where a q-factor reads the messages to one statistic."""

import numpy as np

from ...kernels.contraction.dense import aligner
from ...kernels.contraction.planner import Operand
from ...kernels.contraction.tensors import Rows


class Inbox:
    """The sum of the messages to one statistic, whose axes are 0, 1, ... and whose full shape is `shape`.

    Its first `plates` axes have length 1 where the message does not vary along them.
    """

    def __init__(self, operand: Operand | None, shape: tuple[int, ...], plates: int) -> None:
        self.operand, self.shape, self.plates = operand, shape, plates
        if operand is not None:
            operand.tensor.stored = True
            self._align = aligner(operand.axes, tuple(range(len(shape))))  # type: ignore[arg-type]
            self._complete = set(operand.axes) >= set(range(plates, len(shape)))

    def zeros(self) -> np.ndarray:
        return np.zeros((1,) * self.plates + self.shape[self.plates :])

    def read(self, rows: Rows | None = None) -> np.ndarray:
        """The message; with `rows`, at those positions of the first axis."""
        if self.operand is None:
            return self.zeros()
        tensor, axes = self.operand
        array = tensor.get() if rows is None or 0 not in axes else tensor.take(0, rows)
        array = self._align(array)
        if self._complete:
            return array
        return np.broadcast_to(array, array.shape[: self.plates] + self.shape[self.plates :])
