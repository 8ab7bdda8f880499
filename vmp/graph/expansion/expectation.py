"""Taking a product's expectation under q.

Distinct elements are independent, so their moments multiply. References to one element must
merge into one of its sufficient statistics; where there is none, the model is not conjugate.
"""

import math
from collections.abc import Iterator
from functools import lru_cache, reduce
from itertools import combinations

import numpy as np

from ...errors import ModelError
from ...families import Gamma, Gaussian
from ..data.arrays import require_memory
from . import gamma_terms
from .axes import Axes, Axis, Chosen, Gate, aligned, coincide, looked_up_from, with_sources
from .polynomial import Function, Mask, Moment, Polynomial, Term, renamed


class OffDiagonal(Mask):
    """1 - I: keeps apart two axes that run over the same plate."""


@lru_cache(maxsize=4)
def _off_diagonal(size: int) -> np.ndarray:
    require_memory(3 * size * size, f"a sum over a plate of {size:,} that is multiplied by itself")
    return 1 - np.eye(size)


def expected(polynomial: Polynomial, open_gates: Axes = ()) -> Polynomial:
    """The expectation, given the states of `open_gates`."""
    given = set(with_sources(open_gates))
    return [_merged(term) for product in polynomial for term in _with_gates(product, given)]


def _with_gates(term: Term, given: set[Axis]) -> Iterator[Term]:
    """The term times each gate's probabilities, once; parted by whether two references are to one element.

    A summed plate meets itself in sum(w)^2, and two indices meet on an edge from a site to itself.
    """
    gates = [Moment(x.variable, "onehot", (*x.source, x)) for x in term.axes if isinstance(x, Gate) and x not in given]
    for a, b in combinations([atom for atom in term.atoms if isinstance(atom, Moment)] + gates, 2):
        if a.variable is b.variable and (parts := _plates_parted(term, a, b) or _indices_parted(term, a, b)):
            for part in parts:
                yield from _with_gates(part, given)
            return
    if not any(isinstance(atom, OffDiagonal) and atom.axes[0] == atom.axes[1] for atom in term.atoms):
        yield term.times(*gates)


def _plates_parted(term: Term, a: Moment, b: Moment) -> Polynomial:
    """The term off and on the diagonal of two axes that run over one plate; nothing if there are no such axes."""
    apart = [set(atom.axes) for atom in term.atoms if isinstance(atom, OffDiagonal)]
    for pair in zip(a.element, b.element):
        kept, inner = sorted(pair, key=lambda axis: axis.depth)
        if kept != inner and set(pair) not in apart and not any(isinstance(x, Chosen) for x in pair):
            return [term.times(OffDiagonal(_off_diagonal(kept.size), pair)), renamed(term, {inner: kept})]
    return []


def _indices_parted(term: Term, a: Moment, b: Moment) -> Polynomial:
    """The term where two indices differ, and where they meet; nothing if they never meet."""
    pairs = [(x, y) for x, y in zip(a.element, b.element) if x != y]
    if not pairs or not all(isinstance(axis, Chosen) for pair in pairs for axis in pair):
        return []
    order = looked_up_from(axis for pair in pairs for axis in pair)
    require_memory(math.prod(axis.size for axis in order), f"comparing two indices of {a.variable.name!r}")
    same = coincide(pairs, order)
    masks = (atom for atom in term.atoms if isinstance(atom, Mask) and set(atom.axes) <= set(order))
    if not reduce(np.logical_and, (aligned(mask.values, mask.axes, order) for mask in masks), same).any():
        return []
    apart, together = (term.times(Mask(np.asarray(where, dtype=float), order)) for where in (~same, same))
    moved = b._replace(axes=a.element + b.own)
    if isinstance(gate := b.axes[-1], Gate) and gate.variable is b.variable:
        return [apart, renamed(together, {gate: gate.at(moved.axes[:-1])})]
    return [apart, Term(term.coefficient, tuple(moved if atom is b else atom for atom in together.atoms))]


def _merged(term: Term) -> Term:
    """With each two references to one element as one statistic: x times x is "square" or "outer"."""
    for (i, a), (j, b) in combinations(enumerate(term.atoms), 2):
        if isinstance(a, Moment) and isinstance(b, Moment):
            if a.variable is b.variable and a.element == b.element:
                if isinstance(a.variable.family, Gamma) and (atoms := gamma_terms.multiplied(a, b)):
                    return _merged(term.without(i, j).times(*atoms))
                return _merged(term.without(i, j).times(_second_moment(a, b)))
        elif isinstance(a, Function | Moment) and isinstance(b, Function | Moment):
            left, right = ({moment.variable for moment in Term(1.0, (atom,)).moments()} for atom in (a, b))
            for variable in left & right:
                raise ModelError(
                    f"this density has no closed form in {variable.name!r}, because it needs the square of a function "
                    "of it, or that function times it. Write the density as a vmp.BlackBox; or, for positive "
                    "readings around vmp.exp(u), observe their logs around u."
                )
    return term


def _second_moment(a: Moment, b: Moment) -> Moment:
    variable = a.variable
    if not (isinstance(variable.family, Gaussian) and a.statistic == b.statistic == "x"):
        remedy = "Put its coordinates on a plate, or use" if a.own != b.own else "Use"
        raise ModelError(
            f"it needs a higher moment of {variable.name!r} than a {type(variable.family).__name__} belief "
            f"has, because that variable multiplies itself. {remedy} separate variables in the product."
        )
    return Moment(variable, "square", a.axes) if a.own == b.own else Moment(variable, "outer", a.axes + b.own)
