"""The parameters by which a file gives each kind of belief. These names are part of the format."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from ...families import Gaussian
from ...families.beta import BetaBelief
from ...families.categorical import DiscreteBelief
from ...families.dirichlet import DirichletBelief
from ...families.gamma import GammaBelief
from ...families.gaussian import DiagonalGaussian, FullGaussian
from ...families.wishart import WishartBelief
from ...kernels import linalg
from .base import Parameters


def parameters_of(belief: Any) -> tuple[str, Parameters]:
    """The kind of a family's member, and its parameters with the plates first."""
    match belief:
        case DiagonalGaussian():
            return "gaussian", {"mean": belief.location, "variance": belief.variance}
        case FullGaussian():
            return "gaussian", {"mean": belief.location, "precision": belief.precision}
        case DiscreteBelief():
            return "discrete", {"probs": belief.probs}
        case GammaBelief():
            return "gamma", {"shape": belief.shape, "rate": belief.rate}
        case BetaBelief():
            return "beta", {"a": belief.a, "b": belief.b}
        case DirichletBelief():
            return "dirichlet", {"concentration": belief.concentration}
        case WishartBelief():
            return "wishart", {"df": belief.df, "inverse_scale": belief.scatter}
    return "natural", dict(belief.natural())


def belief_from(family: Any, kind: str, given: Parameters, full: bool = False) -> Any:
    """`full` asks for a Gaussian with a whole covariance matrix."""
    match kind:
        case "gaussian":
            return _gaussian(family, given, full)
        case "discrete":
            return family.from_probs(given["probs"])
        case "gamma":
            return GammaBelief(family, given["shape"], given["rate"])
        case "beta":
            return BetaBelief(family, given["a"], given["b"])
        case "dirichlet":
            return DirichletBelief(family, given["concentration"])
        case "wishart":
            return family.from_scatter(given["df"], given["inverse_scale"])
        case "natural":
            return family.belief(given)
    raise ValueError(f"no belief is of the kind {kind!r}")


def _gaussian(family: Gaussian, given: Parameters, full: bool) -> Any:
    if "variance" in given:
        belief = DiagonalGaussian(family, given["mean"], given["variance"])
        return belief.full() if full else belief
    covariance, logdet = linalg.invert(given["precision"])
    return FullGaussian(family, given["mean"], covariance, given["precision"], logdet)


def joint_pairs(names: list[str], given: Parameters) -> Iterator[tuple[tuple[str, str], tuple[np.ndarray, ...]]]:
    """The pairs of elements that a joint's belief multiplies, as `FactorGraph.pairs` lists them."""
    for (i, a), (j, b) in product(enumerate(names), repeat=2):
        if f"pairs {i} {j}" in given:
            yield (a, f"{b} pair"), tuple(given[f"pairs {i} {j}"])
