"""Whose residuals an update can change, by block and by element."""

from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from ..kernels.contraction.lookups import runs
from .blocks import Block
from .coupling import incidence, influence
from .naming import Part
from .program import Program
from .qfactors.base import QFactor

if TYPE_CHECKING:
    from .core import Core

Neighbor = tuple[Block, np.ndarray]


def _reached(relation: sparse.csr_array | None, elements: np.ndarray | None) -> np.ndarray | None:
    """The columns that some rows have, with repeats. None stands for all, throughout."""
    if relation is None or elements is None:
        return None
    return relation.indices[runs(relation.indptr, elements)[0]].astype(np.intp)


def _frozen(array: np.ndarray) -> np.ndarray:
    view = array.astype(np.intp, copy=False).view()
    view.flags.writeable = False
    return view


class _Lists:
    """Each element's neighbours among the `blocks` of one q-factor, grouped by block in advance."""

    def __init__(self, relation: sparse.csr_array, blocks: list[Block], is_own: bool) -> None:
        rows, columns = (side.astype(np.intp) for side in relation.nonzero())
        if is_own:
            rows, columns = rows[rows != columns], columns[rows != columns]
        colours = blocks[0].colours
        keys = rows * len(blocks) + (0 if colours is None else colours[columns])
        order = keys.argsort(kind="stable")
        groups, starts = np.unique(keys[order], return_index=True)
        self._blocks, self._columns = blocks, _frozen(columns[order])
        # Memory views, because they give Python's own integers.
        self._starts, self._colours = np.append(starts, len(keys)).data, (groups % len(blocks)).data
        self._groups = groups.searchsorted(len(blocks) * np.arange(relation.shape[0] + 1)).data

    def __call__(self, position: int) -> list[Neighbor]:
        starts, found = self._starts, []
        for k in range(self._groups[position], self._groups[position + 1]):
            found.append((self._blocks[self._colours[k]], self._columns[starts[k] : starts[k + 1]]))
        return found


class Neighbors:
    """For one compilation. A block's *owner* is its q-factor or its stored messages."""

    def __init__(self, program: Program, blocks: tuple[Block, ...]) -> None:
        self._program, self._blocks = program, blocks
        self._influence, self._incidence = cache(partial(influence, program)), cache(partial(incidence, program))
        self._reads, self._hearers, self._lists = cache(self._relation), cache(self._hear), cache(self._list)
        self._all = cache(lambda block: _frozen(np.arange(block.size) if block.elements is None else block.elements))

    def _owner(self, block: Block) -> Any:
        return self._program.stored[block.factor] if block.factor else self._program.qfactor_of[block.anchor]

    def _hear(self, owner: Any) -> dict[Any, list[Block]]:
        """The blocks that an update of an owner can disturb, by their owners."""
        sources, found = {owner.source} if isinstance(owner, QFactor) else owner.changes, dict[Any, list[Block]]()
        for block in self._blocks:
            if not sources.isdisjoint((other := self._owner(block)).heard):
                found.setdefault(other, []).append(block)
        return found

    def _relation(self, qfactor: QFactor, other: Any) -> sparse.csr_array | None:
        """(a q-factor's elements, an owner's): who reads whom."""
        if isinstance(other, QFactor):
            return self._influence(qfactor, other)
        relation = self._incidence(other, qfactor)
        return None if relation is None else relation.T.tocsr()

    def of_blocks(self, own: list[Block]) -> list[Block]:
        found = {x for one in own for blocks in self._hearers(self._owner(one)).values() for x in blocks}
        return [block for block in self._blocks if block in found and own != [block]]

    def _list(self, qfactor: QFactor) -> list[Any] | None:
        lists: list[Any] = []
        for other, blocks in self._hearers(qfactor).items():
            if (relation := self._reads(qfactor, other)) is not None:
                lists.append(_Lists(relation, blocks, other is qfactor))
            elif other is qfactor:
                return None
            else:
                whole = [(block, self._all(block)) for block in blocks]
                lists.append(lambda _, whole=whole: whole)
        return lists

    def of_element(self, qfactor: QFactor, position: int) -> list[Neighbor] | None:
        """`of_parts`, sooner, for one element of a q-factor; None if that must be asked instead."""
        lists = self._lists(qfactor)
        if lists is None:
            return None
        found = []
        for listed in lists:
            found += listed(position)
        return found

    def of_parts(self, parts: list[Part]) -> list[Neighbor]:
        """The parts of one block, which are updated at once, are not their own neighbours."""
        reached: dict[Block, list[np.ndarray]] = {}
        for block, elements in parts:
            owner, elements = self._owner(block), block.elements if elements is None else elements
            for other, blocks in self._hearers(owner).items():
                for found in self._disturbed(owner, elements, other):
                    for one in blocks:
                        reached.setdefault(one, []).append(self._all(one) if found is None else one.among(found))
        merged = {block: np.unique(np.concatenate(found)) for block, found in reached.items()}
        if len(parts) == 1 and (block := parts[0][0]) in merged:
            merged[block] = np.setdiff1d(merged[block], self._all(block) if parts[0][1] is None else parts[0][1])
        return [(block, merged[block]) for block in self._blocks if len(merged.get(block, ()))]

    def _disturbed(self, owner: Any, elements: np.ndarray | None, other: Any) -> list[np.ndarray | None]:
        if isinstance(owner, QFactor):
            return [_reached(self._reads(owner, other), elements)]
        # Stored messages move the beliefs that they go to, and through those whatever reads them.
        moved = (x for x in owner.receivers if x.source in other.heard)
        found = [_reached(self._reads(x, other), _reached(self._incidence(owner, x), elements)) for x in moved]
        if isinstance(other, QFactor) and not set(owner.node.variables).isdisjoint(other.variables):
            found.append(_reached(self._incidence(owner, other), elements))
        return found or [None]

    def feeding(self, feeders: tuple[Block, ...], parts: list[Part]) -> list[Part]:
        """The stored messages in the blocks `feeders` that go to some parts of one q-factor."""
        if not (feeders and parts) or parts[0][1] is None:
            return [(block, None) for block in feeders if parts]
        qfactor, elements = self._owner(parts[0][0]), np.concatenate([own for _, own in parts if own is not None])
        found = ((block, _reached(self._reads(qfactor, self._owner(block)), elements)) for block in feeders)
        fed = ((block, None if own is None else block.among(np.unique(own))) for block, own in found)
        return [(block, own) for block, own in fed if own is None or len(own)]

    def shared_out(self, feeder: Block, gains: np.ndarray, qfactor: QFactor) -> Any:
        """For each element of a q-factor, its equal share of the `gains` of the stored messages that go to it."""
        relation = self._reads(qfactor, self._owner(feeder))
        if relation is None:
            return gains.sum() / max(qfactor.size, 1)
        return relation @ (gains / np.maximum(np.bincount(relation.indices, minlength=len(gains)), 1))


def neighbors(engine: "Core", block: Block | str, elements: Any = None) -> list[Any]:
    """What an update can change the residuals of.

    Parameters
    ----------
    block : Block or str
    elements : int, array of int, slice or mask, optional
        The flat positions that would be updated.

    Returns
    -------
    list
        Blocks. With `elements`, pairs of a block and its flat positions (n,), which a schedule may yield.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> spin, edge = g.variable("spin", vmp.families.Categorical(2), g.plate("site", 4)), g.plate("edge", 3)
    >>> ends = spin[g.data("left", [0, 1, 2], edge)], spin[g.data("right", [1, 2, 3], edge)]
    >>> _ = g.factor("coupling", vmp.Potential(np.eye(2), *ends), edge)
    >>> vmp.Engine(g, q="mean-field").neighbors("spin", elements=[1])
    [(Block('spin (colour 0)', 2 elements), array([0, 2]))]
    """
    span, around = engine.names.span(block), engine.neighborhood
    if elements is None:
        return around.of_blocks(span.blocks)
    position = span.single(elements)
    found = None if position is None else around.of_element(engine.qfactor(span.blocks[0]), position)
    if found is not None:
        return found
    parts = engine.parts(block, elements)
    return around.of_parts(around.feeding(span.feeders, parts) + parts)
