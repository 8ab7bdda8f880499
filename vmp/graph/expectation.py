"""Taking a product's expectation under q.

Distinct elements are independent, so their moments multiply. References to one element must
merge into one of its sufficient statistics; where there is none, the model is not conjugate.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import combinations

import numpy as np

from ..errors import ModelError
from ..families import Gamma, Gaussian, Wishart
from ..families.scaled_gaussian import SCALED
from . import gamma_terms
from .arrays import require_memory
from .axes import Axes, Axis, Gate, Lookup, with_sources
from .nodes import Variable
from .polynomial import Function, Mask, Moment, Polynomial, Term, renamed


class OffDiagonal(Mask):
    """1 - I: keeps apart two axes that run over the same plate."""


@lru_cache(maxsize=4)
def _off_diagonal(size: int) -> np.ndarray:
    require_memory(3 * size * size, f"a sum over a plate of {size:,} that is multiplied by itself")
    return 1 - np.eye(size)


def expected(polynomial: Polynomial, scales: Mapping[Variable, Variable], open_gates: Axes = ()) -> Polynomial:
    """The expectation, given the states of `open_gates`."""
    given = set(with_sources(open_gates))
    result = []
    for product in polynomial:
        # A gate enters a term once, however often it indexes.
        for term in _split_diagonals(product):
            term = term.times(*(moment for gate, moment in _gates(term) if gate not in given))
            result.append(_scaled(_merged(term), scales))
    return result


def _gates(term: Term) -> Iterator[tuple[Gate, Moment]]:
    for axis in term.axes:
        if isinstance(axis, Gate):
            yield axis, Moment(axis.variable, "onehot", (*axis.source, axis))


def _split_diagonals(term: Term) -> Iterator[Term]:
    """Where a summed plate meets itself, as in sum(w)^2, parts the pairs i != j from the pairs i == j."""
    references = [atom for atom in term.atoms if isinstance(atom, Moment)] + [moment for _, moment in _gates(term)]
    apart = [set(atom.axes) for atom in term.atoms if isinstance(atom, OffDiagonal)]
    for a, b in combinations(references, 2):
        for pair in zip(a.element, b.element) if a.variable is b.variable else ():
            kept, inner = sorted(pair, key=lambda axis: axis.depth)
            if kept != inner and set(pair) not in apart and not any(isinstance(x, Gate | Lookup) for x in pair):
                yield from _split_diagonals(term.times(OffDiagonal(_off_diagonal(kept.size), pair)))
                yield from _split_diagonals(renamed(term, {inner: kept}))
                return
    if all(len(pair) == 2 for pair in apart):
        yield term


def _merged(term: Term) -> Term:
    for (i, a), (j, b) in combinations(enumerate(term.atoms), 2):
        if isinstance(a, Moment) and isinstance(b, Moment):
            if a.variable is b.variable and a.element == b.element:
                if (
                    isinstance(a.variable.family, Gamma)
                    and {a.statistic, b.statistic} == {"x", "log"}
                    and a.own == b.own
                ):
                    return _merged(term.without(i, j).times(*gamma_terms.derived(gamma_terms.X_LOG_X, a)))
                return _merged(term.without(i, j).times(_second_moment(a, b)))
        elif isinstance(a, Function | Moment) and isinstance(b, Function | Moment):
            left, right = ({moment.variable for moment in Term(1.0, (atom,)).moments()} for atom in (a, b))
            for variable in left & right:
                raise ModelError(f"{variable.name!r} multiplies a function of itself, which has no closed form.")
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


def _scaled(term: Term, scales: Mapping[Variable, Variable]) -> Term:
    """Merges each Gaussian that is joint with its precision into that precision."""
    for i, atom in enumerate(term.atoms):
        if isinstance(atom, Moment) and atom.variable in scales and not atom.statistic.startswith(SCALED):
            scale = scales[atom.variable]
            element = tuple(atom.element[atom.variable.plates.index(plate)] for plate in scale.plates)
            for j, other in enumerate(term.atoms):
                if isinstance(other, Moment) and (other.variable, other.statistic) == (scale, "x"):
                    rest = term.without(i, j)
                    own = _scaled_axes(atom, other, rest) if other.element == element else None
                    if own is not None:
                        merged = Moment(atom.variable, SCALED + atom.statistic, atom.element + own)
                        return _scaled(rest.times(merged), scales)
            raise ModelError(
                f"{atom.variable.name!r} is joint with {scale.name!r}, so here too it must be a mean whose precision "
                f"is the same element of {scale.name!r}, or a known multiple. Change the factor, or drop the joint."
            )
    return term


def _scaled_axes(gaussian: Moment, scale: Moment, rest: Term) -> tuple[Axis, ...] | None:
    """The own axes of the merged statistic, or None if there is no such statistic."""
    if not isinstance(scale.variable.family, Wishart):
        return gaussian.own if scale.own in ((), gaussian.own) else None
    private = not set(gaussian.own) & set(rest.axes) and not any(axis.source for axis in gaussian.own)
    if gaussian.statistic == "square" or not private or not set(gaussian.own) <= set(scale.own):
        return None
    return tuple(axis for axis in scale.own if axis not in gaussian.own)
