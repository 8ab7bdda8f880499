"""The data and observations of an engine that may be replaced after compiling.

The engine holds private copies of their nodes, and these are the only nodes that ever change. Each has a `Changing`,
from which the expansion derives its numbers, look-up codes and masks.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from ..errors import DataError, ModelError, about
from ..graph.batching import Batching
from ..graph.data.arrays import all_finite
from ..graph.data.rebind import Rebound, given_values
from ..graph.factor_graph import FactorGraph
from ..graph.groups import PREDICTIVE
from ..graph.nodes import Data, FactorNode, Variable
from ..graph.validate import check_values
from ..kernels.contraction.changing import Changing
from .program import Program
from .qfactors.base import QFactor

Known = Data | Variable
_COMPLETE, _MASKED = "complete", "masked"


def with_changing(graph: FactorGraph, names: Iterable[str] = (), regroup: bool = False) -> FactorGraph:
    """The graph with its present values, in which just the named nodes can change.

    With `regroup`, variables that are now observed leave their groups.
    """
    names = list(names)
    for name in (name for name in names if name not in graph or not isinstance(graph[name], Known)):
        raise ModelError(f"{name!r} cannot change: it is neither a g.data nor a variable of this graph.")
    nodes = [x for x in graph.nodes.values() if isinstance(x, Known) and (x.changing or x.name in names)]
    if not nodes:
        return graph
    copy = Rebound(graph, {node.name: given_values(node) for node in nodes}, renew=False).graph
    copy.pairs, copy.rule, copy.rules = graph.pairs, graph.rule, graph.rules
    if not regroup:
        copy.groups = graph.groups.mapped(lambda node: copy.nodes.get(node.name))
    for node in nodes:
        own = copy[node.name]
        own.columns, own.changing = node.columns, Changing(own, _is_parameter(own)) if node.name in names else None
    return copy


def _is_parameter(node: Known) -> bool:
    """Whether it is a few real numbers. Planned as a belief is, a new value of one costs no pass over the data."""
    return isinstance(node, Variable) and not node.plates and not node.is_discrete


class Inputs:
    """The changing `nodes` of a graph, by name, and the part that each played when the graph was compiled."""

    def __init__(self, batching: Batching, names: Iterable[str]) -> None:
        self._batching, self._graph = batching, batching.original
        self.nodes: dict[str, Known] = {name: self._graph[name] for name in names}
        self._roles = {node: self._role(node) for node in self.nodes.values()}

    def _role(self, node: Known) -> object:
        """What decides which terms and q-factors there are. A sparse array's is like no other's."""
        if isinstance(node, Data) or node.observed is None:
            return None
        if sparse.issparse(node.observed):
            return object()
        if node.missing is None:
            return _COMPLETE
        return "unseen" if node.missing.all() else _MASKED if node in self._graph.dropped() else "partly latent"

    @cached_property
    def _readers(self) -> dict[Known, list[FactorNode]]:
        factors = self._graph.factors
        return {node: [factor for factor in factors if node in factor.leaves] for node in self.nodes.values()}

    @cached_property
    def _copied(self) -> set[Known]:
        """Those whose values were copied when like nodes were folded."""
        place = self._batching.place

        def is_read(node: Known, folded: FactorNode) -> bool:
            others = self._batching.members.get(folded, ())
            return folded.name in self._batching.graph and node in folded.leaves and _same_places(node, others)

        def compiled(factors: list[FactorNode]) -> set[FactorNode]:
            kind_of = self._graph.groups.kind_of
            return {place(x).node for x in factors if x.out is None or kind_of(x.out) != PREDICTIVE}

        return {node for node, own in self._readers.items() if not all(is_read(node, x) for x in compiled(own))}

    def replace(
        self, values: Mapping[str, Any], program: Program, rebuild: Callable[[Iterable[Known]], None], check: bool
    ) -> bool:
        """Takes new values, or none if they are refused. Returns whether the program serves them with no `rebuild`.

        Without `check`, they are whole values of variables, and are taken on trust if they are finite.
        """
        new = self._checked(values) if check else self._unchecked(values)
        self._swap(new)
        try:
            self._check(new if check else ())
            owners = (program.qfactor_of.get(x) for x in new if isinstance(x, Variable) and x.missing is not None)
            kept = self._still_serve(new) and all(qfactor.reobserve() for qfactor in set(owners) if qfactor)
            if not kept:
                rebuild(new)
        except BaseException:
            self._swap(new)
            raise
        return kept

    def _checked(self, values: Mapping[str, Any]) -> dict[Known, Known]:
        """For each named node, a like one that holds the new values."""
        rebound = Rebound(self._graph, values, renew=False)
        for name in (name for name in values.keys() if name not in self.nodes):  # noqa: SIM118 (a table will do)
            raise ModelError(f"{name!r} was compiled as a constant. List it in changing= when the engine is made.")
        return {node: rebound[node] for node in rebound.given}

    def _unchecked(self, values: Mapping[str, Any]) -> dict[Known, Known]:
        nodes: dict[Any, np.ndarray] = {self.nodes[name]: np.array(x, float) for name, x in values.items()}
        if not all(map(all_finite, nodes.values())):
            raise DataError("a value is not finite.")
        return {node: node.holding(x) for node, x in nodes.items()}

    @staticmethod
    def _swap(new: Mapping[Known, Known]) -> None:
        """Exchanges the values of each pair of nodes, with all that is cached from them."""
        for node, other in new.items():
            other.changing, other.columns = node.changing, node.columns
            node.__dict__, other.__dict__ = other.__dict__, node.__dict__
            node.changing.set(node)

    def _still_serve(self, nodes: Collection[Known]) -> bool:
        """Whether the compiled terms hold for the present values of these nodes."""
        roles = ((self._roles[node], self._role(node)) for node in nodes)
        if not all(then == now or (then, now) == (_MASKED, _COMPLETE) for then, now in roles):
            return False
        return not any(node in self._copied or node.changing.outgrown() for node in nodes)

    def _check(self, nodes: Collection[Known]) -> None:
        """The checks that `g.add` makes of numbers and labels."""
        for factor in dict.fromkeys(factor for node in nodes for factor in self._readers[node]):
            with about(factor.name):
                check_values(factor)


def _same_places(node: Known, factors: Iterable[FactorNode]) -> bool:
    return len({tuple(leaf is node for leaf in factor.leaves) for factor in factors}) <= 1


def carry_over(old: Program, new: Program, skipped: Collection[str]) -> None:
    """Gives each q-factor the belief that its variables had, about the same origins, as far as it can hold that."""
    new.receive_messages(old.stored_messages())
    before = {qfactor.name: qfactor for qfactor in old.qfactors}
    for qfactor in new.qfactors:
        earlier = before.get(qfactor.name)
        if earlier is None or any(variable.name in skipped for variable in qfactor.variables):
            continue
        chains = qfactor.time is not None and earlier.time is not None  # which takes a belief of either form
        if qfactor.implicit or earlier.implicit or chains or layout(earlier) == layout(qfactor):
            if (belief := earlier.portable()) is not None:
                qfactor.receive(belief)
        elif qfactor.gaussians == qfactor.variables:
            pairs = zip(earlier.variables, qfactor.variables)
            qfactor.commit(qfactor.near({own: earlier.deviation(earlier.belief, other) for other, own in pairs}))


def layout(qfactor: QFactor) -> Any:
    """Equal for q-factors whose beliefs have the same form."""
    statistics = {
        (v.name, x): (box.shape, np.ravel(qfactor.pairs((v, x)) or ()).tolist())
        for (v, x), box in qfactor.inboxes.items()
    }
    return type(qfactor), statistics
