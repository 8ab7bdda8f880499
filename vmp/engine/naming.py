"""From the names and elements that users give to an engine's blocks."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import ModelError
from ..graph.batching import Batching
from ..graph.groups import AUTO, PREDICTIVE
from ..graph.nodes import FactorNode, Variable
from .blocks import Block, make_blocks
from .program import Program

Part = tuple[Block, np.ndarray | None]  # None stands for all of the block
_FEW = 32  # elements
_KEYS, _INDEX = (str, Block), np.dtype(np.intp)


class Span:
    """What a block or a name stands for: the elements of `blocks` that lie in a run of their flat positions.

    The run has the `shape` of the user's plates, and starts at an `offset` if the node was folded with others.
    `feeders` are the blocks of the stored messages that go to a named variable.
    """

    def __init__(
        self, blocks: list[Block], shape: tuple[int, ...], offset: int | None = None, feeders: tuple[Block, ...] = ()
    ) -> None:
        self.blocks, self.shape, self.size, self.offset, self.feeders = blocks, shape, math.prod(shape), offset, feeders
        self.run = slice(offset or 0, (offset or 0) + self.size)
        self.is_belief = bool(blocks) and not (feeders or blocks[0].factor)  # with no stored message
        self.colours = blocks[0].colours if len(blocks) == 1 else None  # if it is just one of them

    # A small request is checked in plain Python, since NumPy's calls would take longer than the update.

    @cached_property
    def _has(self) -> bytes:
        """A flag for each element."""
        return b"\1" * self.size if self.colours is None else (self.colours == self.blocks[0].colour).tobytes()

    def single(self, elements: Any) -> int | None:
        """The flat position, if plainly just one element of a belief is meant."""
        if type(elements) is not int:
            if elements is None:
                return self.offset if self.size == 1 and self.is_belief else None
            if (type(elements) is list or getattr(elements, "ndim", 0) == 1) and len(elements) == 1:
                elements = elements[0]
            if type(elements) is not int and not isinstance(elements, np.integer):
                return None
        is_own = self.is_belief and 0 <= elements < self.size and self._has[elements]
        return self.run.start + int(elements) if is_own else None

    def has_few(self, elements: Any) -> bool:
        """Whether this is a short array of flat positions, all of them its own."""
        if type(elements) is not np.ndarray or elements.dtype is not _INDEX or elements.ndim != 1:
            return False
        if self.offset or len(elements) > _FEW:
            return False
        has, size = self._has, self.size
        for element in elements.tolist():  # noqa: SIM110 (a generator is slower)
            if not (0 <= element < size and has[element]):
                return False
        return True

    def positions(self, elements: Any, name: Any) -> np.ndarray:
        """Flat positions in the order given, from positions, a slice or a mask."""
        size = self.size
        try:
            array = np.arange(size)[elements] if isinstance(elements, slice) else np.asarray(elements).ravel()
        except (TypeError, ValueError):
            array = np.array([None])
        if array.dtype.kind == "b" and array.size == size:
            array = np.flatnonzero(array)
        elif array.size and (array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= size):
            raise ModelError(
                f"the elements of {name!r} are the whole numbers 0 to {size - 1}, and {elements!r} is not among them."
            )
        array = array.astype(np.intp, copy=False)
        return array + self.offset if self.offset else array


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
        self._spans: dict[Any, Span] = {x: Span([x], x.shape) for x in self.blocks}

    def node(self, name: Any) -> Any:
        """A variable or factor of the user's graph."""
        name = getattr(name, "name", name)
        if not isinstance(name, str) or not isinstance(self._graph.nodes.get(name), Variable | FactorNode):
            raise ModelError(f"{name!r} is not a block of this engine, nor a variable or factor of its graph.")
        return self._graph[name]

    def is_predicted(self, node: Any) -> bool:
        if isinstance(node, Variable) and node.missing is not None and self._graph.q == AUTO:
            return node not in self.blocks_of  # its gaps were integrated out
        return self._graph.groups.kind_of(getattr(node, "out", node)) == PREDICTIVE

    def span(self, block: Any) -> Span:
        if type(block) in _KEYS and (span := self._spans.get(block)):
            return span
        named = self.node(block)
        if named.name not in self._spans:
            self._spans[named.name] = self._find(named)
        return self._spans[named.name]

    def _find(self, named: Any) -> Span:
        node, position = self._batching.place(named)
        if self.is_predicted(node):
            return Span([], (0,))
        is_factor = isinstance(node, FactorNode)
        if not (blocks := (self._message_blocks if is_factor else self.blocks_of).get(node, [])):
            raise ModelError(f"{named.name!r} is not a latent variable, so it has no belief to update.")
        own = node.plates if is_factor else self._plates[node]
        if position is not None and (node.plates[0] not in own or isinstance(position, slice)):
            position = None  # its q is joint with the like nodes, or its rows lie end to end with theirs
        shape = blocks[0].shape[position is not None :]
        feeders = () if is_factor else tuple(self._message_blocks.get(node, ()))
        return Span(blocks, shape, None if position is None else position * math.prod(shape), feeders)

    def parts(self, block: Any, elements: Any = None) -> list[Part]:
        """The blocks that a request touches, each with its share of the elements, sorted and distinct."""
        span = self.span(block)
        if not span.blocks or (elements is None and span.offset is None):
            return [(one, None) for one in span.blocks]
        chosen = span.positions(slice(None) if elements is None else elements, block)
        chosen = chosen if (chosen[1:] > chosen[:-1]).all() else np.unique(chosen)
        return [(one, own) for one in span.blocks if len(own := one.among(chosen))]
