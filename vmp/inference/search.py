"""Running an engine to its best optimum."""

import warnings

from ..errors import ConvergenceWarning
from .engine import Engine
from .fit import Fit, Restart
from .run import Run
from .settings import Settings


def search(engine: Engine, settings: Settings) -> Fit:
    run = Run(engine, settings)
    reason = None if settings.max_sweeps else "max_sweeps"
    while not reason:
        reason = run.sweep()
    run.history.stop_reason = reason
    engine.require_possible(engine.elbo())
    run.history.restarts = (Restart(engine.elbo(), len(run.history.trace), reason, 0),)
    if reason == "max_sweeps":
        warnings.warn("the run did not converge.", ConvergenceWarning, stacklevel=3)
    return Fit(engine, run.history)
