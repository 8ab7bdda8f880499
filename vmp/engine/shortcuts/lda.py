"""LDA's per-document step (Blei, Ng and Jordan, 2003): each document takes just the rounds that it needs.

It serves any model in which a row's state has its group's Dirichlet weights as its prior, and hears nothing else that
is being updated. The rounds are the engine's own updates of those two variables.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...families import Dirichlet
from ...families.categorical import Discrete
from ...graph.polynomial import Link, Moment
from ...kernels import device
from ..core import IMPOSSIBLE, Core
from ..qfactors.base import QFactor
from ..qfactors.implicit import ImplicitCategoricalQ
from ..qfactors.mean_field import MeanFieldQ

_Rows = tuple[np.ndarray, np.ndarray, np.ndarray]  # log likelihoods (R, K), and each row's row of them and group (N,)


def fit_documents(engine: Core, qfactors: Sequence[QFactor], tol: float, most: int) -> bool | None:
    """Fits the weights and the states, if `qfactors` are just those. The weights' belief must be their prior.

    Returns whether every group came within `tol` sds of still in `most` rounds; None, with nothing done, if the model
    has another shape.
    """
    if len(qfactors) != 2 or device.is_on():
        return None
    weights, states = sorted(qfactors, key=lambda x: isinstance(x.variables[0].family, Discrete))
    if not _is_admixture(engine, weights, states):
        return None
    logs = weights.moment((weights.variables[0], "log"), ())
    rows = _implicit_rows(states, logs) if states.implicit else _stored_rows(engine, weights, states, logs)
    if rows is None or rows[0].max(1).min(initial=0.0) < IMPOSSIBLE:  # the engine says which data is impossible
        return None
    from ...kernels.admixture import fit_groups

    counts = np.ones(states.size) if states.counts is None else states.counts
    prior = np.broadcast_to(weights.belief.concentration, logs.shape)
    fitted, settled = fit_groups(prior, *rows, counts, tol, most)
    engine.assign(weights, weights.variables[0].family.belief({"log": fitted}))
    engine.update(engine.blocks_of[states.variables[0]][0])
    return settled


def _is_admixture(engine: Core, weights: QFactor, states: QFactor) -> bool:
    if type(weights) is not MeanFieldQ or type(states) not in (MeanFieldQ, ImplicitCategoricalQ):
        return False
    graph, (mixing,), (state,) = engine.program.graph, weights.variables, states.variables
    return (
        isinstance(mixing.family, Dirichlet)
        and isinstance(state.family, Discrete)
        and len(mixing.plates) == len(state.plates) == 1
        and len(graph.factors_of(mixing)) == 2
        and [node.out for node in graph.factors_of(mixing) if node.out is not mixing] == [state]
        and states.source not in states.heard
        and not (engine.is_stepped(weights) or engine.is_stepped(states))
    )


def _implicit_rows(states: Any, logs: np.ndarray) -> _Rows | None:
    """Its logits are two looked-up tables, of which one is the weights'."""
    tables = list(states.messages().values())
    codes = [x.operands[0].tensor.get() for x in states.features if x.links and len(x.links) == 1]
    own = [np.array_equal(logs, table) for table in tables]
    if sorted(own) != [False, True] or len(codes) != 2:
        return None
    other, group = np.argsort(own)
    return tables[other], codes[other], codes[group]


def _stored_rows(engine: Core, weights: QFactor, states: QFactor, logs: np.ndarray) -> _Rows | None:
    """The likelihoods are what the states hear from all but their own density."""
    program, (state,) = engine.program, states.variables
    (density,) = program.graph.densities(state)
    match [rest for owner, _, rest in program.incoming[states] if owner is density]:
        case [(1.0, (Moment(_, "log", (group, _)), Link(_, axes) as link))] if axes == (*state.plates, group):
            others = [node for node in program.graph.factors_of(state) if node is not density]
            table = program.messages(states, others)[state, "onehot"]
            return np.broadcast_to(table, (states.size, logs.shape[1])), np.arange(states.size), link.codes
    return None
