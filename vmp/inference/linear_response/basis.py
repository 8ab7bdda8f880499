"""Directions in the natural parameters that are orthonormal under V, so that each is one sd of q long.

Arrays are (independent elements, directions, coordinates).
"""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from ...engine.site import Key, Messages
from ...families import Wishart
from ...graph.axes import aligned
from ...graph.nodes import Variable
from .variation import Variation

_LEAST = 1e-5  # a smaller eigenvalue may be the differences' own error, so it is stretched only this far in one round


class Basis(NamedTuple):
    """Directions, and the changes of the moments along them."""

    natural: np.ndarray
    moments: np.ndarray


def moving(means: np.ndarray) -> np.ndarray:
    """Orthonormal combinations (elements, rank, directions) that span all that moves some means; the rest are zero."""
    lengths = np.linalg.norm(means, axis=1, keepdims=True)
    left, values, _ = np.linalg.svd(means / np.where(lengths > 0, lengths, 1.0), full_matrices=False)
    return left.mT * (values > 1e-8)[..., None]


def whitened(directions: np.ndarray, respond: Callable[[np.ndarray], Basis], weights: np.ndarray, rounds: int) -> Basis:
    """An orthonormal basis of the directions' span, with zeros for the rank that it lacks.

    Statistics such as x and x^2 can be nearly collinear. So each round measures V afresh along what the last one left.
    """
    for _ in range(rounds):
        natural, moments = respond(directions)
        gram = (natural * weights) @ moments.mT
        values, vectors = np.linalg.eigh(gram + gram.mT)
        values = 0.5 * values[..., None]
        directions = (vectors.mT @ natural) / np.sqrt(np.maximum(values, _LEAST))
        if values.min(initial=1.0) > 1e-2:
            break
    live = values > 10 * _LEAST
    return Basis(directions * live, (vectors.mT @ moments) * (live / np.sqrt(np.maximum(values, _LEAST))))


class Coordinates:
    """Some statistics of one site, laid flat. `weights` are the counts of their elements."""

    def __init__(self, variation: Variation, keys: Collection[Key]) -> None:
        self.variation, site = variation, variation.site
        self.shapes = {key: site.inboxes[key].shape for key in keys}
        leading = all(v.plates[: len(site.plates)] == site.plates for v in site.variables)
        self.elements = site.size if leading and all(map(site.plate_count, keys)) else 1
        self.size = sum(map(math.prod, self.shapes.values()))
        self.weights = self.flat({key: self._counts(key)[None] for key in keys})

    def _counts(self, key: Key) -> np.ndarray:
        site, counts = self.variation.site, np.ones((1,) * len(self.shapes[key]))
        plates = site.plates if key[1].endswith(" pair") else key[0].plates
        for plate in plates if site.plate_count(key) else ():
            along = aligned(np.ones(1) if plate.counts is None else plate.counts, (plate,), plates)
            counts = counts * along.reshape(along.shape + (1,) * (counts.ndim - along.ndim))
        return counts

    def flat(self, arrays: Messages) -> np.ndarray:
        count = len(next(iter(arrays.values())))
        parts = [np.broadcast_to(arrays[key], (count, *shape)) for key, shape in self.shapes.items()]
        return np.concatenate([part.reshape(count, self.elements, -1) for part in parts], 2).swapaxes(0, 1)

    def named(self, flat: np.ndarray) -> Messages:
        ends = np.cumsum([math.prod(shape) // self.elements for shape in self.shapes.values()])
        parts = np.split(flat.swapaxes(0, 1), ends[:-1], 2)
        return {key: part.reshape(len(part), *shape) for (key, shape), part in zip(self.shapes.items(), parts)}

    def respond(self, directions: np.ndarray) -> Basis:
        changes = self.variation.along(self.named(directions), [(key, ()) for key in self.shapes])
        return Basis(directions, self.flat({key: changes[key, ()] for key in self.shapes}))

    def means(self, directions: np.ndarray, variable: Variable) -> np.ndarray:
        """The changes of a variable's mean."""
        changes = self.variation.along(self.named(directions), [variable])[variable]
        return changes.reshape(len(changes), self.elements, -1).swapaxes(0, 1)

    def spanning(self, keys: Collection[Key]) -> Basis:
        """A basis for some of the statistics, found for all the elements at once."""
        chosen = np.flatnonzero(self.flat({key: self._distinct(key) & (key in keys) for key in self.shapes})[0, 0])
        units = np.zeros((self.elements, len(chosen), self.size // self.elements))
        units[:, np.arange(len(chosen)), chosen] = 1.0
        if self.variation.has_logits:
            basis = whitened(units, self.respond, self.weights, 2)
        else:
            basis = whitened(self._to_scale(units), self.respond, self.weights, 3)
        live = basis.natural.any((0, 2))
        return Basis(basis.natural[:, live], basis.moments[:, live])

    def _distinct(self, key: Key) -> np.ndarray:
        """Marks the coordinates of a statistic; of a symmetric matrix, only one triangle."""
        (variable, statistic), shape = key, self.shapes[key]
        own = shape[self.variation.site.plate_count(key) :]
        if statistic.endswith("outer") or (isinstance(variable.family, Wishart) and statistic == "x"):
            return np.tri(math.isqrt(math.prod(own)), dtype=bool).reshape((1,) * (1 + len(shape) - len(own)) + own)
        return np.ones((1,) * (1 + len(shape)), dtype=bool)

    def _to_scale(self, units: np.ndarray) -> np.ndarray:
        """Each about one sd long, whatever the data's units; zero if it moves nothing."""
        waiting = np.arange(units.shape[1])
        for _ in range(16):
            part = units[:, waiting]
            squares = np.vecdot(part * self.weights, self.respond(part).moments)
            sound = (squares >= -1e-3) & (squares < 1e8)  # else the step left the family, or went far along it
            squares = np.where(sound, np.maximum(squares, 1e-12), 1e8)
            units[:, waiting] = part / np.sqrt(squares)[..., None]
            unsettled = (squares < 1e-6) | (squares > 1e4)
            waiting, unsettled = waiting[unsettled.any(0)], unsettled[:, unsettled.any(0)]
            if not len(waiting):
                return units
        units[:, waiting] *= ~unsettled[..., None]
        return units
