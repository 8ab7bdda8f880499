"""Ready-made models. Each function returns an ordinary graph, with priors in the data's own units."""

from .ard import ard_regression
from .bayesian_networks import bayesian_network
from .factorization import factor_analysis, matrix_factorization, pca, poisson_factorization
from .fields import add_bym2, add_spline, bym2
from .glm import glm, irt, softmax_regression
from .mixed import linear_mixed_model
from .mixtures import dawid_skene, dirichlet_process_mixture, gaussian_mixture, latent_class
from .networks import markov_random_field, stochastic_block_model
from .ratings import skill_rating
from .regression import regression
from .sequences import hmm, linear_dynamical_system, local_level, switching_linear_dynamical_system
from .structural import structural_time_series
from .topics import lda, lda_data

__all__ = [
    "add_bym2",
    "add_spline",
    "ard_regression",
    "bayesian_network",
    "bym2",
    "dawid_skene",
    "dirichlet_process_mixture",
    "factor_analysis",
    "gaussian_mixture",
    "glm",
    "hmm",
    "irt",
    "latent_class",
    "lda",
    "lda_data",
    "linear_dynamical_system",
    "linear_mixed_model",
    "local_level",
    "markov_random_field",
    "matrix_factorization",
    "pca",
    "poisson_factorization",
    "regression",
    "skill_rating",
    "softmax_regression",
    "stochastic_block_model",
    "structural_time_series",
    "switching_linear_dynamical_system",
]
