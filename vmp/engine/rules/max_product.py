"""The most probable states of a loopy graph, by max-product belief propagation.

Ties are broken by a faint seeded field. If the messages have not settled soon, each belief is fed back to its own
variable, ever more strongly, until they do: reinforcement (Braunstein and Zecchina, 2006).
"""

import math
from typing import Any

import numpy as np

from ...errors import DataError
from ...graph.nodes import Variable
from ...kernels.special import IMPOSSIBLE, LOG_ZERO
from ..program import Program
from ..qfactors.base import Draws
from .bp import BeliefPropagation, log_marginal

_MOST_SWEEPS, _UNDAMPED, _PLAIN, _STEADY = 400, 10, 50, 10
_FAINT, _RAMP, _SURE = 1e-7, 0.002, -50.0


class MaxProduct:
    """Over a program whose discrete variables are all apart, and whose messages are still flat."""

    def __init__(self, program: Program, variables: list[Variable]) -> None:
        owners = [program.qfactor_of[variable] for variable in variables]
        logs = [log_marginal(owner, owner.proposal(), variable) for owner, variable in zip(owners, variables)]
        self._shapes = {variable: own.shape for variable, own in zip(variables, logs)}
        self._fields = np.concatenate([own.ravel() for own in logs])
        self._factors = {x: x.places(variables) for x in program.stored.values() if isinstance(x, BeliefPropagation)}

    def _by_variable(self, flat: np.ndarray) -> dict[Variable, np.ndarray]:
        """Views."""
        parts = np.split(flat, np.cumsum([math.prod(shape) for shape in self._shapes.values()])[:-1])
        return {variable: part.reshape(shape) for (variable, shape), part in zip(self._shapes.items(), parts)}

    def score(self, states: Draws) -> float:
        """The log joint, up to a constant. Each factor that forbids the states adds `LOG_ZERO`."""
        sure = np.concatenate([x.family.statistics["onehot"](states[x]).ravel() for x in self._shapes])
        return float(self._fields @ sure + sum(x.averages(places, sure).sum() for x, places in self._factors.items()))

    def search(self, states: Draws) -> Draws:
        """The best states that any sweep gives, or these if none are better."""
        beliefs = self._fields + _FAINT * np.random.default_rng(0).standard_normal(len(self._fields))
        views, tables = self._by_variable(beliefs), {factor: factor.values() for factor in self._factors}
        best, last, steady = (self.score(states), states), None, 0
        for sweep in range(_MOST_SWEEPS):
            try:
                self._sweep(beliefs, tables, 1.0 if sweep < _UNDAMPED else 0.5, -1 if sweep % 2 else 1)
            except DataError:  # the zeros of a factor that is held at the given states
                break
            found = {variable: view.argmax(-1) for variable, view in views.items()}
            if last is None or not all(np.array_equal(found[variable], last[variable]) for variable in found):
                score, last, steady = self.score(found), found, 0
                best = max(best, (score, found), key=lambda pair: pair[0])
            elif (steady := steady + 1) >= _STEADY and score > IMPOSSIBLE and score >= best[0]:
                break
            for view in views.values() if sweep > _PLAIN else ():
                np.maximum(view - view.max(-1, keepdims=True), LOG_ZERO, out=view)
                view += _RAMP * (sweep - _PLAIN) * np.maximum(view, _SURE)
        return best[1]

    def _sweep(self, beliefs: np.ndarray, tables: dict[Any, Any], step: float, direction: int) -> None:
        for factor, places in list(self._factors.items())[::direction]:
            order = np.arange(factor.size)[::direction]
            tables[factor] = factor.send(
                tables[factor], places, beliefs, order, step, in_turn=True, maximum=True
            ).tables
