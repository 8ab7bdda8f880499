"""The best rotation and scale of a factor model's two sides, in closed form (Luttinen and Ilin, 2010)."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ...families.gaussian import FullGaussian
from ...graph.expressions import Product, referent
from ...graph.nodes import Variable
from ..core import Core, State
from ..program import Program
from ..qfactors.base import QFactor
from .sides import Side

_OFF = 0.5  # the means' share of a direction's prior variance, under which it dies unaided


class Rotation:
    """Turns the `small` side of a product s'w, which is the same after s becomes R s and w becomes inv(R') w.

    With diagonal priors, the best R makes both second moments diagonal, and then balances each direction's scale.
    """

    def __init__(self, program: Program, small: Variable, large: Variable) -> None:
        self.small, self.large = Side(program, small), Side(program, large)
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


def rotations(program: Program, leaders: Collection[QFactor]) -> Iterator[Rotation]:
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
