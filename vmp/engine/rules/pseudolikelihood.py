"""Besag's (1975) pseudo-likelihood, which learns a field's weights where belief propagation gives no one Z.

It is the product of each variable's chance given its neighbours, so it needs no propagation and has no phases.
"""

import math

import numpy as np
from scipy.special import log_softmax

from ...graph.data.arrays import require_memory
from ...graph.factor_graph import FactorGraph
from ...graph.fields import free_field
from ...graph.groups import Groups
from ...graph.nodes import Variable
from ..program import Program

_POWER = 0.5  # each coupling counts at both its ends, which would make the weights too sure


class PseudoLikelihood:
    """For the field in a `program`, as a function of a flat vector of its `weights`."""

    @classmethod
    def of(cls, program: Program, weights: tuple[Variable, ...]) -> "PseudoLikelihood | None":
        """None if some of the field is hidden, or a factor of it has no table."""
        field = free_field(program.graph)
        seen = all(program.graph[x.name].complete for x in field.variables if x.is_discrete)
        return cls(program, weights, field) if seen and not any(x.factor.needs_ep() for x in field.factors) else None

    def __init__(self, program: Program, weights: tuple[Variable, ...], field: FactorGraph) -> None:
        field.groups = Groups()
        self._weights, self._free = weights, Program(field, {}, collapse=False)
        self._states = [variable for variable in self._free.qfactor_of if variable.is_discrete]
        self._shapes, self._seen = [weight.full_shape for weight in weights], []
        self._size = sum(map(math.prod, self._shapes))
        for variable in self._states:
            seen = variable.family.statistics["onehot"](program.graph[variable.name].observed)
            require_memory(3 * seen.size * self._size, "the pseudo-likelihood of the Potentials' weights")
            (qfactor := self._free.qfactor_of[variable]).commit(qfactor.near({variable: seen}))
            self._seen.append(seen.reshape(-1, seen.shape[-1]))
        self._bases = self._logits(np.zeros(self._size))
        moved = zip(*map(self._logits, np.eye(self._size)))
        self._features = [np.stack(own, -1) - base[..., None] for own, base in zip(moved, self._bases)]
        sent = (self._free.qfactor_of[x].messages()[x, "x"] for x in (field[weight.name] for weight in weights))
        self._pull = np.concatenate([np.broadcast_to(own, shape).ravel() for own, shape in zip(sent, self._shapes)])

    def _logits(self, point: np.ndarray) -> list[np.ndarray]:
        """(elements, states) of each variable, given its neighbours."""
        free, ends = self._free, np.cumsum([math.prod(shape) for shape in self._shapes])
        for name, shape, values in zip((x.name for x in self._weights), self._shapes, np.split(point, ends)):
            qfactor = free.qfactor_of[weight := free.graph[name]]
            natural = {(weight, "x"): values.reshape(shape), (weight, "square"): np.full(shape, -0.5)}
            qfactor.commit(qfactor.propose(natural))
        inboxes = (free.qfactor_of[x].inboxes[x, "onehot"] for x in self._states)
        return [np.broadcast_to(x.read(), x.shape).reshape(-1, x.shape[-1]) for x in inboxes]

    def at(self, point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """In place of log Z, the data's energy less the log pseudo-likelihood; and its gradient and Hessian."""
        loss, gradient, hessian = 0.0, np.zeros(self._size), np.zeros((self._size, self._size))
        for probs, base, features in zip(self._seen, self._bases, self._features):
            logs = log_softmax(base + features @ point, 1)
            centred = features - np.einsum("ns,nsp->np", chances := np.exp(logs), features)[:, None]
            centred = centred.reshape(-1, self._size)
            loss, gradient = loss - (probs * logs).sum(), gradient - probs.ravel() @ centred
            hessian += centred.T @ (chances.reshape(-1, 1) * centred)
        return self._pull @ point + _POWER * loss, self._pull + _POWER * gradient, _POWER * hessian
