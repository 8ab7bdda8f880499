"""Inference on the variables of new elements, with everything that was fitted held at q."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...engine.checks import parents_first
from ...engine.core import Core
from ...engine.priors import take_priors
from ...engine.program import Owner, Program
from ...errors import ConvergenceWarning
from ...families import Dirichlet
from ...families.categorical import Discrete
from ...graph.axes import Gate, Lookup, aligned
from ...graph.batching import Batching
from ...graph.factor_graph import FactorGraph
from ...graph.nodes import FactorNode, Variable
from ...graph.polynomial import Atom, Function, Moment, Polynomial, Table, Term
from .posterior import Posterior
from .scene import Scene

_STILL = 1e-4  # sds; a sweep that moves nothing further than this is the last
_MOST_SWEEPS = 2000


def evidence(scene: Scene) -> list[FactorNode]:
    """The densities of the given variables, and the undirected factors on new plates that have their data."""
    rebound = scene.rebound
    found = [node for old in rebound.given if isinstance(old, Variable) for node in scene.densities(rebound[old])]
    for node in scene.model.factors:
        if node.factor.undirected and (rebound.is_new(node) or any(map(rebound.is_new, node.inputs))):
            absent = [x for x in node.inputs if rebound.is_new(x) and x not in rebound.given]
            if all(isinstance(x, Variable) for x in absent) or any(_is_state(x) for x in absent):
                found.append(scene.factor(node))
    return found


def _is_state(node: Any) -> bool:
    return isinstance(node, Variable) and isinstance(node.family, Discrete)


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
        scene.rebound.copy_joints(graph)
        graph.scales = {x: y for x, y in graph.scales.items() if (x in graph.held) == (y in graph.held)}
        graph.joints = [tuple(x for x in joint if x not in graph.held) for joint in graph.joints]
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
            take_priors(self, parents_first(graph))

    def _folded(self) -> Batching:
        batching = Batching(FactorGraph())
        batching.original = batching.graph = self.graph
        return batching

    def settle(self) -> None:
        """Updates every block until nothing moves."""
        sites = self.program.sites
        if len(self.blocks) == 1 and sites[0].source not in sites[0].heard and not self.is_stepped(sites[0]):
            self.update(self.blocks[0])
        elif not (self._sweep() if (shape := self._admixture()) is None else self._by_group(*shape)):
            message = f"the variables of the new elements were still moving after {_MOST_SWEEPS} sweeps."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)

    def _sweep(self) -> bool:
        for _ in range(_MOST_SWEEPS):
            before = self.state()
            for block in self.blocks:
                self.update(block)
            after = self.state()
            changes = (site.change(*pair) for site, *pair in zip(self.program.sites, before.beliefs, after.beliefs))
            with np.errstate(all="ignore"):
                if before.origins is after.origins and all(change <= _STILL for change in changes):
                    return True
        return False

    def _admixture(self) -> tuple[Any, ...] | None:
        """The arguments of `_by_group`, if each row's state hears from a looked-up Dirichlet and one known table."""
        unknown = sorted(self.program.site_of, key=lambda variable: isinstance(variable.family, Discrete))
        if len(unknown) != 2 or not isinstance(unknown[0].family, Dirichlet):
            return None
        weights, gate = unknown
        if (
            any(x.observed is not None or len(x.plates) != 1 for x in unknown)
            or len(self.graph.factors_of(weights)) != 2
        ):
            return None
        heard: dict[type, Any] = {}
        for term in (term for node in self.graph.factors_of(gate) for term in self.program.element_terms(node)):
            rest = [x for x in term.atoms if not (isinstance(x, Moment) and x.variable is gate)]
            if len(term.atoms) != 2 or len(rest) != 1 or term.coefficient != 1 or type(rest[0]) in heard:
                return None
            lookups = [x for x in rest[0].axes if isinstance(x, Lookup) and x.source == gate.plates]
            if len(lookups) != 1 or set(rest[0].axes) != {*lookups, state := Gate(gate, gate.plates)}:
                return None
            heard[type(rest[0])] = rest[0], lookups[0]
        if set(heard) != {Moment, Table} or any(x.plates != gate.plates for x in self.graph.factors_of(gate)):
            return None
        (table, lookup), groups = heard[Table], heard[Moment][1]
        return weights, gate, aligned(table.values, table.axes, (lookup, state)), lookup.codes, groups.codes

    def _by_group(self, weights: Variable, gate: Variable, table: np.ndarray, codes: Any, groups: Any) -> bool:
        """The same updates as `_sweep` makes, with each group taking only as many as it needs."""
        from ...kernels.admixture import fit_groups

        site, counts = self.program.site_of[weights], gate.plates[0].counts
        prior = np.broadcast_to(site.belief.concentration, site.shape + weights.shape)
        counts = np.ones(len(codes)) if counts is None else counts
        fitted, converged = fit_groups(prior, table, codes, groups, counts, _STILL, _MOST_SWEEPS)
        self.assign(site, weights.family.belief({"log": fitted}))
        self.update(self.blocks_of[gate][0])
        return converged

    def posterior(self) -> Posterior:
        return Posterior(self.batching, self.program, self.state())
