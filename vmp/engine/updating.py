"""Making an update: of a block, of some elements, damped, or together with others."""

import math
import numbers
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import ModelError
from ..kernels.contraction.tensors import Rows
from .blocks import Block
from .naming import Part
from .qfactors.base import QFactor
from .qfactors.mean_field import MeanFieldQ
from .rules import passing

if TYPE_CHECKING:
    from .core import Core

_FEW = 24  # elements; fewer are updated sooner one by one, where their q-factor is a field


def update(engine: "Core", block: Any, elements: Any = None, step: float | None = None) -> None:
    """Makes one coordinate step on a block, or on each block of a name in turn.

    Parameters
    ----------
    block : Block, str or vmp.schedules.Together
        A variable's name also stands for the stored messages that go to it.
    elements : int, array of int, slice or mask, optional
        Flat positions in the plates. Those outside a `Block` are passed over.
    step : float, optional
        The share of the way to go, in natural parameters: over 0 and at most 1. By default a belief goes all the
        way, and stored messages are damped as they need.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> x = g.add("x", vmp.Normal(0, sd=1), g.plate("site", 2))
    >>> _ = g.add("y", vmp.Normal(x, sd=1), g["site"], observed=[2.0, 4.0])
    >>> engine = vmp.Engine(g, changing="y")
    >>> _ = engine.set_values({"y": [4.0, 8.0]})
    >>> engine.update("x", elements=[1], step=0.5)
    >>> engine.posterior()["x"].mean
    array([1., 3.])
    """
    if (requests := getattr(block, "requests", None)) is not None:
        if elements is not None:
            raise ModelError("elements go inside Together, as (block, elements).")
        parts = [part for request in requests for part in _with_feeders(engine, *request)]
        _update_together(engine, parts, checked_step(block.step if step is None else step))
        return
    span = engine.names.span(block)
    if elements is None and step is None and span.is_belief and span.offset is None:
        _update_whole(engine, span.blocks)
        return
    position = span.single(elements) if step is None else None
    if position is None or not engine.tracker.update(engine.qfactor(span.blocks[0]), position):
        _update_in_turn(engine, block, elements, None if step is None else checked_step(step))
    else:
        engine.updates += 1


def checked_step(step: Any) -> float:
    if not isinstance(step, numbers.Real) or not 0 < float(step) <= 1:
        raise ModelError(f"step is the share of the way to go, over 0 and at most 1, and {step!r} is not.")
    return float(step)


def _with_feeders(engine: "Core", block: Any, elements: Any) -> list[Part]:
    parts, feeders = engine.names.parts(block, elements), engine.names.span(block).feeders
    return engine.neighborhood.feeding(feeders, parts) + parts if feeders else parts


@np.errstate(all="ignore")
def _update_whole(engine: "Core", blocks: list[Block]) -> None:
    for block in blocks:
        _update_belief(engine, block, None)


@np.errstate(all="ignore")
def _update_in_turn(engine: "Core", block: Any, elements: Any, step: float | None) -> None:
    follows = bool(engine.names.span(block).feeders)  # its stored messages take the step
    for one, chosen in _with_feeders(engine, block, elements):
        if one.factor:
            passing.pass_messages(engine, one, one.elements if chosen is None else chosen, step)
        elif step is None or step == 1 or follows:
            _update_belief(engine, one, chosen)
        else:
            _update_together(engine, [(one, chosen)], step)


def _update_belief(engine: "Core", block: Block, chosen: np.ndarray | None) -> None:
    qfactor, rows = engine.qfactor(block), block.rows if chosen is None else Rows(chosen)
    elements = None if rows is None else rows.index
    if chosen is not None and len(chosen) < _FEW and all(engine.tracker.update(qfactor, i) for i in chosen.tolist()):
        engine.updates += len(chosen)
        return
    if engine.remote and not qfactor.at_hand:
        engine.assign(qfactor, engine.remote.updated(block, chosen))
    elif engine.is_stepped(qfactor):
        take_step(engine, qfactor, elements)
    elif rows is None or not _update_rows(engine, qfactor, rows):
        qfactor, belief = engine.trusted(block.anchor)
        engine.assign(qfactor, belief if elements is None else qfactor.blend(belief, elements), disturb=False)
    engine.tracker.updated(engine.qfactor(block), elements)
    engine.updates += qfactor.size if elements is None else len(elements)


def take_step(engine: "Core", qfactor: QFactor, elements: np.ndarray | None) -> QFactor:
    """A safeguarded update. Returns the q-factor that then stands for this one."""
    # Centred afterwards, because a proposal that overshoots is no place for an origin.
    if elements is None and not engine.shard:
        messages = engine.stragglers(qfactor).step(engine.energy)
    else:
        messages = engine.stepper.step(qfactor, elements, engine.energy)
    engine.centre(qfactor.variables[0], messages)
    return engine.qfactor_of[qfactor.variables[0]]


def _update_rows(engine: "Core", qfactor: QFactor, rows: Rows) -> bool:
    """At a cost that follows their number. False if it takes a proposal for the whole q-factor."""
    if not (isinstance(qfactor, MeanFieldQ) and qfactor.by_rows):
        return False
    part = engine.tracker.proposal(qfactor, rows)
    if not engine.centring.can_trust(qfactor, part) or not math.isfinite(qfactor.entropies(part).sum()):
        return False
    qfactor.commit_rows(part, rows)
    return True


@np.errstate(all="ignore")
def _update_together(engine: "Core", parts: list[Part], step: float) -> None:
    """Each part reads the same old state. A belief that stored messages go to follows them, as it always does."""
    for block, _ in parts:  # origins move first, since that makes new q-factors
        if not block.factor and (qfactor := engine.qfactor(block)).at_hand and not engine.is_stepped(qfactor):
            engine.trusted(block.anchor)
    chosen: dict[Any, np.ndarray] = {}  # by q-factor or stored messages, whether each element is updated
    for block, elements in parts:
        owner = engine.stored(block) if block.factor else engine.qfactor(block)
        elements = block.elements if elements is None else elements
        chosen.setdefault(owner, np.zeros(owner.size, bool))[slice(None) if elements is None else elements] = True
    senders = [stored for stored in engine.program.stored.values() if stored in chosen]
    receivers = dict.fromkeys(qfactor for stored in senders for qfactor in stored.receivers)
    own = {x: None if mask.all() else np.flatnonzero(mask) for x, mask in chosen.items() if x not in receivers}
    tables = {stored: stored.moved(stored.proposal(), own[stored], step) for stored in senders}
    beliefs = {x: _moved(engine, x, elements, step) for x, elements in own.items() if x not in tables}
    before, updates = engine.state(), engine.updates
    try:
        for stored, new in tables.items():
            stored.commit(new)
        for qfactor, belief in beliefs.items():
            engine.assign(qfactor, belief)
        engine.forget_residuals()
        for qfactor in (qfactor for qfactor in beliefs if qfactor.at_hand):
            engine.centre(qfactor.variables[0])
        for block in (block for qfactor in receivers for block in engine.blocks_of[qfactor.variables[0]]):
            engine.update(block)
    except BaseException:
        engine.restore(before)
        raise
    engine.updates = updates + sum(int(chosen[owner].sum()) for owner in own)
    engine.relaxed += 1


def _moved(engine: "Core", qfactor: QFactor, elements: np.ndarray | None, step: float) -> Any:
    """The belief a share of the way to where an update would take it. The q-factor keeps its own."""
    old = qfactor.snapshot()
    if qfactor.at_hand and engine.is_stepped(qfactor):
        engine.stepper.step(qfactor, elements, engine.energy)
        belief = qfactor.snapshot()
        qfactor.commit(old)
        belief = belief if step == 1 or belief is old else qfactor.damped(step, qfactor.natural(belief))
    else:
        belief = qfactor.proposal() if step == 1 else qfactor.damped(step, qfactor.messages())
    return belief if elements is None else qfactor.blend(belief, elements)
