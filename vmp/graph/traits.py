"""What follows from a distribution's log-density alone, so that a user's factor gets all that a built-in one gets."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import expit

from .. import families
from ..errors import DataError, ModelError
from ..families import Family
from ..families.base import with_ndim
from ..families.categorical import Discrete
from .evaluate import along, evaluate
from .expansion.axes import Axes
from .expansion.expand import Expander
from .expansion.polynomial import Function, Link, Moment, Polynomial, Table, Term, linked
from .nodes import Data, FactorNode, Variable
from .plates import Plate

if TYPE_CHECKING:
    from .factor import Distribution

Arguments = Mapping[str, np.ndarray]  # by port, (*batch, *the argument's shape); the batches broadcast
PRECISION_POWERS = {"sd": -2, "variance": -1, "precision": 1}  # that turn each kind of spread into a precision


class Traits:
    """A log-density read as a function of its variable, once for each class of factor and shapes of its arguments.

    It is expanded with placeholders for the arguments. If that leaves it linear in the family's statistics, their
    coefficients are the natural parameters, at whatever arguments are later put in.

    Parameters
    ----------
    factor : Distribution
        Ask it for `traits(family)`, which keeps the result.
    family : Family
        That of its variable.
    """

    def __init__(self, factor: "Distribution", family: Family) -> None:
        self.family, self._batch, self._starts = family, Plate(2, name="batch"), dict[str, int]()
        placeholders, start = {}, 1
        for port, argument in factor.arguments.items():  # each entry holds its own number, so that a pick is traced
            numbers = np.arange(start, start + math.prod(argument.shape), dtype=float).reshape(argument.shape)
            placeholders[port] = Data(port, np.stack([numbers, numbers]), (self._batch,))
            self._starts[port], start = start, start + numbers.size
        self._factor = factor.with_arguments(placeholders)
        self._whole = {id(data.numbers): port for port, data in placeholders.items()}

    @property
    def exponential(self) -> bool:
        """Whether, at known arguments, it is a member of its variable's exponential family."""
        return self._coefficients is not None

    @property
    def gaussian(self) -> bool:
        """Whether, at known arguments, it is Gaussian."""
        return isinstance(self.family, families.Gaussian) and self.exponential

    @property
    def correlated(self) -> bool:
        """Whether it is a Gaussian that multiplies different coordinates."""
        return "outer" in (self._coefficients or ())

    @cached_property
    def mean(self) -> str | None:
        """The argument that is a Gaussian's location, a Poisson's rate, or the probabilities of states or trials."""
        kinds = families.Gaussian, families.Poisson, families.Binomial, families.Multinomial, Discrete
        if not (isinstance(self.family, kinds) and self.exponential):
            return None
        for port in self._starts:
            pairs = [(self._mean_at(probe, port), probe[port]) for probe in (self._probe(), self._probe(*self._starts))]
            is_mean = all(_agree(found, given) for found, given in pairs)
            if is_mean and not (self.gaussian and self._moves(port, "square", "outer")):
                return port
        return None

    @cached_property
    def precision(self) -> str | None:
        """The argument to which a Gaussian's precision, or a Gamma's rate, is proportional."""
        if not (isinstance(self.family, families.Gaussian | families.Gamma) and self.exponential):
            return None
        names = ("square", "outer") if self.gaussian else ("x",)
        for port in self._starts:
            probes = self._probe(), self._probe(port)
            before, after = (self.natural(probe, *names) for probe in probes)
            old, new = (probe[port] for probe in probes)
            scales = all(_agree(_times(before[x], new), _times(after[x], old)) for x in before)
            if scales and not self._moves(port, "log"):
                return port
        return None

    @cached_property
    def concentration(self) -> str | None:
        """The argument that is a Dirichlet's concentration."""
        if not (isinstance(self.family, families.Dirichlet) and self.exponential):
            return None
        probes = self._probe(), self._probe(*self._starts)
        ports = (port for port in self._starts if probes[0][port].ndim == 2)
        return next((x for x in ports if all(_agree(self.natural(y)["log"], y[x]) for y in probes)), None)

    @cached_property
    def covariance(self) -> str | None:
        """The argument that is a Gaussian vector's covariance."""
        probes = (self._probe(), self._probe(*self._starts)) if self.correlated else ()
        members: list[Any] = [self.family.belief(self.natural(probe)) for probe in probes]
        ports = (port for port in self._starts if probes and probes[0][port].ndim == 3)
        return next((x for x in ports if all(_agree(q.cov, probe[x]) for q, probe in zip(members, probes))), None)

    @cached_property
    def spread(self) -> tuple[str, str] | None:
        """A Gaussian's one argument beside its mean, and which it is of "sd", "variance", "precision" and "cov"."""
        if not self.gaussian or self.mean is None or len(self._starts) != 2:
            return None
        (port,) = set(self._starts) - {self.mean}
        probes = self._probe(), self._probe(port)
        members: list[Any] = [self.family.belief(self.natural(probe)) for probe in probes]
        if not self.correlated:
            found = {kind: [q.var**x for q in members] for kind, x in (("sd", 0.5), ("variance", 1), ("precision", -1))}
        elif len(self.family.shape) == 1 and probes[0][port].ndim == 3:
            found = {"cov": [q.cov for q in members], "precision": [q.precision for q in members]}
        else:
            return None
        kinds = (kind for kind, arrays in found.items() if all(_agree(x, y[port]) for x, y in zip(arrays, probes)))
        return next(((port, kind) for kind in kinds), None)

    @cached_property
    def univariate(self) -> bool:
        """Whether it is a density of each coordinate alone, which can then be integrated numerically."""
        shape, arguments = self.family.shape, self._factor.arguments
        if self.family.support.ndim or not shape:
            return not (shape or self._factor.ties_elements)
        density = self._factor.log_density(Variable("x", self.family, (self._batch,)), **arguments)
        return density.shape == shape and all(argument.shape in ((), shape) for argument in arguments.values())

    def coordinate_log_density(self, values: np.ndarray, arguments: Arguments) -> np.ndarray:
        """(k, m): a univariate log-density at values (k, m), with arguments (m, *their own shapes)."""
        plates = (Plate(values.shape[1], name="batch"),)
        x = Variable("x", families.Gaussian(), plates)
        given = {port: Variable(port, families.Gaussian(array.shape[1:]), plates) for port, array in arguments.items()}
        density = self._factor.log_density(x, **given)
        logs = evaluate(density, {x: values} | {given[port]: array[None] for port, array in arguments.items()})
        logs = along(logs, density.plates, plates)
        return np.broadcast_to(logs.sum(tuple(range(2, logs.ndim))) if logs.ndim > 2 else logs, values.shape)

    # Natural parameters

    def natural(self, arguments: Arguments, *statistics: str) -> dict[str, np.ndarray]:
        """Those of some statistics or of all, each (*batch, *the statistic's shape)."""
        assert self._coefficients is not None
        batch = max((x.ndim - len(self._factor.arguments[port].shape) for port, x in arguments.items()), default=0)
        natural = {}
        for name, terms in self._coefficients.items():
            if name in statistics or not statistics:
                shape = self.family.shape * 2 if name == "outer" else np.shape(self.family.neutral[name])
                parts = [self._value([term], axes, arguments) for term, axes in terms]
                total = sum(parts[1:], parts[0]) if parts else np.zeros(())
                total = total[(None,) * (batch + len(shape) - total.ndim) + (...,)]
                natural[name] = np.broadcast_to(total, total.shape[:batch] + shape)
        return natural

    @cached_property
    def _coefficients(self) -> dict[str, list[tuple[Term, Axes]]] | None:
        """The terms that multiply each statistic, with its axes; None if the density is not of that form."""
        family, plates = self.family, (self._batch,)
        if self._factor.ties_elements:
            return None
        try:
            terms = Expander().factor(FactorNode("", self._factor, plates, Variable("x", family, plates)), False)
        except (ModelError, DataError):
            return None
        found: dict[str, list[tuple[Term, Axes]]] = defaultdict(list)
        constants = defaultdict(float, {name: -weight for name, weight in family.base.items()})
        for term in (linked(term) for term in terms if not term.known):
            moment, *others = term.unknowns
            if others or not isinstance(moment, Moment) or any(self._is_opaque(x) for x in _atoms(term)):
                return None
            if len(term.atoms) == 1:  # added exactly, so that a base measure cancels
                constants[moment.statistic] += term.coefficient
            else:
                rest = Term(term.coefficient, tuple(atom for atom in term.atoms if atom is not moment))
                found[moment.statistic].append((rest, moment.own))
        for name in (name for name, constant in constants.items() if constant):
            found[name].append((Term(constants[name]), ()))
        is_gaussian = isinstance(family, families.Gaussian)
        if set(found) - {*family.neutral, *["outer"] * is_gaussian} or (is_gaussian and set(found) <= {"x"}):
            return None
        return {name: [] for name in family.neutral if name != "square"} | found

    def _is_opaque(self, atom: Any) -> bool:
        """A black box, or a look-up by an argument."""
        return bool(atom.layouts) if isinstance(atom, Function) else isinstance(atom, Link) and self._batch in atom.axes

    def _value(self, polynomial: Polynomial, keep: Axes, arguments: Arguments) -> np.ndarray:
        """(*batch, *keep), of length 1 where it does not vary."""
        parts = []
        for term in polynomial:
            labels: dict[Any, int] = {}
            operands: list[Any] = []
            for atom in term.atoms:
                own = [labels.setdefault(axis, len(labels)) for axis in atom.axes if axis is not self._batch]
                operands += [self._array(atom, arguments), [..., *own]]
            out: Any = [..., *(labels[axis] for axis in keep if axis in labels)]
            product = term.coefficient * (np.einsum(*operands, out) if operands else np.ones(()))
            parts.append(np.asarray(product)[(..., *(slice(None) if axis in labels else None for axis in keep))])
        return np.asarray(sum(parts[1:], parts[0])) if parts else np.zeros((1,) * len(keep))

    def _array(self, atom: Any, arguments: Arguments) -> np.ndarray:
        if isinstance(atom, Function):
            axes = tuple(axis for axis in atom.batch + atom.core if axis is not self._batch)
            return atom.rule.value(*(self._value(terms, axes, arguments) for terms in atom.inputs))
        if isinstance(atom, Link):
            return 1.0 * (atom.codes[..., None] == np.arange(atom.axes[-1].size))
        assert isinstance(atom, Table)
        if self._batch not in atom.axes:
            return atom.values
        if id(atom.values) in self._whole:
            return arguments[self._whole[id(atom.values)]]
        numbers = atom.values[0].astype(np.intp)
        port = [port for port, start in self._starts.items() if start <= numbers.min()][-1]
        array, shape = arguments[port], self._factor.arguments[port].shape
        return array.reshape(*array.shape[: array.ndim - len(shape)], -1)[..., numbers - self._starts[port]]

    # Which part an argument plays is found by putting numbers in

    def _probe(self, *changed: str) -> dict[str, np.ndarray]:
        """Valid arguments that are unlike each other, in a batch of one. Those `changed` take far other values."""
        probe = {}
        for port, argument in self._factor.arguments.items():
            domain, numbers = self._factor.ports[port].domain, argument.values[0]  # type: ignore[attr-defined]
            values = 0.2 + 0.6 * (numbers * (math.pi if port in changed else math.e) % 1)
            if domain.ndim == 2:
                values = 0.1 * (values + values.T) + len(values) * np.eye(len(values))
            elif domain.ndim == 1:
                values = values / values.sum(-1, keepdims=True)
            elif port in changed:
                values = next((x for x in (-37 * values, 37 * values) if np.all(domain.contains(x))), values)
            probe[port] = np.asarray(values)[None]
        return probe

    @np.errstate(all="ignore")
    def _mean_at(self, arguments: Arguments, port: str) -> np.ndarray:
        member: Any = self.family.belief(self.natural(arguments))
        if isinstance(self.family, families.Binomial):
            return expit(member.logits)
        is_vector = self._factor.ports[port].domain.ndim or isinstance(self.family, families.Multinomial)
        return member.probs if is_vector and hasattr(member, "probs") else member.mean

    def _moves(self, port: str, *statistics: str) -> bool:
        before, after = (self.natural(probe, *statistics) for probe in (self._probe(), self._probe(port)))
        return not all(_agree(before[name], after[name]) for name in before)


def _atoms(term: Term) -> Iterator[Any]:
    for atom in term.atoms:
        yield atom
        for polynomial in atom.inputs if isinstance(atom, Function) else ():
            yield from (inner for part in polynomial for inner in _atoms(part))


def _times(natural: np.ndarray, argument: np.ndarray) -> np.ndarray:
    fits = argument.shape[1:] in ((), natural.shape[1:])
    return natural * with_ndim(argument, natural.ndim) if fits else np.full(natural.shape, np.nan)


def _agree(found: np.ndarray, given: np.ndarray) -> bool:
    fits = given.shape[1:] in ((), found.shape[1:])
    return fits and bool(np.all(np.abs(found - with_ndim(given, found.ndim)) <= 1e-9 * np.abs(found).max()))
