"""Giving an element another state together with the local variables that had bent to its old one.

A row's missing coordinates, or its scores in a mixture of factor models, settle where its component expects them.
Any other component then looks far worse than it is, and no single update moves the row.
"""

import numpy as np

from ...engine.qfactors.base import QFactor
from ...graph.nodes import Variable
from ..engine import Engine
from ..starts.gates import states_of
from .tuning import MOST_STATES_TO_REASSIGN, REASSIGNMENT_GAIN


def followers(engine: Engine, gate: Variable) -> list[QFactor]:
    """The continuous q-factors with one element for each of the gate's, which read no other element."""
    own = engine.qfactor_of[gate]
    if not own.elementwise or gate.missing is not None or gate.shape or own.source in own.heard:
        return []
    return [
        qfactor
        for qfactor in engine.qfactors
        if qfactor.elementwise
        and qfactor.plates == own.plates
        and not qfactor.discrete
        and own.source in qfactor.heard
        and qfactor.source not in qfactor.heard
        and not engine.is_stepped(qfactor)
    ]


def reassign(engine: Engine, gate: Variable) -> None:
    """Moves each element to the state under which it and its followers, updated, add most to the ELBO."""
    qfactors, own = followers(engine, gate), engine.qfactor_of[gate]
    engine.assign(own, own.proposal())
    before, log_probs = engine.state(), own.belief.log_probs
    masses = own.belief.expanded(own.shape).probs.reshape(-1, states_of(gate)).sum(0)
    best, states = np.full(own.shape, REASSIGNMENT_GAIN), np.full(own.shape, -1)
    for state in np.argsort(-masses)[: min(np.count_nonzero(masses > 1), MOST_STATES_TO_REASSIGN)]:
        # From the best q(state), being sure of one costs its log probability. Each update then gains its KL.
        engine.assign(own, own.with_states(gate, np.full(own.shape, state)))
        gains = log_probs[..., state]
        for qfactor in qfactors:
            gains = gains + qfactor.divergences(qfactor.belief, qfactor.proposal())
            qfactor.commit(qfactor.proposal())
        best, states = np.fmax(gains, best), np.where(gains > best, state, states)
        engine.restore(before)
    engine.assign(own, own.blend(own.with_states(gate, np.maximum(states, 0)), np.flatnonzero(states >= 0)))
    engine.start.update(qfactor.variables[0] for qfactor in qfactors)
