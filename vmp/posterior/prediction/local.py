"""Inference on the variables of new elements, with everything that was fitted held at q.

`LocalEngine` serves any model. `Classifier` and `Admixture` need no engine, and hold names in place of nodes, so that
one is found once and then serves every later scene of its kind.
"""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...engine.checks import parents_first
from ...engine.core import IMPOSSIBLE, Core
from ...engine.priors import climb_from_priors, take_priors
from ...engine.program import Owner, Program
from ...errors import ConvergenceWarning, DataError, about
from ...factors import Categorical, Dirichlet
from ...families.categorical import Discrete
from ...graph.arrays import at, first
from ...graph.batching import Batching
from ...graph.expressions import Indexed
from ...graph.factor_graph import FactorGraph
from ...graph.groups import SCALED, Groups
from ...graph.nodes import Data, FactorNode, Variable, sizes
from ...graph.plates import Plate
from ...graph.polynomial import Atom, Function, Moment, Polynomial, Table, Term
from ...graph.validate import is_unknown
from ...kernels import special
from ...kernels.tensors import Rows
from ...kernels.threads import parallel_map, split
from ..beliefs import Posterior
from ..densities import log_density
from .closed_form import at_each_state, closed_form, gate_of, used_up
from .conditional import value_of
from .laws import Probabilities, shares
from .scene import Scene

_STILL = 1e-4  # sds; a sweep that moves nothing further than this is the last
_MOST_SWEEPS = 2000
_TILE = 2**19  # entries


def _warn_unless(settled: bool) -> None:
    if not settled:
        message = f"the variables of the new elements were still moving after {_MOST_SWEEPS} sweeps."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)


def lone_gate(nodes: list[FactorNode], unknown: list[Variable]) -> Variable | None:
    """The only unknown variable, if it is discrete and each of its elements has its own entries of each factor."""
    if len(unknown) != 1 or not isinstance((gate := unknown[0]).family, Discrete):
        return None
    readers = [node for node in nodes if gate in node.parents]
    direct = all(gate_of(node) is gate and not node.steps and node.out is not None for node in readers)
    direct = direct and not any(node.steps for node in nodes if node.out is gate)
    return gate if direct and gate.observed is None and not gate.shape else None


def are_independent(scene: Scene, nodes: list[FactorNode], plates: tuple[Plate, ...], gate: Any = None) -> bool:
    """Whether, at one element of the plates, no two entries of the factors read the same uncertain number."""
    taken: set[Any] = set()
    for node in nodes:
        parents = [x for x in node.parents if x is not gate and not x.complete]
        extra = set(node.plates) - set(plates)
        used = {plate for part in node.walk() for plate in used_up(part)}
        for parent in parents if extra else ():
            holder = scene.holder(parent)
            own = set(holder.qfactor(parent).plates) if holder and holder.is_joint(parent) else set(parent.plates)
            if not holder or not extra <= own - used:
                return False
        if not taken.isdisjoint(sources := scene.sources(parents)):
            return False
        taken |= sources
    return True


def summed_to(array: np.ndarray, plates: tuple[Plate, ...], kept: tuple[Plate, ...]) -> np.ndarray:
    """(samples, *plates) to (samples, *kept), with each copy of an element of the other plates counted.

    A plate may have length 1, and a kept one stays so.
    """
    if plates == kept:
        return array
    array = np.broadcast_to(array, [len(array), *(n if x in kept else x.size for x, n in zip(plates, array.shape[1:]))])
    counts = [x for i, p in enumerate(plates, 1) if p not in kept and p.counts is not None for x in (p.counts, [i])]
    return np.einsum(array, range(1 + len(plates)), *counts, [0, *(1 + plates.index(plate) for plate in kept)])


@dataclass
class Classifier:
    """An element's one discrete variable `name`, summed out exactly: its probabilities, and a mixture's density.

    `prior` holds logs (states, *plates), and `laws` the law of each observed variable at each state. They are
    `lasting` if they read nothing new.
    """

    name: str
    prior: np.ndarray
    laws: dict[str, Any]
    lasting: bool

    @classmethod
    def of(cls, scene: Scene, nodes: list[FactorNode], unknown: list[Variable]) -> "Classifier | None":
        if (gate := lone_gate(nodes, unknown)) is None:
            return None
        nodes = [node for node in nodes if gate in node.variables]
        if not are_independent(scene, nodes, gate.plates, gate):
            return None
        laws = {x.variables[0].name: closed_form(scene, x if x.out is gate else at_each_state(x, gate)) for x in nodes}
        if None in laws.values():
            return None
        flat = np.ones((1,) * len(gate.plates) + gate.family.statistic_shape("onehot"))
        prior = np.moveaxis(special.log(laws.pop(gate.name).probs if gate.name in laws else flat), -1, 0)
        reads_new = any(scene.is_new(x) for node in nodes for x in node.inputs if x is not gate)
        return cls(gate.name, prior, laws, not reads_new and any(map(scene.is_new, gate.plates[:1])))

    def run(self, scene: Scene, classify: bool) -> tuple[np.ndarray, np.ndarray]:
        """The probabilities (*plates, states), if it is to `classify`, and the evidence's log density (*plates,)."""
        plates, states = scene.variable(self.name).plates, len(self.prior)
        seen = [scene.variable(name) for name in self.laws]
        for variable in seen if self.lasting else ():  # it may never build the new factors, which make this check
            with about(variable.name):
                scene.model.densities(scene.model[variable.name])[0].factor.check(variable)
        values = [variable.with_gaps[None] for variable in seen]
        probs, totals = np.empty((*sizes(plates), states * classify)), np.empty(sizes(plates))

        def run(rows: Any) -> None:
            logs = self.prior
            for variable, law, array in zip(seen, self.laws.values(), values):
                tile = array[(slice(None),) * (1 + variable.plates.index(plates[0])) + (rows,)] if plates else array
                logs = summed_to(log_density(law, tile), variable.plates, plates) + logs
            own, totals[rows] = shares(logs)
            if classify:
                np.multiply(own, own > 1e-200, out=probs[rows])  # softmax's floor stands for an exact zero

        tiles = states * (sum(array.size for array in values) + 2 * totals.size) // _TILE if self.lasting else 1
        parallel_map(run, split(len(totals), tiles) if plates else [...])
        return probs, totals

    def law(self, scene: Scene) -> Any:
        probs, totals = self.run(scene, classify=True)
        if (impossible := ~(totals > IMPOSSIBLE)).any():
            raise DataError(
                f"the new data{at(first(impossible))} has probability zero in every state of {self.name!r}."
            )
        return Probabilities(scene.variable(self.name).family, probs)


@dataclass
class Admixture:
    """The Dirichlet weights `name` of new groups, each of whose rows chooses a state and then shows one category.

    The data `groups` holds each row's group, and the variable `seen` its category. `table` holds the expected log
    probabilities (categories, states). These are the engine's updates, with each group taking only as many as it needs.
    """

    name: str
    groups: str
    seen: str
    prior: np.ndarray
    table: np.ndarray
    lasting: bool

    @classmethod
    def of(cls, scene: Scene, nodes: list[FactorNode], unknown: list[Variable]) -> "Admixture | None":
        if len(nodes) != 3 or len(unknown) != 2 or any(x.observed is not None or len(x.plates) != 1 for x in unknown):
            return None
        (gate, weights), (shown, chosen, prior) = unknown, nodes
        (source, groups), (table, choice), seen = _looked_up(chosen), _looked_up(shown), shown.variables[0]
        if not (source is weights and choice is gate and isinstance(groups, Data) and seen.complete):
            return None
        if type(prior.factor) is not Dirichlet or is_unknown(concentration := prior.factor.arguments["concentration"]):
            return None
        if not groups.plates == seen.plates == gate.plates or scene.is_new(table):
            return None
        holder = is_unknown(table) and scene.holder(table)
        logs = holder.moment(table, "log") if holder else special.log(table.numbers)
        if logs.max(0).min() < IMPOSSIBLE:
            return None  # the engine says which data is impossible
        counts, lasting = value_of(concentration, weights.plates, {})[0], not any(map(scene.is_new, prior.inputs))
        return cls(weights.name, groups.name, seen.name, counts, logs.T, lasting)

    def law(self, scene: Scene) -> Any:
        from ...kernels.admixture import fit_groups

        weights, seen = scene.variable(self.name), scene.variable(self.seen)
        groups, counts = scene.rebound[scene.model[self.groups]].codes(weights.plates[0]), seen.plates[0].counts
        prior = np.broadcast_to(self.prior, sizes(weights.plates) + weights.shape)
        counts = np.ones(len(groups)) if counts is None else counts
        fitted, settled = fit_groups(prior, self.table, seen.codes(0), groups, counts, _STILL, _MOST_SWEEPS)
        _warn_unless(settled)
        return weights.family.belief({"log": fitted})


def _looked_up(node: FactorNode) -> tuple[Any, Any]:
    """The node `v` and the index `i` of `Categorical(v[i])`, where `v` lies on one plate."""
    match node.factor.arguments.get("probs") if isinstance(node.factor, Categorical) and not node.steps else None:
        case Indexed(children=(Data() | Variable() as source, index)) if len(source.plates) == 1:
            return source, index
    return None, None


def evidence(scene: Scene) -> list[FactorNode]:
    """The densities of the given variables, and the undirected factors on new plates that have their data."""
    rebound = scene.rebound
    found = [node for old in rebound.given if isinstance(old, Variable) for node in scene.densities(rebound[old])]
    for node in scene.model.factors:
        if node.factor.undirected and (rebound.is_new(node) or any(map(rebound.is_new, node.inputs))):
            absent = [x for x in node.inputs if rebound.is_new(x) and x not in rebound.given]
            variables = [x for x in absent if isinstance(x, Variable)]
            if len(variables) == len(absent) or any(isinstance(x.family, Discrete) for x in variables):
                found.append(scene.factor(node))
    return found


def with_priors(scene: Scene, nodes: Iterable[FactorNode]) -> tuple[list[FactorNode], list[Variable]]:
    """Some factors, with the densities of the new unknown variables that they depend on; and those variables."""
    found, unknown = dict.fromkeys(nodes), dict[Variable, None]()
    waiting = list(found)
    for node in waiting:  # which grows
        for variable in node.variables if node.steps else node.parents:
            if scene.is_new(variable) and not variable.complete and variable not in unknown:
                unknown[variable] = None
                waiting += [density for density in scene.densities(variable) if density not in found]
                found |= dict.fromkeys(scene.densities(variable))
    return list(found), list(unknown)


class LocalGraph(FactorGraph):
    """Factors on new elements. The fitted variables that they read are `held`, and are not among its `variables`."""

    def __init__(self) -> None:
        super().__init__()
        self.held: dict[Variable, Posterior] = {}

    @classmethod
    def of(cls, scene: Scene, nodes: list[FactorNode]) -> "LocalGraph":
        graph = cls()
        named: Any = dict.fromkeys(x for node in nodes for x in (*node.inputs, *node.variables))
        for node in (*dict.fromkeys(plate for x in (*named, *nodes) for plate in x.plates), *named, *nodes):
            graph.put(node)
            if isinstance(node, Variable) and not scene.is_new(node) and (holder := scene.holder(node)):
                graph.held[node] = holder
        scene.rebound.copy_groups(graph)
        scales = [x for x in graph.groups if x.kind == SCALED and all(v in graph.held for v in x.variables)]
        graph.groups = Groups([*scales, *graph.groups.mapped(lambda x: None if x in graph.held else x)])
        return graph

    @property
    def variables(self) -> list[Variable]:
        return [variable for variable in super().variables if variable not in self.held]


class LocalProgram(Program):
    """To it, the moments of the held variables are known arrays."""

    graph: LocalGraph

    def __init__(self, graph: Any, origins: dict[Variable, np.ndarray], collapse: bool = True) -> None:
        held = {x: origin for x, holder in graph.held.items() if (origin := holder.origin(x)) is not None}
        super().__init__(graph, held | origins, collapse)

    def element_terms(self, owner: Owner) -> Polynomial:
        return [self._known(term) for term in super().element_terms(owner)]

    def _known(self, term: Term) -> Term:
        return Term(term.coefficient, tuple(map(self._atom, term.atoms)))

    def _atom(self, atom: Atom) -> Atom:
        if isinstance(atom, Function):
            return atom._replace(inputs=tuple([self._known(term) for term in terms] for terms in atom.inputs))
        if isinstance(atom, Moment) and (holder := self.graph.held.get(atom.variable)):
            return Table(holder.moment(atom.variable, atom.statistic), atom.axes)
        return atom


class LocalEngine(Core):
    """It starts from the priors, with nothing random: like elements get like answers."""

    _program_type = LocalProgram

    def __init__(self, graph: LocalGraph) -> None:
        super().__init__(graph)
        with np.errstate(all="ignore"):
            self._gated = take_priors(self, parents_first(graph))

    def _folded(self) -> Batching:
        batching = Batching(FactorGraph())
        batching.original = batching.graph = self.graph
        return batching

    def settle(self, scene: Scene) -> None:
        """Updates every block until nothing moves."""
        alone = self.qfactor(self.blocks[0]) if len(self.blocks) == 1 and not self.stepper.qfactors else None
        if admixture := Admixture.of(scene, *with_priors(scene, self.graph.factors)):
            self.assign(qfactor := self.program.qfactor_of[self.graph[admixture.name]], admixture.law(scene))
            self.update(next(block for block in self.blocks if self.qfactor(block) is not qfactor))
        elif alone and alone.source not in alone.heard:
            self.update(self.blocks[0])
        elif self._gated:
            with np.errstate(all="ignore"):
                _warn_unless(climb_from_priors(self, parents_first(self.graph), self._sweep))
        else:
            _warn_unless(self._by_rows(alone) if alone and alone.by_rows and not alone.gaussians else self._sweep())

    def _by_rows(self, qfactor: Any) -> bool:
        """The rows of a lone block hear only from themselves, so each takes as many updates as it needs."""
        moving = np.arange(qfactor.size)
        for _ in range(_MOST_SWEEPS):
            if not len(moving):
                return True
            before = qfactor.belief_at(rows := Rows(moving)).map(np.array)
            self.update(self.blocks[0], moving if 2 * len(moving) < qfactor.size else None)
            change = qfactor.belief_at(rows).standardized_change(before)
            moving = moving[(change > _STILL).reshape(len(change), -1).any(1).repeat(len(moving) // len(change))]
        return False

    def _sweep(self) -> bool:
        for _ in range(_MOST_SWEEPS):
            before = self.state()
            for block in self.blocks:
                self.update(block)
            after = self.state()
            changes = (
                qfactor.change(*pair) for qfactor, *pair in zip(self.program.qfactors, before.beliefs, after.beliefs)
            )
            with np.errstate(all="ignore"):
                if before.origins is after.origins and all(change <= _STILL for change in changes):
                    return True
        return False
