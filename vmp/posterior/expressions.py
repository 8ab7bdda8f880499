"""The distribution of an expression, named or not: exact if it is linear in Gaussians, or else from draws."""

from functools import partial, reduce
from typing import Any

import numpy as np

from ..families import Gaussian
from ..families.derived import Empirical
from ..families.spliced import Picked
from ..graph.definitions import Coordinates, Definition
from ..graph.evaluate import evaluate
from ..graph.expressions import Expression
from .affine import affine_distribution
from .conditioned.mixture import MixedMarginal
from .marginal import Marginal
from .prediction.local import conditioned
from .prediction.query import Batches, Query
from .sampling import checked, variables_of


def _distribution(query: Query, expression: Expression) -> Marginal:
    labelled = expression if isinstance(expression, Definition) else None
    if (exact := affine_distribution(query, expression)) is not None:
        return drawn_jointly(Marginal(repr(expression), expression.plates, exact, labelled), query, expression)
    shape, batches = (
        expression.full_shape,
        Batches(query, [expression], variables_of(expression)),
    )
    draws = np.concatenate([np.broadcast_to(evaluate(expression, x), (size, *shape)) for size, x in batches])
    return Marginal(repr(expression), expression.plates, Empirical(Gaussian(expression.shape), draws), labelled)


def drawn_jointly(own: Marginal, query: Query, expression: Expression) -> Marginal:
    """The same marginal, with samples that go through all that the expression depends on."""
    return MixedMarginal(own, own.distribution, partial(_draws, query, expression), own._labelled, own._title())


def _draws(query: Query, expression: Expression, n: int, rng: np.random.Generator) -> np.ndarray:
    values = evaluate(expression, query.draw(variables_of(expression), n, rng))
    return np.array(np.broadcast_to(values, (n, *expression.full_shape)))


def marginal_of(fit: Any, expression: Expression) -> Marginal:
    """Under the posterior."""
    if isinstance(expression, Coordinates):
        whole = fit[expression.variables[0]]
        picked = Picked(expression.family, whole.distribution, expression.positions, whole.sample)
        return Marginal(expression.name, (), picked, expression)
    query = Query(fit.graph, fit)
    query.decimates = True
    return _distribution(query, checked(query, expression))


def predict_defined(fit: Any, name: str, data: Any, draws: int | None, seed: Any) -> Marginal:
    """On new data, from which the new elements' variables learn."""
    return defined_in(Query(fit.graph, fit, data, draws, seed), name)


def defined_in(query: Query, name: str) -> Marginal:
    expression = query.rebound[query.model[name]]
    free = [x for x in variables_of(expression) if query.is_free(x)]
    return _distribution(reduce(lambda q, x: q if q.has_belief(x) else conditioned(q, x), free, query), expression)
