"""A distribution of numbers that is known by its log-density alone: its moments, quantiles and draws by quadrature."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import expit

from ..errors import ModelError
from ..kernels.memory import require_memory
from ..kernels.threads import split
from .base import Shape, central_ends
from .derived import Derived
from .domains import COUNT, NOT_NEGATIVE, POSITIVE, PROBABILITY, PROPORTION

# Panels of Gauss-Legendre quadrature start at the mode, where a density may have a kink, and widen into the tails.
# Their edges are in units of the distance at which the log-density has fallen by 1.
_HALF = np.log1p([0.25, 0.5, 1, 1.6, 2.5, 4, 7, 12, 20, 40, 100, 400, 3e3, 1e5, 1e8])
_EDGES = np.concatenate([-_HALF[::-1], [0.0], _HALF])
_NODES, _WEIGHTS = (0.5 * (x + shift) for x, shift in zip(np.polynomial.legendre.leggauss(4), (1, 0)))
_TILE = 4096  # elements
_MOST_COUNTS = 2**20
_quietly = np.errstate(all="ignore")


@dataclass(eq=False)
class Numerical(Derived):
    """Independent coordinates, with the log-density `function(values (k, m), arguments (m, ...))`.

    The `arguments` start with `ndim` axes, for the plates and the value, that broadcast. `name` is the factor's class.
    """

    name: str
    function: Callable[[np.ndarray, Mapping[str, np.ndarray]], np.ndarray]
    arguments: Mapping[str, np.ndarray]
    ndim: int

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        arguments = {port: function(array) for port, array in self.arguments.items()}
        lost = max((self.arguments[port].ndim - array.ndim for port, array in arguments.items()), default=0)
        return replace(self, arguments=arguments, ndim=self.ndim - lost)

    @cached_property
    def _coordinates(self) -> Any:
        return (_Counts if self.family.support is COUNT else _Continuous)(self)

    def coordinates(self) -> Any:
        return self._coordinates

    def draw(self, rng: np.random.Generator, size: Shape) -> np.ndarray:
        return self._coordinates.ppf(rng.random(size))

    def coordinate_logs(self, values: np.ndarray) -> np.ndarray:
        return self._coordinates.logs(values)


class _Coordinates:
    """The part of a frozen SciPy distribution that predictions read. Elements are numbered flat."""

    _moments: Any
    cdf: Callable[[Any], np.ndarray]
    ppf: Callable[[Any], np.ndarray]

    def __init__(self, of: Numerical) -> None:
        self.dist, self._name, self._function, self._support = self, of.name, of.function, of.family.support
        self._shape = np.broadcast_shapes(*(array.shape[: of.ndim] for array in of.arguments.values()))
        self._size = math.prod(self._shape)
        self._arguments = {
            port: np.broadcast_to(x, self._shape + x.shape[of.ndim :]).reshape(self._size, *x.shape[of.ndim :])
            for port, x in of.arguments.items()
        }

    def _logs(self, values: np.ndarray, elements: Any) -> np.ndarray:
        logs = self._function(values, {port: array[elements] for port, array in self._arguments.items()})
        return np.where((logs > -1e90) & (logs < np.inf) & self._support.contains(values), logs, -np.inf)

    @_quietly
    def _pointwise(self, function: Callable[[np.ndarray, np.ndarray], np.ndarray], points: Any) -> np.ndarray:
        """`function(points, their elements)`, a tile at a time, for points that broadcast with the elements."""
        points, elements = np.broadcast_arrays(np.asarray(points, float), np.arange(self._size).reshape(self._shape))
        flat, elements, result = points.ravel(), elements.ravel(), np.empty(points.size)
        for tile in split(flat.size, flat.size // (8 * _TILE)):
            result[tile] = function(flat[tile], elements[tile])
        return result.reshape(points.shape)

    def _require_whole(self, mass: np.ndarray) -> None:
        if (bad := ~(np.abs(mass - 1) < 2e-3)).any():
            raise ModelError(
                f"the density of {self._name} adds up to {mass[bad][0]:.4g} by quadrature, and not to 1. Keep every "
                "constant in its log_density. If it has several modes, or a vague prior spreads it past the range of "
                "float64, give it a to_scipy method."
            )

    def logs(self, values: np.ndarray) -> np.ndarray:
        return self._pointwise(lambda points, elements: self._logs(points[None], elements)[0], values)

    def mean(self) -> np.ndarray:
        return self._moments[0].reshape(self._shape)

    def var(self) -> np.ndarray:
        return self._moments[1].reshape(self._shape)

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        return central_ends(self.ppf, level)


class _Counts(_Coordinates):
    """By adding up the probabilities of 0, 1, 2, ... until none is left."""

    def pmf(self, values: np.ndarray) -> np.ndarray:
        return np.exp(self.logs(values))

    @cached_property
    def _cumulative(self) -> np.ndarray:
        """(counts, elements)."""
        table = np.zeros((0, self._size))
        while len(table) < _MOST_COUNTS and (not len(table) or table.sum(0).min(initial=1.0) < 1 - 1e-9):
            counts = np.arange(len(table), max(16, 2 * len(table)))
            require_memory(6 * len(counts) * self._size, f"adding up the probabilities of {self._name}")
            more = self.pmf(counts.reshape(-1, *(1,) * len(self._shape))).reshape(len(counts), self._size)
            table = np.concatenate([table, more])
            if (more.sum(0) < 1e-12 * table.sum(0)).all():
                break
        self._require_whole(table.sum(0))
        return table.cumsum(0) / table.sum(0)

    @cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        probs, counts = np.diff(self._cumulative, axis=0, prepend=0.0), np.arange(len(self._cumulative))
        return (mean := counts @ probs), (probs * (counts[:, None] - mean) ** 2).sum(0)

    def cdf(self, values: Any) -> np.ndarray:
        def at(points: np.ndarray, elements: np.ndarray) -> np.ndarray:
            return (points >= 0) * table[np.clip(points, 0, len(table) - 1).astype(np.intp), elements]

        table = self._cumulative
        return self._pointwise(at, values)

    def ppf(self, levels: Any) -> np.ndarray:
        return self._pointwise(lambda points, elements: _first_over(self._cumulative, points, elements), levels)


class _Continuous(_Coordinates):
    """On the log or logit scale where the support calls for it. It needs a density with one mode on that scale."""

    @property
    def _is_positive(self) -> bool:
        return self._support in (POSITIVE, NOT_NEGATIVE)

    @property
    def _is_proportion(self) -> bool:
        return self._support in (PROPORTION, PROBABILITY)

    def _constrained(self, free: np.ndarray) -> np.ndarray:
        return np.exp(free) if self._is_positive else expit(free) if self._is_proportion else free

    def _free(self, values: np.ndarray) -> np.ndarray:
        if self._is_proportion:
            return np.log(np.maximum(values, 0.0)) - np.log(np.maximum(1 - values, 0.0))
        return np.log(np.maximum(values, 0.0)) if self._is_positive else values

    def _free_logs(self, free: np.ndarray, elements: Any) -> np.ndarray:
        logs = self._logs(self._constrained(free), elements)
        if self._is_proportion:
            return logs + free - 2 * np.logaddexp(0.0, free)
        return logs + free if self._is_positive else logs

    def _mode(self, elements: slice) -> tuple[np.ndarray, np.ndarray]:
        """It and its log-density: the best of a wide grid and the arguments, and then golden-section search."""
        grid = np.sinh(np.linspace(-1, 1, 21) * (6.5 if self._is_positive or self._is_proportion else 40.0))
        own = [self._free(array[elements]) for array in self._arguments.values() if array.ndim == 1]
        each = np.arange(elements.stop - elements.start)
        points = np.vstack([np.repeat(grid[:, None], len(each), 1), *np.nan_to_num(own, posinf=0, neginf=0)])
        logs = self._free_logs(points, elements)
        best, top = points[logs.argmax(0), each], logs.max(0)
        above = np.searchsorted(grid, best, "right")
        low, high = grid[np.maximum(above - 2, 0)], grid[np.minimum(above, len(grid) - 1)]
        drops = np.full((2, len(each)), np.inf)
        for _ in range(150):
            right = high - best > best - low
            trial = best + 0.382 * np.where(right, high - best, low - best)
            found = self._free_logs(trial[None], elements)[0]
            better = found > top
            outer, moves_low = np.where(better, best, trial), right == better
            low, high = np.where(moves_low, outer, low), np.where(moves_low, high, outer)
            drops = np.where([moves_low, ~moves_low], np.abs(found - top), drops)
            best, top = np.where(better, trial, best), np.maximum(found, top)
            if (drops < 1e-4).all():
                break
        return best, top

    def _reaches(self, mode: np.ndarray, top: np.ndarray, elements: slice) -> np.ndarray:
        """(2, m): how far down and up the log-density has fallen by 1, by bisection of the distance's log."""
        logs, step = np.zeros((2, len(mode))), 350.0
        for _ in range(24):
            near = self._free_logs(mode + np.exp(logs) * [[-1], [1]], elements) > top - 1
            logs, step = logs + np.where(near, step, -step), step / 2
        return np.exp(logs)

    def _mass(self, stretched: np.ndarray, place: np.ndarray, elements: Any) -> tuple[np.ndarray, np.ndarray]:
        """The density along the panels' scale at points (k, m) of it, and the values there."""
        reach = np.where(stretched < 0, -place[1], place[2])
        free = place[0] + reach * np.expm1(np.abs(stretched))
        return np.abs(reach) * np.exp(self._free_logs(free, elements) + np.abs(stretched)), self._constrained(free)

    @cached_property
    @_quietly
    def _table(self) -> np.ndarray:
        """For each element: its mean, variance and total mass; its mode and two reaches; and its cdf at the edges."""
        table, widths = np.zeros((6 + len(_EDGES), self._size)), np.diff(_EDGES)[:, None]
        nodes, weights = (_EDGES[:-1, None] + widths * _NODES).reshape(-1, 1), (widths * _WEIGHTS).reshape(-1, 1)
        for tile in split(self._size, self._size // _TILE) if self._size else ():
            mode, top = self._mode(tile)
            table[3, tile], table[4:6, tile] = mode, self._reaches(mode, top, tile)
            mass, values = self._mass(nodes, table[3:6, tile], tile)
            self._require_whole(total := (weights * mass).sum(0))
            mass, values = weights * mass / total, np.where(mass > 0, values, 0.0)
            squares = mass * (values - (mean := (mass * values).sum(0))) ** 2
            diverges = squares[: len(_NODES)].sum(0) + squares[-len(_NODES) :].sum(0) > 0.05 * squares.sum(0)
            table[:3, tile] = mean, np.where(diverges, np.inf, squares.sum(0)), total
            table[7:, tile] = mass.cumsum(0)[len(_NODES) - 1 :: len(_NODES)]
        return table

    @property
    def _moments(self) -> np.ndarray:
        return self._table[:2]

    def _within(self, panel: np.ndarray, upto: np.ndarray, elements: np.ndarray) -> tuple[np.ndarray, ...]:
        """The cdf, its slope and the value at points `upto` of some panels."""
        table, width = self._table, upto - _EDGES[panel]
        points = _EDGES[panel] + width * np.append(_NODES, 1.0)[:, None]
        mass, values = self._mass(points, table[3:6, elements], elements)
        mass = mass / table[2, elements]
        return table[6 + panel, elements] + width * (_WEIGHTS @ mass[:-1]), mass[-1], values[-1]

    def cdf(self, values: Any) -> np.ndarray:
        def at(points: np.ndarray, elements: np.ndarray) -> np.ndarray:
            mode, down, up = self._table[3:6, elements]
            gap = self._free(points) - mode
            upto = np.clip(np.sign(gap) * np.log1p(gap / np.where(gap < 0, -down, up)), _EDGES[0], _EDGES[-1])
            panel = np.minimum(np.searchsorted(_EDGES, upto, "right") - 1, len(_EDGES) - 2)
            return self._within(panel, upto, elements)[0]

        return self._pointwise(at, values)

    def ppf(self, levels: Any) -> np.ndarray:
        def at(points: np.ndarray, elements: np.ndarray) -> np.ndarray:
            """Newton's method, kept inside a bracket."""
            panel = _first_over(self._table[7:], points, elements)
            low, high = _EDGES[panel], _EDGES[panel + 1]
            upto = 0.5 * (low + high)
            for _ in range(30):
                cdf, slope, values = self._within(panel, upto, elements)
                if (done := np.abs(cdf - points) < 1e-9).all():
                    break
                low, high = np.where(cdf < points, upto, low), np.where(cdf < points, high, upto)
                step = upto - (cdf - points) / slope
                upto = np.where(done, upto, np.where((low < step) & (step < high), step, 0.5 * (low + high)))
            return values

        return self._pointwise(at, levels)


def _first_over(cumulative: np.ndarray, levels: np.ndarray, elements: np.ndarray) -> np.ndarray:
    """The first row of each element's column that reaches its level, by bisection."""
    low, high = np.zeros(len(levels), np.intp), np.full(len(levels), len(cumulative) - 1)
    while (low < high).any():
        middle = (low + high) // 2
        under = (cumulative[middle, elements] < levels) & (low < high)
        low, high = np.where(under, middle + 1, low), np.where(under, high, middle)
    return low
