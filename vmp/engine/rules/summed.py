"""Stored messages as a cluster's client sees them: each row's stays with its shard, and only their sums are here."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ...graph.expansion.polynomial import Polynomial
from ...kernels.contraction.changing import Changing
from ..qfactors.base import QFactor
from .base import StoredMessages, Tables

if TYPE_CHECKING:
    from ..remote import Remote

_STEP = 1e-7  # of a natural parameter


class SummedMessages(StoredMessages):
    """Stands in for `twin`. Its tables are all that the workers send to its `receivers`, as the shard's `outside`.

    So a run damps and mixes the sums as it would each row's messages. One stand-in has every factor's receivers.
    """

    def __init__(self, twin: StoredMessages, remote: "Remote", shard: Any, receivers: list[QFactor]) -> None:
        super().__init__(twin.node, twin.program)
        self.shape, self.size, self.receivers = (), 1, receivers
        self._remote, self._shard = remote, shard
        self._keys = [(qfactor, key) for qfactor in receivers for key in qfactor.inboxes]
        self.tables = [Changing(x, often=True) for x in self._laid_out(lambda _: self._shard.outside)]

    @classmethod
    def obstacle(cls, node: Any, graph: Any) -> str:
        return ""

    def terms(self) -> Polynomial:
        return []

    def _laid_out(self, messages: Any) -> Tables:
        found = ((x.inboxes[key], messages(x).get((key[0].name, key[1]), 0.0)) for x, key in self._keys)
        return [np.broadcast_to(message, inbox.shape) for inbox, message in found]

    def propose(self) -> Tables:
        return self._laid_out(self._remote.summed_messages)

    def commit(self, tables: Tables) -> None:
        super().commit(tables)
        if tables:
            self._shard.weigh({(key[0].name, key[1]): x for (_, key), x in zip(self._keys, tables)})

    def standardized(self, change: Tables) -> Tables:
        """The moves of each mean and of each log variance over √2, by a short step."""
        moves = []
        for qfactor in self.receivers:
            natural = qfactor.natural(qfactor.belief)
            own = {key: x for (owner, key), x in zip(self._keys, change) if owner is qfactor}
            natural = qfactor.silence() | natural
            sizes = (np.abs(x).max(initial=0.0) / np.abs(natural[key]).max(initial=1e-300) for key, x in own.items())
            step = _STEP / max(*sizes, 1e-300)
            moved = qfactor.propose({key: x + step * own.get(key, 0.0) for key, x in natural.items()})
            for variable in qfactor.variables:
                old, new = (qfactor.marginal(x, variable) for x in (qfactor.propose(natural), moved))
                both = (new.mean - old.mean) / np.sqrt(old.var), (new.var / old.var - 1) / math.sqrt(2)
                moves += [np.nan_to_num(np.broadcast_to(x / step, np.shape(qfactor.mean_of(variable)))) for x in both]
        return moves

    def _corrected(self, bound: bool) -> np.ndarray:
        """The workers' share of the ELBO has their own surrogates, so the sums' is taken out."""
        if not self.receivers:
            return np.zeros(())
        shard = self._shard
        return np.array(self._remote.corrections(bound) - shard.pairing(shard.outside) - shard.constant)

    def corrections(self) -> np.ndarray:
        return self._corrected(bound=False)

    def expected_logs(self) -> np.ndarray:
        return self._corrected(bound=True)

    def total(self, per_element: np.ndarray, position: Any = None) -> float:
        return float(per_element)

    def snapshot(self) -> Tables:
        return self.values() + self._origins()

    def receive(self, arrays: Tables) -> None:
        """Sums about other origins are passed over: the shard has restated its own."""
        count, origins = len(self.tables), self._origins()
        if len(arrays) == count + len(origins) and all(map(np.array_equal, arrays[count:], origins)):
            super().receive(arrays[:count])

    def _origins(self) -> Tables:
        return [self.program.origins.get(x, np.zeros(())) for qfactor in self.receivers for x in qfactor.gaussians]
