"""The ready-made models' spreads, and `priors=`, by which a caller replaces any of their priors."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import ModelError
from ..factors import LKJ, Exponential, Gamma, HuangWand, NoisePrior
from ..graph.data.scaling import CENTRE_UNIT, NO_UNIT, NOISE_UNIT, REACH_UNIT, SPREAD_UNIT, signature
from ..graph.expressions import Constant
from ..graph.factor import Distribution
from ..graph.factor_graph import FactorGraph

Priors = Mapping[str, Distribution] | None


def checked(priors: Priors) -> Mapping[str, Distribution]:
    if priors is not None and not (
        isinstance(priors, Mapping) and all(isinstance(x, Distribution) for x in priors.values())
    ):
        raise ModelError('priors is a dict from a name to a distribution, such as {"noise_sd": vmp.HalfNormal(5.0)}.')
    return priors or {}


def with_priors(g: FactorGraph, priors: Priors) -> FactorGraph:
    """The finished model, with the caller's priors in place of its own."""
    for name, prior in checked(priors).items():
        free = [x.name for x in g.variables if x.observed is None and len(g.densities(x)) == 1]
        if name not in free:
            raise ModelError(f"priors names {name!r}, which is none of this model's {[*free, *g.definitions]}.")
        if prior.family.shape not in ((), g[name].shape):
            raise ModelError(f"the prior of {name!r} has the shape {prior.family.shape}, and needs {g[name].shape}.")
        g.replace(name, prior)
    return g


def record_units(
    g: FactorGraph, response: str, spread: str | None, logged: bool = False, others: Any = (), given: Any = ()
) -> FactorGraph:
    """Notes the unit of each default prior of a regression or a series, so that a stream can follow its later rows.

    `spread` says how a real response's was measured. Variables with a prefix among `others` do not share its units,
    and the weights at the positions `given` have the caller's prior.
    """
    covariates = "X" if "X" in g.nodes and response != "X" and spread != "steps" else None
    width = int(np.prod(g["X"].shape)) if covariates else 0
    named: dict[str, Any] = {"intercept": REACH_UNIT, "level": REACH_UNIT, "weights": np.arange(width)}
    named["weights"][list(given)] = NO_UNIT
    named["first_class"] = np.append(REACH_UNIT, np.arange(width))
    spreads = {Exponential: ("rate", SPREAD_UNIT, -1), HuangWand: ("scale", SPREAD_UNIT, 1)}
    spreads[NoisePrior] = "mean", NOISE_UNIT, 1
    priors = {}
    for name, prior in ((x.out.name, x.factor) for x in g.factors if x.out is not None and not x.steps):
        if name in named or (type(prior) in spreads and not name.startswith(tuple(others))):
            port, unit, power = ("sd", named[name], 1) if name in named else spreads[type(prior)]
            if isinstance(value := prior.arguments.get(port), Constant) and name != response:
                unit = np.reshape(unit, value.shape[:1] + (1,) * (len(value.shape) - 1)) if np.ndim(unit) else unit
                priors[name] = [port, signature(value), np.broadcast_to(unit, value.shape).copy(), power]
    g.scaled = {"response": response, "covariates": covariates, "spread": spread, "logged": logged, "priors": priors}
    return g


def record_centre(g: FactorGraph, table: str) -> FactorGraph:
    """As `record_units`, for a model whose `mean` has a Normal prior about the average of that table or column."""
    prior = ["sd", signature(g["p(mean)"].factor.arguments["sd"]), np.array(CENTRE_UNIT), 1]
    g.scaled = {"response": None, "covariates": table, "spread": None, "logged": False, "priors": {"mean": prior}}
    return g


def weak_precision(scale: Any, floor: float = 1e-3) -> Gamma:
    """A conjugate prior for a precision. The sd's density falls as a power, from `floor * scale` to past `scale`."""
    # At its mean, whatever it scales would start switched off.
    return Gamma(0.25, rate=(floor * scale) ** 2, start=floor**2)


def _is_named(priors: Priors, precision: str, *others: str) -> bool | None:
    """Whether the caller's prior is on the precision, or on the other form; None if there is none."""
    given = [name for name in (precision, *others) if name in checked(priors)]
    if precision in given and given[1:]:
        raise ModelError(f"priors names both {given[0]!r} and {given[1]!r}, and each fixes the other. Drop one.")
    return precision in given if given else None


def add_spread(
    g: FactorGraph, priors: Priors, sd: str, precision: str, default: Distribution, plates: Any = (), columns: Any = ()
) -> dict[str, Any]:
    """Adds a spread under two names, and returns it as a keyword of `Normal`.

    The name that has a prior is a variable, and the other is defined from it. A `default` that is a Gamma is the
    precision's, and any other is the sd's.
    """
    named = _is_named(priors, precision, sd)
    is_precision = isinstance(default, Gamma) if named is None else named
    variable = g.add(precision if is_precision else sd, default, plates)
    if columns:
        variable.columns = columns
    if is_precision:
        g.define(sd, variable**-0.5, columns=columns)
        return {"precision": variable}
    g.define(precision, variable**-2, columns=columns, summary=False)
    return {"sd": variable}


def add_covariance(g: FactorGraph, priors: Priors, name: str, scale: np.ndarray, columns: Any) -> dict[str, Any]:
    """As `add_spread`, for a `MultivariateNormal`. `scale` (D, D) is that of `HuangWand`."""
    precision, sd, correlation = (f"{name}_{x}" for x in ("precision", "sd", "correlation"))
    if _is_named(priors, precision, sd, correlation) is False:
        sds = g.add(sd, Exponential(1 / np.linalg.norm(scale, axis=1)))
        matrix = g.add(correlation, LKJ(len(scale)))
        sds.columns = matrix.columns = columns
        g.define(precision, np.linalg.inv(matrix) / np.outer(sds, sds), columns=columns, summary=False)  # type: ignore[call-overload]
        return {"sd": sds, "correlation": matrix}
    variable: Any = g.add(precision, HuangWand(scale))
    variable.columns, covariance = columns, np.linalg.inv(variable)
    sizes: Any = g.define(sd, np.sqrt(np.diagonal(covariance)), columns=columns)
    unit = np.eye(len(scale))
    g.define(correlation, unit + (1 - unit) * covariance / np.outer(sizes, sizes), columns=columns)
    return {"precision": variable}
