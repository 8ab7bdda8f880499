"""Choosing how to solve, and refusing what would take too long.

The q-factors that read none of each other, such as local variables, are eliminated: their response follows from
that of the others, which are kept. If those are few, one basis spans them and answers for every variable. Otherwise
the solve grows a basis from the variables that were asked about.
"""

import math
from collections.abc import Iterable
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from ...graph.expansion.axes import Gate
from ...graph.expansion.polynomial import Function
from ...graph.nodes import Variable
from ...kernels.contraction.tensors import Operation, Tensor
from ..program import Program
from ..qfactors.base import Key, QFactor
from .assignments import has_matrix, in_doubt, matrix_work
from .variation import dimension, is_batched

# Work is counted in elementwise operations, of which a core does some 10^8 a second.
CALL = 3e4  # the work of updating a q-factor, however small
_ITERATIONS = 5  # that a solve takes if q is good; it is stopped when its budget is spent
_CAUTION = 4  # it may well take this many times more
_MOST_ENTRIES = 2**25  # in one array
_SLIGHT = 2e7
_MANY_ROWS, _ENOUGH = 4096, 2e-4  # under a link; and the share of a variance that a solve may then leave


class Target(NamedTuple):
    """A variable of the user's: the flat coordinates `place` of one in the compiled graph."""

    name: str
    variable: Variable
    place: slice
    marginal: Any  # as users read it

    @property
    def size(self) -> int:
        return self.place.stop - self.place.start


class Plan(NamedTuple):
    """`kept` are the statistics solved for, and `seeds` those that the first basis spans: all, if it is `complete`.

    Of a q-factor in `live`, only the marked elements respond to anything. The solve may end once the next block
    promises less than `enough` of each variance.
    """

    kept: dict[QFactor, list[Key]]
    seeds: dict[QFactor, list[Key]]
    eliminated: list[QFactor]
    complete: bool
    per_direction: float
    work: float
    live: dict[QFactor, np.ndarray]
    enough: float = 0.0


def changing(qfactor: QFactor) -> list[Key]:
    """The statistics whose messages depend on q. Only they are read by others' messages, as H is symmetric."""
    inboxes = qfactor.inboxes.items()
    return [key for key, x in inboxes if x.operand and x.operand.tensor.sources and math.prod(x.shape)]


def mean_keys(qfactor: QFactor, variable: Variable) -> list[Key]:
    """Statistics that the mean of a variable is a function of."""
    return [key for key in qfactor.inboxes if key in ((variable, "x"), (variable, "onehot"))] or list(qfactor.inboxes)


def _size(qfactor: QFactor, keys: Iterable[Key]) -> int:
    return sum(math.prod(qfactor.inboxes[key].shape) for key in keys)


def _differencing(atom: Function) -> float:
    """A black box is evaluated anew for each direction."""
    return math.prod(axis.size for axis in atom.axes) * (1000 if atom.layouts else 100)


def _chooser(program: Program, qfactor: QFactor) -> Variable | None:
    """The discrete variable, if any, whose state k is all that this one's element k hears from."""
    found = set()
    for _, moment, rest in program.incoming[qfactor]:
        for other in rest.moments():
            states = tuple(x for x in other.axes if isinstance(x, Gate) and x.variable is other.variable)
            if not states or states != moment.element:
                return None
            found.add(other.variable)
    return found.pop() if len(found) == 1 and len(qfactor.plates) == 1 else None


class Planning:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._changing = {qfactor: changing(qfactor) for qfactor in program.qfactors}
        # A component that no row hesitates over is as q has it, so separate clusters need no solve.
        self._live, doubts = dict[QFactor, np.ndarray](), cache(in_doubt)
        for qfactor in program.qfactors:
            gate = _chooser(program, qfactor)
            if gate is not None and (own := program.qfactor_of[gate]).weight * qfactor.size <= _MOST_ENTRIES:
                self._live[qfactor] = live = np.logical_or.reduce(doubts(own, gate).reshape(-1, qfactor.size))
                self._changing[qfactor] = self._changing[qfactor] if live.any() else []

    def best(self, targets: list[Target], budget: float) -> Plan:
        with np.errstate(all="ignore"):
            if (complete := self._complete(targets)).work <= _SLIGHT:
                return complete
            grown = self._grown(targets)
        if (
            self._has_long_link
        ):  # its predictors are so narrow that the means, which are the first block, say nearly all
            grown = grown._replace(work=grown.work * 2 / _ITERATIONS, enough=_ENOUGH)
            return min(complete, grown, key=lambda plan: plan.work)
        return complete if complete.work <= min(_CAUTION * grown.work, max(budget, grown.work)) else grown

    def _eliminated(self, kept: set[QFactor]) -> list[QFactor]:
        chosen: list[QFactor] = []
        free = [qfactor for qfactor, keys in self._changing.items() if keys and qfactor not in kept]
        for qfactor in sorted(free, key=lambda x: (not x.implicit, -_size(x, self._changing[x]))):
            if qfactor.heard.isdisjoint(other.source for other in (qfactor, *chosen)):
                chosen.append(qfactor)
        return chosen

    @cached_property
    def _messages_work(self) -> float:
        seen: set[Tensor] = set()
        operands = (qfactor.inboxes[key].operand for qfactor, keys in self._changing.items() for key in keys)
        waiting = [operand.tensor for operand in operands if operand]
        while waiting:
            if (tensor := waiting.pop()) not in seen and tensor.sources:
                seen.add(tensor)
                waiting += tensor.inputs if isinstance(tensor, Operation) else ()
        contractions = sum(max(math.prod(x.shape), x.work / 8) for x in seen if isinstance(x, Operation))
        atoms = (atom for terms in self._program.incoming.values() for *_, rest in terms for atom in rest.atoms)
        return contractions + max((_differencing(x) for x in atoms if isinstance(x, Function)), default=0)

    @cached_property
    def _has_long_link(self) -> bool:
        """Whether a link reads many rows for each latent coordinate."""
        atoms = (atom for terms in self._program.terms.values() for term in terms for atom in term.atoms)
        rows = (math.prod(axis.size for axis in x.batch) for x in atoms if isinstance(x, Function) and x.rule.curved)
        return max(rows, default=0) >= max(_MANY_ROWS, 10 * sum(x.weight for x in self._program.qfactors))

    @cached_property
    def _passes(self) -> float:
        """The work of the collapsed q-factors' matrices."""
        return sum(matrix_work(qfactor) for qfactor in self._changing if has_matrix(qfactor))

    def _per_direction(self, asked: set[QFactor]) -> float:
        work = self._messages_work / 2
        for qfactor in (qfactor for qfactor, keys in self._changing.items() if keys):
            if has_matrix(qfactor) and qfactor not in asked:
                work += dimension(qfactor) ** 2 / 50
            else:
                stored = (
                    qfactor.size * getattr(qfactor.variables[0].family, "states", 1)
                    if qfactor.implicit
                    else qfactor.weight
                )
                work += 4 * (dimension(qfactor) + stored) + CALL * (not is_batched(qfactor))
                work += 2 * qfactor.solving_work() / 10  # a central difference makes two updates
        return work

    def _complete(self, targets: list[Target]) -> Plan:
        eliminated = self._eliminated(set())
        kept = {qfactor: keys for qfactor, keys in self._changing.items() if keys and qfactor not in eliminated}
        size = sum(_size(qfactor, keys) * np.mean(self._live.get(qfactor, True)) for qfactor, keys in kept.items())
        answers = sum(target.size for target in targets)
        each = self._per_direction({self._program.qfactor_of[target.variable] for target in targets})
        work = size * (each + size * (size + answers) / 100) + 10 * CALL * len(kept) + self._passes
        fits = size * max(answers, sum(_size(*pair) for pair in kept.items())) <= _MOST_ENTRIES
        return Plan(kept, kept, eliminated, True, each, work if fits else math.inf, self._live)

    def _grown(self, targets: list[Target]) -> Plan:
        seeds: dict[QFactor, list[Key]] = {}
        count = packed = start = 0.0
        for target in targets:
            qfactor = self._program.qfactor_of[target.variable]
            keys = [key for key in mean_keys(qfactor, target.variable) if key not in seeds.get(qfactor, ())]
            seeds[qfactor] = seeds.get(qfactor, []) + keys
            count += target.size
            width = _size(qfactor, keys) / max(qfactor.size, 1)
            packed, start = max(packed, qfactor.size * width**2), start + qfactor.size * width**3 / 50
        eliminated = self._eliminated(set(seeds))
        kept = {qfactor: list(dict.fromkeys(keys + seeds.get(qfactor, []))) for qfactor, keys in self._changing.items()}
        kept = {qfactor: keys for qfactor, keys in kept.items() if keys and qfactor not in eliminated}
        size = sum(_size(*pair) for pair in kept.items())
        each = self._per_direction(set(seeds)) + size * (10 + count / 20)
        fits = max(count * size, packed) <= _MOST_ENTRIES and not any(x.implicit for x in seeds)
        work = start + _ITERATIONS * (count * each + 4 * CALL * len(kept)) + self._passes
        return Plan(kept, seeds, eliminated, False, each, work if fits else math.inf, self._live)
