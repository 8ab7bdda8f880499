"""Keeping each Gaussian's origin near its mean.

A quadratic is expanded about the origins, so its terms are about `curvature * deviation^2` in size,
and they cancel to about one nat for each entry of the factor. That sum is the variable's load. When
the load would cost more than four of the sixteen digits, the origin moves to the mean.
"""

import math
from typing import Any

import numpy as np

from ..errors import NumericalError
from ..families import Gamma, Wishart
from ..families.gaussian import FullGaussian
from ..graph.axes import Gate
from ..graph.nodes import Variable, sizes
from ..kernels import linalg
from .joint import JointSite
from .program import Program
from .site import Messages, Site

_LOAD_PER_ENTRY = 1e4
_CONDITION = 1e14
SINGULAR = (
    "{!r}: its posterior precision is singular to float64, or not finite. Give it a proper prior; centre any "
    "covariate that lies far from zero, and drop any that repeats another."
)
Origins = dict[Variable, np.ndarray]


class Centring:
    def __init__(self, program: Program, scale: float = 1.0) -> None:
        """For a minibatch, `scale` is what its messages are multiplied by."""
        self._program = program
        gaussians = (variable for site in program.sites for variable in site.gaussians)
        self._limits = {v: _LOAD_PER_ENTRY * scale * self._entries(v) for v in gaussians}
        self._strain = dict.fromkeys(self._limits, 1.0)  # an upper bound on load / limit
        self._scaled = {
            site: [v for v in self._limits if site.source in program.site_of[v].heard and v not in site.variables]
            for site in program.sites
            if isinstance(site.variables[0].family, Gamma | Wishart)
        }

    def _entries(self, variable: Variable) -> float:
        total = 1.0
        for node in self._program.graph.factors_of(variable):
            rows = math.prod(plate.size if plate.counts is None else plate.counts.sum() for plate in node.plates)
            total += rows * math.prod(node.out.shape if node.out is not None else ())
        return total

    def moves(self, site: Site, proposal: Any, messages: Messages) -> Origins:
        """The new origins that are needed before `proposal` can be trusted."""
        origins: Origins = {}
        for variable in site.gaussians:
            origins |= self._move(site, proposal, messages, variable)
        if gaussians := self._scaled.get(site):
            origins |= self._after_growth(site, proposal, gaussians)
        return origins

    def can_trust(self, site: Site, part: Any) -> bool:
        """Whether a proposal for some rows is clear of trouble."""
        return all((part.location**2 / part.var).sum() <= self._limits[variable] for variable in site.gaussians)

    def _after_growth(self, site: Site, proposal: Any, gaussians: list[Variable]) -> Origins:
        """A precision that grows raises the load of the Gaussians that it scales."""
        new, old = proposal.mean, site.belief.mean
        if isinstance(site.variables[0].family, Wishart):
            new, old = linalg.diagonal(new), linalg.diagonal(old)
        ratios = new / old
        proper = ratios.min(initial=1.0) > 0
        growth = float(ratios.max(initial=1.0)) if proper else math.inf
        for variable in gaussians:
            self._strain[variable] *= growth
        origins: Origins = {}
        if suspects := [variable for variable in gaussians if self._strain[variable] > 1]:
            current = site.snapshot()
            site.commit(proposal)
            for variable in suspects:
                other = self._program.site_of[variable]
                origins |= self._move(other, other.belief, other.messages(), variable, force=not proper)
            site.commit(current)
        return origins

    def _move(self, site: Site, belief: Any, messages: Messages, variable: Variable, force: bool = False) -> Origins:
        deviation, curvature = site.deviation(belief, variable), site.curvature(belief, messages, variable)
        curvature = np.abs(curvature)  # far from its origin, a joint precision can round to a negative one
        load = curvature * deviation * deviation
        shape = sizes(variable.plates) + variable.shape
        strain = float(load.sum()) * (math.prod(shape) // max(load.size, 1)) / self._limits[variable]
        self._strain[variable] = strain
        if not force and _inflation(site, belief).max(initial=0.0) > _CONDITION:
            raise NumericalError(SINGULAR.format(variable.name))
        if strain <= 1 and not force:
            return {}
        if not np.isfinite(deviation).all():
            raise NumericalError(SINGULAR.format(variable.name))
        if not deviation.any():
            return {}
        self._strain[variable] = 1.0
        mean = np.broadcast_to(self._program.origins.get(variable, 0.0) + deviation, shape)
        if self._is_gated(site, variable) and not force:
            # One origin for all the components keeps the data's features free of the component axis.
            plates, weights = tuple(range(len(variable.plates))), np.broadcast_to(curvature, shape)
            base = mean[(0,) * len(plates)]
            shared = base + (weights * (mean - base)).sum(plates) / weights.sum(plates)
            if (weights * (mean - shared) ** 2).sum() < 0.5 * self._limits[variable] or (mean == base).all():
                return {variable: np.asarray(np.where(np.isfinite(shared), shared, base))}
        return {variable: mean.copy()}

    def _is_gated(self, site: Site, variable: Variable) -> bool:
        moments = (moment for _, moment, _ in self._program.incoming[site] if moment.variable is variable)
        return any(isinstance(axis, Gate) for moment in moments for axis in moment.axes)


def _inflation(site: Site, belief: Any) -> np.ndarray:
    """Each coordinate's variance over its variance given the others: a lower bound on the condition number."""
    if isinstance(site, JointSite):
        return (belief.precision * belief.covariance)[..., site.pattern.on_diagonal]
    if isinstance(belief, FullGaussian):
        return linalg.diagonal(belief.precision) * linalg.diagonal(belief.covariance)
    return np.ones(())
