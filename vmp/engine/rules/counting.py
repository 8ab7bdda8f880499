"""The arithmetic of the collapsed rule: a corpus's expected counts, and the concentrations that predict it best.

Concentrations that fit the counts themselves go wrong both ways: soft counts ask for ever larger ones, and
leave-one-out chances for ever smaller. So a few tokens are *held out*. They take topics, and are in the final counts,
but no other token hears them, and the concentrations are learned from how well the rest predict them.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import gammaln

from ...kernels.assignments import collapsed
from ...kernels.assignments.collapsed import Corpus, padded
from ...kernels.compiled import read_only

STORED = 2**22  # shares; a larger corpus rebuilds them in each pass
_ROUNDS, _PASSES, _STEPS = 2, 5, 3  # a sweep's rounds, each of some passes and then some steps of the concentrations
_ENOUGH, _MOST = 2000, 2**18  # tokens to hold out, and their shares


class Prior(NamedTuple):
    """The concentrations `base` (1 or rows, size) times a `value`; and its Gamma prior, if it is learned."""

    base: np.ndarray
    value: np.ndarray
    shape: Any = None
    rate: Any = None

    def learned(self, successes: np.ndarray, exposure: np.ndarray) -> tuple["Prior", np.ndarray]:
        """With the posterior mean as its value; and the message (2, *value's shape), from statistics (size,)."""
        message = np.stack([successes, exposure]) if self.value.ndim else np.array([successes.sum(), exposure.sum()])
        if self.shape is None:
            return self, message
        return self._replace(value=np.asarray((self.shape + message[0]) / (self.rate + message[1]))), message


class Swept(NamedTuple):
    beliefs: list[np.ndarray]
    held: np.ndarray
    shares: np.ndarray | None
    values: list[np.ndarray]  # of the concentrations
    messages: list[np.ndarray]  # to them: the held-out tokens that are drawn from each prior, and their exposure
    log_evidence: float
    rounding: float  # of that


def held_size(counts: np.ndarray, topics: int) -> int:
    """A tenth of a small corpus, and a fiftieth of a larger one."""
    tokens = counts.sum()
    return int(min(tokens / 10, max(_ENOUGH, min(tokens / 50, _MOST / topics))))


class Counter:
    """For the tokens (N,) of a corpus of `shape` (documents, words), of which `held` are held out."""

    def __init__(self, documents: Any, words: Any, counts: Any, shape: tuple[int, int], held: int) -> None:
        self.order = np.argsort(documents, kind="stable") if (documents[1:] < documents[:-1]).any() else slice(None)
        self.whole = self.heard = Corpus.of(documents[self.order], words[self.order], counts[self.order], shape[0])
        counts, self._chosen = self.whole.counts, np.zeros(0, np.intp)
        self._shape, self.lengths = shape, np.bincount(self.whole.documents, counts, shape[0]).astype(float)
        if held:  # one from each equal run of tokens
            ends, places = counts.cumsum(), np.arange(held) + np.random.default_rng(0).random(held)
            self._chosen = ends.searchsorted(places * (ends[-1] / held), "right").clip(max=len(ends) - 1)
        self._documents, self._words = self.whole.documents[self._chosen], self.whole.words[self._chosen]
        self._copies = np.minimum(counts[self._chosen] / np.bincount(self._chosen)[self._chosen], 1.0)
        if held:
            np.subtract.at(counts := counts.copy(), self._chosen, self._copies)
            self.heard = self.whole._replace(counts=read_only(counts.clip(0, out=counts)))
        self._owners = []  # the rows of each table that the held-out tokens lie in, and what adds them up
        for codes in self._documents, self._words:
            rows, own = np.unique(codes, return_inverse=True)
            self._owners.append((rows, sparse.csr_array((self._copies, (own, np.arange(held))), (len(rows), held))))

    def counted(self, labels: np.ndarray, topics: int) -> list[np.ndarray]:
        """The counts (documents, K) and (words, K) of tokens with these labels (N,), or probabilities (N, K)."""
        labels, corpus = labels[self.order], self.whole
        pairs = zip(corpus[:2], self._shape)
        if labels.ndim == 1:
            return [
                np.bincount(x * np.intp(topics) + labels, corpus.counts, n * topics).reshape(n, -1) for x, n in pairs
            ]
        return [sparse.csc_array((corpus.counts, x, np.arange(len(x) + 1)), (n, len(x))) @ labels for x, n in pairs]

    def sweep(self, beliefs: Any, used: Any, held: np.ndarray, shares: Any, alpha: Prior, eta: Prior) -> Swept:
        """Several passes, from the Dirichlets' `beliefs` (documents, K) and (K, words), which hold the priors `used`.

        `held` (H, K) are the held-out tokens' shares in them, and `shares` (N, K or more) all the tokens', or None.
        """
        topics, tables = len(beliefs[1]), [padded(beliefs[0]), padded(beliefs[1].T)]
        tables[0][:, :topics] -= used[0]
        tables[1][:, :topics] -= used[1].T
        self._add(tables, -held)
        stores = len(self.whole.words) * tables[0].shape[1] <= STORED
        fresh = shares is None
        shares = padded(np.broadcast_to(0.0, (len(self.whole.words) * stores, topics)) if shares is None else shares)
        messages = [np.zeros((2, *x.value.shape)) for x in (alpha, eta)]
        for _ in range(_ROUNDS):
            priors, unseen = _laid_out(alpha, eta)
            totals = _totals(tables[1], unseen)
            for _ in range(_PASSES):
                if stores and not fresh:
                    collapsed.stored_pass(self.heard, shares, (*tables, *priors, totals))
                else:
                    tables[1], fresh = collapsed.rebuilt_pass(self.heard, shares, (*tables, *priors, totals)), False
                    totals = _totals(tables[1], unseen)
            if len(held):
                alpha, eta, held, messages = self._learn(tables, (totals - unseen)[:topics], alpha, eta)
        self._add(tables, held)
        priors, unseen = _laid_out(alpha, eta)
        totals, mass = _totals(tables[1], unseen), priors[0].sum(1)
        evidence, error = collapsed.log_evidence(self.whole, shares, (*tables, *priors, totals))
        evidence += (gammaln(mass) - gammaln(mass + self.lengths)).sum() + (gammaln(unseen) - gammaln(totals)).sum()
        new = [np.maximum(tables.pop(0)[:, :topics], 0.0), np.maximum(tables.pop()[:, :topics].T, 0.0, order="C")]
        for belief, prior in zip(new, (alpha, eta)):
            belief += prior.base * prior.value
        return Swept(new, held, shares if stores else None, [alpha.value, eta.value], messages, evidence, error)

    def _add(self, tables: list[np.ndarray], held: np.ndarray) -> None:
        for table, (rows, adder) in zip(tables, self._owners) if len(held) else ():
            table[rows, : held.shape[1]] += adder @ held

    def _learn(self, tables: list[np.ndarray], sizes: np.ndarray, alpha: Prior, eta: Prior) -> tuple[Any, ...]:
        """Steps of EM on the held-out tokens' chances, in which each is drawn from the counts or else from a prior."""
        topics, copies = len(sizes), self._copies
        left, right = (np.maximum(x[rows, :topics], 0.0) for x, rows in zip(tables, (self._documents, self._words)))
        lengths, base = left @ np.ones(topics), alpha.base[self._documents] if len(alpha.base) > 1 else alpha.base
        for _ in range(_STEPS):
            a, e = base * alpha.value, eta.base * eta.value
            seen, totals = e[:, self._words].T, np.maximum(sizes, 0.0) + e.sum(1)
            mixes, chances = left + a, (right + seen) / totals
            weights = copies / np.einsum("hk,hk->h", mixes, chances)
            exposure = (copies / (lengths + a.sum(1))) @ np.broadcast_to(base, left.shape)
            alpha, to_alpha = alpha.learned(weights @ (a * chances), exposure)
            drawn = np.bincount(self._words, weights * ((mixes * seen) @ (1 / totals)), e.shape[1])
            mixes *= chances
            rates = weights @ mixes / totals
            eta, to_eta = eta.learned(drawn, rates @ eta.base if len(e) > 1 else rates.sum() * eta.base[0])
        return alpha, eta, mixes / (mixes @ np.ones(topics))[:, None], [to_alpha, to_eta]


def _laid_out(alpha: Prior, eta: Prior) -> tuple[list[np.ndarray], np.ndarray]:
    """The concentrations as the kernels take them; and each topic's total of its own, with 1 for the padding."""
    a, e = alpha.base * alpha.value, eta.base * eta.value
    rows = e.T[:1] if (e == e[:, :1]).all() else e.T
    priors = [padded(a), padded(np.broadcast_to(rows, (len(rows), a.shape[1])))]
    unseen = np.ones(priors[0].shape[1])
    unseen[: a.shape[1]] = e.sum(1)
    return priors, unseen


def _totals(by_word: np.ndarray, unseen: np.ndarray) -> np.ndarray:
    return np.maximum(np.ones(len(by_word)) @ by_word, 0.0) + unseen
