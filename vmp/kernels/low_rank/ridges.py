"""What mean-field q misses of PCA's evidence.

Scores and loadings can turn and stretch together in rank² ways, and the scores can shift against the mean. Only the
priors resist those moves, but q pays for each as if the data fixed it. Laplace's method gives the difference.

It frees the noise, and it lets the component after k stronger ones be shrunk as in a table of k fewer rows and columns.
"""

from typing import Any

import numpy as np

_QUARTER_TURN = 2.5  # the precision of an angle that is spread evenly over one


def ways(live: Any, centred: bool) -> Any:
    """Their number, for so many live components. The noise gets a degree of freedom back for each."""
    return live * (live + centred)


def live_signal(squares: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The live components' ratios to the noise, from those of their loadings' means, which the prior has shrunk."""
    (rows, columns), squares = shape, squares[: min(shape[0] - 2, shape[1] - 1)]  # the noise needs some freedom
    aspect = (columns - np.arange(len(squares))) / (rows - np.arange(len(squares)))
    signal = squares + columns / rows * squares / (squares + aspect)
    return signal[np.logical_and.accumulate(signal > 0.5 * aspect**0.5)]  # one that lasts has twice this


def missed(signal: np.ndarray, shape: tuple[int, ...], rank: int, centred: bool) -> np.ndarray:
    """Nats (...), from the components' falling ratios to the noise (..., K), which are 0 for those that are off."""
    (rows, columns), live, place = shape, signal > 0, np.arange(signal.shape[-1])
    signal = np.where(live, signal, 1.0)
    values = (1 + signal) * (1 + columns / rows / signal)  # the whitened table's variances
    ratios = values[..., None] / values[..., None, :]
    # Two components of like strength turn into each other almost freely.
    turns = np.log(values[..., None]) + 0.5 * np.log(rows / (columns * (1 - ratios) ** 2 + _QUARTER_TURN * ratios))
    each = (turns * (place[:, None] > place)).sum(-1) + 0.5 * (1 + centred) * np.log(values)
    return (live * (each + np.log(2.0 * (rank - place)))).sum(-1)  # any sign, and any free column of the loadings
