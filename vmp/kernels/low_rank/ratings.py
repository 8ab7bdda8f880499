"""Variational matrix factorisation of scattered entries: one step of coordinate ascent, and its ELBO.

    rating = mean + user's bias + sensitivity * item's bias + taste @ traits + noise / sqrt(user's weight)

The items are maximised out in each pass, so a point holds only the users and the spreads. Components that are switched
off are all alike and have zero means, so one stands for them all. A learned precision is held at its posterior mean.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .. import linalg
from ..threads import parallel_map
from .spreads import ABSENT, Spread

_WORK_PER_PART = 2_000_000  # ratings times statistics
_MOST_SUMS = 2**24  # entries, in all the parts


class Priors(NamedTuple):
    """All but the `mean` are of precisions. A term that a model lacks has a known and huge one."""

    mean: tuple[float, float]  # its centre and precision
    noise: Spread
    weight: Spread
    user_bias: Spread
    item_bias: Spread
    taste: Spread  # one for all components
    traits: Spread
    sensitivity: Spread  # about 1


class Point(NamedTuple):
    """All can be extrapolated linearly. The live components come first."""

    mean: np.ndarray
    bias: np.ndarray  # (users,)
    taste: np.ndarray  # (users, live)
    covariance: np.ndarray  # (users, live, live)
    log_off: np.ndarray  # (users,): the variance in a component that is off
    log_weight: np.ndarray  # (users,)
    excess: np.ndarray  # (users,): the sensitivity less 1
    log_doubt: np.ndarray  # (users,): its variance
    log_variances: np.ndarray  # of the noise, the users' biases, the items' biases, the tastes and the sensitivities
    log_traits: np.ndarray  # (rank, rank): the matrix logarithm of the traits' prior covariance


class Step(NamedTuple):
    """The ELBO at a `point`, up to a constant, with the `items` (items, live + 1) that are best there: biases last."""

    point: Point
    elbo: float
    items: np.ndarray
    following: Point


def function_of(matrix: np.ndarray, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Of a symmetric matrix, through its eigenvalues."""
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * function(values)) @ vectors.T


def bordered(live: np.ndarray, rest: Any, rank: int) -> np.ndarray:
    """(..., rank, rank), with a block (..., live, live) and then `rest` (...) down the diagonal."""
    whole = np.multiply.outer(rest, np.eye(rank))
    whole[..., : live.shape[-1], : live.shape[-1]] = live
    return whole


class Ratings:
    def __init__(self, values: np.ndarray, users: np.ndarray, items: np.ndarray, shape: Any, priors: Priors) -> None:
        """`shape` is the numbers of users and of items. The values should be about centred."""
        order = np.argsort(items.astype(np.min_scalar_type(shape[1])), kind="stable")  # a radix sort, if they are few
        self.values, self.users, self.items = values[order], users[order].astype(np.intp), items[order]
        self.shape, self.priors = shape, priors
        self.counts = np.bincount(users, minlength=shape[0]), np.bincount(items, minlength=shape[1])
        self._ends = np.concatenate([[0], np.cumsum(self.counts[1])])
        self._by_item = self.table(np.ones(len(values)))
        self._by_user, self._rated = self._by_item.T.tocsr(), self.table(self.values).T.tocsr()
        self._squares = np.bincount(users, values**2, shape[0])

    def table(self, entries: np.ndarray) -> Any:
        """(items, users), from a number for each of `values`."""
        return sparse.csr_array((entries, self.users, self._ends), shape=self.shape[::-1])

    def _pass(self, x: Point, precision: np.ndarray, noise: float) -> tuple[Any, ...]:
        from . import rating_pass as kernel

        live = x.taste.shape[1]
        vectors = np.column_stack([x.taste, 1 + x.excess]), bordered(x.covariance, np.exp(x.log_doubt), live + 1)
        table, offsets = kernel.statistics(*vectors, np.exp(x.log_weight)), x.bias + x.mean
        prior, items = noise * precision[np.tri(live + 1, dtype=bool)], np.empty((self.shape[1], live + 1))
        count = max(min(len(self.values) * table.shape[1] // _WORK_PER_PART, _MOST_SUMS // table.size, 16), 1)
        work = self._ends + (2 + live) * np.arange(len(self._ends))
        cuts = [*np.searchsorted(work, work[-1] * np.arange(count) / count), len(items)]

        def update(part: int) -> tuple[Any, ...]:
            own = slice(cuts[part], cuts[part + 1])
            given = self._ends[own.start :], self.users, self.values, table, offsets, prior, noise, live
            return kernel.update_and_sum(*given, items[own])

        sums, spread, logdet = (sum(parts[1:], parts[0]) for parts in zip(*parallel_map(update, range(count))))
        logdet -= len(items) * live * math.log(noise)
        return items, *kernel.unpacked(sums, live), spread[kernel.positions(live)], logdet

    def step(self, x: Point) -> Step:
        priors, (users, items), rank, live = self.priors, self.shape, len(x.log_traits), x.taste.shape[1]
        off, counts, weight = rank - live, self.counts[0], np.exp(x.log_weight)
        noise, user_bias, item_bias, taste, sensitivity = np.exp(x.log_variances)
        precision, scaled = function_of(x.log_traits, lambda logs: np.exp(-logs)), weight / noise

        # The items
        means, gram, linear, spread, logdet = self._pass(
            x, bordered(precision[:live, :live], 1 / item_bias, live + 1), noise
        )
        traits, bias = means[:, :live], means[:, live].copy()
        second, idle = scaled * ((1 + x.excess) ** 2 + np.exp(x.log_doubt)), np.exp(x.log_off)
        item_load = self._by_item @ second
        bias_variance = 1 / (item_load + 1 / item_bias)
        item_idle = 1 / (self._by_item @ (scaled * idle) + precision[-1, -1]) if off else np.ones(items)
        pull = self._by_user @ item_idle if off else np.zeros(users)
        user_variance = 1 / (counts * scaled + 1 / user_bias)
        # The excess is one more of a user's coordinates, which multiplies the item's bias.
        row = self._by_user @ np.column_stack([traits * bias[:, None], bias, bias**2 + bias_variance])
        gram, agreed = bordered(gram, row[:, -1], live + 2), self._rated @ bias - row[:, -1]
        gram[:, -1] = gram[:, :, -1] = row
        linear, fixed = np.column_stack([linear, agreed]), self._squares - 2 * agreed - row[:, -1]
        squares, spread = bordered(traits.T @ traits, 0.0, rank), bordered(spread, item_idle.sum(), rank)

        def errors(y: Point) -> np.ndarray:
            """Each user's expected sum of squared errors."""
            mean = _coordinates(y)
            fitted = np.einsum("ni,ni->n", mean, np.einsum("nij,nj->ni", gram, mean) - 2 * linear)
            unsure = np.einsum("nij,nij->n", y.covariance, gram[:, :live, :live]) + off * np.exp(y.log_off) * pull
            return fixed + fitted + unsure + counts * user_variance + row[:, -1] * np.exp(y.log_doubt)

        own = np.vdot(x.taste, x.taste) + np.einsum("nii->", x.covariance) + off * idle.sum()
        entropy = np.log(bias_variance).sum() + np.log(user_variance).sum() + x.log_doubt.sum() - logdet
        entropy += off * (np.log(item_idle).sum() + x.log_off.sum()) + _inverse(x.covariance)[1].sum()
        elbo = (
            0.5 * (entropy + counts @ x.log_weight - priors.mean[1] * (x.mean - priors.mean[0]) ** 2)
            + priors.noise.energy(1 / noise, errors(x) @ weight, len(self.values))
            + priors.weight.energy(weight, 0.0, 0).sum()
            + priors.user_bias.energy(1 / user_bias, x.bias @ x.bias + user_variance.sum(), users)
            + priors.item_bias.energy(1 / item_bias, bias @ bias + bias_variance.sum(), items)
            + priors.sensitivity.energy(1 / sensitivity, x.excess @ x.excess + np.exp(x.log_doubt).sum(), users)
            + priors.taste.energy(1 / taste, own, users * rank)
            + self._traits_energy(precision, squares + spread)
        )

        # The users, each with all its means solved together, and the mean that the biases share
        covariance = _inverse(gram[:, :live, :live] * scaled[:, None, None] + np.eye(live) / taste)[0]
        whole = gram * scaled[:, None, None] + np.diag(1 / np.array([*[taste] * live, user_bias, sensitivity]))
        solved = np.einsum("nij,nj->ni", _inverse(whole)[0], (linear - x.mean * gram[:, live]) * scaled[:, None])
        log_off, doubt = -np.log(scaled * pull + 1 / taste), 1 / whole[:, -1, -1]
        y = x._replace(taste=solved[:, :live], covariance=covariance, log_off=log_off, bias=solved[:, live])
        y = y._replace(excess=solved[:, -1], log_doubt=np.log(doubt))
        new_noise, weight = self._noise(errors(y), noise)

        # Where the data is firm, it lets either side's vectors shift only as the other side's biases make up for it.
        slopes = scaled[:, None] * (linear - np.einsum("nij,nj->ni", gram, _coordinates(x)))
        firm, loads = np.tensordot(second, gram[:, :live, :live], 1), counts * scaled
        soft = firm - (traits.T * (item_load - 1 / item_bias)) @ traits + users / taste * np.eye(live)
        tastes = y.taste + np.outer(
            1 + x.excess, _beyond((1 + x.excess) @ (slopes[:, :live] - x.taste / taste), firm, soft)
        )
        soft = x.taste.T @ x.taste / user_bias + items * precision[:live, :live] + np.tensordot(loads, x.covariance, 1)
        own_bias = y.bias + x.taste @ _beyond(
            (slopes[:, live] - x.bias / user_bias) @ x.taste, (x.taste.T * loads) @ x.taste, soft
        )
        y = y._replace(taste=tastes)
        (centre, held), excess = priors.mean, y.excess
        shift = (own_bias.sum() / user_bias - held * (x.mean - centre)) / (users / user_bias + held)
        mean, own_bias = x.mean + shift, own_bias - shift
        shift = bias.sum() / item_bias - own_bias @ excess / user_bias + (scaled * doubt) @ row[:, live]
        shift -= held * (mean - centre)
        shift /= items / item_bias + excess @ excess / user_bias + loads @ doubt + held
        mean, own_bias, bias = mean + shift, own_bias + shift * excess, bias - shift
        gain = self._gain(1 + excess, doubt, sensitivity, item_bias)
        excess, doubt = excess + (gain - 1) * (1 + excess), doubt * gain**2

        # The spreads, and the best change of basis
        own_squares, own_spread = y.taste.T @ y.taste, bordered(covariance.sum(0), np.exp(log_off).sum(), rank)
        variances = [
            new_noise,
            priors.user_bias.settled(user_bias, own_bias @ own_bias, user_variance.sum(), users),
            priors.item_bias.settled(item_bias, bias @ bias, bias_variance.sum(), items) / gain**2,
            priors.taste.settled(taste, own_squares.trace(), own_spread.trace(), users * rank),
            priors.sensitivity.settled(sensitivity, excess @ excess, doubt.sum(), users),
        ]
        second = (bordered(own_squares, 0.0, rank) + own_spread) / variances[3]
        prior, stretch = self._basis(precision, squares, spread, second)
        shrink = function_of(stretch, lambda values: values**-0.5)
        back = shrink[:live, :live]
        following = Point(
            mean,
            own_bias,
            y.taste @ back,
            back @ covariance @ back,
            log_off + 2 * np.log(shrink[-1, -1]),
            np.log(weight),
            excess,
            np.log(doubt),
            np.log(variances),
            function_of(prior, np.log),
        )
        return Step(x, float(elbo), means, following)

    def _gain(self, means: np.ndarray, doubts: np.ndarray, variance: float, item_bias: float) -> float:
        """The best factor for all sensitivities, where the items' biases and their spread shrink to make up for it."""
        prior = self.priors.item_bias
        if prior.known or self.priors.sensitivity is ABSENT:
            return 1.0
        square, total = means @ means + doubts.sum() + 2 * variance * prior.rate / item_bias, means.sum()
        return (total + math.sqrt(total**2 + 4 * square * variance * (len(means) + 2 * prior.shape))) / (2 * square)

    def _traits_energy(self, precision: np.ndarray, second: np.ndarray) -> float:
        prior, items = self.priors.traits, self.shape[1]
        if not prior.each:
            return prior.energy(precision[0, 0], second.trace(), items * len(second))
        values, vectors = np.linalg.eigh(precision)
        return prior.energy(values, np.einsum("ik,ik->k", vectors, second @ vectors), items).sum()

    def _noise(self, errors: np.ndarray, noise: float) -> tuple[float, np.ndarray]:
        """Only their priors share a scale out between the noise and the weights, so that is solved for apart."""
        shared, each, counts = self.priors.noise, self.priors.weight, self.counts[0]
        weight = np.broadcast_to(1 / each.updated(errors / noise, counts), len(counts))
        if not (shared.known or each.known) and (excess := each.shape * len(weight) - shared.shape) > 0:
            total = each.rate * weight.sum()
            weight = weight * (excess + math.sqrt(excess**2 + 4 * total * shared.rate / noise)) / (2 * total)
        return shared.updated(errors @ weight, len(self.values)), weight

    def _basis(self, precision: Any, squares: Any, spread: Any, second: Any) -> tuple[np.ndarray, np.ndarray]:
        """The traits' prior covariance, and the matrix by whose root the traits grow and the tastes shrink."""
        prior, (users, items), eye = self.priors.traits, self.shape, np.eye(len(precision))
        if not prior.each:
            variance = prior.settled(1 / precision[0, 0], squares.trace(), spread.trace(), items * len(eye))
            root, excess = function_of((squares + spread) / variance, np.sqrt), (items - users) / 2
            solved = function_of(root @ second @ root, lambda values: excess + np.sqrt(excess**2 + values))
            return variance * eye, np.linalg.solve(root, np.linalg.solve(root, solved).T)
        # MacKay's update as a matrix, at the half step that cannot overshoot: prior @ told @ prior = wanted.
        told = function_of((items + 2 * prior.shape) * precision - precision @ spread @ precision, np.sqrt)
        wanted = function_of(told @ (squares + 2 * prior.rate * eye) @ told, np.sqrt)
        covariance = np.linalg.solve(told, np.linalg.solve(told, wanted).T)
        stretch = (second + 2 * prior.rate * np.linalg.inv(covariance)) / (users + 2 * prior.shape)
        root = function_of(stretch, np.sqrt)
        return root @ covariance @ root, stretch


def _coordinates(x: Point) -> np.ndarray:
    return np.column_stack([x.taste, x.bias + x.mean, x.excess])


def _beyond(slope: np.ndarray, firm: np.ndarray, soft: np.ndarray) -> np.ndarray:
    """What a Newton step at the curvature `soft` adds to one that was made at `firm`."""
    return np.linalg.solve(soft, slope) - np.linalg.solve(soft + firm, slope)


def _inverse(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return linalg.invert(matrices) if matrices.size else (matrices, np.zeros(1))
