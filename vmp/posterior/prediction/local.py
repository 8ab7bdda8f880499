"""Conditioning on new data: beliefs for the variables of new elements, with everything that was fitted held at q."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ...engine.choosing import choose_q
from ...engine.core import Core
from ...engine.local import MAX_SWEEPS, STILL, fit_locally
from ...engine.shortcuts.lda import Admixture, are_possible, fit_documents
from ...errors import ConvergenceWarning
from ...families.categorical import Discrete
from ...graph.batching import Batching
from ...graph.factor import traits_of
from ...graph.factor_graph import FactorGraph
from ...graph.groups import AUTO, PREDICTIVE, SCALED, Group, Groups
from ...graph.nodes import FactorNode, Variable, sizes
from ...graph.validate import is_unknown
from ...kernels import special
from ..beliefs import Posterior
from .classifier import Classifier
from .conditional import known_distribution
from .gates import is_gate
from .query import Query


def conditioned(query: Query, target: Variable) -> Query:
    """The query with beliefs for the free variables that the evidence bears on, if the target depends on any.

    One discrete choice for each element gets Bayes' rule, a document's topics get LDA's own step, and anything else
    gets the engine's local fit. The first two need no engine, and are kept for later queries of the same form.
    """
    if (solver := query.cache.get(target.name)) is None:
        wanted = query.ancestry([target, *query.parents(target)] if target.observed is not None else [target])
        nodes, free = with_priors(query, evidence(query))
        if chains := [x for x in wanted if x not in free and _is_exact_chain(query, x)]:
            nodes += [node for chain in chains for node in query.densities(chain)]
        elif set(free).isdisjoint(wanted):
            return _reclassified(query, target)
        else:
            solver = Classifier.of(query, nodes, free) or Documents.of(query, nodes, free, target)
        if solver is None:
            engine = local_fit(query, nodes)
            engine.require_possible(engine.elbo())
            return query.with_beliefs(Posterior.of(engine))
        if solver.reusable:
            query.cache[solver.name] = solver
    return query.with_beliefs(marginals={query.variable(solver.name): solver.marginal(query)})


def evidence(query: Query) -> list[FactorNode]:
    """The densities of the given variables, and the undirected factors on new plates that have their data."""
    rebound = query.rebound
    found = [node for old in rebound.given if isinstance(old, Variable) for node in query.densities(rebound[old])]
    for node in query.model.factors:
        if node.factor.undirected and (rebound.is_new(node) or any(map(rebound.is_new, node.inputs))):
            absent = [x for x in node.inputs if rebound.is_new(x) and x not in rebound.given]
            variables = [x for x in absent if isinstance(x, Variable)]
            if len(variables) == len(absent) or any(isinstance(x.family, Discrete) for x in variables):
                found.append(query.factor(node))
    return found


def with_priors(query: Query, nodes: Iterable[FactorNode]) -> tuple[list[FactorNode], list[Variable]]:
    """Some factors, with the densities of the free variables that they depend on; and those variables."""
    found, unknown = dict.fromkeys(nodes), dict[Variable, None]()
    waiting = list(found)
    for node in waiting:  # which grows
        for variable in node.variables if node.steps else node.parents:
            if query.is_free(variable) and variable not in unknown:
                unknown[variable] = None
                waiting += [density for density in query.densities(variable) if density not in found]
                found |= dict.fromkeys(query.densities(variable))
    return list(found), list(unknown)


def _reclassified(query: Query, target: Variable) -> Query:
    """A fitted gate that is factorised from a vector's missing coordinates is too sure of one state."""
    if not target.has_partial_values() or query.is_new(target) or target not in query.fit._posterior_of(target.name):
        return query
    for gate in filter(is_gate, query.parents(target)):
        nodes = [query.factor(node) for node in query.model.factors_of(query.model[gate.name])]
        only_seen = all(x.out is gate or (x.out is not None and x.out.observed is not None) for x in nodes)
        if only_seen and (classifier := Classifier.of(query, nodes, [gate])):
            query = query.with_beliefs(marginals={gate: classifier.marginal(query)})
    return query


def _is_exact_chain(query: Query, chain: Variable) -> bool:
    """A free chain with known parameters: its q, with no evidence, is its exact prior."""
    if chain.observed is not None or not query.is_free(chain):
        return False
    if query.model[chain.name] not in query.model.groups.chains or query.ancestry(query.parents(chain)):
        return False
    return isinstance(chain.family, Discrete) or all(traits_of(node).gaussian for node in query.densities(chain))


# The local fit


def local_fit(query: Query, nodes: list[FactorNode], keeps: Callable[[Group], bool] = lambda group: True) -> Core:
    """An engine on some factors, with their free variables fitted. Its q has the groups that `keeps` accepts."""
    graph = _graph_of(nodes)
    posteriors = {x: query.posterior_of(x) for x in graph.variables if not query.is_free(x)}
    held = {variable: posterior for variable, posterior in posteriors.items() if posterior}
    query.rebound.copy_groups(graph)
    scales = [x for x in query.model.groups if x.kind == SCALED and all(variable in held for variable in x.variables)]
    own = graph.groups.mapped(lambda node: None if node in held else node)
    if query.model.q == AUTO:
        own = _chosen(nodes, own, held)
    graph.groups = Groups([*scales, *(group for group in own if group.kind != PREDICTIVE and keeps(group))])
    engine = Core(graph, held=held)
    _warn_unless(fit_locally(engine))
    return engine


def _graph_of(nodes: list[FactorNode]) -> FactorGraph:
    graph = FactorGraph()
    named: Any = dict.fromkeys(x for node in nodes for x in (*node.inputs, *node.variables))
    for node in (*dict.fromkeys(plate for x in (*named, *nodes) for plate in x.plates), *named, *nodes):
        if (other := graph.nodes.get(node.name)) is not None:  # a fitted node and its new counterpart share a name
            graph.nodes[f"{node.name} {len(graph.nodes)}"] = other
        graph.put(node)
    return graph


def _chosen(nodes: list[FactorNode], groups: Groups, held: Iterable[Variable]) -> Groups:
    """The groups that `q="auto"` chooses for the free variables. To it, the held ones are as good as observed."""
    known: dict[Any, Variable] = {
        x: Variable(x.name, x.family, x.plates, np.broadcast_to(x.family.example, sizes(x.plates) + x.shape))
        for x in held
    }

    def on_known(node: FactorNode) -> FactorNode:
        arguments = {port: argument.rewritten(known.get) for port, argument in node.factor.arguments.items()}
        return FactorNode(node.name, node.factor.with_arguments(arguments), node.plates, node.out, node.steps)

    graph = _graph_of(list(map(on_known, nodes)))
    graph.groups = groups
    choose_q(graph, AUTO, partial(Batching, graph, fold=False))
    return graph.groups


def _warn_unless(settled: bool) -> None:
    if not settled:
        message = f"the variables of the new elements were still moving after {MAX_SWEEPS} sweeps."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)


@dataclass
class Documents:
    """The weights `name` of new documents, by LDA's per-document step, with no engine.

    `prior` holds their concentrations, and `logs` the topics' expected logs. They are `reusable` if neither is new.
    """

    name: str
    groups: str
    seen: str
    prior: np.ndarray
    logs: np.ndarray
    reusable: bool

    @classmethod
    def of(cls, query: Query, nodes: list[FactorNode], free: list[Variable], target: Variable) -> "Documents | None":
        found = Admixture.among(nodes, free)
        if found is None or found.weights is not target or query.is_new(table := found.table):
            return None
        posterior = is_unknown(table) and query.posterior_of(table)
        logs = posterior.moment(table, "log") if posterior else special.log(table.numbers)
        if any(map(is_unknown, found.prior.inputs)) or not are_possible(logs):
            return None
        prior, reusable = known_distribution(found.prior, {}), not any(map(query.is_new, found.prior.inputs))
        return cls(target.name, found.groups.name, found.seen.name, prior.concentration, logs, reusable)

    def marginal(self, query: Query) -> Any:
        weights, groups, seen = (query.rebound[query.model[name]] for name in (self.name, self.groups, self.seen))
        belief, settled = fit_documents(weights, groups, seen, self.prior, self.logs, STILL, MAX_SWEEPS)
        _warn_unless(settled)
        return belief
