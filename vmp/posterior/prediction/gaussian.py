"""The predictive distribution of a Gaussian whose mean and precision are uncertain."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.special import gammainccinv, gammaincinv, ndtr

from ...families import Gamma, Gaussian, Wishart
from ...families.base import with_ndim
from ...families.gamma import TiltedGamma
from ...families.gaussian import DiagonalGaussian
from ...families.mixture import Mixture
from ...families.student import Student
from ...graph.expressions import Choice, Expression, Pick, PlateSum, Product, referent
from ...graph.factor import traits_of
from ...graph.nodes import FactorNode, Variable, sizes
from ...graph.traits import PRECISION_POWERS
from ...graph.validate import is_unknown
from ...kernels import links
from ...kernels.threads import split
from .conditional import value_of
from .gates import is_gate
from .moments import gaussian_moments, gaussian_of, independent_belief, mean_of, read_at, scaled_variable
from .query import Query
from .reparameterize import noise_of


def gaussian_predictive(query: Query, node: FactorNode, jointly: bool) -> Any:
    """The mean's spread plus Student's t noise, which is one t where the mean is joint with the precision."""
    assert node.out is not None
    family: Any = node.out.family
    arguments, plates = node.factor.arguments, node.plates
    ndim = len(plates) + len(family.shape)
    precision: Any = None
    df, means = None, {}
    traits = traits_of(node)
    unknown = {port for port, argument in arguments.items() if is_unknown(argument)}
    if traits.spread and traits.spread[0] in unknown and (found := _over_spread(query, node, jointly)):
        return found
    if traits.mean is None or unknown - {traits.mean, traits.precision}:
        return None
    if traits.precision in unknown:
        found = scaled_variable(query, arguments[traits.precision])
        if found is None or not _is_conjugate(found[1]):
            return None
        reference, distribution = found
        precision = referent(reference)
        means[precision] = mean_of(distribution, precision)[None]
        if isinstance(precision.family, Wishart):
            df = read_at(reference, distribution.df, plates)[..., :1, 0] - (family.size - 1)
        else:
            df = with_ndim(2 * read_at(reference, distribution.shape, plates), ndim)
    mean = arguments[traits.mean]
    full = bool(family.shape) and (traits.correlated or (jointly and not _has_independent_coordinates(query, mean)))
    if full and (len(family.shape) > 1 or (df is not None and df.shape[-1] > 1)):
        return None
    if not (moments := gaussian_moments(query, mean, plates, full, precision)):
        return None
    noise = noise_of(node, means)
    location, own = with_ndim(moments.mean, ndim), noise.full().covariance if full else noise.var
    location = np.broadcast_to(location, location.shape[: len(plates)] + family.shape)
    spread = with_ndim(moments.spread, own.ndim)
    if df is None:
        return gaussian_of(family, location, own + spread, full)
    if isinstance(precision.family, Wishart):
        own = own * ((df + (family.size - 1)) / df)[..., None]
    own = own if moments.scaled is None else own + with_ndim(moments.scaled, own.ndim)
    if not spread.any():
        return Student.correlated(family, df, location, own) if full else Student(family, df, location, np.sqrt(own))
    apart = not full and df.shape[len(plates) :] == family.shape  # each coordinate has its own precision
    logs, scales = _precision_nodes(df)
    logs = logs if apart else logs.reshape(logs.shape[: 1 + len(plates)])

    def distributions(tile: slice) -> Any:
        variance = spread + own / with_ndim(scales[tile], 1 + own.ndim)
        return gaussian_of(Gaussian() if apart else family, location[None], variance, full)

    return quadrature(node, logs, max(location.size, own.size, spread.size), distributions)


def _is_conjugate(belief: Any) -> bool:
    return isinstance(belief.family, Gamma | Wishart) and not isinstance(belief.family, TiltedGamma)


def _references(expression: Expression) -> Iterator[Expression]:
    """Its outermost unknown parts that are a variable, or are indexed."""
    if is_unknown(expression) and isinstance(expression, Variable | Choice | PlateSum):
        yield expression
    elif is_unknown(expression):
        yield from (part for child in expression.children for part in _references(child))


def _over_spread(query: Query, node: FactorNode, jointly: bool) -> Any:
    """Quadrature over the one or two positive numbers that each element's spread reads, if it is not Student's t."""
    traits, family, plates = traits_of(node), node.variables[0].family, node.plates
    assert traits.spread is not None and traits.mean is not None
    (port, kind), mean = traits.spread, node.factor.arguments[traits.mean]
    references = dict.fromkeys(_references(argument := node.factor.arguments[port]))
    sources: list[Any] = list(dict.fromkeys(map(referent, references)))
    if not len(references) == len(sources) <= 2 or traits.correlated:
        return None
    if any(x.shape or any(map(is_gate, x.walk())) for x in references):
        return None
    beliefs = [isinstance(x, Variable) and x not in mean.walk() and independent_belief(query, x) for x in sources]
    if not all(hasattr(belief, "log_quantiles") for belief in beliefs):
        return None
    if kind == "precision" and len(beliefs) == 1 and _is_conjugate(beliefs[0]) and scaled_variable(query, argument):
        return None
    full = bool(family.shape) and jointly and not _has_independent_coordinates(query, mean)
    if (full and len(family.shape) > 1) or not (moments := gaussian_moments(query, mean, plates, full)):
        return None
    (weights, values), ndim = _spread_nodes(dict(zip(sources, beliefs))), len(plates) + len(family.shape)
    location = with_ndim(moments.mean, ndim)
    location = np.broadcast_to(location, location.shape[: len(plates)] + family.shape)

    def distributions(tile: slice) -> Any:
        at = {source: own[tile] for source, own in values.items()}
        own = value_of(argument, plates, at) ** -PRECISION_POWERS[kind]
        own = with_ndim(own, 1 + ndim)[..., None] * np.eye(family.shape[0]) if full else with_ndim(own, 1 + ndim)
        return gaussian_of(family, location[None], own + with_ndim(moments.spread, ndim + full), full)

    width = max(math.prod(sizes(plates) + family.shape), moments.spread.size)
    return quadrature(node, with_ndim(np.log(weights), 1 + len(plates)), width, distributions)


def _spread_nodes(beliefs: dict[Variable, Any]) -> tuple[np.ndarray, dict[Variable, np.ndarray]]:
    """Weights (nodes,) and values (nodes, *plates, *shape). Two variables take half the nodes each."""
    counts = (_nodes(0.5 / x.log_sd.max(initial=1e-9) ** 2, most=24) for x in beliefs.values())
    rules = [links.hermite(-(-count // len(beliefs))) for count in counts]
    grid = np.indices([len(points) for points, _ in rules]).reshape(len(rules), -1)
    weights = np.prod([own[chosen] for (_, own), chosen in zip(rules, grid)], 0)
    values = {}
    for (source, belief), (points, _), chosen in zip(beliefs.items(), rules, grid):
        levels = np.add.outer(ndtr(points), np.zeros(source.full_shape))
        values[source] = np.exp(belief.log_quantiles(levels))[chosen]
    return weights, values


def _nodes(df: float, most: int = 48) -> int:
    return most if df < 10 else 24 if df < 100 else 12 if df < 3000 else 5


def _has_independent_coordinates(query: Query, mean: Expression) -> bool:
    for part in (part for part in mean.walk() if is_unknown(part)):
        if isinstance(part, Variable):
            distribution = independent_belief(query, part)
            if part.shape != mean.shape or type(distribution) not in (DiagonalGaussian, Student):
                return False
        elif isinstance(part, Pick) or (isinstance(part, Product) and not part.elementwise):
            return False
    return True


def _precision_nodes(df: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Log weights and points, each (nodes, *df.shape), for a Gamma with mean 1: a t is a Gaussian over its root."""
    points, weights = links.hermite(_nodes(df.min(initial=np.inf)))
    logs = np.log(weights)
    distinct, inverse = np.unique(0.5 * df, return_inverse=True)
    tails = ndtr(-np.abs(points))[:, None]
    scales = np.where(points[:, None] < 0, gammaincinv(distinct, tails), gammainccinv(distinct, tails)) / distinct
    return with_ndim(logs, 1 + df.ndim), np.maximum(scales, 1e-100)[:, inverse.reshape(df.shape)]


def quadrature(node: FactorNode, logs: np.ndarray, width: int, distributions: Callable[[slice], Any]) -> Mixture:
    """`distributions` gives the components of a few points at a time, each of `width` numbers, weighed by `logs`."""
    tiles = split(len(logs), len(logs) * width // 2**21)
    return Mixture(node.variables[0].family, sizes(node.plates), lambda: ((logs[x], distributions(x)) for x in tiles))
