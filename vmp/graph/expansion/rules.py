"""Turning a kernel that gives an expectation and its derivatives into a `Rule`.

A kernel takes what it `Reads` of each argument. It returns the expectation, and then its
derivatives by each MEAN, GAUSSIAN or VECTOR argument, in the form in which it was given.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache, partial
from typing import Any

import numpy as np

from ...kernels.quadrature import gamma_moments
from ...kernels.threads import split
from ..expressions import Apply
from .polynomial import Rule

Kernel = Callable[..., tuple[Any, ...]]
_AT_ONCE = 2**14  # elements whose quadrature nodes are held together


class Reads(Enum):
    """What a kernel is told of one argument."""

    VALUE = "value"  # a known array
    MEAN = "mean"  # the mean alone: the function is convex in it, so this gives a lower bound
    GAUSSIAN = "gaussian"  # (mean, variance)
    VECTOR = "vector"  # (mean, covariance) of a Gaussian vector, which is the only argument
    GAMMA = "gamma"  # an array, over which the result is then averaged; at most one, and the last


@dataclass(eq=False, repr=False)
class Nonlinear(Apply):
    """A function of latent values. `kernel` gives its expectation, from what it `reads` of each child."""

    kernel: Any = None
    reads: tuple[Reads, ...] = ()


def _as_few_counts(values: np.ndarray) -> np.ndarray | None:
    """As indices, if they are whole numbers that repeat so often that a table of them all is the smaller."""
    if not (
        isinstance(values, np.ndarray) and values.size > 64 and 0 <= values.min() <= values.max() < values.size / 4
    ):
        return None
    return counts if ((counts := values.astype(np.intp)) == values).all() else None


def _in_chunks(function: Callable[..., list[np.ndarray]], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Of arrays that broadcast, along the longest axis."""
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    axis, results = int(np.argmax(shape)) - len(shape), list[np.ndarray]()
    for rows in split(shape[axis], -(-2 * math.prod(shape) // _AT_ONCE)):
        own: Any = (..., rows, *(slice(None),) * (-1 - axis))
        parts = function(*(x[own] if x.ndim >= -axis and x.shape[axis] > 1 else x for x in arrays))
        results = results or [np.empty(shape) for _ in parts]
        for result, part in zip(results, parts):
            result[own] = part
    return results


def _elementwise(kernel: Kernel, reads: tuple[Reads, ...], *inputs: np.ndarray) -> list[np.ndarray]:
    """The value, and its derivative by each latent input.

    A Gaussian's inputs are its known part and the rest's first two moments. A Gamma's are its known
    part and the rest's mean and variance.
    """
    if reads[-1] is Reads.GAMMA:
        *others, known, mean, variance = inputs
        if not others and mean.size == variance.size == 1 and (counts := _as_few_counts(known)) is not None:
            table = _elementwise(kernel, reads, np.arange(counts.max() + 1.0), mean.ravel(), variance.ravel())
            return [part.take(counts) for part in table]
        if all(isinstance(x, np.ndarray) for x in inputs) and max(x.size for x in inputs) > _AT_ONCE:
            return _in_chunks(partial(_elementwise, kernel, reads), inputs)
        at = partial(_elementwise, kernel, (*reads[:-1], Reads.VALUE), *others)
        averages, slopes = gamma_moments.average(lambda values: at(known + values), mean, variance)
        return averages + slopes
    waiting, arguments, firsts = iter(inputs), list[Any](), list[Any]()
    for kind in reads:
        if kind is Reads.GAUSSIAN:
            known, first, second = next(waiting), next(waiting), next(waiting)
            arguments.append((known + first, np.maximum(second - first * first, 0.0)))
            firsts.append(first)
        else:
            arguments.append(next(waiting))
            firsts += [None] if kind is Reads.MEAN else []
    value, *slopes = kernel(*arguments)
    parts = [value]
    for first, slope in zip(firsts, slopes):
        parts += [slope] if first is None else [slope[0] - 2 * first * slope[1], slope[1]]
    return parts


def _of_vector(kernel: Kernel, known: np.ndarray, first: np.ndarray, second: np.ndarray) -> list[np.ndarray]:
    """Arrays are (..., K, K), and a result is spread evenly along any of those axes that it lacks."""
    size = max(*second.shape[-2:], known.shape[-2])
    first = np.broadcast_to(first, (*first.shape[:-2], size, 1))
    if first.ndim == second.ndim == 3:  # along the elements, each step runs over long rows
        first, second = (np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 0, -1)), -1, 0) for x in (first, second))
    value, (by_mean, by_cov) = kernel(((known + first)[..., 0], second - first * first.mT))
    pull = np.einsum("...ij,...j->...i", by_cov, first[..., 0])
    return [value[..., None, None] / size**2, (by_mean - 2 * pull)[..., None] / size, by_cov]


@cache
def rule_of(kernel: Kernel, reads: tuple[Reads, ...]) -> Rule:
    layouts: dict[Reads, list[Reads | None]] = {Reads.VALUE: [None], Reads.MEAN: [Reads.MEAN]}
    inputs = [part for kind in reads for part in layouts.get(kind, [None, kind, kind])]
    curved = tuple(i for i, kind in enumerate(inputs) if kind not in (None, Reads.MEAN))
    evaluate = partial(_of_vector, kernel) if reads == (Reads.VECTOR,) else partial(_elementwise, kernel, reads)
    rule = Rule.together(evaluate, [kind is not None for kind in inputs], curved)
    return replace(rule, gaussian=set(reads) - {Reads.VALUE} == {Reads.GAUSSIAN})
