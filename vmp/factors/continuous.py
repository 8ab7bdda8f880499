"""What the distributions that can be censored or truncated share."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from ..errors import DataError
from ..families import Beta, Gamma, Gaussian, domains
from ..graph.data.arrays import outside
from ..graph.expansion.smooth import smooth
from ..graph.expressions import Apply, Expression, as_expression
from ..graph.factor import Elementwise
from ..graph.functions import log
from ..graph.nodes import Variable
from ..kernels.quadrature import laws


def _log_end(values: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(np.maximum(values, 0.0))


def finite_end(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(low), low, np.where(np.isfinite(high), high, 0.0))


class Continuous(Elementwise):
    """A subclass defines ``law(self, **arguments)``: a `Law`, and that law's parameters as predictors.

    The law of a positive variable is that of its log.
    """

    law: Callable[..., tuple[Any, ...]]
    seen: ClassVar[domains.Domain | None] = None  # what may be observed, if its family allows more
    inside: ClassVar[float] = 0.5  # a value that each of them allows

    def support(self, arguments: dict[str, Any]) -> tuple[Any, ...]:
        """The least and the greatest value."""
        return {Gaussian: (-np.inf, np.inf), Gamma: (0.0, np.inf), Beta: (0.0, 1.0)}[self.kind]

    def check(self, out: Variable | None) -> None:
        if out is not None and out.observed is not None and self.seen and (fault := outside(self.seen, out.observed)):
            raise DataError(f"in observed, {fault}.")

    def log_density_where(self, x: Expression, where: Expression, **arguments: Any) -> Expression:
        """The log density where `where` is 1."""
        return where * self.log_density(x, **arguments)

    def log_probability(
        self, ends: tuple[Any, ...], arguments: dict[str, Any], bounds: tuple[Any, ...] = (), where: Any = 1.0
    ) -> Expression:
        """The log density at one end, or the log probability between two; given that it lies within any `bounds`."""
        (law, first, *others), points = self.law(**arguments), [as_expression(x) for x in (*ends, *bounds)]
        if self.kind is Gamma:
            points = [Apply((x,), "log_end", _log_end) for x in points]
        elif self.kind is Gaussian:  # measured from the data, which may be far larger than its spread
            origin = Apply((points[0], points[len(ends) - 1]), "finite_end", finite_end)
            first, points = first - origin, [Apply((x, origin), "subtract", np.subtract) for x in points]
        curve = laws.survival(law) if ends[-1] is np.inf else laws.curve(law, len(ends) == 1)
        logs = smooth(type(self).__name__, curve, first, *others, *points, where=where)
        return logs - where * log(ends[0]) if self.kind is Gamma and len(ends) == 1 else logs

    def right_censored(self, x: Expression, censored: Expression, **arguments: Any) -> Expression:
        """log P(X > x) where `censored` is 1, and the log density elsewhere."""
        return censored_within(self, (x, np.inf), censored, arguments)


def _if_seen(values: np.ndarray, censored: np.ndarray) -> np.ndarray:
    return np.where(censored != 0, Continuous.inside, values)


def censored_within(factor: Any, ends: tuple[Any, Any], censored: Expression, arguments: dict[str, Any]) -> Expression:
    """The log probability between the ends where `censored` is 1, and elsewhere the log density at the first."""
    density = factor.log_density_where(Apply((ends[0], censored), "if_seen", _if_seen), 1 - censored, **arguments)
    return density + factor.log_probability(ends, arguments, where=censored)


def log_sd(sd: Any = None, variance: Any = None, precision: Any = None) -> Expression:
    """From whichever is given."""
    return log(sd) if sd is not None else -0.5 * log(precision) if variance is None else 0.5 * log(variance)
