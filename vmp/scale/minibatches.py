"""A shard for each minibatch. Compiling costs more than a small batch does, so batches of one shape share a shard."""

import gc

import numpy as np

from ..engine.shard import Globals, Shard
from ..errors import about
from .split import Split, loaded

_GARBAGE = 2**23  # entries of data; a spent shard is a cycle of references, which Python is slow to collect
_LONG = 2**15  # rows; look-ups from more than this have quicker kernels, which need constant codes
_PATIENCE = 2  # batches that were compiled after all, beyond the number that were not


class Shards:
    """Gives a shard for each batch: an earlier one with new values, for as long as that saves compiling."""

    def __init__(self, split: Split) -> None:
        self._split, self._spent = split, 0.0
        self._names = [node.name for node in split.arrays]
        self._spare: dict[int, Shard] = {}
        self._credit = _PATIENCE if split.is_regular else 0

    def on(self, units: np.ndarray, known: Globals) -> Shard:
        """The shard is good until the next call."""
        split, share = self._split, len(units) / self._split.size
        reuses = self._credit > 0 and not (split.indices and share * split.elements > _LONG)
        if reuses and (shard := self._spare.get(len(units))) and shard.can_take(known):
            piece = split.piece(units)
            with about("a piece of the data"):
                kept = shard.engine.set_values(loaded({name: piece[name] for name in self._names}))
            self._credit += 1 if kept else -1
            if kept or shard.can_take(known):  # compiled anew, a joint may have lost some pairs
                shard.take(known)
                for qfactor in (x for x in shard.local_qfactors if x.source in x.heard):
                    qfactor.commit(qfactor.neutral())  # or its start from its prior would read the last batch's belief
                return shard
        self._spent += split.entries * share
        if self._spent > _GARBAGE:
            self._spent = 0.0
            gc.collect()
        changing = self._names if reuses else ()
        shard = Shard(split.subgraph(units), split.names, known, split.size / len(units), changing=changing)
        self._spare = self._spare | {len(units): shard} if reuses else {}
        return shard
