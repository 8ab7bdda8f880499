"""A long sum of thin matrix products, such as each state's log-likelihood at each step, as one product.

Term by term, each would write an array as large as the sum, and adding them would take further passes.
"""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from ..threads import parallel_map, split
from .tensors import SMALL, Tensor

Names = tuple[Hashable, ...]
Side = tuple[Tensor, Names]
Stacked = tuple[Callable[..., np.ndarray], list[Side], Names]
_LONG = 2**15  # entries of the sum


def stacked_sum(weights: Mapping[Any, float], axes: Names) -> Stacked | None:
    """For operands that are each a table along the last of `axes`, or data along the others times such a table.

    Gives a function for `Planner.apply`, its inputs (tables first, then data), and the axes that it sums out.
    """
    sizes = {axis: size for tensor, own in weights for axis, size in zip(own, tensor.shape)}
    if len(weights) < 2 or len(axes) < 2 or math.prod(sizes.values()) < _LONG:
        return None
    rows, states = set(axes[:-1]), sizes[axes[-1]]
    tables: list[Side] = []
    data: list[Side | None] = []
    for tensor, own in weights:
        if rows.isdisjoint(own):
            table, features = (tensor, own), None
        elif getattr(tensor, "is_product", False):
            names = {label: object() for label in tensor.sizes} | dict(zip(tensor.out, own))
            sides = [(x, tuple(names[i] for i in labels)) for x, labels in zip(tensor.inputs, tensor.subscripts)]
            table, features = sorted(sides, key=lambda side: not rows.isdisjoint(side[1]))
            if not features[0].stored or set(features[1]) != rows ^ (set(table[1]) - {axes[-1]}) or rows & {*table[1]}:
                return None
        else:
            return None
        tables.append(table)
        data.append(features)
    given = [features for features in data if features is not None]
    if sum(math.prod(x.shape) for x, _ in given) > 2 * math.prod(sizes.values()):
        return None  # the products cost far more than the passes

    def add(*arrays: np.ndarray) -> np.ndarray:
        lead = arrays[-1].shape[: len(rows)]
        length, constant, matrix = math.prod(lead), np.zeros((states, 1)), []
        for array, weight, features in zip(arrays, weights.values(), data):
            part = weight * array.reshape(array.shape[len(rows)], -1)
            if features is None:
                constant += part
            else:
                matrix.append(np.broadcast_to(part, (states, part.shape[1])))
        columns = [array.reshape(length, math.prod(array.shape[len(rows) :])).T for array in arrays[len(tables) :]]
        table, result = np.hstack([*matrix, constant]), np.empty((states, length))

        def multiply(tile: slice) -> None:
            stack = np.concatenate([*(x[:, tile] for x in columns), np.ones((1, tile.stop - tile.start))])
            np.matmul(table, stack, out=result[:, tile])

        parallel_map(multiply, split(length, result.size // SMALL))
        return result.T.reshape(*lead, states)

    inputs = [*tables, *given]
    return add, inputs, tuple(dict.fromkeys(axis for _, own in inputs for axis in own if axis not in axes))
