"""Exploring a large model by refits that are far cheaper than true ones, which then test and correct the result."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...engine.frozen import Frozen
from ...kernels.special import softmax
from ..fit import Fit
from ..stopping import work
from . import links
from .choosing import Chosen
from .design import Design
from .many import explore
from .refits import Refits

_LARGE = 10_000  # of `work`
_PROBES = 6  # true refits
_ALIKE, _NEAR = 0.25, 1.0  # nats of error: a range that needs no correction, and an sd that can have one


def explored(refits: Refits, fit: Fit, chosen: list[Chosen], each: int, rest: Any = ()) -> Design | None:
    """As `explore`, with the refits' last coordinates at `rest`. Its `kept` are positions among their posteriors."""
    if refits.is_warm and work(refits.engine) > _LARGE and (design := _roughly(refits, fit, chosen, each, rest)):
        return design
    return _by(refits, None, fit, chosen, each, rest)


def _by(refits: Refits, frozen: Frozen | None, fit: Fit, chosen: list[Chosen], each: int, rest: Any) -> Design | None:
    first = len(refits.posteriors)
    design = explore(lambda x, keep: refits(np.r_[x, rest], keep, frozen), fit, chosen, each)
    return design and replace(design, kept=first + design.kept)


def _roughly(refits: Refits, fit: Fit, chosen: list[Chosen], each: int, rest: Any) -> Design | None:
    """None if rough refits are not to be had, or mislead."""
    engine, start = refits.engine, np.concatenate([*(x.start for x in chosen), rest])
    refits(start, False)
    frozen = Frozen.of(engine, links.linked(engine) + links.linked(engine, folded=True))
    if frozen is None or not np.isfinite(refits(start, False, frozen)):
        return None
    if (design := _by(refits, frozen, fit, chosen, each, rest)) is None:
        return None
    rough, centre = np.array([refits.evidences[k] for k in design.kept]), design.masses @ design.cloud
    scale = np.sqrt(design.masses @ (design.cloud - centre) ** 2)
    offsets = (design.points - centre) / scale
    kept, errors = np.full(len(rough), -1), np.full(len(rough), np.nan)

    def refit(k: int) -> None:
        kept[k] = len(refits.posteriors)
        refits(np.r_[design.points[k], rest])
        errors[k] = refits.evidences.get(kept[k], np.nan) - rough[k]

    for k in _spread_out(offsets, design.weights):
        refit(k)
    if np.ptp(tested := errors[kept >= 0]) < _ALIKE:
        return replace(design, log_total=design.log_total + tested.mean())
    if not np.std(tested) < 2 * _NEAR:
        return None
    for k in np.flatnonzero(kept < 0).tolist():
        refit(k)
    if not np.sqrt(np.cov(errors, aweights=design.weights)) < _NEAR:
        return None
    weights, gain = softmax(np.log(design.weights) + errors)
    roots = np.sqrt(design.weights)
    slopes = np.linalg.lstsq(np.c_[offsets, np.ones(len(roots))] * roots[:, None], errors * roots)[0][:-1]
    masses = softmax(np.log(design.masses) + ((design.cloud - centre) / scale @ slopes).clip(-2, 2))[0]
    return replace(design, kept=kept, weights=weights, masses=masses, log_total=design.log_total + float(gain[0]))


def _spread_out(offsets: np.ndarray, weights: np.ndarray) -> list[int]:
    """Some points that matter, each the farthest from those before it."""
    found, distances = list[int](), np.where(weights > weights.max() / 30, np.square(offsets).sum(1) + 1e9, -1.0)
    while len(found) < _PROBES and distances.max() > 0:
        found.append(int(distances.argmax()))
        distances = np.minimum(distances, np.square(offsets - offsets[found[-1]]).sum(1))
    return found
