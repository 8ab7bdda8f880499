"""The priority queue of the manual."""

import heapq
import itertools


def priority_queue(engine):
    heap, latest, tie = [], {}, itertools.count()

    def push(block, elements, residuals):
        for element, residual in zip(elements.tolist(), residuals.tolist()):
            latest[block, element] = number = next(tie)
            if residual > engine.negligible:
                heapq.heappush(heap, (-residual, number, block, element))

    for block in engine.blocks:
        push(block, *engine.pending(block, engine.negligible))
    while heap:
        _, number, block, element = heapq.heappop(heap)
        if latest[block, element] == number:
            yield block, element
            for other, elements in engine.neighbors(block, element):
                push(other, elements, engine.residual(other, elements=elements))
