"""A Gaussian as the parameter expansions see it: its prior, apart from its other messages."""

from functools import partial
from typing import Any

import numpy as np

from ...families import Gamma
from ...graph.nodes import Variable
from ..program import Program
from ..qfactors.base import Messages


class Side:
    """A Gaussian with one density, and what that density says to it."""

    def __init__(self, program: Program, variable: Variable) -> None:
        self.variable, self.origin = variable, program.origins.get(variable, 0.0)
        self.qfactor: Any = program.qfactor_of[variable]
        (density,) = program.graph.densities(variable)
        own = ((moment, rest) for owner, moment, rest in program.incoming[self.qfactor] if owner is density)
        self._prior = program.inboxes(self.qfactor, own)
        self.parents = [parent for parent in density.parents if parent in program.qfactor_of]
        # With a precision learned for each direction, the prior follows any change of scale.
        self.follows = any(parent.shape and isinstance(parent.family, Gamma) for parent in self.parents)

    def prior(self) -> Messages:
        return {key: inbox.read() for key, inbox in self._prior.items()}

    def precision(self) -> np.ndarray:
        """The diagonal of its prior precision."""
        return self.qfactor.curvature(None, self.prior(), self.variable)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Its prior precision is a weight for each element times one for each direction.

        Gives the weighted sum of second moments (K, K), and the directions' precisions (K,).
        """
        qfactor, precision = self.qfactor, self.precision()
        directions, plates = precision.reshape(-1, precision.shape[-1]).mean(0), len(qfactor.plates)
        moment = partial(qfactor.moment, (self.variable, "outer"))
        if self.variable in qfactor.origins:
            moment = partial(qfactor.belief.shifted(self.origin).expect_total, "outer", qfactor.shape)
        if precision.size == directions.size and qfactor.counts is None:
            return moment(tuple(range(plates))), directions
        weights = qfactor.counted((precision / directions).mean(-1))
        return np.tensordot(np.broadcast_to(weights, qfactor.shape), moment(()), plates), directions
