"""Generalised linear and mixed models, and item response theory."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import DataError, ModelError, about
from ..factors import Bernoulli, Categorical, Normal
from ..graph.data.arrays import as_numbers, require_memory
from ..graph.data.scaling import rarity
from ..graph.data.tables import Table, read, together
from ..graph.factor_graph import FactorGraph
from .effects import Predictor, add_intercept, columns_of, on_rows
from .inputs import column, design_table, name_columns, row_data, states_of, stays_lazy, table
from .priors import Priors, record_units, with_priors
from .responses import FAMILIES, REACH, require_few_ties

_FAMILIES = "logistic", "probit", "poisson", "negative_binomial", "gamma", "student"


@stays_lazy("row", "X", "y", "trials", "exposure", groups="{}", slopes="{}_covariates", labels=["groups"])
def glm(
    X: Any,
    y: Any,
    family: str = "logistic",
    *,
    groups: Mapping[str, Any] | None = None,
    slopes: Mapping[str, Any] | None = None,
    trials: Any = None,
    exposure: Any = None,
    df: float | None = None,
    prior_sd: float | None = None,
    priors: Priors = None,
) -> FactorGraph:
    """A generalised linear model; with `groups`, a generalised linear mixed model.

    Parameters
    ----------
    X : (rows,), (rows, features) or None
        Complete covariates, dense or sparse, without a column of ones.
    y : (rows,)
        With NaN where missing.
    family
        "logistic" or "probit" for 0 and 1. "poisson" for counts, and "negative_binomial", which learns a
        `dispersion`. "gamma" for positive values, which learns a `shape`. Those three have a log link. "student"
        for real values, which learns their scale `noise_sd`.
    groups, slopes
        As for `linear_mixed_model`.
    trials : number or (rows,), optional
        For "logistic": `y` counts successes out of these.
    exposure : number or (rows,), optional
        For "poisson" and "negative_binomial": it multiplies the mean.
    df
        For "student": fixed degrees of freedom. By default they are learned, as `df`.
    prior_sd
        The prior sd of the effect of one sd of a covariate: by default 2.5 on the link's scale, or 10 sds of `y` for
        "student". An indicator of under 1% of the rows counts as having an sd of 0.1.
    priors : dict, optional
        From a variable's name to a distribution, in place of the default.

    Returns
    -------
    FactorGraph
        With the effects of `linear_mixed_model`, which share one q. New rows go in as `{"X": ...}`, with any of
        `trials`, `exposure` and the groups.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(size=2000)
    >>> fit = vmp.infer(vmp.models.glm(x, rng.poisson(np.exp(1 + 0.5 * x)), "poisson"))
    >>> print(fit["intercept"].mean.round(1), fit["weights"].mean.round(1))
    1.0 0.5
    """
    if family not in _FAMILIES:
        raise ModelError(f"family is one of {list(_FAMILIES)}, and {family!r} is not.")
    for name, value in {"trials": trials, "exposure": exposure, "df": df}.items():
        if value is not None and name not in FAMILIES[family].options:
            raise ModelError(f"the family {family!r} takes no {name}.")
    if family in ("logistic", "probit") and trials is None:  # 0 and 1 are the names of its two states
        with about("y"):
            y = replace(read(y), categorical=())
    g, given, groups, slopes = on_rows(
        {"X": X, "y": column("y", y), "trials": trials, "exposure": exposure}, groups, slopes
    )
    kind, response, predictor = FAMILIES[family], given["y"].values, Predictor(g, priors)
    options: dict[str, Any] = {x: _per_row(g, x, given[x]) for x in ("trials", "exposure") if x in given}
    if family == "student":
        require_few_ties(response, options.setdefault("df", df))
    exposure = as_numbers(given["exposure"]) if "exposure" in given else None
    columns = predictor.add_covariates(given.get("X"), *kind.location(response, prior_sd, exposure))
    predictor.add_groups(groups, slopes, spread := kind.spread(response, columns))
    g.add("y", kind.likelihood(predictor, spread, **options), plates="row", observed=response)
    g.joint(*predictor.effects)
    return with_priors(kind.with_units(g, "y"), priors)


def _per_row(g: FactorGraph, name: str, given: Table) -> Any:
    return row_data(g, name, given) if given.ndim else given.values


@stays_lazy("row", "X", "y", labels=["y"])
def softmax_regression(
    X: Any, y: Any, *, classes: Any = None, prior_sd: float = REACH, priors: Priors = None
) -> FactorGraph:
    """Multinomial logistic regression.

    Parameters
    ----------
    X : (rows, features)
        Complete covariates, dense or sparse, without a column of ones.
    y : (rows,)
        Labels of any type, with None where missing. The plate `classes` lists them, sorted.
    classes : sequence, optional
        All the labels, if `y` lacks some, as the first batch of a stream may.
    prior_sd
        As for `glm`, on the log odds of any class against any other.
    priors : dict, optional
        From a variable's name to a distribution, in place of the default.

    Returns
    -------
    FactorGraph
        With `intercept` (classes - 1,) and `weights` (features, classes - 1): the log odds of each later class
        against the first. As in `glm`, `level` replaces `intercept` if a covariate lies far from zero.
        `first_class` only makes the prior the same whichever class is first.

    Examples
    --------
    >>> g = vmp.models.softmax_regression([[0.1], [0.9], [2.2], [1.1]], ["low", "mid", "top", "mid"])
    >>> g["classes"].labels.tolist(), g["weights"].shape
    (['low', 'mid', 'top'], (1, 2))
    """
    rows, given = together({"X": design_table("X", X, ("row", "feature")), "y": y})
    X, y = given["X"], given.get("y")
    g = FactorGraph()
    name = "y" if classes is None else "classes"
    row, classes = g.plate("row", rows), g.plate("classes", states_of("y", y, classes=classes))
    if len(classes) < 2:
        raise DataError(f"{name!r} holds {len(classes)} distinct labels, and needs two or more.")
    require_memory(4 * ((X.shape[1] + 1) * len(classes)) ** 2, f"a regression on the {len(classes):,} classes of 'y'")
    data, later = row_data(g, "X", X), np.eye(len(classes))[1:]
    features, inputs, intercept = add_intercept(g, data, (len(later),))
    # Every class has the same prior, the first too. Only the later ones' distances from it reach the data.
    reach, each = prior_sd / np.sqrt(2), np.ones((1, len(later)))
    unit = inputs.scale * rarity(columns_of(data), inputs)
    first = g.add("first_class", Normal(0, sd=reach / np.append(1.0, unit)[:, None]))
    parts = np.eye(1 + X.shape[1])
    weights = g.add("weights", Normal(-(parts[1:] @ first) @ each, sd=reach / unit[:, None] * each))
    g.factor(
        f"p({intercept.name})", Normal(-(parts[0] @ first) @ each - inputs.centre @ weights, sd=reach), out=intercept
    )
    name_columns(data, weights)
    logits = (intercept + features @ weights) @ (later - 1 / len(classes))  # centred, since the bound is not invariant
    g.add("y", Categorical(logits=logits), plates=row, observed=classes.states(y)).categories = classes
    g.joint(intercept, weights, first)
    return with_priors(record_units(g, "y", None), priors)


@stays_lazy("person", answers="answer")
def irt(answers: Any, *, priors: Priors = None) -> FactorGraph:
    """The two-parameter logistic item response model: the log odds of a right answer are `slope * ability + easiness`.

    Parameters
    ----------
    answers : (persons, items)
        Observed as `answer`: 1 if right, 0 if wrong, NaN if not asked.
    priors : dict, optional
        From a variable's name to a distribution, in place of the default.

    Returns
    -------
    FactorGraph
        With a standard normal `ability` (persons,), and `slope` and `easiness` (items,). An item's difficulty, the
        ability that gives even odds, is `-easiness / slope`.

    Examples
    --------
    >>> g = vmp.models.irt([[1, 1, 0], [1, np.nan, 0], [1, 1, 1], [0, 0, 0]])
    >>> g["ability"].plates
    (Plate('person', 4),)
    """
    answers = table("answers", answers, ("person", "item"))
    g = FactorGraph()
    person, item = g.plate("person", answers.elements(0)), g.plate("item", answers.elements(1))
    ability = g.add("ability", Normal(0, sd=1), plates=person)
    slope = g.add("slope", Normal(1, sd=1), plates=item)
    easiness = g.add("easiness", Normal(0, sd=5), plates=item)
    g.add("answer", Bernoulli(logits=ability * slope + easiness), plates=(person, item), observed=answers)
    g.joint(slope, easiness)
    return with_priors(g, priors)
