"""The usual q-factor: one variable, with one member of its family for each plate element."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...errors import ModelError
from ...families import Belief, Gaussian
from ...families.base import Natural, Summary
from ...families.categorical import DiscreteBelief
from ...families.gaussian import FullGaussian, tangents
from ...graph.nodes import Variable
from ...kernels import device, linalg
from ...kernels.contraction.tensors import Rows
from .base import Key, Messages, Parameters, QFactor, by_statistic
from .inbox import Inbox
from .parameters import belief_from, parameters_of


class MeanFieldQ(QFactor):
    elementwise, correlated, batches = True, False, True

    def __init__(self, variable: Variable) -> None:
        super().__init__((variable,), variable.plates)
        self.variable, self.family = variable, variable.family
        self.gaussians = (variable,) if isinstance(self.family, Gaussian) else ()
        self.by_rows = len(self.plates) == 1
        self._private = False

    def connect(self, inboxes: dict[Key, Inbox]) -> None:
        received = {statistic for _, statistic in inboxes}
        self.family = self.family.receiving(received)
        wanted = set(self.family.neutral)
        if stray := received - wanted - {"outer"}:
            raise ModelError(f"{self.name!r}: its factors leave a term in {stray.pop()}, which its belief cannot take.")
        for statistic in wanted - received - ({"square"} if "outer" in received else set()):
            shape = self.shape + self.family.statistic_shape(statistic)
            inboxes[self.variable, statistic] = Inbox(None, shape, len(self.plates))
        super().connect(inboxes)

    def neutral(self) -> Belief:
        lead = (None,) * len(self.plates) + (...,)
        return self._padded({statistic: value[lead] for statistic, value in self.family.neutral.items()})

    def near(self, values: dict[Variable, np.ndarray]) -> Belief:
        return self._padded(dict(self.family.near(values[self.variable], self.belief)))

    def _padded(self, natural: dict[str, np.ndarray]) -> Belief:
        if inbox := self.inboxes.get((self.variable, "outer")):  # so that all its beliefs have the same fields
            natural["outer"] = inbox.zeros()
        return self.belief_from(natural)

    def belief_from(self, natural: Natural) -> Belief:
        return self.family.belief(natural)

    def propose(self, messages: Messages) -> Belief:
        return self.belief_from(by_statistic(messages))

    def natural(self, belief: Belief) -> Messages:
        return {(self.variable, statistic): value for statistic, value in belief.natural().items()}

    def moment(self, key: Key, over: tuple[int, ...]) -> np.ndarray:
        return self.belief.expect_total(key[1], self.shape, over)

    def entropies(self, belief: Belief) -> np.ndarray:
        return belief.entropy_over_base()

    def divergences(self, old: Belief, new: Belief) -> np.ndarray:
        return old.kl(new)

    def marginal(self, belief: Belief, variable: Variable) -> Summary:
        return belief

    def change(self, old: Belief, new: Belief) -> float:
        return float(new.standardized_change(old).max(initial=0.0))

    def curvature(self, belief: Any, messages: Messages, variable: Variable) -> np.ndarray:
        assert isinstance(self.family, Gaussian)
        return self.family.curvature(by_statistic(messages))

    def inflation(self, belief: Any) -> np.ndarray:
        if isinstance(belief, FullGaussian):
            return linalg.diagonal(belief.precision) * linalg.diagonal(belief.covariance)
        return super().inflation(belief)

    def tangents(self, directions: Messages, wanted: Iterable[Any]) -> dict[Any, np.ndarray] | None:
        if isinstance(belief := self.proposal(), DiscreteBelief):
            probs = belief.tangents(directions[self.variable, "onehot"])
            probs = np.broadcast_to(probs, (len(probs), *self.inboxes[self.variable, "onehot"].shape))
            states = np.arange(belief.family.states)
            return {x: probs @ states if isinstance(x, Variable) else _total(probs, x[1]) for x in wanted}
        if not isinstance(belief, FullGaussian) or len(self.variable.shape) > 1:
            return None
        natural = by_statistic({key: x[None] for key, x in self.silence().items()} | directions)
        mean = np.broadcast_to(belief.location, self.shape + self.variable.shape)
        shift, spread = tangents(mean, belief.covariance, natural["x"], belief.family.precision(natural))

        def change(statistic: str, over: tuple[int, ...]) -> np.ndarray:
            if statistic == "outer" and len(over) == len(self.shape):
                half = shift.reshape(len(shift), -1, mean.shape[-1]).mT @ mean.reshape(-1, mean.shape[-1])
                sharing = self.size // max(math.prod(spread.shape[1:-2]), 1)
                return half + half.mT + sharing * spread.sum(tuple(range(1, spread.ndim - 2)))
            if statistic == "outer":
                each = (half := shift[..., None] * mean[..., None, :]) + half.mT + spread
            else:
                each = shift if statistic == "x" else 2 * mean * shift + linalg.diagonal(spread)
            return _total(each, over)

        return {x: shift if isinstance(x, Variable) else change(x[0][1], x[1]) for x in wanted}

    def export(self, belief: Any) -> tuple[str, Parameters]:
        return parameters_of(belief)

    def restore(self, kind: str, parameters: Parameters) -> Belief:
        return belief_from(self.family, kind, parameters, full=(self.variable, "outer") in self.inboxes)

    # Some rows alone, at a cost that follows their number

    def propose_rows(self, rows: Rows) -> Belief:
        return self.propose({key: inbox.read(rows) for key, inbox in self.inboxes.items()})

    def belief_at(self, rows: Rows) -> Belief:
        return self.belief.map(lambda array: rows.of(array, 0) if len(array) > 1 else array)

    def moment_at(self, key: Key, rows: Rows) -> np.ndarray:
        return self.belief_at(rows).expect_total(key[1], (len(rows.index),), ())

    def writable(self) -> Belief:
        """The belief, in full-length arrays that nothing else holds. Write in them, and then `commit_written`."""
        return self.belief if self._private else self.belief.expanded(self.shape).map(_own_copy)

    def commit_written(self, belief: Belief) -> None:
        """`belief` must be a new object, without the old one's cached properties."""
        super().commit(belief)
        self._private = True

    def commit_rows(self, part: Belief, rows: Rows) -> None:
        belief = self.writable()
        for array, values in zip(belief.arrays().values(), part.arrays().values()):
            if array.ndim == 2 and array.shape[1] <= 4:  # NumPy scatters single numbers much faster than short rows
                for column in range(array.shape[1]):
                    array[:, column][rows.placed] = values[:, column]
            else:
                array[rows.placed] = values
        self.commit_written(belief.map(lambda array: array))

    def commit(self, belief: Any, entropy: float | None = None) -> None:
        self._private = self._private and belief is self.belief
        super().commit(belief, entropy)

    def snapshot(self) -> Belief:
        self._private = False
        return self.belief


def _total(changes: np.ndarray, over: tuple[int, ...]) -> np.ndarray:
    """The sum over some plates of an array that has directions first."""
    axes = range(changes.ndim)
    return np.einsum(changes, axes, [axis for axis in axes if axis - 1 not in over]) if over else changes


def _own_copy(array: np.ndarray) -> np.ndarray:
    placed = device.placed(array) if isinstance(array, np.ndarray) else array
    return placed.copy("F" if array.ndim == 2 else "C")
