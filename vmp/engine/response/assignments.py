"""V of an implicit categorical as one small matrix, from one pass over its plate.

A row's states have the covariance sum over k < l of p_k p_l (e_k - e_l)(e_k - e_l)'. So each pair of states needs
only the rows that hesitate between those two, and most rows hesitate between few.
"""

import math
from collections.abc import Collection
from functools import cached_property, reduce
from operator import iadd
from typing import Any

import numpy as np

from ...graph.expansion.axes import aligned
from ...kernels.contraction.planner import Planner
from ...kernels.contraction.tensors import Rows
from ...kernels.threads import parallel_map, split
from ..qfactors.base import Messages
from .variation import Variation, Wanted, dimension

_SURE = 1e-9  # a product of two probabilities under this adds nothing that matters
_MOST_PARAMETERS = 5000
_TILE = 2**19  # entries


def has_matrix(qfactor: Any) -> bool:
    """Whether the features are few. Look-ups into long tables are better passed over once for each direction."""
    if not qfactor.implicit or dimension(qfactor) > _MOST_PARAMETERS:
        return False
    looked_up = sum(math.prod(x.size for x in feature.axes[:-1]) for feature in qfactor.features if feature.links)
    return looked_up * qfactor.size <= 2**24 and looked_up <= 256


def matrix_work(qfactor: Any) -> float:
    """The entropy tells roughly how many rows hesitate."""
    width, hesitant = dimension(qfactor) / qfactor.family.states, min(qfactor.size, 100 * qfactor.entropy())
    return qfactor.size * qfactor.family.states + hesitant * width * (1 + width / 200)


def in_doubt(qfactor: Any, gate: Any) -> np.ndarray:
    """(*plates, states): where a q-factor hesitates over a state of its discrete variable."""
    probs = qfactor.marginal(qfactor.belief, gate).probs
    return (probs > _SURE) & (probs < 1 - _SURE)


class Assignments(Variation):
    qfactor: Any

    def along(self, directions: Messages, wanted: Collection[Wanted]) -> dict[Any, np.ndarray]:
        count, states = len(next(iter(directions.values()))), self.qfactor.family.states
        shapes = {key: (count, *inbox.shape) for key, inbox in self.qfactor.inboxes.items()}
        tables = [directions.get(key, np.zeros(shape)).reshape(count, -1, states) for key, shape in shapes.items()]
        flat = np.concatenate(tables, 1)
        (live, matrix), (own, mirror, back) = self._matrix, self._packing
        packed = flat[:, own] + flat[:, mirror] * (mirror != own)[:, None]
        moved, sums = np.zeros((count, matrix.shape[-1])), np.zeros(flat.shape)
        for state, block in zip(live, matrix):  # a direction in one component changes one state's logit
            rows = np.flatnonzero(packed[..., state].any(1))
            moved[rows] += packed[rows, :, state] @ block
        sums[..., live] = moved.reshape(count, len(live), len(own)).mT[:, back]
        parts = np.split(sums, np.cumsum([table.shape[1] for table in tables])[:-1], 1)
        return {(key, ()): part.reshape(shape) for (key, shape), part in zip(shapes.items(), parts)}

    @cached_property
    def _packing(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Half of x x' is enough: the features that are kept, their mirror images, and where each feature is kept."""
        mirror: list[int] = []
        for feature in self.qfactor.features:
            grid = len(mirror) + np.arange(math.prod(feature.shape[:-1])).reshape(feature.shape[:-1])
            twice = [(x.tensor, (self.qfactor.plate, axis)) for x in feature.operands[:1] for axis in feature.axes[:-1]]
            mirror += (grid.T if list(feature.operands) == twice else grid).ravel().tolist()
        own, back = np.unique(np.minimum(mirror, np.arange(len(mirror))), return_inverse=True)
        return own, np.take(mirror, own), back

    @cached_property
    def _matrix(self) -> tuple[np.ndarray, np.ndarray]:
        """The states in doubt, and the covariance of their plate sums, (states, features, states * features)."""
        qfactor, planner = self.qfactor, Planner()
        probs, states = qfactor.expand(qfactor.belief).expanded(qfactor.shape).probs.T, qfactor.family.states
        operands = [planner.contract(x.operands, (qfactor.plate, *x.axes)) for x in qfactor.features]
        by_state = any(feature.state in operand.axes for feature, operand in zip(qfactor.features, operands))
        width = len(own := self._packing[0])

        def features(rows: Rows) -> np.ndarray:
            """(states or 1, features, rows)."""
            parts = []
            for feature, (tensor, axes) in zip(qfactor.features, operands):
                array = tensor.take(axes.index(qfactor.plate), rows) if qfactor.plate in axes else tensor.get()
                array = aligned(array, axes, (feature.state, *feature.axes[:-1], qfactor.plate))
                shape = (states if by_state else 1, *(axis.size for axis in feature.axes[:-1]), len(rows.index))
                parts.append(np.broadcast_to(array, shape).reshape(shape[0], -1, shape[-1]))
            return np.concatenate(parts, 1)[live if by_state else slice(None)].take(own, 1)

        hesitant = np.flatnonzero(probs.max(0) < 1 - _SURE)
        live = np.flatnonzero((probs[:, hesitant] > _SURE).any(1))
        tiles = split(len(hesitant), -(-len(hesitant) * width * (states if by_state else 1) // _TILE))

        def covariance(group: slice) -> np.ndarray:
            total = np.zeros((len(live), width, len(live), width))
            for rows in (hesitant[tile] for tile in tiles[group] if tile.stop > tile.start):
                counts = 1.0 if qfactor.plate.counts is None else qfactor.plate.counts[rows]
                _add_pairs(total, probs[:, rows][live], features(Rows(rows)), counts)
            return total

        groups = split(len(tiles), min(4, 1 + len(tiles) // 4))
        return live, reduce(iadd, parallel_map(covariance, groups)).reshape(len(live), width, len(live) * width)


def _add_pairs(total: np.ndarray, probs: np.ndarray, features: np.ndarray, counts: Any) -> None:
    width, live = features.shape[1], probs > _SURE
    together = live.astype(np.float32) @ live.T.astype(np.float32)
    for a, b in zip(*np.nonzero(np.triu(together, 1))):
        weights = probs[a] * probs[b]
        rows = np.flatnonzero(weights > _SURE)
        own, roots = (
            features[0] if len(features) == 1 else features[[a, b]].reshape(2 * width, -1),
            np.sqrt(weights * counts),
        )
        # Where most rows hesitate, picking them out costs more than it saves.
        sides = own * roots if 2 * len(rows) > len(roots) else own.take(rows, 1) * roots[rows]
        gram = sides @ sides.T
        total[a, :, a] += gram[:width, :width]
        total[b, :, b] += gram[-width:, -width:]
        total[a, :, b] -= gram[:width, -width:]
        total[b, :, a] -= gram[-width:, :width]
