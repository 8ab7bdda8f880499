"""Which element of a joint q-factor a reference in a term reads."""

from collections.abc import Container, Iterator
from itertools import combinations

import numpy as np

from ...graph.expansion.axes import Axes, Chosen
from ...graph.expansion.expectation import OffDiagonal
from ...graph.expansion.polynomial import Moment, Term, renamed
from ...graph.nodes import Variable


def along(moment: Moment, plates: Axes) -> Axes:
    """The axes of a moment that stand for some of its variable's plates."""
    return tuple(moment.element[moment.variable.plates.index(plate)] for plate in plates)


def parted_by_element(term: Term, plates: Axes, members: Container[Variable]) -> Iterator[Term]:
    """Where one of a joint's `plates` is summed over, parts its members' like elements from the rest."""
    elements = [along(x, plates) for x in term.atoms if isinstance(x, Moment) and x.variable in members]
    apart = [set(atom.axes) for atom in term.atoms if isinstance(atom, OffDiagonal)] if elements[1:] else []
    for pair in (pair for a, b in combinations(elements, 2) for pair in zip(a, b)):
        kept, inner = sorted(pair, key=lambda axis: axis.depth)
        if kept != inner and set(pair) not in apart and not any(isinstance(x, Chosen) for x in pair):
            for part in (term.times(OffDiagonal(1 - np.eye(kept.size), pair)), renamed(term, {inner: kept})):
                yield from parted_by_element(part, plates, members)
            return
    yield term
