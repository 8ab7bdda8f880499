"""A whole fit: a run, and then, where q is too sure, refits at values of a few variables, weighed by their evidence."""

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ...engine.choosing import choose_q
from ...engine.core import Core, State
from ...engine.rules.ep import ExpectationPropagation as EP
from ...errors import ConvergenceWarning, ModelError, NumericalError
from ...families import Gaussian
from ...graph.batching import Batching
from ...graph.factor import VMP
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
from .apart import Copy, integrate_apart
from .branches import over_choices, over_submodels
from .choosing import FEW, SMALL, Chosen, continuous_choices, global_choices, has_one_optimum, laid_out, located
from .fit import ConditionedFit
from .refits import Circling, PointFit, Points, Refits, converge, observing, shapes_of
from .rough import explored
from .sampled import MISFIT, PATIENT, QUICK, has_walled_prior, of_any_shape, sampled
from .ties import naming_exact_fits, require_no_collapse, require_no_underflow

_POINTS = {True: 40, False: 15}  # for each coordinate at the most, in a small model and in a large one
_LOOSE, _BOUNDING, _ENDLESS = 10.0, 15, 1000  # nats; sweeps; sweeps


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
        with naming_exact_fits(graph):
            engine = self.make_engine(graph, self.seed, init, q=self.q, rule=self.rule)
        early = engine.state() if self.q == AUTO and links.local_scales(engine) else None
        nodes = links.linked(engine) if self.q == AUTO else []
        walled = self.q == AUTO and has_walled_prior(engine)
        with naming_exact_fits(graph, engine):
            fit = search(engine, settings, partial(self._rescued, nodes, walled, settings), 40 if walled else math.inf)
        if fit.mixture is not None:
            return self._bounded(graph, engine, fit)
        for node in nodes if fit.stop_reason in ("converged", "max_sweeps") else ():
            require_no_collapse(fit, node)
        if self.q != AUTO or not fit.converged or fit.log_evidence < floor:
            return fit
        require_no_underflow(engine)
        try:
            if gates := global_choices(engine):
                return over_choices(fit, gates, settings, self.fit)
            if (better := of_any_shape(fit, engine, nodes)) is None and has_one_optimum(engine):
                better = _refined(fit, engine, nodes, early, settings)
            return self._bounded(graph, engine, better or fit)
        except Circling:  # under a rule that the run itself had
            return fit
        except KeyboardInterrupt:
            fit.history.stop_reason = "interrupted"
            warnings.warn("the run was interrupted; the fit holds its last posterior.", ConvergenceWarning, 3)
            return fit

    def _rescued(self, nodes: list[FactorNode], walled: bool, settings: Settings, fit: Fit) -> Fit | None:
        """A run on links may crawl along a wall, or circle, where the user set it no limit and chose no rule."""
        is_free = settings.statistical and self.rule is None and not any(x.factor.message_rule for x in nodes)
        if not ((nodes or walled) and is_free) or (fit.stop_reason == "max_sweeps" and fit.sweeps < _ENDLESS):
            return None
        for node in nodes:
            require_no_collapse(fit, node)
        return sampled(fit, MISFIT, PATIENT)

    def _bounded(self, graph: FactorGraph, engine: Engine, fit: Fit) -> Fit:
        """EP's q reaches past a wall, which makes its ELBO absurd. A few sweeps of VMP give a bound worth having."""
        if fit.mixture is None or engine.monotone or not -math.inf < fit.elbo < fit.log_evidence - _LOOSE:
            return fit
        with suppress(NumericalError, ModelError):
            plain = Engine(graph, 0, rule=VMP)
            for block in list(plain.blocks) * _BOUNDING:
                plain.update(block)
            fit.elbo = min(max(fit.elbo, plain.elbo()), fit.log_evidence)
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
    skews = links.skewed(engine, nodes, graph)
    walled = any(x.wall for x in skews)
    shaped = any(x.name in _values(needed) for node in nodes for x in node.parents)  # a vague shape makes a funnel
    if (walled or len(skews) + shaped > 1) and (
        exact := sampled(fit, MISFIT, QUICK if links.can_pin(skews) else PATIENT)
    ):
        return exact
    pins, copies = links.pin_skewed(engine, skews, graph, (FEW if small else 2) - sum(len(x.start) for x in chosen))
    if walled and not pins and engine.graph.rule is None:  # EP's Gaussians reach past a wall, where a rate overflows
        graph.rules, rules = ({name: x for name, x in own.items() if x[0] != EP.name} for own in (graph.rules, rules))
    refitted = partial(_refitted, fit, engine, chosen + pins, copies, settings)
    try:
        return refitted(graph.copy(), rules)
    except (Circling, NumericalError):
        return sampled(fit, MISFIT, PATIENT) or refitted(graph, {})


def _refitted(
    fit: Fit,
    engine: Engine,
    together: list[Chosen],
    copies: list[Copy],
    settings: Settings,
    graph: FactorGraph,
    rules: links.Rules,
) -> Fit:
    """In the `graph`, the variables that are integrated `together` are observed, and so are the `copies`."""
    if not (chosen := together + [x.chosen for x in copies]) and not rules:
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
        if not inner.stored(block).match_beliefs():
            inner.update(block)
    if chosen:
        return integrated(fit, inner, graph, together, settings, _POINTS[work(engine) <= SMALL], copies)
    converge(inner, settings)
    part = Fit(inner, History(stop_reason="converged"))
    mixture = FitMixture(fit.graph, [part], np.zeros(1), shapes=shapes_of(inner))
    return ConditionedFit(fit, mixture, {}, part.log_evidence)


def integrated(
    fit: Fit,
    inner: Core,
    graph: FactorGraph,
    together: list[Chosen],
    settings: Settings,
    each: int = _POINTS[False],
    copies: Sequence[Copy] = (),
) -> Fit:
    """Refits the `inner` engine of the `graph` at up to about so many points for `each` coordinate, and weighs them."""
    chosen = together + [x.chosen for x in copies]
    space, scales = Space([x.coordinates for x in chosen]), laid_out(chosen)[1]
    refits = Refits(inner, space, scales, settings)
    if copies:
        design = integrate_apart(refits, fit, together, list(copies), each)
    else:
        design = explored(refits, fit, chosen, each)
    if not design or design.log_total < fit.elbo - 1:  # it has missed mass, as in an all but improper prior's tail
        return fit
    posteriors = [x for k in design.kept if (x := refits.posteriors[k])]
    points = Points(graph, space.values(design.points), posteriors)
    cloud = Cloud(space, design.cloud, design.masses, design.points, design.weights)
    parts = [PointFit(points, position, refits.evidences[k]) for position, k in enumerate(design.kept)]
    reasons, evidence = {x.coordinates.name: x.reason for x in chosen}, max(design.log_total, fit.elbo)
    kept = [refits.shapes.get(k, {}) for k in design.kept]
    average = {name: np.average([x[name] for x in kept], 0, design.weights) for name in kept[0]}
    mixture = FitMixture(fit.graph, parts, np.log(design.weights), cloud, shapes=average)
    return ConditionedFit(fit, mixture, reasons, evidence)
