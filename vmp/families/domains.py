"""Sets of values: the supports of families, and what a factor's argument may be."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..kernels.linalg import diagonal

_SLACK = 1e-6  # wide enough for values that passed through float32


@dataclass(frozen=True)
class Domain:
    """A set of values.

    Parameters
    ----------
    description : str
        It completes an error message, "3 is not ...".
    contains : callable
        Maps values (..., *value) to booleans (...).
    ndim : int
        The number of axes of one value.
    infinite : bool
        Whether infinite values may pass, which are otherwise refused before `contains` is asked.

    Examples
    --------
    >>> from vmp.extend import Domain
    >>> Domain("an even number", lambda x: x % 2 == 0).contains(np.array([2, 3]))
    array([ True, False])
    """

    description: str
    contains: Callable[[np.ndarray], np.ndarray]
    ndim: int = 0
    infinite: bool = False


def _simplex(x: np.ndarray) -> np.ndarray:
    return (x >= 0).all(-1) & (np.abs(x.sum(-1) - 1) <= _SLACK)


def _least_eigenvalue(x: np.ndarray) -> np.ndarray:
    """Of the correlations, so that it does not depend on units; -inf if the matrix is not symmetric."""
    scale = np.sqrt(np.where(diagonal(x) > 0, diagonal(x), 1.0))
    unit = x / scale[..., :, None] / scale[..., None, :]
    return np.where((np.abs(unit - unit.mT) <= _SLACK).all((-2, -1)), np.linalg.eigvalsh(unit)[..., 0], -np.inf)


def _positive_definite(x: np.ndarray) -> np.ndarray:
    return (diagonal(x) > 0).all(-1) & (_least_eigenvalue(x) > 1e-15 * x.shape[-1])


def _correlation(x: np.ndarray) -> np.ndarray:
    return (np.abs(diagonal(x) - 1) <= _SLACK).all(-1) & _positive_definite(x)


def _positive_semidefinite(x: np.ndarray) -> np.ndarray:
    return ((diagonal(x) > 0) | ~(x.any(-1) | x.any(-2))).all(-1) & (_least_eigenvalue(x) > -_SLACK)


REAL = Domain("a real number", np.isfinite)
POSITIVE = Domain("a positive number", lambda x: x > 0)
NOT_NEGATIVE = Domain("a number that is not negative", lambda x: x >= 0)
COUNT = Domain("a whole number that is not negative", lambda x: (x >= 0) & (x == np.floor(x)))
PROBABILITY = Domain("a probability, from 0 to 1", lambda x: (x >= 0) & (x <= 1))
PROPORTION = Domain("a number strictly between 0 and 1", lambda x: (x > 0) & (x < 1))
SIMPLEX = Domain("a vector of probabilities that sum to 1", _simplex, 1)
OPEN_SIMPLEX = Domain("a vector of positive numbers that sum to 1", lambda x: (x > 0).all(-1) & _simplex(x), 1)
POSITIVE_DEFINITE = Domain("a symmetric positive definite matrix", _positive_definite, 2)
POSITIVE_SEMIDEFINITE = Domain("a symmetric positive semidefinite matrix", _positive_semidefinite, 2)
CORRELATION = Domain("a correlation matrix", _correlation, 2)
