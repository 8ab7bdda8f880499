"""Which variables are corrected. Sizes decide, so the answer depends on neither a clock nor what was read first."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from ...engine.response.plan import Target
from ...engine.response.solve import TooSlow
from ...errors import DataError, ModelError, NumericalError
from ...families.categorical import Discrete
from ...families.widened import can_widen, widest
from ...graph.data.absent import is_absent
from ...graph.groups import AUTO
from ...graph.nodes import Data, Variable
from ..beliefs import entries
from ..linear_response import BUDGET, LinearResponse, Responder
from ..marginal import Marginal
from .shifts import Corrections, Shift

QUICK = 3e8  # elementwise operations: a second or two
MOST_ROWS, MOST_VARIABLES = 1000, 200
SLOW, REMEDY = "its linear response is too large to solve quickly.", " To wait for it, use summary(correct=True)."
_NEGLIGIBLE = 1e-3  # of an sd
_NARROWEST = 1e-4  # of q's variance
_STORED = "there is no need, since stored messages such as EP's already match its variance."
_UNFINISHED = "the run has not ended. To try all the same, use summary(correct=True)."
_FAMILY = "its belief has a shape that a wider one would lose. For its corrected sd, use summary(correct=True)."


def is_heavy(fit: Any) -> bool:
    """Whether even a look at the messages would be slow. A run that did not converge is seldom worth one."""
    nodes = [node for node in fit.graph.nodes.values() if isinstance(node, Data | Variable) and not is_absent(node)]
    dense = (node for node in nodes if not sparse.issparse(getattr(node, "observed", None)))
    count = sum(math.prod(node.full_shape) for node in dense)
    return count > (QUICK if fit.converged else QUICK / 60) or any(node.unloaded for node in nodes)


def affordable(
    fit: Any, wanted: dict[str, Marginal], notes: dict[str, str], budget: float, spare: float = math.inf
) -> LinearResponse | None:
    """The response of as many variables as the budget allows, the smallest first. The others get a note.

    A variable with more than `spare` coordinates is included only where the cost is known beforehand.
    """
    targets, remedy = list[Target](), REMEDY * (budget < BUDGET)

    def work(last: int) -> float:
        plan = responder.planning.best(targets[: last + 1], budget)
        return plan.work if plan.complete or targets[last].size <= spare else math.inf

    try:
        responder = Responder(fit)
        for name, marginal in wanted.items():
            try:
                targets.append(responder.target(marginal))
            except ModelError as error:
                notes[name] = str(error)
        targets.sort(key=lambda target: target.size)
        count = bisect_right(range(len(targets)), budget, key=work)
        notes |= {target.name: SLOW + remedy for target in targets[count:]}
        if not count:
            return None
        response = responder.solve(targets[:count], budget)
    except (DataError, ModelError, NumericalError, np.linalg.LinAlgError) as error:
        notes |= {name: str(error) + remedy * isinstance(error, TooSlow) for name in wanted if name not in notes}
        return None
    notes |= {name: refusal for name in response.names if (refusal := response.refusal(name))}
    return response


def coupled(fit: Any) -> Iterator[Variable]:
    """The continuous variables whose messages depend on q, the smallest first. Linear response moves no others."""
    posterior = fit._posterior
    moving = {qfactor for qfactor in posterior.snapshot.qfactors if posterior.snapshot.heard(qfactor)}
    latent = (x for x in fit.graph.variables if not x.complete and not isinstance(x.family, Discrete))
    found = (x for x in sorted(latent, key=entries) if x in posterior and entries(x))
    return (x for x in found if posterior.qfactor(x) in moving)


def corrections_of(fit: Any) -> Corrections:
    if fit.graph.q != AUTO or fit.mixture is not None:
        return Corrections()
    if fit._uncorrected:
        return Corrections(otherwise=fit._uncorrected)
    posterior, variables = fit._posterior, list(coupled(fit))
    receivers, moving = posterior.snapshot.receivers, set(variables)
    still = (x for x in fit.graph.variables if receivers and x not in moving and x in posterior)
    notes = {x.name: _STORED for x in still if posterior.qfactor(x) in receivers}
    if not variables:
        return Corrections(notes=notes)
    if fit.holds_all_data and fit.stop_reason not in ("converged", "max_sweeps"):
        return Corrections(notes=notes | {x.name: _UNFINISHED for x in variables})
    chosen = [] if is_heavy(fit) else variables[:MOST_VARIABLES]
    notes |= {x.name: SLOW + REMEDY for x in variables[len(chosen) :]}
    wanted = {x.name: Marginal(x.name, x.plates, posterior.marginal(x), x) for x in chosen}
    notes |= {name: _FAMILY for name, own in wanted.items() if not can_widen(own.distribution)}
    wanted = {name: own for name, own in wanted.items() if name not in notes}
    if not wanted or (response := affordable(fit, wanted, notes, QUICK, MOST_ROWS)) is None:
        return Corrections(notes=notes)
    members = defaultdict[Any, dict[str, Shift]](dict)
    for name in (name for name in response.names if name not in notes):
        members[posterior.qfactor(fit.graph[name])][name] = _shift(response[name], wanted[name])
    shifts: dict[str, Shift] = {}
    for qfactor, own in members.items():
        if any(_matters(shift, wanted[name]) for name, shift in own.items()):
            count = sum(len(posterior.batching.members.get(x, [x])) for x in qfactor.variables)
            joint = qfactor.correlated and qfactor.gaussians == qfactor.variables
            stretched = joint and not _separates(own, wanted, count)
            shifts |= {name: shift._replace(stretched=stretched) for name, shift in own.items()}
    return Corrections(shifts, notes)


def _shift(response: LinearResponse, marginal: Marginal) -> Shift:
    own = np.asarray(marginal.var)
    added, removed = (np.nan_to_num(x).reshape(len(x), *own.shape) * np.isfinite(own) for x in response.factors)
    with np.errstate(all="ignore"):
        most = np.fmax(own, widest(marginal.family, np.asarray(marginal.mean)))
        var = np.clip(own + ((added**2).sum(0) - (removed**2).sum(0)), _NARROWEST * own, most)
    return Shift(added, removed if removed.any() else removed[:0].copy(), np.asarray(var))


def _matters(shift: Shift, marginal: Marginal) -> bool:
    with np.errstate(all="ignore"):
        return bool((np.abs(shift.var / marginal.var - 1) > 2 * _NEGLIGIBLE).any())


def _separates(shifts: dict[str, Shift], marginals: dict[str, Marginal], members: int) -> bool:
    """Whether q's spread of each coordinate of a joint Gaussian is kept whole, or else replaced whole."""
    kept = np.concatenate([np.ravel(shift.kept(marginals[name].var)) for name, shift in shifts.items()])
    return bool((kept > 0.999).all() or (len(shifts) == members and (np.minimum(kept, 1 - kept) < 1e-3).all()))
