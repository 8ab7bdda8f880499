"""Which variables a summary lists, and where their numbers come from."""

import math
from typing import Any

from ...errors import ModelError
from ...families import Wishart
from ...families.categorical import Discrete
from ...graph.groups import AUTO
from ...graph.nodes import Variable
from ..correction.choosing import MOST_ROWS, MOST_VARIABLES, QUICK, REMEDY, SLOW, affordable, is_heavy
from ..linear_response import BUDGET, marginals_of
from ..marginal import require_level
from .estimates import estimates, row_shape
from .table import Table

_MOST_STATES = 100  # rows of a discrete variable
_DISCRETE = "it is discrete, so each mean is a probability, which fixes the sd."
_DEFINED = "it is a defined quantity, which is summarised from draws."


def summarize(fit: Any, *names: Any, level: float = 0.95, correct: bool | None = None) -> Table:
    """A table of means, sds and central intervals.

    Parameters
    ----------
    *names : str or Variable
        By default, all but the large variables.
    level : float
        The intervals' probability.
    correct : bool, optional
        By default, sds are corrected by linear response where that is quick; under `q="auto"` they are then those
        of `fit[name]`. True waits up to a minute or two for the rest, and False shows q's own.

    Returns
    -------
    Table
        A row for each coordinate. It prints, shows as HTML in Jupyter, and has `to_pandas()`.
    """
    require_level(level)
    if not isinstance(correct, bool | None):
        raise ModelError(f"correct is True, False or None, and {correct!r} is not.")
    names, omitted = (names, []) if names else _default_names(fit)
    marginals = marginals_of(fit, names)
    notes = {name: _DISCRETE for name, marginal in marginals.items() if isinstance(marginal.family, Discrete)}
    notes |= {name: _DEFINED for name in marginals if fit.graph.defines(name) and fit.graph.q != AUTO}
    wanted, sds = {name: x for name, x in marginals.items() if name not in notes}, {}
    shown = {}  # the marginals that the fit gives everywhere else
    if fit.mixture is not None or (fit.graph.q == AUTO and correct is not False):
        follows = {name for name in wanted if fit.graph.defines(name) or fit._is_predicted(fit.graph[name])}
        reasons = {name: "" if name in follows else fit._corrections.note(name) for name in wanted}
        shown = {x: wanted[x] if x in follows else fit[x] for x in wanted if not (correct and reasons[x])}
        notes |= {name: reasons[name] for name in shown if reasons[name]}
        wanted = {name: x for name, x in wanted.items() if name not in shown}
    if correct is False:
        notes |= dict.fromkeys(wanted, "correct=False was given.")
    elif wanted and correct is None and is_heavy(fit):
        notes |= dict.fromkeys(wanted, SLOW + REMEDY)
    elif wanted and (response := affordable(fit, wanted, notes, BUDGET if correct else QUICK)):
        sds = {name: response[name].sd for name in response.names if name not in notes}
    parts = [
        estimates(fit.graph[name], x, shown.get(name, sds.get(name)), level, notes.get(name, ""))
        for name, x in marginals.items()
    ]
    corrected = bool(sds) or any(name in fit._corrections.shifts for name in shown)
    bound = f"; ELBO {fit.elbo:.10g}" if "elbo" in vars(fit) else ""  # else it would cost a pass over the data
    if bound and fit.elbo == -math.inf:
        bound = f"; log evidence {fit.log_evidence:.10g}"
    if len(fit.restarts) > 1:
        best = max(1, sum(start.optimum == 0 for start in fit.restarts))
        bound += f", reached by {best} of {len(fit.restarts)} starts"
    if fit.mixture is not None and fit.mixture.names:
        bound += f"; conditioned on {', '.join(fit.mixture.names)}"
    return Table(f"{fit.stop_reason} after {fit.sweeps} sweeps{bound}", parts, level, omitted, corrected)


def _rows(variable: Variable) -> int:
    size = math.prod(row_shape(variable))
    return size if variable.missing is None else int(size * variable.missing.mean())


def _default_names(fit: Any) -> tuple[tuple[str, ...], list[str]]:
    """Those listed, and those left out."""
    variables = [fit.graph[name] for name in (*fit, *(name for name, x in fit.graph.definitions.items() if x.summary))]
    small = [x for x in variables if _rows(x) <= (_MOST_STATES if isinstance(x.family, Discrete) else MOST_ROWS)]
    small = [x for x in small if x.name not in getattr(fit.graph.design, "details", ())]
    # A precision matrix's entries have such heavy tails that what is defined from it says more.
    restated = {x.name for own in fit.graph.definitions.values() if own.summary for x in own.variables}
    small = [x for x in small if not (isinstance(x.family, Wishart) and x.name in restated)]
    listed = dict.fromkeys(x.name for x in small[:MOST_VARIABLES] or sorted(variables, key=_rows)[:1])
    return tuple(listed), [variable.name for variable in variables if variable.name not in listed]
