"""Forward-backward for `LANES` models of the same steps at once, one in each lane of a vector.

A step of one small model waits on the step before, and leaves most of the processor idle.
"""

import numpy as np

from ..compiled import kernel
from ..simd import LANES, add, divide, load, multiply, multiply_add, scratch, splat, store
from ..tile_kernels import softmax

_FLOOR = -180.0  # of a link under its peak, so that no product underflows


def forward_backward(
    unary: np.ndarray, initial: np.ndarray, transition: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The marginals (K, T, LANES), the pairs' sums (K, K, LANES) and the log normalisers (LANES,).

    The log potentials are `unary` (K, T, LANES), `initial` (K, LANES) and `transition` (K, K, LANES). Sequences run
    between `starts` (S + 1,). A link that is all but impossible is taken to be only very unlikely, and gets no pairs.
    """
    states, length, _ = unary.shape
    evidence, logs = softmax(unary.reshape(states, -1).T)
    peaks, sequences = (initial.max(0), transition.max((0, 1))), len(starts) - 1
    gaps = initial - peaks[0], transition - peaks[1]
    first, links = (np.exp(np.maximum(gap, _FLOOR, order="C")) for gap in gaps)
    beliefs, scales, pairs = np.empty(unary.shape), np.empty((length, LANES)), np.zeros(links.shape)
    _smooth(evidence.T, first, links, starts, beliefs, scales, pairs)
    beliefs[:, starts[:-1]] *= (gaps[0] > _FLOOR)[:, None]
    total = np.ones(length) @ (logs.reshape(length, LANES) - np.log(scales))
    return beliefs, pairs * links * (gaps[1] > _FLOOR), total + sequences * peaks[0] + (length - sequences) * peaks[1]


@kernel
def _smooth(evidence, first, links, starts, beliefs, scales, pairs):  # type: ignore[no-untyped-def]
    """Writes the marginals to `beliefs`, and one over each step's total to `scales`."""
    states, pitch = len(first), len(scales) * LANES
    later, ahead = scratch(states * LANES), scratch(states * LANES)
    for s in range(len(starts) - 1):
        begin, end = starts[s] * LANES, starts[s + 1] * LANES
        for t in range(begin, end, LANES):
            total = splat(0.0)
            for k in range(states):
                predicted = load(first, k * LANES) if t == begin else splat(0.0)
                for j in range(states if t > begin else 0):
                    link = load(links, (j * states + k) * LANES)
                    predicted = multiply_add(load(beliefs, j * pitch + t - LANES), link, predicted)
                belief = multiply(predicted, load(evidence, k * pitch + t))
                store(ahead, k * LANES, belief)
                total = add(total, belief)
            scale = divide(splat(1.0), total)
            store(scales, t, scale)
            for k in range(states):
                store(beliefs, k * pitch + t, multiply(load(ahead, k * LANES), scale))
        later[:] = 1.0
        for t in range(end - LANES, begin, -LANES):
            for k in range(states):
                weight = multiply(load(evidence, k * pitch + t), load(scales, t))
                store(ahead, k * LANES, multiply(weight, load(later, k * LANES)))
            for j in range(states):
                belief, total = load(beliefs, j * pitch + t - LANES), splat(0.0)
                for k in range(states):
                    at, weight = (j * states + k) * LANES, load(ahead, k * LANES)
                    store(pairs, at, multiply_add(belief, weight, load(pairs, at)))
                    total = multiply_add(load(links, at), weight, total)
                store(later, j * LANES, total)
                store(beliefs, j * pitch + t - LANES, multiply(belief, total))
