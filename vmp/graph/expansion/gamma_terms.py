"""The moments of a Gamma variable that are not among its statistics, as functions of those that are."""

from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from ...errors import ModelError
from ...families import Gamma
from ...families.gamma import further_moment
from ...families.powers import is_further, power_name, power_of, product_name
from ...kernels.quadrature import gamma_moments
from ..nodes import Variable
from .axes import Axis, Chosen, Lookup
from .polynomial import Atom, Function, Link, Moment, Polynomial, Rule, Table, Term, alone

VARIANCE = Rule.together(gamma_moments.variance, [True, True], (0, 1))
X_LOG_X = Rule.together(gamma_moments.x_log_x, [True, True], (0, 1))
_ONE_GAMMA = (
    "a learned shape, concentration, dispersion or df, or a censored spread, is a power of one positive variable times "
    "known values, or a sum of such terms; and a count that is added to one must be observed, or missing with no "
    "children."
)


def _plain(*references: Moment) -> tuple[tuple[Axis, ...], list[Atom]]:
    """Axes with no look-up, and the links that tie each reference's own axes to them."""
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
    return tuple(axes), links


def derived(rule: Rule, *references: Moment, statistics: tuple[str, ...] = ("x", "log")) -> list[Atom]:
    """`rule` of expected statistics where the references are to one coordinate, and 0 where they are not."""
    axes, links = _plain(*references)
    inputs = (alone(Moment(references[0].variable, name, axes)) for name in statistics)
    return [Function(rule, tuple(inputs), axes), *links]


def _two_coordinates(left: np.ndarray, right: np.ndarray, both: np.ndarray, same: np.ndarray) -> list[np.ndarray]:
    apart = 1 - same
    return [apart * left * right + same * both, apart * right, apart * left, same + 0 * both]


_TWO_COORDINATES = Rule.together(_two_coordinates, [True, True, True, False], (0, 1))


def multiplied(a: Moment, b: Moment) -> list[Atom] | None:
    """The product of two statistics of one element, if its expectation can be had."""
    name = product_name(a.statistic, b.statistic)
    if a.own == b.own:
        if name is None:
            return derived(X_LOG_X, a) if {a.statistic, b.statistic} == {"x", "log"} else None
        return [a._replace(statistic=name)] if name else [Table(np.ones([x.size for x in a.axes]), a.axes)]
    if not name or len(a.own) != 1 or any(isinstance(axis, Chosen) for axis in a.own + b.own):
        return None
    # q keeps a vector's coordinates apart, and all move at once: so the step is safeguarded.
    element, links = _plain(a._replace(axes=a.element))
    left, right = (x._replace(axes=element + x.own) for x in (a, b))
    inputs = left, right, left._replace(statistic=name), Table(np.eye(a.own[0].size), a.own + b.own)
    return [Function(_TWO_COORDINATES, tuple(map(alone, inputs)), element + a.own + b.own), *links]


def read_as_gammas(terms: Iterable[Term]) -> set[Variable]:
    """The positive variables whose q is to be a Gamma.

    Either a function's expectation rests on that; or only a rough one reads a further statistic, and a Gamma's own step
    then finds a shape or a precision in fewer sweeps.
    """
    terms, further = list(terms), {True: set[Variable](), False: set[Variable]()}
    for atom in (atom for term in terms for atom in term.atoms if isinstance(atom, Function | Moment)):
        is_rough = isinstance(atom, Function) and atom.rule.rough
        further[is_rough].update(x.variable for x in Term(1.0, (atom,)).moments() if is_further(x.statistic))
    return {*_needed_as_gammas(terms), *(further[True] - further[False])}


def _needed_as_gammas(terms: Iterable[Term]) -> Iterator[Variable]:
    for atom in (atom for term in terms for atom in term.atoms if isinstance(atom, Function)):
        inside = [term for polynomial in atom.inputs for term in polynomial]
        if atom.layouts or atom.rule is VARIANCE or atom.rule is X_LOG_X:
            yield from (x.variable for term in inside for x in term.moments() if isinstance(x.variable.family, Gamma))
        else:
            yield from _needed_as_gammas(inside)


@cache
def _further(statistic: str) -> Rule:
    return Rule.together(partial(further_moment, statistic), [True, True], (0, 1))


def under_gammas(polynomial: Polynomial, gammas: set[Variable]) -> Polynomial:
    """With the further statistics of those variables, such as x**-2, as functions of a Gamma's own."""

    def atoms(atom: Atom) -> list[Atom]:
        is_derived = isinstance(atom, Moment) and atom.variable in gammas and is_further(atom.statistic)
        return derived(_further(atom.statistic), atom) if is_derived else [atom]  # type: ignore[arg-type, union-attr]

    inner = (term.with_inputs(partial(under_gammas, gammas=gammas)) for term in polynomial)
    return [Term(term.coefficient, tuple(x for atom in term.atoms for x in atoms(atom))) for term in inner]


def _split(term: Term) -> tuple[Moment, Term]:
    """The power of its one positive variable, and the known weight."""
    unknowns: list[Any] = term.unknowns
    places = {(x.variable, x.axes) if isinstance(x, Moment) and power_of(x.statistic) else None for x in unknowns}
    if len(places) != 1 or None in places or not isinstance(unknowns[0].variable.family, Gamma):
        raise ModelError(_ONE_GAMMA)
    moment = unknowns[0]._replace(statistic=power_name(sum(power_of(x.statistic) or 0 for x in unknowns)))
    return moment, Term(term.coefficient, tuple(atom for atom in term.atoms if not any(atom is x for x in unknowns)))


def _variance(first: np.ndarray, second: np.ndarray) -> list[np.ndarray]:
    return [second - first * first, -2 * first, np.ones_like(second)]


_POWER_VARIANCE = Rule.together(_variance, [True, True], (0, 1))


def _variance_of(a: Moment, b: Moment) -> list[Atom]:
    """A power of a variable is then taken to be the Gamma of that mean and variance."""
    if a.statistic != b.statistic:
        raise ModelError(_ONE_GAMMA)
    if a.statistic == "x":
        return derived(VARIANCE, a, b)
    return derived(_POWER_VARIANCE, a, b, statistics=(a.statistic, str(product_name(a.statistic, a.statistic))))


def variance(polynomial: Polynomial, copy: Polynomial) -> Polynomial:
    """Of a weighted sum of Gamma variables, given twice with distinct summed axes."""
    return [
        Term(left.coefficient * right.coefficient, (*left.atoms, *right.atoms, *_variance_of(a, b)))
        for a, left in map(_split, polynomial)
        for b, right in map(_split, copy)
        if a.variable is b.variable
    ]
