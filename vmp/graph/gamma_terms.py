"""The moments of a Gamma variable that are not among its statistics, as functions of those that are."""

import numpy as np

from ..errors import ModelError
from ..families import Gamma
from ..kernels import gamma_moments
from .axes import Axis, Lookup
from .polynomial import Atom, Function, Link, Moment, Polynomial, Rule, Term, alone

VARIANCE = Rule.together(gamma_moments.variance, [True, True], (0, 1))
X_LOG_X = Rule.together(gamma_moments.x_log_x, [True, True], (0, 1))


def derived(rule: Rule, *references: Moment) -> list[Atom]:
    """`rule` of E[x] and E[log x] where the references are to one coordinate, and 0 where they are not."""
    axes: list[Axis] = []
    links: list[Atom] = []
    for column in zip(*(reference.axes for reference in references)):
        plain = next((axis for axis in column if not isinstance(axis, Lookup)), None)
        axes.append(chosen := Axis(column[0].size) if plain is None else plain)
        for axis in dict.fromkeys(column):
            if isinstance(axis, Lookup):
                links.append(Link(axis.table, (*axis.source, chosen)))
            elif axis != chosen:
                links.append(Link(np.arange(axis.size), (axis, chosen)))
    inputs = (alone(Moment(references[0].variable, name, tuple(axes))) for name in ("x", "log"))
    return [Function(rule, tuple(inputs), tuple(axes)), *links]


def _split(term: Term) -> tuple[Moment, Term]:
    """Its one Gamma variable, and the known weight."""
    moment = term.unknowns[0] if len(term.unknowns) == 1 else None
    if not (isinstance(moment, Moment) and isinstance(moment.variable.family, Gamma)):
        raise ModelError(
            "a learned shape, concentration, dispersion or df is a Gamma variable times known values, or a sum "
            "of such terms; and a count that is added to one must be observed, or missing with no children."
        )
    return moment, Term(term.coefficient, tuple(atom for atom in term.atoms if atom is not moment))


def variance(polynomial: Polynomial, copy: Polynomial) -> Polynomial:
    """Of a weighted sum of Gamma variables, given twice with distinct summed axes."""
    return [
        Term(left.coefficient * right.coefficient, (*left.atoms, *right.atoms, *derived(VARIANCE, a, b)))
        for a, left in map(_split, polynomial)
        for b, right in map(_split, copy)
        if a.variable is b.variable
    ]
