"""A second mode of some spreads, in which another of them explains what the largest does in the first."""

from collections.abc import Callable

import numpy as np

from ...families import Gamma, Wishart
from ...graph.factor_graph import FactorGraph
from ...kernels.special import LOG_2PI
from ...posterior.conditioned.coordinates import Space
from .choosing import precision_power
from .design import Design

_LEAST = 0.003  # of the mass
_MOST_PROBES = 4


def _units(graph: FactorGraph, space: Space) -> np.ndarray:
    """What turns each coordinate into the log of an sd; 0 if it is none."""
    found = []
    for own in space.parts:
        variable, count = graph[own.name], int(own.positive.sum())
        if isinstance(variable.family, Gamma):
            found.append(np.full(own.size, precision_power(variable, graph) / -2))
        else:
            is_matrix = isinstance(variable.family, Wishart) and variable.family.order > 1
            found.append(0.5 * is_matrix * (np.arange(own.size) < count))
    return np.concatenate(found)


def rival(
    log_density: Callable[[np.ndarray], float], graph: FactorGraph, space: Space, design: Design
) -> np.ndarray | None:
    """A point where two sds have changed places, if it promises much more mass than the `design` has on that side."""
    units, centre = _units(graph, space), design.masses @ design.cloud
    if len(axes := np.flatnonzero(units)) < 2:
        return None
    first, *others = axes[np.argsort(-(units * centre)[axes])][: 1 + _MOST_PROBES]
    cov = np.cov(design.cloud.T, aweights=design.masses)
    volume = 0.5 * (np.linalg.slogdet(cov)[1] + len(cov) * LOG_2PI) - design.log_total
    for other in others:
        ratios = units[other] * design.cloud[:, other] - units[first] * design.cloud[:, first]
        if (known := design.masses @ (ratios > -0.5 * design.masses @ ratios)) < _LEAST:
            point = centre.copy()
            point[[first, other]] = (units * centre)[[other, first]] / units[[first, other]]
            if log_density(point) + volume > np.log(max(_LEAST, 10 * known)):
                return point
    return None
