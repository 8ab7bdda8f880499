"""A local q-factor's belief in a form that can be cut by rows, put together again, and given to another engine."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from ..engine.core import Core
from ..engine.qfactors.base import Messages, QFactor
from ..engine.qfactors.implicit import ImplicitCategoricalQ
from ..graph.nodes import sizes
from .shard import named
from .split import cut

ORIGIN = "origin"


class RowArrays(NamedTuple):
    """Natural parameters and origins, by variable and statistic. Each array's rows lie along its entry in `axes`,
    which has length 1 where they are all alike. `plate` names the local plate.
    """

    plate: str
    arrays: dict[tuple[str, str], np.ndarray]
    axes: dict[tuple[str, str], int]

    @property
    def array(self) -> np.ndarray:
        """Its only one."""
        (array,) = self.arrays.values()
        return array

    def at(self, rows: Any) -> "RowArrays":
        varying = {key: axis for key, axis in self.axes.items() if self.arrays[key].shape[axis] != 1}
        parts = {key: cut(self.arrays[key], axis, rows) for key, axis in varying.items()}
        return self._replace(arrays=self.arrays | parts)


def natural_of(qfactor: QFactor, belief: Any, plates: Collection[str]) -> RowArrays:
    if isinstance(qfactor, ImplicitCategoricalQ):
        return row_arrays(qfactor, {(qfactor.variable, "onehot"): qfactor.expand(belief).log_probs}, plates)
    return row_arrays(qfactor, qfactor.natural(belief), plates)


def row_arrays(qfactor: QFactor, messages: Messages, plates: Collection[str]) -> RowArrays:
    """Some messages to a q-factor, with the origins that they are about."""
    members, arrays = {variable.name: variable for variable in qfactor.variables}, named(messages)
    for variable in (variable for variable in qfactor.gaussians if variable in qfactor.origins):
        arrays[variable.name, ORIGIN] = np.broadcast_to(
            qfactor.origins[variable], sizes(variable.plates) + variable.shape
        )
    (plate,) = (plate for plate in qfactor.variables[0].plates if plate.name in plates)
    axes = {(name, x): qfactor.plates_of((members[name], x)).index(plate) for name, x in arrays}
    return RowArrays(plate.name, arrays, axes)


def take_origins(engine: Core, qfactor: QFactor, given: RowArrays) -> QFactor:
    """Moves a q-factor's origins to those given. Returns the q-factor that then stands for it."""
    moves = {}
    for variable in qfactor.gaussians:
        origin = given.arrays.get((variable.name, ORIGIN), 0.0)
        if np.any(origin != qfactor.origins.get(variable, 0.0)):
            moves[variable] = np.broadcast_to(origin, sizes(variable.plates) + variable.shape).copy()
    if moves:
        engine.move_origins(moves)
    return engine.program.qfactor_of[qfactor.variables[0]]


def receive(engine: Core, qfactor: QFactor, given: RowArrays) -> QFactor:
    """Gives a q-factor a belief. Returns the q-factor that then stands for it."""
    qfactor, graph = take_origins(engine, qfactor, given), engine.program.graph
    if isinstance(qfactor, ImplicitCategoricalQ):
        qfactor.receive(qfactor.family.belief({"onehot": given.array}))
    else:
        qfactor.commit(qfactor.propose({(graph[v], x): array for (v, x), array in given.arrays.items() if x != ORIGIN}))
    return qfactor
