"""Compound distributions: a member of a family, with one parameter integrated out under its conjugate belief."""

from typing import Any

import numpy as np
from scipy.special import expit

from .base import Summary, scipy_stats, with_ndim
from .beta import BetaBelief
from .counts import Binomial, Multinomial, Poisson
from .derived import CategoryCounts, SciPyDistribution
from .dirichlet import DirichletBelief
from .gamma import Gamma, GammaBelief


def with_trials(belief: Any, trials: np.ndarray) -> Summary:
    """A Binomial's or Multinomial's belief with `trials` (*batch,) that may vary, which its family cannot hold."""
    if isinstance(belief.family, Multinomial):
        return CategoryCounts(belief.family, trials, belief.probs)
    trials = with_ndim(trials, belief.logits.ndim).astype(np.intp)
    return SciPyDistribution(belief.family, scipy_stats().binom(trials, expit(belief.logits)))


def over_mean(member: Any, parent: Summary) -> Summary | None:
    """The negative binomial, beta-binomial or Dirichlet-multinomial. `member` is at the parent's mean."""
    family, stats = member.family, scipy_stats()
    match family, parent:
        case Poisson(), GammaBelief(shape=shape):
            return SciPyDistribution(family, stats.nbinom(shape, shape / (shape + parent.mean)))
        case Binomial(), BetaBelief(a=a, b=b):
            return SciPyDistribution(family, stats.betabinom(member.params["n"], a, b))
        case Multinomial(), DirichletBelief(concentration=concentration):
            return CategoryCounts(family, member.trials, parent.mean, concentration.sum(-1))
    return None


def over_rate(member: Any, parent: Summary) -> Summary | None:
    """The beta prime distribution, of a Gamma whose rate is a Gamma. `member` is at the parent's mean."""
    if not (isinstance(member.family, Gamma) and isinstance(parent, GammaBelief)):
        return None
    frozen = scipy_stats().betaprime(member.shape, parent.shape, scale=parent.shape / member.rate)
    return SciPyDistribution(member.family, frozen)
