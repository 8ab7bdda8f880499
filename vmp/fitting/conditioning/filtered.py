"""The fit of a state-space model. A Kalman filter gives the evidence of its parameters, so no run comes first."""

import time
import warnings
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from ...engine.core import Core
from ...engine.shortcuts.filtering import StateSpaceModel
from ...errors import ConvergenceWarning, NumericalError
from ...graph.factor_graph import FactorGraph
from ...graph.groups import AUTO
from ...graph.nodes import Variable
from ...kernels.threads import using_threads
from ...options import generator
from ...posterior.beliefs import Posterior
from ...posterior.conditioned.cloud import Cloud
from ...posterior.conditioned.coordinates import Coordinates, Space, coordinates_for
from ...posterior.conditioned.mixture import FitMixture
from ...posterior.prediction.conditional import known_distribution
from ..engine import Engine
from ..fit import Fit, History, Restart
from . import importance
from .fit import ConditionedFit
from .refits import PointFit, Points, observing

_BATCH = 4e7, 160, 640  # the work of a batch of filters; and the fewest and the most in one
_PARTS = 1e6, 3, 12  # the same for the smoothers that are kept
_HUGE = 8e6  # work, of which one smoother is all that memory should hold
_REASON = "given them, the model is linear and Gaussian"


def fit_filtered(graph: FactorGraph, seed: Any) -> Fit | None:
    """None if it is no such model."""
    model = StateSpaceModel.of(graph) if isinstance(graph, FactorGraph) else None
    return None if model is None else FilteredFit(graph, model, generator(seed))


def _spread_of_prior(graph: FactorGraph, variable: Variable, own: Coordinates) -> tuple[np.ndarray, np.ndarray]:
    """Where to look first, and how widely. A spread is often far smaller than its prior allows."""
    prior = known_distribution(graph.densities(variable)[0], {})
    if not own.positive.any():
        return np.resize(prior.mean, own.size), np.resize(np.minimum(np.sqrt(prior.var), 1.0), own.size)
    centre = np.where(np.isfinite(prior.mean), prior.mean, np.mean(prior.interval(0.5), 0))
    return np.resize(np.log(centre) - 1.5, own.size), np.full(own.size, 2.5)


class _Smoothed(Points):
    """The chain's beliefs are found when they are first read."""

    def __init__(self, graph: FactorGraph, values: dict[str, np.ndarray], count: int) -> None:
        self.graph, self.values, self._count = graph, values, count

    @cached_property
    def posteriors(self) -> list[Posterior]:
        if "_beliefs" in vars(self):
            return super().posteriors
        found = []
        with using_threads():
            for position in range(self._count):
                engine = Core(self.graph_at(position))
                engine.update(engine.blocks[0])
                found.append(Posterior.of(engine))
        return found


class FilteredFit(ConditionedFit):
    """Its `trace` holds estimates of the log evidence. The `first` fit, which has the ELBO, is made when it is read."""

    def __init__(self, graph: FactorGraph, model: StateSpaceModel, rng: np.random.Generator) -> None:
        began, self.graph = time.perf_counter(), graph.copy()
        graph, graph.groups = self.graph, self.graph.groups.declared()
        graph.q, graph.rule, graph.rules, graph.is_fitted = AUTO, None, {}, True
        space = Space([own for x in model.parameters if (own := coordinates_for(x))])
        seconds = list[float]()

        def log_density(points: np.ndarray) -> np.ndarray:
            logs = model.log_joint(space.values(points)) + space.log_jacobian(points)
            seconds.append(time.perf_counter() - began)
            return logs

        with np.errstate(all="ignore"):
            spreads = (_spread_of_prior(graph, *pair) for pair in zip(model.parameters, space.parts))
            start, widths = map(np.concatenate, zip(*spreads))
            skewed = np.concatenate([own.positive.ravel() for own in space.parts])
            batch = int(np.clip(_BATCH[0] / model.work, *_BATCH[1:]) * max(len(start) / 6, 0.5))
            cloud, masses, totals, settled = importance.sample(log_density, start, widths, skewed, batch, rng)
        count = 1 if model.work > _HUGE else int(np.clip(_PARTS[0] // model.work, *_PARTS[1:]))
        chosen = importance.representatives(np.where(skewed, np.exp(cloud * skewed), cloud), masses, count)
        values, weights = space.values(cloud[chosen]), np.full(count, 1 / count)
        points = _Smoothed(observing(graph, {name: x[0] for name, x in values.items()}), values, count)
        parts = [PointFit(points, position, float(log)) for position, log in enumerate(model.log_joint(values))]
        self.mixture = FitMixture(graph, parts, np.log(weights), Cloud(space, cloud, masses, cloud[chosen], weights))
        self.reasons, self.log_evidence, self.updates = dict.fromkeys(values, _REASON), totals[-1], len(totals)
        ended = "converged" if settled else "max_sweeps"
        ending = (Restart(self.log_evidence, len(totals), ended, 0),)
        self.history = History(totals, seconds[: len(totals)], list(range(1, len(totals) + 1)), ended, ending)
        if not settled:
            message = f"the posterior of {list(values)} was not resolved. Drop a part that the series does not need."
            warnings.warn(message, ConvergenceWarning, 4)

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
