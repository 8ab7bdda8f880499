"""A factor seen as a likelihood of one linear predictor, with its tilted moments.

Arrays have the axes `rows`: those of the predictor's value, and then the factor's plates. A threshold whose ends are
latent has two predictors, its middle and its half-width, so moments carry leading axes over the predictors.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ...families import Gaussian
from ...families.base import with_ndim
from ...graph.evaluate import along, evaluate
from ...graph.expressions import Apply, Choice, Expression, Opaque, PlateSum, Product, as_expression
from ...graph.factor import Threshold
from ...graph.factor_graph import FactorGraph
from ...graph.nodes import FactorNode, Variable, sizes
from ...graph.validate import is_linear
from ...kernels.quadrature import thresholds, tilted

Test = Callable[[Expression], bool]
_MOST_SPARSE = 2**22  # entries


class Unsuited(Exception):
    """The factor is no likelihood of a linear predictor. The message is a clause that says why."""


class Tilt(NamedTuple):
    """log Z of a cavity N(m, V) times the likelihood, its gradient by m, minus its Hessian B, and I - B V."""

    log_normalizer: np.ndarray
    slope: np.ndarray
    curvature: np.ndarray
    kept: np.ndarray


class Likelihood(ABC):
    """`predictors` are linear in latent Gaussians, and have a value of shape `own`, or a scalar one."""

    is_hard = False  # whether it is zero for some values of them
    has_gaussian_tails = False  # or lighter ones
    expands = False  # whether VMP knows its expected log better than `expected_log` does
    drops_gaps = False  # whether the missing entries of its variable have left the model

    def __init__(self, node: FactorNode, predictors: tuple[Expression, ...], own: tuple[int, ...]) -> None:
        self.node, self.predictors, self.own, self.shape = node, predictors, own, own + sizes(node.plates)

    @abstractmethod
    def tilt(self, mean: np.ndarray, cov: np.ndarray) -> Tilt:
        """From the cavity's mean (predictors, *rows) and covariance (predictors, predictors, *rows)."""

    @abstractmethod
    def expected_log(self, mean: np.ndarray, cov: np.ndarray) -> np.ndarray: ...

    def _as_rows(self, array: np.ndarray, expression: Expression) -> np.ndarray:
        """What `evaluate` gave, as (samples, *rows). Coordinates that the predictor lacks are summed."""
        array, end = along(array, expression.plates, self.node.plates), 1 + len(self.node.plates)
        if not self.own:
            return array.sum(tuple(range(end, array.ndim))) if expression.shape else array
        array = with_ndim(array, end + len(self.own))
        return np.moveaxis(array, range(end, array.ndim), range(1, 1 + len(self.own)))

    def known(self, value: Any) -> np.ndarray:
        expression = as_expression(value)
        return self._as_rows(evaluate(expression), expression)[0]

    @cached_property
    def applies(self) -> np.ndarray:
        """False at the rows that are missing."""
        out = self.node.out
        if out is None or out.missing is None or not self.drops_gaps:
            return np.ones((), bool)
        seen = ~out.missing if self.own else ~out.missing.all(tuple(range(len(out.plates), out.missing.ndim)))
        return np.moveaxis(np.asarray(seen), range(len(out.plates), seen.ndim), range(len(self.own)))


def scalar_tilt(found: tilted.Tilted, variance: np.ndarray) -> Tilt:
    precision = np.where(variance > 0, 1 / np.maximum(variance, 1e-300), 0.0)
    curvature = (1 - found.spread) * precision
    slope = found.shift * np.sqrt(precision)
    return Tilt(found.log_normalizer, slope[None], curvature[None, None], found.spread[None, None])


class ByQuadrature(Likelihood):
    """Any log-density, which is evaluated with `stand_in` in the predictor's place."""

    def __init__(self, node: FactorNode, predictor: Expression, stand_in: Variable, density: Expression) -> None:
        super().__init__(node, (predictor,), predictor.shape)
        self._stand_in, self._density = stand_in, density
        self.expands = not isinstance(density, Opaque)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        values = np.moveaxis(points, range(1, 1 + len(self.own)), range(-len(self.own), 0))
        return self._as_rows(evaluate(self._density, {self._stand_in: values}), self._density)

    def tilt(self, mean: np.ndarray, cov: np.ndarray) -> Tilt:
        return scalar_tilt(tilted.quadrature(self.log_density, mean[0], cov[0, 0]), cov[0, 0])

    def expected_log(self, mean: np.ndarray, cov: np.ndarray) -> np.ndarray:
        return tilted.expectation(self.log_density, mean[0], cov[0, 0])


class ByThreshold(Likelihood):
    def __init__(self, node: FactorNode, form: Threshold, learned: bool) -> None:
        predictor, low, high = map(as_expression, form[:3])
        predictors = (predictor - 0.5 * (low + high), 0.5 * (high - low)) if learned else (predictor,)
        super().__init__(node, predictors, max(as_expression(x).shape for x in form if x is not None))
        self._form, self.is_hard = form, isinstance(form.variance, int) and form.variance == 0
        self.has_gaussian_tails = form.variance is not None

    @cached_property
    def _sides(self) -> tuple[np.ndarray, np.ndarray]:
        return self.known(self._form.above) > 0, self.known(self._form.below) > 0

    @cached_property
    def _ends(self) -> tuple[np.ndarray, np.ndarray]:
        (above, below), form = self._sides, self._form
        return np.where(above, self.known(form.low), -np.inf), np.where(below, self.known(form.high), np.inf)

    @cached_property
    def _noise(self) -> np.ndarray | None:
        return None if self._form.variance is None else self.known(self._form.variance)

    def _tilted(self, *arrays: Any) -> tilted.Tilted:
        arrays += () if self._noise is None else (self._noise,)
        return (thresholds.logistic if self._noise is None else tilted.interval)(*arrays)

    def tilt(self, mean: np.ndarray, cov: np.ndarray) -> Tilt:
        if len(mean) == 1:
            return scalar_tilt(self._tilted(mean[0], cov[0, 0], *self._ends), cov[0, 0])
        log_normalizer, slope, curvature = thresholds.with_width(self._tilted, mean, cov, *self._sides)
        kept = with_ndim(np.eye(2), cov.ndim) - np.einsum("ij...,jk...->ik...", curvature, cov)
        return Tilt(log_normalizer, slope, curvature, kept)

    def expected_log(self, mean: np.ndarray, cov: np.ndarray) -> np.ndarray:
        if len(mean) > 1:  # a Gaussian q lets the ends cross
            return np.full(self.shape, -np.inf)
        return thresholds.expected_log(mean[0], cov[0, 0], *self._ends, self._noise)


def by_quadrature(node: FactorNode, graph: FactorGraph) -> ByQuadrature:
    """The likelihood through its log-density, whatever closed form it has."""
    likelihood = likelihood_of(node, graph, closed=False)
    assert isinstance(likelihood, ByQuadrature)
    return likelihood


def likelihood_of(node: FactorNode, graph: FactorGraph, closed: bool = True) -> Likelihood:
    """Raises `Unsuited`."""
    likelihood = _likelihood(node, latent := _latent_gaussians(node, graph), closed)
    likelihood.drops_gaps = node.out not in latent
    return likelihood


def _likelihood(node: FactorNode, latent: set[Expression], closed: bool) -> Likelihood:
    def reads(expression: Any) -> bool:
        return any(part in latent for part in as_expression(expression).walk())

    form = node.factor.threshold(*(() if node.out is None else (node.out,)), **node.factor.arguments)
    linear = form is not None and all(is_linear(as_expression(x), reads) for x in form[:3])
    if closed and form is not None and linear and not any(x is not None and reads(x) for x in form[3:]):
        return ByThreshold(node, form, reads(form.low) or reads(form.high))
    for predictor, stand_in, density in _substitutions(node, reads):
        if not reads(density) and _is_pointwise(density, stand_in):
            return ByQuadrature(node, predictor, stand_in, density)
    raise Unsuited("it is not a function of one sum of Gaussian variables times known values")


def _latent_gaussians(node: FactorNode, graph: FactorGraph) -> set[Expression]:
    latent = [x for x in node.variables if not x.complete and not (x is node.out and x in graph.dropped())]
    for variable in latent:
        if not isinstance(variable.family, Gaussian):
            raise Unsuited(f"it reads the latent {type(variable.family).__name__} variable {variable.name!r}")
        if variable in graph.groups.scales:
            raise Unsuited(f"{variable.name!r} is joint with its precision")
    if not latent:
        raise Unsuited("it reads no latent variable")
    if node.steps:
        raise Unsuited("it is a step of a chain")
    if node.out is not None and sparse.issparse(seen := node.out.observed) and math.prod(seen.shape) > _MOST_SPARSE:
        raise Unsuited("its observations are a large sparse matrix, whose zeros would each need a message")
    return set(latent)


def _outermost_linear(expression: Expression, reads: Test) -> Iterator[Expression]:
    """The linear expressions on the way down to the first latent variable."""
    while True:
        if is_linear(expression, reads):
            yield expression
        if not expression.children:
            return
        expression = next(filter(reads, expression.children))


def _substitutions(node: FactorNode, reads: Test) -> Iterator[tuple[Expression, Variable, Expression]]:
    """Each candidate for the predictor, a variable to stand for it, and the log-density of that variable."""
    arguments, density = node.factor.arguments, node.log_density()
    for root in [*filter(reads, arguments.values()), *filter(reads, [density])]:
        for predictor in _outermost_linear(root, reads):
            stand_in = Variable("predictor", Gaussian(predictor.shape), node.plates)
            swap = {predictor: stand_in}.get
            if root is density:
                yield predictor, stand_in, density.rewritten(swap)
            else:  # before the density is formed, which may merge the predictor into a longer sum
                yield predictor, stand_in, replace(node, factor=node.factor.rewritten(swap)).log_density()


def _is_pointwise(expression: Expression, stand_in: Variable) -> bool:
    """Whether each entry reads the stand-in at its own position alone."""
    children = [child for child in expression.children if stand_in in child.walk()]
    if not children:
        return True
    if isinstance(expression, Choice | PlateSum):
        return False
    mixes = isinstance(expression, Opaque) or (isinstance(expression, Apply) and expression.core)
    if stand_in.shape and (mixes or (isinstance(expression, Product) and not expression.elementwise)):
        return False
    return all(_is_pointwise(child, stand_in) for child in children)
