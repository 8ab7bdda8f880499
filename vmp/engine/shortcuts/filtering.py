"""A graph that is one series under a linear Gaussian state-space model, given a few parameters."""

import math
from collections.abc import Container, Mapping
from typing import Any, Self

import numpy as np

from ...families import Gamma, Gaussian
from ...graph.evaluate import evaluate
from ...graph.expressions import Indexed
from ...graph.factor import traits_of
from ...graph.factor_graph import FactorGraph
from ...graph.groups import CHAIN
from ...graph.nodes import FactorNode, Variable
from ...graph.traits import PRECISION_POWERS
from ...graph.validate import unknowns_in
from ..qfactors.transitions import Step, affine_map, is_gaussian, steps_of

_MOST = 32  # numbers in all the parameters


class StateSpaceModel:
    """A latent vector `chain` with one observed number at each step, and `parameters` on no plate.

    Positive parameters set variances, and Gaussian ones the transition matrix. Nothing but the loadings varies in time.
    """

    def __init__(self, graph: FactorGraph, steps: list[Step], parameters: list[Variable]) -> None:
        self.chain, self.parameters, self._steps = steps[0].chain, parameters, steps
        self._priors = [node.log_density() for x in parameters for node in graph.densities(x)]
        self._coefficients = [x for x in parameters if isinstance(x.family, Gaussian)]

    @classmethod
    def of(cls, graph: FactorGraph, ranks: Container[int] = (1,)) -> Self | None:
        """None if the graph is anything else, or declares more of q than its chain. A state has one of the `ranks`."""
        groups = list(graph.groups.declared())
        if [group.kind for group in groups] != [CHAIN] or graph.conditions:
            return None
        (chain,), factors = groups[0].variables, graph.factors
        parameters = [x for x in graph.variables if x.observed is None and x is not chain]
        readers = [node for node in graph.factors_of(chain) if node.out is not chain]
        if len(chain.plates) != 1 or len(chain.shape) not in ranks or len(readers) != 1 or not len(chain.plates[0]):
            return None
        if not (0 < sum(math.prod(x.shape) for x in parameters) <= _MOST and (pair := steps_of(chain, graph))):
            return None
        if not _is_series(readers[0], graph, chain) or any(x.factor.message_rule or x.unloaded for x in factors):
            return None
        steps = [*pair, Step(readers[0])]
        own = {step.node for step in steps}
        if len(factors) != len(own) + len(parameters) or not all(_is_parameter(x, graph, own) for x in parameters):
            return None
        model = cls(graph, steps, parameters)
        return model if all(map(model._is_simple, steps)) and model._read() else None

    def _is_simple(self, step: Step) -> bool:
        in_mean, in_spread = set(unknowns_in(step.mean)), set(unknowns_in(step.spread))
        is_later = step.node.steps == "later"
        if (
            traits_of(step.node).correlated
            or step.spread.plates
            or not in_spread.isdisjoint([self.chain, *self._coefficients])
        ):
            return False
        indexed = [x for x in step.mean.walk() if isinstance(x, Indexed) and x.children[0] is self.chain]
        if any(not is_later or not hasattr(x.children[1], "along") for x in indexed):
            return False
        return in_mean <= {self.chain, *self._coefficients * is_later}

    def _read(self) -> bool:
        """Finds the matrices. False if `move` is not linear in the coefficients, or varies in time."""
        from ...kernels.chains.likelihood import Series

        first, later, seen = self._steps
        width = sum(math.prod(x.shape) for x in self._coefficients)
        trials = np.vstack(
            [np.zeros(width), np.eye(width), np.random.default_rng(0).normal(size=(min(width, 1), width))]
        )
        ends = np.cumsum([math.prod(x.shape) for x in self._coefficients])

        def mapped(step: Step, trial: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            values = {x: part.reshape(x.shape) for x, part in zip(self._coefficients, np.split(trial, ends))}
            return affine_map(step.mean, self.chain, step.node, step.chain.shape, lambda x: values.get(x, 0))

        moves, offsets = map(list, zip(*(mapped(later, trial) for trial in trials)))
        start, (loadings, level) = mapped(first, trials[0])[1], mapped(seen, trials[0])
        if any(len(x) > 1 for x in (start, *moves, *offsets)) or np.ptp(offsets, 0).any():
            return False
        self._move, self._slopes = moves[0][0], (np.array(moves) - moves[0])[1 : 1 + width, 0]
        values, time = seen.chain.with_gaps - level[:, 0], self.chain.plates[0]
        self.series = Series(time.starts, values, loadings[:, 0], start[0], offsets[0][0], np.zeros(self._move.shape))
        return np.allclose(self._move + np.tensordot(trials[-1], self._slopes, 1), moves[-1])

    @property
    def work(self) -> int:
        """About how many numbers a pass over the series touches."""
        return len(self.series.values) * (len(self._move) ** 2 + 20)

    def log_joint(self, named: Mapping[str, np.ndarray], steps: int | None = None) -> np.ndarray:
        """(n,): the log density of the parameters' values (n, *shape) and of the series, or its first `steps`."""
        logs = self.log_prior(named)
        if len(live := np.flatnonzero(logs > -1e90)):
            logs[live] += self.filtered({name: x[live] for name, x in named.items()}, self.series.head(steps)).logs
        return np.where(np.isfinite(logs) & (logs > -1e90), logs, -np.inf)

    def log_prior(self, named: Mapping[str, np.ndarray]) -> np.ndarray:
        values, count = {x: named[x.name] for x in self.parameters}, len(named[self.parameters[0].name])
        return sum((evaluate(x, values).reshape(count, -1).sum(1) for x in self._priors), np.zeros(count))

    def filtered(self, named: Mapping[str, np.ndarray], series: Any) -> Any:
        """A filter at each of the parameters' values. A series with a `first_cov` has that for its first state."""
        from ...kernels.chains.likelihood import filtered

        values, count = {x: named[x.name] for x in self.parameters}, len(named[self.parameters[0].name])
        first, later, noise = (_variances(step, values, count) for step in self._steps)
        coefficients = np.hstack([np.zeros((count, 0)), *(values[x].reshape(count, -1) for x in self._coefficients)])
        moves = self._move + np.tensordot(coefficients, self._slopes, 1)
        return filtered(series, moves, first * (not series.first_cov.any()), later, noise[:, 0])


def _variances(step: Step, values: Any, count: int) -> np.ndarray:
    """(count, size)."""
    power = -PRECISION_POWERS[traits_of(step.node).spread[1]]  # type: ignore[index]
    spreads = evaluate(step.spread, values)
    return np.broadcast_to(spreads.reshape(len(spreads), -1) ** power, (count, math.prod(step.chain.shape)))


def _is_series(node: FactorNode, graph: FactorGraph, chain: Variable) -> bool:
    out = node.out
    if out is None or out.observed is None or out.shape or out.plates != chain.plates:
        return False
    return graph.is_childless(node) and is_gaussian(node)


def _is_parameter(variable: Variable, graph: FactorGraph, steps: set[FactorNode]) -> bool:
    """Whether it has a prior of known arguments, and only the model's steps read it."""
    densities, factors = graph.densities(variable), graph.factors_of(variable)
    if variable.plates or not isinstance(variable.family, Gamma | Gaussian) or len(densities) != 1:
        return False
    return all(x.complete for x in densities[0].parents) and set(densities) < set(factors) <= {*densities, *steps}
