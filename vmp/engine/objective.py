"""The methods of the engine that give the ELBO, its shares and its errors."""

import math
from typing import TYPE_CHECKING

import numpy as np

from ..errors import ImpossibleData, NumericalError
from ..graph.nodes import FactorNode, Variable
from ..kernels.special import IMPOSSIBLE
from .rules import passing
from .stepping import ROUNDING

if TYPE_CHECKING:
    from .core import Core

quietly = np.errstate(all="ignore")  # what is not finite is found by its value, and named


@quietly
def elbo(engine: "Core", node: str | None = None) -> float:
    """The evidence lower bound, or one node's share of it.

    Parameters
    ----------
    node : str, optional
        A factor, for its expected log; or a variable, for its entropy.

    Returns
    -------
    float
        In nats.
    """
    if node is not None:
        return engine.remote.whole().elbo(node) if engine.remote else engine.inspector.share(engine.names.node(node))
    return _compiled_elbo(engine) + passing.bound_correction(engine.program)


@quietly
def log_evidence(engine: "Core") -> float:
    """The objective of a run: the ELBO, or the estimate of the rules with stored messages, which is no bound."""
    return _compiled_elbo(engine) + passing.evidence_correction(engine.program)


def _compiled_elbo(engine: "Core") -> float:
    if not math.isfinite(value := (engine.shard or engine.program).elbo()):
        raise NumericalError(
            f"{engine.worst_factor()!r}: its share of the ELBO is not finite. Check that its data and priors "
            "are of sizes that float64 can square."
        )
    return value


def elbo_terms(engine: "Core") -> dict[str, float]:
    """Every factor's and latent variable's share of the ELBO.

    Returns
    -------
    dict of float
        By name, in nats. They add up to `elbo()`.
    """
    if engine.remote:
        return engine.remote.whole().elbo_terms()
    latent = [
        variable for variable in engine.graph.variables if engine.batching.place(variable).node in engine.blocks_of
    ]
    nodes: list[FactorNode | Variable] = [*engine.graph.factors, *latent]
    return {node.name: engine.elbo(node.name) for node in nodes}


def rounding(engine: "Core") -> float:
    """The least change of the ELBO that is more than rounding error, or than a black box's error."""
    return 2 * ROUNDING * (engine.remote or engine.program).magnitude() + engine.elbo_se()


@quietly
def elbo_se(engine: "Core") -> float:
    """The standard error of the ELBO, which is zero unless a black box is estimated."""
    return engine.stepper.error()


@quietly
def worst_factor(engine: "Core") -> str:
    return (engine.remote or engine.inspector).worst_factor()


@quietly
def require_possible(engine: "Core", elbo: float | None = None) -> None:
    """Refuses an ELBO that holds a log 0; with none, the terms that no update changes."""
    elbo = engine.program.known_energy() if elbo is None else elbo
    if -math.inf < elbo < IMPOSSIBLE:  # an overflow is a NumericalError, which `elbo` raises
        raise ImpossibleData(
            f"{engine.worst_factor()!r}: the data has probability zero under this factor. "
            "Correct the data, or replace the exact zeros in the model by small numbers."
        )
