"""A weighted sum of fits, read as one posterior."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ...errors import ModelError
from ...families.averaged import Averaged, averaged
from ...families.derived import Probabilities
from ...families.mixture import log_sum
from ...families.partly_observed import PartlyObserved
from ...families.reshaped import Reshaped
from ...graph.factor_graph import FactorGraph
from ...graph.groups import PREDICTIVE
from ...graph.nodes import Variable
from ...options import generator, require_count
from ..beliefs import Draws, entries
from ..marginal import Marginal
from ..prediction.query import Portion, Query, require_room
from .cloud import Cloud

_FEW = 4  # parts, which each get all the draws that an answer asks for
_FEWEST = 32  # draws that one of many parts gets of a given count

Sampler = Callable[[int, np.random.Generator], np.ndarray]


class MixedMarginal(Marginal):
    """A marginal whose samples are joint across its elements, which share one part of the mixture."""

    def __init__(self, like: Any, distribution: Any, sampler: Sampler, labelled: Any, title: str = "") -> None:
        if isinstance(distribution, Averaged):
            distribution = replace(distribution, sampler=sampler)
        elif isinstance(distribution, PartlyObserved) and isinstance(distribution.belief, Averaged):
            distribution = replace(distribution, belief=replace(distribution.belief, sampler=sampler))
        super().__init__(like.name, like.plates, distribution, labelled)
        self._sampler, self._own_title = sampler, title

    def sample(self, n: int = 1, seed: Any = None) -> np.ndarray:
        """(n, *plates, *value)."""
        require_count("n", n, 0)
        require_room(n, [Variable(self.name, self.family, self.plates)])
        return self._sampler(n, generator(seed)) if n else np.zeros((0, *self.shape))

    def _optional(self, name: str) -> Any:
        if name == "pairwise" and isinstance(self.distribution, Averaged) and self.plates:
            return self.distribution.pairwise_along(self.plates[-1].previous)
        return super()._optional(name)

    def _title(self) -> str:
        return self._own_title or f"{super()._title()}, conditioned"


def _gathered(choices: np.ndarray, draw: Callable[[int, int], Mapping[Any, np.ndarray]]) -> dict[Any, np.ndarray]:
    """Arrays whose rows come from the parts that `choices` names. `draw(part, count)` makes a part's."""
    found: dict[Any, np.ndarray] = {}
    for part in np.unique(choices):
        rows = np.flatnonzero(choices == part)
        for key, values in draw(part, len(rows)).items():
            if key not in found:
                found[key] = np.empty((len(choices), *values.shape[1:]), values.dtype)
            found[key][rows] = values
    return found


class FitMixture:
    """q(theta) q(rest | theta). Each of `parts` is a fit of the model in which theta is observed.

    A continuous theta has a `cloud`. A discrete one has `states`, (parts, *shape) by name. A part lacks the variables
    that do not exist in its state, and such a variable is read given that it exists.
    A Gaussian may have truer marginals than its parts give it, which are in `shapes` as `Reshaped.sums`.
    """

    def __init__(
        self,
        graph: FactorGraph,
        parts: Sequence[Any],
        log_weights: np.ndarray,
        cloud: Cloud | None = None,
        states: Mapping[str, np.ndarray] | None = None,
        shapes: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self.shapes = dict(shapes or {})
        self.graph, self.parts, self.cloud, self.states = graph, parts, cloud, dict(states or {})
        self.log_weights = log_weights - log_sum(log_weights)
        self.weights = np.exp(self.log_weights)
        self.names = cloud.names if cloud else list(self.states)

    @cached_property
    def cache(self) -> dict[Any, Any]:
        return {}

    @cached_property
    def is_sampled(self) -> bool:
        """Whether the cloud has every continuous variable that was fitted. The parts are then mere points of it."""
        graph = self.graph
        latent = (x for x in graph.variables if x.observed is None and graph.groups.kind_of(x) != PREDICTIVE)
        return self.cloud is not None and all(x.is_discrete or x.name in self.names for x in latent)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("cache", "_leaves")}

    def _holding(self, name: str) -> tuple[np.ndarray, list[Any]]:
        """The parts in which a node exists, and their weights given that."""
        logs = self.log_weights
        if self.graph.conditions and any(name in leaf.graph for _, _, leaf in self._leaves):
            logs = np.full(len(self.parts), -np.inf)
            for k, log, _ in (x for x in self._leaves if name in x[2].graph):
                logs[k] = np.logaddexp(logs[k], log)
        weights = np.exp(logs - log_sum(logs))
        return weights[weights > 1e-12], [part for part, weight in zip(self.parts, weights) if weight > 1e-12]

    @cached_property
    def _leaves(self) -> list[tuple[int, float, Any]]:
        """The fits that have no submodels of their own, each after the number of its part and its log weight."""
        leaves = []
        for k, part in enumerate(self.parts):
            own = part.mixture._leaves if self.states and part.graph.conditions else [(0, 0.0, part)]
            leaves += [(k, self.log_weights[k] + log, leaf) for _, log, leaf in own]
        return leaves

    # As a `Posterior`, in which all variables are joint

    @property
    def batching(self) -> Any:
        return self

    @property
    def original(self) -> FactorGraph:
        return self.graph

    def __contains__(self, variable: Variable) -> bool:
        return variable.name in self.names or variable.name in self._holding(variable.name)[1][0]

    def is_joint(self, variable: Variable) -> bool:
        return True

    def qfactor(self, variable: Variable) -> Any:
        return self

    def marginal(self, variable: Variable) -> Any:
        if (name := variable.name) not in self.cache:
            if name in self.states:
                onehot = variable.family.statistics["onehot"](self.states[name])
                probs = np.tensordot(self.weights, onehot, 1)  # a sure state's may round to just under 1
                self.cache[name] = Probabilities(variable.family, probs / probs.sum(-1, keepdims=True))
            elif self.cloud and name in self.names:
                self.cache[name] = self.cloud.marginal(variable)
            else:
                weights, parts = self._holding(name)
                self.cache[name] = averaged(weights, [part[name].distribution for part in parts])
                if name in self.shapes:
                    self.cache[name] = Reshaped(variable.family, self.cache[name], self.shapes[name])
        return self.cache[name]

    def draw_size(self, variables: Sequence[Variable]) -> int:
        return sum(map(entries, variables))

    def draw(
        self, variables: Sequence[Variable], n: int, rng: np.random.Generator, noise: Any, at_parts: bool = False
    ) -> Draws:
        """A draw of theta goes with the nearest parts' draws of the rest; or, `at_parts`, is that part's own value."""
        if self.cloud:
            drawn, choices = self.cloud.draw(n, rng, blurred=not self.is_sampled)
            if at_parts and not self.is_sampled:
                drawn = self.cloud.space.values(self.cloud.points[choices])
        else:
            drawn, choices = {}, rng.choice(len(self._leaves), n, p=np.exp([log for _, log, _ in self._leaves]))

        def from_part(position: int, count: int) -> dict[str, np.ndarray]:
            part = self._leaves[position][2]
            own = [part.graph[name] for name in names if name in part.graph]
            found = Query(part.graph, part).draw(own, count, rng, mirrored=noise is not rng)
            found |= {x: np.broadcast_to(x.observed, (count, *x.observed.shape)) for x in own if x.complete}
            absent = (self.graph[name] for name in names if name not in part.graph)
            return {x.name: found[x] for x in own} | {x.name: self._given_it_exists(x, count, rng) for x in absent}

        if names := [variable.name for variable in variables if variable.name not in drawn]:
            drawn |= _gathered(choices, from_part)
            drawn |= {x: self.marginal(self.graph[x]).moved(drawn[x]) for x in names if x in self.shapes}
        return {variable: drawn[variable.name] for variable in variables}

    def _given_it_exists(self, variable: Variable, n: int, rng: np.random.Generator) -> np.ndarray:
        weights, parts = self._holding(variable.name)
        return _sampler(weights, [part[variable.name] for part in parts])(n, rng)

    # Answers

    def __getitem__(self, variable: Variable) -> Marginal:
        def sampler(n: int, rng: np.random.Generator) -> np.ndarray:
            return self.draw([variable], n, rng, rng)[variable]

        return MixedMarginal(variable, self.marginal(variable), sampler, variable)

    def _shared(self, weights: np.ndarray, draws: int | None, seed: Any) -> list[dict[str, Any]]:
        """Each part's `draws` and `seed`."""
        if draws is not None and not isinstance(draws, Portion):
            require_count("draws", draws)
        counts: list[Any] = [draws] * len(weights)
        if len(weights) > _FEW and (draws is None or isinstance(draws, Portion)):
            counts = [Portion(x * (draws or 1.0)) for x in weights]
        elif len(weights) > _FEW:
            counts = [max(_FEWEST, int(x * draws)) for x in weights]
        return [{"draws": n, "seed": int(x)} for n, x in zip(counts, generator(seed).integers(2**63, size=len(counts)))]

    def predictive(self, name: Any, ask: Callable[..., Marginal], draws: int | None, seed: Any) -> Marginal:
        """The average of `ask(part, draws=, seed=)`."""
        weights, parts = self._holding(getattr(name, "name", name))
        found = [ask(part, **options) for part, options in zip(parts, self._shared(weights, draws, seed))]
        first, distribution = found[0], averaged(weights, [one.distribution for one in found])
        return MixedMarginal(first, distribution, _sampler(weights, found), first._labelled, first._title())

    def score(self, data: Any, over: Any, draws: int | None, seed: Any) -> Any:
        kept = np.flatnonzero(self.weights > 1e-12).tolist()
        scores = [
            self.log_weights[k] + self.parts[k].score(self.known_to(self.parts[k], data), over, **options)
            for k, options in zip(kept, self._shared(self.weights[kept], draws, seed))
        ]
        if len(set(map(np.shape, scores))) > 1:
            raise ModelError(
                "the submodels divide the new data differently, as when a chain makes whole sequences the elements of "
                "only some. Score each on its own: observe the variable of g.when, and fit again."
            )
        return log_sum(np.array(scores))[()]

    def known_to(self, part: Any, data: Any) -> Any:
        """New data, less what belongs to the submodels of other states."""
        if self.cloud or not isinstance(data, Mapping):
            return data
        return {name: values for name, values in data.items() if name in part.graph or name not in self.graph}


def _sampler(weights: np.ndarray, marginals: Sequence[Marginal]) -> Sampler:
    def sample(n: int, rng: np.random.Generator) -> np.ndarray:
        choices = rng.choice(len(weights), n, p=weights / weights.sum())
        return _gathered(choices, lambda part, count: {0: marginals[part].sample(count, rng)})[0]

    return sample
