"""The update of a gate in every replica, on all its elements or on a sample of them.

S is the number of replicas, N of elements, K of states and F of features. The gate's natural parameters, and the sums
that they multiply, are (S, K, width): a column for each feature; and for a chain, then one for the first step and K for
the step after.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ...graph.axes import aligned
from ...graph.plates import Plate
from ...kernels import device, special
from ...kernels.lookups import Codes
from ...kernels.planner import Operand, Planner
from ...kernels.tensors import Rows
from ..qfactors.features import Feature


class Sample(NamedTuple):
    """Some `rows` (N,) of a gate's plate with their `weights` (N,). In a chain, sequences begin at `starts`."""

    rows: np.ndarray
    weights: np.ndarray
    starts: np.ndarray | None = None


def _columns(feature: Feature, plate: Plate, rows: Rows) -> np.ndarray:
    """(entries of one state's table, N)."""
    planner, operands, axes = Planner(), [], (*feature.axes[:-1], plate)
    for tensor, own in feature.operands:
        dim = own.index(plate)
        if isinstance(tensor, Codes):
            operands.append(Operand(Codes(rows.of(tensor.get(), dim), tensor.size), own))
        else:
            operands.append(Operand(planner.constant(tensor.take(dim, rows)), own))
    tensor, own = planner.contract(operands, axes)
    shape = (*feature.shape[:-1], len(rows.index))
    return np.broadcast_to(aligned(np.asarray(tensor.get()), own, axes), shape).reshape(-1, shape[-1])


class IndependentPass:
    """For elements that are independent under q. `probs` (S, K, N) are those of the last update."""

    def __init__(self, features: list[Feature], plate: Plate, sample: Sample) -> None:
        rows, self._weights = Rows(sample.rows), sample.weights
        columns = np.concatenate([_columns(feature, plate, rows) for feature in features])
        # Equal columns, such as the two halves of x x', are found by a random projection and are kept once.
        marks = np.einsum("fn,n->f", columns, np.random.default_rng(0).random(columns.shape[1]))
        _, firsts, self._places, counts = np.unique(marks, True, True, True)
        self._order, self._offsets = np.argsort(self._places, kind="stable"), np.cumsum(counts) - counts
        self._features = columns[firsts]
        self._weighted = np.ascontiguousarray((self._features * self._weights).T)
        self.probs = np.empty((0, 0, 0))

    def _merged(self, tables: np.ndarray) -> np.ndarray:
        ordered = tables.take(self._order, -1)
        return ordered if len(self._offsets) == len(self._order) else np.add.reduceat(ordered, self._offsets, -1)

    def logits(self, tables: np.ndarray) -> np.ndarray:
        """(..., N) from some states' tables (..., width)."""
        merged = self._merged(tables)
        return (merged.reshape(-1, merged.shape[-1]) @ self._features).reshape(*tables.shape[:-1], -1)

    def _by_state(self, tables: np.ndarray) -> np.ndarray:
        """The logits (S N, K), with each state's contiguous."""
        return self.logits(tables.swapaxes(0, 1)).reshape(tables.shape[1], -1).T

    def update(self, tables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log normalisers (S,) and the sums."""
        replicas, states, _ = tables.shape
        logits = self._by_state(tables)
        fused = device.repays_compiling(logits, 32 * math.prod(logits.shape))  # a search makes many passes
        probs, logs = (special.fused_softmax if fused else special.softmax)(logits)
        by_state = probs.T.reshape(states, replicas, -1)
        self.probs = by_state.swapaxes(0, 1)
        return logs.reshape(replicas, -1) @ self._weights, self.sums(by_state).swapaxes(0, 1)

    def sums(self, probs: np.ndarray) -> np.ndarray:
        """(..., width) from any memberships (..., N)."""
        sums = probs.reshape(-1, probs.shape[-1]) @ self._weighted
        return sums.take(self._places, -1).reshape(*probs.shape[:-1], -1)


class ChainPass(IndependentPass):
    """Forward-backward, with the replicas laid end to end."""

    def __init__(self, features: list[Feature], plate: Plate, sample: Sample) -> None:
        super().__init__(features, plate, sample)
        self._starts: Any = sample.starts

    def update(self, tables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        from ...kernels.chains.discrete import forward_backward

        (replicas, states, _), length, width = tables.shape, len(self._weights), len(self._order)
        starts = np.append(np.add.outer(length * np.arange(replicas), self._starts), length * replicas)
        links = tables[..., width:].repeat(len(self._starts), 0)
        probs, pairs, logs = forward_backward(self._by_state(tables), links[..., 0], links[..., 1:], starts)
        self.probs = probs.reshape(replicas, length, states).mT
        sums = (self.probs @ self._weighted).take(self._places, -1)
        pairs = pairs.reshape(replicas, -1, states, states).sum(1)
        return logs.reshape(replicas, -1).sum(1), self._joined(sums, self.probs, pairs)

    def _joined(self, sums: np.ndarray, probs: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        return np.concatenate([sums, probs[..., self._starts].sum(-1, keepdims=True), pairs], -1)

    def sums(self, probs: np.ndarray) -> np.ndarray:
        """As if the steps were independent."""
        later = probs[..., 1:].copy()
        later[..., self._starts[1:] - 1] = 0
        return self._joined(super().sums(probs), probs, probs[..., :-1] @ later.mT)
