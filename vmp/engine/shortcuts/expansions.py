"""Parameter expansion (Qi and Jaakkola, 2006): joint moves along which coordinate ascent crawls.

Each has `apply(engine, before)`, where `before` is q as the last sweep began. It sets the q-factors that carry
the run, and leaves the leading ones to their next update. The caller keeps it only if the ELBO has not fallen.
"""

from collections.abc import Collection

from ..core import Core
from ..qfactors.base import QFactor
from .ard import ARDUpdates, ard_updates
from .basis import BasisChange, basis_changes
from .rotation import Rotation, rotations


def expansions(engine: Core, leaders: Collection[QFactor]) -> list[ARDUpdates | Rotation | BasisChange]:
    """All that suit an engine's present q-factors, in the order in which to apply them."""
    program = engine.program
    return [*ard_updates(program, leaders), *rotations(program, leaders), *basis_changes(program)]
