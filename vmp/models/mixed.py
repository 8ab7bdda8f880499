"""Linear models with random effects."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import DataError, ModelError
from ..factors import MultivariateNormal, Normal, Wishart
from ..graph.factor_graph import FactorGraph
from ..graph.tables import Table, by_column, together
from .inputs import column, distinct, name_columns, row_data
from .scaling import Units, units, vague_precision

_WIDE = 1e3  # the sd of a fixed effect's prior, in units of the largest effect that the data could show
_GUESS = 0.1  # a weak guess at the sd of random effects, in units of what the fixed effects leave unexplained
_FAR = 1e4  # sds from zero; beyond that, rounding blurs an intercept at zero with a covariate's effect


def linear_mixed_model(
    X: Any, y: Any, groups: Mapping[str, Any], slopes: Mapping[str, Any] | None = None, *, joint: bool = True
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

    Returns
    -------
    FactorGraph
        With `intercept`, `weights`, the precision `noise`, and for each grouping `subject_effect` on the plate
        `subject_levels`, and `subject_precision`. New rows go in as `{"X": ..., "subject": ...,
        "subject_covariates": ...}`.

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
    mean, effects, columns = fixed_effects(g, given.get("X"), output.centre, _WIDE * output.scale)
    inputs = units(columns)
    scale = _unexplained((columns - inputs.centre) / inputs.scale, response - output.centre)
    deviations, random = random_effects(g, groups, slopes, scale)
    noise = g.add("noise", vague_precision(scale))
    g.add("y", Normal(sum(deviations, mean), precision=noise), plates=row, observed=response)
    if joint:
        g.joint(*effects, *random)
    else:
        g.factorize(*effects, *random)
    return g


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
    features, inputs, intercept = add_intercept(g, data, centre, reach)
    weights = g.add("weights", Normal(0, sd=(reach / inputs.scale).reshape(features.shape)))
    name_columns(data, weights)
    mean = intercept + (features @ weights if features.shape else features * weights)
    return mean, [intercept, weights], _columns(data)


def add_intercept(g: FactorGraph, data: Any, centre: Any, reach: Any) -> tuple[Any, Units, Any]:
    """Adds `intercept`, or `level` if the covariates must be centred. Returns them, their units, and that variable."""
    features, inputs = _within_reach(data)
    prior = Normal(centre, sd=reach * (1 + np.abs(inputs.centre / inputs.scale).sum()))
    return features, inputs, g.add("intercept" if features is data else "level", prior)


def _within_reach(data: Any) -> tuple[Any, Units]:
    """Covariates and their units; centred if any lies far from zero."""
    inputs = units(_columns(data))
    if (np.abs(inputs.centre) <= _FAR * inputs.scale).all():
        return data, inputs
    return data - inputs.centre.reshape(data.shape), Units(0 * inputs.centre, inputs.scale)


def random_effects(g: FactorGraph, groups: Any, slopes: Any, scale: Any) -> tuple[list[Any], list[Any]]:
    """Adds each grouping's effects, which may be as large as `scale`. Returns their shares of each row, and them."""
    deviations, effects = [], []
    for name, labels in groups.items():
        levels = g.plate(f"{name}_levels", distinct(labels))
        who = row_data(g, name, labels)
        if name in slopes:
            covariates, inputs = _within_reach(_covariates(g, f"{name}_covariates", slopes[name]))
            precision = g.add(f"{name}_precision", _slopes_prior(inputs, scale))
            effects.append(g.add(f"{name}_effect", MultivariateNormal(0, precision=precision), plates=levels))
            if g[f"{name}_covariates"].columns:
                names = "intercept", *g[f"{name}_covariates"].columns
                effects[-1].columns = precision.columns = names
            basis = np.eye(effects[-1].shape[0])
            design = basis[0] + (covariates @ basis[1:] if covariates.shape else covariates * basis[1])
            deviations.append(design @ effects[-1][who])
        else:
            precision = g.add(f"{name}_precision", vague_precision(scale))
            effects.append(g.add(f"{name}_effect", Normal(0, precision=precision), plates=levels))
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


def _slopes_prior(data: Units, scale: np.ndarray) -> Wishart:
    """The weakest proper degrees of freedom, and a scale that follows the covariates' units and origins."""
    centre = np.append(1.0, data.centre)
    second_moment = np.outer(centre, centre) + np.diag(np.append(0.0, data.scale**2))
    return Wishart(len(centre) - 1 + 1e-3, second_moment / (_GUESS * scale) ** 2)
