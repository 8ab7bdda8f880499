"""The known bounds that constraints put on single entries of a Gaussian."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ...graph.data.absent import is_absent
from ...graph.evaluate import evaluate
from ...graph.nodes import FactorNode, Variable
from ...graph.validate import unknowns_in
from ..beliefs import entries


def bounds_of(variable: Variable, nodes: Iterable[FactorNode]) -> np.ndarray | None:
    """(2, *plates, *value), the lower and the upper; None if it has none."""
    margins = [x for node in nodes if node.mask is None for x in node.factor.margins(**node.factor.arguments)]
    margins = [x for x in margins if set(unknowns_in(x)) == {variable} and not any(map(_is_away, x.walk()))]
    if not margins or not (size := entries(variable)):
        return None
    # A margin is linear, so a few values show its slope, which entry it reads, and whether it reads only that.
    probes = np.array([np.zeros(size), np.ones(size), np.arange(size), np.random.default_rng(0).random(size)])
    found, shaped = np.repeat([[-np.inf], [np.inf]], size, 1), probes.reshape(4, *variable.full_shape)
    for margin in margins:
        scale = 1 + abs(evaluate(margin, {variable: shaped[:1]})).max(initial=0.0)
        values = evaluate(margin, {variable: scale * shaped})
        with np.errstate(all="ignore"):
            slopes, places, checks = (values[1:] - values[0]).reshape(3, -1) / scale
            read = np.clip(np.nan_to_num(np.rint(places / slopes)), 0, size - 1).astype(np.intp)
            alone, ends = abs(checks / slopes - probes[3, read]) < 1e-6, -values[0].ravel() / slopes
        for side, tightest, rows in ((0, np.maximum, alone & (slopes > 0)), (1, np.minimum, alone & (slopes < 0))):
            tightest.at(found[side], read[rows], ends[rows])
    return found.reshape(2, *variable.full_shape) if np.isfinite(found).any() else None


def _is_away(part: Any) -> bool:
    return is_absent(part) or bool(getattr(part, "unloaded", False))
