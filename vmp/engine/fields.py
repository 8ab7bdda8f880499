"""A q-factor as a pairwise field, in which one element is updated by one compiled call.

While the other q-factors stand still, an element's natural parameters are a constant plus a matrix times each
neighbour's mean. Reading those off the terms costs about a sweep, so it waits until enough single updates have been
asked for to repay that.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..families import Gaussian
from ..families.categorical import Discrete
from ..graph.expansion.axes import Axes, aligned, flat_positions, looked_up_from
from ..graph.expansion.polynomial import Link, Moment, Term
from ..kernels import device
from ..kernels.contraction.tensors import Cell
from .program import Program
from .qfactors.base import QFactor
from .qfactors.mean_field import MeanFieldQ

_FIRST, _FEWEST = 100, 8  # single updates before the kernel is loaded, and before each later reading
_PER_UPDATE = 1000  # entries that can be read in the time of one update by rows
_MOST = 2**24  # numbers in the matrices


class _Edges(NamedTuple):
    """One term's edges, one for each point of `grid`. The `weights` have the axes `grid` and then `own`."""

    receiver: Axes
    sender: Axes
    grid: Axes
    own: Axes
    weights: Term

    def size(self) -> int:
        return math.prod(axis.size for axis in self.grid + self.own)


def _edges(moment: Moment, rest: Term, linear: str) -> _Edges | None:
    """None unless a message is linear in one neighbour's mean."""
    other, *more = (x for x in rest.moments() if x.variable is moment.variable)
    atoms = [atom for atom in rest.atoms if atom is not other]
    grid, own = looked_up_from(moment.element + other.element), moment.own + other.own
    if more or len(atoms) == len(rest.atoms) or {moment.statistic, other.statistic} != {linear}:
        return None
    if len(set(grid + own)) < len(grid + own):
        return None
    axes = [*grid, *(axis for atom in atoms for axis in atom.axes)]
    ends = {axis for axis in moment.element + other.element if axes.count(axis) == 1}  # only their links have them
    atoms = [atom for atom in atoms if not (isinstance(atom, Link) and atom.axes[-1] in ends)]
    return _Edges(moment.element, other.element, grid, own, Term(rest.coefficient, tuple(atoms)))


class Field:
    """For a discrete or Gaussian scalar on one plate. `limit` is the load at which a Gaussian's origin must move."""

    REFUSED, DONE = 0, 1  # the kernel's outcomes; any other is done, and has left some residuals stale

    def __init__(self, program: Program, qfactor: MeanFieldQ, limit: float) -> None:
        self._program, self._qfactor, self._limit = program, qfactor, limit
        self._statistics = ("x", "square") if qfactor.gaussians else ("onehot",)
        self._width: int = getattr(qfactor.family, "states", 1)
        self._apart: list[tuple[Moment, Term]] = []
        self._edges: list[Any] = []
        for _, moment, rest in program.incoming[qfactor]:
            if any(other.variable is qfactor.variable for other in rest.moments()):
                self._edges.append(_edges(moment, rest, self._statistics[0]))
            else:
                self._apart.append((moment, rest))
        entries = sum(edges.size() if edges else math.inf for edges in self._edges)
        self._patience = _FEWEST + (qfactor.size + entries) / _PER_UPDATE if entries <= _MOST else math.inf
        self._arrays, self._asked = (Cell(qfactor.heard - {qfactor.source}) for _ in range(2))
        self._total = 0

    @staticmethod
    def serves(qfactor: QFactor) -> bool:
        family = qfactor.variables[0].family
        plain = qfactor.by_rows and qfactor.counts is None and not device.is_on()
        return plain and isinstance(family, Discrete | Gaussian) and not family.shape

    @cached_property
    def _kernel(self) -> Any:
        from ..kernels.fields import update

        return update

    @cached_property
    def _inboxes(self) -> Any:
        return self._program.inboxes(self._qfactor, self._apart)

    def _read(self) -> tuple[Any, ...]:
        """The field, as the kernel takes it."""
        size, width = self._qfactor.size, self._width
        base = np.zeros((size, len(self._statistics), width))
        for (_, statistic), inbox in self._inboxes.items():
            base[:, self._statistics.index(statistic)] = inbox.read().reshape(-1, width)
        found, weights = [np.zeros((3, 0), np.int64)], np.zeros((0, width, width))
        for edges in self._edges:
            tensor, axes = self._program.tensor([edges.weights], edges.grid + edges.own)
            table = aligned(np.asarray(tensor.get()), axes, edges.grid + edges.own)
            lead = table.shape[: len(edges.grid)]
            table = np.broadcast_to(table, lead + tuple(axis.size for axis in edges.own)).reshape(-1, width, width)
            ends = (flat_positions(end, edges.grid) for end in (edges.receiver, edges.sender))
            own = np.reshape(np.broadcast_arrays(*ends, len(weights) + np.arange(len(table)).reshape(lead)), (3, -1))
            weights = np.concatenate([weights, table])
            found.append(own[:, np.count_nonzero(weights, (1, 2))[own[2]] > 0])
        receivers, senders, kinds = np.hstack(found)
        order = receivers.argsort(kind="stable")
        starts = receivers[order].searchsorted(np.arange(size + 1))
        return base.reshape(size, -1), starts, senders[order], kinds[order], weights, self._limit

    def update(self, position: int, gains: np.ndarray, stale: np.ndarray) -> int:
        """As `kernels.fields.update`. It also refuses while reading the field would not pay."""
        if self._arrays.value is None:
            self._asked.value, self._total = (self._asked.value or 0) + 1, self._total + 1
            if self._asked.value < self._patience or self._total < _FIRST:
                return self.REFUSED
            with np.errstate(all="ignore"):
                self._arrays.value = self._read()
        qfactor = self._qfactor
        belief: Any = qfactor.writable()
        if qfactor.gaussians:
            arrays = belief.location, belief.variance
            outcome = self._kernel(position, *self._arrays.value, arrays[0][:, None], arrays[1][:, None], gains, stale)
        else:
            arrays = belief.probs, belief.log_probs
            outcome = self._kernel(position, *self._arrays.value, *arrays, gains, stale)
        qfactor.commit_written(type(belief)(belief.family, *arrays))
        return outcome
