"""The parameters by which a file gives each kind of belief. These names are part of the format."""

from typing import Any

import numpy as np

from ...engine.scaled import ScaledSite
from ...engine.site import Site
from ...families import Gamma, Gaussian, Wishart
from ...families.categorical import DiscreteBelief
from ...families.gamma import GammaBelief
from ...families.gaussian import DiagonalGaussian, FullGaussian
from ...families.scaled_gaussian import NormalGamma, NormalWishart
from ...families.wishart import WishartBelief
from ...kernels import linalg

Parameters = dict[str, np.ndarray]


def parameters_of(site: Site, belief: Any) -> tuple[str, Parameters]:
    """The kind of a belief, and its parameters with the plates first. A Gaussian's mean is less its origin."""
    match belief:
        case DiagonalGaussian():
            return "gaussian", {"mean": belief.location, "variance": belief.variance}
        case FullGaussian():
            return "gaussian", {"mean": belief.location, "precision": belief.precision}
        case DiscreteBelief():
            return "discrete", {"probs": belief.probs}
        case WishartBelief():
            return "wishart", {"df": belief.df, "inverse_scale": belief.scatter}
        case NormalWishart():
            own = {"mean": belief.location, "strength": belief.strength}
            return "normal-wishart", own | parameters_of(site, belief.precision)[1]
        case NormalGamma():
            own = {"shape": belief.precision.shape, "rate": belief.precision.rate}
            return "normal-gamma", parameters_of(site, belief.conditional)[1] | own
    return "natural", dict(belief.natural())


def belief_from(site: Site, kind: str, given: Parameters) -> Any:
    family: Any = site.variables[0].family
    match kind:
        case "gaussian":
            return _gaussian(family, given, any(statistic == "outer" for _, statistic in site.inboxes))
        case "discrete":
            return family.from_probs(given["probs"])
        case "wishart":
            return family.from_scatter(given["df"], given["inverse_scale"])
        case "normal-wishart":
            precision = Wishart(family.size).from_scatter(given["df"], given["inverse_scale"])
            return NormalWishart(precision, given["mean"], given["strength"])
        case "normal-gamma":
            assert isinstance(site, ScaledSite)
            neutral: Any = site.neutral()
            conditional = _gaussian(family, given, isinstance(neutral.conditional, FullGaussian))
            scale = GammaBelief(Gamma(), given["shape"], given["rate"])
            return NormalGamma(scale, conditional, neutral.copies, neutral.shared)
        case "natural":
            return family.belief(given)
    raise ValueError(f"no belief is of the kind {kind!r}")


def _gaussian(family: Gaussian, given: Parameters, full: bool) -> Any:
    if "variance" in given:
        belief = DiagonalGaussian(family, given["mean"], given["variance"])
        return belief.full() if full else belief
    covariance, logdet = linalg.invert(given["precision"])
    return FullGaussian(family, given["mean"], covariance, given["precision"], logdet)
