"""Fitting a graph again after `g.observe`, on the engine that was compiled for it before."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

from ..engine.core import Core, State
from ..engine.inputs import layout
from ..engine.shortcuts.topic_model import free_concentrations
from ..graph.data.rebind import given_values
from ..graph.factor_graph import FactorGraph
from ..graph.nodes import Data, Variable
from ..options import generator
from ..posterior.beliefs import Posterior
from ..posterior.correction.shifts import Corrections
from ..posterior.marginal import Marginal
from .engine import Engine
from .fit import Fit
from .history import History


@dataclass
class _Kept:
    """An engine that holds the values of `nodes`, for the graphs and options that `key` describes.

    It is None if new values were found to change its structure, so that there is nothing to gain.
    """

    key: Hashable
    engine: Engine | None
    nodes: dict[str, Any]


class Engines:
    """Makes the engines of one call of `infer`. The graph's own is borrowed from it, and returned if all goes well.

    Copies of a graph share it until their structures part, and only one call at a time can hold it.
    """

    def __init__(self, graph: FactorGraph, reuse: bool) -> None:
        self._graph, self._reuse = graph, reuse and isinstance(graph, FactorGraph) and bool(graph.changing)
        self._kept: _Kept | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        if self._kept is not None and kind is None:
            self._shelf[:] = [self._kept]

    @cached_property
    def _shelf(self) -> list[_Kept]:
        return self._graph.compiled.setdefault(Engines, [])

    def __call__(self, graph: FactorGraph, seed: Any, init: Any, *, q: str, rule: str | None) -> Engine:
        if (
            graph is not self._graph
            or not self._reuse
            or any(getattr(x, "unloaded", False) for x in graph.nodes.values())
        ):
            return Engine(graph, seed, init, q=q, rule=rule)
        nodes: dict[str, Any] = {name: graph.nodes[name] for name in graph.changing}
        groups = tuple((group.kind, group.names) for group in graph.groups.declared())
        key = q, rule, groups, frozenset((name, _role(node)) for name, node in nodes.items())
        try:
            kept = self._shelf.pop()
        except IndexError:
            kept = None
        if kept is None or kept.key != key:
            changing = [name for name, node in nodes.items() if _role(node) != "latent"]
            engine = Engine(graph, seed, init, q=q, rule=rule, changing=changing)
        elif kept.engine is not None and _took(kept.engine, {x: y for x, y in nodes.items() if y is not kept.nodes[x]}):
            engine = kept.engine
            _restart(engine, seed, init)
        else:
            self._kept = _Kept(key, None, {})
            return Engine(graph, seed, init, q=q, rule=rule)
        self._kept = _Kept(key, engine, nodes)
        engine.make_fit = partial(Refit, _as_fitted(graph, engine.graph))
        return engine


def _role(node: Data | Variable) -> str:
    if isinstance(node, Data) or node.complete:
        return "known"
    return "latent" if node.observed is None else "gaps"


def _took(engine: Engine, nodes: dict[str, Any]) -> bool:
    """Whether it holds these nodes' values, with nothing compiled."""
    vars(engine).pop("start", None)
    return Core.set_values(engine, {name: given_values(x) for name, x in nodes.items() if name in engine.changing})


def _restart(engine: Engine, seed: Any, init: Any) -> None:
    """As a new engine starts, so that the answer does not depend on earlier fits."""
    engine.restore(State(engine.origins, [qfactor.neutral() for qfactor in engine.qfactors]))
    engine.rng, engine.negligible, engine.extrapolating = generator(seed), Engine.negligible, False
    engine.require_possible()
    engine.start.begin(init)


def _as_fitted(graph: FactorGraph, compiled: FactorGraph) -> FactorGraph:
    """The user's nodes, which never change, with the choices that were made on the engine's own."""
    fitted = graph.without(())
    free_concentrations(fitted, compiled.q, compiled.rule)
    fitted.groups = compiled.groups.mapped(lambda node: graph.nodes.get(node.name))
    fitted.q, fitted.rule, fitted.rules, fitted.is_fitted = compiled.q, compiled.rule, compiled.rules, True
    return fitted


class Refit(Fit):
    """The fit of an engine that goes on to other data. What reads the data again has an engine compiled for it."""

    def __init__(self, graph: FactorGraph, engine: Core, history: History | None = None) -> None:
        self.graph, self.elbo, self.history = graph, engine.elbo(), history or History()
        self.updates = self.history.updates[-1] if self.history.updates else engine.updates
        self.elbo_se, self.log_evidence, self._changing = engine.elbo_se(), engine.log_evidence(), engine.changing
        self._beliefs: Any = Posterior.of(engine, {x: engine.graph[x.name] for x in graph.variables})
        self._whole = {x for x in engine.qfactors if not x.implicit and all(v.missing is None for v in x.variables)}

    @cached_property
    def _engine(self) -> Core:
        origins, beliefs, messages = self._beliefs.state
        saved = {"origins": {x.name: own for x, own in origins.items()}, "beliefs": beliefs, "messages": messages}
        engine = Core(self.graph)
        if list(map(layout, engine.qfactors)) != list(map(layout, self._beliefs.snapshot.qfactors)):
            engine = Core(self.graph, changing=self._changing)
        engine.load(saved)
        engine.updates = self.updates
        return engine.fixed()

    @cached_property
    def saved(self) -> dict[str, Any]:  # type: ignore[override]
        engine = self._engine
        return engine.__getstate__() | {"graph": self.graph}

    @cached_property
    def _posterior(self) -> Posterior:
        if self._beliefs is None or self._engine.graph.nodes != self.graph.nodes:
            return Posterior.of(self.resume())
        return Posterior.of(self._engine)

    @cached_property
    def _corrections(self) -> Corrections:
        """There are none where no q-factor reads another."""
        snapshot = self._beliefs and self._beliefs.snapshot
        if snapshot and not snapshot.receivers and not any(map(snapshot.heard, snapshot.qfactors)):
            return Corrections()
        return super()._corrections

    def _holds(self, name: Any) -> bool:
        variable = self.graph.nodes.get(name) if isinstance(name, str) and self._beliefs else None
        return isinstance(variable, Variable) and variable in self._beliefs

    def __contains__(self, name: Any) -> bool:
        complete = isinstance(name, str) and getattr(self.graph.nodes.get(name), "complete", False)
        return not complete and (self._holds(name) or super().__contains__(name))

    def __getitem__(self, name: Any) -> Marginal:
        key = getattr(name, "name", name)
        if not self._holds(key) or self._beliefs.qfactor(variable := self.graph[key]) not in self._whole:
            return super().__getitem__(name)
        return self._marginal(variable, self._beliefs)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = {"saved": self.saved} | super().__getstate__() | {"_beliefs": None, "_whole": set()}
        return {name: value for name, value in state.items() if name != "_engine"}
