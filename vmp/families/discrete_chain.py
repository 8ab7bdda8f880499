"""The belief over a chain of discrete states. Its statistics are "onehot", "first onehot" and "pair"."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from .base import Natural, Shape
from .categorical import DiscreteBelief
from .chain import Layout, difference


@dataclass(eq=False)
class DiscreteChain:
    """`probs` is (*plates, time, K), `pairs` (*plates, 1 or time, K, K) and `log_normalizers` (*plates, sequences).

    `allowed` is None, or marks the states (*plates, time, K) that the observed steps leave possible.
    """

    layout: Layout
    natural: Natural
    allowed: np.ndarray | None
    probs: np.ndarray
    pairs: np.ndarray
    log_normalizers: np.ndarray

    @classmethod
    def from_natural(cls, layout: Layout, natural: Natural, allowed: np.ndarray | None, per_step: bool = False) -> Self:
        from ..kernels.discrete_chain import forward_backward

        per_step = per_step or layout.varies(natural["pair"])
        potentials = _potentials(layout, natural, allowed)
        probs, pairs, log_normalizer = map(
            layout.split, forward_backward(*potentials, per_step=per_step, per_sequence=layout.chains > 1)
        )
        return cls(layout, natural, allowed, probs, pairs if per_step else layout.total(pairs), log_normalizer)

    def expect(self, statistic: str, summed: bool) -> np.ndarray:
        """(*plates, time, ...); if `summed`, the total along time."""
        layout = self.layout
        if statistic == "onehot":
            return layout.total(self.probs) if summed else self.probs
        if statistic == "first onehot":
            return layout.total(layout.at(self.probs, layout.firsts)) if summed else layout.staged(self.probs, "first")
        if summed:
            return layout.total(self.pairs)
        if self.pairs.shape[layout.time] == layout.length:
            return self.pairs
        return self.from_natural(layout, self.natural, self.allowed, per_step=True).pairs

    def _average(self, natural: Natural) -> np.ndarray:
        """(*plates,): the sum of some natural parameters times this belief's moments."""
        from ..kernels.discrete_chain import averages

        layout, unary = self.layout, natural["onehot"]
        if not layout.varies(unary):
            return layout.inner(natural, self.expect)
        steps = layout.split(averages(layout.by_step(unary), layout.by_step(self.probs)))
        return steps.sum(-1) + layout.inner({name: natural[name] for name in ("first onehot", "pair")}, self.expect)

    def entropy(self) -> np.ndarray:
        return self.log_normalizers.sum(-1) - self._average(self.natural)

    def sequence_entropies(self) -> np.ndarray:
        from ..kernels.discrete_chain import forward_backward

        layout, natural = self.layout, self.natural
        steps = np.vecdot(natural["onehot"], self.probs) + np.vecdot(
            natural["first onehot"], self.expect("first onehot", False)
        )
        if layout.varies(natural["pair"]):
            return self.log_normalizers - layout.sequence_totals(steps + (natural["pair"] * self.pairs).sum((-2, -1)))
        pairs = layout.split(forward_backward(*_potentials(layout, natural, self.allowed), per_sequence=True).pairs)
        return self.log_normalizers - layout.sequence_totals(steps) - (natural["pair"] * pairs).sum((-2, -1))

    def log_density(self, paths: np.ndarray) -> np.ndarray:
        """(samples,), of paths (samples, *plates, time) for all the chains."""
        unary, initial, transition, starts = _potentials(self.layout, self.natural, self.allowed)
        paths, steps = paths.reshape(len(paths), -1).astype(np.intp), np.arange(len(unary))
        sequence, later = np.searchsorted(starts, steps, "right") - 1, np.delete(steps, starts[:-1])
        slots = later if len(transition) == len(steps) else np.minimum(sequence[later], len(transition) - 1)
        total = unary[steps, paths].sum(1) + transition[slots, paths[:, later - 1], paths[:, later]].sum(1)
        total += initial[np.minimum(sequence[starts[:-1]], len(initial) - 1), paths[:, starts[:-1]]].sum(1)
        return total - self.log_normalizers.sum()

    def kl(self, other: Self) -> np.ndarray:
        shift = self._average(difference(other.natural, self.natural))
        return (other.log_normalizers - self.log_normalizers).sum(-1) - shift

    def most_probable_path(self) -> np.ndarray:
        from ..kernels.discrete_chain import viterbi

        return self.layout.split(viterbi(*_potentials(self.layout, self.natural, self.allowed)))

    def paths(self, rng: np.random.Generator, samples: int) -> np.ndarray:
        from ..kernels.discrete_chain import sample_paths

        uniforms = rng.random((samples, self.layout.chains * self.layout.length))
        return sample_paths(*_potentials(self.layout, self.natural, self.allowed), uniforms)


def _potentials(
    layout: Layout, natural: Natural, allowed: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    unary, pair = natural["onehot"], natural["pair"]
    unary = layout.by_step(unary if allowed is None else np.where(allowed, unary, -np.inf))
    if len(unary) < layout.chains * layout.length:
        unary = np.broadcast_to(unary, (layout.chains * layout.length, unary.shape[1]))
    transition = layout.by_step(pair) if layout.varies(pair) else layout.by_sequence(pair)
    return unary, layout.by_sequence(natural["first onehot"]), transition, layout.all_starts


@dataclass(eq=False)
class DiscretePath(DiscreteBelief):
    """Reads as each step's own probabilities, and is drawn as whole paths."""

    chain: DiscreteChain

    def arrays(self) -> dict[str, np.ndarray]:
        return {"probs": self.probs, "log_probs": self.log_probs}

    @property
    def pairwise(self) -> np.ndarray:
        """(*plates, time, K, K): the probability of j at the step before and k at this one; zero at a start."""
        return self.chain.expect("pair", summed=False)

    @property
    def most_probable_path(self) -> np.ndarray:
        return self.chain.most_probable_path()

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return self.chain.paths(rng, int(np.prod(size[: len(size) - self.probs.ndim + 1]))).reshape(size)
