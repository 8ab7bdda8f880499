"""The elementwise functions of expressions that `vmp` names."""

from typing import Any

import numpy as np
from scipy import special

from .expressions import Apply, Expression, as_expression


def exp(expression: Any) -> Expression:
    """The elementwise exponential.

    Parameters
    ----------
    expression : array_like or Expression
        Known values, or sums and products of Gaussian and discrete variables.

    Returns
    -------
    Expression
        Positive, with the same plates and shape. It may be a rate, a precision or an sd.
    """
    return Apply((as_expression(expression),), "exp", np.exp)


def log(expression: Any) -> Expression:
    """The elementwise natural log, as `np.log` of an expression is: for known values, and for what is read from a fit.

    Parameters
    ----------
    expression : array_like or Expression

    Returns
    -------
    Expression
        Of the same shape.

    Examples
    --------
    >>> vmp.log(vmp.FactorGraph().add("rate", vmp.Gamma(2, rate=1)))
    log(rate)
    """
    return Apply((as_expression(expression),), "log", np.log)


def expit(expression: Any) -> Expression:
    """1 / (1 + exp(-expression)), elementwise: for known values, and for what is read from a fit.

    Parameters
    ----------
    expression : array_like or Expression
        Log odds. In a factor, give those themselves, as `logits=`.

    Returns
    -------
    Expression
        Of the same shape.

    Examples
    --------
    >>> vmp.expit(vmp.FactorGraph().add("log_odds", vmp.Normal(0, sd=1)))
    expit(log_odds)
    """
    return Apply((as_expression(expression),), "expit", special.expit)
