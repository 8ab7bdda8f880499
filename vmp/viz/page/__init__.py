"""The report: one HTML page that holds its own pictures, style and script."""

import os
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from ...errors import ModelError
from ...fitting.fit import Fit
from ...posterior.beliefs import entries
from ...posterior.trust.verdicts import Check, worst
from ..diagram import Node
from ..drawing import Picture
from ..notes import annotated, summarised
from ..runs import record_of
from ..text import number, short
from . import figures, overview, tables
from .markup import data, inline, paragraphs, text
from .readings import MOST_ENTRIES, Readings
from .replay import replay

_MOST_PLOTS = 24
_SCRIPTS = "graph.js", "tables.js", "replay.js", "page.js"


def report(fit: Fit, path: str | os.PathLike[str], *, rows: bool = False, title: str | None = None) -> Path:
    """Writes a page with the graph, the estimates, their checks and a replay of the run. It loads nothing else.

    Parameters
    ----------
    fit : Fit
    path : str or path
        The HTML file to write.
    rows : bool
        Whether to print the labels of the data's rows, and the numbers of continuous variables that have one element
        for each. By default those are only plotted, by position. Observed values are never shown.
    title : str, optional
        By default a regression's formula, or else the names of the variables.

    Returns
    -------
    Path
        That of the file.
    """
    if not isinstance(fit, Fit):
        raise ModelError(f"a report is of a Fit, and was given {type(fit).__name__}. Run vmp.infer first.")
    readings, record, check = Readings(fit, rows), record_of(fit), fit.check()
    picture = Picture(annotated(fit, False, None, 1, True, readings.private))
    nodes = list(picture.diagram.nodes.values())
    # The marginal of a partly observed variable holds its observed values, so it is not among these.
    latent = {node: [x for x in summarised(fit, node) if x.observed is None] for node in nodes}
    defined = [x for x in fit.graph.definitions.values() if (x.summary or x.plates) and _can_show(x)]
    readings.read([*(x for own in latent.values() for x in own), *defined])
    plotted = [(_name(node), f"plot{i}", latent[node]) for i, node in enumerate(nodes) if latent[node]][:_MOST_PLOTS]
    plotted = [(x.name, "", [x]) for x in defined if x.plates][:_MOST_PLOTS] + plotted
    plots = [(name, _overview(readings, own), identity) for name, identity, own in plotted]
    assets, objective = files(__package__), overview.objective(fit, record)
    page = Template(assets.joinpath("page.html").read_text("utf-8")).substitute(
        style=assets.joinpath("page.css").read_text("utf-8"),
        script="\n".join(assets.joinpath(name).read_text("utf-8") for name in _SCRIPTS),
        title=text(overview.title(fit) if title is None else title, 300),
        warning=overview.warning(fit),
        facts=overview.facts(fit, record, check),
        graph=inline(picture.svg),
        choices=" ".join(_choice(node, i) for i, node in enumerate(nodes) if latent[node]),
        panels="\n".join(_panel(readings, node, i, latent[node], defined, check) for i, node in enumerate(nodes)),
        estimates=tables.estimates(readings)
        or paragraphs(["No variable is listed here. Choose a node to see its own."]),
        approximation=overview.approximation(fit),
        verdicts=overview.verdicts(check),
        convergence=figures.convergence(fit, record, objective),
        posteriors=figures.gallery(plots),
        replay=data(replay(fit, picture.diagram, record) | {"objective": objective}),
    )
    Path(path).write_text(page, "utf-8")
    return Path(path)


def _can_show(definition: Any) -> bool:
    """A quantity that reads an observed variable would restate its values."""
    return entries(definition) <= MOST_ENTRIES and all(x.observed is None for x in definition.variables)


def _name(node: Node) -> str:
    return short(node.name, 80) + (f" … {short(node.sources[-1].name, 80)}" if len(node.sources) > 1 else "")


def _overview(readings: Readings, variables: list[Any]) -> str:
    if tables.has_top(variables[0]) and not readings.is_private(variables[0]):
        return tables.top(readings, variables[0])
    return figures.posterior(readings, variables)


def _choice(node: Node, position: int) -> str:
    return f'<button type="button" data-node="{position}">{text(_name(node))}</button>'


def _panel(readings: Readings, node: Node, position: int, latent: list[Any], defined: list[Any], check: Check) -> str:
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
    body = ""
    if latent:
        lines.append(f"Check: {worst(check[x.name] for x in latent)}")
        own = [x for x in defined if x.summary and any(variable is source for variable in x.variables)]
        body = f'{tables.derived(readings, own)}{tables.belief(readings, latent)}<div class="plot"></div>'
    head = f'<h3 tabindex="-1">{text(_name(node))}</h3><button type="button" class="close">Close</button>'
    return (
        f'<section id="panel{position}" class="panel" hidden><header>{head}</header>{paragraphs(lines)}{body}</section>'
    )
