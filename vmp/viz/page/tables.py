"""Posteriors as tables: the estimates, each variable's entries, and a topic's top words."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...families import Dirichlet
from ...families.categorical import Discrete
from ...graph.nodes import sizes
from ...posterior.beliefs import entries
from ...posterior.marginal import coordinate_labels
from ...posterior.summary.estimates import Estimates
from ..components import held
from ..coordinates import Coordinates
from ..diagram import element_name
from ..text import digits_for, number, short
from .markup import PAGE, listed, paragraphs, table
from .readings import MOST_ENTRIES, Readings, assigns

_TOP, _MOST_TOPICS, _MOST_ASSIGNED = 10, 1000, 20_000
_LABEL = 120  # characters


def _cell(value: float, sd: float) -> str:
    value = 0.0 if abs(value) < 1e-9 * sd < math.inf else value
    return "undefined" if math.isnan(value) else number(value, max(3, digits_for(value, sd)), zeros=value != 0)


def _rows(part: Estimates, chosen: Any, both: bool) -> list[list[str]]:
    rows, discrete = [], isinstance(part.variable.family, Discrete)
    for label, (mean, sd, own, lower, upper) in zip(part.labels(chosen), part.numbers[chosen].tolist()):
        cells = [_cell(x, sd) for x in (mean, sd, lower, upper, own)[: 4 + both]]
        rows.append([short(label, _LABEL), *([number(mean)] + [""] * (3 + both) if discrete else cells)])
    return rows


def _numbers(parts: Sequence[tuple[Estimates, Any]], mean_field: bool) -> str:
    """Each part, at the rows chosen. Under mean-field, `fit[name]` and the graph give q's own sd, which is added."""
    both = mean_field and any(not np.allclose(x.numbers[:, 1], x.numbers[:, 2], 0.005, 0) for x, _ in parts)
    rows = [row for part, chosen in parts for row in _rows(part, chosen, both)]
    if not rows:
        return ""
    if all(isinstance(part.variable.family, Discrete) for part, _ in parts):
        return table(["name", "probability"], [row[:2] for row in rows])
    reasons: dict[str, list[str]] = {}
    for part in (x for x, _ in parts if x.note and not isinstance(x.variable.family, Discrete)):
        reasons.setdefault(part.note, []).append(part.variable.name)
    notes = ["The sd and the interval are corrected by linear response. The graph shows q's own sd." * both]
    notes += [f"{listed(names)} not corrected: {note}" for note, names in reasons.items()]
    return table(["name", "mean", "sd", "2.5%", "97.5%", *["q's sd"] * both], rows) + paragraphs(notes)


def _distinct(part: Estimates) -> np.ndarray:
    """The rows but for a symmetric matrix's lower triangle, and the ones on a correlation's diagonal."""
    shape, everything = part.variable.shape, np.arange(len(part.positions))
    if len(shape) != 2 or shape[0] != shape[1] or shape[0] < 2 or len(everything) % math.prod(shape):
        return everything
    mean, sd = part.numbers[:, 0].reshape(-1, *shape), part.numbers[:, 1]
    if isinstance(part.variable.family, Discrete) or not np.allclose(mean, mean.swapaxes(1, 2), 1e-9, 0):
        return everything
    row, column = np.divmod(part.positions % math.prod(shape), shape[1])
    return everything[(row < column) | ((row == column) & (sd > 1e-12 * np.abs(mean.ravel())))]


def estimates(readings: Readings) -> str:
    """What `fit.summary()` lists, with what concerns the whole model first."""
    graph = readings.fit.graph
    shown = [x for x in map(graph.__getitem__, readings.usual) if not readings.is_private(x) and not has_top(x)]
    shown.sort(key=lambda x: bool(x.plates))
    parts = [readings.parts[x.name] for x in shown]
    found = _numbers([(part, _distinct(part)) for part in parts], graph.q != "auto")
    return found + paragraphs(_left_out(readings, shown)) if found else ""


def _left_out(readings: Readings, variables: Sequence[Any]) -> list[str]:
    lines = []
    for plate in dict.fromkeys(x for variable in variables for x in variable.plates if x in readings.left_out):
        empty = readings.empty.get(plate, np.zeros(plate.size, bool))
        reasons = {
            "empty, so each keeps its prior": empty,
            "of one or two rows, whose values they would give away (rows=True shows them)": readings.left_out[plate]
            & ~empty,
        }
        lines += [
            f"Not shown: {plate.name} {listed(plate.shown.values[mask].tolist(), 12)}, {reason}."
            for reason, mask in reasons.items()
            if mask.any()
        ]
    return lines


def has_top(variable: Any) -> bool:
    """Whether it is proportions of so many things, such as words, that the largest are what is read."""
    return isinstance(variable.family, Dirichlet) and variable.shape[-1] > (_TOP if variable.columns else PAGE)


def top(readings: Readings, variable: Any) -> str:
    words, means = coordinate_labels(variable)[-1], readings.fit[variable.name].mean.reshape(-1, variable.shape[-1])
    rows = []
    for i in np.flatnonzero(held(variable, readings.left_out))[:_MOST_TOPICS]:
        name = element_name(variable.name, variable.plates, np.unravel_index(i, sizes(variable.plates)))
        largest = np.argsort(-means[i], kind="stable")[:_TOP]
        rows.append([short(name, _LABEL), ", ".join(f"{short(words[k])} ({number(means[i, k], 2)})" for k in largest)])
    return table(["name", f"top {_TOP} (mean)"], rows, "words")


def _assignments(readings: Readings, variables: Sequence[Any]) -> list[list[str]]:
    rows: list[list[str]] = []
    for marginal in (readings.marginal(x.name) for x in variables):
        if not len(chosen := Coordinates.chosen(marginal, None, _MOST_ASSIGNED - len(rows))):
            continue
        probs = np.moveaxis(chosen.pick(np.moveaxis(chosen.part.probs, -1, 0)), 0, -1)
        states, order = [short(x) for x in marginal.states], np.argsort(-probs, axis=1, kind="stable")[:, :3]
        for name, own, likeliest in zip(chosen.names, probs.tolist(), order.tolist()):
            cells = (f"{states[k]}: {own[k]:.3g}" for k in likeliest if own[k] >= 0.001 or k == likeliest[0])
            rows.append([short(name, _LABEL), ", ".join(cells)])
    return rows


def belief(readings: Readings, variables: Sequence[Any]) -> str:
    """Every entry of some like variables."""
    first, total = variables[0], sum(map(entries, variables))
    if readings.is_private(first):
        return paragraphs(["It has an element for each row of the data. To list them, report with rows=True."])
    if assigns(first):
        rows = _assignments(readings, variables)
        found, count = table(["name", "likeliest states: probability"], rows, "words"), len(rows)
    else:
        parts, count = [], 0
        for part in (readings.parts[x.name] for x in variables if x.name in readings.parts):
            parts.append((part, slice(max(MOST_ENTRIES - count, 0))))
            count += len(part.positions)
        found = (top(readings, first) if has_top(first) else "") + _numbers(parts, readings.fit.graph.q != "auto")
        count = total if total <= MOST_ENTRIES else min(count, MOST_ENTRIES)
    cut = f"These are the first {count:,} of {total:,} entries. fit.summary({first.name!r}) has the rest."
    return found + paragraphs([cut * (count < total), *_left_out(readings, [first])])


def derived(readings: Readings, definitions: Sequence[Any]) -> str:
    parts = [readings.parts[x.name] for x in definitions if x.name in readings.parts and not readings.is_private(x)]
    return _numbers([(part, _distinct(part)) for part in parts], False)
