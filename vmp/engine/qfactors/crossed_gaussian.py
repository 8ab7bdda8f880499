"""A joint Gaussian over large, perhaps crossed groupings, which `kernels/precision/crossed.py` solves without fill."""

import math
from collections.abc import Collection

import numpy as np

from ...graph.factor import subspace_of
from ...graph.factor_graph import FactorGraph
from ...graph.groups import AUTO, Group
from ...graph.nodes import Variable, sizes
from ...kernels.precision.crossed import Block, CrossedPattern, crossed_if_quicker, hubs_among
from ...kernels.special import LOG_2PI
from .base import Key
from .inbox import Inbox
from .joint_gaussian import JointGaussian, JointGaussianQ


def _shapes(members: Collection[Variable]) -> list[tuple[int, int]]:
    return [(math.prod(sizes(member.plates)), math.prod(member.shape)) for member in members]


def hubs_if_crossed(group: Group, graph: FactorGraph, coupled: Collection[Variable] = ()) -> int | None:
    """How many coordinates lie outside its large groupings, if it has several. Those `coupled` within are none."""
    members = group.variables
    if graph.q != AUTO or len(members) < 2 or group.shared:
        return None
    shapes = _shapes(members)
    hubs = hubs_among(shapes, {m for m, x in enumerate(members) if x in coupled or x in graph.groups.chains})
    if hubs is None or any(x.missing is not None or subspace_of(graph.densities(x)) for x in members):
        return None
    return sum(math.prod(shapes[m]) for m in hubs)


class CrossedGaussianQ(JointGaussianQ):
    """It is an exact joint wherever that is about as quick. A belief's `precision` is that of its messages."""

    def connect(self, inboxes: dict[Key, Inbox]) -> None:
        super().connect(inboxes)
        shapes, position = _shapes(self.variables), self.variables.index
        ends = [(m, m, np.arange(count), np.arange(count)) for m, (count, _) in enumerate(shapes)]
        ends += [(position(a), position(b), *self.pairs((a, f"{b.name} pair"))) for a, b in self._pairs]  # type: ignore[misc]
        blocks = [Block(*own, span.place) for own, span in zip(ends, self._entries.values())]
        self.pattern = crossed_if_quicker(self.pattern, shapes, blocks)
        if isinstance(self.pattern, CrossedPattern):
            names = ", ".join(self.variables[m].name for m in self.pattern.others)
            self.caveat, self.slack = f"with exact means, and a diagonal plus low-rank covariance for {names}", 0.02

    def divergences(self, old: JointGaussian, new: JointGaussian) -> np.ndarray:
        """The general form is off by a share of the step, so a short step takes half of Jeffreys' divergence."""
        if self.caveat:
            distance = self.pattern.quadratic(new.precision, old.location - new.location)
            spread = np.vecdot(new.precision - old.precision, old.covariance - new.covariance)
            if (near := 0.5 * distance + 0.25 * np.abs(spread)) < 10:
                return near
        return super().divergences(old, new)

    def log_density(self, belief: JointGaussian, values: dict[Variable, np.ndarray]) -> np.ndarray:
        if not isinstance(self.pattern, CrossedPattern):
            return super().log_density(belief, values)
        gaps = self._stacked(values, values[self.variables[0]].shape[:1]) - belief.location
        return 0.5 * (belief.logdet - self._width * LOG_2PI - self.pattern.distances(belief.precision, gaps))
