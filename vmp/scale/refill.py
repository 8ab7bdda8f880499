"""Reusing a compiled shard for another batch of the same shape, since compiling costs more than a small batch does."""

import gc

import numpy as np

from ..engine.terms import nested
from ..graph.axes import Lookup, with_sources
from ..graph.factor_graph import FactorGraph
from ..graph.nodes import Data, Variable
from ..graph.polynomial import Link, Table
from ..kernels.device import is_on
from ..kernels.tensors import Cell
from .shard import Globals, Shard
from .split import Split

_GARBAGE = 2**23  # entries of data; a spent shard is a cycle of references, which Python is slow to collect


class Shards:
    """Gives a shard for each batch. It is an earlier one with its arrays overwritten, wherever a program reads those
    arrays as they are: not through look-ups, masks or counts, which are worked into its plan.
    """

    def __init__(self, split: Split) -> None:
        self._split = split
        self._names = [node.name for node in split.arrays]
        self._spare: dict[int, Shard] = {}
        self._spent = 0.0
        self._plain = len(split.plates) == 1 and split.over.counts is None and not split.chained and not is_on()

    def on(self, units: np.ndarray, known: Globals) -> Shard:
        """The shard is good until the next call."""
        split = self._split
        graph = split.subgraph(units)
        dense = self._plain and all(_is_dense(graph[name]) for name in self._names)
        if dense and (shard := self._spare.get(len(units))) and shard.shares_origins(known):
            self._overwrite(shard, graph)
            shard.take(known)
            return shard
        self._spent += split.entries * len(units) / split.size
        if self._spent > _GARBAGE:
            self._spent = 0.0
            gc.collect()
        shard = Shard(graph, split.names, known, split.size / len(units))
        if dense and self._reads_directly(shard):
            self._spare[len(units)] = shard
        return shard

    def _reads_directly(self, shard: Shard) -> bool:
        if shard.batching.graph is not shard.graph or shard.pairs():
            return False
        arrays, program = [shard.graph[name].numbers for name in self._names], shard.program
        rows = shard.graph[self._split.over.name]
        terms = nested(term for node in shard.graph.factors for term in program.element_terms(node))
        for atom in (atom for term in terms for atom in term.atoms):
            looked_up = any(isinstance(x, Lookup) and rows in x.source for x in with_sources(atom.axes))
            derived = isinstance(atom, Link) or (isinstance(atom, Table) and not any(atom.values is x for x in arrays))
            if looked_up or (derived and rows in atom.axes):
                self._plain = False
        return self._plain and all(array.any() for array in arrays)  # the terms of an array of zeros are left out

    def _overwrite(self, shard: Shard, graph: FactorGraph) -> None:
        for name in self._names:
            array = shard.graph[name].numbers
            array.flags.writeable = True
            array[...] = graph[name].numbers
            array.flags.writeable = False
        shard.program.planner.forget()
        for qfactor in shard.program.qfactors:
            qfactor.source.changed()
            for cell in (x for x in vars(qfactor).values() if isinstance(x, Cell)):
                cell.value = None


def _is_dense(node: Data | Variable) -> bool:
    if isinstance(node, Data):
        return node.values.dtype.kind in "biuf"
    return node.complete and isinstance(node.observed, np.ndarray)
