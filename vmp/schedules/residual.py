"""Updating first what has most to gain, and leaving alone what has next to nothing."""

import heapq
from collections.abc import Iterator
from typing import Any

_MANY = 256  # elements; a block with fewer is cheaper to update whole
_DEPTH = 1e-10  # a sweep ends when no residual is over this share of the largest at its start
_BUSY = 0.4  # with this share of a block over the threshold, updating all of it is quicker than looking


class Residual:
    """Whole blocks, each once, the one with the largest residual first; then rounds on the coupled plates.

    A round updates only the elements whose residuals are over a threshold, and the engine then looks
    again only at their neighbours. Rounds go on until none is over it, or until they have made as
    many updates as two cyclic sweeps would. While most elements are moving, it just updates them all.
    """

    def __call__(self, engine: Any) -> Iterator[Any]:
        large = {block.anchor for block in engine.blocks if block.elements is not None and block.size >= _MANY}
        yield from _by_block(engine, [block for block in engine.blocks if block.anchor not in large])
        coupled = [block for block in engine.blocks if block.anchor in large]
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
