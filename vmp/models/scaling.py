"""Priors in the data's own units, so that neither units nor offsets change a fit."""

from typing import Any, NamedTuple

import numpy as np

from ..factors import Gamma


class Units(NamedTuple):
    """Where each column lies, and how widely."""

    centre: np.ndarray
    scale: np.ndarray


def units(values: np.ndarray) -> Units:
    """The mean and sd along the first axis, of the entries that are not NaN.

    A column that does not vary has the scale 1, and one with no entries also has the centre 0.
    """
    flat = values.reshape(len(values), int(np.prod(values.shape[1:])))
    seen = np.isfinite(flat)
    complete = seen.all()
    count = max(len(flat), 1) if complete else np.maximum(seen.sum(0), 1)
    # Measured from one of its own entries, a constant column is exactly zero.
    origin = flat[0] if complete and len(flat) else np.max(flat, 0, where=seen, initial=-np.inf)
    origin = np.where(np.isfinite(origin), origin, 0.0)
    moved = flat - origin if complete else np.where(seen, flat - origin, 0.0)
    mean = np.einsum("nc->c", moved) / count
    variance = np.einsum("nc,nc->c", moved, moved) / count - mean**2
    scale = np.sqrt(np.where(variance > 0, variance, 1.0))
    return Units((origin + mean).reshape(values.shape[1:]), scale.reshape(values.shape[1:]))


def vague_precision(scale: Any, strength: float = 1e-6) -> Gamma:
    """A prior for the precision of something that may be as large as `scale`, or far smaller."""
    return Gamma(strength, rate=strength * scale**2)
