"""What is known about each variable when a question is asked, and joint draws that follow from it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from graphlib import TopologicalSorter
from typing import Any

import numpy as np

from ...errors import ModelError, about
from ...families import Gaussian
from ...families.categorical import Discrete
from ...graph.expressions import Expression, Indexed
from ...graph.factor_graph import FactorGraph
from ...graph.nodes import FactorNode, Variable, sizes
from ...graph.plates import Plate
from ...graph.rebind import Rebound
from ...graph.validate import check_values
from ...kernels.threads import split
from .conditional import Known, conditional, restated
from .densities import given_seen
from .posterior import Draws, Posterior

_CHUNK = 2**22  # entries of the largest array that one batch of draws makes
_FEWEST, _MOST = 1000, 40_000  # draws behind an answer that has no closed form


class Scene:
    """A model, perhaps on new data. A variable is observed, has a law of its own, or follows from its parents.

    Laws come from the `fit`, from the `local` posterior of the new variables, or stand in `laws`.
    With no fit it is the prior, in which nothing that has a density is observed.
    """

    def __init__(self, graph: FactorGraph, fit: Any, data: Any = None, over: str | None = None) -> None:
        self.model, self.rebound = graph, Rebound(graph, {} if data is None else data, over)
        self.fit = fit
        self.local: Posterior | None = None
        self.laws: dict[Variable, Any] = {}
        self.replaced: dict[str, FactorNode] = {}  # the factors in use, by name

    # The graph

    def variable(self, name: Any) -> Variable:
        name = getattr(name, "name", name)
        if not isinstance(name, str) or not isinstance(self.model.nodes.get(name), Variable):
            names = [variable.name for variable in self.model.variables]
            raise ModelError(f"{name!r} is not a variable. The model's variables are {names[:20]}.")
        return self.rebound[self.model[name]]

    def is_new(self, variable: Variable) -> bool:
        return self.model.nodes.get(variable.name) is not variable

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
            if not self.is_new(variable) and variable.observed is None:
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
        return {holder.site(x) if holder and holder.is_joint(x) else x for x, holder in found}

    # Drawing

    def draw(self, variables: Iterable[Variable], n: int, rng: np.random.Generator, mirrored: bool = False) -> Draws:
        """Joint draws (n, *plates, *shape) of the variables' ancestry. `mirrored` negates all Gaussian noise."""
        noise, draws = _Mirror(rng.bit_generator) if mirrored else rng, Draws()
        for variable in self.ancestry(variables):
            if variable in draws:
                continue
            own, holder = noise if isinstance(variable.family, Gaussian) else rng, self.holder(variable)
            if holder and holder.is_joint(variable):
                draws |= holder.draw(variable, n, rng, noise)
            elif (law := self.law(variable)) is not None:
                draws[variable] = _drawn(law, variable, n, own)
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
        seen = with_gaps(variable) if variable.observed is not None and self.fit is not None else None
        if densities[0].steps and not self.is_fixed(variable) and variable not in draws:
            return _run_chain(variable, densities, draws, n, rng, seen)
        values = None
        for node in densities:
            law = conditional(node, draws)
            drawn = _drawn(
                given_seen(law, seen[None]) if seen is not None and variable.shape else law, variable, n, rng
            )
            mask = None if node.mask is None else node.mask.reshape(-1, *(1,) * len(variable.shape))
            values = drawn if values is None else np.where(mask, drawn, values)  # type: ignore[arg-type]
        return np.where(np.isnan(seen), values, seen) if keep_seen and seen is not None else values  # type: ignore

    def batches(
        self, nodes: list[FactorNode], variables: list[Variable], count: int | None, seed: Any, more: Any = ()
    ) -> "Batches":
        """Enough draws of the variables to average the factors, or `more` expressions, over."""
        ancestry = self.ancestry(variables)
        simulated = [x for one in ancestry if self.law(one) is None for x in self.densities(one)]
        parts = [part for node in nodes + simulated for x in node.factor.arguments.values() for part in x.walk()]
        parts += [node.out for node in nodes + simulated if node.out is not None]
        parts += [*ancestry, *(part for expression in more for part in expression.walk())]
        width = max((math.prod(sizes(part.plates) + part.shape) for part in parts), default=1)
        return Batches(self, variables, width, count if ancestry else 2, seed)


class Batches:
    """Yields a count and that many draws, the same each time. Mirrored pairs cancel their linear error."""

    def __init__(self, scene: Scene, variables: list[Variable], width: int, count: int | None, seed: Any) -> None:
        if count is not None and (not isinstance(count, int | np.integer) or count < 1):
            raise ModelError(f"draws must be a positive whole number, and is {count!r}.")
        pairs = ((count or int(np.clip(_CHUNK // max(width, 1), _FEWEST, _MOST))) + 1) // 2
        self.count, self._scene, self._variables = 2 * pairs, scene, variables
        self._sizes = [part.stop - part.start for part in split(pairs, -(-2 * pairs * width // _CHUNK))]
        self._seeds = np.random.default_rng(seed).integers(2**63, size=len(self._sizes))

    def __len__(self) -> int:
        return len(self._sizes)

    def __iter__(self) -> Iterator[tuple[int, Draws]]:
        for size, seed in zip(self._sizes, self._seeds):
            a, b = (self._scene.draw(self._variables, size, np.random.default_rng(seed), x) for x in (False, True))
            yield 2 * size, {variable: np.concatenate([a[variable], b[variable]]) for variable in a}


class _Mirror(np.random.Generator):
    def standard_normal(self, *arguments: Any, **options: Any) -> Any:
        return -super().standard_normal(*arguments, **options)


def parents_of(nodes: Iterable[FactorNode], but: Variable | None = None) -> list[Variable]:
    return list(dict.fromkeys(parent for node in nodes for parent in node.parents if parent is not but))


def with_gaps(variable: Variable) -> np.ndarray:
    """What was observed, with NaN where missing."""
    return variable.numbers if variable.missing is None else np.where(variable.missing, np.nan, variable.numbers)


def _drawn(law: Any, variable: Variable, n: int, rng: np.random.Generator) -> np.ndarray:
    with np.errstate(all="ignore"):
        values = law.draw(rng, (n, *sizes(variable.plates), *variable.shape))
    # A vague Gamma's draws underflow, and a precision of exactly 0 has no density.
    return np.maximum(values, 1e-300) if "log" in variable.family.base else values


def _run_chain(
    chain: Variable, densities: list[FactorNode], draws: Mapping[Variable, np.ndarray], n: int, rng: Any, seen: Any
) -> np.ndarray:
    """One step at a time, in every sequence at once. Entries that are `seen` keep their values."""
    time, axis = chain.plates[-1], len(chain.plates)
    sequence = Plate(len(time.starts) - 1, name="sequence")
    now = Known(time.starts[:-1].copy(), (sequence,))
    first, later = (restated(x, (*chain.plates[:-1], sequence), lambda e: _at(e, time, now)) for x in densities)
    whole = isinstance(chain.family, Discrete)
    values = np.zeros((n, *sizes(chain.plates), *chain.shape), dtype=np.intp if whole else float)
    lengths = np.diff(time.starts)
    for step in range(lengths.max(initial=0)):
        node, running = later if step else first, np.flatnonzero(step < lengths)
        now.values = time.starts[:-1] + np.minimum(step, lengths - 1)
        known = None if seen is None else seen.take(now.values, axis - 1)
        if known is not None and not np.isnan(known).any():
            drawn = known[None]
        else:
            drawn = _drawn(conditional(node, {**draws, chain: values}), node.out, n, rng)  # type: ignore[arg-type]
            drawn = drawn if known is None else np.where(np.isnan(known), drawn, known)
        values[(slice(None),) * axis + (now.values[running],)] = drawn.take(running, axis)
    return values


def _at(expression: Expression, plate: Plate, rows: Known) -> Expression:
    """The expression at some positions of a plate, at a cost that follows their number."""
    if plate not in expression.plates:
        return expression
    if not expression.children:
        return Indexed((expression, rows), (plate,))
    whole = isinstance(expression, Indexed) and plate in expression.used
    children = tuple(x if whole and i == 0 else _at(x, plate, rows) for i, x in enumerate(expression.children))
    return expression.with_children(*children)
