"""q as it stood at one moment, read in terms of the user's variables."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from ..engine.core import Core
from ..engine.snapshot import Snapshot
from ..families import Gaussian
from ..graph.batching import Place
from ..graph.expansion.axes import flat_positions, looked_up_from
from ..graph.expansion.polynomial import Moment, Table
from ..graph.nodes import Variable, sizes

Draws = dict[Variable, np.ndarray]
Aliases = Mapping[Any, Any]

_DENSE = 2**24  # entries of the largest covariance between two variables that is worth forming
_FEW = 64  # numbers, of a much larger joint, that are cheaper to draw from their own covariance


def entries(node: Any) -> int:
    """How many numbers one value of a variable or an expression holds, across its plates."""
    return math.prod(node.full_shape)


class Posterior:
    """The beliefs of an engine. Later updates of the engine do not change it.

    `aliases` maps a caller's variables to those of the engine, where that was compiled for a like graph.
    """

    def __init__(self, snapshot: Snapshot, aliases: Aliases | None = None) -> None:
        self.snapshot, self.batching, self.state = snapshot, snapshot.batching, snapshot.state
        self._aliases = aliases or {}
        self.cache: dict[Any, Any] = {}  # results that depend on nothing but these beliefs

    @classmethod
    def of(cls, engine: Core, aliases: Aliases | None = None) -> Self:
        return cls(Snapshot.of(engine), aliases)

    def _place(self, variable: Variable) -> Place:
        return self.batching.place(self._aliases.get(variable, variable))

    def __contains__(self, variable: Variable) -> bool:
        return self._place(variable).node in self.snapshot.qfactor_of

    def qfactor(self, variable: Variable) -> Any:
        return self.snapshot.qfactor_of[self._place(variable).node]

    def belief(self, variable: Variable) -> Any:
        """That of the variable's whole q-factor."""
        return self.snapshot.belief(self.qfactor(variable))

    def marginal(self, variable: Variable) -> Any:
        """Its arrays have length 1 along a plate where they do not vary."""
        (node, position), qfactor = self._place(variable), self.qfactor(variable)
        marginal = qfactor.marginal(self.belief(variable), node)
        if node in qfactor.origins:
            marginal = marginal.shifted(qfactor.origins[node])
        if position is not None:
            marginal = marginal.element(position)
        return marginal

    def origin(self, variable: Variable) -> np.ndarray | None:
        """The point that `moment` is taken about."""
        node, position = self._place(variable)
        origin = self.qfactor(variable).origins.get(node)
        return origin if origin is None or position is None or origin.ndim <= len(node.shape) else origin[position]

    def moment(self, variable: Variable, statistic: str) -> np.ndarray:
        """An expected statistic, (*plates, *statistic's shape)."""
        if (variable, statistic) not in self.cache:
            node, position = self._place(variable)
            moment = self.qfactor(variable).expected(self.belief(variable), (node, statistic))
            self.cache[variable, statistic] = np.asarray(moment if position is None else moment[position])
        return self.cache[variable, statistic]

    def is_joint(self, variable: Variable) -> bool:
        """Whether q links the variable's elements to each other, or to another variable."""
        return self.qfactor(variable).correlated

    def covariance(self, a: Moment, b: Moment) -> Table | None:
        """That of two references to Gaussians of one q-factor. None if they are apart, or if it cannot be had."""
        qfactor = self.qfactor(a.variable)
        gaussian = all(isinstance(moment.variable.family, Gaussian) for moment in (a, b))
        if qfactor is not self.qfactor(b.variable) or not (qfactor.correlated and gaussian):
            return None
        (left, i), (right, j) = (self._place(moment.variable) for moment in (a, b))
        order = looked_up_from(a.element + b.element)
        shape = (*(axis.size for axis in order), *a.variable.shape, *b.variable.shape)
        counts = entries(left), entries(right)
        if math.prod(counts) <= _DENSE and (min(counts) <= _FEW or math.prod(counts) <= max(math.prod(shape), 2**16)):
            if (dense := self._dense_covariance(left, right)) is None:
                return None
            if i is not None or j is not None:
                rest = (slice(None),) * (len(a.variable.plates) + len(a.variable.shape))
                dense = np.asarray(dense[(*[i] * (i is not None), *rest, *[j] * (j is not None))])
            return Table(dense, a.axes + b.axes)
        if math.prod(shape) > 4 * _DENSE:
            return None
        starts = ((position or 0) * math.prod(sizes(x.variable.plates)) for x, position in ((a, i), (b, j)))
        flat = (start + flat_positions(x.element, order) for x, start in zip((a, b), starts))
        pairs = (np.broadcast_to(positions, shape[: len(order)]).ravel() for positions in flat)
        found = qfactor.covariances(self.belief(a.variable), left, right, *pairs)
        return None if found is None else Table(found.reshape(shape), order + a.own + b.own)

    def _dense_covariance(self, a: Variable, b: Variable) -> np.ndarray | None:
        if (a, b) not in self.cache:
            self.cache[a, b] = self.qfactor(a).covariance(self.belief(a), a, b)
        return self.cache[a, b]

    def joint_probs(self, variables: Sequence[Variable]) -> np.ndarray | None:
        """(*plates, *states) of discrete variables that lie on just the plates of their one q-factor, or None."""
        qfactor = self.qfactor(variables[0])
        if any(len(variable.plates) != len(qfactor.plates) for variable in variables):
            return None
        return qfactor.joint_probs(self.belief(variables[0]), [tuple(self._place(x)) for x in variables])

    def draw_size(self, variables: Sequence[Variable]) -> int:
        """How many numbers are made for one draw of some variables of a joint q-factor."""
        qfactor, wanted = self.qfactor(variables[0]), sum(map(entries, variables))
        plain = qfactor.gaussians == qfactor.variables and all(x in qfactor.variables for x in variables)
        few = plain and 0 < wanted <= _FEW < qfactor.weight // 16
        return wanted if few and self._dense_covariance(variables[0], variables[0]) is not None else qfactor.weight

    def draw(self, variables: Sequence[Variable], n: int, rng: np.random.Generator, noise: Any) -> Draws:
        """Draws (n, *plates, *shape) of some variables of a joint q-factor, or of all. Gaussians draw from `noise`."""
        qfactor = self.qfactor(variables[0])
        if self.draw_size(variables) < qfactor.weight:
            return self._draw_few(variables, n, noise)
        drawn = qfactor.draw(self.belief(variables[0]), rng, n, noise)
        return self._unfolded(
            {x: own + qfactor.origins[x] if x in qfactor.origins else own for x, own in drawn.items()}
        )

    def decimated(self, variable: Variable, n: int, rng: np.random.Generator) -> Draws:
        """Joint draws of all the variables that belief propagation links, if this is one of them."""
        linked = variable.is_discrete and self.snapshot.decimation
        return self._unfolded(linked.draw(n, rng)) if linked and self._place(variable).node in linked.variables else {}

    def _unfolded(self, drawn: Draws) -> Draws:
        unfolded: Draws = {}
        for node, values in drawn.items():
            members = self.batching.members.get(node)
            unfolded |= dict(zip(members, values.swapaxes(0, 1))) if members else {node: values}
        return unfolded | {x: unfolded[own] for x, own in self._aliases.items() if own in unfolded}

    def _draw_few(self, variables: Sequence[Variable], n: int, noise: np.random.Generator) -> Draws:
        rows: Any = [[self._dense_covariance(a, b) for b in variables] for a in variables]
        cov = np.block([[block.reshape(entries(a), -1) for block in row] for a, row in zip(variables, rows)])
        flat = noise.standard_normal((n, len(cov))) @ np.linalg.cholesky(cov).T
        parts = np.split(flat, np.cumsum([entries(variable) for variable in variables[:-1]], dtype=int), 1)
        return {x: self.marginal(x).mean + part.reshape(n, *x.full_shape) for x, part in zip(variables, parts)}

    def log_density(self, variable: Variable, draws: Draws) -> np.ndarray:
        """log q (n,) of a joint q-factor's draws."""
        qfactor = self.qfactor(variable)
        about: Draws = {}
        for node in qfactor.variables:
            members = self.batching.members.get(node)
            values = np.stack([draws[member] for member in members], 1) if members else draws[node]
            about[node] = values - qfactor.origins.get(node, 0)
        return qfactor.log_density(self.belief(variable), about)
