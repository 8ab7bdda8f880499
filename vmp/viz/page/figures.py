"""The report's plots, as inline SVG."""

import io
import math
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...families import Dirichlet, Wishart
from ...families.categorical import Categorical, Discrete
from ...fitting.fit import Fit
from ...fitting.recording import Record
from ...graph.nodes import sizes
from ...posterior.beliefs import entries
from ...posterior.summary.estimates import Estimates
from ..axes import axes, literal
from ..components import held
from ..posteriors import MOST_BANDS, draw_bands, draw_intervals, plot_density, plot_hinton, plot_posterior, thinned
from ..runs import plot_elbo, plot_residuals, plot_schedule
from ..text import extra, number, short
from .markup import inline, paragraphs, table, text
from .readings import Readings, assigns

_WIDTH = 4.8  # inches, at which the text can still be read on a phone
_MOST_ROWS, _MOST_PANELS = 40, 4
_FLAT = 0.01  # nats; a run that began at its optimum is drawn level, and not by its last digits
_INTERVAL = "mean and 95% interval"


def _svg(plot: Callable[[Any], Any], name: str, rows: int = 0, follows: str = "") -> str:
    """One that `follows` the replay says where its axes lie, for replay.js to mark the "sweep" or the "update"."""
    height, out = max(2.8, 0.9 + 0.17 * rows), io.StringIO()
    figure = extra("matplotlib.figure").Figure(figsize=(_WIDTH, height), layout="constrained")
    settings = {"svg.fonttype": "none", "svg.image_inline": True, "svg.hashsalt": "vmp", "text.usetex": False}
    with extra("matplotlib").rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")  # the browser's fonts draw it
        plot(ax := axes(figure.add_subplot()))
        if (key := ax.get_legend()) is not None:  # beside the axes it would leave them no room
            key.set_bbox_to_anchor((0, -0.22))
            figure.set_figheight(height := height + 0.19 * len(key.get_texts()))
        figure.savefig(out, format="svg", metadata={"Date": None})
    attributes = f'role="img" aria-label="{text(name)}"'
    if follows:
        left, bottom, right, top = ax.get_position().extents
        frame = [
            *ax.get_xlim(),
            *(72 * x for x in (left * _WIDTH, right * _WIDTH)),
            *(72 * height * (1 - y) for y in (top, bottom)),
        ]
        attributes += f' data-follows="{follows}" data-frame="{" ".join(f"{x:.3f}" for x in frame)}"'
    return re.sub(r'<g id="\w+"', "<g", inline(out.getvalue())).replace("<svg", f"<svg {attributes}", 1)


def gallery(figures: Iterable[tuple[str, str, str]]) -> str:
    """Of each figure's caption, its body, and the id that it may have."""
    parts = (
        f"<figure{f' id={identity}' * bool(identity)}><figcaption>{text(caption, 170)}</figcaption>{body}</figure>"
        for caption, body, identity in figures
        if body
    )
    return '<div class="figures">' + "\n".join(parts) + "</div>"


def convergence(fit: Fit, record: Record | None, objective: str) -> str:
    parts = {}
    if len(fit.trace) > 1:
        steps = "sweep" if record is not None else "round"
        labels: dict[str, Any] = {"xlabel": steps, "ylabel": f"{objective} (nats)"}
        if np.ptp(fit.trace) < _FLAT:
            labels["ylim"] = fit.trace[-1] - _FLAT, fit.trace[-1] + _FLAT
        parts[objective] = _svg(lambda ax: plot_elbo(fit, ax).set(**labels), objective, follows="sweep")
        if record is not None and (record.residuals != 0).any():
            parts["Residuals"] = _svg(partial(plot_residuals, fit), "Residuals", follows="sweep")
    if record is not None:
        parts["Schedule"] = _svg(partial(plot_schedule, fit), "Schedule", min(len(record.blocks), 30), "update")
    if len(fit.restarts) > 1:
        starts = [[f"{i}", number(x.elbo, 10), f"{x.sweeps:,}", x.stop_reason] for i, x in enumerate(fit.restarts, 1)]
        parts["Starts"] = table(["start", objective, "sweeps", "ended"], starts)
    notes = [
        "This fit came from no schedule, so it has no updates to replay." * (record is None and fit.sweeps > 0),
        "This posterior has no sweeps to show." * (fit.sweeps == 0),
        "The plots follow the last run, which may begin where the best start ended." * (len(fit.restarts) > 1),
        "The sweeps are of the run that came before conditioning." * (record is not None and fit.mixture is not None),
    ]
    return paragraphs([" ".join(filter(None, notes))]) + gallery((*x, "") for x in parts.items())


def posterior(readings: Readings, variables: Sequence[Any]) -> str:
    """The plot that suits some like variables, of the same numbers as their table."""
    first = variables[0]
    if not entries(first):
        return ""
    if isinstance(first.family, Categorical):
        plot = partial(plot_posterior, readings.marginal(first.name))
        note = f"The first of {len(variables):,} like nodes." * (len(variables) > 1)
        return _svg(plot, first.name, entries(first) * (assigns(first) and entries(first) <= 20)) + paragraphs([note])
    parts = [readings.parts[x.name] for x in variables if x.name in readings.parts]
    if not (count := sum(len(part.positions) for part in parts)):
        return ""
    if len(parts) == 1 and entries(first) == 1 and _is_own(readings, parts[0]):
        return _svg(partial(plot_density, readings.marginal(first.name)), first.name)
    if len(parts) == 1 and first.plates and first.shape and not isinstance(first.family, Dirichlet):
        rows = np.arange(count).reshape(-1, math.prod(first.shape))
        rows = rows[:, :: first.shape[-1] + 1] if isinstance(first.family, Wishart) else rows  # its diagonal
        if len(rows) <= _MOST_ROWS and 1 < rows.shape[1] == first.shape[0] <= _MOST_PANELS:
            return _svg(partial(_by_column, parts[0], rows), first.name, len(rows))
    if count <= _MOST_ROWS:
        names = _within(parts[0], slice(None)) if len(parts) == 1 else [x for part in parts for x in part.labels()]
        numbers = np.concatenate([x.numbers for x in parts])
        return _svg(lambda ax: draw_intervals(ax, names, *_ends(first, numbers), _INTERVAL), first.name, count)
    if len(parts) == 1 and count < entries(first) and held(first, readings.left_out).all():  # too long to be read whole
        return _svg(partial(plot_posterior, readings.marginal(first.name)), first.name)
    return _svg(partial(_long, readings, first, parts), first.name)


def _within(part: Estimates, rows: Any) -> list[str]:
    """The labels without the variable's name, which the caption gives."""
    return [label[len(part.variable.name) + 1 : -1] or label for label in part.labels(rows)]


def _by_column(part: Estimates, rows: np.ndarray, ax: Any) -> None:
    """Columns may have units of their own, so each gets its own axis. `rows` is (elements, columns)."""
    variable, figure = part.variable, ax.figure
    columns = variable.columns or [f"coordinate {k}" for k in range(rows.shape[1])]
    ax.remove()
    elements = np.unravel_index(part.positions[rows[:, 0]] // math.prod(variable.shape), sizes(variable.plates))
    names = [", ".join(map(str, x)) for x in zip(*(x.shown.values[own] for x, own in zip(variable.plates, elements)))]
    for panel, column, own in zip(panels := figure.subplots(1, len(columns), sharey=True), columns, rows.T):
        draw_intervals(axes(panel), names, *_ends(variable, part.numbers[own]), "")
        panel.set_title(literal(short(column, 56 // len(panels))), fontsize=10)
        panel.locator_params(axis="x", nbins=2 if len(panels) > 2 else 3)
    panels[0].set_ylabel(literal(" × ".join(x.name for x in variable.plates)))
    figure.supxlabel(_INTERVAL + ", of the diagonal" * (len(variable.shape) > 1), fontsize=10)


def _is_own(readings: Readings, part: Estimates) -> bool:
    """Whether the marginal has the summary's spread. That of a mean-field fit is not corrected."""
    return bool(np.isclose(np.ravel(readings.fit[part.variable.name].sd)[part.positions[0]], part.numbers[0, 1]))


def _ends(variable: Any, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The means, and their intervals' ends. A probability has no interval."""
    lower, upper = (0, 0) if isinstance(variable.family, Discrete) else (3, 4)
    return numbers[..., 0], numbers[..., lower], numbers[..., upper]


def _long(readings: Readings, first: Any, parts: list[Estimates], ax: Any) -> None:
    """Like nodes and plates lie along the horizontal axis; but a matrix of modest size is drawn as one."""
    parts = [part for part in parts if len(part.positions) == len(parts[0].positions)]
    numbers, whole = np.concatenate([x.numbers for x in parts]), first.full_shape
    is_whole = len(parts) == 1 and len(numbers) == math.prod(whole)
    shape = whole if is_whole else (len(parts), -1) if len(parts) > 1 else (-1, *first.shape)
    grid = np.arange(len(numbers)).reshape(shape)
    columns, rows = grid.shape[-1], grid.size // grid.shape[-1]
    if min(rows, columns) > 2 and max(rows, columns) <= 60 and np.isfinite(numbers[:, 0]).all():
        plot_hinton(readings.marginal(first.name) if is_whole else numbers[grid, 0], ax)
        return
    along = int(np.argmax(grid.shape))
    lines = np.moveaxis(grid, along, -1).reshape(-1, grid.shape[along])
    names, x = parts[0].labels(lines[:MOST_BANDS, 0] % len(parts[0].positions)), thinned(lines.shape[1])
    where = first.plates[along].name if is_whole and along < len(first.plates) else "node" if parts[1:] else "element"
    draw_bands(ax, names, x, *_ends(first, numbers[lines[:MOST_BANDS, x]]), len(lines))
    ax.set(xlabel=f"{literal(where)} (position)", ylabel=_INTERVAL)
