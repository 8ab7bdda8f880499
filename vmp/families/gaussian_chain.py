"""The belief over a chain of Gaussian states, whose precision is block-tridiagonal.

Its statistics are "x", "square", "outer", the three stages of "outer", and "pair".
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from ..kernels import linalg
from ..kernels.special import LOG_2PI
from .base import Natural
from .chain import Chain, Layout
from .correlated import CorrelatedGaussian
from .gaussian import Gaussian

STAGES = ("first", "current", "previous")


class Precision(NamedTuple):
    """The blocks (*plates, time, D, D), as `kernels.chains.gaussian` names them."""

    every: np.ndarray
    first: np.ndarray
    current: np.ndarray
    previous: np.ndarray
    cross: np.ndarray

    @classmethod
    def of(cls, family: Gaussian, natural: Natural) -> Self:
        first, current, previous = (family.precision({"outer": natural[f"{stage} outer"]}) for stage in STAGES)
        return cls(family.precision(natural), first, current, previous, -family.flat(natural["pair"], 2))

    def times(self, layout: Layout, vectors: np.ndarray) -> np.ndarray:
        """The precision times (*plates, time, D)."""
        first, current, previous = (layout.staged(vectors, stage) for stage in STAGES)
        own = apply_blocks(self.every, vectors) + apply_blocks(self.first, first) + apply_blocks(self.current, current)
        before = apply_blocks(self.previous, previous) + apply_blocks(self.cross, current)
        return own + apply_blocks(self.cross.mT, previous) + np.roll(before, -1, -2)

    def restricted(self, free: np.ndarray) -> Self:
        """With the identity in place of the rows and columns that are not `free` (*plates, time, D)."""
        before = np.roll(free, 1, -2)
        now, fixed = linalg.outer(free), ~free[..., None] * np.eye(free.shape[-1])
        return type(self)(
            self.every * now + fixed,
            self.first * now,
            self.current * now,
            self.previous * linalg.outer(before),
            self.cross * (before[..., :, None] & free[..., None, :]),
        )

    def for_kernel(self, layout: Layout) -> tuple[list[np.ndarray], np.ndarray]:
        every, first, *between = self
        return [layout.by_step(every), layout.by_sequence(first), *map(layout.by_step, between)], layout.all_starts


def curvature(family: Gaussian, layout: Layout, natural: Natural) -> np.ndarray:
    """The diagonal of the precision, (*plates, time, D)."""
    first, current, following = (-2 * linalg.diagonal(family.flat(natural[f"{x} outer"], 2)) for x in STAGES)
    following = np.roll(following, -1, -2) if layout.varies(following) else following
    result = np.empty((*layout.plates, layout.length, family.size))
    np.add(family.flat(family.curvature(natural)), current + following, out=result)
    for steps, change in (layout.firsts, first - current), (layout.lasts, -following):
        result[..., steps, :] += layout.at(change, steps) if layout.varies(change) else change
    return result


def apply_blocks(blocks: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """(*plates, time, D, D) times (*plates, time, D)."""
    if blocks.shape[-3] == 1 and blocks.shape[-1] > 1:
        return vectors @ blocks[..., 0, :, :].mT
    return np.einsum("...ij,...j->...i", blocks, vectors)


@dataclass(eq=False)
class GaussianChain(Chain):
    """`means` is (*plates, time, D). `covariances` and `lagged`, Cov(step before, step), are (*plates, time, D, D).

    `logdets` (*plates, sequences) are the precisions'. `free` is None, or marks the unobserved entries of `means`.
    """

    family: Gaussian
    natural: Natural
    free: np.ndarray | None
    means: np.ndarray
    covariances: np.ndarray
    lagged: np.ndarray
    logdets: np.ndarray

    @classmethod
    def from_natural(
        cls, family: Gaussian, layout: Layout, natural: Natural, free: np.ndarray | None, known: np.ndarray | None
    ) -> Self:
        """`known` holds the observed entries, and zero at the free ones."""
        from ..kernels.chains.gaussian import smooth

        precision, linear = Precision.of(family, natural), family.flat(natural["x"])
        if free is not None and known is not None:
            linear = np.where(free, linear - precision.times(layout, known), known)
            precision = precision.restricted(free)
        means, covariances, lagged, logdet = map(
            layout.split, smooth(layout.every_step(linear), *precision.for_kernel(layout))
        )
        if free is not None:
            covariances *= linalg.outer(free)
        return cls(layout, family, natural, free, means, covariances, lagged, logdet)

    @cached_property
    def precision(self) -> Precision:
        return Precision.of(self.family, self.natural)

    def expect(self, statistic: str, summed: bool) -> np.ndarray:
        """(*plates, time, ...); if `summed`, the total along time."""
        if statistic == "x":
            return self.family.unflat(self.layout.total(self.means) if summed else self.means)
        return self._second(statistic, summed, central=False)

    def _second(self, statistic: str, summed: bool, central: bool = True) -> np.ndarray:
        """A second moment; if `central`, without the part that the means give."""
        layout, means, stage = self.layout, self.means, statistic.removesuffix("outer").strip()
        if statistic == "square":
            if summed:
                return self.family.unflat(linalg.diagonal(self._total(None, central)))
            return self.family.unflat(linalg.diagonal(self.covariances) + (0.0 if central else means * means))
        if statistic == "pair":
            result = layout.total(self.lagged) if summed else self.lagged
            if not central:
                before = layout.staged(means, "previous")
                result = result + (_gram(before, means) if summed else before[..., :, None] * means[..., None, :])
        elif not summed:
            result = self.covariances if central else self._outers
            result = layout.staged(result, stage) if stage else result
        elif stage in ("current", "previous"):
            left_out = layout.firsts if stage == "current" else layout.lasts
            result = self._total(None, central) - self._total(left_out, central)
        else:
            result = self._total(layout.firsts if stage else None, central)
        return self.family.unflat(result, 2)

    @cached_property
    def _outers(self) -> np.ndarray:
        return self.covariances + linalg.outer(self.means)

    @cached_property
    def _totals(self) -> tuple[np.ndarray, np.ndarray]:
        return self.layout.total(self.covariances), _gram(self.means, self.means)

    def _total(self, steps: np.ndarray | None, central: bool) -> np.ndarray:
        """The sum of "outer" over some steps, or over all."""
        if steps is None:
            spread, product = self._totals
        else:
            means = self.means.take(steps, -2)
            spread, product = self.layout.total(self.covariances.take(steps, -3)), _gram(means, means)
        return spread if central else spread + product

    def sequence_entropies(self) -> np.ndarray:
        layout, free = self.layout, self.free
        sizes = np.diff(layout.starts) * self.family.size if free is None else layout.sequence_totals(free.sum(-1))
        return 0.5 * (sizes * (LOG_2PI + 1) - self.logdets)

    @property
    def entropy(self) -> np.ndarray:
        return self.sequence_entropies().sum(-1)

    def _mahalanobis(self, values: np.ndarray) -> np.ndarray:
        gap = values - self.means
        return np.einsum("...ti,...ti->...", gap, self.precision.times(self.layout, gap))

    def log_density(self, paths: np.ndarray) -> np.ndarray:
        """(samples,), of paths (samples, *plates, time, *shape) for all the chains."""
        size = self.means.size if self.free is None else self.free.sum()
        distances = np.array([self._mahalanobis(path).sum() for path in self.family.flat(paths)])
        return 0.5 * (self.logdets.sum() - size * LOG_2PI - distances)

    def kl(self, other: Self) -> np.ndarray:
        quadratic = {name: value - self.natural[name] for name, value in other.natural.items() if name != "x"}
        trace = self.layout.inner(quadratic, self._second)
        return 0.5 * (other._mahalanobis(self.means) + (self.logdets - other.logdets).sum(-1)) - trace

    def shifted(self, offset: np.ndarray) -> Self:
        flat = self.family.flat(np.broadcast_to(offset, self.means.shape[:-1] + self.family.shape))
        linear = self.natural["x"] + self.family.unflat(self.precision.times(self.layout, flat))
        return replace(self, natural={**self.natural, "x": linear}, means=self.means + flat)

    def noise(self, rng: np.random.Generator, samples: int) -> np.ndarray:
        """Draws of the whole path, less its mean: (samples, *plates, time, D)."""
        from ..kernels.chains.gaussian import sample_paths

        layout, free = self.layout, self.free
        precision = self.precision if free is None else self.precision.restricted(free)
        normals = rng.standard_normal((samples, layout.chains * layout.length, self.family.size))
        paths = sample_paths(normals, *precision.for_kernel(layout))
        return paths.reshape(samples, *self.means.shape) * (1.0 if free is None else free)


def _gram(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The sum along time of the outer products of two arrays (*plates, time, D), which keeps that axis."""
    return (left.mT @ right)[..., None, :, :]


@dataclass(eq=False)
class GaussianPath(CorrelatedGaussian):
    """`lagged` is the chain's."""

    lagged: np.ndarray

    @property
    def pairwise(self) -> np.ndarray:
        """(*plates, time, *shape, *shape): the covariance of the step before with this one; zero at a start."""
        return self.family.unflat(self.lagged, 2)

    @property
    def most_probable_path(self) -> np.ndarray:
        return self.location
