"""The belief over a chain of discrete states. Its statistics are "onehot", "first onehot" and "pair"."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from ..kernels.contraction.lazy import LazyArray
from .base import Natural, Shape
from .categorical import DiscreteBelief
from .chain import Chain

Potentials = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


class _Smoothed(NamedTuple):
    probs: np.ndarray  # (*plates, time, K)
    pairs: np.ndarray  # (*plates, 1, sequences or time, K, K)
    log_normalizers: np.ndarray  # (*plates, sequences)


@dataclass(eq=False)
class DiscreteChain(Chain):
    """It is smoothed when it is first read. `parameters` are natural, and a large one may be lazy.

    `allowed` is None, or marks the states (*plates, time, K) that the observed steps leave possible.
    """

    parameters: dict[str, np.ndarray | LazyArray]
    allowed: np.ndarray | None

    @property
    def natural(self) -> Natural:
        return {name: x.get() if isinstance(x, LazyArray) else x for name, x in self.parameters.items()}

    def _potentials(self) -> Potentials:
        """As the kernels take them."""
        layout, natural = self.layout, self.natural
        unary, pair = natural["onehot"], natural["pair"]
        unary = layout.every_step(unary if self.allowed is None else np.where(self.allowed, unary, -np.inf))
        transition = layout.by_step(pair) if layout.varies(pair) else layout.by_sequence(pair)
        return unary, layout.by_sequence(natural["first onehot"]), transition, layout.all_starts

    def _smooth(self, slots: int) -> _Smoothed:
        """With this many pairs for each chain, or with one for each step if the transition varies."""
        from ..kernels.chains.discrete import forward_backward

        return _Smoothed(*map(self.layout.split, forward_backward(*self._potentials(), self.layout.chains * slots)))

    @cached_property
    def _smoothed(self) -> _Smoothed:
        return self._smooth(1 if self.layout.chains == 1 else len(self.layout.firsts))

    def forget(self) -> None:
        """Frees what can be computed again."""
        vars(self).pop("_smoothed", None)

    @property
    def probs(self) -> np.ndarray:
        return self._smoothed.probs

    @property
    def log_normalizers(self) -> np.ndarray:
        return self._smoothed.log_normalizers

    def expect(self, statistic: str, summed: bool) -> np.ndarray:
        """(*plates, time, ...); if `summed`, the total along time."""
        layout, (probs, pairs, _) = self.layout, self._smoothed
        if statistic == "first onehot":
            return layout.total(layout.at(probs, layout.firsts)) if summed else layout.staged(probs, "first")
        if statistic == "onehot":
            return self.expect("first onehot", True) + layout.total(pairs).sum(-2) if summed else probs
        if summed:
            return layout.total(pairs)
        return pairs if pairs.shape[layout.time] == layout.length else self._smooth(layout.length).pairs

    def _unary_averages(self, unary: np.ndarray) -> np.ndarray:
        """(*plates, time)."""
        from ..kernels.chains.discrete import averages

        return self.layout.split(averages(self.layout.every_step(unary), self.layout.by_step(self.probs)))

    def _average(self, natural: Natural) -> np.ndarray:
        """(*plates,): the sum of some natural parameters times this belief's moments."""
        if not self.layout.varies(natural["onehot"]):
            return self.layout.inner(natural, self.expect)
        others = {name: natural[name] for name in ("first onehot", "pair")}
        return self._unary_averages(natural["onehot"]).sum(-1) + self.layout.inner(others, self.expect)

    @cached_property
    def entropy(self) -> np.ndarray:
        natural = self.natural  # held, so that a lazy array is made only once
        return self.log_normalizers.sum(-1) - self._average(natural)

    def sequence_entropies(self) -> np.ndarray:
        layout, natural = self.layout, self.natural
        probs, pairs, log_normalizers = self._smooth(len(layout.firsts))
        steps = self._unary_averages(natural["onehot"])
        steps += np.vecdot(natural["first onehot"], layout.staged(probs, "first"))
        links = (natural["pair"] * pairs).sum((-2, -1))
        links = layout.sequence_totals(links) if layout.varies(natural["pair"]) else links
        return log_normalizers - layout.sequence_totals(steps) - links

    def log_density(self, paths: np.ndarray) -> np.ndarray:
        """(samples,), of paths (samples, *plates, time) for all the chains."""
        unary, initial, transition, starts = self._potentials()
        paths, steps = paths.reshape(len(paths), -1).astype(np.intp), np.arange(len(unary))
        sequence, later = np.searchsorted(starts, steps, "right") - 1, np.delete(steps, starts[:-1])
        slots = later if len(transition) == len(steps) else np.minimum(sequence[later], len(transition) - 1)
        total = unary[steps, paths].sum(1) + transition[slots, paths[:, later - 1], paths[:, later]].sum(1)
        total += initial[np.minimum(sequence[starts[:-1]], len(initial) - 1), paths[:, starts[:-1]]].sum(1)
        return total - self.log_normalizers.sum()

    def kl(self, other: Self) -> np.ndarray:
        return other.log_normalizers.sum(-1) - self._average(other.natural) - self.entropy

    def paths(self, uniforms: np.ndarray | None = None) -> np.ndarray:
        """(samples, all steps): drawn with `uniforms` of that shape; with none, the most probable."""
        from ..kernels.chains.paths import trace_paths

        return trace_paths(*self._potentials(), uniforms)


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
        return self.chain.paths().reshape(self.probs.shape[:-1])

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return self.chain.paths(rng.random(size).reshape(-1, self.probs[..., 0].size)).reshape(size)
