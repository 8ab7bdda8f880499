"""A ready-made model's default priors, kept in the units of all of a stream's rows.

They are set from the first batch, which in a sorted table may hold one group, or a response that is all zeros. No
message of the data depends on them, so they can be changed at any time.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from ..graph.data.clusters import Guess
from ..graph.data.scaling import CENTRE_UNIT, NOISE_UNIT, robust_sd, signature, unexplained, units
from ..graph.expressions import Constant, as_expression
from ..graph.factor_graph import FactorGraph
from ..graph.nodes import Data
from .cluster_prior import renewed

_ENTRIES, _ROWS = 2**14, (50, 1000)  # of the sample
_GROWTH = 1.125  # of the rows, at which it is measured again
_WIDER = 2  # how far a unit may outgrow its prior
_NARROWER = 100  # and how far the noise may fall under its own, which dies out at a thousandth


@dataclass(frozen=True)
class Following:
    """`record` is the graph's `scaled`, and `y` and `X` are a uniform sample of the `seen` rows.

    `first` holds the units of the first batch, and `ratios` how much wider than for those the priors now are. Of a
    series, `y` samples the steps, and `last` holds the latest value, if there is any. Of a mixture, `first`
    holds the guess that its priors now have, and `ratios` counts the guesses.
    """

    record: dict[str, Any]
    y: np.ndarray
    X: Any
    seen: int
    measured: int
    first: list[Any]
    ratios: np.ndarray
    centre: np.ndarray
    last: np.ndarray

    @classmethod
    def of(cls, graph: FactorGraph, seed: int) -> "Following | None":
        """None if the graph has no default prior left."""
        if graph.scaled is None:
            return None
        priors = {name: x for name, x in graph.scaled["priors"].items() if _is_default(graph, name, x[0], x[1])}
        record = graph.scaled | {"priors": priors}
        if not priors or any(record[x] and record[x] not in graph.nodes for x in ("response", "covariates")):
            return None
        y, X, last = _rows(graph, record, np.zeros(0))
        centre = units(X).centre
        if "guess" in record:
            own = cls(record, y[:0], X[:0], 0, len(y), list(record["guess"]), np.ones(1), centre, last)
            return own._sampled(y, X, last, seed) if priors.keys() == graph.scaled["priors"].keys() else None
        unvaried = np.where(centre != 0, np.abs(centre), 1.0) if record["response"] else np.ones_like(centre)
        first = _measures(record, y, X, [1.0, 1.0, unvaried], is_all=True)
        ratios = np.ones(X.shape[1] - CENTRE_UNIT)
        return cls(record, y[:0], X[:0], 0, len(y), first, ratios, centre, last)._sampled(y, X, last, seed)

    def next(self, graph: FactorGraph, seed: int, half_life: float | None) -> "Following":
        """After the batch of `graph`, whose priors it replaces if the units have changed."""
        new = self._sampled(*_rows(graph, self.record, self.last), seed)
        if new.seen < _GROWTH * new.measured:
            return new
        if "guess" in new.record:
            rows = math.ceil(min(new.seen, (half_life or math.inf) / math.log(2)))
            guess = renewed(graph, old := Guess(*new.first), new.X, rows, new.record["share"])
            return replace(new, measured=new.seen, first=list(guess), ratios=new.ratios + (guess is not old))
        now = _measures(new.record, new.y, new.X, new.first, is_all=len(new.y) == new.seen)
        reach, spread, columns = (x / y for x, y in zip(now, new.first))
        far = np.hypot(columns, (units(new.X).centre - new.centre) / new.first[2]).max(initial=0)
        wanted = np.append(reach / columns, [far, reach, spread, spread, 1.0])
        # A sample can miss what is rare, and a prior that is too wide does no harm.
        ratios = np.where(wanted > _WIDER * new.ratios, wanted, new.ratios)
        if _NARROWER * spread < ratios[NOISE_UNIT]:
            ratios[NOISE_UNIT] = spread * _NARROWER**0.5
        for name, (port, _, unit, power) in new.record["priors"].items():
            if np.any((change := (ratios[unit] / new.ratios[unit]) ** power) != 1):
                given = (prior := graph.densities(graph[name])[0].factor).arguments[port]
                widened = as_expression((given.values if isinstance(given, Constant) else given) * change)
                graph.replace(name, prior.with_arguments(prior.arguments | {port: widened}))
        return replace(new, measured=new.seen, ratios=ratios)

    def _sampled(self, y: np.ndarray, X: Any, last: np.ndarray, seed: int) -> "Following":
        seen, rng = self.seen + len(y), np.random.default_rng([seed, self.seen])
        size = min(seen, int(np.clip(_ENTRIES // (1 + X.shape[1]), *_ROWS)))
        if not (count := min(max(rng.binomial(size, len(y) / max(seen, 1)), size - len(self.y)), len(y))):
            return replace(self, seen=seen, last=last)
        old, new = rng.choice(len(self.y), size - count, replace=False), rng.choice(len(y), count, replace=False)
        parts = [self.X[old], X[new]]
        X = sparse.vstack(list(map(sparse.csr_array, parts))) if any(map(sparse.issparse, parts)) else np.vstack(parts)
        return replace(self, y=np.append(self.y[old], y[new]), X=X, seen=seen, last=last)


def _is_default(graph: FactorGraph, name: str, port: str, default: Any) -> bool:
    own = [node.factor.arguments.get(port) for node in graph.densities(graph[name])] if name in graph.nodes else []
    return len(own) == 1 and np.array_equal(signature(own[0]), default)


def _rows(graph: FactorGraph, record: dict[str, Any], last: np.ndarray) -> tuple[np.ndarray, Any, np.ndarray]:
    """The response as the predictor gives it (rows,), the covariates (rows, columns), and a series' `last` value."""
    X: Any = _table(graph[record["covariates"]]) if record["covariates"] else None
    y = _table(graph[record["response"]])[:, 0] if record["response"] else np.full(X.shape[0], np.nan)
    with np.errstate(all="ignore"):
        y = np.log(y) if record["logged"] else y
    if graph.design and isinstance(graph.nodes.get("offset"), Data):
        y = y - graph["offset"].numbers
    if record["spread"] == "steps":
        series = np.append(last, y[np.isfinite(y)])
        y, last = np.diff(series), series[-1:]
    return y, np.zeros((len(y), 0)) if X is None else X, last


def _table(node: Any) -> Any:
    """(rows, columns), with NaN where missing."""
    if not isinstance(node, Data):
        values = np.full(node.full_shape, np.nan) if node.observed is None else node.with_gaps
    elif node.is_sparse or sparse.issparse(node.values):
        return sparse.csr_array(node.matrix)
    else:
        values = node.numbers
    return np.asarray(values, float).reshape(len(values), math.prod(values.shape[1:]))


def _measures(record: dict[str, Any], y: np.ndarray, X: Any, otherwise: list[Any], is_all: bool) -> list[Any]:
    """The sd of the response, the spread, and the sd of each covariate; or `otherwise`, where the rows show none."""
    response = spread = units(y, unvaried=0.0).scale if record["spread"] else 0.0
    if record["spread"] == "steps":
        spread = np.hypot(units(y).centre, response)
    elif response and record["spread"] == "robust":
        spread = robust_sd(y)
    elif response and record["spread"] == "residual" and X.shape[1]:
        spread = unexplained(X, y) if is_all or np.isfinite(y).sum() > 2 * (X.shape[1] + 1) else 0.0
    centre, scale = units(X, unvaried=0.0)
    is_indicator = np.isclose(scale**2, centre * (1 - centre), rtol=1e-9, atol=0)  # whose unit is its step
    found = response, spread, np.where(is_indicator & (scale > 0) & bool(record["response"]), 1.0, scale)
    return [np.where(x > 0, x, other) for x, other in zip(found, otherwise)]
