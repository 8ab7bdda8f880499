"""q as it stood at one moment, read in terms of the user's variables."""

from typing import Any, Self

import numpy as np

from ..engine.core import Core, State
from ..engine.program import Program
from ..graph.batching import Batching
from ..graph.nodes import Variable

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
            marginal = marginal.element(position)
        return marginal

    def origin(self, variable: Variable) -> np.ndarray | None:
        """The point that `moment` is taken about."""
        node, position = self.batching.place(variable)
        origin = self.qfactor(variable).origins.get(node)
        return origin if origin is None or position is None or origin.ndim <= len(node.shape) else origin[position]

    def moment(self, variable: Variable, statistic: str) -> np.ndarray:
        """An expected statistic, (*plates, *statistic's shape)."""
        if (variable, statistic) not in self.kept:
            node, position = self.batching.place(variable)
            moment = self.qfactor(variable).expected(self.belief(variable), (node, statistic))
            self.kept[variable, statistic] = np.asarray(moment if position is None else moment[position])
        return self.kept[variable, statistic]

    def is_joint(self, variable: Variable) -> bool:
        """Whether q links the variable's elements to each other, or to another variable."""
        return self.qfactor(variable).correlated

    def draw(self, variable: Variable, n: int, rng: np.random.Generator, noise: np.random.Generator) -> Draws:
        """Draws (n, *plates, *shape) of every variable of a joint q-factor. Gaussians take theirs from `noise`."""
        qfactor = self.qfactor(variable)
        drawn = qfactor.draw(self.belief(variable), rng, n, noise)
        unfolded: Draws = {}
        for node, values in drawn.items():
            values = values + qfactor.origins[node] if node in qfactor.origins else values
            members = self.batching.members.get(node)
            unfolded |= dict(zip(members, values.swapaxes(0, 1))) if members else {node: values}
        return unfolded

    def log_density(self, variable: Variable, draws: Draws) -> np.ndarray:
        """log q (n,) of a joint q-factor's draws."""
        qfactor = self.qfactor(variable)
        about: Draws = {}
        for node in qfactor.variables:
            members = self.batching.members.get(node)
            values = np.stack([draws[member] for member in members], 1) if members else draws[node]
            about[node] = values - qfactor.origins.get(node, 0)
        return qfactor.log_density(self.belief(variable), about)
