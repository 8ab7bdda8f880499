"""Features for the states of a chain, from the steps around each one.

States that last can differ in ways that no single step shows: by overlapping means, by their spread, or by how
one step follows another.
"""

from dataclasses import replace

import numpy as np

from .gates import Features

_WIDTHS = (1, 15, 1, 5, 41)  # of the window at each start, in turn
_ALL_LAGS = 6  # with more columns than this, each is paired only with its own past


def chain_labels(features: Features, length: int, states: int, attempt: int, rng: np.random.Generator) -> np.ndarray:
    """The flat labels for one start, of chains with `length` steps each."""
    width, chains = _WIDTHS[attempt % len(_WIDTHS)], len(features.rows) // length
    if attempt % 4 == 2:  # a chain that cannot return needs its spells in the order of its states
        return np.tile(np.sort(rng.integers(length, size=states - 1)).searchsorted(np.arange(length)), chains)
    if 1 < width < length / 4:
        features = replace(features, rows=windowed(features.rows, length, width))
    # A state with far fewer steps than its row of transitions has entries never learns that row, and stays put.
    return features.cluster(states if attempt % 2 else min(states, max(2, 2 * len(features.rows) // states)), rng)


def windowed(rows: np.ndarray, length: int, width: int) -> np.ndarray:
    """From centred features (chains * length, columns): local averages of their levels, spreads and lag products.

    Each column is scaled by how far it varies beyond what independent steps would give.
    """
    levels = rows.reshape(-1, length, rows.shape[1])

    def averaged(values: np.ndarray) -> np.ndarray:
        padded = np.pad(values, ((0, 0), (width // 2 + 1, width // 2), (0, 0)), "symmetric")
        sums = np.cumsum(padded, 1, out=padded)
        return (sums[:, width:] - sums[:, :-width]) / width

    sizes = np.abs(levels - averaged(levels))
    spreads = np.log(sizes + 0.3 * sizes.mean((0, 1)) + 1e-300)
    signs, before = np.sign(levels), np.sign(np.roll(levels, 1, 1))
    lags = signs * before if rows.shape[1] > _ALL_LAGS else signs[..., :, None] * before[..., None, :]
    steps = np.concatenate([levels, spreads, lags.reshape(*levels.shape[:2], -1)], -1)
    steps -= steps.mean((0, 1))
    local = averaged(steps)
    within, between = (steps - local).var((0, 1)) + 1e-300, local.var((0, 1)) + 1e-300
    signal = np.maximum(1 - within / ((width - 1) * between), 0.01)
    return (local * (signal / np.sqrt(within))).reshape(len(rows), -1)
