"""Sums of products of arrays and expected statistics: the form in which the engine sees a factor."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...errors import ModelError
from ...kernels.special import LOG_ZERO
from ..nodes import Variable
from .axes import Axes, Axis, Gate, Lookup, aligned, unique, with_sources


class Table(NamedTuple):
    """A known array, or a `Changing` one."""

    values: Any
    axes: Axes


class Mask(Table):
    """Zeros and ones that switch a term off at some points."""


class Link(NamedTuple):
    """1 where the last axis is at `codes`, whose own axes are the others, and 0 elsewhere. Never built."""

    table: Any  # as a `Lookup`'s
    axes: Axes

    @property
    def codes(self) -> np.ndarray:
        return np.asarray(self.table)


class Moment(NamedTuple):
    """An expected sufficient statistic. `axes` stand for the variable's plates, then the statistic's own."""

    variable: Variable
    statistic: str
    axes: Axes

    @property
    def element(self) -> Axes:
        return self.axes[: len(self.variable.plates)]

    @property
    def own(self) -> Axes:
        return self.axes[len(self.variable.plates) :]


class Part(NamedTuple):
    """One of the `count` arrays that `evaluate` returns at once."""

    evaluate: Callable[..., list[np.ndarray]]
    position: int
    count: int  # type: ignore[assignment]

    def __call__(self, *inputs: np.ndarray) -> np.ndarray:
        return self.evaluate(*inputs)[self.position]


@dataclass(frozen=True)
class Rule:
    """A function of arrays, and its derivative with respect to each: needed only of latent inputs.

    `curved` are the inputs in which its tangent is not a lower bound, so that a full step may lower the ELBO.
    A value that is only an estimate has an `error`. A `dear` one is stored, however large it is. A `rough` one
    is by a short quadrature in two moments, so its derivatives agree with its value only to a few digits. `gaussian`
    says that the curved inputs are pairs of a Gaussian's first two moments.
    """

    value: Callable[..., np.ndarray] | Part
    derivatives: tuple[Callable[..., np.ndarray] | Part | None, ...] = ()
    curved: tuple[int, ...] = ()
    error: Part | None = None
    dear: bool = False
    rough: bool = False
    gaussian: bool = False

    @staticmethod
    def together(
        evaluate: Callable[..., list[np.ndarray]], latent: list[bool], curved: tuple[int, ...], estimate: bool = False
    ) -> "Rule":
        """From a function that gives the value, its error if an `estimate`, and each `latent` input's derivative."""
        count = 1 + estimate + sum(latent)
        parts = (Part(evaluate, position, count) for position in range(count))
        value, error = next(parts), next(parts) if estimate else None
        return Rule(value, tuple(next(parts) if flag else None for flag in latent), curved, error)


class Layout(NamedTuple):
    """An input's axes, the shape that it is handed over in, and its group. q must keep groups independent."""

    axes: Axes
    shape: tuple[int, ...]
    group: int


class Function(NamedTuple):
    """A rule applied to the expectations of polynomials, pointwise along `batch`.

    Each input has the axes `batch` and then `core`; the result has `batch` and the first `kept` of `core`.
    With `layouts`, it is not pointwise: each input has its own axes, and the result is one number, or has
    the axes of the input that it is the derivative `by`.
    """

    rule: Rule
    inputs: tuple["Polynomial", ...]
    batch: Axes
    core: Axes = ()
    kept: int = 0
    layouts: tuple[Layout, ...] = ()
    by: int | None = None

    @property
    def axes(self) -> Axes:
        return self.batch + self.core[: self.kept] if self.by is None else self.layouts[self.by].axes

    def derivative(self, position: int) -> "Function | None":
        """By one input, if that is latent."""
        if position >= len(self.rule.derivatives) or (derivative := self.rule.derivatives[position]) is None:
            return None
        return self._replace(rule=Rule(derivative), kept=len(self.core), by=position if self.layouts else None)


Atom = Table | Link | Moment | Function


class Term(NamedTuple):
    """A product, summed over every axis that is not asked for."""

    coefficient: float
    atoms: tuple[Atom, ...] = ()

    def times(self, *atoms: Atom) -> "Term":
        return Term(self.coefficient, self.atoms + atoms)

    def without(self, *positions: int) -> "Term":
        return Term(self.coefficient, tuple(atom for i, atom in enumerate(self.atoms) if i not in positions))

    def with_inputs(self, change: Callable[["Polynomial"], "Polynomial"]) -> "Term":
        """With each input of its functions changed."""
        if Function not in map(type, self.atoms):
            return self
        atoms = (x._replace(inputs=tuple(map(change, x.inputs))) if isinstance(x, Function) else x for x in self.atoms)
        return Term(self.coefficient, tuple(atoms))

    @property
    def axes(self) -> Axes:
        """Those of its atoms, and those that they derive from."""
        return unique(with_sources([axis for atom in self.atoms for axis in atom.axes]))

    def moments(self) -> Iterator[Moment]:
        """Every moment that it depends on, also inside functions."""
        for atom in self.atoms:
            if isinstance(atom, Moment):
                yield atom
            elif isinstance(atom, Function):
                yield from (moment for inner in atom.inputs for term in inner for moment in term.moments())

    @property
    def known(self) -> bool:
        for atom in self.atoms:
            if isinstance(atom, Moment) or (
                isinstance(atom, Function) and not all(term.known for inner in atom.inputs for term in inner)
            ):
                return False
        return True

    @property
    def unknowns(self) -> list[Atom]:
        """The atoms that are moments, or functions of moments."""
        return [atom for atom in self.atoms if not Term(1.0, (atom,)).known]


Polynomial = list[Term]


def alone(*atoms: Atom) -> Polynomial:
    """The polynomial whose one term is the product of these atoms."""
    return [Term(1.0, atoms)]


def constant(number: float) -> Polynomial:
    # A log 0 stays a table, so that what multiplies it is added up first, as in (1 - x) * log(0).
    if number == LOG_ZERO:
        return alone(Table(np.array(number), ()))
    return [Term(number)] if number else []


def product(left: Polynomial, right: Polynomial) -> Polynomial:
    if len(left) * len(right) > 100_000:
        raise ModelError(f"it multiplies out to {len(left) * len(right):,} terms. Write a long sum with @ or vmp.sum.")
    return [Term(a.coefficient * b.coefficient, a.atoms + b.atoms) for a in left for b in right]


def squared(left: Polynomial, right: Polynomial) -> Polynomial:
    """The `product` of two expansions of one expression, with a b + b a as one term if no variable is in both."""
    if len(left) != len(right) or len(left) > 300:
        return product(left, right)
    read, terms = [{moment.variable for moment in term.moments()} for term in left], []
    for i, a in enumerate(left):
        for j, b in enumerate(right):
            if (copies := 1 if i == j or not read[i].isdisjoint(read[j]) else 2 * (i < j)) > 0:
                terms.append(Term(copies * a.coefficient * b.coefficient, a.atoms + b.atoms))
    return terms


def summed(polynomial: Polynomial, axes: Axes) -> Polynomial:
    """Accounts for a sum over `axes`: a term that lacks one is repeated along it."""
    if not axes:
        return polynomial
    result = []
    for term in polynomial:
        present = term.axes
        result.append(Term(term.coefficient * math.prod([x.size for x in axes if x not in present]), term.atoms))
    return result


def renamed(term: Term, names: Mapping[Axis, Axis]) -> Term:
    def rename(axes: Axes) -> Axes:
        new = [names.get(axis, axis) for axis in axes]
        return tuple(x.at(rename(x.source)) if isinstance(x, Gate | Lookup) else x for x in new)

    def rename_atom(atom: Atom) -> Atom:
        if not isinstance(atom, Function):
            return atom._replace(axes=rename(atom.axes))
        inputs = tuple([renamed(inner, names) for inner in polynomial] for polynomial in atom.inputs)
        return atom._replace(inputs=inputs, batch=unique(rename(atom.batch)), core=rename(atom.core))

    return Term(term.coefficient, tuple(map(rename_atom, term.atoms)))


def linked(term: Term) -> Term:
    """The term with its look-ups spelled out as links, and no axis twice in one atom."""
    atoms: list[Atom] = []
    lookups = {axis: None for atom in term.atoms for axis in atom.axes if isinstance(axis, Lookup)}
    for atom in (*term.atoms, *(Link(axis.table, (*axis.source, axis)) for axis in lookups)):
        if len(atom.axes) < 2:
            atoms.append(atom)
            continue
        if isinstance(atom, Link) and len(set(source := atom.axes[:-1])) < len(source):  # both its indices met
            codes = atom.codes[tuple(aligned(np.arange(axis.size), (axis,), unique(source)) for axis in source)]
            atom = Link(codes, unique(atom.axes))
        if type(atom) is Table and isinstance(atom.values, np.ndarray) and len(set(atom.axes)) < len(atom.axes):
            own = unique(atom.axes)  # a link would multiply a log-table's -inf by 0
            atom = Table(np.einsum(atom.values, list(map(own.index, atom.axes)), list(range(len(own)))), own)
        if not isinstance(atom, Function) and len(set(atom.axes)) < len(atom.axes):
            axes = tuple(Axis(axis.size) if axis in atom.axes[:i] else axis for i, axis in enumerate(atom.axes))
            atoms += [Link(np.arange(new.size), (old, new)) for old, new in zip(atom.axes, axes) if new is not old]
            atom = atom._replace(axes=axes)
        atoms.append(atom)
    return Term(term.coefficient, tuple(atoms))
