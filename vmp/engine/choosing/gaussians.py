"""Joining the Gaussians that factors add together, where the fill of their Cholesky factor is affordable.

Where it is not, the small variables stay joint with one large grouping and the others are apart, which is partially
factorised inference (Goplerud, Papaspiliopoulos and Zanella, 2025).
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from ...families import Gaussian
from ...families.categorical import Discrete
from ...graph.expansion.axes import Lookup, flat_positions, looked_up_from
from ...graph.expansion.polynomial import Moment
from ...graph.factor_graph import FactorGraph
from ...graph.groups import CHAIN, FACTORIZED, GAUSSIAN, Group
from ...graph.nodes import Variable, sizes
from ...graph.plates import Plate
from ...kernels.precision.bordered import bordered_work
from ...kernels.precision.crossed import crossed_work
from ...kernels.precision.patterns import ENTRY_WORK, dense_work, sparse_work
from ..qfactors.crossed_gaussian import hubs_if_crossed
from ..qfactors.joint_state_space import one_state, stray_chain
from ..qfactors.joint_with_gaps import is_leaf_with_gaps
from ..qfactors.references import along
from ..qfactors.transitions import TOO_STIFF_TO_JOIN, is_stiff
from .couplings import Coupling, Couplings

Members = tuple[Variable, ...]

# The work that one update may take, in about nanoseconds: a fixed part, and one for each entry of the largest factor.
# A model with one optimum takes a few sweeps once it is joint. One with products or gates takes hundreds.
# Elements that only EP's messages tie together lose little by staying apart.
_BUDGET = {"few sweeps": (2e8, 500), "many sweeps": (3e6, 20), "by EP": (1e7, 100)}
_MOST_BY_EP = 2000  # coordinates; the ordering of more would take longer than the fit
_MOST_TRIALS = 16  # of adding one variable to a group that is too dear as a whole
_ADDED = "factors add them together"
_ELEMENTS = "factors add its elements together"
_STIFF = "its steps have too little noise to be joint with other Gaussians"
_DEAR = "joining more would need too dense a precision matrix"


def declared_elements(graph: FactorGraph) -> Iterator[Group]:
    """`g.joint(v)` is joint across whichever plates of v the factors couple."""
    for group in graph.groups.joints:
        if group.kind == GAUSSIAN and len(group.variables) == 1:
            pairs = Couplings(graph, group.variables).pairs.values()
            if across := _across(group.variables, [x for couplings in pairs for x in couplings]):
                yield replace(group, across=across, reason="g.joint names it")


def join_gaussians(graph: FactorGraph) -> Iterator[Group]:
    """Groups for the Gaussians that are coupled, which take in the declared joints and chains among them."""
    free = dict.fromkeys(variable for variable in graph.variables if _can_join(variable, graph))
    declared = graph.groups.of(next(iter(free))) if free else None
    if declared and declared.kind == GAUSSIAN and not declared.shared and free.keys() <= set(declared.variables):
        return  # all are joint already
    stiff = [x for x in free if graph.groups.kind_of(x) == CHAIN and is_stiff(x, graph, TOO_STIFF_TO_JOIN)]
    for chain in stiff:
        if any(x in free and x is not chain for node in graph.factors_of(chain) for x in node.variables):
            yield Group(CHAIN, (chain,), reason=_STIFF)
    free = dict.fromkeys(x for x in free if x not in stiff)
    couplings = Couplings(graph, free)
    # A covariate with gaps is multiplied by its coefficient, which it must not part from the other coefficients.
    if multiplied := {
        x for x in free if x.missing is not None and couplings.conflicts[x] and not _is_declared(x, graph)
    }:
        free = dict.fromkeys(x for x in free if x not in multiplied)
        couplings = Couplings(graph, free)
    if couplings.pairs:
        yield from _Chooser(graph, free, couplings).groups()


def _is_declared(variable: Variable, graph: FactorGraph) -> bool:
    return graph.groups.kind_of(variable) == GAUSSIAN


def _can_join(variable: Variable, graph: FactorGraph) -> bool:
    if not isinstance(variable.family, Gaussian) or variable.complete or is_leaf_with_gaps(variable, graph):
        return False
    return graph.groups.kind_of(variable) in (None, CHAIN, GAUSSIAN) and all(sizes(variable.plates))


def _across(members: Members, couplings: Iterable[Coupling]) -> tuple[Plate, ...]:
    """The plates that all members share, along which a factor couples two different elements."""
    shared = Group(GAUSSIAN, members).shared
    apart = {p for a, b, *_ in couplings for p, x, y in zip(shared, along(a, shared), along(b, shared)) if x != y}
    return tuple(plate for plate in shared if plate in apart and plate.counts is None)


def _are_neighbours(a: Moment, b: Moment) -> bool:
    """Whether two references to variables on a chain's plates are of one step, or of a step and the one before."""
    time, (*left, x), (*right, y) = a.variable.plates[-1], a.element, b.element
    before = Lookup(time.previous, (time,), time.size)
    return left == right and (x == y or all(step in (time, before) for step in (x, y)))


def _width(members: Iterable[Variable]) -> int:
    return sum(math.prod(member.full_shape) for member in members)


class _Chooser:
    """Works on units: single variables, and the declared joints, which cannot be cut."""

    def __init__(self, graph: FactorGraph, free: Iterable[Variable], couplings: Couplings) -> None:
        self._graph, self._couplings = graph, couplings
        self._order = {variable: position for position, variable in enumerate(free)}
        self._unit = {x: group.variables if (group := graph.groups.of(x)) else (x,) for x in free}
        self._of: dict[Variable, list[Coupling]] = defaultdict(list)  # each is listed once, under its first variable
        self._near: dict[Variable, dict[Variable, None]] = defaultdict(dict)
        for (a, b), found in couplings.pairs.items():
            self._of[a] += found
            if not all(coupling.weak for coupling in found):
                self._near[a][b] = self._near[b][a] = None
        gated = any(isinstance(x.family, Discrete) and not x.complete for x in graph.variables)
        self._by_ep = len(self._order) == 1 and all(x.by_ep for x in self._within(tuple(self._order)))
        usual = "by EP" if self._by_ep else "few sweeps"
        fixed, each = _BUDGET["many sweeps" if gated or couplings.conflicts else usual]
        self._budget = fixed + each * couplings.entries
        self._is_affordable = cache(self._costs_little)

    def groups(self) -> Iterator[Group]:
        waiting = [(members, False) for members in self._components(self._order)]
        for members, was_cut in waiting:  # which grows
            if not was_cut and members == self._unit[members[0]] and not self._joint(members).across:
                continue  # there is nothing to add to it
            kept = members if self._is_affordable(members) else self._cheap_part(members)
            if rest := dict.fromkeys(x for x in members if x not in kept):
                waiting += [(part, True) for part in self._components(rest)]
            yield from self._group(kept, was_cut or bool(rest))

    def _group(self, members: Members, was_cut: bool) -> Iterator[Group]:
        group, declared = self._joint(members), self._graph.groups.of(members[0])
        is_one_unit = len(members) == len(self._unit[members[0]])
        if is_one_unit and not self._is_affordable(members):
            group, was_cut = replace(group, across=()), True
        chains = {member.plates[-1] for member in members if member in self._graph.groups.chains}
        if any(x.by_ep for x in self._within(members)):  # which may tie any two steps
            chains = set()
        if not is_one_unit or set(group.across) - chains - set(declared.across if declared else ()):
            reason = _ADDED if len(members) > 1 else _ELEMENTS
            yield replace(group, reason=f"{reason}, and {_DEAR}" if was_cut else reason)
        elif was_cut:
            yield replace(declared, reason=_DEAR) if declared else Group(FACTORIZED, members, reason=_DEAR)

    def _within(self, members: Members) -> list[Coupling]:
        inside = set(members)
        return [x for member in members for x in self._of[member] if x.b.variable in inside]

    def _joint(self, members: Members) -> Group:
        return Group(GAUSSIAN, members, _across(members, (x for x in self._within(members) if not x.weak)))

    # What can be joined at all

    def _components(self, variables: Iterable[Variable]) -> Iterator[Members]:
        """Connected sets, each grown breadth first from its smallest unit for as long as it stays quadratic."""
        left = dict.fromkeys(sorted(variables, key=lambda x: _width(self._unit[x])))
        for seed in list(left):
            grown = list(self._unit[seed]) if seed in left else []
            inside = set(grown)
            for member in grown:  # which grows
                del left[member]
                for other in self._near[member]:
                    if other in left and other not in inside and self._fits(self._unit[other], inside, seed):
                        grown += self._unit[other]
                        inside.update(self._unit[other])
            if grown:
                yield tuple(sorted(grown, key=self._order.__getitem__))

    def _fits(self, unit: Members, inside: set[Variable], like: Variable) -> bool:
        """Copies of a counted plate's element cannot be joint with anything that lies off that plate."""
        own, others = ({plate for plate in x.plates if plate.counts is not None} for x in (unit[0], like))
        return own == others and all(
            sum(degree for read, degree in conflict if any(x in inside or x in unit for x in read)) <= 2
            for member in unit
            for conflict in self._couplings.conflicts[member]
        )

    # What it costs

    def _cheap_part(self, members: Members) -> Members:
        """The small units, and then as many larger ones as can be paid for."""
        units = sorted(dict.fromkeys(self._unit[member] for member in members), key=_width)
        kept, failures = units[0], 0
        for unit in units[1:]:
            if failures < _MOST_TRIALS and self._is_affordable(kept + unit):
                kept += unit
            else:
                failures += 1
        return tuple(sorted(kept, key=self._order.__getitem__))

    def _costs_little(self, members: Members) -> bool:
        group = self._joint(members)
        times = {member.plates[-1] for member in members if member in self._graph.groups.chains}
        shared = tuple(plate for plate in group.shared if plate not in times)
        budget = self._budget / math.prod(sizes(shared))
        if state := one_state(members, self._graph):
            size, length = sum(math.prod(x.shape) for x in state), math.prod(sizes(state[0].plates))
            border = (_width(members) - size * length) // (copies := math.prod(sizes(shared)))
            banded = all(
                _are_neighbours(a, b) for a, b, *_ in self._within(members) if {a.variable, b.variable} <= {*state}
            )
            work = bordered_work(length // copies, size, border)
            return banded and stray_chain(members, self._graph) is None and work <= budget
        rest = {member: tuple(plate for plate in member.plates if plate not in shared) for member in members}
        counts = {member: math.prod(sizes(plates)) for member, plates in rest.items()}
        widths = {member: math.prod(member.shape) for member in members}
        total = sum(counts[member] * widths[member] for member in members)
        if dense_work(total) + ENTRY_WORK * total**2 <= budget:
            return True
        if self._by_ep and total > _MOST_BY_EP:
            return False
        # If the largest member's elements meet only the other members, eliminating them first causes no fill.
        largest, couplings = max(members, key=lambda x: counts[x] * widths[x]), self._within(members)
        others = total - counts[largest] * widths[largest]
        own = widths[largest] * (1 + (largest in self._graph.groups.chains))
        arrow = (total - others) * (own + others) * (ENTRY_WORK + 3 * (own + others)) + dense_work(others)
        if arrow <= budget and not any(a.variable is b.variable is largest for a, b, *_ in couplings):
            return True
        coupled = {a.variable for a, b, *_ in couplings if a.variable is b.variable}
        hubs = hubs_if_crossed(group, self._graph, coupled)
        if hubs is not None and largest not in coupled and crossed_work(self._couplings.entries, hubs) <= budget:
            return True
        ends = np.cumsum(list(counts.values()))
        starts = {member: int(end) - counts[member] for member, end in zip(members, ends)}
        rows, columns = [], []
        for a, b, *_ in couplings:
            left, right = along(a, rest[a.variable]), along(b, rest[b.variable])
            order = looked_up_from(left + right)
            size, fewer = math.prod(axis.size for axis in order), min(counts[a.variable], counts[b.variable])
            complete = size == counts[a.variable] * counts[b.variable] and Lookup not in map(type, left + right)
            if size * (fewer if complete else 1) > budget:
                return False
            grid = np.broadcast_arrays(flat_positions(left, order), flat_positions(right, order))
            rows.append(starts[a.variable] + grid[0].ravel())
            columns.append(starts[b.variable] + grid[1].ravel())
        for chain in (member for member in members if member in self._graph.groups.chains):
            steps = starts[chain] + np.arange(counts[chain])
            rows.append(steps[:-1])
            columns.append(steps[1:])
        blocks = np.repeat(list(widths.values()), list(counts.values()))
        empty = [np.zeros(0, dtype=np.intp)]
        return sparse_work(np.concatenate(rows + empty), np.concatenate(columns + empty), blocks, budget) <= budget
