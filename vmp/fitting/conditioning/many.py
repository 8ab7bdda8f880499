"""Integrating over many spreads, with a number of refits that grows about as fast as their number.

Their prior is exact, and a surface stands in for their evidence. That product is cheap to sample, and each round
refits at some of its draws. So the surface is fitted where the mass is, and its residuals are orthogonal to its
features: a marginal's error is that of as many independent draws as there were refits, times the residuals' sd.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ...errors import NumericalError
from ...kernels.special import softmax
from ...posterior.conditioned.coordinates import Space
from ..fit import Fit
from .choosing import FEW, SPREADS, Chosen, laid_out, log_spreads
from .design import Design, integrate
from .importance import Proposal, evenly, outlying, representatives, sample, tempered
from .rivals import rival
from .stand_in import StandIn

_DESIGNED = 4  # coordinates of spreads, up to which a design takes fewer refits
_THOROUGH = 100  # refits. A design that is unsure after so many has met a curved ridge.
_ROUNDS, _RETRIES = 16, 3  # the most, and those that follow if the last test fails
_ERROR, _USELESS = 0.02, 0.15  # of a marginal, in sds: at which the rounds stop, and over which they have failed
_DRAWS, _MOST_STEPS, _NEAR = 1200, 4, 0.7  # of the proposal in a round; and the power of its weights that ends them
_BATCH, _EACH, _BATCHES = 1200, 100, 8  # of the last sampler: its draws, more for each coordinate, and its most rounds
_CLOUD, _PARTS = 16_000, 64

LogDensity = Callable[[np.ndarray, bool], float]  # of a point, given whether to keep its refit


class _Learner:
    """Keeps the `density`'s surface fitted to the refits so far, and a `proposal` near it."""

    def __init__(self, density: StandIn, rng: np.random.Generator) -> None:
        self._density, self.proposal, self._rng = density, density.first, rng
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
        trust, (priors, covariances, others) = claimed * self._nearness(self._logs), density.parted(self._points)
        density.surface.fit(covariances, others, evidences := self._logs - priors, trust)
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
        odds = 0.45 * np.log(masses) + 0.7 * outlying(draws, masses) + self._rng.gumbel(size=len(masses))
        return draws[np.argsort(odds)[-count:]]


def _by_surface(
    log_density: LogDensity, fit: Fit, space: Space, starts: np.ndarray, scales: np.ndarray
) -> Design | None:
    learner = _Learner(density := StandIn(fit, space, starts, scales, rng := np.random.default_rng(0)), rng)
    size, calls = len(density.logs), 0

    def refitted(points: np.ndarray, keep: bool) -> np.ndarray:
        coordinates, logs = density.in_space(points)
        return logs + [log_density(x, keep) for x in coordinates]

    points = np.r_[density.starts, density.first.draw(3 * len(starts) * (count := 20 + 3 * size) // 2, rng)]
    for turn in range(1, _ROUNDS + _RETRIES + 1):
        error = learner.add(points, refitted(points, False))
        if turn >= _ROUNDS or (turn > 2 and error < _ERROR):
            learner.follow()
            cloud, masses, totals, settled = sample(
                density, learner.proposal, density.logs, _BATCH + _EACH * size, rng, _BATCHES
            )
            parts = cloud[representatives(density.felt(cloud), masses, _PARTS, 1.5 / size, math.inf)]
            logs, calls, before = refitted(parts, True), calls + _PARTS, density(cloud)
            # The parts are a last test, since the longer search may have found mass that the surface made up.
            if (error := learner.add(parts, logs)) < 2 * _ERROR:
                break
        points = learner.next_points(count)
    if not (settled and error < _USELESS):
        return None
    masses, gain = softmax(np.log(masses) + (density(cloud) - before).clip(-2, 2))  # for what that test taught it
    kept, (rows, copies) = np.flatnonzero(np.isfinite(logs)), np.unique(evenly(masses, _CLOUD), return_counts=True)
    parts, cloud = (density.in_space(x)[0] for x in (parts[kept], cloud[rows]))
    weights = np.ones(len(kept)) / len(kept)
    return Design(calls - _PARTS + kept, parts, weights, cloud, copies / _CLOUD, totals[-1] + float(gain[0]))


def explore(log_density: LogDensity, fit: Fit, chosen: list[Chosen], each: int) -> Design | None:
    """Integrates over what is `chosen`: a few coordinates by a design of about so many points for `each`.

    The design's `kept` counts the calls whose refit was to be kept. None if no surface came near the refits.
    """
    graph, space, (start, scales, longest) = fit.graph, Space([x.coordinates for x in chosen]), laid_out(chosen)
    others = {x.name for x in space.parts if not (x.name in graph and isinstance(graph[x.name].family, SPREADS))}
    are_spreads = others <= {x.name for _, read in log_spreads(graph).values() for x in read}
    calls, design = [], None

    def counted(point: np.ndarray, keep: bool = True) -> float:
        calls.extend([point] * keep)
        return log_density(point, keep)

    def by_surface(starts: np.ndarray, scales: np.ndarray) -> Design | None:
        earlier = len(calls)
        with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError, NumericalError):
            if found := _by_surface(counted, fit, space, starts, scales):
                return replace(found, kept=found.kept + earlier)
        return None

    def by_design() -> Design | None:
        earlier, found = len(calls), integrate(counted, start, scales, longest, each * len(start))
        return replace(found, kept=found.kept + earlier)

    if len(start) <= (_DESIGNED if are_spreads else FEW):
        design = by_design()
    if design is None or not (design.is_sure or not are_spreads or len(start) < 3 or len(calls) < _THOROUGH):
        design = by_surface(start[None], scales) or design or (by_design() if len(start) <= FEW else None)
    if design and not others and (other := rival(lambda x: counted(x, False), graph, space, design)) is not None:
        centre = design.masses @ design.cloud
        both = by_surface(np.array([centre, other]), np.sqrt(design.masses @ (design.cloud - centre) ** 2))
        design = both if both and both.log_total > design.log_total - 0.05 else design
    return design
