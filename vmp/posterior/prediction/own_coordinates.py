"""Unconstrained coordinates, (elements, d), for the Gaussian, Gamma and Beta variables that each element has."""

import numpy as np
from scipy import special

from ...families import Beta, Gamma
from ...graph.nodes import Variable
from ..beliefs import Draws, entries
from .query import Query


def unconstrained(query: Query, own: list[Variable], size: int, vaguest: float) -> tuple[np.ndarray, np.ndarray]:
    """The centres and sds of the beliefs, by the delta method. That of a log, or of log odds, is at most `vaguest`."""
    found = [np.zeros((2, size, 0))]
    for x in own:
        marginal = query.marginal(x)
        mean, sd = (np.broadcast_to(y, x.full_shape).reshape(size, -1) for y in (marginal.mean, np.sqrt(marginal.var)))
        if isinstance(x.family, Gamma):
            mean, sd = np.log(mean), np.fmin(sd / mean, vaguest)
        elif isinstance(x.family, Beta):
            mean, sd = special.logit(mean), np.fmin(sd / (mean * (1 - mean)), vaguest)
        found.append(np.stack([mean, np.where(np.isfinite(sd) & (sd > 0), sd, 1.0)]))
    centre, sds = np.concatenate(found, -1)
    return centre, sds


def values_at(own: list[Variable], coordinates: np.ndarray) -> tuple[Draws, np.ndarray]:
    """From (draws, elements, d): the variables' values, and the log Jacobians (draws, elements)."""
    values, log_jacobian, start = Draws(), np.zeros(coordinates.shape[:2]), 0
    for x in own:
        at = coordinates[..., start : (start := start + entries(x) // coordinates.shape[1])]
        if isinstance(x.family, Beta):
            at = special.expit(np.clip(at, -36, 36))
            log_jacobian += np.log(at * (1 - at)).sum(-1)
        elif isinstance(x.family, Gamma):
            log_jacobian += (at := np.clip(at, -300, 300)).sum(-1)
            at = np.exp(at)
        values[x] = at.reshape(len(at), *x.full_shape)
    return values, log_jacobian
