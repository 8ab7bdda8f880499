"""V: how a q-factor's moments and means change with its natural parameters, along many directions at once.

A basis holds directions that are orthonormal under V, so that each is one sd of q long. Its arrays are
(independent elements, directions, coordinates).
"""

import math
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...families import Wishart
from ...families.base import with_ndim
from ...families.categorical import RARE
from ...families.powers import is_further
from ...graph.expansion.axes import aligned
from ...graph.nodes import Variable
from ...graph.plates import Plate
from ..qfactors.base import Key, Messages, QFactor
from .tangents import STEP, Reading

Wanted = Reading | Variable  # a variable stands for its mean
_SMALL = 2**13  # natural parameters; a smaller q-factor takes longer to call than to compute
_AT_ONCE = 2**18
_FORBIDDEN = -1e30  # a logit under this holds a log 0
_LEAST = 1e-5  # a smaller eigenvalue may be the differences' own error, so it is stretched only this far in one round


def dimension(qfactor: QFactor) -> int:
    """How many numbers its messages hold."""
    return sum(message.size for message in qfactor.messages().values())


def is_batched(qfactor: QFactor) -> bool:
    return qfactor.batches and max(dimension(qfactor), qfactor.weight) <= _SMALL


class Variation:
    """Central differences through the q-factor's own update, so that any family or kind of q-factor will do."""

    def __init__(self, qfactor: QFactor) -> None:
        self.qfactor = qfactor
        self.has_logits = qfactor.discrete and not qfactor.implicit

    @cached_property
    def natural(self) -> Messages:
        return dict(self.qfactor.messages())

    def along(self, directions: Messages, wanted: Collection[Wanted]) -> dict[Any, np.ndarray]:
        """The changes of what is wanted. All arrays have the directions first, each about an sd long or less."""
        count = len(next(iter(directions.values())))
        if (exact := self._exactly(directions, wanted, count)) is not None:
            return exact
        steps = np.full(count, STEP)
        if self.has_logits:  # a rare state's logit can move far in one sd
            directions = {key: self._effective(key, x) for key, x in directions.items()}
            largest = np.max([np.abs(x).reshape(count, -1).max(1, initial=0.0) for x in directions.values()], 0)
            steps /= np.maximum(largest / 10, 1.0)
        width = max(1, _AT_ONCE // max(dimension(self.qfactor), self.qfactor.weight)) if is_batched(self.qfactor) else 1
        parts = []
        for chunk in (slice(start, start + width) for start in range(0, count, width)):
            moves = {key: _scaled(x[chunk], steps[chunk]) for key, x in directions.items()}
            parts.append((self._together if width > 1 else self._alone)(moves, wanted))
        return {x: _scaled(np.concatenate([part[x] for part in parts]), 0.5 / steps) for x in wanted}

    def _exactly(self, directions: Messages, wanted: Collection[Wanted], count: int) -> dict[Any, np.ndarray] | None:
        parts, width = [], max(1, _AT_ONCE // max(dimension(self.qfactor), self.qfactor.weight, _SMALL))
        for start in range(0, count, width):
            part = self.qfactor.tangents({key: x[start : start + width] for key, x in directions.items()}, wanted)
            if part is None:
                return None
            parts.append(part)
        return {x: np.concatenate([part[x] for part in parts]) for x in wanted}

    def _effective(self, key: Key, logits: np.ndarray) -> np.ndarray:
        """A change of logits without its parts that change nothing, which may be vast."""
        if not key[1].endswith("onehot"):
            return np.where(self.natural[key] > _FORBIDDEN, logits, 0.0)
        probs = self.qfactor.moment(key, ())
        logits = np.where(probs > RARE, logits, 0.0)
        return np.where(probs > RARE, logits - np.vecdot(logits, probs)[..., None], 0.0)

    def _alone(self, moves: Messages, wanted: Collection[Wanted]) -> dict[Any, np.ndarray]:
        ends = []
        for sign in (1, -1):
            natural = self.natural | {key: self.natural[key] + sign * move[0] for key, move in moves.items()}
            ends.append(_read(self.qfactor, natural, {x: x for x in wanted}))
        return {x: (ends[0][x] - ends[1][x])[None] for x in wanted}

    def _together(self, moves: Messages, wanted: Collection[Wanted]) -> dict[Any, np.ndarray]:
        """On a copy of the q-factor that has one more plate, for both ends of every move."""
        count = len(next(iter(moves.values())))
        plate = Plate(2 * count)
        copies = {v: Variable(v.name, v.family, (plate, *v.plates)) for v in self.qfactor.variables}
        natural = {}
        for key, value in self.natural.items():
            move = moves.get(key, np.zeros((count, *value.shape)))
            ends = value + np.concatenate([move, -move])
            natural[copies[key[0]], key[1]] = np.broadcast_to(ends, (2 * count, *self.qfactor.inboxes[key].shape))
        renamed: dict[Wanted, Wanted] = {
            x: copies[x] if isinstance(x, Variable) else ((copies[x[0][0]], x[0][1]), tuple(i + 1 for i in x[1]))
            for x in wanted
        }
        kind: Callable[..., QFactor] = type(self.qfactor)
        return {x: both[:count] - both[count:] for x, both in _read(kind(*copies.values()), natural, renamed).items()}


def _scaled(array: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return array * with_ndim(factors, array.ndim)


def _read(qfactor: QFactor, natural: Messages, wanted: dict[Wanted, Wanted]) -> dict[Wanted, np.ndarray]:
    """What the q-factor would give at these parameters. Nothing is committed, so every cached tensor stays true."""
    held, qfactor.belief = qfactor.belief, qfactor.propose(natural)
    try:
        return {
            name: _mean(qfactor, x) if isinstance(x, Variable) else qfactor.moment(*x) for name, x in wanted.items()
        }
    finally:
        qfactor.belief = held


def _mean(qfactor: QFactor, variable: Variable) -> np.ndarray:
    return np.broadcast_to(qfactor.marginal(qfactor.belief, variable).mean, variable.full_shape)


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


class Coordinates(Variation):
    """Some statistics of one q-factor, laid flat. `weights` are the counts of their elements."""

    def __init__(self, qfactor: QFactor, keys: Collection[Key]) -> None:
        super().__init__(qfactor)
        self.shapes = {key: qfactor.inboxes[key].shape for key in keys}
        leading = all(v.plates[: len(qfactor.plates)] == qfactor.plates for v in qfactor.variables)
        self.elements = qfactor.size if leading and all(map(qfactor.plate_count, keys)) else 1
        self.size = sum(map(math.prod, self.shapes.values()))
        self.weights = self.flat({key: self._counts(key)[None] for key in keys})

    def _counts(self, key: Key) -> np.ndarray:
        qfactor, counts = self.qfactor, np.ones((1,) * len(self.shapes[key]))
        plates = qfactor.plates_of(key)
        for plate in plates if qfactor.plate_count(key) else ():
            along = aligned(np.ones(1) if plate.counts is None else plate.counts, (plate,), plates)
            counts = counts * with_ndim(along, counts.ndim)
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
        directions = directions if self._heard is None else directions * self._heard
        changes = self.along(self.named(directions), [(key, ()) for key in self.shapes])
        moments = self.flat({key: changes[key, ()] for key in self.shapes})
        return Basis(directions, moments if self._heard is None else np.where(self._heard, moments, 0.0))

    @cached_property
    def _heard(self) -> np.ndarray | None:
        """Of a positive variable. An element that no data reaches may have no such moment as its x**-2."""
        if not (further := [key for key in self.shapes if is_further(key[1])]):
            return None
        return self.flat({key: ((self.natural[key] != 0) | (key not in further))[None] for key in self.shapes})

    def means(self, directions: np.ndarray, variable: Variable) -> np.ndarray:
        """The changes of a variable's mean."""
        changes = self.along(self.named(directions), [variable])[variable]
        return changes.reshape(len(changes), self.elements, -1).swapaxes(0, 1)

    def spanning(self, keys: Collection[Key]) -> Basis:
        """A basis for some of the statistics, found for all the elements at once."""
        chosen = np.flatnonzero(self.flat({key: self._distinct(key) & (key in keys) for key in self.shapes})[0, 0])
        units = np.zeros((self.elements, len(chosen), self.size // self.elements))
        units[:, np.arange(len(chosen)), chosen] = 1.0
        if self.has_logits:
            basis = whitened(units, self.respond, self.weights, 2)
        else:
            basis = whitened(self._to_scale(units), self.respond, self.weights, 3)
        live = basis.natural.any((0, 2))
        return Basis(basis.natural[:, live], basis.moments[:, live])

    def _distinct(self, key: Key) -> np.ndarray:
        """Marks the coordinates of a statistic; of a symmetric matrix, only one triangle."""
        (variable, statistic), shape = key, self.shapes[key]
        own = shape[self.qfactor.plate_count(key) :]
        if statistic.endswith(("outer", "inverse")) or (isinstance(variable.family, Wishart) and statistic == "x"):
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
