"""Deterministic annealing: discrete beliefs start soft, and harden as the temperature falls to 1."""

import numpy as np

from ...errors import ModelError
from ...families.categorical import Discrete
from ..engine import Engine
from .tuning import FIRST_TEMPERATURE


def anneal(engine: Engine, sweeps: int) -> None:
    """Part of the start: these sweeps climb a tempered bound, so they are not in the trace."""
    discrete = {x for x in engine.qfactors if x.discrete}
    if not discrete:
        raise ModelError("anneal tempers discrete variables, and this model has no latent ones. Leave it out.")
    if discrete <= {x for block in engine.blocks if block.factor for x in engine.stored(block).receivers}:
        raise ModelError("anneal tempers beliefs, and stored messages would overwrite these. Leave out anneal or rule.")
    with np.errstate(all="ignore"):
        for temperature in np.geomspace(FIRST_TEMPERATURE, 1.0, sweeps + 1)[:-1]:
            for block in engine.blocks:
                if block.factor or not isinstance(block.anchor.family, Discrete):
                    engine.update(block)
                    continue
                # Components that the heat has merged need a nudge to part again.
                qfactor, jitter = engine.qfactor(block), lambda x: 1 + 1e-2 * engine.rng.standard_normal(x.shape)
                belief = qfactor.propose({key: x * jitter(x) / temperature for key, x in qfactor.messages().items()})
                engine.assign(qfactor, belief if block.elements is None else qfactor.blend(belief, block.elements))
