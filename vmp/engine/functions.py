"""The tensor of a `Function` atom."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from ..errors import ModelError
from ..graph.expansion.axes import aligned
from ..graph.expansion.polynomial import Function, Part
from ..kernels.contraction.planner import Operand, Planner
from ..kernels.contraction.tensors import SMALL, Input

_PARTS = "parts"
_WIDEST, _MOST_ENTRIES = 100, 10**8  # of a vector inside a function, and of all its covariances


@cache
def _template(shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(0.0, shape)


@cache
def _stacked(evaluate: Callable[..., list[np.ndarray]]) -> Callable[..., np.ndarray]:
    def stack(template: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
        shape = np.broadcast_shapes(template.shape, *(array.shape for array in inputs))
        result = np.empty_like(max(inputs, key=lambda x: x.size), float, "C", shape=(shape[-1], *shape[:-1]))
        for position, part in enumerate(evaluate(*(array[..., 0] for array in inputs))):
            result[position] = part
        return np.moveaxis(result, 0, -1)

    return stack


@cache
def _picker(position: int) -> Callable[[np.ndarray], np.ndarray]:
    return lambda stack: stack[..., position]


def function_operand(planner: Planner, atom: Function, inputs: list[Operand]) -> Operand:
    """The parts of one evaluation, such as a value and its derivatives, share one tensor."""
    part = atom.rule.value
    if not isinstance(part, Part):
        result = planner.apply(part, inputs, atom.batch, atom.core, atom.kept)
        result.tensor.stored |= atom.rule.dear
        return result
    if atom.layouts:
        return _whole(planner, atom, part, inputs)
    width, entries = (atom.core[0].size if atom.core else 1), math.prod(x.size for x in atom.batch + atom.core)
    if width > _WIDEST and entries > _MOST_ENTRIES:
        raise ModelError(
            f"a softmax over {width} latent logits needs their covariance in each of {entries // width**2:,} elements, "
            "which would take hours. Merge classes, or give each class its own Bernoulli(logits=...) on a plate."
        )
    core = (*atom.core, _PARTS)
    template = Operand(planner.constant(_template((*(axis.size for axis in atom.core), part.count))), core)
    stack = planner.apply(_stacked(part.evaluate), [template, *inputs], atom.batch, core, len(core))
    size = math.prod(stack.tensor.shape) // part.count
    stack.tensor.stored, stack.tensor.work = atom.rule.dear or size <= max(SMALL, 2 * stack.tensor.extent), 32 * size
    picked = planner.apply(_picker(part.position), [stack], atom.batch, core, len(atom.core))
    picked.tensor.work = 0
    return picked


def _whole(planner: Planner, atom: Function, part: Part, inputs: list[Operand]) -> Operand:
    """A function of whole arrays, whose parts differ in shape."""

    def evaluate() -> Any:
        arrays = []
        for (tensor, axes), layout in zip(inputs, atom.layouts):
            array = aligned(tensor.get(), axes, layout.axes)
            arrays.append(np.broadcast_to(array, [axis.size for axis in layout.axes]).reshape(layout.shape))
        return part.evaluate(*arrays)

    sources = {source for operand in inputs for source in operand.tensor.sources}
    key, shape = (part.evaluate, *inputs), tuple(axis.size for axis in atom.axes)
    parts = planner.once(key, lambda: Input((), evaluate, sources))
    tensor = planner.once((key, part), lambda: Input(shape, lambda: parts.get()[part.position].reshape(shape), sources))
    return Operand(tensor, atom.axes)
