"""Which elements share a factor: to colour a plate, and to know what an update disturbs."""

import math
from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import Any

import numpy as np
from scipy import sparse

from ..errors import ModelError
from ..graph.data.arrays import at, first, require_memory
from ..graph.expansion.axes import Axes, aligned, flat_positions, looked_up_from
from ..graph.expansion.polynomial import Function, Mask, Moment, Term
from ..graph.nodes import sizes
from .program import Owner, Program
from .qfactors.base import QFactor
from .rules.base import StoredMessages


def _meetings(a: Axes, b: Axes, masks: list[Mask]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Over the rows of a term: the flat elements that two references read, and whether the term applies."""
    order = looked_up_from(a + b)
    require_memory(4 * math.prod(axis.size for axis in order), "listing which of its elements share a factor")
    live = np.ones((1,) * len(order), dtype=bool)
    for mask in masks:
        if set(mask.axes) <= set(order):
            live = live & (aligned(mask.values, mask.axes, order) != 0)
    return np.broadcast_arrays(flat_positions(a, order), flat_positions(b, order), live)  # type: ignore[return-value]


def _products(term: Term, masks: list[Mask]) -> Iterator[tuple[list[Moment], list[Mask]]]:
    masks = masks + [atom for atom in term.atoms if isinstance(atom, Mask)]
    yield [atom for atom in term.atoms if isinstance(atom, Moment)], masks
    for atom in term.atoms:
        for inner in (x for terms in atom.inputs for x in terms) if isinstance(atom, Function) else ():
            yield from _products(inner, masks)


def _relation(pairs: list[tuple[np.ndarray, np.ndarray]], shape: tuple[int, int]) -> sparse.csr_array:
    rows, columns = (np.concatenate(side) for side in zip(*pairs))
    return sparse.csr_array((np.ones(len(rows), dtype=bool), (rows, columns)), shape=shape)


def colour_classes(program: Program, qfactor: QFactor) -> np.ndarray | None:
    """A colour for each flat element, such that no term holds two of one colour; None if one colour will do."""
    found: list[tuple[Owner, Any, Any, list[Mask]]] = []
    members = set(qfactor.variables)
    for owner in dict.fromkeys(owner for owner, _, _ in program.incoming[qfactor]):
        for moments, masks in (product for term in program.terms[owner] for product in _products(term, [])):
            elements = [qfactor.element(moment) for moment in moments if moment.variable in members]
            found += [(owner, a, b, masks) for a, b in combinations(elements, 2)]
    if not found:
        return None
    # Plates that every pair shares play no part: the colours repeat along them.
    dims = [i for i in range(len(qfactor.plates)) if any(a[i] != b[i] for _, a, b, _ in found)]
    pairs, seen = [], set()
    for owner, a, b, masks in found:
        left, right = (tuple(element[i] for i in dims) for element in (a, b))
        if (key := (owner, frozenset((left, right)))) not in seen:
            seen.add(key)
            rows, columns, live = _meetings(left, right, masks)
            if (same := live & (rows == columns)).any():
                raise ModelError(
                    f"{owner.name!r}: two references to {qfactor.name!r} can be the same element{at(first(same))}, "
                    "and they multiply. Drop that row, or use one index for both."
                )
            pairs += [(rows[live], columns[live]), (columns[live], rows[live])]
    from ..kernels.colouring import greedy_colours

    shape = tuple(size if i in dims else 1 for i, size in enumerate(qfactor.shape))
    graph = _relation(pairs, (math.prod(shape),) * 2)
    colours = greedy_colours(graph.indptr.astype(np.int64), graph.indices.astype(np.int64))
    colours = np.broadcast_to(colours.reshape(shape), qfactor.shape).ravel()
    return colours if colours.any() else None


def _shared_rows(ends: Iterable[tuple[Axes | None, Axes | None]], shape: tuple[int, int]) -> sparse.csr_array | None:
    """Which elements meet in a row of some term. None means that all may meet all."""
    pairs = []
    for a, b in dict.fromkeys(ends):
        if a is None or b is None:
            return None
        left, right = set(looked_up_from(a)), set(looked_up_from(b))
        if left.isdisjoint(right) and ((left and right) or math.prod(x.size for x in left | right) >= math.prod(shape)):
            return None
        rows, columns, _ = _meetings(a, b, [])
        pairs.append((rows.ravel(), columns.ravel()))
    return _relation(pairs, shape) if pairs else None


def influence(program: Program, sender: QFactor, receiver: QFactor) -> sparse.csr_array | None:
    """(sender's elements, receiver's elements): whose messages read whom. None means that all may read all."""
    if not (sender.at_hand and receiver.at_hand):
        return None
    ends = (
        (sender.element(other), receiver.element(moment))
        for _, moment, rest in program.incoming[receiver]
        for other in rest.moments()
        if other.variable in sender.variables
    )
    return _shared_rows(ends, (sender.size, receiver.size))


def incidence(program: Program, stored: StoredMessages, qfactor: QFactor) -> sparse.csr_array | None:
    """(a factor's elements, a q-factor's): where its stored messages go. None means that all may go to all."""
    if stored.shape != sizes(stored.node.plates):  # they move as one
        return None
    moments = (moment for owner, moment, _ in program.incoming[qfactor] if owner is stored.node)
    return _shared_rows(((stored.node.plates, qfactor.element(x)) for x in moments), (stored.size, qfactor.size))
