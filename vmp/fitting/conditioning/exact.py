"""The exact joint density of a model of a few continuous unknowns, in batches of points that suit a sampler."""

import math
from typing import Any, Self

import numpy as np
from scipy import linalg

from ...families import Correlation, Gaussian, Wishart
from ...families.base import with_ndim
from ...graph.data.rebind import Rebound, given_values
from ...graph.evaluate import along, evaluate
from ...graph.expressions import Indexed, Opaque, PlateSum
from ...graph.factor import subspace_of, traits_of
from ...graph.groups import FACTORIZED
from ...graph.nodes import Data, FactorNode, Variable, sizes
from ...graph.plates import Plate
from ...graph.traits import PRECISION_POWERS
from ...kernels.equal_rows import equal_rows
from ...posterior.beliefs import entries
from ...posterior.conditioned.coordinates import Space, coordinates_for
from ...posterior.prediction.gates import is_gate, lone_gate, used_up
from ...posterior.prediction.log_factors import LogFactors
from ...posterior.prediction.query import Query
from ...posterior.prediction.score import Elements
from ...posterior.trust.importance import fitted_factors
from ..fit import Fit
from ..starts.gates import states_of

MOST_UNKNOWNS, MOST_STATES = 40, 4  # numbers; and states of a row's choice
_MANY_ROWS = 256


class Exact:
    """Of a fit's continuous `variables`, with the `gate` of each row summed out. One point costs `rows` evaluations.

    Its points are those of a `space`, but that a Gaussian with a learned spread is in units of a power of that spread.
    The power is near 1 where the data say little, which straightens the funnel (Papaspiliopoulos and others, 2007).
    A constrained field has only the coordinates of its subspace.
    """

    def __init__(self, fit: Fit, variables: list[Variable], gate: Variable | None) -> None:
        self.fit, self._variables, self.gate = fit, variables, gate
        self.space = Space([own for x in variables if (own := coordinates_for(x, fit.graph.densities(x)))])
        nodes = [_on_distinct_rows(fit, node) for node in fitted_factors(fit)]
        self.rows = sum(math.prod(sizes(x.plates) + getattr(x.out, "shape", ())) for x in nodes)
        self.rows *= 1 if gate is None else states_of(gate)
        self._log_factors = LogFactors(nodes, gate, Elements(None, nodes, []))
        self._powers, self._bases = dict[Variable, Any](), dict[Variable, np.ndarray]()

    @classmethod
    def of(cls, fit: Fit) -> Self | None:
        """None if the unknowns are many, or if q has what only it can draw, such as a chain."""
        graph, query = fit.graph, Query(fit.graph, fit)
        latent = [x for x in graph.variables if query.posterior_of(x)]
        gates, variables = list(filter(is_gate, latent)), [x for x in latent if not is_gate(x)]
        if not 0 < sum(map(entries, variables)) <= MOST_UNKNOWNS or not all(map(entries, variables)):
            return None
        gate = lone_gate(graph.factors_of(gates[0]), gates) if gates else None
        if gates and (gate is None or states_of(gate) > MOST_STATES):
            return None
        if any(node.steps or node.factor.field() for node in graph.factors):
            return None
        for x in variables:
            plain = x.observed is None and coordinates_for(x) and not isinstance(x.family, Wishart | Correlation)
            counted = any(plate.counts is not None for plate in x.plates)
            if not plain or counted or graph.groups.declared().kind_of(x) == FACTORIZED:
                return None
        return cls(fit, variables, gate)

    @property
    def logs(self) -> np.ndarray:
        """Which coordinates of a point are logs of positive numbers."""
        return np.repeat([x.positive.any() for x in self.space.parts], [self._size(k) for k in self._variables])

    @property
    def names(self) -> np.ndarray:
        """The variable of each coordinate."""
        return np.repeat([x.name for x in self._variables], list(map(self._size, self._variables)))

    def _size(self, variable: Variable) -> int:
        own = self.space.parts[self._variables.index(variable)]
        return len(self._bases[variable]) if variable in self._bases else own.size

    def _values(self, coordinates: np.ndarray) -> dict[Variable, np.ndarray]:
        return dict(zip(self._variables, self.space.values(coordinates).values()))

    def _prior(self, variable: Variable, values: dict[Variable, np.ndarray]) -> tuple[np.ndarray, np.ndarray] | None:
        """The means and the log sds (n, size) of a Gaussian whose spread is learned."""
        if not isinstance(variable.family, Gaussian) or len(densities := self.fit.graph.densities(variable)) != 1:
            return None
        factor: Any = densities[0].factor
        if factor.ties_elements:
            mean, spread = None, next(((x, x) for x in factor.arguments if x in PRECISION_POWERS), None)
        else:
            mean, spread = (traits := traits_of(densities[0])).mean, None if traits.correlated else traits.spread
        if (
            not spread
            or spread[1] not in PRECISION_POWERS
            or values.keys().isdisjoint(factor.arguments[spread[0]].walk())
        ):
            return None
        if self.gate in densities[0].variables:
            return None

        def flat(port: str) -> np.ndarray:
            argument, shape = factor.arguments[port], values[variable].shape
            array = along(evaluate(argument, values), argument.plates, variable.plates)
            return np.broadcast_to(with_ndim(array, len(shape)), shape).reshape(shape[0], -1)

        return flat(mean) if mean else np.zeros(()), np.log(flat(spread[0])) * PRECISION_POWERS[spread[1]] / -2

    def in_space(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same points (n, d) in the space's coordinates, and the log Jacobians (n,)."""
        blocks = np.split(points, np.cumsum(list(map(self._size, self._variables)))[:-1], 1)
        found = np.hstack([z @ self._bases[x] if x in self._bases else z for x, z in zip(self._variables, blocks)])
        logs = np.zeros(len(points))
        for variable, span in zip(self._variables, self.space.spans):
            if variable in self._powers and (prior := self._prior(variable, self._values(found))):
                found[:, span] = prior[0] + found[:, span] * np.exp(scales := self._powers[variable] * prior[1])
                logs += scales.mean(1) * self._size(variable)
        return found, logs

    def drawn(self, count: int, rng: np.random.Generator, from_prior: bool = False) -> np.ndarray:
        """Points from q, or from the prior. The first, which must be q's, set the coordinates."""
        graph = self.fit.graph
        values = Query(graph, None if from_prior else self.fit).uncorrected().draw(self._variables, count, rng)
        blocks = []
        for variable, own in zip(self._variables, self.space.parts):
            block, is_held = own.of(values[variable]), bool(subspace_of(graph.densities(variable)))
            if prior := self._prior(variable, values):
                shares = (block.std(0) / np.exp(prior[1].mean(0))).clip(0, 1)
                power = self._powers.setdefault(variable, np.median(shares) if is_held else shares)
                block = (block - prior[0]) / np.exp(power * prior[1])
            if is_held and variable not in self._bases:
                self._bases[variable] = linalg.orth(block.T, 1e-7).T
            blocks.append(block @ self._bases[variable].T if is_held else block)
        points = np.hstack(blocks)
        return points[np.isfinite(points).all(1)]

    def log_joint(self, coordinates: np.ndarray) -> np.ndarray:
        """Of the data and the values at some of the space's coordinates."""
        return self._log_factors(self._values(coordinates))[:, 0]

    def log_density(self, points: np.ndarray) -> np.ndarray:
        points, logs = self.in_space(points)
        logs += self.log_joint(points)
        return np.nan_to_num(logs + self.space.log_jacobian(points), nan=-np.inf, posinf=-np.inf, neginf=-np.inf)


def _on_distinct_rows(fit: Fit, node: FactorNode) -> FactorNode:
    """With equal rows counted, as categorical covariates make many."""
    if len(node.plates) != 1 or (plate := node.plates[0]).size < _MANY_ROWS or node.mask is not None:
        return node
    parts = [*node.walk(), *node.variables]
    if any(isinstance(x, Opaque) or (isinstance(x, Indexed | PlateSum) and plate in used_up(x)) for x in parts):
        return node
    leaves: list[Any] = list(dict.fromkeys(x for x in parts if not x.children and plate in x.plates))
    named = all(isinstance(x, Data | Variable) and fit.graph.nodes.get(x.name) is x for x in leaves)
    if not named or any(x.plates != (plate,) or (isinstance(x, Variable) and not x.complete) for x in leaves):
        return node
    arrays = {x.name: given_values(x) for x in leaves}
    coded = [x if x.dtype.kind in "biuf" else np.unique(x.astype(str), return_inverse=True)[1] for x in arrays.values()]
    if not (coded and (found := equal_rows(coded))):
        return node
    keys, firsts = found
    data = {name: x[firsts] for name, x in arrays.items()}
    return Rebound(fit.graph, data | {plate.name: Plate(len(firsts), np.bincount(keys, plate.counts))})[node]
