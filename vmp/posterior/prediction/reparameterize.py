"""A Gaussian that has no belief, written as its mean plus its own noise, so that closed forms reach through it."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import ndtr

from ...families import Gamma
from ...graph.expressions import Expression, Pick
from ...graph.factor import traits_of
from ...graph.nodes import FactorNode, Variable
from ...graph.validate import is_unknown
from .conditional import Known, known_distribution, restated
from .gates import is_gate, used_up
from .moments import gaussian_moments, gaussian_of
from .query import Query, multiplies_unknowns

_SHARP = 0.07  # the sd of a spread's log, under which the tails that it gives are a Gaussian's to about 1%
_SHORT, _LONGEST = 24, 400  # parts of an expression, whose square has to be multiplied out


def reparameterized(query: Query, node: FactorNode) -> FactorNode:
    """The density with such parents replaced, through any number of levels; or as it was."""
    if not any(_density(query, parent) for parent in node.parents if parent is not node.out):
        return node
    ancestry = query.ancestry(node.parents)
    densities = {variable: density for variable in ancestry if (density := _density(query, variable))}
    bottlenecks, written = _bottlenecks(node, ancestry, densities), dict[Expression, Expression]()
    for variable, density in densities.items():
        mean = density.factor.arguments[str(traits_of(density).mean)].rewritten(written.get)
        whole = mean + query.auxiliary(variable, _average_noise(query, density))
        if variable in bottlenecks and len(whole.walk()) > _SHORT and (alone := _marginal(query, whole, variable)):
            whole = query.auxiliary(variable, alone)
        if len(whole.walk()) > _LONGEST:
            return node
        written[variable] = whole
    return restated(node, node.plates, lambda argument: argument.rewritten(written.get))


def noise_of(density: FactorNode, values: Any = None) -> Any:
    """A Gaussian density with a mean of zero, at the `values` of the variables in its other arguments."""
    port = str(traits_of(density).mean)
    arguments = {**density.factor.arguments, port: Known(np.zeros(density.factor.arguments[port].shape), ())}
    centred = FactorNode(density.name, density.factor.with_arguments(arguments), density.plates, density.out)
    return known_distribution(centred, values or {})


def _spreads(density: FactorNode) -> list[Any]:
    """The latent variables that a Gaussian density reads outside its mean."""
    others = (x for port, x in density.factor.arguments.items() if port != traits_of(density).mean)
    return [x for argument in others for x in argument.walk() if isinstance(x, Variable) and not x.complete]


def _average_noise(query: Query, density: FactorNode) -> Any:
    """With the variance averaged over a sharp spread, from its two quantiles at one sd."""
    if not (spreads := _spreads(density)):
        return noise_of(density)
    (spread,), levels = spreads, ndtr([-1.0, 1.0])
    ends = query.marginal(spread).log_quantiles(np.add.outer(levels, np.zeros(spread.full_shape)))
    low, high = (noise_of(density, {spread: np.exp(end)[None]}) for end in ends)
    return replace(low, variance=(low.var + high.var) / 2)


def _is_sharp(query: Query, spread: Variable) -> bool:
    belief: Any = query.marginal(spread) if isinstance(spread.family, Gamma) else None
    return hasattr(belief, "log_quantiles") and bool(np.max(belief.log_sd, initial=0.0) <= _SHARP)


def _density(query: Query, variable: Variable) -> FactorNode | None:
    """That of a Gaussian with no belief, if its mean is uncertain and nothing else is; or if its spread is sharp."""
    if variable.observed is not None or query.has_belief(variable) or len(found := query.densities(variable)) != 1:
        return None
    (density,) = found
    unknown = [port for port, argument in density.factor.arguments.items() if is_unknown(argument)]
    if not (traits := traits_of(density)).gaussian or unknown == [traits.mean]:
        return density if traits.gaussian else None
    spreads = [] if traits.correlated or traits.mean is None else _spreads(density)
    return density if len(spreads) == 1 and _is_sharp(query, spreads[0]) else None


def _bottlenecks(node: FactorNode, ancestry: list[Variable], densities: dict[Variable, FactorNode]) -> set[Variable]:
    """Those through which alone, and element by element, all before them reaches the density."""
    readers = [*densities.values(), node]
    parts = (part for reader in readers for part in reader.walk() if is_unknown(part))
    if any(used_up(x) or is_gate(x) or isinstance(x, Pick) or multiplies_unknowns(x) for x in parts):
        return set()
    last_read = defaultdict(int, {parent: i for i, reader in enumerate(readers) for parent in reader.parents})
    found, reach = set(), max(last_read[variable] for variable in ancestry if variable not in densities)
    for position, variable in enumerate(densities):
        if reach <= position:
            found.add(variable)
        reach = max(reach, last_read[variable])
    return found


def _marginal(query: Query, expression: Expression, variable: Variable) -> Any:
    full = bool(variable.shape)
    if len(variable.shape) > 1 or not (moments := gaussian_moments(query, expression, variable.plates, full)):
        return None
    return gaussian_of(variable.family, moments.mean, moments.spread, full)
