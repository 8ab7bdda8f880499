"""Refitting one Gaussian q-factor to new values of some inputs, with everything else as it was.

The messages of its links are kept too, so a refit reads no row: they stand for a Gaussian likelihood, as in INLA.
"""

import math
from collections.abc import Collection
from typing import Self

import numpy as np

from ..errors import NumericalError
from ..graph.nodes import FactorNode
from .core import Core
from .qfactors.base import QFactor


class Frozen:
    """An engine as it stands, to be refitted about."""

    def __init__(self, engine: Core, qfactor: QFactor, links: Collection[FactorNode]) -> None:
        self._engine, self._qfactor, self._program = engine, qfactor, (program := engine.program)
        self._state, self._kept = engine.state(), program.messages(qfactor, links)
        others = (x[1:] for x in program.incoming[qfactor] if x[0] not in links)
        self._inboxes = program.inboxes(qfactor, others)
        self._terms = program.tensor([x for owner, own in program.terms.items() if owner not in links for x in own])
        self._constant = engine.log_evidence() - self._objective()

    @classmethod
    def of(cls, engine: Core, links: Collection[FactorNode]) -> Self | None:
        """None unless one q-factor has all the Gaussians, and the `links`, which must read no input, step it."""
        gaussians = [x for x in engine.qfactors if x.gaussians]
        if len(gaussians) != 1 or engine.program.stored or engine.shard or engine.is_stepped(*gaussians) != bool(links):
            return None
        if any(x.name in engine.changing for node in links for x in node.variables):
            return None
        return cls(engine, gaussians[0], links)

    def _objective(self) -> float:
        qfactor = self._qfactor
        paired = (float(np.sum(x * qfactor.moment(key, ()))) for key, x in self._kept.items() if x.any())
        return float(self._terms.tensor.get()) + qfactor.entropy() + math.fsum(paired)

    def refit(self) -> float:
        """At the inputs' present values. Returns the evidence."""
        if self._engine.program is not self._program:
            raise NumericalError("the graph was compiled again.")
        self._engine.restore(self._state)
        heard = {key: x + self._inboxes[key].read() if key in self._inboxes else x for key, x in self._kept.items()}
        self._engine.assign(self._qfactor, self._qfactor.propose(heard))
        return self._objective() + self._constant
