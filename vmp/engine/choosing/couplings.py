"""Reading from the factors' terms which Gaussians are added together, and which multiply each other."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cache
from itertools import combinations
from typing import NamedTuple

from ...errors import about
from ...families import Gaussian
from ...families.categorical import Discrete
from ...graph.expansion.expand import Expander
from ...graph.expansion.polynomial import Function, Moment, Polynomial, Term
from ...graph.expressions import Indexed, PlateSum, Previous
from ...graph.factor import VMP
from ...graph.factor_graph import FactorGraph
from ...graph.nodes import FactorNode, Variable, sizes
from ..terms import nested


class Coupling(NamedTuple):
    """Two references that one term multiplies: an off-diagonal block of their joint precision.

    It is `weak` if keeping it would gain little, or would hold a mixture's rows to their components.
    It is `by_ep` if its factor is sure to take expectation propagation.
    """

    a: Moment
    b: Moment
    weak: bool
    by_ep: bool


# The parts of a term of a degree over 2, each with its variables and its degree in them. No q may hold more than 2.
Conflict = list[tuple[frozenset[Variable], int]]


class Couplings:
    """What the factors of some latent Gaussians say about them. `entries` is the size of the largest such factor."""

    def __init__(self, graph: FactorGraph, gaussians: Collection[Variable]) -> None:
        self._graph, self._gaussians = graph, gaussians
        self._expander = Expander(graph.dropped(), graph.groups.scales, together=lambda variable: None)
        self._is_symmetric = cache(self._has_symmetric_prior)
        self.pairs: dict[tuple[Variable, Variable], list[Coupling]] = defaultdict(list)
        self.conflicts: dict[Variable, list[Conflict]] = defaultdict(list)
        self.entries = 0
        self._seen: set[object] = set()
        for node in dict.fromkeys(node for variable in gaussians for node in graph.factors_of(variable)):
            self.entries = max(self.entries, math.prod(sizes(node.plates)))
            if self._may_couple(node):
                for term in nested(self._terms(node)):
                    self._note_pairs(term, node)
                    self._note_conflict(term)

    def _terms(self, node: FactorNode) -> Polynomial:
        with about(node.name):
            return self._expander.factor(node, self._graph.is_childless(node))

    def _may_couple(self, node: FactorNode) -> bool:
        """Expanding costs more than this look. A chain's own q already holds each step and the one before."""
        parts = node.walk()
        references = sum(part in self._gaussians for part in (*parts, node.out) if isinstance(part, Variable))
        if node.out in self._graph.groups.chains:
            references -= sum(type(x) is Indexed and x.children[0] is node.out and _is_previous(x) for x in parts)
        return references > 1 or node.factor.ties_elements or any(isinstance(part, PlateSum) for part in parts)

    def _note_pairs(self, term: Term, node: FactorNode) -> None:
        moments = [atom for atom in term.atoms if isinstance(atom, Moment)]
        linear = [x for x in moments if x.statistic == "x" and isinstance(x.variable.family, Gaussian)]
        gates = [x.variable for x in moments if isinstance(x.variable.family, Discrete) and x.variable.plates]
        by_ep = node.factor.message_rule not in (None, VMP) or bool(node.factor.needs_ep())
        for a, b in combinations([x for x in linear if x.variable in self._gaussians], 2):
            # A coefficient that is as likely to be negative as positive averages out over the rows.
            averaged = any(self._is_symmetric(x.variable, node) for x in linear if x is not a and x is not b)
            weak = averaged or any(_is_local(a, gate) != _is_local(b, gate) for gate in gates)
            if (key := (frozenset([(a.variable, a.element), (b.variable, b.element)]), weak)) not in self._seen:
                self._seen.add(key)
                self.pairs[a.variable, b.variable].append(Coupling(a, b, weak, by_ep))

    def _has_symmetric_prior(self, variable: Variable, child: FactorNode) -> bool:
        """Whether its prior is the same if its sign changes, and nothing but `child` says otherwise."""
        densities = self._graph.densities(variable)
        if variable.observed is not None or not set(self._graph.factors_of(variable)) <= {*densities, child}:
            return False
        terms = (term for node in densities for term in self._terms(node))
        return not any(sum(x.variable is variable and x.statistic == "x" for x in term.moments()) % 2 for term in terms)

    def _note_conflict(self, term: Term) -> None:
        parts = ((frozenset(x for x in read if x in self._gaussians), degree) for read, degree in _degrees(term))
        conflict = [part for part in parts if part[0]]
        if sum(degree for _, degree in conflict) > 2 and (key := tuple(conflict)) not in self._seen:
            self._seen.add(key)
            for variable in frozenset().union(*(variables for variables, _ in conflict)):
                self.conflicts[variable].append(conflict)


def _is_previous(step: Indexed) -> bool:
    return isinstance(step.children[1], Previous)


def _is_local(moment: Moment, gate: Variable) -> bool:
    return set(gate.plates) <= set(moment.variable.plates)


def _degrees(term: Term) -> Iterator[tuple[list[Variable], int]]:
    """A function counts as a square, and so does each set of a black box's inputs that is drawn apart."""
    for atom in term.atoms:
        if isinstance(atom, Moment):
            yield [atom.variable], 1 if atom.statistic == "x" else 2
        elif isinstance(atom, Function):
            drawn: dict[int, list[Variable]] = defaultdict(list)
            for position, polynomial in enumerate(atom.inputs):
                read = (moment.variable for inner in polynomial for moment in inner.moments())
                drawn[atom.layouts[position].group if atom.layouts else 0] += read
            yield from ((variables, 2) for variables in drawn.values())
