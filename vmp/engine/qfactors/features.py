"""The features of an implicit categorical, and stacking several into one."""

from typing import Any, NamedTuple

import numpy as np

from ...graph.expansion.axes import Axes, Axis
from ...graph.expansion.polynomial import Link
from ...kernels import device
from ...kernels.contraction.planner import Operand, Planner
from ...kernels.contraction.tensors import Input, Tensor
from ...kernels.threads import split


class Feature(NamedTuple):
    """Known operands along the plate. `state` is their name for the states, and `axes` are the table's."""

    operands: tuple[Operand, ...]
    state: Axis
    axes: Axes
    links: tuple[Link, ...] | None  # set if the operands are nothing but look-ups from the plate

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def sources(self) -> set[Any]:
        """Those of its tables that can change."""
        return {source for operand in self.operands for source in operand.tensor.sources}


class Stack(NamedTuple):
    """A feature whose table holds others' tables: `parts` maps each one's position to its index in this one."""

    feature: Feature
    parts: dict[int, Any]

    def table(self, tables: list[np.ndarray]) -> np.ndarray:
        if len(self.parts) == 1:
            return tables[next(iter(self.parts))]
        whole = np.zeros(self.feature.shape)
        for position, index in self.parts.items():
            whole[index] = tables[position]
        return whole


def _power(feature: Feature, vector: Any, plate: Axis) -> int | None:
    """0, 1 or 2 if a feature is 1, x[n, i] or x[n, i] x[n, j] of that vector."""
    powers = tuple(Operand(vector, (plate, axis)) for axis in feature.axes[:-1])
    same = all(a.tensor is b.tensor and a.axes == b.axes for a, b in zip(feature.operands, powers))
    return len(powers) if same and len(feature.operands) == len(powers) <= 2 else None


def _with_ones(vector: Tensor, planner: Planner) -> Tensor:
    """(N, D) to (N, D + 1), with each column contiguous."""
    length, order = vector.shape

    def make() -> np.ndarray:
        columns = device.empty((order + 1, length))
        for rows in split(length, 1 if device.is_on() else length // 4096):  # a transpose is quick within the cache
            columns[:-1, rows] = vector.get()[rows].T
        columns[-1] = 1.0
        return columns.T

    return planner.once(("with ones", vector), lambda: Input((length, order + 1), make, vector.sources))


def stacked(features: list[Feature], plate: Axis, planner: Planner) -> list[Stack]:
    """x x', x and 1 are the one product of [x, 1] with itself, so each side of the pass is one matrix product."""
    left, stacks = dict(enumerate(features)), []
    for position, feature in enumerate(features):
        vector: Any = feature.operands[0].tensor if len(feature.operands) == 2 else None
        if position in left and getattr(vector, "stored", False) and _power(feature, vector, plate) == 2:
            order = feature.axes[0].size
            places = {0: (order, order), 1: (slice(order), order), 2: (slice(order), slice(order))}
            parts = {i: places[n] for i, other in left.items() if (n := _power(other, vector, plate)) is not None}
            if len(parts) > 1:
                longer = _with_ones(vector, planner)
                axes = (Axis(order + 1), Axis(order + 1), feature.state)
                operands = tuple(Operand(longer, (plate, axis)) for axis in axes[:2])
                stacks.append(Stack(Feature(operands, feature.state, axes, None), parts))
                left = {i: other for i, other in left.items() if i not in parts}
    return stacks + [Stack(feature, {position: ...}) for position, feature in left.items()]
