"""An engine on a piece of the data, whose global q-factors also hear from outside that piece."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..engine.centring import Centring, Origins
from ..engine.checks import check_graph, parents_first
from ..engine.core import Core
from ..engine.priors import climb_from_priors
from ..engine.qfactors.base import Inbox, Key, Messages, QFactor
from ..engine.qfactors.implicit import ImplicitCategoricalQ
from ..engine.qfactors.joint_gaussian import JointGaussianQ
from ..engine.qfactors.mean_field import MeanFieldQ
from ..engine.stepping import ROUNDING
from ..families import Dirichlet
from ..graph.batching import Batching
from ..graph.factor_graph import FactorGraph
from ..kernels.device import is_on
from ..kernels.planner import Operand
from ..kernels.tensors import Input, Rows, Source, take

NamedMessages = dict[tuple[str, str], np.ndarray]  # by the names of a variable and a statistic, which shards share

_MOST_ROUNDS = 200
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


class Shard(Core):
    """A `Core` whose nodes on the named `plates` are local. A `shared` q-factor is a global one with a local factor.

    A shared q-factor receives `held`, plus its global factors' messages times `prior_weight`, plus its local factors'
    times `local_weight`. With nothing held and weights of 1, which is how it starts, this is an ordinary engine.
    `scale` is how many times larger than this piece the data behind the global beliefs is.
    """

    def __init__(
        self, graph: FactorGraph, plates: Iterable[str], known: Globals | None = None, scale: float = 1.0
    ) -> None:
        self.plates, self.scale, self._known_origins = frozenset(plates), scale, known.origins if known else {}
        self.held: NamedMessages = {}
        self.prior_weight, self.local_weight, self.constant = 1.0, 1.0, 0.0
        if known is not None and known.pairs:
            graph = graph.copy()
            graph.pairs = known.pairs
        Core.__init__(self, graph)
        self.local_blocks = [block for block in self.blocks if self.is_local(block.anchor)]
        if known is not None:
            self.take(known)

    @property
    def elements(self) -> int:
        """The number of elements on the local plates."""
        return sum(self.graph[name].size for name in self.plates)

    def is_local(self, node: Any) -> bool:
        return any(plate.name in self.plates for plate in node.plates)

    # Compiling

    def _folded(self) -> Batching:
        check_graph(self.graph)
        return Batching(self.graph, kept=self.plates)

    def _compile(self, origins: Origins) -> None:
        graph = self.batching.graph
        super()._compile({graph[name]: origin for name, origin in self._known_origins.items()} or origins)
        self._known_origins, self._outside, program = {}, Source(), self.program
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
        self._energies: dict[bool, Operand] = {}
        self._centring = Centring(program, self.scale)

    def _connect(self, qfactor: QFactor) -> None:
        """Gives a shared q-factor inboxes that mix its messages, also for statistics that only other data speaks to."""
        layout = {key: (inbox.shape, inbox.plates) for key, inbox in qfactor.inboxes.items()}
        for variable in qfactor.variables:
            for (name, statistic), value in self.held.items():
                if name == variable.name and (key := (variable, statistic)) not in layout:
                    count = qfactor.plate_count(key)
                    layout[key] = tuple(plate.size for plate in variable.plates) + value.shape[count:], count
        sources = {self._outside, *qfactor.heard}
        qfactor.connect(
            {key: ComputedInbox(partial(self._mixed, qfactor, key), *x, sources) for key, x in layout.items()}
        )

    # Messages

    def _mixed(self, qfactor: QFactor, key: Key) -> np.ndarray:
        name, prior = (key[0].name, key[1]), self._inboxes[qfactor][0].get(key)
        parts = [
            (1.0, self.held.get(name)),
            (self.prior_weight, None if prior is None else prior.read()),
            (self.local_weight, self.local_messages(qfactor).get(name) if self.local_weight else None),
        ]
        total = combined(*((weight, {key: value}) for weight, value in parts if value is not None))
        return total[key] if total else qfactor.inboxes[key].zeros()

    def local_messages(self, qfactor: QFactor) -> NamedMessages:
        """The sum of the local factors' messages to a shared q-factor."""
        return named({key: inbox.read() for key, inbox in self._inboxes[qfactor][1].items()})

    def weigh(self, held: NamedMessages, prior_weight: float = 1.0, local_weight: float = 1.0) -> None:
        self.held, self.prior_weight, self.local_weight = held, prior_weight, local_weight
        self._outside.changed()
        self._residuals.forget()
        for qfactor in self.shared:
            names = {variable.name: variable for variable in qfactor.variables}
            if any(name in names and (names[name], statistic) not in qfactor.inboxes for name, statistic in held):
                self._connect(qfactor)

    def _own(self, qfactor: QFactor, messages: NamedMessages) -> Messages:
        return {key: messages[key[0].name, key[1]] for key in qfactor.inboxes if (key[0].name, key[1]) in messages}

    def pairing(self, messages: NamedMessages) -> float:
        """The expected log of the factor that would send these messages."""
        own = ((qfactor, self._own(qfactor, messages)) for qfactor in self.shared)
        return math.fsum(
            float(np.sum(x * qfactor.moment(key, ()))) for qfactor, found in own for key, x in found.items()
        )

    def move_origins(self, origins: Origins) -> None:
        held, before = dict(self.held), self.pairing(self.held)
        for qfactor in self.shared:
            offsets = {v: self.program.origins.get(v, 0.0) - origins[v] for v in qfactor.gaussians if v in origins}
            if offsets and (own := self._own(qfactor, held)):
                for variable, statistic in own:
                    del held[variable.name, statistic]
                held |= named(_shifted(qfactor, own, offsets))
        self.held = held
        super().move_origins(origins)
        self.constant += before - self.pairing(held)

    # The ELBO

    def _energy(self, local: bool) -> float:
        if local not in self._energies:
            terms = self.program.terms.items()
            self._energies[local] = self.program.tensor(
                x for node, own in terms if self.is_local(node) == local for x in own
            )
        return float(self._energies[local].tensor.get())

    def local_elbo(self) -> float:
        """The local factors' and local q-factors' share of the ELBO."""
        return self._energy(True) + sum(qfactor.entropy() for qfactor in self.local_qfactors)

    def global_elbo(self) -> float:
        return self._energy(False) + sum(qfactor.entropy() for qfactor in self.global_qfactors)

    def energy(self, qfactor: QFactor) -> tuple[float, float]:
        """What a safeguarded step climbs: for a shared q-factor, the weighted sum whose gradient its messages are."""
        if qfactor not in self._inboxes:
            return super().energy(qfactor)
        held = [x * qfactor.moment(key, ()) for key, x in self._own(qfactor, self.held).items()]
        parts = [(float(x.sum()), ROUNDING * float(np.abs(x).sum())) for x in held]
        parts.append(self.prior_weight * np.array(self.stepper.energy(qfactor, self._owners[False])))
        if self.local_weight:
            parts.append(self.local_weight * np.array(self.local_energy(qfactor)))
        value, noise = np.sum(parts, axis=0)
        return (float(value), float(noise)) if math.isfinite(value) else (-math.inf, 0.0)

    def local_energy(self, qfactor: QFactor) -> tuple[float, float]:
        return self.stepper.energy(qfactor, self._owners[True])

    def elbo(self, node: str | None = None) -> float:
        """With the held messages as one more factor. The weights play no part."""
        if node is None:
            with np.errstate(all="ignore"):
                value = self.global_elbo() + self.local_elbo() + self.pairing(self.held) + self.constant
            if math.isfinite(value):
                return value
        return super().elbo(node)

    # Beliefs

    def pairs(self) -> dict[tuple[str, str], tuple[np.ndarray, np.ndarray]]:
        joints = [qfactor for qfactor in self.global_qfactors if isinstance(qfactor, JointGaussianQ)]
        found = {(key[0].name, key[1]): qfactor.pairs(key) for qfactor in joints for key in qfactor.inboxes}
        return {key: pairs for key, pairs in found.items() if pairs is not None}

    def aligned(self, messages: NamedMessages, known: Globals) -> NamedMessages:
        """Messages about the pairs of `known`, as messages about this shard's, which include those."""
        messages = dict(messages)
        for (name, statistic), (rows, _) in self.pairs().items():
            if (key := (name, statistic)) in messages and len(known.pairs[key][0]) < len(rows):
                variable = self.program.graph[name]
                qfactor: Any = self.program.qfactor_of[variable]
                messages[key] = qfactor.on_own_pairs((variable, statistic), known.pairs[key], messages[key])
        return messages

    def global_origins(self) -> dict[str, np.ndarray]:
        return {v.name: origin for v, origin in self.program.origins.items() if not self.is_local(v)}

    def known(self) -> Globals:
        beliefs = {
            qfactor.variables[0].name: named(qfactor.natural(qfactor.belief))
            if isinstance(qfactor, JointGaussianQ)
            else qfactor.snapshot()
            for qfactor in self.global_qfactors
        }
        return Globals(self.global_origins(), beliefs, self.pairs())

    def shares_origins(self, known: Globals) -> bool:
        own = self.global_origins()
        return own.keys() == known.origins.keys() and all(own[name] is x for name, x in known.origins.items())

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
                self.assign(qfactor, qfactor.propose(softer))

    def settle(self, tol: float) -> None:
        """Fits the local q-factors afresh to the global ones, until a round gains less than `tol` nats a row."""
        sources = {qfactor.source for qfactor in self.local_qfactors}
        with np.errstate(all="ignore"):
            if all(sources.isdisjoint(qfactor.heard) for qfactor in self.local_qfactors):
                self._update_locals()
            else:
                variables = filter(self.is_local, parents_first(self.program.graph))
                climb_from_priors(self, variables, partial(self._climb, tol))

    def _update_locals(self) -> None:
        for block in self.local_blocks:
            self.update(block)

    def _climb(self, tol: float) -> None:
        if self._settled_by_group(math.sqrt(tol)):
            return
        reached = -math.inf
        for _ in range(_MOST_ROUNDS):
            self._update_locals()
            before, reached = reached, self.local_elbo()
            if reached - before <= tol * self.elements:
                break

    def _settled_by_group(self, tol: float) -> bool:
        """Where each row's state hears only from its group's Dirichlet and one looked-up table, as a token's does, each
        group takes just the rounds that it needs to come within `tol` sds.
        """
        groups, gate = self.local_qfactors[0], self.local_qfactors[-1]
        if len(self.local_qfactors) != 2 or not isinstance(gate, ImplicitCategoricalQ) or is_on():
            return False
        if not (isinstance(groups, MeanFieldQ) and isinstance(groups.family, Dirichlet)):
            return False
        logs, tables = groups.moment((groups.variable, "log"), ()), list(gate.messages().values())
        codes = [x.links[0].codes for x in gate.features if x.links and len(x.links) == 1]
        own = [np.array_equal(logs, table) for table in tables]
        if sorted(own) != [False, True] or len(codes) != 2 or len(self.program.graph.factors_of(groups.variable)) != 2:
            return False
        from ..kernels.admixture import fit_groups

        counts = np.ones(gate.size) if gate.counts is None else gate.counts
        prior = np.broadcast_to(groups.belief.concentration, logs.shape)
        other, looked_up = np.argsort(own)
        fitted, _ = fit_groups(prior, tables[other], codes[other], codes[looked_up], counts, tol, _MOST_ROUNDS)
        self.assign(groups, groups.family.belief({"log": fitted}))
        self.update(self.blocks_of[gate.variable][0])
        return True


def _shifted(qfactor: QFactor, messages: Messages, offsets: Origins) -> Messages:
    """Messages about other origins. Alone they may be improper, so they are shifted on top of the q-factor's belief."""
    beliefs = [qfactor.propose(combined((1, qfactor.natural(qfactor.belief)), (1, messages))), qfactor.belief]
    for variable, offset in offsets.items():
        beliefs = [qfactor.shifted(belief, variable, np.asarray(offset)) for belief in beliefs]
    return combined((1, qfactor.natural(beliefs[0])), (-1, qfactor.natural(beliefs[1])))
