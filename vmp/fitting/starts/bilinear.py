"""A start for Gaussians that multiply each other, where all-zero means are a fixed point."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from ...engine.core import Core
from ...engine.products import Products
from ...families import Gaussian
from ...families.categorical import Discrete
from ...graph.nodes import FactorNode, Variable, sizes

_ALTERNATIONS = 5


def _narrow(engine: Core, variable: Variable, power: float = 1e6) -> None:
    """Makes a Gaussian a point mass at its mean, so that its spread does not shrink the other side."""
    qfactor = engine.qfactor_of[variable]
    engine.assign(qfactor, qfactor.tempered(qfactor.natural(qfactor.belief), power))


def _curvature(engine: Core, variable: Variable, senders: Collection[Any]) -> float:
    qfactor = engine.qfactor_of[variable]
    curvature = qfactor.curvature(qfactor.belief, engine.messages(qfactor, senders), variable)
    return float(np.mean(curvature)) if curvature.size else 0.0


def _scatter(engine: Core, variable: Variable, rng: np.random.Generator, other: Variable, node: FactorNode) -> None:
    """Moves a variable's mean at random, so far that the product could explain the data with `other` at its prior."""
    qfactor, shape = engine.qfactor_of[variable], variable.full_shape
    marginal = qfactor.marginal(qfactor.belief, variable)
    step = np.sqrt(marginal.var) * rng.standard_normal(shape)
    prior, mean = qfactor.snapshot(), marginal.mean
    engine.assign(qfactor, qfactor.near({variable: mean + step}))
    held = _curvature(engine, other, engine.folded.densities(other))
    pulled = _curvature(engine, other, [node])
    entries = math.prod(sizes(node.plates) + (node.out.shape if node.out is not None else ()))
    wanted = max(entries / max(engine.qfactor_of[other].weight, 1), 1.0)
    if other is not variable and held > 0 and pulled > 0:
        engine.assign(qfactor, prior)
        engine.assign(qfactor, qfactor.near({variable: mean + step * np.sqrt(wanted * held / pulled)}))


def _scatter_product(engine: Core, variables: tuple[Variable, ...], node: FactorNode, rng: np.random.Generator) -> None:
    """Sends all but the largest of the variables off in random directions."""
    graph, (*small, large) = engine.folded, variables
    for variable in small or [large]:
        _scatter(engine, variable, rng, large, node)
        for parent in (parent for density in graph.densities(variable) for parent in density.parents):
            if parent in engine.qfactor_of and not isinstance(parent.family, Gaussian):
                engine.assign(*engine.trusted(parent))  # a learned prior takes the new scale


def _start_linked(engine: Core, variables: tuple[Variable, ...], rng: np.random.Generator) -> None:
    """Inside a link the units are known, and unguarded steps are unsafe. A prior mean that is not zero is kept."""
    *small, large = variables
    for variable in small or [large]:
        qfactor = engine.qfactor_of[variable]
        if not np.any(qfactor.deviation(qfactor.belief, variable) + qfactor.origins.get(variable, 0.0)):
            step = 0.5 * rng.standard_normal(variable.full_shape)
            engine.assign(qfactor, qfactor.shifted(qfactor.belief, variable, step))
    for block in engine.blocks_of[large]:
        engine.update(block)


def settle_without(start: Any, sides: Collection[Variable], given: Collection[Variable] = ()) -> list[Variable]:
    """Updates all but the sides and their priors, with the products at their prior means. Returns what it updated.

    The noise then takes the data's whole variance, and so its units.
    """
    priors = {parent for side in sides for density in start.graph.densities(side) for parent in density.parents}
    others = [
        v for v in start.latent if not (v in given or v in sides or v in priors or isinstance(v.family, Discrete))
    ]
    for variable in sides:
        _narrow(start.engine, variable, 1e12)
    start.settle(others)
    return others


def start_products(start: Any, found: Products, given: set[Variable]) -> set[Variable]:
    """Starts those products that have no given side, through a `Start`. Returns the sides of the conjugate ones."""
    engine, plain = start.engine, Products()
    for key in filter(given.isdisjoint, found):
        if any(engine.is_stepped(engine.qfactor_of[variable]) for variable in key):
            _start_linked(engine, key, engine.rng)
        else:
            plain[key] = found[key]
    if not plain:
        return set()
    members = dict.fromkeys(variable for key in plain for variable in key)
    priors = {parent for v in members for density in start.graph.densities(v) for parent in density.parents}
    others = settle_without(start, members, given)
    for variable in members:
        start.take_prior(variable)
    for key, node in plain.items():
        _scatter_product(engine, key, node, engine.rng)
    # Alternating least squares turns them to the data's leading subspace. The noise falls as it goes, which lets
    # in the weaker directions. It must see the large side's spread: a point mass copies single outputs, whose
    # noise then hardly recovers.
    pairs = [key for key in plain if len(key) > 1]
    start.update(key[-1] for key in pairs)
    for _ in range(_ALTERNATIONS):
        for *small, large in pairs:
            _narrow(engine, large)
            for variable in reversed(small):
                start.update([variable])
                _narrow(engine, variable)
        start.update([*(key[-1] for key in pairs), *others])
    start.update(v for v in start.latent if v in priors and v not in given and not isinstance(v.family, Discrete))
    return set(members)
