"""From a factor to its terms, and from a term to its messages."""

from collections.abc import Iterable, Iterator

from ..errors import ModelError
from ..families.gamma import GEOMETRIC
from ..graph.expansion.axes import Axis
from ..graph.expansion.polynomial import Function, Moment, Polynomial, Table, Term, linked, summed
from ..graph.nodes import Variable
from ..graph.plates import Plate
from .qfactors.base import QFactor


def base_measure(variable: Variable) -> Polynomial:
    """-E[log h(x)]: the part of a variable's entropy that cancels exactly against its prior's like term."""
    terms = []
    for name, weight in variable.family.base.items():
        own = tuple(map(Axis, variable.family.statistic_shape(name)))
        terms.append(Term(-weight, (Moment(variable, name, variable.plates + own),)))
    return terms


def counted(polynomial: Polynomial, plates: tuple[Plate, ...]) -> Polynomial:
    """The sum over the plates' elements and their copies."""
    counts = [Table(plate.counts, (plate,)) for plate in plates if plate.counts is not None]
    return summed([term.times(*counts) for term in polynomial] if counts else polynomial, plates)


def prepared(term: Term, qfactors: dict[Variable, QFactor]) -> Term:
    """The term in the q-factors' own statistics and with its look-ups as links, inside its functions too."""
    for qfactor in {qfactors[atom.variable]: None for atom in term.atoms if isinstance(atom, Moment)}:
        term = qfactor.absorb(term)
    if Function in map(type, term.atoms):
        _require_independent(term, qfactors)
        term = term.with_inputs(lambda terms: [prepared(inner, qfactors) for inner in terms])
    return linked(term) if term.atoms else term


def nested(polynomial: Iterable[Term]) -> Iterator[Term]:
    """The terms, and those inside their functions."""
    for term in polynomial:
        yield term
        for atom in term.atoms:
            for inner in atom.inputs if isinstance(atom, Function) else ():
                yield from nested(inner)


def _require_independent(term: Term, qfactors: dict[Variable, QFactor]) -> None:
    """A function's expectation multiplies those of the other atoms only if q keeps them apart."""
    for position, atom in enumerate(term.atoms):
        if isinstance(atom, Function):
            _require_independent_groups(atom, qfactors)
            inside = {qfactors[moment.variable] for moment in Term(1.0, (atom,)).moments()}
            for moment in term.without(position).moments():
                if (qfactor := qfactors[moment.variable]) in inside:
                    raise ModelError(
                        f"{moment.variable.name!r} multiplies a function of the joint ({qfactor.name}) that it belongs "
                        "to, which has no closed form. Take it out of that joint."
                    )


def _require_independent_groups(atom: Function, qfactors: dict[Variable, QFactor]) -> None:
    groups: dict[QFactor, int] = {}
    for layout, polynomial in zip(atom.layouts, atom.inputs):
        for variable in (moment.variable for term in polynomial for moment in term.moments()):
            qfactor = qfactors[variable]
            correlated = qfactor.gaussians or qfactor.plates != variable.plates
            if correlated and groups.setdefault(qfactor, layout.group) != layout.group:
                raise ModelError(
                    f"two inputs read {qfactor.name!r}, which q keeps together, and only Gaussian inputs on nested "
                    "plates can be drawn together. Pass their combination as one input, or drop the joint."
                )


def derivatives(term: Term) -> Iterator[tuple[Moment, Term]]:
    """Each moment in a term, with the term's derivative by it. For a product, that is the product without it."""
    for position, atom in enumerate(term.atoms):
        if isinstance(atom, Moment) and atom.statistic == GEOMETRIC:
            yield atom._replace(statistic="log"), term
        elif isinstance(atom, Moment):
            yield atom, term.without(position)
        elif isinstance(atom, Function):
            for number, polynomial in enumerate(atom.inputs):
                if (derivative := atom.derivative(number)) is None:
                    continue
                outer = term.without(position).times(derivative)
                for moment, inner in (pair for part in polynomial for pair in derivatives(part)):
                    yield moment, Term(outer.coefficient * inner.coefficient, outer.atoms + inner.atoms)


def messages(polynomial: Iterable[Term]) -> Iterator[tuple[Moment, Term]]:
    """The derivatives for one copy of each element: counts multiply only the messages that leave their plate."""
    for term in polynomial:
        for moment, rest in derivatives(term):
            if own := [plate.counts for plate in moment.variable.plates if plate.counts is not None]:
                tables = ((i, x) for i, x in enumerate(rest.atoms) if isinstance(x, Table))
                rest = rest.without(*(i for i, x in tables if any(x.values is c for c in own)))
            yield moment, rest
