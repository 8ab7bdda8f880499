"""A shard for each minibatch. Compiling costs more than a small batch does, so batches of one shape share a shard."""

import math

import numpy as np

from ..engine.shard import Globals, Shard
from ..errors import about
from ..graph.nodes import Variable
from ..graph.plates import Plate
from ..kernels.memory import Garbage
from .split import Piece, Split, loaded, on_piece

_GARBAGE = 2**23  # entries of data in spent shards
_LONG = 2**15  # rows; look-ups from more than this have quicker kernels, which need constant codes
_PATIENCE = 2  # batches that were compiled after all, beyond the number that were not
_RETRY = 0.125  # of a try, which each batch then earns: a joint may since have met all its pairs
_ROOM = 1.5  # between the sizes that rows are padded to


class Shards:
    """Gives a shard for each batch: an earlier one with new values, for as long as that saves compiling."""

    def __init__(self, split: Split) -> None:
        self._split, self._garbage = split, Garbage(_GARBAGE)
        self._names = [node.name for node in split.arrays]
        self._spare: dict[tuple[int, ...], Shard] = {}
        self._credit = float(_PATIENCE)

    def on(self, units: np.ndarray, known: Globals) -> Shard:
        """The shard is good until the next call."""
        split, share = self._split, len(units) / self._split.size
        reuses = split.is_regular and self._credit >= 1 and not (split.indices and share * split.elements > _LONG)
        piece = _padded(split, split.piece(units)) if reuses else split.piece(units)
        shape = tuple(piece[plate.name].size for plate in split.plates)
        self._credit += _RETRY * (not reuses)
        if reuses and (shard := self._spare.get(shape)) and shard.can_take(known):
            with about("a piece of the data"):
                kept = shard.engine.set_values(loaded({name: piece[name] for name in self._names}))
            self._credit += 1 if kept else -1
            if kept or shard.can_take(known):  # compiled anew, a joint may have lost some pairs
                shard.take(known)
                for qfactor in (x for x in shard.local_qfactors if x.source in x.heard):
                    qfactor.commit(qfactor.neutral())  # or its start from its prior would read the last batch's belief
                return shard
        self._garbage.expect(split.entries * share)
        changing = self._names if reuses else ()
        shard = Shard(on_piece(split.graph, piece), split.names, known, split.size / len(units), changing=changing)
        self._spare = self._spare | {shape: shard} if reuses else {}
        return shard


def _padded(split: Split, piece: Piece) -> Piece:
    """With copies of the last row, whose observations are gaps, so that groups of any sizes come in a few shapes."""
    for plate in (x for x in split.uneven if piece[x.name].size):
        size = piece[plate.name].size
        rows = np.arange(math.ceil(_ROOM ** math.ceil(math.log(size + 1, _ROOM))))
        piece[plate.name] = Plate(len(rows))
        for node in (x for x in split.arrays if plate in x.plates):
            axis = split.home(node)[0]
            values = np.take(np.asarray(piece[node.name]), rows, axis, mode="clip")
            if isinstance(node, Variable):
                values = values.astype(float)
                values.swapaxes(0, axis)[size:] = np.nan
            piece[node.name] = values
    return piece
