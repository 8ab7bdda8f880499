"""Updating several blocks at once, each from the same old state."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import ModelError
from .blocks import Block
from .stepping import mixed

if TYPE_CHECKING:
    from .core import Core


def update_together(engine: "Core", parts: Iterable[tuple[Block, np.ndarray | None]], step: float) -> None:
    """A belief that stored messages go to follows them, as it always does."""
    chosen: dict[Any, np.ndarray] = {}  # by q-factor or stored messages, whether each element is updated
    for block, elements in parts:
        owner = engine.stored(block) if block.factor else engine.qfactor(block)
        elements = block.elements if elements is None else elements
        chosen.setdefault(owner, np.zeros(owner.size, bool))[slice(None) if elements is None else elements] = True
    senders = [stored for stored in engine.program.stored.values() if stored in chosen]
    receivers = dict.fromkeys(qfactor for stored in senders for qfactor in stored.receivers)
    own = {x: None if mask.all() else np.flatnonzero(mask) for x, mask in chosen.items() if x not in receivers}
    tables = {stored: stored.moved(stored.proposal(), own[stored], step) for stored in senders}
    beliefs = {x: toward_messages(x, elements, step) for x, elements in own.items() if x not in tables}
    before, updates = engine.state(), engine.updates
    try:
        for stored, new in tables.items():
            stored.commit(new)
        for qfactor, belief in beliefs.items():
            engine.assign(qfactor, belief)
        engine.forget_residuals()
        for qfactor in beliefs:
            engine.centre(qfactor.variables[0])
        for block in (block for qfactor in receivers for block in engine.blocks_of[qfactor.variables[0]]):
            engine.update(block)
    except BaseException:
        engine.restore(before)
        raise
    engine.updates = updates + sum(int(chosen[owner].sum()) for owner in own)


def toward_messages(qfactor: Any, elements: np.ndarray | None, step: float) -> Any:
    """The belief whose natural parameters are a share of the way from a q-factor's own to its messages."""
    if qfactor.implicit or not qfactor.at_hand:
        raise ModelError(f"{qfactor.name!r} has no stored belief to move from. Update it alone, with no step.")
    old = qfactor.snapshot()
    belief = qfactor.proposal() if step == 1 else qfactor.propose(mixed(qfactor.natural(old), qfactor.messages(), step))
    return belief if elements is None else qfactor.blend(belief, elements)
