"""Splitting a linear predictor into the parts that q keeps apart. Each gets a message of its own."""

import math
from collections import defaultdict
from functools import cached_property
from itertools import combinations_with_replacement
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...graph.expansion.axes import Axes, Axis, Chosen, aligned, flat_positions, looked_up_from
from ...graph.expansion.expand import Expander
from ...graph.expansion.expectation import expected
from ...graph.expansion.polynomial import Moment, Polynomial, Table, Term, product, renamed
from ...graph.expressions import Expression
from ...kernels.contraction.changing import Changing, derived
from ..held import with_held
from ..qfactors.base import QFactor
from ..qfactors.references import along

if TYPE_CHECKING:
    from ..program import Program


class Reading:
    """Some polynomials, whose values are read together as an array (polynomials, *axes)."""

    def __init__(self, program: "Program", polynomials: list[Polynomial], axes: Axes) -> None:
        self._program, self._polynomials, self._axes = program, polynomials, axes

    @cached_property
    def _operands(self) -> list[Any]:
        program = self._program
        return [program.tensor(program.prepare(with_held(x, program.held)), self._axes) for x in self._polynomials]

    def __call__(self) -> np.ndarray:
        values = np.empty((len(self._polynomials), *(axis.size for axis in self._axes)))
        for position, (tensor, axes) in enumerate(self._operands):
            values[position] = aligned(np.asarray(tensor.get()), axes, self._axes)
        return values


class Edge:
    """The part u of the predictors that lies in one element of a q-factor, at each point of `axes`.

    Those are the axes `across`, over which the predictors add up several elements, and then the factor's rows.
    u is measured from the variables' origins. Its message is exp(h·u - u·T u / 2), and `table` is [h, T], of shape
    (predictors, 1 + predictors, *axes).
    """

    def __init__(self, program: "Program", qfactor: QFactor, element: Axes, linear: list[Polynomial], rows: Axes):
        self.qfactor, self.element, self._linear, count = qfactor, element, linear, len(linear)
        self._program = program
        self.across = tuple(axis for axis in looked_up_from(element) if axis not in rows)
        self.count = math.prod(axis.size for axis in self.across)  # of parts, in one row
        self.axes = self.across + rows
        self.table = Changing(np.zeros((count, 1 + count, *(axis.size for axis in self.axes))), often=True)
        self._pairs = list(combinations_with_replacement(range(count), 2))
        self._products = [expected(product(linear[i], list(map(self._copy, linear[j])))) for i, j in self._pairs]
        self._first, self._second = Reading(program, linear, self.axes), Reading(program, self._products, self.axes)
        origins = [[x for term in terms for x in _at_origin(term, program.origins)] for terms in linear]
        self._origin = Reading(program, origins, self.axes) if any(origins) else None

    def _copy(self, term: Term) -> Term:
        """With axes of its own to sum over."""
        inner = (axis for axis in term.axes if axis not in self.axes and not isinstance(axis, Chosen))
        return renamed(term, {axis: Axis(axis.size) for axis in inner})

    def terms(self) -> Polynomial:
        def weighted(polynomial: Polynomial, weight: float, *entry: int) -> Polynomial:
            table = Table(derived(lambda values: values[(*entry, ...)], self.table), self.axes)
            return product(polynomial, [Term(weight, (table,))])

        terms = [term for i, linear in enumerate(self._linear) for term in weighted(linear, 1.0, i, 0)]
        for (i, j), second in zip(self._pairs, self._products):
            terms += weighted(second, -0.5 if i == j else -1.0, i, 1 + j)
        return terms

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and covariance of u under q."""
        mean = self._first()
        cov = np.empty((len(mean), *mean.shape))
        for (i, j), second in zip(self._pairs, self._second()):
            entry = second - mean[i] * mean[j]
            cov[i, j] = cov[j, i] = np.maximum(entry, 0.0) if i == j else entry
        return mean, cov

    def origin(self) -> np.ndarray:
        """The part of the predictors that the origins add to u."""
        return np.zeros((len(self._linear), *(1,) * len(self.axes))) if self._origin is None else self._origin()

    @cached_property
    def level(self) -> Reading:
        """What u would gain if every coordinate of the q-factor rose by 1."""
        ones = dict.fromkeys(self.qfactor.variables, np.ones(()))
        raised = [[x for term in terms for x in _at_origin(term, ones)] for terms in self._linear]
        return Reading(self._program, raised, self.axes)

    def total(self, array: np.ndarray, lead: int) -> np.ndarray:
        """The sum over the axes `across`, which follow `lead` others."""
        return array.sum(tuple(range(lead, lead + len(self.across)))) if self.across else array

    def spread(self, array: np.ndarray, lead: int) -> np.ndarray:
        """An array over the rows, made to broadcast along `across`."""
        return array[(slice(None),) * lead + (None,) * len(self.across)]

    def sources(self) -> np.ndarray:
        """At each point of `axes`, a number that is equal where q makes two parts dependent."""
        if (time := self.qfactor.time) is None:
            return flat_positions(self.element, self.axes)
        sequences = np.cumsum(time.previous == np.arange(time.size))
        steps = flat_positions(self.element[-1:], self.axes)
        return flat_positions(self.element[:-1], self.axes) * (time.size + 1) + sequences[steps]


def _at_origin(term: Term, origins: dict[Any, np.ndarray]) -> Polynomial:
    ((position, moment),) = ((i, atom) for i, atom in enumerate(term.atoms) if isinstance(atom, Moment))
    if moment.variable not in origins:
        return []
    values = np.broadcast_to(origins[moment.variable], [axis.size for axis in moment.axes])
    return [term.without(position).times(Table(np.array(values), moment.axes))]


class Parts(NamedTuple):
    """Of some predictors: what is `known`, the `edges`, and what a program holds fixed, which takes no message."""

    known: Reading
    edges: list[Edge]
    held: list[Edge]


def split(program: "Program", predictors: tuple[Expression, ...], plates: Axes, own: Axes) -> Parts:
    expander, scope, rows = Expander(program.expander.dropped), {plate: plate for plate in plates}, own + plates
    known: list[Polynomial] = [[] for _ in predictors]
    parts: dict[tuple[Any, Axes], list[Polynomial]] = defaultdict(lambda: [[] for _ in predictors])
    for position, predictor in enumerate(predictors):
        for term in expander.expand(predictor, scope, own):  # type: ignore[arg-type]
            if (moment := next(term.moments(), None)) is None:
                known[position].append(term)
                continue
            qfactor = program.qfactor_of.get(moment.variable)
            element = along(moment, qfactor.plates + ((qfactor.time,) if qfactor.time else ())) if qfactor else ()
            term, element = _like_earlier(term, element, [x for q, x in parts if q is qfactor], rows)
            parts[qfactor, element][position].append(term)
    edges = [Edge(program, qfactor, element, linear, rows) for (qfactor, element), linear in parts.items()]
    return Parts(Reading(program, known, rows), [x for x in edges if x.qfactor], [x for x in edges if not x.qfactor])


def _like_earlier(term: Term, element: Axes, earlier: list[Axes], rows: Axes) -> tuple[Term, Axes]:
    """Two sums over one plate meet in each of its elements, so they take one axis."""
    for other in earlier:
        names = {new: old for new, old in zip(element, other) if new != old}
        if all(type(axis) is Axis and axis not in rows for pair in names.items() for axis in pair):
            return renamed(term, names), other
    return term, element
