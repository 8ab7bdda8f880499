"""q as it stood at one moment, read in terms of the user's variables."""

from copy import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np

from ..engine.core import Core, State
from ..engine.program import Program
from ..engine.qfactors.implicit import ImplicitCategoricalQ
from ..engine.qfactors.scaled_gaussian import ScaledGaussianQ
from ..families.gaussian import FullGaussian
from ..families.scaled_gaussian import NormalWishart
from ..graph.batching import Batching
from ..graph.nodes import Variable, sizes
from ..kernels import special
from .densities import full_gaussian, log_density

Draws = dict[Variable, np.ndarray]


class Posterior:
    """The beliefs of an engine. Later updates of the engine do not change it."""

    def __init__(self, batching: Batching, program: Program, state: State) -> None:
        self.batching, self.program, self.state = batching, program, state
        self.kept: dict[Any, Any] = {}  # results that depend on nothing but these beliefs

    @classmethod
    def of(cls, engine: Core) -> Self:
        return cls(engine.batching, engine.program, engine.state())

    def __contains__(self, variable: Variable) -> bool:
        return self.batching.place(variable).node in self.program.qfactor_of

    def qfactor(self, variable: Variable) -> Any:
        return self.program.qfactor_of[self.batching.place(variable).node]

    def belief(self, variable: Variable) -> Any:
        """That of the variable's whole q-factor."""
        return self.state.beliefs[self.program.position[self.qfactor(variable)]]

    def marginal(self, variable: Variable) -> Any:
        """Its arrays have length 1 along a plate where they do not vary."""
        (node, position), qfactor = self.batching.place(variable), self.qfactor(variable)
        marginal = qfactor.marginal(self.belief(variable), node)
        if node in qfactor.origins:
            marginal = marginal.shifted(qfactor.origins[node])
        if position is not None:
            marginal = marginal.map(lambda array: array[position if len(array) > 1 else 0, ...])
        return marginal

    def origin(self, variable: Variable) -> np.ndarray | None:
        """The point that `moment` is taken about."""
        node, position = self.batching.place(variable)
        origin = self.qfactor(variable).origins.get(node)
        return origin if origin is None or position is None or origin.ndim <= len(node.shape) else origin[position]

    def moment(self, variable: Variable, statistic: str) -> np.ndarray:
        """An expected statistic, (*plates, *statistic's shape)."""
        if (variable, statistic) not in self.kept:
            (node, position), qfactor = self.batching.place(variable), copy(self.qfactor(variable))
            qfactor.belief = self.belief(variable)
            if isinstance(qfactor, ImplicitCategoricalQ):
                moment = self.qfactor(variable).expand(qfactor.belief).expanded(qfactor.shape).probs
            else:
                moment = qfactor.moment((node, statistic), ())
            self.kept[variable, statistic] = np.asarray(moment if position is None else moment[position])
        return self.kept[variable, statistic]

    def is_joint(self, variable: Variable) -> bool:
        """Whether q links the variable's elements to each other, or to another variable."""
        qfactor = self.qfactor(variable)
        return isinstance(qfactor, ScaledGaussianQ) or hasattr(qfactor, "draw")

    def draw(self, variable: Variable, n: int, rng: np.random.Generator, noise: np.random.Generator) -> Draws:
        """Draws (n, *plates, *shape) of every variable of a joint q-factor. Gaussians take theirs from `noise`."""
        qfactor, belief = self.qfactor(variable), self.belief(variable)
        if isinstance(qfactor, ScaledGaussianQ):
            shape = (n, *sizes(qfactor.precision.plates), *qfactor.precision.shape)
            drawn = {qfactor.precision: qfactor.marginal(belief, qfactor.precision).draw(rng, shape)}
            gaussian = _given_precision(qfactor, belief, drawn[qfactor.precision])
            drawn[qfactor.gaussian] = gaussian.draw(
                noise, (n, *sizes(qfactor.gaussian.plates), *qfactor.gaussian.shape)
            )
        else:
            drawn = qfactor.draw(belief, noise if qfactor.gaussians else rng, n)
        return {
            one: values + qfactor.origins[one] if one in qfactor.origins else values for one, values in drawn.items()
        }

    def log_density(self, variable: Variable, draws: Draws) -> np.ndarray:
        """log q (n,) of a joint q-factor's draws."""
        qfactor, belief = self.qfactor(variable), self.belief(variable)
        about = {
            one: draws[one] - qfactor.origins[one] if one in qfactor.origins else draws[one]
            for one in qfactor.variables
        }
        if not isinstance(qfactor, ScaledGaussianQ):
            return qfactor.log_density(belief, about)
        precision = about[qfactor.precision]
        first = log_density(qfactor.marginal(belief, qfactor.precision), precision)
        second = _given_precision(qfactor, belief, precision).log_density(about[qfactor.gaussian])
        return first.reshape(len(first), -1).sum(1) + second.reshape(len(second), -1).sum(1)


def _given_precision(qfactor: ScaledGaussianQ, belief: Any, precisions: np.ndarray) -> Any:
    """The Gaussian of a Normal-Gamma or a Normal-Wishart, for each draw of the precision."""
    family = qfactor.gaussian.family
    if isinstance(belief, NormalWishart):
        return full_gaussian(family, belief.location, precision=belief.strength[..., None, None] * precisions)
    lengths = [1 if axis in belief.shared else size for axis, size in enumerate(belief.copies)]
    scales, unit = np.maximum(precisions, 1e-300).reshape(len(precisions), *lengths), belief.conditional
    if not isinstance(unit, FullGaussian):
        return replace(unit, variance=unit.variance / scales)
    scales = scales.reshape(scales.shape[: scales.ndim - len(family.shape)])
    logdet, scales = unit.logdet + unit.family.size * special.log(scales), scales[..., None, None]
    return FullGaussian(family, unit.location, unit.covariance / scales, unit.precision * scales, logdet)
