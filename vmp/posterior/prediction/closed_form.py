"""A variable's distribution with its parents integrated out, where that takes no sampling. Otherwise, None."""

import math
from typing import Any

import numpy as np

from ...families import Correlation, Gamma, Gaussian, Poisson, StickBreaking, Wishart
from ...families.base import Belief, with_ndim
from ...families.categorical import Discrete
from ...families.derived import Probabilities
from ...families.gamma import GammaBelief, TiltedGammaBelief
from ...families.gaussian import DiagonalGaussian
from ...families.mixture import Mixture
from ...graph.evaluate import along
from ...graph.expressions import Apply, Expression, Indexed, Pick, PlateSum, Previous, referent
from ...graph.factor import traits_of
from ...graph.nodes import FactorNode, Variable, sizes
from ...graph.plates import Plate
from ...graph.validate import is_unknown
from ...kernels import links, special
from ...kernels.elimination import Table, marginalized
from ..beliefs import entries
from .conditional import Known, conditional, is_integrated, known_distribution, restated, state_probs, value_of
from .gates import at_each_state, choices, gates_of, is_gate
from .gaussian import gaussian_predictive, quadrature
from .moments import as_gaussians, gated_mean, gaussian_moments, read_at, scaled_variable
from .query import Batches, Query, parents_of
from .reparameterize import reparameterized

_CHAIN_DRAWS = 100  # at the fewest; each gives exact probabilities, so it is worth many paths
_ALIKE = 0.1  # sds and log sds that a predictor's sd may move a distribution by, for five nodes to do
_LARGEST_TABLE = 2**24  # joint states of several gates, times elements


def closed_form(query: Query, node: FactorNode, jointly: bool = True) -> Any:
    """Its arrays start with the node's plates. Unless `jointly`, only each coordinate's marginal need be right."""
    assert node.out is not None
    family, traits = node.out.family, traits_of(node)
    if is_integrated(node) and not traits.univariate:
        return None
    node = reparameterized(query, node)
    unknown = {port: x for port, x in node.factor.arguments.items() if is_unknown(x)}
    if not unknown:
        return known_distribution(node, {})
    if query.fit is not None and query.fit.mixture is not None:  # whose marginals are of no family
        return None
    (port, argument), *others = unknown.items()
    gated = any(map(choices, unknown.values()))
    tied = jointly and family.shape and (gated or not argument.shape)  # its coordinates share an uncertain number
    is_probability = isinstance(family, Discrete) and port == traits.mean and not (tied or others)
    if is_probability and (probs := _mean_probability(query, argument, node.plates)) is not None:
        probs = with_ndim(probs, len(node.plates) + len(family.shape))
        return Probabilities(family, probs if node.factor.ports[port].domain.ndim else np.stack([1 - probs, probs], -1))
    if gated:
        return _mixture(query, node, jointly)
    if traits.gaussian:
        return gaussian_predictive(query, node, jointly)
    if others:
        return None
    return _compound(query, node, port) or _through_link(query, node, argument) or _summed_rates(query, node, port)


def log_predictive(query: Query, node: FactorNode) -> np.ndarray | None:
    """(*plates,): the log density of what was observed, under the closed form."""
    out: Any = node.out
    port = traits_of(node).mean if isinstance(out.family, Discrete) else None
    if port is not None and node.factor.ports[port].domain.ndim:
        seen = node.factor.arguments[port][..., Known(out.codes(0), out.plates)]  # no other state's is ever made
        if (mean := _mean_probability(query, seen, node.plates)) is not None:
            return special.log(mean) if out.missing is None else special.log(mean) * ~out.missing
    distribution = closed_form(query, node)
    return None if distribution is None else distribution.log_density_of_seen(out.with_gaps)


# Gates


def gate_probs(query: Query, gate: Variable) -> np.ndarray | None:
    """(*plates, *shape, states): a discrete variable's probabilities, from its belief or else from its parents."""
    if (belief := query.marginal(gate)) is not None:
        return belief.probs
    if gate.observed is None and (gate_probs, gate) not in query.memo:
        waiting = any(_lacks_probs(query, parent) for parent in query.parents(gate))
        for variable in query.ancestry([gate]) if waiting else [gate]:  # parents first, so that nothing recurses far
            if _lacks_probs(query, variable):
                query.memo[gate_probs, variable] = _probs_from_parents(query, variable)
    return query.memo.get((gate_probs, gate))


def _lacks_probs(query: Query, variable: Variable) -> bool:
    latent = is_gate(variable) and variable.observed is None
    return latent and (gate_probs, variable) not in query.memo and not query.has_belief(variable)


def _probs_from_parents(query: Query, gate: Variable) -> np.ndarray | None:
    if len(densities := query.densities(gate)) < 2:
        return getattr(closed_form(query, densities[0]), "probs", None) if densities else None
    (first, later), moves = densities, at_each_state(densities[1], [gate])
    steps = [part.children[1:] for part in later.walk() if part.children[:1] == (gate,)]
    if gate.shape or not all(len(indices) == 1 and isinstance(indices[0], Previous) for indices in steps):
        return None  # it reads more of itself than the step before
    batches = Batches(query, [gate, *moves.factor.arguments.values()], parents_of(densities, gate), _CHAIN_DRAWS)
    return sum((size * state_probs(gate, first, moves, draws) for size, draws in batches), np.zeros(())) / batches.count


def _independent_gates(query: Query, parents: list[Variable]) -> dict[Variable, Any] | None:
    """The probabilities of those parents that are discrete, if each is independent of the other parents."""
    gates, parents = {}, [parent for parent in dict.fromkeys(parents) if not parent.complete]
    for gate in filter(is_gate, parents):
        others = query.sources(x for x in parents if x is not gate)
        if (others and not others.isdisjoint(query.sources([gate]))) or (probs := gate_probs(query, gate)) is None:
            return None
        gates[gate] = probs
    return gates


def _mean_probability(query: Query, argument: Expression, plates: tuple[Plate, ...]) -> np.ndarray | None:
    """A probability enters its density linearly, so its mean is all that matters, under any number of gates."""
    gates = _independent_gates(query, [part for part in argument.walk() if isinstance(part, Variable)])
    if gates is None:
        return None
    if (linear := as_gaussians(query, argument)) is None and (linear := _at_prior_mean(query, argument)) is None:
        return None
    return gated_mean(query, linear, plates, gates)


def _at_prior_mean(query: Query, argument: Expression) -> Expression | None:
    """For a new element's probabilities whose prior is learned. Only that prior's few parameters are drawn."""
    variable = referent(argument)
    if not isinstance(variable, Variable) or variable.observed is not None or query.has_belief(variable):
        return None
    densities = query.densities(variable)
    if len(densities) != 1 or any(x.plates or not query.has_belief(x) for x in query.parents(variable)):
        return None
    batches = Batches(query, list(densities[0].factor.arguments.values()), parents_of(densities))
    total = sum((size * conditional(densities[0], draws).mean.mean(0) for size, draws in batches), np.zeros(()))
    mean = np.broadcast_to(total / batches.count, variable.full_shape)
    stand_in = query.auxiliary(variable, DiagonalGaussian(Gaussian(variable.shape), mean, np.ones_like(mean)))
    return argument.rewritten(lambda part: stand_in if part is variable else None)


def _mixture(query: Query, node: FactorNode, jointly: bool) -> Any:
    assert node.out is not None
    if not (found := gates_of(node)) or isinstance(node.out.family, StickBreaking | Wishart | Correlation):
        return None  # the coordinates of those two have no cdf to mix
    gates: Any = [referent(choice) for choice in found]
    if (weights := _weights(query, node, found)) is None:
        return None
    if (components := closed_form(query, at_each_state(node, gates), jointly)) is None:
        return None
    part = special.log(weights), components
    return Mixture(node.out.family, sizes(node.plates), lambda: [part])


def _weights(query: Query, node: FactorNode, found: list[Any]) -> np.ndarray | None:
    """(joint states, *plates) of the choices that a factor reads, if they are independent of its other parents."""
    if len(found) == 1:
        gate: Any = referent(found[0])
        if (gates := _independent_gates(query, list(node.parents))) is None:
            return None
        probs = np.broadcast_to(gates[gate], (*sizes(gate.plates), gate.family.states))
        return value_of(found[0], node.plates, {gate: np.moveaxis(probs, -1, 0)})
    tables = _network(query, node)
    if tables is None or (joint := marginalized(tables, tuple(found), _LARGEST_TABLE)) is None:
        return None
    lead = len(node.plates)
    return np.moveaxis(joint.reshape(*joint.shape[:lead], math.prod(joint.shape[lead:])), -1, 0)


def _network(query: Query, node: FactorNode) -> list[Table] | None:
    """The tables of the Bayesian network of gates above one element of a factor, up to the gates that have beliefs."""
    tables, believed, waiting, reached = list[Table](), list[Any](), [node], set[Any]()
    taken: set[Any] = set()  # the sources of the other parents, which must not link one table to another
    for reader in waiting:  # which grows
        gates: Any = gates_of(reader)
        if gates is None or not all(isinstance(gate, Variable) for gate in gates):
            return None
        sources, counts = query.sources(x for x in reader.parents if x not in gates), [x.family.states for x in gates]
        if not taken.isdisjoint(sources) or (gates and math.prod(counts) * entries(node.out) > _LARGEST_TABLE):
            return None
        taken |= sources
        if reader is not node:
            if (own := getattr(closed_form(query, at_each_state(reader, gates)), "probs", None)) is None:
                return None
            own = along(np.broadcast_to(own, (math.prod(counts), *own.shape[1:])), reader.plates, node.plates)
            own = np.moveaxis(own, 0, -2)
            tables.append((own.reshape(*own.shape[:-2], *counts, own.shape[-1]), (*gates, reader.out)))
        for gate in (gate for gate in gates if gate not in reached):
            reached.add(gate)
            if not query.has_belief(gate) and gate.observed is None and len(query.densities(gate)) == 1:
                waiting += query.densities(gate)
            else:
                believed.append(gate)
    joints = query.joints(believed)
    for gate in (x for x in believed if x not in joints or joints[x][1][0] is x):
        members = joints[gate][1] if gate in joints else [gate]
        probs = joints[gate][0].joint_probs(members) if len(members) > 1 else gate_probs(query, gate)
        if probs is None or not taken.isdisjoint(sources := query.sources([gate])):
            return None
        taken |= sources
        tables.append((along(probs[None], gate.plates, node.plates)[0], tuple(members)))
    return tables if taken.isdisjoint(reader.out for reader in waiting) else None


# No gates


def _compound(query: Query, node: FactorNode, port: str) -> Any:
    """The named distribution of a variable whose one unknown argument has its conjugate belief."""
    argument, plates, family = node.factor.arguments[port], node.plates, node.variables[0].family
    if (found := scaled_variable(query, argument)) is None or not isinstance(found[1], Belief):
        return None
    reference, belief = found
    if math.prod(family.shape) > math.prod(reference.shape):
        return None  # its coordinates share the parameter
    if belief.family == Gaussian():
        belief = DiagonalGaussian(belief.family, belief.mean, belief.var)
    elif isinstance(belief.family, Gaussian) or belief.family.support.ndim > 1:
        return None  # its parameters are not one number for each coordinate
    elif isinstance(belief, TiltedGammaBelief):
        return None  # nothing is conjugate to it
    parent = belief.map(lambda array: with_ndim(read_at(reference, array, plates), len(plates) + len(family.shape)))
    if reference is not argument:  # only a Gamma stays what it is when known values multiply it
        if not isinstance(parent, GammaBelief):
            return None
        mean = with_ndim(read_at(reference, belief.mean, plates, argument), parent.shape.ndim)
        parent = _gamma(parent.family, parent.shape, mean)
    return _integrated_out(node, port, parent)


def _gamma(family: Any, shape: np.ndarray, mean: np.ndarray) -> GammaBelief:
    return GammaBelief(family, shape, shape / np.maximum(mean, 1e-100))


def _integrated_out(node: Any, port: str, parent: Any) -> Any:
    known = {name: value_of(x, node.plates, {})[0] for name, x in node.factor.arguments.items() if name != port}
    return node.factor.predictive(node.out.family, port, parent, known)


def _summed_rates(query: Query, node: FactorNode, port: str) -> Any:
    """A count whose rate is made of Gammas: the rate has its exact mean and variance, and a Gamma's shape."""
    family, of_gammas = node.variables[0].family, all(x.complete or isinstance(x.family, Gamma) for x in node.parents)
    if not (isinstance(family, Poisson) and of_gammas and port == traits_of(node).mean) or family.shape:
        return None
    rate = as_gaussians(query, node.factor.arguments[port])
    if rate is None or (found := gaussian_moments(query, rate, node.plates)) is None:
        return None
    mean = np.maximum(found.mean, 1e-100)
    return _integrated_out(node, port, _gamma(Gamma(), mean**2 / np.maximum(found.spread, 1e-8 * mean), mean))


def _through_link(query: Query, node: FactorNode, argument: Expression) -> Any:
    """Quadrature, where the unknown argument is a function of one Gaussian number, such as a linear predictor."""
    assert node.out is not None
    while any(isinstance(part, Apply) and is_unknown(part) for part in argument.walk()):
        inner = [child for child in argument.children if is_unknown(child)]
        if len(inner) > 1 or isinstance(argument, Indexed | Pick | PlateSum) or argument.shape:
            return None
        (argument,) = inner
    if argument.shape or node.out.shape or not (found := gaussian_moments(query, argument, argument.plates)):
        return None
    if found.scaled is not None:
        return None
    predictor, shape = Variable("predictor", Gaussian(), argument.plates), sizes(argument.plates)
    linked = restated(node, node.plates, lambda x: x.rewritten(lambda part: predictor if part is argument else None))

    def at(points: np.ndarray) -> Any:
        values = found.mean + with_ndim(points, 1 + len(shape)) * np.sqrt(found.spread)
        return conditional(linked, {predictor: np.broadcast_to(values, (len(points), *shape))})

    nodes, weights = links.hermite(5)
    probe = at(nodes)
    with np.errstate(all="ignore"):
        sds = np.sqrt(np.broadcast_to(probe.var, probe.mean.shape))
        steps = with_ndim(np.diff(nodes), sds.ndim)
        gaps = np.abs(np.diff(probe.mean, axis=0)) / (steps * np.maximum(sds[1:], sds[:-1]))
        if (gaps < _ALIKE).all() and (np.abs(np.diff(np.log(sds), axis=0)) < _ALIKE * steps).all():
            part = with_ndim(np.log(weights), 1 + len(node.plates)), probe
            return Mixture(node.out.family, sizes(node.plates), lambda: [part])
    # The trapezoid rule converges fastest of all here, once neighbouring components overlap.
    points = np.linspace(-7, 7, 2 * int(np.clip(20 * np.nanmax(gaps, initial=0.0), 8, 250)) + 1)
    logs = with_ndim(np.log(special.softmax(-0.5 * points**2)[0]), 1 + len(node.plates))
    return quadrature(node, logs, math.prod(sizes(node.plates)), lambda tile: at(points[tile]))
