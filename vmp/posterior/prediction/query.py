"""What is known about each variable when a question is asked, and joint draws that follow from it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from graphlib import TopologicalSorter
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np

from ...errors import DataError, ModelError, about
from ...families import Gamma, Gaussian
from ...families.base import with_ndim
from ...families.categorical import Discrete
from ...families.walled import Walled
from ...graph.conditions import Condition
from ...graph.data.arrays import require_memory
from ...graph.data.new_data import with_states
from ...graph.data.recall import Recalling
from ...graph.evaluate import evaluate
from ...graph.expressions import Expression, Product
from ...graph.factor_graph import FactorGraph
from ...graph.groups import AUTO, PREDICTIVE
from ...graph.nodes import FactorNode, Variable, sizes
from ...graph.validate import check_values, is_unknown
from ...kernels.threads import split
from ...options import generator, require_count
from ..beliefs import Draws, Posterior, entries
from ..correction.bounds import bounds_of
from ..correction.draws import moved, offsets
from ..correction.marginals import corrected
from .conditional import drawn, is_integrated, paths
from .gates import is_gate
from .simulation import simulated

_CHUNK = 2**22  # entries of the largest array that one batch of draws makes
_INTEGRATED = 64  # times the cost of a named distribution, for one that is known by its log-density alone
_FEWEST, _MOST = 1000, 40_000  # draws behind an answer that has no closed form
_MOST_SHARED, _LEAST_PORTION = 8000, 0.004
_FIRST = 8  # draws in the first batches of an average that may stop early
_ENDLESS = 10**9


class Portion(float):
    """In place of a count of draws: the weight of one of many parts of a mixture, which share the default count."""

    def of(self, count: int) -> int:
        return math.ceil(max(self, _LEAST_PORTION) * min(count, _MOST_SHARED))


class Query:
    """A model, perhaps on new data. Each variable is observed, has a belief, or follows from its parents.

    Beliefs come from the `fit`, or from `with_beliefs` for the variables of new elements. With no fit it is the prior,
    in which nothing that has a density is observed. An answer with no closed form averages over `count` draws, from
    `seed`. A query's meaning never changes: the methods `with_...` return another.
    """

    decimates = False  # whether draws follow belief propagation's messages, and so have no density under q

    def __init__(
        self, graph: FactorGraph, fit: Any, data: Any = None, count: Any = None, seed: Any = 0, over: str | None = None
    ) -> None:
        self.portion = count if isinstance(count, Portion) else None
        if (count := None if self.portion is not None else count) is not None:
            require_count("draws", count)
            if count > _ENDLESS:
                raise ModelError(
                    f"draws={count:,} would not finish. A million gives an error of a thousandth of an sd."
                )
        data = {} if data is None else with_states(graph, data, over)
        params = None if fit is None else lambda name: fit[name].params
        self.model, self.rebound = graph, Recalling(graph, data, over, params)
        for old in self.rebound.given:
            if isinstance(old, Variable) and old.observed is None and not old.plates:
                raise DataError(
                    f"{old.name!r} was fitted, so new data cannot give it. To fix it, fit with it observed."
                )
        self.fit, self.count, self.seed = fit, count, seed
        self._corrects = fit is not None and graph.q == AUTO
        self._local: Posterior | None = None
        self._given: dict[Variable, Any] = {}
        self._factors: dict[str, FactorNode] = {}
        self._auxiliary: WeakKeyDictionary[Variable, Any] = WeakKeyDictionary()
        self.memo: dict[Any, Any] = {}  # results that hold for these beliefs

    def with_beliefs(self, local: Posterior | None = None, marginals: Mapping[Variable, Any] | None = None) -> Self:
        """With the result of a `local` fit, or with the independent `marginals` of some variables."""
        other = copy(self)
        other._local, other._given, other.memo = local or self._local, {**self._given, **(marginals or {})}, {}
        return other

    def with_factors(self, nodes: Iterable[FactorNode]) -> Self:
        """With these factors in place of the model's of the same names."""
        other = self.with_beliefs()
        other._factors = self._factors | {node.name: node for node in nodes}
        return other

    def uncorrected(self) -> Self:
        """With q's own beliefs, before any correction by linear response; of a mixture, those of its parts."""
        if self._corrects and "uncorrected" not in self.memo:
            self.memo["uncorrected"] = other = self.with_beliefs()
            other._corrects = False
        return self.memo.get("uncorrected", self)

    def suited_to(self, nodes: Iterable[FactorNode]) -> Self:
        """Uncorrected, if some densities mix components or multiply unknowns.

        What linear response adds there lies along the curved ridge on which parameters trade off and leave the data's
        distribution as it is. Its Gaussian strays from that ridge, so it would only blur what q predicts.
        """
        curved = (any(map(is_gate, node.parents)) or any(map(multiplies_unknowns, node.walk())) for node in nodes)
        return self.uncorrected() if self._corrects and any(curved) else self

    @cached_property
    def cache(self) -> dict[Any, Any]:
        """A store that the fit shares among queries that differ in nothing but their new plates' sizes and values."""
        if (rebound := self.rebound).fitted or rebound.zeroed:
            return {}
        given = tuple((old, not isinstance(old, Variable) or rebound[old].complete) for old in rebound.given)
        return self.fit._posterior_of(None).cache.setdefault((given, *rebound.new_plates), {})

    # The graph

    def variable(self, name: Any) -> Variable:
        name = getattr(name, "name", name)
        if not isinstance(name, str) or not isinstance(self.model.nodes.get(name), Variable):
            names = [variable.name for variable in self.model.variables]
            raise ModelError(f"{name!r} is not a variable. The model's variables are {names[:20]}.")
        return self.rebound[self.model[name]]

    def is_new(self, node: Any) -> bool:
        return self.model.nodes.get(node.name) is not node

    def factor(self, old: FactorNode) -> FactorNode:
        if old.name not in self._factors:
            node = self.rebound[old]
            if node is not old:
                with about(node.name):
                    check_values(node if getattr(node.out, "observed", None) is not None else replace(node, out=None))
            self._factors[old.name] = node
        return self._factors[old.name]

    def densities(self, variable: Variable) -> list[FactorNode]:
        return [self.factor(node) for node in self.model.densities(self.model[variable.name])]

    def parents(self, variable: Variable) -> list[Variable]:
        gates = (self.variable(gate) for condition in self._alternatives(variable) for gate, _ in condition)
        return list(dict.fromkeys([*parents_of(self.densities(variable), variable), *gates]))

    def _alternatives(self, variable: Variable) -> dict[Condition, list[FactorNode]]:
        """Its densities in each submodel, if it is in several."""
        found = defaultdict(list)
        for node in self.densities(variable) if self.model.conditions else ():
            found[self.model.conditions.get(node.name, ())].append(node)
        return found if len(found) > 1 else {}

    # What is known

    def is_free(self, variable: Variable) -> bool:
        """Whether new evidence may move it: it is new, or the fit left it to follow from its parents."""
        return not variable.complete and (self.is_new(variable) or self.model.groups.kind_of(variable) == PREDICTIVE)

    def posterior_of(self, variable: Variable) -> Posterior | None:
        """The posterior that has the variable's belief. A leaf with gaps is better predicted from its parents."""
        if self.fit is None or variable.complete or variable in self._auxiliary:
            return None
        posterior = self._local if self.is_free(variable) else self.fit._posterior_of(variable.name)
        if posterior is None or variable not in posterior:
            if not self.is_free(variable) and variable.observed is None and variable.name not in self.fit:
                self.fit[variable.name]  # which says why there is none
            return None
        graph = posterior.batching.original
        leaf = variable.missing is not None and any(map(graph.is_childless, graph.densities(variable)))
        return None if leaf else posterior

    def has_learned_from(self, variable: Variable) -> bool:
        """Whether the beliefs were fitted to an observed variable's values."""
        return not self.is_new(variable) or self._local is not None

    def has_belief(self, variable: Variable) -> bool:
        return variable in self._given or variable in self._auxiliary or self.posterior_of(variable) is not None

    def marginal(self, variable: Variable) -> Any:
        """The variable's belief, or None."""
        if variable in self._given or variable in self._auxiliary:
            return self._given.get(variable) or self._auxiliary[variable]
        if variable not in self.memo and (posterior := self.posterior_of(variable)):
            own, shifted = posterior.marginal(variable), self.is_corrected(variable)
            self.memo[variable] = corrected(self.fit._corrections, variable, own) if shifted else own
        return self.memo.get(variable)

    def is_corrected(self, variable: Variable) -> bool:
        """Whether linear response changes its belief."""
        if not self._corrects or isinstance(variable.family, Discrete) or self.is_free(variable):
            return False
        fitted = variable not in self._given and self.posterior_of(variable) is not None
        return fitted and variable.name in self.fit._corrections.shifts

    def walled(self, variable: Variable) -> Walled | None:
        """Its belief within its bounds, if constraints give it some and q is a Gaussian that reaches past them."""
        if self._corrects and ("walled", variable) not in self.memo:
            is_plain = isinstance(variable.family, Gaussian) and isinstance(self.posterior_of(variable), Posterior)
            nodes = self.model.factors_of(variable.name) if is_plain else ()
            bounds = bounds_of(variable, (self.factor(node) for node in nodes if node.out is None))
            found = None if bounds is None else Walled(variable.family, self.marginal(variable), *bounds)
            self.memo["walled", variable] = found
        return self.memo.get(("walled", variable))

    def auxiliary(self, like: Variable, distribution: Any) -> Variable:
        """A variable outside the model, on the plates of another, that is independent of all else."""
        variable = Variable(f"part of {like.name}", distribution.family, like.plates)
        self._auxiliary[variable] = distribution
        return variable

    def is_fixed(self, variable: Variable) -> bool:
        return variable.complete and (self.fit is not None or not self.densities(variable))

    def ancestry(self, variables: Iterable[Variable]) -> list[Variable]:
        """The uncertain variables that those depend on, themselves included, parents first."""
        waiting, parents = list(variables), dict[Variable, list[Variable]]()
        while waiting:
            if (variable := waiting.pop()) not in parents and not self.is_fixed(variable):
                own = [] if self.has_belief(variable) else self.parents(variable)
                parents[variable] = [parent for parent in own if not self.is_fixed(parent)]
                waiting += parents[variable]
        return list(TopologicalSorter(parents).static_order())

    def sources(self, variables: Iterable[Variable]) -> set[Any]:
        """Variables whose sources do not meet are independent."""
        found = ((variable, self.posterior_of(variable)) for variable in self.ancestry(variables))
        return {posterior.qfactor(x) if posterior and posterior.is_joint(x) else x for x, posterior in found}

    def joints(self, variables: Iterable[Variable]) -> dict[Variable, tuple[Posterior, list[Variable]]]:
        """For each of some variables whose q-factor is joint: its posterior, and those of them in that q-factor."""
        members: dict[Any, list[Variable]] = defaultdict(list)
        found = {}
        for variable in variables:
            if (posterior := self.posterior_of(variable)) and posterior.is_joint(variable):
                found[variable] = posterior, members[posterior.qfactor(variable)]
                found[variable][1].append(variable)
        return found

    # Drawing

    def draw(self, variables: Iterable[Variable], n: int, rng: np.random.Generator, mirrored: bool = False) -> Draws:
        """Joint draws (n, *plates, *shape) of the variables' ancestry. `mirrored` negates all Gaussian noise."""
        noise, draws = _Mirror(rng.bit_generator) if mirrored else rng, Draws()
        ancestry = self.ancestry(variables)
        require_room(n, ancestry)
        joints, plain, shifted = self.joints(ancestry), self.uncorrected(), list(filter(self.is_corrected, ancestry))
        waiting = offsets(self.fit._corrections, shifted, n, noise) if shifted else {}
        walls = {x: walled for x in ancestry if (walled := self.walled(x))}
        for variable in (x for x in ancestry if x not in draws):
            own = noise if isinstance(variable.family, Gaussian) else rng
            home = self.posterior_of(variable) if self.decimates and variable not in self._given else None
            if isinstance(home, Posterior) and (linked := home.decimated(variable, n, rng)):
                draws |= linked
            elif variable in joints:
                posterior, members = joints[variable]
                options = {"at_parts": True} if plain is self and posterior is self.fit.mixture else {}
                draws |= posterior.draw(members, n, rng, noise, **options)
            elif (distribution := plain.marginal(variable)) is not None:
                draws[variable] = drawn(distribution, variable.plates, n, own)
            else:
                draws[variable] = self.simulate(variable, draws, n, own, keep_seen=self.fit is not None)
            for x in [x for x in waiting if x in draws]:
                draws[x] = moved(plain.marginal(x), self.fit._corrections.shifts[x.name], draws[x], waiting.pop(x))
            for x in [x for x in walls if x in draws]:
                draws[x] = walls.pop(x).moved(draws[x])
        return draws

    def simulate(self, variable: Variable, draws: Draws, n: int, rng: np.random.Generator, keep_seen: bool) -> Any:
        """Draws of a variable from its density, given draws of its parents."""
        densities = self.densities(variable)
        undirected = [x for x in self.model.factors_of(self.model[variable.name]) if x.factor.undirected]
        undirected = [
            x for x in undirected if isinstance(variable.family, Discrete) or x.factor.needs_ep() or not densities
        ]
        if not densities or (undirected and not variable.complete):
            why = f"is tied by the undirected factor {undirected[0].name!r}" if undirected else "has no density"
            raise ModelError(f"{variable.name!r} {why}, so it cannot be simulated. Fit the model, and sample from q.")
        values = None
        for condition, own in (self._alternatives(variable) or {(): densities}).items():
            found = self._simulated(variable, own, draws, n, rng, keep_seen)
            gates = ((self.variable(gate), state) for gate, state in condition)
            holds = np.all(np.broadcast_arrays(True, *(evaluate(x, draws) == state for x, state in gates)), 0)
            values = found if values is None else np.where(with_ndim(holds, found.ndim), found, values)
        return values

    def _simulated(
        self, variable: Variable, densities: list[FactorNode], draws: Draws, n: int, rng: Any, keep_seen: bool
    ) -> Any:
        seen = variable.with_gaps if variable.observed is not None and self.fit is not None else None
        if densities[0].steps and not self.is_fixed(variable) and variable not in draws:
            return paths(variable, densities, draws, n, rng, seen)
        gaps = seen if variable.shape and variable.missing is not None else None
        values, *later = (simulated(node, draws, n, rng, gaps) for node in densities)
        values = np.where(first_steps(densities), values, *later) if later else values
        return np.where(np.isnan(seen), values, seen) if keep_seen and seen is not None else values


class Batches:
    """Draws of some variables, enough to average the factors or expressions `averaged` over.

    It yields a count and that many draws, the same each time. Mirrored pairs cancel the Gaussians' linear error.
    Where the factors' logs are `tiled`, a batch need hold only the draws and those logs.
    """

    def __init__(
        self, query: Query, averaged: list[Any], variables: list[Variable], fewest: int = _FEWEST, tiled: bool = False
    ) -> None:
        ancestry = query.ancestry(variables)
        simulated = [x for one in ancestry if not query.has_belief(one) for x in query.densities(one)]
        joints = {id(members): (posterior, members) for posterior, members in query.joints(ancestry).values()}
        drawn = [*map(entries, ancestry), *(q.draw_size(members) for q, members in joints.values())]
        held = max([1, *drawn, *map(_width, simulated)])
        width = max([held, *map(_width, averaged)])
        held = max([held, *(math.prod(sizes(x.plates)) for x in averaged)]) if tiled else width
        self._mirrors = (False, True) if any(isinstance(x.family, Gaussian) for x in ancestry) else (False,)
        whole, weight = int(np.clip(_CHUNK // width, fewest, _MOST)), query.portion or 1.0
        count = query.count or (query.portion.of(whole) if query.portion else whole)
        each = -(-int(count if ancestry else 1) // len(self._mirrors))
        self.count, self._query, self._variables = each * len(self._mirrors), query, variables
        self.sizes = [part.stop - part.start for part in split(each, -(-self.count * held // _CHUNK))]
        # Mirrored draws of narrow Gaussians need be few. Other draws may hide a rare state, so none is left out.
        smooth = all(isinstance(x.family, Gaussian | Gamma) and query.has_belief(x) for x in ancestry)
        self.settles = weight * (smooth and query.count is None and each > 2 and whole * width > 2 * _CHUNK)
        if self.settles:
            self.sizes = list(_growing(math.ceil(weight * _FIRST / len(self._mirrors)), max(self.sizes), each))
        self._seeds = generator(query.seed).integers(2**63, size=len(self.sizes))

    def __iter__(self) -> Iterator[tuple[int, Draws]]:
        for size, seed in zip(self.sizes, self._seeds):
            sides = [self._query.draw(self._variables, size, np.random.default_rng(seed), x) for x in self._mirrors]
            yield len(sides) * size, {x: np.concatenate([side[x] for side in sides]) for x in sides[0]}


def _width(averaged: Any) -> int:
    """The entries of the largest array that a factor or an expression makes for one draw."""
    parts = (*getattr(averaged, "variables", ()), *averaged.walk())
    return max([_INTEGRATED * entries(averaged.out) if is_integrated(averaged) else 1, *map(entries, parts)])


def _growing(first: int, largest: int, total: int) -> Iterator[int]:
    """Sizes of batches: small ones, to stop soon after an average settles, and then larger ones, to cost less."""
    done = 0
    while done < total:
        yield (size := min(max(first, done // 3), largest, total - done))
        done += size


class _Mirror(np.random.Generator):
    def standard_normal(self, *arguments: Any, **options: Any) -> Any:
        return -super().standard_normal(*arguments, **options)


def multiplies_unknowns(part: Expression) -> bool:
    return isinstance(part, Product) and sum(map(is_unknown, part.children)) > 1


def require_room(n: int, drawn: Iterable[Any]) -> None:
    require_memory(2 * int(n) * sum(map(entries, drawn)), f"a sample of {n:,}")


def parents_of(nodes: Iterable[FactorNode], but: Variable | None = None) -> list[Variable]:
    return list(dict.fromkeys(parent for node in nodes for parent in node.parents if parent is not but))


def first_steps(densities: list[FactorNode]) -> np.ndarray:
    """Where the first of a chain's two densities applies, (time, *value) with length 1 along the value."""
    first: Any = densities[0]
    return first.mask.reshape(-1, *(1,) * len(first.out.shape)) > 0
