"""Where a Gaussian q is wrong: a group that few rows inform, a badly skewed coefficient, and local spreads."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...engine.rules.ep import ExpectationPropagation as EP
from ...engine.rules.groups import GroupQuadrature, grouping_of
from ...engine.rules.likelihoods import ByQuadrature, Unsuited, by_quadrature
from ...engine.rules.scales import LocalScales
from ...factors import Normal
from ...families import Gamma, Gaussian
from ...graph.evaluate import along, evaluate
from ...graph.expansion.smooth import Smooth
from ...graph.expressions import Apply, Indexed, Position
from ...graph.factor import traits_of
from ...graph.factor_graph import FactorGraph
from ...graph.functions import total
from ...graph.nodes import FactorNode, Variable, sizes
from ...posterior.beliefs import Posterior, entries
from ...posterior.conditioned.coordinates import Coordinates
from ..engine import Engine
from ..stopping import entangled, work
from .choosing import SMALL, Chosen, has_local_scale

Rules = dict[str, tuple[str, str]]

_BIAS = {True: 1.0, False: 4.0}  # of `_sparseness`, in a small model and in a large one
_SKEW = 0.5  # of a coefficient; an end of its 95% interval is then off by a quarter of an sd
_WIDE = 0.3  # the least move of a predictor, for one sd of a coefficient, that can bend its link so far
_MOST_COEFFICIENTS, _MOST_EVALUATIONS, _MOST_SKEWED = 400, 2e7, 2
_PROBES = 5
_ROWS_EACH = 4  # for a coordinate with its own spread; with more, mean-field q does well enough
_MANY_ROWS, _MANY_EACH, _SHARP = 4096, 50, 0.025  # in all; for each latent coordinate; and the sd of a log
_PIN = 0.4  # q's sds
_STEP = 2.5  # sds. A Gaussian q keeps three or four of them away from a wall.
_STEPS, _THIRD_DIFFERENCE = _STEP * np.array([-2, -1, 1, 2]), np.array([-0.5, 1, -1, 0.5]) / _STEP**3


def linked(engine: Engine) -> list[FactorNode]:
    """The observed factors that are not conjugate, as the user wrote them."""
    nodes = (x for x in engine.folded.factors if engine.graph.nodes.get(x.name) is x)
    seen = (x for x in nodes if x.out is not None and x.out.observed is not None and not x.factor.needs_ep())
    return [x for x in seen if _has_link(x) and not traits_of(x).gaussian]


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
    """The Gaussian priors that may have a latent spread for each of so many coordinates that these could fit noise."""
    rows = sum(entries(x) for x in engine.folded.variables if x.observed is not None)
    priors = (x for x in engine.folded.factors if x.out is not None and x.out.observed is None)
    many = (x for x in priors if entries(x.out) >= rows / _ROWS_EACH and not x.factor.message_rule)
    return [
        node
        for node in many
        if engine.graph.rule is None and engine.graph.nodes.get(node.name) is node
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
        rules[node.name] = LocalScales.name, "its coordinates are many for the data, and each has its own spread"
    return rules


def _skews(likelihood: ByQuadrature, posterior: Posterior) -> Iterator[tuple[float, Variable, int]]:
    """The log-likelihood's third derivative along each coefficient, in its sds, with the other Gaussians following."""
    (predictor,), node, graph = likelihood.predictors, likelihood.node, posterior.batching.original
    read = list(dict.fromkeys(x for x in predictor.walk() if isinstance(x, Variable) and not x.complete))
    if not all(x in posterior and x.observed is None for x in read):
        return
    fixed = [x for x in read if all(y.complete for density in graph.densities(x) for y in density.parents)]
    fixed = [x for x in fixed if 0 < entries(x) <= _MOST_COEFFICIENTS and x not in graph.groups.chains]
    fixed = [x for x in fixed if not x.plates or entries(x) <= 20]  # more are a grouping, and no one of them matters

    def rows(values: dict[Variable, np.ndarray]) -> np.ndarray:
        array = along(evaluate(predictor, values), predictor.plates, node.plates)
        return np.broadcast_to(array, (len(array), *likelihood.shape))

    if likelihood.own or not fixed or 4 * sum(map(entries, fixed)) * math.prod(likelihood.shape) > _MOST_EVALUATIONS:
        return
    marginals = {x: posterior.marginal(x).expanded(sizes(x.plates)) for x in read}
    means = {x: marginal.mean[None] for x, marginal in marginals.items()}
    centre = rows(means)
    for variable in fixed:
        sds = np.sqrt(marginals[variable].var).reshape(-1, 1)
        moved = {
            x: means[x] + (_covariance(posterior, variable, x) / sds).reshape(-1, *means[x].shape[1:]) for x in read
        }
        if len(sds) > 2 * _PROBES:  # a few random mixes of the moves show whether any of them can be large
            mixes = np.random.default_rng(0).standard_normal((_PROBES, len(sds)))
            mixed = rows({x: means[x] + np.tensordot(mixes, moved[x] - means[x], 1) for x in read}) - centre
            if np.einsum("p...,p...->...", mixed, mixed).max(initial=0.0) < _PROBES * (_WIDE / 2) ** 2:
                continue
        for position, shift in enumerate(rows(moved) - centre):
            if np.abs(shift).max(initial=0.0) > _WIDE:
                logs = likelihood.log_density(centre + _STEPS.reshape(-1, *(1,) * shift.ndim) * shift)
                totals = np.where(likelihood.applies, np.maximum(logs, -1e100), 0.0).reshape(len(_STEPS), -1).sum(1)
                yield abs(float(_THIRD_DIFFERENCE @ totals)), variable, position


def _covariance(posterior: Posterior, a: Variable, b: Variable) -> np.ndarray:
    """(entries of a, entries of b)."""
    qfactor, shape = posterior.qfactor(a), (entries(a), entries(b))
    if qfactor is posterior.qfactor(b) and (found := qfactor.covariance(posterior.belief(a), a, b)) is not None:
        return found.reshape(shape)
    if a is not b:
        return np.zeros(shape)
    marginal = posterior.marginal(a).expanded(sizes(a.plates))
    return np.diag(marginal.var.ravel()) if a.plates or not a.shape else marginal.cov.reshape(shape)


def pin_skewed(engine: Engine, nodes: list[FactorNode], known: FactorGraph, room: int) -> list[Chosen]:
    """Adds to `known` a noisy copy of each badly skewed coefficient, to be conditioned on.

    Given its copy the coefficient is nearly Gaussian, and the copies' mixture is its marginal, already smooth.
    """
    posterior, skews, chosen = Posterior.of(engine), list[tuple[float, Variable, int]](), list[Chosen]()
    for node in nodes:
        try:
            with np.errstate(all="ignore"):
                skews += _skews(by_quadrature(known[node.name], known), posterior)
        except Unsuited:
            continue
    pinned: list[tuple[Variable, int]] = []
    for skew, variable, position in sorted(skews, key=lambda x: -x[0]):
        if skew < _SKEW or len(pinned) >= min(room, _MOST_SKEWED):
            break
        own = _covariance(posterior, variable, variable)[position, position]
        shared = (
            _covariance(posterior, variable, x)[position, i] ** 2 / _covariance(posterior, x, x)[i, i]
            for x, i in pinned
        )
        if all(share < 0.7 * own for share in shared):
            pinned.append((variable, position))
    for variable, position in pinned:
        marginal = posterior.marginal(variable).expanded(sizes(variable.plates))
        mean, sd = marginal.mean.ravel()[position], math.sqrt(marginal.var.ravel()[position])
        chosen.append(_pinned(known, variable, position, mean, sd))
    return chosen


def _pinned(graph: FactorGraph, variable: Variable, position: int, mean: float, sd: float) -> Chosen:
    index = np.unravel_index(position, sizes(variable.plates) + variable.shape)
    element, coordinate = index[: len(variable.plates)], index[len(variable.plates) :]
    entry: Any = variable
    if element:
        entry = Indexed((variable, *(Position(np.array(i)) for i in element)), variable.plates)
    if coordinate:
        unit = np.zeros(variable.shape)
        unit[coordinate] = 1.0
        entry = total(entry * unit)
    name = f"a copy of {variable.name}{[int(i) for i in index] or ''}"
    coordinates = Coordinates(graph.add(name, Normal(entry, sd=_PIN * sd), observed=mean))
    coordinates.longest = 1.4 * _PIN * sd
    return Chosen(coordinates, np.array([mean]), np.array([sd]), "its marginal is badly skewed")
