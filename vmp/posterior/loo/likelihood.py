"""The log density of each unit at draws of the posterior."""

import math
from typing import Any

import numpy as np

from ...graph.nodes import sizes
from ..beliefs import Draws, entries
from ..prediction.log_factors import in_tiles
from ..prediction.query import Query, multiplies_unknowns, parents_of
from .integrating import own_variables
from .units import Units

WORK = 4e7  # numbers that are evaluated by default
FEWEST, _MOST = 100, 10_000  # draws
_TRIAL = 4, 32  # the fewest draws and the most
_RARE = 0.02  # of the draws


class Likelihood:
    """It reads draws of the `variables`, and evaluates about `work` numbers for each."""

    def __init__(self, query: Query, units: Units, integrates: bool = True) -> None:
        self.units = units
        self._width = max(1, sum(math.prod(sizes(x.plates) + getattr(x.out, "shape", ())) for x in units.nodes))
        with np.errstate(all="ignore"):
            self._groups = groups = own_variables(query, units, integrates * 20 * WORK / (FEWEST * self._width))
        self.nodes = units.nodes + (groups.others if groups else [])
        gaps = [x.out for x in self.nodes if x.out is not None and (x.steps or x not in units.nodes)]
        read = dict.fromkeys(x for x in parents_of(self.nodes) + gaps if not x.complete)
        self.variables = [x for x in read if not groups or x not in groups.variables or x in groups.chains]
        self.work = self._width * (groups.evaluations if groups else 1)

    @property
    def draws(self) -> int:
        """How many can be afforded."""
        return int(np.clip(WORK / (2 * self._width + self.work + sum(map(entries, self.variables))), FEWEST, _MOST))

    @property
    def pools(self) -> bool:
        """Whether it integrates out variables that several units share."""
        return self._groups is not None and self._groups.variables[0].plates[0].size < self.units.size

    def __call__(self, draws: Draws, n: int) -> np.ndarray:
        """(n, units)."""
        return np.broadcast_to(self.mended(np.concatenate(self.tiles(draws))), (n, self.units.size))

    def mended(self, logs: np.ndarray) -> np.ndarray:
        """Logs (draws, units), with a unit's other draws in place of the rare ones at which its integral failed."""
        if self._groups is not None:
            failed = ~np.isfinite(logs)
            for unit in np.flatnonzero(failed.any(0) & (failed.mean(0) <= _RARE)):
                logs[failed[:, unit], unit] = logs[~failed[:, unit], unit][: failed[:, unit].sum()]
        return logs

    def tiles(self, draws: Draws) -> list[np.ndarray]:
        """The logs (samples, units) of a few draws at a time."""

        def logs(values: Any) -> Any:
            with np.errstate(all="ignore"):
                found = self._groups.logs(values) if self._groups else self.units.logs(values)
                return found if self.units.copies.all() else np.where(self.units.copies > 0, found, 0.0)

        factors = self.units.factors + (self._groups.factors if self._groups else [])
        return in_tiles(logs, {x: draws[x] for x in self.variables}, factors, 1 + self.work // (32 * self._width))


def suited(query: Query, readers: list[Likelihood]) -> Query:
    """Uncorrected, if unknowns multiply and linear response's Gaussian leaves the curved ridge that the data allow.

    A posterior's spread costs the likelihood up to half a nat for each number. Off the ridge, it costs more.
    So it does where a draw of what is conditioned on is far from the part that the other variables are drawn from.
    """
    parts = (part for reader in readers for node in reader.units.nodes for part in node.walk())
    variables = list(dict.fromkeys(x for reader in readers for x in reader.variables))
    shifted = list(filter(query.is_corrected, variables)) if any(map(multiplies_unknowns, parts)) else []
    mixture = query.fit.mixture
    is_paired = mixture and mixture.cloud and not mixture.is_sampled and any(x.name in mixture.names for x in variables)
    if not shifted and not is_paired:
        return query
    count = int(np.clip(WORK / (4 * sum(x.work for x in readers)), *_TRIAL))
    draws = (x.draw(variables, count, np.random.default_rng(0)) for x in (query.uncorrected(), query))
    plain, corrected = (sum(x(own, count).mean(0) @ x.units.copies for x in readers) for own in draws)
    return query if plain - corrected < max(sum(map(entries, shifted)), 1) / 2 else query.uncorrected()
