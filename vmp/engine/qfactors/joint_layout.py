"""The layout of a joint Gaussian: its coordinates, the pairs that factors multiply, and where each statistic lies."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from scipy import sparse

from ...errors import ModelError, about
from ...families.base import Shape
from ...graph.data.arrays import require_memory
from ...graph.expansion.axes import Axes, Axis, Lookup, aligned, flat_positions, looked_up_from
from ...graph.expansion.polynomial import Atom, Function, Moment, Polynomial, Term
from ...graph.factor import subspace_of
from ...graph.factor_graph import FactorGraph
from ...graph.groups import Group
from ...graph.nodes import Variable, sizes
from ...graph.plates import Plate
from ...kernels.contraction.changing import Changing, derived
from ...kernels.contraction.lookups import distinct, positions_among
from ...kernels.precision.patterns import Pattern
from ...kernels.precision.subspaces import ConstrainedPattern, Subspace
from ..terms import nested
from .base import Key, QFactor
from .inbox import Inbox
from .references import along, parted_by_element


@dataclass(frozen=True)
class _Span:
    """Where a statistic lies among the coordinates or entries. `axes` are its plates, and `own` its own shape."""

    place: slice
    axes: Axes
    own: Shape

    @cached_property
    def shape(self) -> Shape:
        return (*(axis.size for axis in self.axes), *self.own)


class JointLayout(QFactor):
    """q is independent across the plates that all members share, except the time of any of the `chains` among them.

    The product of members a and b is the statistic "b pair" of a. Its axes are the shared plates, the distinct pairs
    of their other elements that some factor multiplies, and then the two values' own.
    """

    @classmethod
    def for_group(cls, group: Group, graph: FactorGraph) -> QFactor:
        qfactor = cls(group, [member for member in group.variables if member in graph.groups.chains])
        for member in group.variables:
            if found := subspace_of(graph.densities(member)):
                qfactor._confine(member, found)
        return qfactor

    def __init__(self, group: Group, chains: Collection[Variable]) -> None:
        members, times = group.variables, {chain.plates[-1] for chain in chains}
        shared = tuple(plate for plate in group.shared if plate not in times)
        super().__init__(members, shared)
        self.gaussians, self._chains = members, chains
        self._rest = {v: tuple(plate for plate in v.plates if plate not in shared) for v in members}
        self._counts = {v: math.prod(sizes(rest)) for v, rest in self._rest.items()}
        self._coordinates: dict[Variable, _Span] = {}
        self._width = 0
        for member, rest in self._rest.items():
            for plate in (plate for plate in rest if plate.counts is not None):
                raise ModelError(
                    f"{member.name!r} cannot be joint across {plate.name!r}, which has counts. "
                    "Repeat that plate's elements instead, or leave the variable out of the joint."
                )
            start, self._width = self._width, self._width + self._counts[member] * math.prod(member.shape)
            self._coordinates[member] = _Span(slice(start, self._width), member.plates, member.shape)
        self._pairs: dict[tuple[Variable, Variable], np.ndarray] = {}  # sorted codes of pairs of elements
        self._entries: dict[Key, _Span] = {}
        self._lookups: dict[tuple[Any, ...], Axis] = {}
        self._subspace: Subspace | None = None
        self._dimensions = self._width
        self._second: tuple[Any, Any] = None, None

    def _confine(self, member: Variable, own: Subspace) -> None:
        """Holds a member to a subspace of its last plate, at each element of its other plates."""
        size, start = member.plates[-1].size, self._coordinates[member].place.start
        copies = self._counts[member] // size
        placing = sparse.eye_array(copies * size, self._width, k=start)
        basis = sparse.kron(sparse.eye_array(copies), own.basis, "csr") @ placing
        pins = (start + size * np.arange(copies)[:, None] + own.pins).ravel()
        if self._subspace is not None:
            basis, pins = sparse.vstack([self._subspace.basis, basis], "csr"), np.r_[self._subspace.pins, pins]
        with about(member.name):
            require_memory(12 * len(pins) * self.size * self._width, "its constraints")
        self._subspace, self._dimensions = Subspace(basis, pins), self._width - basis.shape[0]

    # Compiling

    def element(self, moment: Moment) -> Axes:
        return moment.axes[: len(self.plates)] if moment.statistic.endswith(" pair") else along(moment, self.plates)

    def plate_count(self, key: Key) -> int:
        return len(self.plates) + 1 if key[1].endswith(" pair") else len(key[0].plates)

    def plates_of(self, key: Key) -> tuple[Plate, ...]:
        return self.plates if key[1].endswith(" pair") else key[0].plates

    def parted(self, term: Term) -> Iterator[Term]:
        return parted_by_element(term, self.plates, self._rest)

    def _is_read_by(self, atom: Atom) -> bool:
        if isinstance(atom, Function):
            return any(moment.variable in self._rest for moment in Term(1.0, (atom,)).moments())
        return isinstance(atom, Moment) and atom.variable in self._rest

    def _products(self, term: Term) -> Iterator[tuple[list[int], Moment, Moment]]:
        """The references that meet in one element of q, with their positions in the term."""
        readers = [x for x in term.atoms if self._is_read_by(x)]
        if len(readers) < 2:
            return
        found: dict[Axes, list[tuple[int, Moment]]] = defaultdict(list)
        for position, atom in enumerate(term.atoms):
            if isinstance(atom, Moment) and atom.variable in self._rest:
                found[self.element(atom)].append((position, atom))
        linear = all(len(x) == 1 or [moment.statistic for _, moment in x] == ["x", "x"] for x in found.values())
        if not linear or any(isinstance(atom, Function) for atom in readers):
            raise ModelError(
                f"it is not quadratic in the joint ({self.name}), because the members multiply each other. "
                "Join only variables that are added together, or that are each other's means."
            )
        for references in (x for x in found.values() if len(x) == 2):
            a, b = sorted((moment for _, moment in references), key=lambda x: self.variables.index(x.variable))
            yield [position for position, _ in references], a, b

    def _others(self, moment: Moment) -> Axes:
        return along(moment, self._rest[moment.variable])

    def _codes(self, a: Moment, b: Moment) -> tuple[Any, Axes]:
        """The pair of elements that two references read, as one number at each point of some axes. It may change."""
        element = self._others(a) + self._others(b)
        if not element:
            return np.zeros((), np.intp), ()
        if len(element) == 1 and isinstance(element[0], Lookup):
            return element[0].table, element[0].source
        order = looked_up_from(element)
        require_memory(4 * math.prod(axis.size for axis in order), f"the pairs of elements in the joint ({self.name})")

        def flat(*tables: Any) -> np.ndarray:
            now = tuple(x if own is None else Lookup(own, x.source, x.size) for x, own in zip(element, tables))
            return np.broadcast_to(flat_positions(now, order), [axis.size for axis in order])

        return derived(flat, *(x.table if isinstance(x, Lookup) else None for x in element)), order

    def _steps(self, chain: Variable) -> np.ndarray:
        """The code of the step before with each step of a chain."""
        time, elements = chain.plates[-1], np.arange(self._counts[chain]).reshape(sizes(self._rest[chain]))
        return (elements[..., time.previous] * self._counts[chain] + elements).ravel()

    def survey(self, polynomials: Mapping[str, Polynomial], extra: Mapping[tuple[str, str], Any]) -> None:
        """Lists the pairs that the terms of the named factors multiply. Called before any is absorbed.

        `extra` holds more, as `pairs` gives them, by variable's name and statistic: shards need one layout.
        """
        codes: dict[tuple[Variable, Variable], dict[Any, Any]] = defaultdict(dict)
        for name, polynomial in polynomials.items():
            with about(name):
                for _, a, b in (found for term in nested(polynomial) for found in self._products(term)):
                    seen = codes[a.variable, b.variable]
                    if (a.element, b.element) not in seen:
                        seen[a.element, b.element] = self._codes(a, b)[0]
        for left, right in product(self.variables, repeat=2):
            if more := extra.get((left.name, f"{right.name} pair")):
                try:
                    given = np.ravel_multi_index(more, (self._counts[left], self._counts[right]))
                except (TypeError, ValueError):
                    raise ModelError(f"the saved joint of {left.name!r} pairs elements that it lacks.") from None
                others = {key: x for key, x in codes[left, right].items() if not _stays_among(x, given)}
                codes[left, right] = others | {None: given}
        for chain in self._chains:
            codes[chain, chain]["steps"] = self._steps(chain)
        order = sorted(codes, key=lambda pair: tuple(map(self.variables.index, pair)))
        self._pairs = {
            pair: distinct(np.concatenate([np.asarray(x).ravel() for x in codes[pair].values()], dtype=np.intp))
            for pair in order
        }

    def absorb(self, term: Term) -> Term:
        if not (products := list(self._products(term))):
            return term
        merged = [
            Moment(a.variable, f"{b.variable.name} pair", (*self.element(a), self._lookup(a, b), *a.own, *b.own))
            for _, a, b in products
        ]
        return term.without(*(position for positions, _, _ in products for position in positions)).times(*merged)

    def _lookup(self, a: Moment, b: Moment) -> Axis:
        """The axis that chooses among the distinct pairs."""
        key = (a.variable, b.variable, self._others(a), self._others(b))
        if key not in self._lookups:
            pairs, (codes, order) = self._pairs[a.variable, b.variable], self._codes(a, b)
            own = next(iter(key[2] + key[3]), None)
            if len(pairs) == 1 and not order:
                self._lookups[key] = Axis(1)
            elif len(order) == 1 and order[0] not in self.element(a) and _is_fixed_at(codes, pairs):
                self._lookups[key] = order[0]
            elif isinstance(own, Lookup) and codes is own.table and len(pairs) == own.size:
                self._lookups[key] = own
            else:
                self._lookups[key] = Lookup(derived(positions_among, pairs, codes), order, len(pairs))
        return self._lookups[key]

    def pairs(self, key: Key) -> tuple[np.ndarray, np.ndarray] | None:
        """The pairs that a statistic runs over, as flat positions in each member's unshared plates; else None."""
        for (a, b), codes in self._pairs.items():
            if key == (a, f"{b.name} pair"):
                return np.divmod(codes, max(self._counts[b], 1))
        return None

    def on_own_pairs(self, key: Key, pairs: Any, message: np.ndarray) -> np.ndarray:
        """A message about some `pairs` of elements, with zeros for this q-factor's other pairs."""
        (rows, columns), own = pairs, np.array(self.pairs(key))
        stride = own.max(initial=0) + 1
        places = np.searchsorted(stride * own[0] + own[1], stride * rows + columns)
        wider = np.zeros(self.inboxes[key].shape)
        wider[(slice(None),) * len(self.plates) + (places,)] = message
        return wider

    def connect(self, inboxes: dict[Key, Inbox]) -> None:
        blocks: list[Any] = [
            (own_square(v), v, v, np.arange(count), np.arange(count), v.plates) for v, count in self._counts.items()
        ]
        for (a, b), codes in self._pairs.items():
            key = (a, f"{b.name} pair")
            blocks.append((key, a, b, *(self.pairs(key) or ()), (*self.plates, Axis(len(codes)))))
        rows, columns, count = [], [], 0
        for key, a, b, left, right, axes in blocks:
            with about(self.name):
                require_memory(12 * self.size * len(left) * math.prod(a.shape + b.shape), "its precision")
            grid = np.empty((2, len(left), math.prod(a.shape), math.prod(b.shape)), np.intp)
            grid[0], grid[1] = self._positions(a, left)[:, :, None], self._positions(b, right)[:, None, :]
            rows.append(grid[0].ravel())
            columns.append(grid[1].ravel())
            self._entries[key] = _Span(slice(count, count := count + grid[0].size), axes, a.shape + b.shape)
        self.pattern = Pattern(np.concatenate(rows), np.concatenate(columns), self._width, self.shape)
        if self._subspace is not None:
            zero = self._stacked({member: -self.origins[member] for member in self.variables if member in self.origins})
            self.pattern = ConstrainedPattern(self.pattern, self._subspace, zero)
        wanted = {(v, statistic): span for v, span in self._coordinates.items() for statistic in ("x", "square")}
        for variable, statistic in set(inboxes) - {*wanted, *self._entries}:
            raise ModelError(f"{variable.name!r}: its factors leave a term in {statistic}, which a joint cannot take.")
        for key, span in (wanted | self._entries).items():
            inboxes.setdefault(key, Inbox(None, span.shape, len(span.axes)))
        super().connect(inboxes)

    def _positions(self, member: Variable, elements: np.ndarray) -> np.ndarray:
        """(elements, size): the coordinates of some of a member's elements."""
        size = math.prod(member.shape)
        return (size * elements if size > 1 else elements)[:, None] + (
            self._coordinates[member].place.start + np.arange(size)
        )

    # Between a statistic's axes and the belief's

    def _view(self, array: np.ndarray, span: _Span) -> np.ndarray:
        """A view of a belief's array, with a statistic's axes. Any axes before the shared plates stay first."""
        if not self.plates:
            return array[..., span.place].reshape(array.shape[:-1] + span.shape)
        order = self.plates + tuple(axis for axis in span.axes if axis not in self.plates)
        lead = tuple(range(array.ndim - len(self.plates) - 1))
        shape = (*array.shape[: len(lead)], *(axis.size for axis in order), *span.own)
        return aligned(array[..., span.place].reshape(shape), lead + order, lead + span.axes)

    def _stacked(self, values: Mapping[Variable, np.ndarray], samples: Shape = ()) -> np.ndarray:
        """Some members' arrays as coordinates (*samples, *shared plates, width), with zeros for the others."""
        stacked = np.zeros((*samples, *self.shape, self._width))
        for member, value in values.items():
            self._view(stacked, self._coordinates[member])[...] = value
        return stacked


def _stays_among(codes: Any, pairs: np.ndarray) -> bool:
    """Whether changing codes need no pair but those given. The layout then serves until they do."""
    return isinstance(codes, Changing) and bool(np.asarray(derived(lambda x: np.array(np.isin(x, pairs).all()), codes)))


def _is_fixed_at(codes: Any, pairs: np.ndarray) -> bool:
    return not isinstance(codes, Changing) and np.array_equal(codes, pairs)


def own_square(member: Variable) -> Key:
    return member, "outer" if member.shape else "square"
