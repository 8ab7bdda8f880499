"""Leave-one-out in closed form, for Gaussian observations of a vector chain that is exact given a few parameters.

Its states cannot be integrated out a step at a time, and importance weights on whole paths are far too uneven.
"""

from typing import Any

import numpy as np
from scipy.special import logsumexp

from ...graph.factor import traits_of
from ...graph.groups import CHAIN
from ...graph.nodes import sizes
from ...kernels.special import LOG_2PI
from ..prediction.moments import gaussian_moments
from ..prediction.query import Query
from ..prediction.reparameterize import noise_of
from .estimate import LeaveOneOut
from .units import Units


def _of_part(part: Any, name: str) -> np.ndarray | None:
    """(2, *plates): each observation's log density without it, and with it."""
    graph, node = part.graph, part.graph[name]
    chain, *others = [x for x in graph.variables if x.observed is None] or [None]
    if others or chain is None or not chain.shape or graph.groups.kind_of(chain) != CHAIN or node.out.shape:
        return None
    if not all(x.out is not None and traits_of(x).spread for x in graph.factors_of(chain)):
        return None
    spreads = (x.factor.arguments[traits_of(x).spread[0]] for x in graph.factors_of(chain))  # type: ignore[index]
    if any(chain in x.walk() for x in spreads) or chain not in node.parents or not graph.is_childless(node):
        return None
    if not (found := gaussian_moments(Query(graph, part), node.factor.arguments[traits_of(node).mean], node.plates)):
        return None
    noise, errors = noise_of(node, {}).var, node.out.numbers - found.mean
    kept = np.maximum(1 - found.spread / noise, 1e-15)  # one less the leverage
    pairs = (errors / kept, noise / kept), (errors, noise + found.spread)
    return np.array([-0.5 * (LOG_2PI + np.log(variance) + error**2 / variance) for error, variance in pairs])


def of_exact_chain(fit: Any, units: Units) -> LeaveOneOut | None:
    """None if the model is any other."""
    node, *others = units.nodes
    if others or units.grouped or node.out is None or units.copies.max(initial=0) > 1:
        return None
    parts, logs = ([fit], np.zeros(1)) if fit.mixture is None else (fit.mixture.parts, fit.mixture.log_weights)
    if not all(part.converged for part in parts) or (first := _of_part(parts[0], node.name)) is None:
        return None
    found = np.stack([first, *(_of_part(part, node.name) for part in parts[1:])], -1)  # type: ignore[list-item]
    copies = units.copies.reshape(sizes(units.plates))
    # Leaving an observation out divides each part's weight by its density there.
    pointwise, fitted = (
        np.where(copies, sign * logsumexp(logs + sign * x, -1), 0.0) for sign, x in zip((-1, 1), found)
    )
    return LeaveOneOut(pointwise, np.full(copies.shape, -np.inf), copies, fitted)
