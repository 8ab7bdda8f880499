"""Gaussians that share one q, whose precision has entries only where a factor multiplies two of them."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np
from scipy import sparse

from ...errors import ModelError, about
from ...families.base import Shape
from ...families.correlated import CorrelatedGaussian
from ...families.gaussian import tangents
from ...families.gaussian_chain import GaussianPath
from ...graph.arrays import require_memory
from ...graph.axes import Axes, Axis, Lookup, aligned, looked_up_from
from ...graph.factor import subspace_of
from ...graph.factor_graph import FactorGraph
from ...graph.groups import Group
from ...graph.nodes import Variable, sizes
from ...graph.plates import Plate
from ...graph.polynomial import Function, Moment, Polynomial, Term
from ...kernels import linalg
from ...kernels.lookups import distinct, positions_among
from ...kernels.patterns import Pattern
from ...kernels.special import LOG_2PI
from ...kernels.subspaces import ConstrainedPattern, Subspace
from ...kernels.tensors import SMALL
from ..terms import nested
from .base import Draws, Inbox, Key, Messages, Parameters, QFactor, along, flat_positions, parted_by_element

_SMALL_JOINT = 100  # coordinates; the derivatives of a wider one are found sooner through its sparse update


@dataclass(eq=False)
class JointGaussian:
    """The shared plates come first. Then `linear` and `location` run over the coordinates of all the members,
    and `precision` and `covariance` over the entries of the pattern. `logdet` is the precision's.
    """

    linear: np.ndarray
    precision: np.ndarray
    location: np.ndarray
    covariance: np.ndarray
    logdet: np.ndarray


@dataclass(frozen=True)
class _Span:
    """Where a statistic lies among the coordinates or entries. `axes` are its plates, and `own` its own shape."""

    place: slice
    axes: Axes
    own: Shape

    @cached_property
    def shape(self) -> Shape:
        return (*(axis.size for axis in self.axes), *self.own)


class JointGaussianQ(QFactor):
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

    def _products(self, term: Term) -> Iterator[tuple[list[int], Moment, Moment]]:
        """The references that meet in one element of q, with their positions in the term."""
        found: dict[Axes, list[tuple[int, Moment]]] = defaultdict(list)
        readers = [x for x in term.atoms if any(m.variable in self._rest for m in Term(1.0, (x,)).moments())]
        for position, atom in enumerate(term.atoms):
            if isinstance(atom, Moment) and atom.variable in self._rest:
                found[self.element(atom)].append((position, atom))
        linear = all(len(x) == 1 or [moment.statistic for _, moment in x] == ["x", "x"] for x in found.values())
        if not linear or (len(readers) > 1 and any(isinstance(atom, Function) for atom in readers)):
            raise ModelError(
                f"it is not quadratic in the joint ({self.name}), because the members multiply each other. "
                "Join only variables that are added together, or that are each other's means."
            )
        for references in (x for x in found.values() if len(x) == 2):
            a, b = sorted((moment for _, moment in references), key=lambda x: self.variables.index(x.variable))
            yield [position for position, _ in references], a, b

    def _others(self, moment: Moment) -> Axes:
        return along(moment, self._rest[moment.variable])

    def _codes(self, a: Moment, b: Moment) -> tuple[np.ndarray, Axes]:
        """The pair of elements that two references read, as one number at each point of some axes."""
        element = self._others(a) + self._others(b)
        order = looked_up_from(element)
        require_memory(4 * math.prod(axis.size for axis in order), f"the pairs of elements in the joint ({self.name})")
        return np.broadcast_to(flat_positions(element, order), [axis.size for axis in order]), order

    def _steps(self, chain: Variable) -> np.ndarray:
        """The code of the step before with each step of a chain."""
        time, elements = chain.plates[-1], np.arange(self._counts[chain]).reshape(sizes(self._rest[chain]))
        return (elements[..., time.previous] * self._counts[chain] + elements).ravel()

    def survey(self, polynomials: Mapping[str, Polynomial], extra: Mapping[tuple[str, str], Any]) -> None:
        """Lists the pairs that the terms of the named factors multiply. Called before any is absorbed.

        `extra` holds more, as `pairs` gives them, by variable's name and statistic: shards need one layout.
        """
        codes: dict[tuple[Variable, Variable], dict[Any, np.ndarray]] = defaultdict(dict)
        for name, polynomial in polynomials.items():
            with about(name):
                for _, a, b in (found for term in nested(polynomial) for found in self._products(term)):
                    seen = codes[a.variable, b.variable]
                    if (a.element, b.element) not in seen:
                        seen[a.element, b.element] = self._codes(a, b)[0].ravel()
        for left, right in product(self.variables, repeat=2):
            if more := extra.get((left.name, f"{right.name} pair")):
                codes[left, right][None] = more[0] * self._counts[right] + more[1]
        for chain in self._chains:
            codes[chain, chain]["steps"] = self._steps(chain)
        order = sorted(codes, key=lambda pair: tuple(map(self.variables.index, pair)))
        self._pairs = {pair: distinct(np.concatenate(list(codes[pair].values()))) for pair in order}

    def absorb(self, term: Term) -> Term:
        products = list(self._products(term))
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
            if len(order) == 1 and order[0] not in self.element(a) and np.array_equal(codes, pairs):
                self._lookups[key] = order[0]
            else:
                self._lookups[key] = Lookup(positions_among(pairs, codes), order, len(pairs))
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
            (_quadratic(v), v, v, np.arange(count), np.arange(count), v.plates) for v, count in self._counts.items()
        ]
        for (a, b), codes in self._pairs.items():
            key = (a, f"{b.name} pair")
            blocks.append((key, a, b, *(self.pairs(key) or ()), (*self.plates, Axis(len(codes)))))
        rows, columns, count = [], [], 0
        for key, a, b, left, right, axes in blocks:
            with about(self.name):
                require_memory(12 * self.size * len(left) * math.prod(a.shape + b.shape), "its precision")
            grid = np.broadcast_arrays(self._positions(a, left)[:, :, None], self._positions(b, right)[:, None, :])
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
        return self._coordinates[member].place.start + size * elements[:, None] + np.arange(size)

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

    # Beliefs

    def _precision(self, messages: Messages, directions: Shape = ()) -> np.ndarray:
        precision = np.empty((*directions, *self.shape, len(self.pattern.rows)))
        for (variable, statistic), span in self._entries.items():
            message = messages[variable, statistic]
            if statistic == "outer":
                family: Any = variable.family
                square = family.flat(messages[variable, "square"])[..., None] * np.eye(family.size)
                message = message + family.unflat(square, 2)
            np.multiply(message, -2, out=self._view(precision, span))
        return precision

    def propose(self, messages: Messages) -> JointGaussian:
        if (stored := self.pattern.stored_entries) > SMALL:
            with about(self.name):
                require_memory(4 * stored, "one q over all of these, which leaving one out would avoid,")
        linear, precision = self._stacked({v: messages[v, "x"] for v in self.variables}), self._precision(messages)
        return JointGaussian(linear, precision, *self.pattern.moments(precision, linear))

    def natural(self, belief: JointGaussian) -> Messages:
        halves = -0.5 * belief.precision
        known = {(member, "x"): self._view(belief.linear, span) for member, span in self._coordinates.items()}
        known |= {key: self._view(halves, span) for key, span in self._entries.items()}
        return {key: known[key] if key in known else inbox.zeros() for key, inbox in self.inboxes.items()}

    def neutral(self) -> JointGaussian:
        identity = np.zeros((*self.shape, len(self.pattern.rows)))
        own = slice(self._entries[_quadratic(self.variables[-1])].place.stop)
        identity[..., own] = self.pattern.rows[own] == self.pattern.columns[own]
        zeros = np.zeros((*self.shape, self._width))
        return JointGaussian(zeros, identity, zeros, self.pattern.on_diagonal * np.ones(identity.shape), zeros.sum(-1))

    def near(self, values: dict[Variable, np.ndarray]) -> JointGaussian:
        """A member that is given no value keeps its mean."""
        messages = self.silence()
        for member in self.variables:
            prior = self.marginal(self.belief, member)
            natural = member.family.near(values.get(member, prior.mean), prior)
            messages |= {(member, statistic): value for statistic, value in natural.items()}
        return self.propose(messages)

    def moment(self, key: Key, over: tuple[int, ...]) -> np.ndarray:
        variable, statistic = key
        if statistic == "x":
            moment = self.deviation(self.belief, variable)
        elif key in self._entries:
            moment = self._view(self._second_moments(self.belief), self._entries[key])
        else:
            return self._marginal(self.belief, variable).expect_total(statistic, sizes(variable.plates), over)
        return moment.sum(over) if over else moment

    def _second_moments(self, belief: JointGaussian) -> np.ndarray:
        """At all the entries. They are kept for the last belief only, since a run holds several."""
        known, outer = self._second
        if known is not belief:
            outer = belief.location.take(self.pattern.rows, -1) * belief.location.take(self.pattern.columns, -1)
            outer += belief.covariance
            self._second = belief, outer
        return outer

    def tangents(self, directions: Messages, wanted: Iterable[Any]) -> dict[Any, np.ndarray] | None:
        if self._width > _SMALL_JOINT or self.plates:
            return None
        belief, rows, columns = self.proposal(), self.pattern.rows, self.pattern.columns
        messages, count = self.silence() | directions, len(next(iter(directions.values())))
        linear = self._stacked({v: messages[v, "x"] for v in self.variables}, (count,))
        cells = np.arange(count)[:, None] * self._width**2 + rows * self._width + columns
        half = np.bincount(cells.ravel(), 0.5 * self._precision(messages, (count,)).ravel(), count * self._width**2)
        half = half.reshape(count, self._width, self._width)
        mean, covariance = belief.location, self.pattern.inverse_rows(belief.precision, np.arange(self._width))
        shift, spread = tangents(mean, covariance, linear, half + half.mT)
        second = spread[:, rows, columns] + shift[:, rows] * mean[columns] + mean[rows] * shift[:, columns]

        def change(key: Key, over: tuple[int, ...]) -> np.ndarray:
            if key in self._entries:
                each = self._view(second, self._entries[key])
            else:
                own = shift if key[1] == "x" else 2 * mean * shift + linalg.diagonal(spread)
                each = self._view(own, self._coordinates[key[0]])
            return each.sum(tuple(i + 1 for i in over))

        return {x: change((x, "x"), ()) if isinstance(x, Variable) else change(*x) for x in wanted}

    def entropies(self, belief: JointGaussian) -> np.ndarray:
        return 0.5 * (self._dimensions * (LOG_2PI + 1) - belief.logdet)

    def divergences(self, old: JointGaussian, new: JointGaussian) -> np.ndarray:
        distance = self.pattern.quadratic(new.precision, old.location - new.location)
        return 0.5 * (distance + (np.vecdot(new.precision - old.precision, old.covariance) + (old.logdet - new.logdet)))

    def marginal(self, belief: JointGaussian, variable: Variable) -> CorrelatedGaussian:
        own = self._marginal(belief, variable)
        if variable not in self._chains:
            return own
        pairs = self._view(belief.covariance, self._entries[variable, f"{variable.name} pair"])
        lagged = pairs.take(np.searchsorted(self._pairs[variable, variable], self._steps(variable)), len(self.plates))
        order = self.plates + self._rest[variable]
        lagged = aligned(lagged.reshape(sizes(order) + own.covariance.shape[-2:]), order, variable.plates)
        lagged[..., variable.plates[-1].starts[:-1], :, :] = 0.0
        return GaussianPath(own.family, own.location, own.covariance, own.noise, lagged)

    def _marginal(self, belief: JointGaussian, variable: Variable) -> CorrelatedGaussian:
        family: Any = variable.family
        covariance = family.flat(self._view(belief.covariance, self._entries[_quadratic(variable)]), 2)
        noise = partial(self._noise, belief, variable)
        return CorrelatedGaussian(family, self.deviation(belief, variable), covariance, noise)

    def _noise(self, belief: JointGaussian, variable: Variable, rng: np.random.Generator, samples: int) -> np.ndarray:
        return self._view(self.pattern.noise(belief.precision, rng, samples), self._coordinates[variable])

    def draw(self, belief: JointGaussian, rng: np.random.Generator, samples: int, noise: Any = None) -> Draws:
        draws = belief.location + self.pattern.noise(belief.precision, noise or rng, samples)
        return {member: self._view(draws, span) for member, span in self._coordinates.items()}

    def log_density(self, belief: JointGaussian, values: dict[Variable, np.ndarray]) -> np.ndarray:
        """(samples,): log q of what `draw` gives, summed over the elements."""
        gaps = self._stacked(values, values[self.variables[0]].shape[:1]) - belief.location
        distances = np.array([self.pattern.quadratic(belief.precision, gap).sum() for gap in gaps])
        return 0.5 * (belief.logdet.sum() - self.size * self._dimensions * LOG_2PI - distances)

    def covariance(self, belief: JointGaussian, a: Variable, b: Variable) -> np.ndarray:
        """(*a.plates, *a.shape, *b.plates, *b.shape)."""
        numbers = np.arange(belief.location.size).reshape(belief.location.shape)
        left, right = (self._view(numbers, self._coordinates[member]) for member in (a, b))
        if left.size > right.size:
            return np.moveaxis(self.covariance(belief, b, a), range(right.ndim), range(-right.ndim, 0))
        with about(self.name):
            require_memory(3 * left.size * numbers.size, "that covariance")
        (elements, rows), (others, columns) = (np.divmod(x.ravel(), self._width) for x in (left, right))
        rows, inverse = np.unique(rows, return_inverse=True)
        block = self.pattern.inverse_rows(belief.precision, rows).reshape(self.size, len(rows), self._width)
        block = block[others, inverse[:, None], columns] * (elements[:, None] == others)
        return block.reshape(left.shape + right.shape)

    def conditional_entropies(self, belief: JointGaussian) -> Iterator[tuple[Variable, np.ndarray]]:
        """For each member (*plates,), by the chain rule: they add up to the entropy of any independent part."""
        entropies = 0.5 * (LOG_2PI + 1 - self.pattern.log_pivots(belief.precision))
        if self._subspace is not None:
            pins = self._subspace.pins
            entropies[..., pins] -= 0.5 * (LOG_2PI + 1) * (self._width - self._dimensions) / len(pins)
        for member, span in self._coordinates.items():
            yield member, self._view(entropies, span).sum(tuple(range(-len(member.shape), 0)))

    def covariances(self, belief: JointGaussian, a: Variable, b: Variable, left: Any, right: Any) -> np.ndarray:
        numbers = np.arange(belief.location.size).reshape(belief.location.shape)
        rows, columns = (
            self._view(numbers, self._coordinates[member]).reshape(-1, math.prod(member.shape))[elements]
            for member, elements in ((a, left), (b, right))
        )
        rows, columns = np.broadcast_arrays(rows[:, :, None], columns[:, None, :])
        found = self.pattern.inverse_at(belief.precision, belief.covariance, rows.ravel(), columns.ravel())
        return found.reshape(len(left), *a.shape, *b.shape)

    # In a file, the members go by their positions, since a name may hold any character

    def export(self, belief: JointGaussian) -> tuple[str, Parameters]:
        natural, parameters = self.natural(belief), {}
        for i, a in enumerate(self.variables):
            parameters[f"linear {i}"], parameters[f"quadratic {i}"] = natural[a, "x"], natural[_quadratic(a)]
        for a, b in self._pairs:
            key, which = (a, f"{b.name} pair"), f"{self.variables.index(a)} {self.variables.index(b)}"
            parameters[f"pairs {which}"], parameters[f"cross {which}"] = np.array(self.pairs(key)), natural[key]
        return "joint", parameters

    def restore(self, kind: str, parameters: Parameters) -> JointGaussian:
        messages = self.silence()
        for i, a in enumerate(self.variables):
            messages[a, "x"], messages[_quadratic(a)] = parameters[f"linear {i}"], parameters[f"quadratic {i}"]
        for a, b in self._pairs:
            key, which = (a, f"{b.name} pair"), f"{self.variables.index(a)} {self.variables.index(b)}"
            if f"pairs {which}" in parameters:
                messages[key] = self.on_own_pairs(key, parameters[f"pairs {which}"], parameters[f"cross {which}"])
        return self.propose(messages)

    # Centring

    def solving_work(self) -> float:
        return self.pattern.cubic_work

    def inflation(self, belief: JointGaussian) -> np.ndarray:
        return (belief.precision * belief.covariance)[..., self.pattern.on_diagonal]

    def deviation(self, belief: JointGaussian, variable: Variable) -> np.ndarray:
        return self._view(belief.location, self._coordinates[variable])

    def curvature(self, belief: JointGaussian, messages: Messages, variable: Variable) -> np.ndarray:
        family: Any = variable.family
        return family.curvature({name: messages[variable, name] for name in ("square", _quadratic(variable)[1])})

    def shifted(self, belief: JointGaussian, variable: Variable, offset: np.ndarray) -> JointGaussian:
        step = self._stacked({variable: offset})
        linear = belief.linear + self.pattern.times(belief.precision, step)
        return replace(belief, linear=linear, location=belief.location + step)


def _quadratic(member: Variable) -> Key:
    return member, "outer" if member.shape else "square"
