from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..errors import DataError, ModelError
from ..families import Beta, Gaussian, domains
from ..families.base import Family, Summary
from ..families.clipped import Clipped
from ..graph.data.arrays import culprit
from ..graph.expressions import Apply, Expression, as_expression
from ..graph.factor import Distribution, Threshold
from ..graph.nodes import Variable
from ..graph.port import Port
from ..graph.traits import Arguments
from ..kernels.quadrature.laws import recorded_ends
from .continuous import Continuous, censored_within, finite_end
from .truncated import Truncated
from .wrapping import BOUND, NO_BOUNDS, Wrapping, beside, require_continuous, require_ordered

_DEFAULTS = NO_BOUNDS | {"event": 1.0, "until": -np.inf}
_EVENT = domains.Domain("1 for a value that was seen or 0 for one that was censored", lambda x: (x == 0) | (x == 1))


def _end(position: int, *recorded: np.ndarray) -> np.ndarray:
    return recorded_ends(*recorded)[position]


_ENDS = partial(_end, 0), partial(_end, 1)


def _is_censored(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return 1.0 * (low < high)


def _width(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(high - low), high - low, 0.0)


def _is_finite(end: np.ndarray) -> np.ndarray:
    return 1.0 * np.isfinite(end)


class Censored(Wrapping):
    """A distribution some of whose values are known only to lie beyond a bound, or in an interval.

    Parameters
    ----------
    distribution : Distribution
        A `Normal`, `StudentT`, `Gamma`, `LogNormal`, `Beta`, `Weibull` or `Exponential`, which may be `Truncated`.
    lower, upper : array_like or Expression, optional
        The limits of what can be seen. A value at or past one means "beyond it". Predictions and samples are of what
        would be seen, so they are clipped to the limits.
    event : array_like or Expression, optional
        As survival data is held: 1 where the value was seen, and 0 where the true one is larger.
    until : array_like or Expression, optional
        The true value lies between the observed one and this, which is equal where it was seen. An interval with no
        upper end has an `event` of 0, and its `until` is not read.

    Notes
    -----
    All four are known, and go through `g.data` if they differ by row. Give at least one. `event` and `until` only
    say how the observations were recorded, so predictions neither need nor follow them.
    The variable is observed, perhaps with gaps. A censored value is scored by its probability.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> mean = g.add("mean", vmp.Normal(0, sd=10))
    >>> _ = g.add("y", vmp.Censored(vmp.Normal(mean, sd=1), lower=0), g.plate("row", 4), observed=[0, 0, 0, 0.5])
    >>> print(vmp.infer(g)["mean"].mean.round(1))
    -0.8
    """

    own_ports = {"lower": BOUND, "upper": BOUND, "event": Port(_EVENT), "until": BOUND}
    records = ("event", "until")

    def __init__(
        self, distribution: Distribution, lower: Any = None, upper: Any = None, *, event: Any = None, until: Any = None
    ) -> None:
        require_continuous("Censored", distribution, (Truncated,))
        if all(x is None for x in (lower, upper, event, until)):
            raise ModelError("Censored needs lower, upper, event or until.")
        super().__init__(distribution, lower=lower, upper=upper, event=event, until=until)

    @property
    def family(self) -> Family:
        """A proportion that is censored may be recorded as 0 or 1."""
        return Gaussian(family.shape) if isinstance(family := super().family, Beta) else family

    def check(self, out: Variable | None) -> None:
        super().check(out)
        require_ordered(self.arguments)
        self.distribution.check(None if out is None else self._seen(out))

    def _seen(self, out: Variable) -> Variable:
        """With its censored values, which are checked here, as gaps: they need have no density."""
        recorded = [beside(out, as_expression(self.arguments.get(*default))) for default in _DEFAULTS.items()]
        values, (low, high) = out.with_gaps, recorded_ends(out.with_gaps, *recorded)
        if "until" in self.arguments and (bad := (recorded[-1] < values) & (recorded[-2] != 0)).any():
            raise DataError(f"in observed, {culprit(values, bad)} is over until, which is its interval's upper end.")
        least, most = (beside(out, as_expression(x)) for x in self.distribution.support(self._others(self.arguments)))
        floor = -np.inf if isinstance(self.distribution.family, Gaussian) else 0.0
        if (bad := (low < high) & ((high <= least) | (low >= most))).any():
            raise DataError(
                f"in observed, {culprit(values, bad)} is censored to an interval of probability zero. Move its limit "
                "to the nearest value that could have been told from it."
            )
        if "lower" not in self.arguments and (bad := (low < high) & (values < floor)).any():
            raise DataError(f"in observed, {culprit(values, bad)} is under {floor:g}, which no value can be.")
        seen = copy(out)
        numbers = np.where(low == high, out.numbers, Continuous.inside)
        vars(seen).update(observed=numbers, numbers=numbers, missing=low != high)
        return seen

    def _ends(self, x: Expression, arguments: dict[str, Any]) -> tuple[Expression, Expression]:
        operands = (x, *(as_expression(arguments.get(*default)) for default in _DEFAULTS.items()))
        return Apply(operands, "lower_end", _ENDS[0]), Apply(operands, "upper_end", _ENDS[1])

    def log_density(self, x: Expression, **arguments: Any) -> Expression:
        ends, inner, others = self._ends(x, arguments), self.distribution, self._others(arguments)
        censored = Apply(ends, "is_censored", _is_censored)
        if "lower" in arguments or "until" in arguments:
            return censored_within(inner, ends, censored, others)
        return inner.right_censored(ends[0], censored, **others)

    def threshold(self, x: Expression, **arguments: Any) -> Threshold | None:
        low, high = ends = self._ends(x, arguments)
        if form := self.distribution.threshold(Apply(ends, "finite_end", finite_end), **self._others(arguments)):
            above, below = (Apply((end,), "is_finite", _is_finite) for end in (high, low))
            return form._replace(low=-Apply(ends, "width", _width), above=above, below=below)
        return None

    def at(self, family: Family, arguments: Arguments) -> Summary:
        """As `Distribution.at`."""
        inner = self.distribution.at(replace(self.distribution.family, shape=family.shape), self._others(arguments))
        return Clipped(family, inner, *self._aligned(family, arguments, _DEFAULTS))
