"""One variable's rows: their numbers and their labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from ...families import Bernoulli, Beta, Correlation, Dirichlet, Gamma, StickBreaking, Wishart
from ...families.categorical import Discrete
from ...families.gamma import GammaBelief
from ...graph.nodes import Variable
from ..marginal import Marginal, coordinate_labels

COLUMNS = ("mean", "sd", "q_sd", "lower", "upper")


@dataclass(eq=False)
class Estimates:
    """`numbers` is (rows, COLUMNS), and `positions` are flat in `row_shape`. `note` says why `sd` is only q's."""

    variable: Variable
    positions: np.ndarray
    numbers: np.ndarray
    note: str

    def labels(self, rows: Any = slice(None)) -> list[str]:
        """Such as "effect[Oslo, 1]": the plates' labels, and then the coordinate or the state."""
        name, plates, shape = self.variable.name, self.variable.plates, row_shape(self.variable)
        if not shape:
            return [name]
        axes = [plate.shown.values for plate in plates] + coordinate_labels(self.variable)
        axes += [np.arange(size) for size in shape[len(axes) :]]
        if self.variable.categories is not None:
            axes[-1] = self.variable.categories.index
        columns = [labels[index] for labels, index in zip(axes, np.unravel_index(self.positions[rows], shape))]
        return [f"{name}[{', '.join(map(_text, parts))}]" for parts in zip(*columns)]


def _text(label: Any) -> str:
    """A date is written without the digits that it does not need."""
    return str(np.datetime_as_string(label, "auto") if isinstance(label, np.datetime64) else label)


def _lists_states(variable: Variable) -> bool:
    return isinstance(variable.family, Discrete) and not isinstance(variable.family, Bernoulli)


def row_shape(variable: Variable) -> tuple[int, ...]:
    family: Any = variable.family
    return variable.full_shape + ((family.states,) if _lists_states(variable) else ())


def estimates(variable: Variable, marginal: Marginal, corrected: Any, level: float, note: str) -> Estimates:
    """`corrected` is the marginal to show in place of q's, or just its sd, or None. Observed entries get no row."""
    tail = (1 - level) / 2
    if isinstance(variable.family, Discrete):
        mean = marginal.probs if _lists_states(variable) else marginal.mean
        sd = own = np.sqrt(np.maximum(mean * (1 - mean), 0.0))
        ends: Any = mean > 1 - tail, mean > tail
    elif isinstance(corrected, Marginal):
        mean, sd, own, ends = corrected.mean, corrected.sd, marginal.sd, corrected.interval(level)
    else:
        mean, own = marginal.mean, marginal.sd
        sd = own if corrected is None else corrected
        with np.errstate(all="ignore"):
            ends = _interval(marginal, mean, sd, own, np.reshape([tail, 1 - tail], (2,) + (1,) * np.ndim(mean)))
            ends = np.where(ends[0] < ends[1], ends, [np.fmin(ends[0], mean), np.fmax(ends[1], mean)])
    numbers = np.stack([np.ravel(column) for column in (mean, sd, own, *ends)], 1)
    if variable.missing is None:
        return Estimates(variable, np.arange(len(numbers)), numbers, note)
    missing = variable.missing[..., None] if _lists_states(variable) else variable.missing
    positions = np.flatnonzero(np.broadcast_to(missing, np.shape(mean)) & ~np.isnan(mean))
    return Estimates(variable, positions, numbers[positions], note)


def _interval(marginal: Marginal, mean: Any, sd: Any, own: Any, levels: np.ndarray) -> Any:
    """From the member of q's own kind that has this mean and sd, so that it stays inside the support."""
    family, belief = marginal.family, marginal.distribution
    if isinstance(family, Beta | Dirichlet | StickBreaking):
        total = mean * (1 - mean) / sd**2 - 1
        ends = special.betaincinv(mean * total, (1 - mean) * total, levels)
        return np.where(sd > 0, np.where(total > 0, ends, levels.round()), mean)
    if isinstance(family, Wishart) or isinstance(getattr(belief, "belief", belief), GammaBelief):
        ends = special.gammaincinv((mean / sd) ** 2, levels) * sd * (sd / mean)
        positive = np.eye(family.order, dtype=bool) if isinstance(family, Wishart) else True
        return np.where(positive, ends, mean + sd * special.ndtri(levels))
    stretch = np.nan_to_num(sd / own, nan=1.0)
    ends = np.array(marginal.interval(float(np.ptp(levels))))
    if isinstance(family, Gamma):
        return mean * (ends / mean) ** stretch
    ends = mean + stretch * (ends - mean)
    if isinstance(family, Correlation):
        return np.clip(ends, -1.0, 1.0)
    return ends if family.support.contains(np.full(family.shape, -1.0)).all() else np.maximum(ends, 0.0)
