"""Variables whose beliefs are held outside a program. To it, their moments are known arrays."""

from collections.abc import Mapping
from itertools import combinations
from typing import Protocol

import numpy as np

from ..graph.expansion.polynomial import Moment, Polynomial, Table, Term
from ..graph.nodes import Variable


class Beliefs(Protocol):
    """What a program asks of the q that holds a variable. A fit's posterior is one."""

    def origin(self, variable: Variable) -> np.ndarray | None:
        """The point that a Gaussian's moments are taken about."""

    def moment(self, variable: Variable, statistic: str) -> np.ndarray:
        """An expected statistic, (*plates, *statistic's shape)."""

    def covariance(self, a: Moment, b: Moment) -> Table | None:
        """That of two references to Gaussians that q joins, if it can be had."""


Held = Mapping[Variable, Beliefs]


def held_origins(held: Held) -> dict[Variable, np.ndarray]:
    return {variable: origin for variable, q in held.items() if (origin := q.origin(variable)) is not None}


def with_held(polynomial: Polynomial, held: Held) -> Polynomial:
    """The terms with tables in place of the held variables' moments, and with the covariance of any two."""
    return [part for term in polynomial for part in _expected(term.with_inputs(lambda x: with_held(x, held)), held)]


def _expected(term: Term, held: Held) -> Polynomial:
    moments = {i: x for i, x in enumerate(term.atoms) if isinstance(x, Moment) and x.variable in held}
    tables = {i: Table(held[x.variable].moment(x.variable, x.statistic), x.axes) for i, x in moments.items()}
    known = Term(term.coefficient, tuple(tables.get(i, atom) for i, atom in enumerate(term.atoms)))
    terms = [known]
    for (i, a), (j, b) in combinations(moments.items(), 2):
        linear = a.statistic == b.statistic == "x" and held[a.variable] is held[b.variable]
        if linear and (covariance := held[a.variable].covariance(a, b)) is not None:
            terms.append(known.without(i, j).times(covariance))
    return terms
