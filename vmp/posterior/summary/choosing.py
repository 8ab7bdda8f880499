"""Which variables a summary lists, and which of them it can afford to correct."""

import math
from bisect import bisect_right
from typing import Any

import numpy as np
from scipy import sparse

from ...engine.response.solve import TooSlow
from ...errors import DataError, ModelError, NumericalError
from ...families.categorical import Discrete
from ...graph.absent import is_absent
from ...graph.nodes import Data, Variable, sizes
from ..linear_response import BUDGET, Responder, marginals_of
from ..marginal import Marginal, require_level
from .estimates import estimates, row_shape
from .table import Table

_QUICK = 3e8  # elementwise operations: a second or two
_MOST_ROWS, _MOST_DISCRETE_ROWS, _MOST_VARIABLES = 1000, 100, 200
_SLOW, _REMEDY = "its linear response is too large to solve quickly.", " To wait for it, pass correct=True."
_DISCRETE = "it is discrete, so each mean is a probability, which fixes the sd."
_DEFINED = "it is a defined quantity, which is summarised from draws."


def summarize(fit: Any, *names: Any, level: float = 0.95, correct: bool | None = None) -> Table:
    """The named variables; by default all but the large ones. `level` is the intervals' probability.

    The sds are corrected by linear response where that is quick, wherever it can be done if `correct` is True, and
    nowhere if it is False.
    """
    require_level(level)
    if not isinstance(correct, bool | None):
        raise ModelError(f"correct is True, False or None, and {correct!r} is not.")
    names, omitted = (names, []) if names else _default_names(fit)
    marginals = marginals_of(fit, names)
    notes = {name: _DISCRETE for name, marginal in marginals.items() if isinstance(marginal.family, Discrete)}
    notes |= {name: _DEFINED for name in marginals if fit.graph.defines(name) and fit.mixture is None}
    wanted, sds = {name: x for name, x in marginals.items() if name not in notes}, {}
    if fit.mixture is not None:
        pass  # the mixture holds the dependence that linear response would put back
    elif correct is False:
        notes |= dict.fromkeys(wanted, "correct=False was given.")
    elif correct is None and _is_heavy(fit):
        notes |= dict.fromkeys(wanted, _SLOW + _REMEDY)
    elif wanted:
        sds = _corrected(fit, wanted, notes, bool(correct))
    parts = [estimates(fit.graph[x], marginals[x], sds.get(x), level, notes.get(x, "")) for x in marginals]
    bound = f"; ELBO {fit.elbo:.10g}" if "elbo" in vars(fit) else ""  # else it would cost a pass over the data
    if len(fit.restarts) > 1:
        best = max(1, sum(start.optimum == 0 for start in fit.restarts))
        bound += f", reached by {best} of {len(fit.restarts)} starts"
    if fit.mixture is not None and fit.mixture.names:
        bound += f"; conditioned on {', '.join(fit.mixture.names)}"
    return Table(f"{fit.stop_reason} after {fit.sweeps} sweeps{bound}", parts, level, omitted, bool(sds))


def _rows(variable: Variable) -> int:
    size = math.prod(row_shape(variable))
    return size if variable.missing is None else int(size * variable.missing.mean())


def _default_names(fit: Any) -> tuple[tuple[str, ...], list[str]]:
    """Those listed, and those left out."""
    variables = [fit.graph[name] for name in (*fit, *(name for name, x in fit.graph.definitions.items() if x.summary))]
    small = [
        x for x in variables if _rows(x) <= (_MOST_DISCRETE_ROWS if isinstance(x.family, Discrete) else _MOST_ROWS)
    ]
    listed = dict.fromkeys(x.name for x in small[:_MOST_VARIABLES] or sorted(variables, key=_rows)[:1])
    return tuple(listed), [variable.name for variable in variables if variable.name not in listed]


def _is_heavy(fit: Any) -> bool:
    """Whether even a look at the messages would be slow. A run that did not converge is seldom worth one."""
    nodes = [node for node in fit.graph.nodes.values() if isinstance(node, Data | Variable) and not is_absent(node)]
    dense = (node for node in nodes if not sparse.issparse(getattr(node, "observed", None)))
    entries = sum(math.prod(sizes(node.plates) + node.shape) for node in dense)
    return entries > (_QUICK if fit.converged else _QUICK / 60) or any(node.unloaded for node in nodes)


def _corrected(fit: Any, wanted: dict[str, Marginal], notes: dict[str, str], patient: bool) -> dict[str, np.ndarray]:
    """The sds of as many variables as the budget allows, the smallest first. The others get a note."""
    targets, budget = [], BUDGET if patient else _QUICK
    try:
        responder = Responder(fit)
        for name, marginal in wanted.items():
            try:
                targets.append(responder.target(marginal))
            except ModelError as error:
                notes[name] = str(error)
        targets.sort(key=lambda target: target.size)
        plan = responder.planning.best
        count = bisect_right(range(len(targets)), budget, key=lambda last: plan(targets[: last + 1], budget).work)
        notes |= {target.name: _SLOW + _REMEDY * (not patient) for target in targets[count:]}
        if not count:
            return {}
        response = responder.solve(targets[:count], budget)
    except (DataError, ModelError, NumericalError) as error:
        reason = str(error) + _REMEDY * (isinstance(error, TooSlow) and not patient)
        notes |= {name: reason for name in wanted if name not in notes}
        return {}
    notes |= {name: refusal for name in response.names if (refusal := response.refusal(name))}
    return {name: response[name].sd for name in response.names if name not in notes}
