"""Blocks: the units of update, and their usual order."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..graph.batching import Batching
from ..graph.nodes import FactorNode, Variable
from ..kernels.contraction.tensors import Rows
from .coupling import colour_classes
from .program import Program
from .qfactors.base import QFactor
from .rules.base import StoredMessages


@dataclass(eq=False, repr=False)
class Block:
    """Elements of q that share no factor, so that updating them together is one coordinate step.

    `variables` are names, and `shape` is that of their plates. `elements` is None for all of the
    plates, or the flat positions of one colour of a coupled plate.

    A block with a `factor` is that factor's stored messages, over its plates. Its `variables` are those that they go
    to, whose beliefs are updated with them.
    """

    name: str
    variables: tuple[str, ...]
    shape: tuple[int, ...]
    elements: np.ndarray | None
    anchor: Variable  # finds the q-factor, which is made anew when an origin moves
    colours: np.ndarray | None = None  # of every element of the plates
    factor: FactorNode | None = None

    @cached_property
    def size(self) -> int:
        """The number of its elements."""
        return math.prod(self.shape) if self.elements is None else len(self.elements)

    @cached_property
    def rows(self) -> Rows | None:
        return None if self.elements is None else Rows(self.elements)

    def among(self, positions: np.ndarray) -> np.ndarray:
        """Those of the flat positions that are in this block."""
        return positions if self.colours is None else positions[self.colours[positions] == self.colour]

    @cached_property
    def colour(self) -> int:
        return 0 if self.colours is None or self.elements is None else self.colours.item(self.elements[0])

    def __repr__(self) -> str:
        return f"Block({self.name!r}, {self.size:,} element{'s' * (self.size != 1)})"


def leading_qfactors(qfactors: list[QFactor]) -> list[QFactor]:
    """Those that read none of each other: the discrete ones and then the largest, such as a model's local variables.

    In a tie a Gaussian leads, because its covariance is dear to carry.
    """
    leaders: list[QFactor] = []
    taken: set[object] = set()

    def precedence(qfactor: QFactor) -> tuple[bool, int, bool]:
        return not qfactor.discrete, -qfactor.weight, not qfactor.gaussians

    for qfactor in sorted(qfactors, key=precedence):
        if qfactor.source not in qfactor.heard and taken.isdisjoint(qfactor.heard):
            leaders.append(qfactor)
            taken.add(qfactor.source)
    return leaders


def make_blocks(program: Program, batching: Batching) -> tuple[Block, ...]:
    """Stored messages, the leading q-factors, and then the others in the order they were added."""
    messages = tuple(block for stored in program.stored.values() for block in _message_blocks(stored, batching))
    return messages + tuple(
        block
        for qfactor in dict.fromkeys(leading_qfactors(program.qfactors) + program.qfactors)
        for block in _blocks(qfactor, colour_classes(program, qfactor), batching)
    )


def _classes(colours: np.ndarray) -> list[np.ndarray]:
    return np.split(np.argsort(colours, kind="stable"), np.cumsum(np.bincount(colours))[:-1])


def _message_blocks(stored: StoredMessages, batching: Batching) -> list[Block]:
    node, receivers = stored.node, [x for qfactor in stored.receivers for x in qfactor.variables]
    names = tuple(x.name for variable in receivers for x in batching.members.get(variable, [variable]))
    if not receivers:
        return []
    if (colours := stored.colours()) is None:
        return [Block(node.name, names, stored.shape, None, receivers[0], factor=node)]
    return [
        Block(f"{node.name} (colour {colour})", names, stored.shape, elements, receivers[0], colours, node)
        for colour, elements in enumerate(_classes(colours))
    ]


def _blocks(qfactor: QFactor, colours: np.ndarray | None, batching: Batching) -> list[Block]:
    names = tuple(x.name for variable in qfactor.variables for x in batching.members.get(variable, [variable]))
    members = len(names) > len(qfactor.variables) and not qfactor.correlated  # whose elements are the like nodes
    if colours is None:
        return [Block(qfactor.name, names, qfactor.shape, None, qfactor.variables[0])]
    blocks = []
    for colour, elements in enumerate(_classes(colours)):
        own = tuple(names[i] for i in np.unique(elements // (qfactor.size // len(names)))) if members else names
        blocks.append(
            Block(f"{qfactor.name} (colour {colour})", own, qfactor.shape, elements, qfactor.variables[0], colours)
        )
    return blocks
