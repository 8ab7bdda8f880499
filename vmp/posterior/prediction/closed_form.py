"""A variable's law with its parents integrated out, where that takes no sampling. Otherwise, None."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import gammainccinv, gammaincinv, ndtr

from ... import factors
from ...families import Beta, Dirichlet, Gamma, Gaussian, StickBreaking, Wishart
from ...families.base import scipy_stats, with_ndim
from ...families.categorical import Discrete
from ...families.gaussian import DiagonalGaussian
from ...families.student import Student
from ...graph.expressions import Apply, Expression, Indexed, Pick, PlateSum, Previous, Product, referent
from ...graph.nodes import FactorNode, Variable, sizes
from ...graph.plates import Plate
from ...graph.validate import is_unknown
from ...kernels import links, special
from ...kernels.threads import split
from ..densities import full_gaussian, log_density
from .conditional import Known, conditional, known_law, restated, state_probs, value_of
from .laws import Frozen, Mixture, Probabilities, Tallies
from .moments import as_gaussians, gated_mean, gaussian_moments, independent_law, mean_of
from .scene import Batches, Scene, parents_of

_CHAIN_DRAWS = 100  # at the fewest; each gives exact probabilities, so it is worth many paths


def closed_form(scene: Scene, node: FactorNode, jointly: bool = True) -> Any:
    """Its arrays start with the node's plates. Unless `jointly`, only each coordinate's marginal need be right."""
    assert node.out is not None
    family, arguments = node.out.family, node.factor.arguments
    unknown = {port: x for port, x in arguments.items() if is_unknown(x)}
    if not unknown:
        return known_law(node, {})
    (port, argument), *others = unknown.items()
    gated = any(map(_choices, unknown.values()))
    tied = jointly and family.shape and (gated or not argument.shape)  # its coordinates share an uncertain number
    if isinstance(node.factor, factors.Bernoulli | factors.Categorical) and port in ("p", "probs") and not tied:
        if (probs := _mean_probability(scene, argument, node.plates)) is None:
            return None
        probs = with_ndim(probs, len(node.plates) + len(family.shape))
        return Probabilities(family, np.stack([1 - probs, probs], -1) if port == "p" else probs)
    if gated:
        return _mixture(scene, node, jointly)
    if isinstance(node.factor, factors.Normal | factors.MultivariateNormal):
        return _gaussian(scene, node, jointly)
    if others:
        return None
    return _compound(scene, node, port) or _through_link(scene, node, argument) or _summed_rates(scene, node)


def log_predictive(scene: Scene, node: FactorNode) -> np.ndarray | None:
    """(*plates,): the log density of what was observed, under the closed form."""
    out: Any = node.out
    if isinstance(node.factor, factors.Categorical) and (probs := node.factor.arguments.get("probs")) is not None:
        seen = probs[..., Known(out.codes(0), out.plates)]  # the other states' probabilities are never made
        if (mean := _mean_probability(scene, seen, node.plates)) is not None:
            return special.log(mean) if out.missing is None else special.log(mean) * ~out.missing
    return None if (law := closed_form(scene, node)) is None else log_density(law, out.with_gaps)


# Gates


def is_gate(node: Any) -> bool:
    """Whether it is a discrete variable that is not wholly observed."""
    return isinstance(node, Variable) and isinstance(node.family, Discrete) and not node.complete


def _choices(expression: Expression) -> list[Expression]:
    """The largest parts that are the value of a gate."""
    if is_gate(referent(expression)):
        return [expression]
    return [choice for child in expression.children for choice in _choices(child)]


def used_up(part: Expression) -> tuple[Plate, ...]:
    """The plates that an index or a sum removes."""
    return part.used if isinstance(part, Indexed) else (part.over,) if isinstance(part, PlateSum) else ()


def gate_of(node: FactorNode) -> Expression | None:
    """The one discrete choice that each element of a factor depends on, such as `z` or `z[item]`, if there is one."""
    found = {repr(choice): choice for argument in node.factor.arguments.values() for choice in _choices(argument)}
    if len(found) != 1:
        return None
    (choice,) = found.values()
    for part in node.walk():
        across = referent(part) is not referent(choice) and not set(used_up(part)).isdisjoint(choice.plates)
        if across and _choices(part.children[0]):
            return None  # it reads the choices of other elements
    nested = sum(isinstance(part, Variable) and not part.complete for part in choice.walk()) > 1
    return None if choice.shape or nested else choice


def at_each_state(node: FactorNode, gate: Any) -> FactorNode:
    """A density on a further first plate, with that plate's position in place of each reference to the gate."""
    state = Plate(gate.family.states, name="state")
    states = Known(np.arange(state.size), (state,))
    return restated(
        node, (state, *node.plates), lambda x: x.rewritten(lambda y: states if referent(y) is gate else None)
    )


def gate_probs(scene: Scene, gate: Variable) -> np.ndarray | None:
    """(*plates, *shape, states): a discrete variable's probabilities, from its own law or else from its parents."""
    if (law := scene.law(gate)) is not None:
        return law.probs
    if gate.observed is not None or not (densities := scene.densities(gate)):
        return None
    if len(densities) == 1:
        return getattr(closed_form(scene, densities[0]), "probs", None)
    (first, later), moves = densities, at_each_state(densities[1], gate)
    steps = [part.children[1:] for part in later.walk() if part.children[:1] == (gate,)]
    if gate.shape or not all(len(indices) == 1 and isinstance(indices[0], Previous) for indices in steps):
        return None  # it reads more of itself than the step before
    batches = Batches(scene, [gate, *moves.factor.arguments.values()], parents_of(densities, gate), _CHAIN_DRAWS)
    return sum((size * state_probs(gate, first, moves, draws) for size, draws in batches), np.zeros(())) / batches.count


def _independent_gates(scene: Scene, parents: list[Variable]) -> dict[Variable, Any] | None:
    """The probabilities of those parents that are discrete, if each is independent of the other parents."""
    gates = {}
    for gate in filter(is_gate, dict.fromkeys(parents)):
        apart = scene.sources([gate]).isdisjoint(scene.sources(x for x in parents if x is not gate))
        if not apart or (probs := gate_probs(scene, gate)) is None:
            return None
        gates[gate] = probs
    return gates


def _mean_probability(scene: Scene, argument: Expression, plates: tuple[Plate, ...]) -> np.ndarray | None:
    """A probability enters its density linearly, so its mean is all that matters, under any number of gates."""
    gates = _independent_gates(scene, [part for part in argument.walk() if isinstance(part, Variable)])
    if gates is None or (linear := as_gaussians(scene, argument)) is None:
        return None
    return gated_mean(scene, linear, plates, gates)


def _mixture(scene: Scene, node: FactorNode, jointly: bool) -> Any:
    assert node.out is not None
    if (choice := gate_of(node)) is None or isinstance(node.out.family, StickBreaking | Wishart):
        return None  # the coordinates of those two have no cdf to mix
    gate: Any = referent(choice)
    components = closed_form(scene, at_each_state(node, gate), jointly)
    if components is None or (gates := _independent_gates(scene, list(node.parents))) is None:
        return None
    probs = np.broadcast_to(gates[gate], (*sizes(gate.plates), *gate.family.statistic_shape("onehot")))
    part = special.log(value_of(choice, node.plates, {gate: np.moveaxis(probs, -1, 0)})), components
    return Mixture(node.out.family, sizes(node.plates), lambda: [part])


# No gates


def _scaled_variable(scene: Scene, argument: Expression) -> tuple[Expression, Any] | None:
    """Where an argument is known values times one variable: the reference to that variable, and its law."""
    while isinstance(argument, Product) and argument.elementwise:
        argument, *more = (child for child in argument.children if is_unknown(child))
        if more:
            return None
    source = referent(argument)
    law = independent_law(scene, source) if isinstance(source, Variable) else None
    return None if law is None else (argument, law)


def _at(reference: Expression, array: np.ndarray, plates: tuple[Plate, ...], within: Any = None) -> np.ndarray:
    """`within`, or else the reference, with an array in place of its variable: (*plates, *shape)."""
    source: Any = referent(reference)
    full = np.broadcast_to(with_ndim(array, len(source.plates + source.shape)), sizes(source.plates) + source.shape)
    return value_of(reference if within is None else within, plates, {source: full[None]})[0]


def _compound(scene: Scene, node: FactorNode, port: str) -> Any:
    """The named laws of a variable whose one unknown argument has its conjugate prior."""
    arguments, factor, plates, family = node.factor.arguments, node.factor, node.plates, node.variables[0].family
    if (found := _scaled_variable(scene, arguments[port])) is None:
        return None
    reference, law = found
    if math.prod(family.shape) > math.prod(reference.shape):
        return None  # its coordinates share the parameter

    def read(array: np.ndarray, within: Any = None) -> np.ndarray:
        return with_ndim(_at(reference, array, plates, within), len(plates) + len(family.shape))

    def known(port: str) -> np.ndarray:
        return with_ndim(value_of(arguments[port], plates, {})[0], len(plates) + len(family.shape))

    match factor, law.family, port:
        case factors.Multinomial(), Dirichlet(), _:
            return Tallies(family, known("n")[..., 0], read(law.mean), read(law.concentration).sum(-1))
        case factors.Binomial(), Beta(), _:
            return Frozen(family, scipy_stats().betabinom(known("n").astype(np.intp), read(law.a), read(law.b)))
        case factors.Poisson(), Gamma(), _:
            return _counts(family, read(law.shape), read(law.mean, arguments[port]))
        case factors.Gamma() | factors.Exponential(), Gamma(), "rate":
            own, shape = known("shape") if "shape" in arguments else 1.0, read(law.shape)
            return Frozen(family, scipy_stats().betaprime(own, shape, scale=shape / read(law.mean, arguments[port])))
    return None


def _counts(family: Any, shape: np.ndarray, mean: np.ndarray) -> Frozen:
    """A Poisson count whose rate is a Gamma."""
    return Frozen(family, scipy_stats().nbinom(shape, shape / (shape + mean)))


def _summed_rates(scene: Scene, node: FactorNode) -> Any:
    """A count whose rate is made of Gammas: the rate has its exact mean and variance, and a Gamma's shape."""
    family, of_gammas = node.variables[0].family, all(x.complete or isinstance(x.family, Gamma) for x in node.parents)
    if not isinstance(node.factor, factors.Poisson) or family.shape or not of_gammas:
        return None
    rate = as_gaussians(scene, node.factor.arguments["rate"])
    if rate is None or (found := gaussian_moments(scene, rate, node.plates)) is None:
        return None
    mean = np.maximum(found.mean, 1e-100)
    return _counts(family, mean**2 / np.maximum(found.spread, 1e-8 * mean), mean)


def _through_link(scene: Scene, node: FactorNode, argument: Expression) -> Any:
    """Quadrature, where the unknown argument is a function of one Gaussian number, such as a linear predictor."""
    assert node.out is not None
    while any(isinstance(part, Apply) and is_unknown(part) for part in argument.walk()):
        inner = [child for child in argument.children if is_unknown(child)]
        if len(inner) > 1 or isinstance(argument, Indexed | Pick | PlateSum) or argument.shape:
            return None
        (argument,) = inner
    if argument.shape or node.out.shape or not (found := gaussian_moments(scene, argument, argument.plates)):
        return None
    if found.scaled is not None:
        return None
    predictor, shape = Variable("predictor", Gaussian(), argument.plates), sizes(argument.plates)
    linked = restated(node, node.plates, lambda x: x.rewritten(lambda part: predictor if part is argument else None))

    def at(points: np.ndarray) -> Any:
        values = found.mean + with_ndim(points, 1 + len(shape)) * np.sqrt(found.spread)
        return conditional(linked, {predictor: np.broadcast_to(values, (len(points), *shape))})

    # The trapezoid rule converges fastest of all here, once neighbouring components overlap.
    probe = at(np.arange(-2.0, 3.0))
    with np.errstate(all="ignore"):
        sds = np.sqrt(np.broadcast_to(probe.var, probe.mean.shape))
        gap = np.nanmax(np.abs(np.diff(probe.mean, axis=0)) / np.maximum(sds[1:], sds[:-1]), initial=0.0)
    points = np.linspace(-7, 7, 2 * int(np.clip(20 * gap, 8, 250)) + 1)
    logs = with_ndim(np.log(special.softmax(-0.5 * points**2)[0]), 1 + len(node.plates))
    return _quadrature(node, logs, math.prod(sizes(node.plates)), lambda tile: at(points[tile]))


def _quadrature(node: FactorNode, logs: np.ndarray, width: int, laws: Callable[[slice], Any]) -> Mixture:
    """`laws` makes the components of a few points at a time, each of `width` numbers. `logs` are their weights."""
    tiles = split(len(logs), len(logs) * width // 2**21)
    return Mixture(node.variables[0].family, sizes(node.plates), lambda: ((logs[x], laws(x)) for x in tiles))


# A Gaussian variable


def _gaussian(scene: Scene, node: FactorNode, jointly: bool) -> Any:
    """The mean's spread plus Student's t noise, which is one t where the mean is joint with the precision."""
    assert node.out is not None
    family: Any = node.out.family
    arguments, plates = node.factor.arguments, node.plates
    ndim = len(plates) + len(family.shape)
    precision: Any = None
    df, means = None, {}
    if any(is_unknown(arguments[port]) for port in ("sd", "variance") if port in arguments):
        return None
    if "precision" in arguments and is_unknown(arguments["precision"]):
        if (found := _scaled_variable(scene, arguments["precision"])) is None:
            return None
        reference, law = found
        precision = referent(reference)
        means[precision] = mean_of(law, precision)[None]
        if isinstance(precision.family, Wishart):
            df = _at(reference, law.df, plates)[..., :1, 0] - (family.size - 1)
        else:
            df = with_ndim(2 * _at(reference, law.shape, plates), ndim)
    mean = arguments["mean"]
    is_vector = isinstance(node.factor, factors.MultivariateNormal)
    full = bool(family.shape) and (is_vector or (jointly and not _has_independent_coordinates(scene, mean)))
    if full and (len(family.shape) > 1 or (df is not None and df.shape[-1] > 1)):
        return None
    if not (moments := gaussian_moments(scene, mean, plates, full, precision)):
        return None
    zero = Known(np.zeros(()), ())
    noise = known_law(restated(node, plates, lambda x: zero if x is mean else x), means)
    location, own = with_ndim(moments.mean, ndim), noise.full().covariance if full else noise.var
    location = np.broadcast_to(location, location.shape[: len(plates)] + family.shape)
    spread = with_ndim(moments.spread, own.ndim)
    if df is None:
        return _normal(family, location, own + spread, full)
    if isinstance(precision.family, Wishart):
        own = own * ((df + (family.size - 1)) / df)[..., None]
    own = own if moments.scaled is None else own + with_ndim(moments.scaled, own.ndim)
    if not spread.any():
        return Student.correlated(family, df, location, own) if full else Student(family, df, location, np.sqrt(own))
    apart = not full and df.shape[len(plates) :] == family.shape  # each coordinate has its own precision
    logs, scales = _precision_nodes(df)
    logs = logs if apart else logs.reshape(logs.shape[: 1 + len(plates)])

    def laws(tile: slice) -> Any:
        variance = spread + own / with_ndim(scales[tile], 1 + own.ndim)
        return _normal(Gaussian() if apart else family, location[None], variance, full)

    return _quadrature(node, logs, max(location.size, own.size, spread.size), laws)


def _has_independent_coordinates(scene: Scene, mean: Expression) -> bool:
    for part in (part for part in mean.walk() if is_unknown(part)):
        if isinstance(part, Variable):
            law = independent_law(scene, part)
            if part.shape != mean.shape or type(law) not in (DiagonalGaussian, Student):
                return False
        elif isinstance(part, Pick) or (isinstance(part, Product) and not part.elementwise):
            return False
    return True


def _normal(family: Any, location: np.ndarray, spread: np.ndarray, full: bool) -> Any:
    return full_gaussian(family, location, spread) if full else DiagonalGaussian(family, location, spread)


def _precision_nodes(df: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Log weights and points, each (nodes, *df.shape), for a Gamma with mean 1: a t is a Gaussian over its root."""
    least = df.min(initial=np.inf)
    points, weights = links.hermite(48 if least < 10 else 24 if least < 100 else 12 if least < 3000 else 5)
    logs = np.log(weights)
    distinct, inverse = np.unique(0.5 * df, return_inverse=True)
    tails = ndtr(-np.abs(points))[:, None]
    scales = np.where(points[:, None] < 0, gammaincinv(distinct, tails), gammainccinv(distinct, tails)) / distinct
    return with_ndim(logs, 1 + df.ndim), np.maximum(scales, 1e-100)[:, inverse.reshape(df.shape)]
