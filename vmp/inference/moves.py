"""Moves out of a mixture's bad optima: split a component, merge two, or both; kept only if the ELBO rises."""

from dataclasses import replace

import numpy as np

from ..families.categorical import Discrete
from ..graph.nodes import Variable
from ..schedules import Cyclic
from .engine import Engine
from .regrouping import candidate_moves
from .run import Run
from .settings import Settings

_TRIAL_SWEEPS = 30
_SHAKEN = (0.2, 0.05, 0.5)  # shares of the elements
_WORTHWHILE = 0.05  # nats; a smaller rise may be the same optimum, a little better converged


class Mover:
    def __init__(self, engine: Engine, settings: Settings, patient: bool = False) -> None:
        self.engine, self.patient = engine, patient
        self.settings = replace(settings, schedule=Cyclic(), callback=None, max_sweeps=_TRIAL_SWEEPS)

    def improve(self, failures: int, thorough: bool = False, pace: float = 0.0) -> bool:
        """Makes moves until `failures` in a row fail, or none is left to try. Returns whether any was kept.

        `pace` is what the run gains in a sweep without them, which a move must also make up for.
        """
        engine, improved = self.engine, False
        with np.errstate(all="ignore"):
            for gate in engine.start.gates:
                assert isinstance(gate.family, Discrete)
                features = engine.start.features_of(gate)
                if features is None or features.groups is not None or gate.missing is not None:
                    continue
                # Bounded, because on a long slope every trial's own sweeps make it look like a success.
                for _ in range(2 * gate.family.states):
                    labels = engine.program.site_of[gate].likeliest()
                    moves = candidate_moves(
                        features.rows, labels.ravel(), gate.family.states, thorough, settled=pace < _WORTHWHILE
                    )
                    trials = ((x.relabelled(labels.ravel(), features.rows), x.states) for x in moves[:failures])
                    if not any(self._try(gate, x.reshape(labels.shape), y, pace) for x, y in trials):
                        break
                    improved = True
        return improved

    def shake(self, failures: int) -> bool:
        """Swaps the states of some elements at random, until that fails to help `failures` times in a row.

        In many dimensions a component bends to each of its own points, which then never leave it.
        """
        engine, improved = self.engine, False
        with np.errstate(all="ignore"):
            for gate in (gate for gate in engine.start.gates if gate.missing is None):
                failed, states = 0, list(range(gate.family.states))  # type: ignore[attr-defined]
                for _ in range(10 * failures):
                    if failed == failures:
                        break
                    labels = engine.program.site_of[gate].likeliest()
                    chosen = engine.rng.random(labels.shape) < _SHAKEN[failed % len(_SHAKEN)]
                    swapped = engine.rng.permutation(np.ravel(labels)).reshape(labels.shape)
                    worked = self._try(gate, np.where(chosen, swapped, labels), states)
                    failed, improved = 0 if worked else failed + 1, improved or worked
        return improved

    def _readers(self, gate: Variable) -> list[Variable]:
        site_of = self.engine.program.site_of
        continuous = (v for v in self.engine.start.latent if not isinstance(v.family, Discrete))
        return [variable for variable in continuous if site_of[gate].source in site_of[variable].heard]

    def _try(self, gate: Variable, labels: np.ndarray, touched: list[int], pace: float = 0.0) -> bool:
        engine = self.engine
        before, target = engine.state(), engine.elbo() + _WORTHWHILE
        try:
            self._apply(gate, labels, touched)
            trial, reason = Run(engine, self.settings), None
            while not reason and not trial.is_hopeless(target):
                reason = trial.sweep()
                reached, target = trial.history.trace[-1], target + pace
                # The next move is judged against this one, so where sweeps are cheap it first runs its course.
                if reached > target and (not self.patient or reason or trial.is_hopeless(reached + 1)):
                    return True
        except KeyboardInterrupt:
            engine.restore(before)
            raise
        engine.restore(before)
        return False

    def _apply(self, gate: Variable, labels: np.ndarray, touched: list[int]) -> None:
        engine, program = self.engine, self.engine.program
        # Hard labels blur the components that the move does not touch, so those keep their beliefs.
        own = {parent for density in program.graph.densities(gate) for parent in density.parents}
        chosen = {program.site_of[v]: plate for v, plate in engine.start.gates[gate] if v not in own}
        kept = {site: site.snapshot() for site, plate in chosen.items() if plate in site.plates}
        site = program.site_of[gate]
        engine.assign(site, site.from_states(labels))
        engine.start.settle(self._readers(gate))
        for other, belief in kept.items() if engine.program is program else ():
            positions = np.indices(other.shape)[other.plates.index(chosen[other])]
            engine.assign(other, other.blend(belief, np.flatnonzero(~np.isin(positions, touched))))
