"""The log density of each unit at draws of the posterior."""

import math

import numpy as np

from ...graph.nodes import sizes
from ...kernels.threads import split
from ..beliefs import Draws, entries
from ..prediction.query import Query, multiplies_unknowns, parents_of
from .integrating import own_variables
from .units import Units

WORK = 4e7  # numbers that are evaluated by default
FEWEST, _MOST = 100, 10_000  # draws
_TRIAL = 32  # draws
_CHUNK = 2**19  # entries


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
        logs = np.empty((n, self.units.size))
        with np.errstate(all="ignore"):
            for rows in split(n, -(-n * (self._width + self.work // 8) // _CHUNK)):
                part = {x: draws[x][rows] for x in self.variables}
                logs[rows] = self._groups.logs(part) if self._groups else self.units.logs(part)
        return np.where(self.units.copies > 0, logs, 0.0)


def suited(query: Query, readers: list[Likelihood]) -> Query:
    """Uncorrected, if unknowns multiply and linear response's Gaussian leaves the curved ridge that the data allow.

    A posterior's spread costs the likelihood up to half a nat for each number. Off the ridge, it costs more.
    """
    parts = (part for reader in readers for node in reader.units.nodes for part in node.walk())
    variables = list(dict.fromkeys(x for reader in readers for x in reader.variables))
    if not any(map(multiplies_unknowns, parts)) or not (shifted := list(filter(query.is_corrected, variables))):
        return query
    draws = (x.draw(variables, _TRIAL, np.random.default_rng(0)) for x in (query.uncorrected(), query))
    plain, corrected = (sum(x(own, _TRIAL).mean(0) @ x.units.copies for x in readers) for own in draws)
    return query if plain - corrected < sum(map(entries, shifted)) / 2 else query.uncorrected()
