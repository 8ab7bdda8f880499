"""Conditioning on discrete variables: a fit for each of their states, weighed by its evidence."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from ...errors import ConvergenceWarning, ImpossibleData, ModelError
from ...families.categorical import Discrete
from ...families.mixture import log_sum
from ...graph.conditions import outermost_gate, submodel
from ...graph.factor_graph import FactorGraph
from ...graph.nodes import Variable
from ...posterior.conditioned.mixture import FitMixture
from ...schedules import Cyclic
from ..fit import Fit
from ..settings import Settings
from ..starts.improper import is_flat
from .fit import ConditionedFit
from .refits import observing

# Fits a graph from an `init`, and is told what ELBO is too low to be worth conditioning.
Fitter = Callable[[FactorGraph, Any, Settings, float], Fit]

_NEGLIGIBLE = 12.0  # nats under the best state
_FEW = 4  # states, each of which can afford to be conditioned in its turn
_MOST_SUBMODELS = 1024
_STOPS = "interrupted", "callback", "max_sweeps"


def _weighed(
    graph: FactorGraph, first: Fit | None, fitted: Sequence[tuple[Mapping[str, Any], Fit]], reason: str
) -> ConditionedFit:
    parts = [part for _, part in fitted]
    evidence, states = np.array([part.log_evidence for part in parts]), [state for state, _ in fitted]
    by_name = {name: np.array([state[name] for state in states]) for name in states[0]}
    mixture = FitMixture(graph, parts, evidence, states=by_name)
    first = first or parts[evidence.argmax()]
    elbo = max(float(log_sum(np.array([part.elbo for part in parts]))), first.elbo)
    ended = next((x for x in _STOPS if any(part.stop_reason == x for part in parts)), None)
    return ConditionedFit(first, mixture, dict.fromkeys(by_name, reason), float(log_sum(evidence)), elbo, ended)


def _each_state(gates: Sequence[Variable]) -> Iterator[dict[str, np.ndarray]]:
    counts: Any = [(gate, gate.family.states) for gate in gates]  # type: ignore[attr-defined]
    for states in product(*(product(range(count), repeat=math.prod(gate.shape)) for gate, count in counts)):
        yield {gate.name: np.reshape(own, gate.shape) for gate, own in zip(gates, states)}


def over_choices(first: Fit, gates: Sequence[Variable], settings: Settings, fitter: Fitter) -> Fit:
    """For a graph that `first` has fitted whole. Those runs are the library's own, like the refits at a point."""
    own, fitted = replace(settings, schedule=Cyclic(), callback=None, progress=False, anneal=0), []
    states = list(_each_state(gates))
    floor = first.log_evidence - _NEGLIGIBLE if len(states) <= _FEW else math.inf
    for state in states:
        try:
            part = fitter(observing(first.graph, state), None, own, floor)
        except ImpossibleData:
            continue
        if part.stop_reason == "interrupted":
            first.history.stop_reason = part.stop_reason
            return first
        fitted.append((state, part))
    return _weighed(first.graph, first, fitted, "it chooses among other variables") if fitted else first


def over_submodels(graph: FactorGraph, init: Any, settings: Settings, fitter: Fitter) -> Fit:
    """For a graph with `g.when`. Each submodel is a run with the user's schedule, callback and start."""
    gate = outermost_gate(graph)
    if math.prod(graph[x].family.states for x in {x[0][0] for x in graph.conditions.values()}) > _MOST_SUBMODELS:
        raise ModelError(
            f"its g.when blocks make over {_MOST_SUBMODELS:,} submodels, and each is a fit of its own. "
            "Use fewer, or index parameters by a discrete variable, as in mean[z]."
        )
    if isinstance(init, Mapping):
        for name in (name for name in init if getattr(name, "name", name) not in graph):
            raise ModelError(f"init names {name!r}, which is not a latent variable of the graph.")
    if gate.complete:
        own = submodel(graph, gate.name, int(gate.observed))
        return fitter(own, _start(init, own, {}), _within(settings, graph), -math.inf)
    states = list(_each_state([gate]))
    graphs = [observing(submodel(graph, gate.name, int(state[gate.name])), state) for state in states]
    _require_comparable(gate, graphs)
    fitted, faults, stopped = [], [], False
    for state, own in zip(states, graphs):
        try:
            with warnings.catch_warnings():
                if stopped:  # the states that are left get their starts alone
                    warnings.simplefilter("ignore", ConvergenceWarning)
                each = replace(_within(settings, graph), max_sweeps=0 if stopped else settings.max_sweeps)
                tempered = any(isinstance(x.family, Discrete) and not x.complete for x in own.variables)
                each = replace(each, anneal=settings.anneal * tempered)
                part = fitter(own, _start(init, own, state), each, -math.inf)
        except ImpossibleData as error:
            faults.append(error)
            continue
        stopped |= part.stop_reason in _STOPS[:2]
        fitted.append((state, part))
    if not fitted:
        raise faults[0]
    whole = graph.copy()
    whole.q = fitted[0][1].graph.q
    return _weighed(whole, None, fitted, "g.when gives its states submodels of their own")


def _require_comparable(gate: Variable, graphs: Sequence[FactorGraph]) -> None:
    """A flat direction gives the evidence an arbitrary factor, which cancels only if every submodel has it."""
    flat = [{node.out.name for node in own.factors if node.out is not None and is_flat(node)} for own in graphs]
    if len(set(map(len, flat))) > 1:
        raise ModelError(
            f"{min(max(flat, key=len) - min(flat, key=len))!r} has a prior with a flat direction in only some "
            f"states of {gate.name!r}, so their evidences cannot be compared. Give it a proper prior, as "
            'constrain="all" does, or use it in every state.'
        )


def _start(init: Any, graph: FactorGraph, state: Mapping[str, Any]) -> Any:
    """The share of an `init` that concerns one submodel."""
    latent = {variable.name for variable in graph.variables if not variable.complete}
    if isinstance(init, Mapping):
        return {name: value for name, value in init.items() if getattr(name, "name", name) in latent} or None
    if isinstance(init, Fit) and state and init.mixture is not None and init.mixture.states.keys() == state.keys():
        ((name, value),) = state.items()
        init = next((x for x, own in zip(init.mixture.parts, init.mixture.states[name]) if own == value), None)
    return None if isinstance(init, Fit) and latent.isdisjoint(init) else init


def _within(settings: Settings, whole: FactorGraph) -> Settings:
    """With a schedule that passes over the gate, and the variables of other submodels."""

    def is_elsewhere(request: Any, graph: FactorGraph) -> bool:
        name = request[0] if isinstance(request, tuple) else request
        name = name.name if isinstance(name, Variable) else name
        if not isinstance(name, str) or name not in whole:
            return False
        return name not in graph or (getattr(graph[name], "complete", False) and not whole[name].complete)

    def schedule(engine: Any) -> Any:
        requests = settings.schedule(engine)
        listed = hasattr(requests, "__iter__") and not isinstance(requests, str)
        return (x for x in requests if not is_elsewhere(x, engine.graph)) if listed else requests

    return replace(settings, schedule=schedule)
