"""Where a Gaussian q is wrong: a group that few rows inform, a badly skewed coefficient, and local spreads."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from ...engine.core import Core
from ...engine.rules.ep import ExpectationPropagation as EP
from ...engine.rules.groups import GroupQuadrature, grouping_of
from ...engine.rules.likelihoods import ByQuadrature, Unsuited, by_quadrature
from ...engine.rules.scales import LocalScales
from ...factors import Normal
from ...families import Gamma, Gaussian
from ...families.base import with_ndim
from ...graph.evaluate import along, evaluate
from ...graph.expansion.smooth import Smooth
from ...graph.expressions import Apply, Expression, as_expression
from ...graph.factor import traits_of
from ...graph.factor_graph import FactorGraph
from ...graph.functions import total
from ...graph.nodes import FactorNode, Variable, sizes
from ...graph.validate import is_linear, is_unknown, unknowns_in
from ...posterior.beliefs import Posterior, entries
from ...posterior.conditioned.coordinates import Coordinates
from ...posterior.prediction.classifier import summed_to
from ...posterior.prediction.log_factors import LogFactor
from ...posterior.prediction.query import Query
from ..engine import Engine
from ..fit import Fit
from ..stopping import entangled, work
from .apart import Copy
from .choosing import SMALL, Chosen, has_local_scale

Rules = dict[str, tuple[str, str]]

_BIAS = {True: 1.0, False: 4.0}  # of `_sparseness`, in a small model and in a large one
_SKEW = 0.5  # of a coefficient; an end of its 95% interval is then off by a quarter of an sd
_WIDE = 0.3  # the least move of a predictor, for one sd of a coefficient, that can bend its link so far
_MOST_COEFFICIENTS, _MOST_EVALUATIONS, _MOST_SKEWED, _MOST_TOGETHER = 400, 2e7, 60, 2
_WALL = 15.0  # the move of a predictor, for one sd of a coefficient, beside which a link's bend is a corner
_FLAT = 0.3  # of q's curvature. If the density has less where q's mass is, q is held in by a wall farther out.
_AT_WALL = 0.03  # of the posterior's width, that stands for q's sd
_STEEP = 3.0  # the posterior's width at a wall, in q's sds
_VAGUE = 6.0  # the sd of a predictor
_FEW_ROWS, _MOST_TESTED = 20, 2000
_ALIKE = 0.7  # the squared correlation over which one copy serves two coefficients
_PROBES, _TILE = 5, 2**22
_MANY_ROWS, _MANY_EACH, _SHARP = 4096, 50, 0.025  # in all; for each latent coordinate; and the sd of a log
_PIN = 0.4  # q's sds
_STEP = 2.5  # sds. A Gaussian q keeps three or four of them away from a wall.
_STEPS = _STEP * np.arange(-2, 3)
_BEND, _THIRD_DIFFERENCE = np.array([0, -1, 2, -1, 0]) / _STEP**2, np.array([-0.5, 1, 0, -1, 0.5]) / _STEP**3


class Skew(NamedTuple):
    """The `size` of one coefficient's skew, and the `rows` that it moves most.

    Under a vague prior its link may be a mere `wall`. That is then the posterior's width in q's sds, and otherwise 0.
    """

    size: float
    wall: float
    rows: frozenset[tuple[str, int]]
    variable: Variable
    position: int


def linked(engine: Core, folded: bool = False) -> list[FactorNode]:
    """The observed factors that are not conjugate: as the user wrote them, or else those `folded` from a loop."""
    nodes = (x for x in engine.folded.factors if (engine.graph.nodes.get(x.name) is not x) == folded)
    seen = (x for x in nodes if x.out is not None and x.out.observed is not None and not x.factor.needs_ep())
    return [x for x in seen if _has_link(x) and not traits_of(x).gaussian]


def may_hide_walls(fit: Fit, engine: Engine, nodes: list[FactorNode]) -> bool:
    """Whether q is vague about a link that `skewed` cannot examine: one built in a loop, or of several predictors."""
    if any(engine.widest_input(node) > _VAGUE for node in linked(engine, folded=True)):
        return True
    for node in (x for x in nodes if math.prod(sizes(x.plates)) <= _MOST_TESTED):
        predictors = [x for argument in node.factor.arguments.values() for x in _predictors(argument)]
        if len(predictors) > 1 or any(x.shape for x in predictors):
            read = [x for own in predictors for x in unknowns_in(own)]
            draws = Query(fit.graph, fit).uncorrected().draw(read, 4 * _PROBES, np.random.default_rng(0))
            if any(evaluate(x, draws).std(0).max(initial=0.0) > _VAGUE for x in predictors):
                return True
    return False


def _predictors(expression: Expression) -> Iterator[Expression]:
    """Its largest parts that are linear in latent Gaussians."""
    read = list(unknowns_in(expression))
    if read and all(isinstance(x.family, Gaussian) for x in read) and is_linear(expression, is_unknown):
        yield expression
    elif read:
        yield from (x for child in expression.children for x in _predictors(child))


def has_few_real_rows(nodes: list[FactorNode]) -> bool:
    """Noise with heavy tails then leaves the posterior heavy tails too, and perhaps a mode for each group of rows."""
    outs = [x.out for x in nodes if x.out is not None and not x.factor.message_rule]
    return any(isinstance(x.family, Gaussian) for x in outs) and sum(map(entries, outs)) <= _FEW_ROWS


def _has_link(node: FactorNode) -> bool:
    """Whether its log-density has a function of a latent Gaussian."""
    gaussians = {x for x in node.parents if isinstance(x.family, Gaussian) and not x.complete}
    functions = (x for x in node.log_density().walk() if isinstance(x, Apply)) if gaussians else ()
    return any(not gaussians.isdisjoint(x.walk()) for x in functions)


def is_regular(engine: Engine, nodes: list[FactorNode]) -> bool:
    """Whether many rows pin down a few coefficients and shapes. Linear response is then as right as refits would be."""
    parts = (x for node in nodes for x in node.log_density().walk() if isinstance(x, Smooth))
    rows = max((math.prod(sizes(x.plates)) for x in parts), default=0)
    if rows < max(_MANY_ROWS, _MANY_EACH * sum(x.weight for x in engine.qfactors)) or entangled(engine):
        return False
    others = (x for x in engine.qfactors if not x.gaussians)
    return all(isinstance(x.variables[0].family, Gamma) and np.all(x.belief.log_sd < _SHARP) for x in others)


def _sparse_groups(engine: Engine, nodes: list[FactorNode], known: FactorGraph) -> dict[str, Variable]:
    """By factor, the effect that is worth integrating."""
    found, small = {}, work(engine) <= SMALL
    for node in (x for x in nodes if x.factor.message_rule is None and engine.graph.rule is None):
        try:
            grouping = grouping_of(known[node.name], known)
        except Unsuited:
            continue
        qfactor = engine.qfactor_of[effect := grouping.effect]
        whole = grouping.precisions(qfactor.natural(qfactor.belief))
        prior = grouping.precisions(engine.messages(qfactor, engine.folded.densities(effect)))
        informed = whole - prior + (0.25 if small else 1.0) * prior  # a small model's sd may be twice its fitted one
        design, codes = grouping.design(), grouping.codes()
        variances = np.einsum("ir,rij,jr->r", design, np.linalg.inv(informed)[codes], design)
        if _sparseness(variances, len(whole)) > _BIAS[small]:
            found[node.name] = effect
    return found


def _sparseness(variances: np.ndarray, groups: int) -> float:
    """A Gaussian q's bias goes as the square of an effect's variance, and a standard error as one over this root."""
    return float(np.mean(np.minimum(variances, 4.0) ** 2)) * math.sqrt(groups)


def local_scales(engine: Engine) -> list[FactorNode]:
    """The Gaussian priors with a latent spread for each coordinate. Mean-field q of those is too sure of a zero."""
    priors = (x for x in engine.folded.factors if x.out is not None and x.out.observed is None)
    return [
        node
        for node in priors
        if engine.graph.rule is None and engine.graph.nodes.get(node.name) is node and not node.factor.message_rule
        if any(has_local_scale(node, x) for x in node.parents)
    ]


def finer_rules(engine: Engine, nodes: list[FactorNode], priors: list[FactorNode], known: FactorGraph) -> Rules:
    """By factor, the rule that the refits take, and why. In the graph `known`, the global spreads are observed."""
    rules = {
        name: (GroupQuadrature.name, f"a few rows inform each element of {effect.name}")
        for name, effect in _sparse_groups(engine, nodes, known).items()
    }
    for node in nodes if work(engine) <= SMALL and engine.graph.rule is None else ():
        # Student's t is fitted by Jensen's bound, which leaves its coefficients' sds too small by a share of 1 / df.
        own, real = known[node.name], node.out is not None and isinstance(node.out.family, Gaussian)
        if node.name not in known.rules | rules and not (node.factor.message_rule or EP.obstacle(own, known)):
            reason = "its noise is not Gaussian" if real else EP.advantage(own, known)
            rules |= {node.name: (EP.name, reason)} if reason else {}
    for node in (node for node in priors if not LocalScales.obstacle(known[node.name], known)):
        rules[node.name] = LocalScales.name, "each of its coordinates has its own spread"
    return rules


def _skews(likelihood: ByQuadrature, posterior: Posterior, known: FactorGraph) -> Iterator[Skew]:
    """The log-likelihood's third derivative along each coefficient, in its sds, with the other Gaussians following."""
    (predictor,), node, graph = likelihood.predictors, likelihood.node, posterior.batching.original
    read = list(dict.fromkeys(x for x in predictor.walk() if isinstance(x, Variable) and not x.complete))
    if not all(x in posterior and x.observed is None for x in read):
        return
    fixed = [x for x in read if all(y.complete for density in graph.densities(x) for y in density.parents)]
    fixed = [x for x in fixed if 0 < entries(x) <= _MOST_COEFFICIENTS and x not in graph.groups.chains]

    def rows(values: dict[Variable, np.ndarray]) -> np.ndarray:
        array = along(evaluate(predictor, values), predictor.plates, node.plates)
        return np.broadcast_to(array, (len(array), *likelihood.shape))

    if likelihood.own or not fixed:
        return
    marginals = {x: posterior.marginal(x).expanded(sizes(x.plates)) for x in read}
    means, count = {x: marginal.mean[None] for x, marginal in marginals.items()}, math.prod(likelihood.shape)
    few = [x for x in fixed if not x.plates or entries(x) <= 20]  # more are a grouping, and no one of them matters
    few = few if 4 * sum(map(entries, few)) * count <= _MOST_EVALUATIONS else []
    for variable in fixed:
        sds = np.sqrt(marginals[variable].var).reshape(-1, 1)
        if not len(positions := np.flatnonzero((sds > _WALL) | (variable in few))):
            continue
        centre, least = rows(means), _WIDE if variable in few else _WALL
        moved = {
            x: means[x] + (_covariance(posterior, variable, x) / sds).reshape(-1, *means[x].shape[1:]) for x in read
        }
        if len(positions) > 2 * _PROBES:  # a few random mixes of the moves show whether any of them can be large
            mixes = np.random.default_rng(0).standard_normal((_PROBES, len(sds)))
            mixed = rows({x: means[x] + np.tensordot(mixes, moved[x] - means[x], 1) for x in read}) - centre
            if np.einsum("p...,p...->...", mixed, mixed).max(initial=0.0) < _PROBES * (least / 2) ** 2:
                continue
        tiles = np.array_split(positions, min(1 + len(positions) * count // _TILE, len(positions)))
        shifts = (shift for tile in tiles for shift in rows({x: moved[x][tile] for x in read}) - centre)
        for position, shift in zip(positions.tolist(), shifts):
            if (reach := np.abs(shift).max(initial=0.0)) < least:
                continue
            logs = likelihood.log_density(centre + _STEPS.reshape(-1, *(1,) * shift.ndim) * shift)
            totals = np.where(likelihood.applies, np.fmax(logs, -1e100), 0.0).reshape(len(_STEPS), -1).sum(1)
            size, bend = abs(float(_THIRD_DIFFERENCE @ totals)), float(_BEND @ totals)
            if abs(bend) < _FLAT:
                moves = {x: moved[x][position] - means[x] for x in read}
                bend += _bend(known, node, posterior, moves)
            wall = max(bend, 1e-12) ** -0.5 if abs(bend) < _FLAT else float(reach > _WALL and size > _SKEW)
            if size >= _SKEW or wall:
                own = np.flatnonzero(np.abs(shift) > reach / 2).tolist()
                yield Skew(size, wall, frozenset((node.name, row) for row in own), variable, position)


def _bend(known: FactorGraph, link: FactorNode, posterior: Posterior, moves: dict[Variable, np.ndarray]) -> float:
    """The curvature that all the factors but a `link` give, along some moves of its Gaussians from their means."""
    total = np.zeros(len(_STEPS))
    for node in {node.name: node for x in moves for node in known.factors_of(x) if node is not link}.values():
        latent = [x for x in node.variables if x.observed is None]
        if not all(x in posterior for x in latent):
            return 1.0  # which is q's
        means = {x: posterior.marginal(x).expanded(sizes(x.plates)).mean[None] for x in latent}
        values = {x: mean + with_ndim(_STEPS, mean.ndim) * moves.get(x, 0.0) for x, mean in means.items()}
        total += summed_to(LogFactor(node)(values), node.plates, ())
    return float(_BEND @ total)


def _covariance(posterior: Posterior, a: Variable, b: Variable) -> np.ndarray:
    """(entries of a, entries of b)."""
    qfactor, shape = posterior.qfactor(a), (entries(a), entries(b))
    if qfactor is posterior.qfactor(b) and (found := qfactor.covariance(posterior.belief(a), a, b)) is not None:
        return found.reshape(shape)
    if a is not b:
        return np.zeros(shape)
    marginal = posterior.marginal(a).expanded(sizes(a.plates))
    return np.diag(marginal.var.ravel()) if a.plates or not a.shape else marginal.cov.reshape(shape)


def skewed(engine: Engine, nodes: list[FactorNode], known: FactorGraph) -> list[Skew]:
    """The badly skewed coefficients that are not alike, the worst first. `known` observes the global spreads."""
    posterior, skews, kept = Posterior.of(engine), list[Skew](), list[Skew]()
    for node in (x for x in nodes if not engine.widest_input(x) < _WIDE):  # no coefficient moves a predictor further
        with suppress(Unsuited), np.errstate(all="ignore"):
            skews += _skews(by_quadrature(known[node.name], known), posterior, known)
    covariance = cache(partial(_covariance, posterior))

    def is_like(a: Skew, b: Skew) -> bool:
        pairs = (a, a), (b, b), (a, b)
        own, other, both = (covariance(x.variable, y.variable)[x.position, y.position] for x, y in pairs)
        return bool(both**2 > _ALIKE * own * other)

    for skew in sorted(skews, key=lambda x: -x.size):
        kept += [skew] * (len(kept) < _MOST_SKEWED and not any(is_like(skew, x) for x in kept))
    return kept


def _apart(skews: list[Skew]) -> list[Skew]:
    """Those that move rows of their own, as a rare level's coefficient does, and so are nearly independent."""
    readers = Counter(row for x in skews for row in x.rows)
    return [x for x in skews if all(readers[row] == 1 for row in x.rows)]


def can_pin(skews: list[Skew]) -> bool:
    """Whether copies would do as well as sampling. They resolve a wall roughly, and only one that stands alone."""
    tangled = set(skews) - set(_apart(skews))
    return len(tangled) <= _MOST_TOGETHER and not any(x.wall > _STEEP or (x.wall and x in tangled) for x in skews)


def pin_skewed(engine: Engine, skews: list[Skew], known: FactorGraph, room: int) -> tuple[list[Chosen], list[Copy]]:
    """Adds to `known` a noisy copy of each coefficient, to be conditioned on together, or else each apart.

    Given its copy the coefficient is nearly Gaussian, and the copies' mixture is its marginal, already smooth.
    """
    room = max(min(room, _MOST_TOGETHER), 0)
    apart = _apart(skews) if len(skews) > room or any(x.wall for x in skews) else []
    together = [x._replace(wall=0.0) for x in skews if x not in apart and x.size >= _SKEW][:room]
    posterior, variables = Posterior.of(engine), dict.fromkeys(x.variable for x in apart)
    pins = [_copied(known, posterior, [x]).chosen for x in together]
    return pins, [_copied(known, posterior, [x for x in apart if x.variable is one]) for one in variables]


def _copied(graph: FactorGraph, posterior: Posterior, skews: list[Skew]) -> Copy:
    """Of some coefficients of one variable."""
    variable, positions = skews[0].variable, np.array([x.position for x in skews])
    marginal = posterior.marginal(variable).expanded(sizes(variable.plates))
    means, sds = marginal.mean.ravel()[positions], np.sqrt(marginal.var.ravel()[positions])
    sds = sds * [_AT_WALL * x.wall or 1.0 for x in skews]
    indices = np.unravel_index(positions, variable.full_shape) if variable.full_shape else ()
    shown = [[int(x[k]) for x in indices] for k in range(len(skews))]
    name, entry = f"a copy of {variable.name}{', '.join(str(x or '') for x in shown)}", as_expression(variable)
    plate = graph.plate(f"copies in {name}", len(skews))
    if variable.plates:
        labels = (x if own.labels is None else own.labels[x] for own, x in zip(variable.plates, indices))
        entry = variable[tuple(graph.data(f"index {k} of {name}", x, plate) for k, x in enumerate(labels))]
    if variable.shape:
        units = np.zeros((len(skews), *variable.shape))
        units[(np.arange(len(skews)), *indices[len(variable.plates) :])] = 1.0
        entry = total(entry * graph.data(f"entry of {name}", units, plate))
    noise = graph.data(f"noise of {name}", _PIN * sds, plate)
    coordinates = Coordinates(graph.add(name, Normal(entry, sd=noise), plate, observed=means))
    coordinates.longest = 1.4 * _PIN * sds.min()
    chosen = Chosen(coordinates, means, sds, "its marginal is badly skewed")
    return Copy(chosen, variable, positions, _PIN * sds, any(x.wall for x in skews))
