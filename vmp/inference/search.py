"""Running an engine to its best optimum: restarts, and moves between sweeps."""

import warnings
from dataclasses import dataclass

from ..engine.core import State
from ..errors import ConvergenceWarning
from .annealing import anneal
from .engine import Engine
from .fit import Fit, Restart
from .moves import Mover
from .progress import Progress
from .run import Run
from .settings import Settings
from .stopping import entangled

_SAME = 0.05  # nats between two runs that count as one optimum
_FIRST_MOVES = 6  # the sweep; and again each time that the number of sweeps doubles
_POLISHES = 5  # rounds of every move
_CHEAP = 100_000  # probabilities and coordinates in q, under which a sweep is mostly overhead


@dataclass
class _Ending:
    run: Run
    state: State
    elbo: float
    reason: str


class _Search:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self.engine, self.settings, self.progress = engine, settings, Progress(settings.progress)
        self.endings: list[_Ending] = []
        self.run: Run | None = None
        start, sites = engine.start, engine.program.sites
        moves = settings.tol > 0 if settings.moves is None else settings.moves
        self.mover = Mover(engine, settings) if moves and start.gates else None
        self.cheap = sum(site.weight * getattr(site.variables[0].family, "states", 1) for site in sites) < _CHEAP

    def _budget(self) -> tuple[int, int]:
        """The most starts, and how many that reach the best optimum are enough."""
        settings, start = self.settings, self.engine.start
        if settings.restarts is not None:
            return (settings.restarts if start.has_many_optima else 1), settings.restarts
        if settings.tol == 0 or start.was_given or not start.has_many_optima:
            return 1, 1
        topics = any(features is not None and features.groups is not None for features in start.features.values())
        if start.gates and not topics:  # no two starts of a topic model end alike, and each is long
            return (12, 3) if self.cheap else (3, 2)
        return (3, 2) if self.cheap and not start.is_spectral else (1, 1)

    def _finish(self, run: Run, rival: float) -> str:
        """Sweeps until the run ends, or until it is plain that it cannot beat `rival`."""
        self.run, checkpoint = run, max(_FIRST_MOVES, 2 * len(run.history.trace))
        reason = "max_sweeps" if len(run.history.trace) >= self.settings.max_sweeps else None
        while not reason:
            reason = run.sweep()
            self.progress.sweep(run.history.trace[-1], len(self.endings))
            sweeps = len(run.history.trace)
            if reason in (None, "converged") and sweeps < self.settings.max_sweeps:
                stalled = reason is not None or run.is_hopeless(rival)
                if self.mover is not None and (stalled or sweeps >= checkpoint) and not run.holds_a_block:
                    checkpoint = 2 * sweeps
                    if self.mover.improve(failures=2, pace=run.pace):
                        run.resume()
                        reason = None
                        continue
                reason = reason or ("dropped" if stalled else None)
        return reason

    def _end(self, run: Run, reason: str) -> _Ending:
        return _Ending(run, self.engine.state(), self.engine.elbo(), reason)

    @property
    def best(self) -> _Ending:
        return max(self.endings, key=lambda ending: ending.elbo + _SAME * (ending.reason == "converged"))

    def _restarts(self) -> None:
        most, enough = self._budget()
        for attempt in range(most):
            if attempt:
                self.run = None
                self.engine.start.begin(attempt=attempt)
            if self.settings.anneal:
                anneal(self.engine, self.settings.anneal)
            run = Run(self.engine, self.settings, cold=not self.engine.start.was_given)
            self.endings.append(self._end(run, self._finish(run, self.best.elbo - _SAME if attempt else -float("inf"))))
            hits = sum(ending.elbo >= self.best.elbo - _SAME for ending in self.endings)
            unanimous = self.settings.restarts is None and hits == len(self.endings) > 1
            if hits >= enough or unanimous or self.endings[-1].reason == "callback":
                break

    def _polish(self) -> None:
        """Where sweeps are cheap and the starts disagree, the best run tries every move."""
        best = self.best
        agreed = len(self.endings) > 1 and all(ending.elbo >= best.elbo - _SAME for ending in self.endings)
        stopped = self.endings[-1].reason == "callback" or len(best.run.history.trace) >= self.settings.max_sweeps
        if self.mover is not None and self.cheap and not agreed and not stopped:
            self.engine.restore(best.state)
            self.run = best.run
            improved, mover = False, Mover(self.engine, self.settings, patient=True)
            for _ in range(_POLISHES):
                if not mover.improve(failures=8, thorough=True) | mover.shake(failures=3):
                    break
                improved = True
            if improved:
                best.run.resume()
                self.endings[self.endings.index(best)] = self._end(best.run, self._finish(best.run, -float("inf")))

    def fit(self) -> Fit:
        try:
            self._restarts()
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
        optima: list[float] = []
        for elbo in sorted((ending.elbo for ending in self.endings if ending.reason == "converged"), reverse=True):
            if not optima or elbo < optima[-1] - _SAME:
                optima.append(elbo)
        return tuple(
            Restart(
                x.elbo, len(x.run.history.trace), x.reason, _rank(optima, x.elbo) if x.reason == "converged" else None
            )
            for x in self.endings
        )


def _rank(optima: list[float], elbo: float) -> int:
    return sum(optimum - _SAME > elbo for optimum in optima)


def search(engine: Engine, settings: Settings) -> Fit:
    searcher = _Search(engine, settings)
    fit = searcher.fit()
    if fit.stop_reason == "interrupted":
        warnings.warn("the run was interrupted; the fit holds its last posterior.", ConvergenceWarning, stacklevel=3)
    elif fit.stop_reason == "max_sweeps":
        remedy = searcher.remedy()
        warnings.warn(f"the run did not converge in {fit.sweeps} sweeps. {remedy}", ConvergenceWarning, stacklevel=3)
    return fit
