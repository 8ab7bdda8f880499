"""Variational message passing: coordinate ascent variational inference (CAVI) on explicit factor graphs."""

from . import families, models, schedules, viz
from .errors import ConvergenceWarning, DataError, ModelError, NumericalError
from .factors import (
    ICAR,
    LKJ,
    Bernoulli,
    Beta,
    Binomial,
    BlackBox,
    Categorical,
    Censored,
    Constraint,
    Dirichlet,
    Exponential,
    Gamma,
    GaussianField,
    HalfCauchy,
    HalfNormal,
    HuangWand,
    Laplace,
    Logic,
    LogNormal,
    Multinomial,
    MultivariateNormal,
    NegativeBinomial,
    NoisePrior,
    Normal,
    Normalizer,
    Ordinal,
    Poisson,
    Potential,
    RandomWalk,
    Stationary,
    StickBreaking,
    StudentT,
    Table,
    Truncated,
    Weibull,
    Wishart,
    ZeroInflated,
)
from .fitting.checkpoints import checkpoint
from .fitting.engine import Engine
from .fitting.fit import Fit
from .fitting.saving import load
from .graph.constraints import between
from .graph.elementwise import expit, log
from .graph.factor_graph import FactorGraph
from .graph.functions import exp
from .graph.functions import plate_sum as sum
from .graph.plates import Plate
from .inference import infer
from .io.bif import read_bif
from .io.networks import from_networkx
from .io.uai import read_uai
from .posterior.comparison import compare
from .posterior.marginal import Marginal
from .posterior.sampling import sample_prior
from .scale.stochastic import infer_stochastic
from .scale.stream import Stream
from .version import __version__ as __version__
from .viz.schedule_comparison import compare_schedules

__all__ = [
    # Building a model
    "FactorGraph",
    "Plate",
    "between",
    "exp",
    "expit",
    "log",
    "from_networkx",
    "read_bif",
    "read_uai",
    "sum",
    # Factors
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
    # Fitting
    "infer",
    "infer_stochastic",
    "Stream",
    "Engine",
    # Results
    "Fit",
    "Marginal",
    "checkpoint",
    "compare",
    "compare_schedules",
    "load",
    "sample_prior",
    # Errors
    "ConvergenceWarning",
    "DataError",
    "ModelError",
    "NumericalError",
    # Subpackages
    "families",
    "models",
    "schedules",
    "viz",
]
