"""The marginals of single nodes under hard evidence, for one case or many.

An observed node has one state left, so every clique that holds it shrinks. Where that pays, each case gets its own
smaller tree. Otherwise all go through the whole tree together.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from ..compiled import kernel
from ..special import LOG_ZERO
from ..threads import parallel_map, split
from .elimination import Elimination, adjacency, eliminate
from .propagation import Tables, propagate
from .tree import Tree, build_tree

# Costs, in entries of a clique that is propagated for one case.
_TOGETHER = 0.4  # an entry, among many cases
_SETUP, _EACH_NODE = 15_000, 100  # a tree of one's own
_REORDER = 1500  # a new elimination order, for each node
_THREADED = 2**24  # entries of the largest tree that several threads may each hold


class Evidence:
    """Factors with the log-tables `logs`, end to end, over `scopes`, of which the first lists each node alone."""

    def __init__(self, scopes: Sequence[np.ndarray], tree: Tree, logs: np.ndarray) -> None:
        self._scopes, self._tree, self._logs = scopes, tree, logs
        count, starts = len(tree.states), tree.starts[tree.factors :]
        self._order = Elimination(tree.order, starts - starts[0], tree.members[starts[0] :], tree.entries)
        self._graph = adjacency(scopes, count)
        nodes = np.insert(self._order.members, self._order.starts[:-1], tree.order)
        parts = np.log(tree.states[nodes]), nodes, self._order.starts + np.arange(count + 1)
        self._log_sizes = sparse.csr_array(parts, shape=(count, count))  # of each clique's axes
        self._nodes = np.arange(count).repeat(tree.states)
        self._singles = np.arange(len(self._nodes))
        self._own = self._singles - tree.places[self._nodes]

    def allowed(self, observed: np.ndarray) -> np.ndarray:
        """(cases, states of all the nodes): those that `observed` (cases, nodes) leaves possible; -1 is a gap."""
        observed = observed[:, self._nodes]
        return (observed < 0) | (observed == self._own)

    def marginals(self, observed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The probabilities (cases, states of all the nodes), and each case's log normaliser."""
        tree, allowed, cases = self._tree, self.allowed(observed), len(observed)
        whole = tree.entries * (_TOGETHER if cases >= 8 else 1)
        setup = _SETUP + _EACH_NODE * len(tree.states)
        if (
            whole > setup
            and setup + np.minimum(self._entries(observed[:64]), 4 * _REORDER * len(tree.states)).mean() < whole
        ):
            return self._case_by_case(observed, allowed)
        tables = Tables(self._logs, np.where(allowed, 0.0, LOG_ZERO), self._singles)
        found = propagate(tree, tables, self._singles)
        return found.kept, found.log_normalizers

    def _entries(self, observed: np.ndarray) -> np.ndarray:
        """(cases,): in the cliques, with the observed nodes' axes gone."""
        return np.exp(self._log_sizes @ (observed < 0).T).sum(0)

    def _case_by_case(self, observed: np.ndarray, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        probs, log_normalizers = np.zeros(allowed.shape), np.empty(len(observed))

        def task(part: slice) -> None:
            for case in range(part.start, part.stop):
                states = np.where(observed[case] < 0, self._tree.states, 1)
                tree = build_tree(self._scopes, states, self._order_for(observed[case], states))
                logs = _sliced(self._tree, self._logs, observed[case], tree.parameters)
                tables = Tables(logs, np.empty((1, 0)), self._singles[:0])
                found = propagate(tree, tables, self._singles[: states.sum()])
                probs[case, allowed[case]], log_normalizers[case] = found.kept[0], found.log_normalizers[0]

        parallel_map(task, split(len(observed), len(observed) // 4 if self._tree.entries <= _THREADED else 1))
        return probs, log_normalizers

    def _order_for(self, observed: np.ndarray, states: np.ndarray) -> Elimination:
        """The whole tree's; or a better one for the graph without the observed nodes, which then come last."""
        entries, latent, seen = self._entries(observed[None])[0], (observed < 0).nonzero()[0], observed >= 0
        if entries < 2 * _REORDER * len(states) or not seen.any() or seen.all():
            return self._order
        if (own := eliminate(self._graph[latent][:, latent], states[latent], entries, 3)) is None:
            return self._order
        order, starts = np.append(latent[own.order], seen.nonzero()), np.pad(own.starts, (0, seen.sum()), "edge")
        return Elimination(order, starts, latent[own.members], own.entries)


@kernel
def _sliced(tree: Tree, logs: np.ndarray, observed: np.ndarray, length: int) -> np.ndarray:
    """The entries of the factors' tables that agree with the observed states."""
    kept, places, at = np.empty(length), np.empty(length, np.int64), 0
    for factor in range(tree.factors):
        places[at], count, stride, fixed = tree.places[factor], 1, 1, 0
        for i in range(tree.starts[factor + 1] - 1, tree.starts[factor] - 1, -1):
            node = tree.members[i]
            if observed[node] >= 0:
                fixed += stride * observed[node]
            else:
                for j in range(count, count * tree.states[node]):
                    places[at + j] = places[at + j - count] + stride
                count *= tree.states[node]
            stride *= tree.states[node]
        for j in range(at, at + count):
            kept[j] = logs[places[j] + fixed]
        at += count
    return kept
