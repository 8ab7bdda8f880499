"""From one state of a stream to the next: streaming variational Bayes, with a bounded memory.

A batch is fitted together with the sum of the earlier batches' messages, and its own then join that sum. Those messages
answer to q as it was then, so the order of the data would matter. The memory of weighted units repairs that:

- While the data is little, the memory holds it all, and it is fitted again as one batch.
- From then on its messages are renewed. Only the remainder, which its units fail to stand for, stays as it was.
- Where there are many optima it is also searched, with split and merge moves, and a clearly better one is taken.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from ..engine.shard import Shard
from ..errors import NumericalError
from ..factors import totals
from ..families import Gaussian
from ..graph.nodes import Variable
from ..graph.plates import Plate
from . import coreset, filtering, gaps
from .absorbing import (
    Fitted,
    absorbed,
    added,
    afresh,
    elbo_of,
    has_proportions,
    last_rows,
    local_elbo,
    onward,
    resumed,
    settled,
    share_of,
)
from .choosing import Plan, choose
from .exact import faded
from .split import Piece, Split, appended
from .state import Memory, State

_EARLY_UNITS = 1000
_EARLY_ENTRIES = 2**18
_REFIT, _RESTART, _TRIAL = 1.125, 2, 4  # the growth at which the memory is fitted again, from scratch, and on trial
_OFTEN, _CHEAP_ENTRIES = 1.25, 2**15  # the growth in place of those last two, up to so many numbers
_STALE, _SOON = 0.1, 1.03  # nats by which a refit may correct the ELBO; and the growth until the next, if it is more
_SURPRISE = 4  # standard errors of a batch's share of the ELBO
_MISFIT = 5  # nats beyond that, which an outlier or two does not reach
_FORGETS = "this stream no longer keeps its data, so the learned parameters lean on what came first."


@dataclass(frozen=True)
class Sequential:
    """The rule that gives each state. It changes none."""

    seed: int
    half_life: float | None

    def first(self, split: Split, init: Any = None, seen: int = 0) -> State:
        """The graph may have a factor for the `seen` elements before the batch."""
        # Only the first plate of a joint's member can gain elements.
        predicts = not filtering.continues(split)
        stores = {*split.local, *(node.name for node in split.graph.factors if node.factor.needs_ep())}
        choose(split, split.graph.q, None, lambda x: len(x.plates) > 1, predicts, stores, plan=lambda _: Plan(None))
        shard, history = afresh(gaps.joined(split), self.seed, init)
        state = absorbed(shard, shard, history, seen := seen + split.over.size)
        tried = seen * shard.engine.start.has_many_optima
        fades = tried and coreset.can_count(split) and totals.PLATE not in split.graph  # rows fade by their counts
        if (self.half_life and not fades) or split.labelled or not shard.shared:
            return state
        return self._remembering(state, Memory(coreset.whole(split), seen, seen, tried), split, shard)

    def next(self, state: State, split: Split) -> State:
        """After the batch `split`, which is not empty."""
        split.graph.rules, seen = state.graph.rules, state.seen + split.over.size
        gaps.joined(split)
        if state.memory is None:
            new, shard = self._advanced(state, split)
            if shard.shared and not self.half_life and (len(shard.qfactors) > 1 or shard.engine.stepper.qfactors):
                new.fit.caveat = state.fit.caveat or _FORGETS
            return new
        memory, keep = state.memory, self.kept(split.over.size)
        if keep < 1:
            over, (remainder, rest) = memory.rows[split.over.name], added((keep, (memory.remainder, memory.rest)))
            rows = memory.rows | {split.over.name: Plate(over.size, keep * over.copies)}
            memory = replace(memory, rows=rows, remainder=remainder, rest=rest)
        memory = replace(memory, rows=appended(memory.rows, split))
        due = seen >= (_SOON if memory.is_drifting else _REFIT) * memory.refitted
        is_quick = seen * split.entries < _CHEAP_ENTRIES * split.over.size and not filtering.continues(split)
        if (due or is_quick) and memory.started and not memory.tried:
            return self._again(state, memory, split, seen)
        try:
            new, shard = self._advanced(state, split)
        except NumericalError:
            return self._rescued(state, memory, split, seen)
        if _has_run_away(new.fit.elbo - local_elbo(shard) - keep * state.fit.elbo, split, seen):
            return self._rescued(state, memory, split, seen)
        if memory.started:
            # Where there are many optima, a batch that fits badly may hold a new cluster.
            if memory.tried and _shortfall(split, shard, memory.level) > _MISFIT * memory.patience:
                return self._again(state, replace(memory, patience=2 * memory.patience), split, seen, misfit=True)
            return self._again(state, memory, split, seen) if due else replace(new, memory=memory)
        shortfall = _shortfall(split, shard, memory.level)
        memory = replace(_carried(memory, state, new, split), shortfall=memory.shortfall + shortfall)
        if due or shortfall > _MISFIT or _is_full(memory, split):
            return self._renewed(new, memory, split)
        return replace(new, memory=memory)

    def kept(self, size: int) -> float:
        """The share of their weight that the earlier batches keep when one of this size comes."""
        return 0.5 ** (size / self.half_life) if self.half_life else 1.0

    def _advanced(self, state: State, split: Split) -> tuple[State, Shard]:
        """The batch's messages join the sum."""
        continues = filtering.continues(split) and state.graph[split.over.name].lengths is None
        keep = self.kept(split.over.size)
        graph = faded(filtering.continued(split, state.graph, state.fit) if continues else split.graph, keep)
        shard, history = onward(state, graph, split, added((keep, (state.held, state.constant))))
        shown = last_rows(shard, Split(faded(split.graph, keep), split.over.name)) if continues else shard
        return absorbed(shard, shown, history, state.seen + split.over.size), shard

    # Repairing

    def _again(self, state: State, memory: Memory, split: Split, seen: int, misfit: bool = False) -> State:
        """Fits all the data, which is still little; now and then from scratch."""
        both = _split_of(memory.rows, split)
        growth = _OFTEN if _is_cheap(both, memory) else _RESTART
        fitted = None if misfit or seen >= growth * memory.started else _with_remainder(state, memory, both)
        if not fitted:
            patience = memory.patience if misfit else 1.0
            memory = replace(memory, started=seen, tried=memory.tried and seen, patience=patience)
        return self._refitted(fitted or afresh(both, self.seed), both, memory, split, seen)

    def _renewed(self, state: State, memory: Memory, split: Split) -> State:
        """Fits the memory in place of the messages that it stands for. Both end with the batch `split`."""
        if memory.sample:
            memory = self._reduced(state, memory, split)
        both = _split_of(memory.sample or memory.rows, split)
        fitted = _with_remainder(state, memory, both) if _can_renew(both, memory) else None
        if memory.tried or not fitted:
            # Both are bounds for the same data. The local variables start afresh, and may end at worse optima.
            if fitted and _is_whole(both, memory) and elbo_of(fitted[0]) < state.fit.elbo - _MISFIT:
                fitted = None
            fitted, memory = self._searched(state, memory, both, fitted)
        else:
            memory = replace(memory, is_drifting=bool(abs(elbo_of(fitted[0]) - state.fit.elbo) > _STALE))
        if fitted:
            return self._refitted(fitted, both, memory, split, state.seen)
        memory = replace(memory, refitted=state.seen)
        return replace(state, memory=self._reduced(state, memory, split) if _is_full(memory, split) else memory)

    def _rescued(self, state: State, memory: Memory, split: Split, seen: int) -> State:
        """Where a likelihood is not concave, its old messages may have no optimum. A bad batch fails here too."""
        if memory.sample:
            memory = self._thinned(memory, _split_of(memory.rows, split), seen)
        both = _split_of(memory.sample or memory.rows, split)
        fitted = _with_remainder(state, memory, both) if memory.remainder and not memory.sample else None
        return self._refitted(fitted or afresh(both, self.seed, weight=memory.weight), both, memory, split, seen)

    def _searched(self, state: State, memory: Memory, both: Split, fitted: Any) -> tuple[Any, Memory]:
        """Where it is time to look, and the memory alone has a clearly better optimum, that in place of `fitted`."""
        weights = memory.weight * both.over.copies
        # Fitting a sample gains about half its mean weight for each parameter, by chance.
        mean = weights @ weights / max(weights.sum(), 1e-300)
        chance = 1 + sum(math.prod(x.full_shape) for x in coreset.learned(both)) * max(mean - 1, 0)
        periodic = state.seen >= (_OFTEN if _is_cheap(both, memory) else _TRIAL) * memory.tried
        if not (periodic or memory.shortfall > memory.patience * chance):
            return fitted, memory
        now = settled(both, fitted[0].known() if fitted else state.known)
        least = now.global_elbo() + memory.weight * local_elbo(now) + chance
        patience = 1.0 if periodic else 2 * memory.patience
        for init in (state.fit, None)[: 2 - periodic]:
            if (trial := afresh(both, self.seed, init, memory.weight, rival=True))[0].engine.elbo() > least:
                fitted, least, patience = trial, trial[0].engine.elbo() + chance, 1.0
        level = local_elbo(now) / _total(both)
        tried = memory.tried and state.seen
        return fitted, replace(memory, tried=tried, level=level, shortfall=0.0, patience=patience)

    def _refitted(self, fitted: Fitted, both: Split, memory: Memory, split: Split, seen: int) -> State:
        shard, history = fitted
        shown = settled(split, shard.known()) if memory.sample or gaps.may_join(split) else last_rows(shard, split)
        return self._remembering(absorbed(shard, shown, history, seen), memory, both, shard)

    # Remembering

    def _remembering(self, state: State, memory: Memory, both: Split, shard: Shard) -> State:
        """The memory, which is `both`, has just been fitted in `shard`."""
        memory = replace(memory, refitted=state.seen, remainder=shard.outside, rest=shard.constant)
        few = both.size < _EARLY_UNITS and both.elements < 2 * coreset.ROWS
        small = (few or filtering.continues(both)) and both.entries < _EARLY_ENTRIES
        if memory.started and (small or both.elements < both.fewest):
            level = local_elbo(shard) / _total(both) if memory.tried else 0.0
            return replace(state, memory=replace(memory, level=level))
        if filtering.continues(both) or not both.arrays or not both.over.copies.sum():
            return state
        memory = replace(
            memory,
            started=0,
            patience=1.0 if memory.started else memory.patience,
            level=local_elbo(shard) / _total(both),
        )
        return replace(state, memory=self._reduced(state, memory, both, shard) if _is_full(memory, both) else memory)

    def _thinned(self, memory: Memory, recent: Split, seen: int) -> Memory:
        rng = np.random.default_rng([self.seed, seen])
        if coreset.can_count(recent):
            return replace(memory, rows=coreset.reduced(recent, rng, match=not _has_gates(recent)))
        sample, weight = coreset.thinned(recent, memory.sample, memory.weight, rng)
        return replace(memory, rows=recent.piece(slice(0, 0)), sample=sample, weight=float(weight))

    def _reduced(self, state: State, memory: Memory, like: Split, fitted: Shard | None = None) -> Memory:
        """With fewer units. What that changes in their messages joins the remainder."""
        new = self._thinned(memory, recent := _split_of(memory.rows, like), state.seen)
        if not _can_renew(recent, new):
            return new

        def share(piece: Any) -> Any:
            return share_of(settled(_split_of(piece, like), state.known))

        parts = [(1.0, (memory.remainder, memory.rest)), (1.0, share_of(fitted) if fitted else share(memory.rows))]
        parts += [(memory.weight, share(memory.sample))] if memory.sample else []
        remainder, rest = added(*parts, (-new.weight, share(new.sample or new.rows)))
        return replace(new, remainder=remainder, rest=rest)


def upgraded(state: State, over: str) -> State:
    """A state from an older file, in which a sample of rows with local variables had no remainder."""
    memory, split = state.memory, Split(state.graph, over)
    if memory is None or memory.remainder or memory.rows[over].counts is None or not _can_renew(split, memory):
        return state
    own = share_of(settled(_split_of(memory.rows, split), state.known))
    remainder, rest = added((1, (state.held, state.constant)), (-1, own))
    return replace(state, memory=replace(memory, remainder=remainder, rest=rest))


def _split_of(rows: Piece, like: Split) -> Split:
    return gaps.joined(coreset.split_of(rows, like))


def _with_remainder(state: State, memory: Memory, both: Split) -> Fitted | None:
    """None if the remainder outweighs the memory. It is a difference, and has no bound far from where it was taken."""
    with suppress(*[NumericalError] * bool(memory.remainder)):
        outside = memory.remainder, memory.rest
        shard, history = onward(state, both.graph, both, outside, memory.weight, closely=not has_proportions(both))
        if not _has_run_away(shard.pairing(shard.outside) + shard.constant, both, state.seen):
            return shard, history
    return None


def _has_run_away(gain: float, like: Split, seen: int) -> bool:
    """Whether old messages claim a gain of over a nat for each number that has come, as only unbounded ones can."""
    return gain > _MISFIT + seen * like.entries / like.over.size


def _carried(memory: Memory, old: State, new: State, split: Split) -> Memory:
    """With its remainder about the origins, elements and pairs that the batch `split` has brought."""
    shapes = [{key: x.shape for key, x in state.held.items()} for state in (new, old)]
    origins = [{name: id(x) for name, x in state.known.origins.items()} for state in (new, old)]
    if not memory.remainder or (shapes[0] == shapes[1] and origins[0] == origins[1]):
        return memory
    shard = resumed(old, split.graph, split, (memory.remainder, memory.rest))
    with np.errstate(all="ignore"):
        shard.follow(new.known.origins)
    return replace(memory, remainder=shard.outside, rest=shard.constant)


def _can_renew(split: Split, memory: Memory) -> bool:
    """A sample of sparse counts misses most of their entries, so that its remainder would outweigh it."""
    counts = has_proportions(split) or any(
        isinstance(x, Variable) and sparse.issparse(y) for x, y in split.sources.items()
    )
    return not counts or _is_whole(split, memory)


def _is_whole(split: Split, memory: Memory) -> bool:
    return memory.sample is None and memory.rows[split.over.name].counts is None


def _is_cheap(both: Split, memory: Memory) -> bool:
    """Whether there are many optima, and so little data that they can be searched often."""
    return bool(memory.tried) and both.entries < _CHEAP_ENTRIES and _is_whole(both, memory)


def _is_full(memory: Memory, like: Split) -> bool:
    return sum(memory.rows[name].size for name in like.names) >= (1 if memory.sample else 2) * coreset.room(like)


def _has_gates(split: Split) -> bool:
    """Whether the rows may have latent states or positive values. Means and cross products then say little."""
    local = (x for x in split.graph.variables if x.name in split.local and not isinstance(x.family, Gaussian))
    return any(x.observed is None or len(split.graph.factors_of(x)) > 1 for x in local)


def _total(split: Split) -> float:
    """The elements of all the local plates, with their copies."""
    return max(float(sum(plate.copies.sum() for plate in split.plates)), 1e-300)


def _shortfall(split: Split, shard: Shard, level: float) -> float:
    """The nats by which a batch fits worse than the rows before it did, beyond what chance explains."""
    observed = sum(split.sources[x].size for x in split.arrays if isinstance(x, Variable)) / split.elements
    error = math.sqrt(sum(plate.copies @ plate.copies for plate in split.plates) * (1 + observed / 2))
    return max(level * _total(split) - local_elbo(shard) - _SURPRISE * error, 0.0)
