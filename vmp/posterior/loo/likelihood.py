"""The log density of each unit at draws of the posterior."""

import math
from typing import Any

import numpy as np

from ...graph.nodes import sizes
from ...kernels.threads import split
from ..beliefs import Draws, entries
from ..prediction.query import Query, multiplies_unknowns, parents_of
from .integrating import own_variables
from .units import Units

WORK = 4e7  # numbers that are evaluated by default
FEWEST, _MOST = 100, 10_000  # draws
_CHUNK = 2**19  # entries


def query_for(fit: Any, units: list[Units], draws: int | None = None, seed: Any = 0) -> Query:
    """Where unknowns multiply, linear response's Gaussian leaves the ridge that the data allow, so q's draws serve."""
    query = Query(fit.graph, fit, None, draws, seed)
    curved = any(multiplies_unknowns(part) for own in units for node in own.nodes for part in node.walk())
    return query.uncorrected() if curved else query


class Likelihood:
    """It reads draws of the `variables`, and evaluates about `work` numbers for each."""

    def __init__(self, query: Query, units: Units) -> None:
        self.units = units
        self._width = max(1, sum(math.prod(sizes(x.plates) + getattr(x.out, "shape", ())) for x in units.nodes))
        with np.errstate(all="ignore"):
            self._groups = groups = own_variables(query, units, 20 * WORK / (FEWEST * self._width))
        self.nodes = units.nodes + (groups.others if groups else [])
        gaps = [x.out for x in self.nodes if x.out is not None and (x.steps or x not in units.nodes)]
        read = dict.fromkeys(x for x in parents_of(self.nodes) + gaps if not x.complete)
        self.variables = [x for x in read if not groups or x not in groups.variables or x in groups.chains]
        self.work = self._width * (groups.evaluations if groups else 1)

    @property
    def draws(self) -> int:
        """How many can be afforded."""
        return int(np.clip(WORK / (2 * self._width + self.work + sum(map(entries, self.variables))), FEWEST, _MOST))

    def __call__(self, draws: Draws, n: int) -> np.ndarray:
        """(n, units)."""
        logs = np.empty((n, self.units.size))
        with np.errstate(all="ignore"):
            for rows in split(n, -(-n * (self._width + self.work // 8) // _CHUNK)):
                part = {x: draws[x][rows] for x in self.variables}
                logs[rows] = self._groups.logs(part) if self._groups else self.units.logs(part)
        return np.where(self.units.copies > 0, logs, 0.0)
