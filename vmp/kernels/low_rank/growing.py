"""The search for a sparse factorisation's best optimum, which grows it from the biases alone.

New components come from the leading singular vectors of the residuals, so a weak one is looked for only once the strong
ones are fitted and the noise has fallen. The cost follows the components that the data needs, and not the rank.
"""

import math
from typing import Any

import numpy as np

from .ratings import Point, Ratings, Step, bordered, function_of
from .spreads import ABSENT

_FIRST = 4  # components; each later round may double them
_POWER_STEPS = 5
_FEW = 30  # ratings; a user or item with fewer counts for less in the singular vectors
_OFF = 0.02  # the tastes' mean square over their variance, under which a component is dying
_ROUGH, _FINE = 3e-5, 1e-8  # nats a rating that a step may gain, at the end of a trial and of the search
_MOST_STEPS = 400


@np.errstate(all="ignore")
def best_factorization(ratings: Ratings, rank: int, rng: np.random.Generator, at_random: bool = False) -> Step:
    """`at_random` is for a further start: it takes all components at once, in random directions.

    The components come strongest first, with a diagonal prior.
    """
    best = _climb(ratings, _biases_alone(ratings, rank), _ROUGH, most=2)
    best = _climb(ratings, _grown(ratings, best, rank if at_random else _FIRST, rng, 1 if at_random else _POWER_STEPS))

    def improves(point: Point) -> bool:
        nonlocal best
        trial = _climb(ratings, point, target=best.elbo)
        gained, best = trial.elbo - best.elbo, max(best, trial, key=lambda step: step.elbo)
        return gained > 3 * _ROUGH * len(ratings.values)

    def grow() -> None:
        while (live := _live(best)) < rank and improves(_grown(ratings, best, max(live, _FIRST), rng)):
            if _live(best) < live + max(live, _FIRST) // 2:
                break

    if _live(best) == min(rank, _FIRST):
        grow()
    if ratings.priors.item_bias is not ABSENT and ratings.priors.sensitivity is ABSENT and rank > 1:
        improves(_absorbed(ratings, best))
    grow()
    if 1 < _live(best) < rank and not ratings.priors.sensitivity.known:
        improves(_alike(ratings, best))
    while _live(best) and improves(_kept(ratings, best.following, _strongest(best)[:, :-1])):
        pass
    best = _climb(ratings, best.following, _FINE)
    live = _live(best)
    axes = (
        np.linalg.eigh(best.point.log_traits[:live, :live])[1][:, ::-1]
        if ratings.priors.traits.each
        else _strongest(best)
    )
    return best._replace(point=_kept(ratings, best.point, axes), items=best.items @ bordered(axes, 1.0, live + 1))


def _live(step: Step) -> int:
    return step.point.taste.shape[1]


def _climb(
    ratings: Ratings, point: Point, pace: float = _ROUGH, target: float = -math.inf, most: int = _MOST_STEPS
) -> Step:
    """Coordinate ascent with Nesterov's momentum, until it slows to that `pace` or plainly will not reach `target`."""
    best, streak, gains, before = ratings.step(point), 0, [math.inf], None
    for _ in range(most):
        point = best.following
        shares, axes = np.linalg.eigh(point.taste.T @ point.taste / len(point.taste))
        doubts = np.einsum("ik,ik->k", axes, point.covariance.mean(0) @ axes)
        if (dying := (shares < _OFF * doubts) & (shares < _shares(best.point))).any():
            best, streak, before = ratings.step(_kept(ratings, point, axes[:, ~dying])), 0, None
            continue
        push = (streak + 1) / (streak + 4)
        ahead = point if before is None else Point(*(new + push * (new - old) for new, old in zip(point, before)))
        step = _tried(ratings, ahead) if before else ratings.step(point)
        if before and not (step and step.elbo >= best.elbo):
            streak, before = 0, None
            continue
        assert step is not None
        gains.append(step.elbo - best.elbo)
        best, streak, before = step, streak + 1, point
        if not max(gains[-2:]) > max(pace * len(ratings.values), (target - best.elbo) / 10):
            break
    return best


def _tried(ratings: Ratings, point: Point) -> Step | None:
    try:
        return ratings.step(point)
    except np.linalg.LinAlgError:  # the momentum carried it out of the family
        return None


def _shares(point: Point) -> np.ndarray:
    return np.linalg.eigvalsh(point.taste.T @ point.taste / len(point.taste))


def _strongest(step: Step) -> np.ndarray:
    """The live directions, as columns, from the one that varies most among the items."""
    return np.linalg.eigh(step.items[:, :-1].T @ step.items[:, :-1])[1][:, ::-1]


def _biases_alone(ratings: Ratings, rank: int) -> Point:
    priors, users, variance = ratings.priors, ratings.shape[0], float(np.mean(ratings.values**2)) or 1.0
    taste = 1 / (priors.taste.known or priors.traits.known * 10 / variance or 1.0)
    spreads = (priors.noise, 1.0), (priors.user_bias, 0.2), (priors.item_bias, 0.2), (priors.traits, 1e-4 / taste)
    *first, traits = (-math.log(x.known) if x.known else math.log(share * variance) for x, share in spreads)
    zeros, logs = np.zeros(users), np.array([*first, math.log(taste), -math.log(priors.sensitivity.known or 25.0)])
    empty = np.zeros((users, 0)), np.zeros((users, 0, 0))
    return Point(
        np.zeros(()), zeros, *empty, zeros + logs[3], zeros, zeros, zeros + logs[4], logs, traits * np.eye(rank)
    )


def _kept(ratings: Ratings, point: Point, axes: np.ndarray) -> Point:
    """With all but some orthonormal directions (live, kept) switched off."""
    live, logs, prior = len(axes), point.log_traits, ratings.priors.traits
    if prior.each:
        load = len(ratings.values) * np.exp(point.log_variances[3] - point.log_variances[0])
        idle = 2 * prior.rate / (prior.shape + math.sqrt(prior.shape**2 + 2 * load * prior.rate))
        kept = function_of(axes.T @ function_of(logs[:live, :live], np.exp) @ axes, np.log)
        logs = bordered(kept, logs[-1, -1] if live < len(logs) else math.log(idle), len(logs))
    return point._replace(taste=point.taste @ axes, covariance=axes.T @ point.covariance @ axes, log_traits=logs)


def _with_components(ratings: Ratings, point: Point, taste: np.ndarray, doubt: Any, variance: float) -> Point:
    """`taste` (users, new) and its variance `doubt` are in the prior's units, and `variance` is the product's."""
    unit, prior, logs = np.exp(point.log_variances[3]), ratings.priors.traits, point.log_traits
    live, size = point.taste.shape[1], point.taste.shape[1] + taste.shape[1]
    if prior.each:
        logs = bordered(bordered(logs[:live, :live], math.log(variance / unit), size), logs[-1, -1], len(logs))
    elif not (live or prior.known):
        logs = math.log(variance / unit) * np.eye(len(logs))
    taste, covariance = np.hstack([point.taste, taste * unit**0.5]), bordered(point.covariance, doubt * unit, size)
    return point._replace(taste=taste, covariance=covariance, log_traits=logs)


def _grown(ratings: Ratings, step: Step, count: int, rng: np.random.Generator, steps: int = _POWER_STEPS) -> Point:
    from ..contraction.gathered_loops import dots

    point, users, items = step.point, ratings.users, ratings.items
    sides = np.column_stack([point.taste, 1 + point.excess]), users, step.items, items
    residuals = ratings.values - (point.mean + point.bias)[users] - dots(*sides)
    user_weight, item_weight = ((counts + _FEW) ** -0.5 for counts in ratings.counts)
    table = ratings.table(residuals * (user_weight * np.exp(point.log_weight / 2))[users] * item_weight[items])
    axes = rng.standard_normal((len(user_weight), min(count, len(point.log_traits) - _live(step))))
    for _ in range(steps if axes.shape[1] <= min(ratings.shape) else 0):
        axes = np.linalg.qr(table.T @ (table @ axes))[0]
    taste = axes * user_weight[:, None]
    taste *= 0.7 / np.sqrt(np.mean(taste**2, 0) + 1e-300)
    variance = 0.04 * np.exp(point.log_variances[0])
    return _with_components(ratings, point, taste, _FEW * user_weight**2 / 2, variance)


def _alike(ratings: Ratings, step: Step) -> Point:
    """The sensitivities as one more component. Where the items are few, q gains by having it joint with the others."""
    point, prior = step.following, ratings.priors.sensitivity
    (_, _, item_bias, _, variance), least = np.exp(point.log_variances), math.log(prior.updated(0.0, 0))
    taste, doubt = point.excess[:, None] / variance**0.5, np.exp(point.log_doubt) / variance
    point = _with_components(ratings, point, taste, doubt, item_bias * variance)
    logs = np.append(point.log_variances[:4], least)
    return point._replace(excess=0 * doubt, log_doubt=0 * doubt + least, log_variances=logs)


def _absorbed(ratings: Ratings, step: Step) -> Point:
    """The items' biases as a component that all users share, whose tastes then stand in for sensitivities."""
    point, users = step.following, ratings.shape[0]
    if _live(step) == len(point.log_traits):
        point = _kept(ratings, point, _strongest(step)[:, :-1])
    variance, less = np.exp(point.log_variances[2]), [0, 0, 0 if ratings.priors.item_bias.known else 7, 0, 0]
    point = point._replace(log_variances=point.log_variances - less)
    return _with_components(ratings, point, np.full((users, 1), 0.95), np.full(users, 0.03), variance)
