"""The order in which a sparse Cholesky factorisation eliminates its nodes, and the fill that this makes.

Meshes, maps and chains take SuperLU's multiple minimum degree. That needs minutes on a graph with no small separators,
such as crossed effects make, so there rounds of independent nodes go first, until what is left is narrow or dense.
"""

import math
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import spilu

from ..compiled import reordered_kernel

DENSE_RATIO = 6  # a node linked to more than one in this many of the rest is cheaper in the dense tail
_SUPERNODAL_RATIO = 2  # the same for supernodes, which run nearly at the speed of LAPACK
MOST_FILL = 2 * 10**7  # links; rounds that have made this many would leave nearly all the rest to the tail anyway
_WIDE = 10  # times the root of the number of nodes: a hub's degree, and the bandwidth of a graph that is no mesh


class Round(NamedTuple):
    """Some `nodes` in their order of elimination. Row i of `columns` is the pattern of the factor's column for node i,
    as positions in `remaining`. `links` measures the work of finding them.
    """

    nodes: np.ndarray
    remaining: np.ndarray
    columns: sparse.csr_array
    links: int


def links_of(rows: np.ndarray, columns: np.ndarray, size: int) -> sparse.csr_array:
    """The symmetric graph of some entries, with a full diagonal."""
    links = sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=(size, size))
    return links + links.T + sparse.eye_array(size, dtype=bool, format="csr")


def elimination_rounds(graph: sparse.csr_array, most_fill: float = math.inf) -> Iterator[Round]:
    """Whichever nodes no round takes are the dense tail, which is never empty."""
    remaining, most = np.arange(graph.shape[0]), max(MOST_FILL, 10 * graph.nnz)
    for number in count():
        if graph.nnz >= most:
            return
        limit = len(remaining) // DENSE_RATIO
        chosen = _independent_minima(*_arrays(graph), limit)
        if not chosen.any():
            return
        if number.bit_count() == 1 and (order := _minimum_degree(graph)) is not None:
            pointers, rows = _fill(*_arrays(graph[order][:, order]), _SUPERNODAL_RATIO, float(most_fill))
            columns = sparse.csr_array((np.ones(len(rows), bool), rows, pointers), (len(pointers) - 1, len(order)))
            yield Round(remaining[order[: len(pointers) - 1]], remaining[order], columns, graph.nnz)
            return
        columns = graph[chosen]
        yield Round(remaining[chosen], remaining, columns, graph.nnz)
        cliques = columns[:, ~chosen]
        graph = graph[~chosen][:, ~chosen] + cliques.T.tocsr() @ cliques
        remaining = remaining[~chosen]


def _arrays(graph: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    return graph.indptr.astype(np.int64), graph.indices.astype(np.int32, copy=False)


def _minimum_degree(graph: sparse.csr_array) -> np.ndarray | None:
    """An order with the hubs last, or None if the other nodes do not lie in a narrow band."""
    size = graph.shape[0]
    wide = _WIDE * math.sqrt(size)
    is_hub = np.diff(graph.indptr) > min(wide, size // DENSE_RATIO)
    others = np.flatnonzero(~is_hub)
    rest = graph[others][:, others] if is_hub.any() else graph
    places = np.argsort(reverse_cuthill_mckee(rest, symmetric_mode=True))
    if (np.maximum.reduceat(places[rest.indices], rest.indptr[:-1]) - places).max() > wide:
        return None
    # SciPy gives its orderings only with a factorisation, so ask for one that drops every entry.
    dominant = sparse.csc_matrix(sparse.triu(rest) + size * sparse.eye_array(len(others)))
    dominant.indices, dominant.indptr = dominant.indices.astype(np.intc), dominant.indptr.astype(np.intc)
    options = {"SymmetricMode": True, "Equil": False}
    places = spilu(dominant, 1e9, 1, None, "MMD_AT_PLUS_A", 0, relax=1, panel_size=1, options=options).perm_c
    return np.append(others[np.argsort(places)], np.flatnonzero(is_hub))


@reordered_kernel
def _independent_minima(pointers: np.ndarray, neighbours: np.ndarray, limit: int) -> np.ndarray:
    """Unlinked nodes whose degree is at most `limit` and that of any neighbour. One is always left."""
    chosen = np.zeros(len(pointers) - 1, np.bool_)
    for node in range(len(chosen) - 1, -1, -1):
        degree = pointers[node + 1] - pointers[node]
        free = degree <= limit and (node > 0 or not chosen[1:].all())
        for p in range(pointers[node], pointers[node + 1]):
            other = neighbours[p]
            if not free:
                break
            free = not chosen[other] and pointers[other + 1] - pointers[other] >= degree
        chosen[node] = free
    return chosen


@reordered_kernel
def _fill(pointers: np.ndarray, neighbours: np.ndarray, ratio: int, most: float) -> tuple[np.ndarray, np.ndarray]:
    """The factor's columns, up to the first that is dense: each has its node's links and its children's in the tree."""
    size = len(pointers) - 1
    starts, rows, end = np.zeros(size + 1, np.int64), np.empty(2 * len(neighbours), np.int32), 0
    child, sibling, seen = np.full(size, -1), np.full(size, -1), np.full(size, -1)
    for column in range(size):
        if end + size - column > len(rows):
            rows = np.concatenate((rows, rows))
        source, start, stop, following, parent = neighbours, pointers[column], pointers[column + 1], child[column], size
        rows[end] = column
        end += 1
        while True:
            for p in range(start, stop):
                row = source[p]
                if row > column and seen[row] != column:
                    seen[row], rows[end], parent = column, row, min(parent, row)
                    end += 1
            if following < 0:
                break
            source, start, stop, following = rows, starts[following], starts[following + 1], sibling[following]
        if ratio * (end - starts[column]) > size - column or end > most:
            break
        starts[column + 1] = end
        if parent < size:
            sibling[column], child[parent] = child[parent], column
    return starts[: column + 1], rows[: starts[column]]
