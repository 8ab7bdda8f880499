"""Starting Gaussians whose priors are flat in some direction."""

from contextlib import suppress

import numpy as np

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
    with suppress(NumericalError):
        engine.assign(qfactor, qfactor.propose(messages))


def require_pinned(engine: Core) -> None:
    """Call once the Gaussians' neighbours have their priors."""
    for variable, qfactor in engine.qfactor_of.items():
        if qfactor.gaussians and any(map(is_flat, engine.folded.densities(variable))):
            belief = qfactor.propose(qfactor.messages())
            if not (np.isfinite(qfactor.entropy_of(belief)) and np.all(qfactor.inflation(belief) < _LOST)):
                raise ModelError(
                    f"{variable.name!r}: its prior is flat in a direction that the data do not pin down, so it has no "
                    "posterior. Give data to each of its connected parts, and add no two flat levels together; or use "
                    'vmp.GaussianField with constrain="all".'
                )
