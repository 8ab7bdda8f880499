"""The junction tree of an elimination order, with one clique for each node: a bucket tree (Dechter, 1999).

A *scope* is a list of nodes with a table over their states, in C order: a factor's, or the message that a clique
sends over its separator. All the tables lie end to end in one array, the factors' first.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..compiled import kernel
from .elimination import Elimination

_CHUNK = 128  # entries of a clique that are worked on together, so that they stay in the cache


class Tree(NamedTuple):
    """Clique c eliminates the node `order[c]`, and its separator is the scope `factors + c`."""

    states: np.ndarray  # of each node
    order: np.ndarray
    factors: int  # how many scopes are factors'
    starts: np.ndarray  # of each scope, in `members`
    members: np.ndarray
    places: np.ndarray  # of each scope's table, and then the end
    firsts: np.ndarray  # of each clique, in `operands`
    operands: np.ndarray  # the scopes that each clique multiplies
    homes: np.ndarray  # of each clique's table, and then the end
    cuts: np.ndarray  # in `members`: the separator's nodes from here on vary within a chunk
    room: int  # for the index maps of any one clique

    @property
    def entries(self) -> int:
        """In all the cliques' tables."""
        return int(self.homes[-1])

    @property
    def parameters(self) -> int:
        """How many entries the factors' tables have."""
        return int(self.places[self.factors])


def _offsets(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def build_tree(scopes: Sequence[np.ndarray], states: np.ndarray, elimination: Elimination) -> Tree:
    """Each row of each of the `scopes`, (rows, nodes in a row), is a factor. A row may name a node twice."""
    order, states = elimination.order, states.astype(np.int64)
    lengths = np.repeat([x.shape[1] for x in scopes], [len(x) for x in scopes])
    starts = _offsets(np.concatenate([lengths, np.diff(elimination.starts)]))
    members = np.concatenate([*(x.ravel() for x in scopes), elimination.members]).astype(np.int64)
    filled = np.flatnonzero(np.diff(starts))  # all but the separators of roots
    sizes = np.ones(len(starts) - 1, np.int64)
    sizes[filled] = np.multiply.reduceat(states[members], starts[filled])
    owners = np.minimum.reduceat(np.argsort(order)[members], starts[filled])
    firsts, operands = _offsets(np.bincount(owners, minlength=len(order))), filled[np.argsort(owners, kind="stable")]
    factors = len(lengths)
    cuts, maps = _cuts(states, order, starts[factors:], members, sizes[factors:])
    room, homes = int((maps * np.diff(firsts)).max(initial=0)), _offsets(states[order] * sizes[factors:])
    return Tree(states, order, factors, starts, members, _offsets(sizes), firsts, operands, homes, cuts, room)


@kernel
def _cuts(
    states: np.ndarray, order: np.ndarray, starts: np.ndarray, members: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Where each separator is cut, and the length of an operand's two index maps: within a chunk, and of chunks."""
    cuts, maps = starts[1:].copy(), np.empty(len(order), np.int64)
    for clique, node in enumerate(order):
        chunk, whole = states[node], states[node] * sizes[clique]
        while cuts[clique] > starts[clique]:
            wider = chunk * states[members[cuts[clique] - 1]]
            if wider > _CHUNK and wider * wider > whole:
                break
            chunk = wider
            cuts[clique] -= 1
        maps[clique] = chunk + whole // chunk
    return cuts, maps
