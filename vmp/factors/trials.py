"""What the Binomial and the Multinomial share: a known number of trials."""

import numpy as np

from ..errors import DataError, ModelError
from ..families.base import with_ndim
from ..graph.data.arrays import at, first
from ..graph.evaluate import along, evaluate
from ..graph.expressions import Constant, Expression
from ..graph.nodes import Variable
from ..graph.validate import is_unknown


def fixed_trials(n: Expression) -> int | None:
    """The number of trials, where one serves every element."""
    return int(n.values) if isinstance(n, Constant) and not n.shape and np.isfinite(n.values) else None


def check_trials(n: Expression, out: Variable, counts: np.ndarray, fault: np.ufunc, complaint: str) -> None:
    """Refuses the first of the observed `counts` (*plates, ...) for which `fault(count, n)` holds."""
    if is_unknown(n):
        raise ModelError("n must be known, so it cannot depend on a latent variable.")
    trials = along(evaluate(n), n.plates, out.plates)[0]
    trials = np.broadcast_to(with_ndim(trials, counts.ndim), counts.shape)
    bad = fault(counts, trials)
    if out.missing is not None:
        bad &= ~out.missing.any(tuple(range(counts.ndim, out.missing.ndim)))
    if bad.any():
        position = first(bad)
        raise DataError(f"in observed, {complaint.format(counts[position], trials[position])}{at(position)}.")
