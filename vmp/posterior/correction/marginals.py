"""A corrected marginal. The response is solved when a spread is first read."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from ...families import Gaussian
from ...families.walled import Walled
from ...families.widened import widened
from ...graph.nodes import Variable, sizes
from ...options import generator
from ..marginal import Marginal
from .draws import moved, offsets
from .shifts import Corrections, Shift

_MOST_ENTRIES = 2**24  # of the covariances within a Gaussian's elements


def corrected(corrections: Corrections, variable: Variable, own: Any) -> Any:
    """A variable's distribution, from q's `own`."""
    if (shift := corrections.shifts.get(variable.name)) is None:
        return own
    plates, size, cov = sizes(variable.plates), math.prod(variable.shape), None
    own = own.expanded(plates)
    with np.errstate(all="ignore"):
        if isinstance(variable.family, Gaussian) and shift.var.size * size <= _MOST_ENTRIES:
            cov = _covariance(own, shift, len(plates))
        return widened(own, shift.var, cov, partial(_noise, corrections, variable, own))


def _covariance(own: Any, shift: Shift, lead: int) -> np.ndarray:
    """(*plates, size, size)."""
    change = shift.blocks(lead)
    within = own.cov if own.family.shape else 0.0
    cov = change + np.broadcast_to(within, shift.var.shape + own.family.shape).reshape(change.shape)
    return np.where(np.eye(change.shape[-1], dtype=bool), shift.var.reshape(change.shape[:-1])[..., None], cov)


def _draws(corrections: Corrections, variable: Variable, own: Any, values: Any, rng: np.random.Generator) -> Any:
    offset = offsets(corrections, [variable], len(values), rng)[variable]
    return moved(own, corrections.shifts[variable.name], values, offset)


def _noise(corrections: Corrections, variable: Variable, own: Any, rng: np.random.Generator, n: int) -> np.ndarray:
    values = own.draw(rng, (n, *variable.full_shape))
    return _draws(corrections, variable, own, values, rng) - own.mean


class CorrectedMarginal(Marginal):
    """It has q's mean, and the spread that the fit's `corrections` give, within any `bounds`."""

    def __init__(self, own: Marginal, corrections: Callable[[], Corrections], bounds: np.ndarray | None) -> None:
        vars(self).update({name: value for name, value in vars(own).items() if name != "distribution"})
        self._own, self._source, self._bounds = own, corrections, bounds

    @property
    def uncorrected(self) -> Marginal:
        return self._own

    @property
    def mean(self) -> Any:
        return self._own.mean

    @cached_property
    def _corrections(self) -> Corrections:
        return self._source()

    @cached_property
    def distribution(self) -> Any:  # type: ignore[override]
        found = corrected(self._corrections, self._labelled, self._own.distribution)
        return found if self._bounds is None else Walled(self.family, found, *self._bounds)

    def _optional(self, name: str) -> Any:
        own = self._own._optional(name)
        if name not in ("cov", "pairwise") or (shift := self._corrections.shifts.get(self.name)) is None:
            return own
        if name == "pairwise":
            return own + shift.blocks(len(self.plates), self.plates[-1].previous).reshape(own.shape)
        cov = _covariance(self._own.distribution, shift, len(self.plates)).reshape(np.shape(own))
        return np.where(np.isfinite(own), cov, own)[()]

    def sample(self, n: int = 1, seed: Any = None) -> np.ndarray:
        values = self._own.sample(n, rng := generator(seed))
        if self.name in self._corrections.shifts:
            values = _draws(self._corrections, self._labelled, self._own.distribution, values, rng)
        return values if self._bounds is None else self.distribution.moved(values)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: x for name, x in super().__getstate__().items() if name not in ("distribution", "_source")}
        return state | {"_corrections": self._corrections}  # and not the whole fit
