"""Refusing a fit whose heavy-tailed noise has collapsed onto tied values, where its likelihood has no maximum."""

import numpy as np

from ...engine.rules.likelihoods import Unsuited, by_quadrature
from ...errors import DataError
from ...families import Gamma, Gaussian
from ...graph.evaluate import along, evaluate
from ...graph.nodes import FactorNode
from ..fit import Fit
from .refits import observing

_SPIKE = 30.0  # a density, times the least gap between the observed values; or a third of it, times their sd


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
