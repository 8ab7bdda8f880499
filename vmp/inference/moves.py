"""Moves out of a mixture's bad optima: split a component, merge two, or both; kept only if the ELBO rises."""

from dataclasses import replace

import numpy as np

from ..families.categorical import Discrete
from ..graph.nodes import Variable
from ..schedules import Cyclic
from .engine import Engine
from .regrouping import Move, candidate_moves
from .run import Run
from .settings import Settings

_TRIAL_SWEEPS = 30
_WORTHWHILE = 0.05  # nats; a smaller rise may be the same optimum, a little better converged


class Mover:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self.engine = engine
        self.settings = replace(settings, schedule=Cyclic(), callback=None, max_sweeps=_TRIAL_SWEEPS)

    def improve(self, failures: int, thorough: bool = False) -> bool:
        """Makes moves until `failures` in a row fail, or none is left to try. Returns whether any was kept."""
        engine, improved = self.engine, False
        with np.errstate(all="ignore"):
            for gate in engine.start.gates:
                features = engine.start.features_of(gate)
                while features is not None and features.groups is None and gate.missing is None:
                    labels = engine.program.site_of[gate].likeliest()
                    moves = candidate_moves(features.rows, labels.ravel(), gate.family.states, thorough)  # type: ignore
                    if not any(self._try(gate, move, labels, features.rows) for move in moves[:failures]):
                        break
                    improved = True
        return improved

    def _try(self, gate: Variable, move: Move, labels: np.ndarray, rows: np.ndarray) -> bool:
        engine = self.engine
        before, target = engine.state(), engine.elbo() + _WORTHWHILE
        try:
            self._apply(gate, move, move.relabelled(labels.ravel(), rows).reshape(labels.shape))
            trial, reason = Run(engine, self.settings), None
            while not reason and not trial.is_hopeless(target):
                reason = trial.sweep()
                if trial.history.trace[-1] > target:
                    return True
        except KeyboardInterrupt:
            engine.restore(before)
            raise
        engine.restore(before)
        return False

    def _apply(self, gate: Variable, move: Move, labels: np.ndarray) -> None:
        engine, program = self.engine, self.engine.program
        # Hard labels blur the components that the move does not touch, so those keep their beliefs.
        own = {parent for density in program.graph.densities(gate) for parent in density.parents}
        chosen = {program.site_of[v]: plate for v, plate in engine.start.gates[gate] if v not in own}
        kept = {site: site.snapshot() for site, plate in chosen.items() if plate in site.plates}
        site = program.site_of[gate]
        engine.assign(site, site.from_states(labels))
        others = [v for v in engine.start.latent if not isinstance(v.family, Discrete)]
        engine.start.settle(v for v in others if site.source in program.site_of[v].heard)
        for other, belief in kept.items() if engine.program is program else ():
            positions = np.indices(other.shape)[other.plates.index(chosen[other])]
            engine.assign(other, other.blend(belief, np.flatnonzero(~np.isin(positions, move.states))))
