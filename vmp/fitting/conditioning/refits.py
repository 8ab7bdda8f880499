"""Refitting the rest of a model at values of the variables that are conditioned on."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from ...engine.core import Core, State
from ...engine.frozen import Frozen
from ...errors import DataError, ModelError, NumericalError
from ...families import Gaussian
from ...graph.data.rebind import Rebound
from ...graph.factor_graph import FactorGraph
from ...io.posterior import Stated
from ...kernels.special import IMPOSSIBLE
from ...kernels.threads import using_threads
from ...posterior.beliefs import Posterior
from ...posterior.conditioned.coordinates import Space
from ..acceleration.accelerator import Accelerator
from ..fit import Fit
from ..history import History
from ..saving import beliefs_of, posteriors_of
from ..settings import Settings
from ..stopping import remaining

_TOL = 1e-3  # nats that a refit may stop short by
_MOST_SWEEPS = 40  # of a warm refit
_HEAVY = 3.0  # nats under the peak, down to which a refit must converge
_STARTS = 64  # refits that are held only as starts for later ones
_PLAIN = 3  # sweeps before any is accelerated


class Circling(Exception):
    """Stored messages do not settle where the mass is, as EP's may not if a posterior has several modes."""


def observing(graph: FactorGraph, values: Mapping[str, Any]) -> FactorGraph:
    """The graph with some variables observed, at values that need no checking."""
    rebound, other = Rebound(graph, values, renew=False), graph.without_nodes()
    for node in graph.nodes.values():
        other.put(rebound[node])
    other.groups = graph.groups.mapped(lambda node: None if node.name in values else other[node.name])
    return other


def _takes_one_sweep(engine: Core) -> bool:
    sources = {qfactor.source for qfactor in engine.qfactors}
    return len(engine.blocks) == len(sources) and not any(
        engine.is_stepped(qfactor) or not sources.isdisjoint(qfactor.heard) for qfactor in engine.qfactors
    )


def _tolerance(depth: float) -> float:
    return _TOL * (1 + min(max(depth, 0.0), 10.0) ** 2)


def converge(engine: Core, settings: Settings, peak: float = -math.inf) -> float:
    """Sweeps until the evidence is near its limit; less near, far under the `peak`. Returns it."""
    at_once = _takes_one_sweep(engine)
    evidence, gains, accelerator = -math.inf, list[float](), None
    for block in () if at_once or engine.monotone else engine.blocks:
        if not block.factor:  # stored messages read beliefs that already know the new values
            engine.update(block)
    stored = [block for block in engine.blocks if block.factor]
    alone = not engine.monotone and all(qfactor in engine.stored(stored[0]).receivers for qfactor in engine.qfactors)
    for sweep in range(1, min(max(settings.max_sweeps, 1), _MOST_SWEEPS) + 1):
        # The messages' next move comes with the evidence, and says what is left without a sweep to confirm it.
        if alone and sum(map(engine.residual, stored)) < _tolerance(peak - (now := engine.log_evidence())):
            return now
        if sweep > _PLAIN and settings.accelerate and engine.monotone:
            if accelerator is None or not accelerator.is_current:
                accelerator = Accelerator(engine)
            accelerator.jump(evidence)
        for block in engine.blocks:
            engine.update(block)
        before, evidence = evidence, engine.log_evidence()
        gains += [abs(evidence - before)] * (sweep > 1)
        tol = _tolerance(peak - evidence)
        if at_once or (gains and (gains[-1] < tol / 2 or max(remaining(gains), gains[-1] / 20) < tol)):
            return evidence
    if not engine.monotone and sweep == _MOST_SWEEPS and evidence > peak - _HEAVY:
        raise Circling
    return evidence


def shapes_of(engine: Core) -> dict[str, np.ndarray]:
    """The marginals that stored messages know better than q does."""
    rules = (engine.stored(block) for block in engine.blocks if block.factor)
    return {name: x for rule in rules for name, x in rule.marginals().items()}


class Refits:
    """The log density of a space's coordinates, as a function. Each call starts from the nearest earlier one.

    `posteriors` has the result of each call that is to `keep` it, and None where that failed, as it may in a tail.
    """

    def __init__(self, engine: Core, space: Space, scales: np.ndarray, settings: Settings) -> None:
        self.engine, self._space, self._scales, self._settings = engine, space, scales, settings
        self.posteriors: list[Posterior | None] = []
        self.evidences, self.shapes = dict[int, float](), dict[int, dict[str, np.ndarray]]()
        self._fitted: list[tuple[np.ndarray, State]] = []
        self._peak, self.is_warm = -math.inf, not _takes_one_sweep(engine)

    def __call__(self, point: np.ndarray, keep: bool = True, frozen: Frozen | None = None) -> float:
        """It is only rough if it is made about a `frozen` engine."""
        engine, before = self.engine, self.engine.state()
        try:
            with np.errstate(all="ignore"):
                self._set(point)
                offset = float(self._space.log_jacobian(point[None])[0])
                log = frozen.refit() if frozen else converge(engine, self._settings, self._peak - offset)
            log += offset
            if not log > IMPOSSIBLE:
                raise NumericalError("the data is impossible here.")
        except (NumericalError, DataError, ModelError, np.linalg.LinAlgError):
            if self._peak == -math.inf:
                raise
            engine.restore(before)
            self.posteriors += [None] * keep
            return -math.inf
        if keep:
            self.evidences[len(self.posteriors)] = log - offset
            self.shapes[len(self.posteriors)] = {} if engine.monotone else shapes_of(engine)
            self.posteriors.append(Posterior.of(engine))
        if self.is_warm:
            self._fitted = [*self._fitted[0 if keep else -_STARTS :], (point, engine.state())]
        self._peak = max(self._peak, log)
        return log

    def _set(self, point: np.ndarray) -> None:
        if not self.engine.move_to({name: x[0] for name, x in self._space.values(point[None]).items()}):
            self._fitted = []
        self._fitted = [x for x in self._fitted if x[1].origins is self.engine.origins]  # others would cost a compile
        if self._fitted:
            offsets = (np.array([x for x, _ in self._fitted]) - point) / self._scales
            self.engine.restore(self._fitted[(offsets**2).sum(1).argmin()][1])


class Points:
    """The refits that are kept: each one's beliefs about the `graph`, at `values` (refits, ...) by name."""

    def __init__(self, graph: FactorGraph, values: Mapping[str, np.ndarray], posteriors: Sequence[Posterior]) -> None:
        self.graph, self.values = graph, values
        vars(self)["posteriors"] = list(posteriors)

    @classmethod
    def stated(cls, graph: FactorGraph, values: Mapping[str, np.ndarray], beliefs: list[list[Stated]]) -> Self:
        points = cls.__new__(cls)
        vars(points).update(graph=graph, values=values, _beliefs=beliefs)
        return points

    def __getstate__(self) -> dict[str, Any]:
        beliefs = vars(self).get("_beliefs") or [beliefs_of(posterior, ()) for posterior in self.posteriors]
        return {"graph": self.graph, "values": self.values, "_beliefs": beliefs}

    @cached_property
    def posteriors(self) -> list[Posterior]:
        each = vars(self)["_beliefs"]
        if self._vary_transitions():
            return [posteriors_of(self.graph_at(k), [beliefs])[0] for k, beliefs in enumerate(each)]
        return posteriors_of(self.graph, each)

    def _vary_transitions(self) -> bool:
        """Whether a chain's differ from point to point. Its belief may be stated in terms of them."""
        steps = (node for name in self.values for node in self.graph.factors_of(name) if node.steps)
        return any(isinstance(x.family, Gaussian) and x.name in self.values for node in steps for x in node.parents)

    def graph_at(self, position: int) -> FactorGraph:
        return observing(self.graph, {name: x[position] for name, x in self.values.items()})


class ExactPoints(Points):
    """Values at which one update gives the exact posterior of the rest. It is made when it is first read."""

    @classmethod
    def of(cls, graph: FactorGraph, values: Mapping[str, np.ndarray]) -> Self:
        points = cls.__new__(cls)
        points.graph, points.values = observing(graph, {name: x[0] for name, x in values.items()}), values
        points.graph.rules = {}
        return points

    @cached_property
    def posteriors(self) -> list[Posterior]:
        if "_beliefs" in vars(self):
            return super().posteriors
        found, count = [], len(next(iter(self.values.values())))
        with using_threads():
            shared = Core(self.graph, changing=self.values) if count > 1 and not self._vary_transitions() else None
            for position in range(count):
                engine = shared or Core(self.graph_at(position))
                if shared and position:
                    shared.move_to({name: x[position] for name, x in self.values.items()})
                for block in engine.blocks:
                    engine.update(block)
                found.append(Posterior.of(engine))
        return found


class PointFit(Fit):
    """One of the refits, as a fit of the model in which the conditioned variables are observed."""

    _uncorrected = "it is one of many refits."

    def __init__(self, points: Points, position: int, log_evidence: float) -> None:
        self.log_evidence = log_evidence
        self.points, self._position, self.history = points, position, History(stop_reason="converged")

    @cached_property
    def graph(self) -> FactorGraph:  # type: ignore[override]
        return self.points.graph_at(self._position)

    @cached_property
    def _posterior(self) -> Posterior:
        return self.points.posteriors[self._position]
