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
from ...kernels.threads import parallel_map, split
from ..qfactors.features import Feature

_TILE = 2**16  # probabilities
_SHARED = 2**21  # products, from which a pass repays two threads
_PASSES = 32  # that a search makes, at the least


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
    """For elements that are independent under q. The probabilities exist a tile at a time."""

    def __init__(self, features: list[Feature], plate: Plate, sample: Sample) -> None:
        rows, self._weights = Rows(sample.rows), sample.weights
        columns = np.concatenate([_columns(feature, plate, rows) for feature in features])
        # Equal columns, such as the two halves of x x', are found by a random projection and are kept once.
        marks = np.einsum("fn,n->f", columns, np.random.default_rng(0).random(columns.shape[1]))
        _, firsts, self._places = np.unique(marks, True, True)
        self._merging = 1.0 * (self._places[:, None] == np.arange(len(firsts)))
        self._features = columns[firsts]
        self._weighted = np.ascontiguousarray((self._features * self._weights).T)

    def _merged(self, tables: np.ndarray) -> np.ndarray:
        """(all the states, distinct features)."""
        return tables[..., : len(self._places)].reshape(-1, len(self._places)) @ self._merging

    def logits(self, tables: np.ndarray) -> np.ndarray:
        """(..., N) from some states' tables (..., width)."""
        return (self._merged(tables) @ self._features).reshape(*tables.shape[:-1], -1)

    def probs(self, tables: np.ndarray) -> np.ndarray:
        """(K, N) from one replica's tables."""
        return special.softmax(self.logits(tables).T)[0].T

    def update(self, tables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log normalisers (S,) and the sums."""
        (replicas, states, _), length = tables.shape, len(self._weights)
        merged, size = self._merged(tables.swapaxes(0, 1)), replicas * states * length
        softmax = special.fused_softmax if device.repays_compiling(merged, _PASSES * size) else special.softmax

        def tile(rows: slice) -> tuple[np.ndarray, np.ndarray]:
            probs, logs = softmax((merged @ self._features[:, rows]).reshape(states, -1).T)
            sums = probs.T.reshape(len(merged), -1) @ self._weighted[rows]
            return logs.reshape(replicas, -1) @ self._weights[rows], sums

        tiles = split(length, max(round(size / _TILE), 2 * (size * merged.shape[1] > _SHARED)))
        logs, sums = map(sum, zip(*parallel_map(tile, tiles)))
        return logs, sums.take(self._places, -1).reshape(states, replicas, -1).swapaxes(0, 1)  # type: ignore

    def sums(self, probs: np.ndarray) -> np.ndarray:
        """(..., width) from any memberships (..., N)."""
        sums = probs.reshape(-1, probs.shape[-1]) @ self._weighted
        return sums.take(self._places, -1).reshape(*probs.shape[:-1], -1)


class ChainPass(IndependentPass):
    """Forward-backward, with the replicas laid end to end."""

    def __init__(self, features: list[Feature], plate: Plate, sample: Sample) -> None:
        super().__init__(features, plate, sample)
        self._starts: Any = sample.starts

    def _smoothed(self, tables: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The log normalisers (S,), the marginals (S, K, N) and the pairs' sums (S, K, K)."""
        from ...kernels.chains.discrete import forward_backward

        (replicas, states, _), length = tables.shape, len(self._weights)
        starts = np.append(np.add.outer(length * np.arange(replicas), self._starts), length * replicas)
        links = tables[..., len(self._places) :].repeat(len(self._starts), 0)
        unary = self.logits(tables.swapaxes(0, 1)).reshape(states, -1).T
        probs, pairs, logs = forward_backward(unary, links[..., 0], links[..., 1:], starts)
        pairs = pairs.reshape(replicas, -1, states, states).sum(1)
        return logs.reshape(replicas, -1).sum(1), probs.reshape(replicas, length, states).mT, pairs

    def probs(self, tables: np.ndarray) -> np.ndarray:
        return self._smoothed(tables[None])[1][0].copy()

    def update(self, tables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        def some(replicas: slice) -> tuple[np.ndarray, np.ndarray]:
            logs, probs, pairs = self._smoothed(tables[replicas])
            return logs, self._joined((probs @ self._weighted).take(self._places, -1), probs, pairs)

        size = math.prod(tables.shape[:2]) * len(self._weights)
        logs, sums = zip(*parallel_map(some, split(len(tables), 2 * round(size / _TILE))))
        return np.concatenate(logs), np.concatenate(sums)

    def _joined(self, sums: np.ndarray, probs: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        return np.concatenate([sums, probs[..., self._starts].sum(-1, keepdims=True), pairs], -1)

    def sums(self, probs: np.ndarray) -> np.ndarray:
        """As if the steps were independent."""
        later = probs[..., 1:].copy()
        later[..., self._starts[1:] - 1] = 0
        return self._joined(super().sums(probs), probs, probs[..., :-1] @ later.mT)
