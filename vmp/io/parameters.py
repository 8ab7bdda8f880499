"""The parameters by which a file gives each kind of belief. These names are part of the format."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from ..engine.qfactors.base import Messages, QFactor
from ..engine.qfactors.chains import ChainQ
from ..engine.qfactors.joint_gaussian import JointGaussianQ
from ..engine.qfactors.scaled_gaussian import ScaledGaussianQ
from ..families import Gamma, Gaussian, Wishart
from ..families.beta import BetaBelief
from ..families.categorical import DiscreteBelief
from ..families.dirichlet import DirichletBelief
from ..families.gamma import GammaBelief
from ..families.gaussian import DiagonalGaussian, FullGaussian
from ..families.scaled_gaussian import NormalGamma, NormalWishart
from ..families.wishart import WishartBelief
from ..kernels import linalg

Parameters = dict[str, np.ndarray]
_CHAIN = {  # the file's name for the coefficient of each statistic
    "onehot": "step",
    "first onehot": "first",
    "x": "linear",
    "square": "square",
    "outer": "outer",
    "first outer": "first",
    "current outer": "current",
    "previous outer": "previous",
    "pair": "pair",
}


def parameters_of(qfactor: QFactor, belief: Any) -> tuple[str, Parameters]:
    """The kind of a belief, and its parameters with the plates first. A Gaussian's mean is less its origin."""
    if isinstance(qfactor, ChainQ):
        return "chain", {_CHAIN[statistic]: x for (_, statistic), x in qfactor.natural(belief).items() if x.any()}
    if isinstance(qfactor, JointGaussianQ):
        return "joint", _joint_parameters(qfactor, qfactor.natural(belief))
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
        case NormalWishart():
            own = {"mean": belief.location, "strength": belief.strength}
            return "normal-wishart", own | parameters_of(qfactor, belief.precision)[1]
        case NormalGamma():
            return "normal-gamma", parameters_of(qfactor, belief.conditional)[1] | parameters_of(
                qfactor, belief.precision
            )[1]
    return "natural", dict(belief.natural())


def belief_from(qfactor: QFactor, kind: str, given: Parameters) -> Any:
    family: Any = qfactor.variables[0].family
    match kind:
        case "gaussian":
            return _gaussian(family, given, any(statistic == "outer" for _, statistic in qfactor.inboxes))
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
        case "normal-wishart":
            precision = Wishart(family.size).from_scatter(given["df"], given["inverse_scale"])
            return NormalWishart(precision, given["mean"], given["strength"])
        case "normal-gamma":
            assert isinstance(qfactor, ScaledGaussianQ)
            neutral: Any = qfactor.neutral()
            conditional = _gaussian(family, given, isinstance(neutral.conditional, FullGaussian))
            scale = GammaBelief(Gamma(), given["shape"], given["rate"])
            return NormalGamma(scale, conditional, neutral.copies, neutral.shared)
        case "chain":
            return qfactor.propose({key: given.get(_CHAIN[key[1]], zero) for key, zero in qfactor.silence().items()})
        case "joint":
            assert isinstance(qfactor, JointGaussianQ)
            return qfactor.propose(_joint_messages(qfactor, given))
        case "natural":
            return family.belief(given)
    raise ValueError(f"no belief is of the kind {kind!r}")


def _gaussian(family: Gaussian, given: Parameters, full: bool) -> Any:
    if "variance" in given:
        belief = DiagonalGaussian(family, given["mean"], given["variance"])
        return belief.full() if full else belief
    covariance, logdet = linalg.invert(given["precision"])
    return FullGaussian(family, given["mean"], covariance, given["precision"], logdet)


# A joint's members go by their positions, since a name may hold any character.


def _joint_parameters(qfactor: JointGaussianQ, natural: Messages) -> Parameters:
    parameters = {}
    for i, a in enumerate(qfactor.variables):
        parameters[f"linear {i}"] = natural[a, "x"]
        parameters[f"quadratic {i}"] = natural[a, "outer" if a.shape else "square"]
        for j, b in enumerate(qfactor.variables):
            if (pairs := qfactor.pairs(key := (a, f"{b.name} pair"))) is not None:
                parameters[f"pairs {i} {j}"], parameters[f"cross {i} {j}"] = np.array(pairs), natural[key]
    return parameters


def joint_pairs(names: list[str], given: Parameters) -> Iterator[tuple[tuple[str, str], tuple[np.ndarray, ...]]]:
    """The pairs of elements that a joint's belief multiplies, as `FactorGraph.pairs` lists them."""
    for (i, a), (j, b) in product(enumerate(names), repeat=2):
        if f"pairs {i} {j}" in given:
            yield (a, f"{b} pair"), tuple(given[f"pairs {i} {j}"])


def _joint_messages(qfactor: JointGaussianQ, given: Parameters) -> Messages:
    messages = qfactor.silence()
    for i, a in enumerate(qfactor.variables):
        messages[a, "x"] = given[f"linear {i}"]
        messages[a, "outer" if a.shape else "square"] = given[f"quadratic {i}"]
        for j, b in enumerate(qfactor.variables):
            if f"pairs {i} {j}" in given:
                key = (a, f"{b.name} pair")
                messages[key] = qfactor.on_own_pairs(key, given[f"pairs {i} {j}"], given[f"cross {i} {j}"])
    return messages
