from typing import Any

import numpy as np

from ..errors import ArgumentError, DataError, ModelError
from ..families.base import Family, Summary
from ..families.clipped import Restricted
from ..graph.data.arrays import culprit
from ..graph.evaluate import evaluate
from ..graph.expressions import Apply, Expression, as_expression
from ..graph.factor import Distribution
from ..graph.functions import log
from ..graph.nodes import Variable
from ..graph.traits import Arguments
from .continuous import censored_within
from .wrapping import BOUND, NO_BOUNDS, Wrapping, beside, require_continuous, require_ordered


def _is_within(values: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    return 1.0 * ((lower <= values) & (values <= upper))


class Truncated(Wrapping):
    """A distribution given that its value lies between bounds: data from which all other rows were left out.

    Parameters
    ----------
    distribution : Distribution
        A `Normal`, `StudentT`, `Gamma`, `LogNormal`, `Beta`, `Weibull` or `Exponential`.
    lower, upper : array_like or Expression, optional
        Known, and through `g.data` if they differ by row. Give one or both. In survival data, `lower` is the time at
        which a subject entered the study.

    Notes
    -----
    The variable is observed, perhaps with gaps. To bound a latent one, use `g.constrain`, or a prior such as
    `HalfNormal`.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> mean = g.add("mean", vmp.Normal(0, sd=1))
    >>> _ = g.add("y", vmp.Truncated(vmp.Normal(mean, sd=1), lower=0), g.plate("row", 3), observed=[0.1, 0.4, 1.0])
    >>> print(vmp.infer(g)["mean"].mean.round(1))
    -0.5
    """

    own_ports = dict.fromkeys(NO_BOUNDS, BOUND)

    def __init__(self, distribution: Distribution, lower: Any = None, upper: Any = None) -> None:
        require_continuous("Truncated", distribution)
        if lower is None and upper is None:
            raise ModelError("Truncated needs lower, upper or both.")
        super().__init__(distribution, lower=lower, upper=upper)

    def _bounds(self, arguments: dict[str, Any]) -> tuple[Expression, ...]:
        return tuple(as_expression(arguments.get(*default)) for default in NO_BOUNDS.items())

    def support(self, arguments: dict[str, Any]) -> tuple[Expression, ...]:
        """The least and the greatest value."""
        (lower, upper), (least, most) = self._bounds(arguments), map(as_expression, self._inner.support({}))
        return Apply((lower, least), "maximum", np.maximum), Apply((upper, most), "minimum", np.minimum)

    def check(self, out: Variable | None) -> None:
        super().check(out)
        require_ordered(self.arguments)
        least, most = self.support(self.arguments)
        if not evaluate(Apply((least, most), "less", np.less)).all():
            raise ArgumentError(f"the bounds leave a {type(self._inner).__name__} no values. Widen them.")
        self.distribution.check(out)
        if out is not None:
            values, (lower, upper) = out.with_gaps, (beside(out, x) for x in self._bounds(self.arguments))
            if (bad := (values < lower) | (values > upper)).any():
                raise DataError(
                    f"in observed, {culprit(values, bad)} lies outside the bounds. Drop that row; or, if it stands "
                    "for a value beyond a limit, use vmp.Censored."
                )

    def log_density(self, x: Expression, **arguments: Any) -> Expression:
        return self.log_density_where(x, 1.0, **arguments)

    def log_density_where(self, x: Expression, where: Any, **arguments: Any) -> Expression:
        """The density and its normaliser are one function, so that the errors of their expectations cancel."""
        bounds, inner = self._bounds(arguments), self.distribution
        within = Apply((x, *bounds), "is_within", _is_within)
        return inner.log_probability((x,), self._others(arguments), bounds, where * within) + where * log(within)

    def log_probability(self, ends: tuple[Any, ...], arguments: dict[str, Any], where: Any) -> Expression:
        """Of an interval, as `Continuous.log_probability`."""
        bounds = self._bounds(arguments)
        ends = tuple(Apply((as_expression(end), *bounds), "clip", np.clip) for end in ends)
        return self.distribution.log_probability(ends, self._others(arguments), bounds, where)

    def right_censored(self, x: Expression, censored: Expression, **arguments: Any) -> Expression:
        """As `Continuous.right_censored`."""
        return censored_within(self, (x, np.inf), censored, arguments)

    def at(self, family: Family, arguments: Arguments) -> Summary:
        """As `Distribution.at`."""
        inner = self.distribution.at(family, self._others(arguments))
        return Restricted(family, inner, *self._aligned(family, arguments, NO_BOUNDS))
