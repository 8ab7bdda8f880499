"""Starts for continuous variables that are far apart, for a density that may have several modes."""

import math
from contextlib import suppress
from typing import Any

from ...errors import ModelError, NumericalError
from ...families import Gaussian
from ...graph.nodes import Variable

_REACHES = (0.01, 0.1, 0.3)  # of the prior's own, for the first draws: under a vague one, every full draw is absurd


def _draw(engine: Any, variables: list[Variable], reach: float) -> None:
    """Parents first, each Gaussian to a point that is drawn from its prior."""
    for variable in variables:
        engine.start.take_prior(variable)
        qfactor = engine.qfactor_of[variable]
        means = {x: qfactor.marginal(qfactor.belief, x).mean for x in qfactor.gaussians}
        drawn = qfactor.draw(qfactor.belief, engine.rng, 1)
        engine.assign(qfactor, qfactor.near({x: mean + reach * (drawn[x][0] - mean) for x, mean in means.items()}))


def disperse(engine: Any, draws: int) -> None:
    """From the usual start to the best of some draws from the prior, with all that is not Gaussian updated to suit."""
    start, qfactor_of = engine.start, engine.qfactor_of
    gaussians = [x for x in start.latent if isinstance(x.family, Gaussian) and engine.folded.densities(x)]
    gaussians = list({qfactor_of[x]: x for x in gaussians}.values())
    others = [x for x in start.latent if not qfactor_of[x].gaussians]
    usual = best = engine.state()
    highest = -math.inf
    for reach in _REACHES + (1.0,) * (draws - len(_REACHES)) if gaussians else ():
        with suppress(NumericalError, ModelError):  # a point may overflow, and some kinds of q cannot be set to one
            _draw(engine, gaussians, reach)
            start.update(others)
            if (reached := engine.log_evidence()) > highest:
                best, highest = engine.state(), reached
        engine.restore(usual)
    engine.restore(best)
