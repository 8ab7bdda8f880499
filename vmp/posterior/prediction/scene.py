"""What is known about each variable when a question is asked, and joint draws that follow from it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from graphlib import TopologicalSorter
from typing import Any

import numpy as np

from ...errors import DataError, ModelError, about
from ...families import Gaussian
from ...families.categorical import Discrete
from ...graph.arrays import require_memory
from ...graph.factor_graph import FactorGraph
from ...graph.nodes import FactorNode, Variable, sizes
from ...graph.rebind import Rebound, with_states
from ...graph.validate import check_values
from ...kernels.threads import split
from ...options import generator, require_count
from ..beliefs import Draws, Posterior
from ..densities import given_seen
from .conditional import conditional, drawn, paths

_CHUNK = 2**22  # entries of the largest array that one batch of draws makes
_FEWEST, _MOST = 1000, 40_000  # draws behind an answer that has no closed form


class Scene:
    """A model, perhaps on new data. A variable is observed, has a law of its own, or follows from its parents.

    Laws come from the `fit`, from the `local` posterior of the new variables, or stand in `laws`.
    With no fit it is the prior, in which nothing that has a density is observed. An answer with no closed form
    averages over `count` draws, from `seed`.
    """

    def __init__(
        self, graph: FactorGraph, fit: Any, data: Any = None, count: Any = None, seed: Any = 0, over: str | None = None
    ) -> None:
        if count is not None:
            require_count("draws", count)
        self.model, self.rebound = graph, Rebound(graph, {} if data is None else with_states(graph, data), over)
        for old in self.rebound.given:
            if isinstance(old, Variable) and old.observed is None and not old.plates:
                raise DataError(
                    f"{old.name!r} was fitted, so new data cannot give it. To fix it, fit with it observed."
                )
        self.fit, self.count, self.seed = fit, count, seed
        self.local: Posterior | None = None
        self.laws: dict[Variable, Any] = {}
        self.replaced: dict[str, FactorNode] = {}  # the factors in use, by name

    @cached_property
    def kept(self) -> dict[Any, Any]:
        """A store that the fit shares among scenes that differ in nothing but their new plates' sizes and values."""
        rebound = self.rebound
        given = tuple((old, not isinstance(old, Variable) or rebound[old].complete) for old in rebound.given)
        return self.fit._posterior_of(None).kept.setdefault((given, *rebound.new_plates), {})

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
        if old.name not in self.replaced:
            node = self.rebound[old]
            if node is not old:
                with about(node.name):
                    check_values(node if getattr(node.out, "observed", None) is not None else replace(node, out=None))
            self.replaced[old.name] = node
        return self.replaced[old.name]

    def densities(self, variable: Variable) -> list[FactorNode]:
        return [self.factor(node) for node in self.model.densities(self.model[variable.name])]

    def parents(self, variable: Variable) -> list[Variable]:
        return parents_of(self.densities(variable), variable)

    # What is known

    def holder(self, variable: Variable) -> Posterior | None:
        """The posterior that has the variable's law. A leaf with gaps is better predicted from its parents."""
        if self.fit is None or variable.complete or variable.name not in self.model:
            return None
        posterior = self.local if self.is_new(variable) else self.fit._posterior_of(variable.name)
        if posterior is None or variable not in posterior:
            if not self.is_new(variable) and variable.observed is None and variable.name not in self.fit:
                self.fit[variable.name]  # which says why there is none
            return None
        graph = posterior.batching.original
        leaf = variable.missing is not None and any(map(graph.is_childless, graph.densities(variable)))
        return None if leaf else posterior

    def law(self, variable: Variable) -> Any:
        """The variable's own law, or None."""
        if variable not in self.laws and (holder := self.holder(variable)):
            self.laws[variable] = holder.marginal(variable)
        return self.laws.get(variable)

    def is_fixed(self, variable: Variable) -> bool:
        return variable.complete and (self.fit is not None or not self.densities(variable))

    def ancestry(self, variables: Iterable[Variable]) -> list[Variable]:
        """The uncertain variables that those depend on, themselves included, parents first."""
        waiting, parents = list(variables), dict[Variable, list[Variable]]()
        while waiting:
            if (variable := waiting.pop()) not in parents and not self.is_fixed(variable):
                settled = variable in self.laws or self.holder(variable)
                parents[variable] = [] if settled else [p for p in self.parents(variable) if not self.is_fixed(p)]
                waiting += parents[variable]
        return list(TopologicalSorter(parents).static_order())

    def sources(self, variables: Iterable[Variable]) -> set[Any]:
        """Variables whose sources do not meet are independent."""
        found = ((variable, self.holder(variable)) for variable in self.ancestry(variables))
        return {holder.qfactor(x) if holder and holder.is_joint(x) else x for x, holder in found}

    # Drawing

    def draw(self, variables: Iterable[Variable], n: int, rng: np.random.Generator, mirrored: bool = False) -> Draws:
        """Joint draws (n, *plates, *shape) of the variables' ancestry. `mirrored` negates all Gaussian noise."""
        noise, draws = _Mirror(rng.bit_generator) if mirrored else rng, Draws()
        ancestry = self.ancestry(variables)
        require_room(n, ancestry)
        for variable in (x for x in ancestry if x not in draws):
            own, holder = noise if isinstance(variable.family, Gaussian) else rng, self.holder(variable)
            if holder and holder.is_joint(variable):
                draws |= holder.draw(variable, n, rng, noise)
            elif (law := self.law(variable)) is not None:
                draws[variable] = drawn(law, variable.plates, n, own)
            else:
                draws[variable] = self.simulate(variable, draws, n, own, keep_seen=self.fit is not None)
        return draws

    def simulate(self, variable: Variable, draws: Draws, n: int, rng: np.random.Generator, keep_seen: bool) -> Any:
        """Draws of a variable from its density, given draws of its parents."""
        densities = self.densities(variable)
        undirected = [x for x in self.model.factors_of(self.model[variable.name]) if x.factor.undirected]
        if not densities or (undirected and isinstance(variable.family, Discrete) and not variable.complete):
            why = f"is tied by the undirected factor {undirected[0].name!r}" if undirected else "has no density"
            raise ModelError(f"{variable.name!r} {why}, so it cannot be simulated. Fit the model, and sample from q.")
        seen = variable.with_gaps if variable.observed is not None and self.fit is not None else None
        if densities[0].steps and not self.is_fixed(variable) and variable not in draws:
            return paths(variable, densities, draws, n, rng, seen)
        values, *later = (
            drawn(given_seen(law, seen[None]) if seen is not None and variable.shape else law, variable.plates, n, rng)
            for law in (conditional(node, draws) for node in densities)
        )
        values = np.where(first_steps(densities), values, *later) if later else values
        return np.where(np.isnan(seen), values, seen) if keep_seen and seen is not None else values


class Batches:
    """Draws of some variables, enough to average the factors or expressions `averaged` over.

    It yields a count and that many draws, the same each time. Mirrored pairs cancel the Gaussians' linear error.
    """

    def __init__(self, scene: Scene, averaged: list[Any], variables: list[Variable], fewest: int = _FEWEST) -> None:
        ancestry = scene.ancestry(variables)
        simulated = [x for one in ancestry if scene.law(one) is None for x in scene.densities(one)]
        parts = [part for x in averaged + simulated for part in (*getattr(x, "variables", ()), *x.walk())]
        width = max([1, *map(entries, ancestry + parts)])
        self._mirrors = (False, True) if any(isinstance(x.family, Gaussian) for x in ancestry) else (False,)
        count = int(scene.count or np.clip(_CHUNK // width, fewest, _MOST)) if ancestry else 1
        each = -(-count // len(self._mirrors))
        self.count, self._scene, self._variables = each * len(self._mirrors), scene, variables
        self.sizes = [part.stop - part.start for part in split(each, -(-self.count * width // _CHUNK))]
        self._seeds = generator(scene.seed).integers(2**63, size=len(self.sizes))

    def __iter__(self) -> Iterator[tuple[int, Draws]]:
        for size, seed in zip(self.sizes, self._seeds):
            sides = [self._scene.draw(self._variables, size, np.random.default_rng(seed), x) for x in self._mirrors]
            yield len(sides) * size, {x: np.concatenate([side[x] for side in sides]) for x in sides[0]}


class _Mirror(np.random.Generator):
    def standard_normal(self, *arguments: Any, **options: Any) -> Any:
        return -super().standard_normal(*arguments, **options)


def entries(node: Any) -> int:
    """How many numbers one value of a variable or an expression holds, across its plates."""
    return math.prod(sizes(node.plates) + node.shape)


def require_room(n: int, drawn: Iterable[Any]) -> None:
    require_memory(2 * int(n) * sum(map(entries, drawn)), f"a sample of {n:,}")


def parents_of(nodes: Iterable[FactorNode], but: Variable | None = None) -> list[Variable]:
    return list(dict.fromkeys(parent for node in nodes for parent in node.parents if parent is not but))


def first_steps(densities: list[FactorNode]) -> np.ndarray:
    """Where the first of a chain's two densities applies, (time, *value) with length 1 along the value."""
    first: Any = densities[0]
    return first.mask.reshape(-1, *(1,) * len(first.out.shape)) > 0
