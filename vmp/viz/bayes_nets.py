"""A Bayesian network as its users draw it: a card for each variable, an arrow from each parent, and no factors."""

import html
from collections.abc import Mapping

import numpy as np

from ..factors import Table
from ..fitting.fit import Fit
from ..graph.data.absent import is_absent
from ..graph.factor_graph import FactorGraph
from ..graph.nodes import Data, FactorNode, Variable
from .diagram import Card, Diagram, Edge, Node, copies
from .factor_notes import rule_note
from .text import number, short, visible

_MOST_STATES = 8  # rows of a card
_BAR = 48  # points


def table_nodes(graph: FactorGraph) -> set[str]:
    """The nodes that learned tables added for themselves: each table, its density and its prior's counts."""
    read = [(x.factor.table, x.out) for x in graph.factors if isinstance(x.factor, Table) and x.out is not None]
    tables = [x for x, out in read if isinstance(x, Variable) and x.name == f"{out.name}_table"]
    tables = [x for x in tables if all(plate.name.rstrip("'").endswith("_states") for plate in x.plates)]
    densities = [density for table in tables for density in graph.densities(table)]
    counts = [x for density in densities for x in density.inputs if isinstance(x, Data)]
    return {x.name for x in (*tables, *counts)} | {x.name for x in densities}


def is_bayes_net(graph: FactorGraph) -> bool:
    """Whether it is only tables over discrete variables, for one case or a plate of them."""
    if graph.conditions or not any(isinstance(x.factor, Table) for x in graph.factors):
        return False
    tables = table_nodes(graph)
    variables = [x for x in graph.variables if x.name not in tables]
    known = tables | {x.name for x in variables}
    return len({x.plates for x in variables}) == 1 and (
        all(x.is_discrete and not x.shape and len(graph.densities(x)) == 1 for x in variables)
        and all(x.out is not None and not x.steps and all(y.name in known for y in x.inputs) for x in graph.factors)
    )


def without_table_plates(diagram: Diagram, graph: FactorGraph) -> None:
    """A table's plates are only its parents' states."""
    for name in table_nodes(graph) & diagram.nodes.keys():
        diagram.nodes[name].plates = ()


def as_cards(diagram: Diagram, graph: FactorGraph, fit: Fit | None, rules: Mapping[str, str]) -> Diagram:
    """From a Bayesian network's factor graph, or part of it."""
    tables, cards = table_nodes(graph), Diagram({}, {}, dict(diagram.plates))
    for name, node in diagram.nodes.items():
        if node.kind == "variable" and name not in tables:
            cards.nodes[name] = node
    for name, node in cards.nodes.items():
        (density,) = graph.densities(node.source)
        node.card = _card(node, density, fit, rules.get(density.name))
        for parent in (x for x in density.parents if x.name in cards.nodes):
            cards.connect(Edge(parent.name, name, "parent"), [])
    if fit is not None:
        cards.plates = {name: f"{size}; bars average over them" for name, size in cards.plates.items()}
    return cards


def _card(node: Node, density: FactorNode, fit: Fit | None, rule: str | None) -> Card:
    variable = node.source
    states = range(variable.family.states) if variable.categories is None else variable.categories.index
    shares = _shares(variable, fit) if fit is not None or (variable.complete and not variable.plates) else None
    remarks = ["learned table"] * any(not x.is_discrete for x in density.parents)
    if variable.plates:
        remarks.append(f"{number(100 * node.seen)}% observed" if node.seen else "hidden")
    elif node.seen:
        remarks.append("evidence")
    remarks += [] if rule is None else [rule_note(rule)]
    order = np.arange(len(states)) if shares is None else np.argsort(-shares, kind="stable")
    kept, rest = np.split(order, [_MOST_STATES - (len(order) > _MOST_STATES)])
    rows = [(short(states[k], 20), None if shares is None else float(shares[k])) for k in np.sort(kept)]
    if len(rest):
        rows.append((f"{len(rest):,} others", None if shares is None else float(shares[rest].sum())))
    return Card(rows, ", ".join(remarks))


def _shares(variable: Variable, fit: Fit | None) -> np.ndarray | None:
    """The probability of each state, averaged over the cases."""
    states = variable.family.states  # type: ignore[attr-defined]
    if is_absent(variable) or variable.unloaded:
        return None
    counts = copies(variable.plates).ravel()
    if variable.complete:
        totals = np.bincount(variable.numbers.astype(int).ravel(), counts, states)
    elif fit is not None and variable.name in fit:
        totals = counts @ np.reshape(fit[variable.name].probs, (-1, states))
    else:
        return None
    return totals / totals.sum() if totals.any() else None


def card_label(node: Node, fill: str, bar: str) -> str:
    """One of Graphviz's HTML-like labels."""
    assert node.card is not None
    has_bars = node.card.rows[0][1] is not None
    wide = f'<TD COLSPAN="{1 + 2 * has_bars}"'
    rows = [f'{wide} BGCOLOR="{fill}" CELLPADDING="3"><B>{_escaped(short(node.name, 32))}</B></TD>']
    for state, share in node.card.rows:
        cells = f'<TD ALIGN="LEFT">{_small(state)}</TD>'
        if share is not None:
            cells += f'<TD ALIGN="RIGHT" WIDTH="38">{_small(_percent(share))}</TD><TD>{_bar(share, bar)}</TD>'
        rows.append(cells)
    rows += [f"{wide}><I>{_small(node.card.remark)}</I></TD>"] if node.card.remark else []
    body = "".join(f"<TR>{row}</TR>" for row in rows)
    return f'<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="2">{body}</TABLE>'


def _percent(share: float) -> str:
    """Only a certainty reads as 0 or 100."""
    text = f"{share:.1%}"
    return "<0.1%" if text == "0.0%" and share > 1e-12 else ">99.9%" if text == "100.0%" and share < 1 - 1e-12 else text


def _bar(share: float, colour: str) -> str:
    filled = round(_BAR * share)
    cell = '<TD FIXEDSIZE="TRUE" WIDTH="{}" HEIGHT="8" BGCOLOR="{}"></TD>'
    cells = "".join(cell.format(*part) for part in ((filled, colour), (_BAR - filled, "#e6e6e6")) if part[0])
    frame = f'BORDER="0" CELLSPACING="0" CELLPADDING="0" FIXEDSIZE="TRUE" WIDTH="{_BAR}" HEIGHT="8"'
    return f"<TABLE {frame}><TR>{cells}</TR></TABLE>"


def _small(text: str) -> str:
    return f'<FONT POINT-SIZE="9.5">{_escaped(text)}</FONT>'


def _escaped(text: str) -> str:
    """Graphviz reads backslashes here too, and refuses an empty element."""
    return html.escape(visible(text).replace("\\", "\\\\")).replace("]", "&#93;") if text.strip() else "&#160;"
