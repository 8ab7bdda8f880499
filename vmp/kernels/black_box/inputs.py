"""q over the inputs of a black box: rebuilt from moments, drawn from standard normals, and sent gradients.

Arrays have one axis for each plate of the factor, of length 1 where an input lacks the plate. One
draw of normals serves every element, because only each element's own marginal matters.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache

import numpy as np
from scipy import special

from .. import linalg
from ..quadrature import gamma_moments

Shape = tuple[int, ...]
_NUDGE = 1e-6
_TINY = 1e-300
_MOST_KEPT = 2**18  # quantiles


def sum_to(array: np.ndarray, plates: Shape, lead: int = 0) -> np.ndarray:
    """Sums over the plates, which follow `lead` axes, that have length 1 in `plates`."""
    over = tuple(lead + i for i, size in enumerate(plates) if size == 1 != array.shape[lead + i])
    return array.sum(over, keepdims=True) if over else array


class Inputs(ABC):
    """One input, or several that q keeps together. `shapes` are their values'."""

    dimensions = 0  # of the normals that one draw takes

    def __init__(self, plates: Shape, shapes: Sequence[Shape]) -> None:
        self.plates, self.shapes, self.fewest = plates, shapes, math.prod(plates)

    @abstractmethod
    def draw(self, normals: np.ndarray) -> list[np.ndarray]:
        """From (samples, dimensions), each input as (samples, *plates, *shape)."""


class Known(Inputs):
    def __init__(self, plates: Shape, shapes: Sequence[Shape], values: np.ndarray) -> None:
        super().__init__(plates, shapes)
        self.values = values

    def draw(self, normals: np.ndarray) -> list[np.ndarray]:
        return [np.broadcast_to(self.values, (len(normals), *self.values.shape))]


class States(Inputs):
    """`probs` is (*plates, coordinates, states)."""

    def __init__(self, plates: Shape, shapes: Sequence[Shape], probs: np.ndarray) -> None:
        super().__init__(plates, shapes)
        self.dimensions, self.states = math.prod(shapes[0]), probs.shape[-1]
        self.probs = probs.reshape(*plates, self.dimensions, self.states)

    def draw(self, normals: np.ndarray) -> list[np.ndarray]:
        levels = special.ndtr(normals).reshape(len(normals), *(1,) * len(self.plates), -1, 1)
        states = (self.probs.cumsum(-1)[..., :-1] <= levels).sum(-1)
        return [states.reshape(len(normals), *self.plates, *self.shapes[0])]


class Gaussians(Inputs):
    """`moments` are each input's known part, the rest's mean, and then each pair's product.

    `within` has each input's own plates, if they differ. They must then be nested, with the fewest first.
    """

    def __init__(
        self, plates: Shape, shapes: Sequence[Shape], *moments: np.ndarray, within: Sequence[Shape] = ()
    ) -> None:
        super().__init__(plates, shapes)
        self._within = within or [plates] * len(shapes)
        self.fewest = math.prod(self._within[0])
        sizes, count = [math.prod(shape) for shape in shapes], len(shapes)
        self._cuts, self.dimensions = np.cumsum(sizes)[:-1], sum(sizes)
        known, self._first = self._joined(moments[:count]), self._joined(moments[count : 2 * count])
        products = iter(moments[2 * count :])
        second = np.block([[next(products).reshape(*plates, a, b) for b in sizes] for a in sizes])
        self._mean, cov = known + self._first, second - linalg.outer(self._first)
        # The subtraction loses digits, and two inputs may be the same.
        floor = np.eye(self.dimensions) * (linalg.diagonal(1e-15 * second + 1e-12 * np.abs(cov))[..., None] + 1e-200)
        if self.dimensions == 1:
            self._root = np.sqrt(np.maximum(cov, 0.0) + floor)
            return
        for inflation in 10.0 ** np.arange(17):
            try:
                self._root = np.linalg.cholesky(cov + inflation * floor)
                return
            except np.linalg.LinAlgError:
                continue
        self._root = np.sqrt(floor)

    @cached_property
    def _affine(self) -> np.ndarray:
        return np.concatenate([self._root, np.broadcast_to(self._mean, self._root.shape[:-1])[..., None]], -1)

    @cached_property
    def _inverse(self) -> np.ndarray:
        return 1 / self._root if self.dimensions == 1 else np.linalg.inv(self._root).mT

    def _joined(self, arrays: Sequence[np.ndarray], lead: Shape = ()) -> np.ndarray:
        return np.concatenate([array.reshape(*lead, *self.plates, -1) for array in arrays], -1)

    def _parted(self, array: np.ndarray) -> list[np.ndarray]:
        parts = np.split(array, self._cuts, -1)
        return [part.reshape(array.shape[:-1] + shape) for part, shape in zip(parts, self.shapes)]

    def draw(self, normals: np.ndarray) -> list[np.ndarray]:
        ones = np.ones((len(normals), 1))  # so that one matrix product writes the draws
        parts = self._parted(np.tensordot(np.hstack([normals, ones]), self._affine, (1, -1)))
        return [part[(slice(None), *map(slice, own))] for part, own in zip(parts, self._within)]

    def from_quadratic(self, slope: np.ndarray, bend: np.ndarray) -> list[np.ndarray]:
        """The derivatives by the latent moments, from the expected derivatives by the normals."""
        inverse = self._inverse
        if self.dimensions == 1:
            by_cov = inverse**2 * 0.5 * bend
            return [*self._parted(inverse[..., 0] * slope - 2 * by_cov[..., 0] * self._first), by_cov]
        by_cov = 0.5 * inverse @ bend @ inverse.mT
        by_first = linalg.apply(inverse, slope) - 2 * linalg.apply(by_cov, self._first)
        blocks = [block for rows in np.split(by_cov, self._cuts, -2) for block in np.split(rows, self._cuts, -1)]
        return self._parted(by_first) + blocks

    def from_gradients(
        self, normals: np.ndarray, weights: np.ndarray, gradients: Sequence[np.ndarray]
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """The derivatives by the latent moments; and the total's gradient by the normals, (samples, dimensions)."""
        shares = list(gradients)
        for i, own in enumerate(self._within):  # the elements share a shared input's gradient evenly
            if own != self.plates:
                whole = (len(normals), *self.plates, *self.shapes[i])
                shares[i] = np.broadcast_to(shares[i] * (math.prod(own) / math.prod(self.plates)), whole)
        joined = self._joined(shares, (len(normals),))
        products = self._root.mT @ np.tensordot(joined, weights[:, None] * normals, (0, 0))
        bend = np.tril(products) + np.tril(products, -1).mT  # the chain rule through a Cholesky factor
        slope = np.einsum("...ij,...i->...j", self._root, np.tensordot(weights, joined, 1))
        pulled = joined.reshape(len(normals), -1) @ self._root.reshape(-1, self.dimensions)
        return self.from_quadratic(slope, bend), pulled


class Constrained(Inputs):
    """Independent parts, each with `parameters` (*plates, parts, statistics) and drawn by inverting its CDF."""

    parameters: np.ndarray

    @abstractmethod
    def _quantiles(self, parameters: np.ndarray, normals: np.ndarray) -> np.ndarray:
        """From normals (samples, 1, ..., parts, width), values (samples, *plates, parts, coordinates)."""

    @abstractmethod
    def _statistics(self, values: np.ndarray) -> np.ndarray: ...

    def _slopes(self, coefficients: np.ndarray) -> list[np.ndarray]:
        return list(np.moveaxis(coefficients, -1, 0))

    def _shaped(self, normals: np.ndarray) -> np.ndarray:
        return normals.reshape(len(normals), *(1,) * len(self.plates), self.parameters.shape[-2], -1)

    def _value(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(len(values), *self.plates, *self.shapes[0])

    def draw(self, normals: np.ndarray) -> list[np.ndarray]:
        return [self._value(self._quantiles(self.parameters, self._shaped(normals)))]

    def from_values(self, normals: np.ndarray, weights: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
        """The derivatives by the moments are the coefficients of a regression on the statistics."""
        statistics = self._statistics(self._quantiles(self.parameters, self._shaped(normals)))
        statistics = statistics.reshape(len(normals), *self.plates, -1)
        statistics = np.moveaxis(statistics - np.tensordot(weights, statistics, 1), 0, -2) * np.sqrt(weights)[:, None]
        values = np.moveaxis(values - np.tensordot(weights, values, 1), 0, -1) * np.sqrt(weights)
        scale = np.maximum(np.linalg.norm(statistics, axis=-2), _TINY)
        coefficients = linalg.apply(np.linalg.pinv(statistics / scale[..., None, :], 1e-10), values) / scale
        return self._slopes(coefficients.reshape(self.parameters.shape))

    def from_gradients(
        self, normals: np.ndarray, weights: np.ndarray, gradients: Sequence[np.ndarray]
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """As for Gaussians. The quantiles have no closed-form derivative, so they are nudged."""
        parameters, shaped = self.parameters, self._shaped(normals)
        values = self._quantiles(parameters, shaped)
        statistics = self._statistics(values)

        def rise(moved: np.ndarray) -> np.ndarray:
            change = (gradients[0] * (self._value(moved) - self._value(values))).reshape(*values.shape[:-1], -1)
            return change.sum(-1)

        def nudges(array: np.ndarray, by: np.ndarray | float) -> Iterator[np.ndarray]:
            return (array + _NUDGE * by * unit for unit in np.eye(array.shape[-1]))

        moves = [self._quantiles(nudged, shaped) for nudged in nudges(parameters, parameters)]
        shifts = np.stack([np.tensordot(weights, self._statistics(x) - statistics, 1) for x in moves], -2)
        rises = np.stack([np.tensordot(weights, rise(x), 1) for x in moves], -1)
        scale = np.maximum(np.abs(shifts).max(-2), _TINY)
        coefficients = linalg.apply(np.linalg.pinv(shifts / scale[..., None, :], 1e-13), rises) / scale
        pulled = np.stack([rise(self._quantiles(parameters, nudged)) for nudged in nudges(shaped, 1.0)], -1) / _NUDGE
        return self._slopes(coefficients), pulled.reshape(len(normals), -1, self.dimensions).sum(1)


class Gammas(Constrained):
    def __init__(self, plates: Shape, shapes: Sequence[Shape], mean: np.ndarray, mean_log: np.ndarray) -> None:
        super().__init__(plates, shapes)
        shape = np.minimum(gamma_moments.shape_of(mean, mean_log)[0], 1e12)
        self.parameters, self.dimensions = np.stack([shape, mean], -1).reshape(*plates, -1, 2), math.prod(shapes[0])

    def _quantiles(self, parameters: np.ndarray, normals: np.ndarray) -> np.ndarray:
        shape, mean = parameters[..., :1], parameters[..., 1:]
        if len(normals) * shape.size > _MOST_KEPT:
            values = _gamma_quantiles(shape, normals)
        else:
            values = _kept_gamma_quantiles(*((x.tobytes(), x.shape) for x in (shape, normals)))
        return np.maximum(values * mean / shape, _TINY)

    def _statistics(self, values: np.ndarray) -> np.ndarray:
        return np.concatenate([values, np.log(values)], -1)


def _gamma_quantiles(shape: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """At rate 1."""
    shape, normals = np.broadcast_arrays(shape, normals)
    values, upper = np.empty(shape.shape), normals > 0
    values[upper] = special.gammainccinv(shape[upper], special.ndtr(-normals[upper]))
    values[~upper] = special.gammaincinv(shape[~upper], special.ndtr(normals[~upper]))
    return values


@lru_cache(maxsize=8)
def _kept_gamma_quantiles(*packed: tuple[bytes, Shape]) -> np.ndarray:
    """They cost more than most densities do, and stay the same while any other input is updated."""
    return _gamma_quantiles(*(np.frombuffer(data).reshape(shape) for data, shape in packed))


class Simplex(Constrained):
    """A Dirichlet, drawn by breaking a stick."""

    def __init__(self, plates: Shape, shapes: Sequence[Shape], mean_log: np.ndarray) -> None:
        super().__init__(plates, shapes)
        self.parameters = _concentration(mean_log.reshape(*plates, -1, mean_log.shape[-1]))
        self.dimensions = self.parameters.shape[-2] * (mean_log.shape[-1] - 1)

    def _quantiles(self, parameters: np.ndarray, normals: np.ndarray) -> np.ndarray:
        own, later = parameters[..., :-1], parameters[..., :0:-1].cumsum(-1)[..., ::-1]
        taken = special.betaincinv(own, later, special.ndtr(normals))
        left = np.where(taken < 0.999, 1 - taken, 0.0)
        if (close := left == 0).any():
            own, later, normals = (x[close] for x in np.broadcast_arrays(own, later, normals))
            left[close] = special.betaincinv(later, own, special.ndtr(-normals))
        one = np.ones_like(taken[..., :1])
        values = np.concatenate([taken, one], -1) * np.concatenate([one, left.cumprod(-1)], -1)
        return np.clip(values, _TINY, 1 - 2.0**-53)

    def _statistics(self, values: np.ndarray) -> np.ndarray:
        return np.log(values)

    def _slopes(self, coefficients: np.ndarray) -> list[np.ndarray]:
        return [coefficients]


class Betas(Simplex):
    """Each is the first coordinate of a Dirichlet of two."""

    def __init__(self, plates: Shape, shapes: Sequence[Shape], mean_log: np.ndarray, mean_log1m: np.ndarray) -> None:
        super().__init__(plates, shapes, np.stack([mean_log, mean_log1m], -1))

    def _value(self, values: np.ndarray) -> np.ndarray:
        return super()._value(values[..., 0])

    _slopes = Constrained._slopes


def _concentration(mean_log: np.ndarray) -> np.ndarray:
    """The Dirichlet with these E[log x], by Newton's method in the log of the concentration."""
    geometric = np.exp(mean_log)
    total = 0.5 * (mean_log.shape[-1] - 1) / np.maximum(1 - geometric.sum(-1, keepdims=True), 1e-12)
    target = mean_log + special.digamma(total)
    concentration = np.where(target > -2.22, np.exp(target) + 0.5, -1 / np.minimum(target + np.euler_gamma, -1.0))
    for _ in range(100):
        total = concentration.sum(-1, keepdims=True)
        gap = mean_log + special.digamma(total) - special.digamma(concentration)
        if not (np.abs(gap) > 2e-14 * (1 + np.abs(mean_log))).any():
            break
        own = 1 / special.zeta(2, concentration)
        shared = (gap * own).sum(-1, keepdims=True) / (1 / special.zeta(2, total) - own.sum(-1, keepdims=True))
        concentration = concentration * np.exp(np.clip((gap + shared) * own / concentration, -1.0, 1.0))
    return concentration
