"""Integrating each group's effect by quadrature, where a few rows of a link inform it and no Gaussian fits.

Under q, an effect is its regression on the other Gaussians plus an independent residual. Here that residual is
free-form, on Gauss-Hermite nodes, as in adaptive quadrature for mixed models (Pinheiro and Bates, 1995). That gives a
tighter bound than the ELBO, and the rows' Gaussian messages are set so that q has its gradient and its curvature.
"""

import math
from functools import cache, cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ...graph.evaluate import along, evaluate
from ...graph.expressions import Expression, Indexed, PlateSum
from ...graph.factor_graph import FactorGraph
from ...graph.groups import GAUSSIAN
from ...graph.nodes import FactorNode, Variable, sizes
from ...kernels.contraction.tensors import Cell
from ...kernels.links import hermite
from ..qfactors.base import Messages
from .base import Tables
from .ep import ExpectationPropagation
from .likelihoods import ByQuadrature, Unsuited, by_quadrature

_NO_EFFECT = "it reads no effect of a group that only it informs"
_NODES = {1: 13, 2: 7}  # along each coordinate, by the effect's length
_ENTRIES = 2**16  # evaluations at a time


class Grouping(NamedTuple):
    """A likelihood whose predictor reads the `effect` once, as the expression `reference`."""

    likelihood: ByQuadrature
    effect: Variable
    reference: Expression

    def _rows(self, expression: Expression, values: dict[Variable, np.ndarray]) -> np.ndarray:
        plates = self.likelihood.node.plates
        array = along(evaluate(expression, values), expression.plates, plates)
        return np.broadcast_to(array, (len(array), *sizes(plates), *expression.shape))

    def codes(self) -> np.ndarray:
        """(rows,): each row's group."""
        shape = sizes(self.effect.plates)
        numbers = np.arange(math.prod(shape)).reshape(1, *shape, *(1,) * len(self.effect.shape))
        found = self._rows(self.reference, {self.effect: numbers + np.zeros(self.effect.shape, dtype=np.intp)})
        return found.reshape(math.prod(self.likelihood.shape), -1)[:, 0]

    def design(self) -> np.ndarray:
        """(length, rows): how each coordinate of its group's effect moves a row's predictor."""
        (predictor,), effect = self.likelihood.predictors, self.effect
        values = {x: np.zeros((1, *sizes(x.plates), *x.shape)) for x in _latent(predictor)}
        length = math.prod(effect.shape)
        units = np.eye(length + 1, length).reshape(-1, *(1,) * len(effect.plates), *effect.shape)
        found = self._rows(predictor, values | {effect: units + values[effect]}).reshape(length + 1, -1)
        return found[:-1] - found[-1]

    def precisions(self, messages: Messages) -> np.ndarray:
        """(groups, length, length): what some messages give each effect, were all else known."""
        family: Any = self.effect.family
        shape, length = sizes(self.effect.plates), math.prod(self.effect.shape)
        square = np.broadcast_to(messages[self.effect, "square"], shape + family.shape).reshape(-1, length)
        outer = np.broadcast_to(messages.get((self.effect, "outer"), 0.0), shape + 2 * family.shape)
        outer = outer.reshape(-1, length, length)
        return -2 * square[:, :, None] * np.eye(length) - outer - outer.mT


def _latent(expression: Expression) -> list[Variable]:
    return [part for part in expression.walk() if isinstance(part, Variable) and not part.complete]


def grouping_of(node: FactorNode, graph: FactorGraph) -> Grouping:
    """The finest grouping of a factor's rows. Raises `Unsuited`."""
    if not any(x.plates and not x.complete for x in node.parents) or not all(sizes(node.plates)):
        raise Unsuited(_NO_EFFECT)
    likelihood = by_quadrature(node, graph)
    (predictor,) = likelihood.predictors
    read, parts = _latent(predictor), predictor.walk()
    if likelihood.own or any(plate.counts is not None for plate in sum((x.plates for x in read), node.plates)):
        raise Unsuited("its rows are vectors, or lie on a plate with counts")
    if len(set(read)) > 1 and {graph.groups.kind_of(read[0])} != {GAUSSIAN} or len(set(map(graph.groups.of, read))) > 1:
        raise Unsuited("q keeps its Gaussians apart")
    for effect in sorted(read, key=lambda x: -math.prod(sizes(x.plates))):
        lookups = [part for part in parts if isinstance(part, Indexed) and effect in part.walk()]
        alone = set(graph.factors_of(effect)) == {node, *graph.densities(effect)} and len(graph.densities(effect)) == 1
        plain = all(x.children[0] is effect for x in lookups) and not any(isinstance(x, PlateSum) for x in parts)
        if effect.plates and read.count(effect) == 1 and alone and plain and math.prod(effect.shape) in _NODES:
            return Grouping(likelihood, effect, lookups[0] if lookups else effect)
    raise Unsuited(_NO_EFFECT)


@cache
def _grid(length: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes (count, length) and log weights, without the corners; the centre is first."""
    nodes, weights = hermite(_NODES[length])
    points, masses = (np.array(list(product(x, repeat=length))) for x in (nodes, weights))
    order = np.argsort(-masses.prod(1))
    order = order[masses.prod(1)[order] > 1e-7 * (length > 1)]
    return points[order], np.log(masses.prod(1)[order])


class _Integral(NamedTuple):
    """For each row: q's `mean` and `variance` of the predictor's latent part, and its new message's two parts."""

    mean: np.ndarray
    variance: np.ndarray
    slope: np.ndarray
    curvature: np.ndarray
    gained: np.ndarray  # its share of its group's gain over the surrogate


class GroupQuadrature(ExpectationPropagation):
    """It stores the same messages as EP. Conditioning asks for it, and no `rule=` does."""

    name, title = "groups", "quadrature over each group's effect"
    options = ()  # type: ignore[assignment]

    @classmethod
    def obstacle(cls, node: FactorNode, graph: FactorGraph) -> str | None:
        try:
            grouping_of(node, graph)
        except Unsuited as why:
            return str(why)
        return None

    @classmethod
    def advantage(cls, node: FactorNode, graph: FactorGraph) -> str | None:
        return None

    def reread(self) -> None:
        self._proposal.value = self._integrated.value = None
        self.damping.skip()
        self._grouping = grouping_of(self.node, self.program.graph)

    @cached_property
    def _grouping(self) -> Grouping:
        return grouping_of(self.node, self.program.graph)

    @cached_property
    def _layout(self) -> tuple[np.ndarray, np.ndarray, Any]:
        """Each row's group, its design, and the matrix that adds up each group's rows."""
        codes, design = self._grouping.codes(), self._grouping.design()
        present = np.broadcast_to(self._likelihood.applies, self.shape).ravel().astype(float)
        shape = math.prod(sizes(self._grouping.effect.plates)), len(codes)
        return codes, design, sparse.csr_array((present, (codes, np.arange(len(codes)))), shape)

    @cached_property
    def _integrated(self) -> Cell:
        return Cell(self.heard)

    def _integral(self) -> _Integral:
        if self._integrated.value is None:
            self._integrated.value = self._integrate()
        return self._integrated.value

    def _integrate(self) -> _Integral:
        (edge,), (codes, design, totals) = self._edges, self._layout
        mean, variance = (x.ravel() for x in edge.moments())
        linear, precision = edge.table.get().reshape(2, -1)
        offset = np.broadcast_to(self._known() + edge.origin(), (1, *self.shape)).ravel()
        whole = self._grouping.precisions(edge.qfactor.natural(edge.qfactor.belief))
        root = np.linalg.cholesky(np.linalg.inv(whole))
        reach = np.einsum("ir,rij->jr", design, root[codes])  # of each standardized coordinate of the residual
        rest = np.maximum(variance - (reach**2).sum(0), 1e-6)
        nodes, log_weights = _grid(len(design))
        sums, base = [0.0] * 5, None
        for start in range(0, len(nodes), step := max(1, _ENTRIES // (3 * len(codes)))):
            own = nodes[start : start + step]
            points = mean + own @ reach
            value, slope, curvature = self._smoothed(points + offset, rest)
            gaps = value - points * (linear - 0.5 * precision * points) + 0.5 * precision * rest
            logs = (totals @ gaps.T).T + log_weights[start : start + step, None]
            base = logs.max(0) if base is None else base
            weights = np.exp(np.minimum(logs - base, 500.0))
            by_row = weights[:, codes]
            found = [weights.sum(0), own.T @ weights, np.einsum("qi,qj,qg->ijg", own, own, weights)]
            found += [(by_row * slope).sum(0), (by_row * curvature).sum(0)]
            sums = [a + b for a, b in zip(sums, found)]
        mass, first, second, slope, curvature = map(np.asarray, sums)
        first, slope, curvature = first / mass, slope / mass[codes], curvature / mass[codes]
        # Standardized, the effect has the precision I, and its true variance is `spread`. The rows' curvatures, scaled
        # to give that, would be right for what a group's rows share; unscaled, for how they differ. So go halfway.
        spread = np.moveaxis(second / mass - first[:, None] * first, -1, 0)
        leverage = np.einsum("ir,rij,jr->r", reach, spread[codes], reach)
        wanted = len(design) - np.trace(spread, axis1=1, axis2=2) + totals @ (precision * leverage)
        scale = np.sqrt(np.clip(wanted / np.maximum(totals @ (curvature * leverage), 1e-12), 0.4, 1.0))
        counts = np.maximum(np.bincount(codes, minlength=len(mass)), 1)
        centre = mean + (first[:, codes] * reach).sum(0)
        return _Integral(centre, variance, slope, curvature * scale[codes], ((np.log(mass) + base) / counts)[codes])

    def _smoothed(self, points: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The log-likelihood's expectation under noise of some variance, and by Stein's lemma its two derivatives."""
        nodes, weights = hermite(3 if variance.max() < 1 else 7)
        sd = np.sqrt(variance)
        shifted = points + nodes[:, None, None] * sd
        logs = self._grouping.likelihood.log_density(shifted.reshape(-1, *self.shape)).reshape(len(nodes), -1)
        rules = np.array([weights, weights * nodes, weights * (1 - nodes**2)])
        value, slope, curvature = (rules @ np.maximum(logs, -1e100)).reshape(3, *points.shape)
        return value, slope / sd, curvature / variance

    def propose(self) -> Tables:
        found = self._integral()
        curvature = np.maximum(found.curvature, 0.0)
        site = np.stack([found.slope + curvature * found.mean, curvature]).reshape(1, 2, *self.shape)
        return [np.where(self._likelihood.applies, site, 0.0)]

    def standardized(self, change: Tables) -> Tables:
        found, (linear, precision) = self._integral(), change[0].reshape(2, -1)
        moves = (linear - precision * found.mean) * np.sqrt(found.variance), precision * found.variance * 0.5**0.5
        return [np.reshape(moves, change[0].shape)]

    def merit(self) -> float:
        return -math.inf  # it starts near its fixed point

    def gains(self) -> np.ndarray:
        return 0.5 * (self.steps()[0] ** 2).sum((0, 1)).ravel()

    def corrections(self) -> np.ndarray:
        return self._integral().gained.reshape(self.shape)

    def match_beliefs(self) -> bool:
        """Sets the messages to VMP's for the beliefs as they are, which starts them warm."""
        (edge,) = self._edges
        mean, variance = (x.ravel() for x in edge.moments())
        offset = np.broadcast_to(self._known() + edge.origin(), (1, *self.shape)).ravel()
        _, (slope,), (curvature,) = self._smoothed((mean + offset)[None], np.maximum(variance, 1e-6))
        curvature = np.maximum(curvature, 0.0)
        site = np.stack([slope + curvature * mean, curvature]).reshape(1, 2, *self.shape)
        self.commit([np.where(self._likelihood.applies, site, 0.0)])
        return True
