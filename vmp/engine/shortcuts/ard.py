"""MacKay's fixed-point update for automatic relevance determination (MacKay, 1992), for any learned prior precision."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from ...families import Gamma
from ...families.powers import power_name
from ...graph.expressions import Add, Apply, Indexed, Pick
from ...graph.factor import traits_of
from ...graph.nodes import Variable
from ...graph.traits import PRECISION_POWERS
from ..core import Core, State
from ..program import Program
from ..qfactors.base import Messages, QFactor
from .sides import Side

_NEWTON_STEPS = 4


class ARDUpdate:
    """Moves a learned prior precision together with the Gaussian that it scales.

    Where the data says little, each holds the other back: a relevance that ends in the millions grows by a few
    percent in a sweep. But if the prior gave a coordinate the share g of its precision, a prior t times as
    precise divides its variance, and its distance from the prior mean, by 1 + (t - 1) g. That is exact for
    independent coordinates, and gives the t at which both are settled.
    """

    def __init__(self, program: Program, variable: Variable, precision: Variable, power: float, leads: bool) -> None:
        """The prior precision is proportional to that `power` of the variable `precision`, which may be an sd."""
        self._key = precision, power_name(power)
        self._side, self._leads, self._parent = Side(program, variable), leads, program.qfactor_of[precision]
        own = [plate in precision.plates for plate in variable.plates] + [bool(precision.shape)] * len(variable.shape)
        self._shared = tuple(axis for axis, is_own in enumerate(own) if not is_own)
        self._shapes = tuple(x.full_shape for x in (variable, precision))

    def _spread(self, array: np.ndarray) -> np.ndarray:
        """From the precision's axes to the Gaussian's."""
        return np.expand_dims(np.broadcast_to(array, self._shapes[1]), self._shared)

    def move_precision(self, engine: Core, before: State) -> Messages:
        """Returns the change in what the Gaussian's prior says to it, unless that one leads."""
        qfactor, variable, parent = self._side.qfactor, self._side.variable, self._parent
        prior, q, plain = self._side.prior(), qfactor.marginal(qfactor.belief, variable), parent.proposal()
        natural, now = parent.natural(plain), parent.belief.expect(statistic := self._key[1])
        used = before.beliefs[engine.program.position[parent]].expect(statistic) if self._leads else now
        precision = -2 * prior[variable, "square"]
        distance = q.mean - prior.get((variable, "x"), 0.0) / precision
        precision = precision * self._spread(used / now)
        shares, squares = (np.broadcast_to(precision * x, self._shapes[0]) for x in (q.var, distance**2))
        rate = -natural[self._key]
        shape = rate * plain.expect(statistic)  # of the Gamma with that rate and mean
        growth = _growth(self._spread(shape), self._spread(rate * used), shares, squares, self._shared)
        engine.assign(parent, parent.propose(natural | {self._key: -shape / (used * growth.reshape(self._shapes[1]))}))
        return {} if self._leads else {key: new - prior[key] for key, new in self._side.prior().items()}


class ARDUpdates(NamedTuple):
    """Those of one q-factor's Gaussians, which then follow their precisions in one solve."""

    qfactor: QFactor
    updates: list[ARDUpdate]

    def apply(self, engine: Core, before: State) -> None:
        qfactor, changes = self.qfactor, [update.move_precision(engine, before) for update in self.updates]
        if any(changes):
            natural = qfactor.natural(qfactor.belief)
            for change in changes:
                natural = natural | {key: natural.get(key, 0.0) + part for key, part in change.items()}
            engine.assign(qfactor, qfactor.propose(natural))


def _growth(shape: Any, rate: Any, shares: np.ndarray, squares: np.ndarray, over: tuple[int, ...]) -> np.ndarray:
    """The t of `ARDUpdate`, by Newton's method on the log of MacKay's update. All is in the prior's units.

    `shape` and `rate` are those of the precision's plain update, which sums `shares` and `squares` along `over`.
    """

    def half(array: np.ndarray) -> np.ndarray:
        return 0.5 * array.sum(over, keepdims=True) if over else 0.5 * array

    rest, growth = np.maximum(rate - half(shares + squares), 0.0), 1.0
    for _ in range(_NEWTON_STEPS):
        shrink = 1 / (1 + (growth - 1) * shares)
        share, square = shares * growth * shrink, squares * growth * shrink**2
        top, bottom = shape - half(share), rest * growth + half(square)
        top = np.maximum(top, 1e-3 * bottom)  # a prior on an sd may leave it nothing
        gap, slope = np.log(top / bottom), 1 + half(share * (1 - share)) / top - 2 * half(square * share) / bottom
        growth = growth * np.exp(gap / np.maximum(slope, np.minimum(0.02 + np.abs(gap) / 2, 1.0)))
    return np.asarray(growth)


def ard_updates(program: Program, leaders: Collection[QFactor]) -> list[ARDUpdates]:
    """One for each Gaussian whose spread is known values times a positive variable, on some of its own plates."""
    found: dict[QFactor, list[ARDUpdate]] = defaultdict(list)
    for node in program.graph.factors:
        variable: Any = node.out
        if variable not in program.qfactor_of or not any(isinstance(x.family, Gamma) for x in node.parents):
            continue
        traits = traits_of(node)
        if not traits.gaussian or traits.correlated or not (traits.precision or traits.spread):
            continue
        port, kind = traits.spread or (str(traits.precision), "precision")
        argument, power = node.factor.arguments[port], PRECISION_POWERS[kind]
        qfactor, latent = program.qfactor_of.get(variable), [x for x in argument.walk() if x in program.qfactor_of]
        if (
            qfactor is not None
            and qfactor.gaussians == qfactor.variables
            and qfactor.time is None
            and qfactor.at_hand
            and variable.observed is None
            and qfactor.counts is None
            and len(program.graph.densities(variable)) == len(latent) == 1
            and isinstance(precision := latent[0], Variable)
            and isinstance(precision.family, Gamma)
            and program.qfactor_of[precision].elementwise
            and not any(isinstance(part, Apply | Add) and precision in part.walk() for part in argument.walk())
            and precision.observed is None
            and precision.plates == tuple(plate for plate in variable.plates if plate in precision.plates)
            and precision.shape in ((), variable.shape)
            and not any(isinstance(part, Indexed | Pick) for part in argument.walk())
            and qfactor not in map(program.qfactor_of.get, node.parents)
        ):
            found[qfactor].append(ARDUpdate(program, variable, precision, power, qfactor in leaders))
    return [ARDUpdates(*own) for own in found.items()]
