"""The q-factor of a Gaussian and its own precision: Normal-Gamma or Normal-Wishart."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import ModelError
from ...families import Gaussian, Wishart
from ...families.base import Summary, plate_total, sum_last
from ...families.scaled_gaussian import SCALED, NormalGamma, NormalWishart, ScaledGaussian
from ...graph.nodes import Variable, sizes
from .base import Inbox, Key, Messages, QFactor, by_statistic


class ScaledGaussianQ(QFactor):
    def __init__(self, gaussian: Variable, precision: Variable) -> None:
        super().__init__((gaussian, precision), precision.plates)
        self.gaussian, self.precision, self.gaussians, self.layout = gaussian, precision, (gaussian,), gaussian.plates
        self._copies = sizes(gaussian.plates) + gaussian.shape
        # A Gamma precision is held with the Gaussian's axes, of length 1 where one precision is shared.
        self._shared = tuple(i for i, plate in enumerate(gaussian.plates) if plate not in precision.plates)
        if not precision.shape:
            self._shared += tuple(range(len(gaussian.plates), len(self._copies)))

    def connect(self, inboxes: dict[Key, Inbox]) -> None:
        quadratic = {(self.gaussian, SCALED + "square"), (self.gaussian, SCALED + "outer")}
        if not quadratic & set(inboxes):
            raise ModelError(f"{self.gaussian.name!r} needs a prior whose precision is {self.precision.name!r}.")
        inboxes.setdefault((self.gaussian, SCALED + "x"), Inbox(None, self._copies, len(self.gaussian.plates)))
        for statistic in self.precision.family.neutral:
            shape = self.shape + self.precision.family.statistic_shape(statistic)
            inboxes.setdefault((self.precision, statistic), Inbox(None, shape, len(self.plates)))
        super().connect(inboxes)

    def neutral(self) -> ScaledGaussian:
        messages = self.silence()
        for statistic, value in self.precision.family.neutral.items():
            messages[self.precision, statistic] += value
        if isinstance(self.precision.family, Wishart):
            messages[self.gaussian, SCALED + "outer"] -= 0.5
            messages[self.precision, "logdet"] += 0.5
        else:
            shape = (1,) * len(self.layout) + self.gaussian.shape
            messages[self.gaussian, SCALED + "square"] = np.full(shape, -0.5)
            messages[self.precision, "log"] += 0.5 * np.prod([self._copies[axis] for axis in self._shared])
        return self.propose(messages)

    def propose(self, messages: Messages) -> ScaledGaussian:
        natural = by_statistic(messages)
        if isinstance(self.precision.family, Wishart):
            return NormalWishart.from_natural(self.precision.family, natural)
        assert isinstance(self.gaussian.family, Gaussian)
        natural |= {name: np.expand_dims(natural[name], self._shared) for name in ("x", "log")}
        return NormalGamma.from_natural(self.gaussian.family, natural, self._copies, self._shared)

    def _own(self, array: np.ndarray) -> np.ndarray:
        """An array of the precision's, with the precision's own axes."""
        return array.squeeze(self._shared) if self._shared else array

    def natural(self, belief: ScaledGaussian) -> Messages:
        natural = dict(belief.natural())
        own = {(self.precision, name): self._own(natural.pop(name)) for name in self.precision.family.neutral}
        return own | {(self.gaussian, name): value for name, value in natural.items()}

    def moment(self, key: Key, over: tuple[int, ...]) -> np.ndarray:
        variable, statistic = key
        moment = self.belief.expect(statistic)
        return plate_total(self._own(moment) if variable is self.precision else moment, sizes(variable.plates), over)

    def _by_element(self, array: np.ndarray) -> np.ndarray:
        """From an array with the Gaussian's axes, to the sum for each element of the q-factor."""
        own = self._own(array)
        return sum_last(own, own.ndim - len(self.plates))

    def entropies(self, belief: ScaledGaussian) -> np.ndarray:
        return self._by_element(belief.entropy_over_base())

    def divergences(self, old: Any, new: Any) -> np.ndarray:
        return self._by_element(old.kl(new))

    def marginal(self, belief: ScaledGaussian, variable: Variable) -> Summary:
        if variable is self.gaussian:
            return belief.marginal()
        return type(belief.precision)(variable.family, *map(self._own, belief.precision.arrays().values()))

    def near(self, values: dict[Variable, np.ndarray]) -> ScaledGaussian:
        belief, family = self.belief, self.precision.family
        if self.precision in values:
            own = np.expand_dims(values[self.precision], self._shared)
            belief = replace(belief, precision=belief.precision.family.belief(family.near(own, belief.precision)))
        if self.gaussian in values:
            belief = belief.narrowed(values[self.gaussian])
        return belief

    def change(self, old: Any, new: Any) -> float:
        shift = np.abs(new.location - old.location) * np.sqrt(new.curvature())
        return float(max(shift.max(initial=0.0), new.precision.standardized_change(old.precision).max(initial=0.0)))

    def curvature(self, belief: ScaledGaussian, messages: Messages, variable: Variable) -> np.ndarray:
        return belief.curvature()
