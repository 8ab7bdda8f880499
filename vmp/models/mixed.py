"""Linear models with random effects."""

from collections.abc import Mapping
from typing import Any

from ..graph.factor_graph import FactorGraph
from .effects import Predictor, on_rows
from .inputs import column, stays_lazy
from .priors import Priors, with_priors
from .responses import FAMILIES


@stays_lazy("row", "X", "y", groups="{}", slopes="{}_covariates", labels=["groups"])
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
        Complete covariates, dense or sparse, without a column of ones.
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
    family, response, predictor = FAMILIES["gaussian"], given["y"].values, Predictor(g, priors)
    columns = predictor.add_covariates(given.get("X"), *family.location(response, None))
    predictor.add_groups(groups, slopes, spread := family.spread(response, columns))
    g.add("y", family.likelihood(predictor, spread), plates="row", observed=response)
    (g.joint if joint else g.factorize)(*predictor.effects)
    return with_priors(family.with_units(g, "y"), priors)
