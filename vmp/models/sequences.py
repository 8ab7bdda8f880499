"""Models of series. Each takes several sequences laid end to end, with their `lengths`, and NaN where missing."""

from collections.abc import Callable
from functools import wraps
from numbers import Real
from typing import Any, Literal, get_args

import numpy as np

from ..errors import DataError, ModelError, about
from ..factors import (
    Categorical,
    Dirichlet,
    Exponential,
    Gamma,
    MultivariateNormal,
    NoisePrior,
    Normal,
    Poisson,
    Wishart,
)
from ..graph.data.scaling import units
from ..graph.data.tables import Table, is_dask, read
from ..graph.data.timeline import require_regular
from ..graph.factor_graph import FactorGraph
from ..graph.functions import plate_sum
from .inputs import Builder, P, column, name_columns, numeric, require_size, states_of, stays_lazy, table
from .mixtures import gaussian_components
from .priors import Priors, add_spread, record_units, weak_precision, with_priors

Emission = Literal["full", "diagonal", "poisson", "categorical"]
_MOST_JOINT = 24  # dimensions; one q over the whole matrix of dynamics costs their sixth power


def _lazy_sequences(argument: str, node: str) -> Callable[[Builder[P]], Builder[P]]:
    """`stays_lazy`, but for one sequence, which cannot be split, and for dates, which must be checked to be regular."""

    def decorated(build: Builder[P]) -> Builder[P]:
        @wraps(build)
        def model(*args: P.args, **options: P.kwargs) -> FactorGraph:
            index = getattr(args[0] if args else options.get(argument), "index", None)
            if options.get("lengths") is None or getattr(getattr(index, "dtype", None), "kind", "") == "M":
                return build(*args, **options)
            labels = [argument] if options.get("emission") == "categorical" else []
            nodes: dict[str, Any] = {argument: node}
            return stays_lazy("time", labels=labels, **nodes)(build)(*args, **options)

        return model

    return decorated


@_lazy_sequences("X", "x")
def hmm(
    X: Any,
    states: int = 3,
    *,
    lengths: Any = None,
    emission: Emission = "full",
    categories: Any = None,
    stickiness: float = 0.0,
    priors: Priors = None,
) -> FactorGraph:
    """A hidden Markov model.

    Parameters
    ----------
    X : (steps,) or (steps, columns)
        Observed as `x`, with NaN where missing. A time index must be in order, with no gap.
    states
        Their number.
    lengths : (sequences,), optional
        For several sequences laid end to end.
    emission
        What each state has. "full" or "diagonal": a Gaussian's `mean` and `precision`, which are vectors also for
        one column. "poisson": a `rate` for counts. "categorical": a `profile` over the plate `category`, which
        lists the labels in `X` (steps,), sorted.
    categories : sequence, optional
        For "categorical": all the labels, if `X` lacks some, as the first batch of a stream may.
    stickiness
        A number of further prior counts for staying in a state. Each transition has 1 / `states`, or at least 1/4.
    priors : dict, optional
        From a variable's name to a distribution, in place of the default.

    Returns
    -------
    FactorGraph
        With the chain `state`, its probabilities `start` and `transition` (from, to), and the emission's variables.

    Examples
    --------
    >>> x = np.repeat([0, 9, 0], 30) + np.random.default_rng(0).normal(size=90)
    >>> path = vmp.infer(vmp.models.hmm(x, states=2))["state"].most_probable_path
    >>> np.flatnonzero(np.diff(path)).tolist()
    [29, 59]
    """
    if emission not in get_args(Emission):
        raise ModelError(f'emission is "full", "diagonal", "poisson" or "categorical", and {emission!r} is none.')
    if categories is not None and emission != "categorical":
        raise ModelError(f'categories= lists the labels of emission="categorical", and emission is {emission!r}.')
    require_size("states", states, axes=2)
    g = FactorGraph()
    with about("X"):
        X = read(X).transposed([["time"], []])
    X = X if emission == "categorical" else numeric("X", X)
    if X.ndim not in (1, 2 - (emission == "categorical")) or 0 in X.shape[1:]:
        raise DataError(f"'X' has shape {X.shape}, and needs (steps,), or (steps, columns) of numbers.")
    time, regime = time_plate(g, "X", X, lengths), g.plate("regime", states)
    # A whole count for each transition would make much of those that never happen.
    state = _regimes(g, "state", regime, time, stickiness, min(max(1 / states, 0.25), 0.5))
    if emission == "categorical":
        category = g.plate("category", states_of("X", X, categories=categories))
        profile = g.add("profile", Dirichlet(np.ones(len(category))), plates=regime)
        g.add("x", Categorical(profile[state]), plates=time, observed=category.states(X)).categories = category
    elif emission == "poisson":
        average = units(X.values).centre
        rate = g.add("rate", Gamma(1.0, rate=1 / np.where(average > 0, average, 1.0)), plates=regime)
        name_columns(g.add("x", Poisson(rate[state]), plates=time, observed=X), rate)
    else:
        columns = X.as_column() if X.ndim == 1 else X
        gaussian = gaussian_components(g, regime, X.all_rows.reshape(-1, columns.shape[1]), emission)
        x = g.add("x", gaussian(state), plates=time, observed=columns)
        x.dims = X.dims or (None,) * X.ndim  # so new data may be a plain series too
        name_columns(x, g["mean"], g["precision"])
    return with_priors(g, priors)


def time_plate(g: FactorGraph, name: str, series: Table, lengths: Any) -> Any:
    time = g.plate("time", series.elements(0), lengths=lengths)
    with about(name):
        require_regular(time.naming, time.starts)
    return time


def step_scale(series: np.ndarray) -> float:
    """The root mean square of its steps. No sd of its noise or of its drift can be much over this."""
    if is_dask(series):  # whose gaps cannot be closed up, so that a step across one is left out
        return float(np.hypot(*units(np.diff(series))))
    scale = float(units(series).scale)
    steps = np.diff(series[np.isfinite(series)]) / scale
    return scale * (np.sqrt(np.mean(steps**2)) if steps.any() else 1.0)


def _regimes(g: FactorGraph, name: str, regime: Any, time: Any, stickiness: float, count: float = 1.0) -> Any:
    """Adds a discrete chain, with its `start` and `transition`, whose entries have the prior `count`."""
    if not (isinstance(stickiness, Real) and 0 <= stickiness < np.inf):
        raise ModelError(f"stickiness is a finite number that cannot be negative, and {stickiness!r} is not.")
    pseudo_counts = g.data("pseudo_counts", count + stickiness * np.eye(len(regime)), plates=regime, setting=True)
    start = g.add("start", Dirichlet(np.ones(len(regime))))
    transition = g.add("transition", Dirichlet(pseudo_counts), plates=regime)
    return g.chain(name, Categorical(start), lambda previous: Categorical(transition[previous]), along=time)


@_lazy_sequences("y", "y")
def local_level(y: Any, *, lengths: Any = None, priors: Priors = None) -> FactorGraph:
    """A series as a random walk plus noise.

    Parameters
    ----------
    y : (steps,)
        With NaN where missing. A time index must be in order, with no gap.
    lengths : (sequences,), optional
        For several sequences laid end to end.
    priors : dict, optional
        From a variable's name to a distribution, in place of the default.

    Returns
    -------
    FactorGraph
        With the chain `level` (steps,), the sd `drift_sd` of its steps, and `noise_sd`. Their precisions are `drift`
        and `noise`.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> y = rng.normal(size=100).cumsum() + rng.normal(size=100)
    >>> vmp.infer(vmp.models.local_level(y)).forecast("y", 3).mean.shape
    (3,)
    """
    y = column("y", y)
    data = units(y.values)
    g = FactorGraph()
    time = time_plate(g, "y", y, lengths)
    scale = step_scale(y.all_rows)
    drift = add_spread(g, priors, "drift_sd", "drift", Exponential(1 / scale))
    noise = add_spread(g, priors, "noise_sd", "noise", NoisePrior(scale))
    first = Normal(data.centre, sd=10 * data.scale)
    level = g.chain("level", first, lambda previous: Normal(previous, **drift), along=time)
    g.add("y", Normal(level, **noise), plates=time, observed=y)
    return with_priors(record_units(g, "y", "steps"), priors)


@_lazy_sequences("Y", "y")
def linear_dynamical_system(Y: Any, dimensions: int = 4, *, lengths: Any = None, priors: Priors = None) -> FactorGraph:
    """Series that are driven by a hidden vector.

    The state is `dynamics @ previous` plus noise of variance 1, which sets its scale. Each output is its average plus
    `loadings @ state` plus noise.

    Parameters
    ----------
    Y : (steps, outputs)
        Observed as `y`, with NaN where missing. A time index must be in order, with no gap.
    dimensions
        The most that the state has. Above 24, the rows of `dynamics` lie on the plate `dimension`.
    lengths : (sequences,), optional
        For several sequences laid end to end.
    priors : dict, optional
        From a variable's name to a distribution, in place of the default.

    Returns
    -------
    FactorGraph
        With the chain `state` (steps, dimensions), `dynamics`, `loadings` (outputs, dimensions), `noise_sd` (outputs,),
        and the precisions `noise` and `relevance` (dimensions,), which is large for a dimension that is off.

    Examples
    --------
    >>> Y = np.random.default_rng(0).normal(size=(50, 3)).cumsum(0)
    >>> vmp.models.linear_dynamical_system(Y, dimensions=2)["dynamics"].shape
    (2, 2)
    """
    g, time, values = _outputs(Y, dimensions, lengths)
    rows = (g.plate("dimension", dimensions),) if dimensions > _MOST_JOINT else ()
    dynamics = g.add("dynamics", Normal(np.zeros((dimensions, dimensions)[len(rows) :]), sd=1), plates=rows)
    unit = g.data("unit", np.eye(dimensions), plates=rows, setting=True) if rows else None

    def step(previous: Any) -> Normal:
        return Normal(plate_sum(unit * (dynamics @ previous), over=rows[0]) if rows else dynamics @ previous, sd=1)

    _emit(g, g.chain("state", _first_state(g, dimensions), step, along=time), values, priors)
    return with_priors(g, priors)


@_lazy_sequences("Y", "y")
def switching_linear_dynamical_system(
    Y: Any,
    states: int = 2,
    dimensions: int = 2,
    *,
    lengths: Any = None,
    stickiness: float = 10.0,
    priors: Priors = None,
) -> FactorGraph:
    """As `linear_dynamical_system`, with a discrete chain that chooses how the state moves.

    Parameters
    ----------
    Y : (steps, outputs)
        Observed as `y`, with NaN where missing. A time index must be in order, with no gap.
    states
        The number of regimes.
    dimensions
        Of the state.
    lengths : (sequences,), optional
        For several sequences laid end to end.
    stickiness
        A number of prior counts for staying in a regime.
    priors : dict, optional
        From a variable's name to a distribution, in place of the default.

    Returns
    -------
    FactorGraph
        With the chains `switch` and `state`, which are independent under q; `start` and `transition`, as in `hmm`;
        each regime's `dynamics`, `offset` and `innovation` precision; and `loadings`, `noise` and `relevance`.

    Examples
    --------
    >>> Y = np.random.default_rng(0).normal(size=(50, 3)).cumsum(0)
    >>> vmp.models.switching_linear_dynamical_system(Y, states=2)["dynamics"].plates
    (Plate('regime', 2),)
    """
    require_size("states", states, axes=2)
    g, time, values = _outputs(Y, dimensions, lengths)
    regime, zeros = g.plate("regime", states), np.zeros(dimensions)
    switch = _regimes(g, "switch", regime, time, stickiness)
    dynamics = g.add("dynamics", Normal(np.zeros((dimensions, dimensions)), sd=1), plates=regime)
    offset = g.add("offset", Normal(zeros, sd=10), plates=regime)
    innovation = g.add("innovation", _unit_wishart(dimensions), plates=regime)

    def step(previous: Any) -> MultivariateNormal:
        return MultivariateNormal(dynamics[switch] @ previous + offset[switch], precision=innovation[switch])

    _emit(g, g.chain("state", _first_state(g, dimensions), step, along=time), values, priors)
    return with_priors(g, priors)


def _first_state(g: FactorGraph, dimensions: int) -> MultivariateNormal:
    return MultivariateNormal(0, precision=g.add("first_precision", _unit_wishart(dimensions)))


def _unit_wishart(dimensions: int) -> Wishart:
    return Wishart(dimensions, np.eye(dimensions) / dimensions)


def _outputs(Y: Any, dimensions: int, lengths: Any) -> tuple[FactorGraph, Any, Table]:
    """A graph with the plates `time` and `output`."""
    require_size("dimensions", dimensions, axes=2)
    Y = table("Y", Y, ("time", "output"))
    g = FactorGraph()
    g.plate("output", Y.elements(1))
    return g, time_plate(g, "Y", Y, lengths), Y


def _emit(g: FactorGraph, state: Any, series: Table, priors: Priors) -> None:
    data, output = units(series.all_rows), g["output"]
    centre, scale = (g.data(name, x, plates=output, setting=True) for name, x in data._asdict().items())
    relevance = g.add("relevance", weak_precision(np.ones(state.shape), floor=0.03))
    loadings = g.add("loadings", Normal(0, precision=relevance / scale**2), plates=output)
    noise = add_spread(g, priors, "noise_sd", "noise", weak_precision(scale, floor=0.03), output)
    g.add("y", Normal(centre + loadings @ state, **noise), plates=("time", output), observed=series)
