"""The default prior of a mixture's Gaussians, guessed again from a sample of all of a stream's rows."""

import numpy as np

from ..graph.data.clusters import Guess, guessed
from ..graph.expressions import as_expression
from ..graph.factor_graph import FactorGraph
from ..kernels import linalg

_APART = 2  # a ratio of variances, under which a prior stays


def renewed(graph: FactorGraph, old: Guess, sample: np.ndarray, rows: int, spread: float | None) -> Guess:
    """The guess for so many `rows`, which replaces the graph's priors; or the `old` one, if that is near it."""
    full = old.scatter.ndim == 2
    new = guessed(sample, graph["mean"].plates[0].size, full, spread, rows)
    before, now = (x.scatter.diagonal() if full else x.scatter for x in (old, new))
    changes = np.abs(np.log([*(now / before), new.strength / old.strength]))
    if changes.max() < np.log(_APART) and (old.strength * (new.centre - old.centre) ** 2 < before).all():
        return old
    precision = {"scale": linalg.invert(new.scatter)[0]} if full else {"rate": new.scatter / 2}
    mean = {"mean": new.centre, "precision": new.strength * graph["precision"]}
    for name, arguments in (("precision", precision), ("mean", mean)):
        prior = graph.densities(graph[name])[0].factor
        graph.replace(name, prior.with_arguments(prior.arguments | {k: as_expression(x) for k, x in arguments.items()}))
    return new
