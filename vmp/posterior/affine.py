"""The exact distribution of an expression that is linear in Gaussians, such as a part of a state or a contrast."""

from typing import Any

import numpy as np

from ..families import Gaussian
from ..families.averaged import averaged
from ..families.densities import full_gaussian
from ..families.gaussian import DiagonalGaussian
from ..graph.definitions import Definition
from ..graph.expressions import Add, Choice, Expression, PlateSum, Product
from ..graph.nodes import Variable, sizes
from ..graph.validate import is_unknown
from .prediction.moments import gaussian_moments
from .prediction.query import Query


def _is_affine(expression: Expression) -> bool:
    if isinstance(expression, Variable) and not expression.complete:
        return isinstance(expression.family, Gaussian) and expression.observed is None
    if not (unknown := list(filter(is_unknown, expression.children))):
        return True
    if isinstance(expression, Choice):
        return not any(map(is_unknown, expression.children[1:])) and _is_affine(unknown[0])
    linear = isinstance(expression, Add | PlateSum) or (isinstance(expression, Product) and len(unknown) == 1)
    return linear and all(map(_is_affine, unknown))


def affine_distribution(query: Query, expression: Expression) -> Any:
    """Each element's own, (*plates, *value); None if it takes draws."""
    if not (is_unknown(expression) and _is_affine(expression)) or len(expression.shape) > 1:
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
    family, shape = Gaussian(expression.shape), sizes(expression.plates) + expression.shape
    mean = np.broadcast_to(found.mean, shape)
    if expression.shape:
        return full_gaussian(family, mean, found.spread)
    return DiagonalGaussian(family, mean, np.maximum(found.spread, 0.0))
