"""The exact distribution of an expression that is linear in Gaussians, such as a part of a state or a contrast."""

from typing import Any

import numpy as np

from ..families import Gaussian
from ..families.averaged import averaged
from ..families.gaussian import DiagonalGaussian
from ..graph.definitions import Definition
from ..graph.expressions import Expression, PlateSum
from ..graph.nodes import Variable
from ..graph.validate import is_linear, is_unknown, unknowns_in
from .prediction.moments import gaussian_moments
from .prediction.query import Query


def affine_distribution(query: Query, expression: Expression) -> Any:
    """Each element's own, (*plates, *value); None if it takes draws."""
    latent = unknowns_in(expression)
    if not (latent and all(isinstance(x.family, Gaussian) and x.observed is None for x in latent)):
        return None
    if len(expression.shape) > 1 or not is_linear(expression, is_unknown) or any(map(query.walled, latent)):
        return None
    if any(isinstance(x, PlateSum) for x in expression.walk()):  # it would read the covariance of every pair
        return None
    if (mixture := query.fit.mixture) is not None:  # which predicts a part at a time, and so has no new data
        names = {x.name for x in expression.walk() if isinstance(x, Variable)}
        if not mixture.cloud or names.intersection(mixture.names):
            return None
        named = Definition((expression,), repr(expression))
        parts = [affine_distribution(Query(x.graph, x), named.within(x.graph)) for x in mixture.parts]
        return None if any(x is None for x in parts) else averaged(mixture.weights, parts)
    found = gaussian_moments(query, expression, expression.plates, full=bool(expression.shape))
    if found is None or found.scaled is not None:
        return None
    family, shape = Gaussian(expression.shape), expression.full_shape
    mean = np.broadcast_to(found.mean, shape)
    if expression.shape:
        return family.from_covariance(mean, found.spread)
    return DiagonalGaussian(family, mean, np.maximum(found.spread, 0.0))
