"""Newton's direction for a q-factor whose natural gradient zigzags.

Where a link's argument has a large variance, as with separable classes or counts that are all zero,
the ELBO is a narrow ridge along which mean and variance must move together. A few small probes
measure its curvature in a Krylov space, for each independent element at once.
"""

import math
from collections.abc import Callable

import numpy as np

from .qfactors.base import Messages, QFactor

_PROBE = 1e-6  # sds, at the least
_DIRECTIONS = 16
_ROOM = 2**21  # entries of natural parameters, over all the directions
_SOLVED = 0.03  # of the gradient
_LEFT = 0.05  # a new direction's curvature, under which the space is complete


class _Layout:
    """Natural parameters or moments as (elements, entries); one element holds all, if they lie otherwise."""

    def __init__(self, qfactor: QFactor) -> None:
        self.shapes = {key: inbox.shape for key, inbox in qfactor.inboxes.items()}
        self.count = qfactor.size if all(variable.plates == qfactor.plates for variable, _ in self.shapes) else 1
        self._cuts = np.cumsum([math.prod(shape) // self.count for shape in self.shapes.values()]).tolist()

    def flat(self, parts: Messages) -> np.ndarray:
        arrays = (np.broadcast_to(parts.get(key, 0.0), shape) for key, shape in self.shapes.items())
        return np.concatenate([array.reshape(self.count, -1) for array in arrays], 1)

    def parts(self, flat: np.ndarray) -> Messages:
        spans = zip(self.shapes.items(), [0, *self._cuts], self._cuts)
        return {key: flat[:, start:stop].reshape(shape) for (key, shape), start, stop in spans}


def newton_steps(qfactor: QFactor, elements: np.ndarray | None, rounding: float) -> Callable[[float], Messages]:
    """The best natural parameters within some sds, by the local quadratic. The q-factor is left at a nearby belief.

    A probe must be long enough to stand out of the `rounding` error of its terms, which is in nats.
    """
    layout = _Layout(qfactor)
    reach = min(max(_PROBE, 10 * math.sqrt(rounding / layout.count)), 1e-3)

    def moments() -> np.ndarray:
        return layout.flat({key: qfactor.moment(key, ()) for key in layout.shapes})

    def probe(step: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shift of the moments, and the step's length in sds."""
        qfactor.commit(qfactor.propose(layout.parts(origin + step)))
        shift = moments() - start
        return shift, np.sqrt(np.einsum("ep,ep->e", step, shift))

    origin, start, messages = layout.flat(qfactor.natural(qfactor.belief)), moments(), layout.flat(qfactor.messages())
    gradient, most = messages - origin, int(np.clip(_ROOM // origin.size, 4, _DIRECTIONS))
    steps, shifts = np.empty_like(origin, shape=(2, most, *origin.shape))  # each is one sd long
    curvature, step, count = np.zeros((layout.count, most, most)), 1e-4 * gradient, 0
    live = (
        qfactor.chosen(elements).ravel() if elements is not None and layout.count > 1 else np.ones(layout.count, bool)
    )

    def quadratic() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Its curvatures, their directions among the steps, and its slopes along those."""
        values, vectors = np.linalg.eigh(np.nan_to_num(curvature[:, :count, :count]), UPLO="U")
        along = np.nan_to_num(np.einsum("dep,ep->ed", shifts[:count], gradient))
        return np.abs(values), vectors, np.einsum("edc,ed->ec", vectors, along)

    while count < most:
        shift, length = probe(step)
        if count > 1 and layout.count == 1:  # the gradient that the step so far would leave
            values, vectors, slopes = quadratic()
            left = length / reach * np.abs(np.vecdot(vectors[:, -1], _trusted(values, slopes, 1.0)))
            live = live & (left > _SOLVED * np.linalg.norm(slopes))
        if not (live := live & (length > (_LEFT * reach if count else 1e-12))).any():
            break
        if (live & (np.abs(np.log(length / reach)) > 4)).any():  # too long to be linear, or too short to be exact
            step = step * np.where(live, reach / length, 0.0)[:, None]
            shift, length = probe(step)
        fall = messages - layout.flat(qfactor.messages()) + step  # the gradient's
        scaled = (np.where(live[:, None], x / length[:, None], 0.0) for x in (step, shift, fall))
        steps[count], shifts[count], fall = scaled
        count += 1
        curvature[:, :count, count - 1] = overlaps = np.einsum("dep,ep->ed", shifts[:count], fall)
        step = reach * (fall - np.einsum("ed,dep->ep", overlaps, steps[:count]))
    values, vectors, slopes = quadratic()

    def within(radius: float) -> Messages:
        weights = np.einsum("edc,ec->ed", vectors, _trusted(values, slopes, radius))
        return layout.parts(origin + np.einsum("ed,dep->ep", weights, steps[:count]))

    return within


def _trusted(curvatures: np.ndarray, slopes: np.ndarray, radius: float) -> np.ndarray:
    """The top of a diagonal quadratic within a ball, by bisecting the log of the damping."""
    damping = np.ones((*slopes.shape[:-1], 1))
    for jump in 16 * 0.5 ** np.arange(9):
        too_long = np.linalg.norm(slopes / (curvatures + damping), axis=-1, keepdims=True) > radius
        damping = damping * np.exp(np.where(too_long, jump, -jump))
    return slopes / (curvatures + damping)
