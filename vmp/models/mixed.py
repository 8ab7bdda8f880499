"""Linear models with random effects."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import families
from ..errors import DataError, ModelError
from ..factors import Exponential, MultivariateNormal, NoisePrior, Normal
from ..graph.factor_graph import FactorGraph
from ..graph.tables import Table, by_column, together
from .inputs import column, distinct, name_columns, row_data
from .priors import Priors, add_covariance, add_spread, with_priors
from .scaling import Units, units

WIDE = 10.0  # the prior sd of the effect of one sd of a covariate, in sds of a real response
_FAR = 1e4  # sds from zero; beyond that, rounding blurs an intercept at zero with a covariate's effect


def linear_mixed_model(
    X: Any,
    y: Any,
    groups: Mapping[str, Any],
    slopes: Mapping[str, Any] | None = None,
    *,
    joint: bool = True,
    priors: Priors = None,
) -> FactorGraph:
    """Linear regression with random effects for some groupings, nested or crossed.

    If a covariate lies over 10,000 sds from zero, there is no `intercept`: `level` is the value at the average row
    of `X`. Random slopes on such covariates turn about their average too. The slopes keep their meaning.

    Parameters
    ----------
    X : (rows,), (rows, features) or None
        Complete covariates, without a column of ones.
    y : (rows,)
        With NaN where missing.
    groups : dict or table
        From a name, such as "subject", to each row's label. Each gives a random intercept.
    slopes : dict or table, optional
        From some of those names to covariates, (rows,) or (rows, features). That grouping's effect is then a
        vector: the intercept, and then the correlated slopes.
    joint
        Whether q is joint over all the effects. Factorising it understates their sds.
    priors : dict, optional
        From a variable's name to a distribution, in place of the default.

    Returns
    -------
    FactorGraph
        With `intercept`, `weights`, `noise_sd`, and for each grouping `subject_effect` on the plate `subject_levels`,
        `subject_sd`, and with slopes `subject_correlation`. The precisions are `noise` and `subject_precision`. New
        rows go in as `{"X": ..., "subject": ..., "subject_covariates": ...}`.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> x, subject = rng.normal(size=120), np.arange(120) % 8
    >>> y = 3 * x + rng.normal(size=8)[subject] + 0.1 * rng.normal(size=120)
    >>> fit = vmp.infer(vmp.models.linear_mixed_model(x, y, {"subject": subject}))
    >>> print(fit["weights"].mean.round(1), fit["subject_effect"].mean.shape)
    3.0 (8,)
    """
    g, given, groups, slopes = on_rows({"X": X, "y": column("y", y)}, groups, slopes)
    row, response = g["row"], given["y"].values
    output = units(response)
    mean, effects, columns = fixed_effects(g, given.get("X"), output.centre, WIDE * output.scale)
    inputs = units(columns)
    scale = _unexplained((columns - inputs.centre) / inputs.scale, response - output.centre)
    deviations, random = random_effects(g, groups, slopes, scale, priors)
    noise = add_spread(g, priors, "noise_sd", "noise", NoisePrior(scale))
    g.add("y", Normal(sum(deviations, mean), **noise), plates=row, observed=response)
    if joint:
        g.joint(*effects, *random)
    else:
        g.factorize(*effects, *random)
    return with_priors(g, priors)


def on_rows(tables: dict[str, Any], groups: Any, slopes: Any) -> tuple[FactorGraph, dict[str, Table], Any, Any]:
    """A graph with the plate "row"; and the tables, groups and slopes by name, with their rows in its order."""
    groups, slopes = (by_column({} if x is None else x) for x in (groups, slopes))
    if groups is None or slopes is None or not set(slopes) <= set(groups):
        raise ModelError("groups is a dict from a name to each row's label, and slopes a dict with some of its names.")
    if taken := [name for name in groups if name in tables]:
        raise ModelError(f"a grouping cannot be called {taken[0]!r}, which names other data. Rename it.")
    rows, given = together(tables | groups | {f"{name}_covariates": x for name, x in slopes.items()})
    g = FactorGraph()
    g.plate("row", len(given["y"]) if isinstance(rows, int) else rows)
    return g, given, {x: given.get(x) for x in groups}, {x: given.get(f"{x}_covariates") for x in slopes}


def fixed_effects(g: FactorGraph, X: Any, centre: Any, reach: Any) -> tuple[Any, list[Any], np.ndarray]:
    """Adds `intercept` and `weights`, with a prior sd of `reach` for each sd of a covariate.

    Returns their sum on the plate "row", those variables, and the covariates (rows, features).
    """
    if X is None:
        intercept = g.add("intercept", Normal(centre, sd=reach))
        return intercept, [intercept], np.zeros((len(g["row"]), 0))
    data = _covariates(g, "X", X)
    features, inputs, intercept = add_intercept(g, data)
    weights = g.add("weights", Normal(0, sd=(reach / inputs.scale).reshape(features.shape)))
    name_columns(data, weights)
    average = inputs.centre @ weights if features.shape else inputs.centre[0] * weights
    g.factor(f"p({intercept.name})", Normal(centre - average, sd=reach), out=intercept)
    mean = intercept + (features @ weights if features.shape else features * weights)
    return mean, [intercept, weights], _columns(data)


def add_intercept(g: FactorGraph, data: Any, shape: tuple[int, ...] = ()) -> tuple[Any, Units, Any]:
    """Adds `intercept`, or `level` if the covariates must be centred. Returns them, their units, and that variable.

    It has no prior yet. That belongs on the value at the average row, so that the covariates' origins do not matter.
    """
    features, inputs = _within_reach(data)
    return features, inputs, g.variable("intercept" if features is data else "level", families.Gaussian(shape))


def _within_reach(data: Any) -> tuple[Any, Units]:
    """Covariates and their units; centred if any lies far from zero."""
    inputs = units(_columns(data))
    if (np.abs(inputs.centre) <= _FAR * inputs.scale).all():
        return data, inputs
    return data - inputs.centre.reshape(data.shape), Units(0 * inputs.centre, inputs.scale)


def random_effects(g: FactorGraph, groups: Any, slopes: Any, scale: Any, priors: Priors) -> tuple[list[Any], list[Any]]:
    """Adds each grouping's effects, whose prior sds are about `scale`. Returns their shares of each row, and them."""
    deviations, effects = [], []
    for name, labels in groups.items():
        levels = g.plate(f"{name}_levels", distinct(labels))
        who = row_data(g, name, labels)
        if name in slopes:
            data = _covariates(g, f"{name}_covariates", slopes[name])
            (covariates, inputs), names = _within_reach(data), ("intercept", *data.columns) if data.columns else ()
            spread = add_covariance(g, priors, name, scale * _from_standard_units(inputs), names)
            effects.append(g.add(f"{name}_effect", MultivariateNormal(0, **spread), plates=levels))
            effects[-1].columns = names
            basis = np.eye(effects[-1].shape[0])
            design = basis[0] + (covariates @ basis[1:] if covariates.shape else covariates * basis[1])
            deviations.append(design @ effects[-1][who])
        else:
            spread = add_spread(g, priors, f"{name}_sd", f"{name}_precision", Exponential(1 / scale))
            effects.append(g.add(f"{name}_effect", Normal(0, **spread), plates=levels))
            deviations.append(effects[-1][who])
    return deviations, effects


def _covariates(g: FactorGraph, name: str, values: Any) -> Any:
    data = row_data(g, name, values)
    if len(data.shape) > 1 or 0 in data.shape:
        raise DataError(f"{name!r} has shape {data.values.shape}, and needs (rows,) or (rows, one column or more).")
    return data


def _columns(data: Any) -> np.ndarray:
    return data.numbers if data.shape else data.numbers[:, None]


def _unexplained(columns: np.ndarray, response: np.ndarray) -> np.ndarray:
    """The sd of the least-squares residuals, for centred arrays; that of the response if too few rows show it."""
    seen = np.isfinite(response)
    columns, response = columns[seen], response[seen]
    if len(response) > 2 * (columns.shape[1] + 1) > 2:
        response = response - columns @ np.linalg.lstsq(columns.T @ columns, columns.T @ response)[0]
    return units(response).scale


def _from_standard_units(data: Units) -> np.ndarray:
    """(D, D): maps an effect at the average row, and slopes for each sd of a covariate, to an intercept and slopes."""
    matrix = np.diag(np.append(1.0, 1 / data.scale))
    matrix[0, 1:] = -data.centre / data.scale
    return matrix
