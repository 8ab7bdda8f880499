"""A Gaussian vector with some coordinates missing, which are integrated out.

In each function, `both` is 1 where a matrix's row and column are both of coordinates that are seen, and else 0.
"""

import operator
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from ..families.base import identity
from ..families.categorical import Discrete
from ..kernels import linalg
from ..kernels.special import LOG_2PI
from .expansion.nonlinear import OfMeans
from .expressions import Expression, Product
from .functions import inverse, log, logdet, quadratic_form, total
from .nodes import FactorNode, Variable

if TYPE_CHECKING:
    from .factor import Factor


def _inverted_block(cov: np.ndarray, both: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return linalg.invert(np.where(both, cov, np.eye(cov.shape[-1])))


def _block_inverse(cov: np.ndarray, both: np.ndarray) -> np.ndarray:
    return _inverted_block(cov, both)[0] * both


def _block_logdet(cov: np.ndarray, both: np.ndarray) -> np.ndarray:
    return _inverted_block(cov, both)[1]


def _gain(cov: np.ndarray, both: np.ndarray) -> np.ndarray:
    """The regression of the missing coordinates on those seen, with zeros in the other rows."""
    return (1 - linalg.diagonal(both))[..., None] * (cov @ _block_inverse(cov, both))


def _conditional_precision(cov: np.ndarray, both: np.ndarray) -> np.ndarray:
    missing = linalg.outer(1 - linalg.diagonal(both))
    return linalg.invert(cov)[0] * missing + _block_inverse(cov, both)


def _outer(vector: Expression) -> Expression:
    return Product((vector, vector), ((0,), (1,)), (0, 1))


class _Ports(NamedTuple):
    """What a density calls its mean and its matrix, whose `kind` is "cov" or "precision"."""

    mean: str
    matrix: str
    kind: str


class KnownCovariance(NamedTuple):
    """The density `factor`, whose precision is the product of the scalars `scales` and the inverse of `cov`.

    `seen` is a known vector of zeros and ones in each method.
    """

    factor: "Factor"
    ports: _Ports
    cov: Expression
    scales: tuple[Expression, ...]

    @classmethod
    def of(cls, factor: "Factor", ports: _Ports) -> Self | None:
        """None if the matrix is learned. A gate may choose among known ones."""
        matrix, scales = factor.arguments[ports.matrix], list[Expression]()
        if ports.kind == "cov":
            return cls(factor, ports, matrix, ())
        while _is_learned(matrix) and isinstance(matrix, Product) and matrix.elementwise and () in matrix.subscripts:
            scale, matrix = sorted(matrix.children, key=lambda child: len(child.shape))
            scales.append(scale)
        return None if _is_learned(matrix) else cls(factor, ports, inverse(matrix), tuple(scales))

    def _of_seen(self, function: Any, seen: Expression, kept: int = 2) -> Expression:
        return OfMeans((self.cov, _outer(seen)), function.__name__.strip("_"), function, 2, kept)

    def log_density(self, x: Expression, seen: Expression) -> Expression:
        """Of the coordinates that are seen, with the others integrated out."""
        squares = quadratic_form(x - self.factor.arguments[self.ports.mean], self._of_seen(_block_inverse, seen))
        each = reduce(operator.add, map(log, self.scales), -LOG_2PI)
        scaled = reduce(operator.mul, self.scales, squares)
        return 0.5 * (total(seen) * each - self._of_seen(_block_logdet, seen, 0) - scaled)

    def given_seen(self, x: Expression, seen: Expression) -> "Factor":
        """The density of the missing coordinates given the others, which keep their own distribution."""
        mean, gain = self.factor.arguments[self.ports.mean], self._of_seen(_gain, seen)
        precision = reduce(operator.mul, self.scales, self._of_seen(_conditional_precision, seen))
        kept = (np.eye(x.shape[0]) - gain) @ (mean if mean.shape else mean * np.ones(x.shape))
        matrix = inverse(precision) if self.ports.kind == "cov" else precision
        return self.factor.with_arguments({self.ports.mean: kept + gain @ x, self.ports.matrix: matrix})


def _marginal_precision(precision: np.ndarray, missing: np.ndarray, both: np.ndarray) -> np.ndarray:
    return (precision - precision @ missing @ precision) * both


def _missing_logdet(precision: np.ndarray, neither: np.ndarray, *_: np.ndarray) -> np.ndarray:
    return _block_logdet(precision, neither)


def _completed_squares(precision: np.ndarray, _: np.ndarray, missing: np.ndarray, squares: np.ndarray) -> np.ndarray:
    completion = np.eye(precision.shape[-1]) - missing @ precision
    return completion @ squares @ completion.mT + missing


class LearnedCovariance(NamedTuple):
    """A bound, in which q of the missing coordinates is their regression on the seen ones' distance from the mean.

    So they follow an uncertain mean, and do not hold it in place. The best such regression is that of the expected
    precision. As it is the best, the precision's message treats it as fixed, and is the E step of EM.
    """

    mean: Expression
    precision: Expression

    def log_density(self, x: Expression, seen: Expression) -> Expression:
        precision, residual, neither = self.precision, x - self.mean, _outer(1 - seen)
        missing = OfMeans((precision, neither), "missing_covariance", _block_inverse, 2, 2)
        marginal = OfMeans((precision, missing, _outer(seen)), "marginal_precision", _marginal_precision, 2, 2)
        # This term sends the precision its message for the quadratic form too.
        inputs = precision, neither, missing, OfMeans((_outer(residual),), "squares", identity, 2, 2)
        rest = OfMeans(inputs, "missing_logdet", _missing_logdet, 2, 0, (_completed_squares,))
        return 0.5 * (logdet(precision) - total(seen) * LOG_2PI - quadratic_form(residual, marginal) - rest)


def marginals_of(density: FactorNode) -> KnownCovariance | LearnedCovariance | None:
    """How a density's missing coordinates are integrated out, if it is a Gaussian vector's and they can be.

    Under a gate, a learned matrix would be inverted for each row and state in each sweep.
    """
    factor: Any = density.factor
    if density.out is None or not any(len(x.shape) == 2 for x in factor.arguments.values()):
        return None
    traits = factor.traits(density.out.family)
    if not traits.correlated or traits.spread is None:
        return None
    ports = _Ports(traits.mean, *traits.spread)
    if known := KnownCovariance.of(factor, ports):
        return known
    mean, precision = factor.arguments[ports.mean], factor.arguments[ports.matrix]
    latent = (x for x in (*mean.walk(), *precision.walk()) if isinstance(x, Variable) and not x.complete)
    return None if any(isinstance(x.family, Discrete) for x in latent) else LearnedCovariance(mean, precision)


def _is_learned(matrix: Expression) -> bool:
    return any(isinstance(leaf, Variable) and not leaf.complete for leaf in matrix.operands())
