"""From one state of a stream to the next: streaming variational Bayes (Broderick et al., 2013), with a bounded memory.

A batch is fitted together with the sum of the earlier batches' messages, and its own then join that sum. Those messages
answer to q as it was then, so the order of the data would matter. The memory of weighted rows repairs that:

- While the data is little, the memory holds it all, and it is fitted again as one batch.
- With no local variables, the memory's messages are renewed. Only what its rows fail to stand for stays as it was.
- Otherwise the memory is fitted on trial, with split and merge moves, and replaces the sum if it fits clearly better.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..engine.checks import parents_first
from ..engine.remote import NamedMessages
from ..engine.shard import ROUGHLY, Globals, Shard, combined
from ..engine.transfer import take_last_rows
from ..errors import NumericalError, about
from ..families import Dirichlet
from ..fitting.engine import Engine
from ..fitting.fit import Fit
from ..fitting.history import History
from ..fitting.run import Run
from ..graph.data.timeline import require_continues
from ..graph.factor_graph import FactorGraph
from ..graph.nodes import Variable
from . import caveats, coreset, filtering
from .choosing import choose
from .coreset import weights_of
from .growth import widened
from .pilot import briefly, pilot
from .split import Piece, Split, appended, on_piece

_EARLY_UNITS = 1000
_EARLY_ENTRIES = 2**18
_REFIT, _RESTART, _TRIAL = 1.125, 2, 4  # the growth at which the memory is fitted again, from scratch, and on trial
_SWEEPS = 100
_VISITS = 2**17  # rows times sweeps
_TOL = 1e-4  # nats a row
_SURPRISE = 4  # standard errors of a batch's share of the ELBO


@dataclass(frozen=True)
class Memory:
    """Weighted `rows` that stand for all the data so far."""

    rows: Piece
    refitted: int  # the elements that had come when it was last fitted
    started: int = 0  # and when that was last done from scratch; 0 once the data is no longer little
    remainder: NamedMessages = field(default_factory=dict)  # the messages of the data, less those of the rows
    rest: float = 0.0  # likewise for the state's `constant`
    level: float = 0.0  # a row's share of the ELBO, when it was last fitted
    shortfall: float = 0.0  # nats by which later batches have fallen short of that level, beyond chance
    patience: float = 1.0  # doubles with each trial that a shortfall prompted in vain
    conjugate: bool = False  # whether sweeps cost the same for any number of rows, so that each batch renews it


@dataclass(frozen=True)
class State:
    """`held` is the sum of the absorbed batches' messages, and `constant` the rest of their share of the ELBO."""

    fit: Fit
    known: Globals
    held: NamedMessages
    constant: float
    seen: int
    memory: Memory | None = None


@dataclass(frozen=True)
class Sequential:
    """The rule that gives each state. It changes none."""

    seed: int
    half_life: float | None

    def first(self, split: Split, q: str, init: Any = None) -> State:
        # Only the first plate of a joint's member can gain elements.
        choose(split, q, apart=lambda variable: len(variable.plates) > 1, predicts=not _continues(split))
        if _continues(split):
            filtering.require_filterable(split)
        shard, history = self._afresh(split, init)
        state = _absorbed(shard, shard, history, size := split.over.size)
        if _continues(split) or self.half_life or split.labelled:
            return state
        return self._remembering(state, split, shard, started=size)

    def next(self, state: State, split: Split) -> State:
        """After the batch `split`, which is not empty."""
        if not state.seen:
            return self.first(split, split.graph.q)
        split.graph.rules = state.fit.graph.rules
        if state.memory is None:
            new, shard = self._advanced(state, split)
            if shard.shared and not (self.half_life or _is_exact(shard)):
                new.fit.caveat = caveats.after(state.fit, split, _continues(split))
            return new
        memory = replace(state.memory, rows=appended(state.memory.rows, split))
        growth, renews = (state.seen + split.over.size) / memory.refitted, not _has_locals(split)
        if memory.started:
            due = growth >= _REFIT
        else:
            due = renews and (growth >= _REFIT or _is_full(memory.rows, split) or memory.conjugate)
        if due:
            return self._refitted(state, memory, split)
        new, shard = self._advanced(state, split)
        if memory.started:
            return replace(new, memory=memory)
        memory = replace(memory, shortfall=memory.shortfall + _shortfall(split, shard, memory.level))
        if not renews:
            return self._reviewed(new, memory, split, periodic=growth >= _TRIAL)
        if memory.shortfall or (memory.remainder and not _has_layout(new, state)):
            return self._refitted(state, memory, split)
        return replace(new, memory=memory)

    # Fitting

    def _afresh(self, split: Split, init: Any = None) -> tuple[Shard, History]:
        fit = pilot(split.graph, split.elements, 4 * _sweeps(split), self.seed, init)
        shard = Shard(split.graph, split.names)
        shard.engine.load(fit.saved)
        return shard, replace(fit.history, recording=None)

    def _advanced(self, state: State, split: Split) -> tuple[State, Shard]:
        """The batch's messages join the sum."""
        size, before = split.over.size, state.fit.graph[split.over.name]
        if continues := _continues(split) and before.lengths is None:
            filtering.require_filterable(split)
            with about(before.name):
                require_continues(before.naming, split.over.naming)
        graph = filtering.continued(split, state.fit) if continues else split.graph
        keep = 0.5 ** (size / self.half_life) if self.half_life else 1.0
        shard, history = _onward(state, graph, split, keep, max(1.0, state.seen / size))
        return _absorbed(shard, _last_rows(shard, split) if continues else shard, history, state.seen + size), shard

    def _refitted(self, state: State, memory: Memory, split: Split) -> State:
        """Fits the memory, whose last rows are the batch `split`, in place of the messages that it stands for."""
        both, seen = _split_of(memory.rows, split), state.seen + split.over.size
        if afresh := 0 < _RESTART * memory.started <= seen:
            shard, history = self._afresh(both)
        else:
            start = replace(state, held=memory.remainder, constant=memory.rest)
            try:
                shard, history = _onward(start, both.graph, both, closely=not memory.started)
            except NumericalError:
                if not memory.remainder:
                    raise
                shard, history = self._afresh(both)  # the remainder is a difference, and may outweigh the rows
        new = _absorbed(shard, _last_rows(shard, split), history, seen)
        return self._remembering(new, both, shard, seen if afresh else memory.started)

    def _reviewed(self, state: State, memory: Memory, split: Split, periodic: bool) -> State:
        """The state that has absorbed the batch `split`; or one from the memory alone, if that is clearly better."""
        weights = weights_of(memory.rows[split.over.name])
        parameters = sum(math.prod(x.shape) * math.prod(map(len, x.plates)) for x in _globals(split))
        # Fitting a sample gains about half its mean weight for each parameter, by chance.
        chance = 1 + parameters * (weights @ weights / max(weights.sum(), 1e-300) - 1)
        if periodic or memory.shortfall > memory.patience * chance:
            both = _split_of(memory.rows, split)
            now = Shard(both.graph, split.names, state.known)
            now.settle(_TOL)
            trials = [self._afresh(both, state.fit), *([] if periodic else [self._afresh(both)])]
            least, level = now.engine.elbo() + chance, now.local_elbo() / weights.sum()
            patience = 1.0 if periodic else 2 * memory.patience
            for shard, history in trials:
                if shard.engine.elbo() > least:
                    state = _absorbed(shard, _last_rows(shard, split), history, state.seen)
                    least, level, patience = state.fit.elbo + chance, shard.local_elbo() / weights.sum(), 1.0
            memory = Memory(memory.rows, state.seen, level=level, patience=patience)
        if _is_full(memory.rows, split):
            both = _split_of(memory.rows, split)
            if not coreset.can_reduce(both):
                return state
            memory = replace(memory, rows=coreset.reduced(both, self._rng(state), match=False))
        return replace(state, memory=memory)

    # Remembering

    def _rng(self, state: State) -> np.random.Generator:
        return np.random.default_rng([self.seed, state.seen])

    def _remembering(self, state: State, split: Split, shard: Shard, started: int) -> State:
        """With a memory of `split`, which stands for all the data and has just been fitted in `shard`."""
        conjugate, exact = not shard.engine.stepper.qfactors, _is_exact(shard)
        small = split.size < _EARLY_UNITS and split.entries < _EARLY_ENTRIES
        if (small or (not exact and split.elements < split.fewest)) and started:
            return replace(state, memory=Memory(split.piece(slice(0, split.size)), state.seen, started))
        if exact or not shard.shared or not coreset.can_reduce(split) or not (total := weights_of(split.over).sum()):
            return state
        rows, renews = split.piece(slice(0, split.size)), not _has_locals(split)
        memory = Memory(rows, state.seen, 0, shard.outside, shard.constant, shard.local_elbo() / total)
        if _is_full(rows, split):
            memory = replace(memory, rows=coreset.reduced(split, self._rng(state), match=renews))
        if _is_full(rows, split) and renews:
            own = Shard(on_piece(split.graph, memory.rows), split.names, state.known)
            own.settle(_TOL)
            messages, constant = _messages(own)
            memory = replace(
                memory, remainder=combined((1, state.held), (-1, messages)), rest=state.constant - constant
            )
        return replace(state, memory=replace(memory, conjugate=conjugate))


def _onward(
    state: State, graph: FactorGraph, split: Split, keep: float = 1.0, scale: float = 1.0, closely: bool = False
) -> tuple[Shard, History]:
    """Fits a graph from the state's beliefs, with `keep` of its messages; `closely`, to `infer`'s tolerances."""
    known, held, larger = widened(state.known, state.held, state.fit.compiled_graph, graph, split.names)
    shard = Shard(graph, split.names, known, scale, make=Engine.unstarted)
    with np.errstate(all="ignore"):
        shard.weigh(shard.aligned(held, known), local_weight=float(closely))  # a remainder alone may be improper
        for variable in (v for v in parents_first(shard.compiled) if v.name in larger):
            shard.engine.assign(*shard.engine.trusted(variable))
    shard.weigh(combined((keep, shard.outside)))
    shard.constant = keep * (shard.constant + state.constant)
    shard.soften()
    shard.settle(ROUGHLY)
    settings = briefly(_sweeps(split), _TOL * shard.elements)
    run = Run(shard.engine, replace(settings, tol=1e-4, param_tol=1e-3) if closely else settings)
    while not (reason := run.sweep()):
        pass
    shard.engine.require_possible(run.history.trace[-1])
    return shard, replace(run.history, stop_reason=reason, recording=None)


def _messages(shard: Shard) -> tuple[NamedMessages, float]:
    """Those of the local factors to the global variables, and the rest of the local share of the ELBO."""
    with np.errstate(all="ignore"):
        messages = {key: x for qfactor in shard.shared for key, x in shard.local_messages(qfactor).items()}
        return messages, shard.local_elbo() - shard.pairing(messages)


def _absorbed(shard: Shard, shown: Shard, history: History, seen: int) -> State:
    messages, constant = _messages(shard)
    fit = posterior_of(shown, history, shard.engine.elbo())
    return State(fit, shard.known(), combined((1, shard.outside), (1, messages)), shard.constant + constant, seen)


def posterior_of(shard: Shard, history: History, elbo: float) -> Fit:
    """Its graph holds the latest batch, and its global beliefs and ELBO answer to every batch."""
    fit = Fit(shard.engine, history)
    fit.elbo, fit.holds_all_data = elbo, False
    return fit


def _last_rows(shard: Shard, split: Split) -> Shard:
    """The beliefs of a shard whose local plates end with those of `split`, on that graph."""
    shown = Shard(split.graph, split.names, shard.known())
    with np.errstate(all="ignore"):
        take_last_rows(shown, shard)
    return shown


def _split_of(rows: Piece, like: Split) -> Split:
    return Split(on_piece(like.graph, rows), like.over.name)


def _is_exact(shard: Shard) -> bool:
    """Whether the messages do not depend on q, so that the order of the data is immaterial."""
    return not shard.engine.stepper.qfactors and len(shard.qfactors) == 1


def _is_full(rows: Piece, split: Split) -> bool:
    return rows[split.over.name].size >= 2 * coreset.ROWS


def _continues(split: Split) -> bool:
    """Whether the batches are stretches of one chain."""
    return split.chained and split.over.lengths is None


def _globals(split: Split) -> list[Variable]:
    return [x for x in split.graph.variables if x.name not in split.local and not x.complete]


def _has_locals(split: Split) -> bool:
    """Whether the rows have latent variables, whatever gaps they have."""
    graph = split.graph
    return any(x.observed is None or len(graph.factors_of(x)) > 1 for x in graph.variables if x.name in split.local)


def _has_layout(new: State, old: State) -> bool:
    """Whether two states' messages are about the same origins, elements and pairs."""
    shapes = [{key: x.shape for key, x in state.held.items()} for state in (new, old)]
    origins = [{name: id(x) for name, x in state.known.origins.items()} for state in (new, old)]
    return shapes[0] == shapes[1] and origins[0] == origins[1]


def _shortfall(split: Split, shard: Shard, level: float) -> float:
    """The nats by which a batch fits worse than the rows before it did, beyond what chance explains."""
    weights = weights_of(split.over)
    observed = sum(split.sources[x].size for x in split.arrays if isinstance(x, Variable)) / split.size
    error = math.sqrt(weights @ weights * (1 + observed / 2))
    return max(level * weights.sum() - shard.local_elbo() - _SURPRISE * error, 0.0)


def _sweeps(split: Split) -> int:
    """Where each unit has its own proportions, many sweeps on a large batch only fit the shared tables to its noise."""
    graph = split.graph
    if not any(isinstance(v.family, Dirichlet) and v.name in split.local for v in graph.variables):
        return _SWEEPS
    return int(np.clip(_VISITS // max(split.elements, 1), 1, _SWEEPS))
