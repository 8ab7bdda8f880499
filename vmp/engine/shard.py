"""One piece of the data, on an engine whose global q-factors also hear from outside that piece."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..families import Dirichlet
from ..graph.factor_graph import FactorGraph
from ..kernels.contraction.planner import Operand
from ..kernels.contraction.tensors import Input, Rows, Source, take
from .blocks import leading_qfactors
from .centring import Centring, Origins
from .core import Core
from .local import fit_locally
from .qfactors.base import Key, Messages, QFactor
from .qfactors.inbox import Inbox
from .remote import NamedMessages, Remote
from .rules import passing
from .stepping import ROUNDING
from .updating import take_step

_MOST_ROUNDS, _MOST_PASSES = 200, 30
_UNSEEN = 0.5  # observations
ROUGHLY = 1e-2  # nats a row: settled well enough for a step that is noisy anyway


class Globals(NamedTuple):
    """q over the global variables, by name. Messages to a Gaussian are about its origin, so shards share those.

    `beliefs` is keyed by first variable. A joint holds only the `pairs` of elements that the data so far has
    multiplied; new data may add to them, so its belief is kept as natural parameters.
    """

    origins: dict[str, np.ndarray]
    beliefs: dict[str, Any]
    pairs: dict[tuple[str, str], tuple[np.ndarray, np.ndarray]]


def named(messages: Messages) -> NamedMessages:
    return {(variable.name, statistic): value for (variable, statistic), value in messages.items()}


def combined(*parts: tuple[float, Mapping[Any, np.ndarray]]) -> dict[Any, np.ndarray]:
    """A weighted sum of messages. One that a part lacks is zero there."""
    total: dict[Any, np.ndarray] = {}
    for weight, messages in parts:
        for key, value in messages.items() if weight else ():
            value = value if weight == 1 else weight * value
            total[key] = total[key] + value if key in total else value
    return total


class ComputedInbox(Inbox):
    def __init__(self, read: Callable[[], np.ndarray], shape: tuple[int, ...], plates: int, sources: Any) -> None:
        super().__init__(Operand(Input(shape, read, sources), tuple(range(len(shape)))), shape, plates)

    def read(self, rows: Rows | None = None) -> np.ndarray:
        assert self.operand is not None
        array = self.operand.tensor.get()
        return array if rows is None or len(array) == 1 else take(array, 0, rows.index)


class Shard:
    """The part of an `engine` that knows which nodes are local: those on the named `plates`.

    A `shared` q-factor is a global one with a local factor. It receives the messages from `outside`, plus its global
    factors' times `prior_weight`, plus its local factors' times `local_weight`. With nothing outside and weights of 1,
    which is how it starts, the engine is an ordinary one.

    Parameters
    ----------
    graph, plates
        The model on this piece, with its groups chosen, and the names of its local plates.
    known
        The global beliefs to start from.
    scale
        How many times larger than this piece the data behind the global beliefs is.
    changing
        The arrays that `engine.set_values` may replace by another piece's.
    follows
        Whether the global origins move only through `follow`, as they must where several shards' messages are added.
    make
        Makes the engine from the graph, `changing` and `shard`.
    """

    engine: Any
    _holding = False

    def __init__(
        self,
        graph: FactorGraph,
        plates: Iterable[str],
        known: Globals | None = None,
        scale: float = 1.0,
        *,
        changing: Iterable[str] = (),
        follows: bool = False,
        make: Callable[..., Core] = Core,
    ) -> None:
        self.plates, self.scale, self._known_origins = frozenset(plates), scale, known.origins if known else {}
        self.outside: NamedMessages = {}
        self.prior_weight, self.local_weight, self._follows = 1.0, 1.0, follows
        self.constant = 0.0  # the outside factors' share of the ELBO, less `pairing(outside)`
        if known is not None and known.pairs:
            graph = graph.copy()
            graph.pairs = known.pairs
        make(graph, changing=changing, shard=self)
        if known is not None:
            self.take(known)

    @property
    def graph(self) -> FactorGraph:
        return self.engine.graph

    @property
    def elements(self) -> int:
        """The number of elements on the local plates."""
        return sum(self.graph[name].size for name in self.plates)

    def is_local(self, node: Any) -> bool:
        return any(plate.name in self.plates for plate in node.plates)

    def qfactor_of(self, name: str) -> Any:
        """That of a variable of the `compiled` graph; None if this piece has none."""
        return self._program.qfactor_of.get(self.compiled[name]) if name in self.compiled else None

    def leading(self) -> list[QFactor]:
        """The q-factors that a sweep updates first."""
        return leading_qfactors(self._program.qfactors)

    def require_possible(self) -> None:
        """Refuses data that has probability zero whatever q is."""
        with np.errstate(all="ignore"):
            self.engine.require_possible(self._program.known_energy())

    # Compiling

    def first_origins(self, graph: FactorGraph) -> Origins:
        origins, self._known_origins = self._known_origins, {}
        return {graph[name]: origin for name, origin in origins.items()}

    def attach(self, engine: Core) -> Centring:
        """Called with each new compilation, whose shared q-factors it connects."""
        self.engine, self._program, self._changes = engine, engine.program, Source()
        program, graph = engine.program, engine.program.graph
        if engine.remote:
            self._stand_in(engine.remote)
        self.compiled, self.origins, self.qfactors = graph, program.origins, program.qfactors
        self.local_qfactors = [qfactor for qfactor in program.qfactors if self.is_local(qfactor.variables[0])]
        self.global_qfactors = [qfactor for qfactor in program.qfactors if not self.is_local(qfactor.variables[0])]
        self._owners = [frozenset(x for x in program.terms if self.is_local(x) == local) for local in (False, True)]
        self._inboxes: dict[QFactor, list[dict[Key, Inbox]]] = {}
        for qfactor in self.global_qfactors:
            if any(self.is_local(node) for variable in qfactor.variables for node in graph.factors_of(variable)):
                incoming = program.incoming[qfactor]
                self._inboxes[qfactor] = [
                    program.inboxes(qfactor, (message[1:] for message in incoming if message[0] in self._owners[local]))
                    for local in (False, True)
                ]
                self._connect(qfactor)
        self.shared = list(self._inboxes)
        self.stored = list(program.stored.values())  # all of local factors
        self._unsent = [stored.values() for stored in self.stored]
        self._energies: dict[bool, Operand] = {}
        elsewhere = self.global_qfactors if self._follows else [x for x in program.qfactors if not x.at_hand]
        return Centring(program, self.scale, {variable for x in elsewhere for variable in x.variables})

    def delegate(self, remote: Remote | None, origins: Origins) -> None:
        """Compiles again, with neutral beliefs, for local factors that are `remote`; or with None, here."""
        self.engine.remote = remote
        self.engine._compile(origins)

    def _stand_in(self, remote: Remote) -> None:
        program = self._program
        local = [qfactor for qfactor in program.qfactors if self.is_local(qfactor.variables[0])]
        stand_ins = remote.stand_ins(local)
        for qfactor in (qfactor for qfactor in local if qfactor not in stand_ins):
            read, inboxes = partial(remote.message, qfactor), qfactor.inboxes.items()
            qfactor.connect({k: ComputedInbox(partial(read, k), x.shape, x.plates, qfactor.heard) for k, x in inboxes})
        program.qfactors = [stand_ins.get(qfactor, qfactor) for qfactor in program.qfactors]
        program.qfactor_of = {variable: stand_ins.get(x, x) for variable, x in program.qfactor_of.items()}
        program.position = {qfactor: position for position, qfactor in enumerate(program.qfactors)}
        program.incoming |= {other: program.incoming[qfactor] for qfactor, other in stand_ins.items()}
        program.stored = dict(zip(program.stored, remote.stored_stand_ins(list(program.stored.values()))))

    def _connect(self, qfactor: QFactor) -> None:
        """Gives a shared q-factor inboxes that mix its messages, also for statistics that only other data speaks to."""
        layout = {key: (inbox.shape, inbox.plates) for key, inbox in qfactor.inboxes.items()}
        for variable in qfactor.variables:
            for (name, statistic), value in self.outside.items():
                if name == variable.name and (key := (variable, statistic)) not in layout:
                    count = qfactor.plate_count(key)
                    layout[key] = tuple(plate.size for plate in variable.plates) + value.shape[count:], count
        sources = {self._changes, *qfactor.heard}
        qfactor.connect(
            {key: ComputedInbox(partial(self._mixed, qfactor, key), *x, sources) for key, x in layout.items()}
        )

    # Messages

    def _mixed(self, qfactor: QFactor, key: Key) -> np.ndarray:
        name, prior = (key[0].name, key[1]), self._inboxes[qfactor][0].get(key)
        parts = [
            (1.0, self.outside.get(name)),
            (self.prior_weight, None if prior is None else prior.read()),
            (self.local_weight, self.local_messages(qfactor).get(name) if self.local_weight else None),
        ]
        total = combined(*((weight, {key: value}) for weight, value in parts if value is not None))
        return total[key] if total else qfactor.inboxes[key].zeros()

    def local_messages(self, qfactor: QFactor) -> NamedMessages:
        """The sum of the local factors' messages to a shared q-factor."""
        if self.engine.remote:
            return self.engine.remote.local_messages(qfactor)
        return named({key: inbox.read() for key, inbox in self._inboxes[qfactor][1].items()})

    def weigh(self, outside: NamedMessages, prior_weight: float = 1.0, local_weight: float = 1.0) -> None:
        self.outside, self.prior_weight, self.local_weight = outside, prior_weight, local_weight
        self._changes.changed()
        self.engine.forget_residuals()
        for qfactor in self.shared:
            names = {variable.name: variable for variable in qfactor.variables}
            if any(name in names and (names[name], statistic) not in qfactor.inboxes for name, statistic in outside):
                self._connect(qfactor)

    def _own(self, qfactor: QFactor, messages: NamedMessages) -> Messages:
        return {key: messages[key[0].name, key[1]] for key in qfactor.inboxes if (key[0].name, key[1]) in messages}

    def pairing(self, messages: NamedMessages) -> float:
        """The expected log of the factor that would send these messages."""
        own = ((qfactor, self._own(qfactor, messages)) for qfactor in self.shared)
        return math.fsum(
            float(np.sum(x * qfactor.moment(key, ()))) for qfactor, found in own for key, x in found.items()
        )

    @contextmanager
    def moving(self, origins: Origins) -> Iterator[None]:
        """Surrounds a move of origins, and restates the outside messages about the new ones."""
        outside, before = dict(self.outside), self.pairing(self.outside)
        for qfactor in self.shared:
            offsets = {v: self.origins.get(v, 0.0) - origins[v] for v in qfactor.gaussians if v in origins}
            if offsets and (own := self._own(qfactor, outside)):
                for variable, statistic in own:
                    del outside[variable.name, statistic]
                outside |= named(_shifted(qfactor, own, offsets))
        self.outside = outside
        yield
        self.constant += before - self.pairing(outside)

    def follow(self, origins: dict[str, np.ndarray]) -> None:
        """Moves the global origins to those given by name, and any other to zero."""
        now, given = self.origins, {self.compiled[name]: origin for name, origin in origins.items()}
        wanted = {v: np.zeros(v.shape) for v in now if not self.is_local(v)} | given
        if changed := {v: origin for v, origin in wanted.items() if not np.array_equal(now.get(v, np.nan), origin)}:
            self.engine.move_origins(changed)

    # The ELBO

    def _energy(self, local: bool) -> float:
        if local not in self._energies:
            terms = self._program.terms.items()
            self._energies[local] = self._program.tensor(
                x for node, own in terms if self.is_local(node) == local for x in own
            )
        return float(self._energies[local].tensor.get())

    def local_elbo(self) -> float:
        """The local factors' and local q-factors' share of the ELBO."""
        if self.engine.remote:
            return self.engine.remote.local_elbo()
        return self._energy(True) + sum(qfactor.entropy() for qfactor in self.local_qfactors)

    def corrections(self, bound: bool) -> float:
        """What the stored messages add to `local_elbo`, for a true `bound` or else for their estimate."""
        return (passing.bound_correction if bound else passing.evidence_correction)(self._program)

    def global_elbo(self) -> float:
        return self._energy(False) + sum(qfactor.entropy() for qfactor in self.global_qfactors)

    def energy(self, qfactor: QFactor) -> tuple[float, float]:
        """What a safeguarded step climbs: for a shared q-factor, the weighted sum whose gradient its messages are."""
        if qfactor not in self._inboxes:
            return (
                self.local_energy(qfactor)
                if self.is_local(qfactor.variables[0])
                else self.engine.stepper.energy(qfactor)
            )
        outside = [x * qfactor.moment(key, ()) for key, x in self._own(qfactor, self.outside).items()]
        parts = [(float(x.sum()), ROUNDING * float(np.abs(x).sum())) for x in outside]
        parts.append(self.prior_weight * np.array(self.engine.stepper.energy(qfactor, self._owners[False])))
        if self.local_weight:
            parts.append(self.local_weight * np.array(self.local_energy(qfactor)))
        value, noise = np.sum(parts, axis=0)
        return (float(value), float(noise)) if math.isfinite(value) else (-math.inf, 0.0)

    def local_energy(self, qfactor: QFactor) -> tuple[float, float]:
        if self.engine.remote:
            return self.engine.remote.local_energy(qfactor)
        return self.engine.stepper.energy(qfactor, self._owners[True])

    def elbo(self) -> float:
        """With the outside messages as one more factor. The weights play no part."""
        return self.global_elbo() + self.local_elbo() + self.pairing(self.outside) + self.constant

    def magnitude(self) -> float:
        return self._program.magnitude()

    # Single local q-factors, for an engine that asks from another process

    def update(self, qfactor: QFactor, elements: np.ndarray | None) -> QFactor:
        """Updates some elements, or all. Returns the q-factor that then stands for it."""
        if self.engine.is_stepped(qfactor):
            return take_step(self.engine, qfactor, elements)
        qfactor, belief = self.engine.trusted(qfactor.variables[0])
        self.engine.assign(qfactor, belief if elements is None else qfactor.blend(belief, elements))
        return qfactor

    def gains(self, qfactor: QFactor) -> np.ndarray:
        """What updating each element would gain, with the q-factor's shape, whoever set the beliefs."""
        engine = self.engine
        engine.forget_residuals()
        if engine.is_stepped(qfactor):
            return engine.stepper.gains(qfactor)
        return engine.tracker.gains(qfactor, None).reshape(qfactor.shape)

    # Beliefs

    def pairs(self) -> dict[tuple[str, str], tuple[np.ndarray, np.ndarray]]:
        found = {(key[0].name, key[1]): x.pairs(key) for x in self.global_qfactors for key in x.inboxes}
        return {key: pairs for key, pairs in found.items() if pairs is not None}

    def aligned(self, messages: NamedMessages, known: Globals) -> NamedMessages:
        """Messages about the pairs of `known`, as messages about this shard's, which include those."""
        messages = dict(messages)
        for (name, statistic), (rows, _) in self.pairs().items():
            if (key := (name, statistic)) in messages and len(known.pairs[key][0]) < len(rows):
                variable, qfactor = self.compiled[name], self.qfactor_of(name)
                messages[key] = qfactor.on_own_pairs((variable, statistic), known.pairs[key], messages[key])
        return messages

    def global_origins(self) -> dict[str, np.ndarray]:
        return {v.name: origin for v, origin in self._program.origins.items() if not self.is_local(v)}

    def known(self) -> Globals:
        pairs = self.pairs()
        paired = {self.qfactor_of(name) for name, _ in pairs}
        beliefs = {
            x.variables[0].name: named(x.natural(x.belief)) if x in paired else x.snapshot()
            for x in self.global_qfactors
        }
        return Globals(self.global_origins(), beliefs, pairs)

    def can_take(self, known: Globals) -> bool:
        """Whether those beliefs are about this shard's origins, and about no pairs that it lacks."""
        own, pairs = self.global_origins(), self.pairs() if known.pairs else {}
        same = own.keys() == known.origins.keys() and all(own[name] is x for name, x in known.origins.items())
        return same and all(key in pairs and np.array_equal(pairs[key], x) for key, x in known.pairs.items())

    def take(self, known: Globals) -> None:
        """Sets the global beliefs, which must be about this shard's origins."""
        for qfactor in self.global_qfactors:
            belief = known.beliefs.get(qfactor.variables[0].name, qfactor.belief)
            if isinstance(belief, dict):
                belief = qfactor.propose(qfactor.silence() | self._own(qfactor, self.aligned(belief, known)))
            qfactor.commit(belief)

    def soften(self, scale: float = 1.0) -> None:
        """Adds to the concentrations of the shared tables of probabilities, until their next update.

        Under a sparse prior, a category that one row of a table has not yet met would be shut out of it for good.
        One observation counts as `scale`.
        """
        for qfactor in self.shared:
            if qfactor.plates and isinstance(qfactor.variables[0].family, Dirichlet):
                softer = {key: x + scale * _UNSEEN for key, x in qfactor.natural(qfactor.belief).items()}
                self.engine.assign(qfactor, qfactor.propose(softer))

    def settle(self, tol: float) -> None:
        """Fits the local q-factors afresh to the global ones, until a round gains less than `tol` nats a row."""
        for stored, tables in zip(self.stored, self._unsent):
            stored.commit(stored.first() or tables)
        variables = filter(self.is_local, self.compiled.variables)
        with self._held():
            fit_locally(self.engine, variables, math.sqrt(tol), _MOST_ROUNDS, self.local_elbo, tol * self.elements)
        self.match(max(tol, 1e-5))

    def match(self, share: float) -> None:
        """Passes the stored messages with the global beliefs held, until a move is this `share` of the first one.

        At EP's fixed point the beliefs alone decide each message, so a piece need keep none between visits.
        """
        engine, first = self.engine, None
        passed = [block for block in engine.blocks if block.factor]
        with self._held(), np.errstate(all="ignore"):
            for _ in range(_MOST_PASSES if passed else 0):
                gain = sum(engine.stored(block).gains().sum() for block in passed)
                for block in (x for x in engine.blocks if x.factor or self.is_local(x.anchor)):
                    engine.update(block)
                if gain <= share**2 * (first := gain if first is None else first) + 1e-20:
                    break

    @contextmanager
    def _held(self) -> Iterator[None]:
        self._holding = True
        try:
            yield
        finally:
            self._holding = False

    def holds(self, qfactor: QFactor) -> bool:
        """Whether a belief stays as it is, when the stored messages to it move."""
        return self._holding and qfactor in self._inboxes


def _shifted(qfactor: QFactor, messages: Messages, offsets: Origins) -> Messages:
    """Messages about other origins. Alone they may be improper, so they are shifted on top of the q-factor's belief."""
    beliefs = [qfactor.propose(combined((1, qfactor.natural(qfactor.belief)), (1, messages))), qfactor.belief]
    for variable, offset in offsets.items():
        beliefs = [qfactor.shifted(belief, variable, np.asarray(offset)) for belief in beliefs]
    return combined((1, qfactor.natural(beliefs[0])), (-1, qfactor.natural(beliefs[1])))
