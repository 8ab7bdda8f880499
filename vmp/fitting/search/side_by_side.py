"""The search of a mixture or a hidden Markov model: many starts and moves at once, on a sample if the data is large."""

import math
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from ...engine.replicas.form import Form, share_origins, suits
from ...engine.replicas.passes import Sample
from ...engine.replicas.sweeping import Replicas, hand_over
from ...graph.plates import Plate
from ..engine import Engine
from ..starts.gates import Features
from . import tuning as T
from .mutations import Mutator
from .population import Population


class Outcome(NamedTuple):
    """What came of one start: the nats by which it is `behind` the best, as far as its sample shows."""

    behind: float
    sweeps: int
    settled: bool


class Exploration(NamedTuple):
    """The `outcomes`, the best first, and the `margin` within which they are one. A `thorough` one needs no moves."""

    outcomes: list[Outcome]
    margin: float
    thorough: bool


def _stretches(plate: Plate, size: int, rng: np.random.Generator) -> Sample:
    """Evenly spread runs of a chain's steps, each as a sequence of its own."""
    count = max(size // T.STRETCH, 1)
    firsts = (np.arange(count) + rng.random()) * (plate.size / count - T.STRETCH / count)
    rows = np.unique(np.add.outer(firsts.astype(np.intp), np.arange(T.STRETCH)).clip(max=plate.size - 1))
    breaks = (np.diff(rows, prepend=-2) > 1) | np.isin(rows, plate.starts)
    return Sample(rows, np.ones(len(rows)), np.flatnonzero(breaks))


def _weighted_rows(plate: Plate, remoteness: np.ndarray, size: int, rng: np.random.Generator) -> Sample:
    """Half the sample goes to rows by their squared distance from the centre, so that rare ones are in it.

    This is a lightweight coreset (Bachem, Lucic and Krause, 2018).
    """
    counts = plate.copies
    chances = counts * (1 + remoteness / (counts @ remoteness / counts.sum() + 1e-300))
    chances = np.minimum(size * chances / chances.sum(), 1)
    rows = np.flatnonzero(rng.random(plate.size) < chances)
    return Sample(rows, counts[rows] / chances[rows], excess=counts[rows] * (1 / chances[rows] - 1))


def _remoteness(rows: np.ndarray) -> np.ndarray:
    """Squared Mahalanobis distances (N,), by the covariance of some of the rows."""
    some = rows[:: 1 + len(rows) // 4000]
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(some.T)))
    white = rows @ (axes / np.sqrt(np.maximum(variances, 1e-10 * variances[-1] + 1e-300)))
    return np.minimum(np.einsum("nd,nd->n", white, white), T.REMOTEST * rows.shape[1])


class _Stage:
    """A `population` on about `size` elements, each unit of whose weight stands for `scale` of them."""

    def __init__(self, form: Form, features: Features, labels: np.ndarray, size: int, places: int) -> None:
        plate, rng = form.gate.plates[0], form.engine.rng
        if size >= plate.size:
            sample = Sample(np.arange(plate.size), plate.copies, plate.starts[:-1])
        elif form.is_chain:
            sample = _stretches(plate, size, rng)
        else:
            sample = _weighted_rows(plate, _remoteness(features.compact), size, rng)
        replicas, weight = Replicas(form, places, sample), float(sample.weights.sum())
        self.margin, self.scale = max(T.LEAST_MARGIN, T.MARGIN * weight), float(plate.copies.sum()) / weight
        self.given = 1.0 * (labels[sample.rows] == np.arange(form.states)[:, None])
        self.swaps = swaps = not replicas.are_exchangeable(self.given)
        seen = Features(features.rows[sample.rows], features.measured)
        self.mutator = Mutator(seen, form.states, form.is_chain, swaps, min(_pliancy(form, size), 1), rng)
        self.population = Population(replicas, self.mutator, self.margin, rng)

    def evolve(self, starts: int, patience: float, most_sweeps: int) -> None:
        self.population.evolve(islice(chain([self.given], self.mutator.starts()), starts), patience, most_sweeps)


def _pliancy(form: Form, size: int) -> float:
    """How far components can bend to their own elements, among so many. From 1 up, optima multiply."""
    return min(T.ROWS_FOR_A_PARAMETER * form.states * form.width / size, T.MOST_PLIANT)


def _work(form: Form, size: int) -> float:
    """Roughly the nanoseconds of one replica's sweep of so many elements."""
    each = form.width / 16 + 3 + form.is_chain * form.states / 4 + len(form.pairs) * size / 10
    return form.states * (size * each + T.PARAMETER_WORK * form.width)


def _sample_size(form: Form) -> int:
    size = form.gate.plates[0].size
    wanted = max(T.SAMPLE, T.ROWS_FOR_A_STATE * form.states, math.isqrt(T.SAMPLE * size) // T.THINNING)
    return size if form.pairs or size < 1.5 * wanted else min(wanted, T.LARGEST_SAMPLE)


def explore(engine: Engine, starts: int | None, moves: bool, most_sweeps: int) -> Exploration | None:
    """Takes a started engine to the best optimum that is found. None, and no change, if the model does not suit."""
    if len(engine.start.gates) != 1:
        return None
    (gate,) = engine.start.gates
    if not suits(engine, gate) or (features := engine.start.features_of(gate)) is None or features.groups is not None:
        return None
    share_origins(engine)
    form = Form(engine, gate)
    size = _sample_size(form)
    if not form.has_common_features or (_work(form, size) > T.MOST_WORK and not form.pairs):
        return None
    labels, length = engine.qfactor_of[gate].states_at(gate, np.full(gate.plates[0].size, 0.5)), gate.plates[0].size
    staged = partial(_Stage, form, features, labels)
    stage = staged(size, T.PLACES)
    if form.is_chain and stage.swaps and size < length:  # its stretches may not be free to begin in any state
        if _work(form, size := length) > T.MOST_WORK:
            return None
        stage = staged(size, T.PLACES)
    count = starts or T.STARTS
    effort = max(count / T.STARTS, 1) * max(_pliancy(form, size), 1)
    patience = moves * T.PATIENCE * min(form.states, T.THOROUGH_STATES) * effort
    patience *= max(min(T.FEW_ELEMENTS / length, 1), 0.5) if size == length else 0.7
    affordable = (T.BUDGET + T.BUDGET_SWEEPS * _work(form, length)) / (T.PLACES * _work(form, size))
    most_sweeps = min(most_sweeps, int(np.clip(affordable, T.LONGEST, T.MOST_SWEEPS) * effort))
    stages = [stage]
    try:
        stage.evolve(count, patience, most_sweeps)
        # One population soon settles on one kind of optimum, and beside a very large run others cost little.
        for _ in range(
            min(length // (T.ISLAND * size), T.MOST_ISLANDS - 1) if moves and stage.population.agreeing < 2 else 0
        ):
            stages.append(staged(size, T.PLACES))
            stages[-1].evolve(count, patience, most_sweeps)
        carried = [x.best for each in stages for x in each.population.ranked(max(T.CARRIED // len(stages), 2))]
        if size < length and carried:
            stages.append(staged(T.GROWTH * size, len(carried)))
            stages[-1].population.adopt(carried)
            stages[-1].evolve(0, T.LATE_PATIENCE * patience, min(most_sweeps, T.LATE_SWEEPS))
    finally:  # also after Ctrl-C
        if leaders := stages[-1].population.leaders or stage.population.leaders:
            hand_over(form, leaders[0].best)
    if not leaders:
        return None
    lines = sorted(stage.population.starts, key=lambda line: -line.elbo)
    best = max(line.elbo for line in stage.population.lines)
    outcomes = [Outcome(stage.scale * (best - line.elbo), line.sweeps, line.settled) for line in lines]
    thorough = T.GROWTH * size >= length and form.states <= T.THOROUGH_STATES
    return Exploration(outcomes, T.ALIKE * stage.scale * stage.margin, thorough)
