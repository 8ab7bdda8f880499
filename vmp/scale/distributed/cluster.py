"""Asking questions of the shards on Dask workers, and rebuilding a shard whose worker has died.

A local belief exists only on the workers. The client holds the instruction that makes it: a method of `Worker`, whose
arguments may be the results of earlier instructions. A worker is sent each once, when a question first needs it; a new
worker is sent them all, and arrives at the same beliefs.
"""

import pickle
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from itertools import count
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakSet

import cloudpickle
import dask
import distributed
import numpy as np
from dask.optimization import cull

from ...engine.transfer import RowArrays
from ...errors import ModelError
from ...graph.data.rebind import in_memory, with_counts
from ...graph.factor_graph import FactorGraph
from ...graph.plates import Plate
from ..split import Split
from .worker import Forgotten, Ref, Request, Worker, serve

_POLL = 0.5  # seconds between checks that a silent worker still lives
_PATIENCE = 60.0  # seconds to wait for a worker when there is none
_PAUSES = 4  # checks in a row that find a worker paused, after which its shard moves
_ATTEMPTS = 5
_INLINE = 2**20  # bytes; a larger request goes around the scheduler's task graph
_LOST = (CancelledError, distributed.KilledWorker, OSError)
_numbers = count()


class Instruction:
    """`history` is about how many bytes the client holds for it and for what it derives from."""

    def __init__(self, method: Callable[..., Any], qfactor: str | None, *arguments: Any, size: int = 0) -> None:
        self.number, self.qfactor = next(_numbers), qfactor
        self.become(method, *arguments, size=size)

    def become(self, method: Callable[..., Any], *arguments: Any, size: int = 0) -> None:
        """Another way to the same result."""
        self.method, self.arguments = method, [x.instruction if isinstance(x, Handle) else x for x in arguments]
        self.parents = [x for x in self.arguments if isinstance(x, Instruction)]
        leaves = sum(parent.history for parent in self.parents if not parent.parents)
        self.history: int = size + leaves + max((x.history for x in self.parents if x.parents), default=0)


@dataclass(eq=False)
class Handle:
    """A claim on an instruction's result: the workers keep that result for as long as this lives."""

    instruction: Instruction
    nbytes = 2**62  # so that nothing holds one merely to keep a record


def request(question: Instruction, known: set[int], keep: set[int], rows: dict[str, Any] | None) -> Request:
    """The instructions that lead from the `known` results to an answer, for the shard with some `rows`."""
    needed, waiting = {question.number: question}, [question]
    while waiting:
        for parent in waiting.pop().parents:
            if parent.number not in known and parent.number not in needed:
                needed[parent.number] = parent
                waiting.append(parent)

    def sent(argument: Any) -> Any:
        if isinstance(argument, Instruction):
            return Ref(argument.number)
        return argument.at(rows[argument.plate]) if rows and isinstance(argument, RowArrays) else argument

    instructions = [(number, x.method, x.qfactor, list(map(sent, x.arguments))) for number, x in sorted(needed.items())]
    return Request(instructions, keep & (known | needed.keys()))


class Traffic(NamedTuple):
    """Totals so far, over all shards. Placing the data is not counted."""

    requests: int = 0
    sent: int = 0  # bytes
    received: int = 0


@dataclass(eq=False)
class _Place:
    units: slice
    rows: dict[str, Any]
    worker: str | None = None
    threads: int | None = None
    state: Any = None  # the future of its `Worker`
    known: set[int] = field(default_factory=set)


class Cluster:
    """One shard for each worker that the client has at the start."""

    def __init__(self, client: Any, split: Split, model: FactorGraph, threads: int | None) -> None:
        if not isinstance(client, distributed.Client) or client.asynchronous:
            raise ModelError(f"client must be a blocking dask.distributed.Client, and {client!r} is not.")
        self.client, self.split, self.traffic, self._threads = client, split, Traffic(), threads
        self._skeleton = in_memory(split.subgraph(slice(0, 1)))
        self._skeleton.pairs = model.pairs
        self._skeleton.definitions, self._skeleton.design = {}, None  # they hold the nodes of all the data
        self.names = frozenset(variable.name for variable in model.variables)
        self._handles: WeakSet[Handle] = WeakSet()
        parts = split.even(len(self._workers()))
        self.places = [_Place(units, {x.name: rows for x, rows in split.rows(units).items()}) for units in parts]

    def handle(self, method: Callable[..., Any], qfactor: str | None, *arguments: Any, size: int = 0) -> Handle:
        self._handles.add(handle := Handle(Instruction(method, qfactor, *arguments, size=size)))
        return handle

    def joined(self, parts: list[RowArrays | None], base: Callable[[], RowArrays]) -> RowArrays:
        """The shards' answers as one. `base()` serves the rows of a shard that has none."""
        plate = (next(filter(None, parts), None) or base()).plate
        found = [(place.rows[plate], part) for place, part in zip(self.places, parts) if part is not None]
        if len(found) < len(parts):
            found.insert(0, (slice(None), base()))
        arrays, axes = {}, {key: axis for _, part in found for key, axis in part.axes.items()}
        for key, axis in axes.items():
            given = [(rows, part.arrays.get(key, np.zeros(()))) for rows, part in found]
            first = given[0][1]
            if first.ndim and first.shape[axis] == 1 and all(np.array_equal(first, x) for _, x in given):
                arrays[key] = first
                continue
            others = np.broadcast_shapes(*(x.shape[:axis] + x.shape[axis + 1 :] for _, x in given))
            arrays[key] = np.zeros((*others[:axis], self.split.graph[plate].size, *others[axis:]))
            for rows, values in given:
                arrays[key][(slice(None),) * axis + (rows,)] = values
        return RowArrays(plate, arrays, axes)

    def _statuses(self) -> dict[str, str]:
        """Each worker's, such as "running" or "paused"."""
        everyone = self.client.sync(self.client.scheduler.identity)["workers"]
        return {address: worker["status"] for address, worker in everyone.items()}

    def _workers(self) -> dict[str, int]:
        """The threads of each worker that takes tasks. It waits for one."""
        deadline, demand = time.monotonic() + _PATIENCE, None
        while True:
            statuses = self._statuses()
            if workers := {x: count for x, count in self.client.nthreads().items() if statuses.get(x) == "running"}:
                return workers
            if time.monotonic() > deadline:
                state = "paused for lack of memory. Give them more" if statuses else "absent. Start one"
                raise ModelError(f"for {_PATIENCE:.0f} s, the cluster's workers have been {state}, and run again.")
            if demand is None:  # an adaptive cluster starts workers only for tasks
                demand = self.client.submit(int, pure=False)
            time.sleep(_POLL / 5)

    def _build(self, place: _Place) -> None:
        client, workers, loads = self.client, self._workers(), Counter(x.worker for x in self.places if x is not place)
        piece = self.split.piece(place.units)
        arrays = {name: x.counts if isinstance(x, Plate) else x for name, x in piece.items()}
        lazy = {name: values for name, values in arrays.items() if dask.is_dask_collection(values)}
        piece |= {name: x.changed(counts=None) if isinstance(x := piece[name], Plate) else None for name in lazy}
        chunks = [chunk for array in lazy.values() for chunk in _persisted(array)]
        held = Counter(x for holders in client.who_has(chunks).values() for x in holders) if chunks else Counter[str]()
        place.worker = min(sorted(workers), key=lambda worker: (loads[worker], -held[worker]))
        place.threads, place.known = self._threads or workers[place.worker], set()
        (eager,) = client.scatter([SimpleNamespace(piece=piece)], workers=[place.worker], hash=False)
        computed = dict(zip(lazy, client.compute(list(lazy.values()))))
        model = cloudpickle.dumps((self._skeleton, self.split.names, self.names))
        place.state = client.submit(_worker, model, eager, computed, workers=[place.worker], pure=False)

    def _send(self, place: _Place, question: Instruction, keep: set[int]) -> tuple[Any, set[int]]:
        try:
            if place.state is None:
                self._build(place)
            asked = request(question, place.known, keep, place.rows)
            payload = cloudpickle.dumps(asked, pickle.HIGHEST_PROTOCOL)
            requests, sent, received = self.traffic
            self.traffic = Traffic(requests + 1, sent + len(payload), received)
            if len(payload) > _INLINE:
                payload = self.client.scatter(payload, workers=[place.worker], hash=False)
            future = self.client.submit(serve, place.state, payload, place.threads, workers=[place.worker], pure=False)
        except _LOST:
            return None, set()
        return future, asked.keep

    def _reply(self, place: _Place, future: Any) -> bytes | None:
        """None if the shard was lost."""
        paused = 0
        while future is not None:
            try:
                if not future.done():
                    future.exception(_POLL)  # only waits: to time out while fetching would cancel other fetches
                return future.result(_PATIENCE)
            except Forgotten:
                place.known = set()
                return None
            except _LOST as error:
                if isinstance(error, OSError) and future.status == "error":
                    raise  # the task's own, such as a file that the workers cannot see
                if not isinstance(error, TimeoutError):
                    break
                status = self._statuses().get(str(place.worker))
                paused = 0 if status == "running" else paused + 1
                if status is None or paused > _PAUSES:
                    break
        place.state = None
        return None

    def ask(self, method: Callable[..., Any], qfactor: str | None, *arguments: Any) -> list[Any]:
        """Each shard's answer, in the order of the data."""
        question = Instruction(method, qfactor, *arguments)
        keep = {handle.instruction.number for handle in list(self._handles)}
        replies: dict[_Place, bytes] = {}
        for _ in range(_ATTEMPTS):
            pending = {place: self._send(place, question, keep) for place in self.places if place not in replies}
            try:
                for place, (future, kept) in list(pending.items()):
                    if (reply := self._reply(place, future)) is not None:
                        replies[place], place.known = reply, kept
                    del pending[place]
            finally:
                for place, (_, kept) in pending.items():  # after an error, only what was surely kept is known
                    place.known &= kept
            if len(replies) == len(self.places):
                self.traffic = self.traffic._replace(received=self.traffic.received + sum(map(len, replies.values())))
                return [pickle.loads(replies[place]) for place in self.places]
        raise ModelError(
            f"a shard's worker was lost {_ATTEMPTS} times in a row. Each must hold its share of the data and of "
            "the local beliefs: add workers, or give them more memory."
        )


def _persisted(array: Any) -> list[Any]:
    """The chunks already on the workers that a Dask array is made from."""
    needed, _ = cull(dict(array.__dask_graph__()), array.__dask_keys__())
    return distributed.futures_of(list(needed.values()))


def _worker(model: bytes, eager: SimpleNamespace, computed: dict[str, Any]) -> Worker:
    graph, plates, names = pickle.loads(model)
    counted = {name: with_counts(x, computed[name]) for name in computed if (x := eager.piece[name]) is not None}
    return Worker(graph, eager.piece | computed | counted, plates, names)
