import math
from dataclasses import replace
from typing import Any

import numpy as np

from .. import families
from ..errors import DataError
from ..families.base import Summary, scipy_stats, with_ndim
from ..families.derived import GammaPoisson
from ..graph.data.arrays import culprit
from ..graph.evaluate import along, evaluate
from ..graph.expansion.rules import Nonlinear, Reads
from ..graph.expansion.smooth import smooth
from ..graph.expressions import Expression
from ..graph.factor import Elementwise
from ..graph.functions import gammaln, log, log_factorial
from ..graph.nodes import Variable, sizes
from ..graph.port import Port
from ..graph.traits import Arguments
from ..graph.validate import known_parts
from ..kernels import links
from ..kernels.quadrature.smooth import Curve
from ..kernels.special import log_add
from .ports import LOCATION, SHAPE


def _powers(log_mean: np.ndarray, counts: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
    odds = log_mean - np.log(dispersion)
    return counts * odds - (counts + dispersion) * log_add(np.zeros(()), odds)


def _powers_of_logs(log_mean: np.ndarray, log_dispersion: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return _powers(log_mean, counts, np.exp(np.minimum(log_dispersion, 200.0)))


_POWERS = Curve(_powers_of_logs, 2, jet="negative_binomial")
_MANY = 4096  # rows; they leave the log of a dispersion that they share as good as Gaussian


def _expected_powers(log_mean: links.Moments, counts: np.ndarray, dispersion: np.ndarray) -> tuple[Any, ...]:
    odds, trials = log_mean[0] - np.log(dispersion), counts + dispersion
    # Written with the side of the logistic curve that is small, so that a large count cancels nothing.
    sign, linear = np.where(odds > 0, -1.0, 1.0), np.where(odds > 0, -dispersion, counts)
    value, (by_mean, by_variance) = links.softplus((sign * odds, log_mean[1]))
    return linear * odds - trials * value, (linear - trials * sign * by_mean, -trials * by_variance)


class NegativeBinomial(Elementwise):
    """A count with variance `mean + mean^2 / dispersion`, elementwise over any shape.

    Parameters
    ----------
    mean : array_like or Expression
        Known values, positive or Bernoulli variables, `vmp.exp` of Gaussian ones, and their products.
    dispersion : array_like or Expression
        Positive: known, or a Gamma variable times known values. A large one gives the Poisson distribution.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> _ = g.add("visits", vmp.NegativeBinomial(4, dispersion=2), observed=3)
    >>> print(vmp.infer(g).predict("visits").var.round(2))
    12.0
    """

    kind = families.Poisson
    ports = {
        "mean": Port(
            families.domains.NOT_NEGATIVE,
            (families.Gamma, families.Bernoulli),
            "known values, positive or Bernoulli variables, vmp.exp of Gaussian ones, and their products",
            arithmetic=True,
            exponent=LOCATION,
        ),
        "dispersion": replace(SHAPE, start=1.0),
    }

    def __init__(self, mean: Any, *, dispersion: Any) -> None:
        super().__init__(mean=mean, dispersion=dispersion)

    def check(self, out: Variable | None) -> None:
        """A mean is a product, so a known factor of zero leaves no chance of a positive count."""
        for part in known_parts(self.arguments["mean"]) if out is not None and out.observed is not None else ():
            if out is not None and set(part.plates) <= set(out.plates) and part.shape in ((), out.shape):
                zero = along(evaluate(part), part.plates, out.plates)[0] == 0
                if zero.any() and (bad := with_ndim(zero, out.numbers.ndim) & (out.with_gaps > 0)).any():
                    raise DataError(
                        f"in observed, {culprit(out.numbers, bad)} has probability zero, because {part} is zero "
                        "there. Correct one of the two, or mark the count missing."
                    )

    def log_density(self, x: Expression, mean: Expression, dispersion: Expression) -> Expression:
        if isinstance(dispersion, Variable) and not dispersion.plates and math.prod(sizes(x.plates)) >= _MANY:
            powers = smooth("negative_binomial", _POWERS, log(mean), log(dispersion), x)
        else:
            reads = (Reads.GAUSSIAN, Reads.VALUE, Reads.GAMMA)
            powers = Nonlinear((log(mean), x, dispersion), "negative_binomial", _powers, 0, 0, _expected_powers, reads)
        return powers + gammaln(x + dispersion) - gammaln(dispersion) - log_factorial(x)

    def to_scipy(self, mean: np.ndarray, dispersion: np.ndarray) -> Any:
        """The distribution at known arguments."""
        return scipy_stats().nbinom(dispersion, dispersion / (dispersion + mean))

    def at(self, family: families.Family, arguments: Arguments) -> Summary:
        """As `Distribution.at`."""
        return GammaPoisson(family, super().at(family, arguments).to_scipy())
