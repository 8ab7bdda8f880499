"""Conditioning on new data: beliefs for the variables of new elements, with everything that was fitted held at q."""

from collections.abc import Iterable

from ...families.categorical import Discrete
from ...graph.factor import traits_of
from ...graph.nodes import FactorNode, Variable
from .classifier import Classifier
from .documents import Documents
from .gates import is_gate
from .local_fit import local_fit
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
            with local_fit(query, nodes) as fitted:
                fitted.engine.require_possible(fitted.engine.log_evidence())
                return query.with_beliefs(fitted.posterior())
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
