"""The client's side of `infer(g, over=..., client=...)`: global q-factors here, and local ones on Dask workers."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import cloudpickle
import numpy as np

from ...engine.blocks import Block
from ...engine.core import Core
from ...engine.qfactors.base import Key, QFactor
from ...engine.remote import NamedMessages
from ...engine.rules.base import StoredMessages
from ...engine.rules.summed import SummedMessages
from ...engine.shard import Shard, combined
from ...engine.transfer import natural_of, row_arrays
from ...errors import ModelError
from ...families.categorical import Discrete
from ...fitting.engine import Engine
from ...fitting.fit import Fit
from ...fitting.history import History
from ...fitting.search.restarts import search
from ...fitting.settings import Settings
from ...fitting.starts.start import Start
from ...graph.data.rebind import in_memory
from ...graph.factor_graph import FactorGraph
from ...graph.nodes import Variable
from ...kernels.contraction.tensors import Cell
from ...options import generator
from ..choosing import choose, pairing_rows
from ..conditioning import conditioned, planned
from ..split import Split
from ..split_fit import SplitFit, global_start
from .cluster import Cluster, Handle, Instruction, Traffic, request
from .remote import RemoteQ, total
from .worker import Worker

_EXACT_START = 2**25  # entries; the start of more than this that is not in memory sees a sample of about a tenth
_MIRRORED = 2**20  # coordinates; a larger local belief never travels with a sweep


def fit_on_cluster(
    graph: FactorGraph, q: str, rule: str | None, seed: Any, init: Any, over: Any, client: Any, settings: Settings
) -> Fit:
    if settings.anneal:
        raise ModelError("anneal does not run on a cluster. Anneal a fit to a sample, and pass that as init=.")
    split = Split(graph, over)
    split.require_units()
    sampled = split.entries > _EXACT_START and any(node.unloaded for node in split.arrays)
    if sampled and settings.moves:
        raise ModelError("moves need all the data on the client. Fit a sample with them, and pass that as init=.")
    coordinator = Coordinator(split, client, q, rule, seed, init, sampled, settings)
    fit: Any = search(coordinator.engine, replace(settings, moves=False) if sampled else settings)
    return conditioned(fit, partial(coordinator.heard, fit), settings) if fit.converged else fit


def _summable(split: Split) -> set[str]:
    """The local factors whose stored messages go only to global Gaussians and their like, and so can be added up."""
    local = (node for node in split.graph.factors if node.name in split.local)
    read = {node.name: [x for x in node.variables if x.observed is None or x is not node.out] for node in local}
    return {
        name
        for name, own in read.items()
        if all(x.complete or not (x.is_discrete or x.name in split.local) for x in own)
    }


class _ClusterStart(Start):
    """Starts on the client exactly as a local run would, and then hands the local beliefs to the workers."""

    def __init__(self, coordinator: "Coordinator") -> None:
        super().__init__(coordinator.engine)
        self._coordinator = coordinator

    def begin(self, init: Fit | Mapping[str, Any] | None = None, attempt: int = 0) -> None:
        with self._coordinator.on_client():
            self._coordinator.shard.require_possible()
            super().begin(init, attempt)

    def features_of(self, gate: Any) -> Any:
        if gate not in self.features:
            state = self.engine.state()
            with self._coordinator.on_client():
                self._take_priors()
                super().features_of(gate)
            self.engine.restore(state)
        return self.features.get(gate)


class Coordinator:
    """The `Remote` of an ordinary `engine`, whose local factors are on the workers.

    The engine's own graph serves the start and the global factors. If `sampled`, it holds only some of the rows.
    A local q-factor is a `RemoteQ`, unless it is mirrored: then the engine updates it, from the workers' messages.
    """

    def __init__(
        self,
        split: Split,
        client: Any,
        q: str,
        rule: str | None,
        seed: Any,
        init: Any,
        sampled: bool,
        settings: Settings,
    ) -> None:
        self._sampled, rng, size = sampled, generator(seed), split.size
        options: dict[str, Any] = {"stores": _summable(split), "rule": rule, "plan": planned}
        if sampled:
            units = split.sample(max(1, split.size * _EXACT_START // (10 * split.entries)), rng, runs=16)
            if (needed := pairing_rows(split, _EXACT_START * split.size // split.entries)) is not None:
                units = np.union1d(units, needed)
            graph, size, init = split.subgraph(units), len(units), global_start(split, init)
            choose(split, q, graph, apart=lambda variable: needed is None and bool(variable.plates), **options)
        else:
            choose(split, q, graph := in_memory(split.graph), **options)
        self.shard = shard = Shard(graph, split.names, scale=split.size / size, make=Engine.unstarted)
        self.engine = engine = shard.engine
        paired = (variable for name, _ in shard.pairs() for variable in shard.qfactor_of(name).variables)
        coupled = (block for block in engine.blocks if block.elements is not None)
        if sampled and (any(x.plates and x.name in engine.graph and needed is None for x in paired) or any(coupled)):
            raise split.refusal(
                "the data",
                "it is too large to bring to the client, and this model's joints or coupled plates are laid out "
                "from all of it. Pass NumPy arrays.",
            )
        engine.graph.pairs = shard.compiled.pairs = shard.pairs()
        self.cluster = Cluster(client, split, shard.compiled, settings.threads)
        self._sent: dict[str | None, tuple[Any, Handle]] = {}
        self._mirrored = self._to_mirror(settings.accelerate)
        engine.rng, engine.start, engine.make_fit = rng, _ClusterStart(self), self._fit
        engine.start.begin(init)
        self._colours: dict[Block, Handle] = {}
        for block in engine.blocks:
            if block.factor:
                block.shape = ()
                vars(block).pop("size", None)
            elif isinstance(qfactor := engine.qfactor(block), RemoteQ):
                block.shape = qfactor.shape
                vars(block).pop("size", None)
                if block.elements is not None:
                    self._colours[block] = qfactor.selection(block.elements)

    def _to_mirror(self, accelerate: bool) -> set[Variable]:
        """The local q-factors that a local run searches along or jumps, which takes all of a belief in one place."""
        graph, leaders, mirrored = self.shard.compiled, self.shard.leading(), set[Variable]()
        for qfactor in self.shard.local_qfactors:
            variable = qfactor.variables[0]
            learned = any(not parent.complete for node in graph.densities(variable) for parent in node.parents)
            jumps = accelerate and not isinstance(variable.family, Discrete) and (learned or qfactor not in leaders)
            if not self._sampled and qfactor.weight <= _MIRRORED:
                mirrored.update(qfactor.variables if jumps or self.engine.is_stepped(qfactor) else ())
            elif jumps:
                warnings.warn(
                    f"{qfactor.name!r} is too large to bring to the client on every sweep, so acceleration leaves it "
                    "out, and the run may need more sweeps than a local one. Pass accelerate=False to silence this.",
                    stacklevel=5,
                )
        return mirrored

    @property
    def traffic(self) -> Traffic:
        return self.cluster.traffic

    # Compiling

    def stand_ins(self, local: list[QFactor]) -> dict[QFactor, QFactor]:
        self._answers: dict[Any, Cell] = {}
        return {qfactor: RemoteQ(qfactor, self) for qfactor in local if qfactor.variables[0] not in self._mirrored}

    def stored_stand_ins(self, twins: list[StoredMessages]) -> list[StoredMessages]:
        receivers = list(dict.fromkeys(qfactor for twin in twins for qfactor in twin.receivers))
        self._receivers = receivers
        return [SummedMessages(twin, self, self.shard, receivers if twin is twins[0] else []) for twin in twins]

    @contextmanager
    def on_client(self) -> Iterator[None]:
        """Inside, the engine is an ordinary one with neutral beliefs. What it then holds is handed out."""
        shard = self.shard
        if self.engine.remote:
            shard.delegate(None, {})
            shard.weigh({})
        yield
        twins, receivers = shard.qfactors, {x for stored in shard.stored for x in stored.receivers}
        shard.weigh({key: x for qfactor in receivers for key, x in shard.local_messages(qfactor).items()})
        shard.delegate(self, {v: x for v, x in shard.origins.items() if v in self._mirrored or not shard.is_local(v)})
        for qfactor, twin in sorted(zip(shard.qfactors, twins), key=lambda pair: not pair[0].at_hand):
            if not isinstance(qfactor, RemoteQ):
                qfactor.commit(twin.snapshot())
            elif self._sampled:
                context = self._context(shard.global_qfactors)
                qfactor.commit(self.cluster.handle(Worker.answer, qfactor.variable.name, context, Worker.settled))
            else:
                qfactor.commit(qfactor.sent(twin))

    # Questions

    def _on_workers(self, qfactor: QFactor | None) -> Handle:
        """A q-factor's belief, or with None the global origins. Each travels once, however many questions need it."""
        if isinstance(qfactor, RemoteQ):
            return qfactor.belief
        name = None if qfactor is None else qfactor.variables[0].name
        value: Any = self.shard.origins if qfactor is None else qfactor.snapshot()
        if name not in self._sent or self._sent[name][0] is not value:
            method: Callable[..., Any] = Worker.value
            if qfactor is None:
                sent: Any = self.shard.global_origins()
            elif qfactor.variables[0] in self._mirrored:
                method, sent = Worker.given, natural_of(qfactor, value, self.shard.plates)
            else:
                sent = replace(value)  # less its caches
            self._sent[name] = value, self.cluster.handle(method, name, sent, size=len(cloudpickle.dumps(sent)))
        return self._sent[name][1]

    def _context(self, qfactors: list[QFactor]) -> Handle:
        qfactors = [
            qfactor for qfactor in qfactors if qfactor in self.shard.shared or self.shard.is_local(qfactor.variables[0])
        ]
        names = [qfactor.variables[0].name for qfactor in qfactors]
        return self.cluster.handle(Worker.context, None, names, *map(self._on_workers, [None, *qfactors]))

    def _read_by(self, qfactor: QFactor | None, itself: bool) -> list[QFactor]:
        always = [*self._receivers, *[qfactor] * itself]
        return [x for x in self.shard.qfactors if qfactor is None or x.source in qfactor.heard or x in always]

    def context(self, qfactor: QFactor | None = None, itself: bool = False) -> Handle:
        """The beliefs that the workers need for a q-factor's messages, or for anything."""
        return self._context(self._read_by(qfactor, itself))

    def _answer(
        self, question: Any, qfactor: QFactor | None = None, *arguments: Any, itself: bool = True, gather: Any = total
    ) -> Any:
        """The shards' answers combined, and kept until a belief that they read changes."""
        if (question, qfactor) not in self._answers:
            self._answers[question, qfactor] = Cell(x.source for x in self._read_by(qfactor, itself))
        cell = self._answers[question, qfactor]
        if cell.value is None:
            name = None if qfactor is None else qfactor.variables[0].name
            cell.value = gather(
                self.cluster.ask(Worker.answer, name, self.context(qfactor, itself), question, *arguments)
            )
        return cell.value

    def message(self, qfactor: QFactor, key: Key) -> np.ndarray:
        plates = self.shard.plates
        gather = partial(self.cluster.joined, base=lambda: natural_of(qfactor, qfactor.neutral(), plates))
        heard = self._answer(Worker.messages_to, qfactor, row_arrays(qfactor, {}, plates), itself=False, gather=gather)
        return heard.arrays.get((key[0].name, key[1]), qfactor.inboxes[key].zeros())

    def local_messages(self, qfactor: QFactor) -> NamedMessages:
        return {} if qfactor in self._receivers else self.summed_messages(qfactor)  # which then come from `outside`

    def summed_messages(self, qfactor: QFactor) -> NamedMessages:
        return self._answer(
            Worker.local_messages, qfactor, itself=False, gather=lambda x: combined(*zip([1] * len(x), x))
        )

    def heard(self, fit: SplitFit) -> NamedMessages:
        """The sum of all the rows' messages, under the beliefs of one of the run's fits."""
        self.engine.load(fit.part.saved)
        messages = combined(*((1, self.summed_messages(qfactor)) for qfactor in self.shard.shared))
        fit.traffic = self.traffic
        return messages

    def corrections(self, bound: bool) -> float:
        return self._answer(Worker.bound_correction if bound else Worker.evidence_correction)

    def local_energy(self, qfactor: QFactor) -> tuple[float, float]:
        if qfactor in self._receivers:
            return 0.0, 0.0
        return self._answer(Worker.local_energy, qfactor, gather=lambda x: tuple(np.sum(list(filter(None, x)), axis=0)))

    def local_elbo(self) -> float:
        return self._answer(Worker.local_elbo)

    def magnitude(self) -> float:
        return self._answer(Worker.magnitude)

    def error(self, qfactor: QFactor | None) -> float:
        return self._answer(Worker.error, qfactor)

    def worst_factor(self) -> str:
        return min(self.cluster.ask(Worker.answer, None, self.context(), Worker.worst_factor))[1]

    # Updates and residuals of remote q-factors

    def updated(self, block: Block, chosen: np.ndarray | None) -> Handle:
        qfactor = self.engine.qfactor(block)
        selection = self._colours.get(block) if chosen is None else qfactor.selection(chosen)
        return qfactor.updated(selection) if selection or self.engine.is_stepped(qfactor) else qfactor.proposal()

    def gain(self, qfactor: QFactor) -> float:
        return self._answer(Worker.gain, qfactor)

    def gains(self, qfactor: Any) -> np.ndarray:
        gains = self._answer(Worker.gains, qfactor, gather=partial(qfactor.gathered, plates=qfactor.plates))
        return np.broadcast_to(gains, qfactor.shape).ravel()

    def pending(self, block: Block, threshold: float) -> tuple[np.ndarray, np.ndarray]:
        qfactor = self.engine.qfactor(block)
        context, flat, gains = self.context(qfactor, itself=True), [np.zeros(0, np.intp)], [np.zeros(0)]
        answers = self.cluster.ask(Worker.answer, qfactor.variable.name, context, Worker.gains_over, threshold)
        for place, (positions, own) in (pair for pair in zip(self.cluster.places, answers) if pair[1]):
            rows, row = place.rows[qfactor.plate.name], positions[:, qfactor.plates.index(qfactor.plate)]
            row[:] = row + rows.start if isinstance(rows, slice) else rows[row]
            flat, gains = [*flat, np.ravel_multi_index(tuple(positions.T), qfactor.shape)], [*gains, own]
        elements, first = np.unique(np.concatenate(flat), return_index=True)
        chosen = block.among(elements)
        return chosen, np.concatenate(gains)[first[np.searchsorted(elements, chosen)]]

    # What needs all of q

    def whole(self) -> Core:
        return self.engine.posterior().resume()

    def _fit(self, engine: Engine, history: History | None) -> Fit:
        """Its local beliefs stay on the workers until they are read."""
        cluster, qfactors = self.cluster, self.shard.qfactors
        names, beliefs = [x.variables[0].name for x in qfactors], map(self._on_workers, [None, *qfactors])
        remote = {x.variable.name: (x, x.belief) for x in qfactors if isinstance(x, RemoteQ)}
        gather = partial(_gathered, cluster, remote, Instruction(Worker.context, None, names, *beliefs))
        fit = SplitFit(cluster.split, Fit(engine, history), self.shard.known(), gather=gather)
        fit.traffic = cluster.traffic
        return fit


def _gathered(cluster: Cluster, remote: dict[Any, tuple[RemoteQ, Handle]], context: Instruction) -> Core:
    """An engine with the beliefs of a context. If the cluster has gone, their instructions are followed here."""
    for qfactor, belief in remote.values() if cluster.client.status == "running" else ():
        if qfactor.twin.implicit and belief.instruction.method is Worker.answer:
            # It is far larger than the beliefs that it was made from.
            for other in (x for x in belief.instruction.parents[0].parents if x.qfactor in remote):
                remote[other.qfactor][0].fetch(Handle(other))
        else:
            qfactor.fetch(belief)
    worker = Worker(cluster.split.graph, None, cluster.split.names, cluster.names)
    return worker.run(request(Instruction(Worker.entered, None, context), set(), set(), None)).engine
