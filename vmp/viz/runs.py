"""Plots of how runs went."""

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
    """Which block was updated when. A bar's height is its share of the block's largest update.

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
    count = int(block.max()) + 1
    largest = np.ones(len(record.blocks))
    np.maximum.at(largest, record.block, record.elements)
    per_sweep = np.bincount(sweep)[sweep]
    start = sweep - 0.5 + (np.arange(len(sweep)) - np.searchsorted(sweep, sweep)) / per_sweep
    heights = 0.8 * np.maximum(elements / largest[block], 0.06)
    ax = axes(ax, 1.2 + 0.26 * min(count, _MOST_ROWS))
    ax.bar(start, heights, 1 / per_sweep, block + 0.4 - heights, align="edge", color=ACCENT, edgecolor="white", lw=0.2)
    ax.vlines(np.unique(sweep)[:-1] + 0.5, -0.6, count - 0.4, color="#cccccc", linewidth=0.6, zorder=0)
    rows = range(0, count, -(-count // _MOST_ROWS))
    ax.set_yticks(rows, [literal(record.blocks[row]) for row in rows])
    cut = "" if record.complete or not shown.all() else f" (the first {len(block):,} updates)"
    ax.set(xlabel=f"sweep{cut}", xlim=(0.5, sweep[-1] + 0.5), ylim=(count - 0.4, -0.6))
    whole_ticks(ax.xaxis)
    return ax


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
