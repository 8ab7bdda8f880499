"""Starting beliefs from values that the user gives, or from an earlier fit."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...engine.core import Core
from ...engine.qfactors.base import QFactor
from ...errors import DataError, ModelError, about
from ...families.categorical import Discrete
from ...families.domains import POSITIVE, SIMPLEX
from ...graph.data.arrays import as_numbers, outside, require_finite
from ...graph.data.new_data import starting_value
from ...graph.factor_graph import FactorGraph
from ...graph.functions import as_power
from ...graph.groups import DISCRETE
from ...graph.nodes import Variable, sizes
from ..fit import Fit


def _checked(variable: Variable, given: Any) -> np.ndarray:
    """A starting value (*plates, *shape); for a discrete variable, probabilities (*plates, *shape, states)."""
    given = starting_value(variable, given)
    given = given.holding(given.values) if isinstance(variable.family, Discrete) else given  # states are categories
    values, family, shape = as_numbers(given), variable.family, variable.full_shape
    require_finite(values)
    soft = isinstance(family, Discrete) and values.shape == (*shape, family.states)
    if not soft and values.shape not in (shape, variable.shape):
        raise DataError(f"its starting value has shape {values.shape}, and needs {shape}, or {variable.shape} for all.")
    positive = "log" in family.base and not family.support.ndim  # a zero may be observed, but no belief is near one
    for domain in [SIMPLEX] if soft else [POSITIVE, family.support] if positive else [family.support]:
        if fault := outside(domain, values):
            raise DataError(f"in its starting value, {fault}.")
    if soft:
        return values
    values = np.broadcast_to(values, shape)
    return family.statistics["onehot"](values) if isinstance(family, Discrete) else values


def set_from_values(engine: Core, init: Mapping[Any, Any]) -> set[Variable]:
    """Returns the variables of the compiled graph that were set."""
    if not isinstance(init, Mapping):
        raise ModelError(f"init is an earlier fit or a dict of starting values by name, not {type(init).__name__}.")
    by_qfactor: dict[Variable, dict[Variable, np.ndarray]] = defaultdict(dict)  # under its first variable
    for name, given in init.items():
        name = getattr(name, "name", name)
        if engine.graph.defines(name) and (found := as_power(engine.graph[name].children[0])):
            with about(name):  # a precision sets its sd, or the reverse
                name, given = getattr(found[0], "name", name), as_numbers(given) ** (1 / found[1])
        variable, position = engine.batching.place(engine.graph.nodes.get(name))
        if engine.is_predicted(variable):
            continue  # it follows its parents, wherever it starts
        if variable not in engine.qfactor_of:
            raise ModelError(f"init names {name!r}, which is not a latent variable of the graph.")
        with about(name):
            value = _checked(engine.graph[name], given)
        qfactor = engine.qfactor_of[variable]
        values = by_qfactor[qfactor.variables[0]]
        if position is None:
            values[variable] = value
            continue
        if variable not in values:  # the nodes that were folded with it keep their present means
            present = _typical(qfactor.marginal(qfactor.belief, variable)) + qfactor.origins.get(variable, 0.0)
            values[variable] = np.array(np.broadcast_to(present, (variable.plates[0].size, *value.shape)))
        values[variable][position] = value
    for anchor, members in by_qfactor.items():
        qfactor = engine.qfactor_of[anchor]
        engine.assign(qfactor, qfactor.near({v: x - qfactor.origins.get(v, 0.0) for v, x in members.items()}))
        engine.centre(anchor)
    return {member for anchor in by_qfactor for member in engine.qfactor_of[anchor].variables}


def _typical(marginal: Any) -> np.ndarray:
    """The starting value that stands for a belief."""
    return marginal.probs if isinstance(marginal.family, Discrete) else marginal.mean


def _alike(a: Variable, b: Variable) -> bool:
    labels = all(np.array_equal(p.index, q.index) for p, q in zip(a.plates, b.plates))
    labels &= a.columns == b.columns or not (a.columns and b.columns)
    return (a.name, a.family, sizes(a.plates)) == (b.name, b.family, sizes(b.plates)) and labels


def set_from_fit(engine: Core, fit: Fit) -> set[Variable]:
    """Takes each belief of the fit that suits a variable of the same name, family and plates."""
    if _model(fit.graph) == _model(engine.graph):
        engine.load(fit.saved)
        return set(engine.qfactor_of)
    old = {variable.name: variable for variable in fit.compiled_graph.variables}
    pairs = {v: old[v.name] for v in engine.qfactor_of if v.name in old and _alike(v, old[v.name])}
    homes = ((variable, engine.batching.place(variable).node) for variable in engine.graph.variables)
    unpaired = (v for v, home in homes if home in engine.qfactor_of and home not in pairs and v.observed is None)
    refolded = [v.name for v in unpaired if v.name in fit and _alike(v, fit.graph[v.name])]  # they lend their means
    if not pairs and not refolded:
        raise ModelError("init is a fit with no latent variable of the same name, family and plates as this graph's.")
    kinds = engine.folded.groups.kind_of, fit.compiled_graph.groups.kind_of
    in_trees = {v for v, w in pairs.items() if kinds[0](v) == kinds[1](w) == DISCRETE}  # which compare their gaps
    pairs = {v: w for v, w in pairs.items() if (v.observed is None and w.observed is None) or v in in_trees}
    origins = {v: fit.belief(w)[0].origins[w] for v, w in pairs.items() if w in fit.belief(w)[0].origins}
    if origins or engine.origins:
        engine.move_origins({v: np.zeros(v.shape) for v in pairs if v in engine.origins} | origins)
    means = {name: _typical(fit[name]) for name in refolded}
    taken, same_data = set[Variable](), _same_data(fit.graph, engine.graph)
    for qfactor in engine.qfactors:
        if not any(variable in pairs for variable in qfactor.variables):
            continue
        source, belief = fit.belief(next(pairs[v] for v in qfactor.variables if v in pairs))
        if qfactor.discrete and qfactor.source not in qfactor.heard and not same_data:
            continue  # its rows may be other rows now, and one update restores it
        alike = _layout(source) == _layout(qfactor) and tuple(map(pairs.get, qfactor.variables)) == source.variables
        if alike and (qfactor.implicit or qfactor.can_compare(qfactor.belief, belief, True)):
            engine.assign(qfactor, belief)
            taken.update(qfactor.variables)
        else:
            means |= {v.name: _typical(fit[v.name]) for v in qfactor.variables if v in pairs and v.name in fit}
    lent = set_from_values(engine, means)
    for qfactor in dict.fromkeys(engine.qfactor_of[variable] for variable in lent):
        if qfactor.correlated and not qfactor.heard:  # marginals lose what links them, and one update is exact
            engine.assign(qfactor, qfactor.proposal())
    return taken | lent


def _same_data(old: FactorGraph, new: FactorGraph) -> bool:
    """Whether the two agree on every array that they both name."""
    for name, node in new.nodes.items():
        a, b = (getattr(x, "values", getattr(x, "observed", None)) for x in (old.nodes.get(name), node))
        if a is not None and b is not None and not (type(a) is type(b) is np.ndarray and np.array_equal(a, b)):
            return False
    return True


def _model(graph: FactorGraph) -> tuple[Any, ...]:
    return list(graph.nodes.values()), graph.groups


def _layout(qfactor: QFactor) -> tuple[type, set[tuple[str, str]]]:
    return type(qfactor), {(variable.name, statistic) for variable, statistic in qfactor.inboxes}
