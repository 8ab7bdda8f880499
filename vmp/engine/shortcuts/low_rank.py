"""Recognising observed Gaussians whose mean holds one product of two vectors, as in PCA and matrix factorisation."""

import math
from typing import Any, NamedTuple

import numpy as np

from ...families import Gamma, Gaussian
from ...graph.evaluate import along, evaluate
from ...graph.expressions import Add, Expression, Product, referent
from ...graph.factor import traits_of
from ...graph.nodes import FactorNode, Variable
from ...graph.traits import PRECISION_POWERS
from ...kernels.low_rank.spreads import Spread
from ..core import Core
from ..products import Products, lies_about


class Precision(NamedTuple):
    """A Gaussian's: `known` values (*plates, *shape) times some positive variables, each to its power."""

    known: np.ndarray
    powers: dict[Variable, float]
    at: Any  # a function of some of those variables' values, with the others at 1


class LowRank(NamedTuple):
    """`node` has the mean `sides[0] @ sides[1]` plus the `others`. A side is a vector, perhaps indexed."""

    node: FactorNode
    sides: tuple[Expression, ...]
    vectors: tuple[Variable, ...]
    others: list[Expression]


def latent_in(engine: Core, expression: Expression) -> list[Variable]:
    return list(dict.fromkeys(x for x in expression.walk() if isinstance(x, Variable) and x in engine.qfactor_of))


def mean_of(node: FactorNode) -> Expression:
    return node.factor.arguments[str(traits_of(node).mean)]


def precision_of(engine: Core, node: FactorNode) -> Precision | None:
    """None unless the node is a Gaussian of independent coordinates, with a precision of that form."""
    if node.out is None or node.mask is not None or not (traits := traits_of(node)).spread or traits.correlated:
        return None
    argument, power = node.factor.arguments[traits.spread[0]], PRECISION_POWERS[traits.spread[1]]
    variables = latent_in(engine, argument)
    if not all(isinstance(x.family, Gamma) and _is_plain(engine, x) for x in variables):
        return None

    def at(values: dict[Variable, Any]) -> np.ndarray:
        given = {x: np.broadcast_to(values.get(x, 1.0), (1, *x.full_shape)) for x in variables}
        return np.asarray(along(evaluate(argument, given), argument.plates, node.plates)[0] ** power)

    known = at({})
    if not (known.size and np.isfinite(known).all()):
        return None
    return Precision(known, {x: round(math.log2(at({x: 2.0}).flat[0] / known.flat[0]), 9) for x in variables}, at)


def spread_of(engine: Core, variable: Variable, power: float, variance: Any) -> Spread:
    """The Gamma prior of `variable ** power`. For a prior of any other kind, a weak one at that `variance`."""
    prior = engine.messages(engine.qfactor_of[variable], [*engine.folded.densities(variable), variable])
    each = bool(variable.plates or variable.shape)
    if power == 1 and {statistic for _, statistic in prior} == {"x", "log"}:
        shape, rate = (np.asarray(prior[variable, x]) for x in ("log", "x"))
        if (shape > 0).all() and (rate < 0).all():
            return Spread(float(shape.mean()), -rate if variable.plates else -float(rate.mean()), each=each)
    return Spread(0.25, 1e-6 * variance, each=each)


def _is_plain(engine: Core, variable: Variable) -> bool:
    """Whether it has one density, and a q of its own."""
    qfactor = engine.qfactor_of[variable]
    return qfactor.elementwise and variable.observed is None and len(engine.folded.densities(variable)) == 1


def is_centred(engine: Core, variable: Variable, centre: float = 0.0) -> bool:
    """Whether its only factors are one child and a prior about `centre`, whose precision `precision_of` can read."""
    densities = engine.folded.densities(variable)
    if variable.observed is not None or len(densities) != 1 or len(engine.folded.factors_of(variable)) != 2:
        return False
    return bool(precision_of(engine, densities[0])) and lies_about(engine, variable, centre)


def low_rank(engine: Core, products: Products) -> LowRank | None:
    """The graph's one product, if it is of this shape and all its data is at hand."""
    if len(products) != 1 or (engine.shard and engine.shard.scale != 1) or not engine.monotone:
        return None
    ((vectors, node),) = products.items()
    out = node.out
    if out is None or out.observed is None or out.shape or len(vectors) != 2:
        return None
    if not (out.complete or engine.folded.is_childless(node)):
        return None
    plates = [*node.plates, *(plate for x in vectors for plate in x.plates)]
    if any(plate.counts is not None or plate.size < 2 for plate in plates) or not precision_of(engine, node):
        return None
    mean = mean_of(node)
    terms = mean.children if isinstance(mean, Add) else (mean,)
    product, *more = (x for x in terms if not set(vectors).isdisjoint(x.walk()))
    if more or not isinstance(product, Product) or product.subscripts != ((1,), (1,)):
        return None
    sides: tuple[Any, ...] = tuple(map(referent, product.children))
    if set(sides) != set(vectors) or not all(isinstance(x.family, Gaussian) for x in latent_in(engine, mean)):
        return None
    if not all(len(x.plates) == len(x.shape) == 1 and _is_plain(engine, x) and is_centred(engine, x) for x in sides):
        return None
    return LowRank(node, product.children, sides, [x for x in terms if x is not product])
