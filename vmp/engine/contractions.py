"""From terms to planned tensors."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..graph.expansion.axes import Axes, aligned
from ..graph.expansion.polynomial import Atom, Function, Link, Polynomial, Table, Term
from ..kernels.contraction.planner import Operand, Planner
from ..kernels.contraction.tensors import Tensor
from ..kernels.memory import require_memory
from .functions import function_operand
from .terms import prepared

_ZERO = np.zeros(())


class Contractions:
    """The tensors of terms that hold known arrays. A `Program` adds the moments of its q-factors."""

    def __init__(self) -> None:
        self.planner = Planner()
        self._products_made: dict[tuple[int, Axes], tuple[Term, Operand]] = {}
        self._inputs_made: dict[tuple[int, Axes], tuple[Function, list[Operand]]] = {}

    def operand(self, atom: Atom, private: Axes = ()) -> Operand:
        """An atom's tensor. No other atom of its term has the axes that are `private`."""
        if isinstance(atom, Table):
            return Operand(self.planner.constant(atom.values), atom.axes)
        if isinstance(atom, Link):
            return Operand(self.planner.codes(atom.table, atom.axes[-1].size), atom.axes)
        assert isinstance(atom, Function)
        if (key := (id(atom.inputs), atom.batch + atom.core)) not in self._inputs_made:  # its derivatives share them
            self._inputs_made[key] = atom, [self.tensor(polynomial, key[1]) for polynomial in atom.inputs]
        return function_operand(self.planner, atom, self._inputs_made[key][1])

    def product(self, term: Term, keep: Axes) -> tuple[float, Operand]:
        """A term summed over the axes not in `keep`, whose axes are named by their positions there."""
        if (made := self._products_made.get((id(term), keep))) is None:
            axes = [axis for atom in term.atoms for axis in atom.axes]
            private = tuple([axis for axis in axes if axis not in keep and axes.count(axis) == 1])
            tensor, kept = self.planner.contract([self.operand(atom, private) for atom in term.atoms], keep)
            # The term is held so that its id stays its own.
            made = self._products_made[id(term), keep] = term, Operand(tensor, tuple(map(keep.index, kept)))
        return term.coefficient, made[1]

    def _sum(self, products: list[tuple[float, Operand]], rank: int = 0) -> tuple[Tensor, Any]:
        return self.planner.add(products, tuple(range(rank))) or (self.planner.constant(_ZERO), ())

    def tensor(self, polynomial: Iterable[Term], keep: Axes = ()) -> Operand:
        """The value of prepared terms, with those axes of `keep` that it varies along, in that order."""
        total, positions = self._sum([self.product(term, keep) for term in polynomial], len(keep))
        return Operand(total, tuple(keep[position] for position in positions))


def contract(polynomial: Polynomial, keep: Axes) -> np.ndarray:
    """The value of terms that hold no moment, with the axes `keep`: of length 1 where it does not vary."""
    tensor, axes = Contractions().tensor([prepared(term, {}) for term in polynomial], keep)
    require_memory(3 * math.prod(tensor.shape), "this answer")
    return aligned(np.asarray(tensor.get()), axes, keep)
