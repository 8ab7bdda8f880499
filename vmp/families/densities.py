"""A distribution's `log_density_of_seen` and `given_seen`, as functions."""

from typing import Any

import numpy as np


def log_density(distribution: Any, values: np.ndarray) -> np.ndarray:
    return distribution.log_density_of_seen(values)


def given_seen(distribution: Any, values: np.ndarray) -> Any:
    return distribution.given_seen(values)
