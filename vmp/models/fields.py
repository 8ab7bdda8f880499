"""Effects that vary smoothly over a map or along a covariate."""

from numbers import Integral, Real
from typing import Any

import numpy as np

from ..errors import DataError, ModelError
from ..factors import ICAR, Exponential, HalfNormal, Normal
from ..factors.random_walk import differences
from ..graph.data.arrays import as_numbers, require_memory
from ..graph.evaluate import evaluate
from ..graph.expressions import Expression
from ..graph.factor_graph import FactorGraph
from ..graph.nodes import Data
from ..graph.plates import Plate
from ..options import require_count
from .effects import Predictor, on_rows
from .inputs import column, row_data, stays_lazy
from .priors import Priors, with_priors
from .responses import FAMILIES, REACH

_FAMILIES = "poisson", "negative_binomial", "logistic", "gaussian"


def add_bym2(g: FactorGraph, name: str, network: Any, plate: Plate | str, scale: float = 1.0) -> Any:
    """Adds an effect for each area that is partly shared with its neighbours (Riebler and others, 2016).

    It is a scaled `ICAR` field plus independent noise. Their two sds are half-normal, so the field's share of the
    variance is Beta(1/2, 1/2), and the total variance is exponential with the mean `scale**2`.

    Parameters
    ----------
    g
    name
        What the new nodes' names begin with.
    network : networkx.Graph or sparse matrix
        As for `vmp.ICAR`.
    plate
        Of the areas, including any that have no data.
    scale
        About the largest sd that is plausible.

    Returns
    -------
    Variable
        `name_effect` (areas,). The graph also has its part `name_field`; the variables `name_field_sd` and
        `name_own_sd`; and, defined from those, the total `name_sd` and the field's share `name_mixing`.

    Examples
    --------
    >>> import networkx as nx
    >>> g = vmp.FactorGraph()
    >>> vmp.models.add_bym2(g, "area", nx.path_graph(5), g.plate("area", 5))
    area_effect
    """
    with g._adding(g._scoped(f"{name}_effect")):
        shared, own = (g.add(f"{name}_{x}_sd", HalfNormal(scale / 2**0.5)) for x in ("field", "own"))
        field = g.add(f"{name}_field", ICAR(network, sd=shared, scale=True), plate)
        effect = g.add(f"{name}_effect", Normal(field, sd=own), plate)
    g.define(f"{name}_sd", (variance := shared**2 + own**2) ** 0.5)
    g.define(f"{name}_mixing", shared**2 / variance)
    return effect


@stays_lazy(
    "row", "y", "X", "area", "exposure", "trials", "se", labels=["area"], unless=lambda x: x.get("area") is None
)
def bym2(
    y: Any,
    network: Any,
    X: Any = None,
    *,
    area: Any = None,
    family: str = "poisson",
    exposure: Any = None,
    trials: Any = None,
    se: Any = None,
    priors: Priors = None,
) -> FactorGraph:
    """A regression on a map, in which each area's effect is partly shared with its neighbours.

    Parameters
    ----------
    y : (rows,)
        With NaN where missing.
    network : networkx.Graph
        A node for each area, and an edge between neighbours. It may have several components, islands, and areas that
        have no row.
    X : (rows,), (rows, features) or None
        Complete covariates, without a column of ones.
    area : (rows,), optional
        Each row's node. By default, the index of `y`; an array has one row for each node, in the network's order.
    family
        "poisson" or "negative_binomial", with an `exposure`; "logistic", with `trials`; or "gaussian", with known
        standard errors `se` or else a learned `noise_sd`.
    exposure, trials, se : number or (rows,), optional
    priors : dict, optional
        From a variable's name to a distribution, in place of the default.

    Returns
    -------
    FactorGraph
        With `intercept`, `weights`, and the nodes of `add_bym2` under the name "area", on the plate `area_levels`.
        New rows go in as `{"area": ..., "X": ...}`, with any of `exposure`, `trials` and `se`.

    Examples
    --------
    >>> import networkx as nx
    >>> fit = vmp.infer(vmp.models.bym2([9, 12, 20, np.nan, 95, 140], nx.path_graph(6)))
    >>> print(fit["area_effect"].mean[2] < fit["area_effect"].mean[3] < fit["area_effect"].mean[4])
    True
    """
    if family not in _FAMILIES:
        raise ModelError(f"family is one of {list(_FAMILIES)}, and {family!r} is not.")
    if not hasattr(network, "edges"):
        raise ModelError("network is a NetworkX graph. networkx.from_scipy_sparse_array makes one from a matrix.")
    kind = FAMILIES[family]
    known = {name: x for name, x in {"exposure": exposure, "trials": trials, "se": se}.items() if x is not None}
    for name in set(known) - set(kind.options):
        raise ModelError(f"the family {family!r} takes no {name}.")
    if isinstance(area, list):  # whose labels may be tuples
        area = np.fromiter(area, dtype=object)
    g, given, *_ = on_rows({"X": X, "y": column("y", y), "area": area} | known, None, None)
    response, predictor = given["y"].values, Predictor(g, priors)
    levels = g.plate("area_levels", np.fromiter(network, dtype=object))
    where = row_data(g, "area", given["area"] if "area" in given else _areas_of(g["row"], levels))
    try:
        where.codes(levels)
    except DataError as error:
        raise DataError(f"{error} Here the labels are the network's nodes: add one with network.add_node.") from None
    options = {name: row_data(g, name, given[name]) if given[name].ndim else given[name].values for name in known}
    exposure = as_numbers(given["exposure"]) if "exposure" in known else None
    columns = predictor.add_covariates(given.get("X"), *kind.location(response, None, exposure))
    effect = add_bym2(g, "area", network, levels, spread := kind.spread(response, columns))
    predictor.parts.append(effect[where])
    g.add("y", kind.likelihood(predictor, spread, **options), plates="row", observed=response)
    g.joint(*predictor.effects, effect, "area_field")
    return with_priors(g, priors)


def _areas_of(row: Plate, areas: Plate) -> np.ndarray:
    """Each row's node: its label; or else its position, where that can be read in only one way."""
    nodes, index = areas.index, row.naming
    if index is not None and not index.are_default:
        return index.values
    numbered = all(isinstance(node, Integral) for node in nodes)
    if len(row) == len(nodes) and numbered and set(nodes) == set(range(len(nodes))):
        return np.arange(len(nodes))
    if len(row) != len(nodes) or index is not None or (numbered and (np.diff(nodes) < 0).any()):
        raise DataError("nothing says which node each row of 'y' belongs to. Give area=, or index y by the nodes.")
    return nodes


def add_spline(
    g: FactorGraph, name: str, x: Any, size: int = 20, *, period: float | None = None, scale: float = 1.0
) -> Expression:
    """Adds a smooth function of a covariate: cubic B-splines whose coefficients are a random walk of order 2.

    It averages zero over the data, and goes on in a straight line beyond them. It takes new values of `x`.

    Parameters
    ----------
    g
    name
        Of the function, as a defined quantity.
    x
        A `g.data` with one number for each element.
    size
        The number of B-splines, which are evenly spaced.
    period
        If given, the function repeats at this distance.
    scale
        About the largest sd of the function that is plausible.

    Returns
    -------
    Expression
        On the plates of `x`. The graph also has its coefficients `name_curve` and `name_slope`, and the typical size
        `name_sd` of its departure from a line.

    Examples
    --------
    >>> g, x = vmp.FactorGraph(), np.linspace(0, 2 * np.pi, 200)
    >>> wave = vmp.models.add_spline(g, "wave", g.data("x", x, g.plate("row", 200)))
    >>> _ = g.add("y", vmp.Normal(wave, sd=0.1), "row", observed=np.sin(x))
    >>> vmp.infer(g).predict("wave", {"x": [1.0, 4.0]}).mean.round(1)
    array([ 0.8, -0.8])
    """
    require_count("size", size, 4)
    require_memory(8 * int(size) ** 2, f"size={size:,}")
    if not issubclass(type(x), Data) or x.shape:
        raise ModelError("x is a g.data with one number for each element.")
    if period is not None and not (isinstance(period, Real) and 0 < period < np.inf):
        raise ModelError(f"period is a positive number, and {period!r} is not.")
    if not x.numbers.size or (low := x.numbers.min()) == (high := x.numbers.max()):
        raise DataError(f"{x.name!r} must take at least two values.")
    distances: Any
    if period is None:
        position = (np.minimum(np.maximum(x, low), high) - low) * ((size - 3) / (high - low)) + 1
        distances = abs(position - np.arange(size))
        slopes = (np.eye(size, k=2) - np.eye(size))[[0, -3]] * (0.5 * (size - 3) / (high - low))
        beyond = np.minimum(x - low, 0) * slopes[0] + np.maximum(x - high, 0) * slopes[1]
    else:
        distances, beyond = abs(np.remainder(x * (size / period) - np.arange(size) + size / 2, size) - size / 2), 0.0
    splines = (np.maximum(2 - distances, 0) ** 3 - 4 * np.maximum(1 - distances, 0) ** 3) / 6 + beyond
    whitener = np.linalg.pinv(differences(size, 2, period is not None).toarray(), 1e-10)
    whitener /= np.exp(0.5 * np.log((whitener**2).sum(1)).mean())
    centred = splines - evaluate(splines).reshape(-1, size).mean(0)
    with g._adding(g._scoped(name)):
        curve = g.add(
            f"{name}_curve", Normal(np.zeros(whitener.shape[1]), sd=g.add(f"{name}_sd", Exponential(1 / scale)))
        )
        function = (centred @ whitener) @ curve
        if period is None:
            slope = g.add(f"{name}_slope", Normal(0, sd=REACH * scale / x.numbers.std()))
            function = function + (x - x.numbers.mean()) * slope
        return g.define(name, function, summary=False)
