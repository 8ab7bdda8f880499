"""A joint Gaussian with partly observed members: q over the rest, given the observed coordinates."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ...errors import ModelError
from ...families.partly_observed import PartlyObserved
from ...graph.factor_graph import FactorGraph
from ...graph.groups import Group
from ...graph.nodes import Variable
from ...kernels.precision.patterns import Pattern
from ...kernels.special import LOG_2PI
from .base import Draws, Key, QFactor
from .inbox import Inbox
from .joint_gaussian import JointGaussian, JointGaussianQ


class _Conditioned(Pattern):
    """Solves with the identity in place of the rows and columns that are not `free`, and gives those no spread."""

    def __init__(self, pattern: Pattern, free: np.ndarray, known: np.ndarray) -> None:
        super().__init__(pattern.rows, pattern.columns, pattern.size, pattern.batch)
        self._whole, self.free, self._known = pattern, free, known * ~free
        self._kept = free.take(self.rows, -1) & free.take(self.columns, -1)
        self._unit = self.on_diagonal / np.bincount(self.rows[self.on_diagonal])[self.rows]

    @property
    def stored_entries(self) -> int:
        return self._whole.stored_entries

    @property
    def cubic_work(self) -> float:
        return self._whole.cubic_work

    def restricted(self, values: np.ndarray) -> np.ndarray:
        return np.where(self._kept, values, self._unit)

    def given(self, values: np.ndarray, linear: np.ndarray) -> np.ndarray:
        """The linear term of the free coordinates, given the others."""
        return (linear - self.times(values, self._known)) * self.free

    def moments(self, values: np.ndarray, linear: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        solution, inverse, logdet = self._whole.moments(self.restricted(values), self.given(values, linear))
        return np.where(self.free, solution, self._known), inverse * self._kept, logdet

    def noise(self, values: np.ndarray, rng: np.random.Generator, samples: int) -> np.ndarray:
        return self._whole.noise(self.restricted(values), rng, samples) * self.free

    def inverse_at(self, values: np.ndarray, selected: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        free = self.free.ravel()
        return self._whole.inverse_at(self.restricted(values), selected, rows, columns) * (free[rows] & free[columns])

    def inverse_rows(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self._whole.inverse_rows(self.restricted(values), rows) * self.free[..., None, :]


def is_leaf_with_gaps(variable: Variable, graph: FactorGraph) -> bool:
    return variable.missing is not None and any(map(graph.is_childless, graph.densities(variable)))


class JointWithGapsQ(JointGaussianQ):
    """A belief's `linear` and `precision` are the messages, over all coordinates. Its moments are given those seen."""

    pattern: _Conditioned

    @classmethod
    def for_group(cls, group: Group, graph: FactorGraph) -> QFactor:
        for member in (member for member in group.variables if is_leaf_with_gaps(member, graph)):
            raise ModelError(f"{member.name!r} is observed, and nothing depends on its gaps. Leave it out of g.joint.")
        return super().for_group(group, graph)

    @cached_property
    def _gapped(self) -> dict[Variable, np.ndarray]:
        return {member: member.missing for member in self.variables if member.missing is not None}

    def connect(self, inboxes: dict[Key, Inbox]) -> None:
        super().connect(inboxes)
        seen = self._stacked({member: ~missing for member, missing in self._gapped.items()})
        known = self._stacked({member: member.observed - self.origins.get(member, 0.0) for member in self._gapped})
        self.pattern, self._seen = _Conditioned(self.pattern, seen == 0, known), seen.sum(-1)

    def neutral(self) -> JointGaussian:
        return self.propose(self.natural(super().neutral()))

    def near(self, values: dict[Variable, np.ndarray]) -> JointGaussian:
        messages = self.silence()
        for member in self.variables:
            family: Any = member.family
            now = self._marginal(self.belief, member)  # an observed entry has no spread to set the units by
            prior = family.belief({"x": 0.0, "square": -0.5 / np.where(now.var > 0, now.var, 1.0)})
            messages |= {(member, name): x for name, x in family.near(values.get(member, now.mean), prior).items()}
        return self.propose(messages)

    def entropies(self, belief: JointGaussian) -> np.ndarray:
        return super().entropies(belief) - 0.5 * (LOG_2PI + 1) * self._seen

    def conditional_entropies(self, belief: JointGaussian) -> Any:
        return None

    def log_density(self, belief: JointGaussian, values: Draws) -> np.ndarray:
        return super().log_density(belief, values) + 0.5 * LOG_2PI * self._seen.sum()

    def marginal(self, belief: JointGaussian, variable: Variable) -> Any:
        own = super().marginal(belief, variable)
        if variable not in self._gapped or variable in self._chains:
            return own
        return PartlyObserved(variable.family, own, self._gapped[variable], own.location)

    def change(self, old: JointGaussian, new: JointGaussian) -> float:
        """The observed entries differ by rounding once an origin has moved, and have no sd to measure that in."""
        still = replace(old, location=np.where(self.pattern.free, old.location, new.location))
        moves = (self._marginal(new, x).standardized_change(self._marginal(still, x)) for x in self.variables)
        return max(float(move.max(initial=0.0)) for move in moves)

    def without_data(self, belief: JointGaussian) -> JointGaussian | None:
        """Each observed coordinate becomes a standard normal that is tied to nothing."""
        if len(self._gapped) == len(self.variables):
            return None
        linear = self.pattern.given(belief.precision, belief.linear)
        return replace(belief, linear=linear, precision=self.pattern.restricted(belief.precision))
