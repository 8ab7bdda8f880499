"""A regression from a formula and a table."""

import re
from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np
from scipy import special

from .. import factors as distributions
from ..errors import DataError, ModelError
from ..graph.data.tables import is_dask
from ..graph.design import ROWS, Design
from ..graph.design.columns import Columns
from ..graph.design.source import Source
from ..graph.design.transforms import Evaluator
from ..graph.factor import Distribution
from ..graph.factor_graph import FactorGraph
from .effects import Predictor
from .formulas.factors import Factors
from .formulas.lazy import LazyFrame
from .formulas.outcomes import Outcome, options_of
from .formulas.syntax import Syntax, Terms
from .formulas.terms import TermBuilder
from .priors import Priors, checked, with_priors
from .responses import FAMILIES, REACH, Family, require_few_ties

_OTHER_NAMES = {
    "normal": "gaussian",
    "studentt": "student",
    "t": "student",
    "logit": "logistic",
    "bernoulli": "logistic",
    "binomial": "logistic",
    "negbinomial": "negative_binomial",
    "negbin": "negative_binomial",
    "nb": "negative_binomial",
    "zip": "zero_inflated_poisson",
    "zinb": "zero_inflated_negative_binomial",
    "zeroinflatednegbinomial": "zero_inflated_negative_binomial",
    "cumulative": "ordinal",
}


def regression(
    formula: str,
    table: Any,
    family: str = "gaussian",
    *,
    weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    trials: Any = None,
    censored: Any = None,
    event: Any = None,
    until: Any = None,
    truncated: Any = None,
    zero: str | None = None,
    noise: str | None = None,
    network: Any = None,
    df: float | None = None,
    missing: str = "raise",
    prior_sd: float | None = None,
    priors: Priors = None,
) -> FactorGraph:
    """A generalised additive mixed model, from a formula in the style of lme4 and brms.

    Parameters
    ----------
    formula
        Such as `"y ~ dose * sex + s(age) + (1 + dose | clinic)"`. The page on regression has the language.
    table
        Of pandas, Polars, PyArrow or Dask, or a dict of columns. A column of text or of categories is a factor.
    family
        "gaussian", "student"; "logistic", "probit"; "poisson", "negative_binomial", "zero_inflated_poisson",
        "zero_inflated_negative_binomial"; "gamma", "lognormal", "weibull", "exponential"; "beta"; "ordinal" or
        "ordinal_probit".
    weights
        How many rows each row stands for. Like the next seven, it is a column's name, an expression such as
        `"log(years)"`, a number, or a value for each row.
    offset
        It is added to the linear predictor.
    exposure
        For counts: it multiplies the mean.
    trials
        For "logistic": the response counts successes out of these.
    censored : (lower, upper)
        The limits of a continuous response, with None for no limit. A value at or past one means "beyond it".
    event
        1 where a continuous response was seen, and 0 where it is only known to exceed its value.
    until
        A continuous response lies between its value and this one.
    truncated : (lower, upper)
        Rows whose continuous response lay outside these are not in the table at all.
    zero
        For a zero-inflated family, the formula of the log odds of an extra zero, such as `"~ age"`. By default `"~ 1"`.
    noise
        For "gaussian", "student" and "lognormal": the formula of the log of the noise's sd, in place of `noise_sd`.
    network : networkx.Graph
        For the terms `bym2(area)` and `icar(area)`: which areas are neighbours. Its nodes are their labels.
    df
        For "student": fixed degrees of freedom. By default they are learned, as `df`.
    missing : {"raise", "drop"}
        What to do with rows that lack a value. With "raise", a missing response is allowed, and is predicted.
    prior_sd
        The prior sd of the effect of one sd of a covariate: by default 10 sds of a real response, or 2.5 on a link's
        scale.
    priors : dict, optional
        From a variable's name to a distribution, or from a term's name to a `Normal`, in place of the default.

    Returns
    -------
    FactorGraph
        With `intercept`, and `weights`, whose coordinates are named after the terms; `fit["dose"]` reads one term's.
        Each grouping has `clinic_effect`, `clinic_sd`, and with slopes `clinic_correlation`. The response keeps its
        name, and also answers to "y". `fit.predict` and `fit.score` take a table.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> dose, sex = rng.normal(size=500), rng.choice(["f", "m"], 500)
    >>> table = {"dose": dose, "sex": sex, "y": 2 * dose + (sex == "m") + 0.1 * rng.normal(size=500)}
    >>> fit = vmp.infer(vmp.models.regression("y ~ dose + sex", table))
    >>> print(fit["dose"].mean.round(1), fit["sex[T.m]"].mean.round(1))
    2.0 1.0
    >>> fit.predict("y", {"dose": [1.0], "sex": ["m"]}).mean.round(1)
    array([3.])
    """
    call = {"formula": formula, "family": family, "zero": zero, "noise": noise, "network": network, "df": df}
    call |= {"missing": missing, "prior_sd": prior_sd, "priors": dict(checked(priors))}
    family, priors = _family_named(family), dict(checked(priors))
    given = {"weights": weights, "offset": offset, "exposure": exposure, "trials": trials}
    given |= {"censored": censored, "event": event, "until": until, "truncated": truncated}
    lazy = LazyFrame(table) if is_dask(table) and hasattr(table, "columns") and _are_named(given.values()) else None
    kind, syntax = FAMILIES[family], Syntax(columns := lazy.columns if lazy else Columns.of(table))
    response, calls, right = syntax.sides(formula)
    response, options = options_of(syntax, response, calls, given)
    for name in [*options, *(name for name, x in {"zero": zero, "noise": noise, "df": df}.items() if x is not None)]:
        if name not in ("weights", "offset", *kind.options):
            takers = [other for other, x in FAMILIES.items() if name in x.options]
            raise ModelError(f"the family {family!r} takes no {name}, which is for {takers}.")
    if noise is not None and "se" in options:
        raise ModelError("se() gives the noise's sd, so noise= cannot give it too.")
    others = {"zero": "1" if zero is None and "zero" in kind.options else zero, "noise": noise}
    terms = syntax.terms(right)
    others_terms = {name: syntax.right_side(name, text) for name, text in others.items() if text is not None}
    complete = _load(columns, syntax, response, options, missing, lazy, [terms, *others_terms.values()])

    factors, design, g = Factors(syntax, Evaluator(columns)), Design(formula, complete=complete), FactorGraph()
    is_binary = family in ("logistic", "probit") and "trials" not in options
    outcome = Outcome(
        factors,
        design,
        response,
        options,
        "ordinal" if "cutpoints" in kind.options else "binary" if is_binary else None,
    )
    g.plate(ROWS, columns.rows, outcome.weights())

    builder = TermBuilder(predictor := Predictor(g, priors), factors, design, terms)
    builder.offsets += [factors.numbers(options["offset"])[0]] if "offset" in options else []
    centre, reach = kind.location(outcome.values, prior_sd, outcome.numbers("exposure"), builder.offset)
    matrix = builder.add_fixed(centre, reach, priors, "cutpoints" in kind.options)
    builder.add_others(spread := kind.spread(outcome.values, matrix, builder.offset), network)

    own: dict[str, Any] = {x: outcome.data(g, x, options[x]) for x in ("trials", "exposure", "se") if x in options}
    if family == "student":
        if not options.keys() & {"censored", "event", "cens", "until"}:
            require_few_ties(outcome.values, df, outcome.name)
        own["df"] = df
    if "cutpoints" in kind.options:
        own["cutpoints"] = _add_cutpoints(predictor, kind, outcome, centre, reach)
    for name, its_terms in others_terms.items():
        other = TermBuilder(Predictor(g, priors), factors, design, its_terms, f"{name}_")
        other.add_fixed(np.log(spread) if name == "noise" else 0.0, REACH, priors)
        other.add_others(1.0 if name == "noise" else 2.0, network)
        own[name] = other.predictor.value
    _observe(g, design, outcome, _limited(kind.likelihood(predictor, spread, **own), g, outcome))
    if network is not None and not any(name.endswith("_area") for name in design.inputs):
        raise ModelError("no term reads the network. Add bym2(area) or icar(area) to the formula.")
    design.inputs |= {f"levels of {x.label}": x.recipe for x in factors.lone()}  # so that a new level is refused
    g.design = design
    kind.with_units(g, design.response, [f"{name}_" for name in others_terms], builder.given)
    with_priors(g, priors)
    if (factors.measured or factors.labelled) and not lazy:
        call |= {name: _by_name(x, options[name], syntax) for name, x in given.items() if x is not None}
        design.source = Source(call, columns.copied(), factors.measured, factors.labelled, g.copy())
    return lazy.on_all_rows(g) if lazy else g


def _family_named(family: Any) -> str:
    """Whatever its case and punctuation."""
    names = {name.replace("_", ""): name for name in FAMILIES} | _OTHER_NAMES
    if (found := names.get(re.sub(r"[\W_]", "", str(family).lower()))) is None:
        raise ModelError(
            f"family is one of {list(FAMILIES)}, and {family!r} is not. For a response of several labels in no order, "
            "use vmp.models.softmax_regression."
        )
    return found


def _are_named(options: Iterable[Any]) -> bool:
    """Whether none is a value for each row, which would have to be matched with the table's."""
    flat = (x for option in options for x in (option if isinstance(option, tuple) else [option]))
    return all(isinstance(x, str | Real | None) for x in flat)


def _by_name(option: Any, tree: Any, syntax: Syntax) -> Any:
    """With the names under which any values for each row have joined the table."""
    if isinstance(tree, tuple):
        return tuple(_by_name(x, own, syntax) for x, own in zip(option, tree))
    return option if _are_named([option]) else syntax.columns_of(tree).pop()


def _load(
    columns: Columns,
    syntax: Syntax,
    response: Any,
    options: dict[str, Any],
    missing: str,
    lazy: LazyFrame | None,
    formulas: list[Terms],
) -> list[str]:
    """Returns the columns in which a gap drops a row."""
    if missing not in ("raise", "drop"):
        raise ModelError(f'missing is "raise" or "drop", and {missing!r} is not.')
    ends = syntax.columns_of(options["until"]) if {"cens", "until"} <= options.keys() else ()  # of intervals alone
    needed = [x for x in syntax.used if x not in ends]
    complete = needed if missing == "drop" else []
    groupings = (x for terms in formulas for term in terms.groups for x in term.groupings)
    if lazy:
        labels = [{name for code in own for name in syntax.columns_of(syntax.tree(code))} for own in groupings]
        lazy.sample(syntax.used, complete, labels)
    columns.load(syntax.used)
    columns.drop_gaps(complete)
    if not len(columns) and syntax.used:
        raise DataError("the table has no complete row." if missing == "drop" else "the table has no rows.")
    remedy = 'Fill them in, or pass missing="drop" to leave those rows out.'
    columns.require_complete((x for x in needed if x not in syntax.columns_of(response)), remedy)
    return complete


def _add_cutpoints(predictor: Predictor, kind: Family, outcome: Outcome, centre: Any, reach: Any) -> Any:
    """Their prior is about those that make the levels equally likely at the average row."""
    labels = outcome.levels.index.tolist()
    even = (special.logit if kind.link == "logit" else special.ndtri)(np.arange(1, len(labels)) / len(labels))
    cutpoints = predictor.g.add("cutpoints", distributions.Normal(even - centre + predictor.average, sd=2 * reach))
    cutpoints.columns = tuple(f"{low}|{high}" for low, high in zip(labels, labels[1:]))
    return cutpoints


def _limited(likelihood: Distribution, g: FactorGraph, outcome: Outcome) -> Distribution:
    if bounds := outcome.bounds(g, "truncated"):
        likelihood = distributions.Truncated(likelihood, **bounds)
    return distributions.Censored(likelihood, **how) if (how := outcome.censoring(g)) else likelihood


def _observe(g: FactorGraph, design: Design, outcome: Outcome, likelihood: Distribution) -> None:
    design.response = "y" if outcome.name in g else outcome.name
    design.outcomes[design.response] = outcome.recipe
    variable = g.add(design.response, likelihood, ROWS, observed=outcome.values)
    if outcome.levels is not None:
        variable.categories = outcome.levels
