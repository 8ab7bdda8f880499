"""A local q-factor's belief in a form that can be cut by rows, put together again, and given to another engine."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from ..families import Gaussian
from ..families.categorical import Discrete
from ..kernels import linalg
from ..kernels.contraction.tensors import cut
from ..kernels.roots import is_singular
from .core import Core
from .qfactors.base import Messages, QFactor
from .qfactors.implicit import ImplicitCategoricalQ
from .qfactors.state_space import chain_from
from .shard import Shard, named

ORIGIN = "origin"
_FLOOR = 1e-8  # of a variance: what stands in for none at all, at a cost of as much in accuracy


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
        arrays[variable.name, ORIGIN] = np.broadcast_to(qfactor.origins[variable], variable.full_shape)
    (plate,) = (plate for plate in qfactor.variables[0].plates if plate.name in plates)
    axes = {(name, x): qfactor.plates_of((members[name], x)).index(plate) for name, x in arrays}
    return RowArrays(plate.name, arrays, axes)


def take_origins(engine: Core, qfactor: QFactor, given: RowArrays) -> QFactor:
    """Moves a q-factor's origins to those given. Returns the q-factor that then stands for it."""
    moves = {}
    for variable in qfactor.gaussians:
        origin = given.arrays.get((variable.name, ORIGIN), 0.0)
        if np.any(origin != qfactor.origins.get(variable, 0.0)):
            moves[variable] = np.broadcast_to(origin, variable.full_shape).copy()
    if moves:
        engine.move_origins(moves)
    return engine.program.qfactor_of[qfactor.variables[0]]


def receive(engine: Core, qfactor: QFactor, given: RowArrays) -> QFactor:
    """Gives a q-factor a belief. Returns the q-factor that then stands for it."""
    qfactor, graph = take_origins(engine, qfactor, given), engine.program.graph
    if isinstance(qfactor, ImplicitCategoricalQ):
        qfactor.receive(qfactor.family.belief({"onehot": given.array}))
    else:
        messages = {(graph[v], x): array for (v, x), array in given.arrays.items() if x != ORIGIN}
        qfactor.commit(chain_from(qfactor, messages, graph) if qfactor.time is not None else qfactor.propose(messages))
    return qfactor


def sure_states(qfactor: QFactor) -> np.ndarray | None:
    """The states (*plates,) that a belief is held as, if it is held so."""
    return qfactor.belief.labels if isinstance(qfactor, ImplicitCategoricalQ) and qfactor.belief else None


def take_last_rows(shard: Shard, longer: Shard) -> None:
    """Gives a shard the local beliefs of another, whose local plates end with this one's."""
    for name in [qfactor.variables[0].name for qfactor in shard.local_qfactors]:
        source = longer.qfactor_of(name)
        given = natural_of(source, source.belief, shard.plates)
        end = longer.graph[given.plate].size
        start = end - shard.graph[given.plate].size
        qfactor = receive(shard.engine, shard.qfactor_of(name), given.at(slice(start, end)))
        if source.time is not None and source.time.name == given.plate and start not in source.time.starts:
            qfactor.commit(_without_front(qfactor, source, start))


def _without_front(qfactor: QFactor, longer: QFactor, start: int) -> Any:
    """The belief of the chain `longer` with the steps before `start` summed out, for a `qfactor` that holds the later
    steps' parameters. Those give the right conditionals, so only the new first step's marginal needs correcting.
    """
    (chain,), time = qfactor.variables, len(qfactor.plates)
    natural = qfactor.natural(qfactor.belief)
    if isinstance(chain.family, Discrete):
        natural[chain, "first onehot"] = 0 * natural[chain, "first onehot"]
    have = qfactor.marginal(qfactor.propose(natural), chain)
    want = longer.marginal(longer.belief, longer.variables[0])
    for sign, marginal, step in ((1, want, start), (-1, have, 0)):
        own: Any = marginal
        if isinstance(chain.family, Gaussian):
            precision = _precision(chain.family.flat(own.cov.take([step], time), 2))
            linear = np.array(np.broadcast_to(natural[chain, "x"], have.mean.shape))
            mean = chain.family.flat(own.mean.take([step], time))
            cut(linear, time, slice(1))[...] += sign * chain.family.unflat(linalg.apply(precision, mean))
            quadratic = -0.5 * sign * chain.family.unflat(precision, 2)
            natural |= {(chain, "x"): linear, (chain, "first outer"): natural[chain, "first outer"] + quadratic}
        else:
            logs = np.log(np.maximum(own.probs.take([step], time), 1e-300))
            natural[chain, "first onehot"] = natural[chain, "first onehot"] + sign * logs
    return qfactor.propose(natural)


def _precision(covariances: np.ndarray) -> np.ndarray:
    """Steps with no noise can leave a state's coordinates tied to each other, or known."""
    if is_singular(covariances):
        variances = linalg.diagonal(covariances)
        floors = _FLOOR * np.where(variances > 0, variances, _FLOOR * variances.max(-1, keepdims=True))
        covariances = covariances + floors[..., None] * np.eye(variances.shape[-1])
    return linalg.invert(covariances)[0]
