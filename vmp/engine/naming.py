"""From the names and elements that users give to an engine's blocks."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..errors import ModelError
from ..graph.batching import Batching
from ..graph.groups import PREDICTIVE
from ..graph.nodes import FactorNode, Variable
from .blocks import Block, make_blocks
from .program import Program

Part = tuple[Block, np.ndarray | None]  # None stands for all of the block
_FEW = 32  # elements; fewer are checked sooner by Python than by NumPy


class Span(NamedTuple):
    """What a block or a name stands for: the elements of `blocks` that lie in a run of their flat positions.

    The run has the `shape` of the user's plates, and starts at an `offset` if the node was folded with others.
    `feeders` are the blocks of the stored messages that go to a named variable.
    """

    blocks: list[Block]
    shape: tuple[int, ...]
    size: int
    offset: int | None = None
    feeders: tuple[Block, ...] = ()

    @property
    def run(self) -> slice:
        return slice(start := self.offset or 0, start + self.size)

    def single(self, elements: Any) -> int | None:
        """The flat position, if plainly just one element of a belief is meant, and no stored message."""
        if self.feeders or not self.blocks or self.blocks[0].factor:
            return None
        if elements is None:
            return self.offset if self.size == 1 else None
        if isinstance(elements, list | tuple) or (isinstance(elements, np.ndarray) and elements.ndim):
            elements = elements[0] if len(elements) == 1 else None
        if not (type(elements) is int or isinstance(elements, np.integer)) or not 0 <= elements < self.size:
            return None
        position = int(elements) + (self.offset or 0)
        return position if len(self.blocks) > 1 or self.blocks[0].has(position) else None

    def positions(self, elements: Any, name: Any) -> np.ndarray:
        """Flat positions in the order given, from positions, a slice or a mask."""
        size = self.size
        try:
            array = np.arange(size)[elements] if isinstance(elements, slice) else np.asarray(elements).ravel()
        except (TypeError, ValueError):
            array = np.array([None])
        if array.dtype.kind == "b" and array.size == size:
            array = np.flatnonzero(array)
        elif array.size and (array.dtype.kind not in "iu" or not _are_within(array, size)):
            raise ModelError(
                f"the elements of {name!r} are the whole numbers 0 to {size - 1}, and {elements!r} is not among them."
            )
        array = array.astype(np.intp, copy=False)
        return array + self.offset if self.offset else array


def _are_within(array: np.ndarray, size: int) -> bool:
    ends = array.tolist() if len(array) < _FEW else [array.min(), array.max()]
    return min(ends) >= 0 and max(ends) < size


class Names:
    """The `blocks` of a graph, which outlast its compilations. `blocks_of` has those of each folded latent variable."""

    def __init__(self, batching: Batching, program: Program) -> None:
        self._batching, self._graph = batching, batching.original
        self.blocks = make_blocks(program, batching)
        self.blocks_of: dict[Variable, list[Block]] = {}
        self._message_blocks: dict[Variable | FactorNode, list[Block]] = {}  # of a factor, or to a variable
        for block in self.blocks:
            for variable in () if block.factor else program.qfactor_of[block.anchor].variables:
                self.blocks_of.setdefault(variable, []).append(block)
            for node in (block.factor, *block.factor.variables) if block.factor else ():
                self._message_blocks.setdefault(node, []).append(block)
        self._plates: dict[Any, Any] = {variable: qfactor.plates for variable, qfactor in program.qfactor_of.items()}
        self._spans: dict[Any, Span] = {x: Span([x], x.shape, math.prod(x.shape)) for x in self.blocks}

    def node(self, name: Any) -> Any:
        """A variable or factor of the user's graph."""
        name = getattr(name, "name", name)
        if not isinstance(name, str) or not isinstance(self._graph.nodes.get(name), Variable | FactorNode):
            raise ModelError(f"{name!r} is not a block of this engine, nor a variable or factor of its graph.")
        return self._graph[name]

    def is_predicted(self, node: Any) -> bool:
        return self._graph.groups.kind_of(getattr(node, "out", node)) == PREDICTIVE

    def span(self, block: Any) -> Span:
        if isinstance(block, str | Block) and (span := self._spans.get(block)):
            return span
        named = self.node(block)
        if named.name not in self._spans:
            self._spans[named.name] = self._find(named)
        return self._spans[named.name]

    def _find(self, named: Any) -> Span:
        node, position = self._batching.place(named)
        if self.is_predicted(node):
            return Span([], (0,), 0)
        is_factor = isinstance(node, FactorNode)
        if not (blocks := (self._message_blocks if is_factor else self.blocks_of).get(node, [])):
            raise ModelError(f"{named.name!r} is not a latent variable, so it has no belief to update.")
        own = node.plates if is_factor else self._plates[node]
        if position is not None and (node.plates[0] not in own or isinstance(position, slice)):
            position = None  # its q is joint with the like nodes, or its rows lie end to end with theirs
        size = math.prod(shape := blocks[0].shape[position is not None :])
        feeders = () if is_factor else tuple(self._message_blocks.get(node, ()))
        return Span(blocks, shape, size, None if position is None else position * size, feeders)

    def parts(self, block: Any, elements: Any = None) -> list[Part]:
        """The blocks that a request touches, each with its share of the elements, sorted and distinct."""
        span = self.span(block)
        if not span.blocks or (elements is None and span.offset is None):
            return [(one, None) for one in span.blocks]
        chosen = span.positions(slice(None) if elements is None else elements, block)
        chosen = chosen if (chosen[1:] > chosen[:-1]).all() else np.unique(chosen)
        return [(one, own) for one in span.blocks if len(own := one.among(chosen))]
