"""One factor a file: named ports and one log-density."""

from ..graph.constraints import Constraint
from ..graph.fields import Normalizer
from ..graph.logic import Logic
from .bernoulli import Bernoulli
from .beta import Beta
from .binomial import Binomial
from .black_box import BlackBox
from .categorical import Categorical
from .censored import Censored
from .dirichlet import Dirichlet
from .exponential import Exponential
from .gamma import Gamma
from .gaussian_field import GaussianField
from .half_cauchy import HalfCauchy
from .half_normal import HalfNormal
from .huang_wand import HuangWand
from .icar import ICAR
from .laplace import Laplace
from .lkj import LKJ
from .log_normal import LogNormal
from .multinomial import Multinomial
from .multivariate_normal import MultivariateNormal
from .negative_binomial import NegativeBinomial
from .noise_prior import NoisePrior
from .normal import Normal
from .ordinal import Ordinal
from .poisson import Poisson
from .potential import Potential
from .random_walk import RandomWalk
from .stationary import Stationary
from .stick_breaking import StickBreaking
from .student_t import StudentT
from .table import Table
from .truncated import Truncated
from .weibull import Weibull
from .wishart import Wishart
from .zero_inflated import ZeroInflated

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "BlackBox",
    "Categorical",
    "Censored",
    "Constraint",
    "Dirichlet",
    "Exponential",
    "Gamma",
    "GaussianField",
    "HalfCauchy",
    "HalfNormal",
    "HuangWand",
    "ICAR",
    "LKJ",
    "Laplace",
    "LogNormal",
    "Logic",
    "Multinomial",
    "MultivariateNormal",
    "NegativeBinomial",
    "NoisePrior",
    "Normal",
    "Normalizer",
    "Ordinal",
    "Poisson",
    "Potential",
    "RandomWalk",
    "Stationary",
    "StickBreaking",
    "StudentT",
    "Table",
    "Truncated",
    "Weibull",
    "Wishart",
    "ZeroInflated",
]
