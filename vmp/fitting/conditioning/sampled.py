"""The exact posterior of a few unknowns, by sampling from a fit that has the wrong shape.

It serves where no refit would be right either: a posterior that walls cut off, one with several modes, and a mixture
whose few outliers leave its parameters vague.
"""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ...errors import ModelError, NumericalError
from ...families import Beta, Dirichlet, Gamma, Gaussian, Wishart
from ...graph.factor_graph import FactorGraph
from ...graph.nodes import FactorNode, Variable
from ...kernels.special import softmax
from ...posterior.beliefs import Posterior, entries
from ...posterior.conditioned.cloud import Cloud
from ...posterior.conditioned.coordinates import Unbounded
from ...posterior.conditioned.mixture import FitMixture
from ...posterior.prediction.gates import is_gate
from ...posterior.prediction.log_factors import LogFactor
from ...posterior.prediction.predict import predictive
from ...posterior.prediction.query import Query
from ...posterior.trust.importance import log_ratios
from ..engine import Engine
from ..fit import Fit
from ..search.restarts import black_box_inputs
from ..search.tuning import FEW_INPUTS
from ..starts.gates import states_of
from . import links
from .exact import MOST_STATES, MOST_UNKNOWNS, Exact
from .fit import ConditionedFit
from .importance import Proposal, Sample, evenly, representatives, sample
from .modes import find_modes
from .moving import moved
from .refits import ExactPoints, PointFit
from .spine import along

QUICK, PATIENT = 500, 2e5  # rows, where another method would do; and where none would
MISFIT = "their posterior is too far from a Gaussian"
_QUICK_UNKNOWNS = 12
_ROUNDS, _MOST_MOVED = 16, (2e6, 4e8)  # of importance sampling; and the evaluations after it, of points and of rows
_PILOT = 300  # draws of q
_PARTS = 32, 96  # values at which the rest is kept; and where that has each row's choice
_VAGUE = 0.1  # q's sd of a log or of a log odds, from which on more rows are worth sampling
_UNEVEN, _UNEVEN_EACH = 0.03, 0.005  # the variance of q's log weights, which a skew of 0.45 gives; and for each number
_FUNNEL = 0.2  # the correlation of a positive number's log with that of another's distance from its median
_VAGUE_LOG = 0.8  # the sd of that log
_STARTS, _MINOR = 24, 6.0  # points from which modes are sought; and nats under the best, where one no longer counts
_FAILURES = NumericalError, ModelError, np.linalg.LinAlgError  # a user's function may overflow far from q


def sampled(
    fit: Fit,
    reason: str,
    most_rows: float,
    search: bool = False,
    tested: bool = False,
    product: Sequence[Variable] = (),
) -> Fit | None:
    """`reason` says what is wrong with the fit. None if the sampler cannot do better.

    It may `search` for other modes. A fit that is `tested` stands unless there are some, or its q has the wrong shape.
    `product` has Gaussians that multiply each other, the smallest first.
    """
    if (exact := Exact.of(fit)) is None or exact.rows > most_rows:
        return None
    if most_rows <= QUICK and exact.space.spans[-1].stop > _QUICK_UNKNOWNS:
        return None
    rng = np.random.default_rng(0)
    try:
        with np.errstate(all="ignore"):
            pilot = exact.drawn(_PILOT, rng)
            lost = not fit.converged and any(isinstance(x, Unbounded) for x in exact.space.parts)
            search = (search or lost) and pilot.shape[1] <= _QUICK_UNKNOWNS
            modes = _at_modes(exact, pilot.mean(0), rng) if search else None
            if tested and modes is None and np.var(log_ratios(fit, _PILOT, rng)[0]) < _uneven(pilot):
                return None
            found = sample(
                exact.log_density, modes or _about(pilot), exact.logs, 700 + 30 * pilot.shape[1], rng, _ROUNDS
            )
            if pilot.shape[1] <= _QUICK_UNKNOWNS:
                found = _followed(exact, found, pilot, product, rng)
            if not found.settled and most_rows > QUICK:
                best = found.points[evenly(found.masses, 3 * _PILOT)]
                start = modes or _about(np.r_[pilot, best])
                found = moved(exact.log_density, start, min(_MOST_MOVED[0], _MOST_MOVED[1] / exact.rows), rng)
    except _FAILURES:
        return None
    return _as_fit(exact, found, reason) if found.settled and found.log_totals[-1] > fit.elbo - 1 else None


def _followed(
    exact: Exact, found: Sample, pilot: np.ndarray, product: Sequence[Variable], rng: np.random.Generator
) -> Sample:
    """A better sample, if it follows a product's ridge or a funnel to ends that were missed, and loses no mass."""
    points, names = found.points[evenly(found.masses, 1000)], exact.names
    if product:
        axis, starts = int(np.argmax(names == product[0].name)), pilot.mean(0)[None]
        starts = np.r_[starts, np.where(np.isin(names, [x.name for x in product[:2]]), -starts, starts)]
    elif exact.logs.all() or not exact.logs.any():
        return found
    else:
        rest = (points / points.std(0))[:, ~exact.logs]
        rest = np.c_[rest, rest @ np.linalg.svd(rest - rest.mean(0), full_matrices=False)[2].T]  # it may lie aslant
        reaches = np.log(abs(rest - np.median(rest, 0)) + 1e-3 * rest.std(0))
        ties = abs(np.corrcoef(points.T, reaches.T)[: len(names), len(names) :]) * exact.logs[:, None]
        is_vague = exact.logs.sum() == 1 and points[:, exact.logs].std() > _VAGUE_LOG  # its funnel may be all unseen
        if found.settled and not (is_vague or ties.max() > _FUNNEL):
            return found
        is_typical = (abs(found.points - np.median(points, 0)) <= points.std(0)).all(1)
        axis, starts = int(ties.max(1).argmax()), found.points[[np.argmax(found.masses * is_typical)]]
    with suppress(*_FAILURES):
        other = along(exact.log_density, axis, starts, np.cov(pilot.T), rng)
        if other.settled and other.log_totals[-1] > found.log_totals[-1] - (0.1 if found.settled else 1):
            return other
    return found


def _uneven(pilot: np.ndarray) -> float:
    return _UNEVEN + _UNEVEN_EACH * pilot.shape[1]


def _about(points: np.ndarray) -> Proposal:
    return Proposal.at(np.ones(1), points.mean(0)[None], np.atleast_2d(np.cov(points.T))[None])


def _at_modes(exact: Exact, fitted: np.ndarray, rng: np.random.Generator) -> Proposal | None:
    """Laplace's approximation at each mode that draws from the prior lead to, if there are several or q is lost."""
    try:
        draws = exact.drawn(_STARTS, rng, from_prior=True)
    except ModelError:  # with no prior, there is nowhere else to look
        return None
    centre, scales = np.median(draws, 0), np.subtract(*np.quantile(draws, [0.84, 0.16], 0)) / 2
    starts = (draws - centre) / scales * np.resize([0.01, 0.1, 0.3, 1, 1, 1], len(draws))[:, None]
    starts = np.r_[starts, np.array([fitted - centre, -fitted - centre]) / scales]
    points, logs, covariances = find_modes(lambda x: exact.log_density(centre + scales * x), starts, 2 * _MINOR)
    masses = logs + 0.5 * np.linalg.slogdet(covariances)[1]
    if np.sum(masses > masses.max(initial=-np.inf) - _MINOR) < 1 + exact.fit.converged:
        return None
    return Proposal.at(softmax(0.5 * masses)[0], centre + scales * points, covariances * np.outer(scales, scales))


def _as_fit(exact: Exact, found: Sample, reason: str) -> Fit:
    fit, cloud, evidence = exact.fit, exact.in_space(found.points)[0], max(found.log_totals[-1], exact.fit.elbo)
    if _constraints(fit.graph) and (masses := _calibrated(exact, cloud, found.masses)) is not None:
        found, evidence = found._replace(masses=masses), fit.log_evidence
    count = _PARTS[exact.gate is not None]
    chosen, weights = cloud[representatives(cloud, found.masses, count)], np.full(count, 1 / count)
    points = ExactPoints.of(fit.graph, exact.space.values(chosen))
    parts = [PointFit(points, position, float(log)) for position, log in enumerate(exact.log_joint(chosen))]
    mixture = FitMixture(fit.graph, parts, np.log(weights), Cloud(exact.space, cloud, found.masses, chosen, weights))
    return ConditionedFit(fit, mixture, dict.fromkeys(mixture.names, reason), evidence, stop_reason="converged")


def of_any_shape(fit: Fit, engine: Engine, nodes: list[FactorNode]) -> Fit | None:
    """The exact posterior of a model that no refit would mend, if q falls short of it. `nodes` are its links."""
    if vagueness := _contamination(fit, engine):
        return sampled(fit, "they are vague, and depend on each row's choice", _worth(vagueness), search=True)
    if engine.monotone and 0 < black_box_inputs(engine) <= FEW_INPUTS:
        return sampled(fit, "a black box leaves them skewed, or with several modes", 10 * QUICK, True, tested=True)
    if engine.graph.rule is None and links.has_few_real_rows(nodes):
        return sampled(fit, "a few rows with noise that is not Gaussian inform them", QUICK, search=True)
    if _multiplies_few(engine):
        reason = "their product leaves them skewed, or with several modes"
        return sampled(fit, reason, 10 * QUICK, True, True, next(iter(engine.start.products)))
    if engine.graph.rule is None and (_has_shared_walls(engine.folded) or has_walled_prior(engine)):
        return sampled(fit, "walls cut off their posterior", QUICK, tested=True)
    if links.may_hide_walls(fit, engine, nodes):
        return sampled(fit, MISFIT, 4 * QUICK, tested=True)
    return None


def _multiplies_few(engine: Engine) -> bool:
    """Whether it has products of Gaussians, and none is of scores and loadings, whose signs are mere names."""
    sides = [x for product in engine.start.products for x in product]
    return bool(sides) and len(set(sides)) == len(sides) and not any(x.plates for x in sides)


def has_walled_prior(engine: Engine) -> bool:
    return any(hasattr(node.factor, "to_unbounded") for node in engine.folded.factors)


def _constraints(graph: FactorGraph) -> list[FactorNode]:
    return [x for x in graph.factors if x.out is None and x.factor.margins(**x.factor.arguments)]


def _has_shared_walls(graph: FactorGraph) -> bool:
    """A bound on a number that stands alone needs no sample, since its marginal is read as a truncated normal."""
    bounded = {x for node in _constraints(graph) for x in node.variables if not x.complete}
    near = ({y for node in graph.factors_of(x) for y in node.variables if not y.complete} for x in bounded)
    return any(sum(map(entries, own)) > 1 for own in near)


def _calibrated(exact: Exact, cloud: np.ndarray, masses: np.ndarray) -> np.ndarray | None:
    """EP's moments are often exact under constraints. If the sample agrees, its masses are tilted to have them."""
    own = [exact.fit[x.name] for x in exact.space.parts]
    if not all(isinstance(x.family, Gaussian) for x in own):
        return None
    (cloud,) = exact.space.plain(cloud)[1]
    scores = (cloud - np.concatenate([np.ravel(x.mean) for x in own])) / np.concatenate([np.ravel(x.sd) for x in own])
    errors = np.c_[scores, (scores**2 - 1) / 2]
    if not abs(masses @ errors).max() < 4 * math.sqrt(masses @ masses):
        return None
    masses = masses * np.maximum(1 - errors @ np.linalg.lstsq(errors.T * masses @ errors, masses @ errors)[0], 0.01)
    return masses / masses.sum()


def _worth(vagueness: float) -> float:
    """In rows. q's error grows with the vagueness."""
    return min(1.2 * QUICK * (vagueness / _VAGUE) ** 2, PATIENT / 10)


def _contamination(fit: Fit, engine: Engine) -> float:
    """If each row chooses among a few kinds that cannot swap names, the sd of the vaguest spread's or share's log."""
    gates, others = [x for x in engine.qfactor_of if is_gate(x)], [x for x in engine.qfactor_of if not is_gate(x)]
    if len(gates) != 1 or not (gate := gates[0]).plates or gate in fit.graph.groups.chains:
        return 0.0
    if any(fit.graph.nodes.get(x.name) is not x or isinstance(x.family, Wishart) for x in engine.qfactor_of):
        return 0.0
    if any(node.name in fit.graph.rules for node in fit.graph.densities(gate)):  # as in a collapsed topic model
        return 0.0
    if states_of(gate) > MOST_STATES or sum(map(entries, others)) > MOST_UNKNOWNS:
        return 0.0
    posterior = Posterior.of(engine)  # a refit's own would have to be compiled
    bounded = ((x, posterior.marginal(x)) for x in others if isinstance(x.family, Gamma | Beta | Dirichlet))
    vagueness = max((float(np.max(np.sqrt(own.var) / _room(x, own.mean))) for x, own in bounded), default=0.0)
    if states_of(gate) * entries(gate) > _worth(vagueness := max(vagueness, _VAGUE)):
        return 0.0
    chosen = (x for x, _ in engine.start.gates.get(gate, ()))
    return 0.0 if any(_is_exchangeable(posterior, fit.graph, gate, x) for x in chosen) else vagueness


def _room(variable: Variable, mean: np.ndarray) -> np.ndarray:
    return np.minimum(mean, 1 - mean) if isinstance(variable.family, Beta) else mean


def _is_exchangeable(posterior: Posterior, graph: FactorGraph, gate: Variable, chosen: Variable) -> bool:
    """Whether neither the prior of what the gate chooses nor its own tells the states apart."""
    read = (x for node in graph.densities(chosen) for x in node.variables)
    values = {x: np.asarray(posterior.marginal(x).mean)[None] for x in read if not x.complete}
    if chosen not in values:
        return True
    both = values | {
        chosen: np.concatenate([values[chosen], np.flip(values[chosen], tuple(range(1, 1 + len(chosen.plates))))])
    }
    if not all(np.isclose(*LogFactor(node)(both).reshape(2, -1).sum(1)) for node in graph.densities(chosen)):
        return False
    try:
        means = predictive(Query(graph, None, count=64), gate).probs
    except ModelError:
        return True
    return bool(means.max() < 1 / states_of(gate) + 0.2)
