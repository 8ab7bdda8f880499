"""Updating the blocks of stored messages, and the objective that they give."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ...errors import NumericalError
from ..blocks import Block
from ..program import Program

if TYPE_CHECKING:
    from ..core import Core

_HALVINGS, _OVERSHOOTS = 30, 10


def pass_messages(engine: "Core", block: Block, elements: np.ndarray | None, step: float | None) -> None:
    """Moves a factor's messages, and then the beliefs that they go to, so that a belief less a message is a cavity.

    With no `step`, an update of all the elements is damped as its history suggests. Any step that would leave a belief
    improper is halved, and so is one of the engine's own choosing that overshoots.
    """
    stored = engine.stored(block)
    if stored.in_turn:
        _pass_in_turn(engine, block, elements, step)
        return
    target, aim, stored.aim = stored.proposal(), stored.aim, None
    least = stored.merit() - 1 if step is None and elements is None else -math.inf
    adaptive = step is None and elements is None and aim is None
    if adaptive:
        step = stored.damping.next_step(stored.steps())
    else:
        stored.damping.skip()
        target = aim if aim is not None and elements is None and step is None else target
    before, updates, step = engine.state(), engine.updates, 1.0 if step is None else step
    for halvings in range(_HALVINGS + 1):
        stored.commit(stored.moved(target, elements, step))
        engine.forget_residuals()
        try:
            for own, reached in list(_receiving(engine, block, elements)):
                engine.update(own, reached)
            if halvings >= _OVERSHOOTS or least == -math.inf or engine.stored(block).merit() >= least:
                break
        except BaseException as error:
            if halvings == _HALVINGS or not isinstance(error, NumericalError):
                engine.restore(before)
                raise
        engine.restore(before)
        if stored is not engine.stored(block):  # an origin moved, and has moved back
            stored = engine.stored(block)
            target = stored.proposal()
        engine.updates, step = updates, step / 2
        stored.damping.step = step if adaptive else stored.damping.step
    engine.updates += stored.size if elements is None else len(elements)


def _pass_in_turn(engine: "Core", block: Block, elements: np.ndarray | None, step: float | None) -> None:
    """No step can leave these beliefs improper, and they only restate the messages, so they count as no update."""
    stored, updates = engine.stored(block), engine.updates
    stored.commit(stored.advanced(elements, step))
    engine.forget_residuals()
    for own, reached in list(_receiving(engine, block, elements)):
        engine.update(own, reached)
    engine.updates = updates + (stored.size if elements is None else len(elements))


def _receiving(engine: "Core", block: Block, elements: np.ndarray | None) -> Iterator[tuple[Block, np.ndarray | None]]:
    stored = engine.stored(block)
    for qfactor in (x for x in stored.receivers if not (engine.shard and engine.shard.holds(x))):
        reached = None if elements is None else stored.reached(qfactor, elements)
        yield from ((own, reached) for own in engine.blocks_of[qfactor.variables[0]])


def evidence_correction(program: Program) -> float:
    """What turns the surrogates' ELBO into the estimate of the log evidence."""
    return sum(stored.total(stored.corrections()) for stored in program.stored.values())


def bound_correction(program: Program) -> float:
    """What turns the surrogates' ELBO into the model's."""
    surrogates = sum(float(program.tensor(program.terms[node]).tensor.get()) for node in program.stored)
    total = sum(stored.total(stored.expected_logs()) for stored in program.stored.values())
    return total - surrogates if total > -math.inf else -math.inf
