"""The numbers that a report may show. They are those of `fit.summary`, so that the two never differ."""

import math
from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import DataError, ModelError
from ...families.categorical import Categorical
from ...fitting.fit import Fit
from ...graph.data.rows import holds_values, row_plates
from ...graph.plates import Plate
from ...posterior.beliefs import entries
from ...posterior.marginal import Marginal
from ...posterior.summary.estimates import Estimates
from ..components import EMPTY, TELLING, held, scarce
from ..coordinates import Coordinates

MOST_ENTRIES = 250_000  # of one variable


def assigns(variable: Any) -> bool:
    """Whether it is shown as the likeliest states of each element."""
    return isinstance(variable.family, Categorical) and bool(variable.plates or variable.shape)


class Readings:
    """`private` are the plates of the data's rows, and `left_out` the components that are not shown."""

    def __init__(self, fit: Fit, rows: bool) -> None:
        self.fit = fit
        self.private = set() if rows else row_plates(fit.graph, filter(holds_values, fit.graph.nodes.values()))
        self.empty, self.left_out = scarce(fit), scarce(fit, EMPTY if rows else TELLING)
        self.parts: dict[str, Estimates] = {}
        self.usual: list[str] = []  # the names that a summary lists by default

    def read(self, variables: Iterable[Any]) -> None:
        """What is read together is corrected together, so the default summary is taken as it stands."""
        wanted = {x.name: x for x in variables if not assigns(x)}
        self.usual = [x.variable.name for x in self._summarised(()) if x.variable.name in wanted]
        rest = [name for name, x in wanted.items() if name not in self.parts and entries(x) <= MOST_ENTRIES]
        if rest and not self._summarised(rest):
            for name in rest:
                self._summarised([name])
        for name in (name for name, x in wanted.items() if entries(x) > MOST_ENTRIES and name not in self.parts):
            first = Coordinates.chosen(self.fit[name], None, MOST_ENTRIES // 25)
            numbers = np.c_[first.mean, first.sd, first.sd, *first.interval(0.95)]
            self._keep(Estimates(wanted[name], first.positions, numbers, ""))

    def _summarised(self, names: Iterable[str]) -> list[Estimates]:
        try:
            parts = self.fit.summary(*names)._parts
        except (DataError, ModelError):  # a file without the data may lack what a quantity is read from
            return []
        for part in parts:
            self._keep(part)
        return parts

    def _keep(self, part: Estimates) -> None:
        variable, mask = copy(part.variable), held(part.variable, self.left_out).ravel()
        vars(variable)["plates"] = self._public(variable.plates)  # the copy serves only to label the rows
        own = part.positions // math.prod(variable.shape)
        kept = slice(None) if mask.all() or isinstance(variable.family, Categorical) else mask[own]
        part = replace(part, variable=variable, positions=part.positions[kept], numbers=part.numbers[kept])
        self.parts[variable.name] = part

    def _public(self, plates: tuple[Plate, ...]) -> tuple[Plate, ...]:
        return tuple(Plate(x.size, name=x.name) if x in self.private else x for x in plates)

    def marginal(self, name: str) -> Marginal:
        """With positions in place of the rows' labels."""
        marginal = copy(self.fit[name])
        marginal.plates = self._public(marginal.plates)
        return marginal

    def is_private(self, variable: Any) -> bool:
        """Under little noise, a continuous variable with an element for each row is the data."""
        return not isinstance(variable.family, Categorical) and not self.private.isdisjoint(variable.plates)
