"""Refusing a fit whose noise has collapsed, onto tied values or an exact fit, where its likelihood has no maximum."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from ...engine.rules.likelihoods import Unsuited, by_quadrature
from ...errors import DataError, ModelError, NumericalError
from ...families import Gamma, Gaussian
from ...graph.evaluate import along, evaluate
from ...graph.factor import traits_of
from ...graph.factor_graph import FactorGraph
from ...graph.nodes import FactorNode
from ...graph.traits import PRECISION_POWERS
from ...graph.validate import unknowns_in
from ...posterior.beliefs import Posterior
from ...posterior.prediction.conditional import known_distribution
from ..engine import Engine
from ..fit import Fit
from .refits import observing

_SPIKE = 30.0  # a density, times the least gap between the observed values; or a third of it, times their sd
_EXACT, _ROUNDING = 1e-3, 1e-22  # the noise's sd over the data's: in a run that failed, and in one that did not


@contextmanager
def naming_exact_fits(graph: FactorGraph, engine: Engine | None = None) -> Iterator[None]:
    """If a run fails because a Gaussian's learned noise has vanished, the fault is the data's.

    Before there is an `engine`, the noise is at its prior, which a ready-made model scales by the residuals.
    """
    try:
        yield
    except NumericalError:
        _require_noise(engine.graph if engine else graph, engine, _EXACT)
        raise


def require_no_underflow(engine: Engine) -> None:
    """A run whose evidence has no bound may seem to converge, once its residuals are mere rounding."""
    spreads = (x.belief.mean for x in engine.qfactors if isinstance(x.variables[0].family, Gamma) and x.at_hand)
    if any(x.size and not _ROUNDING < x.min() <= x.max() < _ROUNDING**-2 for x in map(np.asarray, spreads)):
        _require_noise(engine.graph, engine, _ROUNDING)


def _require_noise(graph: FactorGraph, engine: Engine | None, least: float) -> None:
    for node in (x for x in graph.factors if x.out is not None and x.out.observed is not None):
        with suppress(ModelError, KeyError), np.errstate(all="ignore"):
            seen = (values := node.variables[0].with_gaps)[~np.isnan(values)] if traits_of(node).gaussian else ()
            if len(seen) and 0 < (sd := _least_noise(graph, engine, node)) < least * (np.std(seen) or _EXACT) < np.inf:
                raise DataError(
                    f"{node.variables[0].name!r} is fitted exactly, or nearly so: its noise has an sd of {sd:.1g}, and "
                    "the posterior is improper or too narrow for float64. Drop any covariate that repeats the "
                    "response or other covariates; and if the noise's prior reaches zero, use vmp.NoisePrior."
                )


def _least_noise(graph: FactorGraph, engine: Engine | None, node: FactorNode) -> float:
    """The sd of an observed Gaussian, if that is learned; or else infinity."""
    if (traits := traits_of(node)).correlated or not traits.spread:
        return math.inf
    read = unknowns_in(spread := node.factor.arguments[traits.spread[0]])
    if not read or not all(isinstance(x.family, Gamma) and graph.densities(x) for x in read):
        return math.inf
    beliefs = (
        Posterior.of(engine).marginal(x) if engine else known_distribution(graph.densities(x)[0], {}) for x in read
    )
    means = {x: np.broadcast_to(own.mean, x.full_shape)[None] for x, own in zip(read, beliefs)}
    return float(np.min(evaluate(spread, means) ** (PRECISION_POWERS[traits.spread[1]] / -2), initial=np.inf))


def require_no_collapse(fit: Fit, node: FactorNode) -> None:
    """`node` is the density of an observed variable, and is not conjugate."""
    out, latent = node.out, [x for x in node.parents if not x.complete]
    spreads = [x for x in latent if isinstance(x.family, Gamma)]
    if out is None or out.shape or not (spreads and isinstance(out.family, Gaussian)):
        return
    seen = np.ones(out.observed.shape, bool) if out.missing is None else ~out.missing
    values, counts = np.unique(out.numbers[seen], return_counts=True)
    if not 1 < len(values) < seen.sum() or not all(x in fit._posterior and x.observed is None for x in latent):
        return
    means = {x: np.broadcast_to(fit._posterior.marginal(x).mean, x.full_shape) for x in latent}
    known = observing(fit.graph, {x.name: means[x] for x in spreads})
    try:
        likelihood = by_quadrature(known[node.name], known)
    except Unsuited:
        return
    (predictor,) = likelihood.predictors
    centres = evaluate(predictor, {x: mean[None] for x, mean in means.items()})
    with np.errstate(all="ignore"):
        centres = np.broadcast_to(along(centres, predictor.plates, node.plates), (1, *seen.shape))
        densities = np.exp(likelihood.log_density(centres)[0])[seen]
    numbers = out.numbers[seen]
    on_ties = numbers[densities * np.diff(values).min() > _SPIKE]
    on_one = numbers[densities * numbers.std() > 3 * _SPIKE] == values[counts.argmax()]
    if 2 * len(np.unique(on_ties)) < len(on_ties) < len(numbers) or 2 * on_one.sum() > len(on_one) > 2:
        raise DataError(
            f"{out.name!r}: {counts.max():,} of its {seen.sum():,} values are {values[counts.argmax()]:g}, and the "
            "noise has shrunk to nothing around such ties, with the other rows as outliers. Give the tails a fixed "
            f"df of {int(counts.max() / (seen.sum() - counts.max())) + 2} or more, or use a distribution for "
            "rounded, censored or counted values."
        )
