"""Turning a kernel that gives an expectation and its derivatives into a `Rule`."""

from collections.abc import Callable
from enum import Enum
from functools import cache, partial
from typing import Any

import numpy as np

from .polynomial import Rule


class Reads(Enum):
    """What a kernel is told of one argument. It returns the derivatives by whatever of that is latent."""

    VALUE = "value"  # a known array
    MEAN = "mean"  # the mean alone: the function is convex in it, so this gives a lower bound
    GAUSSIAN = "gaussian"  # (mean, variance)
    GAMMA = "gamma"  # (known shift, mean, variance) of a shifted Gamma


# The rule's inputs for each: the known part, and then the moments of the rest.
_WIDTH = {Reads.VALUE: (1, 0), Reads.MEAN: (0, 1), Reads.GAUSSIAN: (1, 2), Reads.GAMMA: (1, 2)}


def _evaluate(kernel: Callable[..., Any], reads: tuple[Reads, ...], *inputs: np.ndarray) -> list[np.ndarray]:
    """The value, and its derivative by each latent input."""
    waiting, arguments, centres = iter(inputs), list[Any](), []
    for kind in reads:
        own = [next(waiting) for _ in range(sum(_WIDTH[kind]))]
        if kind is Reads.GAUSSIAN:
            known, first, second = own
            arguments.append((known + first, np.maximum(second - first * first, 0.0)))
        else:
            arguments.append(tuple(own) if kind is Reads.GAMMA else own[0])
        if kind is not Reads.VALUE:
            centres.append((kind, own[-2:][0]))
    value, *slopes = kernel(*arguments)
    parts = [value]
    for (kind, first), slope in zip(centres, slopes):
        if kind is Reads.GAUSSIAN:
            slope = slope[0] - 2 * first * slope[1], slope[1]
        parts += [slope] if kind is Reads.MEAN else slope
    return parts


@cache
def rule_of(kernel: Callable[..., Any], reads: tuple[Reads, ...]) -> Rule:
    latent = [kind if i >= _WIDTH[kind][0] else None for kind in reads for i in range(sum(_WIDTH[kind]))]
    curved = tuple(i for i, kind in enumerate(latent) if kind in (Reads.GAUSSIAN, Reads.GAMMA))
    return Rule.together(partial(_evaluate, kernel, reads), [kind is not None for kind in latent], curved)
