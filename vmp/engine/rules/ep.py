"""Expectation propagation (Minka, 2001) for a factor of one linear predictor.

Each row has a Gaussian message, or *site*, for each part of the predictor that q keeps apart. q less the sites is the
*cavity*, and a new site makes q match the mean and variance of the cavity times the factor. All rows are updated in
parallel (van Gerven, Cseke, Oostenveld and Heskes, 2009). No covariance is inverted, so a part may be a known number.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...errors import ImpossibleData, ModelError, NumericalError
from ...families.base import with_ndim
from ...graph.data.arrays import at, first
from ...graph.expansion.axes import Axis
from ...graph.expansion.polynomial import Polynomial
from ...graph.factor_graph import FactorGraph
from ...graph.nodes import FactorNode
from ...kernels.contraction.tensors import Cell
from . import ep_choice
from .base import StoredMessages, Tables
from .edges import Edge, split
from .likelihoods import ByThreshold, Tilt, Unsuited, likelihood_of

if TYPE_CHECKING:
    from ..program import Program

_FLAT = 1e-7  # a cavity's precision, over q's, under which it counts as flat
_SHARPEST = 1e-13  # the least share of a cavity's variance that a site may leave
_PATIENCE = 8  # improper cavities and swings, before sites are kept from widening q
_SLACK, _SLACK_EACH = 3.0, 0.05  # nats that a step may lose: in all, and for each row
_IMPOSSIBLE = -1e9  # a row's log probability, given the others


class Cavity(NamedTuple):
    """Of one edge, with q's own `centre` and `spread`. `log_site` is log E[site] under it."""

    mean: np.ndarray
    cov: np.ndarray
    log_site: np.ndarray
    improper: np.ndarray
    centre: np.ndarray
    spread: np.ndarray


class ExpectationPropagation(StoredMessages):
    name, title, options = "ep", "expectation propagation", ("ep", "bp")
    likelihood_of = staticmethod(likelihood_of)

    @classmethod
    def obstacle(cls, node: FactorNode, graph: FactorGraph) -> str | None:
        try:
            cls.likelihood_of(node, graph)
        except Unsuited as why:
            return str(why)
        return None

    @classmethod
    def differs(cls, node: FactorNode, graph: FactorGraph) -> bool:
        return ep_choice.differs(node, graph)

    @classmethod
    def advantage(cls, node: FactorNode, graph: FactorGraph) -> str | None:
        return ep_choice.advantage(node, graph)

    def __init__(self, node: FactorNode, program: "Program") -> None:
        super().__init__(node, program)
        self._likelihood = likelihood = self.likelihood_of(node, program.graph)
        own = tuple(map(Axis, likelihood.own))
        self._known, self._edges, self._held = split(program, likelihood.predictors, node.plates, own)
        self.tables = [edge.table for edge in self._edges]
        # A threshold has one fixed point, and a starting value may be a cavity that it gives no probability.
        self.forgets_start = isinstance(likelihood, ByThreshold)
        self._setbacks, self._restricted, self._checked = 0, False, False
        self._stiffness: dict[Any, float] = {}  # the precision that the other factors give a receiver's common level

    def terms(self) -> Polynomial:
        return [term for edge in self._edges for term in edge.terms()]

    def reread(self) -> None:
        super().reread()
        self._likelihood = self.likelihood_of(self.node, self.program.graph)
        self._matched.value, self._checked = None, False
        vars(self).pop("_levels", None)
        self._stiffness.clear()

    # One update

    @cached_property
    def _matched(self) -> Cell:
        return Cell(self.heard)

    def _sum(self, parts: Sequence[tuple[np.ndarray, ...]]) -> tuple[np.ndarray, np.ndarray]:
        """The predictors' mean and covariance, from those of the edges."""
        mean = self._known() + sum(x.total(x.origin(), 1) for x in self._edges + self._held)
        cov = np.zeros((len(mean), *mean.shape))
        for edge, part in [*zip(self._edges, parts), *((edge, edge.moments()) for edge in self._held)]:
            mean, cov = mean + edge.total(part[0], 1), cov + edge.total(part[1], 2)
        return mean, cov

    def _match(self) -> tuple[list[Cavity], np.ndarray, Tilt]:
        """The cavities, the predictors' covariance under them, and the tilt."""
        if self._matched.value is None:
            cavities = [_cavity(*edge.moments(), edge.table.get()) for edge in self._edges]
            if not self._checked:
                self._require_apart(cavities)
            mean, cov = self._sum(cavities)
            self._matched.value = cavities, cov, self._likelihood.tilt(mean, cov)
        return self._matched.value

    def _require_apart(self, cavities: list[Cavity]) -> None:
        """Parts are taken to be independent, which two references to one element are not."""
        for qfactor in self.receivers:
            own = [(x, c.spread.any((0, 1))) for x, c in zip(self._edges, cavities) if x.qfactor is qfactor]
            if len(own) > 1 or any(x.across and x.across != x.element for x, _ in own):
                sources = [np.where(live, x.sources(), -1).reshape(x.count, *self._likelihood.shape) for x, live in own]
                ordered = np.sort(np.concatenate(sources), 0)
                if (twice := ((ordered[1:] == ordered[:-1]) & (ordered[1:] >= 0)).any(0)).any():
                    raise ModelError(
                        f"{self.node.name!r}: two of its references to {qfactor.name!r} are to one "
                        f"{'sequence' if qfactor.time else 'element'}{at(first(twice))}, and EP takes them to be "
                        f"independent. Drop that row, or name {qfactor.name!r} in g.joint."
                    )
        self._checked = True

    def propose(self) -> Tables:
        cavities, cov, tilt = self._match()
        applies = self._likelihood.applies
        self._require_possible(np.where(applies, tilt.log_normalizer, 0.0))
        skipped = self._skipped(cavities)
        self._setbacks += bool(skipped.any())
        self._restricted |= self._setbacks + 2 * self.damping.swings > _PATIENCE
        sites = []
        for edge, cavity in zip(self._edges, cavities):
            site = _site(cavity, *(edge.spread(x, lead) for x, lead in zip((cov, *tilt[1:]), (2, 1, 2, 2))))
            if self._restricted and len(site) == 1:
                site = _not_widening(site, cavity, edge.spread(tilt.slope, 1))
            site = np.where(skipped, edge.table.get() * (0.5 if self._restricted else 1), site)
            site = site if applies.all() else np.where(applies, site, 0.0)
            if not np.isfinite(site).all():
                raise NumericalError(
                    f"{self.node.name!r}: its log-density is not finite where its inputs are likely to be. Check "
                    'that its data and priors are of sizes that float64 can square, or pass rule="vmp".'
                )
            sites.append(site)
        return sites

    def _skipped(self, cavities: list[Cavity]) -> np.ndarray:
        """The rows with an improper cavity, which wait for the other sites to move."""
        return np.asarray(sum(edge.total(x.improper, 0) for edge, x in zip(self._edges, cavities))) > 0

    def _require_possible(self, logs: np.ndarray) -> None:
        if self._likelihood.is_hard and (bad := logs < _IMPOSSIBLE).any():
            raise ImpossibleData(
                f"{self.node.name!r} cannot hold{at(first(bad))} together with the other constraints and the priors. "
                "Drop one that contradicts the rest, or add noise, as vmp.Bernoulli(probits=...) does."
            )

    def standardized(self, change: Tables) -> Tables:
        """The moves of each part's mean and of its log variance over √2, were the change alone."""
        moves = []
        for cavity, table in zip(self._match()[0], change):
            sd = np.sqrt(np.moveaxis(cavity.spread.diagonal(), -1, 0))
            move = np.empty_like(table)
            move[:, 0] = (table[:, 0] - _apply(table[:, 1:], cavity.centre)) * sd
            move[:, 1:] = table[:, 1:] * (0.5**0.5 * sd * sd[:, None])
            moves.append(move)
        return moves

    def merit(self) -> float:
        """The rows' leave-one-out log probability. Like Newton's, a parallel step can land where it is far lower.

        A likelihood with Gaussian tails needs no such guard: a row that is overshot pulls back with a finite spring.
        """
        if self._likelihood.has_gaussian_tails:
            return -math.inf
        logs = self._by_element(self._match()[2].log_normalizer)
        return self.total(logs) / (_SLACK + _SLACK_EACH * self.total(np.ones(())) * math.prod(self._likelihood.own))

    def shortcut(self, tables: Tables) -> Tables:
        """Where the factor reads only differences, as of skills, their common level is set by the other factors alone.

        Messages between elements that q keeps apart would take thousands of sweeps to find it. Here it takes one
        Newton step, which is zero at a fixed point.
        """
        tables, cavities = list(tables), self._match()[0]
        for qfactor, levels in self._levels.items():
            force = sum(np.vdot(x, self._pull(i, cavities[i])) for i, x in levels.items())
            if qfactor not in self._stiffness or not qfactor.heard <= self.changes:
                own = sum(np.vdot(x * x, self.tables[i].get()[0, 1]) for i, x in levels.items())
                self._stiffness[qfactor] = _common_precision(qfactor) - own
            for i, level in levels.items() if self._stiffness[qfactor] > 0 else ():
                tables[i] = _moved_by(tables[i], -force / self._stiffness[qfactor] * level)
        return tables

    def _pull(self, position: int, cavity: Cavity) -> np.ndarray:
        site = self.tables[position].get()
        return site[:, 0] - _apply(site[:, 1:], cavity.centre)

    @cached_property
    def _levels(self) -> dict[Any, dict[int, np.ndarray]]:
        """For each receiver whose common level cancels between its edges, each edge's share of it."""
        found = {}
        for qfactor in self.receivers if len(self._likelihood.predictors) == 1 else ():
            levels = {i: edge.level() for i, edge in enumerate(self._edges) if edge.qfactor is qfactor}
            size = max(np.abs(x).max(initial=0.0) for x in levels.values())
            total = np.abs(sum(self._edges[i].total(x, 1) for i, x in levels.items())).max(initial=0.0)
            if len(qfactor.variables) == 1 and total < 1e-9 * size:
                found[qfactor] = levels
        return found

    def gains(self) -> np.ndarray:
        """A row that waits is not at a fixed point."""
        waiting = np.broadcast_to(self._skipped(self._match()[0]), self._likelihood.shape)
        return super().gains() + self._by_element(waiting).ravel()

    # The evidence

    def _by_element(self, rows: np.ndarray) -> np.ndarray:
        return np.where(self._likelihood.applies, rows, 0.0).sum(tuple(range(len(self._likelihood.own))))

    def corrections(self) -> np.ndarray:
        cavities, _, tilt = self._match()
        return self._by_element(
            tilt.log_normalizer - sum(x.total(c.log_site, 0) for x, c in zip(self._edges, cavities))
        )

    def expected_logs(self) -> np.ndarray:
        """By VMP's own terms, which may have closed forms; but a chain has none for two steps that lie apart."""
        apart = sum(edge.qfactor.time is not None for edge in self._edges) > 1 or any(x.across for x in self._edges)
        if self._likelihood.expands and not apart:
            return super().expected_logs()
        moments = [edge.moments() for edge in self._edges]
        return self._by_element(self._likelihood.expected_log(*self._sum(moments)))

    # State

    def first(self) -> Tables | None:
        """Where a Gaussian has no other prior, the sites start as they would be if all else were known."""
        graph, read = self.program.graph, (x for qfactor in self.receivers for x in qfactor.variables)
        if len(self._likelihood.predictors) > 1 or all(graph.densities(x) not in ([], [self.node]) for x in read):
            return None
        mean, _ = self._sum([])
        sites: Any = []
        wide = np.full((1, *mean.shape), 1e8 * (1 + np.abs(mean).max(initial=0.0)) ** 2)
        tilt, zero = self._likelihood.tilt(mean, wide), np.zeros(())
        site = _site(Cavity(0 * mean, wide, zero, zero, zero, zero), wide, *tilt[1:])
        for edge in self._edges:
            sites.append(np.broadcast_to(edge.spread(site, 2), edge.table.shape).copy())
        return sites

    def snapshot(self) -> Tables:
        return self.values() + [edge.origin() for edge in self._edges]

    def receive(self, arrays: Tables) -> None:
        tables, origins = arrays[: len(self._edges)], arrays[len(self._edges) :]
        if [array.shape for array in tables] == [table.shape for table in self.tables]:
            self.commit(list(map(_recentred, self._edges, tables, origins)))


def _recentred(edge: Edge, site: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """A site that was measured from another origin."""
    return _moved_by(site, shift) if (shift := origin - edge.origin()).any() else site


def _moved_by(site: np.ndarray, shift: np.ndarray) -> np.ndarray:
    return np.concatenate([(site[:, 0] + _apply(site[:, 1:], shift))[:, None], site[:, 1:]], 1)


def _common_precision(qfactor: Any) -> float:
    """The sum of all the entries of the precision of a q-factor with one Gaussian."""
    belief, (variable,) = qfactor.belief, qfactor.variables
    shape = variable.full_shape
    raised, present = (
        qfactor.natural(x)[variable, "x"] for x in (qfactor.shifted(belief, variable, np.ones(shape)), belief)
    )
    return float(np.broadcast_to(raised - present, shape).sum())


# Matrices of order 1 or 2, along the leading axes


def _apply(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    return matrix[:, 0] * vector[0] if len(vector) == 1 else matrix[:, 0] * vector[0] + matrix[:, 1] * vector[1]


def _times(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return _apply(left[:, :, None], right)


def _symmetric(matrix: np.ndarray) -> np.ndarray:
    """At a row of high leverage, each update would multiply a site's asymmetry from rounding by thousands."""
    return matrix if len(matrix) == 1 else 0.5 * (matrix + matrix.swapaxes(0, 1))


def _inverse(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With the determinant."""
    if len(matrix) == 1:
        return 1 / matrix, matrix[0, 0]
    (a, b), (c, d) = matrix
    return np.array([[d, -b], [-c, a]]) / (a * d - b * c), a * d - b * c


def _cavity(mean: np.ndarray, cov: np.ndarray, site: np.ndarray) -> Cavity:
    """q's Gaussian over a site. Where that would be flat or improper, it is made very wide."""
    linear, precision = site[:, 0], site[:, 1:]
    share = _times(cov, precision)  # of q's precision, that the site gives
    largest = share[0, 0]
    if len(share) == 2:
        half = 0.5 * (share[0, 0] - share[1, 1])
        largest = largest - half + np.sqrt(np.maximum(half * half + share[0, 1] * share[1, 0], 0.0))
    narrowed = np.where(largest > 1 + 1e-6, 0.5, 1 - _FLAT) / np.maximum(largest, 1 - _FLAT)
    inverse, determinant = _inverse(with_ndim(np.eye(len(mean)), cov.ndim) - share * narrowed)
    wide, pull = _times(inverse, cov * narrowed), linear - _apply(precision, mean)
    back = _apply(wide, pull)
    log_site = 0.5 * (((linear + pull) * mean - pull * back).sum(0) + np.log(determinant))
    return Cavity(mean - back, wide, log_site, largest > 1 + 1e-6, mean, cov)


def _site(cavity: Cavity, cov: np.ndarray, slope: np.ndarray, curvature: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """The site that gives one part its tilted moments. `cov` is that of the sum of all the parts."""
    kept = kept + _times(curvature, cov - cavity.cov)
    inverse = _inverse(np.maximum(kept, _SHARPEST) if len(kept) == 1 else kept)[0]
    precision = _symmetric(_times(inverse, curvature))
    return np.concatenate([(_apply(inverse, slope) + _apply(precision, cavity.mean))[:, None], precision], 1)


def _not_widening(site: np.ndarray, cavity: Cavity, slope: np.ndarray) -> np.ndarray:
    """With a site that only moves the mean, in place of each of negative precision. Every cavity is then proper."""
    return np.where(site[0, 1] < 0, np.stack(np.broadcast_arrays(slope, 0 * cavity.mean), 1), site)
