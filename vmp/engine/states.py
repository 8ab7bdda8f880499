"""Single joint states of the discrete variables: the most probable one, and any one that is possible."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from scipy import sparse

from ..errors import ModelError
from ..graph.expansion.axes import aligned, flat_positions, positions, unique
from ..graph.expansion.polynomial import Moment, Term
from ..graph.factor import VMP
from ..graph.factor_graph import FactorGraph
from ..graph.groups import CHAIN, Groups
from ..graph.nodes import FactorNode, Variable
from ..kernels.special import IMPOSSIBLE
from .choosing.discrete import join_discrete
from .core import Core, State
from .coupling import colour_classes
from .program import Program
from .qfactors.base import Draws, QFactor
from .qfactors.scopes import Nodes
from .rules.bp import BeliefPropagation
from .rules.max_product import MaxProduct
from .rules.slots import Slots

_MOST_ROUNDS = 100
_PATIENCE = {"node_limit": 10_000, "time_limit": 60}  # of the search for a possible state


def discrete_qfactors(qfactors: list[QFactor]) -> list[QFactor]:
    return [qfactor for qfactor in qfactors if qfactor.discrete]


def are_coupled(qfactors: list[QFactor]) -> bool:
    """Whether any of them reads any, so that q leaves out some dependence among their variables."""
    sources = {qfactor.source for qfactor in qfactors}
    return any(not sources.isdisjoint(qfactor.heard) for qfactor in qfactors)


def sure_of(qfactor: QFactor, states: Mapping[Variable, np.ndarray]) -> Any:
    """The belief that is sure of these states of its variables."""
    return qfactor.near({x: x.family.statistics["onehot"](states[x]) for x in qfactor.variables})


def most_probable(program: Program, state: State) -> Draws:
    """The states that maximise the log joint, averaged over the beliefs of the continuous variables.

    They are found by max-product on junction trees, whatever q is. Where no tree is affordable, loopy max-product comes
    first, and then each block in turn takes its best states given the others': iterated conditional modes
    (Besag, 1986).
    """
    beliefs, qfactors = dict(zip(program.qfactors, state.beliefs)), discrete_qfactors(program.qfactors)
    states = {x: best for qfactor in qfactors for x, best in qfactor.mode(beliefs[qfactor]).items()}
    if not (are_coupled(qfactors) or BeliefPropagation in program.rules.values()):
        return states

    def compiled(graph: FactorGraph, propagated: Iterable[FactorNode]) -> Program:
        rules = {node: rule for node, rule in program.rules.items() if rule is not BeliefPropagation}
        new = Program(graph, state.origins, collapse=False, rules=rules | dict.fromkeys(propagated, BeliefPropagation))
        for qfactor in new.qfactors:
            first = qfactor.variables[0]
            qfactor.commit(sure_of(qfactor, states) if first in states else beliefs[program.qfactor_of[first]])
        return new

    graph, apart, wide = program.graph.copy(), program.graph.copy(), [x for x in program.rules if not x.factor.expands]
    apart.groups = Groups(x for x in graph.groups if x.variables[0] not in states)
    graph.groups = Groups(x for x in graph.groups if x.kind == CHAIN or x.variables[0] not in states)
    graph.rule = VMP  # what is too wide is cut into blocks
    for group in list(join_discrete(graph, once=True)):
        graph.groups.add(group)
    joined = compiled(graph, wide)
    if not (wide or are_coupled(discrete_qfactors(joined.qfactors))):
        return _climb(joined, states)
    served = (x for x in apart.factors if not BeliefPropagation.obstacle(x, apart) and Slots(x, apart).is_cheap())
    loopy = MaxProduct(compiled(apart, [*wide, *served]), list(states))
    found = loopy.search(states)
    climbed = _climb(joined, found)  # which does not see the factors that are too wide for a table
    return found if wide and loopy.score(found) > loopy.score(climbed) else climbed


def _climb(program: Program, states: Draws) -> Draws:
    blocks: list[tuple[QFactor, np.ndarray | None]] = []
    for qfactor in discrete_qfactors(program.qfactors):
        qfactor.commit(sure_of(qfactor, states))
        colours = colour_classes(program, qfactor)
        classes = [None] if colours is None else [np.flatnonzero(colours == x) for x in range(colours.max() + 1)]
        blocks += [(qfactor, elements) for elements in classes]
    reached = program.elbo()
    for _ in range(_MOST_ROUNDS):
        before = reached
        for qfactor, elements in blocks:
            old, new = qfactor.belief, sure_of(qfactor, qfactor.mode(qfactor.proposal()))
            qfactor.commit(new if elements is None else qfactor.blend(new, elements))
            if (found := program.elbo()) < reached:  # the message of a non-conjugate factor is only its tangent
                qfactor.commit(old)
            reached = max(reached, found)
        if reached <= before:
            break
    return {
        x: best for qfactor in discrete_qfactors(program.qfactors) for x, best in qfactor.mode(qfactor.belief).items()
    }


def possible_states(engine: Core) -> Draws | None:
    """States that no factor forbids and that agree with the observations, or None if there are none.

    It is an integer program over the indicators of the states. Coordinate steps cannot do it: they get stuck.
    """
    program = engine.program
    from scipy.optimize import Bounds, LinearConstraint, milp

    variables = [variable for qfactor in discrete_qfactors(program.qfactors) for variable in qfactor.variables]
    nodes = Nodes(variables, ())
    firsts, total = np.cumsum(nodes.states) - nodes.states, int(nodes.states.sum())
    one_each = sparse.csr_array((np.ones(total), np.arange(total), np.append(firsts, total)))
    constraints, lowest = [LinearConstraint(one_each, 1, 1)], np.zeros(total)
    for scopes, states in _forbidden(program, nodes):
        rows, columns = np.arange(len(scopes)).repeat(scopes.shape[1]), (firsts[scopes] + states).ravel()
        matrix = sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=(len(scopes), total))
        constraints.append(LinearConstraint(matrix, ub=scopes.shape[1] - 1))
    for variable in variables:
        if variable.missing is not None:
            seen = firsts[nodes.of(variable)] + variable.observed.ravel().astype(np.intp)
            lowest[seen[~variable.missing.ravel()]] = 1
    found = milp(np.zeros(total), constraints=constraints, integrality=1, bounds=Bounds(lowest, 1), options=_PATIENCE)
    if found.x is not None:
        chosen = np.flatnonzero(found.x > 0.5) - firsts
        return {x: chosen[nodes.of(x)].reshape(x.full_shape) for x in variables}
    if found.status == 2:  # infeasible
        return None
    raise ModelError(
        f"{variables[0].name!r}: no states were found that all the exact zeros allow, though there may be some. "
        "Give possible states with init=, or replace the zeros by small numbers."
    )


def _forbidden(program: Program, nodes: Nodes) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Nodes (cases, references), and states of that shape which they cannot all be in."""
    graph = program.graph
    for factor in dict.fromkeys(factor for variable in nodes.first for factor in graph.factors_of(variable)):
        for term in program.element_terms(factor):
            at = [i for i, atom in enumerate(term.atoms) if isinstance(atom, Moment) and atom.variable in nodes.first]
            references: list[Any] = [term.atoms[i] for i in at]
            if references and (cases := _cases(program, term.without(*at), references, nodes)):
                yield cases


def _cases(program: Program, rest: Term, references: list[Moment], nodes: Nodes) -> Any:
    order = unique([*nodes.grid(references), *(moment.axes[-1] for moment in references)])
    tensor, axes = program.tensor(program.prepare([rest]), order)
    if not (zeros := aligned(np.asarray(tensor.get()), axes, order) < IMPOSSIBLE).any():
        return None
    zeros = np.broadcast_to(zeros, [axis.size for axis in order])
    scopes = (nodes.first[x.variable] + flat_positions(nodes.choice(x), order) for x in references)
    states = (positions(x.axes[-1], order) for x in references)
    return tuple(np.stack([np.broadcast_to(x, zeros.shape)[zeros] for x in part], 1) for part in (scopes, states))
