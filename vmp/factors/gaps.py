"""A Gaussian vector with some coordinates missing, which are integrated out.

In each function, `both` is 1 where a matrix's row and column are both of coordinates that are seen, and else 0.
"""

import operator
from functools import reduce
from typing import Any, NamedTuple, Self

import numpy as np

from ..families.base import identity
from ..families.categorical import Discrete
from ..graph.expressions import Expression, Product
from ..graph.factor import Factor
from ..graph.functions import inverse, log, logdet, quadratic_form, total
from ..graph.nodes import Variable
from ..graph.nonlinear import OfMeans
from ..kernels import linalg
from ..kernels.special import LOG_2PI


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


class KnownCovariance(NamedTuple):
    """The density `factor`, whose precision is the product of the scalars `scales` and the inverse of `cov`.

    `seen` is a known vector of zeros and ones in each method.
    """

    factor: Factor
    cov: Expression
    scales: tuple[Expression, ...]

    @classmethod
    def of(cls, factor: Factor) -> Self | None:
        """None if the matrix is learned. A gate may choose among known ones."""
        if "cov" in factor.arguments:
            return cls(factor, factor.arguments["cov"], ())
        matrix, scales = factor.arguments["precision"], list[Expression]()
        while _is_learned(matrix) and isinstance(matrix, Product) and matrix.elementwise and () in matrix.subscripts:
            scale, matrix = sorted(matrix.children, key=lambda child: len(child.shape))
            scales.append(scale)
        return None if _is_learned(matrix) else cls(factor, inverse(matrix), tuple(scales))

    def _of_seen(self, function: Any, seen: Expression, kept: int = 2) -> Expression:
        return OfMeans((self.cov, _outer(seen)), function.__name__.strip("_"), function, 2, kept)

    def log_density(self, x: Expression, seen: Expression) -> Expression:
        """Of the coordinates that are seen, with the others integrated out."""
        squares = quadratic_form(x - self.factor.arguments["mean"], self._of_seen(_block_inverse, seen))
        each = reduce(operator.add, map(log, self.scales), -LOG_2PI)
        scaled = reduce(operator.mul, self.scales, squares)
        return 0.5 * (total(seen) * each - self._of_seen(_block_logdet, seen, 0) - scaled)

    def given_seen(self, x: Expression, seen: Expression) -> Factor:
        """The density of the missing coordinates given the others, which keep their own distribution."""
        mean, gain = self.factor.arguments["mean"], self._of_seen(_gain, seen)
        precision = reduce(operator.mul, self.scales, self._of_seen(_conditional_precision, seen))
        kept = (np.eye(x.shape[0]) - gain) @ (mean if mean.shape else mean * np.ones(x.shape))
        return self.factor.with_arguments({"mean": kept + gain @ x, "precision": precision})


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


def marginals_of(factor: Factor) -> KnownCovariance | LearnedCovariance | None:
    """`Factor.marginals`. Under a gate, a learned matrix would be inverted for each row and state in each sweep."""
    if known := KnownCovariance.of(factor):
        return known
    mean, precision = factor.arguments["mean"], factor.arguments["precision"]
    latent = (x for x in (*mean.walk(), *precision.walk()) if isinstance(x, Variable) and not x.complete)
    return None if any(isinstance(x.family, Discrete) for x in latent) else LearnedCovariance(mean, precision)


def _is_learned(matrix: Expression) -> bool:
    return any(isinstance(leaf, Variable) and not leaf.complete for leaf in matrix.operands())
