"""Plots of how runs went."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import ModelError
from ..fitting.fit import Fit
from ..fitting.recording import Record
from .axes import axes, legend, line, literal, marker, whole_ticks
from .dot import ACCENT
from .text import extra

_AXES = {"sweep": "sweep", "update": "element updates", "time": "seconds"}
_MOST_ROWS, _MOST_LINES = 30, 10
_BINS = 400  # along a plate
_GREY = "#aaaaaa"


def record_of(fit: Fit) -> Record | None:
    record = None if fit.history.recording is None else fit.history.recording.record()
    return record if record is not None and len(record.block) else None


def _required_record(fit: Fit) -> Record:
    if not isinstance(fit, Fit) or (record := record_of(fit)) is None:
        raise ModelError("this plot needs the record of a schedule. Pass a fit of one sweep or more from vmp.infer.")
    return record


def plot_elbo(
    fits: Fit | Sequence[Fit] | Mapping[str, Fit], ax: Any = None, *, by: str = "sweep", gap: bool = False
) -> Any:
    """The ELBO of one run or several.

    Parameters
    ----------
    fits : Fit, or a list or mapping of them
        A mapping names them.
    ax : matplotlib.axes.Axes, optional
        By default, those of a new figure.
    by : str
        The horizontal axis: "sweep", "update" or "time".
    gap : bool
        Whether to show the distance under the best ELBO of any of them, on a log scale.

    Returns
    -------
    matplotlib.axes.Axes
    """
    if by not in _AXES:
        raise ModelError(f"by is one of {list(_AXES)}, and {by!r} is not.")
    if not isinstance(fits, Mapping):
        fits = {f"run {i}": fit for i, fit in enumerate([fits] if isinstance(fits, Fit) else fits, 1)}
    if not fits or not all(isinstance(fit, Fit) and len(fit.trace) for fit in fits.values()):
        raise ModelError("plot_elbo takes fits that have run for one sweep or more.")
    ax, handles = axes(ax), []
    best = max(fit.trace.max() for fit in fits.values())
    for series, fit in enumerate(fits.values(), len(ax.lines)):
        sweeps = np.arange(1, len(fit.trace) + 1)
        x = {"sweep": sweeps, "update": fit.history.updates, "time": fit.history.seconds}[by]
        y = _positive(best - fit.trace) if gap else fit.trace
        handles += ax.plot(x, y, **line(series), **marker(series), markevery=max(1, len(y) // 25))
    ax.set(xlabel=_AXES[by], ylabel="nats under the best ELBO" if gap else "ELBO (nats)")
    if gap:
        _log_scale(ax)
    else:
        ax.ticklabel_format(axis="y", useOffset=False)
    if by == "time":
        ax.locator_params(axis="x", nbins=5)
    else:
        whole_ticks(ax.xaxis)
        ax.xaxis.set_major_formatter(extra("matplotlib.ticker").EngFormatter(sep=""))
    if len(fits) > 1:
        legend(ax, handles, list(fits))
    return ax


def plot_schedule(fit: Fit, ax: Any = None, *, sweeps: int = 12) -> Any:
    """Which block was updated when. A block's row runs down its plate, and is filled where elements were updated.

    The axis says if the run went on beyond the plot.

    Parameters
    ----------
    fit : Fit
        From `vmp.infer`, after one sweep or more.
    ax : matplotlib.axes.Axes, optional
        By default, those of a new figure.
    sweeps : int
        How many to show, from the first.

    Returns
    -------
    matplotlib.axes.Axes
    """
    record = _required_record(fit)
    shown = record.sweep <= sweeps
    if not shown.any():
        raise ModelError(f"sweeps must reach the first update, and is {sweeps!r}.")
    block, sweep, elements = record.block[shown], record.sweep[shown], record.elements[shown]
    count, per_sweep = int(block.max()) + 1, np.bincount(sweep)[sweep]
    start = sweep - 0.5 + (np.arange(len(sweep)) - np.searchsorted(sweep, sweep)) / per_sweep
    sizes = _block_sizes(fit, record)
    bars, marks, shades, placed, unplaced = [], [], [], set(), False
    rgba = extra("matplotlib.colors").to_rgba  # a stretch is lighter where only some of its elements moved
    for step, (row, left, width) in enumerate(zip(block, start, 1 / per_sweep)):
        positions = record.positions[slice(*record.spans[step]) if step < len(record.spans) else slice(0)]
        if len(positions) and sizes[row] > 1:
            runs = _runs(positions, sizes[row])
            placed.add(row)
            colour = rgba(ACCENT, np.clip(len(positions) / (np.diff(runs).sum() * sizes[row]), 0.3, 1))
        else:
            share = min(max(elements[step] / sizes[row], 0.06), 1.0)
            runs, colour = np.array([[1 - share, 1.0]]), ACCENT if elements[step] >= sizes[row] else _GREY
            unplaced |= colour == _GREY
        tops, bottoms = (row - 0.4 + 0.8 * runs).T
        if len(runs) == 1:
            bars.append((left, bottoms[0] - tops[0], width, tops[0], colour))
        else:
            marks += [[(left, a), (left + width, a), (left + width, b), (left, b)] for a, b in zip(tops, bottoms)]
            shades += [colour] * len(runs)
    ax = axes(ax, 1.2 + 0.26 * min(count, _MOST_ROWS) + 0.8 * min(count, 3) * bool(placed))
    if bars:
        *geometry, colours = zip(*bars)
        ax.bar(*geometry, align="edge", color=colours, edgecolor="white", lw=0.2 * (len(block) < 200))
    if marks:
        ax.add_collection(extra("matplotlib.collections").PolyCollection(marks, facecolors=shades, linewidths=0))
    ax.vlines(np.unique(sweep)[:-1] + 0.5, -0.6, count - 0.4, color="#cccccc", linewidth=0.6, zorder=0)
    rows = range(0, count, -(-count // _MOST_ROWS))
    ax.set_yticks(rows, [literal(record.blocks[row]) for row in rows])
    if placed and count <= 4:
        ends = {row + side: f"{i:,}" for row in placed for side, i in ((-0.4, 0), (0.4, sizes[row] - 1))}
        ax.secondary_yaxis("right", ylabel="element").set_yticks(list(ends), list(ends.values()), fontsize=8)
    label = _sweep_label(fit, record, sweeps) + "\ngrey: how many elements, but not which" * bool(unplaced)
    ax.set(xlabel=label, xlim=(0.5, sweep[-1] + 0.5), ylim=(count - 0.4, -0.6))
    whole_ticks(ax.xaxis)
    return ax


def _block_sizes(fit: Fit, record: Record) -> np.ndarray:
    """The elements of each block's plates, or else of its largest update."""
    sizes = np.ones(len(record.blocks), int)
    np.maximum.at(sizes, record.block, record.elements)
    for row, (low, high) in set(zip(record.block, map(tuple, record.spans))):
        names = [*filter(None, record.senders[row : row + 1]), *record.variables[row]]
        plates = fit.graph[names[0]].plates if names[0] in fit.graph.nodes else ()
        if high > low and (plates or len(names) > 1):  # several with no plate were made in a loop
            sizes[row] = max(sizes[row], math.prod(x.size for x in plates), record.positions[low:high].max() + 1)
    return sizes


def _runs(positions: np.ndarray, size: int) -> np.ndarray:
    """(runs, 2): the stretches of a plate that hold these positions, as shares of its length."""
    bins = min(size, _BINS)
    taken = np.bincount(positions.astype(np.int64) * bins // size, minlength=bins) > 0
    return np.flatnonzero(np.diff(np.r_[False, taken, False])).reshape(-1, 2) / bins


def _sweep_label(fit: Fit, record: Record, sweeps: int) -> str:
    total = max(fit.sweeps, record.sweep[-1])
    if not record.complete and record.sweep[-1] <= sweeps:
        return f"sweep (cut short: the first {len(record.sweep):,} updates, of {total:,} sweeps)"
    return f"sweep (cut short: the first {sweeps:,} of {total:,})" if sweeps < total else "sweep"


def plot_residuals(fit: Fit, ax: Any = None) -> Any:
    """Each block's residual by sweep: how far its belief moved, as a KL divergence. A plain update gains that ELBO.

    The colours of a coupled plate are one line. Of many blocks, those that settle last are shown.

    Parameters
    ----------
    fit : Fit
        From `vmp.infer`, after one sweep or more.
    ax : matplotlib.axes.Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    record = _required_record(fit)
    kept = np.flatnonzero(np.isfinite(record.residuals).any(0))
    lateness = np.nansum(record.residuals[len(record.sampled) // 2 :, kept], 0)
    ax, handles, names = axes(ax), [], []
    for series, qfactor in enumerate(np.sort(kept[np.argsort(-lateness, kind="stable")[:_MOST_LINES]])):
        handles += ax.plot(record.sampled, _positive(record.residuals[:, qfactor]), **line(series), **marker(series))
        names.append(record.qfactors[qfactor] + " (sampled)" * bool(record.estimated[qfactor]))
    if len(kept) < len(record.qfactors) or len(kept) > _MOST_LINES:
        handles += ax.plot(np.arange(2, len(fit.trace) + 1), _positive(np.diff(fit.trace)), color="#bbbbbb", zorder=0)
        names.append(f"all {len(record.qfactors):,} blocks")
    ax.set(xlabel="sweep", ylabel="residual (nats)")
    _log_scale(ax)
    whole_ticks(ax.xaxis)
    legend(ax, handles, names)
    return ax


def _positive(values: np.ndarray) -> np.ndarray:
    return np.where(values > 0, values, np.nan)


def _log_scale(ax: Any) -> None:
    if not any(np.isfinite(curve.get_ydata()).any() for curve in ax.lines):
        ax.set_ylim(1e-12, 1)  # an exact run has nothing over zero to scale by
    ax.set_yscale("log")
