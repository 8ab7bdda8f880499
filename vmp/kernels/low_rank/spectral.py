"""PCA and factor analysis of a complete table, as a search over the noise and the rank alone.

Given the noise, each component of the variational posterior is a closed form of one singular value of the whitened
table (Nakajima, Tomioka, Sugiyama and Babacan, 2015). That is exact where the columns share their noise, and close
otherwise. The noise then follows by Fisher scoring, from many starts side by side: the optima of a factor analysis
differ in which columns a component all but copies.
"""

from typing import Any, NamedTuple

import numpy as np

from . import ridges
from .spreads import Spread

_SPARE = 30  # singular vectors that are kept, beyond twice the rank
_GRAM = 400  # columns; with more, a sketch is quicker than their covariance
_DENSE = 200  # columns; with more, the Fisher information is near its diagonal
_WORK = 2e6  # of the eigendecompositions in one step of all the starts
_MOST_STARTS, _MOST_ROUNDS, _MOST_STEPS = 16, 8, 40
_COPIED = 0.2  # the noise's share of a column's variance, under which other optima are likely
_SAME = 0.1  # nats


class Priors(NamedTuple):
    """The scores are standard normal. A loading's precision is its column's `unit` times a relevance."""

    noise: Spread  # with one number, or one for `each` column
    relevance: Spread
    unit: np.ndarray
    centred: bool  # whether each column's mean is learned
    has_ridges: bool = False  # whether the objective counts what `ridges` gives back


class Factors(NamedTuple):
    """Means (rows or columns, rank), and variances that broadcast to them."""

    scores: np.ndarray
    score_variance: np.ndarray
    loadings: np.ndarray
    loading_variance: np.ndarray
    noise: np.ndarray  # (columns,): variances


class _Trials(NamedTuple):
    """Each array's first axis runs over the starts."""

    logs: np.ndarray  # of the noise's variances
    elbo: np.ndarray
    step: np.ndarray
    promise: np.ndarray  # what that step should gain
    gains: np.ndarray  # each component's
    signal: np.ndarray  # each component's ratio to the noise; 0 for one that is off
    axes: np.ndarray  # (starts, columns, rank), orthonormal
    prior: np.ndarray  # each component's prior variance

    def at(self, index: Any) -> "_Trials":
        return _Trials(*(x[index] for x in self))


class _Profile:
    """The ELBO as a function of the noise and the rank."""

    def __init__(self, table: np.ndarray, rank: int, priors: Priors, rng: np.random.Generator) -> None:
        self.table, self.rank, self.priors, self.rng = table, rank, priors, rng
        self.rows, self.columns = table.shape
        self.squares = np.einsum("nd,nd->d", table, table)
        self.variances = (self.squares + 2 * priors.noise.rate) / self.rows
        self.size = min(*table.shape, 2 * rank + _SPARE)
        self._gram = table.T @ table if self.columns <= min(self.rows, _GRAM) else None
        self.is_free = priors.noise.each and not np.any(priors.noise.known)
        # A weak prior on each relevance shrinks a component as so many more rows and columns would.
        self.extra = np.full(min(rank, self.size), 2 * min(priors.relevance.shape, 0.25) * priors.relevance.each)
        self.extra -= priors.has_ridges * np.arange(len(self.extra))
        self.aspect = (self.columns + self.extra) / (self.rows + self.extra)

    def sketch(self, noise: np.ndarray) -> None:
        """Keeps `size` combinations of the rows: those that hold the most of the table, whitened by this noise."""
        table, scale = self.table, np.sqrt(noise)
        if self._gram is not None:
            scale = scale if self.size < self.columns else np.sqrt(self.variances)  # which keeps small columns' digits
            values, vectors = np.linalg.eigh(self._gram / scale / scale[:, None])
            self.root = (vectors * np.sqrt(np.maximum(values, 0))).T[-self.size :] * scale
        elif self.size < min(table.shape):
            axes = self.rng.standard_normal((self.size, self.columns))
            for _ in range(3):
                self.root = np.linalg.qr(table @ (axes / scale).T)[0].T @ table
                axes = self.root / scale
        else:
            self.root = table if self.rows == self.size else np.linalg.qr(table, "r")
        self.rest = np.maximum(self.squares - (self.root**2).sum(0), 0) * (self.size < min(table.shape))
        if not self.is_free:
            _, values, axes = np.linalg.svd(self.root / np.sqrt(noise), full_matrices=False)
            self._fixed = noise[0], values[None] ** 2, axes.T[None, :, : self.rank]

    def spectrum(self, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of the whitened table: its squared singular values, falling, and its leading right vectors."""
        if not self.is_free:
            first, values, axes = self._fixed
            return values * (first / noise[:, :1]), np.broadcast_to(axes, (len(noise), *axes.shape[1:]))
        root = self.root / np.sqrt(noise)[:, None]
        values, vectors = np.linalg.eigh(root @ root.mT)
        values = np.maximum(values[:, ::-1], 1e-300)
        return values, root.mT @ (vectors[..., ::-1] / np.sqrt(values)[:, None])[..., : self.rank]

    def tried(self, logs: np.ndarray, ranks: np.ndarray) -> _Trials:
        (noise_prior, relevance, unit, centred, has_ridges), rows, columns = self.priors, self.rows, self.columns
        noise, aspect, longer = np.exp(logs) * np.ones(columns), self.aspect, rows + self.extra
        everything, axes = self.spectrum(noise)
        values = everything[:, : self.rank]
        half = (values / longer - 1 - aspect) / 2
        live = np.logical_and.accumulate(half > aspect**0.5, 1) & (np.arange(values.shape[1]) < ranks[:, None])
        signal = np.where(live, half + np.sqrt(half**2 - aspect), 1.0)
        told, shares = signal / (signal + aspect), axes**2 * live[:, None]
        means, unexplained = signal - columns * told / longer, longer * (1 + aspect + aspect / signal)

        # The relevances, which pay for what the data says of each loading
        noise_in_units = (unit * noise)[..., None]
        prior = (noise_in_units * (shares * means[:, None] + told[:, None] / longer)).sum(1) / (aspect * longer)
        load, rate = rows / noise_in_units, relevance.rate or 1e-12 * prior.min()
        idle = 2 * rate / (relevance.shape + np.sqrt(relevance.shape**2 + 2 * rate * load.sum(1)))
        prior = np.column_stack([np.where(live, prior, idle), idle])
        ratios = load * (prior * np.column_stack([np.where(live, longer / rows, 1.0), np.ones(len(live))]))[:, None]
        costs = 0.5 * np.log1p(ratios).sum(1) - relevance.energy(1 / prior, 0.0, 0)
        left = np.where(live, unexplained + rows * np.log1p(signal), values)
        freedom, off = rows - centred, self.rank - values.shape[1]
        tail = everything[:, self.rank :].sum(1) + (self.rest / noise).sum(1)
        elbo = -0.5 * (tail + left.sum(1) + freedom * np.log(noise).sum(1)) - costs[:, :-1].sum(1) - off * costs[:, -1]
        elbo += noise_prior.energy(np.exp(-logs), 0.0, 0).sum(1)

        # Each column's expected squared error, over its noise
        ratios /= 1 + ratios
        errors = np.einsum("bdk,bk->bd", shares, unexplained - 2 * self.extra - columns * told)
        errors += ratios[..., :-1].sum(2) + off * ratios[..., -1]
        if self.is_free:
            errors += self.squares / noise - np.einsum("bdk,bk->bd", shares, values)
        else:
            errors += ((tail + (values * ~live).sum(1)) / columns)[:, None]
        if has_ridges:
            errors -= ridges.ways(live.sum(1, keepdims=True), centred) / columns
        step, promise = self._step((errors - freedom) / 2, logs, axes * live[:, None])
        gains = 0.5 * (values - left) - costs[:, :-1] + costs[:, -1:]
        return _Trials(logs, np.nan_to_num(elbo, nan=-np.inf), step, promise, gains, signal * live, axes, prior)

    def _step(self, slope: np.ndarray, logs: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Fisher scoring in the noise's logs, damped where a column is all but copied and the information vanishes."""
        prior, copied = self.priors.noise, (axes**2).sum(2)
        if np.any(prior.known):
            return np.zeros_like(logs), np.zeros(len(logs))
        live, pull = copied.sum(1, keepdims=True), prior.rate * np.exp(-logs)
        slope = (slope if prior.each else slope.sum(1, keepdims=True)) + pull - prior.shape
        damping = pull + 0.3 * np.abs(slope) + 0.5 * (1 + live) * (copied if prior.each else 1.0) + 0.1
        if not prior.each:
            step = slope / ((self.rows - live) * (self.columns - live) / 2 + damping)
        elif self.columns > _DENSE:
            step = slope / (self.rows / 2 * (1 - copied) ** 2 + damping)
        else:
            eye = np.eye(self.columns)
            information = self.rows / 2 * (eye - axes @ axes.mT) ** 2 + eye * damping[:, None]
            step = np.linalg.solve(information, slope[..., None])[..., 0].clip(-3, 3)
        return step, (step * slope).sum(1) / 2

    def climbed(self, noise: np.ndarray, ranks: Any, rival: float = -np.inf, pace: float = _SAME / 4) -> _Trials:
        """From variances (starts, columns or 1), until each start settles or plainly will not be the best."""
        ranks = np.asarray(ranks)
        best = _Trials(*map(np.array, self.tried(np.log(noise), ranks)))
        lengths = np.ones((len(noise), 1))
        for count in range(_MOST_STEPS):
            behind = max(rival, best.elbo.max()) - best.elbo
            promise = best.promise * lengths[:, 0]
            going = np.flatnonzero((promise > pace) & (lengths[:, 0] > 0.01) & ((count < 2) | (30 * promise > behind)))
            if not len(going):
                break
            trial = self.tried((best.logs + lengths * best.step)[going], ranks[going])
            better = trial.elbo > best.elbo[going]
            lengths[going] = np.minimum(lengths[going] * np.where(better, 2.0, 0.25)[:, None], 1.0)
            for kept, new in zip(best, trial):
                kept[going[better]] = new[better]
        return best.at(np.argsort(-best.elbo))


def _shared_noise(profile: _Profile) -> _Trials:
    """Every rank is tried, with the noise that it leaves."""
    prior, ranks = profile.priors.noise, np.arange(min(profile.rank, profile.size) + 1)
    if profile.priors.has_ridges:  # which would leave the noise no degree of freedom, at the full rank
        ranks = ranks[: max(min(profile.rows - 1, profile.columns), 1)]
    known = np.any(prior.known)
    profile.sketch(np.ones(profile.columns) / (prior.known if known else 1.0))
    if known:
        return profile.climbed(np.ones((len(ranks), profile.columns)) / prior.known, ranks)
    values = profile.spectrum(np.ones((1, 1)))[0][0]
    tails = np.append(np.cumsum(values[::-1])[::-1], 0.0)[ranks] + profile.rest.sum()
    freedom = np.maximum((profile.rows - 1 - ranks) * (profile.columns - ranks), 1)
    noise = prior.updated(tails, freedom)[:, None]
    if not profile.priors.has_ridges:
        return profile.climbed(noise, ranks, pace=1e-6)
    trials = profile.tried(np.log(noise), ranks)
    for _ in range(_MOST_STEPS):  # no line search, which would stop where a component is about to die
        if (trials.promise < 1e-6).all():
            break
        trials = profile.tried(trials.logs + trials.step, (trials.signal > 0).sum(1))
    evidence = trials.elbo + ridges.missed(trials.signal, profile.table.shape, profile.rank, profile.priors.centred)
    return trials.at(np.argsort(-evidence))


def _shaken(shares: np.ndarray, count: int, rank: int, rng: np.random.Generator) -> np.ndarray:
    """Shares of noise (count, columns), in which some copied columns are let go and others are taken."""
    draws = rng.random((3, count, len(shares)))
    fresh = np.arange(count)[:, None] % 3 == 0
    shares = np.where(fresh | (shares < _COPIED) & (draws[0] < 0.5), 0.3 + 0.7 * draws[1], shares)
    taken = draws[2].argsort(1) < rng.integers(1, np.where(fresh, rank, min(rank, 2)) + 1)
    return np.where(taken, 0.02 * shares, shares)


def _own_noise(profile: _Profile, at_random: bool) -> _Trials:
    variances, rng, rank = profile.variances, profile.rng, min(profile.rank, profile.size)
    profile.sketch(variances)
    if at_random:
        return profile.climbed(_shaken(variances, 1, rank, rng) * variances, [rank])
    # What the other columns leave of each bounds its noise, and is the usual start.
    root = profile.root / np.sqrt(variances)
    unexplained = np.full(profile.columns, 0.3)
    if profile.size == profile.columns < profile.rows:
        unexplained = 1 / np.linalg.inv(root.T @ root / profile.rows + 1e-9 * np.eye(profile.columns)).diagonal()
    shares = np.array([0.85 * unexplained, np.full(profile.columns, 0.6), unexplained])
    found = profile.climbed(shares * variances, [rank, rank, rank - 1])
    agreed = found.elbo[0] - found.elbo[1] < 1 or found.signal[0, -1] > 0 == found.signal[2, -1]
    best, quiet = found.at([0]), 0
    starts = int(np.clip(_WORK / (profile.size**2 * (profile.size + profile.columns)), 2, _MOST_STARTS))
    for _ in range(_MOST_ROUNDS):
        shares, live = np.exp(best.logs[0]) / variances, int((best.signal > 0).sum())
        in_doubt = shares.min() < _COPIED or not agreed or best.gains[0, max(live - 1, 0)] < 0.1 * profile.rows
        if quiet > (shares.min() < _COPIED) or not (in_doubt or live < rank):
            break
        ranks = np.clip([live + 1, live - 1, live - 2, (best.gains > 0).sum()], 0, rank)
        near = np.array([0.8 * shares, *[np.maximum(shares, x) for x in (0.0, 0.05, 0.1)]])
        count = starts * in_doubt
        ranks = np.append(ranks, np.clip(live + rng.choice([-1, 0, 0, 0, 1], count), 1, rank))
        found = profile.climbed(
            np.vstack([near, _shaken(shares, count, max(live, 1), rng)]) * variances, ranks, best.elbo[0]
        )
        quiet = 0 if found.elbo[0] > best.elbo[0] + _SAME else quiet + 1
        best = best if quiet else found.at([0])
    if profile.size < min(profile.table.shape):
        profile.sketch(np.exp(best.logs[0]))
    return profile.climbed(np.exp(best.logs), (best.signal > 0).sum(1), pace=1e-4)


def impute(table: np.ndarray, gaps: np.ndarray, rng: np.random.Generator) -> None:
    """Draws the gaps of a tall table in place, by chained regressions, so that it keeps the covariance of the rest."""
    rows = {column: np.flatnonzero(gaps[:, column]) for column in np.flatnonzero(gaps.any(0))}
    changing = gaps.any(1)
    fixed, total = table[~changing].T @ table[~changing], table[~changing].sum(0)
    for _ in range(int(np.clip(100 * gaps.mean(0).max(), 3, 25))):
        part = table[changing]
        mean = (total + part.sum(0)) / len(table)
        covariance = (fixed + part.T @ part) / len(table) - np.outer(mean, mean)
        scale = np.sqrt(np.maximum(covariance.diagonal(), 1e-200))
        precision = np.linalg.inv(covariance / scale / scale[:, None] + 1e-10 * np.eye(len(mean)))
        for column, own in rows.items():
            pull = (table[own] - mean) @ (precision[column] / scale) / precision[column, column]
            table[own, column] += scale[column] * (
                rng.standard_normal(len(own)) / precision[column, column] ** 0.5 - pull
            )


@np.errstate(all="ignore")
def best_factors(table: np.ndarray, rank: int, priors: Priors, rng: np.random.Generator, at_random: bool) -> Factors:
    """Of a `table` (rows, columns) less its means. `at_random` is for a further start: it makes no search."""
    profile = _Profile(table, rank, priors, rng)
    best = (_own_noise(profile, at_random) if profile.is_free else _shared_noise(profile)).at(0)
    (rows, columns), noise = table.shape, np.exp(best.logs) * np.ones(table.shape[1])
    wider = (0, rank - len(best.signal))
    least = 0.0 if priors.relevance.each else 0.3 * (columns / rows) ** 0.5  # another prior may keep more
    signal, axes = np.pad(np.maximum(best.signal, least), wider), np.pad(best.axes, ((0, 0), wider))
    scores = table @ (axes / np.sqrt(noise)[:, None])
    extra = np.pad(profile.extra, wider) * (signal > 0)
    longer = rows + extra
    squares = (signal > 0) * (longer - rows / (1 + signal))
    scores *= np.sqrt(squares / np.maximum(np.einsum("nk,nk->k", scores, scores), 1e-300))
    loadings = axes * np.sqrt(
        noise[:, None] * signal * np.maximum(1 - columns / (longer * signal + columns + extra), 0)
    )
    prior = np.pad(best.prior[:-1], wider, constant_values=best.prior[-1])
    prior = np.maximum(prior, np.mean(priors.unit[:, None] * loadings**2, 0))
    variance = 1 / (priors.unit[:, None] / prior + longer / noise[:, None])
    return Factors(scores, 1 / (1 + signal), loadings, variance, noise)
