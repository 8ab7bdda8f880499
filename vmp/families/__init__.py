"""Exponential families: what kind of value a variable has, and what its q looks like."""

from . import domains
from .base import Belief, Family
from .beta import Beta
from .categorical import Bernoulli, Categorical
from .correlation import Correlation
from .counts import Binomial, Multinomial, Poisson
from .dirichlet import Dirichlet
from .gamma import Gamma
from .gaussian import Gaussian
from .stick_breaking import StickBreaking
from .wishart import Wishart

__all__ = [
    "Belief",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Correlation",
    "Dirichlet",
    "Family",
    "Gamma",
    "Gaussian",
    "Multinomial",
    "Poisson",
    "StickBreaking",
    "Wishart",
    "domains",
]
