"""The stream of one series that is linear and Gaussian given a few parameters, such as its sds.

It keeps a window of steps. When the posterior is read, the parameters are integrated over as `infer` does it, by their
exact evidence. A full window is folded into a prior for the next one: a skewed Gaussian, and the state at its end.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from ..engine.shard import Shard
from ..engine.shortcuts.filtering import StateSpaceModel
from ..engine.transfer import take_last_rows
from ..errors import DataError, ModelError
from ..fitting.conditioning.filtered import FilteredFit
from ..fitting.conditioning.importance import Proposal, evenly
from ..fitting.conditioning.refits import ExactPoints, PointFit
from ..fitting.fit import Fit
from ..graph.factor_graph import FactorGraph
from ..graph.nodes import Variable
from ..graph.plates import Plate
from ..kernels.threads import using_threads
from ..posterior.beliefs import Posterior
from ..posterior.conditioned.coordinates import Space, coordinates_for
from ..posterior.conditioned.mixture import FitMixture
from . import filtering
from .split import Split

WINDOW = 2**16  # steps
_RANKS = 0, 1
_STALE = 0.15, 1.1  # the sds by which new steps may move the parameters, and the growth, before they are fitted again
_PROBES = 32
_POWERS = np.array([-1, -0.5, 1e-6, 0.5, 1])


class _Past(NamedTuple):
    """The steps that have left the window: their log evidence, and their posterior as the arguments of a `Proposal`."""

    log_evidence: float
    prior: list[np.ndarray]


class _Window(StateSpaceModel):
    """A batch's model, with the window's steps in place of its own."""

    def __init__(self, model: StateSpaceModel, series: Any, past: _Past | None, seen: int) -> None:
        vars(self).update(vars(model), series=series, _past=past)
        self.chain = Variable(model.chain.name, model.chain.family, (Plate(seen),))

    def log_prior(self, named: Mapping[str, np.ndarray]) -> np.ndarray:
        if (past := vars(self)["_past"]) is None:
            return super().log_prior(named)
        space = Space([own for x in self.parameters if (own := coordinates_for(x))])
        points = np.hstack([own.of(named[own.name]) for own in space.parts])
        return past.log_evidence + Proposal(*past.prior).log_density(points) - space.log_jacobian(points)


@dataclass(frozen=True)
class Series:
    """The window `steps` ends with the batch `graph`. `earlier` is the last fit that was made, at `fitted` steps."""

    graph: FactorGraph
    model: StateSpaceModel
    steps: Any
    seen: int
    seed: int
    past: _Past | None = None
    earlier: Any = None
    fitted: int = 0

    @classmethod
    def first(cls, split: Split, seed: int) -> Self | None:
        """None for any other model."""
        steps = (node for node in split.graph.factors if node.steps)
        if not filtering.continues(split) or any(x in split.arrays for node in steps for x in node.inputs):
            return None
        model = StateSpaceModel.of(split.graph, _RANKS)
        return cls(split.graph, model, _checked(model.series), split.over.size, seed) if model else None

    def next(self, split: Split) -> "Series":
        if split.over.lengths is not None or (model := StateSpaceModel.of(split.graph, _RANKS)) is None:
            raise ModelError(
                f"the stream is of one series, which a batch continues. Give {split.over.name!r} no lengths."
            )
        state = self._folded() if len(self.steps.values) + split.over.size > WINDOW else self
        old, new = state.steps, _checked(model.series)
        values, loadings = np.r_[old.values, new.values], old.loadings
        if not (len(loadings) == 1 and np.array_equal(loadings, new.loadings)):
            loadings = np.concatenate([np.resize(x.loadings, (len(x.values), len(x.offset))) for x in (old, new)])
        steps = old._replace(starts=np.array([0, len(values)]), values=values, loadings=loadings)
        earlier, fitted = vars(state).get("_sampled") or (state.earlier, state.fitted)
        return Series(split.graph, model, steps, self.seen + split.over.size, self.seed, state.past, earlier, fitted)

    def _window(self) -> _Window:
        return _Window(self.model, self.steps, self.past, self.seen)

    def _sample(self) -> FilteredFit:
        return FilteredFit(self.graph, self._window(), np.random.default_rng([self.seed, self.seen]))

    def _folded(self) -> "Series":
        """With a window of one unobserved step, the last so far."""
        fit = self._sample()
        last = self.model.filtered(_probes(fit), self.steps)
        mean, gaps = last.mean.mean(0), last.mean - last.mean.mean(0)
        front = {"first_mean": mean, "first_cov": last.cov.mean(0) + gaps.T @ gaps / len(gaps)}
        steps = self.steps._replace(values=np.full(1, np.nan), loadings=self.steps.loadings[:1], **front)
        return replace(self, steps=steps, past=_Past(fit.log_evidence, _summary(fit.mixture.cloud)), earlier=None)

    def _without(self, count: int) -> Any:
        """The window less its last steps."""
        end = len(self.steps.values) - count
        return self.steps._replace(starts=np.array([0, end]), values=self.steps.values[:end])

    @cached_property
    def _news(self) -> np.ndarray:
        """The log likelihoods of the steps since the `earlier` fit, at some of its draws."""
        values, before = _probes(self.earlier), self._without(self.seen - self.fitted)
        return self.model.filtered(values, self.steps).logs - self.model.filtered(values, before).logs

    @cached_property
    def _sampled(self) -> tuple[Any, int]:
        """A fit whose parameters answer to the window, and the steps that it had seen."""
        if self.earlier and self.seen <= _STALE[1] * self.fitted and self._news.std() < _STALE[0]:
            return self.earlier, self.fitted
        return self._sample(), self.seen

    @cached_property
    def fit(self) -> Fit:
        sampled, fitted = self._sampled
        gain = np.logaddexp.reduce(self._news) - np.log(_PROBES) if fitted < self.seen else 0.0
        values, size = sampled.mixture.parts[0].points.values, self.model.chain.plates[0].size
        last = self.model.filtered(values, self._without(size)) if self.seen > size else None
        return _StreamedFit(self.graph, sampled, sampled.log_evidence + gain, last)

    def stated(self) -> dict[str, Any]:
        sampled, fitted = self._sampled
        return {
            "series": list(self.steps),
            "seen": self.seen,
            "past": self.past and list(self.past),
            "fitted": fitted,
            "log_evidence": sampled.log_evidence,
        }

    @classmethod
    def restored(cls, fit: Fit, seed: int, series: Any, seen: int, past: Any, fitted: int, log_evidence: float) -> Self:
        if (model := StateSpaceModel.of(fit.graph, _RANKS)) is None:
            raise DataError("the file's model does not suit the steps that it holds. It is damaged.")
        sampled = _StreamedFit(fit.graph, fit, log_evidence, None)
        state = cls(fit.graph, model, type(model.series)(*series), seen, seed, past and _Past(*past))
        vars(state).update(fit=fit, _sampled=(sampled, fitted))
        return state


def _checked(series: Any) -> Any:
    """The fit may come much later than the batch, so a fault must be found now."""
    with np.errstate(over="ignore"):
        if not np.isfinite(np.nansum(np.square(series.values)) + np.square(series.loadings).sum()):
            raise DataError("the batch has values that are too large. Use sizes that float64 can square.")
    return series


def _probes(fit: Fit) -> dict[str, np.ndarray]:
    cloud = fit.mixture.cloud
    rows = evenly(cloud.masses, _PROBES)
    return {name: x[rows] for name, x in cloud.values.items()}


def _summary(cloud: Any) -> list[np.ndarray]:
    """A Gaussian with the cloud's moments, at the powers of the positive parameters that suit one best."""
    masses, centre = cloud.masses, cloud.masses @ cloud.coordinates
    trials = np.expm1(_POWERS[:, None, None] * (cloud.coordinates - centre)) / _POWERS[:, None, None]
    positive = np.concatenate([own.positive.ravel() for own in cloud.space.parts])
    best = np.where(positive, (masses @ trials**2 - (masses @ trials) ** 2).argmin(0), len(_POWERS) // 2)
    warped = trials[best, :, np.arange(len(best))]
    cov = np.atleast_2d(np.cov(warped, aweights=masses))
    return [np.ones(1), (warped @ masses)[None], cov[None], centre, _POWERS[best]]


class _Marginal(NamedTuple):
    """Of one step, as `filtering.continued` reads it."""

    mean: np.ndarray
    cov: np.ndarray
    var: np.ndarray


class _Continued(ExactPoints):
    """The chain's beliefs on a batch, after each point's `last` state before it."""

    last: Any = None

    @cached_property
    def posteriors(self) -> list[Posterior]:
        if self.last is None:
            return super().posteriors
        (chain,), found = self.graph.groups.chains, []
        with using_threads():
            for position, (mean, cov) in enumerate(zip(self.last.mean, (self.last.cov + self.last.cov.mT) / 2)):
                marginal = _Marginal(mean.reshape(1, *chain.shape), cov[None], cov[0])
                given = {name: x[position] for name, x in self.values.items()}
                front = filtering.last_values(chain, marginal)
                if not position or self._vary_transitions():
                    split = Split(self.graph_at(position), chain.plates[0])
                    graph = filtering.continued(split, split.graph, {chain.name: marginal})
                    longer = Shard(graph, split.names, changing=[*given, *front])
                    shown = Shard(split.graph, split.names, changing=given)
                else:
                    longer.engine.set_values(given | front)
                    shown.engine.move_to(given)
                longer.engine.update(longer.engine.blocks[0])
                with np.errstate(all="ignore"):
                    take_last_rows(shown, longer)
                found.append(Posterior.of(shown.engine))
        return found


class _StreamedFit(FilteredFit):
    """The parameters of a `sampled` fit, with the chain on the latest batch."""

    holds_all_data = False

    def __init__(self, graph: FactorGraph, sampled: Any, log_evidence: float, last: Any) -> None:
        self.graph, mixture = graph.copy(), sampled.mixture
        self.graph.groups, self.graph.is_fitted = graph.groups.declared(), True
        self.reasons, self.history, self.updates = sampled.reasons, sampled.history, sampled.updates
        self.log_evidence = self.elbo = float(log_evidence)
        points = _Continued.of(self.graph, mixture.parts[0].points.values)
        points.last = last
        parts = [PointFit(points, k, part.log_evidence) for k, part in enumerate(mixture.parts)]
        self.mixture = FitMixture(self.graph, parts, mixture.log_weights, mixture.cloud)

    @cached_property
    def first(self) -> Fit:  # type: ignore[override]
        fit = super().first
        fit.holds_all_data = False
        return fit
