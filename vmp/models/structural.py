"""A series as a sum of parts that each change slowly (Harvey, 1989)."""

from collections.abc import Iterable, Mapping
from functools import reduce
from numbers import Real
from operator import add
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag

from ..errors import DataError, ModelError
from ..factors import Exponential, NoisePrior, Normal, Stationary
from ..graph.data.arrays import require_memory
from ..graph.data.scaling import units
from ..graph.data.tables import Table, together
from ..graph.expressions import Indexed, Position
from ..graph.factor_graph import FactorGraph
from ..options import require_count
from .inputs import column, numeric, row_data
from .priors import Priors, add_spread, record_units, with_priors
from .sequences import step_scale, time_plate

_WIDE = 10.0  # prior sds of a first state, in the data's own
_FREE, _HARMONICS = 24, 10  # the longest period that has an effect for each step; and the harmonics of any other


class _Part(NamedTuple):
    """Some coordinates of the state: how they `move`, which the series `reads`, and which the part's sd `shakes`."""

    name: str
    move: np.ndarray
    reads: np.ndarray
    shakes: np.ndarray


def structural_time_series(
    y: Any,
    trend: bool = True,
    seasons: Any = (),
    ar: int = 0,
    X: Any = None,
    *,
    priors: Priors = None,
) -> FactorGraph:
    """A series as a drifting level, plus seasons, an autoregression, the effects of covariates, and noise.

    Parameters
    ----------
    y : (steps,)
        With NaN where missing. A time index must be in order, with no gap.
    trend
        Whether the level has a slope, which drifts too.
    seasons : list of numbers, or dict
        Periods, in steps. A whole one of up to 24 has an effect for each step. Any other, such as 52 or 365.25, is its
        first 10 harmonics. A dict gives each period's number of harmonics, or None for that default.
    ar
        The order of a stationary autoregression.
    X : (steps,) or (steps, features), optional
        Covariates, without a column of ones. They may be missing only where `y` is, and count as their means there.
    priors : dict, optional
        From a variable's name to a distribution, in place of the default.

    Returns
    -------
    FactorGraph
        With the parts `level`, `trend` (its slope), `season`, `autoregression` and `regression`, each (steps,); their
        sum `signal`; the coefficients `ar` and `weights`; and `level_sd`, `trend_sd`, `season_sd`, `ar_sd` and
        `noise_sd`. Several seasons are also `season_7` and so on, each with its own sd. All parts are read from the one
        chain `state`. A forecast takes the future covariates as `{"X": ...}`, or as a table with the same columns.

    Examples
    --------
    >>> y = np.arange(60) + np.tile([3, -1, -4, 2], 15) + np.random.default_rng(0).normal(0, 0.1, 60)
    >>> fit = vmp.infer(vmp.models.structural_time_series(y, seasons=[4]))
    >>> fit["season"].mean[:4].round(), fit.forecast("y", 2).mean.round()
    (array([ 3., -1., -4.,  2.]), array([63., 60.]))
    """
    if not isinstance(trend, bool | np.bool_):
        raise ModelError(f"trend is True or False, and {trend!r} is not.")
    require_count("ar", ar, 0)
    require_memory(8 * int(ar) ** 2, f"ar={ar:,}")
    given = together({"y": column("y", y), "X": None if X is None else numeric("X", X)})[1]
    g, y = FactorGraph(), given["y"]
    time = time_plate(g, "y", y, None)
    if not np.isfinite(y.values).any():
        raise DataError("'y' has no value that is not missing, so its units are unknown. Give at least one.")
    slope = _mean_slope(y.values) if trend else 0.0
    rest = y.values - slope * np.arange(len(time))  # so that a steep trend widens no prior
    data, scale, cycles = units(rest), step_scale(rest), _seasons(seasons, len(time))
    parts = [_Part("level", np.ones((1, 1)), np.ones(1), np.ones(1))]
    parts += [_Part("trend", np.ones((1, 1)), np.zeros(1), np.ones(1))] * bool(trend) + cycles
    parts += [_Part("ar", np.eye(ar, k=-1), *np.eye(1, ar).repeat(2, 0))] * bool(ar)
    if X is not None:
        covariates = _covariates(g, given["X"], y.values)
        inputs = units(covariates.values.reshape(len(time), -1))
        parts.append(_Part("weights", np.eye(len(inputs.scale)), *np.zeros((2, len(inputs.scale)))))
    move = block_diag(*(part.move for part in parts))
    require_memory(8 * len(time) * move.size, f"a state of {len(move):,} numbers, which fewer harmonics would shrink,")
    move[0, 1:2] = trend
    ends = np.cumsum([len(part.move) for part in parts])
    own = {part.name: rows for part, rows in zip(parts, np.split(np.eye(len(move)), ends))}  # each picks a part's out
    shaken = {part.name: part.shakes @ own[part.name] for part in parts if part.shakes.any()}
    variances = {name: _variance(g, priors, name, Exponential(1 / scale)) for name in shaken}
    noise = add_spread(g, priors, "noise_sd", "noise", NoisePrior(scale))
    coefficients = g.add("ar", Stationary(ar)) if ar else None

    def step(previous: Any) -> Normal:
        mean = move @ previous
        mean = mean if coefficients is None else mean + shaken["ar"] * (coefficients @ (own["ar"] @ previous))
        return Normal(mean, variance=reduce(add, (shaken[name] * variances[name] for name in shaken)))

    # The state is measured from where the data start, and holds the effect of one sd of each covariate.
    first: Any = sum((_WIDE * (scale if x == "trend" else data.scale)) ** 2 * own[x].sum(0) for x in own if x != "ar")
    first = first + 9 * own["ar"].sum(0) * variances["ar"] if ar else first
    state = g.chain("state", Normal(slope * np.eye(1, len(move), 1)[0], variance=first), step, along=time)
    reads = {part.name: part.reads @ own[part.name] for part in parts}
    level, loadings = reads["level"], sum(reads.values())
    if X is not None:
        effects = own["weights"] / inputs.scale[:, None]
        level, effects = level - inputs.centre @ effects, effects.reshape(*covariates.shape, -1)
        centred = covariates - inputs.centre.reshape(covariates.shape)
        loadings = loadings + (centred @ effects if covariates.shape else centred * effects)
        last = Indexed((state, Position(np.array(len(time) - 1))), (time,))
        g.define("weights", effects @ last, columns=covariates.columns)
        g.define(
            "regression", (covariates @ effects if covariates.shape else covariates * effects) @ state, summary=False
        )
    named = {"trend": own["trend"][0]} if trend else {}
    named |= {"season": sum(reads[x.name] for x in cycles), **{x.name: reads[x.name] for x in cycles}} if cycles else {}
    g.define("level", data.centre + level @ state, summary=False)
    for name, row in (named | ({"autoregression": reads["ar"]} if ar else {})).items():
        g.define(name, row @ state, summary=False)
    g.add("y", Normal(g.define("signal", data.centre + loadings @ state, summary=False), **noise), time, observed=y)
    return with_priors(record_units(g, "y", "steps"), priors)


def _mean_slope(series: np.ndarray) -> float:
    """From the first value to the last; or 0 if that line leaves nothing to set the units by."""
    seen = np.flatnonzero(np.isfinite(series))
    slope = (series[seen[-1]] - series[seen[0]]) / max(seen[-1] - seen[0], 1)
    return slope if np.ptp(series[seen] - slope * seen) > 1e-13 * abs(series[seen]).max() else 0.0


def _variance(g: FactorGraph, priors: Priors, name: str, default: Exponential) -> Any:
    spread = add_spread(g, priors, f"{name}_sd", f"{name}_precision", default)
    return spread["sd"] ** 2 if "sd" in spread else spread["precision"] ** -1


def _covariates(g: FactorGraph, given: Table, series: np.ndarray) -> Any:
    if given.ndim not in (1, 2) or len(given.values) != len(series) or 0 in given.shape:
        raise DataError(f"'X' has shape {given.shape}, and needs ({len(series)},) or ({len(series)}, features).")
    unused = np.isnan(given.values) & np.isnan(series).reshape(-1, *(1,) * (given.ndim - 1))
    return row_data(g, "X", given.holding(np.where(unused, units(given.values).centre, given.values)), "time")


def _seasons(seasons: Any, steps: int) -> list[_Part]:
    """Shortest first. A frequency that a shorter period has is left out of a longer one, as a day's are of a week."""
    periods = list(seasons) if isinstance(seasons, Iterable) else [] if seasons is None else [seasons]
    if not all(isinstance(x, Real) and 2 <= float(x) < np.inf for x in periods) or len(set(periods)) < len(periods):
        raise ModelError(f"seasons lists distinct periods of 2 steps or more, such as [12], and {seasons!r} does not.")
    parts, taken = list[_Part](), set[float]()
    for period in sorted(periods):
        name = f"season_{period:g}" if len(periods) > 1 else "season"
        count = seasons[period] if isinstance(seasons, Mapping) else None
        if count is not None:
            require_count(f"the number of harmonics of {period:g}", count)
            require_memory(32 * steps * int(count) ** 2, f"a season of {count:,} harmonics")
            if count > period / 2:
                raise ModelError(
                    f"a period of {period:g} has {int(period / 2)} harmonics at the most, and not {count}."
                )
        whole = count is None and period <= _FREE and period == int(period)
        orders = range(1, 1 + (count or int(period / 2 if whole else min(period / 2, _HARMONICS))))
        frequencies = [k / period for k in orders if round(k / period, 12) not in taken]
        taken.update(round(x, 12) for x in frequencies)
        if whole and len(frequencies) == len(orders):  # the effects over any one period add up to a shock
            move = np.eye(int(period) - 1, k=-1)
            move[0] = -1
            parts.append(_Part(name, move, *np.eye(1, len(move)).repeat(2, 0)))
        else:
            turns = [_turn(frequency) for frequency in frequencies]
            reads = np.concatenate([np.eye(len(turn))[0] for turn in turns])
            parts.append(_Part(name, block_diag(*turns), reads, np.ones(len(reads))))
    return parts


def _turn(frequency: float) -> np.ndarray:
    cos, sin = np.cos(2 * np.pi * frequency), np.sin(2 * np.pi * frequency)
    return np.array([[-1.0]] if frequency == 0.5 else [[cos, sin], [-sin, cos]])
