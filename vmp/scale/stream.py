"""`Stream`: one batch after another, each folded into the messages that the global variables keep."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from ..engine.checks import parents_first
from ..engine.remote import NamedMessages
from ..engine.shard import ROUGHLY, Globals, Shard, combined
from ..engine.transfer import take_last_rows
from ..errors import DataError, ModelError, about
from ..families import Dirichlet
from ..fitting import saving
from ..fitting.engine import Engine
from ..fitting.fit import Fit, History
from ..fitting.run import Run
from ..graph.factor_graph import FactorGraph
from ..graph.groups import AUTO
from ..graph.new_data import with_states
from ..graph.plates import Plate
from ..graph.rebind import Rebound, in_memory
from ..graph.timeline import require_continues
from ..kernels.threads import using_threads
from ..options import generator, require_count
from . import filtering
from .choosing import choose
from .growth import distinct, grown, widened
from .pilot import briefly, pilot
from .split import Piece, Split, appended, on_piece

_EARLY_UNITS = 1000
_EARLY_ENTRIES = 2**18
_REFIT, _RESTART = 1.125, 2  # the growth of the early data at which it is fitted again, and from scratch
_SWEEPS = 100
_VISITS = 2**17  # rows times sweeps
_TOL = 1e-4  # nats a row


@dataclass(frozen=True)
class _State:
    """`held` is the sum of the absorbed batches' messages, and `constant` the rest of their share of the ELBO.

    `early` is all the data so far, while that is little. It had `refitted` elements when it was last fitted as one
    batch, and `started` when that was last done from scratch.
    """

    fit: Fit
    known: Globals
    held: NamedMessages = field(default_factory=dict)
    constant: float = 0.0
    early: Piece | None = None
    refitted: int = 0
    started: int = 0
    seen: int = 0


class Stream:
    """Online inference in constant memory. The graph's own data is the first batch.

    Each batch brings new elements of the plate `over`. With `half_life`, a batch's weight halves each time that
    many more elements have come. `init` starts the first batch, as in `infer`.
    """

    def __init__(
        self,
        graph: FactorGraph,
        over: str,
        *,
        q: str = AUTO,
        seed: Any = 0,
        half_life: float | None = None,
        init: Fit | Mapping[str, Any] | None = None,
        threads: int | None = None,
    ) -> None:
        if half_life is not None and not (isinstance(half_life, numbers.Real) and float(half_life) > 0):
            raise ModelError(f"half_life must be a positive number of elements, and is {half_life!r}.")
        if threads is not None:
            require_count("threads", threads)
        self.over, self.half_life, self.threads = Split(graph, over).over.name, half_life, threads
        self._seed = int(generator(seed).integers(2**62))
        split = Split(in_memory(graph), over)
        _choose(split, q)
        if continues := _continues(split):
            filtering.require_filterable(split)
        with using_threads(threads):
            shard, history = self._afresh(split, init)
            self._state = self._absorbed(shard, shard, history, size := split.over.size)
            # What a stream absorbs stays as it was first seen, so the first few rows are better fitted together.
            if not (continues or half_life or split.labelled):
                self._state = replace(self._state, early=_if_small(split, shard), refitted=size, started=size)

    @property
    def seen(self) -> int:
        """How many elements of `over` have come."""
        return self._state.seen

    def posterior(self) -> Fit:
        """q over the global variables and the latest batch's local ones. Later updates do not change it."""
        return self._state.fit

    def update(self, batch: Mapping[str, Any]) -> Self:
        """Takes new data by name, as `fit.predict` does. If it raises, the stream is as it was."""
        split, state = self._checked(batch), self._state
        if split.over.size:
            early = state.early and appended(state.early, split)
            with using_threads(self.threads):
                if early and state.seen + split.over.size >= _REFIT * state.refitted:
                    self._state = self._refitted(split, Split(on_piece(split.graph, early), self.over))
                else:
                    self._state = replace(
                        self._advanced(split), early=early, refitted=state.refitted, started=state.started
                    )
        return self

    def _checked(self, batch: Mapping[str, Any]) -> Split:
        before = Split(self._state.fit.graph, self.over)
        graph, data = grown(before, with_states(before.graph, batch, self.over))
        needed = [node.name for node in before.arrays]
        for name in (name for name in data if name in graph and name not in {*needed, *before.names}):
            raise DataError(f"a batch holds {needed}, and {name!r} is not data on {self.over!r} or on its rows.")
        for name in (name for name in needed if data.get(name) is None):
            raise DataError(f"the batch has no {name!r}. Give it; NaN marks an observation as missing.")
        carried = {before.home(node)[1] for node in before.arrays}
        for index, plate in before.lookups.items():
            if plate not in carried:
                data.setdefault(plate.name, Plate(distinct(data[index.name])))
        rebound = Rebound(graph, data, self.over)
        for plate in rebound.new_plates:
            if plate.name not in before.names:
                raise DataError(
                    f"the batch has {rebound[plate].size} elements along {plate.name!r}, and the model has "
                    f"{plate.size}. A batch renews only {sorted(before.names)}."
                )
        return Split(in_memory(rebound.graph), self.over)

    # Fitting a batch

    def _afresh(self, split: Split, init: Any = None) -> tuple[Shard, History]:
        fit = pilot(split.graph, split.elements, 4 * _sweeps(split), self._seed, init)
        shard = Shard(split.graph, split.names)
        shard.engine.load(fit.saved)
        return shard, replace(fit.history, recording=None)

    def _onward(self, graph: FactorGraph, split: Split, keep: float) -> tuple[Shard, History]:
        """Fits a graph from the current beliefs, with `keep` of the absorbed messages."""
        state = self._state
        known, held, larger = widened(state.known, state.held, state.fit.compiled_graph, graph, split.names)
        shard = Shard(graph, split.names, known, max(1.0, state.seen / split.over.size), make=Engine.unstarted)
        with np.errstate(all="ignore"):
            shard.weigh(shard.aligned(held, known), local_weight=0)
            for variable in (v for v in parents_first(shard.compiled) if v.name in larger):
                shard.engine.assign(*shard.engine.trusted(variable))
        shard.weigh(combined((keep, shard.outside)))
        shard.constant = keep * (shard.constant + state.constant)
        shard.soften()
        shard.settle(ROUGHLY)
        run = Run(shard.engine, briefly(_sweeps(split), _TOL * shard.elements))
        while not (reason := run.sweep()):
            pass
        shard.engine.require_possible(run.history.trace[-1])
        return shard, replace(run.history, stop_reason=reason, recording=None)

    def _advanced(self, split: Split) -> _State:
        state, size = self._state, split.over.size
        continues = _continues(split) and state.fit.graph[self.over].lengths is None
        if not state.seen:
            _choose(split, split.graph.q)
            shard, history = self._afresh(split)
            return self._absorbed(shard, shard, history, size)
        if continues:
            filtering.require_filterable(split)
            with about(self.over):
                require_continues(state.fit.graph[self.over].naming, split.over.naming)
        graph = filtering.continued(split, state.fit) if continues else split.graph
        shard, history = self._onward(graph, split, 0.5 ** (size / self.half_life) if self.half_life else 1.0)
        shown = _last_rows(shard, split) if continues else shard
        return self._absorbed(shard, shown, history, state.seen + size)

    def _refitted(self, split: Split, both: Split) -> _State:
        """Fits `both`, which is the early data and then the batch `split`."""
        size, started = both.over.size, self._state.started
        afresh = size >= _RESTART * started
        shard, history = self._afresh(both) if afresh else self._onward(both.graph, both, keep=0.0)
        new = self._absorbed(shard, _last_rows(shard, split), history, size)
        return replace(new, early=_if_small(both, shard), refitted=size, started=size if afresh else started)

    def _absorbed(self, shard: Shard, shown: Shard, history: History, seen: int) -> _State:
        with np.errstate(all="ignore"):
            messages = {key: x for qfactor in shard.shared for key, x in shard.local_messages(qfactor).items()}
            constant = shard.constant + shard.local_elbo() - shard.pairing(messages)
        fit = _posterior(shown, history, shard.engine.elbo())
        return _State(fit, shard.known(), combined((1, shard.outside), (1, messages)), constant, seen=seen)

    # Saving

    def save(self, path: Any) -> None:
        """Writes the stream to one file, which `Stream.load` resumes and `vmp.load` reads as its posterior."""
        state = self._state
        kept = {name: getattr(state, name) for name in ("held", "constant", "refitted", "started", "seen")}
        kept["early"] = state.early and {name: _stated(x) for name, x in state.early.items()}
        options = {"over": self.over, "half_life": self.half_life, "_seed": self._seed}
        saving.save(state.fit, path, extra={"stream": kept, "options": options})

    @classmethod
    def load(cls, path: Any, custom: Any = (), threads: int | None = None) -> Self:
        """The stream that `save` wrote. `custom` is as in `vmp.load`."""
        loaded, extra = saving.read(path, custom)
        if "stream" not in extra:
            raise DataError(f"{str(path)!r} holds a fit, and not a stream. Read it with vmp.load.")
        stream, kept = cls.__new__(cls), extra["stream"]
        vars(stream).update(extra["options"], threads=threads)
        shard = Shard(loaded.graph, Split(loaded.graph, stream.over).names)
        shard.engine.load(loaded.saved)
        fit = _posterior(shard, loaded.history, loaded.elbo)
        if early := kept["early"]:
            early |= {name: Plate(**x) for name, x in early.items() if isinstance(x, dict)}
        stream._state = _State(fit, shard.known(), **kept)
        return stream

    def __repr__(self) -> str:
        return f"Stream(over={self.over!r}, seen={self.seen:,}, elbo={self._state.fit.elbo:.10g})"


def _choose(split: Split, q: str) -> None:
    """Only the first plate of a joint's member can gain elements."""
    choose(split, q, apart=lambda variable: len(variable.plates) > 1, predicts=not _continues(split))


def _sweeps(split: Split) -> int:
    """Where each unit has its own proportions, many sweeps on a large batch only fit the shared tables to its noise."""
    graph = split.graph
    if not any(isinstance(v.family, Dirichlet) and v.name in split.local for v in graph.variables):
        return _SWEEPS
    return int(np.clip(_VISITS // max(split.elements, 1), 1, _SWEEPS))


def _if_small(split: Split, shard: Shard) -> Piece | None:
    """The data, if it has few rows, or few for each group."""
    small = split.size < _EARLY_UNITS and split.entries < _EARLY_ENTRIES
    exact = len(shard.qfactors) == 1 and not shard.engine.stepper.qfactors  # one conjugate block
    small |= not exact and split.elements < split.fewest
    return split.piece(slice(0, split.size)) if small else None


def _last_rows(shard: Shard, split: Split) -> Shard:
    """The beliefs of a shard whose local plates end with those of `split`, on that graph."""
    shown = Shard(split.graph, split.names, shard.known())
    with np.errstate(all="ignore"):
        take_last_rows(shown, shard)
    return shown


def _posterior(shard: Shard, history: History, elbo: float) -> Fit:
    """Its graph holds the latest batch, and its global beliefs and ELBO answer to every batch."""
    fit = Fit(shard.engine, history)
    fit.elbo, fit.holds_all_data = elbo, False
    return fit


def _continues(split: Split) -> bool:
    """Whether the batches are stretches of one chain."""
    return split.chained and split.over.lengths is None


def _stated(value: Any) -> Any:
    """An entry of a piece, in the types that a file holds."""
    if isinstance(value, Plate):
        return {"size_or_labels": value.size, "counts": value.counts, "lengths": value.lengths}
    return value
