from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from .. import families
from ..errors import ArgumentError
from ..families.base import Family, Summary
from ..families.derived import Probabilities
from ..graph.constraints import Constraint
from ..graph.data.arrays import at, first
from ..graph.evaluate import evaluate
from ..graph.expansion.rules import Nonlinear, Reads
from ..graph.expansion.smooth import smooth
from ..graph.expressions import Expression, Indexed, as_expression
from ..graph.factor import Distribution, Factor, Threshold
from ..graph.nodes import Variable
from ..graph.port import Port, exactly_one
from ..graph.traits import Arguments
from ..graph.validate import is_unknown
from ..kernels.quadrature import thresholds
from ..kernels.quadrature.smooth import Curve
from ..kernels.special import LOG_ZERO
from .ports import LOCATION

_LOGS = {"logits": thresholds.log_logistic, "probits": thresholds.log_normal}


def _ends(half: np.ndarray, above: np.ndarray, below: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.where(above > 0, -half, -np.inf), np.where(below > 0, half, np.inf)


def _log_level(link: str, offset: np.ndarray, half: np.ndarray, above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """`offset` is from the middle of a level, and `half` is half its width."""
    return np.maximum(_LOGS[link](offset, *_ends(np.maximum(half, 0.0), above, below)), LOG_ZERO)


def _expected_level(link: str, offset: Any, half: Any, above: np.ndarray, below: np.ndarray) -> Any:
    expected = thresholds.expected_log_logistic if link == "logits" else thresholds.expected_log_normal
    return expected(offset, *_ends(half, above, below))


_FUNCTIONS = {link: (partial(_log_level, link), partial(_expected_level, link)) for link in _LOGS}


def _learned_level(link: str, half: np.ndarray, offset: np.ndarray, above: np.ndarray, below: np.ndarray) -> Any:
    """A Gaussian lets cutpoints cross, so a level that closes has a steep wall in place of log 0."""
    past = np.minimum(half / thresholds.NARROWEST - 1, 0.0) * (above * below)
    half = np.where(above * below > 0, np.maximum(half, thresholds.NARROWEST), 0.0)
    return _LOGS[link](offset, *_ends(half, above, below)) + past * (1 - 0.5 * past)


def _half_unit(half: np.ndarray, _: np.ndarray) -> np.ndarray:
    return np.where(np.abs(half) < 1e-12, 1.0, np.clip(half, thresholds.NARROWEST, 1.0))  # an outer level has none


_LEARNED = {
    link: Curve(partial(_learned_level, link), 2, _half_unit, "ordered_logit" if link == "logits" else None)
    for link in _LOGS
}
_MANY_ROWS, _MANY_EACH = 1000, 20  # from these on, in all and in each inner level, VMP is as good as EP


class Ordinal(Distribution):
    """One of the ordered levels 0 to K - 1, with P(y <= k) = F(cutpoints[k] - predictor) (McCullagh, 1980).

    Parameters
    ----------
    logits, probits : array_like or Expression
        The predictor: known values and Gaussian variables, in sums and products. F is the logistic function for
        `logits`, and the standard normal's distribution function for `probits`. Give one.
    cutpoints : array_like or Expression, shape (K - 1,)
        Known and increasing; or a Gaussian vector, which is learned and kept in order. Learned cutpoints take
        the place of an intercept.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> quality = g.add("quality", vmp.Normal(0, sd=2))
    >>> _ = g.add("stars", vmp.Ordinal(probits=quality, cutpoints=[-1, 1]), g.plate("review", 3), observed=[2, 1, 2])
    >>> vmp.infer(g).predict("stars").probs[0].round(1)
    array([0. , 0.4, 0.6])
    """

    ports = {
        "logits": LOCATION,
        "probits": LOCATION,
        "cutpoints": Port(
            families.domains.REAL, (families.Gaussian,), "known values and Gaussian variables", arithmetic=True
        ),
    }

    def __init__(self, *, cutpoints: Any, logits: Any = None, probits: Any = None) -> None:
        super().__init__(**exactly_one(self, logits=logits, probits=probits), cutpoints=cutpoints)

    @property
    def _link(self) -> str:
        return "logits" if "logits" in self.arguments else "probits"

    @property
    def family(self) -> families.Categorical:
        self.require_ndim(self._link, 0)
        return families.Categorical(self.require_ndim("cutpoints", 1)[0] + 1)

    def check(self, out: Variable | None) -> None:
        known = not is_unknown(cutpoints := self.arguments["cutpoints"])
        if known and (bad := np.diff(evaluate(cutpoints)[0], prepend=-np.inf) <= 0).any():
            raise ArgumentError(f"cutpoints must increase, and the one{at(first(bad))} does not.")

    def _level(self, x: Expression, cutpoints: Expression) -> tuple[Expression, ...]:
        """The cutpoints under and over the level x, and whether it has each. An outer level's one stands for both."""
        levels, unit = np.arange(cutpoints.shape[0] + 1), np.eye(cutpoints.shape[0])
        tables = [unit.take(levels + shift, 0, mode="clip") @ cutpoints for shift in (-1, 0)]
        return tuple(
            as_expression(table)[..., x] for table in (*tables, 1.0 * (levels > 0), 1.0 * (levels < len(unit)))
        )

    def log_density(self, x: Expression, cutpoints: Expression, logits: Any = None, probits: Any = None) -> Expression:
        link, predictor = ("probits", probits) if logits is None else ("logits", logits)
        (low, high, *sides), (function, kernel) = self._level(x, cutpoints), _FUNCTIONS[link]
        offset, half = predictor - 0.5 * (low + high), 0.5 * (high - low)
        if is_unknown(cutpoints):
            return smooth("log_level", _LEARNED[link], half, offset, *sides)
        reads = Reads.GAUSSIAN, Reads.VALUE, Reads.VALUE, Reads.VALUE
        return Nonlinear((offset, half, *sides), "log_level", function, kernel=kernel, reads=reads)

    def threshold(self, x: Expression, cutpoints: Expression, logits: Any = None, probits: Any = None) -> Threshold:
        low, high, above, below = self._level(x, cutpoints)
        return Threshold(probits if logits is None else logits, low, high, above, below, 1 if logits is None else None)

    def prefers_ep(self, out: Variable) -> str | None:
        if out.observed is None or out.unloaded or not is_unknown(cutpoints := self.arguments["cutpoints"]):
            return None
        seen = out.with_gaps
        counts = np.bincount(seen[~np.isnan(seen)].astype(np.intp), minlength=cutpoints.shape[0] + 1)
        is_many = counts.sum() >= _MANY_ROWS and (counts[1:-1] >= _MANY_EACH).all() and not cutpoints.plates
        return None if is_many else "few rows keep its cutpoints apart"

    def implied(self, out: Variable) -> Iterator[tuple[str, Factor]]:
        """An observed level keeps its two cutpoints in order. Those of a level that may be empty would cross."""
        cutpoints = self.arguments["cutpoints"]
        if out.observed is not None and not out.unloaded and is_unknown(cutpoints):
            inner = np.arange(1, cutpoints.shape[0])
            if len(empty := inner if cutpoints.plates else np.setdiff1d(inner, out.with_gaps)):
                steps = np.diff(np.eye(cutpoints.shape[0]), axis=0)[empty - 1]
                table = cutpoints.children[0] if isinstance(cutpoints, Indexed) else cutpoints
                yield f"ordered({out.name})", Constraint(steps @ table, low=0)

    def at(self, family: Family, arguments: Arguments) -> Summary:
        """As `Distribution.at`. Drawn cutpoints that cross are put in order."""
        cutpoints, link = np.sort(arguments["cutpoints"]), self._link
        if link == "logits":
            return Probabilities(family, thresholds.logistic_levels(arguments[link], cutpoints))
        ends = np.pad(cutpoints, [(0, 0)] * (cutpoints.ndim - 1) + [(1, 1)], constant_values=(-np.inf, np.inf))
        return Probabilities(family, np.exp(_LOGS[link](arguments[link][..., None], ends[..., :-1], ends[..., 1:])))
