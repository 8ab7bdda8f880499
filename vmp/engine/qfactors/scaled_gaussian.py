"""The q-factor of a Gaussian and its own precision: Normal-Gamma or Normal-Wishart."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import ModelError
from ...families import Gamma, Gaussian, Wishart
from ...families.base import Summary, plate_total, sum_last
from ...families.gaussian import FullGaussian
from ...families.powers import is_further
from ...families.scaled_gaussian import SCALED, NormalGamma, NormalWishart, ScaledGaussian
from ...graph.factor_graph import FactorGraph
from ...graph.groups import Group
from ...graph.nodes import Variable
from ...kernels import linalg, special
from .base import Draws, Key, Messages, Parameters, QFactor, by_statistic
from .inbox import Inbox
from .parameters import belief_from, parameters_of


class ScaledGaussianQ(QFactor):
    batches = True

    @classmethod
    def for_group(cls, group: Group, graph: FactorGraph) -> QFactor:
        return cls(*group.variables)

    def __init__(self, gaussian: Variable, precision: Variable) -> None:
        super().__init__((gaussian, precision), precision.plates)
        self.gaussian, self.precision, self.gaussians, self.layout = gaussian, precision, (gaussian,), gaussian.plates
        self._copies = gaussian.full_shape
        # A Gamma precision is held with the Gaussian's axes, of length 1 where one precision is shared.
        self._shared = tuple(i for i, plate in enumerate(gaussian.plates) if plate not in precision.plates)
        if not precision.shape:
            self._shared += tuple(range(len(gaussian.plates), len(self._copies)))

    def connect(self, inboxes: dict[Key, Inbox]) -> None:
        quadratic = {(self.gaussian, SCALED + "square"), (self.gaussian, SCALED + "outer")}
        if not quadratic & set(inboxes):
            raise ModelError(f"{self.gaussian.name!r} needs a prior whose precision is {self.precision.name!r}.")
        if any(variable is self.precision and is_further(statistic) for variable, statistic in inboxes):
            raise ModelError(
                f"{self.precision.name!r} is joint with {self.gaussian.name!r}, so it needs a Gamma prior, and to be "
                "read only as a precision or a rate. Change those factors, or drop the joint."
            )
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
        natural = belief.natural().items()
        own = {(self.precision, name): self._own(value) for name, value in natural if not name.startswith(SCALED)}
        return own | {(self.gaussian, name): value for name, value in natural if name.startswith(SCALED)}

    def moment(self, key: Key, over: tuple[int, ...]) -> np.ndarray:
        variable, statistic = key
        moment = self.belief.expect(statistic)
        if variable is self.precision:
            return plate_total(self._own(moment), self.shape, over)
        return plate_total(moment, self._copies[: len(variable.plates)], over)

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

    def draw(self, belief: Any, rng: np.random.Generator, samples: int, noise: Any = None) -> Draws:
        precision, gaussian = self.precision, self.gaussian
        scales = self.marginal(belief, precision).draw(rng, (samples, *precision.full_shape))
        values = self._given(belief, scales).draw(noise or rng, (samples, *self._copies))
        return {precision: scales, gaussian: values}

    def log_density(self, belief: Any, values: Draws) -> np.ndarray:
        scales: Any = self.marginal(belief, self.precision)
        drawn = values[self.precision]
        parts = scales.log_density(drawn), self._given(belief, drawn).log_density(values[self.gaussian])
        return np.sum([part.reshape(len(part), -1).sum(1) for part in parts], 0)

    def _given(self, belief: Any, precisions: np.ndarray) -> Any:
        """The Gaussian, for each draw of the precision."""
        family: Any = self.gaussian.family
        if isinstance(belief, NormalWishart):
            precision = belief.strength[..., None, None] * precisions
            covariance, logdet = linalg.invert(precision)
            return FullGaussian(family, belief.location, covariance, precision, logdet)
        lengths = [1 if axis in belief.shared else size for axis, size in enumerate(belief.copies)]
        scales, unit = np.maximum(precisions, 1e-300).reshape(len(precisions), *lengths), belief.conditional
        if not isinstance(unit, FullGaussian):
            return replace(unit, variance=unit.variance / scales)
        scales = scales.reshape(scales.shape[: scales.ndim - len(family.shape)])
        logdet, scales = unit.logdet + unit.family.size * special.log(scales), scales[..., None, None]
        return FullGaussian(family, unit.location, unit.covariance / scales, unit.precision * scales, logdet)

    def export(self, belief: Any) -> tuple[str, Parameters]:
        _, scale = parameters_of(belief.precision)
        if isinstance(belief, NormalWishart):
            return "normal-wishart", {"mean": belief.location, "strength": belief.strength} | scale
        return "normal-gamma", parameters_of(belief.conditional)[1] | scale

    def restore(self, kind: str, parameters: Parameters) -> ScaledGaussian:
        if kind == "normal-wishart":
            precision = belief_from(self.precision.family, "wishart", parameters)
            return NormalWishart(precision, parameters["mean"], parameters["strength"])
        neutral: Any = self.neutral()
        full = isinstance(neutral.conditional, FullGaussian)
        conditional = belief_from(self.gaussian.family, "gaussian", parameters, full)
        return NormalGamma(belief_from(Gamma(), "gamma", parameters), conditional, neutral.copies, neutral.shared)
