"""Elimination orders, by the greedy minimum-fill rule (Kjaerulff, 1990, "Triangulation of graphs").

NetworkX and opt_einsum have such rules, in Python. These also take millions of nodes, and give up as soon as a
budget is spent, which is what lets a hopeless graph cost nothing.
"""

import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from ..compiled import inlined, kernel, plain

_FILL, _WEIGHTED_FILL, _GIVEN = range(3)
_MOST_NEIGHBOURS = 48  # no clique can hold more
_SAMPLE = 1200  # nodes
_TRIES, _MOST_ATTEMPTS = 8, 200  # to find any order, and to find the best
_ATTEMPT = 10_000  # entries for each node, whose propagation takes some ten times as long as one attempt
_NOISES = (0.5, 1e-3, 0.2, 1.0)


class Elimination(NamedTuple):
    """Clique c holds the node `order[c]` and its separator, `members[starts[c] : starts[c + 1]]`."""

    order: np.ndarray
    starts: np.ndarray
    members: np.ndarray
    entries: float  # in all the cliques' tables


def adjacency(scopes: Sequence[np.ndarray], count: int) -> sparse.csr_array:
    """The graph that links any two nodes in one row of any of the `scopes`, each (rows, nodes in a row)."""
    left = np.concatenate([np.zeros(0, np.int32), *(x.repeat(x.shape[1], 1).ravel() for x in scopes)])
    right = np.concatenate([np.zeros(0, np.int32), *(x.repeat(x.shape[1], 0).ravel() for x in scopes)])
    apart = left != right
    return sparse.csr_array((apart[apart], (left[apart], right[apart])), shape=(count, count))


def eliminate(graph: sparse.csr_array, states: np.ndarray, limit: float, uses: float = 0) -> Elimination | None:
    """An order for nodes with these numbers of `states`, whose cliques keep within `limit` entries, if one is found.

    The search for a better one goes on while that is cheap beside so many `uses` of the cliques.
    """
    count = len(states)
    if graph.nnz > 2 * _MOST_NEIGHBOURS * count or (count > 2 * _SAMPLE and _has_wide_part(graph, states, limit)):
        return None
    best, left = _run(graph, states, _FILL, np.zeros(count), limit)
    for attempt in range(1, _MOST_ATTEMPTS):
        if best is None and attempt >= (_TRIES if left <= _MOST_NEIGHBOURS else 2):
            break
        if best is not None and uses * best.entries < attempt * _ATTEMPT * count:
            break
        if attempt == 1:  # a band, which suits grids
            rule, weights = _GIVEN, plain(np.argsort(csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True)))
        else:
            noise = np.random.default_rng(attempt).random(count) * _NOISES[attempt // 2 % len(_NOISES)]
            rule, weights = (_WEIGHTED_FILL, _FILL)[attempt % 2], noise
        best = _run(graph, states, rule, weights, limit if best is None else best.entries)[0] or best
    return best


def _has_wide_part(graph: sparse.csr_array, states: np.ndarray, limit: float) -> bool:
    """No graph is narrower than a part of it, and the greedy rule would meet a large grid's width only at the end."""
    ball = np.sort(csgraph.breadth_first_order(graph, len(states) // 2, return_predecessors=False)[:_SAMPLE])
    return eliminate(graph[ball][:, ball], states[ball], limit) is None


def _run(graph: sparse.csr_array, states: np.ndarray, rule: int, noise: np.ndarray, limit: float) -> tuple[Any, int]:
    """The order, or None; and how many nodes were left when the limit was passed."""
    offsets, neighbours = graph.indptr.astype(np.int64), graph.indices.astype(np.int64)
    found = Elimination(*_greedy(offsets, neighbours, plain(states), rule, plain(noise), float(limit)))
    return found if found.entries <= limit else None, int(np.count_nonzero(found.order < 0))


@inlined
def _living(node: int, heads: np.ndarray, links: list[int], gone: np.ndarray, found: np.ndarray) -> int:
    """Lists a node's neighbours, and unlinks those that are gone. `links` holds pairs of a node and the next link."""
    count, before, link = 0, -1, heads[node]
    while link >= 0:
        other, after = links[link], links[link + 1]
        if not gone[other]:
            found[count], before = other, link
            count += 1
        elif before < 0:
            heads[node] = after
        else:
            links[before + 1] = after
        link = after
    return count


@kernel
def _greedy(
    offsets: np.ndarray, neighbours: np.ndarray, states: np.ndarray, rule: int, noise: np.ndarray, limit: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """A node's fill is raised by the share `noise`, which is its place in a given order. Ties go to small cliques."""
    count = len(states)
    heads, degrees, links, edges = np.full(count, -1), offsets[1:] - offsets[:-1], [0, 0], {-1}
    for node in range(count):
        for other in neighbours[offsets[node] : offsets[node + 1]]:
            links.append(other)
            links.append(heads[node])
            heads[node] = len(links) - 2
            edges.add(min(node, other) * count + max(node, other))
    order, starts, members = np.full(count, -1), np.zeros(count + 1, np.int64), [0]
    gone, changed_at = np.zeros(count, np.bool_), np.zeros(count, np.int64)
    around, beyond = np.empty(_MOST_NEIGHBOURS, np.int64), np.empty(_MOST_NEIGHBOURS, np.int64)
    queue, changed, entries = [(np.inf, np.inf, 0, -1)], list(range(count)), 0.0
    for step in range(count):
        while changed:
            node = changed.pop()
            if degrees[node] > _MOST_NEIGHBOURS:
                continue
            degree, size, fill = _living(node, heads, links, gone, around), states[node], 0.0
            for i in range(degree):
                size *= states[around[i]]
            if size > limit:
                continue
            for i in range(degree if rule != _GIVEN else 0):
                for j in range(i):
                    a, b = min(around[i], around[j]), max(around[i], around[j])
                    if a * count + b not in edges:
                        fill += states[a] * states[b] if rule == _WEIGHTED_FILL else 1.0
            heapq.heappush(queue, (noise[node] if rule == _GIVEN else fill * (1 + noise[node]), size, node, step))
        while True:
            _, size, node, scored_at = heapq.heappop(queue)
            if scored_at < 0 or (scored_at == changed_at[node] and not gone[node]):
                break
        entries += size
        if entries > limit:
            break
        degree = _living(node, heads, links, gone, around)
        order[step], starts[step + 1], gone[node] = node, starts[step] + degree, True
        for i in range(degree):
            members.append(around[i])
            degrees[around[i]] -= 1
            changed_at[around[i]] = step + 1
            changed.append(around[i])
        for i in range(degree):
            for j in range(i):
                a, b = around[i], around[j]
                if min(a, b) * count + max(a, b) in edges:
                    continue
                edges.add(min(a, b) * count + max(a, b))
                for end, other in ((a, b), (b, a)):
                    links.append(other)
                    links.append(heads[end])
                    heads[end] = len(links) - 2
                    degrees[end] += 1
                a, b = (a, b) if degrees[a] < degrees[b] else (b, a)
                if rule != _GIVEN and degrees[a] <= _MOST_NEIGHBOURS:  # the new edge lessens a common neighbour's fill
                    for k in range(_living(a, heads, links, gone, beyond)):
                        other = beyond[k]
                        if changed_at[other] <= step and min(other, b) * count + max(other, b) in edges:
                            changed_at[other] = step + 1
                            changed.append(other)
    return order, starts, np.array(members)[1:], entries
