"""What a worker does: hold one shard, and follow instructions that make and read its beliefs."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...engine.qfactors.base import QFactor
from ...engine.remote import NamedMessages
from ...engine.shard import ROUGHLY, Shard
from ...engine.transfer import RowArrays, natural_of, receive, row_arrays, take_origins
from ...errors import ModelError
from ...graph.data.rebind import in_memory
from ...graph.factor_graph import FactorGraph
from ...kernels.threads import using_threads
from ..split import Piece, on_piece

_MATCHED = 1e-2  # of the stored messages' move
_Context = tuple[dict[str, np.ndarray], dict[str, Any]]  # the global origins, and some q-factors' beliefs


class Ref(NamedTuple):
    """The result of an earlier instruction."""

    number: int


class Request(NamedTuple):
    """`instructions` are (number, method, q-factor, arguments), and the last one's result is the answer.

    Afterwards, only the results numbered in `keep` are needed.
    """

    instructions: list[tuple[int, Callable[..., Any], str | None, list[Any]]]
    keep: set[int]


class Forgotten(Exception):
    """The worker was rebuilt, and has lost the results that a request refers to."""


@dataclass
class _Local:
    """A belief, with the q-factor that it was made for. Moving an origin makes new q-factors."""

    qfactor: QFactor
    belief: Any


class Worker:
    """One shard, and the results of its instructions.

    `names` are the variables of the whole model's compiled graph. A q-factor is named by its first variable.

    Each instruction's method takes the name of its q-factor, or None, and then its arguments. A shard may lack a local
    q-factor, as one with no missing values does. The result is then None.
    """

    def __init__(self, graph: FactorGraph, piece: Piece | None, plates: frozenset[str], names: frozenset[str]) -> None:
        own = on_piece(graph, piece) if piece else in_memory(graph)
        own.pairs, own.rules = graph.pairs, graph.rules  # so that a joint has one layout on every shard
        self.shard, self._made_from = Shard(own, plates, follows=True), (own, None, plates, names)
        self._results: dict[int, Any] = {}
        self._matched: list[Any] = []  # the beliefs that the stored messages answer to
        for qfactor in self.shard.qfactors:
            if qfactor.variables[0].name not in names:
                raise ModelError(
                    f"{qfactor.name!r} has missing values in only some shards, and they compile it in another way. "
                    "Put like variables on a plate, and spread the missing values through the data."
                )

    def __reduce__(self) -> Any:
        return Worker, self._made_from  # if Dask spills it to disk

    def run(self, request: Request) -> Any:
        results, instructions = self._results, request.instructions
        last = {x.number: number for number, _, _, arguments in instructions for x in arguments if isinstance(x, Ref)}
        if not last.keys() <= results.keys() | {instruction[0] for instruction in instructions}:
            raise Forgotten
        with np.errstate(all="ignore"):
            for number, method, name, arguments in instructions:
                values = [results[x.number] if isinstance(x, Ref) else x for x in arguments]
                lacking = name is not None and self._qfactor(name) is None
                results[number] = answer = None if lacking else method(self, name, *values)
                for used in {x.number for x in arguments if isinstance(x, Ref)} - request.keep:
                    if last[used] == number:
                        del results[used]
        self._results = {number: results[number] for number in request.keep}
        return answer

    def _qfactor(self, name: str) -> Any:
        return self.shard.qfactor_of(name)

    def _current(self, local: _Local) -> Any:
        """A local belief, about the origins as they are now."""
        old, qfactor = local.qfactor, self._qfactor(local.qfactor.variables[0].name)
        if qfactor is not old:
            old.commit(local.belief)
            qfactor.adopt(old)
            local.qfactor, local.belief = qfactor, qfactor.snapshot()
        return local.belief

    # Instructions

    def value(self, _: None, value: Any) -> Any:
        return value

    def context(self, _: None, names: list[str], origins: dict[str, np.ndarray], *beliefs: Any) -> _Context:
        return origins, dict(zip(names, beliefs))

    def entered(self, _: None, context: _Context) -> Shard:
        origins, beliefs = context
        self.shard.follow(origins)
        for name, belief in beliefs.items():
            if (qfactor := self._qfactor(name)) is not None:
                qfactor.commit(self._current(belief) if isinstance(belief, _Local) else belief)
        heard = [qfactor.belief for stored in self.shard.stored for qfactor in stored.receivers]
        if list(map(id, heard)) != list(map(id, self._matched)):
            self.shard.match(_MATCHED)
            self._matched = heard
        return self.shard

    def answer(self, name: str | None, context: _Context, question: Callable[..., Any], *arguments: Any) -> Any:
        """One of the questions below, under the beliefs of a context."""
        self.entered(None, context)
        return question(self, *arguments) if name is None else question(self, self._qfactor(name), *arguments)

    def given(self, name: str, given: RowArrays) -> _Local:
        qfactor = receive(self.shard.engine, self._qfactor(name), given)
        return _Local(qfactor, qfactor.snapshot())

    def states(self, name: str, states: RowArrays) -> _Local:
        qfactor = self._qfactor(name)
        return _Local(qfactor, qfactor.with_states(qfactor.variables[0], states.array.astype(np.intp)))

    def blend(self, name: str, old: _Local, new: _Local, chosen: RowArrays) -> _Local:
        qfactor, beliefs = self._qfactor(name), (self._current(old), self._current(new))
        qfactor.commit(beliefs[0])
        return _Local(qfactor, qfactor.blend(beliefs[1], np.flatnonzero(chosen.array)))

    def damped(self, name: str, old: _Local, new: _Local, step: float) -> _Local:
        qfactor, beliefs = self._qfactor(name), (self._current(old), self._current(new))
        qfactor.commit(beliefs[0])
        return _Local(qfactor, qfactor.damped(step, qfactor.natural(beliefs[1])))

    def measure(self, name: str, method: str, *beliefs: _Local) -> float:
        """A q-factor's method of one or two of its beliefs."""
        return getattr(self._qfactor(name), method)(*map(self._current, beliefs))

    def drawn(self, name: str, local: _Local, levels: RowArrays) -> np.ndarray:
        (qfactor := self._qfactor(name)).commit(self._current(local))
        (variable,) = qfactor.variables
        return qfactor.states_at(variable, levels.array).astype(np.min_scalar_type(variable.family.states))

    def moment(self, name: str, local: _Local, member: str, statistic: str, over: tuple[int, ...]) -> np.ndarray:
        (qfactor := self._qfactor(name)).commit(self._current(local))
        return qfactor.moment((self.shard.compiled[member], statistic), over)

    def exported(self, _: str, local: _Local) -> RowArrays:
        return natural_of(local.qfactor, local.belief, self.shard.plates)

    # Questions

    def proposal(self, qfactor: QFactor, chosen: RowArrays | None = None) -> _Local:
        """The belief after an update of a local q-factor, or of its `chosen` elements."""
        qfactor = self.shard.update(qfactor, None if chosen is None else np.flatnonzero(chosen.array))
        return _Local(qfactor, qfactor.snapshot())

    def settled(self, qfactor: QFactor) -> _Local:
        """A q-factor's belief once all the local ones are fitted to the global ones."""
        self.shard.settle(ROUGHLY)
        qfactor = self._qfactor(qfactor.variables[0].name)
        return _Local(qfactor, qfactor.snapshot())

    def messages_to(self, qfactor: QFactor, origins: RowArrays) -> RowArrays:
        qfactor = take_origins(self.shard.engine, qfactor, origins)
        return row_arrays(qfactor, qfactor.messages(), self.shard.plates)

    def local_messages(self, qfactor: QFactor) -> NamedMessages:
        return self.shard.local_messages(qfactor)

    def local_energy(self, qfactor: QFactor) -> tuple[float, float]:
        return self.shard.local_energy(qfactor)

    def local_elbo(self) -> float:
        return self.shard.local_elbo()

    def bound_correction(self) -> float:
        return self.shard.corrections(bound=True)

    def evidence_correction(self) -> float:
        return self.shard.corrections(bound=False)

    def magnitude(self) -> float:
        return self.shard.magnitude()

    def gains(self, qfactor: QFactor) -> np.ndarray:
        return self.shard.gains(qfactor)

    def gain(self, qfactor: QFactor) -> float:
        if self.shard.engine.is_stepped(qfactor):
            return float(self.gains(qfactor).sum())
        return self.shard.engine.trusted(qfactor.variables[0])[0].gain()

    def gains_over(self, qfactor: QFactor, threshold: float) -> tuple[np.ndarray, np.ndarray]:
        gains = self.gains(qfactor)
        return np.argwhere(gains > threshold), gains[gains > threshold]

    def error(self, qfactor: QFactor | None = None) -> float:
        return self.shard.engine.stepper.error(qfactor)

    def worst_factor(self) -> tuple[float, str]:
        """With this shard's share of the ELBO, or minus infinity if that is not finite."""
        return np.nan_to_num(self.local_elbo(), nan=-np.inf, posinf=-np.inf), self.shard.engine.worst_factor()


def serve(worker: Worker, request: bytes, threads: int | None) -> bytes:
    """The one task that a worker runs for each question."""
    with using_threads(threads):
        return pickle.dumps(worker.run(pickle.loads(request)), pickle.HIGHEST_PROTOCOL)
