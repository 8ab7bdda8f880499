"""Parameter expansion: moves of several q-factors at once, along which coordinate ascent crawls.

Each has `apply(engine, before)`, where `before` is q as the last sweep began. It sets the q-factors that carry
the run, and leaves the leading ones to their next update. The caller keeps it only if the ELBO has not fallen.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...engine.core import Core, State
from ...engine.program import Program
from ...engine.qfactors.base import Messages, QFactor
from ...families import Gamma
from ...families.gaussian import FullGaussian
from ...graph.expressions import Indexed, Pick, Product, referent
from ...graph.factor import traits_of
from ...graph.nodes import Variable, sizes
from .basis import BasisChange, basis_changes

_NEWTON_STEPS = 4
_OFF = 0.5  # the means' share of a direction's prior variance, under which it dies unaided


class _Side:
    """A Gaussian with one density, and what that density says to it."""

    def __init__(self, program: Program, variable: Variable) -> None:
        self.variable, self.origin = variable, program.origins.get(variable, 0.0)
        self.qfactor: Any = program.qfactor_of[variable]
        (density,) = program.graph.densities(variable)
        own = ((moment, rest) for owner, moment, rest in program.incoming[self.qfactor] if owner is density)
        self._prior = program.inboxes(self.qfactor, own)
        self.parents = [parent for parent in density.parents if parent in program.qfactor_of]
        # With a precision learned for each direction, the prior follows any change of scale.
        self.follows = any(parent.shape and isinstance(parent.family, Gamma) for parent in self.parents)

    def prior(self) -> Messages:
        return {key: inbox.read() for key, inbox in self._prior.items()}

    def precision(self) -> np.ndarray:
        """The diagonal of its prior precision."""
        return self.qfactor.curvature(None, self.prior(), self.variable)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Its prior precision is a weight for each element times one for each direction.

        Gives the weighted sum of second moments (K, K), and the directions' precisions (K,).
        """
        qfactor, precision = self.qfactor, self.precision()
        directions, plates = precision.reshape(-1, precision.shape[-1]).mean(0), len(qfactor.plates)
        moment = partial(qfactor.moment, (self.variable, "outer"))
        if self.variable in qfactor.origins:
            moment = partial(qfactor.belief.shifted(self.origin).expect_total, "outer", qfactor.shape)
        if precision.size == directions.size and qfactor.counts is None:
            return moment(tuple(range(plates))), directions
        weights = qfactor.counted((precision / directions).mean(-1))
        return np.tensordot(np.broadcast_to(weights, qfactor.shape), moment(()), plates), directions


class Rescaling:
    """Moves a learned prior precision together with the Gaussian that it scales.

    Where the data says little, each holds the other back: a relevance that ends in the millions grows by a few
    percent in a sweep. But if the prior gave a coordinate the share g of its precision, a prior t times as
    precise divides its variance, and its distance from the prior mean, by 1 + (t - 1) g. That is exact for
    independent coordinates, and gives the t at which both are settled.
    """

    def __init__(self, program: Program, variable: Variable, precision: Variable, leads: bool) -> None:
        self._side, self._leads, self._parent = _Side(program, variable), leads, program.qfactor_of[precision]
        own = [plate in precision.plates for plate in variable.plates] + [bool(precision.shape)] * len(variable.shape)
        self._shared = tuple(axis for axis, is_own in enumerate(own) if not is_own)
        self._shapes = tuple(sizes(x.plates) + x.shape for x in (variable, precision))

    def _spread(self, array: np.ndarray) -> np.ndarray:
        """From the precision's axes to the Gaussian's."""
        return np.expand_dims(np.broadcast_to(array, self._shapes[1]), self._shared)

    def apply(self, engine: Core, before: State) -> None:
        qfactor, variable, parent = self._side.qfactor, self._side.variable, self._parent
        prior, q, plain = self._side.prior(), qfactor.marginal(qfactor.belief, variable), parent.proposal()
        used = (before.beliefs[engine.program.position[parent]] if self._leads else parent.belief).mean
        precision = -2 * prior[variable, "square"]
        distance = q.mean - prior.get((variable, "x"), 0.0) / precision
        precision = precision * self._spread(used / parent.belief.mean)
        shares, squares = (np.broadcast_to(precision * x, self._shapes[0]) for x in (q.var, distance**2))
        growth = _growth(self._spread(plain.shape), self._spread(plain.rate * used), shares, squares, self._shared)
        engine.assign(parent, replace(plain, rate=plain.shape / (used * growth.reshape(self._shapes[1]))))
        if not self._leads:
            natural = qfactor.natural(qfactor.belief)
            moved = {key: natural.get(key, 0.0) + (new - prior[key]) for key, new in self._side.prior().items()}
            engine.assign(qfactor, qfactor.propose(natural | moved))


def _growth(shape: Any, rate: Any, shares: np.ndarray, squares: np.ndarray, over: tuple[int, ...]) -> np.ndarray:
    """The t of `Rescaling`, by Newton's method on the log of MacKay's update. All is in the prior's units.

    `shape` and `rate` are those of the precision's plain update, which sums `shares` and `squares` along `over`.
    """

    def half(array: np.ndarray) -> np.ndarray:
        return 0.5 * array.sum(over, keepdims=True) if over else 0.5 * array

    rest, growth = np.maximum(rate - half(shares + squares), 0.0), 1.0
    for _ in range(_NEWTON_STEPS):
        shrink = 1 / (1 + (growth - 1) * shares)
        share, square = shares * growth * shrink, squares * growth * shrink**2
        top, bottom = shape - half(share), rest * growth + half(square)
        gap, slope = np.log(top / bottom), 1 + half(share * (1 - share)) / top - 2 * half(square * share) / bottom
        growth = growth * np.exp(gap / np.maximum(slope, np.minimum(0.02 + np.abs(gap) / 2, 1.0)))
    return np.asarray(growth)


class Rotation:
    """Turns the `small` side of a product s'w, which is the same after s becomes R s and w becomes inv(R') w.

    With diagonal priors, the best R makes both second moments diagonal, and then balances each direction's scale.
    """

    def __init__(self, program: Program, small: Variable, large: Variable) -> None:
        self.small, self.large = _Side(program, small), _Side(program, large)
        small_count, large_count = (
            side.qfactor.total(np.ones(side.qfactor.shape)) for side in (self.small, self.large)
        )
        self._excess = large_count - small_count

    def apply(self, engine: Core, before: State) -> None:
        engine.assign(self.small.qfactor, self._transformed(self._best()))
        engine.centre(self.small.variable)
        parents = self.small.parents
        if self.large.follows:  # the turn pays only once that side's learned prior has moved too
            engine.update(engine.blocks_of[self.large.variable][0])
            parents = parents + self.large.parents
        for parent in parents:
            engine.assign(*engine.trusted(parent))

    def _best(self) -> np.ndarray:
        (w, b), (s, a), excess = self.small.moments(), self.large.moments(), self._excess
        root = np.linalg.cholesky(s)
        spreads, axes = np.linalg.eigh(root.T @ w @ root)
        turn = (root @ axes).T  # turn w turn' is diagonal, and s becomes the identity
        order = _nearest_order(np.abs(turn) * np.sqrt(w.diagonal()) / np.sqrt(spreads)[:, None])
        turn, spreads = turn[order], spreads[order]
        # Stretching a direction of s by c is best where a c^2 - b / c^2 is the difference in counts.
        if self.small.follows and self.large.follows:
            squared = s.diagonal()
        elif self.small.follows:
            squared = (excess + b * w.diagonal()) / a
        elif self.large.follows:
            squared = b * spreads / (a * s.diagonal() - excess)
        else:
            squared = (excess + np.sqrt(excess**2 + 4 * a * b * spreads)) / (2 * a)
        return turn * (np.where(turn.diagonal() < 0, -1, 1) / np.sqrt(squared))[:, None]

    def _transformed(self, turn: np.ndarray) -> FullGaussian:
        back, belief = np.linalg.inv(turn), self.small.qfactor.belief
        return replace(
            belief,
            location=(belief.location + self.small.origin) @ turn.T - self.small.origin,
            covariance=turn @ belief.covariance @ turn.T,
            precision=back.T @ belief.precision @ back,
            logdet=belief.logdet - 2 * np.linalg.slogdet(turn)[1],
        )

    def spare(self) -> int | None:
        """The direction that is likeliest to be spare, if its prior can switch it off.

        One that serves mostly one element stands in for that element's noise. Else it is the weakest that is still on.
        Ascent can take thousands of sweeps to drop either.
        """
        mean, precision = self.small.qfactor.belief.location + self.small.origin, self.small.precision()
        squares = (mean**2 * precision).reshape(-1, mean.shape[-1])  # in the prior's units
        if not self.small.follows or not (live := squares.mean(0) > _OFF).any():
            return None
        if squares.max() > 0.5 * len(squares) > 2:
            return int(squares.max(0).argmax())
        return int(np.where(live, precision.reshape(-1, len(live)).mean(0), 0.0).argmax())

    def drop(self, engine: Core, direction: int) -> None:
        """Shrinks a direction away, and lets the noise take its place."""
        shrink = np.where(np.arange(self.small.variable.shape[0]) == direction, 1e-2, 1.0)
        engine.assign(self.small.qfactor, self._transformed(np.diag(shrink)))
        for block in engine.blocks:
            if block.anchor not in (self.small.variable, self.large.variable):
                engine.update(block)


def _nearest_order(likeness: np.ndarray) -> np.ndarray:
    """For each old direction (column), the new one (row) most like it, so that a settled run is left alone."""
    order = likeness.argmax(0)
    if len(set(order.tolist())) < len(order):
        likeness = likeness.copy()
        for _ in order:
            row, column = np.unravel_index(likeness.argmax(), likeness.shape)
            order[column], likeness[row], likeness[:, column] = row, -1, -1
    return order


def _rescalings(program: Program, leaders: Collection[QFactor]) -> Iterator[Rescaling]:
    """One for each Gaussian whose precision is known values times a Gamma variable, on some of its own plates."""
    for node in program.graph.factors:
        variable: Any = node.out
        if variable not in program.qfactor_of or not any(isinstance(x.family, Gamma) for x in node.parents):
            continue
        traits = traits_of(node)
        if not traits.gaussian or traits.correlated or traits.precision is None:
            continue
        argument = node.factor.arguments[traits.precision]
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
            and precision.observed is None
            and precision.plates == tuple(plate for plate in variable.plates if plate in precision.plates)
            and precision.shape in ((), variable.shape)
            and not any(isinstance(part, Indexed | Pick) for part in argument.walk())
            and qfactor not in map(program.qfactor_of.get, node.parents)
        ):
            yield Rescaling(program, variable, precision, qfactor in leaders)


def _rotations(program: Program, leaders: Collection[QFactor]) -> Iterator[Rotation]:
    """One for each `a @ b` whose two vectors have no other use, and the larger of which leads."""
    graph = program.graph
    for node in graph.factors:
        for part in (part for argument in node.factor.arguments.values() for part in argument.walk()):
            if isinstance(part, Product) and part.subscripts == ((1,), (1,)):
                sides: list[Any] = [referent(child) for child in part.children]
                qfactors: list[Any] = [
                    getattr(qfactor, "twin", qfactor) for qfactor in map(program.qfactor_of.get, sides)
                ]  # on a cluster
                if (
                    all(x and x.elementwise and isinstance(x.belief, FullGaussian) for x in qfactors)
                    and all(len(graph.factors_of(x)) == 2 == 1 + len(graph.densities(x)) for x in sides)
                    and all(side.observed is None for side in sides)
                    and sides[0] is not sides[1]
                    and all(
                        x not in program.origins or qfactor is program.qfactor_of[x]
                        for x, qfactor in zip(sides, qfactors)
                    )
                ):
                    sides.sort(key=lambda side: program.qfactor_of[side].weight)
                    if program.qfactor_of[sides[1]] in leaders:
                        yield Rotation(program, *sides)


def expansions(program: Program, leaders: Collection[QFactor]) -> list[Rescaling | Rotation | BasisChange]:
    """All that a program has, in the order in which to apply them."""
    return [*_rescalings(program, leaders), *_rotations(program, leaders), *basis_changes(program)]
