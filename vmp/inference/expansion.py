"""Parameter expansion for a product of Gaussian vectors, as in PCA and matrix factorisation.

s'w is the same after s becomes R s and w becomes inv(R') w. Only the priors and entropies tell those
apart, so coordinate ascent crawls along R. With diagonal priors, the best R makes both second
moments diagonal, and then balances each direction's scale.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..engine.plain import PlainSite
from ..engine.program import Program
from ..families import Gamma
from ..families.gaussian import FullGaussian
from ..graph.expressions import Product, referent
from ..graph.nodes import Variable


class _Side:
    def __init__(self, program: Program, variable: Variable) -> None:
        self.site: Any = program.site_of[variable]
        (density,) = program.graph.densities(variable)
        own = ((moment, rest) for owner, moment, rest in program.incoming[self.site] if owner is density)
        self._prior = program.inboxes(self.site, own)
        self.parents = [parent for parent in density.parents if parent in program.site_of]
        # With a precision learned for each direction, the prior follows any change of scale.
        self.follows = any(parent.shape and isinstance(parent.family, Gamma) for parent in self.parents)
        self.origin = program.origins.get(variable, 0.0)
        self.count = self.site.total(np.ones(self.site.shape))

    def precision(self) -> np.ndarray:
        """The diagonal of its prior precision."""
        return self.site.curvature(None, {key: x.read() for key, x in self._prior.items()}, self.site.variable)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Its prior precision is a weight for each element times one for each direction.

        Gives the weighted sum of second moments (K, K), and the directions' precisions (K,).
        """
        site, key = self.site, (self.site.variable, "outer")
        precision = self.precision()
        directions, plates = precision.reshape(-1, precision.shape[-1]).mean(0), len(site.plates)
        moment = partial(site.moment, key)
        if site.variable in site.origins:
            moment = partial(site.belief.shifted(self.origin).expect_total, "outer", site.shape)
        if precision.size == directions.size and site.counts is None:
            return moment(tuple(range(plates))), directions
        weights = (precision / directions).mean(-1) * (1 if site.counts is None else site.counts)
        return np.tensordot(np.broadcast_to(weights, site.shape), moment(()), plates), directions


class Expansion:
    """Turns the `small` side. The large one then follows in its next update."""

    def __init__(self, program: Program, small: Variable, large: Variable) -> None:
        self.small, self.large = _Side(program, small), _Side(program, large)

    def turned(self) -> FullGaussian:
        (w, b), (s, a) = self.small.moments(), self.large.moments()
        root = np.linalg.cholesky(s)
        spreads, axes = np.linalg.eigh(root.T @ w @ root)
        turn = (root @ axes).T  # turn w turn' is diagonal, and s becomes the identity
        order = _nearest_order(np.abs(turn) * np.sqrt(w.diagonal()) / np.sqrt(spreads)[:, None])
        turn, spreads = turn[order], spreads[order]
        # Stretching a direction of s by c is best where a c^2 - b / c^2 is the difference in counts.
        excess = self.large.count - self.small.count
        if self.small.follows and self.large.follows:
            squared = s.diagonal()
        elif self.small.follows:
            squared = (excess + b * w.diagonal()) / a
        elif self.large.follows:
            squared = b * spreads / (a * s.diagonal() - excess)
        else:
            squared = (excess + np.sqrt(excess**2 + 4 * a * b * spreads)) / (2 * a)
        turn *= (np.where(turn.diagonal() < 0, -1, 1) / np.sqrt(squared))[:, None]
        return self._transformed(turn)

    def _transformed(self, turn: np.ndarray) -> FullGaussian:
        back, belief = np.linalg.inv(turn), self.small.site.belief
        return replace(
            belief,
            location=(belief.location + self.small.origin) @ turn.T - self.small.origin,
            covariance=turn @ belief.covariance @ turn.T,
            precision=back.T @ belief.precision @ back,
            logdet=belief.logdet - 2 * np.linalg.slogdet(turn)[1],
        )

    def pruned(self) -> FullGaussian | None:
        """The small side without a direction that serves mostly one element, if it has one.

        Such a direction only stands in for that element's noise, and ascent takes thousands of sweeps to drop it.
        """
        if not self.small.follows or self.small.site.size < 5:
            return None
        mean = self.small.site.belief.location + self.small.origin
        squares = (mean**2 * self.small.precision()).reshape(-1, mean.shape[-1])  # in the prior's units
        shares = squares.max(0) / len(squares)
        if not shares.max() > 0.5:
            return None
        shrink = np.where(np.arange(len(shares)) == shares.argmax(), 1e-2, 1.0)
        return self._transformed(np.diag(shrink))


def _nearest_order(likeness: np.ndarray) -> np.ndarray:
    """For each old direction (column), the new one (row) most like it, so that a settled run is left alone."""
    order = likeness.argmax(0)
    if len(set(order.tolist())) < len(order):
        likeness = likeness.copy()
        for _ in order:
            row, column = np.unravel_index(likeness.argmax(), likeness.shape)
            order[column], likeness[row], likeness[:, column] = row, -1, -1
    return order


def expansions(program: Program) -> Iterator[Expansion]:
    """One for each `a @ b` whose two vectors have no other use."""
    graph = program.graph
    for node in graph.factors:
        for part in (part for argument in node.factor.arguments.values() for part in argument.walk()):
            if isinstance(part, Product) and part.subscripts == ((1,), (1,)):
                sides: list[Any] = [referent(child) for child in part.children]
                sites = [getattr(site, "twin", site) for site in map(program.site_of.get, sides)]  # on a cluster
                if (
                    all(type(site) is PlainSite and isinstance(site.belief, FullGaussian) for site in sites)
                    and all(len(graph.factors_of(x)) == 2 == 1 + len(graph.densities(x)) for x in sides)
                    and sides[0] is not sides[1]
                    and not any(
                        x in program.origins and site is not program.site_of[x] for x, site in zip(sides, sites)
                    )
                ):
                    yield Expansion(program, *sorted(sides, key=lambda side: program.site_of[side].weight))
