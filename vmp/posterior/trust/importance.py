"""q as a proposal for the exact posterior (Yao, Vehtari, Simpson and Gelman, 2018)."""

from collections.abc import Collection
from typing import Any

import numpy as np

from ...errors import ModelError
from ...graph.groups import PREDICTIVE
from ...graph.nodes import FactorNode, Variable, sizes
from ...options import generator
from ..beliefs import Draws
from ..pareto import smoothed_weights
from ..prediction.gates import lone_gate
from ..prediction.log_factors import LogFactors
from ..prediction.query import Batches, Query
from ..prediction.score import Elements


def fitted_factors(fit: Any) -> list[FactorNode]:
    """All but the densities of predicted variables, which integrate to 1."""
    return [node for node in fit.graph.factors if node.out is None or fit.graph.groups.kind_of(node.out) != PREDICTIVE]


def log_ratios(fit: Any, draws: int, seed: Any, kept: Collection[Variable] = ()) -> tuple[np.ndarray, Draws]:
    """log p(data, draw) - log q(draw), with the largest discrete variable summed out if it can be; and `kept` draws."""
    rng = generator(seed)
    if fit.mixture is not None:  # each part's own, less the log of its chance or of q's density there
        counts = zip(fit.mixture.parts, rng.multinomial(draws, fit.mixture.weights))
        parts = [log_ratios(x, n, rng)[0] + (fit.log_evidence - x.log_evidence) for x, n in counts if n]
        return np.concatenate(parts), {}
    query, nodes = Query(fit.graph, fit, count=draws).uncorrected(), fitted_factors(fit)
    latent = [variable for variable in fit.graph.variables if query.posterior_of(variable)]
    alone = [variable for variable in latent if not fit._posterior_of(variable.name).is_joint(variable)]
    gates = [variable for variable in alone if lone_gate(fit.graph.factors_of(variable), [variable]) is not None]
    gate = max(gates, key=lambda x: np.prod(sizes(x.plates)), default=None)
    latent = [variable for variable in latent if variable is not gate]
    for variable in latent:
        if any(plate.counts is not None for plate in variable.plates):
            raise ModelError(f"each copy has its own {variable.name!r}. To check q, repeat the plate's elements.")
    log_factors = LogFactors(nodes, gate, Elements(None, nodes, []))
    count = len(Batches(query, nodes, latent, tiled=True).sizes)
    ratios, found = [], []
    for size in np.diff(np.arange(count + 1) * draws // count):
        values = query.draw(latent, size, rng)
        ratios.append(log_factors(values)[:, 0] - log_q(query, values, size, values))
        found.append({x: values[x] for x in kept if x in values})
    return np.concatenate(ratios), {x: np.concatenate([part[x] for part in found]) for x in found[0]}


def log_q(query: Query, draws: Draws, size: int, variables: Collection[Variable]) -> np.ndarray:
    """(size,), under the q-factors of those variables."""
    total, done = np.zeros(size), set()
    for variable in variables:
        posterior: Any = query.posterior_of(variable)
        if not posterior.is_joint(variable):
            total += query.marginal(variable).log_density_of_seen(draws[variable]).reshape(size, -1).sum(1)
        elif posterior.qfactor(variable) not in done:
            done.add(posterior.qfactor(variable))
            total += posterior.log_density(variable, draws)
    return total


def weighed(ratios: np.ndarray) -> tuple[np.ndarray, float]:
    """Smoothed weights that add up to 1, and their Pareto shape, which is -inf if they are all alike."""
    with np.errstate(all="ignore"):
        if np.ptp(ratios) < 1e-6 + 1e-12 * abs(ratios[0]):
            return np.full(len(ratios), 1 / len(ratios)), -np.inf
        logs, k = smoothed_weights(ratios)
    return np.exp(logs), k
