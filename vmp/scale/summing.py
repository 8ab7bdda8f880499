"""Adding up the terms of conjugate factors over their rows, into the totals of `factors/totals.py`."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ..engine.contractions import Contractions
from ..engine.rules.kinds import declared_rule
from ..engine.terms import counted, prepared
from ..errors import about
from ..factors.totals import NAME
from ..families import Gaussian
from ..families.powers import LOG_SQUARE
from ..graph.expansion.axes import Axes, Axis, Gate, Lookup, looked_up_from, positions
from ..graph.expansion.expand import Expander
from ..graph.expansion.polynomial import Link, Mask, Moment, Table, Term
from ..graph.expansion.totals import Form, Total
from ..graph.factor import VMP
from .split import Split

_MOST = 2**24  # numbers in one total


class _TooMany(Exception):
    """A total would be larger than a memory of rows, as X'X is for very many features."""


def totals_of(split: Split, origins: Mapping[str, np.ndarray]) -> dict[Form, Total] | None:
    """Those of the local factors and of any earlier rows; None unless they have sufficient statistics."""
    graph, terms = split.graph, list[Term]()
    if graph.conditions or any(x.observed is None and x.name in split.local for x in graph.variables):
        return None
    expander = Expander(graph.dropped(), origins={graph[name]: x for name, x in origins.items()})
    for node in (x for x in graph.factors if x.name in split.local or x.name == NAME):
        if not node.factor.expands or node.factor.field() or declared_rule(node, graph) not in (None, VMP):
            return None
        with about(node.name):
            own = counted(expander.factor(node, graph.is_childless(node)), node.plates)
        if not all(_adds_up(term, split) for term in own):
            return None
        terms += own if node.mask is None else [term.times(Mask(node.mask, node.plates[-1:])) for term in own]
    try:
        return _added(map(_Summer().total, terms))
    except _TooMany:
        return None


def difference(first: Mapping[Form, Total], second: Mapping[Form, Total]) -> dict[Form, Total]:
    return _added([*first.items(), *((form, Total(x.cells, -x.values)) for form, x in second.items())])


@np.errstate(all="ignore")
def _added(totals: Iterable[tuple[Form, Total]]) -> dict[Form, Total]:
    parts = defaultdict[Form, list[Total]](list)
    for form, total in totals:
        parts[form].append(total)
    return {form: _merged(parts[form]) for form in sorted(parts)}


def _adds_up(term: Term, split: Split) -> bool:
    """Gates, and products of tables of Gaussians, have many optima: a search needs their rows."""
    moments = [atom for atom in term.unknowns if isinstance(atom, Moment)]
    if len(moments) < len(term.unknowns) or any(isinstance(axis, Gate) for axis in term.axes):
        return False
    variables = [leaf.variable for leaf in _leaves(term)]
    plain = all(x.name not in split.local and all(p.counts is None for p in x.plates) for x in variables)
    return plain and sum(isinstance(x.family, Gaussian) and bool(x.plates) for x in variables) <= 2


def _leaves(term: Term) -> Iterator[Moment]:
    """Its moments, with each square as two references again, since q may join them in any way."""
    for moment in (atom for atom in term.atoms if isinstance(atom, Moment)):
        if moment.statistic == "outer":
            half = len(moment.own) // 2
            yield from (
                Moment(moment.variable, "x", moment.element + x) for x in (moment.own[:half], moment.own[half:])
            )
        elif single := {"square": "x", LOG_SQUARE: "log"}.get(moment.statistic):
            yield from [moment._replace(statistic=single)] * 2
        else:
            yield moment


class _Summer:
    """Terms share their cells, and their equal products."""

    def __init__(self) -> None:
        self._contractions, self._cells = Contractions(), dict[Axes, tuple[np.ndarray, Link]]()

    def total(self, term: Term) -> tuple[Form, Total]:
        leaves = sorted(_leaves(term), key=lambda leaf: (leaf.variable.name, leaf.statistic))
        axes = dict.fromkeys(axis for leaf in leaves for axis in leaf.axes)
        sources = looked_up_from(axis for axis in axes if isinstance(axis, Lookup))
        keys = tuple(axis for axis in axes if isinstance(axis, Lookup) or axis in sources)
        plain = tuple(axis for axis in axes if axis not in keys)
        labels: dict[Any, int] = {axis: ~i for i, axis in enumerate(keys)} | {axis: i for i, axis in enumerate(plain)}
        if keys not in self._cells:
            self._cells[keys] = _cells(keys, sources)
        cells, link = self._cells[keys]
        cell, known = link.axes[-1], [atom for atom in term.atoms if not isinstance(atom, Moment)]
        # A plate may grow, and its new elements have no share in these rows.
        present = {axis for atom in known for axis in atom.axes}
        known += [Table(np.ones(x.size), (x,)) for x in _on_plates(leaves) if x in plain and x not in present]
        if len(cells) * math.prod(axis.size for axis in plain if axis in present) > _MOST:
            raise _TooMany
        known = [*known, link] if sources else known
        tensor, kept = self._contractions.tensor([prepared(Term(term.coefficient, tuple(known)), {})], (cell, *plain))
        values, varying = np.asarray(tensor.get()), tuple(labels[axis] for axis in kept if axis is not cell)
        stated = tuple((x.variable.name, x.statistic, tuple(map(labels.__getitem__, x.axes))) for x in leaves)
        return Form(stated, varying), Total(cells, values if cell in kept else np.repeat(values[None], len(cells), 0))


def _on_plates(leaves: list[Moment]) -> dict[Axis, None]:
    return dict.fromkeys(axis for leaf in leaves for axis in leaf.element)


def _cells(keys: Axes, sources: Axes) -> tuple[np.ndarray, Link]:
    """The distinct positions (cells, keys) along some axes, and each point of their `sources`' cell."""
    shape = [axis.size for axis in sources]
    columns = [np.broadcast_to(positions(axis, sources), shape).ravel() for axis in keys]
    cells, inverse = _distinct(np.array(columns, np.int32).reshape(len(keys), math.prod(shape)).T)
    return cells, Link(inverse.reshape(shape), (*sources, Axis(len(cells))))


def _distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `np.unique(rows, axis=0, return_inverse=True)`, which is many times slower."""
    first, inverse = np.zeros(min(len(rows), 1), np.intp), np.zeros(len(rows), np.intp)
    for column in rows.T:
        _, first, inverse = np.unique(inverse * (int(column.max(initial=0)) + 1) + column, True, True)
    return rows[first], inverse


def _merged(totals: list[Total]) -> Total:
    if all(x.cells is totals[0].cells for x in totals):
        return Total(totals[0].cells, sum(x.values for x in totals))  # type: ignore[arg-type]
    cells, inverse = _distinct(np.concatenate([x.cells for x in totals]))
    values = np.zeros((len(cells), *totals[0].values.shape[1:]))
    for total, places in zip(totals, np.split(inverse, np.cumsum([len(x.cells) for x in totals]))):
        values[places] += total.values
    return Total(cells, values)
