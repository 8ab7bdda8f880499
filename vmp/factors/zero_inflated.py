from typing import Any

import numpy as np
from scipy.special import expit

from ..errors import ArgumentError, ModelError
from ..families.base import Family, Summary
from ..families.inflated import Inflated
from ..graph.data.arrays import culprit
from ..graph.evaluate import evaluate
from ..graph.expansion.smooth import smooth
from ..graph.expressions import Apply, Expression
from ..graph.factor import Distribution
from ..graph.functions import log, log1m, log_factorial, softplus
from ..graph.nodes import Variable
from ..graph.port import exactly_one
from ..graph.traits import Arguments
from ..graph.validate import is_unknown
from ..kernels.quadrature.smooth import Curve
from ..kernels.special import log_add
from .negative_binomial import NegativeBinomial
from .poisson import Poisson
from .ports import LOCATION, PROBABILITY
from .wrapping import Wrapping


def _is_zero(counts: np.ndarray) -> np.ndarray:
    return 1.0 * (counts == 0)


def _either(half: np.ndarray, log_chance: np.ndarray) -> np.ndarray:
    """Each is exponentiated before they are broadcast together, which leaves one log for each node."""
    return np.log(np.exp(np.clip(2 * half, -700.0, 700.0)) + np.exp(np.maximum(log_chance, -700.0)))


def _poisson_zero(log_rate: np.ndarray, half: np.ndarray) -> np.ndarray:
    return _either(half, -np.exp(np.minimum(log_rate, 200.0)))


def _negative_binomial_zero(log_mean: np.ndarray, log_dispersion: np.ndarray, half: np.ndarray) -> np.ndarray:
    return _either(half, -np.exp(log_dispersion) * log_add(np.zeros(()), log_mean - log_dispersion))


def _poisson(log_rate: np.ndarray, logits: np.ndarray, x: np.ndarray) -> np.ndarray:
    counted = x * log_rate - np.exp(np.minimum(log_rate, 200.0))
    return np.where(x > 0, counted, log_add(logits, counted)) - log_add(np.zeros(()), logits)


_POISSON = Curve(_poisson, 2, jet="zero_inflated_poisson")  # all but log x!, so that each predictor is read once
# log(odds of an extra zero + the count's own chance of zero), of the logs of the count's arguments and of half the log
# odds, along which it bends twice as slowly
_ZEROS: dict[type, Curve] = {Poisson: Curve(_poisson_zero, 2), NegativeBinomial: Curve(_negative_binomial_zero, 3)}


class ZeroInflated(Wrapping):
    """A count that is zero with some probability, and otherwise comes from another distribution (Lambert, 1992).

    Parameters
    ----------
    distribution : Distribution
        A `Poisson` or a `NegativeBinomial`, whose arguments are products.
    p : array_like or Expression, optional
        The probability of an extra zero: known and under 1, or a Beta variable. Give this or `logits`.
    logits : array_like or Expression, optional
        Its log odds: known values and Gaussian variables, in sums and products.

    Notes
    -----
    Which zeros are extra is summed out, so q can keep the two predictors joint. The variable is observed, perhaps
    with gaps.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> share = g.add("share", vmp.Beta(1, 1))
    >>> _ = g.add("y", vmp.ZeroInflated(vmp.Poisson(20), p=share), g.plate("row", 3), observed=[0, 18, 25])
    >>> print(vmp.infer(g)["share"].mean.round(2))
    0.4
    """

    own_ports = {"p": PROBABILITY, "logits": LOCATION}

    def __init__(self, distribution: Distribution, p: Any = None, *, logits: Any = None) -> None:
        if type(distribution) not in _ZEROS:
            raise ModelError(f"ZeroInflated takes a Poisson or a NegativeBinomial, and {distribution!r} is neither.")
        super().__init__(distribution, **exactly_one(self, p=p, logits=logits))

    def check(self, out: Variable | None) -> None:
        super().check(out)
        self.distribution.check(out)
        if "p" in self.arguments and not is_unknown(p := self.arguments["p"]):
            values = evaluate(p)[0]
            if (bad := values >= 1).any():
                raise ArgumentError(f"in p, {culprit(values, bad)} is not under 1.")

    def log_density(self, x: Expression, p: Any = None, logits: Any = None, **arguments: Any) -> Expression:
        if p is None and "rate" in arguments:
            return smooth("ZeroInflated", _POISSON, log(arguments["rate"]), logits, x) - log_factorial(x)
        odds, counted = (logits, -softplus(logits)) if p is None else (log(p) - log1m(p), log1m(p))
        inner, is_zero = self.distribution, Apply((x,), "is_zero", _is_zero)
        logs = (log(arguments[port]) for port in inner.ports)
        zeros = smooth("zero_inflated", _ZEROS[type(inner)], *logs, 0.5 * odds, where=is_zero)
        return counted + zeros + (1 - is_zero) * inner.log_density(x, **arguments)

    def at(self, family: Family, arguments: Arguments) -> Summary:
        """As `Distribution.at`."""
        p, logits = self._aligned(family, arguments, {"p": 0.0, "logits": 0.0})
        inner = self.distribution.at(family, self._others(arguments))
        return Inflated(family, inner, p if "p" in arguments else expit(logits))
