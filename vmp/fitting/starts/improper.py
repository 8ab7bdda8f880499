"""Starting Gaussians whose priors are flat in some direction."""

from contextlib import suppress

import numpy as np

from ...engine.blocks import Block
from ...engine.core import Core
from ...errors import ModelError, NumericalError
from ...graph.factor import Distribution
from ...graph.nodes import FactorNode, Variable

_LOST = 1e13  # a coordinate's variance times its precision, at which all is rounding


def is_flat(density: FactorNode) -> bool:
    return isinstance(density.factor, Distribution) and not density.factor.is_proper()


def start_flat(engine: Core, variable: Variable, densities: list[FactorNode]) -> None:
    """With the curvature that all its factors give, and only its priors' pull, which no link can overshoot by."""
    qfactor = engine.qfactor_of[variable]
    prior = engine.messages(qfactor, [*densities, *qfactor.variables])
    messages = {key: prior[key] if key[1] == "x" else x for key, x in qfactor.messages().items()}
    if _stored_for(engine, variable):  # they are still silent, and a link's own scale is 1
        messages |= {key: x - 0.5 for key, x in messages.items() if key[1] == "square"}
    with suppress(NumericalError):
        engine.assign(qfactor, qfactor.propose(messages))


def _stored_for(engine: Core, variable: Variable) -> list[Block]:
    qfactor = engine.qfactor_of[variable]
    return [block for block in engine.blocks if block.factor and qfactor in engine.stored(block).receivers]


def require_pinned(engine: Core) -> None:
    """Call once the Gaussians' neighbours have their priors."""
    for variable in list(engine.qfactor_of):
        if any(map(is_flat, engine.folded.densities(variable))):
            for block in _stored_for(engine, variable):
                (stored := engine.stored(block)).commit(stored.propose())
            qfactor = engine.qfactor_of[variable]
            belief = qfactor.propose(qfactor.messages())
            if not (np.isfinite(qfactor.entropy_of(belief)) and np.all(qfactor.inflation(belief) < _LOST)):
                raise ModelError(
                    f"{variable.name!r}: its prior is flat in a direction that the data do not pin down, so it has no "
                    "posterior. Give data to each of its connected parts, and add no two flat levels together; or use "
                    'vmp.GaussianField with constrain="all".'
                )
