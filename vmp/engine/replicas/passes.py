"""The update of a gate in every replica, on all its elements or on a sample of them.

S is the number of replicas, N of elements, K of states and F of features. The gate's natural parameters, and the sums
that they multiply, are (S, K, width): a column for each feature; and for a chain, then one for the first step and K for
the step after; or for pairs, K for each table of weights.
"""

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ...graph.expansion.axes import aligned
from ...graph.plates import Plate
from ...kernels import device, special
from ...kernels.contraction.lookups import Codes
from ...kernels.contraction.planner import Operand, Planner
from ...kernels.contraction.tensors import Rows
from ...kernels.threads import parallel_map, split
from ..qfactors.features import Feature

ABREAST = 8  # the replicas of a chain that cost as much as one
_TILE = 2**16  # probabilities
_SHARED = 2**21  # products, from which a pass repays two threads
_NARROW = 100  # features
_PARTS = 4
_PASSES = 32  # that a search makes, at the least


class Sample(NamedTuple):
    """Some `rows` (N,) of a gate's plate with their `weights` (N,). In a chain, sequences begin at `starts`.

    `excess` (N,) counts the elements outside the sample that each stands for.
    """

    rows: np.ndarray
    weights: np.ndarray
    starts: np.ndarray | None = None
    excess: np.ndarray | None = None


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
        merging = sparse.csr_array((np.ones(len(marks)), self._places, np.arange(len(marks) + 1)))
        self._merging = merging if len(marks) > _NARROW else merging.toarray()
        self._features = columns[firsts]
        self._weighted = np.ascontiguousarray((self._features * self._weights).T)
        self._excess = None if sample.excess is None else np.column_stack([sample.excess, np.ones(len(rows.index))])

    def _merged(self, tables: np.ndarray) -> np.ndarray:
        """(all the states, distinct features)."""
        return tables[..., : len(self._places)].reshape(-1, len(self._places)) @ self._merging

    def logits(self, tables: np.ndarray, kept: Any = None) -> np.ndarray:
        """(..., K, N) from some replicas' tables, and what was `kept` of them."""
        return (self._merged(tables) @ self._features).reshape(*tables.shape[:-1], -1)

    def probs(self, tables: np.ndarray) -> np.ndarray:
        """(K, N) from one replica's tables."""
        return special.softmax(self.logits(tables).T)[0].T

    def update(self, tables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log normalisers (S,), less what a sample flatters them by, and the sums."""
        (replicas, states, _), length = tables.shape, len(self._weights)
        merged, size = self._merged(tables.swapaxes(0, 1)), replicas * states * length
        softmax = special.fused_softmax if device.repays_compiling(merged, _PASSES * size) else special.softmax

        excess = None if self._excess is None else self._excess * self._weights[:, None]

        def tile(rows: slice) -> tuple[Any, ...]:
            probs, logs = softmax((merged @ self._features[:, rows]).reshape(states, -1).T)
            sums = probs.T.reshape(len(merged), -1) @ self._weighted[rows]
            masses = 0 if excess is None else probs.T.reshape(len(merged), -1) @ excess[rows]
            return logs.reshape(replicas, -1) @ self._weights[rows], sums, masses

        tiles = split(length, max(round(size / _TILE), 2 * (size * merged.shape[1] > _SHARED)))
        logs, sums, masses = (reduce(np.add, parts) for parts in zip(*parallel_map(tile, tiles)))
        if excess is not None:  # each parameter fits a nat of noise in every row's copies, as in Akaike's criterion
            logs -= merged.shape[1] * (masses[:, 0] / (masses[:, 1] + 1)).reshape(states, -1).sum(0)
        return logs, sums.take(self._places, -1).reshape(states, replicas, -1).swapaxes(0, 1)

    def sums(self, probs: np.ndarray) -> np.ndarray:
        """(..., width) from any memberships (..., N)."""
        sums = probs.reshape(-1, probs.shape[-1]) @ self._weighted
        return sums.take(self._places, -1).reshape(*probs.shape[:-1], -1)

    def set(self, positions: list[int], probs: np.ndarray) -> np.ndarray:
        """Gives some replicas new memberships, and returns their sums."""
        return self.sums(probs)

    def kept(self, position: int) -> np.ndarray | None:
        """A replica's memberships (K, N), if they do not follow from its tables."""
        return None


class PairPass(IndependentPass):
    """For elements that read each other. A part of them is updated at a time, which seldom lowers the ELBO."""

    def __init__(
        self, features: list[Feature], plate: Plate, sample: Sample, pairs: list[np.ndarray], shape: tuple[int, int]
    ) -> None:
        super().__init__(features, plate, sample)
        self._pairs, self._probs = np.array(pairs), np.full((*shape, plate.size), 1 / shape[1])
        ends = np.concatenate([self._pairs.transpose(2, 0, 1), self._pairs.transpose(1, 0, 2)], 1)
        self._parts = [(slice(i, None, _PARTS), ends[..., i::_PARTS].reshape(plate.size, -1)) for i in range(_PARTS)]

    def _fields(self, tables: np.ndarray, probs: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Each part's logits (S, K, n) in turn, from `probs` as they then are."""
        (replicas, states, length), own = probs.shape, super().logits(tables)
        links: Any = tables[..., len(self._places) :].reshape(replicas, states, -1, states)
        links = np.concatenate([links.transpose(0, 1, 3, 2), links.transpose(0, 3, 1, 2)], -1).reshape(
            replicas, states, -1
        )
        for part, ends in self._parts:
            counts = probs.reshape(-1, length) @ ends
            yield part, own[..., part] + links @ counts.reshape(replicas, links.shape[-1], len(range(length)[part]))

    def logits(self, tables: np.ndarray, kept: Any = None) -> np.ndarray:
        logits = np.empty_like(kept)
        for part, field in self._fields(tables[None], kept[None]):
            logits[:, part] = field[0]
        return logits

    def update(self, tables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        entropies = np.zeros(len(tables))
        for part, field in self._fields(tables, self._probs):
            probs, logs = special.softmax(field.mT)
            self._probs[..., part] = probs.mT
            entropies += (probs * (logs - field.mT)).sum((1, 2))
        sums = self.sums(self._probs)
        return entropies + np.einsum("skf,skf->s", tables, sums), sums

    def sums(self, probs: np.ndarray) -> np.ndarray:
        reached = (probs.reshape(-1, probs.shape[-1]) @ self._pairs).reshape(-1, *probs.shape)
        return np.concatenate([super().sums(probs), *(reached @ probs.mT)], -1)

    def set(self, positions: list[int], probs: np.ndarray) -> np.ndarray:
        self._probs[positions] = probs
        return self.sums(probs)

    def kept(self, position: int) -> np.ndarray:
        return self._probs[position].copy()


class ChainPass(IndependentPass):
    """Forward-backward. Its steps have no weights."""

    def __init__(self, features: list[Feature], plate: Plate, sample: Sample) -> None:
        super().__init__(features, plate, sample)
        self._starts: Any = sample.starts

    def _smoothed(self, tables: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For `ABREAST` replicas at most: the marginals (K, N, S), the pairs' sums (K, K, S) and the logs (S,)."""
        from ...kernels.chains.abreast import LANES, forward_backward

        count, tables = len(tables), tables[np.arange(LANES) % len(tables)]
        weights = self._merged(tables).reshape(*tables.shape[:2], -1).transpose(1, 2, 0).copy()
        links = tables[..., len(self._places) :].transpose(1, 2, 0)
        starts = np.append(self._starts, len(self._weights))
        probs, pairs, logs = forward_backward(self._weighted @ weights, links[:, 0], links[:, 1:], starts)
        return probs[..., :count], pairs[..., :count], logs[:count]

    def probs(self, tables: np.ndarray) -> np.ndarray:
        return self._smoothed(tables[None])[0][..., 0].copy()

    def update(self, tables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        def some(first: int) -> tuple[np.ndarray, np.ndarray]:
            probs, pairs, logs = self._smoothed(tables[first : first + ABREAST])
            sums = (self._features @ probs).transpose(2, 0, 1).take(self._places, -1)
            return logs, self._joined(sums, probs.transpose(2, 0, 1), pairs.transpose(2, 0, 1))

        firsts, shared = range(0, len(tables), ABREAST), math.prod(tables.shape[:2]) * len(self._weights) > _TILE
        logs, sums = zip(*(parallel_map if shared else map)(some, firsts))
        return np.concatenate(logs), np.concatenate(sums)

    def _joined(self, sums: np.ndarray, probs: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        return np.concatenate([sums, probs[..., self._starts].sum(-1, keepdims=True), pairs], -1)

    def sums(self, probs: np.ndarray) -> np.ndarray:
        """As if the steps were independent."""
        later = probs[..., 1:].copy()
        later[..., self._starts[1:] - 1] = 0
        return self._joined(super().sums(probs), probs, probs[..., :-1] @ later.mT)
