"""Fitting some data together with the messages of the rest, and adding its own to theirs (Broderick et al., 2013)."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..engine.checks import parents_first
from ..engine.remote import NamedMessages
from ..engine.shard import ROUGHLY, Globals, Shard, combined
from ..engine.transfer import take_last_rows
from ..families import Dirichlet
from ..fitting.engine import Engine
from ..fitting.history import History
from ..fitting.run import Run
from ..graph.factor_graph import FactorGraph
from .growth import widened
from .pilot import briefly, pilot
from .split import Split
from .state import State, posterior_of

TOL = 1e-4  # nats a row
_CLOSELY = 0.01  # nats in all
_FEWEST, _SWEEPS = 20, 100
_VISITS = 2**17  # rows times sweeps

Share = tuple[NamedMessages, float]  # some data's messages to the global variables, and the rest of its ELBO
Fitted = tuple[Shard, History]


class Weighted(Shard):
    """Its ELBO counts the local part as often as its messages do."""

    def elbo(self) -> float:
        return super().elbo() + (self.local_weight != 1 and (self.local_weight - 1) * self.local_elbo())


def has_proportions(split: Split) -> bool:
    return any(isinstance(x.family, Dirichlet) and x.name in split.local for x in split.graph.variables)


def _sweeps(split: Split) -> int:
    """Where each unit has its own proportions, many sweeps on a large batch only fit the shared tables to its noise.

    Any other run that takes long is crawling, and the next one goes on from where it stops.
    """
    share = _VISITS / max(split.elements, 1)
    return int(np.clip(share, 1, _SWEEPS) if has_proportions(split) else np.clip(8 * share, _FEWEST, _SWEEPS))


def afresh(split: Split, seed: int, init: Any = None, weight: float = 1.0, rival: bool = False) -> Fitted:
    """By `infer`'s search, with each unit at a `weight` once that has ended.

    One that has a `rival` is brief, since a clearly better optimum shows early.
    """
    sweeps = 4 * _sweeps(split)
    if not has_proportions(split):
        sweeps = sweeps // 4 if rival else max(sweeps, _SWEEPS)
    fit = pilot(split.graph, split.elements, sweeps, seed, init)
    shard = Weighted(split.graph, split.names, make=Engine.unstarted)
    shard.engine.load(fit.saved)
    if weight == 1:
        return shard, replace(fit.history, recording=None)
    shard.weigh({}, local_weight=weight)
    return shard, _run(shard, split, closely=False)


def onward(
    state: State, graph: FactorGraph, split: Split, outside: Share, weight: float = 1.0, closely: bool = False
) -> Fitted:
    """Fits a graph from the state's beliefs, with the data `outside` it; `closely`, to a tenth of an sd."""
    shard = resumed(state, graph, split, outside, weight)
    shard.soften()
    shard.settle(ROUGHLY)
    return shard, _run(shard, split, closely)


def resumed(state: State, graph: FactorGraph, split: Split, outside: Share, weight: float = 1.0) -> Shard:
    """With the state's beliefs, and the `outside` on this graph's plates and pairs. New elements have their priors."""
    old, scale = state.fit.compiled_graph, max(1.0, state.seen / max(split.over.size, 1))
    known, held, larger = widened(state.known, state.held, old, graph, split.names)
    shard = Weighted(graph, split.names, known, scale, make=Engine.unstarted)
    with np.errstate(all="ignore"):
        shard.weigh(shard.aligned(widened(state.known, outside[0], old, graph, split.names)[1], known), 1.0, weight)
        shard.constant = outside[1]
        if larger:  # the outside alone may be improper
            own = shard.outside
            shard.weigh(shard.aligned(held, known), local_weight=0.0)
            beliefs = (x for x in parents_first(shard.compiled) if x.name in larger)
            for qfactor in dict.fromkeys(shard.qfactor_of(x.name) for x in beliefs):
                shard.engine.assign(qfactor, qfactor.proposal())
            shard.weigh(own, local_weight=weight)
    return shard


def _run(shard: Shard, split: Split, closely: bool) -> History:
    tol = TOL * shard.elements
    run = Run(shard.engine, briefly(_sweeps(split), min(tol, _CLOSELY) if closely else tol))
    while not (reason := run.sweep()):
        pass
    shard.engine.require_possible(run.history.trace[-1])
    return replace(run.history, stop_reason=reason, recording=None)


def settled(split: Split, known: Globals) -> Shard:
    """The local beliefs that suit the global ones."""
    shard = Shard(split.graph, split.names, known, make=Engine.unstarted)
    shard.settle(TOL / 100)
    return shard


def elbo_of(shard: Shard) -> float:
    """Or the estimate of the log evidence, where messages are stored."""
    return shard.engine.log_evidence() if shard.stored else shard.engine.elbo()


def local_elbo(shard: Shard) -> float:
    return shard.local_elbo() + (shard.corrections(bound=False) if shard.stored else 0.0)


def share_of(shard: Shard) -> Share:
    """That of the local factors, at a weight of one."""
    with np.errstate(all="ignore"):
        messages = {key: x for qfactor in shard.shared for key, x in shard.local_messages(qfactor).items()}
        return messages, local_elbo(shard) - shard.pairing(messages)


def added(*parts: tuple[float, Share]) -> Share:
    return combined(*((x, share[0]) for x, share in parts)), sum(x * share[1] for x, share in parts)


def absorbed(shard: Shard, shown: Shard, history: History, seen: int) -> State:
    """`shown` has the same global beliefs, on the latest batch."""
    held, constant = added((1, (shard.outside, shard.constant)), (shard.local_weight, share_of(shard)))
    fit = posterior_of(shown, history, elbo_of(shard))
    return State(fit, shard.known(), held, constant, seen)


def last_rows(shard: Shard, split: Split) -> Shard:
    """The beliefs of a shard whose local plates end with those of `split`, on that graph."""
    shown = Shard(split.graph, split.names, shard.known())
    with np.errstate(all="ignore"):
        take_last_rows(shown, shard)
    if shown.stored:
        shown.match(TOL)
    return shown
