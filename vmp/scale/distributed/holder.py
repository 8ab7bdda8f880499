"""What a worker does: hold one shard, and follow instructions that make and read its beliefs."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...engine.centring import Origins
from ...engine.qfactors.base import QFactor
from ...errors import ModelError
from ...graph.factor_graph import FactorGraph
from ...kernels.threads import using_threads
from ..shard import ROUGHLY, Shard
from ..split import Piece, on_piece
from ..transfer import RowArrays, natural_of, receive, row_arrays, take_origins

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
    """The holder was rebuilt, and has lost the results that a request refers to."""


@dataclass
class _Local:
    """A belief, with the q-factor that it was made for. Moving an origin makes new q-factors."""

    qfactor: QFactor
    belief: Any


class Follower(Shard):
    """A worker's shard. The methods that take a q-factor are the questions that it can be asked."""

    def move_origins(self, origins: Origins) -> None:
        """All the shards' messages must be about one origin, so a global one moves only when all are told."""
        if own := {variable: origin for variable, origin in origins.items() if self.is_local(variable)}:
            super().move_origins(own)

    def follow(self, origins: dict[str, np.ndarray]) -> None:
        now, graph = self.program.origins, self.program.graph
        wanted = {v: np.zeros(v.shape) for v in now if not self.is_local(v)} | {graph[k]: x for k, x in origins.items()}
        if changed := {v: origin for v, origin in wanted.items() if not np.array_equal(now.get(v, np.nan), origin)}:
            super().move_origins(changed)

    def proposal(self, qfactor: QFactor, chosen: RowArrays | None = None) -> _Local:
        """The belief after an update of a local q-factor, or of its `chosen` elements."""
        elements = None if chosen is None else np.flatnonzero(chosen.array)
        if self.is_stepped(qfactor):
            qfactor = self._step(qfactor, elements)
        else:
            qfactor, belief = self.trusted(qfactor.variables[0])
            self.assign(qfactor, belief if elements is None else qfactor.blend(belief, elements))
        return _Local(qfactor, qfactor.snapshot())

    def settled(self, qfactor: QFactor) -> _Local:
        """A q-factor's belief once all the local ones are fitted to the global ones."""
        self.settle(ROUGHLY)
        qfactor = self.program.qfactor_of[qfactor.variables[0]]
        return _Local(qfactor, qfactor.snapshot())

    def messages_to(self, qfactor: QFactor, origins: RowArrays) -> RowArrays:
        qfactor = take_origins(self, qfactor, origins)
        return row_arrays(qfactor, qfactor.messages(), self.plates)

    def gains(self, qfactor: QFactor) -> np.ndarray:
        """What updating each element of a q-factor would gain, with the q-factor's shape."""
        self._residuals.forget()  # the beliefs were set from outside
        if self.is_stepped(qfactor):
            return self.stepper.gains(qfactor)
        return self._residuals.gains(qfactor, None).reshape(qfactor.shape)

    def gain(self, qfactor: QFactor) -> float:
        return (
            float(self.gains(qfactor).sum())
            if self.is_stepped(qfactor)
            else self.trusted(qfactor.variables[0])[0].gain()
        )

    def gains_over(self, qfactor: QFactor, threshold: float) -> tuple[np.ndarray, np.ndarray]:
        gains = self.gains(qfactor)
        return np.argwhere(gains > threshold), gains[gains > threshold]

    def error(self, qfactor: QFactor | None = None) -> float:
        return self.stepper.error(qfactor)

    def worst_factor(self) -> tuple[float, str]:
        """With this shard's share of the ELBO, or minus infinity if that is not finite."""
        return np.nan_to_num(self.local_elbo(), nan=-np.inf, posinf=-np.inf), self._worst_factor()


class Holder:
    """`names` are the variables of the whole model's compiled graph. A q-factor is named by its first variable.

    Each instruction's method takes the name of its q-factor, or None, and then its arguments. A shard may lack a local
    q-factor, as one with no missing values does. The result is then None.
    """

    def __init__(self, graph: FactorGraph, piece: Piece | None, plates: frozenset[str], names: frozenset[str]) -> None:
        own = on_piece(graph, piece) if piece else graph.copy()
        own.pairs = graph.pairs  # so that a joint has one layout on every shard
        self.shard, self._made_from = Follower(own, plates), (own, None, plates, names)
        self._results: dict[int, Any] = {}
        for qfactor in self.shard.program.qfactors:
            if qfactor.variables[0].name not in names:
                raise ModelError(
                    f"{qfactor.name!r} has missing values in only some shards, and they compile it in another way. "
                    "Put like variables on a plate, and spread the missing values through the data."
                )

    def __reduce__(self) -> Any:
        return Holder, self._made_from  # if Dask spills it to disk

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
        node: Any = self.shard.program.graph.nodes.get(name)
        return self.shard.program.qfactor_of.get(node)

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

    def entered(self, _: None, context: _Context) -> Follower:
        origins, beliefs = context
        self.shard.follow(origins)
        for name, belief in beliefs.items():
            if (qfactor := self._qfactor(name)) is not None:
                qfactor.commit(self._current(belief) if isinstance(belief, _Local) else belief)
        return self.shard

    def answer(self, name: str | None, context: _Context, question: Callable[..., Any], *arguments: Any) -> Any:
        """A method of the shard, under the beliefs of a context."""
        shard = self.entered(None, context)
        return question(shard, *arguments) if name is None else question(shard, self._qfactor(name), *arguments)

    def given(self, name: str, given: RowArrays) -> _Local:
        qfactor = receive(self.shard, self._qfactor(name), given)
        return _Local(qfactor, qfactor.snapshot())

    def states(self, name: str, states: RowArrays) -> _Local:
        return _Local(qfactor := self._qfactor(name), qfactor.from_states(states.array.astype(np.intp)))

    def blend(self, name: str, old: _Local, new: _Local, chosen: RowArrays) -> _Local:
        qfactor, beliefs = self._qfactor(name), (self._current(old), self._current(new))
        qfactor.commit(beliefs[0])
        return _Local(qfactor, qfactor.blend(beliefs[1], np.flatnonzero(chosen.array)))

    def measure(self, name: str, method: str, *beliefs: _Local) -> float:
        """A q-factor's method of one or two of its beliefs."""
        return getattr(self._qfactor(name), method)(*map(self._current, beliefs))

    def drawn(self, name: str, local: _Local, levels: RowArrays) -> np.ndarray:
        (qfactor := self._qfactor(name)).commit(self._current(local))
        return qfactor.drawn(levels.array).astype(np.min_scalar_type(qfactor.variables[0].family.states))

    def moment(self, name: str, local: _Local, member: str, statistic: str, over: tuple[int, ...]) -> np.ndarray:
        (qfactor := self._qfactor(name)).commit(self._current(local))
        return qfactor.moment((self.shard.program.graph[member], statistic), over)

    def exported(self, _: str, local: _Local) -> RowArrays:
        return natural_of(local.qfactor, local.belief, self.shard.plates)


def serve(holder: Holder, request: bytes, threads: int | None) -> bytes:
    """The one task that a worker runs for each question."""
    with using_threads(threads):
        return pickle.dumps(holder.run(pickle.loads(request)), pickle.HIGHEST_PROTOCOL)
