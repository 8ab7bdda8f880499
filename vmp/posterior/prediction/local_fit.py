"""The engine's local fit on the factors of new elements, compiled once for each form of question."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ...engine.choosing import choose_q
from ...engine.core import Core
from ...engine.local import MAX_SWEEPS, fit_locally
from ...engine.pointwise import Share, elbo_shares
from ...engine.rules.bp import BeliefPropagation
from ...engine.rules.kinds import choose_rules
from ...errors import ConvergenceWarning
from ...graph.batching import Batching
from ...graph.data.rebind import graph_of
from ...graph.factor_graph import FactorGraph
from ...graph.groups import AUTO, PREDICTIVE, SCALED, Group, Groups
from ...graph.nodes import Data, FactorNode, Variable
from ...graph.plates import Plate
from ..beliefs import Posterior, entries
from .query import Query

_SMALL = 2**16  # numbers; beside a larger fit, compiling costs little, and the engine would hold much memory
_MOST_ENGINES = 8  # that are kept for one set of names


class LocalFit(NamedTuple):
    """A fitted engine. If it was compiled for an earlier question, `aliases` maps this one's nodes to its own."""

    engine: Core
    aliases: dict[Any, Any]

    def shares(self, along: Callable[[tuple[Plate, ...]], Any], without: list[str]) -> Iterator[Share]:
        """As `elbo_shares`, on the plates of this question."""
        ours = {own: node for node, own in self.aliases.items()}

        def asked(plates: tuple[Plate, ...]) -> tuple[Plate, ...]:
            return tuple(ours.get(plate, plate) for plate in plates)

        def picked(plates: tuple[Plate, ...]) -> Any:
            return self.aliases.get(plate := along(asked(plates)), plate)

        for share in elbo_shares(self.engine, picked, without):
            yield share._replace(plates=asked(share.plates), spanned=asked(share.spanned))

    def posterior(self) -> Posterior:
        """Its beliefs, which stay as they are when the engine serves another question."""
        return Posterior.of(self.engine, self.aliases)


@contextmanager
def local_fit(
    query: Query, nodes: list[FactorNode], keeps: Callable[[Group], bool] | None = None
) -> Iterator[LocalFit]:
    """Fits the free variables of some factors, with the groups that `keeps` accepts. The engine is only lent."""
    graph, held = _local_graph(query, nodes, keeps)
    given = {x.name: x for x in _known(graph) if x.name in query.model and query.is_new(x)}
    if (form := _form(query, graph, given)) is None:
        engine = Core(graph, held=held)
        warn_unless(fit_locally(engine))
        yield LocalFit(engine, {})
        return
    engines = query.cache.setdefault(LocalFit, {})
    if (engine := engines.pop(form, None)) is None:
        engine = Core(graph, changing=given, held=held)
    else:
        engine.set_values({name: x.values if isinstance(x, Data) else x.with_gaps for name, x in given.items()})
    warn_unless(fit_locally(engine))
    yield LocalFit(engine, {x: engine.graph[x.name] for x in graph.nodes.values() if isinstance(x, Plate | Variable)})
    if not any(engine.qfactor(block).implicit for block in engine.blocks):  # whose beliefs are read from the data
        engines[form] = engine
        for oldest in list(engines)[:-_MOST_ENGINES]:
            engines.pop(oldest, None)


def warn_unless(settled: bool) -> None:
    if not settled:
        message = f"the variables of the new elements were still moving after {MAX_SWEEPS} sweeps."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)


def _known(graph: FactorGraph) -> list[Any]:
    return [x for x in graph.nodes.values() if isinstance(x, Data) or getattr(x, "observed", None) is not None]


def _form(query: Query, graph: FactorGraph, given: dict[str, Any]) -> Hashable | None:
    """Equal for questions that differ in nothing but the `given` values. None if the engine is not worth keeping, or if
    some belief would depend on the last question: that of a gap, or of a variable with no prior to start from.
    """
    dropped = graph.dropped()
    free = [x for x in graph.variables if query.is_free(x) and x not in dropped]
    if query.rebound.fitted or any(x.observed is not None or not graph.densities(x) for x in free):
        return None
    if sum(map(entries, [*given.values(), *free])) > _SMALL:
        return None
    if any(isinstance(x, Variable) and sparse.issparse(x.observed) for x in given.values()):
        return None
    plates = (x for x in graph.nodes.values() if isinstance(x, Plate) and query.is_new(x))
    arrays = [array for plate in plates for array in (plate.index, plate.counts, plate.lengths)]
    return (
        tuple(None if array is None else tuple(array.tolist()) for array in arrays),
        tuple(map(repr, graph.factors)),
        tuple((x.kind, x.names, tuple(plate.name for plate in x.across)) for x in graph.groups),
    )


def _local_graph(query: Query, nodes: list[FactorNode], keeps: Any) -> tuple[FactorGraph, dict[Variable, Posterior]]:
    """The factors as a graph with its groups, and the fitted variables that they read."""
    graph = graph_of(nodes)
    posteriors = {x: query.posterior_of(x) for x in graph.variables if not query.is_free(x)}
    held = {variable: posterior for variable, posterior in posteriors.items() if posterior}
    query.rebound.copy_groups(graph)
    scales = [x for x in query.model.groups if x.kind == SCALED and all(variable in held for variable in x.variables)]
    own = graph.groups.mapped(lambda node: None if node in held else node)
    if query.model.q == AUTO or query.model.rule in BeliefPropagation.options:
        chosen = _chosen(nodes, own, held, query.model)
        own, graph.rules = (
            chosen.groups,
            {x: why for x, why in chosen.rules.items() if why[0] == BeliefPropagation.name},
        )
    graph.groups = Groups([*scales, *filter(keeps, (group for group in own if group.kind != PREDICTIVE))])
    return graph, held


def _chosen(nodes: list[FactorNode], groups: Groups, held: Iterable[Variable], model: FactorGraph) -> FactorGraph:
    """With the groups and rules that the model's options choose. To those, a held variable is as good as observed."""
    known: dict[Any, Variable] = {
        x: Variable(x.name, x.family, x.plates, np.broadcast_to(x.family.example, x.full_shape)) for x in held
    }

    graph = graph_of([FactorNode(x.name, x.factor.rewritten(known.get), x.plates, x.out, x.steps) for x in nodes])
    graph.groups, graph.rule = groups, model.rule
    choose_rules(choose_q(graph, model.q, partial(Batching, graph, fold=False)))
    return graph
