"""The priority queue of the manual."""

import heapq
import itertools


def priority_queue(engine):
    heap, tie = [], itertools.count()

    def push(block, elements, residuals):
        for element, residual in zip(elements.tolist(), residuals.tolist()):
            if residual > engine.negligible:
                heapq.heappush(heap, (-residual, next(tie), block, element))

    for block in engine.blocks:
        push(block, *engine.pending(block, engine.negligible))
    while heap:
        *_, block, element = heapq.heappop(heap)
        if engine.residual(block, elements=element)[0] > engine.negligible:
            yield block, element
            for other, elements in engine.neighbors(block, element):
                push(other, elements, engine.residual(other, elements=elements))
