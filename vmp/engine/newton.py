"""Newton's direction for a site whose natural gradient zigzags.

Where a link's argument has a large variance, as with separable classes or counts that are all zero,
the ELBO is a narrow ridge along which mean and variance must move together. A few small probes
measure its curvature in a Krylov space, for each independent element at once.
"""

from typing import Any

import numpy as np

from .site import Messages, Site

_PROBE = 1e-6  # sds
_DIRECTIONS = 10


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


def newton_target(site: Site, elements: np.ndarray | None) -> Messages:
    """The natural parameters at the top of the local quadratic. The site is left with some nearby belief."""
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
    drops: list[Messages] = []  # of the gradient
    step, live = space.combined((1e-4, gradient)), np.ones(space.shape, dtype=bool)
    if elements is not None and space.shape:
        live = site.chosen(elements)
    for _ in range(_DIRECTIONS):
        length = np.sqrt(space.inner(step, probe(step)))
        live = live & (length > (1e-3 * _PROBE if steps else 1e-12))
        if not live.any():
            break
        step = space.combined((np.where(live, _PROBE / length, 0.0), step))
        steps.append(step)
        shifts.append(probe(step))
        drops.append(space.combined((1.0, messages), (-1.0, site.messages()), (1.0, step)))
        step = drops[-1]
        for earlier, shift in zip(steps, shifts):
            step = space.combined((1.0, step), (-space.inner(step, shift) / _PROBE**2, earlier))
    if not steps:
        return origin
    curvature = np.stack([np.stack([space.inner(drop, shift) for drop in drops], -1) for shift in shifts], -2)
    slopes = np.stack([space.inner(gradient, shift) for shift in shifts], -1)
    weights = (np.linalg.pinv(np.nan_to_num(curvature), 1e-11) @ slopes[..., None])[..., 0]
    # Where the quadratic has no top, the same line is followed uphill.
    weights = np.nan_to_num(weights * np.sign((weights * slopes).sum(-1, keepdims=True)))
    return space.combined((1.0, origin), *zip(np.moveaxis(weights, -1, 0), steps))
