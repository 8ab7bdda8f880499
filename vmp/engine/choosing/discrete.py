"""Joining the discrete variables that share factors in junction trees, where their cliques are affordable.

Where they are not, their factors get loopy belief propagation. Failing that, the variables are cut into the largest
blocks that are affordable, which is generalised mean-field (Xing, Jordan and Russell, 2003).
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from ...errors import about
from ...families.categorical import Discrete
from ...graph.expansion.axes import Axis, Lookup, looked_up_from
from ...graph.expansion.expand import Expander
from ...graph.expansion.polynomial import Function, Moment, Term
from ...graph.expressions import Choice, PlateSum, Previous
from ...graph.factor import VMP
from ...graph.factor_graph import FactorGraph
from ...graph.groups import CHAIN, DISCRETE, FACTORIZED, Group
from ...graph.nodes import FactorNode, Variable, sizes
from ...graph.plates import Plate
from ..qfactors.references import along
from ..qfactors.scopes import Nodes, states_of
from ..rules.slots import Slots, is_asked
from .barren import barren_variables

Members = tuple[Variable, ...]

# In entries of cliques, each of which takes a few nanoseconds. A tree that reads nothing latent is propagated once.
_ONCE, _EACH_SWEEP = 2**34, 2**18
_DEARER = 32  # any tree may be this many times as dear as a mean-field update of its variables
_MOST_ENTRIES = 2**27  # held at once: in one element's cliques, or in all the elements' tables
_MOST_SETS = 2**23  # of nodes that factors multiply, in one element
_MOST_FAILURES = 4  # of adding one variable to a block
_WIDE = "a junction tree would be too large"
LOOPY = "one junction tree would be too large"  # the reason of the groups that belief propagation serves
_COUNTED = "copies on a plate with counts cannot be joint with what lies off it"


class _Product(NamedTuple):
    """Discrete references that one term multiplies.

    Mean-field's `work` is for each point of their plates, and their table `varies` along those axes.
    """

    references: tuple[Moment, ...]
    work: int
    varies: frozenset[Axis]


def declared_nodes(graph: FactorGraph) -> Iterator[Group]:
    """`g.joint(v)` is joint across whichever plates of v the factors couple."""
    for group in (x for x in graph.groups.joints if x.kind == DISCRETE and len(x.variables) == 1):
        if across := _Chooser(graph, group.variables).joint(group.variables).across:
            yield replace(group, across=across, reason="g.joint names it")


def join_discrete(graph: FactorGraph, once: bool = False) -> Iterator[Group]:
    """Groups for the discrete variables that are coupled, which take in the declared joints and chains among them.

    `once` says that no other belief will change, so that a tree will not be propagated in every sweep.
    """
    latent = [x for x in graph.variables if isinstance(x.family, Discrete) and not x.complete and all(sizes(x.plates))]
    if latent:
        dropped, kinds = graph.dropped(), (None, CHAIN, DISCRETE)
        free = [x for x in latent if x not in dropped and graph.groups.kind_of(x) in kinds]
        yield from _Chooser(graph, free, once).groups()


def _learns_a_table(node: FactorNode) -> bool:
    """A lone number, such as a shared mean or noise, leaves the states no names to swap."""
    return not node.factor.undirected and any(
        x.full_shape and x.observed is None and not x.is_discrete for x in node.variables
    )


def _may_couple(node: FactorNode, free: Collection[Variable]) -> bool:
    """Expanding costs more than this look. A chain's own q already holds each step and the one before."""
    read = [variable for variable in node.variables if variable in free]
    return len(read) > 1 or any(
        isinstance(part, Choice | PlateSum)
        and not isinstance(part.children[-1], Previous)
        and any(inner is read[0] for inner in part.children[0].walk())
        for part in node.walk()
    )


def _is_transition(references: tuple[Moment, ...]) -> bool:
    """Whether they are one step of a chain and the step before."""
    time, (a, b, *more) = references[0].variable.plates[-1], [moment.element for moment in references]
    follows = (x[-1] == Lookup(time.previous, y[-1:], time.size) for x, y in ((a, b), (b, a)))
    return not more and a[:-1] == b[:-1] and any(follows)


class _Chooser:
    """Works on units: single variables, and the declared joints, which cannot be cut."""

    def __init__(self, graph: FactorGraph, free: Iterable[Variable], once: bool = False) -> None:
        self._graph, self._dropped, self._once = graph, graph.dropped(), once
        self._order = {variable: position for position, variable in enumerate(free)}
        self._unit = {x: group.variables if (group := graph.groups.of(x)) else (x,) for x in self._order}
        self._products: list[_Product] = []
        self._of: dict[Variable, list[int]] = defaultdict(list)  # the numbers of the products that read each
        self._inside: set[Variable] = set()  # those that a function with no closed form reads
        self._expander = Expander(self._dropped, graph.groups.scales, together=lambda variable: None)
        nodes = dict.fromkeys(node for variable in self._order for node in graph.factors_of(variable))
        coupling = dict.fromkeys(node for node in nodes if _may_couple(node, self._order))
        self._coupling = {x: not (once and x.factor.expands) and is_asked(x, graph) for x in coupling}  # whether by BP
        for node in (node for node in coupling if not self._coupling[node]):
            self._note(node)
        for node in dict.fromkeys(node for variable in list(self._of) for node in graph.factors_of(variable)):
            if node not in coupling:
                self._note(node)

    def _note(self, node: FactorNode) -> None:
        with about(node.name):
            terms = self._expander.factor(node, self._graph.is_childless(node))
        found: dict[frozenset[Moment], _Product] = {}
        for term in terms:
            functions = Term(1.0, tuple(atom for atom in term.atoms if isinstance(atom, Function)))
            self._inside.update(moment.variable for moment in functions.moments())
            references = tuple(x for x in term.atoms if isinstance(x, Moment) and x.variable in self._order)
            if len(references) > 1:
                states = {moment.axes[-1] for moment in references}
                work = max(math.prod(axis.size for axis in states.intersection(x.axes)) for x in term.atoms)
                others = (x for x in term.atoms if not any(x is moment for moment in references))
                varies = frozenset(looked_up_from(axis for atom in others for axis in atom.axes))
                if like := found.get(key := frozenset(references)):
                    work, varies = max(work, like.work), varies | like.varies
                found[key] = _Product(references, work, varies)
        for product in found.values():
            for variable in dict.fromkeys(moment.variable for moment in product.references):
                self._of[variable].append(len(self._products))
            self._products.append(product)

    def groups(self) -> Iterator[Group]:
        free = [x for x in self._order if x in self._of and self._inside.isdisjoint(self._unit[x])]
        barren: set[Variable] | None = None
        for members in self._components(free):
            if not self._adds_to_declared(members):
                continue
            if (obstacle := self._obstacle(members)) is None:
                yield self._group(members)
                continue
            if obstacle == _WIDE and self._suits_propagation(members):
                yield Group(FACTORIZED, members, reason=LOOPY)
                continue
            barren = set(barren_variables(self._graph)) if barren is None else barren
            apart: dict[Variable, None] = dict.fromkeys(members)
            for block in self._blocks(sorted(members, key=barren.__contains__)):
                for part in filter(self._adds_to_declared, self._components(block)):
                    group = self._group(part)
                    yield replace(group, reason=f"{group.reason}, and with more, {obstacle}")
                    for member in part:
                        apart.pop(member, None)
            declared = dict.fromkeys(map(self._graph.groups.of, apart))
            yield from (replace(x, reason=f"with more, {obstacle}") for x in declared if x is not None)
            if alone := tuple(x for x in apart if self._graph.groups.of(x) is None):
                yield Group(FACTORIZED, alone, reason=obstacle)

    def _suits_propagation(self, members: Members) -> bool:
        """Whether belief propagation can take every coupling among them cheaply.

        Chains keep their own exact q. So do learned tables, whose starts and moves are judged by the ELBO.
        """
        graph = self._graph
        nodes = [x for x in dict.fromkeys(x for v in members for x in graph.factors_of(v)) if x in self._coupling]
        if VMP in (graph.rule, *(x.factor.message_rule for x in nodes)) or any(map(graph.groups.of, members)):
            return False
        return all(
            not (x.obstacle() or (x.learned and _learns_a_table(x.node))) and x.is_cheap()
            for x in (Slots(node, graph) for node in nodes)
            if len(x.gates) > 1 or x.obstacle() != Slots.UNCOUPLED
        )

    def _group(self, members: Members) -> Group:
        return replace(
            self.joint(members), reason="they share factors" if members[1:] else "its elements share factors"
        )

    def _components(self, variables: Iterable[Variable]) -> Iterator[Members]:
        left = dict.fromkeys(chain.from_iterable(self._unit[variable] for variable in variables))
        for seed in (variable for variable in list(left) if variable in left):
            grown = [seed]
            del left[seed]
            for member in grown:  # which grows
                near = (x.variable for number in self._of[member] for x in self._products[number].references)
                for other in (other for other in chain(self._unit[member], near) if other in left):
                    del left[other]
                    grown.append(other)
            yield tuple(sorted(grown, key=self._order.__getitem__))

    def _within(self, members: Members) -> Iterator[_Product]:
        """The products, with their references to these variables alone."""
        inside = set(members)
        for number in dict.fromkeys(number for member in members for number in self._of[member]):
            product = self._products[number]
            if len(references := tuple(x for x in product.references if x.variable in inside)) > 1:
                yield product._replace(references=references)

    def joint(self, members: Members) -> Group:
        """Joint across the plates that all members share and along which a factor couples different elements."""
        shared, apart = Group(DISCRETE, members).shared, set[Plate]()
        for references, *_ in self._within(members) if shared else ():
            elements = zip(shared, *(along(moment, shared) for moment in references))
            apart.update(plate for plate, *axes in elements if len(set(axes)) > 1)
        apart.update(member.plates[-1] for member in members if member in self._graph.groups.chains)
        return Group(DISCRETE, members, tuple(plate for plate in shared if plate in apart))

    def _adds_to_declared(self, members: Members) -> bool:
        """Whether a tree over them would keep anything that their q does not keep already."""
        declared = self._graph.groups.of(members[0])
        if len(members) > len(self._unit[members[0]]):
            return True
        if declared is None:
            return any(self._within(members))
        if declared.kind == CHAIN:
            return not all(_is_transition(product.references) for product in self._within(members))
        times = (member.plates[-1] for member in members if member in self._graph.groups.chains)
        return not set(self.joint(members).across) <= {*declared.across, *times}

    # What it costs

    def _obstacle(self, members: Members, is_block: bool = False) -> str | None:
        """Why one tree over them cannot be had cheaply, if it cannot."""
        from ...kernels.junction_tree.elimination import adjacency, eliminate

        nodes = Nodes(sorted(members, key=self._order.__getitem__), self.joint(members).shared)
        if any(plate.counts is not None for rest in nodes.rest.values() for plate in rest):
            return _COUNTED
        rows, products = math.prod(sizes(nodes.shared)), list(self._within(members))
        work = stored = sum(count * states_of(member) for member, count in nodes.counts.items())
        stored, sets = stored * rows, nodes.count
        for references, each, varies in products:
            points = math.prod(axis.size for axis in nodes.grid(references))
            table = math.prod(states_of(moment.variable) for moment in references)
            by_row = any(x in varies for x in looked_up_from(along(references[0], nodes.shared)))
            sets, work = sets + points, work + points * min(each, table)
            stored += points * table * (rows if by_row else 1)
        if sets > _MOST_SETS or stored > _MOST_ENTRIES:
            return _WIDE
        budget = _EACH_SWEEP if is_block or (not self._once and self._reads_others(members)) else _ONCE
        graph = adjacency([nodes.read(product.references) for product in products], nodes.count)
        limit = min(max(budget / rows, _DEARER * work), _MOST_ENTRIES)
        return _WIDE if eliminate(graph, nodes.states, limit) is None else None

    def _reads_others(self, members: Members) -> bool:
        inside, nodes = set(members), dict.fromkeys(node for x in members for node in self._graph.factors_of(x))
        return any(not (x in inside or x.complete or x in self._dropped) for node in nodes for x in node.variables)

    def _blocks(self, members: list[Variable]) -> Iterator[Members]:
        """Runs of units, each as long as can be paid for. The steps double and halve, so that the search is short."""
        units = list(dict.fromkeys(self._unit[member] for member in members))
        wide = {x for x in units if any(self._within(x)) and (len(units) == 1 or self._obstacle(x, is_block=True))}
        if 2 * _width(chain.from_iterable(wide)) > _width(members):
            return  # such as the rim of a large grid, which is not worth a tree
        waiting = [unit for unit in reversed(units) if unit not in wide]
        while waiting:
            block, step, passed = waiting.pop(), 1, list[Members]()
            while waiting and len(passed) < _MOST_FAILURES:
                more = tuple(chain.from_iterable(waiting[-step:]))
                if self._obstacle(block + more, is_block=True) is None:
                    del waiting[-step:]
                    block, step = block + more, 2 * step
                elif step > 1:
                    step = (min(step, len(waiting)) + 1) // 2
                else:
                    passed.append(waiting.pop())
            waiting += reversed(passed)
            yield block


def _width(members: Iterable[Variable]) -> int:
    return sum(math.prod(member.full_shape) for member in members)
