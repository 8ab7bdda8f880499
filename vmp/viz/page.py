"""The report: one HTML page that holds its own pictures, style and script."""

import io
import json
import math
import os
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from ..errors import ModelError
from ..families.categorical import Categorical
from ..fitting.fit import Fit
from ..fitting.recording import Record
from ..graph.plates import Plate
from ..graph.rows import holds_values, row_plates
from ..posterior.marginal import Marginal
from .coordinates import Coordinates
from .diagram import Diagram, Node
from .drawing import Picture
from .notes import annotated, is_private, summarised
from .posteriors import plot_intervals, plot_posterior
from .runs import plot_elbo, plot_residuals, plot_schedule, record_of
from .text import digits_for, extra, number, short, visible

_MOST_ROWS, _MOST_PLOTS = 24, 24


def report(fit: Fit, path: str | os.PathLike[str], *, rows: bool = False) -> Path:
    """Writes a page with the graph, a replay of the schedule, convergence and posteriors. It loads nothing else.

    Parameters
    ----------
    fit : Fit
    path : str or path
        The HTML file to write.
    rows : bool
        Whether to print the labels of the data's rows, and the numbers of continuous variables that have one element
        for each. By default those are only plotted, by position. Observed values are never shown.

    Returns
    -------
    Path
        That of the file.
    """
    if not isinstance(fit, Fit):
        raise ModelError(f"a report is of a Fit, and was given {type(fit).__name__}. Run vmp.infer first.")
    private = set() if rows else row_plates(fit.graph, filter(holds_values, fit.graph.nodes.values()))
    picture, record = Picture(annotated(fit, False, None, 1, True, private)), record_of(fit)
    nodes = list(picture.diagram.nodes.values())
    latent = [node for node in nodes if _latent(fit, node)]
    plots = {node: _posterior_figure(fit, node, private) for node in latent[:_MOST_PLOTS]}
    assets = files(__package__)
    page = Template(assets.joinpath("page.html").read_text("utf-8")).substitute(
        style=assets.joinpath("page.css").read_text("utf-8"),
        script=assets.joinpath("page.js").read_text("utf-8"),
        facts=_facts(fit),
        graph=_inline(picture.svg),
        panels="\n".join(_panel(fit, node, i, private) for i, node in enumerate(nodes)),
        convergence=_convergence(fit, record),
        posteriors="\n".join(
            f'<figure id="plot{nodes.index(node)}"><figcaption>{_title(node)}</figcaption>{plot}</figure>'
            for node, plot in plots.items()
            if plot
        ),
        replay=json.dumps(_replay(fit, picture.diagram, record), separators=(",", ":")).replace("<", "\\u003c"),
    )
    Path(path).write_text(page, "utf-8")
    return Path(path)


def _text(value: Any, length: int = 400) -> str:
    return escape(short(value, length))


def _title(node: Node) -> str:
    return _text(node.name, 80) + (f" … {_text(node.sources[-1].name, 80)}" if len(node.sources) > 1 else "")


def _inline(svg: str) -> str:
    """HTML needs none of an SVG file's preamble, namespaces, comments or titles."""
    svg = re.sub(r"<!--.*?-->|<(title|metadata|style)\b.*?</\1>", "", svg[svg.index("<svg") :], flags=re.DOTALL)
    head, rest = svg.split(">", 1)
    return re.sub(r'\sxmlns(:\w+)?="[^"]*"', "", head) + ">" + rest


def _figure(plot: Callable[..., Any], subject: Any, height: float = 3.0) -> str:
    figure, text = extra("matplotlib.figure").Figure(figsize=(5.6, height), layout="constrained"), io.StringIO()
    settings = {"svg.fonttype": "none", "svg.image_inline": True, "svg.hashsalt": "vmp", "text.usetex": False}
    with extra("matplotlib").rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")  # the browser's fonts draw it
        plot(subject, figure.add_subplot())
        figure.savefig(text, format="svg", metadata={"Date": None})
    return re.sub(r'<g id="\w+"', "<g", _inline(text.getvalue()))


def _latent(fit: Fit, node: Node) -> list[Any]:
    """The marginal of a partly observed variable holds its observed values, so it is not among these."""
    return [variable for variable in summarised(fit, node)[:_MOST_ROWS] if variable.observed is None]


def _marginal(fit: Fit, variable: Any, private: set[Plate]) -> Marginal:
    """With positions in place of the labels of the `private` plates."""
    marginal = copy(fit[variable.name])
    marginal.plates = tuple(Plate(x.size, name=x.name) if x in private else x for x in marginal.plates)
    return marginal


def _posterior_figure(fit: Fit, node: Node, private: set[Plate]) -> str:
    marginals = [_marginal(fit, variable, private) for variable in _latent(fit, node)]
    size = math.prod(marginals[0].shape)
    if not size:
        return ""
    if len(marginals) > 1 and 2 * size <= _MOST_ROWS and not isinstance(marginals[0].family, Categorical):
        marginals = marginals[: _MOST_ROWS // size]
        shown, figure = len(marginals), _figure(plot_intervals, marginals, max(3.0, 1 + 0.17 * size * len(marginals)))
    else:
        shown, figure = 1, _figure(plot_posterior, marginals[0], max(3.0, 1 + 0.17 * size) if size <= 40 else 3.6)
    return figure + f"<p>The first {shown} of {len(node.sources):,} like nodes.</p>" * (shown < len(node.sources))


def _facts(fit: Fit) -> str:
    facts = {
        "ELBO": f"{number(fit.elbo, 10)} nats",
        "Ended": fit.stop_reason.replace("_", " "),
        "Sweeps": f"{fit.sweeps:,}",
        "Element updates": f"{fit.updates:,}",
    }
    return "".join(f"<div><dt>{name}</dt><dd>{_text(value)}</dd></div>" for name, value in facts.items())


def _convergence(fit: Fit, record: Record | None) -> str:
    parts = {"ELBO": _figure(plot_elbo, fit)} if len(fit.trace) else {}
    if record is not None:
        parts["Residuals"] = _figure(plot_residuals, fit)
        parts["Schedule"] = _figure(plot_schedule, fit, max(3.0, 1 + 0.17 * min(len(record.blocks), 30)))
    if len(fit.restarts) > 1:
        rows = ([i, number(x.elbo, 10), x.sweeps, x.stop_reason] for i, x in enumerate(fit.restarts[:_MOST_ROWS], 1))
        parts["Restarts"] = _table(["start", "ELBO", "sweeps", "ended"], rows)
    figures = (f"<figure><figcaption>{name}</figcaption>{part}</figure>" for name, part in parts.items())
    return "\n".join(figures) or "<p>This posterior has no sweeps to show.</p>"


def _table(head: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    body = "".join("<tr>" + "".join(f"<td>{_text(cell, 60)}</td>" for cell in row) + "</tr>" for row in rows)
    return f"<table><thead><tr>{''.join(f'<th>{name}</th>' for name in head)}</tr></thead><tbody>{body}</tbody></table>"


def _panel(fit: Fit, node: Node, position: int, private: set[Plate]) -> str:
    """What a click on a node shows."""
    source = node.source
    on = ", ".join(f"{plate.name} ({plate.size:,})" for plate in source.plates)
    lines = [f"{node.form} {node.kind}".strip() + (f" on {on}" if on else "")]
    lines += [f"One of {len(node.sources):,} like nodes."] * (len(node.sources) > 1)
    if node.kind == "factor":
        lines.append(repr(source.factor))
    else:
        lines += [f"Each value has shape {source.shape}."] * bool(source.shape)
        lines += [f"Observed: {number(100 * node.seen)}% of its entries."] * bool(node.seen)
    belief = _belief(fit, node, private) if _latent(fit, node) else ""
    paragraphs = "".join(f"<p>{_text(line)}</p>" for line in lines)
    body = f'<h3>{_title(node)}</h3>{paragraphs}<div class="plot"></div>{belief}'
    return f'<section id="panel{position}" hidden>{body}</section>'


def _belief(fit: Fit, node: Node, private: set[Plate]) -> str:
    rows: list[list[str]] = []
    categorical = isinstance(node.source.family, Categorical)
    if is_private(node, private):
        return "<p>It has an element for each row of the data. To list them, use vmp.viz.report with rows=True.</p>"
    for variable in _latent(fit, node):
        if not len(chosen := Coordinates.chosen(_marginal(fit, variable, private), None, _MOST_ROWS - len(rows))):
            continue
        if categorical:
            for name, probs in zip(chosen.names, chosen.part.probs):
                likeliest = [k for k in np.argsort(-probs, kind="stable")[:3] if probs[k] >= min(0.001, probs.max())]
                rows.append([name, ", ".join(f"{k}: {number(probs[k])}" for k in likeliest)])
            continue
        for name, mean, sd, lower, upper in zip(chosen.names, chosen.mean, chosen.sd, *chosen.interval(0.95)):
            shown = [number(value, max(3, digits_for(value, sd))) for value in (mean, lower, upper)]
            rows.append([name, shown[0], number(sd), *shown[1:]])
    total = sum(math.prod(map(len, source.plates)) * math.prod(source.shape) for source in node.sources)
    head = ["", "likeliest states: probability"] if categorical else ["", "mean", "sd", "2.5%", "97.5%"]
    return _table(head, rows) + f"<p>The first {len(rows)} of {total:,} entries.</p>" * (len(rows) < total)


def _replay(fit: Fit, diagram: Diagram, record: Record | None) -> dict[str, Any]:
    """The steps, and for each block the nodes and edges to light, by their numbers in the picture."""
    replay: dict[str, Any] = {"names": [visible(name) for name in diagram.nodes], "blocks": [], "steps": []}
    if record is None:
        return replay
    numbers = {name: i for i, name in enumerate(diagram.nodes)}
    drawn = {source.name: node.name for node in diagram.nodes.values() for source in node.sources}
    edge_numbers, edges_of = {edge: i for i, edge in enumerate(diagram.edges)}, diagram.edges_of()
    for name, variables in zip(record.blocks, record.variables):
        own = {drawn[variable] for variable in variables}
        factors = {drawn[factor.name] for variable in variables for factor in fit.graph.factors_of(fit.graph[variable])}
        edges = {edge_numbers[edge]: edge.other(factor) for factor in factors for edge in edges_of[factor]}
        replay["blocks"].append(
            {
                "name": short(name, 80),
                "nodes": sorted(numbers[x] for x in own),
                "factors": sorted(numbers[x] for x in factors),
                "messages": sorted(i for i, end in edges.items() if end in own),
                "inputs": sorted(i for i, end in edges.items() if end not in own),
            }
        )
    return replay | {
        "steps": np.c_[record.block, record.sweep, record.elements].tolist(),
        "elbo": [number(value, 10) for value in fit.trace[: record.sweep[-1]]],
        "complete": record.complete,
    }
