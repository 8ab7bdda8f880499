"""Linear regression that learns which features matter."""

from typing import Any

import numpy as np
from scipy import sparse

from ..factors import NoisePrior, Normal
from ..graph.data.scaling import units
from ..graph.data.tables import together
from ..graph.factor_graph import FactorGraph
from .inputs import design_table, name_columns, numeric, stays_lazy
from .priors import Priors, add_spread, record_units, weak_precision, with_priors

_NEAR = 10.0  # sds from zero; centring only after the product then costs two digits


@stays_lazy("row", "X", "y")
def ard_regression(X: Any, y: Any, *, priors: Priors = None) -> FactorGraph:
    """Linear regression with automatic relevance determination, which shrinks away the features that explain nothing.

    Parameters
    ----------
    X : (rows, features)
        Dense or sparse, without a column of ones. Gaps are inferred. New rows go in under the same name.
    y : (rows,)
        With NaN where missing.
    priors : dict, optional
        From a variable's name to a distribution, in place of the default.

    Returns
    -------
    FactorGraph
        With `weights` (features,), their prior precisions `relevance`, the response `level` at the average row of
        `X`, and `noise_sd`, whose precision is `noise`.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(200, 3))
    >>> fit = vmp.infer(vmp.models.ard_regression(X, 2 * X[:, 0] + 0.1 * rng.normal(size=200)))
    >>> np.abs(fit["weights"].mean).round(1).tolist()
    [2.0, 0.0, 0.0]
    """
    rows, given = together({"X": design_table("X", X, ("row", "feature")), "y": numeric("y", y)})
    X, y, values = given["X"], given["y"], given["X"].values
    inputs, output = units(X.all_rows), units(y.values.ravel())
    g = FactorGraph()
    row = g.plate("row", rows)
    g.plate("feature", X.elements(1))  # only names the coordinates: one vector keeps the weights' full covariance
    features: Any
    if has_gaps := not sparse.issparse(values) and np.isnan(values.min(initial=0.0)):
        features = g.add("X", Normal(inputs.centre, sd=inputs.scale), plates=row, observed=X)
    else:
        features = g.data("X", X, plates=row)

    fair_share = output.scale / inputs.scale / np.sqrt(values.shape[1])  # the weights, if all features matter alike
    relevance = g.add("relevance", weak_precision(fair_share))
    weights = g.add("weights", Normal(0, precision=relevance))
    name_columns(features, relevance, weights)
    level = g.add("level", Normal(output.centre, sd=10 * output.scale))
    noise = add_spread(g, priors, "noise_sd", "noise", NoisePrior(output.scale))
    if not has_gaps and (np.abs(inputs.centre) < _NEAR * inputs.scale).all():
        effect = features @ weights - inputs.centre @ weights  # the same, without a centred copy of X
    else:
        effect = (features - inputs.centre) @ weights
    g.add("y", Normal(level + effect, **noise), plates=row, observed=y)
    return with_priors(record_units(g, "y", "total"), priors)
