"""Conditioning on the copies of any number of skewed coefficients that are nearly independent, such as rare levels'.

A refit gives the evidence's slope by every copy at once, so one walk finds all their marginals. The parts are then a
Latin hypercube (McKay, Beckman and Conover, 1979).
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from ...errors import NumericalError
from ...graph.nodes import Variable
from ..fit import Fit
from .choosing import Chosen
from .design import Design
from .importance import representatives
from .profiles import Profile
from .refits import Refits
from .rough import explored

_PARTS = 32, 60  # and at a wall, where each is narrow
_DEPTH, _MOST_STEPS = 8.0, 40  # nats that a walk falls by, on each side


class Copy(NamedTuple):
    """That which is `chosen` is a `variable`'s entries at some flat `positions`, plus noise with these `sds`."""

    chosen: Chosen
    variable: Variable
    positions: np.ndarray
    sds: np.ndarray
    at_wall: bool


def _profiles(refits: Refits, others: np.ndarray, copies: list[Copy]) -> tuple[list[Profile], float]:
    """Each copy's log density over that at its start, with the other coordinates fixed; and the log density there."""
    start, noise = np.concatenate([x.chosen.start for x in copies]), np.concatenate([x.sds for x in copies])

    def slopes(at: np.ndarray) -> tuple[np.ndarray, float]:
        log = refits(np.r_[others, at])
        if (posterior := refits.posteriors[-1]) is None:
            raise NumericalError("a refit failed among the skewed coefficients' likely values.")
        found = ((x, posterior.marginal(posterior.batching.original[x.variable.name]).mean) for x in copies)
        means = [np.broadcast_to(mean, x.variable.full_shape).ravel()[x.positions] for x, mean in found]
        return (np.concatenate(means) - at) / noise**2, log

    first, height = slopes(start)
    knots = [{at: 0.0} for at in start]
    for side in (1, -1):
        at, slope, logs, step, peaks = start, first, np.zeros(len(start)), 1.4 * noise, np.zeros(len(start))
        for _ in range(_MOST_STEPS):
            if not (live := logs > peaks - _DEPTH).any():
                break
            at, before = np.where(live, at + side * step, start), slope  # the rest wait where they bias no other
            slope = slopes(at)[0]
            logs = logs + live * side * step * (before + slope) / 2
            for k in np.flatnonzero(live):
                knots[k][at[k]] = logs[k]
            widths = np.sqrt(step / np.maximum(abs(slope - before), 1e-300))
            peaks, step = np.maximum(peaks, logs), np.clip(0.6 * widths, noise, 1.5 * step)
    return [Profile(*np.array(sorted(own.items())).T) for own in knots], height


def integrate_apart(refits: Refits, fit: Fit, together: list[Chosen], copies: list[Copy], each: int) -> Design | None:
    """The refits' coordinates are those of the variables that are integrated `together`, and then the copies."""
    start, rng = np.concatenate([x.chosen.start for x in copies]), np.random.default_rng(0)
    count = _PARTS[any(x.at_wall for x in copies)]
    points, cloud, masses, log_total = np.zeros((count, 0)), np.zeros((count, 0)), np.ones(count), math.nan
    if together:
        if not (design := explored(refits, fit, together, each, start)):
            return None
        cloud, masses, log_total = design.cloud, design.masses, design.log_total
        points = cloud[representatives(cloud, masses, count)]
    profiles, height = _profiles(refits, np.median(points, 0), copies)
    mixes = rng.standard_normal((count, len(start)))
    if 1 + points.shape[1] + len(start) <= count:  # so that the pairing adds no correlation
        mixes = np.linalg.qr(np.c_[np.ones(count), points, mixes])[0][:, -len(start) :]
    scores = ndtri((mixes.argsort(0).argsort(0) + 0.5) / count)
    values = np.stack([profile.position(own) for profile, own in zip(profiles, scores.T)], 1)
    gaps = (cloud[:, None] - points) / (points.std(0) + 1e-300)
    cloud = np.c_[cloud, values[(gaps**2).sum(2).argmin(1)] if together else values]
    calls, points = len(refits.posteriors), np.c_[points, values]
    found = np.flatnonzero(np.isfinite([refits(point) for point in points]))
    log_total = (log_total if together else height) + sum(profile.log_total for profile in profiles)
    return Design(calls + found, points[found], np.full(len(found), 1 / len(found)), cloud, masses, log_total)
