"""`fit.loo()`: importance sampling for most observations, and a new fit for those where it fails."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import logsumexp

from ..errors import ConvergenceWarning, ModelError
from ..graph.nodes import Variable
from ..options import require_count
from ..posterior.beliefs import entries
from ..posterior.loo.chains import of_exact_chain
from ..posterior.loo.estimate import UNRELIABLE, LeaveOneOut, estimated
from ..posterior.loo.units import Units, observed_names, require_data, units_of
from .conditioning.refits import observing
from .settings import Settings

_MOST_REFITS, _WORK = 20, 5e6  # by default; and observations times sweeps, over all of them


def leave_one_out(fit: Any, names: Any, over: Any, draws: int | None, refits: int | None, seed: Any) -> LeaveOneOut:
    require_data(fit, "leave-one-out")
    if refits is not None:
        require_count("refits", refits, 0)
    if names is not None:
        names = [getattr(x, "name", x) for x in (names if isinstance(names, list | tuple) else [names])]
    result = _over(fit, names or observed_names(fit.graph), over, draws, refits, seed)
    if result.unreliable:
        warnings.warn(
            f"{result.unreliable:,} observations have a Pareto k over 0.7, so the elpd is too optimistic. "
            "Hold them out, and use fit.score; or, if they are single elements of one variable, raise refits=.",
            ConvergenceWarning,
            stacklevel=3,
        )
    return result


def _over(fit: Any, names: list[str], over: Any, draws: int | None, refits: int | None, seed: Any) -> LeaveOneOut:
    if fit.graph.conditions:
        return _of_submodels(fit, names, over, draws, refits, seed)
    parts = []
    if refits is None:
        size = sum(entries(x) for x in fit.graph.variables if x.observed is not None)
        refits = min(_MOST_REFITS, int(_WORK / max(1, size * max(fit.sweeps, 10))))
    for units in units_of(fit.graph, names, over):
        parts.append(
            of_exact_chain(fit, units) or _refitted(fit, units, estimated(fit, units, draws, seed), refits, seed)
        )
        refits -= parts[-1].refits
    return LeaveOneOut.joined(parts)


def _of_submodels(fit: Any, names: list[str], *options: Any) -> LeaveOneOut:
    """Leaving an observation out divides each state's weight by its density there."""
    kept = np.flatnonzero(fit.mixture.weights > 1e-12)
    parts = [
        _over(x, [name for name in names if name in x.graph], *options) for x in (fit.mixture.parts[k] for k in kept)
    ]
    if len({part.pointwise.size for part in parts}) > 1:
        raise ModelError("the submodels divide the observations differently. Name the variables that they share.")
    logs, first = fit.mixture.log_weights[kept, None], parts[0]
    own, shapes, fitted = (
        np.array([np.ravel(getattr(x, name)) for x in parts]) for name in ("pointwise", "pareto_k", "fitted")
    )
    pointwise = -logsumexp(logs - own, 0)
    shapes = np.where(logs - own + pointwise > -5, shapes, -np.inf).max(0)
    a, b, c = (x.reshape(first.pointwise.shape) for x in (pointwise, shapes, logsumexp(logs + fitted, 0)))
    return LeaveOneOut(a, b, first.copies, c, sum(part.refits for part in parts))


def _refitted(fit: Any, units: Units, result: LeaveOneOut, most: int, seed: Any) -> LeaveOneOut:
    """With the worst observations made missing in turn, where that leaves them out and they can then be predicted."""
    from .conditioning.driver import Driver  # which makes fits

    variable = units.nodes[0].out
    alone = len(units.nodes) == 1 and fit.graph.is_childless(units.nodes[0]) and not units.grouped
    if not (alone and isinstance(variable, Variable) and isinstance(variable.observed, np.ndarray)):
        return result
    pointwise, shapes, copies = result.pointwise.flatten(), result.pareto_k.flatten(), result.copies.ravel()
    worst = [i for i in np.argsort(-shapes) if shapes[i] > UNRELIABLE and copies[i] == 1][:most]
    for unit in worst:
        values = np.array(variable.with_gaps)
        values.reshape(units.size, -1)[unit] = np.nan
        driver = Driver(0, fit.graph.q, fit.graph.rule)
        again = driver.fit(observing(fit.graph, {variable.name: values}), fit, Settings(restarts=1))
        logs = again._predict(variable.name, None, None, seed).log_density(variable.with_gaps)
        pointwise[unit], shapes[unit] = np.ravel(logs)[unit], -np.inf
    shape = result.pointwise.shape
    return replace(result, pointwise=pointwise.reshape(shape), pareto_k=shapes.reshape(shape), refits=len(worst))
