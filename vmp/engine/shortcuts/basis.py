"""Changing the basis of a hidden vector chain, together with everything that is written in that basis.

A state x can become R x, its loadings C inv(R) and its dynamics R A inv(R), and the likelihood stays as it was.
Only priors and entropies tell the bases apart, so coordinate ascent crawls along R. This takes one Newton step
on the ELBO in R = expm(E). Each axis that is written in the basis has a sign: +1 if R acts on it, and -1 if
inv(R') does.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property, partial
from itertools import combinations
from typing import Any

import numpy as np
from scipy.linalg import expm

from ...families import Gaussian, Wishart
from ...graph.expansion.axes import Axis
from ...graph.expansion.polynomial import Function, Moment, Polynomial, Table, Term
from ...graph.expressions import Add, Expression, Indexed, PlateSum, Product
from ...graph.factor import traits_of
from ...graph.factor_graph import FactorGraph
from ...graph.nodes import Variable, sizes
from .. import terms
from ..core import Core, State
from ..program import Program
from ..qfactors.base import Messages

Slot = tuple[Expression, int]  # one axis of a value
_LARGEST = 24  # dimensions; the Hessian has the fourth power of this in entries
_REACH = 1.0  # the longest step, as the spectral norm of E
_FLAT = 1e-4  # nats; a turn that can gain no more than this would go on for ever, and is not made


def _ties(graph: FactorGraph) -> Iterator[tuple[Slot, Slot, int]]:
    """Axes that are in the same basis (+1), or that are contracted with each other (-1)."""
    for node in graph.factors:
        if node.out is not None and isinstance(node.out.family, Gaussian):
            traits = traits_of(node)
            for port, argument in node.factor.arguments.items():
                if argument.shape == node.out.shape and port == (traits.mean or "mean"):
                    yield from (((node.out, i), (argument, i), 1) for i in range(len(argument.shape)))
                elif argument.shape == node.out.shape * 2 and port == traits.precision:
                    yield from (((node.out, 0), (argument, i), -1) for i in range(len(argument.shape)))
        for part in node.walk():
            if isinstance(part, Product):
                places = defaultdict(list)
                for owner, subscripts in zip((part, *part.children), (part.out, *part.subscripts)):
                    for i, subscript in enumerate(subscripts):
                        places[subscript].append((owner, i))
                for subscript, (first, *others) in places.items():
                    yield from ((first, other, 1 if subscript in part.out else -1) for other in others)
            elif isinstance(part, Add | Indexed | PlateSum):
                for child in part.children:
                    yield from (((part, i), (child, i), 1) for i in range(len(child.shape)))


def _signs(graph: FactorGraph, state: Variable) -> dict[Variable, list[int]]:
    """For each variable with an axis in the state's basis, the sign of every axis: 0 if it is in another."""
    linked: dict[Slot, list[tuple[Slot, int]]] = defaultdict(list)
    for a, b, sign in _ties(graph):
        linked[a].append((b, sign))
        linked[b].append((a, sign))
    found: dict[Slot, int] = {(state, 0): 1}
    waiting = list(found)
    while waiting:
        slot = waiting.pop()
        for other, sign in linked[slot]:
            if other not in found:
                found[other] = found[slot] * sign
                waiting.append(other)
    variables = dict.fromkeys(owner for owner, _ in found if isinstance(owner, Variable))
    return {v: [found.get((v, i), 0) for i in range(len(v.shape))] for v in variables}


def _can_turn(program: Program, variable: Variable, signs: list[int]) -> bool:
    qfactor = program.qfactor_of.get(variable)
    if qfactor is not None and (variable, "shock") in qfactor.inboxes:  # its known transitions fix the basis
        return False
    if variable.observed is not None or qfactor is None or not (qfactor.elementwise or qfactor.time is not None):
        return False
    return signs[0] == signs[1] if isinstance(variable.family, Wishart) else (variable, "outer") in qfactor.inboxes


def _about_zero(program: Program, variables: Collection[Variable]) -> Program:
    """A compilation in which these variables have no origins: it is their values that turn, not their deviations."""
    origins = {variable: origin for variable, origin in program.origins.items() if variable not in variables}
    return program if len(origins) == len(program.origins) else Program(program.graph, origins, collapse=False)


def basis_changes(program: Program) -> Iterator["BasisChange"]:
    """One for each vector chain that something learned is multiplied with."""
    done: set[Variable] = set()
    for state in program.graph.groups.chains:
        if isinstance(state.family, Gaussian) and len(state.shape) == 1 and state not in done:
            signs = {v: own for v, own in _signs(program.graph, state).items() if _can_turn(program, v, own)}
            done.update(signs)
            if state in signs and len(signs) > 1 and state.shape[0] <= _LARGEST:
                change = program.planner.once(("basis", state), partial(BasisChange, program, signs, state.shape[0]))
                if change.is_polynomial:
                    yield change


class BasisChange:
    def __init__(self, program: Program, signs: dict[Variable, list[int]], size: int) -> None:
        program = _about_zero(program, signs)
        self._program, self._signs, self._size, self._eye = program, signs, size, np.eye(size)
        self._axes = tuple(Axis(size) for _ in range(4))
        nodes = dict.fromkeys(node for variable in signs for node in program.graph.factors_of(variable))
        self._terms = [term for node in nodes for term in terms.counted(program.element_terms(node), node.plates)]
        self.is_polynomial = all(map(self._is_plain, self._terms))
        self._turned = [v for v in signs if v not in program.graph.groups.chains]
        # A learned prior on a turned variable, such as the relevance of each dimension, moves with it.
        parents = (parent for v in self._turned for node in program.graph.densities(v) for parent in node.parents)
        self._priors = [p for p in dict.fromkeys(parents) if p in program.qfactor_of and p not in signs]

    def _is_plain(self, term: Term) -> bool:
        inside = (m for atom in term.atoms if isinstance(atom, Function) for m in Term(1.0, (atom,)).moments())
        picked = (m for m in term.moments() if any(type(axis) is not Axis for axis in m.own))
        return not any(moment.variable in self._signs for moment in (*inside, *picked))

    # The ELBO's derivatives in E

    def _places(self, term: Term) -> list[tuple[int, int, int]]:
        """Where R enters a term: the atom, its axis, and the sign. An axis on which R meets its inverse is left out."""
        by_axis = defaultdict(list)
        for i, atom in enumerate(term.atoms):
            signs = self._signs.get(atom.variable) if isinstance(atom, Moment) else None
            first = len(atom.element) if isinstance(atom, Moment) else 0
            for j, axis in enumerate(atom.axes):
                by_axis[axis].append((i, j, signs[(j - first) % len(signs)] if signs and j >= first else 0))
        moving = (found for found in by_axis.values() if sorted(sign for *_, sign in found) != [-1, 1])
        return [place for found in moving for place in found if place[2]]

    def _opened(self, term: Term, *places: tuple[int, int, int]) -> Term:
        """The derivative by the matrix at each place, with the axes of E: (p, q) for the first and then (r, s)."""
        atoms: list[Any] = list(term.atoms)
        for (i, j, sign), pair in zip(places, (self._axes[:2], self._axes[2:])):
            (outside, inside), axes = pair[::sign], atoms[i].axes
            atoms[i] = atoms[i]._replace(axes=(*axes[:j], inside, *axes[j + 1 :]))
            atoms.append(Table(self._eye, (axes[j], outside)))
        return Term(term.coefficient * math.prod(sign for *_, sign in places), tuple(atoms))

    def _unsquared(self, term: Term) -> Term:
        atoms = (
            Moment(x.variable, "outer", x.axes + x.own)
            if isinstance(x, Moment) and x.variable in self._signs and x.statistic == "square"
            else x
            for x in term.atoms
        )
        return Term(term.coefficient, tuple(atoms))

    @cached_property
    def _derivatives(self) -> list[Any]:
        """Tensors for the slopes through R and through its inverse, the cross terms, and the weight of log det R."""
        slopes: dict[int, Polynomial] = {1: [], -1: []}
        crossed, volume = [], [Term(sum(self._volume(variable) for variable in self._signs))]
        for term in map(self._unsquared, self._terms):
            places = self._places(term)
            for place in places:
                slopes[place[2]].append(self._opened(term, place))
            crossed += [self._opened(term, *pair) for pair in combinations(places, 2)]
            for i, atom in enumerate(term.atoms):
                if isinstance(atom, Moment) and atom.variable in self._signs and atom.statistic == "logdet":
                    shift = np.full([axis.size for axis in atom.axes], 2.0 * self._signs[atom.variable][0])
                    volume.append(term.without(i).times(Table(shift, atom.axes)))
        parts = zip((slopes[1], slopes[-1], crossed, volume), (2, 2, 4, 0))
        return [self._program.tensor(self._program.prepare(part), self._axes[:count]).tensor for part, count in parts]

    def _volume(self, variable: Variable) -> float:
        """The weight of log det R in a variable's entropy."""
        signs, qfactor = self._signs[variable], self._program.qfactor_of[variable]
        elements = qfactor.total(np.ones(1)) * math.prod(sizes(variable.plates[len(qfactor.plates) :]))
        if isinstance(variable.family, Wishart):
            return elements * signs[0] * (self._size + 1)
        return elements * sum(signs) * math.prod(variable.shape) / self._size

    def _step(self) -> np.ndarray:
        size, eye = self._size, self._eye
        forward, backward, crossed, volume = (tensor.get() for tensor in self._derivatives)
        gradient = (forward + backward + volume * eye).ravel()
        # Both expm(E) and its inverse have the second-order term E E / 2.
        second = (crossed + 0.5 * np.einsum("ps,qr->pqrs", (forward - backward) + 0 * eye, eye)).reshape(size**2, -1)
        curvatures, directions = np.linalg.eigh(second + second.T)
        slopes = gradient @ directions
        stiffness = np.maximum(np.abs(curvatures), np.abs(slopes) / (_REACH * size**0.5))
        step = (directions @ (slopes / np.where(stiffness > _FLAT, stiffness, np.inf))).reshape(size, size)
        return step * (_REACH / max(float(np.linalg.norm(step, 2)), _REACH))

    # Taking the step

    def _turned_natural(self, variable: Variable, matrices: dict[int, np.ndarray]) -> Messages:
        qfactor, signs = self._program.qfactor_of[variable], self._signs[variable]
        natural = qfactor.natural(qfactor.belief)
        for key, array in natural.items():
            for axis in range(len(variable.plates), array.ndim):
                if sign := signs[(axis - len(variable.plates)) % len(signs)]:
                    array = (array.swapaxes(axis, -1) @ matrices[sign]).swapaxes(axis, -1)
            natural[key] = array
        return natural

    def apply(self, engine: Core, before: State) -> None:
        """Turns all but the chains, which follow in their next update."""
        if self._program is not engine.program:
            self._program.adopt(engine.program)
        step = self._step()
        matrices = {1: expm(-step), -1: expm(step).T}  # natural parameters turn against their values
        for variable in self._turned:
            qfactor = engine.program.qfactor_of[variable]
            belief = qfactor.propose(self._turned_natural(variable, matrices))
            origin = engine.program.origins.get(variable)
            engine.assign(qfactor, belief if origin is None else qfactor.shifted(belief, variable, -origin))
        for parent in self._priors:
            engine.assign(*engine.trusted(parent))
