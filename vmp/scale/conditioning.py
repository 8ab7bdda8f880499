"""Conditioning for a split fit, on the spreads that no row reads.

If the rows have no beliefs of their own, the sum of their messages is all that the data says about those spreads. So
the refits run on a graph with no rows, which hears that sum from outside, and they touch no data.
"""

import math
import warnings
from collections.abc import Callable, Iterable
from copy import copy
from functools import cached_property, partial
from typing import Any

from ..engine.remote import NamedMessages
from ..engine.shard import Shard
from ..errors import ConvergenceWarning
from ..families import Gaussian
from ..fitting.conditioning.choosing import continuous_choices, has_one_optimum
from ..fitting.conditioning.driver import integrated
from ..fitting.conditioning.fit import ConditionedFit
from ..fitting.conditioning.refits import PointFit, Points, converge, observing
from ..fitting.engine import Engine
from ..fitting.fit import Fit
from ..fitting.settings import Settings
from ..fitting.stopping import entangled
from ..graph.groups import AUTO, PREDICTIVE
from ..graph.nodes import Variable, sizes
from ..posterior.beliefs import entries
from ..posterior.conditioned.mixture import FitMixture
from ..posterior.correction.shifts import Corrections
from .choosing import Plan, is_gaussian
from .response import carried, on_sample, sample_size, solved
from .split import Split
from .split_fit import Loading, SplitFit

# For each coordinate that they read, by whether they are Gaussian. With fewer, their messages move with the spreads.
_ROWS_EACH = {True: 10, False: 25}


def planned(split: Split, conditions: bool = True) -> Plan:
    """What follows a run, which can add up the messages of all the rows if it `conditions`."""
    return Plan(sample_size(split) > 0, _above(split) if conditions else ())


def _read(split: Split) -> set[Variable]:
    """The latent global variables that the rows read."""
    rows = (node for node in split.graph.factors if node.name in split.local)
    return {x for node in rows for x in node.variables if not x.complete and x.name not in split.local}


def _above(split: Split) -> set[str]:
    """The other global variables, if the sum of the rows' messages stands for the data whatever their values."""
    graph, read = split.graph, _read(split)
    latent = [x for x in graph.variables if not x.complete and graph.groups.kind_of(x) != PREDICTIVE]
    rows = sum(math.prod(sizes(x.plates)) for x in graph.variables if x.name in split.local and x.observed is not None)
    together = len({graph.groups.of(x) or x for x in read if isinstance(x.family, Gaussian)}) < 2
    plain = all(split.is_leaf(x) if x.name in split.local else not x.is_discrete for x in latent)
    each = _ROWS_EACH[all(is_gaussian(x) for x in graph.factors if x.name in split.local)]
    if graph.q != AUTO or split.chained or not (plain and together) or rows < each * sum(map(entries, read)):
        return set()
    return {x.name for x in latent if x not in read and x.name not in split.local and not x.plates}


def conditioned(fit: SplitFit, heard: Callable[[], NamedMessages], settings: Settings) -> Fit:
    """The fit, or its refits where q is too sure. `heard` adds up all the rows' messages under its beliefs."""
    try:
        return _refitted(fit, above, heard(), settings) if (above := _above(fit.split)) else fit
    except KeyboardInterrupt:
        fit.history.stop_reason = "interrupted"
        warnings.warn("the run was interrupted; the fit holds its last posterior.", ConvergenceWarning, 3)
        return fit


def _refitted(fit: SplitFit, above: set[str], messages: NamedMessages, settings: Settings) -> Fit:
    split, empty = fit.split, fit.at_hand.subgraph(slice(0, 0))
    outer = Shard(empty, split.names, fit.known, follows=True, make=Engine.unstarted)
    outer.weigh(messages)
    outer.constant = fit.log_evidence - (engine := outer.engine).log_evidence()
    converge(engine, settings)
    if entangled(engine) or not has_one_optimum(engine) or (found := continuous_choices(engine)) is None:
        return fit
    needed, spare = ([x for x in own if x.coordinates.name in above] for own in found)
    if sample_size(split) and not needed:  # linear response is enough
        return fit
    if not (chosen := needed + [x._replace(reason="q is too sure of it") for x in spare]):
        return fit
    values = {x.coordinates.name: x.coordinates.values(x.start[None])[0] for x in chosen}
    inner = Shard(observing(empty, values), split.names, fit.known, changing=values, follows=True)
    inner.weigh(messages)
    inner.constant = outer.constant
    inner.engine.take_beliefs(engine)
    graph = observing(split.graph, values)
    graph.pairs = fit.known.pairs
    graph.rules = {
        name: x for name, x in graph.rules.items() if name in split.local
    }  # the rest were about conditioning
    result = integrated(fit, inner.engine, graph, chosen, settings)
    if not isinstance(result, ConditionedFit):
        return fit
    _respond(result.mixture.parts, fit, values)
    return ConditionedSplitFit(fit, result.mixture, result.reasons, result.log_evidence)


def _respond(parts: Iterable[Fit], fit: SplitFit, values: dict[str, Any]) -> None:
    """The sum hides how the rows tie a shape to the rest, as Student's t does its noise. Linear response finds that."""
    rows = (node for node in fit.graph.factors if node.name in fit.split.local and not is_gaussian(node))
    if not any(
        not (x.complete or x is node.out or isinstance(x.family, Gaussian)) for node in rows for x in node.variables
    ):
        return
    held = Split(observing(fit.at_hand.graph, values), fit.split.over)
    if size := sample_size(held, groups=True):
        found = solved(partial(on_sample, held, size, fit.known), held.local)
        for part in parts:
            part._corrections = carried(*found, part)


class ConditionedSplitFit(Loading, ConditionedFit):
    """As its `first` fit does, it answers about new rows, and is saved without its data, with no pass over that."""

    first: SplitFit
    split: Any = property(lambda self: self.first.split)
    traffic: Any = property(lambda self: self.first.traffic)
    deferred: Any = property(lambda self: self.first.deferred)

    @cached_property
    def loaded(self) -> ConditionedFit:
        first, mixture, old = self.first.loaded, self.mixture, self.mixture.parts[0].points
        graph = observing(first.graph, {name: x[0] for name, x in old.values.items()})
        graph.pairs, graph.rules = old.graph.pairs, old.graph.rules
        points = Points(graph, old.values, old.posteriors)
        parts = [PointFit(points, position, x.log_evidence) for position, x in enumerate(mixture.parts)]
        for part, before in zip(parts, mixture.parts):
            part._corrections = before._corrections
        mixture = FitMixture(first.graph, parts, mixture.log_weights, mixture.cloud)
        return ConditionedFit(first, mixture, self.reasons, self.log_evidence)

    def __reduce__(self) -> Any:
        return Fit.__new__, (ConditionedFit,), self.loaded.__getstate__()

    def save(self, path: Any, **options: Any) -> None:
        if options.get("data", True) is True:
            return self.loaded.save(path, **options)
        first, own = self.first, copy(self.first.part)
        own.graph, own._posterior, own._corrections = first.graph, first.part._posterior, Corrections()
        own.elbo, own.log_evidence = first.elbo, first.log_evidence
        return ConditionedFit(own, self.mixture, self.reasons, self.log_evidence).save(path, **options)
