"""Taking a link's expectation once for each distinct row, where categorical covariates make many rows equal."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..graph.expansion.axes import Axes, Axis, Chosen, Lookup, with_sources
from ..graph.expansion.polynomial import Atom, Function, Link, Table, Term
from ..kernels.contraction.changing import Changing
from ..kernels.contraction.tensors import cut
from ..kernels.equal_rows import equal_rows
from .terms import nested

FEWEST_ROWS = 2**14


class _Kept(Exception):
    """The rows cannot be told equal: they have latent variables, or values that may be replaced."""


def with_rows_merged(term: Term) -> Term:
    """A term with the same value. If it sums a function over rows of which half or more are repeats, it counts them."""
    batch = (axis for atom in term.atoms if isinstance(atom, Function) for axis in atom.batch)
    rows = max((axis for axis in batch if not isinstance(axis, Chosen)), key=lambda axis: axis.size, default=None)
    if rows is None or rows.size < FEWEST_ROWS or term.known:
        return term
    places = [i for i, x in enumerate(term.atoms) if type(x) is Table and x.axes == (rows,)]
    weights, rest = Term(1.0, tuple(term.atoms[i] for i in places)), term.without(*places)
    try:
        factors = list(_arrays(weights, rows))
        arrays = list({id(array): array for array in _arrays(rest, rows)}.values())
    except _Kept:
        return term
    if not (arrays and (found := equal_rows(arrays))):
        return term
    groups, firsts = found
    counts = np.bincount(groups, math.prod(factors) if factors else None).astype(float)
    merged = Axis(len(firsts))
    return _Merger(rows, merged, firsts).term(rest).times(Table(counts, (merged,)))


def is_of_known_rows(term: Term, rows: Axis) -> bool:
    try:
        return bool(list(_arrays(term, rows)))
    except _Kept:
        return False


def on_rows(term: Term, rows: Axis, chosen: np.ndarray) -> Term:
    """The share of some rows in a term that `is_of_known_rows`."""
    return _Merger(rows, Axis(len(chosen)), chosen).term(term)


def _arrays(term: Term, rows: Axis) -> Iterator[Any]:
    """All that a term reads of each row, with the rows first."""
    for atom in (atom for inner in nested([term]) for atom in inner.atoms):
        for axis in (axis for axis in atom.axes if rows in with_sources(axis.source)):
            if not isinstance(axis, Lookup) or axis.source != (rows,) or isinstance(axis.table, Changing):
                raise _Kept
            yield axis.table
        if isinstance(atom, Function):
            if atom.layouts:
                raise _Kept
        elif rows in atom.axes and not (isinstance(atom, Link) and isinstance(atom.axes[-1], Lookup)):
            if not isinstance(atom, Table) or isinstance(atom.values, Changing) or rows in atom.axes[1:]:
                raise _Kept
            yield atom.values


class _Merger:
    """Puts terms on the `merged` axis, whose elements are the `firsts` of the rows."""

    def __init__(self, rows: Axis, merged: Axis, firsts: np.ndarray) -> None:
        self._rows, self._merged, self._firsts, self._taken = rows, merged, firsts, dict[int, Any]()

    def _take(self, array: Any) -> Any:
        if id(array) not in self._taken:
            self._taken[id(array)] = cut(array, 0, self._firsts)
        return self._taken[id(array)]

    def _axes(self, axes: Axes) -> Axes:
        def moved(axis: Axis) -> Axis:
            if isinstance(axis, Lookup) and axis.source == (self._rows,):
                return Lookup(self._take(axis.table), (self._merged,), axis.size)
            return self._merged if axis is self._rows else axis

        return tuple(map(moved, axes))

    def _atom(self, atom: Atom) -> Atom:
        if isinstance(atom, Function):
            inputs = tuple(list(map(self.term, terms)) for terms in atom.inputs)
            return atom._replace(inputs=inputs, batch=self._axes(atom.batch))
        if isinstance(atom, Table) and self._rows in atom.axes:
            atom = atom._replace(values=self._take(atom.values))
        elif isinstance(atom, Link) and self._rows in atom.axes:
            atom = atom._replace(table=self._take(atom.table))
        return atom._replace(axes=self._axes(atom.axes))

    def term(self, term: Term) -> Term:
        return Term(term.coefficient, tuple(map(self._atom, term.atoms)))
