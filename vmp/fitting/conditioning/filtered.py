"""The fit of a state-space model. A Kalman filter gives the evidence of its parameters, so no run comes first."""

import time
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from ...engine.shortcuts.filtering import StateSpaceModel
from ...errors import NumericalError
from ...graph.factor_graph import FactorGraph
from ...graph.groups import AUTO
from ...graph.nodes import FactorNode
from ...kernels.special import softmax
from ...kernels.threads import using_threads
from ...options import generator
from ...posterior.conditioned.cloud import Cloud
from ...posterior.conditioned.coordinates import Coordinates, Space, coordinates_for
from ...posterior.conditioned.mixture import FitMixture
from ...posterior.prediction.conditional import known_distribution
from ..engine import Engine
from ..fit import Fit
from ..history import History, Restart
from ..settings import Settings
from .fit import ConditionedFit
from .importance import Proposal, representatives, sample
from .modes import find_modes
from .refits import ExactPoints, PointFit

_BATCH = 4e7, 160, 640  # the work of a batch of filters; and the fewest and the most in one, for six parameters
_PARTS = 1e6, 3, 12  # the same for the smoothers that are kept
_CHEAP = 1e4  # work, under which an autoregression gets more draws and more smoothers
_HUGE = 8e6  # work, of which one smoother is all that memory should hold
_LONG = 600  # steps, from which on modes are too narrow and too far apart for tempering to choose among
_STARTS, _EARLY, _FINALISTS = 8, 16, 6
_REASON = "given them, the model is linear and Gaussian"


def fit_filtered(graph: FactorGraph, seed: Any, settings: Settings) -> Fit | None:
    """None if it is no such model, if the settings ask for what only a run has, or if the sampler does not settle."""
    if settings.restarts is not None or not settings.statistical:
        return None
    model = StateSpaceModel.of(graph) if isinstance(graph, FactorGraph) else None
    with suppress(NumericalError):
        if model is not None and (fit := FilteredFit(graph, model, generator(seed))).converged:
            return fit if fit.sweeps <= settings.max_sweeps else None
    return None


class _Search:
    """Coordinates with no walls: those of a `space`, but where a prior has `from_unbounded` ones of its own."""

    def __init__(self, graph: FactorGraph, model: StateSpaceModel) -> None:
        self.space, self._model = Space([own for x in model.parameters if (own := coordinates_for(x))]), model
        self._priors = [graph.densities(x)[0] for x in model.parameters]
        self.skewed = np.concatenate([own.positive.ravel() for own in self.space.parts])

    def start(self) -> Proposal:
        centre, widths = map(np.concatenate, zip(*map(_where_to_look, self._priors, self.space.parts)))
        return Proposal(np.ones(1), centre[None], np.diag(widths**2)[None])

    def in_space(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same points (n, d) in the space's coordinates, and the log Jacobians (n,)."""
        points, logs, end = points.copy(), np.zeros(len(points)), 0
        for prior, own in zip(self._priors, self.space.parts):
            place = slice(end, end := end + own.size)
            if from_unbounded := getattr(prior.factor, "from_unbounded", None):
                points[:, place], more = from_unbounded(points[:, place])
                logs += more
        return points, logs

    def log_density(self, points: np.ndarray, steps: int | None = None) -> np.ndarray:
        points, logs = self.in_space(points)
        return logs + self._model.log_joint(self.space.values(points), steps) + self.space.log_jacobian(points)


def _where_to_look(density: FactorNode, own: Coordinates) -> tuple[np.ndarray, np.ndarray]:
    """A centre and a width for each coordinate. A spread is often far smaller than its prior allows."""
    if hasattr(density.factor, "from_unbounded"):
        return np.zeros(own.size), np.full(own.size, 2.0)
    prior = known_distribution(density, {})
    if not own.positive.any():
        return np.resize(prior.mean, own.size), np.resize(np.minimum(np.sqrt(prior.var), 1.0), own.size)
    centre = prior.mean if np.isfinite(prior.mean).all() else np.mean(prior.interval(0.5), 0)
    return np.resize(np.log(centre) - 1.5, own.size), np.full(own.size, 2.5)


def _at_modes(search: _Search, steps: int, rng: np.random.Generator) -> Proposal:
    """Laplace's approximation at each mode, which is found on the first steps and then followed to the whole."""
    log_density, wide = search.log_density, search.start()
    early = partial(log_density, steps=max(_LONG * 2 // 3, steps // _EARLY))
    count = _STARTS * (1 + min((~search.skewed).sum(), 3))  # coefficients make most of the modes
    draws, spreads = wide.draw(count, rng), np.flatnonzero(search.skewed)
    # Parts compete to explain the series, so in every other start one of them has it to itself.
    alone = np.arange(count // 2)[:, None] % max(len(spreads), 1) == np.arange(len(spreads))
    draws[::2, spreads] = draws.mean(0)[spreads] + np.where(alone, 1.0, -8.0)
    found = find_modes(early, draws, np.inf)
    if not len(found.logs):
        return wide
    points, logs, covariances = find_modes(log_density, found.points[:_FINALISTS], 15.0)
    return Proposal.at(softmax(0.5 * (logs + 0.5 * np.linalg.slogdet(covariances)[1]))[0], points, covariances)


class FilteredFit(ConditionedFit):
    """Its `trace` holds estimates of the log evidence. The `first` fit, which has the ELBO, is made when it is read."""

    def __init__(self, graph: FactorGraph, model: StateSpaceModel, rng: np.random.Generator) -> None:
        began, self.graph = time.perf_counter(), graph.copy()
        graph, graph.groups = self.graph, self.graph.groups.declared()
        graph.q, graph.rule, graph.rules, graph.is_fitted = AUTO, None, {}, True
        search, steps = _Search(graph, model), len(model.chain.plates[0])
        space, skewed = search.space, search.skewed
        size = max(len(skewed), 4) / 6
        batch = int(np.clip(_BATCH[0] / model.work, _BATCH[1] * size, _BATCH[2] * min(size, size**2)))
        # An autoregression may mimic the level or the noise, which gives the posterior thin arms.
        tails, care = (0.4, 1) if skewed.all() else (1.0, 1 + (model.work < _CHEAP))
        with np.errstate(all="ignore"):
            proposal = search.start() if steps < _LONG else _at_modes(search, steps, rng)
            cloud, masses, totals, settled = sample(
                search.log_density, proposal, skewed, care * batch, rng, tails=tails
            )
        cloud, stretch = search.in_space(cloud)
        count = 1 if model.work > _HUGE else care**3 * int(np.clip(_PARTS[0] // model.work, *_PARTS[1:]))
        matched = np.where(skewed, np.exp(cloud * skewed), cloud)
        if stretch.any():  # near a unit root, where the search's coordinates stretch, the states' variance has no bound
            matched = np.c_[matched, np.exp(-0.5 * (stretch - masses @ stretch).clip(-50))]
        chosen = representatives(matched, masses, count)
        values, weights = space.values(cloud[chosen]), np.full(count, 1 / count)
        points = ExactPoints.of(graph, values)
        parts = [PointFit(points, position, float(log)) for position, log in enumerate(model.log_joint(values))]
        self.mixture = FitMixture(graph, parts, np.log(weights), Cloud(space, cloud, masses, cloud[chosen], weights))
        self.reasons, self.log_evidence, self.updates = dict.fromkeys(values, _REASON), totals[-1], len(totals)
        ended = "converged" if settled else "max_sweeps"
        ending = (Restart(self.log_evidence, len(totals), ended, 0),)
        rounds = np.arange(1, len(totals) + 1)
        seconds = (time.perf_counter() - began) * rounds / len(rounds)
        self.history = History(totals, seconds.tolist(), rounds.tolist(), ended, ending)

    @cached_property
    def first(self) -> Fit:  # type: ignore[override]
        """One sweep of coordinate ascent, from the parameters' means."""
        with using_threads():
            engine = Engine(
                self.graph, init={name: x.mean(0) for name, x in self.mixture.parts[0].points.values.items()}
            )
            for block in engine.blocks:
                with suppress(NumericalError):  # one step says nothing about a coefficient under a flat prior
                    engine.update(block)
            fit = Fit(engine, self.history)
        fit._uncorrected = "it is one of many refits."
        return fit

    @cached_property
    def elbo(self) -> float:  # type: ignore[override]
        return self.first.elbo
