"""Models of a matrix as a product of two thin ones."""

from typing import Any

import numpy as np

from ..errors import ModelError
from ..factors import Gamma, Normal, Poisson
from ..graph.data.scaling import units
from ..graph.data.tables import together
from ..graph.factor_graph import FactorGraph
from .inputs import count_table, distinct, numeric, require_size, row_data, stays_lazy, table
from .priors import Priors, add_spread, record_centre, weak_precision, with_priors

_MOST_ENTRIES = 10**7  # of covariances; up to here a needless rank is only switched off


def pca(X: Any, rank: int = 10, *, priors: Priors = None) -> FactorGraph:
    """Bayesian principal components (Bishop, 1999): `x` is `scores @ loadings + mean` plus noise.

    Parameters
    ----------
    X : (rows, columns)
        Observed as `x`, with NaN where missing. The columns share one noise level, and so should share a unit.
    rank
        The most components. Those that the data does not need are switched off.
    priors : dict, optional
        From a variable's name to a distribution, in place of the default.

    Returns
    -------
    FactorGraph
        With `scores` (rows, rank), `loadings` (columns, rank), `mean` (columns,), `noise_sd`, and the precisions
        `noise` and `relevance` (rank,), which is large for a component that is switched off.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(100, 1)) * [1, 2, -1, 3] + 0.1 * rng.normal(size=(100, 4))
    >>> vmp.infer(vmp.models.pca(X, rank=2))["loadings"].mean.shape
    (4, 2)
    """
    return _linear_factors(X, rank, priors, by_column=False)


def factor_analysis(X: Any, rank: int = 10, *, priors: Priors = None) -> FactorGraph:
    """As `pca`, with a noise level for each column, so that the columns may have different units.

    Parameters
    ----------
    X : (rows, columns)
        Observed as `x`, with NaN where missing.
    rank
        The most components. Those that the data does not need are switched off.
    priors : dict, optional
        From a variable's name to a distribution, in place of the default.

    Returns
    -------
    FactorGraph
        With the variables of `pca`; `noise_sd` and `noise` are (columns,).

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(100, 1)) * [1, 2, -1, 3] + 0.1 * rng.normal(size=(100, 4))
    >>> vmp.models.factor_analysis(X, rank=2)["noise"].plates
    (Plate('column', 4),)
    """
    return _linear_factors(X, rank, priors, by_column=True)


def _lowered(floor: float, X: np.ndarray, centre: np.ndarray, scale: Any) -> float:
    """A floor for sds over `scale`, under some rows' thinnest direction. A component may dwarf the noise."""
    sample = (X[:64] - centre) / scale
    sample = sample[~np.isnan(sample).any(1)]
    sds = np.linalg.svd(sample[:, : len(sample) // 2], compute_uv=False) / max(len(sample), 1) ** 0.5
    thinnest = sds[sds > 1e-9].min(initial=floor)  # a thinner one is rounding
    return floor if thinnest > floor / 10 else 100 ** np.floor(0.5 * np.log10(thinnest))


@stays_lazy("row", X="x")
def _linear_factors(X: Any, rank: int, priors: Priors, by_column: bool) -> FactorGraph:
    require_size("rank", rank)
    X = table("X", X, ("row", "column"))
    data = units(X.values)
    g = FactorGraph()
    row, column = g.plate("row", X.elements(0)), g.plate("column", X.elements(1))
    centre = g.data("centre", data.centre, plates=column)
    floor = 1e-3
    if by_column:
        scale: Any = g.data("scale", data.scale, plates=column)
        least = _lowered(0.03, X.values, data.centre, data.scale)
        noise = add_spread(g, priors, "noise_sd", "noise", weak_precision(scale, least), column)
    else:
        scale = units((X.values - data.centre).ravel()).scale
        # The noise, and a component, may be as small as the narrowest column calls for.
        floor *= min(data.scale[data.scale != 1].min(initial=np.inf) / scale, 1.0)
        floor = _lowered(floor, X.values, data.centre, scale)
        noise = add_spread(g, priors, "noise_sd", "noise", weak_precision(scale, floor))

    relevance = g.add("relevance", weak_precision(np.ones(rank), floor))
    loadings = g.add("loadings", Normal(0, precision=relevance / scale**2), plates=column)
    mean = g.add("mean", Normal(centre, sd=scale), plates=column)
    scores = g.add("scores", Normal(np.zeros(rank), sd=1), plates=row)
    g.add("x", Normal(scores @ loadings + mean, **noise), plates=(row, column), observed=X)
    return with_priors(record_centre(g, "x"), priors)


@stays_lazy("pair", "user", "item", "rating", labels=["user", "item"])
def matrix_factorization(
    user: Any, item: Any, rating: Any, rank: int = 10, *, users: Any = None, items: Any = None, priors: Priors = None
) -> FactorGraph:
    """Ratings as `mean + user_bias + sensitivity * item_bias + taste @ traits` plus noise.

    Parameters
    ----------
    user, item : (ratings,)
        Labels of any type. New pairs go in under the same names.
    rating : (ratings,)
        With NaN where missing.
    rank
        The most components. Those that the data does not need are switched off.
    users, items
        Every label, to include some that have no rating yet. By default, those that occur.
    priors : dict, optional
        From a variable's name to a distribution, in place of the default.

    Returns
    -------
    FactorGraph
        With `taste` (users, rank), `traits` (items, rank), `user_bias`, `item_bias`, `mean`, and a typical user's
        `noise_sd` and its precision `noise`. Two numbers for each user are about 1: `consistency` multiplies that
        precision, and `sensitivity` is how far the user follows the common opinion of items.

    Examples
    --------
    >>> g = vmp.models.matrix_factorization(["Ann", "Ann", "Bo"], ["tea", "jam", "tea"], [5, 3, 4], rank=1)
    >>> g["items"].labels.tolist()
    ['jam', 'tea']
    """
    require_size("rank", rank)
    rows, given = together({"user": user, "item": item, "rating": numeric("rating", rating)})
    user, item, rating = (given.get(name) for name in ("user", "item", "rating"))
    data = units(_without_wild(rating.values.ravel()))
    g = FactorGraph()
    users = g.plate("users", distinct(user) if users is None else users)
    items = g.plate("items", distinct(item) if items is None else items)
    fewest, most = sorted((len(users), len(items)))
    if rank > fewest and most * rank**2 > _MOST_ENTRIES:
        raise ModelError(
            f"rank is {rank}, and a table of {len(users):,} users and {len(items):,} items has at most {fewest} "
            f"components. Each user and item would carry a {rank} by {rank} covariance for nothing: lower the rank."
        )
    pair = g.plate("pair", rows)
    who, what = row_data(g, "user", user, "pair"), row_data(g, "item", item, "pair")

    def effect(name: str, plate: Any, scale: Any, floor: float = 0.03, centre: float = 0.0) -> Any:
        spread = add_spread(g, priors, f"{name}_sd", f"{name}_precision", weak_precision(scale, floor))
        return g.add(name, Normal(centre, **spread), plates=plate)

    mean = g.add("mean", Normal(data.centre, sd=data.scale))
    user_bias, item_bias = effect("user_bias", users, data.scale), effect("item_bias", items, data.scale)
    taste = g.add("taste", Normal(np.zeros(rank), sd=1), plates=users)
    traits = effect("traits", items, np.full(rank, data.scale), floor=1e-3)
    ((port, spread),) = add_spread(g, priors, "noise_sd", "noise", weak_precision(data.scale)).items()
    # With one noise for all, components are spent on the few users who rate erratically, and predict worse.
    consistency = g.add("consistency", Gamma(4.0, rate=4.0), plates=users)
    noise = {port: spread * (consistency[who] if port == "precision" else consistency[who] ** -0.5)}
    # Without this, the items' biases move into a component that all users share, and a new user does not get them.
    sensitivity = effect("sensitivity", users, 0.3, floor=0.1, centre=1.0)
    expected = mean + user_bias[who] + sensitivity[who] * item_bias[what] + taste[who] @ traits[what]
    g.add("rating", Normal(expected, **noise), plates=pair, observed=rating)
    return with_priors(record_centre(g, "rating"), priors)


def _without_wild(values: np.ndarray) -> np.ndarray:
    """Less any that lie far beyond the rest, and would set the priors' units."""
    if not isinstance(values, np.ndarray) or not (seen := values[np.isfinite(values)]).size:
        return values
    low, high = np.quantile(seen[:: 1 + len(seen) // 10_000], [0.01, 0.99], method="nearest")
    return seen[np.abs(seen - low) <= 20 * (high - low)] if high > low else seen


@stays_lazy("row", counts="count")
def poisson_factorization(counts: Any, rank: int = 10, *, shape: float = 0.3, priors: Priors = None) -> FactorGraph:
    """Counts with the rates `scores @ loadings`, both Gamma variables.

    Parameters
    ----------
    counts : (rows, columns)
        Observed as `count`, with NaN where missing. For a SciPy sparse matrix, the cost follows the nonzeros.
    rank
        The number of components.
    shape
        Of the Gamma priors. A small one makes the factors sparse.
    priors : dict, optional
        From a variable's name to a distribution, in place of the default.

    Returns
    -------
    FactorGraph
        With `scores` (rows, rank) and `loadings` (columns, rank).

    Examples
    --------
    >>> g = vmp.models.poisson_factorization([[9, 0, 1], [8, 1, 0], [0, 7, 9]], rank=2)
    >>> vmp.infer(g)["scores"].mean.shape
    (3, 2)
    """
    require_size("rank", rank)
    counts = count_table("counts", counts, ("row", "column"))
    values = counts.values
    total = np.nansum(values) if isinstance(values, np.ndarray) else values.sum()
    average = (total if 0 < total < np.inf else 1.0) / max(values.shape[0] * values.shape[1], 1)
    g = FactorGraph()
    row, column = g.plate("row", counts.elements(0)), g.plate("column", counts.elements(1))
    scores = g.add("scores", Gamma(np.full(rank, shape), rate=shape), plates=row)
    loadings = g.add("loadings", Gamma(np.full(rank, shape), rate=shape * rank / average), plates=column)
    g.add("count", Poisson(scores @ loadings), plates=(row, column), observed=counts)
    return with_priors(g, priors)
