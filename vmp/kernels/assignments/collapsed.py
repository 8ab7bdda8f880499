"""Passes of the collapsed zero-order rule (CVB0; Asuncion, Welling, Smyth and Teh, 2009) over a corpus.

A token's shares of the topics follow the expected counts of its document and of its word, less its own share of those.
Tables have a row for each document or word, and are `padded` with zeros to whole vectors. A prior has one row if all
are alike. Where the tokens' shares are not stored, each document's are first rebuilt from the counts.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.special import digamma

from ..compiled import inlined, kernel, read_only, reordered_kernel, vector_log
from ..simd import (
    LANES,
    add,
    divide,
    load,
    multiply,
    multiply_add,
    prefetch,
    scratch,
    splat,
    store,
    sum_lanes,
    zero_below,
)
from ..threads import parallel_map, split

_STREAMS = 4  # a token waits for the last one of its document, so distant documents take turns
_REFRESHES = 64  # of the topics' totals, in a pass
_AHEAD = 4  # tokens between a prefetch and its use
_BATCH = 1024  # log Gammas, taken in one loop
_PART = 2**21  # shares, for one thread
_ROOM = 2**20  # entries of the parts' own sums, if there are more than two parts

Tables = tuple[np.ndarray, ...]  # counts by document and by word; their priors; and the topics' totals, with priors


class Corpus(NamedTuple):
    """Tokens (N,) in the order of their documents. Those of document d begin at `starts[d]`."""

    documents: np.ndarray
    words: np.ndarray
    counts: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, documents: np.ndarray, words: np.ndarray, counts: np.ndarray, size: int) -> "Corpus":
        documents, words = (np.ascontiguousarray(codes, np.int32).view() for codes in (documents, words))
        documents.flags.writeable = words.flags.writeable = False  # one layout to compile for, and no copy
        starts = documents.searchsorted(np.arange(size + 1, dtype=np.int32))
        return cls(documents, words, read_only(counts), starts)


def padded(table: np.ndarray) -> np.ndarray:
    """A copy of (rows, K), with rows that fill whole cache lines."""
    width = -(-table.shape[1] // LANES) * LANES
    buffer = np.zeros(len(table) * width + LANES)
    skip = -buffer.ctypes.data % 64 // 8
    wide = buffer[skip : skip + len(table) * width].reshape(-1, width)
    wide[:, : table.shape[1]] = table
    return wide


def stored_pass(corpus: Corpus, shares: np.ndarray, tables: Tables) -> None:
    """Updates each token in turn, and all the tables in place."""
    _in_turn(*corpus[:3], shares, *tables, _unrolled(shares))


def rebuilt_pass(corpus: Corpus, shares: np.ndarray, tables: Tables) -> Any:
    """Updates `by_document` in place, and returns the new `by_word`. It fills `shares`, unless that has no rows."""
    by_word = tables[1]

    def run(part: slice) -> np.ndarray:
        sums = padded(np.broadcast_to(0.0, by_word.shape))
        _by_document(*corpus[1:], part.start, part.stop, shares, *tables, sums, _unrolled(sums))
        return sums

    first, *others = parallel_map(run, _parts(corpus, by_word.shape[1], max(2, _ROOM // by_word.size)))
    for sums in others:
        first += sums
    return first


def log_evidence(corpus: Corpus, shares: np.ndarray, tables: Tables) -> Any:
    """EP's estimate (Minka and Lafferty, 2002) at these shares, but for the terms in the tables' totals alone; and
    its rounding error.
    """
    by_document, by_word, alpha, eta, totals = tables
    slopes = digamma(np.maximum(totals - 0.5, totals / 2))  # of log Gamma, over one token's share

    def run(part: slice) -> float:
        return _evidence(*corpus[1:], part.start, part.stop, shares, *tables, slopes)

    total, copies = sum(parallel_map(run, _parts(corpus, by_word.shape[1], 16))), np.maximum(corpus.counts, 1.0)
    error = 1e-13 * abs(total)
    for codes, counts, prior in (corpus.documents, by_document, alpha), (corpus.words, by_word, eta):
        total += _log_gammas_of_rows(counts, prior, 1.0 - np.bincount(codes, copies, len(counts)))
        total -= _log_gammas_of_rows(0 * prior, prior, np.full(len(prior), len(counts) / len(prior)))
    return total, error


def fit_documents(corpus: Corpus, prior: np.ndarray, topics: np.ndarray, tol: float, most: int, scored: bool) -> Any:
    """New documents' concentrations (D, K) from their `prior`, with the `padded` mean `topics` (V, K) held; if
    `scored`, EP's estimate of each one's log probability; and whether all came within `tol` sds of still.
    """
    result, scores = padded(prior), np.zeros(len(prior) * scored)

    def run(part: slice) -> bool:
        return _fold_in(*corpus[1:], part.start, part.stop, result, scores, topics, prior.shape[1], tol, most)

    settled = all(parallel_map(run, _parts(corpus, 32 * prior.shape[1], 64)))
    return result[:, : prior.shape[1]].copy(), scores, settled


def _parts(corpus: Corpus, width: int, most: int) -> list[slice]:
    """Runs of documents."""
    count = min(len(corpus.words) * width // _PART, most, 16)
    return split(len(corpus.starts) - 1, 1 << max(count.bit_length() - 1, 0))


def _unrolled(table: np.ndarray) -> tuple[int, ...]:
    """A tuple's length is a constant to the compiler, which then unrolls the loops over a row."""
    return (0,) * (table.shape[1] // LANES) if table.shape[1] <= 4 * LANES else ()


@inlined
def _without(counts: Any, row: int, removed: Any, prior: Any, own: int) -> Any:
    return add(zero_below(add(load(counts, row), removed), splat(0.0)), load(prior, own))


@inlined
def _rest(totals: Any, removed: Any, least: Any) -> Any:
    """The topics' totals without a token. Stale ones could fall under its word's part of them."""
    return add(zero_below(multiply_add(least, splat(-1.0), add(totals, removed)), splat(0.0)), least)


@kernel
def _in_turn(
    documents: Any, words: Any, counts: Any, shares: Any, by_document: Any, by_word: Any, alpha: Any, eta: Any,
    totals: Any, unrolled: tuple[int, ...],
) -> None:  # fmt: skip
    width, size = LANES * len(unrolled) or shares.shape[1], len(words)
    product, seen, length = scratch(width), scratch(width), -(-size // _STREAMS)
    each_document, each_word, wait = len(alpha) > 1, len(eta) > 1, 0
    for position in range(length):
        for n in range(position, size, length):
            if wait == 0:  # reading the totals as they change would make every token wait for the last
                wait = 1 + size // _REFRESHES
                for k in range(0, width, LANES):
                    store(seen, k, load(totals, k))
            wait -= 1
            d, w, own, less = documents[n] * width, words[n] * width, n * width, splat(-min(counts[n], 1.0))
            lanes, ahead = splat(0.0), min(n + _AHEAD, size - 1)
            for k in range(0, width, LANES):
                prefetch(shares, ahead * width + k)
                prefetch(by_document, documents[ahead] * width + k)
                prefetch(by_word, words[ahead] * width + k)
                removed = multiply(load(shares, own + k), less)
                left = _without(by_document, d + k, removed, alpha, d * each_document + k)
                right = _without(by_word, w + k, removed, eta, w * each_word + k)
                weights = divide(multiply(left, right), _rest(load(seen, k), removed, right))
                store(product, k, weights)
                lanes = add(lanes, weights)
            scale, copies = splat(1 / (sum_lanes(lanes) + 1e-300)), splat(counts[n])
            for k in range(0, width, LANES):
                new = multiply(load(product, k), scale)
                change = multiply(multiply_add(load(shares, own + k), splat(-1.0), new), copies)
                store(shares, own + k, new)
                store(by_document, d + k, add(load(by_document, d + k), change))
                store(by_word, w + k, add(load(by_word, w + k), change))
                store(totals, k, add(load(totals, k), change))


@kernel
def _by_document(
    words: Any, counts: Any, starts: Any, first: int, last: int, shares: Any, by_document: Any, by_word: Any,
    alpha: Any, eta: Any, totals: Any, sums: Any, unrolled: tuple[int, ...],
) -> None:  # fmt: skip
    width, longest = LANES * len(unrolled) or sums.shape[1], 0
    for document in range(first, last):
        longest = max(longest, starts[document + 1] - starts[document])
    rebuilt, product, inverse, before = scratch(longest * width), scratch(width), scratch(width), scratch(width)
    each_document, each_word = len(alpha) > 1, len(eta) > 1
    for k in range(width):
        inverse[k] = 1 / totals[k]
    for document in range(first, last):
        d, start, stop = document * width, starts[document], starts[document + 1]
        for k in range(0, width, LANES):
            row = _without(by_document, d + k, splat(0.0), alpha, d * each_document + k)
            store(before, k, multiply(row, load(inverse, k)))
            store(by_document, d + k, splat(0.0))
        for n in range(start, stop):
            w, own, lanes = words[n] * width, (n - start) * width, splat(0.0)
            ahead = words[min(n + _AHEAD, len(words) - 1)] * width
            for k in range(0, width, LANES):
                prefetch(by_word, ahead + k)
                prefetch(sums, ahead + k)
                weights = multiply(load(before, k), _without(by_word, w + k, splat(0.0), eta, w * each_word + k))
                store(rebuilt, own + k, weights)
                lanes = add(lanes, weights)
            scale, copies = splat(1 / (sum_lanes(lanes) + 1e-300)), splat(counts[n])
            for k in range(0, width, LANES):
                share = multiply(load(rebuilt, own + k), scale)
                store(rebuilt, own + k, share)
                store(by_document, d + k, multiply_add(share, copies, load(by_document, d + k)))
        for n in range(start, stop):
            w, own, lanes, less = words[n] * width, (n - start) * width, splat(0.0), splat(-min(counts[n], 1.0))
            for k in range(0, width, LANES):
                removed = multiply(load(rebuilt, own + k), less)
                right = multiply(_without(by_word, w + k, removed, eta, w * each_word + k), load(inverse, k))
                weights = multiply(_without(by_document, d + k, removed, alpha, d * each_document + k), right)
                store(product, k, weights)
                lanes = add(lanes, weights)
            scale, copies = splat(1 / (sum_lanes(lanes) + 1e-300)), splat(counts[n])
            for k in range(0, width, LANES):
                new = multiply(load(product, k), scale)
                change = multiply_add(load(rebuilt, own + k), splat(-1.0), new)
                store(by_document, d + k, multiply_add(change, copies, load(by_document, d + k)))
                store(sums, w + k, multiply_add(new, copies, load(sums, w + k)))
                if len(shares):
                    store(shares, n * width + k, new)


@inlined
def _log_gamma(x: float) -> float:
    """Less a constant, to 1e-6: two steps of the recurrence, then Stirling's series. It vectorises."""
    y = x + 2
    r = 1 / y
    return (y - 0.5) * vector_log(y) - y + r * (1 / 12 - r * r * (1 / 360 - r * r / 1260)) - vector_log(x * (x + 1))


@reordered_kernel
def _log_gammas(values: Any, weights: Any, count: int) -> float:
    total = 0.0
    for i in range(count):
        total += weights[i] * _log_gamma(values[i] if values[i] > 0 else 1.0)  # the padding cancels
    return total


@kernel
def _evidence(
    words: Any, counts: Any, starts: Any, first: int, last: int, shares: Any, by_document: Any, by_word: Any,
    alpha: Any, eta: Any, totals: Any, slopes: Any,
) -> float:  # fmt: skip
    """The sum of each token's log chance under its cavity, and of the log Gammas in that cavity's normalisers."""
    width, result, filled = by_word.shape[1], 0.0, 0
    cavities, weights, share = scratch(_BATCH + 2 * width), scratch(_BATCH + 2 * width), scratch(width)
    each_document, each_word = len(alpha) > 1, len(eta) > 1
    for document in range(first, last):
        for n in range(starts[document], starts[document + 1]):
            d, w, own, copies = document * width, words[n] * width, min(counts[n], 1.0), max(counts[n], 1.0)
            for k in range(0, width, LANES):
                store(share, k, load(shares, n * width + k) if len(shares) else splat(0.0))
            less = splat(-own)
            for _ in range(0 if len(shares) else 2):  # as in a pass, a guess from the counts is improved once
                lanes = splat(0.0)
                for k in range(0, width, LANES):
                    removed = multiply(load(share, k), less)
                    left = _without(by_document, d + k, removed, alpha, d * each_document + k)
                    right = _without(by_word, w + k, removed, eta, w * each_word + k)
                    store(share, k, divide(multiply(left, right), load(totals, k)))
                    lanes = add(lanes, load(share, k))
                less = splat(-own / (sum_lanes(lanes) + 1e-300))
            lanes, falls = splat(0.0), splat(0.0)
            for k in range(0, width, LANES):
                removed = multiply(load(share, k), less)
                left = _without(by_document, d + k, removed, alpha, d * each_document + k)
                right = _without(by_word, w + k, removed, eta, w * each_word + k)
                lanes = add(lanes, divide(multiply(left, right), _rest(load(totals, k), removed, right)))
                falls = multiply_add(removed, load(slopes, k), falls)
                store(cavities, filled + k, left)
                store(cavities, filled + width + k, right)
                store(weights, filled + k, splat(copies))
                store(weights, filled + width + k, splat(copies))
            result += counts[n] * vector_log(sum_lanes(lanes) + 1e-300) - copies * sum_lanes(falls)
            if (filled := filled + 2 * width) > _BATCH:
                result, filled = result + _log_gammas(cavities, weights, filled), 0
    return result + _log_gammas(cavities, weights, filled)


@kernel
def _log_gammas_of_rows(counts: Any, prior: Any, copies: Any) -> float:
    width, result, filled = counts.shape[1], 0.0, 0
    values, weights = scratch(_BATCH + width), scratch(_BATCH + width)
    for row in range(len(counts)):
        for k in range(0, width, LANES):
            store(
                values,
                filled + k,
                _without(counts, row * width + k, splat(0.0), prior, row * width * (len(prior) > 1) + k),
            )
            store(weights, filled + k, splat(copies[row]))
        if (filled := filled + width) > _BATCH:
            result, filled = result + _log_gammas(values, weights, filled), 0
    return result + _log_gammas(values, weights, filled)


@kernel
def _fold_in(
    words: Any, counts: Any, starts: Any, first: int, last: int, result: Any, scores: Any, topics: Any, states: int,
    tol: float, most: int,
) -> bool:  # fmt: skip
    width, converged = result.shape[1], True
    product, prior, now = scratch(width), scratch(width), scratch(width)
    for d in range(first, last):
        start, length = starts[d], starts[d + 1] - starts[d]
        shares, before = scratch(length * width), result[d]
        for k in range(width):
            prior[k], now[k] = before[k], 0.0
        for turn in range(most):
            for n in range(length):
                w, less, lanes = words[start + n] * width, splat(-min(counts[start + n], 1.0)), splat(0.0)
                for k in range(0, width, LANES):
                    cavity = _without(now, k, multiply(load(shares, n * width + k), less), prior, k)
                    store(product, k, multiply(cavity, load(topics, w + k)))
                    lanes = add(lanes, load(product, k))
                scale, copies = splat(1 / (sum_lanes(lanes) + 1e-300)), splat(counts[start + n])
                for k in range(0, width, LANES):
                    new = multiply(load(product, k), scale)
                    change = multiply_add(load(shares, n * width + k), splat(-1.0), new)
                    store(now, k, multiply_add(change, copies, load(now, k)))
                    store(shares, n * width + k, new)
            moved = turn == 0
            for k in range(states):
                value = prior[k] + max(now[k], 0.0)
                moved |= (value - before[k]) ** 2 > tol * tol * value
                before[k] = value
            if not moved:
                break
        else:
            converged = False
        if len(scores):
            tokens = slice(start, start + length)
            scores[d] = _score(words[tokens], counts[tokens], shares, prior[:states], now, topics)
    return converged


@reordered_kernel
def _score(words: Any, counts: Any, shares: Any, prior: Any, now: Any, topics: Any) -> float:
    score, copies = math.lgamma(prior.sum()) - math.lgamma(prior.sum() + now.sum()), 0.0
    for n in range(len(words)):
        own, chance, cavity = min(counts[n], 1.0), 1e-300, 0.0
        for k in range(len(prior)):
            rest = prior[k] + max(now[k] - own * shares[n * len(now) + k], 0.0)
            chance += rest * topics[words[n], k]
            cavity += _log_gamma(rest)
        score += counts[n] * math.log(chance) + max(counts[n], 1.0) * cavity
        copies += max(counts[n], 1.0)
    for k in range(len(prior)):
        score += (1 - copies) * _log_gamma(prior[k] + max(now[k], 0.0)) - _log_gamma(prior[k])
    return score
