"""Three measures of how far q is from the exact posterior. Each sees faults that the others miss."""

import math
from typing import Any, NamedTuple

import numpy as np

from ...errors import ModelError
from ...families.categorical import Discrete
from ...graph.groups import AUTO
from ...graph.nodes import Variable, sizes
from ..beliefs import entries
from ..correction.choosing import MOST_VARIABLES, QUICK, affordable, coupled, is_heavy
from ..prediction.log_factors import LogFactors
from ..prediction.query import Batches, Query
from ..prediction.score import Elements
from .importance import fitted_factors, log_ratios, weighed

_WORK, _FEWEST, _MOST = 1e7, 100, 10_000  # numbers that draws may touch; and those draws
_REACH = 1.15  # times q's sd; its draws cannot measure a posterior that is wider
_KEPT = 500  # numbers of one variable whose draws are weighed


def _affordable_draws(fit: Any) -> int:
    """0 if even the fewest would take minutes."""
    size = sum(math.prod(sizes(x.plates) + getattr(x.out, "shape", ())) + 20 for x in fit.graph.factors)
    states = max(
        (x.family.states for x in fit.graph.variables if isinstance(x.family, Discrete) and not x.complete), default=1
    )
    return int(np.clip(_WORK / (size * states), _FEWEST, _MOST)) * (size * states * _FEWEST < 80 * _WORK)


def largest(array: Any) -> float:
    """Of the entries that are numbers."""
    return float(np.nan_to_num(array, nan=0.0, posinf=np.inf).max(initial=0.0))


class Weighing(NamedTuple):
    """The `errors` of the fit's means and sds, in sds, if importance weights can be relied on; and the variance of
    the log weights for each latent number, which is about twice the KL divergence for each.
    """

    errors: dict[str, tuple[float, float]]
    divergence: float


def weighing(fit: Any, variables: list[Variable]) -> Weighing:
    kept = [x for x in variables if not isinstance(x.family, Discrete) and entries(x) <= _KEPT][:MOST_VARIABLES]
    draws = min(_affordable_draws(fit), int(_WORK / max(1, sum(map(entries, kept)))))
    try:
        with np.errstate(all="ignore"):
            ratios, values = log_ratios(fit, draws, 0, kept) if draws else (np.array([np.nan]), {})
    except ModelError:
        return Weighing({}, math.inf)
    if np.isnan(ratios).any() or not np.isfinite(ratios.max()):
        return Weighing({}, math.inf)
    weights, k = weighed(ratios)
    divergence = ratios.var() / max(1, sum(map(entries, variables))) if np.isfinite(ratios).all() else math.inf
    unevenness = len(weights) * (weights @ weights) - 1
    if unevenness > 4 or (k > 0.7 and unevenness > 0.1):
        return Weighing({}, divergence)
    errors, chance = {}, 3 * math.sqrt(max(unevenness, 0.0) / len(weights))
    with np.errstate(all="ignore"):
        for variable, own in values.items():  # weighted less unweighted moments, in which most of the noise cancels
            shown, centred = fit[variable.name], own - own.mean(0)
            if largest(shown.sd / shown.uncorrected.sd) > _REACH:
                continue
            move = np.tensordot(weights, centred, 1)
            sd = shown.uncorrected.sd * np.sqrt(np.tensordot(weights, (centred - move) ** 2, 1) / centred.var(0))
            spread = (sd > 0) & (shown.sd > 0) & (np.abs(centred).max(0) < 10 * centred.std(0))  # no wild tail
            found = (largest(np.where(spread, x, 0.0)) - chance for x in (np.abs(move) / sd, np.abs(shown.sd / sd - 1)))
            errors[variable.name] = max(next(found), 0.0), max(next(found), 0.0)
    return Weighing(errors, divergence)


def responses(fit: Any, notes: dict[str, str]) -> dict[str, np.ndarray]:
    """The sds by linear response, by name. `notes` gains the reasons for those that have none."""
    variables, solved = list(coupled(fit)), fit._corrections
    if fit.graph.q == AUTO and not any(solved.note(x.name) for x in variables):
        return {x.name: fit[x.name].sd for x in variables}
    wanted = {} if is_heavy(fit) else {x.name: fit[x.name].uncorrected for x in variables[: 10 * MOST_VARIABLES]}
    response = affordable(fit, wanted, notes, 10 * QUICK) if wanted else None
    return {name: response[name].sd for name in response.names if name not in notes} if response else {}


def asymmetry(fit: Any, members: list[Variable]) -> float:
    """The mean square of the odd part of the exact log density about some Gaussians' means, with the rest at theirs.

    It adds up the squared errors of the means, in sds, and a sixth of the squared skews. NaN if it is too dear.
    """
    if not (draws := min(_affordable_draws(fit), 2000)):
        return math.nan
    query = Query(fit.graph, fit, count=draws).uncorrected()
    nodes = [node for node in fitted_factors(fit) if not set(members).isdisjoint(node.variables)]
    others = {x for node in nodes for x in node.variables if x not in members and query.posterior_of(x)}
    held = {x: typical(fit, x) for x in others}
    log_factors, odd = LogFactors(nodes, None, Elements(None, nodes, [])), []
    with np.errstate(all="ignore"):
        for size, values in Batches(query, nodes, members, tiled=True):  # its second half mirrors its first
            logs = log_factors({**held, **{x: values[x] for x in members}})[:, 0]
            odd.append((logs[: size // 2] - logs[size // 2 :]) / 2)
        return float(np.nan_to_num(np.mean(np.concatenate(odd) ** 2), nan=np.inf))


def typical(fit: Any, variable: Variable) -> np.ndarray:
    """(1, *plates, *value): the mean, or the likeliest state."""
    marginal = fit[variable.name]
    value = marginal.probs.argmax(-1) if isinstance(variable.family, Discrete) else marginal.mean
    return np.broadcast_to(value, (1, *sizes(variable.plates), *variable.shape))
