"""Gaussians that share one q, whose precision has entries only where a factor multiplies two of them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ...errors import about
from ...families.base import Shape
from ...families.correlated import CorrelatedGaussian
from ...families.gaussian import tangents
from ...families.gaussian_chain import GaussianPath
from ...graph.data.arrays import require_memory
from ...graph.expansion.axes import aligned
from ...graph.nodes import Variable, sizes
from ...kernels import linalg
from ...kernels.contraction.tensors import SMALL
from ...kernels.special import LOG_2PI
from .base import Draws, Key, Messages, Parameters
from .joint_layout import JointLayout, own_square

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


class JointGaussianQ(JointLayout):
    """Its beliefs come from a sparse Cholesky factorisation, and Takahashi's recursion for the covariances."""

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
        own = slice(self._entries[own_square(self.variables[-1])].place.stop)
        identity[..., own] = self.pattern.rows[own] == self.pattern.columns[own]
        zeros = np.zeros((*self.shape, self._width))
        return JointGaussian(
            zeros, identity, zeros, self.pattern.on_diagonal * np.ones((*self.shape, 1)), zeros.sum(-1)
        )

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
        covariance = family.flat(self._view(belief.covariance, self._entries[own_square(variable)]), 2)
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
            parameters[f"linear {i}"], parameters[f"quadratic {i}"] = natural[a, "x"], natural[own_square(a)]
        for a, b in self._pairs:
            key, which = (a, f"{b.name} pair"), f"{self.variables.index(a)} {self.variables.index(b)}"
            parameters[f"pairs {which}"], parameters[f"cross {which}"] = np.array(self.pairs(key)), natural[key]
        return "joint", parameters

    def restore(self, kind: str, parameters: Parameters) -> JointGaussian:
        messages = self.silence()
        for i, a in enumerate(self.variables):
            messages[a, "x"], messages[own_square(a)] = parameters[f"linear {i}"], parameters[f"quadratic {i}"]
        for a, b in self._pairs:
            key, which = (a, f"{b.name} pair"), f"{self.variables.index(a)} {self.variables.index(b)}"
            if f"pairs {which}" in parameters:
                messages[key] = self.on_own_pairs(key, parameters[f"pairs {which}"], parameters[f"cross {which}"])
        return self.propose(messages)

    # Centring

    def solving_work(self) -> float:
        return self.pattern.cubic_work

    @cached_property
    def _diagonal(self) -> np.ndarray:
        return np.flatnonzero(self.pattern.on_diagonal)

    def inflation(self, belief: JointGaussian) -> np.ndarray:
        return belief.precision.take(self._diagonal, -1) * belief.covariance.take(self._diagonal, -1)

    def deviation(self, belief: JointGaussian, variable: Variable) -> np.ndarray:
        return self._view(belief.location, self._coordinates[variable])

    def curvature(self, belief: JointGaussian, messages: Messages, variable: Variable) -> np.ndarray:
        family: Any = variable.family
        return family.curvature({name: messages[variable, name] for name in ("square", own_square(variable)[1])})

    def shifted(self, belief: JointGaussian, variable: Variable, offset: np.ndarray) -> JointGaussian:
        step = self._stacked({variable: offset})
        linear = belief.linear + self.pattern.times(belief.precision, step)
        return replace(belief, linear=linear, location=belief.location + step)
