"""The prediction of an ordered response, in the user's own levels."""

from typing import Any

import numpy as np

from ..families import Categorical
from ..graph.data.tables import read
from ..graph.factor_graph import FactorGraph
from ..graph.plates import Plate
from .marginal import Marginal


class Levels(Marginal):
    """Samples, intervals and the values of `log_density` are labels. So is the mean, unless they are text."""

    def __init__(self, positions: Marginal, levels: Plate) -> None:
        super().__init__(positions.name, positions.plates, positions.distribution, positions._labelled)
        self._positions, self._levels = positions, levels
        self._scores = levels.index if levels.index.dtype.kind in "iuf" else np.arange(levels.size)

    @property
    def mean(self) -> Any:
        return self.probs @ self._scores

    @property
    def var(self) -> Any:
        return np.vecdot(self.probs, (self._scores - self.mean[..., None]) ** 2)

    def _labels(self, positions: Any) -> Any:
        return self._levels.index[np.asarray(positions, np.intp)]

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        lower, upper = self._positions.interval(level)
        return self._labels(lower), self._labels(upper)

    def sample(self, n: int = 1, seed: Any = None) -> np.ndarray:
        return self._labels(self._positions.sample(n, seed))

    def log_density(self, values: Any) -> Any:
        if self._scores is self._levels.index:  # text is looked up as for any variable with named states
            values = (table := read(values)).holding(self._levels.states(table.values))
        return self._positions.log_density(values)

    def _title(self) -> str:
        return self._positions._title()


def in_levels(graph: FactorGraph, marginal: Marginal) -> Marginal:
    """Of a formula's response, only an ordinal one is Categorical."""
    is_response = graph.design is not None and marginal.name == graph.design.response
    is_ordinal = is_response and isinstance(marginal.family, Categorical)
    return Levels(marginal, graph[marginal.name].categories) if is_ordinal else marginal
