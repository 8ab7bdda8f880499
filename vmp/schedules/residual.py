"""Updating first what has most to gain, and leaving alone what has next to nothing."""

import heapq
from collections.abc import Iterator
from typing import Any

import numpy as np

_MANY = 256  # elements; a block with fewer is cheaper to update whole
_DEPTH = 1e-10  # a sweep ends when no residual is over this share of the largest at its start
_BUSY = 0.4  # with this share of a block over the threshold, updating all of it is quicker than looking
_SHARE = 0.1  # of the largest residual, under which a factor waits
_ROUNDS = 32  # in a sweep of belief propagation, if every factor has something to gain


class Residual:
    """Whole blocks, each once, the one with the largest residual first; then rounds on the coupled plates.

    A round updates only the elements whose residuals are over a threshold, and the engine then looks
    again only at their neighbours. Rounds go on until none is over it, or until they have made as
    many updates as two cyclic sweeps would. While most elements are moving, it just updates them all.

    Belief propagation's messages go first, in rounds of the few factors with the largest residuals. That is residual
    belief propagation (Elidan, McGraw and Koller, 2006), which converges on many graphs where a fixed order does not.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> a, b = (g.add(name, vmp.Normal(0, sd=1)) for name in "ab")
    >>> _ = g.add("y", vmp.Normal(a + b, sd=1), observed=3.0)
    >>> print(vmp.infer(g, vmp.schedules.Residual(), q="mean-field")["a"].mean.round(2))
    1.0
    """

    def __call__(self, engine: Any) -> Iterator[Any]:
        messages = dict.fromkeys(block for block in engine.blocks if block.factor and engine.stored(block).in_turn)
        blocks = [block for block in engine.blocks if block not in messages]
        if messages:
            yield from _by_message(engine, list(messages))
            served = {qfactor for block in messages for qfactor in engine.stored(block).receivers}
            blocks = [x for x in blocks if engine.qfactor(x) not in served or engine.residual(x) > engine.negligible]
        large = {block.anchor for block in blocks if block.elements is not None and block.size >= _MANY}
        yield from _by_block(engine, [block for block in blocks if block.anchor not in large])
        coupled = [block for block in blocks if block.anchor in large]
        if coupled:
            yield from _by_element(engine, coupled)

    def __repr__(self) -> str:
        return "Residual()"


def _by_block(engine: Any, blocks: list[Any]) -> Iterator[Any]:
    if engine.extrapolating:  # that needs the same order in every sweep, and pays more than a good order does
        yield from (block for block in blocks if engine.residual(block) > engine.negligible)
        return
    order = {block: position for position, block in enumerate(blocks)}
    waiting = {block: engine.residual(block) for block in blocks}
    heap = [(-residual, order[block]) for block, residual in waiting.items()]
    heapq.heapify(heap)
    while heap:
        priority, position = heapq.heappop(heap)
        block = blocks[position]
        if waiting.get(block) != -priority:
            continue  # an entry that a later one replaced
        del waiting[block]
        yield block
        # The colours of a dense plate all touch each other: asking again after each would cost a sweep each.
        for other in engine.neighbors(block) if waiting and block.elements is None else ():
            if other in waiting:
                waiting[other] = engine.residual(other)
                heapq.heappush(heap, (-waiting[other], order[other]))


def _by_message(engine: Any, blocks: list[Any]) -> Iterator[Any]:
    """A round costs as much to choose as a whole update does, so a sweep has a fixed number of them."""
    most = -(-sum(block.size for block in blocks) // _ROUNDS)
    for _ in range(min(_ROUNDS, sum(block.size for block in blocks))):
        pending = [engine.pending(block, engine.negligible) for block in blocks]
        gains = np.concatenate([own for _, own in pending])
        if not len(gains):
            break
        chosen = gains >= _SHARE * gains.max()
        chosen[np.argpartition(-gains, min(most, len(gains) - 1))[most:]] = False
        for block, (elements, _), own in zip(
            blocks, pending, np.split(chosen, np.cumsum([len(x) for x, _ in pending]))
        ):
            if own.any():
                yield block, elements[own]


def _by_element(engine: Any, blocks: list[Any]) -> Iterator[Any]:
    if len(engine.pending(blocks[0], engine.negligible)[0]) > _BUSY * blocks[0].size:
        yield from blocks * 2
        return
    largest = max(engine.pending(block, engine.negligible)[1].max(initial=0.0) for block in blocks)
    threshold, budget = max(_DEPTH * largest, engine.negligible), 2 * sum(block.size for block in blocks)
    busy = True
    while busy and budget > 0:
        busy = False
        for block in blocks:
            elements, _ = engine.pending(block, threshold)
            if len(elements):
                yield block, elements
                busy, budget = True, budget - len(elements) - _MANY
