"""Functions of expressions, for models and for the log-densities of factors."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from scipy import special as scipy_special

from ..errors import ModelError
from ..kernels import linalg, links, special
from ..kernels.links import softmax_bound
from .elementwise import exp as exp
from .expansion.rules import Nonlinear, Reads
from .expressions import Add, Apply, Choice, Constant, Expression, Indexed, PlateSum, Product, as_expression
from .plates import Plate


def plate_sum(expression: Expression, over: Plate | str) -> Expression:
    """The sum of an expression over one of its plates.

    Parameters
    ----------
    expression : Expression
    over : Plate or str
        One of its plates, which has no counts.

    Returns
    -------
    Expression
        Of the same shape, on the other plates.
    """
    expression = as_expression(expression)
    name = over if isinstance(over, str) else None
    plate = next((plate for plate in expression.plates if plate is over or plate.name == name), None)
    plate = plate if plate is not None else next((x for x in expression.plates if x.name.endswith(f"/{name}")), None)
    if plate is None:
        names = [plate.name for plate in expression.plates]
        raise ModelError(f"cannot sum {expression} over {over!r}: its plates are {names}.")
    if plate.counts is not None:
        raise ModelError(f"cannot sum over {plate.name!r}, which has counts. Repeat its elements instead.")
    return PlateSum((expression,), plate)


def _before_indices(function: Callable[[Expression], Expression], indexed: Expression) -> Expression:
    """`function(table)[indices]` for `table[indices]`: a table is smaller than its look-ups."""
    table, *indices = indexed.children
    return indexed.with_children(function(table), *indices)


def statistic(name: str, function: Callable[..., np.ndarray], *arguments: Any, core: int = 0) -> Expression:
    """Any function of known values; of a latent variable, one of its sufficient statistics.

    Parameters
    ----------
    name : str
        What a latent variable's family calls that statistic. If it has none, the factor is refused as not conjugate.
    function : callable
        Takes and returns NumPy arrays.
    *arguments : Expression or array_like
        Known values, discrete variables, or one latent variable alone.
    core : int
        How many last axes of the value the function reduces. With 0 it is elementwise.

    Returns
    -------
    Expression
        With the arguments' shape, less those axes.

    Examples
    --------
    >>> from vmp.extend import statistic
    >>> statistic("norm", lambda x: np.linalg.norm(x, axis=-1), [3.0, 4.0], core=1).shape
    ()
    """
    first, *rest = map(as_expression, arguments)
    if not rest and (isinstance(first, Indexed) or (isinstance(first, Choice) and not core)):
        return _before_indices(lambda table: statistic(name, function, table, core=core), first)
    return Apply((first, *rest), name, function, core)


def _log_magnitude(values: np.ndarray) -> np.ndarray:
    return special.log(abs(values))


def log(expression: Expression) -> Expression:
    """The natural log, elementwise. That of a product is the sum of its factors' logs.

    Parameters
    ----------
    expression : Expression
        Known values, variables whose family has the statistic "log", `vmp.exp` of anything, and their products
        and powers.

    Returns
    -------
    Expression
        Of the same shape.
    """
    return _log(expression, special.log)


def as_power(expression: Expression) -> tuple[Expression, float] | None:
    """The base and the power, if it is something to the power of one known number."""
    if not isinstance(expression, Apply) or expression.name not in ("reciprocal", "power"):
        return None
    base, power = (*expression.children, as_expression(-1.0))[:2]
    return (base, float(power.values)) if isinstance(power, Constant) and not power.shape else None


def placed_scalars(expression: Expression) -> list[tuple[np.ndarray, Expression]] | None:
    """If it is a sum of known vectors times scalars, of which no two reach one coordinate: each vector and scalar."""
    if not (isinstance(expression, Add) and expression.shape and expression.children[1:]):
        return None
    found = []
    for term in expression.children:
        factors = term.children if isinstance(term, Product) and term.elementwise else (term, as_expression(1.0))
        vector, scalar, *more = sorted(factors, key=lambda x: not x.shape)
        if more or scalar.shape or not (isinstance(vector, Constant) and vector.shape):
            return None
        found.append((vector.values, scalar))
    return found if np.max(sum(vector != 0 for vector, _ in found)) <= 1 else None


def _log(expression: Expression, of_known: Callable[[np.ndarray], np.ndarray]) -> Expression:
    if expression.exponent is not None:
        return expression.exponent
    if isinstance(expression, Add) and len(expression.children) == 1:
        return _log(expression.children[0], of_known)
    if isinstance(expression, Product) and expression.elementwise:
        # A positive product may have negative factors, as x * x does.
        return reduce(operator.add, [_log(child, _log_magnitude) for child in expression.children])
    if (found := as_power(expression)) and any(hasattr(leaf, "family") for leaf in found[0].operands()):
        return found[1] * _log(found[0], _log_magnitude)
    if (placed := placed_scalars(expression)) and np.all(whole := np.sum([x for x, _ in placed], 0)):
        known = as_expression(of_known(whole))
        return sum((as_expression(vector != 0) * _log(scalar, of_known) for vector, scalar in placed), known)
    if isinstance(expression, Choice):
        return _before_indices(partial(_log, of_known=of_known), expression)
    return statistic("log", of_known, expression)


def log1m(expression: Expression) -> Expression:
    """log(1 - expression), elementwise.

    Parameters
    ----------
    expression : Expression
        Known values, or a Beta variable.

    Returns
    -------
    Expression
        Of the same shape.
    """
    return statistic("log1m", special.log1m, expression)


def _softplus(values: np.ndarray) -> np.ndarray:
    return special.log_add(values, np.zeros(()))


def softplus(expression: Expression) -> Expression:
    """log(1 + exp(expression))."""
    return Nonlinear((expression,), "softplus", _softplus, kernel=links.softplus, reads=(Reads.GAUSSIAN,))


def _log_sum_exp(logits: np.ndarray) -> np.ndarray:
    return special.softmax(logits)[1][..., 0]


def log_sum_exp(logits: Expression) -> Expression:
    """Of a vector. Its expectation is replaced by an upper bound."""
    return Nonlinear((logits,), "log_sum_exp", _log_sum_exp, 1, kernel=softmax_bound.log_sum_exp, reads=(Reads.VECTOR,))


def _log_probit(probits: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    return scipy_special.log_ndtr((2 * outcomes - 1) * probits)


def log_probit(probits: Expression, outcome: Expression) -> Expression:
    """log Phi(probits) for an outcome of 1, and log Phi(-probits) for 0."""
    reads = (Reads.GAUSSIAN, Reads.VALUE)
    return Nonlinear((probits, outcome), "log_probit", _log_probit, kernel=links.log_probit, reads=reads)


def _xlog(counts: np.ndarray, rate: np.ndarray) -> np.ndarray:
    return counts * special.log(rate)


def xlog(counts: Expression, rate: Expression) -> Expression:
    """counts log(rate). Where the rate is a sum of latent terms, its expectation is the tightest lower bound."""
    return Apply((counts, rate), "xlog", _xlog)


def logdet(matrix: Expression) -> Expression:
    """The log determinant of a positive definite matrix.

    Parameters
    ----------
    matrix : Expression, shape (D, D)
        Known, or a Wishart variable. A scalar may multiply it.

    Returns
    -------
    Expression
        A scalar.
    """
    if isinstance(matrix, Product) and matrix.elementwise and () in matrix.subscripts:
        scalar, inner = sorted(matrix.children, key=lambda child: len(child.shape))
        return inner.shape[0] * _log(scalar, _log_magnitude) + logdet(inner)
    if isinstance(matrix, Indexed):
        return _before_indices(logdet, matrix)
    return statistic("logdet", special.logdet, matrix, core=2)


def _inverse(matrices: np.ndarray) -> np.ndarray:
    return linalg.invert(matrices)[0]


def inverse(matrix: Expression) -> Expression:
    """The inverse of a positive definite matrix.

    Parameters
    ----------
    matrix : Expression, shape (D, D)
        Known.

    Returns
    -------
    Expression
        Of shape (D, D).
    """
    if isinstance(matrix, Indexed):
        return _before_indices(inverse, matrix)
    return Apply((matrix,), "inverse", _inverse, 2, 2)


def _gammaln_alone(values: np.ndarray) -> tuple[np.ndarray]:
    return (scipy_special.gammaln(values),)


def gammaln(expression: Expression) -> Expression:
    """The log of the gamma function, elementwise.

    Parameters
    ----------
    expression : Expression
        Known values, or Gamma variables, for which its expectation is by quadrature.

    Returns
    -------
    Expression
        Of the same shape.
    """
    if isinstance(expression, Choice):
        return _before_indices(gammaln, expression)
    return Nonlinear((expression,), "gammaln", scipy_special.gammaln, kernel=_gammaln_alone, reads=(Reads.GAMMA,))


def log_factorial(expression: Expression) -> Expression:
    """log(n!), elementwise.

    Parameters
    ----------
    expression : Expression
        Counts.

    Returns
    -------
    Expression
        Of the same shape.
    """
    return statistic("log_factorial", special.log_factorial, expression)


def total(expression: Expression) -> Expression:
    """The sum over the value's own axes. For a sum over a plate, use `vmp.sum`.

    Parameters
    ----------
    expression : Expression

    Returns
    -------
    Expression
        A scalar for each plate element.
    """
    return Product((expression,), (tuple(range(len(expression.shape))),), ())


def quadratic_form(vector: Expression, matrix: Expression) -> Expression:
    """`vector @ matrix @ vector`, for one vector on both sides.

    Parameters
    ----------
    vector : Expression, shape (D,)
    matrix : Expression, shape (D, D)

    Returns
    -------
    Expression
        A scalar.
    """
    return Product((vector, matrix, vector), ((0,), (0, 1), (1,)), ())
