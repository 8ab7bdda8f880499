"""Moves out of a mixture's bad optima: split a component, merge several, or both; kept only if the ELBO rises."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from functools import partial
from itertools import combinations, islice

import numpy as np

from ...errors import NumericalError
from ...families.categorical import Discrete
from ...graph.nodes import Variable, sizes
from ...kernels.special import IMPOSSIBLE
from ...schedules import Cyclic
from ..engine import Engine
from ..run import Run
from ..settings import Settings
from ..starts.gates import Features, states_of
from .reassigning import followers, reassign
from .regrouping import ROUGH, THOROUGH, Grouping, Move, Rigour, strays
from .tuning import (
    MOST_STATES_MERGED_IN_PAIRS,
    MOST_STATES_TO_MOVE,
    MOST_SWAPS,
    PLAIN_ROWS,
    PLAIN_SHARE,
    SAME_OPTIMUM,
    SHAKEN_SHARES,
    TRIAL_SWEEPS,
)


class Doubt(IntEnum):
    """How many more starts must agree with the first."""

    NONE = 0  # each cluster looks like the Gaussian that the model takes it for
    USUAL = 1
    BLIND = 2  # mixed memberships, or a chain of categories, whose single elements say little about their states
    RUGGED = 3  # clusters have fewer elements than parameters, so each can bend to its own


class Mover:
    """Serves one run. With `in_pairs`, each merge of two states is judged alone, which is slower and ends elsewhere.

    After a look at the clusters, `doubt` says how far one start can be trusted.
    """

    def __init__(self, engine: Engine, settings: Settings, in_pairs: bool = False, patient: bool = False) -> None:
        self.engine, self.in_pairs, self.patient = engine, in_pairs, patient
        self.doubt = Doubt.USUAL
        self.settings = replace(settings, schedule=Cyclic(), callback=None, max_sweeps=TRIAL_SWEEPS)
        self._failed: set[tuple[Variable, frozenset[int], Rigour]] = set()

    def improve(self, rigour: Rigour, failures: int, pace: float = 0.0) -> bool:
        """Tries the moves that the features suggest, until `failures` fail. Returns whether any was kept.

        `pace` is what the run gains in a sweep without them, which a move must also make up for.
        """
        start, improved = self.engine.start, False
        self.doubt = Doubt.NONE if len(start.gates) == 1 and start.is_gaussian(*start.gates) else Doubt.USUAL
        with np.errstate(all="ignore"):
            for gate in (gate for gate in start.gates if states_of(gate) <= MOST_STATES_TO_MOVE):
                features = start.features_of(gate)
                if followers(self.engine, gate):
                    improved |= self._reassign(gate, pace)
                    features = start.completed_features(gate)
                if features is not None and features.labels is not None:
                    self.doubt = Doubt.BLIND
                if features is not None and features.groups is None and gate.missing is None:
                    labels, moves = self._suggestions(gate, features, rigour)
                    improved |= self._try_in_turn(gate, labels, moves, rigour, failures, pace)
        return improved

    def sees_gaussians(self) -> bool:
        """Whether the model is a Gaussian mixture, and enough rows show that its clusters are Gaussian."""
        start, (gate, *others) = self.engine.start, self.engine.start.gates
        if others or not start.is_gaussian(gate) or (features := start.features_of(gate)) is None:
            return False
        if len(features.rows) < PLAIN_ROWS or states_of(gate) > MOST_STATES_TO_MOVE:
            return False
        with np.errstate(all="ignore"):
            grouping = Grouping(features.compact, self._drawn(gate).ravel(), states_of(gate), ROUGH, self.engine.rng)
            return grouping.gaussian_share() > PLAIN_SHARE

    def sees_strays(self) -> bool:
        """Whether outliers take up states that clusters may need."""
        labels = ((self._drawn(gate, median=True), states_of(gate)) for gate in self.engine.start.gates)
        return any(strays(np.bincount(own.ravel(), minlength=states)) for own, states in labels)

    def _reassign(self, gate: Variable, pace: float) -> bool:
        target = self.engine.elbo() + SAME_OPTIMUM + pace

        def trial() -> bool:
            reassign(self.engine, gate)
            return self.engine.elbo() > target

        return self._kept(trial)

    def _suggestions(self, gate: Variable, features: Features, rigour: Rigour) -> tuple[np.ndarray, list[Move]]:
        """The gate's labels, flat, and the moves from them."""
        # A chain, or a table of categories, tells states apart in ways that Gaussians on the features cannot see.
        chained = gate in self.engine.folded.groups.chains
        plain = features.measured and not chained
        draws = [self._drawn(gate).ravel() for _ in range(1 if plain and rigour is ROUGH else 2)]
        labels = self._drawn(gate, median=True).ravel() if chained else draws[0]  # drawn steps switch too often
        grouping = Grouping(features.compact, labels, states_of(gate), rigour, self.engine.rng)
        parameters = self.engine.start.parameters(gate) * len(grouping.used) / states_of(gate)
        if plain and parameters > len(labels):
            self.doubt = Doubt.RUGGED
        elif chained and not features.measured:
            self.doubt = max(self.doubt, Doubt.BLIND)
        groups = grouping.groups() if plain and rigour is not THOROUGH else []
        pairs = grouping.confused(*draws) if len(draws) > 1 else []
        if rigour is THOROUGH or (rigour is not ROUGH and self.doubt is Doubt.RUGGED):
            pairs += grouping.neighbours()
        return labels, grouping.moves(groups, pairs, chained)

    def _try_in_turn(
        self, gate: Variable, labels: np.ndarray, moves: list[Move], rigour: Rigour, failures: int, pace: float
    ) -> bool:
        waiting, changed = moves[::-1], set[int]()
        while waiting and failures:
            move = waiting.pop()
            states, parts = move.states, move.parts()
            if not changed.isdisjoint(states):
                continue
            too_many = parts and self.in_pairs and len(states) < MOST_STATES_MERGED_IN_PAIRS
            if not too_many and (gate, states, rigour) not in self._failed:
                moved = move.relabelled(labels, states_of(gate))
                if self._try(gate, moved.reshape(sizes(gate.plates)), list(states), pace):
                    labels, changed = moved, changed | states
                    self._failed = {failed for failed in self._failed if failed[1].isdisjoint(states)}
                    continue
                self._failed.add((gate, states, rigour))
                failures -= 1
            if move.split is not None and move.split.worth > 1:
                self.doubt = max(self.doubt, Doubt.USUAL)
            waiting += parts
        return bool(changed)

    def shake(self, failures: int) -> bool:
        """Swaps the states of some elements at random, until that fails to help `failures` times in a row.

        In many dimensions a component bends to each of its own points, which then never leave it.
        """
        engine, improved = self.engine, False
        with np.errstate(all="ignore"):
            for gate in (gate for gate in engine.start.gates if gate.missing is None):
                failed, states = 0, list(range(states_of(gate)))
                for _ in range(10 * failures):
                    if failed == failures:
                        break
                    labels = self._drawn(gate, median=True)
                    chosen = engine.rng.random(labels.shape) < SHAKEN_SHARES[failed % len(SHAKEN_SHARES)]
                    swapped = engine.rng.permutation(np.ravel(labels)).reshape(labels.shape)
                    worked = self._try(gate, np.where(chosen, swapped, labels), states)
                    failed, improved = 0 if worked else failed + 1, improved or worked
        return improved

    def relabel(self) -> bool:
        """Where the states' priors differ, the same clusters may fit better under other labels."""
        engine, improved = self.engine, False
        with np.errstate(all="ignore"):
            for gate in (x for x in engine.start.gates if x.missing is None and not self._is_exchangeable(x)):
                states = np.arange(states_of(gate))
                sizes = np.bincount(self._drawn(gate, median=True).ravel(), minlength=len(states))
                by_size = np.argsort(-sizes, kind="stable")
                orders = [np.argsort(by_size)]
                for a, b in islice(combinations(by_size, 2), MOST_SWAPS):
                    orders.append(np.where(states == a, b, np.where(states == b, a, states)))
                for order in (order for order in orders if (order != states).any()):
                    improved |= self._try(gate, order[self._drawn(gate, median=True)], states.tolist())
        return improved

    def _is_exchangeable(self, gate: Variable) -> bool:
        labels, states, elbos = self._drawn(gate, median=True), states_of(gate), []

        def measure(shift: int) -> bool:
            self._apply(gate, (labels + shift) % states, list(range(states)))
            self.engine.start.settle(self._readers(gate))
            elbos.append(self.engine.elbo())
            return False

        for shift in (0, 1):
            self._kept(partial(measure, shift))
        return len(elbos) < 2 or IMPOSSIBLE < min(elbos) > max(elbos) - SAME_OPTIMUM

    def _drawn(self, gate: Variable, median: bool = False) -> np.ndarray:
        shape = gate.full_shape
        return self.engine.qfactor_of[gate].states_at(
            gate, np.full(shape, 0.5) if median else self.engine.rng.random(shape)
        )

    def _readers(self, gate: Variable) -> list[Variable]:
        qfactor_of = self.engine.qfactor_of
        continuous = (v for v in self.engine.start.latent if not isinstance(v.family, Discrete))
        return [variable for variable in continuous if qfactor_of[gate].source in qfactor_of[variable].heard]

    def _kept(self, trial: Callable[[], bool]) -> bool:
        """Runs a trial, and puts q back unless it succeeds; also after Ctrl-C."""
        before, kept = self.engine.state(), False
        try:
            with suppress(NumericalError):  # hard labels can leave a state nothing to be proper with
                kept = trial()
        finally:
            if not kept:
                self.engine.restore(before)
        return kept

    def _try(self, gate: Variable, labels: np.ndarray, touched: list[int], pace: float = 0.0) -> bool:
        target = self.engine.elbo() + SAME_OPTIMUM

        def trial() -> bool:
            self._apply(gate, labels, touched)
            return self._climbs(target, pace)

        return self._kept(trial)

    def _climbs(self, target: float, pace: float) -> bool:
        trial, reason = Run(self.engine, self.settings), None
        while not reason and not trial.is_hopeless(target):
            reason = trial.sweep()
            reached, target = trial.history.trace[-1], target + pace
            # The next move is judged against this one, so where sweeps are cheap it first runs its course.
            if reached > target and (not self.patient or reason or trial.is_hopeless(reached + 1)):
                return True
        return False

    def _apply(self, gate: Variable, labels: np.ndarray, touched: list[int]) -> None:
        engine, qfactors = self.engine, self.engine.qfactors
        # Hard labels blur the components that the move does not touch, so those keep their beliefs.
        own = {parent for density in engine.folded.densities(gate) for parent in density.parents}
        chosen = {engine.qfactor_of[v]: plate for v, plate in engine.start.gates[gate] if v not in own}
        kept = {qfactor: qfactor.snapshot() for qfactor, plate in chosen.items() if plate in qfactor.plates}
        qfactor = engine.qfactor_of[gate]
        engine.assign(qfactor, qfactor.with_states(gate, labels))
        engine.start.settle(self._readers(gate))
        for other, belief in kept.items() if engine.qfactors is qfactors else ():
            positions = np.indices(other.shape)[other.plates.index(chosen[other])]
            engine.assign(other, other.blend(belief, np.flatnonzero(~np.isin(positions, touched))))
