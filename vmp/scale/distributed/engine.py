"""The engine behind `infer(g, over=..., client=...)`: global q-factors here, and local ones on Dask workers."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import cloudpickle
import numpy as np

from ...engine.blocks import Block, leading_qfactors
from ...engine.centring import Centring, Origins
from ...engine.core import Core
from ...engine.qfactors.base import Key, Messages, QFactor
from ...engine.qfactors.implicit import ImplicitCategoricalQ
from ...errors import ModelError
from ...families.categorical import Discrete
from ...fitting.engine import Engine
from ...fitting.fit import Fit, History
from ...fitting.settings import Settings
from ...fitting.starts.start import Start
from ...graph.factor_graph import FactorGraph
from ...graph.nodes import Variable
from ...kernels.tensors import Cell
from ...options import generator
from ..shard import ComputedInbox, NamedMessages, Shard, combined
from ..split import Split
from ..split_fit import SplitFit, global_start
from ..transfer import natural_of, row_arrays
from .cluster import Cluster, Handle, Instruction, Traffic, request
from .holder import Follower, Holder
from .remote import RemoteQ, total

_EXACT_START = 2**25  # entries; the start of more than this that is not in memory sees a sample of about a tenth
_MIRRORED = 2**20  # coordinates; a larger local belief never travels with a sweep


def distributed_engine(
    graph: FactorGraph, seed: Any, init: Any, over: Any, client: Any, settings: Settings
) -> tuple["ClusterEngine", Settings]:
    """The engine, and the settings that it can follow."""
    if settings.anneal:
        raise ModelError("anneal does not run on a cluster. Anneal a fit to a sample, and pass that as init=.")
    split = Split(graph, over)
    split.require_units()
    sampled = split.entries > _EXACT_START and any(node.unloaded for node in split.arrays)
    if sampled and settings.moves:
        raise ModelError("moves need all the data on the client. Fit a sample with them, and pass that as init=.")
    engine = ClusterEngine(split, client, seed, init, sampled, settings)
    return engine, replace(settings, moves=False) if sampled else settings


class _GlobalCentring(Centring):
    """Each worker centres its own local Gaussians."""

    def moves(self, qfactor: QFactor, proposal: Any, messages: Messages) -> Origins:
        return {} if isinstance(qfactor, RemoteQ) else super().moves(qfactor, proposal, messages)

    def _move(self, qfactor: QFactor, *arguments: Any, **options: Any) -> Origins:
        return {} if isinstance(qfactor, RemoteQ) else super()._move(qfactor, *arguments, **options)


class _ClusterStart(Start):
    """Starts on the client exactly as a local run would, and then hands the local beliefs to the workers."""

    def begin(self, init: Fit | Mapping[str, Any] | None = None, attempt: int = 0) -> None:
        with self.engine.on_client():
            with np.errstate(all="ignore"):
                self.engine.require_possible(self.engine.program.known_energy())
            super().begin(init, attempt)

    def features_of(self, gate: Any) -> Any:
        if gate not in self.features:
            state = self.engine.state()
            with self.engine.on_client():
                self._take_priors()
                super().features_of(gate)
            self.engine.restore(state)
        return self.features.get(gate)


class ClusterEngine(Shard, Engine):
    """An `Engine` whose local factors are on the workers. `traffic` counts what has travelled.

    Its own graph serves the start and the global factors. If `sampled`, that graph holds only some of the rows.
    A local q-factor is a `RemoteQ`, unless it is mirrored: then it is updated here, from the workers' messages.
    """

    def __init__(self, split: Split, client: Any, seed: Any, init: Any, sampled: bool, settings: Settings) -> None:
        self._remote, self._sampled, self.rng = False, sampled, generator(seed)
        graph, size = split.graph, split.size
        if sampled:
            units = split.sample(max(1, split.size * _EXACT_START // (10 * split.entries)), self.rng, runs=16)
            graph, size, init = split.subgraph(units), len(units), global_start(split, init)
        Shard.__init__(self, graph, split.names, scale=split.size / size)
        if sampled and (self.pairs() or any(block.elements is not None for block in self.blocks)):
            raise split.refusal(
                "the data",
                "it is too large to bring to the client, and this model's joints or coupled plates are laid out "
                "from all of it. Pass NumPy arrays.",
            )
        self.graph.pairs = self.program.graph.pairs = self.pairs()
        self.cluster = Cluster(client, split, self.program.graph, settings.threads)
        self._sent: dict[str | None, tuple[Any, Handle]] = {}
        self._mirrored = self._to_mirror(settings.accelerate)
        self.start = _ClusterStart(self)
        self.start.begin(init)
        self._colours: dict[Block, Handle] = {}
        for block in self.local_blocks:
            if isinstance(qfactor := self.qfactor(block), RemoteQ):
                block.shape = qfactor.shape
                vars(block).pop("size", None)
                if block.elements is not None:
                    self._colours[block] = qfactor.selection(block.elements)

    def _to_mirror(self, accelerate: bool) -> set[Variable]:
        """The local q-factors that a local run searches along or jumps, which takes all of a belief in one place."""
        graph, leaders, mirrored = self.program.graph, leading_qfactors(self.program), set[Variable]()
        for qfactor in self.local_qfactors:
            variable = qfactor.variables[0]
            learned = any(not parent.complete for node in graph.densities(variable) for parent in node.parents)
            jumps = accelerate and not isinstance(variable.family, Discrete) and (learned or qfactor not in leaders)
            if not self._sampled and qfactor.weight <= _MIRRORED:
                mirrored.update(qfactor.variables if jumps or self.is_stepped(qfactor) else ())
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

    def _compile(self, origins: Origins) -> None:
        super()._compile(origins)
        self._answers: dict[Any, Cell] = {}
        if not self._remote:
            return
        for qfactor in (qfactor for qfactor in self.local_qfactors if qfactor.variables[0] in self._mirrored):
            inboxes = qfactor.inboxes.items()
            qfactor.connect(
                {
                    k: ComputedInbox(partial(self._heard, qfactor, k), x.shape, x.plates, qfactor.heard)
                    for k, x in inboxes
                }
            )
        remote = {
            qfactor: RemoteQ(qfactor, self)
            for qfactor in self.local_qfactors
            if qfactor.variables[0] not in self._mirrored
        }
        program, self.local_qfactors = self.program, [remote.get(qfactor, qfactor) for qfactor in self.local_qfactors]
        program.qfactors = [remote.get(qfactor, qfactor) for qfactor in program.qfactors]
        program.qfactor_of = {
            variable: remote.get(qfactor, qfactor) for variable, qfactor in program.qfactor_of.items()
        }
        program.position = {qfactor: position for position, qfactor in enumerate(program.qfactors)}
        program.incoming |= {remote[qfactor]: program.incoming[qfactor] for qfactor in remote}
        self.stepper.qfactors = dict.fromkeys(remote.get(qfactor, qfactor) for qfactor in self.stepper.qfactors)
        if self.stepper._errors:
            self.stepper.error = partial(self._answer, Follower.error)  # type: ignore[method-assign]
        self._centring = _GlobalCentring(program, self.scale)

    @contextmanager
    def on_client(self) -> Iterator[None]:
        """Inside, this is an ordinary engine with neutral beliefs. What it then holds is handed out."""
        if self._remote:
            self._remote = False
            self._compile({})
        yield
        old, self._remote = self.program, True
        self._compile({v: origin for v, origin in old.origins.items() if v in self._mirrored or not self.is_local(v)})
        for qfactor in [*self.global_qfactors, *self.local_qfactors]:
            twin = old.qfactor_of[qfactor.variables[0]]
            if not isinstance(qfactor, RemoteQ):
                qfactor.commit(twin.snapshot())
            elif self._sampled:
                context = self._context(self.global_qfactors)
                qfactor.commit(self.cluster.handle(Holder.answer, qfactor.variable.name, context, Follower.settled))
            else:
                qfactor.commit(qfactor.sent(twin))

    # Questions

    def _on_workers(self, qfactor: QFactor | None) -> Handle:
        """A q-factor's belief, or with None the global origins. Each travels once, however many questions need it."""
        if isinstance(qfactor, RemoteQ):
            return qfactor.belief
        name = None if qfactor is None else qfactor.variables[0].name
        value: Any = self.program.origins if qfactor is None else qfactor.snapshot()
        if name not in self._sent or self._sent[name][0] is not value:
            method: Callable[..., Any] = Holder.value
            if qfactor is None:
                sent: Any = self.global_origins()
            elif qfactor.variables[0] in self._mirrored:
                method, sent = Holder.given, natural_of(qfactor, value, self.plates)
            else:
                sent = replace(value)  # less its caches
            self._sent[name] = value, self.cluster.handle(method, name, sent, size=len(cloudpickle.dumps(sent)))
        return self._sent[name][1]

    def _context(self, qfactors: list[QFactor]) -> Handle:
        qfactors = [qfactor for qfactor in qfactors if qfactor in self._inboxes or self.is_local(qfactor.variables[0])]
        names = [qfactor.variables[0].name for qfactor in qfactors]
        return self.cluster.handle(Holder.context, None, names, *map(self._on_workers, [None, *qfactors]))

    def _read_by(self, qfactor: QFactor | None, itself: bool) -> list[QFactor]:
        return [
            x
            for x in self.program.qfactors
            if qfactor is None or x.source in qfactor.heard or (itself and x is qfactor)
        ]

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
                self.cluster.ask(Holder.answer, name, self.context(qfactor, itself), question, *arguments)
            )
        return cell.value

    def _heard(self, qfactor: QFactor, key: Key) -> np.ndarray:
        """The message to a mirrored q-factor."""
        gather = partial(self.cluster.joined, base=lambda: natural_of(qfactor, qfactor.neutral(), self.plates))
        heard = self._answer(
            Follower.messages_to, qfactor, row_arrays(qfactor, {}, self.plates), itself=False, gather=gather
        )
        return heard.arrays.get((key[0].name, key[1]), qfactor.inboxes[key].zeros())

    def local_messages(self, qfactor: QFactor) -> NamedMessages:
        if not self._remote:
            return super().local_messages(qfactor)
        return self._answer(
            Shard.local_messages, qfactor, itself=False, gather=lambda x: combined(*zip([1] * len(x), x))
        )

    def local_energy(self, qfactor: QFactor) -> tuple[float, float]:
        if not self._remote:
            return super().local_energy(qfactor)
        return self._answer(Shard.local_energy, qfactor, gather=lambda x: tuple(np.sum(list(filter(None, x)), axis=0)))

    def energy(self, qfactor: QFactor) -> tuple[float, float]:
        return self.local_energy(qfactor) if self.is_local(qfactor.variables[0]) else super().energy(qfactor)

    def local_elbo(self) -> float:
        return self._answer(Shard.local_elbo) if self._remote else super().local_elbo()

    def _magnitude(self) -> float:
        return self._answer(Core._magnitude)

    # Updates and residuals of remote q-factors

    def _update(self, block: Block, chosen: np.ndarray | None) -> None:
        if isinstance(qfactor := self.qfactor(block), RemoteQ):
            selection = self._colours.get(block) if chosen is None else qfactor.selection(chosen)
            self.assign(
                qfactor, qfactor.updated(selection) if selection or self.is_stepped(qfactor) else qfactor.proposal()
            )
            self.updates += block.size if chosen is None else len(chosen)
        else:
            super()._update(block, chosen)

    def assign(self, qfactor: QFactor, belief: Any, disturb: bool = True) -> None:
        if not isinstance(qfactor, RemoteQ):
            return super().assign(qfactor, belief, disturb)
        qfactor.commit(belief)  # it is made with the next question, and a worker refuses it then if it is improper
        return self._residuals.forget()

    def residual(self, block: Block | str, per_element: bool = False) -> Any:
        match self.parts(block):
            case [(one, None)] if not (per_element or one.rows) and isinstance(self.qfactor(one), RemoteQ):
                return max(self._answer(Follower.gain, self.qfactor(one)), 0.0)
        return super().residual(block, per_element)

    def _gains(self, block: Block) -> np.ndarray:
        if not isinstance(qfactor := self.qfactor(block), RemoteQ):
            return super()._gains(block)
        gains = self._answer(Follower.gains, qfactor, gather=partial(qfactor.gathered, plates=qfactor.plates))
        return np.broadcast_to(gains, qfactor.shape).ravel()

    def pending(self, block: Block, threshold: float) -> tuple[np.ndarray, np.ndarray]:
        if not isinstance(qfactor := self.qfactor(block), RemoteQ):
            return super().pending(block, threshold)
        context, flat, gains = self.context(qfactor, itself=True), [np.zeros(0, np.intp)], [np.zeros(0)]
        answers = self.cluster.ask(Holder.answer, qfactor.variable.name, context, Follower.gains_over, threshold)
        for place, (positions, own) in (pair for pair in zip(self.cluster.places, answers) if pair[1]):
            rows, row = place.rows[qfactor.plate.name], positions[:, qfactor.plates.index(qfactor.plate)]
            row[:] = row + rows.start if isinstance(rows, slice) else rows[row]
            flat, gains = [*flat, np.ravel_multi_index(tuple(positions.T), qfactor.shape)], [*gains, own]
        elements, first = np.unique(np.concatenate(flat), return_index=True)
        chosen = block.among(elements)
        return chosen, np.concatenate(gains)[first[np.searchsorted(elements, chosen)]]

    # What needs all of q

    def posterior(self, history: History | None = None) -> Fit:
        """q as it is now. Its local beliefs stay on the workers until they are read."""
        return ClusterFit(self, history or History())

    def _gathered(self) -> Core:
        return self.posterior().resume()

    def elbo(self, node: str | None = None) -> float:
        return super().elbo() if node is None else self._gathered().elbo(node)

    def elbo_terms(self) -> dict[str, float]:
        return self._gathered().elbo_terms()

    def message(self, sender: str, receiver: str) -> dict[str, np.ndarray]:
        return self._gathered().message(sender, receiver)

    def _worst_factor(self) -> str:
        if not self._remote:
            return super()._worst_factor()
        return min(self.cluster.ask(Holder.answer, None, self.context(), Follower.worst_factor))[1]


class ClusterFit(SplitFit):
    """If the cluster has gone when a local belief is first read, its instructions are followed on the client."""

    def __init__(self, engine: ClusterEngine, history: History) -> None:
        super().__init__(engine.cluster.split, Fit(engine, history), engine.known())
        self.elbo, self.elbo_se = self.part.elbo, self.part.elbo_se
        self._cluster, qfactors = engine.cluster, engine.program.qfactors
        self._remote = {x.variable.name: (x, x.belief) for x in qfactors if isinstance(x, RemoteQ)}
        names, beliefs = [x.variables[0].name for x in qfactors], map(engine._on_workers, [None, *qfactors])
        self._context = Instruction(Holder.context, None, names, *beliefs)

    @property
    def traffic(self) -> Traffic:
        return self._cluster.traffic

    def _whole_engine(self) -> Shard:
        cluster = self._cluster
        for qfactor, belief in self._remote.values() if cluster.client.status == "running" else ():
            if isinstance(qfactor.twin, ImplicitCategoricalQ) and belief.instruction.method is Holder.answer:
                # It is far larger than the beliefs that it was made from.
                for other in (x for x in belief.instruction.parents[0].parents if x.qfactor in self._remote):
                    self._remote[other.qfactor][0].fetch(Handle(other))
            else:
                qfactor.fetch(belief)
        holder = Holder(self.graph, None, self._split.names, cluster.names)
        return holder.run(request(Instruction(Holder.entered, None, self._context), set(), set(), None))
