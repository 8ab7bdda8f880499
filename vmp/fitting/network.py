"""The fit of a network of known tables. Its marginals come straight from a junction tree that the graph keeps."""

import time
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np

from ..engine.core import Core
from ..engine.shortcuts.network import KnownNetwork
from ..families.junction_tree import TreeBelief, TreeMarginal
from ..graph.factor_graph import FactorGraph
from ..graph.groups import AUTO, DISCRETE, Group, Groups
from ..graph.nodes import Variable, sizes
from ..kernels import special
from ..kernels.threads import using_threads
from ..posterior.marginal import Marginal
from ..posterior.sampling import named_states
from .fit import Fit
from .history import History, Restart


def fit_network(graph: FactorGraph, threads: int | None) -> Fit | None:
    """None if it is no such network, or declares its own q."""
    if not isinstance(graph, FactorGraph) or graph.conditions or any(not x.reason for x in graph.groups):
        return None
    if KnownNetwork not in graph.compiled:
        graph.compiled[KnownNetwork] = KnownNetwork.of(graph)
    if (network := graph.compiled[KnownNetwork]) is None:
        return None
    with using_threads(threads) if network.plates else nullcontext():
        return NetworkFit(graph, network)


class NetworkFit(Fit):
    """Exact. The engine that holds the same q is compiled only for what needs one, such as predicting or saving."""

    def __init__(self, graph: FactorGraph, network: KnownNetwork) -> None:
        began, self.graph, self._network = time.perf_counter(), graph.copy(), network
        graph, variables = self.graph, graph.variables
        self._observed = network.observed(variables)
        self._probs, self.elbo = network.marginals(self._observed, variables)
        dropped = graph.dropped()
        latent = tuple([x for x in variables if not x.complete and x not in dropped])
        graph.q, graph.rule, graph.rules, graph.is_fitted = AUTO, None, {}, True
        graph.groups = Groups([Group(DISCRETE, latent, reason="their tables are known")] if latent else [])
        self.updates, ending = len(self._probs), (Restart(self.elbo, 1, "converged", 0),)
        self.history = History([self.elbo], [time.perf_counter() - began], [self.updates], "converged", ending)

    @cached_property
    def saved(self) -> dict[str, Any]:  # type: ignore[override]
        return self.resume().__getstate__()

    def resume(self) -> Core:
        engine = Core(self.graph)
        for block in engine.blocks:
            engine.update(block)
        return engine

    @cached_property
    def _joint(self) -> TreeBelief:
        return self._network.joint(self._observed)

    @cached_property
    def _by_case(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The probabilities and their logs, (*plates, states of all); and each case's first node, (*plates,)."""
        shape = sizes(self._network.plates)
        probs = self._probs.reshape(*shape, -1)
        return probs, special.log(probs), np.arange(0, self._observed.size, self._observed.shape[1]).reshape(shape)

    def __contains__(self, name: Any) -> bool:
        return self._is_latent(name) or self.graph.defines(name)

    def _is_latent(self, name: Any) -> bool:
        return isinstance(name, str) and isinstance(node := self.graph.nodes.get(name), Variable) and not node.complete

    def __getitem__(self, name: Any) -> Marginal:
        if not self._is_latent(key := getattr(name, "name", name)):
            return super().__getitem__(name)
        variable, number, (probs, logs, firsts) = self.graph.nodes[key], self._network.numbers[key], self._by_case
        span = self._network.spans[number]
        assert isinstance(variable, Variable)
        own = TreeMarginal(variable.family, probs[..., span], logs[..., span], np.asarray(firsts + number), self._joint)
        return Marginal(key, variable.plates, own, variable)

    def most_probable(self) -> dict[str, np.ndarray]:
        states = self._joint.states()[0].reshape(*sizes(self._network.plates), -1)
        return {name: named_states(self.graph[name], states[..., self._network.numbers[name]]) for name in self}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("_joint", "_by_case")}
