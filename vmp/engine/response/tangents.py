"""H: how messages change with the moments that they read, along many directions at once.

A message is a sum of products, so its change is the same sum with each operand in turn replaced by that operand's
change. Those terms are contracted like any others, with one more axis for the directions.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from ...families.base import with_ndim
from ...families.gamma import GEOMETRIC
from ...graph.expansion.axes import Axes, Axis
from ...graph.expansion.polynomial import Atom, Function, Moment, Part, Polynomial, Rule, Table, Term
from ...kernels.contraction.changing import Changing
from ...kernels.contraction.planner import Operand
from ..program import Program
from ..qfactors.base import Key, Messages, QFactor
from ..qfactors.inbox import Inbox

Reading = tuple[Key, tuple[int, ...]]  # a statistic, and the plates that it is summed over
_STORED = 2**21  # entries of a function's change, which several messages read
STEP = 1e-4  # in sds; a central difference is then good to about 1e-8


class _Change(Moment):
    """The change of a moment. Its first axis is the directions."""


def _differenced(function: Callable[..., Any], core: int | None, *arrays: np.ndarray) -> Any:
    """The change of a function, from its inputs and then their changes, each (*batch, directions, *core).

    `core` counts those last axes; it is None for a function of whole arrays, which have no batch.
    """
    axis, count = 0 if core is None else arrays[0].ndim - 1 - core, len(arrays) // 2
    inputs, changes = ([np.moveaxis(x, axis, 0) for x in half] for half in (arrays[:count], arrays[count:]))

    def slope(at: list[Any], moves: list[Any]) -> Any:
        above, below = (function(*(x + step * move for x, move in zip(at, moves))) for step in (STEP, -STEP))
        return _each(lambda a, b: (a - b) / (2 * STEP), above, below)

    if core is None:
        at, directions = [x[0] for x in inputs], range(max(map(len, changes)))
        slopes = [slope(at, [x[i % len(x)] for x in changes]) for i in directions]
        return _each(lambda *parts: np.stack(parts), *slopes)
    units, moves = _spanning(changes, core)
    return _each(lambda x: np.moveaxis(_combined(units, x), 0, axis) if np.ndim(x) else x, slope(inputs, moves))


def _each(combine: Callable[..., Any], *results: Any) -> Any:
    """A function's result is an array, or a list of them."""
    return list(map(combine, *results)) if isinstance(results[0], list) else combine(*results)


def _combined(units: np.ndarray | None, slopes: np.ndarray) -> np.ndarray:
    return slopes if units is None else np.einsum("md...,m...->d...", with_ndim(units, 1 + slopes.ndim), slopes)


def _spanning(changes: list[np.ndarray], core: int) -> tuple[np.ndarray | None, list[Any]]:
    """At each point, as many moves as the inputs have numbers, and the weights (moves, directions, *batch) that give
    the changes from them; or the changes themselves, if those are fewer.

    This spares a costly quadrature for each direction. One input at a time would be simpler, but E[x] cannot move far
    without E[x^2].
    """
    moving = {i: x.shape[x.ndim - core :] for i, x in enumerate(changes) if x.any()}
    lead = np.broadcast_shapes(*(x.shape[: x.ndim - core] for x in changes))
    if not 0 < (count := sum(map(math.prod, moving.values()))) < lead[0]:
        return None, changes
    flat = (np.broadcast_to(changes[i], lead + own).reshape(*lead, math.prod(own)) for i, own in moving.items())
    units = np.concatenate([np.moveaxis(x, -1, 0) for x in flat], out=np.empty((count, *lead)))
    triangle = np.zeros((count, count, *lead[1:]))
    for j, unit in enumerate(units):  # Gram-Schmidt
        triangle[j, j] = length = np.sqrt(np.einsum("d...,d...->...", unit, unit))
        unit /= np.where(length > 0, length, 1.0)
        triangle[j, j + 1 :] = np.einsum("d...,id...->i...", unit, units[j + 1 :])
        units[j + 1 :] -= unit * triangle[j, j + 1 :, None]
    columns = np.split(np.moveaxis(triangle, 1, -1), np.cumsum([math.prod(own) for own in moving.values()]), -1)
    moves = {i: x.reshape(x.shape[:-1] + own) for (i, own), x in zip(moving.items(), columns)}
    return units, [moves.get(i, 0.0) for i in range(len(changes))]


class Tangents:
    """The changes of the messages to the statistics `receivers` as the statistics `senders` change.

    A moment's change is a changing table of the program. `readings` lists those that `messages_for` must be given.
    """

    def __init__(self, program: Program, senders: Collection[Key], receivers: Collection[Key], width: int) -> None:
        self._program, self._senders, self._directions = program, set(senders), Axis(width)
        self._rules: dict[tuple[Any, int | None], Callable[..., Any]] = {}
        self.readings: dict[Reading, Changing] = {}
        parts: dict[Key, list[tuple[float, Operand]]] = {key: [] for key in receivers}
        for qfactor in dict.fromkeys(program.qfactor_of[variable] for variable, _ in receivers):
            for _, moment, rest in program.incoming[qfactor]:
                if (key := (moment.variable, moment.statistic)) in parts:
                    keep = (self._directions, *moment.axes)
                    parts[key] += [program.product(self._tabled(x, keep), keep) for x in self._changed(rest)]
        self._inboxes = {key: self._inbox(program.qfactor_of[key[0]], key, own) for key, own in parts.items()}

    def _inbox(self, qfactor: QFactor, key: Key, parts: list[tuple[float, Operand]]) -> Inbox:
        shape = (self._directions.size, *qfactor.inboxes[key].shape)
        return Inbox(self._program.planner.add(parts, tuple(range(len(shape)))), shape, 1 + qfactor.plate_count(key))

    def _changed(self, term: Term) -> Iterator[Term]:
        for position, atom in enumerate(term.atoms):
            if isinstance(atom, Moment):
                geometric = atom.statistic == GEOMETRIC  # exp(m) changes by itself times the change of m
                change = _Change(atom.variable, "log" if geometric else atom.statistic, (self._directions, *atom.axes))
                if change[:2] in self._senders:
                    yield (term if geometric else term.without(position)).times(change)
            elif isinstance(atom, Function):
                changes = tuple([x for inner in terms for x in self._changed(inner)] for terms in atom.inputs)
                if any(changes):
                    yield term.without(position).times(self._function(atom, changes))

    def _function(self, atom: Function, changes: tuple[Polynomial, ...]) -> Function:
        axis, slope = self._directions, self._slope(atom.rule.value, None if atom.layouts else len(atom.core))
        rule = Rule(slope, dear=axis.size * math.prod(x.size for x in atom.batch + atom.core) <= _STORED)
        layouts = tuple(x._replace(axes=(axis, *x.axes), shape=(axis.size, *x.shape)) for x in atom.layouts)
        return Function(
            rule, atom.inputs + changes, atom.batch, (axis, *atom.core), atom.kept + 1, 2 * layouts, atom.by
        )

    def _slope(self, function: Any, core: int | None) -> Any:
        """One object for each function, so that equal tensors are shared."""
        if isinstance(function, Part):
            return function._replace(evaluate=self._slope(function.evaluate, core))
        return self._rules.setdefault((function, core), partial(_differenced, function, core))

    def _tabled(self, term: Term, keep: Axes) -> Term:
        """With a table for each change, which comes summed over the plates that nothing else reads."""
        axes = [*keep, *(axis for atom in term.atoms for axis in atom.axes)]
        atoms: list[Atom] = []
        for atom in term.atoms:
            if isinstance(atom, _Change):
                key = (atom.variable, atom.statistic)
                plates = atom.axes[1 : 1 + self._program.qfactor_of[atom.variable].plate_count(key)]
                over = tuple(i for i, axis in enumerate(plates) if axes.count(axis) == 1)
                own = tuple(axis for i, axis in enumerate(atom.axes) if i - 1 not in over)
                zeros = np.broadcast_to(0.0, [axis.size for axis in own])
                atom = Table(self.readings.setdefault((key, over), Changing(zeros, often=True)), own)
            elif isinstance(atom, Function):
                inputs = tuple([self._tabled(x, atom.batch + atom.core) for x in terms] for terms in atom.inputs)
                atom = atom._replace(inputs=inputs)
            atoms.append(atom)
        return Term(term.coefficient, tuple(atoms))

    def messages_for(self, changes: Mapping[Reading, np.ndarray]) -> Messages:
        """Each array has the directions first, and length 1 along a plate that it does not vary along."""
        for reading, table in self.readings.items():
            table.set(changes[reading])
        messages = {key: inbox.read() for key, inbox in self._inboxes.items()}
        return {key: np.broadcast_to(x, (self._directions.size, *x.shape[1:])) for key, x in messages.items()}
