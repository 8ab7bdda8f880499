"""Keeping each Gaussian's origin near its mean.

A quadratic is expanded about the origins, so its terms are about `curvature * deviation^2` in size,
and they cancel to about one nat for each entry of the factor. That sum is the variable's load. When
the load would cost more than four of the sixteen digits, the origin moves to the mean.
"""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from ..errors import NumericalError
from ..families import Gamma, Wishart
from ..families.powers import is_further, power_of
from ..graph.expansion.axes import Gate
from ..graph.nodes import Variable
from ..kernels import linalg
from .program import Program
from .qfactors.base import Messages, QFactor

_LOAD_PER_ENTRY = 1e4
_SHARED = 100  # times that, for a mixture's components to keep one origin
_CONDITION = 1e14
SINGULAR = (
    "{!r}: its posterior precision is singular to float64, or not finite. Give it a proper prior; centre any "
    "covariate that lies far from zero, and drop any that repeats another."
)
Origins = dict[Variable, np.ndarray]


def _require_regular(qfactor: QFactor, belief: Any, variable: Variable) -> None:
    if qfactor.inflation(belief).max(initial=0.0) > _CONDITION:
        raise NumericalError(SINGULAR.format(variable.name))


class Centring:
    def __init__(self, program: Program, scale: float = 1.0, fixed: Collection[Variable] = ()) -> None:
        """For a minibatch, `scale` is what its messages are multiplied by. Another engine centres those `fixed`."""
        self._program = program
        gaussians = (
            variable for qfactor in program.qfactors for variable in qfactor.gaussians if variable not in fixed
        )
        self._limits = {v: _LOAD_PER_ENTRY * scale * self._entries(v) for v in gaussians}
        self._sizes = {v: math.prod(v.full_shape) for v in self._limits}
        self._strain = dict.fromkeys(self._limits, 1.0)  # an upper bound on load / limit
        self._scaled = {
            qfactor: [
                v for v in self._limits if qfactor.source in program.qfactor_of[v].heard and v not in qfactor.variables
            ]
            for qfactor in program.qfactors
            if isinstance(qfactor.variables[0].family, Gamma | Wishart) and qfactor.at_hand
        }
        self._powers = {x: [s for _, s in x.inboxes if is_further(s) and power_of(s)] for x in self._scaled}

    def _entries(self, variable: Variable) -> float:
        total = 1.0
        for node in self._program.graph.factors_of(variable):
            rows = math.prod(plate.size if plate.counts is None else plate.counts.sum() for plate in node.plates)
            total += rows * math.prod(node.out.shape if node.out is not None else ())
        return total

    def moves(self, qfactor: QFactor, proposal: Any, messages: Messages) -> Origins:
        """The new origins that are needed before `proposal` can be trusted."""
        origins: Origins = {}
        if own := [variable for variable in qfactor.gaussians if variable in self._limits]:
            _require_regular(qfactor, proposal, own[0])
        for variable in own:
            origins |= self._move(qfactor, proposal, messages, variable)
        if gaussians := self._scaled.get(qfactor):
            origins |= self._after_growth(qfactor, proposal, gaussians)
        return origins

    def limit(self, qfactor: QFactor) -> float:
        """The load up to which a q-factor's Gaussians keep their origins."""
        return min((self._limits[variable] for variable in qfactor.gaussians), default=math.inf)

    def can_trust(self, qfactor: QFactor, part: Any) -> bool:
        """Whether a proposal for some rows is clear of trouble."""
        return all((part.location**2 / part.var).sum() <= self._limits[variable] for variable in qfactor.gaussians)

    def _after_growth(self, qfactor: QFactor, proposal: Any, gaussians: list[Variable]) -> Origins:
        """A precision that grows raises the load of the Gaussians that it scales."""
        new, old = proposal.mean, qfactor.belief.mean
        if powers := self._powers[qfactor]:
            new, old = (
                np.array(np.broadcast_arrays(*map(x.expect, ["x", *powers]))) for x in (proposal, qfactor.belief)
            )
        if isinstance(qfactor.variables[0].family, Wishart):
            new, old = linalg.diagonal(new), linalg.diagonal(old)
        ratios = new / old
        proper = ratios.min(initial=1.0) > 0
        growth = float(ratios.max(initial=1.0)) if proper else math.inf
        for variable in gaussians:
            self._strain[variable] *= growth
        origins: Origins = {}
        if suspects := [variable for variable in gaussians if self._strain[variable] > 1]:
            current = qfactor.snapshot()
            qfactor.commit(proposal)
            for variable in suspects:
                other = self._program.qfactor_of[variable]
                if proper:
                    _require_regular(other, other.belief, variable)
                if not other.deviation(other.belief, variable).any():  # as at the start; its messages would cost a pass
                    self._strain[variable] = 0.0
                    continue
                origins |= self._move(other, other.belief, other.messages(), variable, force=not proper)
            qfactor.commit(current)
        return origins

    def _move(
        self, qfactor: QFactor, belief: Any, messages: Messages, variable: Variable, force: bool = False
    ) -> Origins:
        deviation, curvature = qfactor.deviation(belief, variable), qfactor.curvature(belief, messages, variable)
        curvature = abs(curvature)  # far from its origin, a joint precision can round to a negative one
        load = curvature * deviation * deviation
        strain = (
            float(load.sum() if load.ndim else load)
            * (self._sizes[variable] // max(load.size, 1))
            / self._limits[variable]
        )
        self._strain[variable] = strain
        if strain <= 1 and not force:
            return {}
        if not np.isfinite(deviation).all():
            raise NumericalError(SINGULAR.format(variable.name))
        if not deviation.any():
            return {}
        self._strain[variable], shape = 1.0, variable.full_shape
        mean = np.broadcast_to(self._program.origins.get(variable, 0.0) + deviation, shape)
        if self._is_gated(qfactor, variable) and not force:
            # One origin for all the components keeps the data's features free of the component axis.
            plates, weights = tuple(range(len(variable.plates))), np.broadcast_to(curvature, shape)
            base = mean[(0,) * len(plates)]
            shared = base + (weights * (mean - base)).sum(plates) / weights.sum(plates)
            least = (weights * (mean - shared) ** 2).sum() / self._limits[variable]
            if strain < 2 * least < _SHARED:
                return {}
            if 2 * least < _SHARED or (mean == base).all():
                return {variable: np.asarray(np.where(np.isfinite(shared), shared, base))}
        return {variable: mean.copy()}

    def _is_gated(self, qfactor: QFactor, variable: Variable) -> bool:
        moments = (moment for _, moment, _ in self._program.incoming[qfactor] if moment.variable is variable)
        return any(isinstance(axis, Gate) for moment in moments for axis in moment.axes)
