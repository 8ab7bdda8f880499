"""Joint draws from belief propagation's messages, by decimation.

Values are drawn breadth first. After each is fixed, its factors send their messages again, so a neighbour is drawn
given it. That is exact on a tree. Around a loop it is not, and hard constraints can leave a value no state that fits.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from ...graph.nodes import Variable
from ...kernels import special
from ..qfactors.base import Draws
from .bp import BeliefPropagation

_ROOM = 2**23  # messages of all the draws that are made at once


class Decimation:
    """`logs` are the log marginals (*plates, *shape, states) of all the variables that the `messages` go to."""

    def __init__(self, messages: Mapping[BeliefPropagation, np.ndarray], logs: Mapping[Variable, np.ndarray]) -> None:
        self._shapes = {variable: own.shape[:-1] for variable, own in logs.items()}
        self.variables = set(logs)
        self._beliefs = np.concatenate([own.ravel() for own in logs.values()])
        self._states = np.concatenate([np.full(own[..., 0].size, own.shape[-1]) for own in logs.values()])
        self._firsts = np.cumsum(self._states) - self._states
        self._messages = {factor: own.reshape(len(own), factor.size) for factor, own in messages.items()}
        self._places = {factor: factor.places(list(logs)) for factor in messages}
        self._ends = np.cumsum([factor.size for factor in messages])
        parts = [self._incidence(self._firsts.searchsorted(places)) for places in self._places.values()]
        self._factors_of = sparse.hstack(parts, format="csr")
        self._rounds = list(self._in_rounds())

    def _incidence(self, values: np.ndarray) -> sparse.csr_array:
        factors = np.broadcast_to(np.arange(values.shape[1]), values.shape).ravel()
        return sparse.csr_array((np.ones(values.size), (values.ravel(), factors)), (len(self._states), values.shape[1]))

    def _in_rounds(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Values that share no factor, each after the neighbours that lead it; and their factors."""
        links, count = self._factors_of, len(self._states)
        graph = sparse.block_array([[None, links], [links.T, None]], format="csr")
        roots = np.unique(csgraph.connected_components(graph, directed=False)[1], return_index=True)[1]
        depths = csgraph.dijkstra(graph, indices=roots, unweighted=True, min_only=True)[:count]
        rounds, free = np.zeros(count, np.intp), [0] * links.shape[1]  # the first round in which each factor is free
        starts, factors = links.indptr.tolist(), links.indices.tolist()
        for value in np.argsort(depths, kind="stable").tolist():
            own = factors[starts[value] : starts[value + 1]]
            rounds[value] = turn = max([free[factor] for factor in own], default=0)
            for factor in own:
                free[factor] = turn + 1
        for values in np.split(np.argsort(rounds, kind="stable"), np.cumsum(np.bincount(rounds))[:-1]):
            yield values, np.sort(links[values].indices)

    def draw(self, n: int, rng: np.random.Generator) -> Draws:
        """(n, *plates, *shape) of each variable."""
        most = max(_ROOM // (len(self._beliefs) + sum(own.size for own in self._messages.values())), 1)
        drawn = np.concatenate([self._batch(min(most, n - done), rng) for done in range(0, n, most)])
        parts = np.split(drawn, np.cumsum(list(map(math.prod, self._shapes.values())))[:-1], 1)
        return {variable: part.reshape(n, *shape) for (variable, shape), part in zip(self._shapes.items(), parts)}

    def _batch(self, n: int, rng: np.random.Generator) -> np.ndarray:
        beliefs, drawn = np.tile(self._beliefs, (n, 1)), np.empty((n, len(self._states)), np.intp)
        messages = {factor: own[..., None].repeat(n, 2) for factor, own in self._messages.items()}
        senders: list[Any] = list(messages)
        for values, factors in self._rounds:
            for states in np.unique(self._states[values]):
                own = values[self._states[values] == states]
                where = self._firsts[own, None] + np.arange(states)
                probs = special.softmax(beliefs[:, where])[0]
                drawn[:, own] = chosen = special.quantile_states(probs, rng.random((n, len(own), 1)))
                beliefs[:, where] = np.where(chosen[..., None] == np.arange(states), 0.0, special.LOG_ZERO)
            owners = self._ends.searchsorted(factors, "right")
            for number in np.unique(owners):
                factor = senders[number]
                rows = factors[owners == number] - (self._ends[number] - factor.size)
                sent = factor.resend(rows, self._places[factor], beliefs, messages[factor][:, rows])
                messages[factor][:, rows] = sent
        return drawn
