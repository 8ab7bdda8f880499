"""Integrating a density of a few coordinates whose values are cheap in batches, by adaptive importance sampling.

Each round fits a mixture of Gaussians to the weighted draws so far, and draws from it (Cappe and others, 2008). Until
the weights are even enough they are tempered, which leads from a wide start to the mass, and finds several modes.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from ...errors import NumericalError
from ...kernels.special import LOG_2PI, softmax

_POWERS = np.linspace(-1, 1, 11) + 1e-6  # of Box and Cox's transform
_PLAIN = 1e-9  # the power that changes nothing
_KEPT = 0.12, 0.3  # of a batch, the effective size that tempering leaves: more in a larger one, which is a cheaper one
_WIDE = 0.2, 2.0  # the share and the width of a Gaussian that guards the mixture's tails
_FARTHEST = 0.003  # the mass of a tail, down to which it is favoured
_STEPS = np.sqrt([2, 3, 5, 7, 11, 13, 17, 19])
_NEAR = 0.6  # the power from which earlier rounds are worth keeping
_MOST_COMPONENTS, _FEW = 8, 600  # and the points that stand for a sample


class Sample(NamedTuple):
    """`points` (M, d) with their `masses`, the log integral after each round, and whether the weights settled."""

    points: np.ndarray
    masses: np.ndarray
    log_totals: list[float]
    settled: bool


def _effective(masses: np.ndarray) -> float:
    return float(1 / (masses @ masses))


def evenly(masses: np.ndarray, count: int, offset: float = 0.5) -> np.ndarray:
    """So many positions, each about as often as its mass says."""
    return np.searchsorted(np.cumsum(masses)[:-1], (np.arange(count) + offset) / count)


def _caution(size: int) -> float:
    """The share of the usual widening that so many coordinates can afford, since it costs in each of them."""
    return min(1.0, 10 / size)


def _log_sum(logs: np.ndarray) -> np.ndarray:
    """Along the first axis."""
    peak = np.maximum(logs.max(0), -1e300)
    return peak + np.log(np.exp(logs - peak).sum(0))


def _even_normals(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Standard normals (count, size). A Kronecker sequence spreads the first columns of any run of rows."""
    scores, steps = rng.standard_normal((count, size)), _STEPS[:size]
    scores[:, : len(steps)] = special.ndtri((rng.random(len(steps)) + np.arange(count)[:, None] * steps) % 1)
    return scores


def _warped(points: np.ndarray, centre: Any, powers: Any) -> np.ndarray:
    return np.expm1(np.minimum(powers * (points - centre), 50)) / powers


class Proposal:
    """A mixture of Gaussians, in coordinates that `powers` have rid of skew, as the log of a spread near zero has."""

    def __init__(
        self, shares: np.ndarray, means: np.ndarray, covariances: np.ndarray, centre: Any = 0.0, powers: Any = _PLAIN
    ) -> None:
        self._shares, self._means, self._roots = shares / shares.sum(), means, np.linalg.cholesky(covariances)
        self._centre, self._powers = centre + np.zeros(means.shape[1]), powers + np.zeros(means.shape[1])
        self._whiteners = np.linalg.inv(self._roots).mT
        volumes = np.log(self._roots.diagonal(0, 1, 2)).sum(1) + 0.5 * means.shape[1] * LOG_2PI
        self._heights = np.log(self._shares) - volumes

    @classmethod
    def at(cls, shares: np.ndarray, points: np.ndarray, covariances: np.ndarray) -> Self:
        """About some Gaussians (K,), (K, d), (K, d, d), with heavier tails."""
        return cls(np.r_[shares, shares / 3], np.r_[points, points], np.r_[1.2 * covariances, 3 * covariances])

    @classmethod
    def fitted(cls, points: np.ndarray, masses: np.ndarray, skewed: np.ndarray, rng: np.random.Generator) -> Self:
        effective, size = _effective(masses), points.shape[1]
        heavy = masses > 1e-3 / len(masses)
        points, masses = points[heavy], masses[heavy] / masses[heavy].sum()
        centre = masses @ points
        units = np.where(skewed, 1.0, (masses @ (points - centre) ** 2 + 1e-300) ** -0.5)
        trials = _warped(points[evenly(masses, _FEW)], centre, _POWERS[:, None, None] * units)
        powers = _POWERS[trials.var(1).argmin(0)] * units  # the likeliest under a Gaussian
        warped = _warped(points, centre, powers)
        mean = masses @ warped
        whole = (warped - mean).T @ ((warped - mean) * masses[:, None])
        whole += np.diag(whole.diagonal() / effective + 1e-14 / units**2)
        count = int(np.clip(effective / max(6 * size + 6, size**2), 1, _MOST_COMPONENTS))
        shares, covariances = np.full(count, 1 / count), np.tile(whole, (count, 1, 1))
        means = warped[rng.choice(len(masses), count, p=masses)] if count > 1 else mean[None]
        for _ in range(6 * (count > 1)):  # EM, with a prior that keeps a light component wide
            logs = cls(shares, means, covariances)._components(warped)
            owned = np.exp(logs - _log_sum(logs)) * masses
            shares = owned.sum(1) + 1e-12
            means = owned @ warped / shares[:, None]
            gaps, prior = warped - means[:, None], (size + 2) / effective
            covariances = (gaps.mT @ (gaps * owned[..., None]) + prior * whole) / (shares + prior)[:, None, None]
        share, width = _WIDE
        covariances = np.r_[covariances * (1 + 0.15 * _caution(size) + size / effective), [width**2 * whole]]
        return cls(np.r_[(1 - share) * shares, share], np.r_[means, [mean]], covariances, centre, powers)

    def _components(self, warped: np.ndarray) -> np.ndarray:
        scores = (warped - self._means[:, None]) @ self._whiteners
        return self._heights[:, None] - 0.5 * np.einsum("knd,knd->kn", scores, scores)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        return (
            _log_sum(self._components(_warped(points, self._centre, self._powers)))
            + (points - self._centre) @ self._powers
        )

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Those of `count` draws, in mirrored pairs, that lie within the transform's range."""
        which = evenly(self._shares, count // 2, rng.random())
        moves = np.einsum("nij,nj->ni", self._roots[which], _even_normals(len(which), len(self._centre), rng))
        scaled = self._powers * np.r_[self._means[which] + moves, self._means[which] - moves]
        return self._centre + np.log1p(scaled[(scaled > -1).all(1)]) / self._powers


class _Round(NamedTuple):
    """The `points` that so many `draws` gave, their log densities, and what is `known` of each proposal's there."""

    proposal: Proposal
    draws: int
    points: np.ndarray
    logs: np.ndarray
    known: dict[Proposal, np.ndarray]

    def weights(self, rounds: list["_Round"]) -> np.ndarray:
        """Their logs, as if the points came from the mixture of all those rounds' proposals."""
        for other in (x for x in rounds if x.proposal not in self.known):
            self.known[other.proposal] = other.proposal.log_density(self.points) + math.log(other.draws)
        return self.logs - _log_sum(np.array([self.known[x.proposal] for x in rounds]))


def tempered(logs: np.ndarray, wanted: float) -> tuple[np.ndarray, float]:
    """Masses with at least that effective size, and the power of the weights that gives them."""
    logs, low, high = logs - logs.max(), -30.0, 0.0
    for _ in range(12 * (_effective(softmax(logs)[0]) < wanted)):
        middle = 0.5 * (low + high)
        low, high = (middle, high) if _effective(softmax(math.exp(middle) * logs)[0]) >= wanted else (low, middle)
    return softmax(math.exp(high) * logs)[0], math.exp(high)


def outlying(points: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """A log weight that favours each coordinate's tails, where an interval ends, and a thin arm may begin."""
    order, least = points.argsort(0), np.empty(points.shape)
    below = masses[order].cumsum(0) - masses[order] / 2
    np.put_along_axis(least, order, np.minimum(below, 1 - below), 0)
    return -np.log(np.maximum(least.min(1), _FARTHEST))


def sample(
    log_density: Callable[[np.ndarray], np.ndarray],
    proposal: Proposal,
    skewed: np.ndarray,
    batch: int,
    rng: np.random.Generator,
    most_rounds: int = 120,
    tails: float = 0.4,
) -> Sample:
    """`log_density` maps (n, d) to (n,), and `skewed` (d,) marks the logs of positive numbers.

    The first round draws from `proposal`. The effective size in the end is about three times `batch`.
    Later rounds seek the `tails`, from not at all at 0, to each tenth of a tail as much as the rest of it at 1.
    """
    rounds, totals, count = list[_Round](), list[float](), 2 * batch
    kept = batch * float(np.clip(batch / 2000, *_KEPT)) + len(skewed)
    for _ in range(most_rounds):
        rounds.append(_Round(proposal, count, new := proposal.draw(count, rng), log_density(new), {}))
        points, weights = map(np.concatenate, zip(*((x.points, x.weights(rounds)) for x in rounds)))
        if np.isfinite(weights).sum() <= len(skewed):
            raise NumericalError("the likelihood is not finite at the parameters that were tried.")
        totals.append(float(_log_sum(weights)))
        masses, power = tempered(weights, min(kept, 0.5 * np.isfinite(weights).sum()))
        patience = 16 if _effective(masses) > batch else 40
        if (power == 1 and _effective(masses) > 3 * batch) or len(masses) > patience * batch:
            break
        count = batch * (1 + (_effective(masses) > batch / 2))
        if power == 1:
            masses = tempered(weights + tails * _caution(len(skewed)) * outlying(points, masses), kept)[0]
        proposal, rounds = Proposal.fitted(points, masses, skewed, rng), rounds[-1 if power < _NEAR else 0 :]
    masses = softmax(weights)[0]
    settled = _effective(masses) > batch / 4
    masses = np.minimum(masses, 1 / math.sqrt(len(masses)))  # so that no one draw holds much (Ionides, 2008)
    return Sample(points[masses > 1e-10], masses[masses > 1e-10] / masses.sum(), totals, settled)


def representatives(
    values: np.ndarray, masses: np.ndarray, count: int, ties: float = 0.5, farthest: float = 5.0
) -> np.ndarray:
    """The positions of `count` of `values` (M, d) whose plain average has about the moments of them all.

    A correlation counts `ties` times as much as a variance, and no value as more than `farthest` sds out.
    """
    scores = values - masses @ values
    scores = np.clip(scores / np.sqrt(masses @ scores**2 + 1e-300), -farthest, farthest)
    pairs = np.triu_indices(scores.shape[1], 1)
    features = np.c_[2 * scores, scores**2, ties * scores[:, pairs[0]] * scores[:, pairs[1]]]
    candidates = evenly(masses, _FEW)
    gaps = features[candidates] - masses @ features
    chosen, lengths = np.arange(count) * len(gaps) // count, (gaps**2).sum(1)
    for k in np.tile(np.arange(count), 3):  # each in turn gives way to the best in its place
        chosen[k] = np.argmin(lengths + 2 * gaps @ (gaps[chosen].sum(0) - gaps[chosen[k]]))
    return candidates[chosen]
