"""A few weighted rows of a regression that give the fit of them all, under any design that is near the present one.

The rows stay as they were, so that another design can read them. Their weights are raked until each coefficient's
score, the slope of the log-likelihood, has the whole's total (Deville and Särndal, 1992).
"""

from typing import Any

import numpy as np
from scipy import sparse

from ..fitting.fit import Fit
from ..graph.evaluate import evaluate
from ..graph.nodes import Variable
from . import coreset, surveys
from .split import Split

_STEP = 1e-6  # of a value, for a slope


def chosen(
    split: Split, fit: Fit, counts: np.ndarray, raw: np.ndarray, certain: np.ndarray, size: int, rng: Any
) -> tuple[np.ndarray, np.ndarray]:
    """About `size` of the rows, among them the `certain`, and their new counts. `raw` is their table in numbers."""
    design: Any = split.graph.design
    response = split.graph[design.response]
    own = split.over.copies * (True if response.missing is None else ~response.missing)
    weights, raw = np.maximum(counts * own, 1e-100), np.nan_to_num(raw, nan=0.0, posinf=0.0, neginf=0.0)
    tables = coreset.covariates(split)
    dense = surveys.basis([x for x in tables if not sparse.issparse(x)], weights)
    wide = sparse.hstack([sparse.csr_array((len(raw), 0)), *filter(sparse.issparse, tables)], "csr")
    scores, plain = surveys.basis(_scores(split, response, fit, rng), weights), surveys.basis([raw], weights)

    def features(rows: np.ndarray) -> Any:
        parts = [surveys.with_products(plain[rows]), *(dense[rows] * x[:, None] for x in scores[rows].T)]
        by_score = (sparse.diags_array(x) @ wide[rows] for x in scores[rows].T)
        return sparse.hstack([sparse.csr_array(np.hstack(parts)), *by_score], "csr")

    weighted = scores.T * weights
    totals = [weights @ surveys.with_products(plain), (weighted @ dense).ravel(), (weighted @ wide).ravel()]
    squares = wide.power(2)
    leverage = np.square(dense).sum(1) + np.square(scores).sum(1) + squares @ (1 / (weights @ squares + 1e-300))
    sizes = weights * (leverage + np.average(leverage, weights=weights))
    sizes[certain] = sizes.sum()
    order = surveys.tree_order(surveys.few(raw / np.maximum(raw.std(0), 1e-300), rng))
    rows, kept = surveys.weighted(order, weights, sizes, size + len(certain), rng)
    kept = surveys.raked(features(rows), kept, np.concatenate(totals))
    return rows, counts[rows] * kept / weights[rows]


def _scores(split: Split, response: Variable, fit: Fit, rng: np.random.Generator) -> list[np.ndarray]:
    """Columns (rows, 1) at the fit's means: each linear predictor, and the slope in it and in each other parameter."""
    graph: Any = split.graph
    density = graph.densities(response)[0].log_density()
    read = dict.fromkeys(x for x in density.walk() if isinstance(x, Variable) and x is not response)
    means, columns = {x: np.asarray(fit[x.name].mean)[None] for x in read}, []
    here = evaluate(density, means)[0]

    def moved(variables: Any) -> dict[Variable, np.ndarray]:
        return means | {x: means[x] * (1 + _STEP * rng.standard_normal(means[x].shape)) for x in variables}

    for predictor in (x.within(graph) for name, x in graph.design.quantities.items() if "linear_predictor" in name):
        there, value = moved(predictor.variables), evaluate(predictor, means)[0]
        step = np.broadcast_to(evaluate(predictor, there)[0] - value, here.shape)
        columns += [value + 0 * here, (evaluate(density, there)[0] - here) / np.where(step != 0, step, 1.0)]
        read = {x: None for x in read if x not in predictor.variables}
    columns += [evaluate(density, moved([x]))[0] - here for x in read for _ in range(means[x].size)]
    return [np.nan_to_num(x, nan=0.0, posinf=0.0, neginf=0.0)[:, None] for x in columns]
