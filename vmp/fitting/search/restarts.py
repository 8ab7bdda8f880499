"""Running an engine to its best optimum: restarts, and moves between sweeps."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass

from ...engine.core import State
from ...engine.states import are_coupled, discrete_qfactors, possible_states, sure_of
from ...errors import ConvergenceWarning, ModelError, NumericalError
from ...families import Gaussian
from ...graph.expressions import Opaque
from ...kernels.special import IMPOSSIBLE
from ..engine import Engine
from ..fit import Fit
from ..history import Restart
from ..progress import Progress
from ..run import Run
from ..settings import Settings
from ..starts.dispersal import disperse
from ..stopping import entangled
from .annealing import anneal
from .moves import Doubt, Mover
from .regrouping import FINE, ROUGH, THOROUGH
from .side_by_side import Exploration, explore
from .tuning import (
    CHEAP_BLOCKS,
    CHEAP_NUMBERS,
    CHEAP_PRODUCTS,
    DRAWS,
    FEW_INPUTS,
    POLISHING_ROUNDS,
    SAME_OPTIMUM,
    SETTLED_PACE,
    STARTS_OF_BLACK_BOX,
    STARTS_OF_CHEAP_MIXTURE,
    STARTS_OF_DEAR_MIXTURE,
    STARTS_OF_OTHER_CHEAP_MODEL,
    SWEEPS_BEFORE_MOVES,
    TRIAL_SWEEPS,
)


def _is_cheap(engine: Engine) -> bool:
    """Whether a sweep takes no more than a few milliseconds, judged by sizes so that the answer repeats."""
    start = engine.start
    numbers = sum(qfactor.weight * getattr(qfactor.variables[0].family, "states", 1) for qfactor in engine.qfactors)
    numbers += sum(getattr(variable.observed, "nnz", 0) for variable in engine.folded.variables)
    products = sum(engine.qfactor_of[gate].weight * start.parameters(gate) for gate in start.gates)
    return (
        numbers < CHEAP_NUMBERS
        and products < CHEAP_PRODUCTS
        and len(engine.blocks) < CHEAP_BLOCKS
        and len(engine.folded.groups.chains) < 2
    )


def black_box_inputs(engine: Engine) -> int:
    """How many latent numbers are read by densities that may be of any shape."""
    boxes = (x for x in engine.folded.factors if x.out is None and isinstance(x.log_density(), Opaque))
    inputs = {x for node in boxes for x in node.variables if x in engine.qfactor_of}
    return sum(x.weight for x in {engine.qfactor_of[x] for x in inputs if isinstance(x.family, Gaussian)})


@dataclass
class _Ending:
    run: Run
    state: State
    elbo: float
    reason: str


class _Search:
    def __init__(
        self, engine: Engine, settings: Settings, rescue: Callable[[Fit], Fit | None], patience: float
    ) -> None:
        self.engine, self.settings, self.progress = engine, settings, Progress(settings.progress)
        self._rescue, self._patience = rescue, patience
        self.rescued: Fit | None = None
        self.endings: list[_Ending] = []
        self.run: Run | None = None
        self.failures = 0  # starts that overflowed
        self.explored: Exploration | None = None
        moves = settings.tol > 0 if settings.moves is None else settings.moves
        self.moves, self.doubt = moves and engine.monotone and bool(engine.start.gates), Doubt.USUAL
        if settings.moves and not engine.monotone:
            raise ModelError('moves are judged by the ELBO, which stored messages do not climb. Pass rule="vmp".')
        self.cheap = _is_cheap(engine)

    def _budget(self) -> tuple[int, int]:
        """The most starts, and how many that reach the best optimum are enough."""
        settings, start = self.settings, self.engine.start
        if settings.restarts is not None:
            return settings.restarts, settings.restarts
        if settings.tol == 0 or start.was_given:
            return 1, 1
        if not start.has_many_optima:
            return STARTS_OF_BLACK_BOX if self.cheap and 0 < black_box_inputs(self.engine) <= FEW_INPUTS else (1, 1)
        topics = any(map(start.is_pooled, start.gates))
        if topics and not self.engine.monotone:  # under the collapsed rule, all starts end alike
            return 1, 1
        if (start.gates or start.switches or start.rates) and not topics:  # no two starts of a topic model end alike
            return STARTS_OF_CHEAP_MIXTURE if self.cheap else STARTS_OF_DEAR_MIXTURE
        return STARTS_OF_OTHER_CHEAP_MODEL if self.cheap and not start.is_spectral else (1, 1)

    def _finish(self, run: Run, rival: float = -math.inf) -> str:
        """Sweeps until the run ends, or until it is plain that it will not beat `rival`."""
        self.run, trace, settings = run, run.history.trace, self.settings
        mover = Mover(self.engine, settings, in_pairs=len(self.endings) % 2 == 1) if self.moves else None
        # The sweep for the next look at the clusters, and the ELBO at the last fine one.
        due, examined = len(trace) + SWEEPS_BEFORE_MOVES, -math.inf
        reason = "max_sweeps" if len(trace) >= settings.max_sweeps else None
        while not reason:
            reason = run.sweep()
            self.progress.sweep(trace[-1], len(self.endings))
            if reason == "callback" or len(trace) >= settings.max_sweeps:
                break
            if not reason and len(trace) == self._patience and not self.endings:
                self.rescued = self._rescue(self.engine.posterior(run.history))
            if self.rescued:
                return "max_sweeps"
            # One that has passed its rival shows that the rival stopped short, as at a saddle, so it goes on.
            repeats = -SAME_OPTIMUM < trace[-1] - rival < SAME_OPTIMUM / 10
            if settings.restarts is None and repeats and run.pace < SAME_OPTIMUM / 5:
                return reason or "repeated"
            stalled = reason is not None or run.is_hopeless(rival - SAME_OPTIMUM)
            settled = stalled or run.pace < SETTLED_PACE
            early = len(trace) >= due or (settled and examined == -math.inf)
            looks = trace[-1] > examined + 1 and (
                stalled or (early and len(trace) > TRIAL_SWEEPS * bool(self.explored))
            )
            if mover is not None and looks and not run.holds_a_block:
                due, examined = 2 * len(trace), trace[-1] if settled else examined
                if mover.improve(FINE if settled else ROUGH, failures=2, pace=0.0 if reason else run.pace):
                    run.resume()
                    due, examined, reason = len(trace) + SWEEPS_BEFORE_MOVES, -math.inf, None
                    continue
                self.doubt = mover.doubt
            reason = reason or ("dropped" if stalled else None)
        assert reason is not None
        return reason

    def _end(self, run: Run, reason: str) -> _Ending:
        return _Ending(run, self.engine.state(), self.engine.log_evidence(), reason)

    @property
    def best(self) -> _Ending:
        return max(self.endings, key=lambda ending: ending.elbo + SAME_OPTIMUM * (ending.reason == "converged"))

    def _run(self, cold: bool = False, rival: float = -math.inf) -> None:
        """From where the engine stands."""
        run = Run(self.engine, self.settings, cold)
        self.endings.append(self._end(run, self._finish(run, rival)))

    def _side_by_side(self) -> bool:
        """Where the model allows, its starts and moves are made all at once, and the run goes on from the best."""
        engine, settings = self.engine, self.settings
        if self._budget()[0] == 1 or engine.start.was_given or settings.anneal or settings.max_sweeps < TRIAL_SWEEPS:
            return False
        if settings.restarts is None and self.moves and Mover(engine, settings).sees_gaussians():
            self._run(cold=True)  # moves that are judged by the clusters' shapes are then all it takes
            if self._is_sure() or self.endings[-1].reason == "callback":
                return True
            self.run = None
        if (found := explore(engine, settings.restarts, self.moves, settings.max_sweeps)) is None:
            return False
        self.explored = found
        self.moves = self.moves and (not found.thorough or Mover(engine, settings).sees_strays())
        self._run()
        self.endings = [self.best]  # the search began with the earlier one, and lists it
        return True

    def _start(self, attempt: int) -> None:
        engine, self.run = self.engine, None
        if attempt:
            engine.start.begin(attempt=attempt)
            if not engine.start.has_many_optima or black_box_inputs(engine):
                disperse(engine, DRAWS[self.cheap])
        if self.settings.anneal:
            anneal(engine, self.settings.anneal)

    def _restarts(self) -> None:
        most, enough = self._budget()
        for attempt in range(len(self.endings), most):
            try:
                self._start(attempt)
                self._run(not self.engine.start.was_given, self.best.elbo if attempt else -math.inf)
            except NumericalError:
                if not attempt:
                    raise
                self.failures, self.run = self.failures + 1, None  # a later start may be an absurd one
            hits = sum(ending.elbo >= self.best.elbo - SAME_OPTIMUM for ending in self.endings)
            sure = self.settings.restarts is None and self.engine.start.has_many_optima and self._is_sure()
            if hits >= enough or sure or self.endings[-1].reason == "callback":
                break

    def _escape_zeros(self) -> None:
        """Where q keeps coupled states apart, every start may be stuck in states that a factor forbids."""
        engine, qfactors = self.engine, discrete_qfactors(self.engine.qfactors)
        stuck = self.best.elbo < IMPOSSIBLE and self.endings[-1].reason != "callback" and are_coupled(qfactors)
        if stuck and all(x.at_hand for x in qfactors) and (states := possible_states(engine)) is not None:
            self.run = None
            for qfactor in qfactors:
                engine.assign(qfactor, sure_of(qfactor, states))
            self._run()

    def _is_sure(self) -> bool:
        return len(self.endings) > self.doubt and all(x.elbo >= self.best.elbo - SAME_OPTIMUM for x in self.endings)

    def _polish(self) -> None:
        """Where sweeps are cheap and the best optimum is in doubt, the best run tries every move.

        It tries other labels in any case, since starts that agree may all have named the clusters alike.
        """
        best = self.best
        stopped = self.endings[-1].reason == "callback" or len(best.run.history.trace) >= self.settings.max_sweeps
        if self.moves and self.cheap and not stopped:
            self.engine.restore(best.state)
            self.run = best.run
            improved, mover = False, Mover(self.engine, self.settings, patient=True)
            labelled = not self.engine.start.was_given and not best.run.holds_a_block
            for _ in range(POLISHING_ROUNDS):
                moved = not self._is_sure() and mover.improve(THOROUGH, failures=8) | mover.shake(failures=3)
                if not (labelled and mover.relabel()) | moved:
                    break
                improved = True
            if improved:
                best.run.resume()
                self.endings[self.endings.index(best)] = self._end(best.run, self._finish(best.run))

    def fit(self) -> Fit:
        try:
            if not self._side_by_side():
                self._restarts()
                self._escape_zeros()
                self._polish()
            stop = "callback" if self.endings[-1].reason == "callback" else self.best.reason
        except KeyboardInterrupt:
            stop = "interrupted"
            if self.run is not None or not self.endings:
                self.endings.append(self._end(self.run or Run(self.engine, self.settings), stop))
        finally:
            self.progress.close()
        best = self.best
        self.engine.restore(best.state)
        if stop != "interrupted":
            self.engine.require_possible(best.elbo)
        best.run.history.stop_reason, best.run.history.restarts = stop, self._table()
        return self.engine.posterior(best.run.history)

    def remedy(self) -> str:
        """For a run that did not converge."""
        if block := self.best.run.stopping.unsettled:
            return f"The schedule is leaving {block!r} behind."
        remedy = "Raise max_sweeps, or go on with init=fit."
        if self.settings.tol > 0 and not self.engine.start.has_many_optima and (pair := entangled(self.engine)):
            remedy += (
                f" Gaussians that depend strongly on each other, as {pair[0]!r} and {pair[1]!r} may, move slowly: "
                "give them one q with g.joint, or centre the covariates."
            )
        return remedy

    def _table(self) -> tuple[Restart, ...]:
        starts, alike = [Restart(x.elbo, len(x.run.history.trace), x.reason) for x in self.endings], SAME_OPTIMUM
        starts += [Restart(-math.inf, 0, "dropped")] * self.failures
        if self.explored is not None:
            alike = self.explored.margin
            for behind, sweeps, settled in self.explored.outcomes[1:]:
                reason = "repeated" if behind < alike else "converged" if settled else "dropped"
                starts.append(Restart(starts[0].elbo - behind, sweeps, reason))
        optima: list[float] = []
        for elbo in sorted((x.elbo for x in starts if x.stop_reason == "converged"), reverse=True):
            if not optima or elbo < optima[-1] - alike:
                optima.append(elbo)
        return tuple(
            x._replace(optimum=sum(optimum - alike > x.elbo for optimum in optima))
            if x.stop_reason in ("converged", "repeated")
            else x
            for x in starts
        )


def search(
    engine: Engine, settings: Settings, rescue: Callable[[Fit], Fit | None] = lambda _: None, patience: float = math.inf
) -> Fit:
    """`rescue` may find a posterior in place of a run that cannot settle, or has not in `patience` sweeps."""
    searcher = _Search(engine, settings, rescue, patience)
    fit = searcher.fit()
    if fit.stop_reason in ("oscillating", "max_sweeps") and (rescued := searcher.rescued or rescue(fit)):
        return rescued
    if fit.stop_reason == "interrupted":
        warnings.warn("the run was interrupted; the fit holds its last posterior.", ConvergenceWarning, stacklevel=3)
    elif fit.stop_reason == "oscillating" and engine.monotone:
        warnings.warn(
            f"the simultaneous updates oscillate: after {fit.sweeps} sweeps {searcher.best.run.stopping.restless!r} "
            "still swings to and fro, and the fit is no fixed point. Give Together a smaller step.",
            ConvergenceWarning,
            stacklevel=3,
        )
    elif fit.stop_reason == "oscillating":
        warnings.warn(
            f"the messages oscillate: after {fit.sweeps} sweeps {searcher.best.run.stopping.restless!r} still swings "
            'to and fro, and the fit is no fixed point. The posterior may have several modes. Pass rule="vmp", '
            'whose bound cannot fall; or, for discrete variables, try schedule="residual".',
            ConvergenceWarning,
            stacklevel=3,
        )
    elif fit.stop_reason == "max_sweeps":
        remedy = searcher.remedy()
        warnings.warn(f"the run did not converge in {fit.sweeps} sweeps. {remedy}", ConvergenceWarning, stacklevel=3)
    return fit
