"""Starting new elements from their priors."""

from collections.abc import Callable, Iterable
from typing import Any

from ..errors import NumericalError
from ..families.categorical import Discrete
from ..graph.nodes import Variable
from .core import Core

_FAINT = 0.01, 0.2  # weights of a gated Gaussian's prior at its start; neither suits every switching system


def take_priors(engine: Core, variables: Iterable[Variable], faint: float = _FAINT[0]) -> bool:
    """Gives each variable's q-factor its prior, given the beliefs so far. List parents before their children.

    Returns whether any Gaussian started at its observations instead, with `faint` of its prior's weight.
    """
    graph, variables = engine.program.graph, list(variables)
    engine.program.start_messages()
    for variable in variables:
        qfactor = engine.program.qfactor_of.get(variable)
        if qfactor is not None and variable is qfactor.variables[0] and not qfactor.implicit:
            densities = [node for member in qfactor.variables for node in graph.densities(member)]
            if len(densities) >= len(qfactor.variables):
                engine.assign(*engine.trusted(variable, [*densities, *qfactor.variables]))
                engine.sharpen(variable)
    gates = {x for x in variables if isinstance(x.family, Discrete) and not x.complete}
    return bool(gates) and sum(_follow_data(engine, variable, gates, faint) for variable in variables) > 0


def climb_from_priors(engine: Core, variables: Iterable[Variable], climb: Callable[[], Any]) -> Any:
    """`take_priors` and then `climb()`, whose result is returned. Of several starts, the best end is kept."""
    variables, ends = list(variables), []
    for faint in _FAINT:
        if not take_priors(engine, variables, faint):
            return climb()
        ends.append((climb(), engine.log_evidence(), engine.state()))
    result, _, state = max(ends, key=lambda end: end[1])
    engine.restore(state)
    return result


def _follow_data(engine: Core, variable: Variable, gates: set[Variable], faint: float) -> bool:
    """Starts a Gaussian whose prior is gated at its observations. From its prior, it would hold the gate there."""
    graph, qfactor = engine.program.graph, engine.program.qfactor_of.get(variable)
    if (
        qfactor is None
        or not qfactor.gaussians
        or variable is not qfactor.variables[0]
        or variable.observed is not None
    ):
        return False
    densities = [node for member in qfactor.variables for node in graph.densities(member)]
    seen = any(getattr(x.out, "observed", None) is not None for x in graph.factors_of(variable))
    if not (seen and any(x in gates for node in densities for x in node.parents)):
        return False
    prior = engine.program.messages(qfactor, densities)
    messages = {key: x - (1 - faint) * prior[key] for key, x in qfactor.messages().items()}
    try:
        engine.assign(qfactor, qfactor.propose(messages))
    except NumericalError:  # a likelihood that curves upward needs its prior's whole weight
        return False
    return True
