"""Integrating over many spreads, with a number of refits that grows about as fast as their number.

Their prior is exact, and a `Surface` stands in for their evidence. That product is cheap to sample, and each round
refits at some of its draws. So the surface is fitted where the mass is, and its residuals are orthogonal to its
features: a marginal's error is that of as many independent draws as there were refits, times the residuals' sd.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ...errors import NumericalError
from ...families import Correlation, Gamma, Wishart
from ...graph.factor_graph import FactorGraph
from ...kernels.linalg import diagonal
from ...posterior.conditioned.coordinates import Space
from ...posterior.prediction.log_factors import LogFactor
from .choosing import FEW, SPREADS, Chosen, laid_out, precision_power
from .design import Design, integrate
from .importance import Proposal, evenly, outlying, representatives, sample, tempered
from .rivals import rival
from .surface import Surface

_DESIGNED = 4  # coordinates of spreads, up to which a design takes fewer refits
_THOROUGH = 100  # refits. A design that is unsure after so many has met a curved ridge.
_ROUNDS, _RETRIES = 12, 3  # the most, and those that follow if the last test fails
_ERROR, _USELESS = 0.02, 0.15  # of a marginal, in sds: at which the rounds stop, and over which they have failed
_DRAWS, _MOST_STEPS, _NEAR = 1200, 4, 0.7  # of the proposal in a round; and the power of its weights that ends them
_BATCH, _EACH, _BATCHES = 1200, 100, 8  # of the last sampler: its draws, more for each coordinate, and its most rounds
_CLOUD, _PARTS = 16_000, 64

LogDensity = Callable[[np.ndarray, bool], float]  # of a point, given whether to keep its refit


class _Density:
    """That of a space's points (n, d), as their prior and a `surface`, which is held under a `ceiling`."""

    def __init__(self, graph: FactorGraph, space: Space, start: np.ndarray, scales: np.ndarray) -> None:
        self._space, self._start, self._scales = space, start, scales
        self._variables = variables = [graph[x.name] for x in space.parts]
        own = (node for x in variables for node in graph.densities(x))
        self._priors = [LogFactor(x) for x in own if all(y.complete or y in variables for y in x.variables)]
        self._powers = {x.name: precision_power(x, graph) for x in variables if isinstance(x.family, Gamma)}
        self._precisions, self._sds = [x.name for x in variables if isinstance(x.family, Wishart)], dict[str, str]()
        for x in (x for x in variables if isinstance(x.family, Correlation)):
            beside = (y for node in graph.factors_of(x) for y in node.variables if y.name in self._powers)
            for sds in (y for y in beside if y.full_shape == x.full_shape[:-1]):
                self._sds[x.name] = sds.name
        spreads, sizes = {*self._powers, *self._precisions, *self._sds}, [x.size for x in space.parts]
        self._others = np.repeat([x.name not in spreads for x in space.parts], sizes)
        self.logs = np.repeat([x.positive.any() for x in space.parts], sizes)
        self.surface, self.ceiling = Surface(*self.inputs(start[None])), math.inf

    def log_prior(self, points: np.ndarray, values: dict[str, np.ndarray] | None = None) -> np.ndarray:
        own = dict(zip(self._variables, (values or self._space.values(points)).values()))
        return sum((x(own).reshape(len(points), -1).sum(1) for x in self._priors), self._space.log_jacobian(points))

    def inputs(
        self, points: np.ndarray, values: dict[str, np.ndarray] | None = None
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """The surface's."""
        values, count = values or self._space.values(points), len(points)
        variances = {name: values[name] ** -power for name, power in self._powers.items()}
        matrices = [np.linalg.inv(values[name]) for name in self._precisions]
        for name, own in self._sds.items():
            sds = np.sqrt(variances[own])
            matrices.append(values[name] * sds[..., None] * sds[..., None, :])
        if alone := [x.reshape(count, -1, 1, 1) for name, x in variances.items() if name not in self._sds.values()]:
            matrices.append(np.hstack(alone))
        others = ((points - self._start) / (2 * self._scales))[:, self._others].T
        return [np.ascontiguousarray(x.reshape(count, -1, *x.shape[-2:]).T) for x in matrices], others

    def __call__(self, points: np.ndarray) -> np.ndarray:
        try:
            values = self._space.values(points)
            logs = self.log_prior(points, values) + np.minimum(self.surface(*self.inputs(points, values)), self.ceiling)
        except np.linalg.LinAlgError:  # far out, a correlation rounds to 1
            return np.concatenate(list(map(self, np.array_split(points, 2)))) if len(points) > 1 else -np.r_[np.inf]
        return np.where(np.isfinite(logs), logs, -np.inf)

    def felt(self, points: np.ndarray) -> np.ndarray:
        """(n, d): the sds and correlations, with which the rest of the model moves more evenly than with their logs."""
        covariances, others = self.inputs(points)
        found = [others.T]
        for x in (x.T for x in covariances):
            sds, (rows, columns) = np.sqrt(diagonal(x)), np.tril_indices(x.shape[-1], -1)
            found += [sds, x[..., rows, columns] / sds[..., rows] / sds[..., columns]]
        return np.hstack([x.reshape(len(points), -1) for x in found])


class _Learner:
    """Keeps the `density`'s surface fitted to the refits so far, and a `proposal` near it."""

    def __init__(self, density: _Density, proposal: Proposal, rng: np.random.Generator) -> None:
        self._density, self.proposal, self._rng = density, proposal, rng
        self._points, self._logs = np.zeros((0, len(density.logs))), np.zeros(0)

    def _nearness(self, logs: np.ndarray) -> np.ndarray:
        """Near 1 where the mass is, and falling with the depth under it."""
        depths = np.maximum(np.quantile(self._logs, 0.7) - logs, 0) / (2 + math.sqrt(self._points.shape[1]))
        return 1 / (1 + depths**2)

    def add(self, points: np.ndarray, logs: np.ndarray) -> float:
        """Learns from more refits. Returns a marginal's error in sds, by how well they were predicted."""
        points, logs, density = points[np.isfinite(logs)], logs[np.isfinite(logs)], self._density
        is_first, new = not len(self._logs), slice(len(self._logs), None)
        self._points, self._logs = np.r_[self._points, points], np.r_[self._logs, logs]
        expected = self._logs if is_first else density(self._points)
        claimed = self._nearness(np.maximum(expected, self._logs))  # so that mass which was made up is refuted
        trust, evidences = claimed * self._nearness(self._logs), self._logs - density.log_prior(self._points)
        density.surface.fit(*density.inputs(self._points), evidences, trust)
        density.ceiling = evidences.max() + 1 + math.sqrt(points.shape[1]) / 2
        if is_first or not len(logs):
            return math.inf
        return math.sqrt(np.average((logs - expected[new]).clip(-8, 8) ** 2, weights=claimed[new] ** 2) / trust.sum())

    def follow(self) -> tuple[np.ndarray, np.ndarray]:
        """Moves the proposal toward the density. Returns its last draws, with their masses."""
        density, rng = self._density, self._rng
        for _ in range(_MOST_STEPS):
            draws = self.proposal.draw(_DRAWS, rng)
            masses, power = tempered(density(draws) - self.proposal.log_density(draws), _DRAWS / 8)
            self.proposal = Proposal.fitted(draws, masses, density.logs, rng)
            if power > _NEAR:
                break
        return draws, masses

    def next_points(self, count: int) -> np.ndarray:
        """They are wider than the density, and favour each coordinate's tails, where an interval ends."""
        draws, masses = self.follow()
        odds = 0.7 * (np.log(masses) + outlying(draws, masses)) + self._rng.gumbel(size=len(masses))
        return draws[np.argsort(odds)[-count:]]


def _by_surface(
    log_density: LogDensity, graph: FactorGraph, space: Space, starts: np.ndarray, scales: np.ndarray
) -> Design | None:
    rng, density = np.random.default_rng(0), _Density(graph, space, start := starts[0], scales)
    learner = _Learner(
        density, Proposal(np.ones(len(starts)), starts, np.array([np.diag(scales**2)] * len(starts))), rng
    )
    count, calls = 20 + 3 * len(start), 0
    points = np.r_[starts, learner.proposal.draw(3 * len(starts) * count // 2, rng)]
    for turn in range(1, _ROUNDS + _RETRIES + 1):
        error = learner.add(points, np.array([log_density(x, False) for x in points]))
        if turn >= _ROUNDS or (turn > 2 and error < _ERROR):
            learner.follow()
            found = sample(density, learner.proposal, density.logs, _BATCH + _EACH * len(start), rng, _BATCHES)
            parts = found.points[
                representatives(density.felt(found.points), found.masses, _PARTS, 1.5 / len(start), math.inf)
            ]
            logs, calls = np.array([log_density(x, True) for x in parts]), calls + _PARTS
            # The parts are a last test, since the longer search may have found mass that the surface made up.
            if (error := learner.add(parts, logs)) < 2 * _ERROR:
                break
        points = learner.next_points(count)
    if not (found.settled and error < _USELESS):
        return None
    kept, (rows, copies) = np.isfinite(logs), np.unique(evenly(found.masses, _CLOUD), return_counts=True)
    called, weights = calls - _PARTS + np.flatnonzero(kept), np.ones(kept.sum()) / kept.sum()
    return Design(called, parts[kept], weights, found.points[rows], copies / _CLOUD, found.log_totals[-1])


def explore(log_density: LogDensity, graph: FactorGraph, chosen: list[Chosen], each: int) -> Design | None:
    """Integrates over what is `chosen`: a few coordinates by a design of about so many points for `each`.

    The design's `kept` counts the calls whose refit was to be kept. None if no surface came near the refits.
    """
    space, (start, scales, longest) = Space([x.coordinates for x in chosen]), laid_out(chosen)
    are_spreads = all(x.name in graph and isinstance(graph[x.name].family, SPREADS) for x in space.parts)
    calls, design = [], None

    def counted(point: np.ndarray, keep: bool = True) -> float:
        calls.extend([point] * keep)
        return log_density(point, keep)

    def by_surface(starts: np.ndarray, scales: np.ndarray) -> Design | None:
        earlier = len(calls)
        with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError, NumericalError):
            if found := _by_surface(counted, graph, space, starts, scales):
                return replace(found, kept=found.kept + earlier)
        return None

    if len(start) <= (_DESIGNED if are_spreads else FEW):
        design = integrate(counted, start, scales, longest, each * len(start))
    if design is None or not (design.is_sure or not are_spreads or len(start) < 3 or len(calls) < _THOROUGH):
        design = by_surface(start[None], scales) or design
    if design and are_spreads and (other := rival(lambda x: counted(x, False), graph, space, design)) is not None:
        centre = design.masses @ design.cloud
        both = by_surface(np.array([centre, other]), np.sqrt(design.masses @ (design.cloud - centre) ** 2))
        design = both if both and both.log_total > design.log_total - 0.05 else design
    return design
