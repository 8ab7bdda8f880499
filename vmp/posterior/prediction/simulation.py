"""Draws of a density's variable given draws of its parents, in bounded memory."""

from typing import Any

import numpy as np

from ...families.base import with_ndim
from ...graph.evaluate import Values
from ...graph.expressions import referent
from ...graph.nodes import FactorNode
from ...kernels.threads import split
from ..beliefs import entries
from .conditional import conditional, drawn, value_of
from .gates import at_each_state, gate_of

_TILE, _SMALL = 2**22, 2**16  # entries


def simulated(node: FactorNode, draws: Values, n: int, rng: Any, seen: np.ndarray | None) -> np.ndarray:
    """(n, *plates, *shape). The coordinates that are NaN in `seen` are conditioned on the rest of their vector.

    Where a gate gives each element a large argument, such as a matrix or a vocabulary, the elements are drawn at every
    state, for which that argument is one, and then keep their own state's.
    """
    gate: Any = gate_of(node) if seen is None and not node.steps and n * _width(node) > _SMALL else None
    if gate is not None and _width(each := at_each_state(node, [referent(gate)])) < _width(node):
        node, chosen = each, value_of(gate, node.plates, draws)[:, None].astype(np.intp)
    else:
        chosen = None
    parts = []
    for rows in split(n, n * _width(node) // _TILE):
        distribution = conditional(node, {x: own[rows] if len(own) > 1 else own for x, own in draws.items()})
        distribution = distribution if seen is None else distribution.given_seen(seen[None])
        values = drawn(distribution, node.plates, rows.stop - rows.start, rng)
        if chosen is not None:
            states = with_ndim(chosen[rows] if len(chosen) > 1 else chosen, values.ndim)
            values = np.take_along_axis(values, states, 1)[:, 0]
        parts.append(values)
    return np.concatenate(parts) if parts[1:] else parts[0]


def _width(node: FactorNode) -> int:
    return max(map(entries, (node.out, *node.factor.arguments.values())))
