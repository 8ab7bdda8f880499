"""Plots of posteriors. Each takes marginals, such as `fit["mean"]`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import DataError, ModelError
from ..families import Binomial, Multinomial, Poisson, StickBreaking, Wishart
from ..families.averaged import Tabulated
from ..families.categorical import Categorical, Discrete
from ..families.widened import Widened
from ..graph.plates import Plate
from ..posterior.marginal import Marginal
from .axes import axes, legend, line, literal, marker, whole_ticks
from .coordinates import Coordinates, require_marginal, value_labels
from .dot import ACCENT
from .text import extra, number

_MOST_CURVES, _MOST_ROWS, _MOST_POINTS, _MOST_CELLS = 8, 40, 2000, 20_000
MOST_BANDS = 4
_MOST_DRAWN = 2**23  # numbers


def plot_density(marginal: Marginal, ax: Any = None, *, elements: Any = None) -> Any:
    """The density, or the probabilities, of each of the first eight coordinates or of chosen ones.

    Parameters
    ----------
    marginal : Marginal
        Such as `fit[name]` or a prediction.
    ax : matplotlib.axes.Axes, optional
        By default, those of a new figure.
    elements : optional
        A NumPy index into (*plates, *value), which chooses the coordinates.

    Returns
    -------
    matplotlib.axes.Axes
    """
    chosen = Coordinates.chosen(marginal, elements, _MOST_CURVES)
    discrete = isinstance(marginal.family, Discrete | Poisson | Binomial | Multinomial)
    ax, peaks = axes(ax), []
    handles: list[Any] = []
    for series, position in enumerate(chosen.positions, len(ax.lines)):
        one = Coordinates(marginal, [position])
        x, y = _masses(one) if discrete else _density(one)
        if discrete:
            x = x + 0.6 * (len(handles) - (len(chosen) - 1) / 2) / len(chosen)  # side by side
            ax.vlines(x, 0, y, color=line(series)["color"], linewidth=1.0)
            handles += ax.plot(x, y, **line(series) | {"linestyle": "none"}, **marker(series), clip_on=False)
        else:
            handles += ax.plot(x, y, **line(series))
            ax.fill_between(x, y, color=line(series)["color"], alpha=0.08, linewidth=0)
            inner = y[len(y) // 20 : -len(y) // 20].max()  # only a pole at an edge is cut off
            peaks.append(y.max() if 0 < y.argmax() < len(y) - 1 or y.max() < 2 * inner else inner)
    ax.set(xlabel=literal(marginal.name), ylabel="probability" if discrete else "density")
    ax.set_ylim(0, 1.08 * max(peaks) if peaks and len(handles) == len(ax.lines) and max(peaks) > 0 else None, auto=None)
    if isinstance(marginal.family, Categorical) and len(states := marginal.states) <= 20:
        ax.set_xticks(range(len(states)), list(map(literal, states)))
        ax.set_xlim(-0.5, len(states) - 0.5)
    elif discrete:
        whole_ticks(ax.xaxis)
    else:
        ax.locator_params(axis="x", nbins=5)
    if marginal.shape:
        legend(ax, handles, chosen.names)
    if elements is None:
        _note_cut(ax, len(chosen), math.prod(marginal.shape))
    return ax


def _masses(one: Coordinates) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(one.part.family, Discrete):
        probs = one.pick(np.moveaxis(one.part.probs, -1, 0))[:, 0]
        return np.arange(len(probs)), probs
    (lower,), (upper,) = one.interval(0.999)
    x = np.unique(np.linspace(lower, upper, 200).round())
    return x, _evaluated(one, "pmf", x)


def _density(one: Coordinates) -> tuple[np.ndarray, np.ndarray]:
    tabulated = isinstance(one.part.distribution, Tabulated | Widened)
    if isinstance(one.part.family, Wishart | StickBreaking) and not tabulated:  # no coordinate has a closed form
        return _histogram(one)
    (lower,), (upper,) = one.interval(0.999)
    (first,), (third,) = one.interval(0.5)
    if first > 0 and third < 100 * first:  # a precision's tail may reach a million times as far as its bulk
        upper = min(upper, third + 20 * (third - first))
    x = np.linspace(lower, upper, 302)[1:-1]
    try:
        y = np.nan_to_num(_evaluated(one, "pdf", x), posinf=0.0)
    except ModelError:  # an expression is known through its draws alone
        return _histogram(one)
    return x, _smoothed(one, x, y) if isinstance(one.part.distribution, Tabulated) else y


def _histogram(one: Coordinates) -> tuple[np.ndarray, np.ndarray]:
    count = np.clip(_MOST_DRAWN // math.prod(one.part.shape), 1000, 20_000)
    draws = one.pick(one.part.sample(int(count), seed=0))[:, 0]
    counts, edges = np.histogram(draws, 40, tuple(np.quantile(draws, [0.001, 0.999])))
    return (edges[1:] + edges[:-1]) / 2, counts / len(draws) / np.diff(edges)


def _smoothed(one: Coordinates, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """A table of quantiles has noisy slopes. Against the probit, a log density is nearly quadratic at any skew."""
    from scipy.signal import savgol_filter
    from scipy.special import ndtr

    at = _evaluated(one, "ppf", ndtr(np.linspace(-3.5, 3.5, 281)))
    with np.errstate(all="ignore"):
        logs = np.log(_evaluated(one, "pdf", at))
    if not np.isfinite(logs).all():
        return y
    for _ in range(2):  # one pass lets some ripple through
        logs = savgol_filter(logs, 61, 2)
    smooth = np.exp(np.interp(x, at, logs))
    return smooth if abs(smooth - y).sum() < 0.1 * y.sum() else y  # more than that is a shape, such as a second mode


def _evaluated(one: Coordinates, function: str, x: np.ndarray) -> np.ndarray:
    part, points = one.part, x.reshape(-1, *(1,) * len(one.part.shape))
    with np.errstate(all="ignore"):
        try:
            values = getattr(part.distribution.coordinates(), function)(points)
        except ModelError:  # it has no form in SciPy, but each of its coordinates is a density of its own
            alone = np.arange(math.prod(part.family.shape)).reshape(part.family.shape) == one.within[0]
            return np.exp(part.log_density(np.where(alone, points, np.nan))).reshape(len(x), -1)[:, one.row[0]]
    return one.pick(np.broadcast_to(values, (len(x), *one.part.shape)))[:, 0]


def plot_intervals(
    marginals: Marginal | Sequence[Marginal], ax: Any = None, *, level: float = 0.95, elements: Any = None
) -> Any:
    """Means with central intervals, one row for each coordinate.

    One posterior with over forty, such as a chain's, is drawn along its longest axis.

    Parameters
    ----------
    marginals : Marginal or list of Marginal
    ax : matplotlib.axes.Axes, optional
        By default, those of a new figure.
    level : float
        The probability of each interval.
    elements : optional
        A NumPy index into (*plates, *value), which chooses the coordinates.

    Returns
    -------
    matplotlib.axes.Axes
    """
    listed: list[Any] = list(marginals) if isinstance(marginals, list | tuple) else [marginals]
    if not listed:
        raise ModelError("plot_intervals needs a posterior, such as fit['mean'].")
    parts = [Coordinates.chosen(marginal, elements, _MOST_ROWS) for marginal in listed]
    total = sum(map(len, parts)) if elements is not None else sum(math.prod(marginal.shape) for marginal in listed)
    label = f"mean and {number(100 * level)}% interval"
    if len(listed) == 1 and total > _MOST_ROWS:
        return _bands(listed[0], elements, level, axes(ax), label)
    names = [name for part in parts for name in part.names]
    lower, upper = np.concatenate([part.interval(level) for part in parts], axis=1)
    ax = axes(ax, 1.0 + 0.22 * len(names))
    draw_intervals(ax, names, np.concatenate([part.mean for part in parts]), lower, upper, label)
    _note_cut(ax, len(names), total)
    return ax


def draw_intervals(ax: Any, names: Sequence[str], mean: Any, lower: Any, upper: Any, label: str) -> None:
    """A row for each name."""
    rows = np.arange(len(names))
    ax.hlines(rows, lower, upper, color=ACCENT, linewidth=1.8)
    ax.plot(mean, rows, "o", color=ACCENT, markerfacecolor="white", ms=4.5)
    if lower.min(initial=0) < 0 < upper.max(initial=0):
        ax.axvline(0, color="#bbbbbb", linewidth=0.8, zorder=0)
    ax.set_yticks(rows, list(map(literal, names)))
    ax.set(xlabel=label, ylim=(len(names) - 0.4, -0.6))
    ax.locator_params(axis="x", nbins=4)


def _bands(marginal: Marginal, elements: Any, level: float, ax: Any, label: str) -> Any:
    grid = np.arange(math.prod(marginal.shape)).reshape(marginal.shape)[... if elements is None else elements]
    along = int(np.argmax(grid.shape))
    lines = np.moveaxis(grid, along, -1).reshape(-1, grid.shape[along])
    x = thinned(lines.shape[1])
    chosen = Coordinates(marginal, lines[:MOST_BANDS, x].ravel())
    mean, lower, upper = np.reshape([chosen.mean, *chosen.interval(level)], (3, -1, len(x)))
    draw_bands(ax, Coordinates(marginal, lines[:MOST_BANDS, 0]).names, x, mean, lower, upper, len(lines))
    whole = elements is None and along < len(marginal.plates)
    where = literal(marginal.plates[along].name) if whole else "element"
    ax.set(xlabel=f"{where} (position)", ylabel=f"{literal(marginal.name)}\n{label}")
    return ax


def draw_bands(ax: Any, names: Sequence[str], x: Any, means: Any, lowers: Any, uppers: Any, total: int) -> None:
    """Some of a `total` of series, (series, x). Each goes by the name of its first entry."""
    handles = []
    for series, (mean, lower, upper) in enumerate(zip(means, lowers, uppers)):
        colour = line(series)["color"]
        if np.mean(np.diff(mean) ** 2) < np.var(mean):  # neighbours are alike, as along a chain
            ax.fill_between(x, lower, upper, color=colour, alpha=0.22, linewidth=0)
            handles += ax.plot(x, mean, **line(series) | {"linewidth": 1.0})
        else:
            ax.vlines(x, lower, upper, color=colour, alpha=0.3, linewidth=0.8)
            handles += ax.plot(x, mean, color=colour, linestyle="none", **marker(series) | {"markersize": 2.2})
    whole_ticks(ax.xaxis)
    if total > 1:
        legend(ax, handles, [f"{name} …" for name in names])
    _note_cut(ax, len(handles), total)


def plot_hinton(values: Any, ax: Any = None) -> Any:
    """A matrix as squares whose areas are its magnitudes: filled where positive, and hollow where negative.

    Parameters
    ----------
    values : array_like or Marginal
        (..., columns); the axes before the last are stacked as rows. Of a posterior, it shows the mean, or a
        categorical's probabilities.
    ax : matplotlib.axes.Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    plates: tuple[Plate, ...] = ()
    name, labels = None, []
    if isinstance(values, Marginal):
        plates, name = values.plates, values.name
        own = [values.states] if isinstance(values.family, Categorical) else value_labels(values)
        labels = [None if list(x) == list(range(len(x))) else x for x in own]
        values = values.probs if isinstance(values.family, Categorical) else values.mean
    array = np.asarray(values, dtype=float)
    if not array.size or not np.isfinite(array).all():
        raise DataError("a Hinton diagram needs finite numbers, and at least one.")
    whole = array.reshape(-1, array.shape[-1] if array.ndim else 1)
    columns = min(whole.shape[1], 200)
    matrix = whole[: min(200, _MOST_CELLS // columns), :columns]
    ax = axes(ax, float(np.clip(1.0 + 5.0 * len(matrix) / columns, 1.5, 4.5)))
    largest, (y, x) = np.abs(matrix).max(), np.indices(matrix.shape).reshape(2, -1)
    half = 0.45 * np.sqrt(np.abs(matrix.ravel()) / (largest or 1.0))
    squares = np.c_[x, y][:, None] + half[:, None, None] * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
    faces = np.where(matrix.ravel() > 0, ACCENT, "white")
    widths = np.minimum(0.8, 80 * half / max(matrix.shape))
    ax.add_collection(extra("matplotlib.collections").PolyCollection(squares, fc=faces, ec=ACCENT, lw=widths))
    ax.set(xlim=(-0.6, columns - 0.4), ylim=(len(matrix) - 0.4, -0.6), aspect="equal")
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    named: list[tuple[Any, Any]] = [(x.name, x.labels) for x in plates] + [(None, x) for x in labels]
    _name_axis(ax.yaxis, len(matrix), named[0] if len(named) == array.ndim == 2 else None, max(matrix.shape), 1)
    _name_axis(ax.xaxis, columns, named[-1] if named else None, max(matrix.shape), 2)
    if array.ndim > 2:
        ax.set_ylabel(literal(" × ".join(plate.name for plate in plates[: array.ndim - 1])))
    cut = f"; first {len(matrix):,} × {columns:,} of {len(whole):,} × {whole.shape[1]:,}" * (matrix.size < whole.size)
    ax.set_title(f"{'' if name is None else literal(name) + ': '}largest {number(largest)}{cut}", fontsize=9)
    return ax


def _name_axis(axis: Any, size: int, named: tuple[Any, Any] | None, longest: int, spacing: int) -> None:
    name, labels = (None, None) if named is None else named
    labelled = labels is not None
    ticks = range(0, size, -(-longest * (1 if labelled else spacing) // 20)) if longest > 1 else []
    axis.set_ticks(ticks if size > 1 else [], [literal(i if labels is None else labels[i]) for i in ticks if size > 1])
    axis.set_tick_params(labelsize=8, labelrotation=90 if labelled and spacing > 1 else 0)
    if name is not None:
        axis.set_label_text(literal(name))


def plot_posterior(marginal: Marginal, ax: Any = None) -> Any:
    """Whichever of the other plots suits the posterior's family and shape.

    Parameters
    ----------
    marginal : Marginal
        Such as `fit[name]` or a prediction.
    ax : matplotlib.axes.Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    require_marginal(marginal)
    shape, family = marginal.shape, marginal.family
    if isinstance(family, Categorical) and shape:
        return _state_probabilities(marginal, axes(ax)) if math.prod(shape) > 20 else plot_hinton(marginal, ax)
    if math.prod(shape) <= 3 and not (isinstance(family, Discrete) and shape):
        return plot_density(marginal, ax)
    columns = shape[-1]
    rows = math.prod(shape) // columns
    if rows * columns > 16 and min(rows, columns) > 2 and max(rows, columns) <= 60:
        return plot_hinton(marginal, ax)
    return plot_intervals(marginal, ax)


def _state_probabilities(marginal: Marginal, ax: Any) -> Any:
    probs = Coordinates(marginal, thinned(math.prod(marginal.shape))).part.probs
    extent = (-0.5, math.prod(marginal.shape) - 0.5, probs.shape[1] - 0.5, -0.5)
    image = ax.imshow(probs.T, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest", extent=extent)
    ax.figure.colorbar(image, ax=ax, label="probability", fraction=0.04)
    where = " × ".join(plate.name for plate in marginal.plates)
    ax.set(xlabel=f"{literal(where)} (position)", ylabel=f"state of {literal(marginal.name)}")
    whole_ticks(ax.xaxis)
    whole_ticks(ax.yaxis)
    if len(states := marginal.states) <= 20:
        ax.set_yticks(range(len(states)), list(map(literal, states)))
    return ax


def thinned(size: int) -> np.ndarray:
    return np.arange(0, size, math.ceil(size / _MOST_POINTS))


def _note_cut(ax: Any, shown: int, total: int) -> None:
    if shown < total:
        ax.set_title(f"{shown:,} of {total:,} shown", loc="right", fontsize=8)
