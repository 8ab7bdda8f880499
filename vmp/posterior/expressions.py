"""The distribution of an expression, named or not, from seeded draws of its variables."""

from functools import reduce
from typing import Any

import numpy as np

from ..families import Gaussian
from ..families.derived import Empirical
from ..families.spliced import Picked
from ..graph.definitions import Coordinates, Definition
from ..graph.evaluate import evaluate
from ..graph.expressions import Expression
from ..graph.nodes import sizes
from .marginal import Marginal
from .prediction.local import conditioned
from .prediction.query import Batches, Query
from .sampling import checked, variables_of


def _drawn(query: Query, expression: Expression) -> Marginal:
    shape, batches = (
        (*sizes(expression.plates), *expression.shape),
        Batches(query, [expression], variables_of(expression)),
    )
    draws = np.concatenate([np.broadcast_to(evaluate(expression, x), (size, *shape)) for size, x in batches])
    labelled = expression if isinstance(expression, Definition) else None
    return Marginal(repr(expression), expression.plates, Empirical(Gaussian(expression.shape), draws), labelled)


def marginal_of(fit: Any, expression: Expression) -> Marginal:
    """Under the posterior."""
    if isinstance(expression, Coordinates):
        whole = fit[expression.variables[0]]
        picked = Picked(expression.family, whole.distribution, expression.positions, whole.sample)
        return Marginal(expression.name, (), picked, expression)
    query = Query(fit.graph, fit)
    query.decimates = True
    return _drawn(query, checked(query, expression))


def predict_defined(fit: Any, name: str, data: Any, draws: int | None, seed: Any) -> Marginal:
    """On new data, from which the new elements' variables learn."""
    query = Query(fit.graph, fit, data, draws, seed)
    expression = query.rebound[fit.graph[name]]
    free = [x for x in variables_of(expression) if query.is_free(x)]
    return _drawn(reduce(lambda q, x: q if q.has_belief(x) else conditioned(q, x), free, query), expression)
