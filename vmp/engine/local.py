"""The local fit: coordinate ascent on some q-factors, from their priors, with all the others held.

Prediction fits the variables of new elements this way, and a minibatch or a cluster's worker fits its own.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from ..graph.nodes import Variable
from ..kernels import device, special
from ..kernels.contraction.tensors import Rows
from .blocks import Block
from .checks import parents_first
from .core import Core
from .priors import climb_from_priors, take_priors
from .shortcuts.lda import Admixture, are_possible, fit_documents

STILL = 1e-4  # sds
MAX_SWEEPS = 2000
_MANY, _NEARLY_STILL = 10_000, 0.01  # coordinates whose further digits are dear; and the sds that do for them


@np.errstate(all="ignore")
def fit_locally(
    engine: Core,
    variables: Iterable[Variable] | None = None,
    tol: float = STILL,
    max_sweeps: int = MAX_SWEEPS,
    objective: Callable[[], float] | None = None,
    min_gain: float = 0.0,
) -> bool:
    """Fits some variables afresh. Nothing is random, so like elements get like beliefs.

    Parameters
    ----------
    engine : Core
        Its other beliefs are read and not changed.
    variables : iterable of Variable, optional
        Of the compiled graph; by default, all that have a q-factor.
    tol : float
        A sweep that moves no mean or sd further than this many sds is the last. A large fit may end at 0.01.
    max_sweeps : int
    objective : callable, optional
    min_gain : float
        If given, the last sweep is the one that raises the objective by no more than this. LDA's step goes by `tol`,
        and then serves only many rows.

    Returns
    -------
    bool
        Whether they settled.
    """
    chosen = set(engine.blocks_of if variables is None else variables) & set(engine.blocks_of)
    blocks = [block for block in engine.blocks if block.anchor in chosen]
    sources = {engine.qfactor(block).source for block in blocks}
    if engine.monotone and all(sources.isdisjoint(engine.qfactor(block).heard) for block in blocks):
        for block in blocks:
            engine.update(block)
        return True
    free = [variable for variable in parents_first(engine.program.graph) if variable in chosen]
    large = objective is None or any(engine.qfactor(block).implicit for block in blocks)
    if large and (settled := _by_document(engine, free, tol, max_sweeps)) is not None:
        return settled
    if objective is not None:
        return climb_from_priors(engine, free, partial(_by_gain, engine, blocks, objective, min_gain, max_sweeps))
    alone = engine.qfactor(blocks[0])
    by_rows = len(blocks) == 1 and alone.by_rows and not alone.gaussians and not engine.is_stepped(alone)
    return climb_from_priors(
        engine, free, partial(_by_rows if by_rows else _by_sweeps, engine, blocks, tol, max_sweeps)
    )


def _by_gain(engine: Core, blocks: list[Block], objective: Callable[[], float], least: float, max_sweeps: int) -> bool:
    reached = -np.inf
    for _ in range(max_sweeps):
        for block in blocks:
            engine.update(block)
        before, reached = reached, objective()
        if reached - before <= least:
            return True
    return False


def _by_sweeps(engine: Core, blocks: list[Block], tol: float, max_sweeps: int) -> bool:
    if sum(engine.qfactor(block).weight for block in blocks) > _MANY:
        tol = max(tol, _NEARLY_STILL)  # every element is swept for as long as the slowest takes
    for _ in range(max_sweeps):
        origins = engine.program.origins
        before = {qfactor: qfactor.snapshot() for qfactor in map(engine.qfactor, blocks)}
        for block in blocks:
            engine.update(block)
        if origins is engine.program.origins and all(x.change(old, x.belief) <= tol for x, old in before.items()):
            return True
    return False


def _by_rows(engine: Core, blocks: list[Block], tol: float, max_sweeps: int) -> bool:
    """The rows of a lone block hear only from themselves, so each takes as many updates as it needs."""
    (block,) = blocks
    qfactor: Any = engine.qfactor(block)
    moving = np.arange(qfactor.size)
    for _ in range(max_sweeps):
        if not len(moving):
            return True
        before = qfactor.belief_at(rows := Rows(moving)).map(np.array)
        engine.update(block, moving if 2 * len(moving) < qfactor.size else None)
        change = qfactor.belief_at(rows).standardized_change(before)
        moving = moving[(change > tol).reshape(len(change), -1).any(1).repeat(len(moving) // len(change))]
    return False


def _by_document(engine: Core, free: list[Variable], tol: float, max_sweeps: int) -> bool | None:
    """None, unless the variables are a topic model's."""
    graph = engine.program.graph
    found = Admixture.among({node for variable in free for node in graph.factors_of(variable)}, free)
    if found is None or device.is_on() or not are_possible(logs := _expected_log(engine, found.table)):
        return None
    take_priors(engine, [found.weights])
    qfactor = engine.program.qfactor_of[found.weights]
    prior = qfactor.belief.concentration
    belief, settled = fit_documents(found.weights, found.groups, found.seen, prior, logs, tol, max_sweeps)
    engine.assign(qfactor, belief)
    engine.update(engine.blocks_of[found.gate][0])
    return settled


def _expected_log(engine: Core, table: Any) -> np.ndarray:
    if table in engine.program.qfactor_of:
        return engine.program.qfactor_of[table].moment((table, "log"), ())
    held = engine.program.held
    return held[table].moment(table, "log") if table in held else special.log(table.numbers)
