"""Prediction past the end of every sequence.

Each sequence is continued by a new one, whose first step is the last fitted one. That step is then cut off.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import DataError, ModelError, about
from ...factors import Categorical, MultivariateNormal, Normal
from ...families import Family, Gaussian
from ...families.base import Belief, scipy_stats
from ...families.categorical import Discrete
from ...families.domains import REAL
from ...families.spliced import Taken
from ...families.student import Student
from ...graph.data.arrays import as_array, require_memory
from ...graph.data.new_data import future
from ...graph.data.tables import read
from ...graph.expressions import Expression, Indexed
from ...graph.factor import Distribution, Factor
from ...graph.groups import DISCRETE
from ...graph.nodes import Data, FactorNode, Variable, sizes
from ...graph.plates import Plate
from ...graph.port import Port
from ...options import require_count
from ..expressions import defined_in
from ..marginal import Marginal
from .conditional import Known
from .local import conditioned
from .predict import Prediction, predictive, suited
from .query import Query


class Forecast(Marginal):
    """Along time, it holds the steps of the first sequence, then those of the second, and so on."""

    def __init__(self, whole: Marginal, time: Plate, ahead: Plate) -> None:
        self._axis, self._later = whole.plates.index(time), np.delete(np.arange(time.size), time.starts[:-1])
        self._whole, distribution = whole, whole.distribution
        if isinstance(distribution, Belief | Student) and not hasattr(distribution, "pairwise"):
            distribution = distribution.map(lambda array: array.take(self._later, self._axis))
        else:
            distribution = Taken(whole.family, distribution, sizes(whole.plates), self._axis, self._later)
        super().__init__(
            whole.name, tuple(ahead if x is time else x for x in whole.plates), distribution, whole._labelled
        )

    def sample(self, n: int = 1, seed: Any = None) -> np.ndarray:
        """Whole paths, (n, *plates, *value)."""
        return self._whole.sample(n, seed).take(self._later, 1 + self._axis)

    def _title(self) -> str:
        return f"predictive({self.name})"


def forecast(fit: Any, name: Any, steps: int, data: Any, draws: int | None, seed: Any) -> Forecast:
    require_count("steps", steps)
    graph = fit.graph
    old = graph[name] if graph.defines(name) else Query(graph, fit).variable(name)
    firsts = [node for node in graph.factors if node.steps == "first" and node.plates[-1] in old.plates]
    if len({node.plates[-1] for node in firsts}) != 1:
        raise ModelError(
            f"{old.name!r} must lie on exactly one plate that a chain runs along. For new rows that do not "
            "continue a sequence, use fit.predict."
        )
    time = firsts[0].plates[-1]
    require_memory(8 * (len(time.starts) - 1) * int(steps), f"a forecast of {steps:,} steps")
    ahead, data = future(graph, time, steps, {} if data is None else data)
    extended = _extended(graph, time, steps, data)
    has_evidence = any(isinstance(graph[key], Variable) for key in extended)
    for chain in (node.out for node in firsts if node.out.observed is not None and has_evidence):
        extended[chain.name] = _continued(chain, extended.get(chain.name), steps)
    query = Query(graph, fit, extended, draws, seed)
    if strays := [plate.name for plate in query.rebound.new_plates if plate is not time]:
        raise DataError(f"a forecast continues the fitted sequences, so the plate {strays[0]!r} cannot change.")
    starts = (
        FactorNode(node.name, _start(query, node.out, chain, has_evidence), chain.plates, chain, "first")
        for node in firsts
        if (chain := query.rebound[node.out]).observed is None
    )
    query = query.with_factors(starts)
    if graph.defines(name):
        return Forecast(defined_in(query, name), query.rebound[time], ahead)
    query = suited(conditioned(query, target := query.variable(name)), target)
    return Forecast(Prediction(query, target, predictive(query, target)), query.rebound[time], ahead)


def _extended(graph: Any, time: Plate, steps: int, data: Any) -> dict[str, Any]:
    """The data, with a stand-in for the last fitted step before each sequence's future."""
    sequences = len(time.starts) - 1
    rows = (steps * np.arange(sequences)[:, None] + np.maximum(np.arange(-1, steps), 0)).ravel()
    extended: dict[str, Any] = {}
    for name in data:
        node, extended[name] = graph.nodes.get(name), data[name]
        if time in getattr(node, "plates", ()):
            with about(name):
                values = as_array(data[name])
                axis = node.plates.index(time)
                if values.shape[axis : axis + 1] != (sequences * steps,):
                    raise DataError(
                        f"it has shape {values.shape}, and needs {sequences * steps} along {time.name!r}: "
                        f"{steps} steps for each of {sequences} sequences, laid end to end."
                    )
            values = values.take(rows, axis)
            if isinstance(node, Variable):  # its values may be labels
                values = values.astype(float if values.dtype.kind in "biuf" else object)
                values[(slice(None),) * axis + (slice(None, None, steps + 1),)] = np.nan
            extended[name] = replace(read(data[name]), values=values) if isinstance(node, Data) else values
    return extended | {time.name: Plate(len(rows), lengths=[steps + 1] * sequences)}


def _continued(chain: Variable, future: np.ndarray | None, steps: int) -> np.ndarray:
    """An observed chain's last values, each followed by what is known of its future."""
    axis = len(chain.plates) - 1
    last = chain.with_gaps.take(chain.plates[-1].starts[1:] - 1, axis)
    if np.isnan(last).any():
        raise DataError(f"{chain.name!r} is missing at the end of a sequence. Add the future to the data, and fit.")
    values = np.full_like(last.repeat(steps + 1, axis), np.nan) if future is None else future
    values[(slice(None),) * axis + (slice(None, None, steps + 1),)] = last
    return values


def _start(query: Query, old: Variable, chain: Variable, has_evidence: bool) -> Factor:
    """The density of a continuation's first step: q of the last fitted step."""
    time, posterior = old.plates[-1], query.posterior_of(old)
    last = np.repeat(time.starts[1:] - 1, np.diff(chain.plates[-1].starts))

    def known(array: np.ndarray) -> Known:
        return Known(array.take(last, len(old.plates) - 1), chain.plates)

    distribution: Any = posterior and query.marginal(old).expanded(sizes(old.plates))
    if isinstance(old.family, Discrete) and not old.shape:
        if posterior and query.model.groups.kind_of(old) == DISCRETE and not has_evidence:
            state = Indexed((old, Known(last, chain.plates[-1:])), (time,))  # drawn with the rest of its tree
            return Categorical(Known(np.eye(old.family.states), ())[..., state])
        return Categorical(
            known(old.family.statistics["onehot"](old.numbers) if distribution is None else distribution.probs)
        )
    alone = (
        old.observed is None and posterior is not None and (has_evidence or len(posterior.qfactor(old).variables) == 1)
    )
    if alone and isinstance(old.family, Gaussian) and len(old.shape) < 2:
        mean = known(distribution.mean)
        return (
            MultivariateNormal(mean, cov=known(distribution.cov))
            if old.shape
            else Normal(mean, variance=known(distribution.var))
        )
    if has_evidence:
        raise ModelError(f"a forecast of the chain {old.name!r} cannot take observations. Add them, and fit again.")
    return _Carried(value=Indexed((old, Known(last, chain.plates[-1:])), (time,)))


class _Carried(Distribution):
    """All its mass is on `value`, so a draw of the fitted chain carries on with all that it is joint with."""

    ports = {"value": Port(REAL)}

    @property
    def family(self) -> Family:
        return Gaussian(self.shape)

    def log_density(self, x: Expression, value: Expression) -> Expression:
        raise ModelError("a point mass has no density.")

    def to_scipy(self, value: np.ndarray) -> Any:
        return scipy_stats().uniform(value, np.finfo(float).tiny)
