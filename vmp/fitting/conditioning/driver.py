"""A whole fit: a run, and then, where q is too sure, refits at values of a few variables, weighed by their evidence."""

import math
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ...engine.choosing import choose_q
from ...engine.core import Core, State
from ...errors import ConvergenceWarning
from ...families import Gaussian
from ...graph.batching import Batching
from ...graph.factor_graph import FactorGraph
from ...graph.groups import AUTO
from ...graph.nodes import FactorNode
from ...posterior.beliefs import Posterior
from ...posterior.conditioned.cloud import Cloud
from ...posterior.conditioned.coordinates import Space
from ...posterior.conditioned.mixture import FitMixture
from ..engine import Engine
from ..fit import Fit
from ..history import History
from ..search.restarts import search
from ..settings import Settings
from ..stopping import entangled, work
from . import links
from .branches import over_choices, over_submodels
from .choosing import MOST, SMALL, Chosen, continuous_choices, global_choices, has_one_optimum, located
from .design import integrate
from .fit import ConditionedFit
from .refits import Circling, PointFit, Points, Refits, converge, observing
from .ties import require_no_collapse

_POINTS = {True: 40, False: 15}  # for each coordinate at the most, in a small model and in a large one


@dataclass
class Driver:
    """Fits graphs with the options of `vmp.infer`."""

    seed: Any
    q: str
    rule: str | None
    make_engine: Any = Engine

    def fit(self, graph: FactorGraph, init: Any, settings: Settings, floor: float = -math.inf) -> Fit:
        """A run that was stopped, is of the textbook q, or ends under the `floor`, is left as it is."""
        if getattr(graph, "conditions", None):
            return over_submodels(graph, init, settings, self.fit)
        engine = self.make_engine(graph, self.seed, init, q=self.q, rule=self.rule)
        early = engine.state() if self.q == AUTO and links.local_scales(engine) else None
        fit = search(engine, settings)
        nodes = links.linked(engine) if self.q == AUTO else []
        for node in nodes if fit.stop_reason in ("converged", "max_sweeps") else ():
            require_no_collapse(fit, node)
        if self.q != AUTO or not fit.converged or fit.log_evidence < floor:
            return fit
        try:
            if gates := global_choices(engine):
                return over_choices(fit, gates, settings, self.fit)
            return _refined(fit, engine, nodes, early, settings) if has_one_optimum(engine) else fit
        except Circling:  # under a rule that the run itself had
            return fit
        except KeyboardInterrupt:
            fit.history.stop_reason = "interrupted"
            warnings.warn("the run was interrupted; the fit holds its last posterior.", ConvergenceWarning, 3)
            return fit


def _values(chosen: list[Chosen]) -> dict[str, np.ndarray]:
    return {x.coordinates.name: x.coordinates.values(x.start[None])[0] for x in chosen}


def _refined(fit: Fit, engine: Engine, nodes: list[FactorNode], early: State | None, settings: Settings) -> Fit:
    if (found := ([], []) if links.is_regular(engine, nodes) else continuous_choices(engine)) is None:
        return fit
    (needed, spare), small, priors, rules = found, work(engine) <= SMALL, links.local_scales(engine), {}
    if nodes or priors:
        rules = links.finer_rules(engine, nodes, priors, observing(fit.graph, _values(needed + spare)))
    chosen = needed + spare if rules or (needed and small) else needed
    if not chosen and not nodes and not rules:
        return fit
    if early is not None and any(node.name in rules for node in priors):  # the run may since have fitted noise
        engine.restore(early)
        chosen = [located(Posterior.of(engine), engine.graph[x.coordinates.name], x.reason) for x in chosen]
    graph = observing(fit.graph, _values(chosen))
    chosen += links.pin_skewed(engine, nodes, graph, (MOST if small else 2) - sum(len(x.start) for x in chosen))
    try:
        return _refitted(fit, engine, graph.copy(), chosen, rules, settings)
    except Circling:
        return _refitted(fit, engine, graph, chosen, {}, settings)


def _refitted(
    fit: Fit, engine: Engine, graph: FactorGraph, chosen: list[Chosen], rules: links.Rules, settings: Settings
) -> Fit:
    """In the `graph`, the `chosen` variables are observed."""
    if not chosen and not rules:
        return fit
    regroup = any(x.coordinates.name in fit and isinstance(graph[x.coordinates.name].family, Gaussian) for x in chosen)
    if regroup:
        choose_q(graph, AUTO, lambda: Batching(graph))
    graph.rules = graph.rules | rules
    inner = Core(graph, None, list(_values(chosen)))
    # Values that were copied when a loop's nodes were folded cost a compile each: too dear for more than one walk.
    if entangled(inner) or (sum(len(x.start) for x in chosen) > 1 and not inner.set_values(_values(chosen))):
        return fit
    inner.take_beliefs(engine)
    for block in (block for block in inner.blocks if block.factor and block.factor.name in rules):
        getattr(inner.stored(block), "match_beliefs", partial(inner.update, block))()
    if chosen:
        return _integrated(fit, inner, graph, chosen, settings, _POINTS[work(engine) <= SMALL])
    converge(inner, settings)
    part = Fit(inner, History(stop_reason="converged"))
    return ConditionedFit(fit, FitMixture(fit.graph, [part], np.zeros(1)), {}, part.log_evidence)


def _integrated(fit: Fit, inner: Core, graph: FactorGraph, chosen: list[Chosen], settings: Settings, each: int) -> Fit:
    space = Space([x.coordinates for x in chosen])
    start, scales = np.concatenate([x.start for x in chosen]), np.concatenate([x.scales for x in chosen])
    longest = np.concatenate([np.full(x.coordinates.size, x.coordinates.longest) for x in chosen])
    refits = Refits(inner, space, scales, settings)
    design = integrate(refits, start, scales, longest, each * len(start))
    if design.log_total < fit.elbo - 1:  # it has missed mass, as in a tail that only an all but improper prior ends
        return fit
    posteriors = [x for k in design.kept if (x := refits.posteriors[k])]
    points = Points(graph, space.values(design.points), posteriors)
    cloud = Cloud(space, design.cloud, design.masses, design.points, design.weights)
    parts = [PointFit(points, position, refits.evidences[k]) for position, k in enumerate(design.kept)]
    reasons = {x.coordinates.name: x.reason for x in chosen}
    evidence = max(design.log_total, fit.elbo)
    return ConditionedFit(fit, FitMixture(fit.graph, parts, np.log(design.weights), cloud), reasons, evidence)
