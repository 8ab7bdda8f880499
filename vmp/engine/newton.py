"""Newton's direction for a site whose natural gradient zigzags.

Where a link's argument has a large variance, as with separable classes or counts that are all zero,
the ELBO is a narrow ridge along which mean and variance must move together. A few small probes
measure its curvature in a Krylov space, for each independent element at once.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..kernels import linalg
from .site import Messages, Site

_PROBE = 1e-6  # sds
_DIRECTIONS = 16
_ROOM = 2**17  # entries of natural parameters, over all the directions
_LEFT = 0.05  # a new direction's curvature, under which the space is complete


class _Space:
    """Arithmetic on natural parameters and moments, for each element; or for all at once, if they lie otherwise."""

    def __init__(self, site: Site) -> None:
        self.keys = list(site.inboxes)
        apart = all(key[0].plates == site.plates for key in self.keys)
        self.shape = site.shape if apart else ()

    def inner(self, natural: Messages, moments: Messages) -> np.ndarray:
        return sum((natural[key] * moments[key]).reshape(*self.shape, -1).sum(-1) for key in self.keys)  # type: ignore[return-value]

    def combined(self, *parts: tuple[Any, Messages]) -> Messages:
        def term(weight: Any, array: Any) -> np.ndarray:
            return np.reshape(weight, np.shape(weight) + (1,) * (np.ndim(array) - np.ndim(weight))) * array

        return {key: sum(term(weight, part[key]) for weight, part in parts if key in part) for key in self.keys}  # type: ignore[misc]


def newton_steps(site: Site, elements: np.ndarray | None) -> Callable[[float], Messages]:
    """The best natural parameters within some sds, by the local quadratic. The site is left at a nearby belief."""
    space, origin = _Space(site), site.natural(site.belief)

    def moments() -> Messages:
        return {key: site.moment(key, ()) for key in space.keys}

    start, messages = moments(), site.messages()
    gradient = space.combined((1.0, messages), (-1.0, origin))

    def probe(step: Messages) -> Messages:
        site.commit(site.propose(space.combined((1.0, origin), (1.0, step))))
        return space.combined((1.0, moments()), (-1.0, start))

    steps: list[Messages] = []
    shifts: list[Messages] = []  # of the moments
    most = int(np.clip(_ROOM // sum(math.prod(inbox.shape) for inbox in site.inboxes.values()), 4, _DIRECTIONS))
    curvature, slopes = np.zeros((*space.shape, most, most)), np.zeros((*space.shape, most))
    step = space.combined((1e-4, gradient))
    live = site.chosen(elements) if elements is not None and space.shape else np.ones(space.shape, dtype=bool)
    for count in range(most):
        length = np.sqrt(space.inner(step, probe(step)))
        if not (live := live & (length > (_LEFT * _PROBE if count else 1e-12))).any():
            break
        steps.append(space.combined((np.where(live, _PROBE / length, 0.0), step)))
        shifts.append(probe(steps[-1]))
        slopes[..., count] = space.inner(gradient, shifts[-1]) / _PROBE
        step = space.combined((1.0, messages), (-1.0, site.messages()), (1.0, steps[-1]))  # the gradient's fall
        for row, (earlier, shift) in enumerate(zip(steps, shifts)):
            curvature[..., row, count] = space.inner(step, shift) / _PROBE**2
            step = space.combined((1.0, step), (-curvature[..., row, count], earlier))
    values, vectors = np.linalg.eigh(np.nan_to_num(curvature), UPLO="U")
    slopes = linalg.apply(vectors.mT, np.nan_to_num(slopes))

    def within(radius: float) -> Messages:
        weights = linalg.apply(vectors, _trusted(np.abs(values), slopes, radius)) / _PROBE
        return space.combined((1.0, origin), *zip(np.moveaxis(weights, -1, 0), steps))

    return within


def _trusted(curvatures: np.ndarray, slopes: np.ndarray, radius: float) -> np.ndarray:
    """The top of a diagonal quadratic within a ball, by bisecting the log of the damping."""
    damping = np.ones((*slopes.shape[:-1], 1))
    for jump in 16 * 0.5 ** np.arange(9):
        too_long = np.linalg.norm(slopes / (curvatures + damping), axis=-1, keepdims=True) > radius
        damping = damping * np.exp(np.where(too_long, jump, -jump))
    return slopes / (curvatures + damping)
