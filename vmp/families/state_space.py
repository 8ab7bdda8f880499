"""The belief over a chain of Gaussian states, held as one over the shocks that drive it.

A state is a known affine function of the one before, plus a root times its shock. To the statistics of
`GaussianChain` this adds "shock", "first shock outer" and "current shock outer". The chain's own densities speak
of those alone, so their precision, which may be vast or infinite, is never added to the other factors'.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from ..kernels import linalg
from ..kernels.roots import Root
from ..kernels.special import LOG_2PI
from .base import Natural
from .chain import Layout
from .gaussian import Gaussian
from .gaussian_chain import GaussianChain, Precision, apply_blocks

SHOCK_OUTERS = "first shock outer", "current shock outer"


@dataclass(eq=False)
class Transitions:
    """x[t] = move @ x[t - 1] + offset + later.root @ shock, and at a start, offset + first.root @ shock.

    Arrays are (*plates, time, ...). All but `offset` have length 1 along a plate where they do not vary.
    """

    move: np.ndarray
    offset: np.ndarray
    first: Root
    later: Root

    def jumps(self, layout: Layout, paths: np.ndarray) -> np.ndarray:
        """Each state less `move` times the one before. Differences come first, which keeps a far path's digits."""
        before = layout.staged(paths, "previous")
        return (paths - before) - apply_blocks(self.move - np.eye(paths.shape[-1]), before)

    def shocks(self, layout: Layout, jumps: np.ndarray) -> np.ndarray:
        """The shocks that make these jumps."""
        first, later = (apply_blocks(root.whitener, jumps) for root in (self.first, self.later))
        return layout.staged(first, "first") + layout.staged(later, "current")

    def shifted(self, layout: Layout, path: np.ndarray) -> Self:
        """Those of the states plus a known path."""
        return replace(self, offset=self.offset + self.jumps(layout, np.broadcast_to(path, self.offset.shape)))

    @cached_property
    def live(self) -> np.ndarray:
        """The shocks that any later step has, and one at least. Only these are computed."""
        used = self.later.used.reshape(-1, self.move.shape[-1]).any(0)
        return np.flatnonzero(used) if used.any() else np.zeros(1, np.intp)

    @cached_property
    def padding(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """By stage, the pairs of shocks that are used, and an identity for the others."""
        return [(linalg.outer(root.used), np.eye(self.move.shape[-1])) for root in (self.first, self.later)]

    def volumes(self, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
        """(*plates, sequences): the number of shocks, and the log volume of their roots. It has only one layout."""
        if "_volumes" not in vars(self):
            count = self._totals(layout, self.first.used.sum(-1), self.later.used.sum(-1))
            self._volumes = count, self._totals(layout, self.first.log_volume, self.later.log_volume)
        return self._volumes

    def _totals(self, layout: Layout, first: np.ndarray, later: np.ndarray) -> np.ndarray:
        """(*plates, sequences): the sum of a number for each step, given by stage."""
        is_first = np.zeros(layout.length, bool)
        is_first[layout.firsts] = True
        totals = layout.sequence_totals(np.where(is_first, first, later))
        return np.broadcast_to(totals, (*layout.plates, len(layout.firsts)))

    def equals(self, other: Self) -> bool:
        return all(map(np.array_equal, self.arrays().values(), other.arrays().values()))

    def arrays(self) -> dict[str, np.ndarray]:
        """By name, as a file holds them."""
        roots = {"first": self.first, "later": self.later}
        named = {f"{stage} {name}": x for stage, root in roots.items() for name, x in root._asdict().items()}
        return {"move": self.move, "offset": self.offset} | named

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self:
        roots = (Root(*(arrays[f"{stage} {name}"] for name in Root._fields)) for stage in ("first", "later"))
        return cls(arrays["move"], arrays["offset"], *roots)


@dataclass(eq=False)
class StateSpaceChain(GaussianChain):
    """`shocks` (*plates, time, D) are their means, and `logdets` are their precisions'.

    `first_spread` (*plates, sequences, D, D) and `spread` (*plates, time, live, live) are their covariances.
    """

    transitions: Transitions
    shocks: np.ndarray
    first_spread: np.ndarray
    spread: np.ndarray

    @classmethod
    def from_transitions(cls, family: Gaussian, layout: Layout, natural: Natural, transitions: Transitions) -> Self:
        from ..kernels.chains.state_space import smooth

        live, firsts = transitions.live, layout.all_starts[:-1]
        linear, pull = (layout.every_step(family.flat(natural[name])) for name in ("x", "shock"))
        model = _model(family, layout, natural, transitions)
        found = smooth(model, layout.every_step(transitions.offset), linear, pull[:, live], pull[firsts])
        used, first_used = model.root.any(-2), model.first_root.any(-2)
        shocks = np.zeros(linear.shape)
        shocks[:, live] = found.shocks * used
        shocks[firsts] = found.first_shocks * first_used
        spreads = found.first_covariances * linalg.outer(first_used), found.shock_covariances * linalg.outer(used)
        means, covariances, lagged, logdets, *own = map(layout.split, (*found[:3], found.logdet, shocks, *spreads))
        return cls(layout, family, natural, None, means, covariances, lagged, logdets, transitions, *own)

    def expect(self, statistic: str, summed: bool) -> np.ndarray:
        if statistic == "shock":
            return self.family.unflat(self.layout.total(self.shocks) if summed else self.shocks)
        return super().expect(statistic, summed)

    def _second(self, statistic: str, summed: bool, central: bool = True) -> np.ndarray:
        if statistic not in SHOCK_OUTERS:
            return super()._second(statistic, summed, central)
        layout, size, stage = self.layout, self.family.size, statistic.split()[0]
        result = np.zeros((*layout.plates, 1 if summed else layout.length, size, size))
        if stage == "current":
            live = self.transitions.live
            result[..., live[:, None], live] = layout.total(self.spread) if summed else self.spread
        elif summed:
            result += layout.total(self.first_spread)
        else:
            result[..., layout.firsts, :, :] = self.first_spread
        if not central:
            means = layout.staged(self.shocks, stage)
            result += (means.mT @ means)[..., None, :, :] if summed else linalg.outer(means)
        return self.family.unflat(result, 2)

    @cached_property
    def _log_normalizers(self) -> tuple[np.ndarray, np.ndarray]:
        """(*plates, sequences): the number of shocks, and minus log q at the mean."""
        count, volume = self.transitions.volumes(self.layout)
        return count, volume + 0.5 * (count * LOG_2PI - self.logdets)

    def sequence_entropies(self) -> np.ndarray:
        count, normalizer = self._log_normalizers
        return 0.5 * count + normalizer

    def _stiffened(self, shocks: np.ndarray) -> np.ndarray:
        """The shocks' own precision times (*plates, time, D)."""
        blocks = (self.family.precision({"outer": self.natural[name]}) for name in SHOCK_OUTERS)
        first, later = (apply_blocks(x, self.layout.staged(shocks, at)) for x, at in zip(blocks, ("first", "current")))
        return first + later

    def _distance(self, path: np.ndarray, shocks: np.ndarray) -> np.ndarray:
        """(*plates,): the squared Mahalanobis distance of a path, which has these shocks."""
        gap = shocks - self.shocks
        return self._mahalanobis(path) + np.einsum("...ti,...ti->...", gap, self._stiffened(gap))

    def log_density(self, paths: np.ndarray) -> np.ndarray:
        own, layout = self.transitions, self.layout
        distances = [
            self._distance(path, own.shocks(layout, own.jumps(layout, path) - own.offset)).sum()
            for path in self.family.flat(paths)
        ]
        return -0.5 * np.array(distances) - self._log_normalizers[1].sum()

    def kl(self, other: Self) -> np.ndarray:
        quadratic = {name: x - self.natural[name] for name, x in other.natural.items() if name not in ("x", "shock")}
        trace = self.layout.inner(quadratic, self._second)
        return 0.5 * (other._distance(self.means, self.shocks) + (self.logdets - other.logdets).sum(-1)) - trace

    def shifted(self, offset: np.ndarray) -> Self:
        """The shocks stay as they are, and the transitions take up the shift."""
        moved = super().shifted(offset)
        flat = self.family.flat(np.broadcast_to(offset, self.means.shape[:-1] + self.family.shape))
        return replace(moved, transitions=self.transitions.shifted(self.layout, flat))

    def natural_under(self, other: Transitions) -> Natural:
        """The parameters that give this belief under other offsets and roots, as far as their shocks can reach it."""
        own, layout, family, natural = self.transitions, self.layout, self.family, dict(self.natural)
        pull = family.flat(natural["shock"]) + self._stiffened(own.shocks(layout, own.offset - other.offset))
        natural["shock"] = 0.0 * family.unflat(pull)
        for name, old, new in zip(SHOCK_OUTERS, (own.first, own.later), (other.first, other.later)):
            change = old.whitener @ new.root  # the old shocks are this times the new ones
            added = 0.5 * np.eye(family.size) * (new.used.sum(-1) > old.used.sum(-1))[..., None, None]
            natural[name] = family.unflat(change.mT @ family.flat(natural[name], 2) @ change - added, 2)
            natural["shock"] += family.unflat(layout.staged(apply_blocks(change.mT, pull), name.split()[0]))
        return natural

    def without_shocks(self) -> Natural:
        """The parameters of the same belief as a `GaussianChain`, if every direction has noise."""
        own, layout, family, natural = self.transitions, self.layout, self.family, dict(self.natural)
        pull = family.flat(natural.pop("shock")) + self._stiffened(own.shocks(layout, own.offset))
        first, later = (
            root.whitener.mT @ family.flat(natural.pop(name), 2) @ root.whitener
            for root, name in zip((own.first, own.later), SHOCK_OUTERS)
        )
        start = layout.staged(apply_blocks(own.first.whitener.mT, pull), "first")
        steps = layout.staged(apply_blocks(own.later.whitener.mT, pull), "current")
        linear = start + steps - np.roll(apply_blocks(own.move.mT, steps), -1, -2)
        added = {"first outer": first, "current outer": later, "previous outer": own.move.mT @ later @ own.move}
        added["pair"] = -own.move.mT @ (later + later.mT)
        natural["x"] = natural["x"] + family.unflat(linear)
        return natural | {name: natural[name] + family.unflat(x, 2) for name, x in added.items()}

    def noise(self, rng: np.random.Generator, samples: int) -> np.ndarray:
        from ..kernels.chains.state_space import sample_paths

        normals = rng.standard_normal((samples, self.layout.chains * self.layout.length, self.family.size))
        paths = sample_paths(_model(self.family, self.layout, self.natural, self.transitions), normals)
        return paths.reshape(samples, *self.means.shape)


def _model(family: Gaussian, layout: Layout, natural: Natural, transitions: Transitions) -> Any:
    """As the kernel takes it. A shock that moves nothing is a standard normal there, which adds 0 to a log det."""
    from ..kernels.chains.state_space import Model

    first, later = (
        np.where(used, family.precision({"outer": natural[name]}), unit)
        for (used, unit), name in zip(transitions.padding, SHOCK_OUTERS)
    )
    live, (blocks, starts) = transitions.live, Precision.of(family, natural).for_kernel(layout)
    move, root = layout.by_step(transitions.move), layout.by_step(transitions.later.root[..., live])
    stiffness, first_root = layout.by_step(later[..., live[:, None], live]), layout.by_sequence(transitions.first.root)
    return Model(starts, move, root, stiffness, first_root, layout.by_sequence(first), tuple(blocks))
